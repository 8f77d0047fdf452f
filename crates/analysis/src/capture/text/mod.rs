//! Text dumps.
//!
//! A [`Syntax`] turns lines into rows of bytes as they are printed, and an [`Assembler`] puts
//! them in wire order and cuts them into packets. Neither is told what the dump is: `guess` tries
//! every reading on the first lines and keeps the one whose packets look most like packets.

mod assemble;
mod bare;
mod columns;
mod decimal;
mod guess;
mod layout;
mod lines;
mod offsets;
mod refusal;
mod score;
mod signals;
mod syntax;
mod table;
mod tokens;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use assemble::{Assembler, Packet};
pub use lines::decode_text;
use lines::{Line, Lines};
pub use score::{are_lanes_reversed, is_misread};
use syntax::{Event, Syntax};

use super::remarks::Remarks;
use super::source::Source;
use super::{Error, Options, Record};

/// Twice what an IP header can announce. A packet in a text dump is refused at twice this.
const MAX_TEXT_PACKET_LEN: usize = 128 << 10;

#[derive(Debug)]
pub struct Text {
    lines: Lines,
    /// The lines that were read for guessing, and are now read for their packets.
    sample: VecDeque<Line>,
    hash_is_prefix: bool,
    syntax: Syntax,
    assembler: Assembler,
    events: Vec<Event>,
    ended: bool,
    packet: Packet,
}

impl Text {
    pub fn open(
        source: &mut Source<'_>,
        options: &Options,
        remarks: &mut Remarks,
    ) -> Result<Self, Error> {
        let mut lines = Lines::open(source)?;
        let (sample, reading) = guess::read_sample(&mut lines, source, options)?;
        for sentence in reading.sentences(options) {
            remarks.guess(sentence);
        }
        Ok(Self {
            lines,
            sample: sample.into(),
            hash_is_prefix: reading.hash_is_prefix,
            assembler: Assembler::new(reading.layout, reading.syntax.framing()),
            syntax: reading.syntax,
            events: Vec::new(),
            ended: false,
            packet: Packet::default(),
        })
    }

    /// Assembles the next packet, if there is one.
    pub fn advance(
        &mut self,
        source: &mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Result<bool, Error> {
        self.packet = loop {
            if let Some(packet) = self.assembler.pop() {
                break packet;
            }
            if self.ended {
                return Ok(false);
            }
            self.read_line(source, remarks)?;
        };
        remarks.frame += 1;
        Ok(true)
    }

    /// The packet that `advance` has assembled.
    pub fn take(&mut self) -> Record<'_> {
        let packet = &mut self.packet;
        Record {
            line: Some(packet.line),
            time: packet.time,
            interface: packet.bus as u32,
            ..self
                .assembler
                .layout
                .lead
                .open(&mut packet.bytes, packet.original_len)
        }
    }

    fn read_line(&mut self, source: &mut Source<'_>, remarks: &mut Remarks) -> Result<(), Error> {
        let line = match self.sample.pop_front() {
            Some(line) => Some(line),
            None => self.lines.next(source)?,
        };
        let Some(line) = line else {
            self.ended = true;
            self.assembler.finish(remarks);
            return Ok(());
        };
        self.syntax
            .read(&line, self.hash_is_prefix, &mut self.events);
        let is_data = |event: &Event| matches!(event, Event::Row(_) | Event::Loss { .. });
        // The offset that closes a dump repeats earlier rows, and is no data itself.
        let is_own = |event: &&Event| !matches!(event, Event::Row(row) if row.line != line.number);
        remarks
            .lines
            .count(self.events.iter().filter(is_own).any(is_data));
        self.events
            .drain(..)
            .try_for_each(|event| self.assembler.take(&event, remarks))
    }
}
