//! Each kind of bus, as a waveform, a table and a log.

use fastrand::Rng;
use softroce_testing::seeded;

use crate::capture::tests::{Contents, read, read_with, three_writes};
use crate::capture::{Options, Shortfall};
use crate::wire::Envelope;

/// The signals with their widths, and their values in each clock cycle.
#[derive(Clone, Debug)]
pub struct Trace {
    pub signals: Vec<(String, usize)>,
    pub cycles: Vec<Vec<u128>>,
}

impl Trace {
    pub fn new(signals: &[(&str, usize)], cycles: Vec<Vec<u128>>) -> Trace {
        let signals = signals.iter().map(|&(name, bits)| (name.to_owned(), bits));
        Trace {
            signals: signals.collect(),
            cycles,
        }
    }

    /// Both side by side. The shorter is filled up with zeros.
    pub fn beside(mut self, other: Trace) -> Trace {
        let (own, len) = (self.signals.len(), self.cycles.len());
        self.signals.extend(other.signals);
        self.cycles
            .resize(len.max(other.cycles.len()), vec![0; own]);
        for (index, cycle) in self.cycles.iter_mut().enumerate() {
            cycle.extend(other.cycles.get(index).into_iter().flatten());
            cycle.resize(self.signals.len(), 0);
        }
        self
    }

    pub fn delayed(mut self, cycles: usize) -> Trace {
        let idle = vec![vec![0; self.signals.len()]; cycles];
        self.cycles.splice(..0, idle);
        self
    }

    fn cells(&self, cycle: &[u128]) -> Vec<String> {
        let cell = |(value, (_, bits)): (_, &(_, usize))| format!("{value:00$x}", bits.div_ceil(4));
        cycle.iter().zip(&self.signals).map(cell).collect()
    }

    /// As Vivado exports it.
    pub fn table(&self) -> String {
        let names = self.signals.iter();
        let names = Vec::from_iter(names.map(|(name, bits)| format!("{name}[{}:0]", bits - 1)));
        let mut text = format!(
            "Sample in Buffer,Sample in Window,TRIGGER,{}\nRadix - UNSIGNED,UNSIGNED,UNSIGNED{}\n",
            names.join(","),
            ",HEX".repeat(names.len())
        );
        for (at, cycle) in self.cycles.iter().enumerate() {
            let (trigger, cells) = (u8::from(at == 0), self.cells(cycle).join(","));
            text += &format!("{at},{at},{trigger},{cells}\n");
        }
        text
    }

    pub fn log(&self) -> String {
        let line = |(at, cycle): (usize, &Vec<u128>)| {
            let pairs = self.signals.iter().zip(self.cells(cycle));
            let pairs = pairs.map(|((name, _), cell)| format!(" {name}={cell}"));
            format!("{:10}{}\n", 4 * at, String::from_iter(pairs))
        };
        self.cycles.iter().enumerate().map(line).collect()
    }

    /// Cycle N's values appear at the rising edge at 4 N ns, and are taken at the next.
    pub fn vcd(&self) -> String {
        let mut text =
            "$timescale 1ns $end\n$scope module tb $end\n$var reg 1 c clk $end\n".to_owned();
        for (id, (name, bits)) in self.signals.iter().enumerate() {
            text += &match name.split_once('.') {
                Some((scope, name)) => format!(
                    "$scope module {scope} $end\n$var wire {bits} s{id} {name} $end\n$upscope $end\n"
                ),
                None => format!("$var wire {bits} s{id} {name} $end\n"),
            };
        }
        text += "$upscope $end\n$enddefinitions $end\n";
        for (at, cycle) in self.cycles.iter().enumerate() {
            text += &format!("#{}\n1c\n", 4 * at);
            for (id, value) in cycle.iter().enumerate() {
                if at == 0 || self.cycles[at - 1][id] != *value {
                    text += &format!("b{value:b} s{id}\n");
                }
            }
            text += &format!("#{}\n0c\n", 4 * at + 2);
        }
        text + &format!("#{}\n1c\n", 4 * self.cycles.len())
    }

    fn forms(&self) -> [String; 3] {
        [self.vcd(), self.table(), self.log()]
    }
}

/// SENDs of several lengths from one host to another.
pub fn sends(from: u8, to: u8) -> Vec<Vec<u8>> {
    let envelope = Envelope::between([198, 18, 0, from].into(), [198, 18, 0, to].into());
    let frame = |psn: u8| {
        let bth = [4, 0x40, 0xff, 0xff, 0, 0, 0, to, 0x80, 0, 0, psn];
        envelope.frame(&Vec::from_iter(bth.into_iter().chain(0..4 * psn)))
    };
    (1..=6).map(frame).collect()
}

