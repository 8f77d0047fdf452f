//! Each kind of input and output, beside a stock program that reads the same file.

use std::fmt::{self, Write};
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::captures::{self, JOINED_PACKETS, write_pcap};
use crate::check::{judge, timed};
use crate::process::{command, output};
use crate::table::{Table, Target};

const CAPTURED: u32 = 64_000;
const DUMPED: u32 = 4000;
const SIMULATED: u32 = 200;
/// A design has many more signals than its bus.
const OTHER_SIGNALS: usize = 100;

/// What a row's time is held against.
#[derive(Clone, Copy)]
enum Beside {
    /// Its name, and its command line.
    Program(&'static str, &'static str),
    /// `check` on as many packets in plain pcap.
    Pcap,
}
use Beside::{Pcap, Program};

/// The work, softroce's arguments, its input, the packets in that, and the baseline.
type Row = (&'static str, &'static str, &'static str, u32, Beside);

#[rustfmt::skip]
const ROWS: [Row; 15] = [
    ("`check`, Wireshark's hex dump", "check", "offsets.txt", DUMPED, Program("text2pcap", "text2pcap -q offsets.txt out")),
    ("`check`, a packet a line in hex", "check", "lines.txt", DUMPED, Program("text2pcap", "text2pcap -q -r ^(?<data>[0-9a-f]+)$ lines.txt out")),
    ("`check`, an ILA table", "check", "named.csv", DUMPED, Program("awk, one column", "awk -F, $7==1{n+=$6} named.csv")),
    ("`check`, the same with `probe0` columns", "check", "probes.csv", DUMPED, Program("awk, one column", "awk -F, $7==1{n+=$6} probes.csv")),
    ("`check`, a testbench's log", "check", "log.txt", DUMPED, Program("awk, one column", "awk -F= {n+=$5} log.txt")),
    ("`check`, VCD", "check", "dump.vcd", SIMULATED, Program("vcd2fst", "vcd2fst dump.vcd out")),
    ("`check`, FST", "check", "dump.fst", SIMULATED, Program("fst2vcd", "fst2vcd -o /dev/null dump.fst")),
    ("`check`, gzip", "check", "in.pcap.gz", CAPTURED, Program("`gzip -t`", "gzip -t in.pcap.gz")),
    ("`check`, zstd", "check", "in.pcap.zst", CAPTURED, Program("`zstd -t`", "zstd -qt in.pcap.zst")),
    ("`check`, pcapng", "check", "in.pcapng", CAPTURED, Pcap),
    ("`check`, frames joined by offload", "check", "joined.pcap", CAPTURED, Pcap),
    ("`check --junit`", "check --junit out", "in.pcap", CAPTURED, Pcap),
    ("`check --html`", "check --html out", "in.pcap", CAPTURED, Pcap),
    ("`check --annotated`", "check --annotated out", "in.pcap", CAPTURED, Program("editcap", "editcap -F pcapng in.pcap out")),
    ("`replay`", "replay", "in.pcap", CAPTURED, Pcap),
];

pub fn measure(directory: &Path, table: &mut Table) -> Result<()> {
    write_inputs(directory)?;
    for (work, arguments, input, packets, beside) in ROWS {
        let input = directory.join(input);
        let baseline = || match beside {
            Pcap => judge("check", &directory.join("in.pcap"), "icrc_good", packets),
            Program(_, line) => {
                let (time, output) = timed(command(line).current_dir(directory), &input)?;
                ensure!(output.status.success(), "`{line}` failed");
                Ok(time)
            }
        };
        let [ours, theirs] =
            table.repeat(|| Ok([judge(arguments, &input, "icrc_good", packets)?, baseline()?]))?;
        let (name, target) = match beside {
            Program(name @ "text2pcap", _) => (name, Target::AtMost(1.0)),
            Program(name, _) => (name, Target::None),
            Pcap => ("`check`, plain pcap", Target::None),
        };
        table.add(work, "ms", &ours, (name, &theirs), target);
    }
    Ok(())
}

fn write_inputs(directory: &Path) -> Result<()> {
    let create = |name| File::create(directory.join(name));
    write_pcap(create("in.pcap")?, captures::writes(CAPTURED, true))?;
    write_pcap(
        create("joined.pcap")?,
        captures::joined_writes(CAPTURED / (JOINED_PACKETS + 1)),
    )?;
    let frames = Vec::from_iter(captures::writes(DUMPED, true));
    let dumps = [
        ("offsets.txt", with_offsets(&frames)?),
        ("lines.txt", hex_lines(&frames)?),
        (
            "named.csv",
            ila(&frames, "tdata[63:0],tkeep[7:0],tlast,tvalid")?,
        ),
        (
            "probes.csv",
            ila(&frames, "probe0[63:0],probe1[7:0],probe2,probe3")?,
        ),
        ("log.txt", log(&frames)?),
        ("dump.vcd", vcd(&frames[..SIMULATED as usize])?),
    ];
    for (name, text) in dumps {
        fs::write(directory.join(name), text)?;
    }
    for line in [
        "vcd2fst dump.vcd dump.fst",
        "gzip -1k in.pcap",
        "zstd -q in.pcap",
        "editcap -F pcapng in.pcap in.pcapng",
    ] {
        output(command(line).current_dir(directory))?;
    }
    Ok(())
}

type Text = Result<String, fmt::Error>;

fn with_offsets(frames: &[Vec<u8>]) -> Text {
    let mut text = String::new();
    for (index, row) in frames.iter().flat_map(|frame| frame.chunks(16).enumerate()) {
        let hex = String::from_iter(row.iter().map(|byte| format!("{byte:02x} ")));
        let shown = |&byte: &u8| {
            if byte.is_ascii_graphic() {
                byte.into()
            } else {
                '.'
            }
        };
        let ascii = String::from_iter(row.iter().map(shown));
        writeln!(text, "{:04x}  {hex:48}  {ascii}", 16 * index)?;
    }
    Ok(text)
}

fn hex_lines(frames: &[Vec<u8>]) -> Text {
    let mut text = String::new();
    for frame in frames {
        frame
            .iter()
            .try_for_each(|byte| write!(text, "{byte:02x}"))?;
        text.push('\n');
    }
    Ok(text)
}

/// The number, data, keep, last and valid of each cycle of a 64-bit bus, which idles between frames.
fn cycles(frames: &[Vec<u8>]) -> impl Iterator<Item = (usize, [u64; 4])> {
    let cycles = frames.iter().flat_map(|frame| {
        let beats = frame.chunks(8).enumerate().map(|(index, beat)| {
            let data = beat
                .iter()
                .rfold(0, |data, &byte| data << 8 | u64::from(byte));
            [
                data,
                (1 << beat.len()) - 1,
                u64::from(8 * (index + 1) >= frame.len()),
                1,
            ]
        });
        beats.chain([[0; 4]])
    });
    cycles.enumerate()
}

fn ila(frames: &[Vec<u8>], names: &str) -> Text {
    let mut text = format!("Sample in Buffer,Sample in Window,TRIGGER,{names}\n");
    text += "Radix - UNSIGNED,UNSIGNED,UNSIGNED,HEX,HEX,HEX,HEX\n";
    for (n, [data, keep, last, valid]) in cycles(frames) {
        writeln!(text, "{n},{n},0,{data:016x},{keep:02x},{last},{valid}")?;
    }
    Ok(text)
}

fn log(frames: &[Vec<u8>]) -> Text {
    let mut text = String::new();
    for (n, [data, keep, last, valid]) in cycles(frames) {
        writeln!(
            text,
            "[{} ns] tvalid={valid} tdata={data:016x} tkeep={keep:02x} tlast={last}",
            4 * n
        )?;
    }
    Ok(text)
}

fn vcd(frames: &[Vec<u8>]) -> Text {
    let mut text = "$timescale 1ns $end\n$scope module tb $end\n".to_owned();
    for signal in [
        "1 c clk",
        "64 d tdata",
        "8 k tkeep",
        "1 l tlast",
        "1 v tvalid",
    ] {
        writeln!(text, "$var wire {signal} $end")?;
    }
    (0..OTHER_SIGNALS).try_for_each(|it| writeln!(text, "$var reg 32 n{it} count{it} $end"))?;
    text += "$upscope $end\n$enddefinitions $end\n";
    for (n, [data, keep, last, valid]) in cycles(frames) {
        writeln!(
            text,
            "#{}\n1c\nb{data:b} d\nb{keep:b} k\n{last}l\n{valid}v",
            4 * n
        )?;
        (0..OTHER_SIGNALS).try_for_each(|it| writeln!(text, "b{:b} n{it}", n * (it + 1)))?;
        writeln!(text, "#{}\n0c", 4 * n + 2)?;
    }
    Ok(text)
}
