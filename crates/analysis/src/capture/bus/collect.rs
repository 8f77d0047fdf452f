//! Reads all the buses of an input side by side, and keeps the packets of those that carry any.

use super::choice::listed;
use super::decode::{Bus, Moment, Values};
use super::links::{self, Traffic};
use super::store::{Buses, Track, TrackWriter};
use crate::capture::packets::{Assembler, Event, Trial, best_layout, rows, try_layout};
use crate::capture::remarks::Remarks;
use crate::capture::time::Timescale;
use crate::capture::{Error, Options};

/// A bus's layout is tried on so many events or bytes, and the rest of the packet under way.
const BATCH_EVENTS: usize = 2048;
const BATCH_BYTES: usize = 32 << 10;
/// Each has a temporary file open.
const MAX_BUSES_WITH_PACKETS: usize = 512;

/// Takes the cycles of every bus of an input.
#[derive(Debug)]
pub struct Collector<'o> {
    buses: Vec<Candidate>,
    timescale: Option<Timescale>,
    options: &'o Options,
    with_packets: usize,
    events: Vec<Event>,
}

#[derive(Debug)]
struct Candidate {
    /// The ways to read it, for as long as they give the same beats.
    readings: Vec<Reading>,
    found: Option<Found>,
    /// The first row of the batches that showed no packet, and how many rows they had.
    skipped: Option<(u64, u64)>,
    /// A digest of the last of them.
    last_skipped: Option<u64>,
    first_loss: Option<(u64, String)>,
    remarks: Remarks,
}

#[derive(Debug)]
struct Reading {
    bus: Bus,
    batch: Vec<Event>,
    bytes: usize,
}

#[derive(Debug)]
struct Found {
    assembler: Assembler,
    writer: TrackWriter,
    traffic: Traffic,
}

impl<'o> Collector<'o> {
    /// `timescale` is that of a waveform.
    pub fn new(buses: Vec<Bus>, timescale: Option<Timescale>, options: &'o Options) -> Self {
        let candidate = |bus: Bus| {
            let readings = bus.readings();
            let mut remarks = Remarks::default();
            remarks.timescale = timescale;
            Candidate {
                readings: readings
                    .map(|bus| Reading {
                        bus,
                        batch: Vec::new(),
                        bytes: 0,
                    })
                    .collect(),
                found: None,
                skipped: None,
                last_skipped: None,
                first_loss: None,
                remarks,
            }
        };
        let buses = buses.into_iter().map(candidate).collect();
        Collector {
            buses,
            timescale,
            options,
            with_packets: 0,
            events: Vec::new(),
        }
    }

    /// Takes a clock cycle of one bus, and says whether that had data.
    pub fn read(
        &mut self,
        bus: usize,
        values: &impl Values,
        moment: Moment,
    ) -> Result<bool, Error> {
        let (candidate, mut has_data) = (&mut self.buses[bus], false);
        for index in 0..candidate.readings.len() {
            candidate.readings[index]
                .bus
                .read(values, moment, &mut self.events);
            has_data |= index == 0 && self.events.iter().any(Event::is_data);
            self.events
                .drain(..)
                .try_for_each(|event| candidate.take(index, event))?;
        }
        if candidate.is_full() {
            self.try_batch(bus, false)?;
        }
        Ok(has_data)
    }

    /// Takes what happens to a bus between its cycles.
    pub fn tell(&mut self, bus: usize, event: &Event) -> Result<(), Error> {
        let candidate = &mut self.buses[bus];
        (0..candidate.readings.len()).try_for_each(|index| candidate.take(index, event.clone()))?;
        match candidate.is_full() {
            true => self.try_batch(bus, false),
            false => Ok(()),
        }
    }

    fn try_batch(&mut self, bus: usize, is_last: bool) -> Result<(), Error> {
        if !is_last && self.buses[bus].is_stuck() {
            self.buses[bus].skip_batch();
            return Ok(());
        }
        // A table of one bus was made for its packets, however wrong their headers are.
        let is_meant =
            !self.options.buses.is_empty() || (self.timescale.is_none() && self.buses.len() == 1);
        let options = self.options;
        let is_enough = |trial: &Trial| {
            let is_stated = options.start.is_some() && trial.rows > 0;
            trial.is_sure() || (is_meant && (is_stated || (is_last && trial.score > 0)))
        };
        self.with_packets += usize::from(self.buses[bus].try_batch(options, is_enough)?);
        match self.with_packets > MAX_BUSES_WITH_PACKETS {
            true => Err(Error::new(format!(
                "more than {MAX_BUSES_WITH_PACKETS} buses carry packets; choose some with --bus"
            ))),
            false => Ok(()),
        }
    }

