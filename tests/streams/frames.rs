//! Which frames come whole, and how they are delivered.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::fs::{CWD, Mode, mkfifoat};
use serde_json::{Value, json};
use softroce::sim::End;
use softroce_proto::wire::Transport::{self, Rc, Uc, Ud};

use crate::{Bench, Ended, Sender, counter, words};

/// Six messages, each with its number as the immediate. WRITEs go to a ring of two.
fn messages(transport: Transport, is_write: bool, len: usize) -> Vec<Vec<u8>> {
    let mut sender = Sender::on(transport);
    let message = |index: usize| {
        let va = is_write.then_some(0x10000 + (index % 2 * len) as u64);
        sender.message(va, &counter(index * len, len), Some(index as u32))
    };
    (0..6).flat_map(message).collect()
}

fn column(ended: &Ended, name: &str) -> Value {
    ended.frames().iter().map(|it| it.0[name].clone()).collect()
}

#[test]
fn each_message_is_delivered_in_order_on_every_transport() {
    let kinds = [
        (Rc, true),
        (Rc, false),
        (Uc, true),
        (Uc, false),
        (Ud, false),
    ];
    for (transport, is_write) in kinds {
        let len = if transport == Ud { 1000 } else { 3000 };
        let ended = Bench::run("--deliver @/frames", messages(transport, is_write, len));
        ended
            .has_errors(&[])
            .says("6 frames whole, 0 damaged, 0 lost");
        assert_eq!(column(&ended, "immediate"), json!([0, 1, 2, 3, 4, 5]));
        let data = Vec::from_iter(ended.frames().into_iter().flat_map(|it| it.1));
        assert_eq!(data, counter(0, 6 * len));
    }
}

#[test]
fn on_rc_a_retransmission_is_delivered_once() {
    let all = messages(Rc, true, 3000);
    let order = (0..4).chain(5..7).chain(4..9).chain(6..18);
    let ended = Bench::run("--deliver @/data --raw", order.map(|it| all[it].clone()));
    assert_eq!(
        ended.says("6 frames whole, 0 damaged").file("data"),
        counter(0, 18000)
    );
}

#[test]
fn a_loss_gives_the_missing_bytes_or_the_missing_frames() {
    let mut frames = messages(Uc, true, 3000);
    frames.drain(9..15);
    frames.remove(4);
    let ended = Bench::run("--deliver @/frames", frames);
    assert!(ended.errors.contains(&"stream.incomplete"));
    let states = json!(["whole", "damaged", "whole", "lost", "whole"]);
    assert_eq!(column(&ended, "state"), states);
    assert_eq!(column(&ended, "number"), json!([0, 1, 2, 3, 5]));
    // UC drops the rest of a message after a gap.
    assert_eq!(column(&ended, "missing")[1], json!([[1024, 3000]]));
    ended.says("frames 3 to 4 are lost").says("7 packets lost");

    let mut datagrams = messages(Ud, false, 1000);
    datagrams.remove(2);
    let ended = Bench::run("--stream messages", datagrams);
    ended
        .has_errors(&["stream.incomplete"])
        .says("frame 2 is lost");
}

#[test]
fn an_injected_loss_is_placed_and_blames_nobody() {
    let options = "--stream frames,size=3000,slots=2 --fault drop,nth=9 --deliver @/frames";
    let ended = Bench::run(options, messages(Uc, true, 3000));
    let (fields, _) = &ended.has_errors(&[]).frames()[2];
    assert_eq!(fields["cause"], "injected");
    assert_eq!(fields["missing"], json!([[2048, 3000]]));
    assert_eq!(ended.summary["stream"]["by_our_loss"], 1);
}

#[test]
fn a_directory_gets_a_file_for_each_frame_and_keeps_earlier_ones() {
    let mut datagrams = messages(Ud, false, 1000);
    datagrams.remove(2);
    let ended = Bench::run("--deliver @/out/", datagrams);
    assert_eq!(ended.file("out/000003.bin"), counter(3000, 1000));
    let index = ended.file("out/index.jsonl");
    assert_eq!(index.iter().filter(|byte| **byte == b'\n').count(), 6);
    let again = format!("--deliver {}/out", ended.folder.path().display());
    let refusal = softroce::cli::simulator(&words(&again), "ethernet").unwrap_err();
    assert!(refusal.contains("frames of an earlier run"), "{refusal}");
    assert_eq!(ended.file("out/index.jsonl"), index);
}

