//! The calls of `<rdma/rsocket.h>` that make, use and end a socket.

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr;

use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::Host;
use super::options::Options;
use super::socket::Socket;
use super::stream::Stream;
use crate::abi::*;
use crate::cm::{Id, socket_address};
use crate::failure::{Result, call, given, invalid, minus_one, quietly, unsupported};
use crate::object::slice;

pub(super) fn with_socket<T>(fd: c_int, body: impl FnOnce(&mut Socket) -> Result<T>) -> Result<T> {
    body(Host::of_socket()?.table().socket(fd)?)
}

fn may_block(fd: c_int, flags: c_int) -> Result<bool> {
    with_socket(fd, |socket| {
        Ok(socket.options.status_flags & libc::O_NONBLOCK == 0 && flags & libc::MSG_DONTWAIT == 0)
    })
}

/// For a call that returns a count or -1.
fn count(name: &str, body: impl FnOnce() -> Result<usize>) -> isize {
    call(name, body).map_or(-1, |count| count as isize)
}

pub extern "C" fn rsocket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    let make = || {
        let wildcard = match family {
            libc::AF_INET => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            libc::AF_INET6 => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
            _ => return unsupported(format!("rsockets of address family {family}")),
        };
        if kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != libc::SOCK_STREAM
            || ![0, libc::IPPROTO_TCP].contains(&protocol)
        {
            return unsupported("rsockets but those of SOCK_STREAM");
        }
        let host = Host::get()?;
        let id = Id::create(host.domain, Some(host.events), ptr::null_mut(), RDMA_PS_TCP)?;
        let options = Options {
            status_flags: kind & libc::SOCK_NONBLOCK,
            descriptor_flags: libc::FD_CLOEXEC * c_int::from(kind & libc::SOCK_CLOEXEC != 0),
            ..Options::default()
        };
        let socket = Socket::new(host, id, wildcard, options)?;
        let fd = socket.fd();
        host.table().sockets.insert(fd, socket);
        Ok(fd)
    };
    call("rsocket", make).unwrap_or(-1)
}

fn read_address(address: *const sockaddr) -> Result<SocketAddr> {
    given(socket_address::read(address)?, "the address")
}

/// Stores as much of it as there is room for, and its whole length.
unsafe fn store_address(address: SocketAddr, out: *mut sockaddr, room: Option<&mut socklen_t>) {
    let (storage, len) = socket_address::store(address);
    if let Some(room) = room.filter(|_| !out.is_null()) {
        let count = len.min(std::mem::replace(room, len)) as usize;
        // SAFETY: the program has that much room.
        unsafe {
            out.cast::<u8>()
                .copy_from((&raw const storage).cast(), count)
        };
    }
}

pub unsafe extern "C" fn rbind(fd: c_int, address: *const sockaddr, _: socklen_t) -> c_int {
    minus_one("rbind", || {
        with_socket(fd, |socket| socket.id.bind(read_address(address)?))
    })
}

pub extern "C" fn rlisten(fd: c_int, _backlog: c_int) -> c_int {
    minus_one("rlisten", || with_socket(fd, Socket::listen))
}

pub unsafe extern "C" fn raccept(
    fd: c_int,
    peer: *mut sockaddr,
    room: Option<&mut socklen_t>,
) -> c_int {
    let next = |socket: &mut Socket| match socket.is_listening() {
        true => Ok(socket.accepted.pop_front()),
        false => invalid("the socket does not listen"),
    };
    let accept = || Host::of_socket()?.wait_for(fd, may_block(fd, 0)?, next);
    call("raccept", accept).map_or(-1, |new| {
        // SAFETY: its contract is the same as ours.
        unsafe { rgetpeername(new, peer, room) };
        new
    })
}

pub unsafe extern "C" fn rconnect(fd: c_int, peer: *const sockaddr, _: socklen_t) -> c_int {
    minus_one("rconnect", || {
        let is_first = with_socket(fd, |socket| match socket.is_new() {
            true => socket.begin_connecting(read_address(peer)?).map(|()| true),
            false => Ok(false),
        })?;
        let outcome = |socket: &mut Socket| Ok(socket.stream()?.map(drop));
        match may_block(fd, 0)? {
            true => Host::of_socket()?.wait_for(fd, true, outcome),
            false if is_first => quietly(libc::EINPROGRESS),
            false => with_socket(fd, outcome)?.map_or(quietly(libc::EINPROGRESS), Ok),
        }
    })
}

