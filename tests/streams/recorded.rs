//! The recorded traffic of FERoCE, of Holoscan's sensor bridge and of rxe.

use std::fs::File;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde_json::json;
use softroce::offline::Capture;
use softroce_analysis::capture::{Options, Reader};
use softroce_proto::wire::{Frame, ROCE_PORT, Start};
use softroce_testing::{needs, repository};

use crate::{Bench, CORE, counter};

const HOLOSCAN: &str = "--stream frames,size=4096,metadata=128,slots=4";

fn capture(name: &str) -> PathBuf {
    repository(&format!("../shared/captures/cores/{name}.pcap"))
}

fn frames_of_the_core(name: &str) -> Vec<Vec<u8>> {
    frames_from(CORE, &capture(name))
}

fn frames_from(source: [u8; 4], path: &Path) -> Vec<Vec<u8>> {
    let file = File::open(path).unwrap();
    let (mut reader, mut frames) = (Reader::open(file, &Options::default()).unwrap(), Vec::new());
    while let Some(record) = reader.next_record().unwrap() {
        let ip = Frame::parse(record.bytes, Start::Ethernet, ROCE_PORT).ip;
        if ip.is_some_and(|ip| ip.source == IpAddr::from(source)) {
            frames.push(record.bytes.to_vec());
        }
    }
    frames
}

#[needs(shared)]
#[test]
fn two_lost_packets_are_placed_in_their_camera_frames() {
    let declared =
        "--qp qpn=0x11,type=uc,peer-qpn=0,psn=0,mtu=4096 --mr va=0,len=16896,rkey=0x1234";
    for options in ["", declared, HOLOSCAN] {
        let ended = Bench::run(options, frames_of_the_core("holoscan-uc-ring-lost"));
        ended.has_errors(&["stream.incomplete", "uc.lost"]);
        ended
            .says("4 frames whole, 2 damaged, 0 lost")
            .says("2 packets lost");
        let damaged = &ended.summary["stream"]["incomplete"];
        let field = |name: &str| json!([damaged[0][name], damaged[1][name]]);
        assert_eq!(field("number"), json!([1, 2]));
        assert_eq!(field("immediate"), json!([0x7001, null]));
        assert_eq!(damaged[0]["missing"], json!([[1408, 2816]]));
    }
}

#[needs(shared)]
#[test]
fn camera_frames_come_out_whole_though_the_ring_wraps() {
    let options = format!("{HOLOSCAN} --deliver @/frames");
    let ended = Bench::run(&options, frames_of_the_core("holoscan-uc-ring"));
    let frames = ended.has_errors(&[]).frames();
    assert_eq!(frames.len(), 6);
    for (number, (fields, data)) in frames.into_iter().enumerate() {
        assert_eq!(data, counter(4096 * number, 4096));
        assert_eq!(fields["immediate"], ((4 * number + 3) << 12) | (number % 4));
        assert_eq!(fields["metadata"].as_str().unwrap().len(), 256);
    }
}

#[needs(shared)]
#[test]
fn their_counters_are_correct_data() {
    for (name, right, errors) in [
        ("holoscan-uc-ring", 24576, &[][..]),
        (
            "holoscan-uc-ring-lost",
            23168,
            &["stream.incomplete", "uc.lost"],
        ),
        ("feroce-cli-send", 32768, &[]),
        ("feroce-write-good", 16384, &[]),
        ("feroce-write-imm", 4096, &[]),
    ] {
        let summary = format!("{right} right, 0 misplaced, 0 corrupt, 0 unwritten");
        let ended = Bench::run("--pattern counter", frames_of_the_core(name));
        ended.has_errors(errors).says(&summary);
    }
}

#[needs(shared)]
#[test]
fn check_learns_the_numbers_from_the_set_up() {
    for name in [
        "feroce-write-rkey-zero-unanswered",
        "feroce-write-rkey-zero",
    ] {
        let report = Capture::file(capture(name)).check().unwrap();
        let said = "the set-up gave key 0x00001234, and the requests carry 0";
        assert!(!report.passed() && report.has("rkey.zero"), "{report}");
        assert!(report.to_json().contains(said), "{report}");
    }
    for (name, core) in [
        ("feroce-cli-send", "FERoCE"),
        ("feroce-write-good", "FERoCE"),
        ("feroce-write-imm", "FERoCE"),
        ("holoscan-uc-ring", "Holoscan"),
    ] {
        let report = Capture::file(capture(name)).check().unwrap();
        let learned = format!("learned from the {core} handshake");
        assert!(
            report.passed() && report.to_string().contains(&learned),
            "{report}"
        );
        let report = Capture::file(capture(name)).replay().unwrap();
        assert!(report.passed(), "{report}");
    }
}

#[test]
fn the_messages_of_rxe_are_delivered_on_every_transport() {
    for (name, count, len) in [
        ("send_bw", 5, 3001),
        ("write_bw_uc", 5, 3001),
        ("ud_pingpong", 5, 1024),
        ("write_bw_loss", 12, 4096),
    ] {
        let path = repository(&format!("fixtures/rxe/{name}.pcap"));
        let ended = Bench::run("--deliver @/frames", frames_from([198, 18, 0, 3], &path));
        ended.says(&format!("{count} frames whole, 0 damaged, 0 lost"));
        let lens = Vec::from_iter(ended.frames().iter().map(|it| it.1.len()));
        assert_eq!(lens, vec![len; count], "{name}");
    }
}
