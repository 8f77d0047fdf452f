//! Divides an interface's frames among several sockets, by destination QPN.
//!
//! Each socket has a filter of its own. `PACKET_FANOUT` would run one program for all, but its
//! members cannot be bound again when the interface is replaced.

use libc::{BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_LD, BPF_LEN, BPF_MOD, BPF_RET, BPF_SUB};
use libc::{BPF_W, BPF_X, sock_filter};
use softroce_proto::target::Shard;

use super::{Assembler, IP, Label, ethernet, ipv4, ipv6, udp};
use crate::wire::Qpn;

/// The BTH's second word, from the start of the UDP header.
const QPN_WORD: u32 = 8 + 4;
const QPN_MASK: u32 = 0xff_ffff;

/// Lets only the shard's frames go on to `program`, as [`Shard::owner_of`] divides them. The first
/// shard also has all that shows no QPN.
pub fn restricted(program: Vec<sock_filter>, shard: Shard, port: u16) -> Vec<sock_filter> {
    if shard == Shard::ALL {
        return program;
    }
    let (mut code, own) = (Assembler::default(), Label::Inner);
    ethernet(&mut code, true);
    ipv4(&mut code, true);
    ipv6(&mut code, true);
    udp(&mut code, true, port);
    code.label(Label::Roce);
    code.op(BPF_LD | BPF_W | BPF_LEN, 0);
    code.op(BPF_ALU | BPF_SUB, IP + QPN_WORD + 4);
    code.branch(BPF_JGE | BPF_X, 0, Label::Next, Label::Accept);
    code.load(BPF_W, IP + QPN_WORD);
    code.op(BPF_ALU | BPF_AND, QPN_MASK);
    code.if_any(&[Qpn::MANAGEMENT.value() as u16], Label::Accept);
    code.op(BPF_ALU | BPF_MOD, shard.count);
    code.branch(BPF_JEQ, shard.index, own, Label::Next);
    code.op(BPF_RET, 0);
    // Here both mean that there is no QPN to go by.
    code.label(Label::Accept);
    code.label(Label::Reject);
    if shard.index > 0 {
        code.op(BPF_RET, 0);
    }
    code.label(own);
    [code.finish(), program].concat()
}
