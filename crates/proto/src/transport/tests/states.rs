//! The queue pair's states, and the attributes that each step needs.

use QpState::*;

use super::prelude::*;
use crate::wire::{Mtu, RnrTimer};

/// The steps from RESET to RTS, each with just what it requires.
fn way_up(transport: Transport) -> [QpChange; 3] {
    let (rc, ud) = (transport == Transport::Rc, transport == Transport::Ud);
    [
        QpChange {
            pkey_index: Some(0),
            port: Some(1),
            access: (!ud).then_some(Access::REMOTE),
            qkey: ud.then_some(QKEY),
            ..QpChange::to(Init)
        },
        QpChange {
            address: (!ud).then_some(Address::new(OWN, PEER)),
            mtu: (!ud).then_some(Mtu::Mtu256),
            peer_qpn: (!ud).then_some(PEER_QPN),
            receive_psn: (!ud).then_some(Psn::new(7)),
            responder_depth: rc.then_some(1),
            rnr_timer: rc.then_some(RnrTimer::USUAL),
            ..QpChange::to(ReadyToReceive)
        },
        QpChange {
            send_psn: Some(Psn::new(9)),
            timeout: rc.then_some(14),
            retry_count: rc.then_some(7),
            rnr_retry: rc.then_some(7),
            initiator_depth: rc.then_some(1),
            ..QpChange::to(ReadyToSend)
        },
    ]
}

fn after_steps(transport: Transport, steps: usize) -> Bench {
    let mut qp = Bench::new(transport, |_| ());
    qp.go_to(Reset);
    for change in &way_up(transport)[..steps] {
        qp.engine.modify_qp(QPN, change).unwrap();
    }
    qp
}

#[test]
fn a_step_names_the_attributes_that_it_lacks() {
    let cases = [
        (
            Transport::Rc,
            0,
            "RC QP from RESET to INIT needs ACCESS_FLAGS, PKEY_INDEX, PORT",
        ),
        (
            Transport::Ud,
            0,
            "UD QP from RESET to INIT needs PKEY_INDEX, PORT, QKEY",
        ),
        (
            Transport::Uc,
            1,
            "UC QP from INIT to RTR needs AV, PATH_MTU, RQ_PSN, DEST_QPN",
        ),
        (
            Transport::Rc,
            1,
            "RC QP from INIT to RTR needs AV, PATH_MTU, RQ_PSN, MIN_RNR_TIMER, MAX_DEST_RD_ATOMIC, DEST_QPN",
        ),
        (Transport::Uc, 2, "UC QP from RTR to RTS needs SQ_PSN"),
        (Transport::Ud, 2, "UD QP from RTR to RTS needs SQ_PSN"),
        (
            Transport::Rc,
            2,
            "RC QP from RTR to RTS needs TIMEOUT, RETRY_CNT, RNR_RETRY, MAX_QP_RD_ATOMIC, SQ_PSN",
        ),
    ];
    for (transport, steps, words) in cases {
        let bare = QpChange::to(way_up(transport)[steps].state.unwrap());
        let refusal = after_steps(transport, steps)
            .engine
            .modify_qp(QPN, &bare)
            .unwrap_err();
        assert_eq!(refusal.to_string(), format!("taking a {words}"));
    }
}

#[test]
fn a_refused_step_says_why_and_changes_nothing() {
    let [init, rtr, rts] = way_up(Transport::Rc);
    let towards = |peer| QpChange {
        address: Some(Address::new(OWN, peer)),
        ..rtr
    };
    let cases = [
        (
            0,
            QpChange {
                port: Some(2),
                ..init
            },
            "not port 2",
        ),
        (
            0,
            QpChange {
                pkey_index: Some(1),
                ..init
            },
            "the P_Key index is 1",
        ),
        (
            0,
            QpChange {
                qkey: Some(1),
                ..init
            },
            "cannot set QKEY",
        ),
        (
            1,
            QpChange {
                rnr_timer: None,
                ..rtr
            },
            "needs MIN_RNR_TIMER",
        ),
        (1, towards([0; 4].into()), "GID is zero"),
        (1, towards([0xfd; 16].into()), "not both IPv4 or both IPv6"),
        (1, towards([239, 0, 0, 1].into()), "is a multicast group"),
        (
            2,
            QpChange {
                timeout: Some(32),
                ..rts
            },
            "the timeout is 32",
        ),
        (
            2,
            QpChange {
                retry_count: Some(8),
                ..rts
            },
            "the retry count is 8",
        ),
        (
            2,
            QpChange {
                current_state: Some(Init),
                ..rts
            },
            "is in RTR, not in INIT",
        ),
        (3, rts, "cannot set TIMEOUT"),
    ];
    for (steps, change, words) in cases {
        let mut qp = after_steps(Transport::Rc, steps);
        let before = qp.status();
        let message = qp.engine.modify_qp(QPN, &change).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(
            (qp.state(), qp.status().attributes),
            (before.state, before.attributes)
        );
    }
}

