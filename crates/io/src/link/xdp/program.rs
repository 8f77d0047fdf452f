//! The XDP program: it hands each plain RoCE frame to the socket of its receive queue and its
//! thread. All else goes on to the kernel, and so to the packet socket.

use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{BPF_ADD, BPF_AND, BPF_B, BPF_H, BPF_JA, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD};
use libc::{BPF_ALU, BPF_LDX, BPF_MEM, BPF_MOD, BPF_MUL, BPF_W, BPF_X};

use super::bpf::Instruction;
use crate::wire::{Qpn, Vlan};

const BPF_ALU64: u32 = 0x07;
const BPF_DW: u32 = 0x18;
const BPF_JNE: u32 = 0x50;
const BPF_CALL: u32 = 0x80;
const BPF_EXIT: u32 = 0x90;
const BPF_MOV: u32 = 0xb0;
const BPF_FROM_BE: u32 = 0xd8;

const REDIRECT_MAP: i32 = 51;
const XDP_PASS: i32 = 2;

/// The fields of `struct xdp_md`.
const DATA: i16 = 0;
const DATA_END: i16 = 4;
const RX_QUEUE_INDEX: i16 = 16;

/// Registers.
const RESULT: u8 = 0;
const AT: u8 = 2;
const END: u8 = 3;
const VALUE: u8 = 4;
const CONTEXT: u8 = 6;
const INDEX: u8 = 7;

const UDP: i32 = 17;
/// Ethernet, IPv4, UDP, the BTH and the ICRC.
const SHORTEST_FRAME: i32 = 58;

#[derive(Clone, Copy, PartialEq)]
enum Label {
    Tagged,
    Untagged,
    Ipv4,
    Udp,
    Ordinary,
    Pass,
}

#[derive(Default)]
struct Assembler {
    code: Vec<Instruction>,
    /// Those whose label is yet to come.
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn op(&mut self, code: u32, (to, from): (u8, u8), offset: i16, k: i32) {
        let registers = if cfg!(target_endian = "little") {
            from << 4 | to
        } else {
            to << 4 | from
        };
        let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), k.to_ne_bytes());
        self.code.push([code as u8, registers, a, b, c, d, e, f]);
    }

    fn compute(&mut self, operation: u32, register: u8, k: i32) {
        self.op(BPF_ALU64 | operation, (register, 0), 0, k);
    }

    fn copy(&mut self, to: u8, from: u8) {
        self.op(BPF_ALU64 | BPF_MOV | BPF_X, (to, from), 0, 0);
    }

    fn load(&mut self, size: u32, to: u8, base: u8, offset: i16) {
        self.op(BPF_LDX | BPF_MEM | size, (to, base), offset, 0);
    }

    /// A field of the frame, of 8, 16 or 32 bits, into `VALUE`.
    fn field(&mut self, offset: i16, bits: i32) {
        match bits {
            8 => return self.load(BPF_B, VALUE, AT, offset),
            16 => self.load(BPF_H, VALUE, AT, offset),
            _ => self.load(BPF_W, VALUE, AT, offset),
        }
        self.op(BPF_ALU | BPF_FROM_BE, (VALUE, 0), 0, bits);
    }

    /// As the first argument of a call.
    fn map(&mut self, map: BorrowedFd<'_>) {
        const IS_MAP_FD: u8 = 1;
        self.op(BPF_LD | BPF_DW, (1, IS_MAP_FD), 0, map.as_raw_fd());
        self.op(0, (0, 0), 0, 0);
    }

    fn call(&mut self, helper: i32) {
        self.op(BPF_JMP | BPF_CALL, (0, 0), 0, helper);
    }

    fn jump_if(&mut self, register: u8, test: u32, k: i32, to: Label) {
        self.jumps.push((self.code.len(), to));
        self.op(BPF_JMP | test, (register, 0), 0, k);
    }

    /// Passes a frame unless it has `len` bytes from `AT` to `END`.
    fn require(&mut self, len: i32) {
        self.copy(VALUE, AT);
        self.compute(BPF_ADD, VALUE, len);
        self.jumps.push((self.code.len(), Label::Pass));
        self.op(BPF_JMP | BPF_JGT | BPF_X, (VALUE, END), 0, 0);
    }

    fn label(&mut self, label: Label) {
        for (from, _) in self.jumps.extract_if(.., |(_, to)| *to == label) {
            let distance = (self.code.len() - from - 1) as i16;
            self.code[from][2..4].copy_from_slice(&distance.to_ne_bytes());
        }
    }
}

