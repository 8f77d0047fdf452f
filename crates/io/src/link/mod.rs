//! Whole Ethernet frames in and out, and what the host knows of its interfaces.

mod bus;
mod checks;
mod datagrams;
mod gids;
mod interface;
mod knock;
mod memory;
mod netlink;
mod packet;
mod problem;
mod route;
mod shared;
mod sys;
mod tap;
mod tcp;
#[cfg(test)]
pub mod testbed;
#[cfg(test)]
mod tests;
mod udp;
mod watch;
mod xdp;

pub use bus::{BusEnd, BusLink};
pub use checks::{ErrorCounters, Intent, SYSFS, check, check_mtu};
pub use datagrams::udp_socket_on;
pub use gids::{GidEntry, OWN_GIDS, kernel_gids, own_gids};
pub use interface::{Interface, LinkState};
pub use knock::{Answer, Knock};
pub use memory::MemoryLink;
pub use packet::{Offload, PacketLink, PacketOptions, port_problem, raw_permission};
pub use problem::Problem;
pub use route::{Membership, NextHop, next_hop, source_towards};
pub use shared::{Claim, Executor, Mesh, Share, SharedLink, Tag, Uplink, Will};
pub use softroce_proto::endpoint::stack::own_mac;
pub use softroce_proto::endpoint::{Batch, Received};
pub(crate) use sys::CloseOnFork;
pub use tap::TapLink;
pub use tcp::KernelTcp;
pub use udp::UdpLink;
pub(crate) use xdp::XdpSockets;

use crate::endpoint::PacketOutbox;
use crate::transport::{Parts, Path};
use crate::wire::{Mac, PAUSE_ETHERTYPE, Vlan};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

const MACS_LEN: usize = 12;
const ETHERNET_HEADER_LEN: usize = MACS_LEN + 2;
/// What a frame may have on top of the MTU: its header and two tags.
const MAX_FRAMING_LEN: usize = ETHERNET_HEADER_LEN + 2 * Vlan::LEN;

/// Joined frames leave so fast that the usual window would be spent before its first ACK.
pub(crate) const OFFLOAD_WINDOW: u32 = 512;

/// A way to exchange Ethernet frames, without their FCS. No call blocks.
pub trait Link: Send + fmt::Debug {
    /// Hands over waiting frames in order, and returns how many.
    ///
    /// It stops once `budget` is reached; the segments of one coalesced frame may take it beyond that.
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize>;

    /// Sends frames from the front of `batch`, and returns how many went.
    ///
    /// As with `write`, an error means that the first frame did not go, and why. After these
    /// kinds the link is still good: `WouldBlock` (the queue is full: try again shortly),
    /// `NetworkDown`, and `InvalidInput` (that frame does not fit the link: skip it).
    fn send(&mut self, batch: &Batch) -> io::Result<usize>;

    /// Readable while a frame, a packet or an event waits. A link in virtual time needs none.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Whether anybody may be waiting on `fd`, as is assumed at first. If not, the link need not
    /// make it readable.
    fn set_watched(&mut self, _is_watched: bool) {}

    /// Comes before each turn, for a link that has no time stamps of its own or has chores.
    fn set_time(&mut self, _now: SystemTime) {}

    /// Comes when the first queue pair is connected, for what takes time and serves only traffic.
    fn expect_traffic(&mut self) {}

    /// A peer that has just agreed to take joined frames, and for how long.
    fn take_agreement(&mut self) -> Option<(IpAddr, Duration)> {
        None
    }

    /// Its way for bare packets, if it has one beside or in place of its frames.
    fn packets(&mut self) -> Option<&mut dyn Packets> {
        None
    }

    fn mac(&self) -> Mac;

    /// The largest IP packet that the link carries.
    fn mtu(&self) -> usize;

    /// All the frames that arrived and that we had no room for. [`Received::lost_before`] says where.
    fn lost(&self) -> u64 {
        0
    }

