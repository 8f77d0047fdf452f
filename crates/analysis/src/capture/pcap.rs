//! Classic pcap files.
//!
//! They are parsed here because a record that is cut off must still be delivered.

use std::time::Duration;

use super::link_layer::LinkLayer;
use super::plain::{About, Plain, Shape};
use super::remarks::Remarks;
use super::source::{Endian, Source};
use super::{Error, MAX_PACKET_LEN, Place, Record};
use crate::wire::{Frame, ROCE_PORT};

pub const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
/// Microseconds, with eight more bytes in each record header.
const MAGIC_MODIFIED: u32 = 0xa1b2_cd34;
const FILE_HEADER_LEN: usize = 24;

/// The state of a pcap file's reader.
#[derive(Debug)]
pub struct Pcap {
    endian: Endian,
    nanoseconds_per_tick: u64,
    record_header_len: usize,
    link: LinkLayer,
    frames: u64,
}

/// The byte order and magic number, if `head` begins a pcap file.
fn magic(head: &[u8]) -> Option<(Endian, u32)> {
    [Endian::Little, Endian::Big]
        .map(|endian| (endian, endian.u32(head, 0)))
        .into_iter()
        .find(|(_, magic)| {
            matches!(
                *magic,
                MAGIC_MICROSECONDS | MAGIC_NANOSECONDS | MAGIC_MODIFIED
            )
        })
}

impl Pcap {
    /// Takes the file header, if the source is at one.
    pub fn open(source: &mut Source<'_>) -> Result<Option<Self>, Error> {
        let at = source.position();
        let Some((endian, magic)) = magic(source.peek(4)?) else {
            return Ok(None);
        };
        let header = source.peek(FILE_HEADER_LEN)?;
        if header.len() < FILE_HEADER_LEN {
            let end = Place::Byte(at + header.len() as u64);
            return Err(end.error("the file ends inside the 24-byte pcap header"));
        }
        // The upper half of the field only announces an FCS.
        let link = LinkLayer::from_link_type(endian.u32(header, 20) as u16)
            .map_err(|cause| Place::Byte(at + 20).error(cause))?;
        source.take(FILE_HEADER_LEN);
        let mut file = Self {
            endian,
            nanoseconds_per_tick: if magic == MAGIC_NANOSECONDS { 1 } else { 1000 },
            record_header_len: if magic == MAGIC_MODIFIED { 24 } else { 16 },
            link,
            frames: 0,
        };
        // Nokia, Red Hat 6.1 and SuSE 6.3 lengthened the record header and kept the magic number.
        let variants: &[usize] = match magic {
            MAGIC_MICROSECONDS => &[20, 24],
            MAGIC_MODIFIED => &[28],
            _ => &[],
        };
        if !file.begins_with_ip(source)? && !file.records_follow(source, file.record_header_len)? {
            for &header_len in variants {
                if file.records_follow(source, header_len)? {
                    file.record_header_len = header_len;
                    break;
                }
            }
        }
        Ok(Some(file))
    }

    fn begins_with_ip(&self, source: &mut Source<'_>) -> Result<bool, Error> {
        let stored = self.endian.u32(source.peek(12)?, 8) as usize;
        let head = source.peek(self.record_header_len + stored.min(128))?;
        let mut frame = head
            .get(self.record_header_len..)
            .unwrap_or_default()
            .to_vec();
        let record = self.link.open(&mut frame, 0);
        Ok(Frame::parse(record.bytes, record.start, ROCE_PORT)
            .ip
            .is_some())
    }

    /// Whether, with headers of this length, the first records lead to one another or to the end.
    fn records_follow(&self, source: &mut Source<'_>, header_len: usize) -> Result<bool, Error> {
        let mut at = 0;
        for _ in 0..3 {
            let bytes = source.peek(at + header_len)?;
            if bytes.len() < at + header_len {
                return Ok(bytes.len() == at);
            }
            let [ticks, stored, original] =
                [4, 8, 12].map(|field| self.endian.u32(bytes, at + field) as usize);
            if ticks >= 1_000_000 || !(1..=original).contains(&stored) || original > MAX_PACKET_LEN
            {
                return Ok(false);
            }
            at += header_len + stored;
        }
        Ok(true)
    }

