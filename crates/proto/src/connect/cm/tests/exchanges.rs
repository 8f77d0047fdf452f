use super::*;

/// A connection whose REP has been sent, and not yet received.
struct Accepted {
    client: Manager,
    server: Manager,
    active: CommId,
    passive: CommId,
    req: Transmit,
    rep: Transmit,
}

fn requesting() -> (Manager, CommId, Transmit) {
    let mut client = Manager::new(Config::new(1));
    let id = client.connect(START, ROUTE, offer(0x11)).unwrap();
    let req = client.sent("REQ");
    (client, id, req)
}

fn accepted() -> Accepted {
    let (client, active, req) = requesting();
    let mut server = listener(Config::new(2));
    server.take(req).unwrap();
    let passive = server.requested().id;
    server.accept(START, passive, offer(0x22)).unwrap();
    let rep = server.sent("REP");
    Accepted {
        client,
        server,
        active,
        passive,
        req,
        rep,
    }
}

fn established() -> Accepted {
    let mut c = accepted();
    c.client.take(c.rep).unwrap();
    c.client.establish(START, c.active).unwrap();
    c.server.take(c.client.sent("RTU")).unwrap();
    assert_eq!(
        c.client.events().last(),
        Some(&Event::Established(c.active))
    );
    assert_eq!(c.server.events(), [Event::Established(c.passive)]);
    c
}

fn repeated(message: &'static str, answer: Option<&'static str>) -> Result<(), Refusal> {
    Err(Refusal::Repeated { message, answer })
}

fn changed(mut transmit: Transmit, change: impl Fn(&mut Req)) -> Transmit {
    if let Message::Req(req) = &mut transmit.mad.message {
        change(req);
    }
    transmit
}

#[test]
fn ece_options_reach_the_peer_and_the_rep_names_the_vendor_of_the_req() {
    let with = |vendor, options| Offer {
        ece: Ece { vendor, options },
        ..offer(0x11)
    };
    let (mut client, mut server) = (Manager::new(Config::new(1)), listener(Config::new(2)));
    client.connect(START, ROUTE, with(0x15b3, 7)).unwrap();
    server.take(client.sent("REQ")).unwrap();
    let Some(Event::Requested(request, asked)) = server.poll_event() else {
        panic!("no request");
    };
    assert_eq!(asked.peer_ece, with(0x15b3, 7).ece);
    server.accept(START, request.id, with(0xabc, 2)).unwrap();
    client.take(server.sent("REP")).unwrap();
    let Some(Event::Accepted { attributes, .. }) = client.poll_event() else {
        panic!("no response");
    };
    assert_eq!(attributes.peer_ece, with(0x15b3, 2).ece);
}

#[test]
fn a_silent_peer_gets_sixteen_reqs() {
    let (mut client, id, req) = requesting();
    for _ in 1..16 {
        client.handle_timeout(client.poll_timeout().unwrap());
        assert_eq!(client.sent("REQ"), req);
    }
    client.handle_timeout(client.poll_timeout().unwrap());
    assert!(
        client
            .ending()
            .to_string()
            .starts_with("198.18.0.2 did not answer our REQ, sent 16 times")
    );
    client.handle_timeout(client.poll_timeout().unwrap());
    assert_eq!(
        (client.events(), client.poll_timeout()),
        (vec![Event::Released(id)], None)
    );
}

#[test]
fn a_slow_program_on_either_side_buys_time_with_an_mra() {
    let (mut client, active, req) = requesting();
    let mut server = listener(Config::new(2));
    server.take(req).unwrap();
    assert_eq!(server.take(req), repeated("REQ", Some("MRA")));
    let mra = server.sent("MRA");
    client.take(mra).unwrap();
    assert!(client.poll_timeout() > Some(Duration::from_secs(60)));
    assert_eq!(client.take(mra), repeated("MRA", None));

    let passive = server.requested().id;
    server.accept(START, passive, offer(0x22)).unwrap();
    let rep = server.sent("REP");
    client.take(rep).unwrap();
    assert_eq!(client.take(rep), repeated("REP", Some("MRA")));
    server.take(client.sent("MRA")).unwrap();
    assert!(server.poll_timeout() > Some(Duration::from_secs(60)));

    client.handle_timeout(APPLICATION_TIMEOUT);
    assert_eq!(client.ending(), Ending::Neglected);
    assert!(matches!(
        client.establish(APPLICATION_TIMEOUT, active),
        Err(Error::Untimely { .. })
    ));
}

