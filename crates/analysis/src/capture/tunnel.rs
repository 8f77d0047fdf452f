//! Frames inside a tunnel, or inside the encapsulation of a switch's mirror.

use super::link_layer::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, claimed_len};
use super::source::Endian::Big;
use super::{Record, hidden, plain};
use crate::wire::{Content, Frame, Ip, Start, Udp, Vlan};

/// The most layers inside one frame. A tunnel is usually two: its header and its frame.
const MAX_DEPTH: usize = 32;

const ETHER_TYPE_MPLS: u16 = 0x8847;
const ETHER_TYPE_MPLS_MULTICAST: u16 = 0x8848;
const ETHER_TYPE_NSH: u16 = 0x894f;
const ETHER_TYPE_MACSEC: u16 = 0x88e5;

/// Why a frame that may hold RoCE cannot be opened. It completes "the frame".
pub type Unreadable = &'static str;
const CUT: Unreadable = "ends inside its tunnel headers";
const ENCRYPTED: Unreadable = "is encrypted with IPsec or MACsec";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layer {
    Frame(Start),
    Gre,
    Vxlan,
    Geneve,
    Mpls,
    Nsh,
    Tzsp,
}

/// One tunnel header.
struct Header {
    name: &'static str,
    len: usize,
    next: Layer,
    /// The header says that only the start of the frame follows.
    truncated: bool,
}

impl Header {
    fn new(name: &'static str, len: usize, next: Layer) -> Header {
        Header {
            name,
            len,
            next,
            truncated: false,
        }
    }
}

/// `None` for a tunnel's own traffic, such as a keepalive.
type Opened = Result<Option<Header>, Unreadable>;