/// Waits until the peer has all that was sent, even if the socket does not block.
fn shut(fd: c_int, reading: bool, writing: bool) -> Result<()> {
    let host = Host::of_socket()?;
    with_socket(fd, |socket| socket.shut(reading, writing))?;
    host.table().wake_sleepers();
    loop {
        match host.wait_for(fd, true, |socket| Ok(socket.is_flushed().then_some(()))) {
            Err(failure) if failure.errno == libc::EINTR => {}
            outcome => return outcome,
        }
    }
}

pub extern "C" fn rshutdown(fd: c_int, how: c_int) -> c_int {
    minus_one("rshutdown", || match how {
        libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR => {
            shut(fd, how != libc::SHUT_WR, how != libc::SHUT_RD)
        }
        _ => invalid(format!("there is no direction {how}")),
    })
}

pub extern "C" fn rclose(fd: c_int) -> c_int {
    minus_one("rclose", || {
        let host = Host::of_socket()?;
        let is_epoll = host.table().epolls.contains_key(&fd);
        if !is_epoll && with_socket(fd, |socket| Ok(socket.is_connected()))? {
            shut(fd, true, true)?;
        }
        host.table().remove(fd);
        Ok(())
    })
}

pub unsafe extern "C" fn rgetsockname(
    fd: c_int,
    out: *mut sockaddr,
    room: Option<&mut socklen_t>,
) -> c_int {
    minus_one("rgetsockname", || {
        let local = with_socket(fd, |it| Ok(it.id.state().local.unwrap_or(it.wildcard)))?;
        // SAFETY: the program has that much room.
        unsafe { store_address(local, out, room) };
        Ok(())
    })
}

pub unsafe extern "C" fn rgetpeername(
    fd: c_int,
    out: *mut sockaddr,
    room: Option<&mut socklen_t>,
) -> c_int {
    minus_one("rgetpeername", || {
        let peer = with_socket(fd, |socket| Ok(socket.id.state().peer))?;
        // SAFETY: the program has that much room.
        unsafe { store_address(peer.map_or(quietly(libc::ENOTCONN), Ok)?, out, room) };
        Ok(())
    })
}

/// What has been done counts for more than the failure that ended it, which the next call meets again.
fn partly(done: usize, outcome: Result<()>) -> Result<usize> {
    match done {
        0 => outcome.map(|()| 0),
        _ => Ok(done),
    }
}

/// Gives the parts to `post`, which takes what there is room for and is told how much came before.
unsafe fn send_parts(
    fd: c_int,
    parts: &[iovec],
    flags: c_int,
    mut post: impl FnMut(&mut Stream, &[u8], usize) -> Result<usize>,
) -> Result<usize> {
    let (host, may_block, mut done) = (Host::of_socket()?, may_block(fd, flags)?, 0);
    let outcome = parts.iter().try_for_each(|part| {
        // SAFETY: the program's bytes last for the call.
        let mut rest = unsafe { slice(part.iov_base.cast::<u8>(), part.iov_len) };
        while !rest.is_empty() {
            let len = host.wait_for(fd, may_block, |socket| {
                let len = socket.sender()?.map(|stream| post(stream, rest, done));
                Ok(len.transpose()?.filter(|len| *len > 0))
            })?;
            (done, rest) = (done + len, &rest[len..]);
        }
        Ok(())
    });
    partly(done, outcome)
}

unsafe fn send(name: &str, fd: c_int, parts: &[iovec], flags: c_int) -> isize {
    // SAFETY: the caller's.
    count(name, || unsafe {
        send_parts(fd, parts, flags, |stream, bytes, _| Ok(stream.send(bytes)))
    })
}

/// Fills the parts from `skip` bytes into them, and says with how many bytes.
unsafe fn fill(stream: &Stream, parts: &[iovec], mut skip: usize) -> usize {
    parts.iter().fold(0, |filled, part| {
        let skipped = skip.min(part.iov_len);
        skip -= skipped;
        if skipped == part.iov_len {
            return filled;
        }
        // SAFETY: the program's buffer lasts for the call.
        let out = unsafe { std::slice::from_raw_parts_mut(part.iov_base.cast(), part.iov_len) };
        filled + stream.peek(filled, &mut out[skipped..])
    })
}

unsafe fn receive(name: &str, fd: c_int, parts: &[iovec], flags: c_int) -> isize {
    let has = |flag| flags & flag != 0;
    count(name, || {
        let (room, mut done) = (parts.iter().map(|part| part.iov_len).sum::<usize>(), 0);
        let outcome = Host::of_socket()?.wait_for(fd, may_block(fd, flags)?, |socket| {
            let is_at_end = socket.is_at_end();
            let Some(stream) = socket.stream()? else {
                return Ok(None);
            };
            // SAFETY: the caller's.
            let len = unsafe { fill(stream, parts, done) };
            if !has(libc::MSG_PEEK) {
                stream.consume(len);
            }
            done += len;
            let wants_all = has(libc::MSG_WAITALL) && !has(libc::MSG_PEEK);
            match stream.failure {
                _ if done == room || (done > 0 && !wants_all) => Ok(Some(())),
                Some(errno) if is_at_end => quietly(errno),
                _ => Ok(is_at_end.then_some(())),
            }
        });
        partly(done, outcome)
    })
}

