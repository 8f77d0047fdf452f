//! pcapng files: sections, interfaces and the three kinds of packet block.

use std::time::Duration;

use super::link_layer::LinkLayer;
use super::pcap::{check_packet_len, note_if_cut};
use super::plain::{About, Plain, Shape};
use super::remarks::Remarks;
use super::source::{Endian, Source};
use super::{Direction, Error, Place, Record};

pub const SECTION_HEADER: u32 = 0x0a0d_0d0a;
pub const INTERFACE_DESCRIPTION: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
pub const INTERFACE_STATISTICS: u32 = 5;
pub const ENHANCED_PACKET: u32 = 6;
/// Journal entries, system call events and custom blocks: Wireshark gives them frame numbers.
const NUMBERED_BLOCKS: [u32; 6] = [9, 0x204, 0x216, 0x221, 0xbad, 0x4000_0bad];
pub const BYTE_ORDER_MAGIC: u32 = 0x1a2b_3c4d;

pub const OPT_COMMENT: u16 = 1;
pub const SHB_USERAPPL: u16 = 4;
pub const IF_TSRESOL: u16 = 9;
const IF_TSOFFSET: u16 = 14;
pub const EPB_FLAGS: u16 = 2;
pub const EPB_DROPCOUNT: u16 = 4;
const ISB_IFDROP: u16 = 5;
const ISB_OSDROP: u16 = 7;

const ENDS_IN_BLOCK: &str = "the file ends inside a pcapng block";
const MAX_BLOCK_LEN: usize = 16 << 20;
const MAX_INTERFACES: usize = 1 << 16;

#[derive(Debug)]
struct Interface {
    link_type: u16,
    link: Option<LinkLayer>,
    snap_len: usize,
    ticks_per_second: u64,
    offset_seconds: i64,
    /// Packets and statistics may both count the same losses, so the larger count stands.
    dropped_by_packets: u64,
    dropped_by_statistics: u64,
    skipped_any: bool,
}

impl Interface {
    fn time(&self, ticks: u64) -> Duration {
        let (seconds, nanoseconds) = match self.ticks_per_second {
            // To divide by a constant is much quicker.
            1_000_000 => (ticks / 1_000_000, ticks % 1_000_000 * 1000),
            1_000_000_000 => (ticks / 1_000_000_000, ticks % 1_000_000_000),
            rate => {
                let fraction = u128::from(ticks % rate) * 1_000_000_000;
                (ticks / rate, (fraction / u128::from(rate)) as u64)
            }
        };
        Duration::new(
            seconds.saturating_add_signed(self.offset_seconds),
            nanoseconds as u32,
        )
    }

    fn count_drops(&mut self, more: u64, total: u64, remarks: &mut Remarks) {
        let before = self.dropped_by_packets.max(self.dropped_by_statistics);
        self.dropped_by_packets = self.dropped_by_packets.saturating_add(more);
        self.dropped_by_statistics = self.dropped_by_statistics.max(total);
        let after = self.dropped_by_packets.max(self.dropped_by_statistics);
        remarks.dropped(after - before);
    }
}

/// The state of a pcapng file's reader.
#[derive(Debug)]
pub struct Pcapng {
    endian: Endian,
    interfaces: Vec<Interface>,
    frames: u64,
    delivered_any: bool,
    /// Why packets were skipped; an error if no other packet comes.
    refusal: Option<Error>,
}

/// A packet block that lies in the source's window.
#[derive(Clone, Copy)]
pub struct Found {
    block: Block,
    interface: usize,
    link: LinkLayer,
    stored: usize,
}

/// A block that lies in the source's window, whole unless the file ends first.
#[derive(Clone, Copy)]
struct Block {
    kind: u32,
    len: usize,
    at: u64,
}

impl Block {
    /// The length of the fields before the data or the options.
    fn fixed_len(self) -> usize {
        match self.kind {
            ENHANCED_PACKET | OBSOLETE_PACKET => 28,
            SECTION_HEADER => 24,
            INTERFACE_STATISTICS => 20,
            INTERFACE_DESCRIPTION => 16,
            SIMPLE_PACKET => 12,
            _ => 8,
        }
    }

    fn is_packet(self) -> bool {
        matches!(self.kind, ENHANCED_PACKET | OBSOLETE_PACKET | SIMPLE_PACKET)
    }
}

