//! The responder as the host of models of FERoCE and of Holoscan's sensor bridge.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use etherparse::PacketBuilder;
use softroce::offline::Capture;
use softroce::sim::End;
use softroce_proto::connect::handshake::cores::Message;
use softroce_proto::wire::{Content, Frame, ROCE_PORT, Start, Transport};

use crate::{Bench, CORE, HOST, Sender, counter, envelope};

fn datagram(from: u16, to: u16, bytes: &[u8]) -> Vec<u8> {
    let (envelope, mut frame) = (envelope(), Vec::new());
    let builder = PacketBuilder::ethernet2(envelope.source_mac.0, envelope.destination_mac.0);
    builder
        .ipv4(CORE, HOST, 64)
        .udp(from, to)
        .write(&mut frame, bytes)
        .unwrap();
    frame
}

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |sum, byte| sum << 8 | u64::from(*byte))
}

/// Answers ARP, and gives `core` each datagram, until nothing more is due.
fn converse(
    bench: &mut Bench,
    due: Vec<Vec<u8>>,
    mut core: impl FnMut(Message<'_>) -> Vec<Vec<u8>>,
) {
    let mut due = VecDeque::from(due);
    while let Some(bytes) = due.pop_front() {
        let frame = Frame::parse(&bytes, Start::Ethernet, ROCE_PORT);
        let replies = match frame.content {
            Content::Arp(_) => {
                let (own, theirs) = (&envelope().source_mac.0[..], &bytes[6..12]);
                let head = [theirs, own, &bytes[12..21], &[2]].concat();
                vec![[&head[..], own, &CORE, theirs, &HOST].concat()]
            }
            _ => Message::in_frame(&frame).map_or(Vec::new(), &mut core),
        };
        due.extend(replies.iter().flat_map(|reply| bench.receive(reply)));
    }
}

fn begin(handshake: &str) -> (Bench, Vec<Vec<u8>>) {
    let mut bench = Bench::new(&format!("--ip 198.18.0.1 --handshake {handshake}"));
    let due = bench.due();
    (bench, due)
}

/// With the real core's fault, the R_Key is never loaded.
fn feroce(loads_key: bool) -> impl FnMut(Message<'_>) -> Vec<Vec<u8>> {
    let mut opened = Vec::new();
    move |Message { bytes, to, .. }| {
        assert_eq!((to.port(), bytes.len()), (0x4321, 64));
        if bytes[0] == 0x03 {
            opened = bytes.to_vec();
            let own = [&[0x33, 0, 0, 1, 0][..], &[0; 16], &CORE].concat();
            let reply = [&own[..], &bytes[1..25], &[0x43, 0x21], &[0; 13]].concat();
            return vec![datagram(34661, number(&bytes[49..51]) as u16, &reply)];
        }
        assert_eq!((number(&bytes[25..29]), bytes[51] & 3), (0x100, 3));
        let mut sender = Sender {
            transport: Transport::Rc,
            qpn: number(&opened[1..5]) as u32,
            psn: number(&opened[5..9]) as u32,
            rkey: number(&opened[9..13]) as u32 * u32::from(loads_key),
        };
        let (len, count) = (number(&bytes[52..56]), number(&bytes[56..60]));
        let message = |index: u64| {
            let va = (bytes[51] & 8 != 0).then(|| number(&opened[13..21]) + index * len % 65536);
            let immediate = (bytes[51] & 4 != 0).then_some(0x00bc_614e);
            sender.message(
                va,
                &counter((index * len) as usize, len as usize),
                immediate,
            )
        };
        (0..count).flat_map(message).collect()
    }
}

#[test]
fn feroce_is_opened_and_started() {
    for op in ["write", "write-imm", "send", "send-imm"] {
        let (mut bench, due) = begin(&format!(
            "feroce,ip=198.18.0.10,op={op},size=6000,count=14 --pattern counter --deliver @/data --raw"
        ));
        converse(&mut bench, due, feroce(true));
        let ended = bench.finish();
        ended
            .has_errors(&[])
            .says("84000 right")
            .says("14 frames whole");
        assert_eq!(ended.file("data"), counter(0, 84000));
        for judge in [Capture::check, Capture::replay] {
            let report = judge(Capture::file(ended.folder.path().join("recording"))).unwrap();
            assert!(report.passed(), "{report}");
        }
    }
}

#[test]
fn its_key_of_zero_is_named_with_no_numbers_given() {
    let (mut bench, due) = begin("feroce,ip=198.18.0.10,count=1");
    converse(&mut bench, due, feroce(false));
    let ended = bench.finish();
    assert!(ended.errors.contains(&"rkey.zero"), "{}", ended.log);
}

#[test]
fn a_lost_request_is_sent_again_and_silence_is_reported() {
    let (mut bench, mut due) = begin("feroce,ip=198.18.0.10,count=1");
    let mut requests = 0;
    while requests < 7 {
        converse(&mut bench, due, |_| {
            requests += 1;
            Vec::new()
        });
        bench.now = bench.responder.next_wake().unwrap();
        assert!(bench.now < Duration::from_secs(1), "{requests}");
        due = bench.due();
    }
    converse(&mut bench, due, feroce(true));
    bench
        .finish()
        .has_errors(&[])
        .says("nothing came of 5 datagrams to UDP port 17185");

    let (mut bench, _) = begin("feroce,ip=198.18.0.10");
    for _ in 0..100 {
        bench.now += Duration::from_millis(10);
        bench.due();
    }
    assert!(bench.responder.finish(bench.now).is_err());
    let log = bench.responder.take_log();
    assert!(
        log.contains("handshake.failed") && log.contains("ARP requests"),
        "{log}"
    );
}

/// Once it is enabled, it sends six frames but for the packet with the PSN `lost`.
fn holoscan(lost: Option<usize>) -> impl FnMut(Message<'_>) -> Vec<Vec<u8>> {
    let mut registers = HashMap::new();
    move |Message { bytes, from, to }| {
        assert_eq!(
            (to.port(), &bytes[..2], bytes.len()),
            (8192, &[4, 1][..], 14)
        );
        registers.insert(number(&bytes[6..10]), number(&bytes[10..]));
        let reply = [&[0x84][..], &bytes[1..10], &[0; 8]].concat();
        let mut frames = Vec::new();
        if registers[&0x0200_030c] == 1 {
            let get = |address: u64| registers[&address];
            assert_eq!((get(0x1028), get(0x102c)), (number(&HOST), 4791));
            let mut sender = Sender {
                transport: Transport::Uc,
                qpn: get(0x1000) as u32,
                psn: 0,
                rkey: get(0x1004) as u32,
            };
            let (len, payload) = (get(0x1018), get(0x0200_0304) * 128);
            for index in 0..6 {
                let slot = index % (get(0x1014) + 1);
                let va = (get(0x100c) << 32 | get(0x1008)) + slot * get(0x1010) * 128;
                let data = counter((index * len) as usize, len as usize);
                for (part, data) in (0..).zip(data.chunks(payload as usize)) {
                    frames.extend(sender.message(Some(va + part * payload), data, None));
                }
                let metadata = [&[0; 24][..], &len.to_be_bytes(), &[0; 96]].concat();
                let behind = va + len.next_multiple_of(128);
                frames.extend(sender.message(Some(behind), &metadata, Some(slot as u32)));
            }
            lost.map(|psn| frames.remove(psn));
        }
        frames.insert(0, datagram(8192, from.port(), &reply));
        frames
    }
}

#[test]
fn holoscan_is_set_up_by_its_address_or_when_it_announces_itself() {
    for ip in ["", ",ip=198.18.0.10"] {
        let options = "--pattern counter --deliver @/data --raw";
        let (mut bench, mut due) = begin(&format!("holoscan,size=3000,payload=1024{ip} {options}"));
        due.extend(bench.receive(&datagram(12268, 12267, &[1; 300])));
        converse(&mut bench, due, holoscan(None));
        let ended = bench.finish();
        ended
            .has_errors(&[])
            .says("18000 right, 0 misplaced, 0 corrupt, 0 unwritten");
        assert_eq!(ended.file("data"), counter(0, 18000));
        let report = Capture::bytes(&ended.file("recording")).replay().unwrap();
        assert!(report.passed(), "{report}");
    }
}

#[test]
fn any_one_of_its_packets_is_missed_in_the_right_frame() {
    for lost in 0..23 {
        let (mut bench, due) = begin("holoscan,ip=198.18.0.10,size=3000,payload=1024");
        converse(&mut bench, due, holoscan(Some(lost)));
        let lacks = [
            "bytes 0 to 1023",
            "bytes 1024 to 2047",
            "bytes 2048 to 2999",
            "its last packet",
        ];
        let ended = bench.finish();
        ended
            .says("error[stream.incomplete]")
            .says("5 frames whole, 1 damaged");
        ended.says(&format!("frame {} (3000 bytes", lost / 4));
        ended.says(&format!("lacks {};", lacks[lost % 4]));
    }
}

#[test]
fn a_refused_register_fails_the_handshake() {
    let (mut bench, due) = begin("holoscan,ip=198.18.0.10,size=3000");
    converse(&mut bench, due, |Message { bytes, from, .. }| {
        let reply = [&[0x84][..], &bytes[1..4], &[3], &[0; 13]].concat();
        vec![datagram(8192, from.port(), &reply)]
    });
    assert!(bench.responder.finish(bench.now).is_err());
    let log = bench.responder.take_log();
    assert!(log.contains("register 0x200030c with error 0x03"), "{log}");
}

#[test]
fn a_feroce_core_may_open_and_close_the_queue_pair_itself() {
    let (mut bench, _) = begin("feroce,op=none");
    let ask = |bench: &mut Bench, flags: u8| {
        let own = [&[flags, 0, 0, 1, 0][..], &[0; 16], &CORE].concat();
        let request = [&own[..], &[0; 20], &HOST, &[0x43, 0x22], &[0; 13]].concat();
        let due = bench.receive(&datagram(34661, 0x4321, &request));
        let frame = Frame::parse(&due[0], Start::Ethernet, ROCE_PORT);
        let reply = Message::in_frame(&frame).unwrap();
        assert_eq!((reply.to.port(), reply.bytes[0]), (0x4322, flags | 0x30));
        reply.bytes.to_vec()
    };
    let reply = ask(&mut bench, 0x03);
    assert_eq!(ask(&mut bench, 0x03), reply);
    let mut sender = Sender {
        transport: Transport::Rc,
        qpn: number(&reply[1..5]) as u32,
        psn: number(&reply[5..9]) as u32,
        rkey: number(&reply[9..13]) as u32,
    };
    let mut write = || sender.message(Some(number(&reply[13..21])), b"data", None);
    assert_eq!(bench.receive(&write()[0]).len(), 1);
    ask(&mut bench, 0x09);
    assert!(bench.receive(&write()[0]).is_empty());
    bench.finish().says("1 executed").says("qpn.unknown");
}

#[test]
fn check_learns_the_numbers_of_coyote() {
    let segment = |(from, to): ([u8; 4], [u8; 4]), ports: (u16, u16), qpn: u32| {
        let address = u32::from_be_bytes(from);
        let numbers = [address, qpn, 0x123, 7 * qpn, 0x7000, 0, 4096];
        let mut record = Vec::from_iter(numbers.into_iter().flat_map(u32::to_le_bytes));
        record.extend(format!("{address:08x}").repeat(4).bytes());
        record.resize(64, 0);
        let mut frame = Vec::new();
        let builder = PacketBuilder::ethernet2([2, 0, 0, 0, 0, from[3]], [2, 0, 0, 0, 0, to[3]]);
        let builder = builder.ipv4(from, to, 64).tcp(ports.0, ports.1, 1, 1024);
        builder.ack(1).write(&mut frame, &record).unwrap();
        frame
    };
    for (rkey, va, error) in [
        (7 * 0x11, 0x7000, None),
        (7 * 0x40, 0x7000, Some("rkey.own-side")),
        (7 * 0x11, 0x7ffe, Some("va.out-of-range")),
    ] {
        let mut sender = Sender::on(Transport::Rc);
        (sender.psn, sender.rkey) = (0x123, rkey);
        let frames = [
            segment((CORE, HOST), (40000, 18488), 0x40),
            segment((HOST, CORE), (18488, 40000), 0x11),
            sender.message(Some(va), b"data", None).remove(0),
        ];
        let dump = frames.map(hex::encode).join("\n") + "\n";
        let report = Capture::bytes(dump.as_bytes()).check().unwrap();
        assert!(
            report.to_string().contains("the Coyote handshake"),
            "{report}"
        );
        assert!(
            error.map_or(report.passed(), |id| report.has(id)),
            "{report}"
        );
    }
}
