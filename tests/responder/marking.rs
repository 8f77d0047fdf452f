//! The traffic class and the VLAN priority of what we send.

use std::collections::BTreeSet;
use std::time::Duration;

use softroce::sim::End;
use softroce_proto::wire::{Envelope, Headers, Opcode, Operation, Psn, Qpn, Reth, Vlan, Vlans};

use crate::bench::{DECLARED, Responder, Sender, wire_up};
use crate::clients::client;
use softroce_testing::namespace::{in_namespace, ip, veth};

/// The traffic class, and the outer tag's control field.
type Marks = (u8, Option<u16>);

fn marks(envelope: &Envelope) -> Marks {
    let tag = envelope.vlans.as_slice().first();
    (envelope.traffic_class, tag.map(|tag| tag.tci))
}

fn mark(sender: &mut Sender, (traffic_class, tci): Marks) {
    sender.envelope.traffic_class = traffic_class;
    sender.envelope.vlans = tci.map_or(Vlans::NONE, |tci| Vlan::new(tci).into());
}

#[softroce_testing::needs(namespaces)]
#[test]
fn each_queue_pair_answers_as_it_was_asked() {
    in_namespace(|| {
        wire_up();
        let responder = Responder::start(&format!("{DECLARED} --qp qpn=0x12,peer-qpn=0x23,psn=0"));
        let mut sender = Sender::new();
        let (first, second) = ((106, Some(0x6005)), (34, Some(0x2005)));
        // So that the long READ's responses leave after the other queue pair's request has come.
        responder.freeze();
        mark(&mut sender, first);
        let reth = Some(Reth {
            va: 0x10000,
            rkey: 0x1234,
            len: 64 << 10,
        });
        let read = Headers::new(Opcode::READ_REQUEST, Qpn::new(0x11), Psn::new(0x100));
        sender.send(
            &sender
                .envelope
                .frame(&Headers { reth, ..read }.with_payload(&[])),
        );
        sender.write(0x140);
        mark(&mut sender, second);
        sender.send(&sender.write_frame(0x12, 0, 0x10000, 0x4321, &[0; 4]));
        responder.signal(rustix::process::Signal::CONT);
        // The responses, an ACK and a NAK.
        for _ in 0..64 + 2 {
            let (headers, envelope) = sender.answer_in_envelope();
            let is_first = headers.bth.dest_qpn == Qpn::new(0x22);
            assert_eq!(
                marks(&envelope),
                if is_first { first } else { second },
                "{headers}"
            );
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn options_outrank_the_request_and_a_cnp_keeps_its_own() {
    in_namespace(|| {
        wire_up();
        let forced = "--tclass 160 --vlan-priority 5";
        for (options, request, ack, cnp) in [
            ("", (107, None), (106, None), (194, None)),
            (
                "",
                (107, Some(0x6000)),
                (106, Some(0x6000)),
                (194, Some(0xc000)),
            ),
            (
                "--tclass 0",
                (107, Some(0x6005)),
                (2, Some(0x6005)),
                (194, Some(0xc005)),
            ),
            (
                forced,
                (107, None),
                (162, Some(0xa000)),
                (194, Some(0xc000)),
            ),
            (
                forced,
                (107, Some(0x6005)),
                (162, Some(0xa005)),
                (194, Some(0xc005)),
            ),
        ] {
            let _responder = Responder::start(&format!("{DECLARED} {options}"));
            let mut sender = Sender::new();
            mark(&mut sender, request);
            sender.write(0x100);
            for _ in 0..2 {
                let (headers, envelope) = sender.answer_in_envelope();
                let is_cnp = headers.bth.opcode.operation() == Operation::Cnp;
                assert_eq!(
                    marks(&envelope),
                    if is_cnp { cnp } else { ack },
                    "{options} {headers}"
                );
            }
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn every_client_marks_all_that_it_sends_and_the_responder_follows() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        let _responder = Responder::start("--ip 198.18.0.1");
        let mut listeners = ["near", "far"].map(Sender::listening_on);
        let tagged = "198.18.0.1 --iface far --tclass 106 --vlan-priority 3";
        for (line, expected) in [
            (
                "bench read_bw 198.18.0.1 -n 5 -u 18 --tclass 104".to_owned(),
                (106, None),
            ),
            (format!("ping {tagged} -C 2"), (106, Some(0x6000))),
            (
                format!("bench write_lat {tagged} -R -n 5 -u 18"),
                (106, Some(0x6000)),
            ),
            (
                format!("bench send_lat {tagged} -c ud -n 5"),
                (106, Some(0x6000)),
            ),
            (
                format!("probe {tagged} --case write-only --wait 20s"),
                (106, Some(0x6000)),
            ),
        ] {
            let (text, status) = client(&line);
            assert_eq!(status, 0, "{line}: {text}");
            for listener in &mut listeners {
                let arrivals = listener.arrivals();
                let seen = BTreeSet::from_iter(arrivals.iter().map(|(_, it)| marks(it)));
                assert_eq!(seen, [expected].into(), "{line}");
            }
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_priority_that_cannot_be_sent_is_refused() {
    in_namespace(|| {
        for (options, sign) in [("3", "through a UDP socket"), ("8", "--vlan-priority")] {
            let (text, status) = client(&format!("ping 127.0.0.1 --vlan-priority {options}"));
            assert!(status == 2 && text.contains(sign), "{text}");
        }
    });
}

#[test]
fn a_simulator_marks_the_headers_that_it_has() {
    let options =
        |more: &str| Vec::from_iter(format!("{DECLARED} {more}").split(' ').map(str::to_owned));
    let mut simulator =
        softroce::cli::simulator(&options("--tclass 106 --vlan-priority 3"), "ethernet").unwrap();
    let mut send = Headers::new(Opcode::SEND_ONLY, Qpn::new(0x11), Psn::new(0x100));
    send.bth.ack_req = true;
    let envelope = Envelope::between("fd18::2".parse().unwrap(), "fd18::1".parse().unwrap());
    simulator.receive(Duration::ZERO, &envelope.frame(&send.with_payload(b"data")));
    let ack = simulator.transmit(Duration::ZERO).unwrap();
    // The tag, IPv6's EtherType, and its version and class.
    assert_eq!(ack[12..20], [0x81, 0, 0x60, 0, 0x86, 0xdd, 0x66, 0xa0]);
    for (option, start) in [("--vlan-priority 3", "ip"), ("--tclass 106", "bth")] {
        let refusal = softroce::cli::simulator(&options(option), start).unwrap_err();
        assert!(refusal.contains("needs frames that start"), "{refusal}");
    }
}
