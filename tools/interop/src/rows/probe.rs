//! `softroce probe`, against stock perftest servers on rxe.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::lab::{IPV4, IPV6, Network, repository};
use crate::process::build_dir;
use crate::table::Row;
use crate::trial::Trial;

/// One that is fatal comes before the last, so that the probe must connect again.
const SAMPLE: &str =
    "--case gap-is-naked-once,psn-wraps-within-a-write,write-last-with-no-first,qp-forbids-read";

pub fn rows() -> Vec<Row> {
    let row = |name: &str, test, network, options, least| {
        Row::new(format!("probe/{name}"), move |trial| {
            probe(trial, test, network, options, least)
        })
    };
    vec![
        row("write_bw", "write_bw", IPV4, "", 50),
        Row::new("probe/with-peer", with_peer),
        row("read_bw", "read_bw", IPV4, "", 15),
        row("atomic_bw", "atomic_bw", IPV4, "", 10),
        row("send_bw", "send_bw", IPV4, "", 10),
        row("uc", "send_lat", IPV4, "-c UC", 6),
        row("ud", "send_lat", IPV4, "-c UD", 6),
        row("sample-ipv6", "write_bw", IPV6, SAMPLE, 4).quick(),
        row(
            "sample-cm",
            "write_bw",
            IPV4,
            "-R --case gap-is-naked-once,write-last-with-no-first,first-that-holds-the-whole-write",
            3,
        ),
    ]
}

fn with_peer(trial: &Trial<'_>) -> Result<()> {
    let (tools, programs) = (repository("tools"), build_dir()?);
    let line = format!(
        "env PATH={}:/usr/sbin:/usr/bin {tools}/with-peer lab0 {} {} 1 {tools}/lab/rxe-lab guest",
        programs.display(),
        IPV4.host,
        IPV4.guest,
        tools = tools.display()
    );
    let output = trial.host(&line)?.succeed()?;
    trial.note(output.lines().last().unwrap_or_default());
    Ok(())
}

fn probe(trial: &Trial<'_>, test: &str, network: Network, options: &str, least: u64) -> Result<()> {
    let over_cm = options.starts_with("-R");
    let (way, gid) = match over_cm {
        true => ("-R --use_old_post_send".to_owned(), String::new()),
        false if test == "send_lat" => {
            let size = if options.ends_with("UD") { 1024 } else { 8192 };
            (format!("{options} -s {size}"), String::new())
        }
        false => (String::new(), format!("--gid {}", network.guest)),
    };
    let mut server =
        trial.guest_in_a_loop(&format!("ib_{test} -F -x {} {way}", network.gid_index))?;
    trial.await_listener(&mut server, over_cm, 18515)?;
    let line = format!(
        "softroce probe {} --iface lab0 --test {test} -m 1024 {gid} {options} --json",
        IPV4.guest
    );
    let report: Value = serde_json::from_str(&trial.host(&line)?.succeed()?)?;
    let count = |grade: &str| report["counts"][grade].as_u64().unwrap_or(0);
    trial.note(format!(
        "{} passed, {} observed",
        count("pass"),
        count("observed")
    ));
    ensure!(
        count("pass") + count("observed") >= least,
        "too few cases were played"
    );
    Ok(())
}
