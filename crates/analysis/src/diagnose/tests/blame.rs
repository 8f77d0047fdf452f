//! The right party is blamed, and what the capture shows outranks what is inferred.

use std::ops::Range;

use super::scene::{ACK, Request};
use super::script::Script;
use super::{check, named};
use crate::rules::Severity::{Error, Note, Warning};
use crate::sniffer::beyond_a_router;
use crate::wire::{Nak, Operation, Qpn};

fn swap_icrc(frame: &mut Vec<u8>) {
    let mut icrc = frame.split_off(frame.len() - 4);
    icrc.reverse();
    frame.extend(icrc);
}

fn retried(script: &mut Script, len: u32, waits: impl IntoIterator<Item = u64>) -> &mut Script {
    script.send(Operation::Write, len, 1, |_| ());
    (waits.into_iter()).fold(script, |script, wait| {
        script.wait(wait).send(Operation::Write, len, 1, |_| ())
    })
}

fn after_one_write() -> Script {
    let mut script = Script::new();
    script.writes([0]).answer(ACK, 0);
    script
}

#[test]
fn an_acknowledged_packet_is_not_said_to_be_dropped() {
    let mut script = Script::new();
    for index in 0..3 {
        script.writes([index]).altered(swap_icrc);
    }
    assert!(
        script.gives(&["icrc.byte-swapped"]).findings[0]
            .headline
            .contains("would be dropped")
    );
    let report = script
        .answer(ACK, 2)
        .gives_as(Error, &["icrc.byte-swapped", "responder.icrc-unchecked"]);
    assert!(!report.findings[0].headline.contains("would"));

    // Only the sniffer's copy is damaged, unless the packet was sent again.
    let damaged = || {
        let mut script = after_one_write();
        script.writes([1]).altered(|frame| frame[90] ^= 4);
        script
    };
    let report = damaged()
        .answer(ACK, 1)
        .gives_as(Warning, &["icrc.mismatch", "responder.icrc-unchecked"]);
    assert!(!report.findings[0].headline.contains("would"));
    damaged()
        .writes([1])
        .answer(ACK, 1)
        .gives_as(Error, &["icrc.mismatch"]);
}

#[test]
fn a_nak_at_a_later_packet_accepts_nothing_of_its_message() {
    let mut script = Script::after_handshake();
    let (psn, rng) = (script.scene.client.psn, &mut fastrand::Rng::with_seed(1));
    let mut packets = script.scene.message(Operation::Write, 0, 3000, psn, rng);
    let target = packets[0].headers.reth.as_mut().unwrap();
    target.rkey = target.rkey.swap_bytes();
    (packets
        .iter()
        .fold(&mut script, Script::push)
        .nak(Nak::RemoteAccess, 2))
    .gives(&["rkey.byte-swapped"]);
}

#[test]
fn a_cause_that_fits_only_some_packets_is_not_stated_as_fact() {
    let with_key = |change: fn(u32) -> u32| {
        move |request: &mut Request| {
            let target = request.headers.reth.as_mut().unwrap();
            target.rkey = change(target.rkey);
        }
    };
    let mut script = Script::after_handshake();
    for index in 0..100 {
        script.send(Operation::Write, 8, index, with_key(u32::swap_bytes));
    }
    assert!(!script.gives(&["rkey.byte-swapped"]).findings[0].possible);
    script.send(Operation::Write, 8, 100, with_key(|key| key ^ 0x1111));
    let report = script.gives(&["rkey.byte-swapped"]);
    assert_eq!(
        (report.findings[0].possible, report.findings[0].unexplained),
        (true, 1)
    );
}

#[test]
fn a_mirror_that_cuts_frames_is_told_from_a_wrong_length() {
    let cut = |script: &mut Script, len, index, kept| {
        script
            .send(Operation::Write, len, index, |_| ())
            .altered(|frame| frame.truncate(kept));
    };
    let mut script = Script::new();
    cut(&mut script, 1024, 0, 128);
    let report = script.gives_as(Warning, &["capture.cut-packets"]);
    assert_eq!(
        (report.packets.unchecked, report.findings[0].possible),
        (1, true)
    );
    // No mirror lets a longer frame through.
    script.send(Operation::Write, 1024, 1, |_| ());
    assert_eq!(named(&script.report(), Error), ["length.ip"].into());

    let mut script = Script::new();
    cut(&mut script, 64, 0, 134);
    assert_eq!(named(&script.report(), Error), ["length.ip"].into());
    cut(&mut script, 512, 1, 134);
    script.gives_as(Warning, &["capture.cut-packets"]);
}

