//! Short exchanges, each with what must be said of it.

use super::scene::{ACK, Request, Scene};
use super::script::Script;
use super::{check, feed, named};
use crate::diagnose::{Analyser, Observation, Options};
use crate::rules::{Rule, Severity, Status};
use crate::wire::{
    Deth, Mac, Mtu, Nak, Opcode, Operation, Psn, Qpn, RnrTimer, Run, Start, Syndrome, Transport,
};

fn wrong_key(request: &mut Request) {
    request.headers.reth.as_mut().unwrap().rkey ^= 0x55;
}

#[test]
fn a_nak_is_folded_under_its_fault_with_what_follows() {
    let mut script = Script::after_handshake();
    script
        .send(Operation::Write, 64, 0, wrong_key)
        .nak(Nak::RemoteAccess, 0)
        .writes(1..3);
    let finding = &script.gives(&["rkey.unknown"]).findings[0];
    let refused = finding.refused.unwrap();
    assert_eq!(
        (refused.status(), refused.request_frame),
        (Status::RemoteAccess, Some(11))
    );
    assert!(
        refused
            .to_string()
            .ends_with("status 10 (REM_ACCESS_ERR), on mlx5 with vendor error 0x88")
    );
    assert_eq!(
        (finding.follow_ons[0].rule, finding.follow_ons[0].count),
        (Rule::QpInError, 2)
    );
}

#[test]
fn a_nak_finds_its_request_in_either_order_or_stands_alone() {
    let mut early = Script::after_handshake();
    early
        .writes([0])
        .nak(Nak::RemoteAccess, 1)
        .send(Operation::Write, 64, 1, wrong_key);
    assert!(early.gives(&["rkey.unknown"]).findings[0].refused.is_some());
    Script::new()
        .writes(0..2)
        .nak(Nak::RemoteAccess, 1)
        .gives(&["nak.remote-access"]);
    Script::new()
        .nak(Nak::InvalidRequest, 1)
        .gives(&["nak.invalid-request"]);
}

#[test]
fn an_ack_disproves_what_was_only_presumed() {
    Script::after_handshake()
        .send(Operation::Write, 64, 0, wrong_key)
        .answer(ACK, 0)
        .gives(&[]);
    let other_partition = |request: &mut Request| request.headers.bth.pkey = 0x8001;
    Script::new()
        .send(Operation::Write, 64, 0, other_partition)
        .answer(ACK, 0)
        .gives(&[]);
    // Here the ACK is for the mended packet.
    Script::new()
        .send(Operation::Write, 64, 0, other_partition)
        .writes([0])
        .answer(ACK, 0)
        .gives(&["pkey.mismatch"]);
}

#[test]
fn a_gap_is_an_error_only_when_the_nak_is_ignored() {
    let gap = || {
        let mut script = Script::after_handshake();
        script.writes([0, 2]).nak(Nak::Sequence, 1);
        script
    };
    gap().writes([3]).gives(&[]);
    gap().writes(1..9).answer(ACK, 8).gives(&[]);
    gap().writes(3..9).gives(&["psn.nak-ignored"]);
    gap().writes(2..9).gives(&["psn.nak-ignored"]);
    Script::after_handshake()
        .writes([5000])
        .nak(Nak::Sequence, 0)
        .gives(&["psn.start-ahead"]);
}

#[test]
fn frames_lost_on_our_side_excuse_the_sender() {
    let mut script = Script::new();
    script.writes([0, 2]).nak(Nak::Sequence, 1).writes(3..9);
    let mut analyser = Analyser::new(Options::default());
    analyser.learn(script.told());
    feed(&mut analyser, &script.frames[..1]);
    analyser.gap();
    feed(&mut analyser, &script.frames[1..]);
    let report = analyser.finish();
    assert_eq!(
        named(&report, Severity::Note),
        ["capture.loss", "psn.ahead"].into()
    );
    assert_eq!(report.count(Severity::Error), 0);
}

#[test]
fn a_told_connection_is_judged_at_once_on_headers_alone() {
    let mut script = Script::new();
    script.send(Operation::Write, 512, 0, |request| {
        request.headers.reth.as_mut().unwrap().va &= 0xffff_ffff
    });
    let mut analyser = Analyser::new(Options::default());
    let id = analyser.learn(script.told());
    let mut observation = Observation::new(1, Start::Ethernet, &script.frames[0]);
    (observation.bytes, observation.icrc) =
        (&observation.bytes[..70], Some(crate::wire::Icrc::Good));
    let annotation = analyser.observe(&observation);
    let (sender, keys) = (annotation.sender.unwrap(), annotation.findings.to_vec());
    assert_eq!((sender.connection, sender.end), (id, 0));
    for report in [analyser.report(), analyser.report()] {
        assert_eq!(named(&report, Severity::Note), ["va.truncated"].into());
        assert_eq!([report.findings[0].key], keys[..]);
    }
}

