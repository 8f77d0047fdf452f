//! `softroce check` and `softroce replay`, through the real program, on recorded traffic.

mod files;
mod limits;
mod replay;
mod responders;
mod unknown_bytes;
mod waveforms;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use insta::assert_snapshot;
use serde_json::Value;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Standard error and standard output, and the exit code.
fn run(arguments: &str, input: &[u8]) -> (String, i32) {
    softroce(&format!("check {arguments}"), input)
}

fn softroce(arguments: &str, input: &[u8]) -> (String, i32) {
    let mut child = Command::new(env!("CARGO_BIN_EXE_softroce"))
        .args(arguments.split_whitespace())
        .current_dir(ROOT)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    (text, output.status.code().unwrap())
}

fn transcript(arguments: &str) -> String {
    let (text, exit) = run(arguments, &[]);
    format!("$ softroce check {arguments}\n{text}exit {exit}\n\n")
}

fn json(arguments: &str) -> (Value, i32) {
    let (text, exit) = run(&format!("{arguments} --json"), &[]);
    (serde_json::from_str(&text).unwrap(), exit)
}

/// The rules and causes of the findings of one severity.
fn ids<'a>(report: &'a Value, severity: &str) -> Vec<&'a str> {
    let findings = report["findings"].as_array().unwrap().iter();
    let findings = findings.filter(|finding| finding["severity"] == severity);
    let ids = findings.flat_map(|f| {
        [&f["rule"]]
            .into_iter()
            .chain(f["causes"].as_array().unwrap())
    });
    ids.map(|id| id.as_str().unwrap()).collect()
}

fn fixtures(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(Path::new(ROOT).join("fixtures").join(folder)).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let captures = names.filter(|name| !name.starts_with('.') && !name.ends_with(".md"));
    let mut paths: Vec<_> = captures
        .map(|name| format!("fixtures/{folder}/{name}"))
        .collect();
    paths.sort();
    paths
}

