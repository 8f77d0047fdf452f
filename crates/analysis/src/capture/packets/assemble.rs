//! Puts rows in wire order and cuts them into packets.

use std::collections::VecDeque;
use std::time::Duration;

use super::MAX_ROWS_PACKET_LEN;
use super::layout::{Layout, Lead};
use super::row::{Event, Framing, Row};
use super::score::{self, CONVINCING, FCS_LEN, MIN_ETHERNET_LEN, PLAUSIBLE};
use super::unknown::UnknownSpots;
use crate::capture::remarks::Remarks;
use crate::capture::{Error, Place, Record, UnknownByte, hidden};
use crate::wire::{Bth, Icrc, ROCE_PORT, Start, icrc};

#[derive(Debug, Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    pub original_len: usize,
    pub line: u64,
    pub time: Option<Duration>,
    pub stream: usize,
    /// The offset and the line of its first byte that is X or Z.
    pub unknown: Option<(usize, u64)>,
}

impl Packet {
    pub fn record(&mut self, layout: Layout) -> Record<'_> {
        Record {
            line: Some(self.line),
            time: self.time,
            interface: self.stream as u32,
            has_no_icrc: layout.lacks_icrc,
            unknown: self.unknown.map(|(offset, line)| UnknownByte {
                offset,
                place: Place::Line(line),
            }),
            ..layout.lead.open(&mut self.bytes, self.original_len)
        }
    }
}

/// Where a row begins among a stream's bytes.
#[derive(Clone, Copy, Debug)]
struct Mark {
    at: usize,
    line: u64,
    time: Option<Duration>,
    after_pause: bool,
    after_loss: bool,
    may_be_padded: bool,
}

/// The bytes of one bus that are not yet packets.
#[derive(Debug, Default)]
struct Stream {
    bytes: Vec<u8>,
    marks: Vec<Mark>,
    unknown: UnknownSpots,
    paused: bool,
    lost: bool,
    /// A packet has begun since the recording did, so the next is not the tail of an earlier one.
    in_step: bool,
}

/// Why the bytes of a stream are cut into packets now.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stop {
    PacketEnd,
    RecordingEnd,
    /// More will come, and only packets that are sure to be whole are taken.
    BufferFull,
}

#[derive(Debug)]
pub struct Assembler {
    pub layout: Layout,
    framing: Framing,
    streams: Vec<Stream>,
    packets: VecDeque<Packet>,
    /// The last packet was as long as its header said.
    last_was_whole: bool,
}

impl Assembler {
    pub fn new(layout: Layout, framing: Framing) -> Self {
        Self {
            layout,
            framing,
            streams: Vec::new(),
            packets: VecDeque::new(),
            last_was_whole: false,
        }
    }

    pub fn pop(&mut self) -> Option<Packet> {
        self.packets.pop_front()
    }

