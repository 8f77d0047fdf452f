//! What a program pays under `softroce run` to start, connect, register and call the C library.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::Result;

use crate::process::{command, output, program};
use crate::programs::{compile, figure};
use crate::table::{Table, Target};

const CONNECTIONS: u32 = 10_000;

pub fn measure(table: &mut Table) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let setup = compile("cc", "setup", "-libverbs -lrdmacm", folder.path())?;
    starting(table)?;
    connecting(&setup, table)?;
    registering(&setup, table)?;
    calling(&setup, table)
}

fn under_run(setup: &Path, work: &str) -> Result<String> {
    let mut run = Command::new(program("softroce")?);
    output(run.args(["run", "--"]).arg(setup).args(work.split(' ')))
}

fn starting(table: &mut Table) -> Result<()> {
    const RUNS: u32 = 10;
    let milliseconds = |run: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        (0..RUNS).try_for_each(|_| run())?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e3 / f64::from(RUNS))
    };
    let ours = |options: &[&str]| {
        milliseconds(&|| {
            let mut run = Command::new(program("softroce")?);
            output(run.arg("run").args(options).args(["--", "ibv_devinfo"])).map(drop)
        })
    };
    // It fails, since it finds no device.
    let bare = || Ok(command("ibv_devinfo").output().map(drop)?);
    let [local, interface, bare] = table.repeat(|| {
        Ok([
            ours(&[])?,
            ours(&["--iface", "near"])?,
            milliseconds(&bare)?,
        ])
    })?;
    for (work, ours) in [
        ("`softroce run -- ibv_devinfo`", local),
        ("The same with `--iface`", interface),
    ] {
        table.add(work, "ms", &ours, ("with no device", &bare), Target::None);
    }
    Ok(())
}

/// The microseconds for one connection that is made, carries a byte each way, and is closed.
fn tcp_connection() -> Result<f64> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (address, start) = (listener.local_addr()?, Instant::now());
    let greet = |mut stream: TcpStream| stream.write_all(&[0]).and(stream.read_exact(&mut [0]));
    // If it fails, its connections are reset, and the client says so.
    thread::spawn(move || (0..CONNECTIONS).try_for_each(|_| greet(listener.accept()?.0)));
    (0..CONNECTIONS).try_for_each(|_| greet(TcpStream::connect(address)?))?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(CONNECTIONS))
}

fn connecting(setup: &Path, table: &mut Table) -> Result<()> {
    let ours = |way| figure(&under_run(setup, &format!("{way} {CONNECTIONS}"))?, "qp");
    let [by_hand, by_cm, tcp] =
        table.repeat(|| Ok([ours("qps")?, ours("cm")?, tcp_connection()?]))?;
    for (way, ours) in [("`ibv_modify_qp`", by_hand), ("rdma_cm", by_cm)] {
        let work = format!("One of 10,000 QPs, connected by {way}, used and destroyed");
        table.add(&work, "µs", &ours, ("a TCP connection", &tcp), Target::None);
    }
    Ok(())
}

fn registering(setup: &Path, table: &mut Table) -> Result<()> {
    for (what, work) in [
        ("100,000 regions of 1 KiB", "regions 100000 1024 1024"),
        ("100,000 regions of one buffer", "regions 100000 1024 0"),
        ("64 regions of 4 MiB", "regions 64 4194304 4194304"),
    ] {
        let [ours, locking] = table.repeat(|| {
            let report = under_run(setup, work)?;
            Ok([figure(&report, "region")?, figure(&report, "mlock")?])
        })?;
        let work = format!("`ibv_reg_mr` and `ibv_dereg_mr`, one of {what}");
        let beside = ("`mlock` and `munlock`", &locking[..]);
        table.add(&work, "µs", &ours, beside, Target::None);
    }
    Ok(())
}

fn calling(setup: &Path, table: &mut Table) -> Result<()> {
    let figures: [_; 6] = table.repeat(|| {
        let ours = under_run(setup, "calls 50000 6")?;
        let bare = output(Command::new(setup).args(["calls", "50000", "0"]))?;
        let both = |call| anyhow::Ok([figure(&ours, call)?, figure(&bare, call)?]);
        let all = [both("malloc")?, both("mmap")?, both("open")?];
        Ok(std::array::from_fn(|index| 1e3 * all[index / 2][index % 2]))
    })?;
    let works = [
        "`malloc` and `free`, with regions registered",
        "`mmap` and `munmap`, likewise",
        "`open` and `close`",
    ];
    for (work, [ours, bare]) in works.iter().zip(figures.as_chunks().0) {
        table.add(work, "ns", ours, ("without `run`", bare), Target::None);
    }
    Ok(())
}
