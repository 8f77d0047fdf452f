//! `softroce decode` and `softroce explain`, through the real program.

use std::io::Write;
use std::process::{Command, Stdio};

use insta::assert_snapshot;

/// An IPv6 ACK from its IP header on.
const ACK: &str = "60000000001c1140 fd000000000000000000000000000001 fd000000000000000000000000000002 \
                   c00012b7001c0000 1140ffff000000110000000a 1f000001 7caa7e17";
/// An IPv4 READ request whose lengths end at the RETH.
const WITHOUT_ICRC: &str = "4500003812344000 40119c59c6120002c6120001 c00012b700240000 \
                            0c40ffff0000001180000100 00007f12345600001a2b3c4d00000040";

/// Standard error, standard output and the exit code.
fn softroce(arguments: &str, input: &str) -> String {
    let mut child = Command::new(env!("CARGO_BIN_EXE_softroce"))
        .args(arguments.split_whitespace())
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    format!("{text}exit {}", output.status.code().unwrap())
}

fn transcript(commands: &[&str]) -> String {
    let run = |arguments: &&str| format!("$ softroce {arguments}\n{}\n\n", softroce(arguments, ""));
    commands.iter().map(run).collect()
}

#[test]
fn decode_names_stacked_mistakes_beside_the_beats() {
    assert_snapshot!(softroce(
        "decode fixtures/mistakes/icrc-stacked.pcap --frame 2 --bus-width 64",
        ""
    ));
}

#[test]
fn decode_reads_hex_as_an_argument_and_from_standard_input() {
    let options = "--bus-width 128 --beats-from prefix --first-byte left";
    let given = softroce(&format!("decode {options} {ACK}"), "");
    assert_eq!(given, softroce(&format!("decode {options}"), ACK));
    assert_snapshot!(given);
}

#[test]
fn decode_opens_cm_messages() {
    assert_snapshot!(softroce("decode fixtures/rxe/rping.pcap", ""));
}

#[test]
fn decode_looks_behind_a_missing_icrc() {
    assert_snapshot!(softroce("decode", WITHOUT_ICRC));
}

#[test]
fn a_corrected_frame_decodes_clean() {
    for (arguments, input) in [
        ("decode fixtures/mistakes/icrc-pad-excluded.pcap", ""),
        ("decode fixtures/senders/icrc-byte-swapped.pcap.gz", ""),
        ("decode", WITHOUT_ICRC),
    ] {
        let first = softroce(arguments, input);
        assert!(first.ends_with("exit 1"), "{first}");
        let second = softroce("decode", first.lines().nth_back(1).unwrap());
        assert!(second.ends_with("The ICRC is right.\nexit 0"), "{second}");
    }
}

#[test]
fn decode_reads_every_form() {
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/forms")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        if !name.starts_with('.') {
            let text = softroce(&format!("decode fixtures/forms/{name} --frame 3"), "");
            assert!(
                text.ends_with("The ICRC is right.\nexit 0"),
                "{name}: {text}"
            );
        }
    }
}

#[test]
fn decode_refuses_what_it_cannot_use() {
    assert_snapshot!(transcript(&[
        "decode fixtures/forms/plain.pcap --frame 4",
        "decode fixtures/forms/plain.pcap 2",
        "decode missing.pcap",
        "decode",
        "decode fixtures/rxe/write_bw.pcap --frame 1",
    ]));
}

#[test]
fn explain_answers() {
    assert_snapshot!(transcript(&[
        "explain bth.version",
        "explain ICRC.byte-swapped",
        "explain status=10",
        "explain vendor_err=135",
        "explain nak 0x60",
        "explain reject 8",
        "explain rx_icrc_encapsulated",
        "explain Failed to modify QP to RTR",
        "explain icrc.byteswaped",
        "explain sunspots",
    ]));
}

#[test]
fn explain_reads_a_completion_dump_from_standard_input() {
    let zeros = "00000000 00000000 00000000 00000000\n".repeat(3);
    let dump =
        format!("mlx5: got completion with error:\n{zeros}00000000 00008813 08000143 0000fed0\n");
    let answer = softroce("explain", &dump);
    assert_eq!(answer, softroce(&format!("explain {dump}"), ""));
    assert_snapshot!(answer);
}

#[test]
fn explain_alone_lists_the_identifiers() {
    let list = softroce("explain", "");
    assert!(list.contains("\nicrc.mismatch ") && list.contains("\n  icrc.last-beat "));
    assert!(list.ends_with("exit 0"));
}
