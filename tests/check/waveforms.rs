//! Waveforms that Icarus, Verilator and GHDL write, and the bus dumps of open cores.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use softroce::offline::Capture;
use softroce_analysis::capture::{Options, Reader};
use softroce_testing::{needs, shared};
use tempfile::TempDir;

use super::{ROOT, ids, json, run, softroce};

/// A CM exchange, SENDs, a READ and a WRITE, with their responses.
const CAPTURE: &str = "fixtures/rxe/rping.pcap";
const FRAMES: usize = 17;
/// This is a request of the first host, and it starts in lane 4 of XGMII.
const SPOILED: usize = 4;

/// A directory in which a bench plays the first frames of the capture.
struct Bench {
    directory: TempDir,
    /// How many the first host sends.
    sent: usize,
}

impl Bench {
    fn new(spoiled: Option<usize>) -> Bench {
        let file = fs::File::open(Path::new(ROOT).join(CAPTURE)).unwrap();
        let mut reader = Reader::open(file, &Options::default()).unwrap();
        let (mut text, mut first_host, mut sent) = (String::new(), None, 0);
        for number in 1..=FRAMES {
            let mut frame = reader.next_record().unwrap().unwrap().bytes.to_vec();
            let is_second = *first_host.get_or_insert(frame[6..12].to_vec()) != frame[6..12];
            sent += usize::from(!is_second);
            *frame.last_mut().unwrap() ^= u8::from(spoiled == Some(number));
            for (at, byte) in frame.iter().enumerate() {
                let flags = 2 * u8::from(is_second) + u8::from(at + 1 == frame.len());
                writeln!(text, "{flags}{byte:02x}").unwrap();
            }
        }
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("frames.hex"), text + "400\n").unwrap();
        Bench { directory, sent }
    }

    fn run(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.directory);
        shell.env("SOURCES", Path::new(ROOT).join("fixtures/waveforms"));
        let output = shell.env("FRAMES", FRAMES.to_string()).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
    }

    fn icarus(spoiled: Option<usize>) -> Bench {
        let bench = Bench::new(spoiled);
        bench.run(
            r#"iverilog -g2012 -o bench "$SOURCES/bench.sv"
            vvp -n bench +frames=$FRAMES +dump=dump.vcd
            vvp -n bench -fst +frames=$FRAMES +dump=dump.fst"#,
        );
        bench
    }

    fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    /// What `bench.sv` must give: every frame on the link, and the first host's on five more buses.
    fn assert_every_bus_is_read(&self, name: &str) {
        let (report, exit) = json(&self.path(name));
        let expected = [
            ("avalon_data", self.sent),
            ("gmii_txd", self.sent),
            ("lbus_datain0", self.sent),
            ("litex_payload_data", self.sent),
            ("m_axis_tdata+s_axis_tdata", FRAMES),
            ("xgmii_txd", self.sent),
        ];
        let expected = expected.map(|(name, count)| format!("{name}: {count} of {count} good"));
        assert_eq!(links(&report), expected, "{name}");
        assert_eq!((exit, ids(&report, "warning")), (0, vec![]), "{name}");
    }
}

fn links(report: &Value) -> Vec<String> {
    let link = |link: &Value| {
        let signals = link["signals"].as_array().unwrap().iter();
        let signals = signals.map(|it| it.as_str().unwrap().rsplit("bench.").next().unwrap());
        let mut signals = Vec::from_iter(signals);
        signals.sort_unstable();
        let (good, frames) = (&link["packets"]["icrc_good"], &link["packets"]["frames"]);
        format!("{}: {good} of {frames} good", signals.join("+"))
    };
    let links = report["input"]["links"].as_array().unwrap();
    let mut links = Vec::from_iter(links.iter().map(link));
    links.sort();
    links
}

#[needs(verilog)]
#[test]
fn what_icarus_writes_is_checked_and_replayed() {
    let bench = Bench::icarus(None);
    bench.assert_every_bus_is_read("dump.vcd");
    bench.assert_every_bus_is_read("dump.fst");

    let (text, exit) = softroce(
        &format!("replay {} --bus axis", bench.path("dump.fst")),
        &[],
    );
    assert!(exit == 0 && text.contains(": 0 differences"), "{text}");

    // A simulator that is killed leaves its file unfinished.
    for name in ["dump.vcd", "dump.fst"] {
        let file = fs::read(bench.path(name)).unwrap();
        let in_a_value = (file.len() / 2..).find(|&at| file[at - 1] == b'b').unwrap();
        let (text, exit) = run("- --bus axis --deny warnings", &file[..in_a_value]);
        assert!(exit != 0 && text.contains("cut"), "{text}");
        assert!(!text.contains("panicked"), "{text}");
    }
}

