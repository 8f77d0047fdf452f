//! The four commands of `bpf(2)` that put a program on an interface.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use crate::link::sys::checked;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
/// The program also takes frames that are longer than a page.
const XDP_HAS_FRAGS: u32 = 1 << 5;
const XDP_IN_DRIVER: u32 = 1 << 2;

/// `struct bpf_insn`.
pub type Instruction = [u8; 8];

/// Two 32-bit fields of `union bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    let ([a, b, c, d], [e, f, g, h]) = (first.to_ne_bytes(), second.to_ne_bytes());
    u64::from_ne_bytes([a, b, c, d, e, f, g, h])
}

fn number(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

fn address<T>(values: &[T]) -> u64 {
    values.as_ptr().expose_provenance() as u64
}

/// Private, because attributes hold addresses. The kernel takes those left out as zero.
fn call(command: i32, attributes: &[u64]) -> io::Result<usize> {
    let (start, len) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: with these commands the kernel only reads, and checks each address.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command, start, len) } as i32)
}

fn create(command: i32, attributes: &[u64]) -> io::Result<OwnedFd> {
    let fd = call(command, attributes)?;
    // SAFETY: the command has returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

pub fn create_socket_map(entries: u32) -> io::Result<OwnedFd> {
    create(MAP_CREATE, &[pair(MAP_TYPE_XSKMAP, 4), pair(4, entries)])
}

pub fn put_socket(map: impl AsFd, index: u32, socket: impl AsFd) -> io::Result<()> {
    let (key, value) = ([index], [number(socket)]);
    call(
        MAP_UPDATE_ELEM,
        &[pair(number(map), 0), address(&key), address(&value)],
    )
    .map(drop)
}

/// The program runs in the interface's driver until the result is closed.
pub fn attach(program: &[Instruction], interface: u32) -> io::Result<OwnedFd> {
    let licence = c"MIT".to_bytes_with_nul();
    let (head, flags) = (
        pair(PROG_TYPE_XDP, program.len() as u32),
        pair(0, XDP_HAS_FRAGS),
    );
    let program = create(
        PROG_LOAD,
        &[head, address(program), address(licence), 0, 0, flags],
    )?;
    create(
        LINK_CREATE,
        &[
            pair(number(&program), interface),
            pair(ATTACH_XDP, XDP_IN_DRIVER),
        ],
    )
}
