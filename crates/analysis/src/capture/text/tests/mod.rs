mod coverage;
mod generated;

use generated::{BUS_STYLES, words};

use std::process::Command;

use fastrand::Rng;

use super::decode_text;
use crate::capture::tests::{form, output_of, read, read_with, refusal, three_writes};
use crate::capture::{Format, LaneOrder, Options};
use crate::wire::{Envelope, Start};
use softroce_testing::seeded;

fn text(name: &str) -> String {
    decode_text(&form(name))
}

/// SENDs over IPv4 or IPv6, half of the time with a bad ICRC and a bad IP checksum.
fn random_frames(rng: &mut Rng, start: Start) -> Vec<Vec<u8>> {
    let (source, destination) = if rng.bool() {
        ("10.0.0.1", "10.0.0.2")
    } else {
        ("fd00::1", "fd00::2")
    };
    let envelope = Envelope::between(source.parse().unwrap(), destination.parse().unwrap());
    // Some payloads make an ASCII column that looks like hex.
    let alphabet = [(0..=255).collect(), b"abcdef0123 ".to_vec()][rng.usize(..2)].clone();
    let broken = rng.bool();
    let frame = |_| {
        let mut packet = vec![4, 0x40, 0xff, 0xff, 0, 0, 0, 0x11, 0x80, 0, 0, rng.u8(..)];
        packet.extend((0..4 * rng.usize(1..40)).map(|_| *rng.choice(&alphabet).unwrap()));
        let mut frame = envelope.frame(&packet);
        if broken {
            let last = frame.len() - 1;
            (frame[24], frame[last]) = (!frame[24], !frame[last]);
        }
        frame.split_off(if start == Start::Ip { 14 } else { 0 })
    };
    (0..3).map(frame).collect()
}

pub struct Beat {
    time: usize,
    data: String,
    keep: String,
    last: u8,
    valid: u8,
    ready: u8,
}

/// With `stalls`, some beats are preceded by a sample in which valid or ready is low.
fn beats(
    rng: &mut Rng,
    frames: &[Vec<u8>],
    lanes: usize,
    order: LaneOrder,
    stalls: bool,
) -> Vec<Beat> {
    let mut beats = Vec::new();
    for frame in frames {
        for (index, chunk) in frame.chunks(lanes).enumerate() {
            let mut word = chunk.to_vec();
            word.resize(lanes, 0);
            if order == LaneOrder::FirstByteRight {
                word.reverse();
            }
            let keep = format!(
                "{:01$x}",
                u128::MAX >> (128 - chunk.len()),
                lanes.div_ceil(4)
            );
            let last = u8::from((index + 1) * lanes >= frame.len());
            let stall =
                (stalls && rng.u8(..3) == 0).then(|| if rng.bool() { (0, 1) } else { (1, 0) });
            for (valid, ready) in stall.into_iter().chain([(1, 1)]) {
                let time = 1000 + 4 * beats.len();
                beats.push(Beat {
                    time,
                    data: hex::encode(&word),
                    keep: keep.clone(),
                    last,
                    valid,
                    ready,
                });
            }
        }
    }
    beats
}

fn assert_reads_back(dump: &str, frames: &[Vec<u8>], start: Start) {
    let contents = read_with(dump.as_bytes(), &Options::default())
        .unwrap_or_else(|error| panic!("{error}\n{dump}"));
    let hex = |frames: &[Vec<u8>]| frames.iter().map(hex::encode).collect::<Vec<_>>();
    assert_eq!(
        hex(&contents.frames),
        hex(frames),
        "{:?} {:?}\n{dump}",
        contents.guesses,
        contents.notes
    );
    assert_eq!(
        (contents.records[0].start, &contents.notes[..]),
        (start, &[][..]),
        "{dump}"
    );
}

#[softroce_testing::needs(dump_programs)]
#[test]
fn what_the_dump_programs_print_is_read_back() {
    let mut frames = three_writes();
    // Enough zeros for a `*`.
    frames.push(Envelope::between([10, 0, 0, 1].into(), [10, 0, 0, 2].into()).frame(&[0; 128]));
    let file = tempfile::NamedTempFile::new().unwrap();
    for command in [
        "xxd",
        "xxd -e",
        "xxd -p",
        "xxd -i",
        "hexdump",
        "hexdump -C",
        "od",
        "od -Ax -tx1z",
        "od -Ad -tx4",
    ] {
        let dump = |frame: &Vec<u8>| {
            std::fs::write(file.path(), frame).unwrap();
            let mut words = command.split(' ');
            output_of(
                Command::new(words.next()?)
                    .args(words)
                    .stdin(file.reopen().unwrap()),
            )
        };
        if let Some(dump) = frames.iter().map(dump).collect::<Option<String>>() {
            assert_reads_back(&dump, &frames, Start::Ethernet);
        }
    }
}