#[needs(verilog)]
#[test]
fn a_finding_gives_its_time_and_its_signal() {
    let bench = Bench::icarus(Some(SPOILED));
    let report = Capture::file(bench.path("dump.fst")).check().unwrap();
    let findings = report.findings().iter();
    let mismatches = Vec::from_iter(findings.filter(|it| it.rule == "icrc.mismatch"));
    assert_eq!(mismatches.len(), 6, "{report}");
    for finding in mismatches {
        let after_slot = finding.first_time.unwrap().as_nanos() - 3000 * SPOILED as u128;
        assert!(after_slot < 100, "{finding:?}");
    }

    let (page, copy) = (bench.path("page.html"), bench.path("copy.pcapng"));
    let options = format!("--bus gmii --bus xgmii_txd --html {page} --annotated {copy}");
    let (text, exit) = run(&format!("{} {options}", bench.path("dump.fst")), &[]);
    let place = "begins at 12076 ns on bench.gmii_txd";
    assert!(exit == 1 && text.contains(place), "{text}");
    assert!(fs::read_to_string(page).unwrap().contains(place));
    assert_eq!(json(&copy).0["packets"]["frames"], 2 * bench.sent);
}

#[needs(verilog)]
#[test]
fn what_verilator_writes_is_checked() {
    let bench = Bench::new(None);
    bench.run(
        r#"verilator --binary --timing --trace-fst -Wno-lint -Wno-style \
            -MAKEFLAGS 'OPT_FAST=-O0 OPT_GLOBAL=-O0' "$SOURCES/bench.sv"
        obj_dir/Vbench +frames=$FRAMES +dump=dump.fst"#,
    );
    bench.assert_every_bus_is_read("dump.fst");
}

#[needs(ghdl)]
#[test]
fn what_ghdl_writes_is_checked() {
    let bench = Bench::new(None);
    bench.run(
        r#"ghdl -c --std=08 "$SOURCES/bench.vhd" -r bench --stop-time=$((3 * FRAMES + 3))us \
            --wave=dump.ghw --vcd=dump.vcd --fst=dump.fst"#,
    );
    let (report, exit) = json(&format!("{} --bus master", bench.path("dump.ghw")));
    let link = format!("rxmaster.tdata+txmaster.tdata: {FRAMES} of {FRAMES} good");
    assert_eq!((links(&report), exit), (vec![link], 0));
    for name in ["dump.vcd", "dump.fst"] {
        let (report, exit) = json(&bench.path(name));
        let bus = format!("tx_tdata: {0} of {0} good", bench.sent);
        assert_eq!((links(&report), exit), (vec![bus], 0), "{name}");
    }
}

#[needs(shared)]
#[test]
fn bus_dumps_of_open_cores() {
    let folder = shared("captures/cores").unwrap();
    for (name, frames, good, errors) in [
        ("xgmii_lane4_bad_icrc.log", 7, 3, &["icrc.mismatch"][..]),
        ("display_xgmii.log.gz", 7, 4, &[]),
        ("display_uvm.log.gz", 7, 4, &[]),
        ("ila_probeN.csv.gz", 7, 4, &[]),
        ("ila_lbus.csv.gz", 7, 4, &[]),
        ("ila_litex.csv.gz", 7, 4, &[]),
        ("ila_system.csv.gz", 15, 8, &[]),
        ("stp_clk.csv.gz", 7, 4, &[]),
        ("axis_xgmii.vcd.gz", 14, 8, &[]),
        ("blue-rdma-bth.hex", 5, 0, &[]),
    ] {
        let (report, exit) = json(&folder.join(name).display().to_string());
        let packets = &report["packets"];
        assert_eq!(packets["frames"], frames, "{name}");
        assert_eq!(packets["icrc_good"], good, "{name}");
        // These hold FERoCE's set-up, and so show its bug, once on each bus.
        let buses = if frames % 7 == 0 { frames / 7 } else { 0 };
        let mut expected = ["rkey.unknown", "rkey.zero"].repeat(buses);
        expected.extend(errors);
        assert_eq!(ids(&report, "error"), expected, "{name}");
        assert_eq!(ids(&report, "warning"), [""; 0], "{name}");
        assert_eq!(exit, i32::from(!expected.is_empty()), "{name}");
    }
}
