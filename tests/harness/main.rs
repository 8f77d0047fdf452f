//! The sender suite, the payload checker and the profiles, with a model sender in simulator time.

mod sender;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use sender::{Bug, FIRST_PSN, STEP, Sender, TIMEOUT};
use softroce::offline::{Capture, Severity};
use softroce::sim::{End, Simulator};
use softroce_proto::wire::{Headers, Opcode, Qpn, Reth};
use softroce_testing::namespace::{in_namespace, ip, until, veth};

const DECLARED: &str =
    "--quiet --qp qpn=0x11,peer-qpn=0x22,psn=0xfffff0,mtu=256 --mr va=0x10000,len=64K,rkey=7";
const SENDER: &str = "--sender retry=3,timeout=1ms,patience=200ms";

fn simulator(options: &str) -> Simulator {
    let words: Vec<_> = format!("{DECLARED} {options}")
        .split_whitespace()
        .map(str::to_owned)
        .collect();
    softroce::cli::simulator(&words, "bth").unwrap()
}

/// The errors, and the scorecard.
fn run_suite(bug: Bug, scenarios: &str) -> (Vec<&'static str>, String) {
    run_suite_on(Sender::default(), SENDER, bug, scenarios)
}

fn run_suite_on(
    mut sender: Sender,
    declared: &str,
    bug: Bug,
    scenarios: &str,
) -> (Vec<&'static str>, String) {
    let recording = tempfile::NamedTempFile::new().unwrap();
    let pcap = recording.path().display();
    let mut responder = simulator(&format!("{declared} --pcap {pcap} --suite {scenarios}"));
    let mut now = Duration::ZERO;
    while !responder.is_suite_finished() {
        now += if sender.paused_until > now + TIMEOUT {
            TIMEOUT
        } else {
            STEP
        };
        assert!(now < Duration::from_secs(5), "{}", responder.take_log());
        while let Some(answer) = responder.transmit(now) {
            sender.hear(bug, now, &answer);
        }
        if let Some(request) = sender.turn(bug, now) {
            responder.receive(now, &request);
        }
    }
    let errors = responder.finish(now);
    let log = responder.take_log();
    let errors = errors.unwrap_or_else(|why| panic!("{why}: {log}"));
    assert_judged_alike(&errors, &log, recording.path());
    (errors, log[log.find("scorecard").unwrap()..].to_owned())
}

/// `check` and `replay` of the recording name the same recovery rules as the live run.
#[track_caller]
fn assert_judged_alike(live: &[&str], log: &str, recording: &Path) {
    let is_of_recovery = |rule: &&str| rule.starts_with("recovery.");
    let live = BTreeSet::from_iter(live.iter().copied().filter(is_of_recovery));
    for judge in [Capture::check, Capture::replay] {
        let report = judge(Capture::file(recording)).unwrap();
        let errors = (report.findings().iter()).filter(|it| it.severity == Severity::Error);
        let found = BTreeSet::from_iter(errors.map(|it| it.rule).filter(is_of_recovery));
        assert_eq!(found, live, "{report}\n{log}");
    }
}

/// Returns the live run's errors.
fn run_faults(bug: Bug, options: &str, recording: &Path) -> Vec<&'static str> {
    let mut responder = simulator(&format!("{options} --pcap {}", recording.display()));
    let mut sender = Sender::default();
    for now in (1..700).map(|step| step * STEP) {
        while let Some(answer) = responder.transmit(now) {
            sender.hear(bug, now, &answer);
        }
        if let Some(request) = sender.turn(bug, now) {
            responder.receive(now, &request);
        }
    }
    let errors = responder.finish(700 * STEP).unwrap();
    assert_judged_alike(&errors, &responder.take_log(), recording);
    errors
}

#[test]
fn requests_that_a_fault_holds_back_are_judged_as_they_arrived() {
    let recording = tempfile::NamedTempFile::new().unwrap();
    let options =
        "--fault drop,every=41 --fault reorder,every=7,by=50us --fault corrupt,every=97,byte=11";
    assert_eq!(run_faults(Bug::None, options, recording.path()), [""; 0]);
    let errors = run_faults(Bug::SkipsTheNakedPacket, options, recording.path());
    assert!(errors.contains(&"recovery.wrong-psn"), "{errors:?}");
}

