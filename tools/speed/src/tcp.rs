//! What people use where there is no RDMA.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};

use crate::network::{FAR, Network};
use crate::process::{Running, command, output};

/// In Gb/s.
pub fn iperf(network: &Network) -> Result<f64> {
    let _server = Running::listening(
        &mut network.far("iperf3 --server"),
        &mut network.far("ss -ltn"),
        5201,
    )?;
    let report = output(&mut command(&format!(
        "iperf3 --client {FAR} --time 1 --length 64K --json"
    )))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    Ok(report["end"]["sum_received"]["bits_per_second"]
        .as_f64()
        .context("iperf3 gave no rate")?
        / 1e9)
}

/// How two programs reach each other.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    Veth,
    Loopback,
    SharedMemory,
}

/// In Gb/s, with tagged messages, which is the fastest that it offers over TCP.
pub fn ucx_bandwidth(network: &Network, route: Route, size: u64, count: u64) -> Result<f64> {
    const OVERALL_BANDWIDTH: usize = 5;
    let test = format!("-t tag_bw -s {size} -n {count} -w {}", count / 20);
    Ok(ucx(network, route, &test, OVERALL_BANDWIDTH)? * f64::from(8 << 20) / 1e9)
}

/// The median of half a round trip, in microseconds. `wait` is `poll` or `sleep`.
pub fn ucx_latency(network: &Network, route: Route, count: u64, wait: &str) -> Result<f64> {
    const MEDIAN_LATENCY: usize = 1;
    let test = format!("-t tag_lat -s 8 -n {count} -E {wait}");
    ucx(network, route, &test, MEDIAN_LATENCY)
}

fn ucx(network: &Network, route: Route, test: &str, column: usize) -> Result<f64> {
    let at_server = |line| match route {
        Route::Veth => network.far(line),
        _ => command(line),
    };
    let (transports, devices, address) = match route {
        Route::Veth => ("tcp", ["far", "near"], FAR),
        Route::Loopback => ("tcp", ["lo"; 2], Ipv4Addr::LOCALHOST.into()),
        Route::SharedMemory => ("posix,cma", ["all"; 2], Ipv4Addr::LOCALHOST.into()),
    };
    // It looks for the interface in sysfs, which shows the namespace that mounted it.
    let script = |device, server| {
        let variables = format!("UCX_TLS={transports} UCX_NET_DEVICES={device}");
        format!("mount -t sysfs none /sys && {variables} exec ucx_perftest {test} -f {server}")
    };
    let shell = "unshare --mount sh -c";
    let _server = Running::listening(
        at_server(shell).arg(script(devices[0], String::new())),
        &mut at_server("ss -ltn"),
        13337,
    )?;
    let report = output(command(shell).arg(script(devices[1], address.to_string())))?;
    let figures = report.lines().filter_map(|line| {
        let numbers = line.split_whitespace().map(str::parse::<f64>);
        numbers.flatten().nth(column)
    });
    { figures }
        .next_back()
        .with_context(|| format!("ucx_perftest gave no result: {report}"))
}
