//! The cores' handshakes through the kernel's sockets, and consumers that are slow or gone.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use rustix::process::Signal;
use softroce::offline::Capture;
use softroce_proto::endpoint::stack::own_mac;
use softroce_proto::wire::{Headers, Opcode, Psn, Qpn};
use softroce_testing::namespace::{in_namespace, ip, until, veth};
use tempfile::TempDir;

use crate::bench::{DECLARED, OURS, Responder, Sender, errors, wire_up};

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));
const CORE: [u8; 4] = [198, 18, 0, 2];

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

#[softroce_testing::needs(namespaces)]
#[test]
fn feroce_is_opened_started_and_closed_from_either_kind_of_address() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        let core = UdpSocket::bind("198.18.0.2:17185").unwrap();
        core.set_read_timeout(TIMEOUT).unwrap();
        // Requests are repeated while the test is held up.
        let next = |flags: u8| {
            let mut bytes = [0xff; 64];
            while bytes[0] != flags {
                assert_eq!(core.recv(&mut bytes).unwrap(), 64);
            }
            bytes
        };
        for link in ["--iface near --ip 198.18.0.1", "--iface lo"] {
            if link == "--iface lo" {
                ip("address del 198.18.0.2/24 dev far; address add 198.18.0.2/32 dev lo");
            }
            let options = format!("{link} --handshake feroce,ip=198.18.0.2,op=send,count=9");
            let mut responder = Responder::start_in(TempDir::new().unwrap(), &options);
            let open = next(0x03);
            let own = [&[0x33, 0, 0, 1, 0][..], &[0; 16], &CORE].concat();
            let reply = [&own[..], &open[1..25], &[0x43, 0x21], &[0; 13]].concat();
            let host = std::net::Ipv4Addr::from_bits(number(&open[21..25]) as u32);
            core.send_to(&reply, (host, number(&open[49..51]) as u16))
                .unwrap();
            let start = next(0x00);
            assert_eq!((start[51], number(&start[56..60])), (0x03, 9));
            responder.stop();
            assert_eq!(responder.events("connected")[0]["origin"], "feroce");
            assert_eq!(number(&next(0x09)[25..29]), 0x100);
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_coyote_client_gets_our_numbers_and_passes_its_barriers() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        for (size_len, len) in [(4, 64), (8, 72)] {
            let mut responder =
                Responder::start("--ip 198.18.0.1 --handshake coyote --pcap recording");
            let mut client = TcpStream::connect("198.18.0.1:18488").unwrap();
            client.set_read_timeout(TIMEOUT).unwrap();
            let numbers = [u32::from_be_bytes(CORE), 0x40, 0x123, 0, 0x7000, 0];
            let mut record = Vec::from_iter(numbers.into_iter().flat_map(u32::to_le_bytes));
            record.extend(&4096_u64.to_le_bytes()[..size_len]);
            record.extend("c6120002".repeat(4).bytes());
            record.resize(len, 0);
            client.write_all(&record).unwrap();
            client.read_exact(&mut record).unwrap();
            client.write_all(&[0; 4]).unwrap();
            client.read_exact(&mut [0; 4]).unwrap();
            let word = |at: usize| u32::from_le_bytes(*record[at..].first_chunk().unwrap());
            assert_eq!((word(0), word(24)), (0xc612_0001, 4096));
            let va = u64::from(word(20)) << 32 | u64::from(word(16));
            let mut sender = Sender::new();
            sender.envelope.destination_mac = own_mac(OURS.into());
            sender.send(&sender.write_frame(word(4), word(8), va, word(12), b"data"));
            assert_eq!(sender.gets_ack(word(8)).bth.dest_qpn, Qpn::new(0x40));
            assert_eq!(errors(&responder.stop()), [""; 0]);
            let report = Capture::file(responder.file("recording")).replay().unwrap();
            assert!(report.passed(), "{report}");
        }
    });
}

/// A responder that delivers to a pipe, and that pipe, which nobody has read.
fn with_pipe() -> (Responder, File) {
    wire_up();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("pipe");
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let pipe = open(
        &path,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )
    .unwrap();
    let options =
        format!("--iface near {DECLARED} --quiet --deliver pipe --raw --deliver-buffer 16K");
    (Responder::start_in(folder, &options), pipe.into())
}

fn write_messages(count: u32) {
    let mut sender = Sender::new();
    for psn in 0x100..0x100 + count {
        let data = psn.to_be_bytes().repeat(256);
        sender.send(&sender.write_frame(0x11, psn, 0x10000, 0x1234, &data));
        sender.gets_ack(psn);
    }
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_slow_consumer_is_our_loss_and_holds_up_no_ack() {
    in_namespace(|| {
        let (mut responder, mut pipe) = with_pipe();
        write_messages(400);
        let mut data = Vec::new();
        let mut summary = None;
        std::thread::scope(|scope| {
            scope.spawn(|| until(|| pipe.read_to_end(&mut data).is_ok()));
            summary = Some(responder.stop());
        });
        let stream = &summary.unwrap()["stream"];
        let undelivered = stream["undelivered"].as_u64().unwrap() as usize;
        assert_eq!((responder.status(), &stream["whole"]), (0, &400.into()));
        assert!(
            undelivered > 0 && data.len() == 1024 * (400 - undelivered),
            "{stream}"
        );
        assert!(data.chunks(1024).all(|it| it == it[..4].repeat(256)));
        assert!(data.chunks(1024).is_sorted_by(|one, next| one < next));
        assert!(responder.text("out").contains("stream.undelivered"));
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_consumer_that_has_gone_is_an_output_failure() {
    in_namespace(|| {
        let (mut responder, pipe) = with_pipe();
        drop(pipe);
        write_messages(3);
        responder.signal(Signal::INT);
        assert_eq!(responder.status(), 2);
        assert!(
            responder
                .text("out")
                .contains("--deliver pipe: Broken pipe")
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn frames_that_our_ring_drops_are_not_the_senders_fault() {
    in_namespace(|| {
        wire_up();
        let mut responder = Responder::start("--quiet --stream messages --ring 1M");
        let (mut sender, mut psn) = (Sender::new(), Psn::new(0));
        let mut send = || {
            let opcode = Opcode::SEND_ONLY.on(softroce_proto::wire::Transport::Uc);
            let headers = Headers::new(opcode, Qpn::new(0x11), psn);
            sender.send(&sender.envelope.frame(&headers.with_payload(&[1; 1024])));
            psn += 1;
        };
        send();
        responder.says("0x000011", 1);
        responder.freeze();
        (0..5000).for_each(|_| send());
        responder.signal(Signal::CONT);
        until(|| {
            send();
            responder.text("out").contains("not the sender's fault")
        });
        let stream = &responder.stop()["stream"];
        assert!(
            stream["lost"] != 0 && stream["lost"] == stream["by_our_loss"],
            "{stream}"
        );
        assert_eq!(responder.status(), 0);
    });
}