#[test]
fn check_takes_the_sender_s_settings_before_the_recording_s() {
    let recording = tempfile::NamedTempFile::new().unwrap();
    let errors = run_faults(
        Bug::OneRetryTooMany,
        "--fault drop,nth=20,again=all",
        recording.path(),
    );
    assert_eq!(errors, [""; 0]);
    let output = Command::new(env!("CARGO_BIN_EXE_softroce"))
        .args(["check", "--sender", "retry=3,timeout=1ms"])
        .arg(recording.path())
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.code() == Some(1) && report.contains("recovery.too-many"),
        "{report}"
    );
}

#[test]
fn a_right_sender_passes_every_scenario() {
    let ((errors, usual), (more, limit)) = (
        run_suite(Bug::None, ""),
        run_suite(Bug::None, "retry-limit"),
    );
    assert!(
        errors.is_empty() && more.is_empty(),
        "{errors:?} {more:?}\n{usual}{limit}"
    );
    insta::assert_snapshot!(usual + &limit);
}

#[test]
fn a_sender_that_obeys_our_rnr_timer_passes_with_any_patience() {
    let (errors, scorecard) = run_suite_on(
        Sender::default(),
        "--sender patience=100us",
        Bug::None,
        "rnr",
    );
    assert!(
        errors.is_empty() && scorecard.contains("1 passed"),
        "{scorecard}"
    );
}

/// The log of a suite with no `--sender`, on a bus that takes 4 ns for each of our frames.
fn run_on_a_fast_bus(bug: Bug, longest: Duration) -> String {
    let (mut responder, mut sender) = (simulator("--suite"), Sender::default());
    let mut now = Duration::ZERO;
    while !responder.is_suite_finished() && now < longest {
        now += STEP;
        while let Some(answer) = responder.transmit(now) {
            now += Duration::from_nanos(4);
            sender.hear(bug, now, &answer);
        }
        if let Some(request) = sender.turn(bug, now) {
            responder.receive(now, &request);
        }
    }
    _ = responder.finish(now);
    responder.take_log()
}

#[test]
fn the_suite_s_waits_follow_the_bus() {
    let log = run_on_a_fast_bus(Bug::None, 40 * TIMEOUT);
    assert!(log.contains("17 passed, 0 failed, 1 skipped"), "{log}");
    let log = run_on_a_fast_bus(Bug::RetriesAfterFatal, 40 * TIMEOUT);
    assert!(log.contains("FAIL    [recovery.after-fatal]"), "{log}");
    // Its timer may only be slow.
    let log = run_on_a_fast_bus(Bug::NoTimer, 40 * TIMEOUT);
    assert!(
        log.contains("give --sender patience=") && log.contains(" 0 failed"),
        "{log}"
    );
}

#[test]
fn each_broken_sender_fails_for_its_own_reason() {
    for (bug, scenario, rule) in [
        (
            Bug::SkipsTheNakedPacket,
            "lost-request",
            "recovery.wrong-psn",
        ),
        (Bug::NoTimer, "lost-nak", "recovery.no-resend"),
        (Bug::NoTimer, "no-answers", "recovery.no-resend"),
        (Bug::OtherData, "lost-middle", "recovery.other-data"),
        (Bug::IgnoresNaks, "lost-first", "recovery.nak-ignored"),
        (Bug::IgnoresTheRnrTimer, "rnr", "recovery.too-early"),
        (Bug::HastyTimer, "retry-limit", "recovery.gave-up"),
        (Bug::OneRetryTooMany, "retry-limit", "recovery.too-many"),
        (Bug::RetriesAfterFatal, "fatal-nak", "recovery.after-fatal"),
        (Bug::WaitsForCredits, "no-credits", "recovery.stalled"),
        (Bug::OneRetry, "retry-limit", "recovery.gave-up"),
        (Bug::EndlessRetries, "retry-limit", "recovery.too-many"),
    ] {
        let (errors, scorecard) = run_suite(bug, scenario);
        assert!(
            errors.contains(&rule) && scorecard.contains(&format!("FAIL    [{rule}]")),
            "{bug:?}: {errors:?}\n{scorecard}"
        );
    }
}

fn adaptive() -> Sender {
    Sender {
        is_adaptive: true,
        ..Sender::default()
    }
}

