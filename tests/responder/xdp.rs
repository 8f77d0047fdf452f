//! `--xdp`: RoCE passes by the kernel's stack, and is judged as ever.

use std::process::Command;

use rustix::process::Signal;
use softroce_proto::wire::{Nak, Syndrome, Vlan, Vlans};

use crate::bench::{DECLARED, RESPONDER, Responder, Sender, errors, wire_up};
use crate::clients::passes;
use softroce_testing::namespace::{in_namespace, ip, veth};

fn ethtool(arguments: &str) {
    let output = Command::new("ethtool")
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// How many IPv4 packets the kernel has had, at either end.
fn seen_by_kernel() -> u64 {
    let figures = std::fs::read_to_string("/proc/net/snmp").unwrap();
    let in_receives = figures.lines().nth(1).unwrap().split(' ').nth(3);
    in_receives.unwrap().parse().unwrap()
}

#[softroce_testing::needs(xdp)]
#[test]
fn frames_of_any_length_reach_their_thread_from_any_queue() {
    in_namespace(|| {
        ip(
            "link add near numrxqueues 4 mtu 4200 address 02:00:00:00:00:01 type veth peer name far numtxqueues 4 mtu 4200; \
            link set near addrgenmode none up; link set far addrgenmode none up; \
            address add 198.18.0.1/24 dev near; address add fd18::1/64 dev near nodad",
        );
        ethtool("-K near rxvlan off");
        ethtool("-L near rx 4");
        ethtool("-L far tx 4");
        let qps = (16..32).map(|qpn| format!("--qp qpn={qpn},peer-qpn=2,psn=0,mtu=4096 "));
        let region = "--mr va=0,len=64K,rkey=7,dump=region";
        let mut responder = Responder::start(&format!(
            "--xdp --threads 3 {} {region}",
            String::from_iter(qps)
        ));
        let (mut sender, mut data) = (Sender::new(), Vec::new());
        for (qpn, len) in (16..32).zip([4096, 1, 3800, 1024].repeat(4)) {
            if qpn == 24 {
                sender.envelope.vlans = Vlans::NONE
                    .with(Vlan {
                        tpid: 0x8100,
                        tci: 5,
                    })
                    .unwrap();
                [sender.envelope.source, sender.envelope.destination] =
                    ["fd18::2", "fd18::1"].map(|it| it.parse().unwrap());
            }
            sender.envelope.source_port = 50_000 + qpn as u16;
            let payload = Vec::from_iter((0..len).map(|_| fastrand::u8(..)));
            sender.send(&sender.write_frame(qpn, 0, data.len() as u64, 7, &payload));
            let (answer, envelope) = sender.answer_in_envelope();
            assert!(
                answer.aeth.unwrap().syndrome.is_ack() && envelope.vlans == sender.envelope.vlans
            );
            data.extend(payload);
        }
        assert!(seen_by_kernel() <= 8, "more than the ACKs");
        sender.send(&sender.write_frame(16, 1, 0, 7, &[1; 8])[..70]);
        responder.says("[length.ip]", 1);
        assert_eq!(responder.stop()["packets"], 17);
        assert!(
            std::fs::read(responder.file("region"))
                .unwrap()
                .starts_with(&data)
        );
    });
}

#[softroce_testing::needs(xdp)]
#[test]
fn our_own_loss_is_counted_where_it_was() {
    in_namespace(|| {
        wire_up();
        ethtool("-K near rxvlan off");
        let (mut responder, mut sender) = (
            Responder::start(&format!("{DECLARED} --xdp --ring 1M")),
            Sender::new(),
        );
        responder.freeze();
        (0x100..0x300).for_each(|psn| sender.write(psn));
        responder.signal(Signal::CONT);
        sender.gets_ack(0x1ff);
        responder.says(" s: ", 1);
        sender.write(0x300);
        assert_eq!(
            sender.answer().aeth.unwrap().syndrome,
            Syndrome::Nak(Nak::Sequence)
        );
        // Every chunk is used again.
        for psn in 0x200..=0x300 {
            sender.write(psn);
            sender.gets_ack(psn);
        }
        let summary = responder.stop();
        assert_eq!(
            (&summary["lost"], &summary["out_of_sequence_after_loss"]),
            (&0x100.into(), &1.into())
        );
        assert_eq!(errors(&summary), [""; 0]);
    });
}

#[softroce_testing::needs(xdp)]
#[test]
fn clients_connect_through_it_unless_tags_would_be_lost() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        let options = "--iface near --xdp --ring 1M --duration 1".split(' ');
        let refused = Command::new(RESPONDER).args(options).output().unwrap();
        let text = String::from_utf8_lossy(&refused.stderr);
        assert!(
            refused.status.code() == Some(2) && text.contains("ethtool -K near rxvlan off"),
            "{text}"
        );
        ethtool("-K near rxvlan off");
        let mut responder = Responder::start("--ip 198.18.0.1 --xdp --threads 2");
        for test in ["write_bw", "read_bw -R"] {
            let bench =
                format!("bench {test} 198.18.0.1 --iface far -q 2 -s 9001 -n 20 -u 18 --check");
            passes(&bench, "data checked");
        }
        assert_eq!(errors(&responder.stop()), [""; 0]);
    });
}