    pub fn take(&mut self, event: &Event, remarks: &mut Remarks) -> Result<(), Error> {
        match event {
            Event::Row(row) => return self.take_row(row, remarks),
            Event::Pause => self
                .streams
                .iter_mut()
                .for_each(|stream| stream.paused = true),
            Event::Trim(len) => self.streams.iter_mut().for_each(|stream| {
                let last_row = stream.marks.last().map_or(0, |mark| mark.at + 1);
                stream
                    .bytes
                    .truncate(stream.bytes.len().saturating_sub(*len).max(last_row));
                stream.unknown.keep(0..stream.bytes.len());
            }),
            Event::Interruption => self.finish(remarks),
            Event::Loss { line, why } => {
                if !why.is_empty() {
                    remarks.note(remarks.place(*line), why);
                }
                remarks.unused_line(*line);
                self.streams
                    .iter_mut()
                    .for_each(|stream| stream.lost = true);
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, remarks: &mut Remarks) {
        let before = self.packets.len();
        for bus in 0..self.streams.len() {
            self.cut(bus, Stop::RecordingEnd, remarks);
            self.streams[bus].in_step = false;
        }
        self.packets.make_contiguous()[before..].sort_by_key(|packet| packet.line);
    }

    fn take_row(&mut self, row: &Row, remarks: &mut Remarks) -> Result<(), Error> {
        if self.streams.len() <= row.stream {
            self.streams.resize_with(row.stream + 1, Stream::default);
        }
        if row.first {
            self.cut(row.stream, Stop::PacketEnd, remarks);
        }
        self.streams[row.stream].push(row, self.layout, self.framing);
        if row.last {
            self.cut(row.stream, Stop::PacketEnd, remarks);
        } else if self.streams[row.stream].bytes.len() > 2 * MAX_ROWS_PACKET_LEN {
            self.cut(row.stream, Stop::BufferFull, remarks);
        }
        let stream = &self.streams[row.stream];
        if stream.bytes.len() > 2 * MAX_ROWS_PACKET_LEN {
            let cause = format!(
                "the packet that begins here has no end within the limit of {} bytes",
                2 * MAX_ROWS_PACKET_LEN
            );
            return Err(remarks.place(stream.marks[0].line).error(cause));
        }
        Ok(())
    }

    fn cut(&mut self, bus: usize, stop: Stop, remarks: &mut Remarks) {
        let mut stream = std::mem::take(&mut self.streams[bus]);
        let reserve = if stop == Stop::BufferFull {
            MAX_ROWS_PACKET_LEN
        } else {
            0
        };
        let mut begin = 0;
        while stream.bytes.len() - begin > reserve {
            let len = match self.packet_len(stream.from(begin)) {
                Some(len) => len,
                None if stop == Stop::BufferFull => break,
                None => stream.bytes.len() - begin,
            };
            let is_last = begin + len == stream.bytes.len();
            let ending = Ending {
                lost: if is_last {
                    stream.lost
                } else {
                    stream.from(begin + len).marks[0].after_loss
                },
                recording: is_last && stop == Stop::RecordingEnd,
            };
            let piece = stream.from(begin).first(len);
            if self.is_fragment(piece, stream.in_step, ending) {
                piece.leave_unused(0, remarks);
                let (first, last) = (piece.marks[0].line, piece.marks[piece.marks.len() - 1].line);
                let last = remarks.place(last);
                remarks.note(
                    remarks.place(first),
                    format_args!(
                        "not used: the {len} bytes from here to {last} do not begin with {}",
                        self.layout.lead.name()
                    ),
                );
            } else {
                let packet = self.packet(piece, ending, remarks);
                self.packets.push_back(Packet {
                    stream: bus,
                    ..packet
                });
            }
            stream.in_step = true;
            begin += len;
        }
        stream.forget(begin);
        self.streams[bus] = stream;
    }

    /// The length of the first packet, if another follows it.
    fn packet_len(&self, piece: Piece<'_>) -> Option<usize> {
        let (bytes, lead) = (piece.bytes, self.layout.lead);
        let score_at = |at: usize| bytes.get(at..).map_or(0, |rest| score::headers(rest, lead));
        if self.framing == Framing::Signal {
            // The line with tlast may be the one that was lost.
            return piece
                .rows()
                .find(|&(at, mark)| mark.after_loss && score_at(at) >= CONVINCING)
                .map(|(at, _)| at);
        }
        let claimed = lead.claimed_len(bytes).filter(|_| score_at(0) >= PLAUSIBLE);
        let in_mid_row = claimed.and_then(|claimed| {
            let padded = claimed.max(lead.skip().0 + MIN_ETHERNET_LEN);
            // Idle characters fill the gap before a preamble, which may begin in any lane.
            let gap = if lead == Lead::Preamble {
                claimed..bytes.len()
            } else {
                0..0
            };
            [claimed, claimed + FCS_LEN, padded, padded + FCS_LEN]
                .into_iter()
                .chain(gap)
                .find(|&at| at >= Bth::LEN && score_at(at) >= CONVINCING)
        });
        if self.framing == Framing::Offsets {
            return in_mid_row.filter(|_| !piece.rows().any(|(_, mark)| mark.after_loss));
        }
        // A packet may carry another's headers, so they count only if its own length is in doubt.
        let is_sound = claimed.is_some_and(|claimed| claimed <= bytes.len())
            && score::icrc(bytes, lead).is_none_or(|icrc| icrc == Icrc::Good);
        let mut rows = piece
            .rows()
            .take_while(|&(at, _)| in_mid_row.is_none_or(|end| at < end));
        let next = rows.find(|&(at, mark)| match claimed {
            Some(claimed) if at < claimed && mark.after_pause => {
                score_at(at) >= if is_sound { CONVINCING } else { PLAUSIBLE + 1 }
            }
            Some(claimed) if at < claimed => {
                (!is_sound || mark.after_loss) && score_at(at) >= CONVINCING
            }
            _ if mark.after_pause => true,
            Some(_) => score_at(at) >= PLAUSIBLE,
            None => {
                score_at(at)
                    >= if lead == Lead::Header(Start::Bth) {
                        PLAUSIBLE
                    } else {
                        CONVINCING
                    }
            }
        });
        next.map(|(at, _)| at).or(in_mid_row)
    }

    /// Whether the bytes are a stray number, or part of a packet whose beginning is missing.
    fn is_fragment(&self, piece: Piece<'_>, in_step: bool, ending: Ending) -> bool {
        let is_suspect = piece.marks[0].after_loss
            || (!in_step && !ending.recording && self.layout.lead != Lead::Header(Start::Bth));
        piece.bytes.len() < Bth::LEN
            || (is_suspect && score::headers(piece.bytes, self.layout.lead) < PLAUSIBLE)
    }

    fn packet(&mut self, piece: Piece<'_>, ending: Ending, remarks: &mut Remarks) -> Packet {
        let (mut bytes, first) = (piece.bytes, piece.marks[0]);
        let claimed = self.layout.lead.claimed_len(bytes).unwrap_or(0);
        let mut original_len = bytes.len();
        if bytes.len() >= claimed {
            let lead = self.layout.lead;
            let hides_nothing = |frame: &&[u8]| {
                !hidden::is_in_trailer(&piece.bytes[frame.len()..], false, ROCE_PORT)
            };
            bytes = (lead.up_to_fcs(bytes, claimed).filter(hides_nothing))
                .unwrap_or_else(|| piece.without_padding(claimed));
            original_len = bytes.len();
        } else if let Some((len, why)) = self.why_short(piece, ending) {
            (bytes, original_len) = (&bytes[..len], claimed);
            piece.leave_unused(len, remarks);
            remarks.note(
                remarks.place(first.line),
                format_args!("only {len} of this packet's {claimed} bytes are read: {why}"),
            );
        }
        if claimed == 0 && ending.recording && self.framing == Framing::Signal {
            original_len += 1;
            remarks.note(
                remarks.place(first.line),
                "the dump ends inside this packet",
            );
        }
        self.last_was_whole = claimed > 0 && piece.bytes.len() >= claimed;
        let range = piece.begin..piece.begin + bytes.len();
        let unknown = piece.unknown.first_in(range, original_len < claimed);
        let mut bytes = bytes.to_vec();
        if self.layout.lacks_icrc && bytes.len() == original_len {
            original_len += icrc::LEN;
            bytes.resize(original_len, 0);
        }
        Packet {
            bytes,
            original_len,
            line: first.line,
            time: first.time,
            stream: 0,
            unknown,
        }
    }

    /// For a packet that is shorter than its header says: how much of it is sound and why, if the
    /// dump is to blame and not the sender.
    fn why_short(&self, piece: Piece<'_>, ending: Ending) -> Option<(usize, &'static str)> {
        let len = piece.bytes.len();
        let hole = piece
            .rows()
            .find(|(_, mark)| mark.after_loss)
            .map(|(at, _)| at);
        if let Some(at) = hole.or(ending.lost.then_some(len)) {
            return Some((at, "a line of it is missing or not used"));
        }
        if ending.recording && (self.framing == Framing::Signal || self.last_was_whole) {
            return Some((len, "the dump ends inside it"));
        }
        // A whole RoCE frame is 2 more than a multiple of 4 long, and snap lengths are round.
        let on_wire = if self.layout.lead == Lead::Header(Start::Ip) {
            len + 14
        } else {
            len
        };
        let is_round = on_wire.is_multiple_of(16)
            || on_wire.is_multiple_of(20)
            || (len >= 64 && len.is_power_of_two());
        (self.framing != Framing::Signal && is_round)
            .then_some((len, "the dump seems to print only the beginning"))
    }
}

/// What came right after a packet's last row.
#[derive(Clone, Copy)]
struct Ending {
    lost: bool,
    recording: bool,
}

impl Stream {
    fn push(&mut self, row: &Row, layout: Layout, framing: Framing) {
        let at = self.bytes.len();
        if !layout.append_whole(row, &mut self.bytes) {
            self.append_part(row, layout, framing);
        }
        if self.bytes.len() == at {
            return;
        }
        self.marks.push(Mark {
            at,
            line: row.line,
            time: row.time,
            after_pause: self.paused,
            after_loss: self.lost,
            may_be_padded: row.may_be_padded,
        });
        (self.paused, self.lost) = (self.bytes.len() - at < row.bytes.len(), false);
    }

    fn append_part(&mut self, row: &Row, layout: Layout, framing: Framing) {
        let at = self.bytes.len();
        let mut bytes: Vec<_> = layout.bytes(row).collect();
        // Without tkeep, unknown lanes at the end of a word are the ones that were not driven.
        let (kept, may_end) = (bytes.len(), row.last || framing != Framing::Signal);
        while may_end && row.keep.is_none() && bytes.last() == Some(&None) {
            bytes.pop();
        }
        // Two packets may share a row, so each run counts.
        for index in (0..bytes.len())
            .filter(|&it| bytes[it].is_none() && (it == 0 || bytes[it - 1].is_some()))
        {
            self.unknown.add(at + index, row.line, false);
        }
        if bytes.len() < kept {
            self.unknown.add(at + bytes.len(), row.line, true);
        }
        self.bytes
            .extend(bytes.iter().map(|byte| byte.unwrap_or(0)));
    }

    fn row_of(&self, at: usize) -> usize {
        self.marks
            .partition_point(|mark| mark.at <= at)
            .saturating_sub(1)
    }

    fn from(&self, begin: usize) -> Piece<'_> {
        Piece {
            bytes: &self.bytes[begin..],
            marks: &self.marks[self.row_of(begin)..],
            unknown: &self.unknown,
            begin,
        }
    }

    fn forget(&mut self, len: usize) {
        let rows = if len == self.bytes.len() {
            self.marks.len()
        } else {
            self.row_of(len)
        };
        self.unknown.keep(len..self.bytes.len());
        self.bytes.drain(..len);
        self.marks.drain(..rows);
        self.marks
            .iter_mut()
            .for_each(|mark| mark.at = mark.at.saturating_sub(len));
    }
}

/// Some bytes of a stream, never none, and the marks of the rows that hold them.
#[derive(Clone, Copy)]
struct Piece<'a> {
    bytes: &'a [u8],
    marks: &'a [Mark],
    unknown: &'a UnknownSpots,
    begin: usize,
}

