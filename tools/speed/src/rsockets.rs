//! Stock rstream on our rsockets, beside the same program on TCP.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::process::{Running, command, output, program};
use crate::table::{Table, Target};

const PORT: u16 = 7471;

/// From the client's line of results, counted from its end.
fn figure(mut client: Command, mut server: Running, column: usize) -> Result<f64> {
    let report = output(client.args(["-s", "127.0.0.1"]))?;
    server.0.wait()?;
    let figure = report.split_whitespace().nth_back(column);
    (figure.and_then(|it| it.parse().ok()))
        .with_context(|| format!("rstream gave no result: {report}"))
}

fn on_rsockets(options: &str, column: usize) -> Result<f64> {
    let softroce = program("softroce")?;
    let line = format!("{} run -- rstream {options}", softroce.display());
    // The client's request is repeated until the server listens.
    let server = Running(command(&line).stdout(Stdio::null()).spawn()?);
    figure(command(&line), server, column)
}

fn on_tcp(options: &str, column: usize) -> Result<f64> {
    let line = format!("rstream -T sockets {options}");
    let server = Running::listening(&mut command(&line), &mut command("ss -ltn"), PORT)?;
    figure(command(&line), server, column)
}

pub fn measure(table: &mut Table) -> Result<()> {
    for (work, unit, options, column) in [
        ("`rstream`, 64 bytes", "µs", "-S 64 -C 1 -I 30000", 0),
        ("`rstream`, 64 KiB", "Gb/s", "-S 65536 -C 1000 -I 10", 1),
    ] {
        let [ours, tcp] =
            table.repeat(|| Ok([on_rsockets(options, column)?, on_tcp(options, column)?]))?;
        table.add(work, unit, &ours, ("`rstream` on TCP", &tcp), Target::None);
    }
    Ok(())
}
