//! The assembler against a model that knows where every packet belongs.

use std::ops::Range;
use std::time::Duration;

use super::*;
use crate::wire::Position;

const RING: u64 = 0x10_0000;

#[derive(Clone, Debug)]
struct Sent {
    frame: usize,
    range: Range<u64>,
    position: Position,
    va: Option<u64>,
    message_len: Option<u64>,
    is_last: bool,
}

/// How a sender divides frames of `size` bytes, with packets of 256.
#[derive(Clone, Copy, Debug)]
struct Sender {
    size: u64,
    is_write: bool,
    /// A frame is one message. Otherwise each packet is.
    is_one_message: bool,
    /// A packet with 16 bytes of metadata follows the data.
    has_metadata: bool,
}

fn byte(frame: usize, offset: u64) -> u8 {
    (frame as u64 * 31 + offset) as u8 | 1
}

impl Sender {
    fn packets(self, frames: usize) -> Vec<Sent> {
        let mut all = Vec::new();
        for frame in 0..frames {
            let starts = (0..self.size).step_by(256);
            let data = starts.map(|start| start..self.size.min(start + 256));
            for range in data.chain(self.has_metadata.then_some(self.size..self.size)) {
                let is_last = range.end == self.size && range.is_empty() == self.has_metadata;
                let position = match self.is_one_message {
                    true => Position::new(range.start == 0, is_last),
                    false => Position::Only,
                };
                let slot = RING + frame as u64 % 4 * 2048;
                let len = if self.is_one_message {
                    self.size
                } else {
                    range.end - range.start
                };
                all.push(Sent {
                    frame,
                    position,
                    va: self.is_write.then_some(slot + range.start),
                    message_len: (self.is_write && position.starts()).then_some(len),
                    is_last,
                    range,
                });
            }
        }
        all
    }
}

/// Gives an assembler the packets with these indices, as UC would execute them.
/// Also returns those that were stored.
fn assemble(spec: &str, all: &[Sent], order: &[usize]) -> (Vec<Frame>, Vec<usize>, Assembler) {
    let source = Source {
        qpn: Qpn::new(0x11),
        address: [198, 18, 0, 2].into(),
        sender_qpn: None,
    };
    let first = Psn::new(0xff_fff0);
    let mut assembler = Assembler::new(source, spec.parse().unwrap(), Some(first));
    let (mut frames, mut stored) = (Vec::new(), Vec::new());
    let mut out = Outlet {
        time: Duration::ZERO,
        room: Some(1 << 20),
        frames: &mut frames,
    };
    for &index in order {
        let sent = &all[index];
        let is_refused = !sent.position.starts() && stored.last() != Some(&(index - 1));
        stored.extend((!is_refused).then_some(index));
        let piece = Piece {
            psn: first + index as u32,
            position: sent.position,
            va: sent.va.filter(|_| !is_refused),
            message_len: sent.message_len,
            data: &Vec::from_iter(sent.range.clone().map(|at| byte(sent.frame, at))),
            metadata: if sent.range.is_empty() { &[7; 16] } else { &[] },
            immediate: sent.is_last.then_some(sent.frame as u32),
            is_refused,
            gap_cause: Cause::NotReceived,
        };
        assembler.take(&piece, &mut out);
    }
    assembler.stop(&mut out);
    (frames, stored, assembler)
}

