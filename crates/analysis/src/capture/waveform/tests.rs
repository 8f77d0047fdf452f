//! Clocks, links and damage, in VCD files. `tests/check` has the files that simulators write.

use crate::capture::bus::tests::{Trace, assert_carries, axis, read_bus, sends};
use crate::capture::tests::{read, read_with, refusal};
use crate::capture::{Options, Reader, Shortfall};

/// The data signals of each link.
fn links(trace: &Trace, buses: &[&str]) -> Vec<String> {
    let options = Options {
        buses: buses.iter().map(|bus| bus.parse().unwrap()).collect(),
        ..Options::default()
    };
    let dump = trace.vcd();
    let reader = Reader::open(dump.as_bytes(), &options).unwrap();
    let buses = reader.buses().unwrap();
    let name = |link| buses.signals(link).join("+").replace("_tdata", "");
    (0..buses.links()).map(name).collect()
}

#[test]
fn only_the_two_directions_between_the_same_hosts_are_a_link() {
    let trace = (axis("a_", &sends(1, 2)).beside(axis("b_", &sends(3, 4))))
        .beside(axis("c_", &sends(2, 1)));
    assert_eq!(links(&trace, &[]), ["tb.a+tb.c", "tb.b"]);
    assert_eq!(links(&trace, &["a_tdata+b_tdata"]), ["tb.a+tb.b"]);
    assert_eq!(links(&trace, &["c_t"]), ["tb.c"]);
}

#[test]
fn an_unclear_link_is_left_to_the_user() {
    let trace = (axis("a_", &sends(1, 2)).beside(axis("b_", &sends(1, 2)[1..])))
        .beside(axis("c_", &sends(2, 1)));
    assert_eq!(links(&trace, &[]), ["tb.a", "tb.b", "tb.c"]);
    assert!(read(trace.vcd()).guesses.concat().contains("--bus A+B"));
}

#[test]
fn every_bus_that_is_left_out_is_named() {
    let frames = sends(1, 2);
    let mut unfinished = frames.clone();
    (unfinished.iter_mut()).for_each(|frame| *frame.last_mut().unwrap() ^= 1);
    let trace = (axis("tx_", &frames).delayed(3))
        .beside(axis("core.s_", &unfinished))
        .beside(axis("adc_", &[vec![0x11; 100]]));
    let guesses = assert_carries(&trace.vcd(), &frames).guesses;
    assert!(guesses[1].ends_with("no packet headers: tb.adc_tdata"));
    assert!(guesses[2].ends_with("(--bus chooses them): tb.core.s_tdata"));
    let inner = read_bus(&trace.vcd(), &["core"]).unwrap();
    assert_eq!(inner.frames, unfinished);
}

#[test]
fn a_stream_of_udp_payloads_beside_its_frames_is_an_inner_stage() {
    let frames = sends(1, 2);
    let mut payloads = Vec::from_iter(frames.iter().map(|frame| frame[42..].to_vec()));
    payloads.push(vec![0x33; 64]);
    let trace = axis("udp_", &payloads).beside(axis("tx_", &frames));
    let guesses = assert_carries(&trace.vcd(), &frames).guesses;
    assert!(guesses[1].ends_with("(--bus chooses them): tb.udp_tdata"));
}

#[test]
fn garbled_packets_further_in_count_only_if_they_never_come_out() {
    let outer = axis("rx_", &sends(1, 2));
    for (from, to, expected) in [(1, 2, "tb.rx"), (2, 1, "tb.rx+tb.core.a")] {
        let mut garbled = sends(from, to);
        garbled.iter_mut().for_each(|frame| frame[48] = 0x77);
        let trace = outer.clone().beside(axis("core.a_", &garbled));
        assert_eq!(links(&trace, &[]), [expected]);
    }
}

/// The dump with a clock that is a fifth as fast as its own, and one that is twice as fast.
fn with_more_clocks(dump: &str) -> String {
    let line = |line: &str| match line.strip_prefix('#') {
        Some(time) => {
            let time: u64 = time.parse().unwrap();
            let (before, slow) = (time.saturating_sub(1), time / 10 % 2);
            format!("#{before}\n0f\n#{time}\n1f\n{slow}w\n")
        }
        None => format!("{line}\n"),
    };
    let clocks = "$var reg 1 w clk $end\n$var reg 1 f clk2 $end\n$var reg 1 c eth_clock $end";
    String::from_iter(dump.lines().map(line)).replace("$var reg 1 c clk $end", clocks)
}