impl Pcapng {
    /// Takes the first section header, if the source is at one.
    pub fn open(source: &mut Source<'_>, remarks: &mut Remarks) -> Result<Option<Self>, Error> {
        let head = source.peek(12)?;
        // Text can begin with the same line ends as the block type.
        let is_text = head.len() > 4 && !head.contains(&0);
        if Endian::Little.u32(head, 0) != SECTION_HEADER || is_text {
            return Ok(None);
        }
        let mut file = Self {
            endian: Endian::Little,
            interfaces: Vec::new(),
            frames: 0,
            delivered_any: false,
            refusal: None,
        };
        let block = file.next_block(source, remarks)?;
        let block =
            block.ok_or_else(|| Place::Byte(0).error("the file ends inside the pcapng header"))?;
        file.describe(block, source.take(block.len), remarks)?;
        Ok(Some(file))
    }

    /// Brings the next packet into the source's window, if there is one.
    pub fn advance(
        &mut self,
        source: &mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Result<Option<Found>, Error> {
        while let Some(block) = self.next_block(source, remarks)? {
            if !block.is_packet() {
                self.describe(block, source.take(block.len), remarks)?;
                continue;
            }
            self.frames += 1;
            let bytes = source.peek(block.len)?;
            if let Some((interface, link)) = self.interface_of(block, bytes, remarks)? {
                let stored = self.stored_len(block, bytes, interface)?;
                self.delivered_any = true;
                remarks.frame += 1;
                let present = bytes.len() - block.fixed_len();
                note_if_cut(present, stored, self.place_of(block), remarks);
                if (stored..block.len - block.fixed_len()).contains(&present) {
                    remarks.cut_file(self.place_of(block), ENDS_IN_BLOCK);
                }
                return Ok(Some(Found {
                    block,
                    interface,
                    link,
                    stored,
                }));
            }
            remarks.frame += 1;
            remarks.unreadable();
            source.take(block.len);
        }
        Ok(None)
    }

    /// Takes the next block, if it has a plain frame and no options, and lies in the source's window.
    #[inline(always)]
    pub fn take_plain<'s>(
        &mut self,
        source: &'s mut Source<'_>,
        number: u64,
        roce_port: u16,
    ) -> Option<Plain<'s>> {
        const FIXED_LEN: usize = 28;
        let (fixed, rest) = source.window().split_first_chunk::<FIXED_LEN>()?;
        let field = |at| self.endian.u32(fixed, at);
        let (len, interface) = (field(20), self.interfaces.get(field(8) as usize)?);
        let (frame, padded) = (
            rest.get(..len as usize)?,
            (len as usize).next_multiple_of(4),
        );
        let block_len = FIXED_LEN + padded + 4;
        let is_usual = field(0) == ENHANCED_PACKET
            && [field(4), self.endian.u32(rest, padded)] == [block_len as u32; 2]
            && field(24) <= len
            && interface.link == Some(LinkLayer::Ethernet);
        is_usual.then_some(())?;
        let shape = Shape::of(frame, roce_port)?;
        let time = interface.time(ticks(self.endian, fixed));
        let about = About {
            number,
            time,
            interface: field(8),
            len,
        };
        (self.frames, self.delivered_any) = (self.frames + 1, true);
        let bytes = &source.take(block_len)[FIXED_LEN..][..len as usize];
        Some(Plain {
            about,
            bytes,
            shape,
        })
    }

    /// Why no packet could be read, if the file has some.
    pub fn refusal(&self) -> Option<Error> {
        self.refusal.clone().filter(|_| !self.delivered_any)
    }

    fn next_block(
        &mut self,
        source: &mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Result<Option<Block>, Error> {
        let at = source.position();
        let place = Place::Byte(at);
        let head = source.peek(12)?;
        if head.len() == 12 {
            let kind = self.endian.u32(head, 0);
            if kind == SECTION_HEADER {
                self.endian = [Endian::Little, Endian::Big]
                    .into_iter()
                    .find(|endian| endian.u32(head, 8) == BYTE_ORDER_MAGIC)
                    .ok_or_else(|| place.error("the pcapng section header is damaged"))?;
            }
            let block = Block {
                kind,
                len: self.endian.u32(head, 4) as usize,
                at,
            };
            let len = block.len;
            if !(block.fixed_len() + 4..=MAX_BLOCK_LEN).contains(&len) || !len.is_multiple_of(4) {
                let cause =
                    format!("a pcapng block cannot be {len} bytes long; the file is damaged here");
                return Err(place.error(cause));
            }
            let bytes = source.peek(len)?;
            if bytes.len() == len && self.endian.u32(bytes, len - 4) as usize != len {
                return Err(place.error(
                    "the two lengths of this pcapng block differ; the file is damaged here",
                ));
            }
            if bytes.len() == len || (block.is_packet() && bytes.len() >= block.fixed_len()) {
                return Ok(Some(block));
            }
        }
        if !source.take(MAX_BLOCK_LEN).is_empty() {
            remarks.cut_file(place, ENDS_IN_BLOCK);
        }
        Ok(None)
    }

    /// Takes in a block that is not a packet.
    fn describe(&mut self, block: Block, bytes: &[u8], remarks: &mut Remarks) -> Result<(), Error> {
        let (endian, place) = (self.endian, Place::Byte(block.at));
        let options = options(endian, &bytes[block.fixed_len()..block.len - 4]);
        match block.kind {
            SECTION_HEADER => {
                let version = endian.u16(bytes, 12);
                if version != 1 {
                    return Err(place.error(format!("pcapng version {version} is not read")));
                }
                self.interfaces.clear();
                options
                    .filter(|(code, _)| *code == OPT_COMMENT)
                    .for_each(|(_, text)| remarks.comment(place, text));
            }
            INTERFACE_DESCRIPTION => self
                .add_interface(bytes, options)
                .map_err(|cause| place.error(cause))?,
            INTERFACE_STATISTICS => {
                let total = options
                    .filter(|(code, _)| matches!(*code, ISB_IFDROP | ISB_OSDROP))
                    .fold(0, |sum: u64, (_, count)| {
                        sum.saturating_add(endian.u64(count, 0))
                    });
                if let Some(interface) = self.interfaces.get_mut(endian.u32(bytes, 8) as usize) {
                    interface.count_drops(0, total, remarks);
                    let time = interface.time(ticks(endian, bytes));
                    remarks.listened_until = remarks.listened_until.max(Some(time));
                }
            }
            kind if NUMBERED_BLOCKS.contains(&kind) => {
                self.frames += 1;
                remarks.frame += 1;
            }
            _ => {}
        }
        Ok(())
    }

    fn add_interface<'a>(
        &mut self,
        bytes: &[u8],
        options: impl Iterator<Item = (u16, &'a [u8])>,
    ) -> Result<(), String> {
        if self.interfaces.len() == MAX_INTERFACES {
            return Err(format!(
                "a section may have at most {MAX_INTERFACES} interfaces"
            ));
        }
        let (mut ticks_per_second, mut offset_seconds) = (1_000_000, 0);
        for option in options {
            match option {
                (IF_TSRESOL, &[resolution]) => {
                    let base: u64 = if resolution & 0x80 == 0 { 10 } else { 2 };
                    ticks_per_second = base
                        .checked_pow(u32::from(resolution & 0x7f))
                        .ok_or("the interface's timestamp resolution is impossibly fine")?;
                }
                (IF_TSOFFSET, value) => offset_seconds = self.endian.u64(value, 0).cast_signed(),
                _ => {}
            }
        }
        let link_type = self.endian.u16(bytes, 8);
        self.interfaces.push(Interface {
            link_type,
            link: LinkLayer::from_link_type(link_type).ok(),
            snap_len: self.endian.u32(bytes, 12) as usize,
            ticks_per_second,
            offset_seconds,
            dropped_by_packets: 0,
            dropped_by_statistics: 0,
            skipped_any: false,
        });
        Ok(())
    }

    /// The interface of a packet block, or `None` if its link type is not read.
    fn interface_of(
        &mut self,
        block: Block,
        head: &[u8],
        remarks: &mut Remarks,
    ) -> Result<Option<(usize, LinkLayer)>, Error> {
        let place = self.place_of(block);
        let index = match block.kind {
            ENHANCED_PACKET => self.endian.u32(head, 8) as usize,
            OBSOLETE_PACKET => self.endian.u16(head, 8).into(),
            _ => 0,
        };
        let Some(interface) = self.interfaces.get_mut(index) else {
            return Err(place.error(format!("the file does not describe interface {index}")));
        };
        if interface.link.is_none()
            && !std::mem::replace(&mut interface.skipped_any, true)
            && let Err(cause) = LinkLayer::from_link_type(interface.link_type)
        {
            remarks.note(place, format_args!("interface {index} is skipped: {cause}"));
            self.refusal.get_or_insert(place.error(cause));
        }
        Ok(interface.link.map(|link| (index, link)))
    }

    fn place_of(&self, block: Block) -> Place {
        Place::Frame {
            number: self.frames,
            byte: block.at,
        }
    }

    fn stored_len(&self, block: Block, bytes: &[u8], interface: usize) -> Result<usize, Error> {
        let (place, room) = (self.place_of(block), block.len - block.fixed_len() - 4);
        let stored = match (block.kind, self.interfaces[interface].snap_len) {
            (SIMPLE_PACKET, 0) => room.min(self.endian.u32(bytes, 8) as usize),
            (SIMPLE_PACKET, snap_len) => room.min(snap_len).min(self.endian.u32(bytes, 8) as usize),
            _ => self.endian.u32(bytes, 20) as usize,
        };
        check_packet_len(stored, place)?;
        if stored > room {
            return Err(place.error(format!(
                "the packet claims {stored} bytes in a block with room for {room}"
            )));
        }
        Ok(stored)
    }

    pub fn take<'s>(
        &mut self,
        found: Found,
        source: &'s mut Source<'_>,
        remarks: &mut Remarks,
    ) -> Record<'s> {
        let Found {
            block,
            interface: index,
            link,
            stored,
        } = found;
        let (endian, interface) = (self.endian, &mut self.interfaces[index]);
        let (fixed, rest) = source.take(block.len).split_at_mut(block.fixed_len());
        let room = block.len - fixed.len() - 4;
        let original = endian.u32(fixed, fixed.len() - 4) as usize;
        let (frame, tail) = rest.split_at_mut(stored.min(rest.len()));
        let mut record = Record {
            time: (block.kind != SIMPLE_PACKET).then(|| interface.time(ticks(endian, fixed))),
            ..link.open(frame, original.max(stored))
        };
        if link != LinkLayer::CookedV2 {
            record.interface = index as u32;
        }
        if block.kind != SIMPLE_PACKET {
            let padding = stored.next_multiple_of(4) - stored;
            let tail = tail.get(padding..tail.len().min(room - stored));
            apply_options(endian, tail.unwrap_or_default(), &mut record);
        }
        if block.kind == OBSOLETE_PACKET && endian.u16(fixed, 10) != u16::MAX {
            record.dropped_before = endian.u16(fixed, 10).into();
        }
        interface.count_drops(record.dropped_before, 0, remarks);
        record
    }
}