#[test]
fn numbers_of_an_earlier_connection_are_called_stale() {
    type Keep = fn(&Scene, &mut Request);
    let cases: [(&str, Keep); 4] = [
        ("qpn.stale", |old, new| {
            new.headers.bth.dest_qpn = old.server.qpn
        }),
        ("psn.stale", |old, new| {
            new.headers.bth.psn = old.client.psn + 2
        }),
        ("rkey.stale", |old, new| {
            new.headers.reth.as_mut().unwrap().rkey = old.server.rkey
        }),
        ("va.stale", |old, new| {
            new.headers.reth.as_mut().unwrap().va = old.server.va
        }),
    ];
    for (cause, keep) in cases {
        let mut script = Script::after_handshake();
        let old = script.writes(0..2).answer(ACK, 1).reconnect();
        script
            .send(Operation::Write, 64, 0, |request| keep(&old, request))
            .gives(&[cause]);
    }
}

#[test]
fn a_later_connection_may_have_the_same_qpn() {
    let mut script = Script::new();
    script.writes(0..3).answer(ACK, 2);
    script.scene.client.psn = Psn::new(0x77_0000);
    script.writes(0..3).answer(ACK, 2);
    // And the same first PSN, with other requests.
    script
        .send(Operation::Send, 8, 0, |_| ())
        .answer(ACK, 0)
        .gives(&[]);
    let mut analyser = Analyser::new(Options::default());
    feed(&mut analyser, &script.frames);
    let qpns = [script.scene.client.qpn, script.scene.server.qpn].map(Some);
    let connections = analyser
        .connections()
        .map(|(_, c)| (c.from_frame, c.ends.map(|end| end.qpn)));
    assert_eq!(
        Vec::from_iter(connections),
        [(1, qpns), (5, qpns), (9, qpns)]
    );
}

#[test]
fn a_sender_that_restarts_alone_is_told_so() {
    let mut script = Script::after_handshake();
    script
        .writes(0..4)
        .answer(ACK, 3)
        .send(Operation::Send, 8, 0, |_| ())
        .answer(ACK, 3);
    script.gives(&["psn.restarted"]);
}

#[test]
fn another_connection_between_the_same_hosts_is_no_wrong_qpn() {
    let mut script = Script::after_handshake();
    // Its QPN happens to be the client's own in the announced one.
    (script.scene.server.qpn, script.scene.client.qpn) = (script.scene.client.qpn, Qpn::new(77));
    script.scene.client.psn = Psn::new(0x55_0000);
    script
        .send(Operation::Send, 8, 0, |_| ())
        .answer(ACK, 0)
        .gives(&[]);
}

#[test]
fn wrong_addresses_and_bases_are_named() {
    let mut script = Script::after_handshake();
    script.scene.client.address = [198, 18, 0, 9].into();
    script.writes([0]).gives(&["gid.other-source"]);
    let mut script = Script::new();
    script.scene.server.qpn = Qpn::new(0x123);
    script.frames = script.scene.handshake();
    script
        .send(Operation::Write, 64, 0, |request| {
            request.headers.bth.dest_qpn = Qpn::new(123)
        })
        .gives(&["qpn.decimal"]);
    let mut script = Script::after_handshake();
    let own = script.scene.client.rkey;
    script
        .send(Operation::Write, 64, 0, |request| {
            request.headers.reth.as_mut().unwrap().rkey = own
        })
        .gives(&["rkey.own-side"]);
}

