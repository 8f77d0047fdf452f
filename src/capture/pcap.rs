//! Classic pcap files.
//!
//! They are parsed here because a record that is cut off must still be delivered.

use std::time::Duration;

use super::link_layer::LinkLayer;
use super::remarks::Remarks;
use super::source::{Endian, Source};
use super::{Error, MAX_PACKET_LEN, Place, Record};

pub const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const MAGIC_MICROSECONDS: u32 = 0xa1b2_c3d4;
/// Microseconds, with eight more bytes in each record header.
const MAGIC_MODIFIED: u32 = 0xa1b2_cd34;
const FILE_HEADER_LEN: usize = 24;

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
        Ok(Some(Self {
            endian,
            nanoseconds_per_tick: if magic == MAGIC_NANOSECONDS { 1 } else { 1000 },
            record_header_len: if magic == MAGIC_MODIFIED { 24 } else { 16 },
            link,
            frames: 0,
        }))
    }

    pub fn next<'s>(
        &mut self,
        source: &'s mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Result<Option<Record<'s>>, Error> {
        self.follow_joined_files(source)?;
        let place = Place::Frame {
            number: self.frames + 1,
            byte: source.position(),
        };
        let header_len = self.record_header_len;
        let header = source.peek(header_len)?;
        if header.len() < header_len {
            if !source.take(header_len).is_empty() {
                remarks.note(place, "the file ends inside this frame's record header");
            }
            return Ok(None);
        }
        let [seconds, ticks, stored, original] =
            [0, 4, 8, 12].map(|at| self.endian.u32(header, at));
        let stored = stored as usize;
        check_packet_len(stored, place)?;
        source.peek(header_len + stored)?;
        let frame = &mut source.take(header_len + stored)[header_len..];
        note_if_cut(frame.len(), stored, place, remarks);
        self.frames += 1;
        let fraction = Duration::from_nanos(u64::from(ticks) * self.nanoseconds_per_tick);
        Ok(Some(Record {
            number: self.frames,
            time: Some(Duration::from_secs(seconds.into()) + fraction),
            ..self.link.open(frame, stored.max(original as usize))
        }))
    }

    /// `cat a.pcap b.pcap` leaves a file header where a record should be.
    fn follow_joined_files(&mut self, source: &mut Source<'_>) -> Result<(), Error> {
        loop {
            let head = source.peek(8)?;
            let version = |(endian, _): (Endian, u32)| (endian.u16(head, 4), endian.u16(head, 6));
            if magic(head).map(version) != Some((2, 4)) {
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
        remarks.note(
            place,
            format_args!("the file ends after {present} of this frame's {stored} bytes"),
        );
    }
}
