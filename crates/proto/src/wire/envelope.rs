//! Wraps a packet in Ethernet, IP and UDP, and appends its ICRC.

use std::net::IpAddr;

use bytes::BufMut;
use etherparse::{EtherType, IpNumber};

use super::icrc::{self, Layout};
use super::{Coalesced, Frame, Gid, Ip, Mac, Qpn, ROCE_PORT, Udp, Vlan, Vlans};

/// Everything in a frame that is not the packet itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source_mac: Mac,
    pub destination_mac: Mac,
    pub vlans: Vlans,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub ip_id: u16,
    pub source_port: u16,
    pub destination_port: u16,
}

impl Envelope {
    /// The ECN code with which a sender says that it reacts to congestion.
    pub const ECT_0: u8 = 0b10;
    const ETHERNET_LEN: usize = 14;
    const DONT_FRAGMENT: u16 = 0x4000;

    /// The DSCP of `traffic_class`, as we send it.
    pub const fn with_ect_0(traffic_class: u8) -> u8 {
        traffic_class & !0b11 | Self::ECT_0
    }

    /// With the fields that a ConnectX sends, and MACs made up from the addresses.
    pub fn between(source: IpAddr, destination: IpAddr) -> Envelope {
        let made_up = |ip: IpAddr| {
            let [.., a, b, c, d] = Gid::from(ip).0;
            Mac([0x02, 0x00, a, b, c, d])
        };
        Envelope {
            source_mac: made_up(source),
            destination_mac: if destination.is_multicast() {
                Mac::of_group(destination)
            } else {
                made_up(destination)
            },
            vlans: Vlans::NONE,
            source,
            destination,
            traffic_class: Self::ECT_0,
            hop_limit: 64,
            flow_label: 0,
            ip_id: 1,
            source_port: 0xc000,
            destination_port: ROCE_PORT,
        }
    }

    /// That of an Ethernet frame with RoCE v2 in it.
    pub fn of(frame: &Frame<'_>) -> Option<Envelope> {
        let (ethernet, ip, udp) = (frame.ethernet?, frame.ip?, frame.roce()?.udp?);
        Some(Envelope {
            source_mac: ethernet.source,
            destination_mac: ethernet.destination,
            vlans: ethernet.vlans,
            source: ip.source,
            destination: ip.destination,
            traffic_class: ip.traffic_class,
            hop_limit: ip.hop_limit,
            flow_label: ip.flow_label,
            ip_id: ip.id,
            source_port: udp.source_port,
            destination_port: udp.destination_port,
        })
    }

    fn is_v4(&self) -> bool {
        self.source.is_ipv4() && self.destination.is_ipv4()
    }

    /// Where the IP header starts in the frame.
    pub fn ip_offset(&self) -> usize {
        Self::ETHERNET_LEN + Vlan::LEN * self.vlans.as_slice().len()
    }

    /// Where the BTH starts in the frame.
    pub fn bth_offset(&self) -> usize {
        self.ip_offset() + Ip::plain_header_len(self.is_v4()) + Udp::LEN
    }

    /// The length of a frame whose packet is `packet_len` long from the BTH to the pad.
    pub fn frame_len(&self, packet_len: usize) -> usize {
        self.bth_offset() + packet_len + icrc::LEN
    }

    /// Completes `frame`, which is [`Self::frame_len`] long and already holds the packet at
    /// [`Self::bth_offset`].
    pub fn seal(&self, frame: &mut [u8]) {
        let template = self.template();
        template.write_headers(frame, self.ip_id, self.source_port);
        template.write_icrc(frame);
    }

    /// For all the frames that differ from this one only in length, IP ID and source port.
    pub fn template(&self) -> Template {
        let (mut bytes, ip_offset) = ([0; _], self.ip_offset());
        let mut out = &mut bytes[..];
        out.put_slice(&self.destination_mac.0);
        out.put_slice(&self.source_mac.0);
        for vlan in self.vlans.as_slice() {
            out.put_u16(vlan.tpid);
            out.put_u16(vlan.tci);
        }
        out.put_u16(if self.is_v4() {
            EtherType::IPV4.0
        } else {
            EtherType::IPV6.0
        });
        let ip_len = Envelope { ip_id: 0, ..*self }.write_ip_header(0, out);
        // NICs send no UDP checksum, over IPv6 either: the ICRC does its job.
        (&mut out[ip_len + 2..]).put_u16(self.destination_port);
        let layout = Layout {
            ipv4: self.is_v4(),
            udp: true,
            bth_offset: ip_len + Udp::LEN,
        };
        Template {
            bytes,
            ip_offset,
            layout,
        }
    }