    /// The next change of the link; call it until it gives `None`. It may cost system calls, so do
    /// that when `fd` was readable and `receive` found nothing, and now and then under load.
    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        Ok(None)
    }

    /// Says which frames are wanted from now on. A link may deliver more.
    fn set_filter(&mut self, _filter: Filter) -> io::Result<()> {
        Ok(())
    }

    /// Asks for a multicast group's frames, and tells the switches, until [`Self::leave`].
    fn join(&mut self, _group: IpAddr) -> Result<(), Problem> {
        Ok(())
    }

    fn leave(&mut self, _group: IpAddr) {}
}

/// Carries packets from the BTH to the pad, with no Ethernet header and no ICRC.
///
/// An endpoint with faults or a recording builds frames all the same, and [`Link::send`] gets those.
pub trait Packets: PacketOutbox {
    /// Hands over waiting packets in order, and returns how many.
    fn receive_packets(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(&Path, Parts<'_>),
    ) -> usize;

    /// Sends the packets that have been built, and returns how many.
    fn send_packets(&mut self) -> usize;
}

/// A change of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// Switched off, or the carrier is gone.
    Down,
    Up,
    /// The interface was deleted or renamed. The link waits for another of its name.
    Removed,
    /// The link moved to a new interface of the same name. Sockets bound to the old one are dead.
    Recreated,
    MtuChanged(usize),
    MacChanged(Mac),
}

/// Which frames are wanted. Each takes in the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// As the next, but for QPNs whose top byte has its bit set here.
    RoceWithout(u64),
    /// RoCE v1, v2 on the link's UDP port, and pause frames.
    Roce,
    /// Also what may have been meant as RoCE, and ARP, ICMP (with ND) and TCP.
    Related,
    Everything,
}

/// Whether it is an 802.3x or PFC pause frame.
pub fn is_pause(frame: &crate::wire::Frame<'_>) -> bool {
    (frame.ethernet).is_some_and(|ethernet| ethernet.ether_type == PAUSE_ETHERTYPE)
}

/// Sends what the link will take, and shows each frame that went to `sent`.
///
/// Frames stay while the link is busy. If it is down or a frame does not fit, what cannot go
/// is given up, as on a wire, and the error says why.
pub fn flush(
    frames: &mut Batch,
    link: &mut dyn Link,
    mut sent: impl FnMut(&[u8]),
) -> io::Result<()> {
    while !frames.is_empty() {
        match link.send(frames) {
            Ok(count) => {
                frames.iter().take(count).for_each(&mut sent);
                frames.consume(count);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
            Err(error) => {
                let is_one_frame = error.kind() == io::ErrorKind::InvalidInput;
                frames.consume(if is_one_frame { 1 } else { frames.len() });
                return Err(error);
            }
        }
    }
    Ok(())
}

fn link_down() -> io::Error {
    io::Error::new(io::ErrorKind::NetworkDown, "the link is down")
}

fn does_not_fit(frame: &[u8], mtu: usize) -> io::Error {
    let len = frame.len();
    let message = format!("a frame of {len} bytes does not fit a link with MTU {mtu}");
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

/// Sends frame by frame, with the result that [`Link::send`] promises.
fn send_each(batch: &Batch, mut send: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<usize> {
    for (sent, frame) in batch.iter().enumerate() {
        if let Err(error) = send(frame) {
            return if sent == 0 { Err(error) } else { Ok(sent) };
        }
    }
    Ok(batch.len())
}

fn check_fits(frame: &[u8], mtu: usize) -> io::Result<()> {
    if (ETHERNET_HEADER_LEN..=mtu + MAX_FRAMING_LEN).contains(&frame.len()) {
        Ok(())
    } else {
        Err(does_not_fit(frame, mtu))
    }
}

/// A non-blocking socket of the family of `address`.
fn inet_socket(address: IpAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(family_of(address), kind, flags, None)?)
}

fn family_of(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    }
}
