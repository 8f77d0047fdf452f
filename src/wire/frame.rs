//! Finds the RoCE packet in a frame, or says what else the frame holds.
//!
//! Parsing is lax: lengths and checksums are reported as they stand, for `rules` to judge.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpPacketSlice, EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice,
    Ipv6ExtensionsSlice, Ipv6HeaderSlice, TcpHeaderSlice, UdpHeaderSlice,
};

use super::icrc::{self, Icrc, Layout};
use super::{Mac, Malformed, Packet, ROCE_V1_ETHERTYPE, Vlan, Vlans};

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

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    pub ethernet: Option<Ethernet>,
    /// The IP header, or RoCE v1's GRH.
    pub ip: Option<Ip>,
    pub content: Content<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    pub destination: Mac,
    pub source: Mac,
    pub vlans: Vlans,
    pub ether_type: u16,
}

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

/// An ARP request or reply, or their IPv6 twins: a neighbour solicitation or advertisement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp {
    pub is_request: bool,
    pub asker: IpAddr,
    /// The address that is asked for, or answered for.
    pub wanted: IpAddr,
    /// The MAC of the frame's sender, where the message gives it.
    pub mac: Option<Mac>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Icmp<'a> {
    pub kind: u8,
    pub code: u8,
    /// What follows the eight-byte header: in an error, the start of the offending packet.
    pub body: &'a [u8],
}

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
    pub fn icrc_offset(&self) -> usize {
        self.offset + self.len.saturating_sub(icrc::LEN)
    }

    /// From the BTH to the pad, as far as the frame holds it.
    pub fn transport(&self) -> &'a [u8] {
        &self.frame[self.offset..self.icrc_offset().min(self.frame.len())]
    }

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
        match icrc::compute(covered, layout) {
            correct if correct == on_wire => Icrc::Good,
            correct => Icrc::Bad { on_wire, correct },
        }
    }
}

impl<'a> Frame<'a> {
    /// `roce_port` is the UDP destination port that counts as RoCE v2.
    pub fn parse(bytes: &'a [u8], start: Start, roce_port: u16) -> Frame<'a> {
        let mut frame = Frame {
            bytes,
            ethernet: None,
            ip: None,
            content: Content::Other,
        };
        let content = match start {
            Start::Ethernet => frame.read_ethernet(roce_port),
            Start::Ip => {
                let v4 = bytes.first().is_some_and(|first| first >> 4 == 4);
                frame.read_ip(0, v4, roce_port)
            }
            Start::Grh => frame.read_grh(0),
            Start::Bth => Ok(frame.roce_at(0, bytes.len(), None)),
        };
        frame.content = content.unwrap_or_else(Content::Unreadable);
        frame
    }

    pub fn roce(&self) -> Option<&Roce<'a>> {
        match &self.content {
            Content::Roce(roce) => Some(roce),
            _ => None,
        }
    }