    /// Writes the IP header for a UDP datagram of `udp_len` bytes, and returns its length.
    pub fn write_ip_header(&self, udp_len: u16, header: &mut [u8]) -> usize {
        let len = Ip::plain_header_len(self.is_v4());
        let mut out = &mut header[..len];
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            out.put_slice(&[0x45, self.traffic_class]);
            out.put_u16(udp_len.wrapping_add(len as u16));
            out.put_u16(self.ip_id);
            out.put_u16(Self::DONT_FRAGMENT);
            out.put_slice(&[self.hop_limit, IpNumber::UDP.0, 0, 0]);
            out.put_slice(&source.octets());
            out.put_slice(&destination.octets());
            let checksum = ipv4_checksum(&header[..len]);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        } else {
            out.put_u32(6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff);
            out.put_u16(udp_len);
            out.put_slice(&[IpNumber::UDP.0, self.hop_limit]);
            out.put_slice(&Gid::from(self.source).0);
            out.put_slice(&Gid::from(self.destination).0);
        }
        len
    }

    /// The whole frame for `packet`, which runs from the BTH to the pad.
    pub fn frame(&self, packet: &[u8]) -> Vec<u8> {
        let mut frame = vec![0; self.frame_len(packet.len())];
        frame[self.bth_offset()..][..packet.len()].copy_from_slice(packet);
        self.seal(&mut frame);
        frame
    }
}

/// The headers of an [`Envelope`] around an empty datagram.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    bytes: [u8; Coalesced::MAX_HEADERS_LEN],
    ip_offset: usize,
    layout: Layout,
}

impl Template {
    /// Where the BTH starts in the frame.
    #[inline]
    pub fn bth_offset(&self) -> usize {
        self.ip_offset + self.layout.bth_offset
    }

    /// The same as [`Self::write_headers`], but quicker, since it may write over the packet's place.
    #[inline]
    pub fn begin(&self, frame: &mut [u8], ip_id: u16, source_port: u16) {
        match frame.first_chunk_mut() {
            Some(start) => {
                *start = self.bytes;
                self.write_varying(frame, ip_id, source_port);
            }
            None => self.write_headers(frame, ip_id, source_port),
        }
    }

    /// Writes all that comes before the BTH in `frame`, which has its full length.
    pub fn write_headers(&self, frame: &mut [u8], ip_id: u16, source_port: u16) {
        frame[..self.bth_offset()].copy_from_slice(&self.bytes[..self.bth_offset()]);
        self.write_varying(frame, ip_id, source_port);
    }

    #[inline(always)]
    fn write_varying(&self, frame: &mut [u8], ip_id: u16, source_port: u16) {
        let (ip, udp) = (self.ip_offset, self.bth_offset() - Udp::LEN);
        let udp_len = (frame.len() - udp) as u16;
        put(frame, udp, source_port);
        put(frame, udp + 4, udp_len);
        if self.layout.ipv4 {
            let blank = !u16::from_be_bytes([self.bytes[ip + 10], self.bytes[ip + 11]]);
            let sum = u32::from(blank) + u32::from(udp_len) + u32::from(ip_id);
            put(frame, ip + 2, udp_len.wrapping_add((udp - ip) as u16));
            put(frame, ip + 4, ip_id);
            put(frame, ip + 10, checksum_of(sum));
        } else {
            put(frame, ip + 4, udp_len);
        }
    }

    /// For a frame that is complete but for that.
    #[inline]
    pub fn write_icrc(&self, frame: &mut [u8]) {
        let (covered, icrc) = frame.split_at_mut(frame.len() - icrc::LEN);
        icrc.copy_from_slice(&icrc::compute(&covered[self.ip_offset..], self.layout).to_le_bytes());
    }
}

#[inline]
pub(super) fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

impl Vlan {
    pub const MAX_PRIORITY: u8 = 7;
    const PRIORITY_SHIFT: u32 = 13;
}

impl Vlans {
    /// That of the outer tag, which a switch goes by, and 0 without one.
    pub fn priority(&self) -> u8 {
        (self.as_slice().first()).map_or(0, |tag| (tag.tci >> Vlan::PRIORITY_SHIFT) as u8)
    }

    /// Sets that priority. Where there is no tag, any but 0 takes one of VLAN 0.
    pub fn with_priority(self, priority: u8) -> Vlans {
        if priority == self.priority() {
            return self;
        }
        let mut tags = self.as_slice().iter().copied();
        let mut outer = tags.next().unwrap_or(Vlan::new(0));
        outer.tci &= (1 << Vlan::PRIORITY_SHIFT) - 1;
        outer.tci |= u16::from(priority) << Vlan::PRIORITY_SHIFT;
        tags.try_fold(outer.into(), Vlans::with).unwrap_or(self)
    }
}

/// What bytes 10 and 11 of an IPv4 header should hold, whatever they hold now.
#[inline(always)]
pub fn ipv4_checksum(header: &[u8]) -> u16 {
    checksum_of(sum_of(&header[..10]) + sum_of(&header[12..20]) + sum_of(&header[20..]))
}

/// Word by word, since wider loads would stall on the fields that were just stored.
#[inline(always)]
pub(super) fn sum_of(bytes: &[u8]) -> u32 {
    let words = bytes.as_chunks().0.iter();
    words.map(|word| u32::from(u16::from_be_bytes(*word))).sum()
}

#[inline]
pub(super) fn checksum_of(sum: u32) -> u16 {
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}

/// The UDP source port that Linux picks for a connection. It only spreads load over paths.
pub fn source_port(flow_label: u32, local: Qpn, remote: Qpn) -> u16 {
    let mut label = u64::from(flow_label);
    if label == 0 {
        label = u64::from(local.value()) * u64::from(remote.value());
        label ^= label >> 20;
        label ^= label >> 40;
    }
    label &= 0xf_ffff;
    0xc000 | (label & 0x3fff ^ label >> 14) as u16
}
