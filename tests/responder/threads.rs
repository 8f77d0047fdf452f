//! `--threads`: the queue pairs are spread, and the user still has one responder.

use std::process::Command;

use rustix::process::Signal;
use softroce_proto::wire::{AtomicEth, Headers, Opcode, Psn, Qpn, Vlan, Vlans};

use crate::bench::{RESPONDER, Responder, Sender, errors, wire_up};
use crate::clients::{client, passes, serve};
use softroce_testing::namespace::{in_namespace, ip};

/// One for each of three threads.
const QPNS: [u32; 3] = [0x11, 0x12, 0x13];

fn declared(options: &str) -> Responder {
    let qps = QPNS.map(|qpn| format!("--qp qpn={qpn},peer-qpn={qpn},psn=0"));
    let region = "--mr va=0,len=256K,rkey=7,dump=region";
    Responder::start(&format!("--threads 3 {} {region} {options}", qps.join(" ")))
}

/// Takes ACKs until each queue pair has sent one for this PSN.
fn all_get_ack(sender: &mut Sender, psn: u32) {
    let mut qpns = QPNS.map(|_| sender.gets_ack(psn).bth.dest_qpn.value());
    qpns.sort();
    assert_eq!(qpns, QPNS);
}

/// What a command says of the recording, and its exit status.
fn offline(command: &str, responder: &Responder) -> (String, i32) {
    client(&format!(
        "{command} {}",
        responder.file("recording").display()
    ))
}

