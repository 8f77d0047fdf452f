//! What the requester sends, when it holds back, and how its work completes.

use super::prelude::*;
use crate::wire::{Deth, Feth, Reth};

#[test]
fn each_action_becomes_its_opcodes() {
    let cases = [
        (
            Action::Send,
            [
                Op::SEND_ONLY,
                Op::SEND_FIRST,
                Op::SEND_MIDDLE,
                Op::SEND_LAST,
            ],
            true,
        ),
        (
            Action::SendWithImmediate(9),
            [
                Op::SEND_ONLY_IMM,
                Op::SEND_FIRST,
                Op::SEND_MIDDLE,
                Op::SEND_LAST_IMM,
            ],
            true,
        ),
        (
            Action::SendWithInvalidate(9),
            [
                Op::SEND_ONLY_INVALIDATE,
                Op::SEND_FIRST,
                Op::SEND_MIDDLE,
                Op::SEND_LAST_INVALIDATE,
            ],
            true,
        ),
        (
            WRITE,
            [
                Op::WRITE_ONLY,
                Op::WRITE_FIRST,
                Op::WRITE_MIDDLE,
                Op::WRITE_LAST,
            ],
            false,
        ),
        (
            Action::WriteWithImmediate(THERE, 9),
            [
                Op::WRITE_ONLY_IMM,
                Op::WRITE_FIRST,
                Op::WRITE_MIDDLE,
                Op::WRITE_LAST_IMM,
            ],
            true,
        ),
    ];
    for (action, [only, first, middle, last], solicits) in cases {
        let mut qp = Bench::rc();
        qp.post(1, action, 0).answers((only, 500));
        qp.post(2, action, MTU).answers((only, 501));
        let step = qp
            .post_request(SendRequest {
                solicited: true,
                ..SendRequest::new(3, action, segment(0, 513))
            })
            .sends([(first, 502), (middle, 503), (last, 504)]);
        let flags: Vec<_> = step
            .sent
            .iter()
            .map(|wire| (wire.headers.bth.ack_req, wire.headers.bth.solicited))
            .collect();
        assert_eq!(flags, [(false, false), (false, false), (true, solicits)]);
        assert_eq!(step.payload(), pattern(0..513));
    }
}

#[test]
fn data_is_gathered_from_segments_or_taken_inline() {
    let mut qp = Bench::rc();
    let nothing = Segment {
        address: 0,
        len: 0,
        lkey: 0,
    };
    let segments = [segment(900, 250), nothing, segment(3, 10)]
        .into_iter()
        .collect();
    let step = qp.post_request(SendRequest::new(1, WRITE, Data::Segments(segments)));
    assert_eq!(
        step.payload(),
        [pattern(900..1150), pattern(3..13)].concat()
    );
    assert_eq!(
        step.sent[0].headers.reth,
        Some(Reth {
            va: THERE.va,
            rkey: THERE.rkey,
            len: 260
        })
    );
    qp.engine.deregister(KEY).unwrap();
    assert_eq!(
        qp.post_request(SendRequest::new(2, WRITE, Data::Inline(pattern(7..300))))
            .payload(),
        pattern(7..300)
    );
}

#[test]
fn a_read_takes_the_psns_of_its_response_and_scatters_it() {
    let mut qp = Bench::rc_with(|attributes| attributes.send_psn = Psn::new(Psn::MAX));
    let segments = [segment(300, 250), segment(0, 10)].into_iter().collect();
    qp.post_request(SendRequest::new(1, READ, Data::Segments(segments)))
        .answers((Op::READ_REQUEST, Psn::MAX));
    qp.post(2, WRITE, 8).answers((Op::WRITE_ONLY, 1));
    qp.receive(packet(Op::READ_RESPONSE_FIRST, Psn::MAX, MTU));
    assert_eq!(qp.completed(), []);
    qp.receive(packet(Op::READ_RESPONSE_LAST, 0, 4));
    let done = qp.completions()[0];
    assert_eq!(
        (done.kind, done.status, done.len),
        (WorkKind::Read, Success, 260)
    );
    assert_eq!(
        qp.memory(0..560),
        [
            vec![FILL; 10],
            pattern(10..300),
            vec![FILL; 250],
            pattern(550..560)
        ]
        .concat()
    );
}