struct Beat {
    /// With its first byte at the bottom.
    data: u128,
    len: usize,
    first: u128,
    last: u128,
    valid: u128,
    ready: u128,
}

impl Beat {
    fn mirrored(&self, lanes: usize) -> u128 {
        self.data.swap_bytes() >> (128 - 8 * lanes)
    }
}

/// With idle cycles and stalls between them, and noise in the lanes that do not count.
fn beats(frames: &[Vec<u8>], lanes: usize) -> Vec<Beat> {
    let (mut rng, mut beats) = (seeded(), Vec::new());
    for frame in frames {
        for (index, chunk) in frame.chunks(lanes).enumerate() {
            let mut word = [0; 16];
            rng.fill(&mut word[..lanes]);
            word[..chunk.len()].copy_from_slice(chunk);
            let waits = [(0, 1), (1, 0)].into_iter().filter(|_| rng.u8(..4) == 0);
            beats.extend(waits.chain([(1, 1)]).map(|(valid, ready)| Beat {
                data: u128::from_le_bytes(word),
                len: chunk.len(),
                first: (index == 0).into(),
                last: ((index + 1) * lanes >= frame.len()).into(),
                valid,
                ready,
            }));
        }
    }
    beats
}

/// Its signals are data, keep, last, valid and ready.
pub fn axis(prefix: &str, frames: &[Vec<u8>]) -> Trace {
    let cycle = |b: &Beat| vec![b.data, (1 << b.len) - 1, b.last, b.valid, b.ready];
    let widths = [
        ("tdata", 64),
        ("tkeep", 8),
        ("tlast", 1),
        ("tvalid", 1),
        ("tready", 1),
    ];
    Trace {
        signals: Vec::from(widths.map(|(name, bits)| (format!("{prefix}{name}"), bits))),
        cycles: beats(frames, 8).iter().map(cycle).collect(),
    }
}

fn avalon(frames: &[Vec<u8>]) -> Trace {
    let signals = [
        ("st_data", 64),
        ("st_empty", 3),
        ("st_startofpacket", 1),
        ("st_endofpacket", 1),
        ("st_valid", 1),
        ("st_ready", 1),
    ];
    let cycle = |b: &Beat| {
        let empty = 8 - b.len as u128;
        vec![b.mirrored(8), empty, b.first, b.last, b.valid, b.ready]
    };
    Trace::new(&signals, beats(frames, 8).iter().map(cycle).collect())
}

fn litex(frames: &[Vec<u8>]) -> Trace {
    let signals = [
        ("source_valid", 1),
        ("source_ready", 1),
        ("source_last", 1),
        ("source_payload_last_be", 16),
        ("source_payload_data", 128),
    ];
    let cycle = |b: &Beat| vec![b.valid, b.ready, b.last, b.last << (b.len - 1), b.data];
    Trace::new(&signals, beats(frames, 16).iter().map(cycle).collect())
}

/// A packet begins in the segment behind the end of the last.
fn lbus(frames: &[Vec<u8>]) -> Trace {
    let mut beats = beats(frames, 16);
    beats.retain(|b| b.valid & b.ready == 1);
    let segment = |index: usize| {
        let widths = [
            ("data", 128),
            ("ena", 1),
            ("sop", 1),
            ("eop", 1),
            ("mty", 4),
        ];
        let cycle = |b: &Beat| vec![b.mirrored(16), 1, b.first, b.last, 16 - b.len as u128];
        Trace {
            signals: Vec::from(widths.map(|(name, bits)| (format!("tx_{name}in{index}"), bits))),
            cycles: beats.iter().skip(index).step_by(4).map(cycle).collect(),
        }
    };
    (0..4).map(segment).reduce(Trace::beside).unwrap()
}

fn with_fcs(frame: &[u8]) -> Vec<u8> {
    [frame, &crc32fast::hash(frame).to_le_bytes()].concat()
}

fn on_the_line(frame: &[u8]) -> Vec<u8> {
    [&[0x55; 7][..], &[0xd5], &with_fcs(frame)].concat()
}