/// The timestamp of a packet or statistics block.
fn ticks(endian: Endian, block: &[u8]) -> u64 {
    u64::from(endian.u32(block, 12)) << 32 | u64::from(endian.u32(block, 16))
}

fn apply_options<'s>(endian: Endian, bytes: &'s [u8], record: &mut Record<'s>) {
    for (code, value) in options(endian, bytes) {
        match (code, endian.u32(value, 0) & 3) {
            (OPT_COMMENT, _) if record.comment.is_none() => {
                record.comment = value.utf8_chunks().next().map(|chunk| chunk.valid());
            }
            (EPB_FLAGS, 1) => record.direction = Some(Direction::Inbound),
            (EPB_FLAGS, 2) => record.direction = Some(Direction::Outbound),
            (EPB_DROPCOUNT, _) => record.dropped_before = endian.u64(value, 0),
            _ => {}
        }
    }
}

/// The code and value of each option, up to the end marker or the first that does not fit.
fn options(endian: Endian, mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (code, len) = (endian.u16(bytes, 0), usize::from(endian.u16(bytes, 2)));
        let value = bytes.get(4..4 + len).filter(|_| code != 0)?;
        bytes = bytes.get(4 + len.next_multiple_of(4)..).unwrap_or_default();
        Some((code, value))
    })
}
