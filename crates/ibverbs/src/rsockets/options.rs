//! `rsetsockopt`, `rgetsockopt` and `rfcntl`.

use std::ffi::c_int;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, socklen_t};
use softroce::verbs::Mtu;

use super::calls::with_socket;
use super::socket::Socket;
use super::wire::round_mappings;
use crate::failure::{Failure, Result, call, given, invalid, minus_one, unsupported};
use crate::object::slice;

const SOL_RDMA: c_int = 0x10000;
const RDMA_SQSIZE: c_int = 0;
const RDMA_RQSIZE: c_int = 1;
const RDMA_INLINE: c_int = 2;
const RDMA_IOMAPSIZE: c_int = 3;

/// Those that change nothing here, and are only given back.
const REMEMBERED: [(c_int, c_int); 8] = [
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_OOBINLINE),
    (SOL_SOCKET, libc::SO_LINGER),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_CONGESTION),
    (SOL_RDMA, RDMA_INLINE),
];

/// An accepted socket starts with its listener's. The sizes count when the connection is made.
#[derive(Clone, Copy)]
pub struct Options {
    pub status_flags: c_int,
    pub descriptor_flags: c_int,
    pub send_bytes: u32,
    pub receive_bytes: u32,
    pub send_slots: u32,
    pub receive_slots: u32,
    pub mappings: u16,
    pub keeps_alive: bool,
    pub keepalive_seconds: u32,
    pub remembered: [u32; REMEMBERED.len()],
}

impl Default for Options {
    /// As in librdmacm.
    fn default() -> Options {
        Options {
            status_flags: 0,
            descriptor_flags: 0,
            send_bytes: 128 << 10,
            receive_bytes: 128 << 10,
            send_slots: 384,
            receive_slots: 384,
            mappings: 0,
            keeps_alive: false,
            keepalive_seconds: 7200,
            remembered: [0; _],
        }
    }
}

fn remembered(options: &mut Options, option: (c_int, c_int)) -> Result<&mut u32> {
    match REMEMBERED.iter().position(|known| *known == option) {
        Some(place) => Ok(&mut options.remembered[place]),
        None => unsupported(format!("rsocket option {} at level {}", option.1, option.0)),
    }
}

fn set(socket: &mut Socket, option: (c_int, c_int), value: u32) -> Result<()> {
    // Like the kernel, librdmacm doubles a buffer's size.
    let (bytes, slots) = (2 * value.clamp(2 << 10, 1 << 28), value.clamp(16, 0x7fff));
    let (is_new, options) = (
        socket.is_new() || socket.is_listening(),
        &mut socket.options,
    );
    match option {
        // The stock programs try it on an accepted socket, which has its listener's already.
        (SOL_RDMA, _) if !is_new => {
            return invalid("RDMA options are set before connecting").map_err(Failure::held);
        }
        (SOL_RDMA, RDMA_SQSIZE) => options.send_slots = slots,
        (SOL_RDMA, RDMA_RQSIZE) => options.receive_slots = slots,
        (SOL_RDMA, RDMA_IOMAPSIZE) => options.mappings = round_mappings(value),
        (SOL_SOCKET, libc::SO_SNDBUF | libc::SO_RCVBUF) if !is_new => {}
        (SOL_SOCKET, libc::SO_SNDBUF) => options.send_bytes = bytes,
        (SOL_SOCKET, libc::SO_RCVBUF) => options.receive_bytes = bytes,
        (SOL_SOCKET, libc::SO_KEEPALIVE) => options.keeps_alive = value != 0,
        (IPPROTO_TCP, libc::TCP_KEEPIDLE) if value as c_int <= 0 => {
            return invalid("TCP_KEEPIDLE must be at least 1");
        }
        (IPPROTO_TCP, libc::TCP_KEEPIDLE) => options.keepalive_seconds = value,
        // The path's MTU decides.
        (IPPROTO_TCP, libc::TCP_MAXSEG) => {}
        (IPPROTO_IP, libc::IP_TOS) => socket.id.state().traffic_class = value as u8,
        (IPPROTO_IPV6, libc::IPV6_V6ONLY) => socket.id.state().is_one_family = value != 0,
        _ => *remembered(options, option)? = value,
    }
    Ok(())
}