/// Every other frame starts in lane 4.
fn xgmii(frames: &[Vec<u8>], lanes: usize) -> Trace {
    const IDLE: (u8, bool) = (0x07, true);
    let mut symbols = Vec::new();
    for (index, frame) in frames.iter().enumerate() {
        symbols.resize(symbols.len().next_multiple_of(8) + 8 + index % 2 * 4, IDLE);
        symbols.push((0xfb, true));
        symbols.extend(on_the_line(frame)[1..].iter().map(|&byte| (byte, false)));
        symbols.push((0xfd, true));
    }
    symbols.resize(symbols.len().next_multiple_of(8), IDLE);
    let cycle = |word: &[(u8, bool)]| {
        (word.iter().rev()).fold(vec![0, 0], |sum, &(byte, is_control)| {
            vec![
                sum[0] << 8 | u128::from(byte),
                sum[1] << 1 | u128::from(is_control),
            ]
        })
    };
    let signals = [("xgmii_txd", 8 * lanes), ("xgmii_txc", lanes)];
    Trace::new(&signals, symbols.chunks(lanes).map(cycle).collect())
}

fn gmii(frames: &[Vec<u8>]) -> Trace {
    let cycles = frames.iter().flat_map(|frame| {
        let bytes = on_the_line(frame).into_iter();
        (bytes.map(|byte| vec![byte.into(), 1, 0])).chain(vec![vec![0; 3]; 12])
    });
    let signals = [("gmii_txd", 8), ("gmii_tx_en", 1), ("gmii_tx_er", 1)];
    Trace::new(&signals, cycles.collect())
}

pub fn read_bus(dump: &str, buses: &[&str]) -> Result<Contents, String> {
    let options = Options {
        buses: buses.iter().map(|bus| bus.parse().unwrap()).collect(),
        ..Options::default()
    };
    read_with(dump.as_bytes(), &options).map_err(|error| error.to_string())
}

#[track_caller]
pub fn assert_carries(dump: &str, frames: &[Vec<u8>]) -> Contents {
    let contents = read_bus(dump, &[]).unwrap_or_else(|error| panic!("{error}\n{dump:.600}"));
    let (guesses, notes) = (&contents.guesses, &contents.notes);
    assert!(
        contents.frames == frames && notes.is_empty() && contents.shortfalls.is_empty(),
        "{:?} {guesses:?} {notes:?}\n{dump:.600}",
        Vec::from_iter(contents.frames.iter().map(Vec::len))
    );
    contents
}

#[test]
fn every_stream_is_read_in_every_form() {
    let frames = sends(1, 2);
    for trace in [
        axis("m_axis_", &frames),
        avalon(&frames),
        litex(&frames),
        lbus(&frames),
    ] {
        for dump in trace.forms() {
            assert_carries(&dump, &frames);
        }
    }
}

#[test]
fn every_phy_interface_is_read_in_every_form() {
    let frames = sends(1, 2);
    let expected = Vec::from_iter(frames.iter().map(|frame| with_fcs(frame)));
    for trace in [xgmii(&frames, 8), xgmii(&frames, 4), gmii(&frames)] {
        for dump in trace.forms() {
            assert_carries(&dump, &expected);
        }
    }
}

#[test]
fn a_frame_that_the_phy_interface_spoils_is_reported() {
    let frames = sends(1, 2);
    let (mut error, mut unstarted, mut flagged) =
        (xgmii(&frames, 8), xgmii(&frames, 8), gmii(&frames));
    error.cycles[8] = vec![0xfe, 1];
    unstarted.cycles[1] = unstarted.cycles[0].clone();
    flagged.cycles[60][2] = 1;
    for (trace, why) in [
        (error, "an error character"),
        (unstarted, "no start character"),
        (flagged, "GMII signals an error"),
    ] {
        for dump in trace.forms() {
            let contents = read(&dump);
            assert!(contents.notes.concat().contains(why), "{contents:?}");
            assert_eq!(contents.shortfalls[0].0, Shortfall::UnusedLines);
            let whole = contents.frames.iter().rev().take(5).rev();
            assert!(whole.cloned().eq(frames[1..].iter().map(|it| with_fcs(it))));
        }
    }
}

#[test]
fn names_of_records_and_ports_belong_together() {
    let frames = sends(1, 2);
    for names in [
        "txMaster[tData] txMaster[tKeep] txMaster[tLast] txMaster[tValid] txSlave[tReady]",
        "u/tx_m2s.tdata u/tx_m2s.tkeep u/tx_m2s.tlast u/tx_m2s.tvalid u/tx_s2m.tready",
        "o_tx_tdata o_tx_tkeep o_tx_tlast o_tx_tvalid i_tx_tready",
        "io_out_bits_data io_out_bits_keep io_out_bits_last io_out_valid io_out_ready",
    ] {
        let mut trace = axis("", &frames);
        for (signal, name) in trace.signals.iter_mut().zip(names.split(' ')) {
            signal.0 = name.to_owned();
        }
        assert_carries(&trace.table(), &frames);
        assert_carries(&trace.table().to_lowercase(), &frames);
    }
}