#[test]
fn repeats_get_the_same_answer() {
    let mut c = accepted();
    assert_eq!(c.server.take(c.req), repeated("REQ", Some("REP")));
    assert_eq!(c.server.sent("REP"), c.rep);
    let mut c = established();
    assert_eq!(c.client.take(c.rep), repeated("REP", Some("RTU")));
    assert_eq!(c.server.take(c.client.sent("RTU")), repeated("RTU", None));
    assert_eq!(c.server.take(c.req), repeated("REQ", None));
}

#[test]
fn data_stands_in_for_the_rtu() {
    let mut c = accepted();
    c.server.notify_established(START, c.passive);
    c.server.notify_established(START, c.passive);
    assert_eq!(c.server.events(), [Event::Established(c.passive)]);
    assert_eq!(c.server.poll_timeout(), None);
}

#[test]
fn crossed_dreqs_end_both_sides_once() {
    let mut c = established();
    c.client.disconnect(START, c.active).unwrap();
    c.server.disconnect(START, c.passive).unwrap();
    let (from_client, from_server) = (c.client.sent("DREQ"), c.server.sent("DREQ"));
    c.server.take(from_client).unwrap();
    c.client.take(from_server).unwrap();
    assert!(
        c.client
            .take(c.server.sent("DREP"))
            .unwrap_err()
            .is_harmless()
    );
    assert_eq!(
        c.client.events(),
        [Event::Ended(c.active, Ending::Disconnected)]
    );
    assert_eq!(c.server.take(from_client), repeated("DREQ", Some("DREP")));
    c.server.handle_timeout(APPLICATION_TIMEOUT);
    assert_eq!(
        c.server.take(from_client),
        Err(Refusal::NothingToDisconnect(c.passive))
    );
    assert_eq!(c.server.sent("DREP"), c.server.sent("DREP"));
}

#[test]
fn a_dreq_with_the_senders_qpn_is_named() {
    let mut c = established();
    c.client.disconnect(START, c.active).unwrap();
    let mut transmit = c.client.sent("DREQ");
    if let Message::Dreq(dreq) = &mut transmit.mad.message {
        dreq.remote_qpn = Qpn::new(0x11);
    }
    assert_eq!(
        c.server.take(transmit).unwrap_err().to_string(),
        "DREQ ignored: it must name the recipient's QP, 0x000022, and names 0x000011"
    );
    assert_eq!(c.server.state(c.passive), Some(State::Established));
}

#[test]
fn a_restarted_peer_ends_its_stale_connection_and_connects_at_the_next_try() {
    let changes: [fn(&mut Req); 3] = [
        |req| req.local_id.0 ^= 1,
        |req| req.starting_psn += 1,
        |_| {},
    ];
    for change in changes {
        let mut c = established();
        let (later, req) = (Duration::from_secs(10), changed(c.req, change));
        let objection = Objection::Stale(Qpn::new(0x11));
        assert_eq!(
            c.server.take_at(later, req),
            Err(Refusal::Rejected {
                message: "REQ",
                objection
            })
        );
        assert_eq!(c.server.ending(), Ending::Stale);
        c.server.sent("DREQ");
        c.server.sent("REJ");
        assert_eq!(c.server.take_at(later, req), Ok(()));
    }
}

#[test]
fn giving_up_before_the_rep_reaches_the_peer() {
    let mut c = accepted();
    c.client.disconnect(START, c.active).unwrap();
    c.server.take(c.client.sent("REJ")).unwrap();
    assert!(matches!(
        c.server.ending(),
        Ending::Rejected {
            reason: RejectReason::TIMEOUT,
            ..
        }
    ));
}

#[test]
fn a_rejection_carries_private_data_and_is_repeated() {
    let mut client = Manager::new(Config::new(1));
    let mut server = listener(Config::new(2));
    let too_much = Offer {
        private: &[1; 57],
        ..offer(0x11)
    };
    assert!(matches!(
        client.connect(START, ROUTE, too_much),
        Err(Error::PrivateData(_))
    ));
    client
        .connect(
            START,
            ROUTE,
            Offer {
                private: &[1; 56],
                ..too_much
            },
        )
        .unwrap();
    let req = client.sent("REQ");
    server.take(req).unwrap();
    let request = server.requested();
    assert_eq!(request.private, [1; 56]);
    server
        .reject(START, request.id, RejectReason::APPLICATION, b"busy")
        .unwrap();
    let rej = server.sent("REJ");
    assert_eq!(server.take(req), repeated("REQ", Some("REJ")));
    assert_eq!(server.sent("REJ"), rej);
    client.take(rej).unwrap();
    assert!(
        matches!(client.ending(), Ending::Rejected { private, .. } if private.starts_with(b"busy\0"))
    );
}

