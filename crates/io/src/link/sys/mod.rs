//! The system calls that rustix has no safe form of.
#![allow(unsafe_code)]

pub mod ethtool;
mod fork;

pub use fork::{CloseOnFork, SocketMapping};

use rustix::net::sockopt;
use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, size_of, size_of_val};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;

/// Messages in one `sendmmsg`.
pub const SEND_BURST: usize = 64;

pub fn checked(result: libc::c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Private, because some options hold pointers.
fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: &T) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(value) as u32);
    // SAFETY: the kernel only reads, and `value` is `len` bytes long.
    checked(unsafe { libc::setsockopt(fd, level, name, ptr::from_ref(value).cast(), len) })?;
    Ok(())
}

pub fn set_number(socket: impl AsFd, level: i32, name: i32, value: i32) -> io::Result<()> {
    set_option(socket, level, name, &value)
}

/// Going beyond the system's limits takes CAP_NET_ADMIN; without it, the limits are what we get.
pub fn set_buffer_lens(socket: impl AsFd, receive: usize, send: usize) -> io::Result<()> {
    sockopt::set_socket_recv_buffer_size_force(&socket, receive)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, receive))?;
    sockopt::set_socket_send_buffer_size_force(&socket, send)
        .or_else(|_| sockopt::set_socket_send_buffer_size(&socket, send))?;
    Ok(())
}

pub fn set_packet_option(socket: impl AsFd, name: i32, value: i32) -> io::Result<()> {
    set_option(socket, libc::SOL_PACKET, name, &value)
}

pub fn request_ring(socket: impl AsFd, request: &libc::tpacket_req) -> io::Result<()> {
    set_option(socket, libc::SOL_PACKET, libc::PACKET_RX_RING, request)
}

/// `kind` is a `PACKET_MR_*`. The membership ends with the socket.
pub fn add_membership(socket: impl AsFd, index: u32, kind: i32, address: &[u8]) -> io::Result<()> {
    let mut request = libc::packet_mreq {
        mr_ifindex: index as i32,
        mr_type: kind as u16,
        mr_alen: address.len() as u16,
        mr_address: [0; 8],
    };
    request.mr_address[..address.len()].copy_from_slice(address);
    let name = libc::PACKET_ADD_MEMBERSHIP;
    set_option(socket, libc::SOL_PACKET, name, &request)
}

/// One instruction of classic BPF. A branch skips `if_true` or `if_false` instructions.
pub const fn instruction(code: u32, k: u32, if_true: u8, if_false: u8) -> libc::sock_filter {
    libc::sock_filter {
        code: code as u16,
        jt: if_true,
        jf: if_false,
        k,
    }
}

fn attach_program(socket: impl AsFd, name: i32, program: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    set_option(socket, libc::SOL_SOCKET, name, &program)
}

/// Replaces the socket's filter in one step.
pub fn attach_filter(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    attach_program(socket, libc::SO_ATTACH_FILTER, program)
}

/// Replaces the program that picks a socket of this one's `SO_REUSEPORT` group for each datagram.
pub fn attach_steering(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    attach_program(socket, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}

/// `SO_BINDTODEVICE`.
pub fn bind_to_device(socket: impl AsFd, name: &str) -> io::Result<()> {
    let name = interface_name(name)?;
    set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, &name)
}

fn interface_name(name: &str) -> io::Result<[libc::c_char; libc::IFNAMSIZ]> {
    let mut padded = [0; libc::IFNAMSIZ];
    // An empty name would mean every interface, and a long one would be cut to another's.
    if name.is_empty() || name.len() >= padded.len() || name.contains(['\0', '%']) {
        let message = "an interface name has 1 to 15 bytes, and no '%'";
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    for (slot, byte) in padded.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    Ok(padded)
}

/// Starts a packet socket on every protocol of one interface.
pub fn bind_packet_socket(socket: impl AsFd, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&address) as u32);
    // SAFETY: `address` is a whole `sockaddr_ll` of `len` bytes.
    checked(unsafe { libc::bind(fd, ptr::from_ref(&address).cast(), len) })?;
    Ok(())
}

/// The frames that a packet socket has dropped since the last call.
pub fn take_drops(socket: impl AsFd) -> io::Result<u32> {
    let mut stats = libc::tpacket_stats {
        tp_packets: 0,
        tp_drops: 0,
    };
    let mut len = size_of::<libc::tpacket_stats>() as u32;
    let (fd, out) = (socket.as_fd().as_raw_fd(), ptr::from_mut(&mut stats).cast());
    let name = libc::PACKET_STATISTICS;
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `stats`.
    checked(unsafe { libc::getsockopt(fd, libc::SOL_PACKET, name, out, &mut len) })?;
    Ok(stats.tp_drops)
}

/// All the packets that a socket's filter or its full buffer has cost it.
pub fn socket_drops(socket: impl AsFd) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut figures = [0u32; DROPS + 1];
    let mut len = size_of_val(&figures) as u32;
    let (fd, out) = (socket.as_fd().as_raw_fd(), figures.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `figures`.
    checked(unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, out, &mut len) })?;
    Ok(figures[DROPS])
}

/// Sends messages of `lens` parts each, and returns how many went.
pub fn send_burst(
    socket: impl AsFd,
    mut parts: &[IoSlice<'_>],
    lens: impl Iterator<Item = usize>,
) -> io::Result<usize> {
    let mut messages = [const { MaybeUninit::<libc::mmsghdr>::uninit() }; SEND_BURST];
    let mut count = 0;
    for (len, slot) in lens.zip(&mut messages) {
        let own;
        (own, parts) = parts.split_at(len);
        // SAFETY: `mmsghdr` is integers and pointers, for which zero is valid.
        let message = slot.write(unsafe { std::mem::zeroed() });
        // An `IoSlice` is an `iovec`, and the kernel only reads it.
        message.msg_hdr.msg_iov = own.as_ptr().cast_mut().cast();
        message.msg_hdr.msg_iovlen = len as _;
        count += 1;
    }
    let (fd, messages) = (socket.as_fd().as_raw_fd(), messages.as_mut_ptr().cast());
    // SAFETY: the first `count` messages are initialised, and what they point to outlives the call.
    checked(unsafe { libc::sendmmsg(fd, messages, count, 0) })
}

/// Makes an open `/dev/net/tun` the far end of TAP `name`, which is created if it is missing.
pub fn attach_tap(tun: impl AsFd, name: &str) -> io::Result<()> {
    let mut request = interface_request(name)?;
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`.
    checked(unsafe { libc::ioctl(tun.as_fd().as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    Ok(())
}

fn interface_request(name: &str) -> io::Result<libc::ifreq> {
    // SAFETY: `ifreq` is integers and pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name = interface_name(name)?;
    Ok(request)
}
