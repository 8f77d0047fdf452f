//! A cable between a simulator and our commands, over a Unix socket.
//!
//! The two go in lockstep. The test bench sends a tick with its time and any frame from the design,
//! and waits until the command has done all that is due at that time. So neither can be late for
//! the other, however slow it is.

mod bench;
mod command;
#[cfg(test)]
mod tests;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

pub use bench::Cable;
pub(crate) use command::Plug;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::runtime::Spin;

/// Changes with the meaning of any message. [`ToBench::Hello`] and [`ToCommand::Refused`] never do.
const VERSION: u32 = 1;
/// A longer frame from the design is cut. It is past every MTU all the same.
const LONGEST_FRAME: usize = 1 << 15;
/// How long an end stays awake for the other's next message.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

#[derive(Debug, Serialize, Deserialize)]
enum ToBench {
    Hello {
        version: u32,
        name: String,
        addresses: Vec<IpAddr>,
    },
    /// During a tick, once the one before has been taken.
    Frame(Vec<u8>),
    /// The response to a tick: when the next is due.
    Done(Option<Duration>),
}

#[derive(Debug, Serialize, Deserialize)]
enum ToCommand {
    Refused(String),
    Welcome { start: Start, clock: Clock },
    Tick(Tick),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Clock {
    now: Duration,
    /// As [`softroce_proto::pace::Pace::unit`].
    pace: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Tick {
    clock: Clock,
    /// The bus has taken the command's last frame.
    is_taken: bool,
    frame: Option<Vec<u8>>,
}

/// As [`crate::wire::Start`], in a form that does not change with it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Start {
    Ethernet,
    Ip,
    Bth,
}

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::UNIX, flags | SocketFlags::CLOEXEC);
    Ok(net::socket_with(
        family,
        SocketType::SEQPACKET,
        flags,
        None,
    )?)
}

/// If the other end has gone, the next [`read`] says so.
fn write(socket: impl AsFd, message: &impl Serialize) {
    if let Ok(bytes) = postcard::to_stdvec(message) {
        _ = retry_on_intr(|| net::send(&socket, &bytes, SendFlags::NOSIGNAL));
    }
}

fn is_readable(socket: impl AsFd, timeout: Duration) -> bool {
    let mut fds = [PollFd::new(&socket, PollFlags::IN)];
    let timeout = Timespec::try_from(timeout).ok();
    retry_on_intr(|| poll(&mut fds, timeout.as_ref())) != Ok(0)
}

/// Like [`read`], for a message that comes soon. Waking up for it would cost more than a frame does.
fn read_soon<T: for<'a> Deserialize<'a>>(
    socket: impl AsFd,
    spin: &mut Spin,
    timeout: Duration,
) -> io::Result<Option<T>> {
    let (start, mut is_new) = (Instant::now(), true);
    while spin.goes_on(start.elapsed(), std::mem::take(&mut is_new), LONGEST_SPIN) {
        if let Some(message) = read(&socket, Duration::ZERO)? {
            return Ok(Some(message));
        }
    }
    read(socket, timeout)
}

/// `None` if nothing came in time, and an error once the other end has gone.
fn read<T: for<'a> Deserialize<'a>>(socket: impl AsFd, timeout: Duration) -> io::Result<Option<T>> {
    if !is_readable(&socket, timeout) {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(2 * LONGEST_FRAME);
    let mut receive = || {
        let room = rustix::buffer::spare_capacity(&mut bytes);
        net::recv(&socket, room, RecvFlags::empty()).map(drop)
    };
    match retry_on_intr(&mut receive) {
        // That end left a message of ours unread. Its own last ones are still to be read.
        Err(rustix::io::Errno::CONNRESET) => receive()?,
        other => other?,
    }
    if bytes.is_empty() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(&bytes)
        .map_err(io::Error::other)
        .map(Some)
}

fn address(path: &std::path::Path) -> io::Result<net::SocketAddrUnix> {
    let too_long = |_| io::Error::other("a socket's path can have at most 107 bytes");
    net::SocketAddrUnix::new(path).map_err(too_long)
}
