//! What a user gets with no options: stock perftest under `softroce run`, beside ucx_perftest.

use anyhow::{Context, Result};

use crate::network::{FAR, Network};
use crate::process::{Running, command, output, program};
use crate::table::{Table, Target};
use crate::tcp::{self, Route};

/// What one run of a bandwidth test moves.
const BYTES: u64 = 2 << 30;
const ROUND_TRIPS: u64 = 50_000;
const SIZES: [(&str, u64); 4] = [
    ("4 KiB", 4 << 10),
    ("64 KiB", 64 << 10),
    ("1 MiB", 1 << 20),
    ("8 MiB", 8 << 20),
];

/// The figure in that column of a perftest client's line of results.
pub fn figure(report: &str, column: usize) -> Result<f64> {
    let results = report.lines().skip_while(|it| !it.contains("#iterations"));
    let mut figures = results.filter_map(|it| it.split_whitespace().nth(column)?.parse().ok());
    (figures.next().filter(|figure| *figure > 0.0))
        .with_context(|| format!("perftest gave no result: {report}"))
}

/// `prefix` goes before both ends.
fn perftest(network: &Network, route: Route, prefix: &str, test: &str) -> Result<String> {
    let run = format!("{prefix} {} run", program("softroce")?.display());
    let [mut server, mut list, mut client] = match route {
        Route::Veth => [
            network.far(&format!("{run} --iface far -- {test} -F")),
            network.far("ss -ltn"),
            command(&format!("{run} --iface near -- {test} -F {FAR}")),
        ],
        _ => [
            command(&format!("{run} -- {test} -F")),
            command("ss -ltn"),
            command(&format!("{run} -- {test} -F 127.0.0.1")),
        ],
    };
    let mut server = Running::listening(&mut server, &mut list, 18515)?;
    let report = output(&mut client)?;
    server.0.wait()?;
    Ok(report)
}

/// In Gb/s.
fn bandwidth(network: &Network, route: Route, test: &str, size: u64, bytes: u64) -> Result<f64> {
    // perftest's search for the peak takes the square of the count.
    let test = format!("{test} -s {size} -n {} -N --report_gbits", bytes / size);
    figure(&perftest(network, route, "", &test)?, 3)
}

/// The median of half a round trip, in microseconds.
fn latency(network: &Network, route: Route, prefix: &str, test: &str) -> Result<f64> {
    let test = format!("{test} -s 8 -n {ROUND_TRIPS}");
    figure(&perftest(network, route, prefix, &test)?, 4)
}

pub fn on_one_host(network: &Network, table: &mut Table) -> Result<()> {
    for (name, size) in SIZES {
        let ours = |test| bandwidth(network, Route::Loopback, test, size, BYTES);
        let theirs = |route| tcp::ucx_bandwidth(network, route, size, BYTES / size);
        let [write, read, send, tcp, memory] = table.repeat(|| {
            Ok([
                ours("ib_write_bw")?,
                ours("ib_read_bw")?,
                ours("ib_send_bw")?,
                theirs(Route::Loopback)?,
                theirs(Route::SharedMemory)?,
            ])
        })?;
        let target = if size == 64 << 10 {
            Target::AtLeast(1.0)
        } else {
            Target::None
        };
        let work = format!("One host, `ib_write_bw`, {name}");
        table.add(
            &work,
            "Gb/s",
            &write,
            ("UCX on shared memory", &memory),
            target,
        );
        for (test, ours) in [("write", write), ("read", read), ("send", send)] {
            let work = format!("One host, `ib_{test}_bw`, {name}");
            table.add(
                &work,
                "Gb/s",
                &ours,
                ("UCX on TCP", &tcp),
                Target::AtLeast(2.0),
            );
        }
    }
    let ours = |prefix, test| latency(network, Route::Loopback, prefix, test);
    let [send, write, read, one_core, tcp] = table.repeat(|| {
        Ok([
            ours("", "ib_send_lat")?,
            ours("", "ib_write_lat")?,
            ours("", "ib_read_lat")? / 2.0,
            ours("taskset --cpu-list 0", "ib_send_lat")?,
            tcp::ucx_latency(network, Route::Loopback, ROUND_TRIPS, "poll")?,
        ])
    })?;
    for (work, ours, target) in [
        ("One host, `ib_send_lat`", &send, Target::AtMost(0.33)),
        ("One host, `ib_write_lat`", &write, Target::AtMost(1.0)),
        ("One host, half of `ib_read_lat`", &read, Target::None),
    ] {
        table.add(work, "µs", ours, ("UCX on TCP", &tcp), target);
    }
    let (work, beside) = (
        "`ib_send_lat`, both ends on one core",
        ("on two", &send[..]),
    );
    table.add(work, "µs", &one_core, beside, Target::AtMost(20.0));
    with_events(network, ("One host", Route::Loopback), table)
}

/// The programs block until a message has come, where the others poll.
fn with_events(network: &Network, (name, route): (&str, Route), table: &mut Table) -> Result<()> {
    let [ours, tcp] = table.repeat(|| {
        Ok([
            latency(network, route, "", "ib_send_lat -e")?,
            tcp::ucx_latency(network, route, ROUND_TRIPS / 5, "sleep")?,
        ])
    })?;
    let (work, beside) = (
        format!("{name}, `ib_send_lat -e`"),
        ("UCX on TCP, asleep", &tcp[..]),
    );
    table.add(&work, "µs", &ours, beside, Target::AtMost(0.5));
    Ok(())
}

pub fn across_veth(network: &Network, table: &mut Table) -> Result<()> {
    const SIZE: u64 = 64 << 10;
    let write = |test| bandwidth(network, Route::Veth, test, SIZE, BYTES);
    let [large, small, tcp, send_lat, write_lat, tcp_lat] = table.repeat(|| {
        Ok([
            write("ib_write_bw -m 4096")?,
            write("ib_write_bw -m 1024")?,
            tcp::ucx_bandwidth(network, Route::Veth, SIZE, BYTES / SIZE)?,
            latency(network, Route::Veth, "", "ib_send_lat")?,
            latency(network, Route::Veth, "", "ib_write_lat")?,
            tcp::ucx_latency(network, Route::Veth, ROUND_TRIPS, "poll")?,
        ])
    })?;
    for (mtu, ours, target) in [(4096, large, 2.0), (1024, small, 1.0)] {
        let work = format!("veth, `ib_write_bw`, 64 KiB, MTU {mtu}");
        table.add(
            &work,
            "Gb/s",
            &ours,
            ("UCX on TCP", &tcp),
            Target::AtLeast(target),
        );
    }
    for (work, ours, target) in [
        ("veth, `ib_send_lat`", send_lat, Target::AtMost(0.8)),
        ("veth, `ib_write_lat`", write_lat, Target::None),
    ] {
        table.add(work, "µs", &ours, ("UCX on TCP", &tcp_lat), target);
    }
    with_events(network, ("veth", Route::Veth), table)
}