#[test]
fn the_responder_is_judged_too() {
    let read = |len| {
        let mut script = Script::after_handshake();
        script.send(Operation::Read, len, 0, |_| ());
        script
    };
    read(4096).respond(4096, 0, Mtu::Mtu1024).gives(&[]);
    read(4096)
        .respond(4096, 0, Mtu::Mtu2048)
        .gives(&["length.other-mtu"]);
    read(100)
        .respond(96, 0, Mtu::Mtu1024)
        .gives(&["response.length"]);
    Script::after_handshake()
        .writes([0])
        .respond(64, 0, Mtu::Mtu1024)
        .gives(&["response.opcode"]);
    Script::after_handshake()
        .writes([0])
        .answer(Syndrome::Reserved(0x7f), 0)
        .gives(&["aeth.reserved"]);
    let mut script = Script::after_handshake();
    (0..3)
        .fold(&mut script, |script, index| {
            script.writes([index]).answer(ACK, index + 1)
        })
        .gives(&["response.next-psn"]);
    let mut script = Script::after_handshake();
    script.scene.client.qpn = script.scene.server.qpn;
    script.writes([0]).answer(ACK, 0).gives(&["qpn.own-side"]);
}

#[test]
fn responses_show_the_psns_that_a_read_should_have_taken() {
    let mut script = Script::new();
    script
        .send(Operation::Read, 4096, 0, |_| ())
        .writes([1])
        .respond(4096, 0, Mtu::Mtu1024);
    script.gives(&["psn.read-not-reserved"]);
}

#[test]
fn repeats_are_judged_by_their_answers_and_their_timing() {
    Script::after_handshake().writes([0; 3]).gives(&[]);
    let mut script = Script::after_handshake();
    (0..5)
        .fold(&mut script, |script, _| script.writes([0]).answer(ACK, 0))
        .gives(&["psn.never-advances"]);
    let mut script = Script::after_handshake();
    script
        .send(Operation::Send, 8, 0, |_| ())
        .answer(Syndrome::Rnr(RnrTimer::USUAL), 0)
        .gives(&["rnr.no-receive"]);
    script
        .send(Operation::Send, 8, 0, |_| ())
        .gives(&["rnr.retry-early"]);
}

#[test]
fn faults_of_the_frame_are_looked_behind() {
    let changed = |change: fn(&mut Vec<u8>)| {
        let mut script = Script::after_handshake();
        script.send(Operation::Write, 64, 0, wrong_key);
        change(script.frames.last_mut().unwrap());
        script
    };
    let report = changed(|frame| frame[24] ^= 1).gives(&["ip.checksum", "rkey.unknown"]);
    changed(|frame| frame[..6].copy_from_slice(&Mac::BROADCAST.0))
        .gives(&["mac.group", "rkey.unknown"]);
    changed(|frame| frame[40] = 1).gives(&["rkey.unknown", "udp.checksum-wrong"]);
    assert_eq!(report.findings[1].behind, Some(report.findings[0].key));
}

#[test]
fn habits_are_warnings() {
    Script::new()
        .send(Operation::Write, 64, 0, |request| {
            request.headers.bth.ack_req = false
        })
        .gives(&["bth.no-ack-request"]);
    Script::new()
        .send(Operation::Send, 8, 0, |request| {
            request.headers.bth.opcode = Opcode(0x15)
        })
        .gives(&["opcode.reserved"]);
}

#[test]
fn a_coalesced_frame_with_a_partial_checksum_is_no_fault() {
    let mut script = Script::new();
    script.writes(0..3);
    let mut joined = script.frames[0].clone();
    script.frames[1..]
        .iter()
        .for_each(|frame| joined.extend(&frame[42..]));
    let udp_len = joined.len() as u16 - 34;
    joined[16..18].copy_from_slice(&(udp_len + 20).to_be_bytes());
    joined[38..40].copy_from_slice(&udp_len.to_be_bytes());
    // The sum of the pseudo-header.
    let partial = 2 * 0xc612 + 3 + 17 + u32::from(udp_len) - 0xffff;
    joined[40..42].copy_from_slice(&(partial as u16).to_be_bytes());
    script.frames = vec![joined];
    let report = script.gives(&[]);
    assert_eq!((report.packets.frames, report.packets.icrc_good), (1, 3));
}

#[test]
fn a_snap_length_does_not_make_joined_packets_one_that_is_too_long() {
    let mut script = Script::new();
    script.writes(0..8);
    let first = script.frames[0].clone();
    let run = Run::beginning_with(&first).unwrap().headers;
    let (mut joined, wire_len) = (first.clone(), 20_000);
    run.write_joined_headers(&first, wire_len, &mut joined[..run.headers_len()]);
    let mut analyser = Analyser::new(Options::default());
    analyser.observe(&Observation {
        wire_len,
        ..Observation::new(1, Start::Ethernet, &joined[..96])
    });
    analyser.observe(&Observation::new(2, Start::Ethernet, &script.frames[7]));
    let report = analyser.finish();
    let expected = ["capture.cut-packets"];
    assert_eq!(named(&report, Severity::Warning), expected.into());
    assert_eq!((report.packets.judged, report.packets.unchecked), (1, 1));
}