#[test]
fn each_bad_req_draws_its_rej() {
    type Change = fn(&mut Req);
    let cases: [(Change, u16); 9] = [
        (|req| req.service = ServiceId::new(PortSpace::Udp, 1), 8),
        (|req| req.qpn = Qpn::MANAGEMENT, 5),
        (|req| req.pkey = 0, 12),
        (|req| req.local_gid = req.remote_gid, 12),
        (|req| req.transport_code = 3, 9),
        (|req| req.mtu_code = 0, 26),
        (|req| req.mtu_code = 5, 26),
        (|req| req.private = Private::default(), 28),
        (|req| req.private = Private::new(&[0, 0x40]).unwrap(), 28),
    ];
    for (change, code) in cases {
        let (mut client, _, req) = requesting();
        let mut server = listener(Config {
            mtu: Mtu::Mtu1024,
            ..Config::new(2)
        });
        assert!(!server.take(changed(req, change)).unwrap_err().is_harmless());
        assert_eq!((server.poll_event(), server.poll_timeout()), (None, None));
        client.take(server.sent("REJ")).unwrap();
        assert!(matches!(client.ending(), Ending::Rejected { reason, .. } if reason.0 == code));
    }
}

#[test]
fn a_rep_may_ask_for_more_reads_than_were_offered() {
    let mut c = accepted();
    if let Message::Rep(rep) = &mut c.rep.mad.message {
        rep.initiator_depth = 128;
    }
    c.client.take(c.rep).unwrap();
    let Some(Event::Accepted { attributes, .. }) = c.client.poll_event() else {
        panic!("the REP was not accepted");
    };
    assert_eq!(attributes.max_dest_rd_atomic, 128);
}

#[test]
fn half_open_connections_are_capped() {
    let (mut client, _, first) = requesting();
    let mut server = listener(Config {
        max_half_open: 1,
        ..Config::new(2)
    });
    client.connect(START, ROUTE, offer(0x12)).unwrap();
    let second = client.sent("REQ");
    server.take(first).unwrap();
    let objection = Objection::TooManyHalfOpen(1);
    assert_eq!(
        server.take(second),
        Err(Refusal::Rejected {
            message: "REQ",
            objection
        })
    );
    server.handle_timeout(APPLICATION_TIMEOUT);
    assert_eq!(server.take_at(APPLICATION_TIMEOUT, second), Ok(()));
}

#[test]
fn a_lookup_finds_the_queue_pair_or_says_why_not() {
    let (mut client, mut server) = (Manager::new(Config::new(1)), Manager::new(Config::new(2)));
    client.look_up(START, ROUTE.source, SERVICE, &[]).unwrap();
    server.take(client.sent("SIDR_REQ")).unwrap_err();
    client.take(server.sent("SIDR_REP")).unwrap();
    assert!(
        client
            .ending()
            .to_string()
            .ends_with("nobody listens on that port")
    );

    server
        .listen(Listen::Service(ServiceId::new(
            PortSpace::Udp,
            SERVICE.port(),
        )))
        .unwrap();
    let id = client
        .look_up(START, ROUTE.source, SERVICE, &[7; 180])
        .unwrap();
    let question = client.sent("SIDR_REQ");
    server.take(question).unwrap();
    let request = server.requested();
    assert_eq!(request.private, [7; 180]);
    let (qpn, qkey, private) = (Qpn::new(0x33), DATAGRAM_QKEY, vec![8; 136]);
    server
        .answer_lookup(START, request.id, qpn, qkey, &private)
        .unwrap();
    assert_eq!(
        server.take(question),
        repeated("SIDR_REQ", Some("SIDR_REP"))
    );
    client.take(server.sent("SIDR_REP")).unwrap();
    assert_eq!(
        client.events(),
        [
            Event::Found {
                id,
                qpn,
                qkey,
                private
            },
            Event::Ended(id, Ending::Answered)
        ]
    );
}

#[test]
fn a_datagram_of_another_class_is_no_fault() {
    let mut probe = [0; Mad::LEN];
    probe[..2].copy_from_slice(&[1, 0x21]);
    let refusal = listener(Config::new(1)).handle_message(START, CLIENT, SERVER, &probe);
    assert_eq!(refusal, Err(Refusal::OtherClass(0x21)));
    assert!(Refusal::OtherClass(0x21).is_harmless());
}

