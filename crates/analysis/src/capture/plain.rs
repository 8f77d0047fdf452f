//! The usual record of a large capture, which is read with less work than any record takes.

use std::time::Duration;

use super::Record;
use super::link_layer::{ETHER_TYPE_IPV4, ETHERNET_HEADER_LEN as IP};
use crate::wire::icrc::{self, Layout};
use crate::wire::{Bth, Ip, Start, Udp};

const UDP: usize = IP + Ip::plain_header_len(true);
const BTH: usize = UDP + Udp::LEN;
const FCS_LEN: usize = 4;

/// A whole Ethernet frame with RoCE in plain IPv4 and lengths that agree, and with no comment.
#[derive(Clone, Copy, Debug)]
pub struct Plain<'a> {
    pub about: About,
    pub bytes: &'a [u8],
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
fn word(frame: &[u8], at: usize) -> usize {
    u16::from_be_bytes([frame[at], frame[at + 1]]).into()
}

/// Whether a frame is plain. It then has no tunnel, and no room for another packet at its end.
#[inline(always)]
pub fn is_plain(frame: &[u8], roce_port: u16) -> bool {
    let Some(head) = frame.first_chunk::<BTH>() else {
        return false;
    };
    let end = IP + word(head, IP + 2);
    word(head, IP - 2) == usize::from(ETHER_TYPE_IPV4)
        && matches!(head[IP..], [0x45, _, _, _, _, _, 0 | 0x40, 0, _, 17, ..])
        && word(head, UDP + 2) == usize::from(roce_port)
        && UDP + word(head, UDP + 4) == end
        && end >= BTH + Bth::LEN + icrc::LEN
        && (end..=end + 2 * FCS_LEN).contains(&frame.len())
}

impl<'a> Plain<'a> {
    /// From the IP header to the pad, and the ICRC on the wire.
    #[inline(always)]
    fn parts(&self) -> (&'a [u8], u32) {
        let datagram = &self.bytes[IP..][..word(self.bytes, IP + 2)];
        let (covered, icrc) = datagram.split_last_chunk().expect("it is plain");
        (covered, u32::from_le_bytes(*icrc))
    }

    /// From the BTH to the pad.
    #[inline(always)]
    pub fn transport(&self) -> &'a [u8] {
        &self.parts().0[BTH - IP..]
    }

    /// The ICRC on the wire, and the correct one.
    #[inline(always)]
    pub fn icrcs(&self) -> (u32, u32) {
        let layout = Layout {
            ipv4: true,
            udp: true,
            bth_offset: BTH - IP,
        };
        let (covered, on_wire) = self.parts();
        (on_wire, icrc::compute(covered, layout))
    }
}
