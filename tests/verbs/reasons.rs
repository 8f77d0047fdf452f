//! Every failure says why.

use std::net::IpAddr;

use super::*;
use ErrorKind::InvalidInput;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_refused_state_change_names_the_attribute() {
    let (near, far) = End::pair(Transport::Rc);
    let to_rtr = |attributes| near.qp.modify(QpState::ReadyToReceive, &attributes);
    let most = Attributes::new()
        .address(far.device.addresses()[0])
        .mtu(Mtu::Mtu1024)
        .receive_psn(0)
        .responder_depth(1);
    let missing = "from INIT to RTR needs MIN_RNR_TIMER, DEST_QPN";
    says(to_rtr(most), InvalidInput, missing);
    let all = most.peer_qpn(2).rnr_timer(12);
    says(to_rtr(all.send_psn(1)), InvalidInput, "cannot set SQ_PSN");
    says(to_rtr(all.peer_qpn(1 << 24)), InvalidInput, "only 24 bits");
    says(near.qp.activate(&most), InvalidInput, "DEST_QPN");
    let leap = near.qp.modify(QpState::ReadyToSend, &all);
    says(leap, InvalidInput, "cannot go from INIT to RTS");
    to_rtr(all).unwrap();
}

#[test]
fn a_refused_state_change_names_the_bad_gid() {
    let (near, far) = End::pair(Transport::Rc);
    let from = |source| Address::new(ip("198.18.0.2")).source(ip(source));
    for (address, words) in [
        (Address::new(ip("::")), "GID is zero"),
        (Address::new(ip("239.1.2.3")), "239.1.2.3 is a multicast"),
        (from("fd18::1"), "not both IPv4 or both IPv6"),
        (from("198.18.0.99"), "198.18.0.99"),
    ] {
        let refused = near.qp.activate(&far.path().address(address));
        says(refused, InvalidInput, words);
        assert_eq!(near.qp.status().state(), QpState::Init);
    }
}

#[test]
fn a_datagram_needs_a_destination_qpn() {
    let (near, far) = End::connected(Transport::Ud);
    let send = SendRequest::send_inline(b"x");
    let to = |address, qpn| send.clone().to(Destination::new(address, qpn));
    for (request, words) in [
        (send.clone(), "needs a destination"),
        (to(far.device.addresses()[0], 0), "destination QPN is 0"),
        (to(ip("239.1.2.3"), 7), "needs destination QPN 0xffffff"),
    ] {
        says(near.qp.post_send(&[request]), InvalidInput, words);
    }
}

#[test]
fn work_that_cannot_be_done_is_refused_when_it_is_posted() {
    let (near, far) = End::pair(Transport::Uc);
    let (post, at) = (|one| near.qp.post_send(&[one]), far.region.remote(0));
    let write = SendRequest::write(&near.region, at);
    says(post(write.clone()), InvalidInput, "is in INIT");
    join(&near, &far);
    let read = SendRequest::read(&near.region, at);
    says(post(read), InvalidInput, "UC QP has no Read");
    says(post(write.invalidating(1)), InvalidInput, "only a SEND");
}

#[test]
fn both_ends_learn_why_an_access_was_refused() {
    type Aim = fn(&End) -> (Remote, Option<Region>);
    fn keeping(region: Result<Region, Error>) -> (Remote, Option<Region>) {
        let region = region.unwrap();
        (region.remote(0), Some(region))
    }
    let aims: [(&str, Aim); 4] = [
        ("rkey.unknown", |_| (Remote::new(0, 1), None)),
        ("va.out-of-range", |far| {
            (far.region.remote(REGION_LEN), None)
        }),
        ("access.mr", |far| {
            keeping(far.domain.register(8, Access::REMOTE_READ))
        }),
        ("rkey.unknown", |far| {
            keeping(far.device.create_domain().register(8, Access::all()))
        }),
    ];
    for (rule, aim) in aims {
        let (near, far) = End::connected(Transport::Rc);
        let (place, _region) = aim(&far);
        let refused = near.finish(SendRequest::write_inline(b"x", place));
        let error = failed(refused, Status::RemoteAccess, "nak.remote-access");
        assert!(error.fix().is_some());
        let cause = event(&far.device, |event| match event {
            Event::QpFailed { error, .. } => Some(error),
            _ => None,
        });
        assert_eq!(cause.rule(), Some(rule));
        assert_eq!(far.qp.status().error().unwrap().rule(), Some(rule));

        let later = near.finish(SendRequest::send_inline(b"x"));
        failed(later, Status::Flushed, "nak.remote-access");
    }
}

#[test]
fn a_receive_that_is_too_small_gives_both_lengths() {
    let (near, far) = End::connected(Transport::Rc);
    let receive = ReceiveRequest::new(far.region.slice(0, 77));
    far.qp.post_receive(&[receive]).unwrap();
    let sent = near.finish(SendRequest::send(near.region.slice(0, 99)));
    failed(sent, Status::RemoteInvalidRequest, "nak.invalid-request");
    let got = far.receives.wait(TIMEOUT).unwrap();
    let error = failed(got, Status::LocalLength, "length.receive");
    let has = |number| error.evidence().contains(number);
    assert!(has(" 77") && has(" 99"), "{error}");
}

#[test]
fn a_buffer_outside_its_region_fails_its_request() {
    let (near, _far) = End::connected(Transport::Rc);
    let sent = near.finish(SendRequest::send(near.region.slice(REGION_LEN, 1)));
    failed(sent, Status::LocalProtection, "lkey.invalid");
}

