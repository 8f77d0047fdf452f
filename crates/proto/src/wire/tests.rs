use std::time::Duration;

use super::*;
use softroce_testing::{seeded, shared};

fn parse(bytes: &[u8]) -> Frame<'_> {
    Frame::parse(bytes, Start::Ethernet, ROCE_PORT)
}

/// Each frame of the public collection, with its name.
fn hardware_frames() -> Option<Vec<(String, Vec<u8>)>> {
    let text = std::fs::read_to_string(shared("captures/hardware/frames.json")?).unwrap();
    let frames: Vec<serde_json::Value> = serde_json::from_str(&text).unwrap();
    let text_of = |frame: &serde_json::Value, key: &str| frame[key].as_str().unwrap().to_owned();
    Some(
        frames
            .iter()
            .map(|frame| {
                (
                    text_of(frame, "name"),
                    hex::decode(text_of(frame, "frame")).unwrap(),
                )
            })
            .collect(),
    )
}

#[softroce_testing::needs(shared)]
#[test]
fn every_hardware_frame_has_a_good_icrc() {
    let Some(frames) = hardware_frames() else {
        return;
    };
    assert_eq!(frames.len(), 11);
    for (name, bytes) in frames {
        let roce = *parse(&bytes).roce().unwrap();
        assert_eq!(roce.icrc(), Icrc::Good, "{name}");
        assert_eq!(roce.is_v1(), name.contains("-v1-"), "{name}");
    }
}

#[softroce_testing::needs(shared)]
#[test]
fn hardware_frames_are_rebuilt_byte_for_byte() {
    let Some(frames) = hardware_frames() else {
        return;
    };
    let is_ours_to_build = |name: &str| !name.contains("-v1-") && !name.ends_with("resv7");
    for (name, bytes) in frames.iter().filter(|(name, _)| is_ours_to_build(name)) {
        let frame = parse(bytes);
        let (ethernet, ip, roce) = (
            frame.ethernet.unwrap(),
            frame.ip.unwrap(),
            frame.roce().unwrap(),
        );
        let envelope = Envelope {
            source_mac: ethernet.source,
            destination_mac: ethernet.destination,
            vlans: ethernet.vlans,
            traffic_class: ip.traffic_class,
            ip_id: ip.id,
            source_port: roce.udp.unwrap().source_port,
            ..Envelope::between(ip.source, ip.destination)
        };
        let packet = roce.packet().unwrap();
        let headers = if name.ends_with("cnp") {
            Headers::cnp(packet.headers.bth.dest_qpn)
        } else {
            packet.headers
        };
        assert_eq!(
            &envelope.frame(&headers.with_payload(packet.payload)),
            bytes,
            "{name}"
        );
    }
}

#[test]
fn an_ipv6_ack_matches_the_known_vector() {
    let aeth = Some(Aeth {
        syndrome: Syndrome::Ack(Credits::NOT_GIVEN),
        msn: 1,
    });
    let ack = Headers {
        aeth,
        ..Headers::new(Opcode::ACKNOWLEDGE, Qpn::new(0x11), Psn::new(10))
    };
    let frame = Envelope::between("fd00::1".parse().unwrap(), "fd00::2".parse().unwrap())
        .frame(&ack.with_payload(&[]));
    assert_eq!(frame[frame.len() - 4..], [0x7c, 0xaa, 0x7e, 0x17]);
}

#[test]
fn every_opcode_survives_a_round_trip() {
    let mut random = seeded();
    for opcode in (0..=255).map(Opcode) {
        let mut bytes = vec![0; opcode.headers_len()];
        random.fill(&mut bytes);
        (bytes[0], bytes[1]) = (opcode.0, bytes[1] & !0x30);
        let mut headers = Packet::parse(&bytes).unwrap().headers;
        let payload = vec![0xa5; random.usize(..300)];
        let (source, destination) = if random.bool() {
            ("198.18.0.1", "198.18.0.2")
        } else {
            ("fd18::1", "fd18::2")
        };
        let mut envelope = Envelope::between(source.parse().unwrap(), destination.parse().unwrap());
        envelope.vlans = if random.bool() {
            Vlan::new(7).into()
        } else {
            Vlans::NONE
        };
        let mut frame = envelope.frame(&headers.with_payload(&payload));
        frame.extend([0xee; 6]);

        let roce = *parse(&frame).roce().unwrap();
        headers.bth.pad = (payload.len().wrapping_neg() % 4) as u8;
        assert_eq!(
            roce.packet(),
            Ok(Packet {
                headers,
                payload: &payload,
                payload_len: payload.len()
            })
        );
        assert_eq!(roce.icrc(), Icrc::Good);
        assert_eq!(
            Some(crc32fast::hash(&icrc::input(
                roce.covered().unwrap(),
                roce.layout().unwrap()
            ))),
            roce.icrc_on_wire()
        );
    }
}