#[test]
fn a_snap_length_leaves_the_rest_judged() {
    let mut script = Script::new();
    script
        .writes(0..2)
        .send(Operation::Write, 64, 2, |request| {
            request.headers.bth.version = 2
        });
    for snap in [54, 64, 96] {
        let mut analyser = Analyser::new(Options::default());
        for (number, frame) in (1..).zip(&script.frames) {
            analyser.observe(&Observation {
                bytes: &frame[..snap],
                ..Observation::new(number, Start::Ethernet, frame)
            });
        }
        let report = analyser.finish();
        let expected = ["bth.version", "capture.cut-packets"];
        assert_eq!(named(&report, Severity::Note), expected.into());
        assert_eq!(
            (report.packets.icrc_unchecked, report.packets.unchecked),
            (3, 3)
        );
    }
}

#[test]
fn without_roce_it_says_what_there_was() {
    let arp = hex::decode(
        "ffffffffffff0200c6120002080600010800060400010200c6120002c6120002000000000000c6120001",
    )
    .unwrap();
    let mut script = Script::new();
    for _ in 0..3 {
        script.frames.push(arp.clone());
        script.wait(1000);
    }
    assert_eq!(
        script.gives(&["arp.unanswered"]).other_traffic,
        ["3 ARP or ND messages"]
    );
    script.writes([0]).gives(&[]);

    let mut script = Script::after_handshake();
    let record = &mut script.frames[8];
    let gid = record.len() - 58..record.len() - 10;
    record[gid].copy_from_slice(&b"00:".repeat(16));
    script.gives(&["gid.zero"]);
}

#[test]
fn a_mac_that_the_reader_made_up_is_not_judged() {
    let mut script = Script::after_handshake();
    script.writes([0]).frames.last_mut().unwrap()[..6].fill(0);
    script.gives(&["mac.zero"]);
    let mut analyser = Analyser::new(Options::default());
    for (number, frame) in (1..).zip(&script.frames) {
        analyser.observe(&Observation {
            made_up_macs: true,
            ..Observation::new(number, Start::Ethernet, frame)
        });
    }
    assert!(analyser.finish().findings.is_empty());
}

#[test]
fn a_datagram_needs_the_key_of_its_queue_pair() {
    let mut script = Script::new();
    let mut options = script.scene.declared();
    options.declared.qps[0].transport = Transport::Ud;
    let right = options.declared.qps[0].qkey;
    for (qkey, expected) in [(right, vec![]), (right + 1, vec!["qkey.mismatch"])] {
        script.send(Operation::Send, 8, 0, |request| {
            let source_qpn = Qpn::new(9);
            request.headers.bth.opcode = Opcode::UD_SEND_ONLY;
            request.headers.deth = Some(Deth { qkey, source_qpn });
        });
        let report = check(options.clone(), &script.frames);
        assert_eq!(Vec::from_iter(named(&report, Severity::Warning)), expected);
    }
}

#[test]
fn a_datagram_beside_a_connection_is_not_taken_for_its_request() {
    let mut script = Script::new();
    script.send(Operation::Send, 8, 0, |request| {
        let (qkey, source_qpn) = (0x1ee7, Qpn::new(9));
        request.headers.bth.opcode = Opcode::UD_SEND_ONLY;
        request.headers.bth.dest_qpn = Qpn::new(0x02_5a78);
        request.headers.deth = Some(Deth { qkey, source_qpn });
    });
    let mut analyser = Analyser::new(Options::default());
    let mut connection = script.told();
    (connection.origin, connection.transport) =
        (crate::diagnose::Origin::Verbs, Some(Transport::Rc));
    analyser.assume(connection);
    let datagram = script.frames.last().unwrap();
    analyser.observe(&Observation::new(1, Start::Ethernet, datagram));
    assert!(named(&analyser.finish(), Severity::Warning).is_empty());
}

#[test]
fn a_link_local_gid_is_a_warning() {
    let mut script = Script::new();
    script.scene.client.address = "fe80::2".parse().unwrap();
    script.scene.server.address = "fe80::1".parse().unwrap();
    script.frames = script.scene.handshake();
    script.writes([0]).answer(ACK, 0).gives(&["gid.link-local"]);
}