#[test]
fn spent_retries_say_of_which_kind() {
    let (near, far) = End::pair(Transport::Rc);
    near.qp.activate(&far.path().ack_timeout(8)).unwrap();
    let unheard = near.finish(SendRequest::send_inline(b"x"));
    let error = failed(unheard, Status::RetryExceeded, "retry.exceeded");
    assert!(error.fix().unwrap().contains("took only 8.4ms"), "{error}");
    dropped(&far.device, "qp.not-ready");

    let (near, far) = End::pair(Transport::Rc);
    near.qp.activate(&far.path().rnr_retry(1)).unwrap();
    far.qp.activate(&near.path()).unwrap();
    let unwanted = near.finish(SendRequest::send_inline(b"x"));
    failed(unwanted, Status::RnrRetryExceeded, "rnr.retry-exceeded");
}

#[test]
fn objects_of_two_devices_do_not_mix() {
    let (near, far) = End::pair(Transport::Rc);
    let options = QpOptions::new(Transport::Rc, &far.sends);
    let made = near.domain.create_qp(&options);
    says(made, InvalidInput, "belongs to another device");
}

/// Two connected ends, the near one sending from `sq_psn` to one that expects `rq_psn`.
fn with_first_psns(sq_psn: u32, rq_psn: u32) -> (End, End) {
    let (near, far) = End::pair(Transport::Rc);
    let path = far.path().send_psn(sq_psn).ack_timeout(15);
    near.qp.activate(&path).unwrap();
    far.qp.activate(&near.path().receive_psn(rq_psn)).unwrap();
    (near, far)
}

#[test]
fn first_psns_that_disagree_are_named_with_both_values() {
    for (sq_psn, rq_psn, cause) in [
        (0x100, 0x500, "psn.start-behind"),
        (0xff_fff0, 0x20, "psn.start-behind"),
        (0x100, 0x50, "psn.start-ahead"),
        (0, 0xff_ffff, "psn.start-ahead"),
    ] {
        let (near, _far) = with_first_psns(sq_psn, rq_psn);
        let sent = near.finish(SendRequest::send_inline(b"x"));
        let error = failed(sent, Status::RetryExceeded, "retry.exceeded");
        let words = format!("rq_psn is {rq_psn:#08x}, while sq_psn is {sq_psn:#08x} ({cause})");
        assert!(error.evidence().contains(&words), "{error}");
        assert!(error.fix().unwrap().contains("ibv_modify_qp"), "{error}");
    }
}

#[test]
fn a_peer_that_falls_silent_is_not_blamed_on_the_set_up() {
    let (near, far) = with_first_psns(5, 5);
    let write = SendRequest::write_inline(b"x", far.region.remote(0));
    near.run(write.clone());
    far.qp.modify(QpState::Error, &Attributes::new()).unwrap();
    let error = failed(near.finish(write), Status::RetryExceeded, "retry.exceeded");
    assert!(
        error.fix().unwrap().starts_with("Earlier requests"),
        "{error}"
    );
}

#[test]
fn a_fault_of_another_queue_pair_is_no_cause() {
    let (near, far) = End::pair(Transport::Rc);
    near.qp.activate(&far.path().ack_timeout(12)).unwrap();
    let [target, writer] = [&near, &far].map(|end| End::new(&end.device, Transport::Rc));
    join(&target, &writer);
    writer.finish(SendRequest::write_inline(b"x", Remote::new(0, 1)));
    dropped(&near.device, "rkey.unknown");
    let unheard = near.finish(SendRequest::send_inline(b"x"));
    let error = failed(unheard, Status::RetryExceeded, "retry.exceeded");
    assert!(!error.to_string().contains("rkey"), "{error}");
}

#[test]
fn a_region_that_is_gone_is_named_but_a_key_that_is_back_is_not() {
    for is_back in [false, true] {
        let (near, far) = End::connected(Transport::Rc);
        let register = |access| {
            far.domain
                .register_at(8, access, Remote::new(0x1000, 77))
                .unwrap()
        };
        let place = register(Access::all()).remote(0);
        let _again = is_back.then(|| register(Access::LOCAL_WRITE));
        near.finish(SendRequest::write_inline(b"x", place));
        let status = far.qp.status();
        let text = status.error().unwrap().to_string();
        let signs = ["rkey.deregistered", "ibv_dereg_mr"].map(|sign| text.contains(sign));
        assert_eq!(signs, [!is_back; 2], "{text}");
    }
}

#[test]
fn a_wait_that_times_out_names_the_peers_missing_receive() {
    let (near, far) = End::connected(Transport::Rc);
    near.qp
        .post_send(&[SendRequest::send_inline(b"x")])
        .unwrap();
    let is_named = || {
        let error = near.sends.wait(Duration::from_millis(10)).unwrap_err();
        error.evidence().contains("[rnr.no-receive]")
    };
    let start = Instant::now();
    while !is_named() {
        assert!(start.elapsed() < TIMEOUT);
    }
    far.expect_message();
    near.sends.wait(TIMEOUT).unwrap().into_result().unwrap();
    assert!(!is_named());
}

#[test]
fn a_receive_that_reaches_past_its_region_fails_only_if_the_message_does() {
    let (near, far) = End::connected(Transport::Rc);
    let receive = ReceiveRequest::new(far.region.slice(REGION_LEN - 2, 100));
    far.qp.post_receive(&[receive.clone(), receive]).unwrap();
    near.run(SendRequest::send_inline(b"ab"));
    far.arrival();
    assert_eq!(far.bytes(REGION_LEN - 2, 2), b"ab");
    near.finish(SendRequest::send_inline(b"abc"));
    let got = far.receives.wait(TIMEOUT).unwrap();
    failed(got, Status::LocalProtection, "lkey.invalid");
}