#[test]
fn the_clock_is_the_one_that_the_bus_follows() {
    let frames = sends(1, 2);
    let dump = axis("tx_", &frames).vcd();
    for (dump, clock) in [
        (with_more_clocks(&dump), "tb.eth_clock"),
        (dump.replace(" clk ", " tick "), "tb.tick"),
    ] {
        let guesses = assert_carries(&dump, &frames).guesses;
        assert!(guesses[0].ends_with(clock), "{guesses:?}");
    }
}

#[test]
fn a_bus_without_its_clock_is_refused_until_that_is_named() {
    let frames = sends(1, 2);
    let dump = with_more_clocks(&axis("tx_", &frames).vcd());
    let dump = dump.replace("eth_clock", "tick").replace("clk2", "tock");
    assert!(refusal(&dump).contains("no clock was found for tb.tx_tdata"));
    let options = Options {
        clock: Some("tick".to_owned()),
        ..Options::default()
    };
    assert_eq!(read_with(dump.as_bytes(), &options).unwrap().frames, frames);
}

#[test]
fn a_harness_may_set_its_inputs_together_with_the_clock() {
    let frames = sends(1, 2);
    let in_harness = |trace: &Trace| trace.vcd().replace("module tb", "module TOP");
    for (prefix, inputs) in [("tx_", 4..5), ("rx_", 0..4)] {
        let mut trace = axis(prefix, &frames);
        trace.cycles.push(vec![0; 5]);
        for at in (0..trace.cycles.len()).rev() {
            for input in inputs.clone() {
                let earlier = at.checked_sub(1).map_or(0, |at| trace.cycles[at][input]);
                trace.cycles[at][input] = earlier;
            }
        }
        let guesses = assert_carries(&in_harness(&trace), &frames).guesses;
        assert!(guesses[0].contains("with the clock"), "{guesses:?}");
        // A core that answers to ready a cycle late is at fault.
        let output = in_harness(&trace).replace("rx_", "tx_");
        let is_excused = read_bus(&output, &[]).is_ok_and(|it| it.frames == frames);
        assert_eq!(is_excused, prefix == "tx_");
    }
}

#[test]
fn an_unknown_handshake_is_reported_with_its_time() {
    let frames = sends(1, 2);
    let dump = axis("tx_", &frames).vcd();
    let contents = read(dump.replace("#82\n", "#82\nbx s3\nbx s4\n#83\n"));
    assert_eq!(contents.shortfalls[0].0, Shortfall::UnusedLines);
    let note = &contents.notes[0];
    assert!(note.contains("84 ns") && note.contains("X or Z"), "{note}");
    assert_eq!(contents.frames.last(), frames.last());
}

#[test]
fn a_pause_in_the_dump_cuts_only_the_packet_under_way() {
    let frames = sends(1, 2);
    let dump = axis("tx_", &frames).vcd();
    let contents = read(dump.replace("#82\n", "#81\n$dumpoff\nxc\n$end\n#82\n$dumpon\n$end\n"));
    assert!(
        contents.notes.concat().contains("ends inside"),
        "{contents:?}"
    );
    assert_eq!(contents.frames.last(), frames.last());
}

#[test]
fn a_damaged_file_is_read_up_to_the_damage() {
    let frames = sends(1, 2);
    let dump = axis("tx_", &frames).vcd();
    let middle = dump.find("#160\n").unwrap();
    let (head, tail) = dump.split_at(middle);
    for damaged in [
        format!("{head}#160\nb0101"),
        format!("{head}#8\n{tail}"),
        format!("{head}what is this\n{tail}"),
    ] {
        let contents = read(&damaged);
        assert_eq!(contents.frames[..2], frames[..2]);
        assert_eq!(contents.shortfalls[0], (Shortfall::CutFile, 1));
    }
    for len in (0..dump.len()).step_by(97) {
        if let Ok(contents) = read_bus(&dump[..len], &[]) {
            let whole = &contents.frames[..contents.frames.len().saturating_sub(1)];
            assert!(frames.starts_with(whole), "cut at {len}");
        }
    }
}

#[test]
fn packets_that_come_after_other_data_are_found() {
    let frames = sends(1, 2);
    let noise = vec![vec![0x11; 800]; 30];
    let contents = read(axis("tx_", &[noise, frames.clone()].concat()).vcd());
    assert!(contents.frames.ends_with(&frames));
    assert_eq!(contents.shortfalls[0].0, Shortfall::UnusedLines);
}

#[test]
fn times_count_only_with_a_real_clock() {
    let frames = sends(1, 2);
    let dump = axis("tx_", &frames).vcd();
    assert!(assert_carries(&dump, &frames).records[0].time.is_some());
    let contents = assert_carries(&dump.replace("1ns", "1s"), &frames);
    assert_eq!(contents.records[0].time, None);
    assert!(contents.guesses[1].contains("no timeout or wait is judged"));
}
