//! Memory does not grow with the traffic, and a limit that is reached is said.

use std::time::Duration;

use super::scene::{ACK, Scene};
use super::script::Script;
use super::{feed, named};
use crate::diagnose::findings::MAX_FINDINGS;
use crate::diagnose::flows::MAX_FLOWS;
use crate::diagnose::history::Sent;
use crate::diagnose::{Analyser, Observation, Options};
use crate::rules::Severity;
use crate::wire::{Nak, Operation, Psn, Start};

#[test]
fn a_long_clean_flow_allocates_nothing() {
    let rng = &mut softroce_testing::seeded();
    let mut scene = Scene::random(rng);
    let mut frames = Vec::new();
    for request in scene.requests(&[(Operation::Write, 8); 3000], rng) {
        let ack = scene.answer(ACK, request.headers.bth.psn, 1);
        frames.extend([scene.frame(&request), scene.frame(&ack)]);
    }
    let mut analyser = Analyser::new(scene.declared());
    let (first, rest) = frames.split_at(4200);
    feed(&mut analyser, first);
    assert_eq!(
        allocation_counter::measure(|| feed(&mut analyser, rest)).count_total,
        0
    );
    assert!(analyser.finish().findings.is_empty());
}

#[test]
fn too_many_flows_are_said_and_still_checked() {
    let mut script = Script::new();
    let mut request = script
        .scene
        .message(Operation::Send, 0, 0, Psn::new(0), &mut script.rng)
        .remove(0);
    for host in 0..=MAX_FLOWS as u32 {
        script.scene.client.address = std::net::Ipv4Addr::from(0xc613_0000 + host).into();
        request.headers.bth.version = u8::from(host == MAX_FLOWS as u32);
        script.push(&request);
    }
    script.gives(&["bth.version", "check.limit"]);
}

/// One request from each of so many hosts, with a P_Key that is not the default.
fn other_partitions(hosts: usize, is_acknowledged: bool) -> Script {
    let mut script = Script::new();
    for host in 0..hosts as u32 {
        script.scene.client.address = std::net::Ipv4Addr::from(0xc613_0000 + host).into();
        script.send(Operation::Send, 0, 0, |r| r.headers.bth.pkey = 0x8001);
        if is_acknowledged {
            script.answer(ACK, 0);
        }
    }
    script
}

#[test]
fn too_many_findings_are_said() {
    let report = other_partitions(MAX_FINDINGS + 1, false).gives(&["check.limit", "pkey.mismatch"]);
    assert_eq!(report.count(Severity::Error), MAX_FINDINGS);
}

#[test]
fn the_limit_on_findings_hides_no_other_kind() {
    let mut script = other_partitions(MAX_FINDINGS + 9, false);
    script.send(Operation::Send, 0, 1, |r| r.headers.bth.version = 1);
    script.send(Operation::Write, 8, 2, |r| {
        r.headers.reth.as_mut().unwrap().len = 8 << 24
    });
    let expected = [
        "bth.version",
        "check.limit",
        "length.dma-byte-swapped",
        "pkey.mismatch",
    ];
    let report = script.gives(&expected);
    let limit = report.findings.last().unwrap();
    assert_eq!((limit.rule.id(), limit.count), ("check.limit", 9));
}

#[test]
fn what_was_disproved_leaves_room_for_errors() {
    other_partitions(MAX_FINDINGS + 1, true)
        .send(Operation::Send, 0, 1, |r| r.headers.bth.version = 1)
        .gives(&["bth.version"]);
}

#[test]
fn lossy_connections_that_come_and_go_take_no_more_memory() {
    let mut script = Script::new();
    let mut analyser = Analyser::new(Options::default());
    let mut connect = |times| {
        for _ in 0..times {
            script.reconnect();
            script.frames.clear();
            script.writes([0, 2]).nak(Nak::Sequence, 1);
            script.writes(1..3).answer(ACK, 2);
            let id = analyser.learn(script.told());
            feed(&mut analyser, &script.frames);
            analyser.close(id);
        }
    };
    // The first fill the table of closed connections.
    let [first, later] =
        [300, 200].map(|times| allocation_counter::measure(|| connect(times)).bytes_current);
    assert!(later < first / 20, "{first} bytes, then {later} more");
    assert!(named(&analyser.finish(), Severity::Error).is_empty());
}

/// The bytes that an analyser has more after 128 senders have come and vanished, each this many
/// milliseconds after the last.
fn cost_of_vanished_senders(apart: u64, is_acknowledged: bool) -> i64 {
    let (mut script, mut analyser) = (Script::new(), Analyser::new(Options::default()));
    let mut come_and_vanish = |hosts: std::ops::Range<u32>| {
        for host in hosts {
            script.scene.client.address = std::net::Ipv4Addr::from(0xc613_0000 + host).into();
            script.frames.clear();
            script.writes(0..250);
            if is_acknowledged {
                script.answer(ACK, 249);
            }
            for (index, frame) in (0..).zip(&script.frames) {
                let mut observation =
                    Observation::new(u64::from(host) * 251 + index + 1, Start::Ethernet, frame);
                observation.place.time = Some(Duration::from_millis(u64::from(host) * apart));
                analyser.observe(&observation);
            }
        }
    };
    come_and_vanish(0..128);
    allocation_counter::measure(|| come_and_vanish(128..256)).bytes_current
}

#[test]
fn a_flow_that_is_long_silent_keeps_only_its_unacknowledged_requests() {
    let history = 128 * 250 * size_of::<Sent>() as i64;
    assert!(cost_of_vanished_senders(1000, true) < history / 2);
    assert!(cost_of_vanished_senders(1000, false) > history);
    assert!(cost_of_vanished_senders(1, true) > history);
}