#[test]
fn only_the_listed_transitions_exist() {
    let table: [(QpState, &[QpState]); 7] = [
        (Reset, &[Reset, Init]),
        (Init, &[Reset, Init, ReadyToReceive, Error]),
        (ReadyToReceive, &[Reset, ReadyToSend, Error]),
        (ReadyToSend, &[Reset, ReadyToSend, SendDrained, Error]),
        (SendDrained, &[Reset, ReadyToSend, SendDrained, Error]),
        (SendError, &[Reset, ReadyToSend, Error]),
        (Error, &[Reset, Error]),
    ];
    let config = Bench::new(Transport::Uc, |_| ()).config;
    for (from, allowed) in table {
        for (to, _) in table {
            let refused = QpChange::to(to).target(&config, from)
                == Err(VerbError::NoSuchTransition { from, to });
            assert_eq!(!refused, allowed.contains(&to), "{from} to {to}");
        }
    }
}

#[test]
fn each_state_on_the_way_up_allows_more() {
    let [init, rtr, rts] = way_up(Transport::Rc);
    let mut qp = after_steps(Transport::Rc, 0);
    assert!(
        qp.engine
            .post_receive(QPN, ReceiveRequest::new(1, segment(0, 8)))
            .is_err()
    );
    qp.engine.modify_qp(QPN, &init).unwrap();
    qp.post_receive(1, 8);
    qp.receive(send_only(7)).drops_for(Rule::QpNotReady);
    qp.engine.modify_qp(QPN, &rtr).unwrap();
    qp.receive(ack(0)).drops_for(Rule::QpNotReady);
    qp.receive(send_only(7)).answers(ack(7));
    qp.receive(write_only(8)).answers(ack(8));
    assert_eq!(qp.events(), [Event::Established(QPN)]);
    let early = qp
        .engine
        .post_send(QPN, SendRequest::new(2, WRITE, Data::none()))
        .unwrap_err();
    assert_eq!(
        early.to_string(),
        "a send cannot be posted while the QP is in RTR; it must be in RTS"
    );
    qp.engine.modify_qp(QPN, &rts).unwrap();
    qp.post(2, WRITE, 8).answers((Op::WRITE_ONLY, 9));
}

#[test]
fn err_flushes_what_is_posted_then_and_later_and_stops_read_responses() {
    let mut qp = Bench::rc();
    qp.post(1, WRITE, 8);
    qp.post_receive(2, 8);
    qp.take(read(100, 8));
    qp.go_to(Error);
    qp.post_receive(3, 8);
    qp.post(4, WRITE, 8).stays_silent();
    assert_eq!(qp.completed(), [1, 2, 3, 4].map(|id| (id, Flushed)));
    assert_eq!(qp.events(), []);
}

#[test]
fn reset_and_destruction_forget_everything() {
    let mut qp = Bench::rc();
    qp.post(1, WRITE, 8);
    qp.post_receive(2, 8);
    qp.take(read(100, 8));
    qp.go_to(Reset);
    for change in way_up(Transport::Rc) {
        qp.engine.modify_qp(QPN, &change).unwrap();
    }
    qp.wait(ACK_TIMEOUT).stays_silent();
    assert_eq!(qp.receive(send_only(7)).answers(rnr_nak(7)).aeth().msn, 0);
    qp.post(3, WRITE, 8).answers((Op::WRITE_ONLY, 9));
    qp.take(write_only(7));
    qp.engine.destroy_qp(QPN).unwrap();
    assert_eq!(
        (qp.engine.wants_to_transmit(), qp.engine.poll_timeout()),
        (false, None)
    );
    assert_eq!(qp.completed(), []);
}

#[test]
fn sqd_finishes_what_was_begun_and_begins_nothing() {
    let mut qp = Bench::rc();
    qp.engine
        .post_send(QPN, SendRequest::new(1, WRITE, segment(0, 260)))
        .unwrap();
    qp.transmit_up_to(1);
    qp.engine
        .modify_qp(
            QPN,
            &QpChange {
                notify_drained: Some(true),
                ..QpChange::to(SendDrained)
            },
        )
        .unwrap();
    qp.post(2, WRITE, 8).answers((Op::WRITE_LAST, 501));
    assert_eq!(qp.wait(ACK_TIMEOUT).psns(), [500, 501]);
    qp.receive(write_only(100)).answers(ack(100));
    assert_eq!(qp.events(), []);
    qp.receive(ack(501)).stays_silent();
    assert_eq!(qp.events(), [Event::SendDrained(QPN)]);
    qp.engine
        .modify_qp(
            QPN,
            &QpChange {
                timeout: Some(3),
                ..QpChange::default()
            },
        )
        .unwrap();
    qp.go_to(ReadyToSend);
    qp.transmit().answers((Op::WRITE_ONLY, 502));
}

#[test]
fn in_sqe_sends_are_flushed_and_receiving_goes_on() {
    let mut qp = Bench::new(Transport::Ud, |_| ());
    let datagram = |len| datagram_to(PEER, PEER_QPN, QKEY, len);
    qp.post_receive(2, 48);
    qp.post_request(datagram(MTU + 1)).stays_silent();
    qp.post_request(datagram(8)).stays_silent();
    qp.receive(packet(Op::UD_SEND_ONLY, 0, 8));
    assert_eq!(qp.state(), SendError);
    assert_eq!(
        qp.completed(),
        [(1, Status::LocalLength), (1, Flushed), (2, Success)]
    );
    qp.go_to(ReadyToSend);
    qp.post_request(datagram(8))
        .answers((Op::UD_SEND_ONLY, 500));
    assert_eq!(qp.status().fault, None);
}
