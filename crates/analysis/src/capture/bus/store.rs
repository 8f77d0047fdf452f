//! The packets of each bus, in a temporary file, and read back link by link.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::decode::Bus;
use crate::capture::packets::{Layout, Packet};
use crate::capture::remarks::Remarks;
use crate::capture::time::Timescale;
use crate::capture::{Error, Place, Record, Rereadable, SimTime, UnknownByte};

const NONE: u64 = u64::MAX;

fn failure(error: io::Error) -> Error {
    Error::new(format!(
        "cannot keep the packets in a temporary file: {error}"
    ))
}

/// Each packet is its line, its time, its two lengths, where it is X or Z, and its bytes.
#[derive(Debug)]
pub struct TrackWriter {
    file: BufWriter<File>,
    frames: u64,
}

impl TrackWriter {
    pub fn new() -> Result<Self, Error> {
        let file = BufWriter::new(tempfile::tempfile().map_err(failure)?);
        Ok(Self { file, frames: 0 })
    }

    pub fn write(&mut self, packet: &Packet) -> Result<(), Error> {
        let time = packet.time.and_then(|time| time.as_nanos().try_into().ok());
        let lens = [packet.original_len, packet.bytes.len()].map(|len| len as u64);
        let (x_at, x_line) = (packet.unknown).map_or((NONE, 0), |(at, line)| (at as u64, line));
        let head = [
            packet.line,
            time.unwrap_or(NONE),
            lens[0],
            lens[1],
            x_at,
            x_line,
        ]
        .map(u64::to_le_bytes);
        self.frames += 1;
        (self.file.write_all(head.as_flattened()))
            .and_then(|()| self.file.write_all(&packet.bytes))
            .map_err(failure)
    }

    pub fn finish(self, bus: Bus, layout: Layout) -> Result<Track, Error> {
        let file = self
            .file
            .into_inner()
            .map_err(|it| failure(it.into_error()))?;
        Ok(Track {
            bus,
            layout,
            frames: self.frames,
            file: Rereadable::of_file(file)?,
        })
    }
}

fn read_packet(file: &mut BufReader<File>) -> io::Result<Option<Packet>> {
    if file.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut head = [[0; 8]; 6];
    file.read_exact(head.as_flattened_mut())?;
    let [line, time, original_len, len, x_at, x_line] = head.map(u64::from_le_bytes);
    let mut bytes = vec![0; len as usize];
    file.read_exact(&mut bytes)?;
    Ok(Some(Packet {
        bytes,
        original_len: original_len as usize,
        line,
        time: (time != NONE).then(|| Duration::from_nanos(time)),
        stream: 0,
        unknown: (x_at != NONE).then_some((x_at as usize, x_line)),
    }))
}

/// A bus with its packets.
#[derive(Debug)]
pub struct Track {
    pub bus: Bus,
    pub layout: Layout,
    frames: u64,
    file: Rereadable,
}

/// The packets of a waveform or a table, by link. A link is one bus, or the two directions of one
/// connection, and is a capture of its own. Frames are numbered right through the links.
#[derive(Debug)]
pub struct Buses {
    tracks: Vec<Track>,
    links: Vec<Vec<usize>>,
    timescale: Option<Timescale>,
    /// A waveform's clocks may be too slow or too fast for its times to be those of a real link.
    pub(crate) has_real_times: bool,
}

/// Where a frame is in a waveform or a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The data signal of its bus.
    pub signal: String,
    /// In a waveform, the clock edge that takes its first byte.
    pub time: Option<SimTime>,
}

impl Buses {
    pub(super) fn new(
        tracks: Vec<Track>,
        links: Vec<Vec<usize>>,
        timescale: Option<Timescale>,
    ) -> Self {
        Self {
            tracks,
            links,
            timescale,
            has_real_times: true,
        }
    }

    pub fn is_waveform(&self) -> bool {
        self.timescale.is_some()
    }

    /// How many links there are; never none.
    pub fn links(&self) -> usize {
        self.links.len()
    }

    /// The data signal of each bus of a link.
    pub fn signals(&self, link: usize) -> Vec<String> {
        let tracks = self.links[link].iter().map(|&index| &self.tracks[index]);
        tracks.map(|track| track.bus.name.clone()).collect()
    }

    pub fn first_frame(&self, link: usize) -> u64 {
        let earlier = self.links[..link].iter().flatten();
        1 + earlier.map(|&index| self.tracks[index].frames).sum::<u64>()
    }

    /// Where these frames are.
    pub fn origins(self: &Arc<Self>, mut frames: Vec<u64>) -> Result<BTreeMap<u64, Origin>, Error> {
        frames.sort_unstable();
        let (mut playback, mut remarks) = (Playback::new(self.clone(), None), Remarks::default());
        let mut origins = BTreeMap::new();
        while frames.last() > Some(&remarks.frame) && playback.advance(&mut remarks)? {
            if frames.binary_search(&remarks.frame).is_ok() {
                let signal = self.tracks[playback.packet.stream].bus.name.clone();
                let time = self.timescale.map(|unit| unit.time(playback.packet.line));
                origins.insert(remarks.frame, Origin { signal, time });
            }
        }
        Ok(origins)
    }
}

/// Reads one link after the other, each in the order in which its packets began.
#[derive(Debug)]
pub struct Playback {
    pub buses: Arc<Buses>,
    /// Those that are still to come.
    links: Range<usize>,
    /// The next packet of each track that has one. Its `stream` is the track.
    heads: Vec<(Packet, BufReader<File>)>,
    packet: Packet,
}

impl Playback {
    /// `None` stands for all links.
    pub fn new(buses: Arc<Buses>, link: Option<usize>) -> Self {
        let links = link.map_or(0..buses.links(), |link| link..link + 1);
        Self {
            buses,
            links,
            heads: Vec::new(),
            packet: Packet::default(),
        }
    }

    fn push_head(&mut self, stream: usize, mut file: BufReader<File>) -> Result<(), Error> {
        let packet = read_packet(&mut file).map_err(failure)?;
        self.heads
            .extend(packet.map(|packet| (Packet { stream, ..packet }, file)));
        Ok(())
    }

    pub(crate) fn advance(&mut self, remarks: &mut Remarks) -> Result<bool, Error> {
        loop {
            let heads = self.heads.iter().enumerate();
            if let Some((index, _)) = heads.min_by_key(|(_, (head, _))| (head.line, head.stream)) {
                let (packet, file) = self.heads.swap_remove(index);
                self.push_head(packet.stream, file)?;
                self.packet = packet;
                remarks.frame += 1;
                return Ok(true);
            }
            let Some(link) = self.links.next() else {
                return Ok(false);
            };
            for track in self.buses.links[link].clone() {
                self.push_head(
                    track,
                    BufReader::new(self.buses.tracks[track].file.rewound()?),
                )?;
            }
        }
    }

    /// The packet that `advance` has found.
    pub fn take(&mut self) -> Record<'_> {
        let in_time =
            (self.packet.unknown.zip(self.buses.timescale)).map(|((offset, line), unit)| {
                UnknownByte {
                    offset,
                    place: Place::Time(unit.time(line)),
                }
            });
        let record = self
            .packet
            .record(self.buses.tracks[self.packet.stream].layout);
        Record {
            line: record.line.filter(|_| !self.buses.is_waveform()),
            time: record.time.filter(|_| self.buses.has_real_times),
            is_from_bus: true,
            unknown: in_time.or(record.unknown),
            ..record
        }
    }
}
