//! A million packets, read by `softroce check` and by tshark; and `check` with many queue pairs.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::captures::{self, write_pcap};
use crate::formats;
use crate::process::{command, program};
use crate::table::{Table, Target};

const PACKETS: u32 = 1_000_000;

pub fn measure(table: &mut Table) -> Result<()> {
    let directory = tempfile::tempdir()?;
    beside_tshark(&directory.path().join("writes.pcap"), table)?;
    for packets in [PACKETS / 10, PACKETS, PACKETS * 10] {
        table.add_size(
            &format!("Its peak memory at {packets} packets"),
            peak_memory(packets)?,
        );
    }
    with_many_qps(directory.path(), table)?;
    formats::measure(directory.path(), table)
}

fn beside_tshark(path: &Path, table: &mut Table) -> Result<()> {
    let file = File::create(path)?;
    write_pcap(&file, captures::writes(PACKETS, false))?;
    // Writing it to the disk would take a core during the first round.
    file.sync_all()?;
    let [ours, theirs] = table.repeat(|| {
        let times = [judge("check", path, "icrc_good", PACKETS)?, tshark(path)?];
        Ok(times.map(|milliseconds| f64::from(PACKETS) / milliseconds))
    })?;
    table.add(
        "`check`, a million packets",
        "kpps",
        &ours,
        ("`tshark -T fields`", &theirs),
        Target::AtLeast(100.0),
    );
    Ok(fs::remove_file(path)?)
}

fn with_many_qps(directory: &Path, table: &mut Table) -> Result<()> {
    let [clean, unexplained] = ["clean", "unexplained"]
        .map(|name| move |qps: u32| directory.join(format!("{name}-{qps}.pcap")));
    for qps in [30_000, 3000] {
        write_pcap(File::create(clean(qps))?, captures::short_connections(qps))?;
    }
    for qps in [1000, 10] {
        write_pcap(
            File::create(unexplained(qps))?,
            captures::random_icrcs(2000, qps),
        )?;
    }
    let [many, few, many_bad, few_bad] = table.repeat(|| {
        let clean = |qps| judge("check", &clean(qps), "icrc_good", 4 * qps);
        let unexplained = |qps| judge("check", &unexplained(qps), "icrc_bad", 2000);
        Ok([
            clean(30_000)?,
            clean(3000)?,
            unexplained(1000)?,
            unexplained(10)?,
        ])
    })?;
    table.add(
        "`check`, 30,000 QPs",
        "ms",
        &many,
        ("3,000 QPs", &few),
        Target::AtMost(12.0),
    );
    table.add(
        "`check`, 2,000 unexplained ICRCs on 1,000 QPs",
        "ms",
        &many_bad,
        ("on 10 QPs", &few_bad),
        Target::AtMost(2.0),
    );
    Ok(())
}

/// Gives the command a file that is in the page cache. Returns its milliseconds and its output.
pub fn timed(command: &mut Command, input: &Path) -> Result<(f64, Output)> {
    io::copy(&mut File::open(input)?, &mut io::sink())?;
    let start = Instant::now();
    let output =
        (command.output()).with_context(|| format!("{:?} did not start", command.get_program()))?;
    Ok((start.elapsed().as_secs_f64() * 1e3, output))
}

/// The milliseconds that softroce takes to count so many packets under this name in its report.
pub fn judge(arguments: &str, path: &Path, counter: &str, packets: u32) -> Result<f64> {
    let mut softroce = Command::new(program("softroce")?);
    softroce.args(arguments.split(' ')).arg("--json").arg(path);
    let (time, output) = timed(softroce.current_dir(path.with_file_name("")), path)?;
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("{softroce:?}: {}", String::from_utf8_lossy(&output.stderr)))?;
    ensure!(
        report["packets"][counter] == packets
            && output.status.success() == (counter == "icrc_good"),
        "{softroce:?} did not judge every packet rightly"
    );
    Ok(time)
}

fn tshark(path: &Path) -> Result<f64> {
    let fields = "-e infiniband.bth.opcode -e infiniband.bth.destqp -e infiniband.bth.psn";
    let (time, output) = timed(
        command(&format!("tshark -T fields {fields} -n -r")).arg(path),
        path,
    )?;
    ensure!(
        output.stdout.iter().filter(|byte| **byte == b'\n').count() == PACKETS as usize,
        "tshark did not read every packet"
    );
    Ok(time)
}

/// Asked while `check` waits for the end of its input.
fn peak_memory(packets: u32) -> Result<u64> {
    let mut command = Command::new(program("softroce")?);
    let mut check = command
        .args(["check", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()?;
    write_pcap(
        check.stdin.as_mut().context("no standard input")?,
        captures::writes(packets, false),
    )?;
    let status = fs::read_to_string(format!("/proc/{}/status", check.id()))?;
    ensure!(
        check.wait()?.success(),
        "check found errors in good traffic"
    );
    Ok(status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .context("no VmHWM")?
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()?
        << 10)
}
