//! `softroce bench` and `softroce ping` against the responder.

use std::process::Command;

use crate::bench::{DECLARED, Responder, errors};
use softroce_testing::namespace::{in_namespace, ip, veth};

/// Both programs have addresses of their own, so that the kernel cannot take a short cut. TCP
/// leaves from the kernel's.
pub fn serve(options: &str) -> Responder {
    veth();
    ip("address add 198.18.0.2/24 dev far");
    Responder::start(&format!("--ip 198.18.0.1 {options}"))
}

/// What it printed, and its exit status.
pub fn client(arguments: &str) -> (String, i32) {
    let output = Command::new(env!("CARGO_BIN_EXE_softroce"))
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (text, output.status.code().unwrap())
}

pub fn passes(arguments: &str, sign: &str) {
    let (text, status) = client(arguments);
    assert!(status == 0 && text.contains(sign), "{arguments}: {text}");
}

#[softroce_testing::needs(namespaces)]
#[test]
fn every_test_runs_with_its_data_checked() {
    in_namespace(|| {
        let mut responder = serve("");
        for way in ["--iface far", "--iface far -R", ""] {
            let bench = |test: &str, sign| {
                passes(&format!("bench {test} 198.18.0.1 {way} -n 20 -u 18"), sign);
            };
            for test in [
                "write_bw -q 2 -s 9001",
                "read_bw -s 9001",
                "atomic_bw",
                "atomic_lat",
                "read_lat",
                "send_lat -s 5000",
            ] {
                bench(&format!("{test} --check"), "data checked");
            }
            bench("send_bw -s 100", "Gb/s");
            bench("write_lat -s 100", "median us");
        }
        passes("ping 198.18.0.1 --iface far -C 2 -S 9001", "ping 1, intact");
        assert_eq!(errors(&responder.stop()), [""; 0]);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn both_sides_send_in_a_bidirectional_test() {
    in_namespace(|| {
        let mut responder = serve("");
        for test in [
            "write_bw -q 2 --check",
            "read_bw -R --check",
            "send_bw -q 2 -R",
            "atomic_bw --report_gbits --check",
        ] {
            let size = if test.starts_with("atomic") { 8 } else { 5000 };
            let (text, status) = client(&format!(
                "bench {test} 198.18.0.1 --iface far -b -n 600 -s {size} -u 18 --json"
            ));
            assert_eq!(status, 0, "{test}: {text}");
            let result = &serde_json::from_str::<serde_json::Value>(&text).unwrap()["results"][0];
            assert_eq!(result["server"]["messages"], result["messages"], "{text}");
            assert!(
                result["server"]["gigabits_per_second"].as_f64() > Some(0.0),
                "{text}"
            );
        }
        assert_eq!(errors(&responder.stop()), [""; 0]);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_client_that_dies_while_it_connects_affects_no_other() {
    in_namespace(|| {
        let responder = serve("");
        let mut dying = Command::new(env!("CARGO_BIN_EXE_softroce"))
            .args("bench write_bw 198.18.0.1 --iface far -R -q 20000 -s 64 -n 1".split(' '))
            .spawn()
            .unwrap();
        responder.says("to port 18515", 3);
        dying.kill().unwrap();
        dying.wait().unwrap();
        for port in [7174, 18515] {
            passes(
                &format!("ping 198.18.0.1 --iface far -C 1 -p {port}"),
                "intact",
            );
        }
        passes(
            "bench read_bw 198.18.0.1 --iface far -R -q 2 -n 5 --check",
            "data checked",
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn fixed_numbers_need_no_handshake() {
    in_namespace(|| {
        let _responder = serve(DECLARED);
        let (ours, later) = (
            format!("198.18.0.1 --iface far -u 18 {DECLARED}"),
            "psn=0x115",
        );
        passes(
            &format!("bench write_bw {ours} -n 20 -s 1K --check"),
            "data checked",
        );
        passes(
            &format!("ping {}", ours.replace("psn=0x100", later)),
            "ping 2, intact",
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_failure_is_explained() {
    in_namespace(|| {
        let _responder = serve(DECLARED);
        let fails = |arguments: &str, status, sign: &str| {
            let (text, actual) = client(arguments);
            assert!(
                actual == status && text.contains(sign),
                "{arguments}: {text}"
            );
        };
        let wrong_key = DECLARED.replace("0x1234", "0x1235");
        fails(
            &format!("ping 198.18.0.1 --iface far {wrong_key}"),
            1,
            "REM_ACCESS_ERR",
        );
        fails(
            "bench write 198.18.0.1 --iface far",
            1,
            "start the server first",
        );
        fails(
            "bench write 198.19.0.1 --iface far --ip 198.19.0.2",
            1,
            "connect with -R or --qp",
        );
        fails("bench send_bw 198.18.0.1 --check", 2, "nothing comes back");
        fails(
            &format!("bench read 198.18.0.1 -s 1M {DECLARED}"),
            2,
            "--mr has 65536",
        );
        fails("ping 198.19.7.7", 2, "no route to 198.19.7.7");
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn on_lo_a_declared_qpn_is_kept_from_the_clients() {
    in_namespace(|| {
        // The first client would otherwise take the range of both numbers.
        let numbers = "--qp qpn=0x10011,peer-qpn=0x10022,psn=5 --mr va=0x1000,len=4K,rkey=7";
        let directory = tempfile::TempDir::new().unwrap();
        let mut responder = Responder::start_in(directory, &format!("--iface lo {numbers}"));
        passes(&format!("ping 127.0.0.1 {numbers}"), "ping 2, intact");
        assert_eq!(errors(&responder.stop()), [""; 0]);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn without_raw_sockets_the_responder_says_what_it_cannot_check() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.1/24 dev near");
        let output = Command::new("setpriv")
            .args(["--bounding-set", "-net_raw"])
            .arg(env!("CARGO_BIN_EXE_softroce-responder"))
            .args(["--iface", "near", "--duration", "1ms"])
            .output()
            .unwrap();
        let banner = String::from_utf8(output.stderr).unwrap();
        let signs = ["through UDP sockets", "only 16 of", "setcap", "\nready"];
        assert!(signs.iter().all(|sign| banner.contains(sign)), "{banner}");
        assert!(!banner.contains("MAC 02:") && output.status.code() == Some(3));
    });
}

#[test]
fn a_transport_that_contradicts_the_declared_qp_is_refused() {
    let (text, status) = client(&format!("bench write_bw 127.0.0.1 -c uc {DECLARED}"));
    assert!(status == 2 && text.contains("-c asks for UC"), "{text}");
}

#[softroce_testing::needs(namespaces)]
#[test]
fn the_recording_of_a_ping_replays_though_both_buffers_have_one_key() {
    in_namespace(|| {
        let responder = serve("");
        let file = responder.file("ping.pcapng");
        let file = file.display();
        passes(
            &format!("ping 198.18.0.1 --iface far --pcap {file}"),
            "intact",
        );
        passes(&format!("replay {file}"), "0 differences");
    });
}