#[test]
fn an_adaptive_sender_passes_every_scenario() {
    for declared in [
        SENDER,
        "--sender retry=3,patience=200ms",
        "--sender patience=200ms",
    ] {
        for (bug, scenarios) in [
            (Bug::None, ""),
            (Bug::Crosses, ""),
            (Bug::None, "retry-limit"),
        ] {
            let (errors, scorecard) = run_suite_on(adaptive(), declared, bug, scenarios);
            assert!(
                errors.is_empty() && scorecard.contains(" 0 not run"),
                "{declared} {bug:?}: {errors:?}\n{scorecard}"
            );
        }
    }
}

#[test]
fn an_adaptive_sender_that_is_wrong_is_named() {
    let (fixed, no_timeout) = (
        &*format!("{SENDER},timer=fixed"),
        "--sender retry=3,patience=200ms",
    );
    for (sender, declared, bug, scenarios, rule) in [
        (
            adaptive(),
            SENDER,
            Bug::IgnoresTheRnrTimer,
            "",
            "recovery.too-early",
        ),
        (
            adaptive(),
            SENDER,
            Bug::RetriesAfterFatal,
            "",
            "recovery.after-fatal",
        ),
        (
            adaptive(),
            SENDER,
            Bug::OneRetry,
            "retry-limit",
            "recovery.gave-up",
        ),
        (
            adaptive(),
            SENDER,
            Bug::EndlessRetries,
            "retry-limit",
            "recovery.too-many",
        ),
        (
            adaptive(),
            no_timeout,
            Bug::EndlessRetries,
            "retry-limit",
            "recovery.too-many",
        ),
        (
            adaptive(),
            fixed,
            Bug::None,
            "lost-nak",
            "recovery.too-early",
        ),
        (
            Sender::default(),
            fixed,
            Bug::HastyTimer,
            "lost-nak",
            "recovery.too-early",
        ),
        (
            Sender::default(),
            no_timeout,
            Bug::OneRetryTooMany,
            "retry-limit",
            "recovery.too-many",
        ),
    ] {
        let (errors, scorecard) = run_suite_on(sender, declared, bug, scenarios);
        assert!(
            errors.contains(&rule),
            "{declared} {bug:?}: {errors:?}\n{scorecard}"
        );
    }
}

/// Ends with the test.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[softroce_testing::needs(namespaces)]
#[test]
fn our_own_device_passes_our_own_suite() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        let directory = tempfile::tempdir().unwrap();
        let start = |program: &str, arguments: String, name: &str| {
            let log = File::create(directory.path().join(name)).unwrap();
            let mut command = Command::new(program);
            command
                .args(arguments.split_whitespace())
                .stderr(log.try_clone().unwrap())
                .stdout(log);
            Process(command.spawn().unwrap())
        };
        let log = || fs::read_to_string(directory.path().join("responder")).unwrap();
        for (test, scenarios, passed) in [
            ("write_bw", "", 16),
            ("send_bw", "", 17),
            ("read_bw", "", 11),
            ("write_bw", "retry-limit", 1),
        ] {
            // A timeout of 268 ms, so that a busy machine does not look like an ignored NAK.
            let options = format!(
                "--iface near --ip 198.18.0.1 --ring 4M --quiet --sender retry=7,timeout=16,patience=3s --suite {scenarios}"
            );
            let mut responder = start(
                env!("CARGO_BIN_EXE_softroce-responder"),
                options,
                "responder",
            );
            until(|| log().contains("ready"));
            let options =
                format!("bench {test} 198.18.0.1 --iface far -u 16 -s 3K -m 1024 -t 4 -n 1000000");
            let _sender = start(env!("CARGO_BIN_EXE_softroce"), options, "sender");
            until(|| responder.0.try_wait().unwrap().is_some());
            let is_clean = responder.0.wait().unwrap().success();
            assert!(
                is_clean && log().contains(&format!("scorecard: {passed} passed, 0 failed")),
                "{test}: {}",
                log()
            );
            assert!(!log().contains("found no packet"), "{test}: {}", log());
        }
    });
}