#[test]
fn a_frame_beyond_the_buffer_is_our_loss() {
    let ended = Bench::run(
        "--deliver @/frames --deliver-buffer 2K",
        messages(Rc, true, 3000),
    );
    ended.has_errors(&[]).says("longer than --deliver-buffer");
    assert_eq!(ended.summary["stream"]["undelivered"], 6);
}

#[test]
fn bad_options_are_refused_by_name() {
    for (options, message) in [
        ("--stream pictures", "unknown stream 'pictures'"),
        ("--stream frames,slots=4", "size is missing"),
        ("--stream frames,size=2K,stride=1K", "slots would overlap"),
        ("--deliver - --json -", "cannot both have standard output"),
        ("--handshake other", "feroce, holoscan"),
        ("--handshake holoscan", "size is missing"),
        (
            "--handshake holoscan,size=1K,payload=1000",
            "multiple of 128",
        ),
        ("--handshake feroce,size=5", "multiples of 4"),
        ("--handshake feroce,ip=fd18::1", "not the IPv4 address"),
        ("--handshake feroce", "--ip"),
        (
            "--handshake feroce --mr va=0,len=1,rkey=1",
            "leave out --qp and --mr",
        ),
        ("--qp qpn=0x11,peer-qpn=0,psn=0", "peer-qpn"),
    ] {
        let refusal = softroce::cli::simulator(&words(options), "ethernet").unwrap_err();
        assert!(refusal.contains(message), "{options}: {refusal}");
    }
}

#[test]
fn writes_outside_the_ring_are_counted_and_warned_of() {
    let run = |ring| Bench::run(&format!("--stream frames,{ring}"), messages(Uc, true, 3000));
    for (ring, whole, outside) in [
        ("size=3000,slots=2", 6, 0),
        ("size=3000,slots=1", 3, 9),
        ("size=2048,stride=3000,slots=2", 6, 6),
        ("size=3000,va=0x90000", 0, 18),
    ] {
        let ended = run(ring);
        let stream = &ended.summary["stream"];
        assert_eq!(
            [&stream["whole"], &stream["packets_outside"]],
            [whole, outside],
            "{ring}"
        );
        assert_eq!(ended.log.contains("stream.outside-ring"), outside > 0);
        assert_eq!(ended.log.contains("the stream got no frame"), whole == 0);
    }
}

#[test]
fn packets_that_uc_discards_after_a_loss_are_not_called_lost() {
    for stream in ["messages", "frames", "frames,size=3000,slots=2"] {
        for (dropped, later) in [
            (0, "2 later packets"),
            (3, "2 later packets"),
            (4, "1 later packet"),
        ] {
            let mut frames = messages(Uc, true, 3000);
            frames.remove(dropped);
            let setup = "--qp qpn=0x11,psn=0,type=uc --mr va=0x10000,len=16K,rkey=7";
            let ended = Bench::run(&format!("{setup} --stream {stream}"), frames);
            ended
                .says(&format!("{later} did arrive, but UC discards"))
                .says("5 frames whole, 1 damaged, 0 lost")
                .says("1 packet lost");
            assert!(!ended.log.contains("its last packet"), "{}", ended.log);
        }
    }
}

#[test]
fn a_full_disk_is_named_with_the_first_frame() {
    let mut bench = Bench::new("--deliver /dev/full");
    for frame in messages(Uc, true, 3000) {
        bench.receive(&frame);
    }
    let ending = bench.responder.finish(bench.now);
    let log = bench.responder.take_log();
    assert!(ending.is_err(), "{log}");
    assert_eq!(
        log.matches("incomplete from frame 0 on").count(),
        1,
        "{log}"
    );
    assert!(
        log.contains("a disk that has room") && !log.contains("faster"),
        "{log}"
    );
}

#[test]
fn no_other_output_may_have_a_frames_name() {
    let folder = tempfile::tempdir().unwrap();
    let options = format!(
        "--deliver {0}/ --pcap {0}/000001.bin",
        folder.path().display()
    );
    let refusal = softroce::cli::simulator(&words(&options), "ethernet").unwrap_err();
    assert!(refusal.contains("is the name of a frame"), "{refusal}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_pipe_with_no_reader_is_waited_for_aloud() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let mut child = Command::new(env!("CARGO_BIN_EXE_softroce-responder"))
        .args(words("--sim absent --ip 198.18.0.1 --deliver pipe"))
        .current_dir(&folder)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next();
    child.kill().unwrap();
    child.wait().unwrap();
    let expected = "--deliver pipe: waiting for a reader of this named pipe";
    assert_eq!(line.unwrap().unwrap(), expected);
}