    /// The bytes without an FCS, if a right one follows the datagram that ends at `end`.
    pub fn without_fcs(&self, end: usize) -> &'a [u8] {
        match self.bytes.split_last_chunk() {
            Some((rest, fcs))
                if self.ethernet.is_some()
                    && rest.len() >= end
                    && crc32fast::hash(rest).to_le_bytes() == *fcs =>
            {
                rest
            }
            _ => self.bytes,
        }
    }

    #[inline(always)]
    fn roce_at(&self, offset: usize, len: usize, udp: Option<Udp>) -> Content<'a> {
        Content::Roce(Roce {
            frame: self.bytes,
            ip: self.ip,
            udp,
            offset,
            len,
        })
    }

    #[inline(always)]
    fn read_ethernet(&mut self, roce_port: u16) -> Result<Content<'a>, &'static str> {
        let header = Ethernet2HeaderSlice::from_slice(self.bytes).map_err(|_| "Ethernet")?;
        let (mut ether_type, mut offset, mut vlans) =
            (header.ether_type().0, header.slice().len(), Vlans::NONE);
        while Vlan::TPIDS.contains(&ether_type) {
            let &[a, b, c, d] = self.bytes[offset..].first_chunk().ok_or("VLAN")?;
            vlans = vlans
                .with(Vlan {
                    tpid: ether_type,
                    tci: u16::from_be_bytes([a, b]),
                })
                .ok_or("VLAN")?;
            ether_type = u16::from_be_bytes([c, d]);
            offset += Vlan::LEN;
        }
        let (destination, source) = (Mac(header.destination()), Mac(header.source()));
        self.ethernet = Some(Ethernet {
            destination,
            source,
            vlans,
            ether_type,
        });
        match EtherType(ether_type) {
            EtherType::IPV4 => self.read_ip(offset, true, roce_port),
            EtherType::IPV6 => self.read_ip(offset, false, roce_port),
            EtherType::ARP => read_arp(&self.bytes[offset..])
                .map(Content::Arp)
                .ok_or("ARP"),
            EtherType(ROCE_V1_ETHERTYPE) => self.read_grh(offset),
            _ => Ok(Content::Other),
        }
    }

    fn read_grh(&mut self, offset: usize) -> Result<Content<'a>, &'static str> {
        let mut grh = read_ipv6(self.bytes, offset).ok_or("GRH")?;
        (grh.source, grh.destination) = (grh.source.to_canonical(), grh.destination.to_canonical());
        self.ip = Some(grh);
        Ok(self.roce_at(
            offset + grh.header_len,
            grh.total_len.saturating_sub(grh.header_len),
            None,
        ))
    }

    #[inline(always)]
    fn read_ip(
        &mut self,
        offset: usize,
        v4: bool,
        roce_port: u16,
    ) -> Result<Content<'a>, &'static str> {
        let (ip, is_later_fragment) = if v4 {
            read_ipv4(self.bytes, offset).ok_or("IPv4")?
        } else {
            read_ipv6(self.bytes, offset)
                .and_then(|ip| skip_extensions(self.bytes, ip))
                .ok_or("IPv6")?
        };
        self.ip = Some(ip);
        let offset = ip.offset + ip.header_len;
        // Segmentation offload leaves a length of zero in a capture.
        let end = if ip.total_len < ip.header_len {
            self.bytes.len()
        } else {
            ip.offset + ip.total_len
        };
        let payload = &self.bytes[offset..end.min(self.bytes.len())];
        match IpNumber(ip.protocol) {
            _ if is_later_fragment => Ok(Content::Other),
            IpNumber::UDP => self.read_udp(offset, roce_port),
            IpNumber::TCP => read_tcp(payload).map(Content::Tcp).ok_or("TCP"),
            IpNumber::ICMP | IpNumber::IPV6_ICMP => read_icmp(payload, &ip).ok_or("ICMP"),
            _ => Ok(Content::Other),
        }
    }

    #[inline(always)]
    fn read_udp(&self, offset: usize, roce_port: u16) -> Result<Content<'a>, &'static str> {
        let header = UdpHeaderSlice::from_slice(&self.bytes[offset..]).map_err(|_| "UDP")?;
        let udp = Udp {
            offset,
            source_port: header.source_port(),
            destination_port: header.destination_port(),
            len: header.length(),
            checksum: header.checksum(),
        };
        Ok(if udp.destination_port == roce_port {
            self.roce_at(
                offset + Udp::LEN,
                usize::from(udp.len).saturating_sub(Udp::LEN),
                Some(udp),
            )
        } else {
            Content::Udp(udp)
        })
    }
}

/// The header, and whether this is a fragment after the first.
#[inline(always)]
fn read_ipv4(frame: &[u8], offset: usize) -> Option<(Ip, bool)> {
    let header = Ipv4HeaderSlice::from_slice(&frame[offset..]).ok()?;
    let ip = Ip {
        offset,
        header_len: header.slice().len(),
        total_len: header.total_len().into(),
        source: header.source_addr().into(),
        destination: header.destination_addr().into(),
        protocol: header.protocol().0,
        traffic_class: header.slice()[1],
        hop_limit: header.ttl(),
        flow_label: 0,
        v4: true,
        id: header.identification(),
        dont_fragment: header.dont_fragment(),
        fragment: header.is_fragmenting_payload(),
    };
    Some((ip, header.fragments_offset().value() != 0))
}

