//! Finds the RoCE packet in a frame, or says what else the frame holds.
//!
//! Parsing is lax: lengths and checksums are reported as they stand, for `rules` to judge.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    ArpPacketSlice, EtherType, Ethernet2HeaderSlice, IpNumber, Ipv4HeaderSlice,
    Ipv6ExtensionsSlice, Ipv6HeaderSlice, TcpHeaderSlice, UdpHeaderSlice,
};

use super::{Arp, Content, Ethernet, Frame, Icmp, Ip, Roce, Start, Tcp, Udp};
use crate::wire::{Mac, ROCE_V1_ETHERTYPE, Vlan, Vlans};

impl<'a> Frame<'a> {
    /// `roce_port` is the UDP destination port that counts as RoCE v2.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], start: Start, roce_port: u16) -> Frame<'a> {
        if start == Start::Ethernet
            && let Some(frame) = Self::parse_roce(bytes, true, roce_port)
        {
            return frame;
        }
        Self::parse_any(bytes, start, roce_port)
    }

    /// As [`Self::parse`], but only for an Ethernet frame with RoCE v2 in this version of IP, and
    /// with no fragment, option or extension. It calls nothing, so its fields can stay in registers.
    #[inline(always)]
    pub fn parse_roce(bytes: &'a [u8], v4: bool, roce_port: u16) -> Option<Frame<'a>> {
        let (ethernet, offset) = read_link(bytes).ok()?;
        let ip = match EtherType(ethernet.ether_type) {
            EtherType::IPV4 if v4 => read_ipv4(bytes, offset)?.0,
            EtherType::IPV6 if !v4 => read_ipv6(bytes, offset)?,
            _ => return None,
        };
        (!ip.has_options() && !ip.fragment && ip.protocol == IpNumber::UDP.0).then_some(())?;
        // The compiler does not see for itself that the length is now known.
        let header_len = Ip::plain_header_len(v4);
        let (ip, udp) = (
            Ip { header_len, ..ip },
            read_udp(bytes, offset + header_len)?,
        );
        (udp.destination_port == roce_port).then_some(Frame {
            bytes,
            ethernet: Some(ethernet),
            ip: Some(ip),
            content: Content::Roce(Roce::in_datagram(bytes, Some(ip), udp)),
        })
    }

    #[inline(never)]
    pub(in crate::wire) fn parse_any(bytes: &'a [u8], start: Start, roce_port: u16) -> Frame<'a> {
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
            Start::Bth => Ok(frame.roce_at(0, bytes.len())),
        };
        frame.content = content.unwrap_or_else(Content::Unreadable);
        frame
    }

    #[inline(always)]
    fn roce_at(&self, offset: usize, len: usize) -> Content<'a> {
        Content::Roce(Roce {
            frame: self.bytes,
            ip: self.ip,
            udp: None,
            offset,
            len,
        })
    }

    #[inline(always)]
    fn read_ethernet(&mut self, roce_port: u16) -> Result<Content<'a>, &'static str> {
        let (ethernet, offset) = read_link(self.bytes)?;
        self.ethernet = Some(ethernet);
        match EtherType(ethernet.ether_type) {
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
            IpNumber::UDP => Ok(match read_udp(self.bytes, offset).ok_or("UDP")? {
                udp if udp.destination_port == roce_port => {
                    Content::Roce(Roce::in_datagram(self.bytes, self.ip, udp))
                }
                udp => Content::Udp(udp),
            }),
            IpNumber::TCP => read_tcp(payload).map(Content::Tcp).ok_or("TCP"),
            IpNumber::ICMP | IpNumber::IPV6_ICMP => read_icmp(payload, &ip).ok_or("ICMP"),
            _ => Ok(Content::Other),
        }
    }
}

impl<'a> Roce<'a> {
    #[inline(always)]
    fn in_datagram(frame: &'a [u8], ip: Option<Ip>, udp: Udp) -> Roce<'a> {
        Roce {
            frame,
            ip,
            udp: Some(udp),
            offset: udp.offset + Udp::LEN,
            len: usize::from(udp.len).saturating_sub(Udp::LEN),
        }
    }
}

/// The Ethernet header, and its length with the VLAN tags.
#[inline(always)]
fn read_link(frame: &[u8]) -> Result<(Ethernet, usize), &'static str> {
    let header = Ethernet2HeaderSlice::from_slice(frame).map_err(|_| "Ethernet")?;
    let (mut ether_type, mut offset, mut vlans) =
        (header.ether_type().0, header.slice().len(), Vlans::NONE);
    while ether_type != EtherType::IPV4.0
        && Vlan::TPIDS.map(|tpid| tpid == ether_type) != [false; 3]
    {
        let &[a, b, c, d] = frame[offset..].first_chunk().ok_or("VLAN")?;
        vlans = vlans
            .with(Vlan {
                tpid: ether_type,
                tci: u16::from_be_bytes([a, b]),
            })
            .ok_or("VLAN")?;
        ether_type = u16::from_be_bytes([c, d]);
        offset += Vlan::LEN;
    }
    let ethernet = Ethernet {
        destination: Mac(header.destination()),
        source: Mac(header.source()),
        vlans,
        ether_type,
    };
    Ok((ethernet, offset))
}

#[inline(always)]
fn read_udp(frame: &[u8], offset: usize) -> Option<Udp> {
    let header = UdpHeaderSlice::from_slice(&frame[offset..]).ok()?;
    Some(Udp {
        offset,
        source_port: header.source_port(),
        destination_port: header.destination_port(),
        len: header.length(),
        checksum: header.checksum(),
    })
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

#[inline(always)]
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
