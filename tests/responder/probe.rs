//! `softroce probe` against the responder, as it is and deliberately broken.

use serde_json::Value;

use crate::bench::{DECLARED, Responder};
use crate::clients::client;
use softroce_testing::namespace::{in_namespace, ip, veth};

fn wire_up() {
    veth();
    ip("address add 198.18.0.2/24 dev far");
}

fn probe(responder: &str, options: &str) -> (Value, i32) {
    let _responder = Responder::start(&format!("--ip 198.18.0.1 --quiet {responder}"));
    let (text, status) = client(&format!(
        "probe 198.18.0.1 --iface far -m 256 --json {options}"
    ));
    (
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("{text}")),
        status,
    )
}

fn with_result<'a>(report: &'a Value, result: &str) -> Vec<&'a Value> {
    let cases = report["cases"].as_array().unwrap().iter();
    cases.filter(|case| case["result"] == result).collect()
}

#[softroce_testing::needs(namespaces)]
#[test]
fn our_responder_passes_all_that_can_be_played() {
    in_namespace(|| {
        wire_up();
        let (report, status) = probe("", "--wait 20s");
        assert_eq!((with_result(&report, "fail"), status), (vec![], 0));
        assert!(
            with_result(&report, "pass").len() >= 80,
            "{}",
            report["counts"]
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn all_that_is_legal_passes() {
    in_namespace(|| {
        wire_up();
        let cases = "--wait 20s --case write-of-three-packets,gap-is-naked-once,bad-icrc,\
                     duplicate-send-is-acknowledged,read-sees-an-earlier-write";
        for habit in ["duplicate,op=ack", "rnr,op=send,nth=1,timer=1"] {
            let (report, _) = probe(&format!("--fault {habit}"), cases);
            assert_eq!(report["counts"]["pass"], 5, "{habit}: {report}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_failure_does_not_spread_to_later_cases() {
    in_namespace(|| {
        wire_up();
        let cases = "--wait 2s --case gap-is-naked-once,read-of-exactly-the-mtu,bad-icrc";
        for numbers in ["", DECLARED] {
            let responder = format!("{numbers} --fault drop,op=nak");
            let (report, _) = probe(&responder, &format!("{numbers} {cases}"));
            assert_eq!(report["cases"][0]["mistake"], "responder.silent");
            assert_eq!(report["counts"]["pass"], 2, "{report}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn uc_and_ud_are_judged_by_memory_and_by_replies() {
    in_namespace(|| {
        wire_up();
        for transport in ["uc", "ud"] {
            let (report, status) = probe("", &format!("--wait 20s -c {transport}"));
            let passed = with_result(&report, "pass").len();
            assert!(status == 0 && passed >= 6, "{report}");
        }
        let (report, _) = probe("--fault drop,op=send,nth=3", "-c ud --case ud-sends");
        assert_eq!(report["cases"][0]["mistake"], "responder.refuses-valid");

        let uc = "--qp qpn=0x12,peer-qpn=0x23,psn=0,type=uc";
        let cases = "--case uc-write-and-send,uc-survives-an-unknown-key";
        let both = format!("{DECLARED} {uc}");
        let (report, _) = probe(&both, &format!("{both} {cases}"));
        assert_eq!(report["counts"]["pass"], 2, "{report}");
        let deaf = format!("{both} --fault drop,qpn=0x12");
        let (report, _) = probe(&deaf, &format!("{both} {cases}"));
        assert_eq!(report["counts"]["fail"], 2, "{report}");
        // Silence alone shows nothing.
        let alone = format!("{uc} --mr va=0x10000,len=64K,rkey=0x1234 {cases}");
        assert_eq!(probe(&deaf, &alone).0["counts"]["observed"], 2);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn the_recording_of_a_right_responder_has_no_finding_against_it() {
    in_namespace(|| {
        wire_up();
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().display();
        assert_eq!(probe("", &format!("-R --wait 20s --pcap {path}")).1, 0);
        let report: Value =
            serde_json::from_str(&client(&format!("check --json {path}")).0).unwrap();
        let findings = report["findings"].as_array().unwrap().iter();
        let rules = Vec::from_iter(findings.map(|it| it["rule"].as_str().unwrap()));
        assert!(rules.contains(&"rkey.unknown"), "{rules:?}");
        assert!(
            !rules.iter().any(|it| it.starts_with("responder.")),
            "{report}"
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn cm_and_fixed_numbers_connect_too() {
    in_namespace(|| {
        wire_up();
        let cases =
            "--wait 20s --case gap-is-naked-once,write-last-with-no-first,send-last-with-no-first";
        assert_eq!(probe("", &format!("-R {cases}")).0["counts"]["pass"], 3);
        let (report, _) = probe(DECLARED, &format!("{DECLARED} {cases}"));
        let skipped = with_result(&report, "skipped")[0]["message"]
            .as_str()
            .unwrap();
        assert!(
            report["counts"]["pass"] == 2 && skipped.contains("--reset"),
            "{report}"
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn one_queue_pair_is_not_spent_before_the_cases_that_cannot_end_it() {
    in_namespace(|| {
        wire_up();
        let cases = "--wait 20s --case fetch-and-add-wraps,compare-and-swap,atomic-write,\
                     write-last-with-no-first,gap-is-naked-once,udp-checksum-is-set,bad-icrc";
        let (report, _) = probe(DECLARED, &format!("{DECLARED} {cases}"));
        let played = report["cases"].as_array().unwrap().iter();
        let order = "gap-is-naked-once bad-icrc udp-checksum-is-set fetch-and-add-wraps \
                     compare-and-swap atomic-write write-last-with-no-first";
        assert!(
            played
                .map(|it| it["case"].as_str().unwrap())
                .eq(order.split(' ')),
            "{report}"
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_broken_responder_fails_the_case_that_is_about_its_fault() {
    in_namespace(|| {
        wire_up();
        let larger = DECLARED.replace("64K", "65K");
        for (responder, case, sign) in [
            (
                format!("{DECLARED} --fault drop,op=nak"),
                "gap-is-naked-once",
                "drew silence, not NAK 0x60",
            ),
            (
                format!("{DECLARED} --fault duplicate,op=nak"),
                "gap-is-naked-once",
                "psn=0, not silence",
            ),
            (
                format!("{DECLARED} --fault corrupt,op=nak,byte=14"),
                "gap-is-naked-once",
                "a wrong ICRC",
            ),
            (larger, "write-one-byte-past-the-region", "not NAK 0x62"),
            (
                DECLARED.replace("psn=0x100", "psn=0x100,recv=0"),
                "duplicate-send-is-acknowledged",
                "drew RNR NAK",
            ),
        ] {
            let (report, status) =
                probe(&responder, &format!("{DECLARED} --wait 1s --case {case}"));
            let message = report["cases"][0]["message"].as_str().unwrap();
            assert!(
                status == 1 && message.contains(sign),
                "{responder}: {report}"
            );
        }
    });
}