    /// Whether a bus has shown packets.
    pub fn has_packets(&self, bus: usize) -> bool {
        self.buses[bus].found.is_some()
    }

    /// The input has ended: tries what is left of each bus.
    pub fn drain(&mut self) -> Result<(), Error> {
        for bus in 0..self.buses.len() {
            self.tell(bus, &Event::Interruption)?;
            self.try_batch(bus, true)?;
        }
        Ok(())
    }

    /// The buses that are to be judged. `remarks` learns what was guessed and what was left out.
    pub fn finish(mut self, remarks: &mut Remarks) -> Result<Buses, Error> {
        self.drain()?;
        if self.with_packets == 0 {
            return Err(self.refusal());
        }
        let (mut tracks, mut others) = (Vec::new(), Vec::new());
        for mut candidate in self.buses {
            let bus = candidate.readings.swap_remove(0).bus;
            match candidate.found {
                Some(found) => {
                    let track = found.writer.finish(bus, found.assembler.layout)?;
                    tracks.push((track, found.traffic, candidate.remarks));
                }
                None if candidate.skipped.is_some() => others.push(bus),
                None => {}
            }
        }
        let (is_waveform, mut inner) = (self.timescale.is_some(), Vec::new());
        if is_waveform {
            links::remove_aliases(&mut tracks);
        }
        if is_waveform && self.options.buses.is_empty() {
            inner = links::remove_inner(&mut tracks);
        }
        for (track, ..) in &tracks {
            remarks.guess(track.bus.describe());
        }
        for (Track { bus, layout, .. }, _, own) in &tracks {
            let prefix = if is_waveform {
                format!("{}: ", bus.name)
            } else {
                String::new()
            };
            let sentences = match is_waveform {
                true => Vec::from_iter(layout.summary(bus.shape(), self.options)),
                false => layout.sentences(bus.shape(), self.options),
            };
            sentences
                .iter()
                .for_each(|sentence| remarks.guess(format!("{prefix}{sentence}")));
            remarks.absorb(own, &prefix);
        }
        let names = |buses: &[Bus]| listed(buses.iter().map(|bus| &*bus.name));
        if !others.is_empty() {
            remarks.guess(format!(
                "left out, with no packet headers: {}",
                names(&others)
            ));
        }
        if !inner.is_empty() {
            remarks.guess(format!(
                "left out, as inner stages of the buses that are judged (--bus chooses them): {}",
                names(&inner)
            ));
        }
        let (tracks, traffic): (Vec<_>, Vec<_>) = tracks.into_iter().map(|it| (it.0, it.1)).unzip();
        let links = links::pair(&tracks, &traffic, remarks);
        Ok(Buses::new(tracks, links, self.timescale))
    }

    /// Why no bus has a packet.
    fn refusal(&self) -> Error {
        let active = || self.buses.iter().filter(|it| it.skipped.is_some());
        let names = |buses: &mut dyn Iterator<Item = &Candidate>| {
            listed(buses.map(|it| &*it.readings[0].bus.name))
        };
        let mut losses = self
            .buses
            .iter()
            .filter_map(|it| Some((it, it.first_loss.as_ref()?)));
        if let Some((candidate, (line, why))) = losses.next() {
            return candidate
                .remarks
                .place(*line)
                .error(format!("{why}; no packet was found"));
        }
        Error::new(match active().next() {
            Some(_) => format!(
                "no Ethernet, IP or BTH header was found in any byte order on {}; if that is packets, give --bus and --starts-at",
                names(&mut active())
            ),
            None => format!(
                "no sample is both valid and ready on {}; if the dump ends before the traffic begins, it may be cut short",
                names(&mut self.buses.iter())
            ),
        })
    }
}

impl Reading {
    fn batches(&self) -> usize {
        (self.batch.len() / BATCH_EVENTS).max(self.bytes / BATCH_BYTES)
    }
}

