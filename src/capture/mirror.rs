//! Frames that a switch mirrored to the sniffer inside GRE or ERSPAN.

use super::Record;
use super::link_layer::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, claimed_len};
use super::source::Endian::Big;
use crate::wire::{Frame, ROCE_PORT, Start};

const IP_PROTOCOL_GRE: u8 = 47;
const GRE_CHECKSUM: u16 = 0x8000;
const GRE_KEY: u16 = 0x2000;
const GRE_SEQUENCE: u16 = 0x1000;
const GRE_ROUTING_OR_VERSION: u16 = 0x4007;
const ERSPAN_TRUNCATED: u16 = 0x0400;

struct Tunnel {
    name: &'static str,
    header_len: usize,
    start: Start,
    truncated: bool,
}

/// Replaces a mirrored frame by the frame inside it, and names the encapsulation.
pub fn unwrap(record: &mut Record<'_>) -> Option<&'static str> {
    let ip = Frame::parse(record.bytes, record.start, ROCE_PORT)
        .ip
        .filter(|ip| ip.protocol == IP_PROTOCOL_GRE)?;
    let is_first_fragment = ip.v4 && Big.u16(record.bytes, ip.offset + 6) & 0x1fff == 0;
    if ip.fragment && !is_first_fragment {
        return None;
    }
    let gre_at = ip.offset + ip.header_len;
    let tunnel = tunnel(record.bytes.get(gre_at..)?)?;
    let inner_at = gre_at + tunnel.header_len;
    let outer_len = ip.offset + ip.total_len;
    if inner_at >= record.bytes.len().min(outer_len) {
        return None;
    }
    // What follows the outer IP packet is the FCS of the mirror link, not of the mirrored frame.
    record.bytes = record.bytes.get(..outer_len).unwrap_or(record.bytes);
    record.original_len = outer_len;
    record.strip(inner_at, tunnel.start);
    if tunnel.truncated || ip.fragment {
        let whole = claimed_len(record.bytes, record.start).unwrap_or(0);
        record.original_len = record.original_len.max(whole);
    }
    Some(tunnel.name)
}

fn tunnel(gre: &[u8]) -> Option<Tunnel> {
    let flags = Big.u16(gre, 0);
    if flags & GRE_ROUTING_OR_VERSION != 0 {
        return None;
    }
    let gre_len = 4 + 4 * (flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE)).count_ones() as usize;
    let erspan = gre.get(gre_len..)?;
    let (name, erspan_len, start) = match Big.u16(gre, 2) {
        0x88be if flags & GRE_SEQUENCE == 0 => ("ERSPAN type I", 0, Start::Ethernet),
        0x88be => ("ERSPAN type II", 8, Start::Ethernet),
        0x22eb => {
            let word = Big.u16(erspan, 10);
            let subheader_len = if word & 1 == 1 { 8 } else { 0 };
            let start = if (word >> 10) & 0x1f == 2 {
                Start::Ip
            } else {
                Start::Ethernet
            };
            ("ERSPAN type III", 12 + subheader_len, start)
        }
        // Transparent bridging, and the number that Mellanox switches use for the same.
        0x6558 | 0x8949 => ("GRE", 0, Start::Ethernet),
        ETHER_TYPE_IPV4 | ETHER_TYPE_IPV6 => ("GRE", 0, Start::Ip),
        _ => return None,
    };
    let truncated = erspan_len > 0 && Big.u16(erspan, 2) & ERSPAN_TRUNCATED != 0;
    Some(Tunnel {
        name,
        header_len: gre_len + erspan_len,
        start,
        truncated,
    })
}
