//! The classic BPF programs that pick frames in the kernel.
//!
//! The kernel has taken off the outer VLAN tag, if any. X holds the length of the tags that remain.

pub mod steering;

use std::ops::RangeInclusive;

use super::agreement;
use crate::link::Filter;
use crate::wire::{ROCE_PORT, ROCE_V1_ETHERTYPE, Vlan};
use libc::{BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ};
use libc::{BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_LEN, BPF_LSH, BPF_MISC, BPF_RET};
use libc::{BPF_SUB, BPF_TAX, BPF_W, BPF_X, sock_filter};

const ETHER_TYPE: u32 = 12;
const IP: u32 = 14;
const IPV6_HEADER_LEN: u32 = 40;
const IPV4: u16 = libc::ETH_P_IP as u16;
const IPV6: u16 = libc::ETH_P_IPV6 as u16;
const ARP: u16 = libc::ETH_P_ARP as u16;
const PAUSE: u16 = libc::ETH_P_PAUSE as u16;
const UDP: u16 = 17;
/// ICMP and TCP.
const RELATED_OVER_IPV4: [u16; 2] = [1, 6];
/// TCP, ICMPv6, and the extension headers behind which UDP may hide.
const RELATED_OVER_IPV6: [u16; 6] = [6, 58, 0, 43, 44, 60];
const QPN_AFTER_UDP_START: u32 = 8 + 5;
const FRAGMENT_OFFSET_MASK: u32 = 0x1fff;
/// Up to the end of a UDP header over IPv4. A load past a frame's end would drop it unseen.
const SHORTEST_UDP_FRAME: u32 = 42;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Next,
    Inner,
    Ipv4,
    Ipv6,
    Udp,
    Roce,
    Accept,
    Reject,
}

#[derive(Default)]
struct Assembler {
    code: Vec<(u32, u32, [Label; 2])>,
    labels: Vec<(Label, usize)>,
}

impl Assembler {
    fn op(&mut self, code: u32, k: u32) {
        self.code.push((code, k, [Label::Next; 2]));
    }

    fn branch(&mut self, test: u32, k: u32, yes: Label, no: Label) {
        self.code.push((BPF_JMP | test, k, [yes, no]));
    }

    fn if_any(&mut self, values: &[u16], yes: Label) {
        for &value in values {
            self.branch(BPF_JEQ, value.into(), yes, Label::Next);
        }
    }

    fn jump(&mut self, to: Label) {
        self.branch(BPF_JEQ, 0, to, to);
    }

    fn load(&mut self, size: u32, offset: u32) {
        self.op(BPF_LD | size | BPF_IND, offset);
    }

    /// X += A.
    fn advance(&mut self) {
        self.op(BPF_ALU | BPF_ADD | BPF_X, 0);
        self.op(BPF_MISC | BPF_TAX, 0);
    }

    fn label(&mut self, label: Label) {
        self.labels.push((label, self.code.len()));
    }

    fn finish(self) -> Vec<sock_filter> {
        let distance = |from: usize, to: Label| {
            let mut ahead = self.labels.iter();
            let target = ahead.find(|(label, at)| *label == to && *at > from);
            target.map_or(0, |(_, at)| (at - from - 1) as u8)
        };
        let instructions = self.code.iter().enumerate();
        instructions
            .map(|(at, &(code, k, [yes, no]))| sock_filter {
                code: code as u16,
                jt: distance(at, yes),
                jf: distance(at, no),
                k,
            })
            .collect()
    }
}