fn whole(start: *const c_void, iov_len: usize) -> [iovec; 1] {
    let iov_base = start.cast_mut();
    [iovec { iov_base, iov_len }]
}

/// The many forms of sending and of receiving, each with its buffers and flags.
macro_rules! transfers {
    ($($name:ident($fd:ident $(, $argument:ident: $type:ty)*) => $how:ident($parts:expr, $flags:expr);)*) => {$(
        pub unsafe extern "C" fn $name($fd: c_int $(, $argument: $type)*) -> isize {
            // SAFETY: the program's buffers last for the call.
            unsafe { $how(stringify!($name), $fd, $parts, $flags) }
        }
    )*};
}

transfers! {
    rsend(fd, start: *const c_void, len: usize, flags: c_int) => send(&whole(start, len), flags);
    rsendto(fd, start: *const c_void, len: usize, flags: c_int) => send(&whole(start, len), flags);
    rwrite(fd, start: *const c_void, len: usize) => send(&whole(start, len), 0);
    rwritev(fd, parts: *const iovec, len: c_int) => send(slice(parts, len.max(0) as usize), 0);
    rsendmsg(fd, message: &msghdr, flags: c_int) => send(slice(message.msg_iov, message.msg_iovlen), flags);
    rrecv(fd, start: *mut c_void, len: usize, flags: c_int) => receive(&whole(start, len), flags);
    rread(fd, start: *mut c_void, len: usize) => receive(&whole(start, len), 0);
    rreadv(fd, parts: *const iovec, len: c_int) => receive(slice(parts, len.max(0) as usize), 0);
}

pub unsafe extern "C" fn rrecvmsg(fd: c_int, message: &mut msghdr, flags: c_int) -> isize {
    (
        message.msg_namelen,
        message.msg_controllen,
        message.msg_flags,
    ) = (0, 0, 0);
    // SAFETY: the program's buffers last for the call.
    unsafe {
        receive(
            "rrecvmsg",
            fd,
            slice(message.msg_iov, message.msg_iovlen),
            flags,
        )
    }
}

pub unsafe extern "C" fn rrecvfrom(
    fd: c_int,
    start: *mut c_void,
    len: usize,
    flags: c_int,
    peer: *mut sockaddr,
    room: Option<&mut socklen_t>,
) -> isize {
    // SAFETY: their contracts are the same as ours.
    unsafe {
        let len = receive("rrecvfrom", fd, &whole(start, len), flags);
        if len > 0 {
            rgetpeername(fd, peer, room);
        }
        len
    }
}

fn with_stream<T>(fd: c_int, body: impl FnOnce(&mut Stream) -> Result<T>) -> Result<T> {
    with_socket(fd, |socket| {
        socket.stream()?.map_or(quietly(libc::ENOTCONN), body)
    })
}

/// An offset of -1 stands for the buffer's address.
pub unsafe extern "C" fn riomap(
    fd: c_int,
    start: *mut c_void,
    len: usize,
    allowed: c_int,
    _flags: c_int,
    offset: i64,
) -> i64 {
    let offset = if offset == -1 {
        start.addr() as i64
    } else {
        offset
    };
    let map = |stream: &mut Stream| match allowed {
        libc::PROT_NONE | libc::PROT_WRITE => {
            stream.map(start, len, offset as u64, allowed == libc::PROT_WRITE)
        }
        _ => invalid("prot must be PROT_WRITE or PROT_NONE"),
    };
    call("riomap", || with_stream(fd, map)).map_or(-1, |()| offset)
}

pub unsafe extern "C" fn riounmap(fd: c_int, start: *mut c_void, len: usize) -> c_int {
    minus_one("riounmap", || {
        with_stream(fd, |stream| stream.unmap(start, len))
    })
}

pub unsafe extern "C" fn riowrite(
    fd: c_int,
    start: *const c_void,
    len: usize,
    offset: u64,
    flags: c_int,
) -> isize {
    // SAFETY: the program's bytes last for the call.
    count("riowrite", || unsafe {
        send_parts(fd, &whole(start, len), flags, |stream, bytes, done| {
            stream.write_at(bytes, offset.wrapping_add(done as u64))
        })
    })
}
