//! Recognises one file by its content, and streams its packets.

use std::sync::Arc;

use super::bus::{Buses, Playback};
use super::compression::Compression;
use super::pcap::Pcap;
use super::pcapng::{self, Pcapng};
use super::remarks::Remarks;
use super::source::{Input, Source};
use super::text::{self, Opened, Text};
use super::{Error, Options, Place, Plain, Record, Rereadable, waveform};

/// So many bytes tell the format.
pub const HEAD_LEN: usize = 512;

/// Formats that are not read: their first bytes, their name and the way out.
const FOREIGN: [(&[u8], &str, &str); 10] = [
    (
        b"BZh",
        "compressed with bzip2",
        "pipe it through `bzip2 -dc`",
    ),
    (b"7z\xbc\xaf", "a 7z archive", "unpack it first"),
    (b"Rar!", "a RAR archive", "unpack it first"),
    (
        b"PK\x03\x04",
        "a zip archive",
        "unpack it first; export a Vivado .ila file or a spreadsheet as CSV",
    ),
    (
        b"\xd0\xcf\x11\xe0",
        "an Office document",
        "save it as CSV or plain text",
    ),
    (b"snoop\0\0\0", "a snoop capture", CONVERT),
    (b"GMBU", "a Network Monitor capture", CONVERT),
    (b"XCP\0", "a NetXRay capture", CONVERT),
    (b"\x7fver", "an OmniPeek capture", CONVERT),
    (
        b"\xff\xfe\xd4\0",
        "a capture that a PowerShell redirection damaged",
        "write it with `-w FILE`",
    ),
];
const CONVERT: &str = "convert it with `editcap -F pcapng`";

#[derive(Debug)]
enum Format {
    Pcap(Pcap),
    Pcapng(Pcapng),
    Text(Box<Text>),
    Buses(Playback),
}

/// Turns an input of any known format into records.
pub struct Decoder<'r> {
    pub source: Source<'r>,
    format: Format,
    /// The pcapng block that `advance` has found.
    block: Option<pcapng::Found>,
}

impl<'r> Decoder<'r> {
    pub fn open(input: Input<'r>, options: &Options, remarks: &mut Remarks) -> Result<Self, Error> {
        let mut source = Source::new(input);
        if let Some(compression) = Compression::of(source.peek(Compression::MAGIC_LEN)?) {
            source.decode(|input| compression.decoder(input));
            source.compression = Some(compression);
        }
        let format = recognise(&mut source, options, remarks)?;
        Ok(Self {
            source,
            format,
            block: None,
        })
    }

    pub fn of_buses(playback: Playback) -> Self {
        Self {
            source: Source::new(Input::of_stream(std::io::empty())),
            format: Format::Buses(playback),
            block: None,
        }
    }

    pub fn buses(&self) -> Option<&Arc<Buses>> {
        match &self.format {
            Format::Buses(playback) => Some(&playback.buses),
            _ => None,
        }
    }

    /// A text is read in lines, whose ends are not those of its records.
    pub fn is_capture(&self) -> bool {
        matches!(self.format, Format::Pcap(_) | Format::Pcapng(_))
    }

    /// Says whether there is another record. Damage behind a first frame only ends the file, unless
    /// that is compressed: then the frames before it may be wrong too.
    #[inline]
    pub fn advance(&mut self, remarks: &mut Remarks) -> Result<bool, Error> {
        let source = &mut self.source;
        let found = match &mut self.format {
            Format::Pcap(file) => file.advance(source, remarks),
            Format::Pcapng(file) => match file.advance(source, remarks) {
                Ok(None) => Ok(file.refusal().map_or(Ok(false), Err)?),
                found => found.map(|block| {
                    self.block = block;
                    true
                }),
            },
            Format::Text(text) => Ok(text.advance(source, remarks)?),
            Format::Buses(playback) => Ok(playback.advance(remarks)?),
        };
        let end = Place::Byte(source.position());
        match (found, source.compression) {
            (Ok(false), Some(compression)) if source.cut_short => {
                remarks.cut_file(
                    end,
                    format_args!("the {} data is cut short", compression.name()),
                );
                Ok(false)
            }
            (
                Err(Error {
                    place: Some(place),
                    cause,
                }),
                None,
            ) if remarks.frame > 0 && !source.failed => {
                remarks.cut_file(place, format_args!("{cause}, and the rest is not read"));
                Ok(false)
            }
            (found, _) => found,
        }
    }

