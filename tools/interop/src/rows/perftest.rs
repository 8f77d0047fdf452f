//! Unmodified perftest clients in the guest, against the responder.

use std::fs;

use anyhow::{Result, ensure};

use crate::lab::{HOST_CONTROL, IPV4, IPV6, Network, VLAN_IPV4, VLAN_IPV6};
use crate::perftest::{Perftest, all_executed};
use crate::responder::{RECORDING, RECOVERY, Responder, check_recording};
use crate::table::Row;
use crate::trial::Trial;

const TESTS: [&str; 5] = ["write_bw", "read_bw", "send_bw", "atomic_bw", "read_lat"];

pub fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for (network, mtu, quick) in [
        (IPV4, 1024, true),
        (IPV4, 4096, false),
        (IPV6, 1024, false),
        (IPV6, 4096, true),
    ] {
        let runs = TESTS.map(|test| Perftest {
            network,
            mtu,
            ..Perftest::new(test)
        });
        rows.push(served(&format!("{}-mtu{mtu}", network.name), "", runs).quick_if(quick));
    }
    for (network, mtu) in [(IPV4, 1024), (IPV6, 4096)] {
        for test in TESTS {
            let name = format!("perftest/loss-{test}-{}-mtu{mtu}", network.name);
            let quick = network == IPV4 && ["write_bw", "read_bw", "atomic_bw"].contains(&test);
            rows.push(
                Row::new(name, move |trial| with_loss(trial, test, network, mtu)).quick_if(quick),
            );
        }
    }
    rows.extend(variations());
    rows.extend([IPV4, IPV6, VLAN_IPV4, VLAN_IPV6].map(own_address));
    rows
}

fn variations() -> [Row; 7] {
    let four_qps = |test| Perftest {
        qps: 4,
        ..Perftest::new(test)
    };
    let all_sizes = |test| Perftest {
        size: None,
        iterations: 5,
        ..Perftest::new(test)
    };
    let with = |test, options| Perftest {
        options,
        ..Perftest::new(test)
    };
    let elsewhere = Perftest {
        server: HOST_CONTROL,
        ..with("write_bw", "-p 18600")
    };
    [
        served(
            "four-qps",
            "",
            ["write_bw", "read_bw", "send_bw"].map(four_qps),
        )
        .quick(),
        served("all-sizes-write", "", [all_sizes("write_bw")]).quick(),
        served(
            "all-sizes-read-send",
            "",
            ["read_bw", "send_bw"].map(all_sizes),
        ),
        served(
            "uc",
            "",
            [with("write_bw", "-c UC"), with("send_bw", "-c UC")],
        )
        .quick(),
        served(
            "compare-swap",
            "",
            [
                with("atomic_bw", "-A CMP_AND_SWAP"),
                Perftest::new("atomic_lat"),
            ],
        ),
        served(
            "listen",
            &format!("--listen {HOST_CONTROL}:18600"),
            [elsewhere],
        )
        .quick(),
        served(
            "told-the-test",
            "--test write_bw --size 10001",
            [Perftest::new("write_bw")],
        )
        .quick(),
    ]
}

/// One responder serves these clients, one after the other.
fn served(name: &str, options: &str, runs: impl Into<Vec<Perftest>>) -> Row {
    let (options, runs) = (options.to_owned(), runs.into());
    Row::new(format!("perftest/{name}"), move |trial| {
        let responder = Responder::start(trial, &format!("{options} --pcap {RECORDING}"))?;
        runs.iter().try_for_each(|run| run.run_client(trial))?;
        let summary = responder.stop()?;
        trial.note(format!("{} packets", summary.outcome("executed")));
        all_executed(summary.clean()?, &runs)?;
        check_recording(trial)
    })
}

/// The responder answers ARP, ND and TCP itself.
fn own_address(network: Network) -> Row {
    let server = if network.is_tagged() {
        VLAN_IPV4.spare
    } else {
        IPV4.spare
    };
    let mut options = format!("--ip {server}");
    if network.spare != server {
        options += &format!(" --ip {}", network.spare);
    }
    let runs = ["write_bw", "read_bw"].map(|test| Perftest {
        network,
        server,
        ..Perftest::new(test)
    });
    served(&format!("own-address-{}", network.name), &options, runs)
        .quick_if([IPV6, VLAN_IPV4].contains(&network))
}

fn with_loss(trial: &Trial<'_>, test: &'static str, network: Network, mtu: u64) -> Result<()> {
    let plain = Perftest::new(test);
    let run = Perftest {
        network,
        mtu,
        size: plain.size.map(|size| size.min(mtu + 1)),
        // With 1000 frames each way, the chance that none is lost is 2 in a billion.
        iterations: 1000,
        // A lost tail costs one timeout, and rxe retries without limit.
        timeout: 14,
        // A short window keeps go-back-N short, and ACKs from being coalesced.
        options: if test.ends_with("_bw") { "-t 4" } else { "" },
        ..plain
    };
    let responder = Responder::start(trial, &format!("--dump regions --pcap {RECORDING}"))?;
    trial.lab.lose(2)?;
    run.run_client(trial)?;
    let summary = responder.stop()?;
    trial.note(trial.lab.lost_both_ways()?);
    let (naks, duplicates) = (summary.outcome("naked"), summary.outcome("duplicate"));
    trial.note(format!("{naks} NAKs, {duplicates} duplicates"));
    // A gap shows only if a later request is under way, and a lost ACK is covered by the next.
    ensure!(naks > 0 || test == "read_lat", "no lost request drew a NAK");
    ensure!(
        duplicates > 0 || ["write_bw", "send_bw"].contains(&test),
        "no lost response was asked for again"
    );
    if test == "atomic_bw" {
        let sum = sum_of_words(trial)?;
        ensure!(
            sum == run.iterations,
            "{} additions of 1 made {sum}",
            run.iterations
        );
    }
    all_executed(summary.no_false_alarm(&RECOVERY)?, &[run])?;
    check_recording(trial)
}

/// Over all the dumped regions, since perftest spreads its additions over many words.
fn sum_of_words(trial: &Trial<'_>) -> Result<u64> {
    let mut sum = 0;
    for file in fs::read_dir(trial.file("regions"))? {
        let bytes = fs::read(file?.path())?;
        sum += bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes)
            .sum::<u64>();
    }
    Ok(sum)
}
