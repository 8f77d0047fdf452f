//! The example sender with our adapters, beside the same design with no peer.
//!
//! The design is tiny, so a larger one sees the same cost for each cycle as a smaller share.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::process::{Running, command, output, program};
use crate::programs::{figure, source};
use crate::table::{Table, Target};

const RESPONDER: &str = "--quiet --qp qpn=0x11,peer-qpn=0x22,psn=0xfffff0,mtu=256 --mr va=0x7f1234560000,len=64M,rkey=0x1234";
/// On average, with the pause between two.
const CYCLES_PER_PACKET: u64 = 77;

fn add(table: &mut Table, work: &str, ours: &[f64], alone: &[f64]) {
    let beside = ("the design alone", alone);
    table.add(work, "ns a cycle", ours, beside, Target::None);
}

fn verilate(folder: &Path) -> Result<()> {
    let libraries = program("softroce")?.with_file_name("");
    let link = format!("-L{0} -Wl,-rpath,{0} -lsoftroce_dpi", libraries.display());
    let sources = [
        "../../dpi/softroce_pkg.sv",
        "../../dpi/softroce_axis.sv",
        "../../sender/write_sender.v",
        "source.v",
        "bench.sv",
    ];
    let mut verilator = command("verilator --binary -j 2 --top-module bench --Mdir");
    verilator.arg(folder).args(["-LDFLAGS", &link]);
    output(verilator.args(sources.map(source))).map(drop)
}

fn seconds(run: impl FnOnce() -> Result<String>) -> Result<f64> {
    let start = Instant::now();
    run().map(|_| start.elapsed().as_secs_f64())
}

fn on_cable(mut bench: Command, cable: &Path) -> Result<String> {
    bench.arg(format!("+cable={}", cable.display()));
    let mut bench = Running(bench.stdout(Stdio::null()).spawn()?);
    while !cable.exists() {
        ensure!(bench.0.try_wait()?.is_none(), "the bench did not listen");
    }
    let mut responder = Command::new(program("softroce-responder")?);
    responder.args(RESPONDER.split(' '));
    let report = output(responder.args(["--ip", "198.18.0.1", "--sim"]).arg(cable))?;
    ensure!(bench.0.wait()?.success(), "the bench failed:\n{report}");
    Ok(report)
}

pub fn dpi(table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    verilate(folder.path())?;
    for (bus, packets, idle) in [("a busy bus", 30_000, 100), ("an idle bus", 4, 3_000_000)] {
        let bench = || {
            let mut bench = Command::new(folder.path().join("Vbench"));
            bench.args([format!("+packets={packets}"), format!("+idle={idle}")]);
            bench
        };
        let [ours, cable, alone] = table.repeat(|| {
            let times = [
                seconds(|| output(bench().arg(format!("+responder={RESPONDER}"))))?,
                seconds(|| on_cable(bench(), &folder.path().join("cable")))?,
                seconds(|| output(&mut bench()))?,
            ];
            Ok(times.map(|time| time * 1e9 / (packets * CYCLES_PER_PACKET + idle) as f64))
        })?;
        add(table, &format!("Verilator with DPI, {bus}"), &ours, &alone);
        add(table, "The same on the cable", &cable, &alone);
    }
    Ok(())
}

pub fn cocotb(table: &mut Table) -> Result<()> {
    const PACKETS: u64 = 400;
    const IDLE: u64 = 300_000;
    output(command("python3 -c").arg("import softroce.cocotb"))
        .context("this part needs `pip install './tools/python[cocotb]'`")?;
    let folder = tempfile::tempdir()?;
    let [busy, busy_alone, idle, idle_alone] = table.repeat(|| {
        let mut bench = command("python3 -B");
        bench.arg(source("cocotb_bench.py")).arg(folder.path());
        let report = output(bench.args([&PACKETS.to_string(), &IDLE.to_string(), RESPONDER]))?;
        figure(&report, "acknowledged")?;
        let per_cycle =
            |name, cycles: u64| anyhow::Ok(figure(&report, name)? * 1e9 / cycles as f64);
        Ok([
            per_cycle("busy-responder", PACKETS * CYCLES_PER_PACKET)?,
            per_cycle("busy-alone", PACKETS * CYCLES_PER_PACKET)?,
            per_cycle("idle-responder", IDLE)?,
            per_cycle("idle-alone", IDLE)?,
        ])
    })?;
    add(table, "Icarus with cocotb, a busy bus", &busy, &busy_alone);
    add(table, "Icarus with cocotb, an idle bus", &idle, &idle_alone);
    Ok(())
}