#[test]
fn an_atomic_is_big_endian_on_the_wire_and_host_endian_in_its_buffer() {
    let mut qp = Bench::rc();
    let step = qp.post(
        1,
        Action::CompareSwap {
            at: THERE,
            compare: 1,
            swap: 2,
        },
        8,
    );
    assert_eq!(
        step.answers((Op::COMPARE_SWAP, 500)).sent[0].bytes()[24..],
        [2u64.to_be_bytes(), 1u64.to_be_bytes()].concat()
    );
    qp.receive(
        packet(Op::ATOMIC_ACKNOWLEDGE, 500, 0).with(|wire| wire.headers.atomic_ack = Some(0x0102)),
    );
    assert_eq!(
        (qp.completed(), qp.memory(0..8)),
        (vec![(1, Success)], 0x0102u64.to_ne_bytes().to_vec())
    );
}

#[test]
fn flush_and_atomic_write_complete_on_an_empty_read_response() {
    let mut qp = Bench::rc();
    let feth = Feth {
        persistent: true,
        ..Feth::default()
    };
    let flush = qp
        .post(
            1,
            Action::Flush {
                at: THERE,
                len: 4096,
                feth,
            },
            0,
        )
        .answers((Op::FLUSH, 500));
    assert_eq!(flush.sent[0].headers.feth, Some(feth));
    assert_eq!(flush.sent[0].headers.reth.unwrap().len, 4096);
    let store = qp.post(
        2,
        Action::AtomicWrite {
            at: THERE,
            bytes: *b"12345678",
        },
        0,
    );
    assert_eq!(
        store.answers((Op::ATOMIC_WRITE, 501)).payload(),
        b"12345678"
    );
    qp.receive(packet(Op::READ_RESPONSE_ONLY, 500, 0));
    qp.receive(packet(Op::READ_RESPONSE_ONLY, 501, 0));
    assert_eq!(qp.completed(), [(1, Success), (2, Success)]);
}

#[test]
fn a_response_acknowledges_all_before_it_and_an_ack_may_fall_inside_a_message() {
    let mut qp = Bench::rc();
    qp.post(1, WRITE, 8);
    qp.post(2, Action::Send, 2 * MTU);
    qp.post(3, READ, 8);
    qp.receive(ack(501));
    assert_eq!(qp.completed(), [(1, Success)]);
    qp.receive(packet(Op::READ_RESPONSE_ONLY, 503, 8));
    assert_eq!(qp.completed(), [(2, Success), (3, Success)]);
    qp.wait(100 * ACK_TIMEOUT).stays_silent();
    assert_eq!(qp.engine.poll_timeout(), None);
}

#[test]
fn an_unsignaled_request_completes_visibly_only_if_it_fails() {
    let mut qp = Bench::rc();
    for id in 1..=3 {
        qp.post_request(SendRequest {
            signaled: false,
            ..SendRequest::new(id, WRITE, segment(0, 8))
        });
    }
    qp.receive(nak(Nak::RemoteAccess, 501));
    assert_eq!(qp.completed(), [(2, Status::RemoteAccess), (3, Flushed)]);
}

#[test]
fn the_window_closes_and_asks_for_the_acks_that_open_it() {
    let mut qp = Bench::rc();
    qp.engine.settings_mut().window = 8;
    let step = qp.post(1, WRITE, 20 * MTU);
    let asks: Vec<_> = step
        .sent
        .iter()
        .map(|wire| wire.headers.bth.ack_req)
        .collect();
    assert_eq!(asks, [false, true].repeat(4));
    assert_eq!(qp.receive(ack(501)).psns(), [508, 509]);
}

#[test]
fn a_wide_window_holds_for_one_peer_and_for_its_time() {
    let mut qp = Bench::rc();
    qp.engine.settings_mut().window = 8;
    assert_eq!(qp.post(1, WRITE, 100 * MTU).sent.len(), 8);
    qp.engine.widen_window(OWN, 64, Duration::MAX);
    qp.engine.widen_window(PEER, 32, qp.now + INSTANT);
    assert_eq!(qp.receive(ack(507)).sent.len(), 32);
    qp.now += INSTANT;
    assert_eq!(qp.receive(ack(539)).sent.len(), 8);
}

#[test]
fn a_window_that_shrinks_under_way_still_asks_for_an_ack() {
    let mut qp = Bench::rc();
    qp.engine
        .post_send(QPN, SendRequest::new(1, WRITE, segment(0, 20 * MTU)))
        .unwrap();
    qp.transmit_up_to(10);
    qp.engine.settings_mut().window = 8;
    let step = qp.transmit().answers((Op::WRITE_MIDDLE, 510));
    assert!(step.sent[0].headers.bth.ack_req);
}