impl Found {
    fn take(&mut self, event: &Event, remarks: &mut Remarks) -> Result<(), Error> {
        self.assembler.take(event, remarks)?;
        while let Some(mut packet) = self.assembler.pop() {
            self.writer.write(&packet)?;
            self.traffic.take(&packet.record(self.assembler.layout));
        }
        Ok(())
    }
}

impl Candidate {
    fn is_full(&self) -> bool {
        let first = &self.readings[0];
        let is_at_end = matches!(first.batch.last(), Some(Event::Row(row)) if row.last);
        (is_at_end && first.batches() >= 1) || self.readings.iter().any(|it| it.batches() >= 4)
    }

    /// Whether the batch repeats one that had no packets, as when valid is tied high.
    fn is_stuck(&mut self) -> bool {
        let beats = self.readings.iter().flat_map(|it| rows(&it.batch));
        let beats = beats.map(|row| (&row.bytes, &row.keep, row.first, row.last));
        self.found.is_none() && {
            let digest = Some(links::digest(Vec::from_iter(beats)));
            std::mem::replace(&mut self.last_skipped, digest) == digest
        }
    }

    fn take(&mut self, reading: usize, event: Event) -> Result<(), Error> {
        if let (Some(found), [_]) = (&mut self.found, &self.readings[..]) {
            return found.take(&event, &mut self.remarks);
        }
        let Reading { batch, bytes, .. } = &mut self.readings[reading];
        match (&event, batch.last()) {
            (Event::Pause, Some(Event::Pause)) => return Ok(()),
            (Event::Row(row), _) => *bytes += row.bytes.len(),
            _ => {}
        }
        batch.push(event);
        Ok(())
    }

    /// Says whether the batch shows the first packets. If it has none, the next is tried.
    fn try_batch(
        &mut self,
        options: &Options,
        is_enough: impl Fn(&Trial) -> bool,
    ) -> Result<bool, Error> {
        // The readings get the same credit, so that only the packets tell them apart.
        let (shape, usual) = (self.readings[0].bus.shape(), &self.readings[0].batch);
        let known = self.found.as_ref().map(|found| found.assembler.layout);
        let distinct = (self.readings.iter().enumerate())
            .filter(|&(index, it)| index == 0 || it.batch != *usual);
        let trials = distinct.map(|(index, it)| match known {
            Some(layout) => (index, (layout, try_layout(&it.batch, layout, shape))),
            None => (index, best_layout(&it.batch, shape, options)),
        });
        let best = trials.rev().max_by_key(|(_, (_, trial))| trial.rank());
        let best = best.filter(|(_, (_, trial))| known.is_some() || is_enough(trial));
        let Some((index, (layout, _))) = best else {
            self.skip_batch();
            return Ok(false);
        };
        let batch = self.readings[index].batch.clone();
        self.readings.retain(|it| it.batch == batch);
        self.clear_batches();
        if let Some((first, count)) = self.skipped.take() {
            let text =
                format_args!("not used: the {count} beats from here on hold no packet headers");
            self.remarks.note(self.remarks.place(first), text);
            self.remarks.unused_lines(first, count);
        }
        let found = match &mut self.found {
            Some(found) => found,
            none => none.insert(Found {
                assembler: Assembler::new(layout, shape.framing),
                writer: TrackWriter::new()?,
                traffic: Traffic::default(),
            }),
        };
        (batch.iter()).try_for_each(|event| found.take(event, &mut self.remarks))?;
        Ok(known.is_none())
    }

    fn skip_batch(&mut self) {
        let batch = &self.readings[0].batch;
        let has_more_losses =
            2 * rows(batch).count() <= batch.iter().filter(|it| it.is_data()).count();
        for event in batch {
            let line = match event {
                Event::Row(row) => row.line,
                Event::Loss { line, why } => {
                    if has_more_losses && self.first_loss.is_none() {
                        self.first_loss = Some((*line, why.clone()));
                    }
                    *line
                }
                _ => continue,
            };
            self.skipped.get_or_insert((line, 0)).1 += 1;
        }
        self.clear_batches();
    }

    fn clear_batches(&mut self) {
        for reading in &mut self.readings {
            (reading.batch, reading.bytes) = (Vec::new(), 0);
        }
    }
}