/// The map has an entry for each thread of each receive queue, in that order.
pub fn program(port: u16, threads: u32, sockets: BorrowedFd<'_>) -> Vec<Instruction> {
    let mut code = Assembler::default();
    code.copy(CONTEXT, 1);
    find_udp(&mut code);
    pick_socket(&mut code, port, threads as i32);
    code.map(sockets);
    code.copy(2, INDEX);
    code.compute(BPF_MOV, 3, XDP_PASS);
    code.call(REDIRECT_MAP);
    code.op(BPF_JMP | BPF_EXIT, (0, 0), 0, 0);
    code.label(Label::Pass);
    code.compute(BPF_MOV, RESULT, XDP_PASS);
    code.op(BPF_JMP | BPF_EXIT, (0, 0), 0, 0);
    code.code
}

/// Leaves `AT` at the UDP header.
fn find_udp(code: &mut Assembler) {
    code.load(BPF_W, AT, CONTEXT, DATA);
    code.load(BPF_W, END, CONTEXT, DATA_END);
    code.require(SHORTEST_FRAME);
    code.field(12, 16);
    for _tag in 0..2 {
        (Vlan::TPIDS.iter())
            .for_each(|tpid| code.jump_if(VALUE, BPF_JEQ, (*tpid).into(), Label::Tagged));
        code.jump_if(0, BPF_JA, 0, Label::Untagged);
        code.label(Label::Tagged);
        code.compute(BPF_ADD, AT, Vlan::LEN as i32);
        code.field(12, 16);
    }
    code.label(Label::Untagged);
    code.compute(BPF_ADD, AT, 14);
    code.jump_if(VALUE, BPF_JEQ, libc::ETH_P_IP, Label::Ipv4);
    code.jump_if(VALUE, BPF_JNE, libc::ETH_P_IPV6, Label::Pass);
    code.field(6, 8);
    code.jump_if(VALUE, BPF_JNE, UDP, Label::Pass);
    code.compute(BPF_ADD, AT, 40);
    code.jump_if(0, BPF_JA, 0, Label::Udp);
    code.label(Label::Ipv4);
    // With no options, and no fragment.
    code.field(0, 8);
    code.jump_if(VALUE, BPF_JNE, 0x45, Label::Pass);
    code.field(6, 16);
    code.jump_if(VALUE, BPF_JSET, 0x3fff, Label::Pass);
    code.field(9, 8);
    code.jump_if(VALUE, BPF_JNE, UDP, Label::Pass);
    code.compute(BPF_ADD, AT, 20);
    code.label(Label::Udp);
}

/// Sets `INDEX`, with the thread that `Shard::owner_of` gives.
fn pick_socket(code: &mut Assembler, port: u16, threads: i32) {
    code.require(16);
    code.field(2, 16);
    code.jump_if(VALUE, BPF_JNE, port.into(), Label::Pass);
    code.field(12, 32);
    code.compute(BPF_AND, VALUE, 0xff_ffff);
    code.jump_if(
        VALUE,
        BPF_JNE,
        Qpn::MANAGEMENT.value() as i32,
        Label::Ordinary,
    );
    code.compute(BPF_MOV, VALUE, 0);
    code.label(Label::Ordinary);
    code.compute(BPF_MOD, VALUE, threads);
    code.load(BPF_W, INDEX, CONTEXT, RX_QUEUE_INDEX);
    code.compute(BPF_MUL, INDEX, threads);
    code.op(BPF_ALU64 | BPF_ADD | BPF_X, (INDEX, VALUE), 0, 0);
}