    /// Takes the next record, if it is plain and has been read already.
    #[inline(always)]
    pub fn take_plain(&mut self, number: u64, roce_port: u16) -> Option<Plain<'_>> {
        match &mut self.format {
            Format::Pcap(file) => file.take_plain(&mut self.source, number, roce_port),
            Format::Pcapng(file) => file.take_plain(&mut self.source, number, roce_port),
            Format::Text(_) | Format::Buses(_) => None,
        }
    }

    /// The record that `advance` has found, without its number.
    #[inline]
    pub fn take(&mut self, remarks: &mut Remarks) -> Option<Record<'_>> {
        Some(match &mut self.format {
            Format::Pcap(file) => file.take(&mut self.source),
            Format::Pcapng(file) => file.take(self.block?, &mut self.source, remarks),
            Format::Text(text) => text.take(),
            Format::Buses(playback) => playback.take(),
        })
    }
}

fn recognise(
    source: &mut Source<'_>,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<Format, Error> {
    if let Some(file) = Pcap::open(source)? {
        return Ok(Format::Pcap(file));
    }
    if let Some(file) = Pcapng::open(source, remarks)? {
        return Ok(Format::Pcapng(file));
    }
    let head = source.peek(HEAD_LEN)?;
    if let Some((name, way_out)) = foreign_format(head) {
        return Err(Error::new(format!(
            "the input is {name}, which is not read; {way_out}"
        )));
    }
    if let Some(inner) = Compression::of(head) {
        let name = inner.name();
        return Err(Error::new(format!(
            "the input is compressed twice, the first time with {name}; undo one layer first"
        )));
    }
    if head.is_empty() {
        return Err(Error::new(
            match source.compression.filter(|_| source.cut_short) {
                Some(compression) => format!(
                    "the {} data ends before its first byte of content",
                    compression.name()
                ),
                None => "the input is empty".to_owned(),
            },
        ));
    }
    let buses = if let Some(kind) = waveform::Kind::of(head) {
        if kind == waveform::Kind::Vcd {
            source.decode(text::as_utf8);
        }
        let copy = Rereadable::of_stream(&mut *source)?;
        waveform::read(&copy, kind, |file| file, options, remarks)?
    } else {
        match text::open(source, options, remarks)? {
            Opened::Stream(text) => return Ok(Format::Text(text)),
            Opened::Buses(buses) => buses,
        }
    };
    if let Some(compression) = source.compression.filter(|_| source.cut_short) {
        let end = Place::Byte(source.position());
        remarks.cut_file(
            end,
            format_args!("the {} data is cut short", compression.name()),
        );
    }
    Ok(Format::Buses(Playback::new(Arc::new(buses), None)))
}

fn foreign_format(head: &[u8]) -> Option<(&'static str, &'static str)> {
    if let Some(&(_, name, way_out)) = FOREIGN.iter().find(|(magic, ..)| head.starts_with(magic)) {
        return Some((name, way_out));
    }
    if head.get(257..262) == Some(b"ustar") {
        return Some(("a tar archive", "unpack it first"));
    }
    // ERF has no magic number: this is the header of an Ethernet, InfiniBand or metadata record.
    match *head.get(8..16)? {
        [kind, 0..0x40, 0..0x28, _, 0, 0, 0..0x28, _] if matches!(kind & 0x7f, 2 | 21 | 27) => {
            Some(("an ERF capture", CONVERT))
        }
        _ => None,
    }
}
