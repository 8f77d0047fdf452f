//! `softroce replay`.

use std::fs;

use insta::assert_snapshot;
use serde_json::Value;

use super::{fixtures, hardware, softroce};

fn replay(arguments: &str) -> (Value, i32) {
    let (text, exit) = softroce(&format!("replay {arguments} --json"), &[]);
    (serde_json::from_str(&text).unwrap(), exit)
}

fn assert_every_answer_agrees(path: &str) {
    let counts = &replay(path).0["replay"];
    assert_eq!(counts["differences"], 0, "{path}");
    assert_eq!(
        counts["answers_compared"], counts["answers_recorded"],
        "{path}"
    );
}

#[test]
fn we_answer_as_rxe_did() {
    fixtures("rxe")
        .iter()
        .for_each(|path| assert_every_answer_agrees(path));
}

#[softroce_testing::needs(shared)]
#[test]
fn we_answer_as_real_nics_did() {
    let Some(folder) = hardware() else { return };
    for name in [
        "write",
        "read2",
        "send",
        "nvme-discover",
        "ib_send_bw_over_roce",
    ] {
        let path = format!("{}/{name}.pcap", folder.display());
        assert_every_answer_agrees(&path);
        assert_eq!(replay(&path).1, 0, "{name}");
    }
}

/// These files are in the format of the first release, and are never recorded anew.
#[test]
fn recordings_of_the_responder_replay_to_the_same_verdicts() {
    let mut reports = String::new();
    for path in fixtures("responder") {
        let counts = &replay(&path).0["replay"];
        assert_eq!(counts["verdicts_compared"], counts["requests"], "{path}");
        assert_eq!(counts["differences"], 0, "{path}");
        let (text, exit) = softroce(&format!("replay {path}"), &[]);
        reports += &format!("$ softroce replay {path}\n{text}exit {exit}\n\n");
    }
    assert_snapshot!(reports);
}

#[test]
fn a_verdict_that_we_would_not_give_is_a_difference() {
    let mut bytes = fs::read("fixtures/responder/faulty-senders.pcapng").unwrap();
    let at = bytes
        .windows(15)
        .position(|text| text == b"[icrc.mismatch]");
    bytes[at.unwrap()..][..15].copy_from_slice(b"[pkey.mismatch]");
    let (text, _) = softroce("replay -", &bytes);
    assert!(
        text.contains("expected dropped [icrc.mismatch], got dropped [pkey.mismatch]"),
        "{text}"
    );
}

#[test]
fn one_side_can_be_picked() {
    let requests = |options| {
        replay(&format!("fixtures/rxe/rping.pcap {options}")).0["replay"]["requests"].clone()
    };
    assert_eq!([requests(""), requests("--as 198.18.0.2")], [18, 6]);
    let (text, exit) = softroce("replay fixtures/rxe/write_bw.pcap --as 198.18.0.9", &[]);
    assert_eq!(
        (text.as_str(), exit),
        (
            "error: no request goes to 198.18.0.9; requests go to 198.18.0.2\n",
            2
        )
    );
}

#[test]
fn what_the_options_say_is_held_against_the_recording() {
    let (report, _) = replay("fixtures/senders/correct.pcap.gz");
    assert_eq!(report["replay"]["executed"], 5);
    let learned = report["learned"][0].as_str().unwrap();
    let words: Vec<_> = learned
        .rsplit_once("rkey ")
        .unwrap()
        .1
        .split([' ', ';'])
        .collect();
    let region = format!("--mr rkey={},va={},len=64K,access=r", words[0], words[2]);
    let (report, exit) = replay(&format!("fixtures/senders/correct.pcap.gz {region}"));
    assert_eq!((&report["replay"]["differences"], exit), (&1.into(), 1));
}

