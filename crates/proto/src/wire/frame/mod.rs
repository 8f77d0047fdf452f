//! What a frame holds, from its Ethernet header to its RoCE packet.

mod parse;

use std::net::IpAddr;

use super::icrc::{self, Icrc, Layout};
use super::{Mac, Malformed, Packet, Vlans};

/// The header with which some bytes begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    Ethernet,
    Ip,
    /// RoCE v1's network header.
    Grh,
    /// The bytes run from the BTH to the ICRC, which cannot be checked without the IP header.
    Bth,
}

/// A parsed frame, which borrows its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    pub ethernet: Option<Ethernet>,
    /// The IP header, or RoCE v1's GRH.
    pub ip: Option<Ip>,
    pub content: Content<'a>,
}

/// An Ethernet header with its VLAN tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    pub destination: Mac,
    pub source: Mac,
    pub vlans: Vlans,
    pub ether_type: u16,
}

/// An IPv4 header, an IPv6 header or a GRH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// Where the header starts in the frame.
    pub offset: usize,
    /// With options or extension headers.
    pub header_len: usize,
    /// The length of header and payload, as the header states it.
    pub total_len: usize,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    /// The header has IPv4's form. A GRH has IPv6's, whatever addresses it holds.
    pub v4: bool,
    /// Zero in IPv6.
    pub id: u16,
    /// Always true in IPv6.
    pub dont_fragment: bool,
    pub fragment: bool,
}

impl Ip {
    pub const fn plain_header_len(v4: bool) -> usize {
        if v4 { 20 } else { 40 }
    }

    /// IPv4 options or IPv6 extension headers.
    pub const fn has_options(&self) -> bool {
        self.header_len > Self::plain_header_len(self.v4)
    }
}

/// A UDP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Udp {
    /// Where the header starts in the frame.
    pub offset: usize,
    pub source_port: u16,
    pub destination_port: u16,
    /// The length of header and payload, as the header states it.
    pub len: u16,
    pub checksum: u16,
}

impl Udp {
    pub const LEN: usize = 8;
}

/// A TCP segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tcp<'a> {
    pub source_port: u16,
    pub destination_port: u16,
    pub sequence: u32,
    pub syn: bool,
    pub ack: bool,
    pub fin: bool,
    pub reset: bool,
    /// As much as was captured.
    pub payload: &'a [u8],
}

/// An ARP request or reply, or their IPv6 equivalents: a neighbour solicitation or advertisement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp {
    pub is_request: bool,
    pub asker: IpAddr,
    /// The address that is asked for, or answered for.
    pub wanted: IpAddr,
    /// The MAC of the frame's sender, where the message gives it.
    pub mac: Option<Mac>,
}

/// An ICMP or ICMPv6 message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icmp<'a> {
    pub kind: u8,
    pub code: u8,
    /// What follows the eight-byte header: in an error, the start of the offending packet.
    pub body: &'a [u8],
}

/// What a [`Frame`] carries.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    Roce(Roce<'a>),
    /// To another port than RoCE's.
    Udp(Udp),
    Tcp(Tcp<'a>),
    Arp(Arp),
    Icmp(Icmp<'a>),
    /// Another EtherType or IP protocol, or a fragment after the first.
    Other,
    /// The named header is cut short or is not what the one before it announced.
    Unreadable(&'static str),
}

/// A RoCE packet within its frame.
#[derive(Clone, Copy, Debug)]
pub struct Roce<'a> {
    frame: &'a [u8],
    /// `None` when the bytes start at the BTH.
    pub ip: Option<Ip>,
    /// `None` for RoCE v1, and when the bytes start at the BTH.
    pub udp: Option<Udp>,
    /// Where the BTH starts in the frame.
    pub offset: usize,
    /// From the BTH to the end of the ICRC, as the length field states it. The frame's own
    /// end says nothing: Ethernet padding or an FCS may follow.
    pub len: usize,
}

impl<'a> Roce<'a> {
    pub fn is_v1(&self) -> bool {
        self.ip.is_some() && self.udp.is_none()
    }

    /// The same packet, taken to be of another length.
    pub fn with_len(&self, len: usize) -> Roce<'a> {
        Roce { len, ..*self }
    }

    /// Where the ICRC starts in the frame.
    #[inline(always)]
    pub fn icrc_offset(&self) -> usize {
        self.offset + self.len.saturating_sub(icrc::LEN)
    }

    /// From the BTH to the pad, as far as the frame holds it.
    #[inline(always)]
    pub fn transport(&self) -> &'a [u8] {
        &self.frame[self.offset..self.icrc_offset().min(self.frame.len())]
    }

    #[inline(always)]
    pub fn packet(&self) -> Result<Packet<'a>, Malformed> {
        Packet::parse_prefix(self.transport(), self.icrc_offset() - self.offset)
    }

    pub fn layout(&self) -> Option<Layout> {
        let ip = self.ip?;
        Some(Layout {
            ipv4: ip.v4,
            udp: self.udp.is_some(),
            bth_offset: self.offset - ip.offset,
        })
    }

    /// From the IP header to the pad, if the frame holds all of it.
    pub fn covered(&self) -> Option<&'a [u8]> {
        self.frame.get(self.ip?.offset..self.icrc_offset())
    }

    #[inline(always)]
    pub fn icrc_on_wire(&self) -> Option<u32> {
        let bytes = self.frame.get(self.icrc_offset()..self.offset + self.len)?;
        Some(u32::from_le_bytes(bytes.try_into().ok()?))
    }

    pub fn icrc(&self) -> Icrc {
        let (Some(on_wire), Some(covered), Some(layout)) =
            (self.icrc_on_wire(), self.covered(), self.layout())
        else {
            return Icrc::Unchecked;
        };
        Icrc::of(icrc::compute(covered, layout), on_wire)
    }
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn roce(&self) -> Option<&Roce<'a>> {
        match &self.content {
            Content::Roce(roce) => Some(roce),
            _ => None,
        }
    }

    /// The bytes before the FCS, if a right one follows the datagram that ends at `end`. A tap's
    /// trailer may come after it.
    pub fn without_fcs(&self, end: usize) -> &'a [u8] {
        const PADDED: usize = 60;
        let places = [self.bytes.len().saturating_sub(4), end, PADDED];
        let places = places
            .into_iter()
            .filter(|at| self.ethernet.is_some() && *at >= end);
        let mut splits = places.filter_map(|at| self.bytes.split_at_checked(at));
        let found =
            splits.find(|(frame, rest)| rest.starts_with(&crc32fast::hash(frame).to_le_bytes()));
        found.map_or(self.bytes, |(frame, _)| frame)
    }
}