#[test]
fn every_frame_is_counted_once() {
    let mut script = Script::after_handshake();
    script.writes(0..3).altered(|frame| frame[14] = 0x55);
    let packets = script.gives(&["capture.unreadable"]).packets;
    assert_eq!(
        [
            packets.frames,
            packets.judged,
            packets.other,
            packets.unchecked
        ],
        [13, 2, 10, 1]
    );
}

#[test]
fn retries_are_used_up_only_at_the_pace_of_a_fixed_timeout_or_once_they_cease() {
    let sees_status = |script: &Script, severity| {
        let report = script.gives_as(severity, &["retry.exceeded"]);
        report.findings[0]
            .remarks
            .iter()
            .any(|remark| remark.contains("status 12"))
    };
    assert!(sees_status(
        retried(&mut after_one_write(), 64, [67; 7]),
        Error
    ));
    for waits in [vec![0; 12], (0..10).map(|doubled| 1 << doubled).collect()] {
        let mut script = after_one_write();
        assert!(!sees_status(retried(&mut script, 64, waits), Warning));
        assert!(sees_status(script.wait(5000), Error));
        script.answer(ACK, 1).gives(&[]);
    }
    retried(&mut after_one_write(), 64, [67; 2]).gives(&[]);
    assert!(!sees_status(
        retried(&mut after_one_write(), 64, [67; 2]).wait(5000),
        Warning
    ));
}

#[test]
fn a_small_link_is_named_only_where_size_tells_the_lost_from_the_acknowledged() {
    let report = retried(&mut after_one_write(), 1024, [67; 7]).gives(&["retry.exceeded"]);
    assert!(
        report.findings[0]
            .advice
            .starts_with("Earlier requests were acknowledged")
    );
    let after = |len| {
        let mut script = Script::new();
        script.scene.mtu = crate::wire::Mtu::Mtu4096;
        script.send(Operation::Write, len, 0, |_| ()).answer(ACK, 0);
        retried(&mut script, 4096, [67; 7])
            .report()
            .findings
            .remove(0)
    };
    let causes = [1024, 2048, 4096]
        .map(after)
        .map(|f| (f.causes.first().map(|r| r.cause.id()), f.possible));
    let link = Some("length.link-mtu");
    assert_eq!(causes, [(link, false), (link, true), (None, false)]);
}

#[test]
fn an_impossible_mac_is_named_unless_it_works() {
    type Change = fn(&mut Vec<u8>);
    let cases: [(Change, _, _); 6] = [
        (|frame| frame[..6].fill(0), "mac.zero", Error),
        (|frame| frame[0] |= 1, "mac.group", Error),
        (|frame| frame[..12].fill(0), "mac.zero", Warning),
        (|frame| frame[6..12].fill(0), "mac.zero", Warning),
        (|frame| frame[6] |= 1, "mac.group", Warning),
        (|frame| frame.copy_within(6..12, 0), "mac.own", Warning),
    ];
    for (change, cause, severity) in cases {
        let mut script = Script::new();
        for _ in 0..8 {
            script.writes([0]).altered(change).wait(67);
        }
        script.gives_as(severity, &[cause]);
        script.answer(ACK, 0).gives(&[]);
    }
}

/// WRITEs that are acknowledged one by one, with this error in the PSN.
fn acknowledged(script: &mut Script, indexes: Range<u32>, error: u32) -> &mut Script {
    indexes.fold(script, |script, index| {
        script.writes([index]).answer(ACK, index + error)
    })
}

#[test]
fn a_mac_that_changes_is_named_if_the_responses_end_there() {
    type Change = fn(&mut Vec<u8>);
    let cases: [(Change, _); 2] = [
        (|frame| frame[5] ^= 0x40, "mac.wrong"),
        (|frame| frame.copy_within(6..12, 0), "mac.own"),
    ];
    for (change, cause) in cases {
        let mut script = Script::new();
        acknowledged(&mut script, 0..20, 0);
        // These may still be in flight.
        script
            .writes([20])
            .altered(change)
            .writes([21])
            .altered(change);
        script.gives(&[]);
        for index in 22..30 {
            script.writes([index]).altered(change);
        }
        script.gives_as(Warning, &[cause]);
        script.answer(ACK, 29).gives(&[]);
    }
}