#[test]
fn a_lookup_waits_for_a_listener_as_a_req_does() {
    const GRACE: Duration = Duration::from_secs(1);
    for listens_at in [GRACE / 4, GRACE * 4] {
        let mut client = Manager::new(Config {
            listener_timeout: GRACE,
            ..Config::new(1)
        });
        let (mut server, mut now) = (Manager::new(Config::new(2)), START);
        (client.look_up(now, SocketAddr::new(CLIENT, 0), SERVICE, &[])).unwrap();
        while server.take_at(now, client.sent("SIDR_REQ")).is_err() {
            client.take_at(now, server.sent("SIDR_REP")).unwrap();
            if client.has_events() {
                assert!(matches!(client.ending(), Ending::LookupFailed { .. }));
                assert!((GRACE..2 * GRACE).contains(&now));
                break;
            }
            now = client.poll_timeout().unwrap();
            client.handle_timeout(now);
            if now >= listens_at {
                server.listen(Listen::AnyPort).unwrap();
            }
        }
        assert_eq!(server.has_events(), listens_at < GRACE);
    }
}

#[test]
fn a_rej_that_withdraws_an_unknown_req_is_harmless() {
    let (mut client, id, _) = requesting();
    client.disconnect(START, id).unwrap();
    let refusal = listener(Config::new(2)).take(client.sent("REJ"));
    assert_eq!(refusal, Err(Refusal::NothingToWithdraw(id)));
    assert!(refusal.unwrap_err().is_harmless());
}

#[test]
fn the_dreq_of_a_killed_side_ends_the_connection() {
    let mut c = established();
    let dreqs = [
        c.client.last_message_of(c.active),
        c.server.last_message_of(c.passive),
    ];
    for (dreq, survivor) in dreqs.into_iter().zip([&mut c.server, &mut c.client]) {
        let mut other = Manager::new(Config::new(3));
        other.relay(Vec::from_iter(dreq));
        survivor.take(other.sent("DREQ")).unwrap();
        assert_eq!(survivor.ending(), Ending::PeerDisconnected);
    }
    assert_eq!(c.client.last_message_of(c.active), None);
}

#[test]
fn the_rej_of_a_killed_side_ends_a_request() {
    let ((mut client, active, req), mut server) = (requesting(), listener(Config::new(2)));
    server.take(req).unwrap();
    let passive = server.requested().id;
    let rejs = [
        client.last_message_of(active),
        server.last_message_of(passive),
    ];
    for (rej, survivor) in rejs.into_iter().zip([&mut server, &mut client]) {
        survivor.take(rej.unwrap()).unwrap();
        assert!(matches!(survivor.ending(), Ending::Rejected { .. }));
    }
}

#[test]
fn on_a_simulated_bus_an_unanswered_req_ends_within_its_pace() {
    let (mut client, mut now) = (Manager::new(Config::new(1)), START);
    // 8 bytes in each cycle of 4 ns.
    client.pace.unit = Some(Duration::from_nanos(32_768));
    let id = client.connect(START, ROUTE, offer(0x11)).unwrap();
    let Message::Req(req) = client.sent("REQ").mad.message else {
        panic!("its name says so");
    };
    assert_eq!(
        [req.local_response_timeout, req.remote_response_timeout],
        [10; 2]
    );
    while client.state(id).is_some() {
        now = client.poll_timeout().unwrap();
        client.handle_timeout(now);
    }
    assert!(matches!(
        client.ending(),
        Ending::Unanswered { times: 16, .. }
    ));
    // On the wall clock it is 87 s.
    assert!(now < Duration::from_millis(200), "{now:?}");
}

#[test]
fn on_a_simulated_bus_the_ack_delay_of_a_rep_follows_the_pace() {
    let (mut client, mut server) = (Manager::new(Config::new(1)), listener(Config::new(2)));
    client.pace.unit = Some(Duration::from_nanos(32_768));
    let route = Route {
        ack_timeout: 8,
        ..ROUTE
    };
    client.connect(START, route, offer(0x11)).unwrap();
    server.take(client.sent("REQ")).unwrap();
    let id = server.requested().id;
    server.accept(START, id, offer(0x22)).unwrap();
    client.take(server.sent("REP")).unwrap();
    let Some(Event::Accepted { attributes, .. }) = client.poll_event() else {
        panic!("the REP is good");
    };
    assert_eq!(attributes.timeout, 9);
}