fn read_ipv6(frame: &[u8], offset: usize) -> Option<Ip> {
    let header = Ipv6HeaderSlice::from_slice(&frame[offset..]).ok()?;
    Some(Ip {
        offset,
        header_len: header.slice().len(),
        total_len: header.slice().len() + usize::from(header.payload_length()),
        source: header.source_addr().into(),
        destination: header.destination_addr().into(),
        protocol: header.next_header().0,
        traffic_class: header.traffic_class(),
        hop_limit: header.hop_limit(),
        flow_label: header.flow_label().value(),
        v4: false,
        id: 0,
        dont_fragment: true,
        fragment: false,
    })
}

/// The header with its extensions counted in, and whether this is a fragment after the first.
fn skip_extensions(frame: &[u8], ip: Ip) -> Option<(Ip, bool)> {
    let rest = &frame[ip.offset + ip.header_len..];
    let (extensions, protocol, _) =
        Ipv6ExtensionsSlice::from_slice(IpNumber(ip.protocol), rest).ok()?;
    let ip = Ip {
        header_len: ip.header_len + extensions.slice().len(),
        protocol: protocol.0,
        fragment: extensions.is_fragmenting_payload(),
        ..ip
    };
    let is_later_fragment = extensions.into_iter().any(|extension| {
        matches!(extension, etherparse::Ipv6ExtensionSlice::Fragment(header) if header.fragment_offset().value() != 0)
    });
    Some((ip, is_later_fragment))
}

fn read_tcp(segment: &[u8]) -> Option<Tcp<'_>> {
    let header = TcpHeaderSlice::from_slice(segment).ok()?;
    Some(Tcp {
        source_port: header.source_port(),
        destination_port: header.destination_port(),
        sequence: header.sequence_number(),
        syn: header.syn(),
        ack: header.ack(),
        fin: header.fin(),
        reset: header.rst(),
        payload: &segment[header.slice().len()..],
    })
}

fn read_arp(bytes: &[u8]) -> Option<Arp> {
    let arp = ArpPacketSlice::from_slice(bytes).ok()?;
    let address = |bytes: &[u8]| {
        Some(IpAddr::from(Ipv4Addr::from(
            <[u8; 4]>::try_from(bytes).ok()?,
        )))
    };
    let (sender, target) = (
        address(arp.sender_protocol_addr())?,
        address(arp.target_protocol_addr())?,
    );
    let is_request = arp.operation() == etherparse::ArpOperation::REQUEST;
    let (asker, wanted) = if is_request {
        (sender, target)
    } else {
        (target, sender)
    };
    Some(Arp {
        is_request,
        asker,
        wanted,
        mac: arp.sender_hw_addr().try_into().ok().map(Mac),
    })
}

fn read_icmp<'a>(message: &'a [u8], ip: &Ip) -> Option<Content<'a>> {
    const SOLICITATION: u8 = 135;
    const ADVERTISEMENT: u8 = 136;
    let (&[kind, code, ..], body) = message.split_first_chunk::<8>()?;
    if ip.v4 || ![SOLICITATION, ADVERTISEMENT].contains(&kind) {
        return Some(Content::Icmp(Icmp { kind, code, body }));
    }
    let (wanted, options) = body.split_first_chunk::<16>()?;
    let mac = match options.first_chunk::<8>() {
        Some([1 | 2, 1, mac @ ..]) => Some(Mac(*mac)),
        _ => None,
    };
    let is_request = kind == SOLICITATION;
    let asker = if is_request {
        ip.source
    } else {
        ip.destination
    };
    Some(Content::Arp(Arp {
        is_request,
        asker,
        wanted: Ipv6Addr::from(*wanted).into(),
        mac,
    }))
}