#[test]
fn text_is_read_as_people_save_it() {
    for name in [
        "ila.csv",
        "tcpdump-xx.txt",
        "axis-first-byte-right.txt",
        "hex-lines.txt",
    ] {
        let plain = text(name);
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
            text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
        };
        for saved in [
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
            plain.replace('\n', "\r").to_uppercase().into_bytes(),
            format!(
                "Board 2, run 17\n\n{}",
                plain.replace('\n', "\n\n").replace(',', ";")
            )
            .into_bytes(),
            plain
                .replace('\n', "\x1b[0m\n\r")
                .replace(' ', "\u{a0}")
                .into_bytes(),
            utf16(&format!("\u{feff}{plain}"), u16::to_le_bytes),
            utf16(&format!("\u{feff}{plain}"), u16::to_be_bytes),
        ] {
            let contents = read(&saved);
            assert_eq!(
                (contents.frames, contents.notes),
                (three_writes(), vec![]),
                "{}",
                decode_text(&saved)
            );
        }
    }
    assert_eq!(decode_text(b"\xff\xfea\0\r\0\n\0\xb5\0"), "a\nµ");
}

fn with_line(name: &str, number: usize, change: impl Fn(&str) -> String) -> String {
    let lines = text(name);
    let line = |(line, at): (&str, usize)| if at == number { change(line) } else { line.to_owned() } + "\n";
    lines.lines().zip(1..).map(line).collect()
}

#[test]
fn a_lost_line_is_reported_and_cuts_only_its_packet() {
    let whole = three_writes();
    for (dump, noted, len) in [
        (with_line("wireshark-hex.txt", 4, |_| String::new()), 5, 48),
        (
            with_line("wireshark-hex.txt", 4, |line| line.replace("7f", "7g")),
            4,
            48,
        ),
        (
            with_line("axis-first-byte-right.txt", 7, |line| {
                line.replace('B', "G")
            }),
            7,
            48,
        ),
        (
            with_line("axis-first-byte-right.txt", 12, |line| {
                line.replace("85", "8?")
            }),
            12,
            88,
        ),
        (
            with_line("ila.csv", 11, |_| "8,8,0,1.0080E+10,ff,0,1,1".to_owned()),
            11,
            48,
        ),
    ] {
        let contents = read(&dump);
        assert_eq!(
            contents.frames,
            [&whole[0][..len], &whole[1], &whole[2]],
            "{dump}"
        );
        assert_eq!(contents.records[0].original_len, 90);
        assert!(
            contents.notes[0].starts_with(&format!("line {noted}: ")),
            "{:?}",
            contents.notes
        );
    }
    let odd = read(with_line("hex-lines.txt", 2, |line| line[1..].to_owned()));
    assert_eq!((odd.frames.len(), odd.records[1].line), (2, Some(3)));
    assert!(odd.notes[0].starts_with("line 2: not used"));
}

#[test]
fn a_wrong_length_field_is_left_for_the_diagnosis() {
    for length in [[0x4c, 0], [0, 0x48], [0, 0x5a], [0, 0]] {
        let mut frames = three_writes();
        frames
            .iter_mut()
            .for_each(|frame| frame[16..18].copy_from_slice(&length));
        for width in [8, 16, 90] {
            let rows = frames.iter().flat_map(|frame| frame.chunks(width));
            assert_reads_back(
                &rows
                    .map(|row| words(row, 1, "", " ") + "\n")
                    .collect::<String>(),
                &frames,
                Start::Ethernet,
            );
        }
    }
}

#[test]
fn tkeep_is_believed_over_a_length_that_is_too_large() {
    let mut frames = three_writes();
    frames.iter_mut().for_each(|frame| frame[17] += 4);
    for (header, stalls, print) in [BUS_STYLES[0], BUS_STYLES[4]] {
        let lines = beats(&mut seeded(), &frames, 8, LaneOrder::FirstByteRight, stalls);
        let dump: String = lines.iter().map(|beat| print(beat) + "\n").collect();
        assert_reads_back(&(header.to_owned() + &dump), &frames, Start::Ethernet);
    }
}

#[test]
fn control_signals_may_be_packed_into_the_word() {
    let frames = three_writes();
    for lanes in [8, 64] {
        let lines = beats(
            &mut seeded(),
            &frames,
            lanes,
            LaneOrder::FirstByteRight,
            false,
        );
        let dump: String = lines
            .iter()
            .map(|b| format!("{}{}{}\n", b.last, b.keep, b.data))
            .collect();
        assert_reads_back(&dump, &frames, Start::Ethernet);
    }
}