#[test]
fn our_answers_and_memory_are_written_and_the_same_every_time() {
    let directory = tempfile::tempdir().unwrap();
    let run = |name: &str| {
        let place = directory.path().join(name);
        let options = format!("--pcap {0}.pcapng --dump {0}", place.display());
        assert_eq!(replay(&format!("fixtures/forms/plain.pcap {options}")).1, 0);
        let host = fs::read_dir(&place).unwrap().next().unwrap().unwrap();
        let region = fs::read_dir(host.path()).unwrap().next().unwrap().unwrap();
        [place.with_extension("pcapng"), region.path()].map(|path| fs::read(path).unwrap())
    };
    let [answers, memory] = run("one");
    assert!(run("two") == [answers.clone(), memory.clone()]);
    assert!(
        softroce("check -", &answers)
            .0
            .contains("3 RoCE packets (ICRC: 3 good)")
    );
    let capture = fs::read("fixtures/forms/plain.pcap").unwrap();
    let last_payload = &capture[capture.len() - 16..][..8];
    assert!(last_payload != [0; 8] && memory.windows(8).any(|bytes| bytes == last_payload));
}

/// The findings on the dump of a capture, whose records `change` may cut or leave out.
fn dump_warnings(path: &str, change: impl Fn(usize, &[u8]) -> Option<usize>) -> Vec<Value> {
    let file = fs::read(path).unwrap();
    let (mut changed, mut rest, mut number) = (file[..24].to_vec(), &file[24..], 0);
    while let Some((header, behind)) = rest.split_first_chunk::<16>() {
        let frame = &behind[..usize::from(u16::from_le_bytes([header[8], header[9]]))];
        (rest, number) = (&behind[frame.len()..], number + 1);
        if let Some(len) = change(number, frame) {
            let stored = (len as u32).to_le_bytes();
            changed.extend([&header[..8], &stored, &header[12..], &frame[..len]].concat());
        }
    }
    let directory = tempfile::tempdir().unwrap();
    let arguments = format!("replay - --json --dump {}", directory.path().display());
    let report: Value = serde_json::from_str(&softroce(&arguments, &changed).0).unwrap();
    let findings = report["findings"].as_array().unwrap().iter();
    findings
        .filter(|f| f["rule"] == "replay.dump-incomplete")
        .cloned()
        .collect()
}

#[test]
fn a_dump_names_the_bytes_that_the_capture_lacks() {
    const WRITES: &str = "fixtures/forms/plain.pcap";
    assert!(dump_warnings(WRITES, |_, frame| Some(frame.len())).is_empty());
    let va = u64::from_be_bytes(fs::read(WRITES).unwrap()[306..314].try_into().unwrap());
    let cut = dump_warnings(WRITES, |number, frame| {
        Some(if number == 3 { 76 } else { frame.len() })
    });
    let range = format!(": {:#x}..{:#x}", va + 6, va + 16);
    assert!(
        cut[0]["details"][0].as_str().unwrap().ends_with(&range),
        "{cut:?}"
    );
    assert_eq!(dump_warnings(WRITES, |_, _| Some(60)).len(), 1);

    const LONG_WRITES: &str = "fixtures/rxe/write_bw.pcap";
    assert!(dump_warnings(LONG_WRITES, |_, frame| Some(frame.len())).is_empty());
    for lost_opcode in [0x06, 0x07, 0x08] {
        let is_kept = |frame: &[u8]| frame.len() < 1000 || frame[42] != lost_opcode;
        let lost = dump_warnings(LONG_WRITES, |_, frame| {
            is_kept(frame).then_some(frame.len())
        });
        assert_eq!(lost.len(), 1, "{lost_opcode}");
    }
}

#[test]
fn a_refused_retransmission_is_not_the_request_that_a_fault_holds_back() {
    let path = "fixtures/faults/retransmission-overtakes-held-request.pcapng.xz";
    let (text, exit) = super::run(path, &[]);
    assert!(
        exit == 0 && text.contains("went back as it should"),
        "{text}"
    );
}