#[test]
fn responses_that_go_astray_in_the_middle_of_a_flow_are_named() {
    const FAR: u32 = 0x40_0000;
    for start in [Script::new, Script::after_handshake] {
        let mut script = start();
        acknowledged(&mut script, 0..20, 0);
        acknowledged(&mut script, 20..22, FAR);
        acknowledged(&mut script, 22..30, 0);
        acknowledged(&mut script, 30..32, FAR).gives(&[]);
        acknowledged(&mut script, 32..33, FAR).gives_as(Error, &["response.unasked"]);
        acknowledged(&mut script, 33..40, 0).gives_as(Error, &["response.unasked"]);

        // The sniffer has lost the requests from here on.
        let mut script = start();
        acknowledged(&mut script, 0..20, 0);
        (FAR..FAR + 9)
            .fold(&mut script, |script, index| script.answer(ACK, index))
            .gives(&[]);
    }
}

/// More PSNs than two requests of one connection usually lie apart.
const MANY: u32 = 70_000;

/// Twenty WRITEs, a READ that takes so many PSNs, and more WRITEs than are remembered.
fn far_on(mut script: Script, acked: u32) -> (Script, u32) {
    acknowledged(&mut script, 0..acked, 0).writes(acked..20);
    script.send(Operation::Read, MANY * 1024, 20, |_| ());
    let end = 20 + MANY + 2100;
    script.writes(20 + MANY..end);
    (script, end)
}

#[test]
fn a_long_way_back_is_a_retransmission_if_its_ack_is_recent() {
    let errors = |(index, age): (u32, u32)| {
        let (mut script, mut end) = far_on(Script::after_handshake(), 20);
        script.answer(ACK, end - 1);
        for _ in 0..age {
            script.wait(500).writes([end]).answer(ACK, end);
            end += 1;
        }
        script.writes(index..index + 3).answer(ACK, end - 1);
        Vec::from_iter(named(&script.report(), Error))
    };
    let restarted = vec!["psn.restarted"];
    assert_eq!(
        [(10, 0), (10, 6), (0, 0)].map(errors),
        [vec![], restarted.clone(), restarted]
    );
}

#[test]
fn responses_that_lag_far_behind_are_not_astray() {
    let (mut script, end) = far_on(Script::new(), 5);
    for index in 0..9 {
        script.writes([end + index]).answer(ACK, 5 + index);
    }
    script.gives(&[]);
}

#[test]
fn a_short_middle_is_one_mistake() {
    let mut script = Script::after_handshake();
    let (psn, rng) = (script.scene.client.psn, &mut fastrand::Rng::with_seed(1));
    let mut packets = script.scene.message(Operation::Write, 0, 4000, psn, rng);
    packets[1].payload.truncate(1000);
    let report = packets.iter().fold(&mut script, Script::push).report();
    let errors = report.findings.iter().filter(|it| it.severity == Error);
    assert_eq!(
        Vec::from_iter(errors.map(|it| it.rule.id())),
        ["length.path-mtu"]
    );
}

#[test]
fn a_reserved_qpn_is_named_unless_it_is_answered() {
    for qpn in [0, 1, Qpn::MAX] {
        for start in [Script::new, Script::after_handshake] {
            let mut script = start();
            script.scene.server.qpn = Qpn::new(qpn);
            script.writes(0..2).gives_as(Error, &["qpn.reserved"]);
        }
        let mut script = Script::new();
        script.scene.server.qpn = Qpn::new(qpn);
        script.writes(0..2).answer(ACK, 1).gives(&[]);
    }
}

#[test]
fn both_sides_of_a_router_are_copies_and_a_resend_is_still_seen() {
    let mut script = Script::new();
    script.scene.counts_ip_id = false;
    script.writes(0..3).answer(ACK, 2);
    let notes = |script: &Script| {
        let both = script
            .frames
            .iter()
            .flat_map(|frame| [frame.clone(), beyond_a_router(frame)]);
        named(&check(Default::default(), &Vec::from_iter(both)), Note)
    };
    assert_eq!(notes(&script), ["capture.duplicate"].into());
    assert_eq!(
        notes(script.writes([2])),
        ["capture.duplicate", "psn.duplicate"].into()
    );
}