#[test]
fn an_ila_window_may_begin_and_end_inside_a_packet() {
    let csv = text("ila.csv");
    let lines: Vec<_> = csv.lines().collect();
    let contents = read([&lines[..2], &lines[7..41]].concat().join("\n"));
    assert_eq!(
        contents.frames,
        [&three_writes()[1], &three_writes()[2][..56]]
    );
    assert_eq!(
        (contents.records[0].line, contents.records[1].original_len),
        (Some(13), 90)
    );
    assert_eq!(
        contents.notes,
        [
            "line 3: not used: the 58 bytes from here to line 12 do not begin with the Ethernet header",
            "line 28: only 56 of this packet's 90 bytes are read: the dump ends inside it",
        ]
    );
}

#[test]
fn an_ila_may_probe_several_buses_in_any_radix_after_a_long_idle() {
    let frames = three_writes();
    let mut csv = "Sample in Buffer,u/tx_tdata[31:0],u/tx_tdata_1[63:32],u/tx_tkeep[7:0],u/tx_tlast,u/tx_tvalid,u/rx_tdata[63:0],u/rx_tlast,u/rx_tvalid,u/s_wdata[31:0],u/s_wvalid\n\
        Radix - UNSIGNED,SIGNED,UNSIGNED,BINARY,HEX,HEX,HEX,HEX,HEX,HEX,HEX\n".to_owned();
    csv += &"0,0,0,00000000,0,0,1802010000001802,0,0,0,0\n".repeat(2000);
    for beat in beats(&mut seeded(), &frames, 8, LaneOrder::FirstByteRight, false) {
        let [word, keep] =
            [&beat.data, &beat.keep].map(|digits| u64::from_str_radix(digits, 16).unwrap());
        let Beat {
            time, data, last, ..
        } = beat;
        csv += &format!(
            "{time},{},{},{keep:08b},{last},1,{data},{last},1,{time:08x},1\n",
            word as i32,
            word >> 32
        );
    }
    let contents = read(csv);
    assert_eq!(contents.frames, [&frames[..], &frames].concat());
    assert_eq!(
        (contents.records[3].interface, contents.notes.len()),
        (1, 0)
    );
    assert_eq!(
        contents.guesses.last().unwrap(),
        "left out, with no packet headers: u/s_wdata"
    );
}

#[test]
fn guesses_are_told_and_options_override_them() {
    let dump = form("axis-first-byte-right.txt");
    assert_eq!(
        read(&dump).guesses,
        [
            "read as a 64-bit bus: tdata in column 1, tkeep in column 3, tlast in column 2",
            "each line has its first byte on the right (--first-byte overrides this)",
            "packets begin with the Ethernet header (--starts-at overrides this)",
        ]
    );
    let options = Options {
        format: Some(Format::Axis),
        start: Some(Start::Bth),
        lane_order: Some(LaneOrder::FirstByteLeft),
        bus_bytes: Some(8),
        ..Options::default()
    };
    let forced = read_with(&dump, &options).unwrap();
    assert_eq!(
        (&forced.frames[0][..3], forced.records[0].start),
        (&[0x18, 2, 1][..], Start::Bth)
    );

    let frame = &three_writes()[0][14..];
    let swapped: Vec<_> = frame
        .chunks(4)
        .flat_map(|word| word.iter().rev().copied())
        .collect();
    let options = Options {
        bus_bytes: Some(4),
        ..Options::default()
    };
    assert_eq!(
        read_with(hex::encode(swapped).as_bytes(), &options)
            .unwrap()
            .frames,
        [frame]
    );
}

#[test]
fn a_dump_longer_than_the_sample_is_streamed() {
    let rows: String = three_writes()
        .concat()
        .repeat(1100)
        .chunks(30)
        .map(|row| hex::encode(row) + "\n")
        .collect();
    let contents = read(rows);
    assert_eq!(
        (contents.frames.len(), contents.records[3299].line),
        (3300, Some(9898))
    );
    assert!(
        contents
            .frames
            .chunks(3)
            .all(|frames| frames == three_writes())
    );
}

#[test]
fn text_without_packets_is_refused_with_the_reason() {
    for (input, expected) in [
        (
            "IP 10.0.0.1.49443 > 10.0.0.2.4791: UDP\n".to_owned(),
            "tcpdump prints them with -xx",
        ),
        (
            "\n".to_owned() + &"ab".repeat(40),
            "line 2: the hex from here on",
        ),
        (hex::encode(form("plain.pcap")), "a dump of a capture file"),
        (
            text("ila.csv").replace(",1\n", ",0\n"),
            "no sample is both valid and ready",
        ),
        (
            "0".repeat(3 << 20),
            "line 1: the line is longer than the limit",
        ),
    ] {
        let message = refusal(input);
        assert!(message.contains(expected), "{message}");
    }
}