/// The public captures, which may lie beside the repository.
fn hardware() -> Option<PathBuf> {
    let folder = Path::new("../shared/captures/hardware");
    let is_there = Path::new(ROOT).join(folder).exists();
    if !is_there {
        // Past the harness's capture of output.
        let line = format!("skipped: {} is not there\n", folder.display());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    is_there.then(|| folder.to_owned())
}

#[test]
fn recordings_of_rxe() {
    let all = fixtures("rxe");
    for path in &all {
        assert_eq!(
            run(path, &[]).1,
            i32::from(path.contains("no_listener")),
            "{path}"
        );
    }
    assert_snapshot!(all.iter().map(|path| transcript(path)).collect::<String>());
}

#[test]
fn recordings_of_faulty_senders() {
    let all = fixtures("senders");
    assert_snapshot!(all.iter().map(|path| transcript(path)).collect::<String>());
}

#[test]
fn the_catalogue_of_mistakes() {
    let expected = fs::read(Path::new(ROOT).join("fixtures/mistakes/expected.json")).unwrap();
    let expected: std::collections::BTreeMap<String, Value> =
        serde_json::from_slice(&expected).unwrap();
    let mut reports = String::new();
    for (name, case) in expected {
        let arguments = format!(
            "fixtures/mistakes/{name} {}",
            case["options"].as_str().unwrap()
        );
        let (report, exit) = json(&arguments);
        assert_eq!(exit, case["exit"], "{name}");
        let found = [ids(&report, "error"), ids(&report, "warning")].concat();
        for id in case["must_report"].as_array().unwrap() {
            assert!(found.contains(&id.as_str().unwrap()), "{name}: {found:?}");
        }
        reports += &transcript(&arguments);
    }
    assert_snapshot!(reports);
}

#[test]
fn every_form_of_a_clean_capture_passes() {
    for path in fixtures("forms") {
        let (report, exit) = json(&path);
        assert_eq!(
            (exit, &report["packets"]["icrc_good"]),
            (0, &3.into()),
            "{path}"
        );
    }
}

#[test]
fn the_json_document() {
    assert_snapshot!(transcript(
        "fixtures/senders/icrc-swapped-and-va-truncated.pcap.gz --json"
    ));
}

#[test]
fn a_text_dump_is_cited_by_line() {
    let (text, exit) = run("fixtures/forms/tcpdump-xx.txt --mr va=0,len=1,rkey=1", &[]);
    assert!(
        exit == 1 && text.contains("first at frame 1 (line 2)"),
        "{text}"
    );
}

#[test]
fn the_policy_decides_the_exit_code() {
    let two_faults = "fixtures/senders/icrc-swapped-and-va-truncated.pcap.gz";
    let warning =
        "fixtures/mistakes/no-receive.pcap --qp qpn=0x1dbbd,peer-qpn=0x22,psn=0x100,recv=0";
    for (file, options, exit) in [
        (two_faults, "--allow icrc.mismatch", 1),
        (two_faults, "--allow icrc.mismatch --allow VA.Truncated", 0),
        (two_faults, "--expect icrc.byte-swapped,va.out-of-range", 0),
        (two_faults, "--allow no.such-rule", 2),
        (
            "fixtures/mistakes/icrc-stacked.pcap",
            "--allow icrc.byte-swapped",
            1,
        ),
        (
            "fixtures/senders/correct.pcap.gz",
            "--expect va.truncated",
            1,
        ),
        (warning, "", 0),
        (warning, "--deny warnings", 1),
        (warning, "--deny warnings --allow rnr.no-receive", 0),
        ("fixtures/forms/plain.pcap", "--udp-port 4792", 1),
        ("fixtures/no-such-file", "", 2),
    ] {
        assert_eq!(
            run(&format!("{file} {options}"), &[]).1,
            exit,
            "{file} {options}"
        );
    }
}

#[test]
fn a_capture_without_roce_never_passes() {
    let capture = fs::read(Path::new(ROOT).join("fixtures/rxe/write_bw.pcap")).unwrap();
    assert_eq!(
        run("-", &capture[..24]),
        ("no packets at all\n".to_owned(), 3)
    );
    let (text, exit) = run("-", &capture[..24 + 16 + 74]);
    assert_eq!(
        (text.as_str(), exit),
        (
            "no RoCE packet in 1 frame (1 TCP segment on port 18515)\n",
            3
        )
    );
    assert_eq!(run("-", &[]).1, 2);
}

#[softroce_testing::needs(shared)]
#[test]
fn captures_of_real_nics() {
    let Some(folder) = hardware() else { return };
    let check = |name: &str| json(&folder.join(name).display().to_string()).0;
    for (name, packets, also) in [
        ("write.pcap", 17, None),
        ("read2.pcap", 13, None),
        ("send.pcap", 9, None),
        ("nvme-discover.pcap", 61, None),
        ("ib_send_bw_over_roce.pcap", 10, None),
        ("rocev2_test.pcap", 708, Some(("note", "capture.loss"))),
        ("rocev1_test.pcap", 624, Some(("warning", "gid.roce-v1"))),
        (
            "dc-small.sport-restored.pcap",
            19,
            Some(("note", "transport.not-analysed")),
        ),
    ] {
        let report = check(name);
        assert_eq!(report["packets"]["icrc_good"], packets, "{name}");
        assert_eq!(ids(&report, "error"), [""; 0], "{name}");
        match also {
            Some((severity, id)) => assert!(ids(&report, severity).contains(&id), "{name}"),
            None => assert_eq!(report["findings"], Value::Array(Vec::new()), "{name}"),
        }
    }
    let report = check("rc-small.pcap");
    assert_eq!(
        ids(&report, "error"),
        ["icrc.mismatch", "icrc.udp-port-changed"].repeat(2)
    );
    assert_eq!(ids(&report, "warning"), [""; 0]);
    assert!(
        report["findings"][0]["details"][0]
            .as_str()
            .unwrap()
            .contains("53427")
    );
}

#[softroce_testing::needs(shared)]
#[test]
fn single_frames_of_real_nics() {
    let Some(folder) = hardware() else { return };
    let frames = fs::read(Path::new(ROOT).join(folder).join("frames.json")).unwrap();
    for frame in serde_json::from_slice::<Vec<Value>>(&frames).unwrap() {
        let (text, exit) = run("-", frame["frame"].as_str().unwrap().as_bytes());
        assert!(
            exit == 0 && text.contains("(ICRC: 1 good)"),
            "{}: {text}",
            frame["name"]
        );
    }
}
