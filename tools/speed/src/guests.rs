//! Stock perftest between two emulated guests, on softroce and on rxe.

use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Running, command, output, program};
use crate::stock::figure;
use crate::table::{Table, Target};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../lab/rxe-lab");

struct Lab<'a> {
    name: &'a str,
    is_ours: bool,
}

impl Lab<'_> {
    fn command(&self, line: &str) -> Command {
        let mut command = command(&format!("{LAB} {line}"));
        command.env("RXE_LAB", self.name);
        command
    }

    fn in_both(&self, line: &str) -> Result<()> {
        ["guest", "guest2"]
            .iter()
            .try_for_each(|guest| output(&mut self.command(&format!("{guest} {line}"))).map(drop))
    }

    /// The figure in that column of the client's line of results.
    fn perftest(&self, prefix: &str, line: &str, column: usize) -> Result<f64> {
        // Under emulation perftest may fail to calibrate its clock, and then gives no figure.
        const NO_CLOCK: &str = "Correlation coefficient";
        let mut report = self.report(prefix, line)?;
        for _ in 0..3 {
            if report.contains(NO_CLOCK) {
                report = self.report(prefix, line)?;
            }
        }
        figure(&report, column).with_context(|| line.to_owned())
    }

    /// The results go to standard error too, with the client's counts of retransmissions, so that
    /// an odd round can be explained.
    fn report(&self, prefix: &str, line: &str) -> Result<String> {
        const RETRIES: &str = "cd /sys/class/infiniband/*/ports/1/hw_counters && \
                               grep -s . *seq_err *timeout_err *retry_err";
        let line = format!("{line} -F -x 1 -u 20");
        let mut server = Running::listening(
            &mut self.command(&format!("guest {prefix} {line}")),
            &mut self.command("guest ss -ltn"),
            18515,
        )?;
        let script = format!("{line} 198.18.0.2 && {{ {RETRIES}; true; }}");
        let report = output(self.command(&format!("guest2 {prefix} sh -c")).arg(script))?;
        let results = report
            .lines()
            .skip_while(|it| !it.contains("#iterations"))
            .skip(1);
        let words = results
            .flat_map(str::split_whitespace)
            .filter(|it| !it.starts_with("--"));
        eprintln!("{prefix} {line}: {}", Vec::from_iter(words).join(" "));
        server.0.wait()?;
        Ok(report)
    }

    /// In Gb/s and microseconds.
    fn figures(&self, prefix: &str) -> Result<[f64; 2]> {
        Ok([
            self.perftest(prefix, "ib_write_bw -n 1000 -t 16 --report_gbits", 3)?,
            self.perftest(prefix, "ib_send_lat -n 1000", 4)?,
        ])
    }

    /// With rxe off the interface, where it would look at every packet too.
    fn without_rxe<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.in_both("rdma link delete rxe0")?;
        let outcome = work();
        self.in_both("rdma link add rxe0 type rxe netdev eth0")?;
        outcome
    }
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        if self.is_ours
            && let Err(error) = output(&mut self.command("down"))
        {
            eprintln!("{error}");
        }
    }
}

pub fn measure(name: Option<&str>, table: &mut Table) -> Result<()> {
    let lab = Lab {
        name: name.unwrap_or("speed"),
        is_ours: name.is_none(),
    };
    if lab.is_ours {
        output(&mut lab.command("up 2"))?;
    }
    let run = format!(
        "env TMPDIR=/run {} run --quiet --iface eth0 --",
        program("softroce")?.display()
    );
    let [bandwidth, latency, rxe_bandwidth, rxe_latency] = table.repeat(|| {
        let [bandwidth, latency] = lab.without_rxe(|| lab.figures(&run))?;
        let [rxe_bandwidth, rxe_latency] = lab.figures("")?;
        Ok([bandwidth, latency, rxe_bandwidth, rxe_latency])
    })?;
    table.add(
        "`ib_write_bw`, emulated guests",
        "Gb/s",
        &bandwidth,
        ("rxe", &rxe_bandwidth),
        Target::AtLeast(2.0),
    );
    table.add(
        "`ib_send_lat`, emulated guests",
        "µs",
        &latency,
        ("rxe", &rxe_latency),
        Target::AtMost(1.0),
    );
    Ok(())
}
