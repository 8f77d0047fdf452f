//! Faults on demand, the sender suite and the answer profiles, with rxe as the sender.

use anyhow::{Result, ensure};

use crate::perftest::{Perftest, all_executed};
use crate::responder::{RECORDING, RECOVERY, Responder, check_recording};
use crate::table::Row;
use crate::trial::Trial;

/// Every kind that a connection survives.
const FAULTS: &str = "--fault drop,dir=both,rate=1% --fault corrupt,every=97 --fault duplicate,dir=both,every=31 \
    --fault reorder,every=53 --fault delay,by=2ms,every=71 --fault delay-nak,by=3ms,every=2 --fault credits,every=5 \
    --fault nak,code=sequence,every=89 --fault rnr,op=send,every=83 --fault cnp,every=50 --fault wrap";

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (test, passes) in [("write_bw", 16), ("read_bw", 11), ("send_bw", 17)] {
        let name = format!("faults/suite-{test}");
        rows.push(
            Row::new(name, move |trial| suite(trial, test, passes)).quick_if(test != "send_bw"),
        );
    }
    let over_cm = "-t 8 -R --use_old_post_send";
    rows.extend([
        served("every-kind-write", FAULTS, "write_bw", over_cm).quick(),
        served("every-kind-read", FAULTS, "read_bw", "-t 8"),
        served("every-kind-send", FAULTS, "send_bw", "-t 8"),
        served("profile-connectx", "--profile connectx", "write_bw", "").quick(),
        served("profile-connectx-read", "--profile connectx", "read_bw", ""),
        served("profile-rxe", "--profile rxe", "send_bw", ""),
    ]);
    rows
}

fn client(test: &'static str, iterations: u64, options: &'static str) -> Perftest {
    Perftest {
        mtu: 1024,
        size: Some(3000),
        iterations,
        timeout: 15,
        options,
        ..Perftest::new(test)
    }
}

fn suite(trial: &Trial<'_>, test: &'static str, passes: usize) -> Result<()> {
    let options = format!("--suite --sender patience=10s --pcap {RECORDING}");
    let responder = Responder::start(trial, &options)?;
    let run = client(test, 100_000, "-t 8");
    // The last scenario's fatal NAK ends it.
    let _sender = trial.guest(&format!("{} {}", run.command(), run.server))?;
    let summary = responder.finish()?;
    let count = |grade| {
        summary
            .events("scenario")
            .filter(|score| score["grade"] == grade)
            .count()
    };
    trial.note(format!(
        "{} scenarios passed, {} do not apply",
        count("pass"),
        count("skip")
    ));
    ensure!(
        count("pass") == passes,
        "{} scenarios passed, not {passes}",
        count("pass")
    );
    summary.no_false_alarm(&RECOVERY)?;
    check_recording(trial)
}

fn served(name: &str, options: &'static str, test: &'static str, of_client: &'static str) -> Row {
    Row::new(format!("faults/{name}"), move |trial| {
        let responder = Responder::start(trial, &format!("{options} --pcap {RECORDING}"))?;
        let run = client(test, 300, of_client);
        run.run_client(trial)?;
        let summary = responder.stop()?;
        let marked = ["packet", "fault"]
            .into_iter()
            .flat_map(|kind| summary.events(kind));
        let injected = marked.filter(|event| event["injected"].is_string()).count();
        ensure!(
            (injected > 0) == (options == FAULTS),
            "{injected} packets are marked as injected"
        );
        summary.no_false_alarm(&RECOVERY)?;
        if !of_client.contains("-R") {
            all_executed(&summary, &[run])?;
        }
        check_recording(trial)
    })
}