#[softroce_testing::needs(namespaces)]
#[test]
fn three_rings_fill_one_region_and_one_recording() {
    in_namespace(|| {
        wire_up();
        // A ring holds 240 frames, so one would not do.
        const EACH: u32 = 200;
        let (mut responder, mut sender) = (declared("--ring 1M --pcap recording"), Sender::new());
        let data = Vec::from_iter((0..EACH * 3 * 400).map(|_| fastrand::u8(..)));
        responder.freeze();
        for (index, payload) in data.chunks(400).enumerate() {
            let (qpn, psn) = (QPNS[index % 3], index as u32 / 3);
            sender.send(&sender.write_frame(qpn, psn, 400 * index as u64, 7, payload));
        }
        responder.signal(Signal::CONT);
        all_get_ack(&mut sender, EACH - 1);
        let summary = responder.stop();
        assert_eq!(summary["packets"], 3 * EACH);
        assert_eq!(summary["counters"]["rx_write_requests"], 3 * EACH);
        assert_eq!(
            (&summary["not_checked"], errors(&summary).len()),
            (&0.into(), 0)
        );
        assert!(
            std::fs::read(responder.file("region"))
                .unwrap()
                .starts_with(&data)
        );
        let packets = responder.events("packet");
        let mut qpns = packets
            .iter()
            .map(|packet| packet["qpn"].as_u64().unwrap() as u32);
        assert!(
            qpns.by_ref().eq(QPNS.repeat(EACH as usize)),
            "not in the order of arrival"
        );
        for command in ["check", "replay"] {
            let (text, status) = offline(command, &responder);
            assert!(status == 0 && !text.contains("psn."), "{text}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_faulty_packet_is_named_on_each_thread_and_a_cut_one_once() {
    in_namespace(|| {
        wire_up();
        let (mut responder, mut sender) = (declared(""), Sender::new());
        for qpn in QPNS {
            sender.send(&sender.write_frame(qpn, 0, 0, 8, &[1; 8]));
            assert!(!sender.answer().aeth.unwrap().syndrome.is_ack());
        }
        // Within the QPN.
        sender.send(&sender.write_frame(0x11, 0, 0, 7, &[1; 8])[..49]);
        responder.says("[length.ip]", 1);
        let summary = responder.stop();
        let named = |packet: &serde_json::Value| (packet["qpn"].as_u64(), packet["rule"].clone());
        let of_keys = QPNS.map(|qpn| (Some(qpn.into()), "rkey.unknown".into()));
        assert_eq!(
            Vec::from_iter(responder.events("packet").iter().map(named)),
            [&of_keys[..], &[(None, "length.ip".into())]].concat()
        );
        assert_eq!(summary["rules"]["rkey.unknown"], 3);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn tagged_ipv6_is_steered_too_and_after_the_interface_is_replaced() {
    in_namespace(|| {
        let set_up = || {
            wire_up();
            ip("address add fd18::1/64 dev near nodad");
        };
        let stream = || {
            let mut sender = Sender::new();
            let tag = |vlans: Vlans, tpid| vlans.with(Vlan { tpid, tci: 5 }).unwrap();
            sender.envelope.vlans = [0x88a8, 0x8100].into_iter().fold(Vlans::NONE, tag);
            [sender.envelope.source, sender.envelope.destination] =
                ["fd18::2", "fd18::1"].map(|it| it.parse().unwrap());
            QPNS.iter()
                .for_each(|qpn| sender.send(&sender.write_frame(*qpn, 0, 0, 7, &[1; 8])));
            all_get_ack(&mut sender, 0);
        };
        set_up();
        let mut responder = declared("");
        stream();
        ip("link delete near");
        responder.says("the interface is gone", 1);
        set_up();
        responder.says("the link is up", 1);
        stream();
        assert_eq!(responder.stop()["outcomes"]["executed"], 6);
        assert_eq!(responder.text("out").matches("is gone").count(), 1);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn adopted_queue_pairs_share_a_key_and_the_count_is_of_all_threads() {
    in_namespace(|| {
        wire_up();
        let mut responder = Responder::start("--threads 3 --count 3 --pcap recording");
        let mut sender = Sender::new();
        for (added, qpn) in (0..).zip(QPNS) {
            let atomic = Some(AtomicEth {
                rkey: 7,
                swap_or_add: 1,
                ..AtomicEth::default()
            });
            let headers = Headers {
                atomic,
                ..Headers::new(Opcode::FETCH_ADD, Qpn::new(qpn), Psn::new(9))
            };
            sender.send(&sender.envelope.frame(&headers.with_payload(&[])));
            assert_eq!(sender.answer().atomic_ack, Some(added));
        }
        assert_eq!(responder.status(), 0);
        let (text, status) = offline("replay", &responder);
        assert_eq!(status, 0, "{text}");
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn clients_are_served_by_handshake_and_by_cm_in_both_directions() {
    in_namespace(|| {
        let mut responder = serve("--threads 3 --pcap recording");
        for way in ["", "-R"] {
            for (test, sign) in [
                ("write_bw -q 4 -s 9001 --check", "data checked"),
                ("read_bw -q 4 -s 9001 --check", "data checked"),
                ("send_bw -q 4 -s 100 -b", "Gb/s"),
                ("send_lat -s 5000 --check", "data checked"),
                ("write_lat -s 100", "median us"),
                ("write_lat -s 100", "median us"),
            ] {
                passes(
                    &format!("bench {test} 198.18.0.1 --iface far {way} -n 20 -u 18"),
                    sign,
                );
            }
        }
        for _ in 0..2 {
            passes("ping 198.18.0.1 --iface far -C 2 -S 9001", "ping 1, intact");
        }
        assert_eq!(errors(&responder.stop()), [""; 0]);
        for command in ["check", "replay"] {
            let (text, status) = offline(command, &responder);
            assert_eq!(status, 0, "{text}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn what_cannot_be_spread_is_refused() {
    in_namespace(|| {
        wire_up();
        let refuses = |options: &str, why: &str| {
            let output = Command::new(RESPONDER)
                .args(format!("--threads 2 --ring 1M --duration 1 {options}").split(' '))
                .output()
                .unwrap();
            let text = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(2) && text.contains(why),
                "{text}"
            );
        };
        refuses("--iface near --fault drop,rate=1%", "leave out --threads");
        refuses("--iface near --stream messages", "leave out --threads");
        refuses("--iface near --handshake coyote", "leave out --threads");
        refuses("--iface lo", "takes an Ethernet interface");
        let _first = Responder::start("");
        refuses("--iface near", "another softroce process");
    });
}
