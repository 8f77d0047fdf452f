//! XGMII and GMII, which carry frames with their preambles, and mark the gaps between them.

use super::decode::Moment;
use crate::capture::packets::{Event, Keep, Row};

const IDLE: u8 = 0x07;
const START: u8 = 0xfb;
const TERMINATE: u8 = 0xfd;
const ERROR: u8 = 0xfe;
/// Three lanes of data follow it, which report a link fault.
const SEQUENCE: u8 = 0x9c;
const LOW_POWER_IDLE: u8 = 0x06;
/// XGMII's control characters (IEEE 802.3, clause 46).
pub const CHARACTERS: [u8; 6] = [IDLE, START, TERMINATE, ERROR, SEQUENCE, LOW_POWER_IDLE];

const PREAMBLE: u8 = 0x55;
const START_OF_FRAME: u8 = 0xd5;

/// Where the bus is in a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phy {
    #[default]
    Idle,
    Preamble,
    Frame,
    /// The rest of this frame is not used.
    Lost,
}

impl Phy {
    pub fn is_idle(self) -> bool {
        self == Self::Idle
    }

    pub fn lose_frame(&mut self) {
        if !self.is_idle() {
            *self = Self::Lost;
        }
    }

    /// A frame may start in any lane.
    pub fn xgmii(&mut self, word: &Row, moment: Moment, events: &mut Vec<Event>) {
        let is_control = |lane: usize| matches!(&word.keep, Some(Keep::Mask(bits)) if bits[lane]);
        let mut sequence_end = 0;
        for (lane, byte) in lanes(word).enumerate() {
            match (is_control(lane), byte.unwrap_or(0), *self) {
                (false, ..) if lane < sequence_end => {}
                // Before its reset a bus holds zeros.
                (false, 0, Self::Idle) => {}
                (false, _, Self::Idle) => self.fail(
                    "XGMII has data with no start character before it",
                    moment,
                    events,
                ),
                (false, ..) => self.take(byte, moment, events),
                (true, ERROR, Self::Preamble | Self::Frame) => {
                    self.fail("XGMII has an error character in this frame", moment, events);
                }
                (true, ERROR, _) => {}
                (true, character, state) => {
                    if character != TERMINATE && state == Self::Frame {
                        self.fail(
                            "a frame on XGMII ends here with no terminate character",
                            moment,
                            events,
                        );
                    }
                    self.end(moment, events);
                    match character {
                        START => *self = Self::Preamble,
                        SEQUENCE => sequence_end = lane + 4,
                        _ => {}
                    }
                }
            }
        }
    }

    /// Takes a cycle in which the enable is high.
    pub fn gmii(&mut self, word: &Row, is_error: bool, moment: Moment, events: &mut Vec<Event>) {
        if self.is_idle() {
            *self = Self::Preamble;
        }
        if is_error && *self != Self::Lost {
            return self.fail("GMII signals an error in this frame", moment, events);
        }
        lanes(word).for_each(|byte| self.take(byte, moment, events));
    }

    pub fn end(&mut self, moment: Moment, events: &mut Vec<Event>) {
        if matches!(std::mem::take(self), Self::Frame | Self::Lost) {
            open_row(moment, events).last = true;
        }
    }

    fn fail(&mut self, why: &str, moment: Moment, events: &mut Vec<Event>) {
        events.push(Event::unused(moment.line, why));
        *self = Self::Lost;
    }

    /// A PHY may shorten the preamble, and a testbench may leave it out.
    fn take(&mut self, byte: Option<u8>, moment: Moment, events: &mut Vec<Event>) {
        match (*self, byte) {
            (Self::Preamble, Some(PREAMBLE)) => {}
            (Self::Preamble, Some(START_OF_FRAME)) => *self = Self::Frame,
            (Self::Lost, _) => {
                let line = moment.line;
                if !matches!(events.last(), Some(Event::Loss { line: last, .. }) if *last == line) {
                    events.push(Event::Loss {
                        line,
                        why: String::new(),
                    });
                }
            }
            _ => {
                let row = open_row(moment, events);
                row.unknown
                    .extend(byte.is_none().then_some(row.bytes.len()));
                row.bytes.push(byte.unwrap_or(0));
                row.keep = Some(Keep::Count(row.bytes.len()));
                *self = Self::Frame;
            }
        }
    }
}

/// From lane 0 up; `None` for a byte that is X or Z.
fn lanes(word: &Row) -> impl Iterator<Item = Option<u8>> {
    let bytes = word.bytes.iter().enumerate().rev();
    bytes.map(|(index, &byte)| (!word.unknown.contains(&index)).then_some(byte))
}

/// The row that takes the next byte of this cycle.
fn open_row(moment: Moment, events: &mut Vec<Event>) -> &mut Row {
    let Moment { line, time, stream } = moment;
    if !matches!(events.last(), Some(Event::Row(row)) if row.line == line && !row.last) {
        events.push(Event::Row(Row {
            line,
            time,
            stream,
            group: 1,
            ..Row::default()
        }));
    }
    match events.last_mut() {
        Some(Event::Row(row)) => row,
        _ => unreachable!("the last event is a row"),
    }
}