#[test]
fn losing_the_second_copy_of_a_response_asks_for_no_resend() {
    let mut responder = simulator(&format!("{SENDER} --fault drop,op=response,nth=2"));
    let mut headers = Headers::new(Opcode::READ_REQUEST, Qpn::new(0x11), FIRST_PSN);
    headers.reth = Some(Reth {
        va: 0x10000,
        rkey: 7,
        len: 64,
    });
    let responses = [STEP, 3 * STEP].map(|now| {
        responder.receive(now, &headers.with_payload(&[]));
        std::iter::from_fn(|| responder.transmit(now)).count()
    });
    assert_eq!(responses, [1, 0]);
    let later = Duration::from_secs(1);
    assert_eq!(responder.transmit(later), None);
    assert_eq!(responder.finish(later).unwrap(), [""; 0]);
}

fn write(psn: u32, va: u64, rkey: u32, data: &[u8]) -> Vec<u8> {
    let mut headers = Headers::new(Opcode::WRITE_ONLY, Qpn::new(0x11), FIRST_PSN + psn);
    let len = data.len() as u32;
    (headers.reth, headers.bth.ack_req) = (Some(Reth { va, rkey, len }), true);
    headers.with_payload(data)
}

#[test]
fn bad_data_is_sorted_into_its_kinds() {
    let words = |from: u32| -> Vec<u8> { (from..from + 64).flat_map(u32::to_le_bytes).collect() };
    let mut flipped = words(128);
    flipped[9] ^= 0x10;
    let mut responder = simulator("--pattern counter,len=1K");
    for (index, data) in (0..).zip([words(0), words(66), flipped]) {
        responder.receive(
            STEP,
            &write(index, 0x10000 + 256 * u64::from(index), 7, &data),
        );
    }
    assert_eq!(
        responder.finish(STEP).unwrap(),
        ["data.corrupt", "data.misplaced", "data.unwritten"]
    );
    let log = responder.take_log();
    for words in [
        "the data at 0x10100 belongs +8 bytes away",
        "the byte at 0x10209 is 0x10, not 0x00",
        "511 right, 256 misplaced, 1 corrupt, 256 unwritten",
    ] {
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn a_profile_shapes_the_answers() {
    // The flags, the syndrome, and the microseconds that each answer took.
    let answers = |profile: &str| {
        let mut responder = simulator(&format!("--profile {profile}"));
        for (psn, rkey) in (0..).zip([7, 7, 7, 7, 8]) {
            responder.receive(Duration::ZERO, &write(psn, 0x10000, rkey, b"data"));
        }
        let mut answers = Vec::new();
        while let Some(now) = responder.next_wake() {
            answers.extend(
                responder
                    .transmit(now)
                    .map(|bytes| (bytes[1], bytes[12], now.as_micros())),
            );
        }
        answers
    };
    assert_eq!(answers("connectx"), [(0x40, 0, 0), (0x40, 0x62, 1500)]);
    assert_eq!(
        answers("rxe"),
        [&[(0, 0x1f, 0); 4][..], &[(0, 0x62, 0)]].concat()
    );
}

#[test]
fn our_faults_are_marked_in_every_report_and_blame_nobody() {
    let directory = tempfile::tempdir().unwrap();
    let [json, pcap] = ["json", "pcap"].map(|name| directory.path().join(name));
    let faults = "--fault corrupt,nth=2 --fault drop,nth=9 --fault nak,code=remote-access,nth=30";
    let files = format!("--json {} --pcap {}", json.display(), pcap.display());
    let (mut responder, mut sender) = (simulator(&format!("{faults} {files}")), Sender::default());
    for now in (1..100).map(|step| step * STEP) {
        sender
            .turn(Bug::None, now)
            .into_iter()
            .for_each(|request| responder.receive(now, &request));
        std::iter::from_fn(|| responder.transmit(now))
            .for_each(|answer| sender.hear(Bug::None, now, &answer));
    }
    assert_eq!(responder.finish(Duration::from_secs(9)).unwrap(), [""; 0]);
    let (log, events) = (responder.take_log(), std::fs::read_to_string(json).unwrap());
    for kind in ["corrupt", "drop", "nak"] {
        assert!(
            log.contains(&format!("injected by softroce: {kind}")),
            "{log}"
        );
        assert!(
            events.contains(&format!(r#""injected":"{kind}""#)),
            "{kind}"
        );
    }
    let report = Capture::file(pcap).replay().unwrap();
    assert!(
        report.passed() && report.to_string().contains("injected faults into 4 frames"),
        "{report}"
    );
}