#[test]
fn every_loss_is_placed_in_its_frame() {
    let ring = "frames,size=1000,stride=2K,va=0x100000";
    let (with_slots, with_metadata) = (
        format!("{ring},slots=4"),
        format!("{ring},slots=4,metadata=16"),
    );
    // The spec, the size, WRITE, one message, metadata, and how many frames must come whole first.
    let cases = [
        (&*with_metadata, 1000, true, false, true, 0),
        (&*with_slots, 1000, true, false, false, 1),
        (&*with_slots, 1000, true, true, false, 1),
        (ring, 1000, true, false, false, 1),
        ("frames,metadata=16", 1000, true, false, true, 1),
        ("frames", 1000, true, false, false, 1),
        ("frames", 1000, false, false, false, 1),
        ("frames", 1000, true, true, false, 1),
        ("messages", 1000, true, true, false, 1),
        ("messages", 1000, false, true, false, 1),
        ("messages", 200, false, true, false, 0),
    ];
    for (spec, size, is_write, is_one_message, has_metadata, whole_first) in cases {
        let sender = Sender {
            size,
            is_write,
            is_one_message,
            has_metadata,
        };
        let all = sender.packets(40);
        for seed in 0..200 {
            let (mut rng, mut burst) = (fastrand::Rng::with_seed(seed), 0);
            let arrives = |index: &usize| {
                if burst == 0 && rng.u8(..12) == 0 {
                    burst = [1, 1, 2, rng.usize(1..50)][rng.usize(..4)];
                }
                let is_lost = burst > 0 && (whole_first..39).contains(&all[*index].frame);
                burst = burst.saturating_sub(1);
                !is_lost
            };
            let order = Vec::from_iter((0..all.len()).filter(arrives));
            let (frames, stored, assembler) = assemble(spec, &all, &order);
            let context = format!("{spec} {sender:?} seed {seed}");
            assert_eq!(
                assembler.packets_lost as usize,
                all.len() - order.len(),
                "{context}"
            );
            assert_eq!(
                frames.iter().map(|it| it.count).sum::<u64>(),
                40,
                "{context}"
            );
            for frame in &frames {
                let numbers = frame.number as usize..(frame.number + frame.count) as usize;
                let own =
                    Vec::from_iter((0..all.len()).filter(|it| numbers.contains(&all[*it].frame)));
                let state = match own.iter().filter(|it| order.contains(it)).count() {
                    0 => State::Lost,
                    count if count == own.len() => State::Whole,
                    _ => State::Damaged,
                };
                assert_eq!(frame.state, state, "{context}: {frame}");
                if state == State::Lost {
                    continue;
                }
                let mut data = vec![0; size as usize];
                let parts = own.iter().filter(|it| stored.contains(it));
                for at in parts.flat_map(|it| all[*it].range.clone()) {
                    data[at as usize] = byte(numbers.start, at);
                }
                let missing = frame.missing.iter().flat_map(Range::clone);
                let zeros = (0..size).filter(|at| data[*at as usize] == 0);
                assert!(
                    missing.eq(zeros) && frame.data == Some(data),
                    "{context}: {frame}"
                );
                let has_end = order.contains(own.last().unwrap());
                assert_eq!(
                    frame.immediate,
                    has_end.then_some(frame.number as u32),
                    "{context}"
                );
            }
        }
    }
}

const WRITES: Sender = Sender {
    size: 1000,
    is_write: true,
    is_one_message: false,
    has_metadata: false,
};

fn states(frames: &[Frame]) -> Vec<State> {
    frames.iter().map(|frame| frame.state).collect()
}

#[test]
fn a_late_packet_mends_its_frame_and_a_repeated_one_changes_nothing() {
    for spec in ["frames", "frames,size=1000,stride=2K,va=0x100000"] {
        let order = [0, 2, 1, 1, 3, 3, 4, 5, 2, 6, 7];
        let (frames, _, assembler) = assemble(spec, &WRITES.packets(2), &order);
        assert_eq!(states(&frames), [State::Whole; 2], "{spec}");
        assert_eq!((assembler.packets_lost, assembler.packets_late), (0, 3));
        let expected = Vec::from_iter((0..1000).map(|at| byte(0, at)));
        assert_eq!(frames[0].data, Some(expected));
    }
}

#[test]
fn a_frame_that_our_stop_cuts_is_not_damaged_unless_it_has_a_hole() {
    let all = WRITES.packets(2);
    for (order, last) in [
        ([0, 1, 2, 3, 4, 5], State::Partial),
        ([0, 1, 2, 3, 4, 6], State::Damaged),
    ] {
        assert_eq!(
            states(&assemble("frames", &all, &order).0),
            [State::Whole, last]
        );
    }
}

#[test]
fn a_ring_needs_no_immediates_and_shows_bytes_that_were_never_sent() {
    let mut all = WRITES.packets(4);
    all.iter_mut().for_each(|sent| sent.is_last = false);
    all.remove(9);
    let order = Vec::from_iter(0..all.len());
    let (frames, ..) = assemble("frames,size=1000,stride=2K,va=0x100000", &all, &order);
    assert_eq!(
        states(&frames),
        [State::Whole, State::Whole, State::Damaged, State::Whole]
    );
    assert_eq!(
        (frames[2].cause, &frames[2].missing[0]),
        (Some(Cause::NotSent), &(256..512))
    );
}