#[test]
fn probes_without_names_are_told_by_their_values_or_by_the_user() {
    let frames = sends(1, 2);
    let mut trace = axis("", &frames).delayed(500);
    // A header waits on the idle bus.
    let end = trace
        .cycles
        .iter()
        .position(|it| it[2..] == [1; 3])
        .unwrap();
    let waiting = vec![trace.cycles[end + 1][0], 0xff, 0, 0, 1];
    trace.cycles.splice(end + 1..end + 1, vec![waiting; 300]);
    for (index, signal) in trace.signals.iter_mut().enumerate() {
        signal.0 = format!("probe{index}");
    }
    assert_carries(&trace.table(), &frames);
    let wiring = "data=probe0,keep=probe1,last=probe2,valid=probe3,ready=probe4";
    for dump in [trace.table(), trace.vcd()] {
        assert_eq!(read_bus(&dump, &[wiring]).unwrap().frames, frames);
    }
    let refusal = read_bus(&trace.vcd(), &[]).unwrap_err();
    assert!(refusal.contains("--bus data=SIGNAL"), "{refusal}");
}

#[test]
fn a_table_may_have_two_rows_a_clock() {
    let frames = sends(1, 2);
    let mut trace = avalon(&frames);
    trace.signals.push(("clk".to_owned(), 1));
    let rows = |cycle: &Vec<u128>| [1, 0].map(|clock| [&cycle[..], &[clock]].concat());
    trace.cycles = trace.cycles.iter().flat_map(rows).collect();
    assert_carries(&trace.table(), &frames);
}

#[test]
fn avalon_may_have_a_ready_latency() {
    let (frames, mut rng) = (sends(1, 2), Rng::with_seed(1));
    let mut trace = avalon(&frames);
    trace.cycles.retain(|cycle| cycle[5] == 1);
    (trace.cycles.iter_mut()).for_each(|cycle| cycle[5] = rng.bool().into());
    let guesses = assert_carries(&trace.vcd(), &frames).guesses;
    assert!(guesses[0].contains("ready latency"), "{guesses:?}");

    // It shows only once ready has been low.
    let mut unstalled = trace.cycles.clone();
    unstalled.iter_mut().for_each(|cycle| cycle[5] = 1);
    trace.cycles.splice(..0, vec![unstalled; 50].concat());
    assert_carries(&trace.vcd(), &vec![frames; 51].concat());
}

#[test]
fn packets_from_the_bth_on_may_lack_their_icrc() {
    let frames = three_writes();
    for (icrc_len, has_no_icrc) in [(0, false), (4, true)] {
        let packets = frames.iter().map(|it| it[42..it.len() - icrc_len].to_vec());
        let packets = Vec::from_iter(packets);
        let lines = String::from_iter(packets.iter().map(|it| hex::encode(it) + "\n"));
        for dump in [lines, axis("", &packets).vcd()] {
            let contents = read(&dump);
            let flags = contents.records.iter().map(|it| it.has_no_icrc);
            assert_eq!(Vec::from_iter(flags), [has_no_icrc; 3]);
            assert_eq!(contents.frames[2].len(), frames[2].len() - 42);
        }
    }
}

#[test]
fn a_wrong_choice_of_bus_is_explained() {
    let dump = axis("tx_", &sends(1, 2)).vcd();
    for (choice, why) in [
        ("rx", "no bus has `rx` in its name; there are tb.tx_tdata"),
        ("data=nothing", "no signal is named `nothing`"),
        ("data=tx_tdata,last=tx_tkeep", "`tx_tkeep` has 8 bits"),
        ("data=tx_tdata,keep=tx_tlast", "do not fit together"),
    ] {
        let refusal = read_bus(&dump, &[choice]).unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
    for (choice, why) in [
        ("tx+", "a name is missing"),
        ("valid=a", "data=SIGNAL is missing"),
        ("data=a,user=b", "`user` is not one of"),
        ("data=a,data=b", "given twice"),
    ] {
        let refusal = choice.parse::<super::BusChoice>().unwrap_err();
        assert!(refusal.contains(why), "{refusal}");
    }
}
