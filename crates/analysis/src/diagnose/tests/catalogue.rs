//! The mistakes of a sender, each as a change to correct traffic.

use std::net::IpAddr;

use super::scene::{REGION_LEN, Request, Scene};
use crate::connect::spec::Declared;
use crate::diagnose::icrc::inject;
use crate::rules::Access;
use crate::wire::{
    Envelope, Extension, Gid, Mac, Mtu, Opcode, Psn, ROCE_PORT, Reth, Transport, icrc,
};

/// Where a mistake is made. Of two scenes, the second is an earlier connection.
#[derive(Clone, Copy)]
pub enum Stage {
    Responder(fn(&mut Declared)),
    Handshake(fn(&mut [Vec<u8>])),
    PathMtu(fn(Mtu) -> Mtu),
    Requests(fn(&Scene, &mut [Request])),
    Target(fn(&Scene, &Scene, &mut Reth)),
    Qpn(fn(&Scene, &Scene) -> u32),
    FirstPsn(fn(&Scene, &Scene) -> Psn),
    Packet(fn(&mut Vec<u8>)),
    Envelope(fn(&mut Envelope)),
    Frame(fn(&Envelope, &mut Vec<u8>)),
    Icrc(inject::Mistake),
}

/// The identifier to be reported, some traits, and the change.
///
/// A mistake may need `!` declared numbers, `?` a handshake, `<` an earlier connection, `4` IPv4
/// or `6` IPv6. Two that share a letter cancel or mask each other.
#[derive(Clone, Copy)]
pub struct Mistake(pub &'static str, &'static str, pub Stage);

impl Mistake {
    pub fn needs(&self, sign: char) -> bool {
        self.1.contains(sign)
    }

    pub fn goes_with(&self, other: &Mistake) -> bool {
        let clashes = |sign: char| match sign {
            '4' => other.needs('6'),
            '6' => other.needs('4'),
            '!' => other.needs('<'),
            '<' => other.needs('!'),
            '?' => false,
            letter => other.needs(letter),
        };
        !self.1.chars().any(clashes)
    }
}

pub fn all() -> Vec<Mistake> {
    use inject::Mistake::*;
    let of_icrc = inject::Mistake::ALL.map(|mistake| {
        let traits = match mistake {
            Absent => "inld",
            NotInLength => "in",
            PadExcluded | BeforePad => "il",
            UnmaskedIpChecksum | IpId(_) | IpFlags(_) => "i4",
            UnmaskedFlowLabel => "i6",
            _ => "i",
        };
        Mistake(mistake.cause().id(), traits, Stage::Icrc(mistake))
    });
    [OTHERS, &of_icrc].concat()
}

