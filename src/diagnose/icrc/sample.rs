//! A packet with a bad ICRC, and what its shape alone says.

use std::borrow::Cow;

use super::register;
use crate::wire::icrc::{self, Layout};
use crate::wire::{Bth, Frame, Icrc, Mtu, Operation, Packet, Position, Qpn, Roce};

/// The shortest Ethernet frame without its FCS, with room for a tag added after padding.
const PADDED_FRAME: usize = 64;
const MAD_LEN: usize = 256;

/// Offsets count from the start of the frame.
#[derive(Clone, Debug)]
pub(super) struct Sample<'a> {
    pub number: u64,
    /// The frame without its FCS.
    pub bytes: Cow<'a, [u8]>,
    pub has_ethernet: bool,
    pub layout: Layout,
    pub ip: usize,
    pub bth: usize,
    /// Where the datagram ends by its length field.
    pub end: usize,
    pub pad: usize,
    pub on_wire: u32,
    pub correct: u32,
    /// The one bit whose flip would make the ICRC right. Only a kept sample has it.
    pub flipped: Option<Bit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bit {
    pub byte: usize,
    pub mask: u8,
}

/// Whether the datagram's last four bytes can be an ICRC at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Room {
    Present,
    Unknown,
    /// They end in what looks like the pad.
    Doubtful,
    /// They belong to the packet, for the given reason.
    Lacking(&'static str),
}

impl<'a> Sample<'a> {
    /// `None` unless the packet has a whole BTH and a bad ICRC.
    pub fn new(frame: &Frame<'a>, roce: &Roce<'_>, number: u64) -> Option<Sample<'a>> {
        let Icrc::Bad { on_wire, correct } = roce.icrc() else {
            return None;
        };
        let end = roce.offset + roce.len;
        let bth = Bth::parse(frame.bytes.get(roce.offset..end)?)?;
        Some(Sample {
            number,
            bytes: Cow::Borrowed(frame.without_fcs(end)),
            has_ethernet: frame.ethernet.is_some(),
            layout: roce.layout()?,
            ip: roce.ip?.offset,
            bth: roce.offset,
            end,
            pad: bth.pad.into(),
            on_wire,
            correct,
            flipped: None,
        })
    }

    pub fn keep(&self) -> Sample<'static> {
        Sample {
            bytes: Cow::Owned(self.bytes.to_vec()),
            flipped: self.find_flipped_bit(),
            ..*self
        }
    }

    pub fn bth_end(&self) -> usize {
        self.bth + Bth::LEN
    }

    /// From the BTH to the end of the datagram.
    pub fn len(&self) -> usize {
        self.end - self.bth
    }

    pub fn difference(&self) -> u32 {
        self.on_wire ^ self.correct
    }

    pub fn word(&self, offset: usize) -> u16 {
        u16::from_be_bytes([self.bytes[offset], self.bytes[offset + 1]])
    }

    pub fn icrc_at(&self, offset: usize) -> Option<u32> {
        Some(u32::from_le_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }

    /// The four bytes after the datagram, unless they are Ethernet's padding.
    pub fn trailer(&self) -> Option<u32> {
        self.icrc_at(self.end)
            .filter(|&word| word != 0 || self.bytes.len() > PADDED_FRAME)
    }

    /// Looks from the BTH on: a bit of an outer header may be a field that was changed.
    fn find_flipped_bit(&self) -> Option<Bit> {
        let bit = |index: usize| Bit {
            byte: index / 8,
            mask: 1 << (index % 8),
        };
        let (difference, covered_bits) = (self.difference(), (self.end - icrc::LEN) * 8);
        if difference.is_power_of_two() {
            return Some(bit(covered_bits + difference.trailing_zeros() as usize));
        }
        let mut effect = 1;
        let index = (self.bth * 8..covered_bits).rev().find(|_| {
            effect = register::step(effect);
            effect == difference
        });
        let masked = |bit: &Bit| self.layout.masks().any(|m| self.ip + m.offset == bit.byte);
        index.map(bit).filter(|bit| !masked(bit))
    }

    pub fn room(&self) -> Room {
        let whole = &self.bytes[self.bth..self.end];
        let Ok(packet) = Packet::parse(whole) else {
            return Room::Unknown;
        };
        let Ok(with_icrc) = Packet::parse(&whole[..whole.len() - icrc::LEN]) else {
            return Room::Lacking("the datagram ends where its headers and pad do");
        };
        if due_length(&with_icrc).is_some() {
            return Room::Present;
        }
        if let Some(reason) = due_length(&packet) {
            return Room::Lacking(reason);
        }
        if ends_in_pattern(packet.payload) {
            return Room::Lacking("the payload's pattern runs on to the end of the datagram");
        }
        let ends_in_pad = |end: usize| whole[end - self.pad..end].iter().all(|&byte| byte == 0);
        if ends_in_pad(whole.len()) && !ends_in_pad(whole.len() - icrc::LEN) {
            return Room::Doubtful;
        }
        Room::Unknown
    }
}

/// Why the payload has just the length that its headers call for, if it has.
fn due_length(packet: &Packet<'_>) -> Option<&'static str> {
    let (headers, len) = (&packet.headers, packet.payload_len);
    let (operation, position) = (packet.opcode().operation(), packet.opcode().position());
    let (due, reason) = match headers.reth {
        _ if operation == Operation::Reserved => return None,
        _ if !operation.carries_payload() => (len == 0, "the datagram ends where its headers do"),
        _ if !position.ends() => (
            Mtu::from_bytes(len as u64).is_some(),
            "a whole path MTU of payload fills the datagram",
        ),
        Some(reth) if position == Position::Only => (
            reth.len as usize == len,
            "the payload that the DMA length announces fills the datagram",
        ),
        _ => (
            headers.bth.dest_qpn == Qpn::MANAGEMENT && len == MAD_LEN,
            "the management message fills the datagram",
        ),
    };
    due.then_some(reason)
}

/// Whether the last word continues a fill or a count. Zeros may be an ICRC never written.
fn ends_in_pattern(payload: &[u8]) -> bool {
    let Some(last) = payload.last_chunk::<12>() else {
        return false;
    };
    let rise = |index: usize| last[index + 4].wrapping_sub(last[index]);
    last[8..] != [0; 4] && (0..4).all(|index| rise(index) == rise(index + 4))
}
