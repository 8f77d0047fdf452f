//! Text dumps.
//!
//! A [`Syntax`] turns lines into rows of bytes as they are printed. It is not told what the dump
//! is: `guess` tries every reading on the first lines and keeps the one whose packets look most like
//! packets.

mod bare;
mod columns;
mod decimal;
mod guess;
mod lines;
mod offsets;
mod refusal;
mod run;
mod signals;
mod syntax;
mod table;
mod tokens;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use lines::{Line, Lines};
pub use lines::{as_utf8, decode_text};
use syntax::Syntax;
use table::Table;

use super::bus::{Buses, Collector};
use super::packets::{Assembler, Event, Packet};
use super::remarks::Remarks;
use super::source::Source;
use super::{Error, Options, Record};

/// A text dump whose form is known.
#[derive(Debug)]
pub enum Opened {
    /// It is read as its packets are asked for.
    Stream(Box<Text>),
    /// It names its signals, and has been read to its end to tell its buses apart.
    Buses(Buses),
}

pub fn open(
    source: &mut Source<'_>,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<Opened, Error> {
    let mut lines = Lines::open(source)?;
    let (sample, reading) = guess::read_sample(&mut lines, source, options)?;
    if let Some(reading) = &reading
        && let Syntax::Table(table) = &reading.syntax
        && (reading.syntax.has_header() || table.buses.len() > 1)
    {
        let rest = std::iter::from_fn(|| lines.next(source).transpose());
        let lines = sample.into_iter().map(Ok).chain(rest);
        return collect(
            table.clone(),
            lines,
            reading.hash_is_prefix,
            options,
            remarks,
        )
        .map(Opened::Buses);
    }
    if reading.is_none() && !options.buses.is_empty() {
        return Err(Error::new(
            "--bus needs a waveform, or a dump that names the signals of that bus",
        ));
    }
    let reading = refusal::accept(reading, &sample, options)?;
    let layout = reading.layout.sentences(reading.shape, options);
    for sentence in reading.syntax.describe().into_iter().chain(layout) {
        remarks.guess(sentence);
    }
    Ok(Opened::Stream(Box::new(Text {
        lines,
        sample: sample.into(),
        hash_is_prefix: reading.hash_is_prefix,
        assembler: Assembler::new(reading.layout, reading.shape.framing),
        syntax: reading.syntax,
        events: Vec::new(),
        ended: false,
        packet: Packet::default(),
    })))
}

fn collect(
    mut table: Table,
    lines: impl Iterator<Item = Result<Line, Error>>,
    hash_is_prefix: bool,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<Buses, Error> {
    let mut collector = Collector::new(table.buses.clone(), None, options);
    let mut events = Vec::new();
    for line in lines {
        let line = line?;
        let text = syntax::content(&line, hash_is_prefix);
        events.extend(text.is_none().then(|| syntax::comment(&line)));
        let cycle = text.and_then(|text| table.cycle(line.number, text, &mut events));
        let mut has_data = events.iter().any(Event::is_data);
        for event in events.drain(..) {
            (0..table.buses.len()).try_for_each(|bus| collector.tell(bus, &event))?;
        }
        if let Some((cells, moment)) = cycle {
            let sample = table.sample(&cells);
            for bus in 0..table.buses.len() {
                has_data |= collector.read(bus, &sample, moment)?;
            }
        }
        remarks.lines.count(has_data);
    }
    collector.finish(remarks)
}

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
        self.packet.record(self.assembler.layout)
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
        // The offset that closes a dump repeats earlier rows, and is no data itself.
        let is_own = |event: &&Event| !matches!(event, Event::Row(row) if row.line != line.number);
        remarks
            .lines
            .count(self.events.iter().filter(is_own).any(Event::is_data));
        self.events
            .drain(..)
            .try_for_each(|event| self.assembler.take(&event, remarks))
    }
}
