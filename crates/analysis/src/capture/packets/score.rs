//! How much some bytes look like a packet.
//!
//! People bring dumps because their frames are broken, so no single field decides: each one that
//! looks right adds to the score.

use super::layout::Lead;
use crate::capture::link_layer::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHERNET_HEADER_LEN};
use crate::capture::source::Endian::Big;
use crate::wire::{
    Bth, Frame, Icrc, Mtu, Position, ROCE_PORT, ROCE_V1_ETHERTYPE, Start, Vlan, icrc,
};

/// Few random bytes score this much.
pub const PLAUSIBLE: u32 = 4;
/// Only a header scores this much.
pub const CONVINCING: u32 = 9;
pub const MIN_ETHERNET_LEN: usize = 60;
pub const FCS_LEN: usize = 4;

fn points(condition: bool, points: u32) -> u32 {
    if condition { points } else { 0 }
}

/// The score of the headers at the beginning of `bytes`.
pub fn headers(bytes: &[u8], lead: Lead) -> u32 {
    let (skip, start) = lead.skip();
    let is_ip = |at| matches!(Big.u16(bytes, at), ETHER_TYPE_IPV4 | ETHER_TYPE_IPV6);
    let lead_fits = match lead {
        Lead::Header(_) => true,
        Lead::Preamble => bytes.get(1..skip) == Some(b"\x55\x55\x55\x55\x55\x55\xd5"),
        Lead::CookedV1 => is_ip(14) && Big.u16(bytes, 0) <= 4,
        Lead::CookedV2 => is_ip(0) && Big.u16(bytes, 2) == 0,
    };
    let Some(bytes) = bytes.get(skip..).filter(|_| lead_fits) else {
        return 0;
    };
    let score = match start {
        Start::Ethernet => ethernet(bytes),
        Start::Ip => ip(bytes),
        Start::Grh => grh(bytes),
        Start::Bth => bth(bytes),
    };
    score + points(skip > 0 && score >= PLAUSIBLE, 3)
}

/// The score of a whole packet: its headers, its length and its ICRC.
pub fn packet(bytes: &[u8], lead: Lead) -> u32 {
    let score = headers(bytes, lead);
    if score < PLAUSIBLE {
        return 0;
    }
    let (skip, _) = lead.skip();
    let length = lead.claimed_len(bytes).map_or(0, |claimed| {
        let padded = claimed.max(skip + MIN_ETHERNET_LEN);
        points(
            [claimed, claimed + FCS_LEN, padded, padded + FCS_LEN].contains(&bytes.len()),
            3,
        ) + points((claimed..claimed + 64).contains(&bytes.len()), 2)
    });
    score + length + points(icrc(bytes, lead) == Some(Icrc::Good), 6)
}

/// Whether bytes without a header hold RoCE's port near one end: a packet in another order or with
/// another start than the rest of its dump.
pub fn is_misread(bytes: &[u8], start: Start) -> bool {
    const HEADERS_LEN: usize = 80;
    let ends = [
        &bytes[..bytes.len().min(HEADERS_LEN)],
        &bytes[bytes.len().saturating_sub(HEADERS_LEN)..],
    ];
    let is_port = |pair: &[u8]| [ROCE_PORT, ROCE_PORT.swap_bytes()].contains(&Big.u16(pair, 0));
    headers(bytes, Lead::Header(start)) < PLAUSIBLE
        && ends.iter().any(|end| end.windows(2).any(is_port))
        && icrc(bytes, Lead::Header(start)).is_none()
}

/// Whether a frame from a bus with this many lanes has a header only when each beat is turned
/// around. `None` if it has a header in neither order.
pub fn are_lanes_reversed(frame: &[u8], lanes: usize) -> Option<bool> {
    // Ethernet and IP headers without RoCE's port score one less than convincing.
    let has_header =
        |bytes: &[u8]| ethernet(bytes).max(ip(bytes)) >= CONVINCING - 1 || bth(bytes) >= PLAUSIBLE;
    let beats = frame.chunks(lanes.max(1));
    let turned = Vec::from_iter(beats.flat_map(|beat| beat.iter().rev().copied()));
    (has_header(frame).then_some(false)).or(has_header(&turned).then_some(true))
}