    /// Brings the next record into the source's window, if there is one.
    #[inline]
    pub fn advance(
        &mut self,
        source: &mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Result<bool, Error> {
        self.follow_joined_files(source)?;
        let place = Place::Frame {
            number: self.frames + 1,
            byte: source.position(),
        };
        let header_len = self.record_header_len;
        let header = source.peek(header_len)?;
        if header.len() < header_len {
            if !source.take(header_len).is_empty() {
                remarks.cut_file(place, "the file ends inside this frame's record header");
            }
            return Ok(false);
        }
        let stored = self.endian.u32(header, 8) as usize;
        check_packet_len(stored, place)?;
        let present = source.peek(header_len + stored)?.len() - header_len;
        self.frames += 1;
        remarks.frame += 1;
        note_if_cut(present, stored, place, remarks);
        Ok(true)
    }

    /// The record that `advance` has found.
    #[inline]
    pub fn take<'s>(&self, source: &'s mut Source<'_>) -> Record<'s> {
        let header = source.take(self.record_header_len);
        let (time, stored, original) = self.fields(header);
        let frame = source.take(stored as usize);
        Record {
            time: Some(time),
            ..self.link.open(frame, stored.max(original) as usize)
        }
    }

    /// A record header's time, stored length and original length.
    #[inline(always)]
    fn fields(&self, header: &[u8]) -> (Duration, u32, u32) {
        let field = |at| self.endian.u32(header, at);
        let time = match u64::from(field(4)) * self.nanoseconds_per_tick {
            // The usual fraction needs no division.
            fraction @ ..1_000_000_000 => Duration::new(field(0).into(), fraction as u32),
            fraction => Duration::from_secs(field(0).into()) + Duration::from_nanos(fraction),
        };
        (time, field(8), field(12))
    }

    /// Takes the next record, if it is plain and lies in the source's window.
    #[inline(always)]
    pub fn take_plain<'s>(
        &mut self,
        source: &'s mut Source<'_>,
        number: u64,
        roce_port: u16,
    ) -> Option<Plain<'s>> {
        let (header, rest) = source.window().split_at_checked(self.record_header_len)?;
        let (time, len, original) = self.fields(header.first_chunk::<16>()?);
        let frame = rest.get(..len as usize)?;
        (self.link == LinkLayer::Ethernet && original <= len).then_some(())?;
        let shape = Shape::of(frame, roce_port)?;
        self.frames += 1;
        Some(Plain {
            shape,
            about: About {
                number,
                time,
                interface: 0,
                len,
            },
            bytes: &source.take(self.record_header_len + len as usize)[self.record_header_len..],
        })
    }

    /// `cat a.pcap b.pcap` leaves a file header where a record should be.
    fn follow_joined_files(&mut self, source: &mut Source<'_>) -> Result<(), Error> {
        loop {
            let head = source.peek(8)?;
            let version = |(endian, _): (Endian, u32)| (endian.u16(head, 4), endian.u16(head, 6));
            // Every magic number begins or ends with this byte.
            let may_be_magic = matches!(head, [0xa1, ..] | [_, _, _, 0xa1, ..]);
            if !may_be_magic || magic(head).map(version) != Some((2, 4)) {
                return Ok(());
            }
            if let Some(next) = Self::open(source)? {
                *self = Self {
                    frames: self.frames,
                    ..next
                };
            }
        }
    }
}

pub fn check_packet_len(len: usize, place: Place) -> Result<(), Error> {
    if len <= MAX_PACKET_LEN {
        return Ok(());
    }
    Err(place.error(format!(
        "the record claims {len} bytes and the limit is {MAX_PACKET_LEN}; the file is damaged here"
    )))
}

#[inline]
pub fn note_if_cut(present: usize, stored: usize, place: Place, remarks: &mut Remarks) {
    if present < stored {
        remarks.cut_file(
            place,
            format_args!("the file ends after {present} of this frame's {stored} bytes"),
        );
    }
}
