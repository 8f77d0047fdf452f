//! UD, to one queue pair and to groups.

use std::net::IpAddr;

use super::*;

fn hello(to: Destination) -> SendRequest<'static> {
    SendRequest::send_inline(b"hello").to(to)
}

#[test]
fn a_datagram_can_be_answered() {
    for family in 0..2 {
        let (near, far) = End::connected(Transport::Ud);
        near.expect_message();
        far.expect_message();
        let address = far.device.addresses()[family];
        near.run(hello(Destination::new(address, far.qp.qpn())));
        let got = far.arrival();
        assert_eq!(got.byte_len(), GRH_LEN + 5);
        assert_eq!(far.bytes(GRH_LEN, 5), b"hello");
        let sender = got.sender().unwrap();
        assert_eq!(sender.peer(), near.device.addresses()[family]);
        far.run(hello(sender).immediate(3));
        assert_eq!(near.arrival().immediate(), Some(3));
    }
}

#[test]
fn a_group_reaches_its_members_until_they_leave() {
    for group in ["239.1.2.3", "ff0e::1234"].map(|text| text.parse::<IpAddr>().unwrap()) {
        let (near, far) = End::connected(Transport::Ud);
        let second = End::new(&far.device, Transport::Ud);
        second.qp.activate(&Attributes::new()).unwrap();
        for member in [&near, &far, &second] {
            member.qp.join(group).unwrap();
            member.expect_message();
            member.expect_message();
        }
        near.run(hello(Destination::group(group)));
        for member in [&near, &far, &second] {
            assert_eq!(member.arrival().sender().unwrap().qpn(), near.qp.qpn());
        }
        far.qp.leave(group).unwrap();
        near.run(hello(Destination::group(group)));
        second.arrival();
        assert_eq!(far.receives.poll(&mut Vec::new(), 1).unwrap(), 0);
    }
}

#[test]
fn a_wait_in_vain_names_the_datagram_that_was_dropped() {
    let (near, far) = End::connected(Transport::Ud);
    far.expect_message();
    let to = Destination::new(far.device.addresses()[0], far.qp.qpn());
    near.run(hello(to.qkey(5)));
    dropped(&far.device, "qkey.mismatch");
    let wait = || far.receives.wait(Duration::ZERO);
    says(wait(), ErrorKind::TimedOut, "qkey.mismatch");
    assert_eq!(wait().unwrap_err().evidence(), "no completion in 0ns");
}