impl<'a> Piece<'a> {
    fn first(self, len: usize) -> Self {
        let rows = self
            .marks
            .partition_point(|mark| mark.at < self.begin + len);
        Self {
            bytes: &self.bytes[..len],
            marks: &self.marks[..rows],
            ..self
        }
    }

    /// Where each row after the first begins.
    fn rows(self) -> impl Iterator<Item = (usize, &'a Mark)> {
        self.marks[1..]
            .iter()
            .map(move |mark| (mark.at - self.begin, mark))
    }

    /// Counts the rows that begin at `from` or later as not used.
    fn leave_unused(self, from: usize, remarks: &mut Remarks) {
        let is_left = |mark: &&Mark| mark.at.saturating_sub(self.begin) >= from;
        (self.marks.iter().filter(is_left)).for_each(|mark| remarks.unused_line(mark.line));
    }

    /// Zeros that fill the last word belong to the bus. Anything else may be an FCS or a misplaced
    /// ICRC, and stays.
    fn without_padding(self, claimed: usize) -> &'a [u8] {
        let last = self.marks[self.marks.len() - 1];
        let is_padding = |&end: &usize| {
            last.at < self.begin + end
                && self
                    .bytes
                    .get(end..)
                    .is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
        };
        let end = [claimed, claimed + FCS_LEN].into_iter().find(is_padding);
        end.filter(|_| last.may_be_padded && claimed > 0)
            .map_or(self.bytes, |end| &self.bytes[..end])
    }
}