#[test]
fn a_cut_or_damaged_frame_never_passes_for_another_packet() {
    let mut random = seeded();
    let write = Headers::new(Opcode::WRITE_ONLY, Qpn::new(5), Psn::new(9)).with_payload(&[1; 33]);
    for (source, destination) in [("198.18.0.1", "198.18.0.2"), ("fd18::1", "fd18::2")] {
        let whole =
            Envelope::between(source.parse().unwrap(), destination.parse().unwrap()).frame(&write);
        for _ in 0..20_000 {
            let mut bytes = whole[..random.usize(1..=whole.len())].to_vec();
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            if let Some(roce) = parse(&bytes)
                .roce()
                .filter(|roce| roce.icrc() == Icrc::Good)
            {
                assert_eq!(roce.packet().unwrap().payload, [1; 33]);
            }
        }
    }
}

#[test]
fn the_short_way_reads_a_frame_as_the_long_way_does() {
    let mut random = seeded();
    let write = Headers::new(Opcode::WRITE_ONLY, Qpn::new(5), Psn::new(9)).with_payload(&[1; 8]);
    let whole = Envelope::between([198, 18, 0, 1].into(), [198, 18, 0, 2].into()).frame(&write);
    for _ in 0..20_000 {
        let mut bytes = whole[..random.usize(30..=whole.len())].to_vec();
        for _ in 0..2 {
            let at = random.usize(12..bytes.len().min(42));
            bytes[at] ^= 1 << random.u8(..8);
        }
        let long = Frame::parse_any(&bytes, Start::Ethernet, ROCE_PORT);
        assert_eq!(format!("{:?}", parse(&bytes)), format!("{long:?}"));
    }
}

#[test]
fn psns_wrap_and_split_into_two_halves() {
    let expected = Psn::new(0xff_ffff);
    assert_eq!((expected + 2).value(), 1);
    assert_eq!((expected + 2).relative_to(expected), PsnOrder::Ahead(2));
    assert_eq!(
        (expected + (Psn::WINDOW - 1)).relative_to(expected),
        PsnOrder::Ahead(Psn::WINDOW - 1)
    );
    assert_eq!(
        (expected + Psn::WINDOW).relative_to(expected),
        PsnOrder::Behind(Psn::WINDOW)
    );
    assert_eq!(expected.relative_to(Psn::new(0)), PsnOrder::Behind(1));
}

#[test]
fn credit_and_timer_codes_follow_the_table() {
    for (receives, code, count) in [
        (0, 0, 0),
        (5, 4, 4),
        (6, 5, 6),
        (500, 17, 384),
        (u64::MAX, 30, 32768),
    ] {
        assert_eq!(Syndrome::Ack(Credits::of(receives)).byte(), code);
        assert_eq!(Credits::of(receives).count(), Some(count));
    }
    for (code, micros) in [
        (0, 655_360),
        (1, 10),
        (12, 640),
        (25, 61_440),
        (31, 491_520),
    ] {
        assert_eq!(
            RnrTimer::new(code).duration(),
            Duration::from_micros(micros)
        );
    }
}

#[test]
fn source_ports_are_those_of_linux() {
    assert_eq!(source_port(0, Qpn::new(0x1234), Qpn::new(0x5678)), 49178);
    assert_eq!(source_port(0x5ba59, Qpn::new(1), Qpn::new(1)), 0xfa4f);
}

#[test]
fn the_path_mtu_is_the_largest_that_fits_the_link() {
    assert_eq!(Mtu::fitting_link(1500), Some(Mtu::Mtu1024));
    assert_eq!(Mtu::fitting_link(4191), Some(Mtu::Mtu2048));
    assert_eq!(Mtu::fitting_link(4192), Some(Mtu::Mtu4096));
    assert_eq!(Mtu::fitting_link(300), None);
}

#[test]
fn credits_are_the_most_that_a_code_can_say() {
    let counts = Vec::from_iter((0..31).filter_map(|code| match Syndrome::from_byte(code) {
        Syndrome::Ack(credits) => credits.count().map(u64::from),
        _ => None,
    }));
    for receives in (0..70_000).chain([u64::MAX]) {
        let most = counts.iter().rfind(|count| **count <= receives);
        assert_eq!(Credits::of(receives).count().map(u64::from), most.copied());
    }
}

#[test]
fn the_icrc_is_that_of_the_masked_bytes_at_every_length() {
    let mut random = fastrand::Rng::with_seed(1);
    let bytes = Vec::from_iter((0..700).map(|_| random.u8(..)));
    for (ipv4, bth_offset) in [(true, 28), (false, 48)] {
        let layout = icrc::Layout {
            ipv4,
            udp: true,
            bth_offset,
        };
        for covered in (0..bytes.len()).map(|len| &bytes[..len]) {
            let expected = crc32fast::hash(&icrc::input(covered, layout));
            assert_eq!(icrc::compute(covered, layout), expected);
        }
    }
}