#[test]
fn reads_and_atomics_wait_for_the_depth_and_hold_up_what_follows() {
    let mut qp = Bench::rc();
    qp.post(1, READ, 8).answers((Op::READ_REQUEST, 500));
    qp.post(2, ADD, 8).answers((Op::FETCH_ADD, 501));
    qp.post(3, READ, 8).stays_silent();
    qp.post(4, WRITE, 8).stays_silent();
    qp.receive(packet(Op::READ_RESPONSE_ONLY, 500, 8))
        .sends([(Op::READ_REQUEST, 502), (Op::WRITE_ONLY, 503)]);
}

#[test]
fn a_fence_waits_for_reads_and_atomics_but_not_for_writes() {
    let mut qp = Bench::rc();
    let fenced = |id| SendRequest {
        fence: true,
        ..SendRequest::new(id, WRITE, segment(0, 8))
    };
    qp.post(1, WRITE, 8);
    qp.post_request(fenced(2)).answers((Op::WRITE_ONLY, 501));
    qp.post(3, ADD, 8);
    qp.post(4, READ, 8);
    qp.post_request(fenced(5)).stays_silent();
    qp.receive(packet(Op::ATOMIC_ACKNOWLEDGE, 502, 0))
        .stays_silent();
    assert_eq!(
        qp.receive(packet(Op::READ_RESPONSE_ONLY, 503, 8)).payload(),
        [FILL; 8]
    );
}

#[test]
fn past_its_credits_a_send_goes_out_one_packet_first() {
    let mut qp = Bench::rc();
    qp.post(1, WRITE, 8);
    qp.receive(ack(500).syndrome(1));
    qp.post(2, Action::Send, 8).answers((Op::SEND_ONLY, 501));
    qp.post(3, WRITE, 8).answers((Op::WRITE_ONLY, 502));
    let probe = qp.post(4, Action::Send, 260).answers((Op::SEND_FIRST, 503));
    assert!(probe.sent[0].headers.bth.ack_req);
    qp.receive(ack(503).syndrome(0x00))
        .answers((Op::SEND_LAST, 504));
}

#[test]
fn a_repeated_ack_may_bring_credits() {
    let mut qp = Bench::rc();
    qp.post(1, WRITE, 8);
    qp.receive(ack(500).syndrome(0));
    qp.receive(ack(500).syndrome(1)).is(Outcome::Duplicate);
    assert_eq!(qp.post(2, Action::Send, 260).psns(), [501, 502]);
}

#[test]
fn a_peer_that_never_gives_credits_costs_one_round_trip_in_all() {
    let mut qp = Bench::rc();
    qp.post(0, Action::Send, 8);
    qp.receive(ack(500).syndrome(0));
    let sent: usize = (1..=8)
        .map(|id| qp.post(id, Action::Send, 8).sent.len())
        .sum();
    assert_eq!(sent, 1);
    assert_eq!(qp.receive(ack(501).syndrome(0)).sent.len(), 7);
    qp.receive(ack(508).syndrome(0));
    assert_eq!(qp.post(9, Action::Send, 260).psns(), [509, 510]);
    // It has now shown that it can run out, so its word counts again.
    qp.receive(rnr_nak(509));
    assert_eq!(qp.wait(RNR_WAIT).psns(), [509]);
}

#[test]
fn read_responses_and_own_requests_take_turns() {
    let mut qp = Bench::rc();
    qp.take(read(100, 4 * MTU));
    assert_eq!(
        qp.post(1, WRITE, 2 * MTU).psns(),
        [100, 500, 101, 501, 102, 103]
    );
}