/// `None` if the bytes are not RoCE.
pub fn icrc(bytes: &[u8], lead: Lead) -> Option<Icrc> {
    let (skip, start) = lead.skip();
    Frame::parse(bytes.get(skip..)?, start, ROCE_PORT)
        .roce()
        .map(|roce| roce.icrc())
}

/// Whether the length of a packet that begins at the BTH speaks for an ICRC (1) or against (-1).
pub fn icrc_vote(bytes: &[u8]) -> i32 {
    let fit = |bytes: &[u8]| {
        let frame = Frame::parse(bytes, Start::Bth, ROCE_PORT);
        let packet = frame.roce()?.packet().ok()?;
        let (opcode, len) = (packet.opcode(), packet.payload_len);
        Some(match packet.headers.reth {
            _ if !opcode.operation().carries_payload() => len == 0,
            Some(reth) if opcode.position() == Position::Only => reth.len as usize == len,
            _ => Mtu::from_bytes(len as u64).is_some(),
        })
    };
    fit(bytes).cmp(&fit(&[bytes, &[0; icrc::LEN]].concat())) as i32
}

fn ethernet(bytes: &[u8]) -> u32 {
    const ARP: u16 = 0x0806;
    /// Pause frames, LACP, LLDP and PTP.
    const LINK_CONTROL: [u16; 4] = [0x8808, 0x8809, 0x88cc, 0x88f7];
    let tags = (0..4)
        .take_while(|tag| Vlan::TPIDS.contains(&Big.u16(bytes, 12 + tag * Vlan::LEN)))
        .count();
    let at = ETHERNET_HEADER_LEN + tags * Vlan::LEN;
    let Some(payload) = bytes.get(at..) else {
        return 0;
    };
    match Big.u16(bytes, at - 2) {
        ETHER_TYPE_IPV4 | ETHER_TYPE_IPV6 => 3 + ip(payload),
        ROCE_V1_ETHERTYPE => 3 + grh(payload),
        ARP => 3 + points(payload.starts_with(&[0, 1, 8, 0]), 6),
        ether_type if LINK_CONTROL.contains(&ether_type) => 3 + points(bytes[0] == 1, 3),
        _ => Some(ip(payload))
            .filter(|&score| score > PLAUSIBLE)
            .map_or(0, |score| score + 1),
    }
}

fn ip(bytes: &[u8]) -> u32 {
    let Some(&[first, _, _, _, _, _, next_header, _, _, protocol]) = bytes.first_chunk() else {
        return 0;
    };
    let is_common = |protocol| matches!(protocol, 1 | 6 | 17 | 47 | 58);
    let has_port = |udp: usize| {
        let ports = [Big.u16(bytes, udp), Big.u16(bytes, udp + 2)];
        points(ports.contains(&ROCE_PORT), 2)
            + points(ports[1] == ROCE_PORT, 2)
            + points(ports[1] == ROCE_PORT.swap_bytes(), 1)
    };
    if first >> 4 == 6 {
        return 1
            + points(is_common(next_header), 2)
            + points((8..10_000).contains(&Big.u16(bytes, 4)), 1)
            + points(next_header == 17, 1)
            + has_port(40);
    }
    let is_unfragmented = Big.u16(bytes, 6) & !0x4000 == 0;
    points(first == 0x45, 2)
        + points(is_common(protocol), 2)
        + points(is_unfragmented, 1)
        + has_port(20)
}

fn grh(bytes: &[u8]) -> u32 {
    const NEXT_HEADER_BTH: u8 = 0x1b;
    match bytes {
        [0x60..0x70, _, _, _, _, _, NEXT_HEADER_BTH, ..] => {
            PLAUSIBLE + bth(bytes.get(40..).unwrap_or_default())
        }
        _ => 0,
    }
}

fn bth(bytes: &[u8]) -> u32 {
    let fits = |bth: Bth| bth.pkey & 0x7fff == 0x7fff && bth.version == 0 && bytes[4] & 0x3f == 0;
    points(
        bytes.len() > Bth::LEN && Bth::parse(bytes).is_some_and(fits),
        PLAUSIBLE + 1,
    )
}
