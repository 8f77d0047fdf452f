//! Input past a limit is refused quickly, in little memory.

use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;

const PCAP_HEADER: &[u8] = b"\xd4\xc3\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\xff\xff\0\0\x01\0\0\0";
const PCAPNG_HEADER: &[u8] = b"\x0a\x0d\x0d\x0a\x1c\0\0\0\x4d\x3c\x2b\x1a\x01\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff\x1c\0\0\0";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// `head` and then 4 GiB of `filler`, in a few megabytes.
fn bomb(head: &[u8], filler: &[u8]) -> Vec<u8> {
    [
        gzip(head),
        gzip(&filler.repeat((1 << 22) / filler.len())).repeat(1 << 10),
    ]
    .concat()
}

#[test]
fn what_is_too_large_is_refused_under_a_cap_on_memory_and_time() {
    let record = [PCAP_HEADER, &[0; 8], &[0xff, 0xff, 0xff, 0x7f].repeat(2)].concat();
    let block = [PCAPNG_HEADER, &[6, 0, 0, 0, 0xfc, 0xff, 0xff, 0x7f]].concat();
    for (file, sign) in [
        (bomb(&record, &[0]), "2147483647"),
        (bomb(&block, &[0]), "2147483644"),
        (bomb(b"", b"45 00 "), "line 1"),
        (bomb(b"", b"nothing here\n"), "no packet"),
        (gzip(&gzip(PCAP_HEADER)), "gzip"),
    ] {
        let mut input = tempfile::NamedTempFile::new().unwrap();
        input.write_all(&file).unwrap();
        for command in ["check", "replay"] {
            let mut capped = Command::new("prlimit");
            capped.args([
                "--data=268435456",
                "--cpu=60",
                env!("CARGO_BIN_EXE_softroce"),
                command,
            ]);
            let output = capped.arg(input.path()).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(2) && message.contains(sign),
                "{sign}: {message}"
            );
        }
    }
}