#[rustfmt::skip]
const OTHERS: &[Mistake] = {
    use Stage::*;
    &[
        Mistake("qpn.own-side", "q", Qpn(|s, _| s.client.qpn.value())),
        Mistake("qpn.truncated", "q", Qpn(|s, _| s.server.qpn.value() & 0xffff)),
        Mistake("qpn.byte-swapped", "q", Qpn(|s, _| s.server.qpn.value().swap_bytes() >> 8)),
        Mistake("qpn.shifted", "q", Qpn(|s, _| s.server.qpn.value() << 8)),
        Mistake("qpn.decimal", "q", Qpn(|s, _| u32::from_str_radix(&s.server.qpn.value().to_string(), 16).unwrap())),
        Mistake("qpn.stale", "q?<", Qpn(|_, old| old.server.qpn.value())),
        Mistake("psn.start-other-side", "s", FirstPsn(|s, _| s.server.psn)),
        Mistake("psn.start-behind", "s", FirstPsn(|s, _| s.client.psn - 777)),
        Mistake("psn.start-zero", "s", FirstPsn(|_, _| Psn::new(0))),
        Mistake("psn.stale", "s?<", FirstPsn(|_, old| old.client.psn)),
        Mistake("psn.per-message", "po", Requests(|s, all| renumber(all, |r| s.span(r) * u32::from(r.headers.bth.opcode.position().ends())))),
        Mistake("psn.never-advances", "po", Requests(|_, all| renumber(all, |_| 0))),
        Mistake("psn.read-not-reserved", "pw", Requests(|_, all| renumber(all, |_| 1))),
        Mistake("rkey.byte-swapped", "k", Target(|_, _, t| t.rkey = t.rkey.swap_bytes())),
        Mistake("rkey.truncated", "k", Target(|_, _, t| t.rkey &= 0xffff)),
        Mistake("rkey.zero", "k", Target(|_, _, reth| reth.rkey = 0)),
        Mistake("rkey.own-side", "k?", Target(|s, _, t| t.rkey = s.client.rkey)),
        Mistake("rkey.stale", "k?<", Target(|_, old, t| t.rkey = old.server.rkey)),
        Mistake("va.truncated", "v", Target(|_, _, t| t.va &= 0xffff_ffff)),
        Mistake("va.halves-swapped", "v", Target(|_, _, t| t.va = t.va.rotate_left(32))),
        Mistake("va.byte-swapped", "v", Target(|_, _, t| t.va = t.va.swap_bytes())),
        Mistake("va.offset", "v", Target(|s, _, t| t.va -= s.server.va)),
        Mistake("va.overrun", "v!", Target(|s, _, t| t.va = s.server.va + REGION_LEN - 8)),
        Mistake("va.own-side", "v?", Target(|s, _, t| t.va = s.client.va)),
        Mistake("va.stale", "v?<", Target(|_, old, t| t.va = old.server.va)),
        Mistake("access.qp", "!", Responder(|r| r.qps[0].access = Access::REMOTE_READ)),
        Mistake("access.mr", "!", Responder(|r| r.regions[0].access = Access::REMOTE_WRITE)),
        Mistake("rnr.no-receive", "!", Responder(|r| r.qps[0].receives = Some(0))),
        Mistake("length.other-mtu", "m", PathMtu(|mtu| Mtu::from_bytes(2 * u64::from(mtu.bytes())).unwrap())),
        Mistake("length.dma-per-packet", "do", Requests(|s, all| change_dma_len(all, Opcode::WRITE_FIRST, |_| s.mtu.bytes()))),
        Mistake("length.dma-counts-headers", "d", Requests(|_, all| change_dma_len(all, Opcode::WRITE_ONLY, |len| len + 28))),
        Mistake("length.dma-byte-swapped", "d", Requests(|_, all| change_dma_len(all, Opcode::WRITE_ONLY, u32::swap_bytes))),
        Mistake("length.pad-missing", "ln", Packet(|p| { p.truncate(p.len() - usize::from(p[1] >> 4 & 3)); p[1] &= !0x30 })),
        Mistake("length.pad-not-counted", "ld", Packet(|p| p[1] &= !0x30)),
        Mistake("length.udp-miscounted", "if", Frame(leave_header_out_of_udp_length)),
        Mistake("opcode.no-first", "ow", Requests(|_, all| change_opcode(all, Opcode::SEND_FIRST, Opcode::SEND_MIDDLE))),
        Mistake("opcode.no-last", "o", Requests(|_, all| change_opcode(all, Opcode::SEND_LAST, Opcode::SEND_MIDDLE))),
        Mistake("opcode.reth-repeated", "o", Requests(|_, all| with_opcode(all, Opcode::WRITE_MIDDLE).for_each(|r| r.payload.extend([7; Extension::Reth.len()])))),
        Mistake("opcode.uc-to-rc", "u!", Packet(|p| if p[0] == Opcode::WRITE_ONLY.0 { p[0] |= Transport::Uc as u8 })),
        Mistake("opcode.reserved", "r", Packet(|p| if p[0] == Opcode::SEND_ONLY.0 { p[0] = 0x15 })),
        Mistake("pkey.mismatch", "x", Packet(|p| p[2..4].fill(0))),
        Mistake("bth.version", "y", Packet(|p| p[1] |= 1)),
        Mistake("gid.zero", "?", Handshake(announce_no_gid)),
        Mistake("gid.roce-v1", "if6", Frame(|e, frame| *frame = inject::as_roce_v1(e, frame))),
        Mistake("gid.other-source", "qs?", Envelope(|e| e.source = neighbour(e.source))),
        Mistake("gid.other-destination", "qsa?", Envelope(|e| e.destination = neighbour(e.destination))),
        Mistake("mac.wrong", "a?", Envelope(|e| e.destination_mac = Mac([2, 0, 0, 0, 0, 0x99]))),
        Mistake("ip.checksum", "n4", Frame(|e, frame| frame[e.ip_offset() + 10] ^= 0x40)),
        Mistake("ip.ttl", "t", Envelope(|e| e.hop_limit = 0)),
        Mistake("udp.byte-swapped", "xyinfr", Envelope(|e| e.destination_port = ROCE_PORT.swap_bytes())),
        Mistake("udp.source-only", "xyinfr", Envelope(|e| (e.source_port, e.destination_port) = (ROCE_PORT, e.source_port))),
    ]
};

fn renumber(requests: &mut [Request], step: impl Fn(&Request) -> u32) {
    let mut psn = requests[0].headers.bth.psn;
    for request in requests {
        request.headers.bth.psn = psn;
        psn += step(request);
    }
}

fn with_opcode(requests: &mut [Request], opcode: Opcode) -> impl Iterator<Item = &mut Request> {
    requests
        .iter_mut()
        .filter(move |request| request.headers.bth.opcode == opcode)
}

fn change_opcode(requests: &mut [Request], from: Opcode, to: Opcode) {
    with_opcode(requests, from).for_each(|request| request.headers.bth.opcode = to);
}

fn change_dma_len(requests: &mut [Request], opcode: Opcode, change: impl Fn(u32) -> u32) {
    for reth in with_opcode(requests, opcode).flat_map(|request| &mut request.headers.reth) {
        reth.len = change(reth.len);
    }
}

fn neighbour(address: IpAddr) -> IpAddr {
    let mut gid = Gid::from(address);
    gid.0[15] += 8;
    gid.ip()
}

/// In the client's record, which is the last frame but one.
fn announce_no_gid(frames: &mut [Vec<u8>]) {
    let record = &mut frames[frames.len() - 2];
    let gid = record.len() - 58..record.len() - 10;
    record[gid].copy_from_slice(&b"00:".repeat(16));
}

#[expect(clippy::ptr_arg, reason = "it is a Stage::Frame")]
fn leave_header_out_of_udp_length(envelope: &Envelope, frame: &mut Vec<u8>) {
    let (ip, bth) = (envelope.ip_offset(), envelope.bth_offset());
    let len = (frame.len() - bth) as u16;
    frame[bth - 4..bth - 2].copy_from_slice(&len.to_be_bytes());
    let layout = icrc::Layout {
        ipv4: envelope.source.is_ipv4(),
        udp: true,
        bth_offset: bth - ip,
    };
    let end = frame.len() - icrc::LEN;
    let icrc = icrc::compute(&frame[ip..end], layout);
    frame[end..].copy_from_slice(&icrc.to_le_bytes());
}