fn get(socket: &mut Socket, option: (c_int, c_int)) -> Result<u32> {
    let options = &mut socket.options;
    Ok(match option {
        (SOL_RDMA, RDMA_SQSIZE) => options.send_slots,
        (SOL_RDMA, RDMA_RQSIZE) => options.receive_slots,
        (SOL_RDMA, RDMA_IOMAPSIZE) => options.mappings.into(),
        (SOL_SOCKET, libc::SO_SNDBUF) => options.send_bytes,
        (SOL_SOCKET, libc::SO_RCVBUF) => options.receive_bytes,
        (SOL_SOCKET, libc::SO_KEEPALIVE) => options.keeps_alive.into(),
        (SOL_SOCKET, libc::SO_TYPE) => libc::SOCK_STREAM as u32,
        (SOL_SOCKET, libc::SO_ERROR) => {
            let of_connecting = std::mem::take(&mut socket.error);
            socket.failure().unwrap_or(of_connecting) as u32
        }
        (IPPROTO_TCP, libc::TCP_KEEPIDLE) => options.keepalive_seconds,
        (IPPROTO_TCP, libc::TCP_MAXSEG) => {
            let mtu = Mtu::from_code(socket.id.state().path.mtu);
            mtu.unwrap_or(Mtu::Mtu1024).bytes()
        }
        (IPPROTO_IP, libc::IP_TOS) => socket.id.state().traffic_class.into(),
        (IPPROTO_IPV6, libc::IPV6_V6ONLY) => socket.id.state().is_one_family.into(),
        _ => *remembered(options, option)?,
    })
}

pub unsafe extern "C" fn rsetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: socklen_t,
) -> c_int {
    minus_one("rsetsockopt", || {
        // SAFETY: it has `len` bytes.
        let value = match unsafe { slice(value, len as usize) } {
            &[a, b, c, d, ..] => u32::from_ne_bytes([a, b, c, d]),
            &[byte, ..] => byte.into(),
            [] => return invalid("the option has no value"),
        };
        with_socket(fd, |socket| set(socket, (level, name), value))
    })
}

pub unsafe extern "C" fn rgetsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    out: *mut u8,
    room: Option<&mut socklen_t>,
) -> c_int {
    minus_one("rgetsockopt", || {
        let (room, option) = (given(room, "optlen")?, (level, name));
        // `struct linger` has a second number.
        let words = [with_socket(fd, |socket| get(socket, option))?, 0];
        let len = match option {
            (SOL_SOCKET, libc::SO_LINGER) => 8,
            (IPPROTO_TCP, libc::TCP_CONGESTION) => 0,
            _ => 4,
        };
        *room = len.min(*room);
        // SAFETY: the program has that much room.
        unsafe { out.copy_from(words.as_ptr().cast(), *room as usize) };
        Ok(())
    })
}

/// It is variadic. On Linux its integer is passed as a fixed one is.
pub extern "C" fn rfcntl(fd: c_int, command: c_int, value: c_int) -> c_int {
    let run = |socket: &mut Socket| {
        let options = &mut socket.options;
        match command {
            libc::F_GETFL => return Ok(options.status_flags),
            libc::F_GETFD => return Ok(options.descriptor_flags),
            libc::F_SETFL => options.status_flags = value,
            libc::F_SETFD => options.descriptor_flags = value,
            _ => return unsupported(format!("command {command} for an rsocket")),
        }
        Ok(0)
    };
    call("rfcntl", || with_socket(fd, run)).unwrap_or(-1)
}