/// Replaces a record by the innermost frame that it holds, and tells `found` each tunnel's name.
/// Returns whether another RoCE packet follows a datagram's end, where no receiver looks.
#[inline(always)]
pub fn unwrap(
    record: &mut Record<'_>,
    roce_port: u16,
    found: impl FnMut(&'static str),
) -> Result<bool, Unreadable> {
    match record.start == Start::Ethernet && plain::Shape::of(record.bytes, roce_port).is_some() {
        true => Ok(false),
        false => unwrap_any(record, roce_port, found),
    }
}

#[inline(never)]
fn unwrap_any(
    record: &mut Record<'_>,
    roce_port: u16,
    mut found: impl FnMut(&'static str),
) -> Result<bool, Unreadable> {
    let (mut depth, mut is_joined) = (0, false);
    loop {
        let frame = Frame::parse(record.bytes, record.start, roce_port);
        is_joined |= hidden::is_joined(&frame, record.is_cut(), roce_port);
        if frame.roce().is_some() {
            return Ok(is_joined);
        }
        let mut inner = *record;
        let Some(mut layer) = enter(&frame, &mut inner, roce_port)? else {
            return match !is_joined && hidden::is_wrapped(&frame, roce_port) {
                true => Err("holds RoCE behind a header that is wrong or not known"),
                false => Ok(is_joined),
            };
        };
        if matches!(layer, Layer::Frame(_)) {
            found("IP");
        }
        let mut truncated = frame.ip.is_some_and(|ip| ip.fragment);
        let start = loop {
            depth += 1;
            if depth > MAX_DEPTH {
                return Err("has too many tunnel headers");
            }
            let header = match layer {
                _ if inner.bytes.is_empty() => return Err(CUT),
                Layer::Frame(start) => break start,
                Layer::Gre => gre(inner.bytes),
                Layer::Vxlan => vxlan(inner.bytes),
                Layer::Geneve => geneve(inner.bytes),
                Layer::Mpls => mpls(inner.bytes, roce_port),
                Layer::Nsh => nsh(inner.bytes),
                Layer::Tzsp => tzsp(inner.bytes),
            };
            let Some(header) = header? else {
                return Ok(is_joined);
            };
            found(header.name);
            inner.strip(header.len, inner.start);
            (layer, truncated) = (header.next, truncated || header.truncated);
        };
        (inner.start, inner.made_up_macs) = (start, false);
        if truncated {
            let whole = claimed_len(inner.bytes, start).unwrap_or(inner.bytes.len() + 1);
            inner.original_len = inner.original_len.max(whole);
        }
        *record = inner;
    }
}

/// Says which tunnel a frame carries, and narrows `inner` to it.
fn enter(
    frame: &Frame<'_>,
    inner: &mut Record<'_>,
    roce_port: u16,
) -> Result<Option<Layer>, Unreadable> {
    // What follows the outer packet is the padding or the FCS of the outer link.
    let (layer, begin, end) = match (frame.ip, frame.ethernet) {
        (Some(ip), _) => {
            let Some((layer, begin)) = in_ip(frame, &ip, roce_port)? else {
                return Ok(None);
            };
            // Segmentation offload leaves a length of zero.
            let has_len = ip.total_len > ip.header_len;
            (layer, begin, has_len.then_some(ip.offset + ip.total_len))
        }
        (None, Some(ethernet)) => {
            let layer = match ethernet.ether_type {
                ETHER_TYPE_MPLS | ETHER_TYPE_MPLS_MULTICAST => Layer::Mpls,
                ETHER_TYPE_NSH => Layer::Nsh,
                ETHER_TYPE_MACSEC => return Err(ENCRYPTED),
                _ => return Ok(None),
            };
            let is_tag = |at: &usize| Vlan::TPIDS.contains(&Big.u16(frame.bytes, *at));
            let tags = (12..).step_by(Vlan::LEN).take_while(is_tag).count();
            let begin = 14 + tags * Vlan::LEN;
            let end = frame.without_fcs(begin).len();
            (layer, begin, (end < frame.bytes.len()).then_some(end))
        }
        (None, None) => return Ok(None),
    };
    if let Some(end) = end {
        inner.bytes = inner.bytes.get(..end).unwrap_or(inner.bytes);
        inner.original_len = end;
    }
    inner.strip(begin, inner.start);
    Ok(Some(layer))
}

/// The tunnel in an IP packet, and where it begins.
fn in_ip(frame: &Frame<'_>, ip: &Ip, roce_port: u16) -> Result<Option<(Layer, usize)>, Unreadable> {
    if let Content::Udp(udp) = frame.content {
        let begin = udp.offset + Udp::LEN;
        let payload = &frame.bytes[begin..];
        // Through a NAT, ESP shares a port with IKE, which begins with zeros, and with keepalives.
        let is_esp = udp.destination_port == 4500 && udp.len > 16 && Big.u32(payload, 0) != 0;
        if is_esp && !has_default_pkey(payload) {
            return Err(ENCRYPTED);
        }
        let layer = in_udp(udp.destination_port, payload, roce_port);
        return Ok(layer.map(|layer| (layer, begin)));
    }
    let layer = match ip.protocol {
        4 | 41 => Layer::Frame(Start::Ip),
        47 => Layer::Gre,
        50 => return Err(ENCRYPTED),
        137 => Layer::Mpls,
        143 => Layer::Frame(Start::Ethernet),
        _ => return Ok(None),
    };
    let begin = ip.offset + ip.header_len;
    // IPv6 has the fragment header last, with the offset in its upper 13 bits.
    let fragment_offset = match ip.v4 {
        true => Big.u16(frame.bytes, ip.offset + 6) & 0x1fff,
        false => Big.u16(frame.bytes, begin - 6) >> 3,
    };
    if ip.fragment && fragment_offset != 0 {
        return Err("is a later fragment of a tunnel's packet");
    }
    Ok(Some((layer, begin)))
}

/// VXLAN's ports lie next to RoCE's, and a packet that was sent there by mistake is a finding.
fn has_default_pkey(payload: &[u8]) -> bool {
    Big.u16(payload, 2) & 0x7fff == 0x7fff
}

fn in_udp(port: u16, payload: &[u8], roce_port: u16) -> Option<Layer> {
    let has_vni = payload.first().is_none_or(|flags| flags & 0x08 != 0);
    let holds_roce = || {
        let inner = payload.get(8..).unwrap_or_default();
        Frame::parse(inner, Start::Ethernet, roce_port)
            .roce()
            .is_some()
    };
    match port {
        6635 => Some(Layer::Mpls),
        _ if has_default_pkey(payload) => None,
        // The last is Linux's default.
        4789 | 4790 | 8472 if has_vni => Some(Layer::Vxlan),
        4754 => Some(Layer::Gre),
        6081 => Some(Layer::Geneve),
        37008 => Some(Layer::Tzsp),
        _ => (payload.starts_with(&[0x08, 0, 0, 0]) && holds_roce()).then_some(Layer::Vxlan),
    }
}

fn by_ether_type(ether_type: u16) -> Option<Layer> {
    match ether_type {
        // Transparent bridging, and the number that Mellanox switches use for the same.
        0x6558 | 0x8949 => Some(Layer::Frame(Start::Ethernet)),
        ETHER_TYPE_IPV4 | ETHER_TYPE_IPV6 => Some(Layer::Frame(Start::Ip)),
        ETHER_TYPE_MPLS | ETHER_TYPE_MPLS_MULTICAST => Some(Layer::Mpls),
        ETHER_TYPE_NSH => Some(Layer::Nsh),
        _ => None,
    }
}

/// VXLAN-GPE and NSH number their payloads alike.
fn by_next_protocol(number: u8) -> Option<Layer> {
    match number {
        1 | 2 => Some(Layer::Frame(Start::Ip)),
        3 => Some(Layer::Frame(Start::Ethernet)),
        4 => Some(Layer::Nsh),
        5 => Some(Layer::Mpls),
        _ => None,
    }
}

fn gre(bytes: &[u8]) -> Opened {
    const CHECKSUM_KEY_SEQUENCE: u16 = 0xb000;
    const SEQUENCE: u16 = 0x1000;
    const ROUTING_OR_VERSION: u16 = 0x4007;
    const ERSPAN_TRUNCATED: u16 = 0x0400;
    const UNKNOWN: Unreadable = "has a GRE version or protocol that is not read";
    let flags = Big.u16(bytes, 0);
    let gre_len = 4 + 4 * (flags & CHECKSUM_KEY_SEQUENCE).count_ones() as usize;
    let erspan = bytes.get(gre_len..).ok_or(CUT)?;
    let ethernet = Layer::Frame(Start::Ethernet);
    let (name, erspan_len, next) = match Big.u16(bytes, 2) {
        _ if flags & ROUTING_OR_VERSION != 0 => return Err(UNKNOWN),
        // A keepalive, ARP, NHRP and IS-IS.
        0 | 0x0806 | 0x2001 | 0x00fe => return Ok(None),
        0x88be if flags & SEQUENCE == 0 => ("ERSPAN type I", 0, ethernet),
        0x88be => ("ERSPAN type II", 8, ethernet),
        0x22eb => {
            let word = Big.u16(erspan, 10);
            let subheader_len = if word & 1 == 1 { 8 } else { 0 };
            let is_ip = (word >> 10) & 0x1f == 2;
            let next = if is_ip {
                Layer::Frame(Start::Ip)
            } else {
                ethernet
            };
            ("ERSPAN type III", 12 + subheader_len, next)
        }
        other => ("GRE", 0, by_ether_type(other).ok_or(UNKNOWN)?),
    };
    Ok(Some(Header {
        truncated: erspan_len > 0 && Big.u16(erspan, 2) & ERSPAN_TRUNCATED != 0,
        ..Header::new(name, gre_len + erspan_len, next)
    }))
}

fn vxlan(bytes: &[u8]) -> Opened {
    const HAS_NEXT_PROTOCOL: u8 = 0x04;
    let &[flags, _, _, protocol] = bytes.first_chunk().ok_or(CUT)?;
    if flags & HAS_NEXT_PROTOCOL == 0 {
        return Ok(Some(Header::new("VXLAN", 8, Layer::Frame(Start::Ethernet))));
    }
    let next = by_next_protocol(protocol).ok_or("has a VXLAN-GPE protocol that is not read")?;
    Ok(Some(Header::new("VXLAN-GPE", 8, next)))
}

fn geneve(bytes: &[u8]) -> Opened {
    let &[first, _, high, low] = bytes.first_chunk().ok_or(CUT)?;
    let next = by_ether_type(u16::from_be_bytes([high, low]))
        .filter(|_| first >> 6 == 0)
        .ok_or("has a Geneve version or protocol that is not read")?;
    Ok(Some(Header::new(
        "Geneve",
        8 + 4 * usize::from(first),
        next,
    )))
}

fn nsh(bytes: &[u8]) -> Opened {
    let &[_, len, _, protocol] = bytes.first_chunk().ok_or(CUT)?;
    let next = by_next_protocol(protocol).ok_or("has an NSH protocol that is not read")?;
    Ok(Some(Header::new("NSH", 4 * usize::from(len & 0x3f), next)))
}

/// MPLS does not say what it carries, so each possibility is tried.
fn mpls(bytes: &[u8], roce_port: u16) -> Opened {
    const CONTROL_WORD: u8 = 0;
    const OAM: u8 = 1;
    let bottom = bytes.chunks_exact(4).position(|label| label[2] & 1 == 1);
    let len = 4 * (bottom.ok_or(CUT)? + 1);
    let nibble = bytes.get(len).ok_or(CUT)? >> 4;
    let readings = [
        (nibble == CONTROL_WORD).then_some((len + 4, Start::Ethernet)),
        Some((len, Start::Ethernet)),
        matches!(nibble, 4 | 6).then_some((len, Start::Ip)),
    ];
    let fitting = |fits: fn(&Frame<'_>) -> bool| {
        readings.into_iter().flatten().find(|&(at, start)| {
            fits(&Frame::parse(
                bytes.get(at..).unwrap_or_default(),
                start,
                roce_port,
            ))
        })
    };
    let is_known = |frame: &Frame<'_>| {
        frame.ip.is_some()
            || matches!(frame.content, Content::Arp(_))
            || frame
                .ethernet
                .is_some_and(|it| by_ether_type(it.ether_type) == Some(Layer::Mpls))
    };
    let reading = fitting(|frame| frame.roce().is_some()).or_else(|| fitting(is_known));
    match reading {
        Some((len, start)) => Ok(Some(Header::new("MPLS", len, Layer::Frame(start)))),
        None if nibble == OAM => Ok(None),
        None => Err("has an MPLS payload that shows no IP header"),
    }
}

fn tzsp(bytes: &[u8]) -> Opened {
    const PADDING: u8 = 0;
    const END: u8 = 1;
    const ORIGINAL_LEN: u8 = 41;
    match bytes.first_chunk().ok_or(CUT)? {
        [1, 0 | 1, 0, 1] => {}
        // Configuration and keepalives.
        [1, 3..=5, ..] => return Ok(None),
        _ => return Err("has a TZSP version or link type that is not read"),
    }
    let (mut at, mut original_len) = (4, 0);
    loop {
        match *bytes.get(at).ok_or(CUT)? {
            PADDING => at += 1,
            END => break,
            tag => {
                if tag == ORIGINAL_LEN {
                    original_len = usize::from(Big.u16(bytes, at + 2));
                }
                at += 2 + usize::from(*bytes.get(at + 1).ok_or(CUT)?);
            }
        }
    }
    Ok(Some(Header {
        truncated: original_len > bytes.len() - (at + 1),
        ..Header::new("TZSP", at + 1, Layer::Frame(Start::Ethernet))
    }))
}