#[test]
fn a_local_fault_sends_nothing_and_waits_its_turn_to_fail() {
    let with_key = |lkey| Segment {
        lkey,
        ..segment(0, 8)
    };
    let cases = [
        (WRITE, with_key(1), Status::LocalProtection),
        (WRITE, with_key(2), Status::LocalProtection),
        (READ, with_key(3), Status::LocalProtection),
        (
            WRITE,
            segment(LEN as u32 - 300, 301),
            Status::LocalProtection,
        ),
        (WRITE, segment(0, (1 << 31) + 1), Status::LocalLength),
        (
            Action::Invalidate(KEY),
            segment(0, 0),
            Status::LocalQpOperation,
        ),
    ];
    for (action, buffer, status) in cases {
        let mut qp = Bench::rc();
        qp.register(2, |region| region.domain = DomainId(9));
        qp.register(3, |region| region.access = Access::empty());
        qp.post(1, WRITE, 8);
        qp.post_request(SendRequest::new(2, action, buffer))
            .stays_silent();
        qp.post(3, WRITE, 8).stays_silent();
        assert_eq!(qp.completed(), []);
        qp.receive(ack(500)).stays_silent();
        assert_eq!(qp.completed(), [(1, Success), (2, status), (3, Flushed)]);
    }
}

#[test]
fn a_buffer_that_is_deregistered_under_way_is_not_touched_again() {
    let mut qp = Bench::rc();
    qp.engine
        .post_send(QPN, SendRequest::new(1, WRITE, segment(0, 600)))
        .unwrap();
    qp.transmit_up_to(1).answers((Op::WRITE_FIRST, 500));
    qp.engine.deregister(KEY).unwrap();
    qp.transmit().stays_silent();
    assert_eq!(qp.completed(), [(1, Status::LocalProtection)]);

    let mut qp = Bench::rc();
    qp.post(1, READ, 8);
    qp.engine.deregister(KEY).unwrap();
    qp.receive(packet(Op::READ_RESPONSE_ONLY, 500, 8));
    assert_eq!(
        (qp.completed(), qp.is_untouched()),
        (vec![(1, Status::LocalProtection)], true)
    );
}

#[test]
fn uc_completes_once_sent_and_never_sends_again() {
    let mut qp = Bench::new(Transport::Uc, |_| ());
    let step = qp
        .post(1, WRITE, 260)
        .sends([(Op(0x26), 500), (Op(0x28), 501)]);
    assert!(!step.sent[1].headers.bth.ack_req);
    assert_eq!(
        (qp.completed(), qp.engine.poll_timeout()),
        (vec![(1, Success)], None)
    );
}

#[test]
fn a_datagram_goes_where_its_request_says() {
    let mut qp = Bench::new(Transport::Ud, |_| ());
    let cases = [
        (500, [192, 0, 2, 9], Qpn::new(9), 5, 5),
        (501, [239, 1, 2, 3], Qpn::MULTICAST, 1 << 31, QKEY),
    ];
    for (psn, ip, qpn, asked, qkey) in cases {
        let request = datagram_to(ip.into(), qpn, asked, MTU);
        let wire = &qp
            .post_request(request)
            .answers((Op::UD_SEND_ONLY, psn))
            .sent[0];
        assert_eq!(
            (wire.path.destination, wire.headers.bth.dest_qpn),
            (ip.into(), qpn)
        );
        assert_eq!(
            wire.headers.deth,
            Some(Deth {
                qkey,
                source_qpn: QPN
            })
        );
        assert_eq!(qp.completed(), [(1, Success)]);
    }
}

#[test]
fn a_request_that_cannot_be_posted_says_why() {
    let plain = |action, len| SendRequest::new(1, action, segment(0, len));
    let cases = [
        (
            Transport::Uc,
            plain(READ, 8),
            "a UC QP has no Read operation",
        ),
        (
            Transport::Ud,
            plain(WRITE, 8),
            "a UD QP has no Write operation",
        ),
        (Transport::Ud, plain(Action::Send, 8), "needs a destination"),
        (
            Transport::Ud,
            datagram_to(PEER, Qpn::new(0), 1, 8),
            "destination QPN is 0",
        ),
        (
            Transport::Ud,
            datagram_to([239, 0, 0, 1].into(), QPN, 1, 8),
            "needs destination QPN 0xffffff",
        ),
        (
            Transport::Ud,
            datagram_to([0; 4].into(), QPN, 1, 8),
            "GID is zero",
        ),
        (Transport::Rc, plain(ADD, 4), "8 bytes, not 4"),
        (
            Transport::Rc,
            SendRequest::new(1, READ, Data::Inline(vec![0])),
            "not inline data",
        ),
        (Transport::Rc, plain(READ, 8), "max_rd_atomic is 0"),
    ];
    for (transport, request, words) in cases {
        let mut qp = Bench::new(transport, |bench| bench.attributes.initiator_depth = 0);
        let message = qp.engine.post_send(QPN, request).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(qp.status().sends_pending, 0);
    }
}