pub fn program(filter: Filter, port: u16) -> Vec<sock_filter> {
    let mut code = Assembler::default();
    let packet_type = (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32;
    code.op(BPF_LD | BPF_W | BPF_ABS, packet_type);
    code.if_any(&[libc::PACKET_OUTGOING.into()], Label::Reject);
    if filter != Filter::Everything {
        let related = filter == Filter::Related;
        ethernet(&mut code, related);
        ipv4(&mut code, related);
        ipv6(&mut code, related);
        udp(&mut code, related, port);
        code.label(Label::Roce);
        if let Filter::RoceWithout(ranges @ 1..) = filter {
            code.load(BPF_B, IP + QPN_AFTER_UDP_START);
            code.if_any(
                &Vec::from_iter((0..64).filter(|top| ranges >> top & 1 == 1)),
                Label::Reject,
            );
        }
    }
    code.label(Label::Accept);
    code.op(BPF_RET, u32::MAX);
    code.label(Label::Reject);
    code.op(BPF_RET, 0);
    code.finish()
}

/// Limits `program` to frames of these lengths.
pub fn of_lens(lens: &RangeInclusive<u32>, program: &[sock_filter]) -> Vec<sock_filter> {
    let mut code = Assembler::default();
    code.op(BPF_LD | BPF_W | BPF_LEN, 0);
    code.branch(BPF_JGE, *lens.start(), Label::Next, Label::Reject);
    code.branch(libc::BPF_JGT, *lens.end(), Label::Reject, Label::Accept);
    code.label(Label::Reject);
    code.op(BPF_RET, 0);
    code.label(Label::Accept);
    [&code.finish(), program].concat()
}

/// A program that accepts nothing.
pub fn nothing() -> Vec<sock_filter> {
    let mut code = Assembler::default();
    code.op(BPF_RET, 0);
    code.finish()
}

fn ethernet(code: &mut Assembler, related: bool) {
    if related {
        code.op(BPF_LD | BPF_W | BPF_LEN, 0);
        code.branch(BPF_JGE, SHORTEST_UDP_FRAME, Label::Next, Label::Accept);
    }
    for tags_len in [0, 4, 8] {
        code.op(BPF_LDX | BPF_IMM, tags_len);
        code.load(BPF_H, ETHER_TYPE);
        code.if_any(&[IPV4], Label::Ipv4);
        code.if_any(&[IPV6], Label::Ipv6);
        code.if_any(
            &[ROCE_V1_ETHERTYPE, PAUSE, agreement::ETHER_TYPE],
            Label::Accept,
        );
        if related {
            let swapped = [IPV4, IPV6, ROCE_V1_ETHERTYPE].map(u16::swap_bytes);
            code.if_any(&[ARP], Label::Accept);
            code.if_any(&swapped, Label::Accept);
        }
        code.if_any(&Vlan::TPIDS, Label::Inner);
        code.jump(Label::Reject);
        code.label(Label::Inner);
    }
    code.jump(Label::Reject);
}

fn ipv4(code: &mut Assembler, related: bool) {
    let doubtful = if related {
        Label::Accept
    } else {
        Label::Reject
    };
    code.label(Label::Ipv4);
    code.load(BPF_B, IP + 9);
    if related {
        code.if_any(&RELATED_OVER_IPV4, Label::Accept);
    }
    code.branch(BPF_JEQ, UDP.into(), Label::Next, Label::Reject);
    // A later fragment has no ports to go by.
    code.load(BPF_H, IP + 6);
    code.branch(BPF_JSET, FRAGMENT_OFFSET_MASK, doubtful, Label::Next);
    code.load(BPF_B, IP);
    code.op(BPF_ALU | BPF_AND, 0xf);
    code.branch(BPF_JGE, 5, Label::Next, doubtful);
    code.op(BPF_ALU | BPF_LSH, 2);
    code.jump(Label::Udp);
}

fn ipv6(code: &mut Assembler, related: bool) {
    code.label(Label::Ipv6);
    code.load(BPF_B, IP + 6);
    if related {
        code.if_any(&RELATED_OVER_IPV6, Label::Accept);
    }
    code.branch(BPF_JEQ, UDP.into(), Label::Next, Label::Reject);
    code.op(BPF_LD | BPF_IMM, IPV6_HEADER_LEN);
}

/// A holds the length of the IP header.
fn udp(code: &mut Assembler, related: bool, port: u16) {
    code.label(Label::Udp);
    code.advance();
    if related {
        // A frame that ends before its ports is worth a look too.
        code.op(BPF_LD | BPF_W | BPF_LEN, 0);
        code.op(BPF_ALU | BPF_SUB, IP + 4);
        code.branch(BPF_JGE | BPF_X, 0, Label::Next, Label::Accept);
    }
    code.load(BPF_H, IP + 2);
    code.if_any(&[port], Label::Roce);
    if related {
        let ports = [port, port.swap_bytes(), ROCE_PORT, ROCE_PORT.swap_bytes()];
        code.if_any(&ports, Label::Accept);
        code.load(BPF_H, IP);
        code.if_any(&ports, Label::Accept);
    }
    code.jump(Label::Reject);
}
