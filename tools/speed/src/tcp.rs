//! What people use where there is no RDMA.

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

/// Tagged messages, which is the fastest that it offers over TCP.
pub fn ucx(network: &Network) -> Result<f64> {
    const OVERALL_BANDWIDTH: usize = 5;
    // It looks for the interface in sysfs, which shows the namespace that mounted it.
    let script = |end, server| {
        let test = "ucx_perftest -t tag_bw -s 65536 -n 20000 -w 500 -f";
        format!(
            "mount -t sysfs none /sys && UCX_TLS=tcp UCX_NET_DEVICES={end} exec {test} {server}"
        )
    };
    let (mut server, mut client) = (
        network.far("unshare --mount sh -c"),
        command("unshare --mount sh -c"),
    );
    let _server = Running::listening(
        server.arg(script("far", String::new())),
        &mut network.far("ss -ltn"),
        13337,
    )?;
    let report = output(client.arg(script("near", FAR.to_string())))?;
    let figures = report.lines().map(|line| {
        line.split_whitespace()
            .filter_map(|word| word.parse::<f64>().ok())
            .nth(OVERALL_BANDWIDTH)
    });
    let mebibytes = figures
        .flatten()
        .next_back()
        .with_context(|| format!("ucx_perftest gave no rate: {report}"))?;
    Ok(mebibytes * f64::from(8 << 20) / 1e9)
}
