//! The usual record of a large capture, which is read with less work than any record takes.

use std::time::Duration;

use super::Record;
use super::link_layer::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHERNET_HEADER_LEN};
use crate::wire::icrc::{self, Layout};
use crate::wire::{Bth, Icrc, Ip, Start, Udp, Vlan};

const FCS_LEN: usize = 4;
const ETHER_TYPE_VLAN: u16 = 0x8100;

/// A whole Ethernet frame with RoCE in plain IP and lengths that agree, and with no comment.
#[derive(Clone, Copy, Debug)]
pub struct Plain<'a> {
    pub about: About,
    pub bytes: &'a [u8],
    pub shape: Shape,
}

/// Where the IP packet lies in a plain frame.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    start: u8,
    end: u32,
    v4: bool,
}

/// All that its file says about a [`Plain`] frame.
#[derive(Clone, Copy, Debug)]
pub struct About {
    pub(super) number: u64,
    pub(super) time: Duration,
    pub(super) interface: u32,
    pub(super) len: u32,
}

impl About {
    /// `bytes` are those of the frame, or the first of them.
    #[inline(always)]
    pub fn record(self, bytes: &[u8]) -> Record<'_> {
        Record {
            number: self.number,
            time: Some(self.time),
            interface: self.interface,
            original_len: self.len as usize,
            ..Record::new(Start::Ethernet, bytes)
        }
    }
}

#[inline(always)]
fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

impl Shape {
    /// `None` unless the frame is plain. It then has no tunnel, and no room for another packet at
    /// its end.
    #[inline(always)]
    pub fn of(frame: &[u8], roce_port: u16) -> Option<Shape> {
        const UNTAGGED: usize = ETHERNET_HEADER_LEN;
        let link = frame.first_chunk::<{ UNTAGGED + Vlan::LEN }>()?;
        let (ether_type, start) = match word(link, UNTAGGED - 2) {
            ETHER_TYPE_VLAN => (word(link, link.len() - 2), link.len()),
            ether_type => (ether_type, UNTAGGED),
        };
        let (v4, udp, len) = match ether_type {
            ETHER_TYPE_IPV4 => {
                let head = frame[start..].first_chunk::<{ bth_offset(true) }>()?;
                matches!(head, [0x45, _, _, _, _, _, 0 | 0x40, 0, _, 17, ..]).then_some(())?;
                let len = usize::from(word(head, 2)).saturating_sub(Ip::plain_header_len(true));
                (true, head.last_chunk::<{ Udp::LEN }>()?, len)
            }
            ETHER_TYPE_IPV6 => {
                let head = frame[start..].first_chunk::<{ bth_offset(false) }>()?;
                matches!(head, [0x60..=0x6f, _, _, _, _, _, 17, ..]).then_some(())?;
                (false, head.last_chunk()?, word(head, 4).into())
            }
            _ => return None,
        };
        let end = start + Ip::plain_header_len(v4) + len;
        let is_plain = word(udp, 2) == roce_port
            && usize::from(word(udp, 4)) == len
            && len >= Udp::LEN + Bth::LEN + icrc::LEN
            && (end..=end + 2 * FCS_LEN).contains(&frame.len());
        is_plain.then_some(Shape {
            start: start as u8,
            end: end as u32,
            v4,
        })
    }

    #[inline(always)]
    pub fn icrc(self, frame: &[u8]) -> Icrc {
        let layout = Layout {
            ipv4: self.v4,
            udp: true,
            bth_offset: bth_offset(self.v4),
        };
        let datagram = &frame[self.start.into()..self.end as usize];
        let (covered, on_wire) = datagram.split_last_chunk().expect("it is plain");
        Icrc::of(icrc::compute(covered, layout), u32::from_le_bytes(*on_wire))
    }
}

/// From the IP header.
const fn bth_offset(v4: bool) -> usize {
    Ip::plain_header_len(v4) + Udp::LEN
}
