//! Open MPI's allreduce between two ranks under `softroce run`, beside the same over TCP.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{command, output, program};
use crate::programs::{compile, figure};
use crate::table::{Table, Target};

const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none -n 2";
const TCP: &str = "--mca pml ob1 --mca btl self,tcp";
const STACKS: [(&str, &str); 2] = [
    (
        "UCX",
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self",
    ),
    (
        "libfabric",
        "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm --mca btl self,tcp",
    ),
];
/// Each with its bytes, and how often it is reduced.
const SIZES: [(&str, u64, u64); 3] = [
    ("8 bytes", 8, 30_000),
    ("64 KiB", 64 << 10, 4000),
    ("4 MiB", 4 << 20, 100),
];
/// Runs its arguments, and then prints how many words of four bytes the device has sent.
const COUNTING: &str =
    r#""$@" && echo words $(cat /sys/class/infiniband/softroce0/ports/1/counters/port_xmit_data)"#;

/// Adds the program and its sizes to an mpirun.
fn allreduce(mut mpirun: Command, program: &Path) -> Result<String> {
    let sizes = SIZES.iter().flat_map(|(_, bytes, count)| [bytes, count]);
    output(mpirun.arg(program).args(sizes.map(u64::to_string)))
}

fn through_softroce(stack: &str, allreduce_program: &Path) -> Result<String> {
    let mut run = Command::new(program("softroce")?);
    run.args(["run", "--", "sh", "-c", COUNTING, "sh"]);
    run.args(MPIRUN.split(' ').chain(stack.split(' ')));
    let report = allreduce(run, allreduce_program)?;
    // Each rank sends as much as it reduces.
    let due: u64 = SIZES
        .iter()
        .map(|(_, bytes, count)| 2 * bytes * count)
        .sum();
    let sent = 4.0 * figure(&report, "words")?;
    ensure!(
        sent >= due as f64,
        "only {sent} of {due} bytes went through softroce"
    );
    Ok(report)
}

pub fn measure(table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let program = compile("mpicc.openmpi", "allreduce", "", folder.path())?;
    let figures: [_; 9] = table.repeat(|| {
        let reports = [
            allreduce(command(&format!("{MPIRUN} {TCP}")), &program)?,
            through_softroce(STACKS[0].1, &program)?,
            through_softroce(STACKS[1].1, &program)?,
        ];
        let mut figures = [0.0; 9];
        for (index, time) in figures.iter_mut().enumerate() {
            *time = figure(&reports[index / 3], &SIZES[index % 3].1.to_string())?;
        }
        Ok(figures)
    })?;
    let (tcp, ours) = figures.split_at(SIZES.len());
    for ((stack, _), ours) in STACKS.iter().zip(ours.chunks(SIZES.len())) {
        for (((size, ..), ours), tcp) in SIZES.iter().zip(ours).zip(tcp) {
            let work = format!("Allreduce, Open MPI over {stack}, {size}");
            table.add(&work, "µs", ours, ("Open MPI on TCP", tcp), Target::None);
        }
    }
    Ok(())
}
