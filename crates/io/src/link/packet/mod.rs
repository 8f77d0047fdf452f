//! A packet socket on an existing interface.

mod agreement;
mod burst;
mod coalesced;
mod filter;
mod port;
mod receiver;
mod ring;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_agreement;

use super::interface::Kind;
use super::watch::Watch;
use super::{Batch, Filter, Interface, Link, LinkEvent, Membership, Problem, Received};
use super::{ETHERNET_HEADER_LEN, MAX_FRAMING_LEN, does_not_fit, link_down, sys};
use crate::wire::{Coalesced, Mac, ROCE_PORT};
use agreement::Agreements;
use port::PortHolder;
use receiver::{Receiver, packet_socket};
use rustix::io::Errno;
use rustix::net::sockopt;
use softroce_proto::target::Shard;
use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::resume_unwind;
use std::time::{Duration, SystemTime};

/// No right RoCE packet is longer, so a jumbo MTU need not cost slots. Longer frames still arrive.
const LARGEST_SLOT_MTU: usize = 4224;
/// On a veth, a frame that is too long for its slot is freed on our core, and so the sender's kernel
/// must clear cold pages for the next. Frames above this length have a ring of their own instead.
const LONG_FRAME: u32 = 24 << 10;
/// It holds all the long frames that a device has in flight to one peer.
const LONG_RING: (usize, usize) = (16 << 20, (64 << 10) - ring::SLOT_OVERHEAD);

/// To whom runs of like frames go to the kernel as one. They then leave with a UDP checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// To a peer that has said that it takes them.
    #[default]
    Agreed,
    On,
    Off,
}

impl From<bool> for Offload {
    fn from(is_on: bool) -> Offload {
        if is_on { Offload::On } else { Offload::Off }
    }
}

/// How a [`PacketLink`] is opened.
#[derive(Clone, Debug)]
pub struct PacketOptions {
    pub udp_port: u16,
    pub ring_bytes: usize,
    pub filter: Filter,
    /// Receive frames for other MACs too, so that a wrong MAC can be reported.
    pub promiscuous: bool,
    /// A MAC other than the interface's, for an endpoint with an address of its own. The kernel
    /// then ignores what we are sent, and the UDP port is left alone.
    pub own_mac: Option<Mac>,
    pub offload: Offload,
    /// On a veth, take long joined frames the faster way. A loss of ours may then be told late.
    pub takes_long_frames: bool,
    /// Other links that say so may hold the UDP port too.
    pub shares_port: bool,
    /// The QPNs whose frames it takes, where several links divide them.
    pub shard: Shard,
}

impl Default for PacketOptions {
    fn default() -> Self {
        Self {
            udp_port: ROCE_PORT,
            ring_bytes: 128 << 20,
            filter: Filter::Related,
            promiscuous: true,
            own_mac: None,
            offload: Offload::Off,
            takes_long_frames: false,
            shares_port: false,
            shard: Shard::ALL,
        }
    }
}

/// Whether this process may open a packet socket.
pub fn raw_permission() -> Result<(), Problem> {
    packet_socket().map(drop)
}

/// Why a link on this interface could not hold the UDP port.
pub fn port_problem(interface: &str, port: u16) -> Option<Problem> {
    PortHolder::new(interface, port, false).problem
}

/// A packet socket on an Ethernet interface. It needs `CAP_NET_RAW`.
#[derive(Debug)]
pub struct PacketLink {
    main: Receiver,
    long: Option<Receiver>,
    watch: Watch,
    port: PortHolder,
    groups: Vec<(IpAddr, Membership)>,
    options: PacketOptions,
    agreements: Agreements,
    /// Whether peers are asked to agree to offload. On a wire, hardware would see the question.
    asks: bool,
}

impl PacketLink {
    /// Opens interface `name`, which may be down.
    pub fn open(name: &str, options: PacketOptions) -> Result<Self, Problem> {
        if !Interface::find(name)?.is_ethernet {
            let interface = name.to_owned();
            return Err(Problem::NotEthernet { interface });
        }
        let socket = packet_socket()?;
        let watch = Watch::new(name, socket.as_fd())?;
        let frame_len = watch.interface().mtu.min(LARGEST_SLOT_MTU) + MAX_FRAMING_LEN;
        let takes_long = options.takes_long_frames && options.offload != Offload::Off;
        let second = (takes_long && watch.interface().kind() == Kind::Veth).then(packet_socket);
        let second = second.transpose()?;
        let longest = if second.is_some() {
            LONG_FRAME
        } else {
            u32::MAX
        };
        // For each ring the kernel waits for some milliseconds.
        let (main, long) = std::thread::scope(|scope| {
            let open = |socket| Receiver::new(socket, LONG_FRAME + 1..=u32::MAX, LONG_RING);
            let long = second.map(|socket| scope.spawn(move || open(socket)));
            let main = Receiver::new(socket, 0..=longest, (options.ring_bytes, frame_len));
            let long = long.map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)));
            io::Result::Ok((main?, long.transpose()?))
        })
        .map_err(Problem::system("make the receive ring for", name))?;
        if let Some(long) = &long {
            (watch.add(long.socket.as_fd())).map_err(Problem::system("watch", name))?;
        }
        let mut link = Self {
            main,
            long,
            watch,
            port: PortHolder::default(),
            groups: Vec::new(),
            options,
            agreements: Agreements::new(),
            asks: false,
        };
        (link.set_filter(link.options.filter)).map_err(Problem::system("set up", name))?;
        link.attach().map_err(Problem::system("listen on", name))?;
        Ok(link)
    }

    /// The interface as of the last event.
    pub fn interface(&self) -> &Interface {
        self.watch.interface()
    }

    /// For options of the socket that the link leaves to its owner.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.main.socket.as_fd()
    }

    /// How many frames can wait before we lose one.
    pub fn ring_slots(&self) -> usize {
        self.main.ring.slots()
    }

    /// Why the UDP port is not ours. Frames arrive all the same.
    pub fn port_problem(&self) -> Option<&Problem> {
        self.port.problem.as_ref()
    }

    /// The same, for whoever reports it.
    pub fn take_port_problem(&mut self) -> Option<Problem> {
        self.port.problem.take()
    }

    /// Needs no privilege, so it still works after they have been dropped.
    fn attach(&mut self) -> io::Result<()> {
        let Interface { name, index, .. } = self.watch.interface();
        if self.options.promiscuous {
            sys::add_membership(&self.main.socket, *index, libc::PACKET_MR_PROMISC, &[])?;
        }
        if self.options.offload != Offload::Off {
            let group = &agreement::GROUP.0;
            sys::add_membership(&self.main.socket, *index, libc::PACKET_MR_MULTICAST, group)?;
            self.asks = self.watch.interface().kind() != Kind::Other;
        }
        if let Some(mac) = self.options.own_mac {
            sys::add_membership(&self.main.socket, *index, libc::PACKET_MR_UNICAST, &mac.0)?;
            // For neighbour solicitations.
            sys::add_membership(&self.main.socket, *index, libc::PACKET_MR_ALLMULTI, &[])?;
        } else {
            // The old sockets go first, in case the index is the same again.
            self.port = PortHolder::default();
            self.port = PortHolder::new(name, self.options.udp_port, self.options.shares_port);
        }
        for (group, membership) in &mut self.groups {
            *membership =
                Membership::join(self.watch.interface(), *group).map_err(io::Error::other)?;
        }
        (self.receivers()).try_for_each(|it| sys::bind_packet_socket(&it.socket, *index))
    }

    fn receivers(&self) -> impl Iterator<Item = &Receiver> {
        [&self.main].into_iter().chain(&self.long)
    }

    fn send_burst(&mut self, batch: &Batch, first: usize) -> io::Result<usize> {
        let (offload, mtu) = (self.options.offload, self.mtu());
        let joins = offload == Offload::On || (offload == Offload::Agreed && self.asks);
        // The kernel holds no segment against the MTU.
        let may_begin = |frame: &[u8]| {
            frame.len() <= mtu + ETHERNET_HEADER_LEN
                && (offload == Offload::On || agreement::may_be_for_softroce(frame))
        };
        let mut has_joined = false;
        let mut send = |joins: bool| {
            let may_join = |frame: &[u8], run: &Coalesced| {
                let may = offload == Offload::On || self.agreements.allows(frame, run.ip(), mtu);
                has_joined |= may;
                may
            };
            let frames = batch.iter().skip(first);
            let sent = burst::send(
                self.main.socket.as_fd(),
                frames,
                |it| joins && may_begin(it),
                may_join,
            );
            (sent, has_joined)
        };
        match send(joins) {
            // The socket reports a link that went down once, even if it is up again.
            (Err(error), _) if error.kind() == io::ErrorKind::NetworkDown => send(false).0,
            (Err(error), true) if error.kind() == io::ErrorKind::InvalidInput => {
                let sent = send(false).0?;
                if std::mem::replace(&mut self.options.offload, Offload::Off) == Offload::On {
                    tracing::warn!(
                        "the kernel refuses segmentation offload, which takes Linux 6.2: going without"
                    );
                }
                Ok(sent)
            }
            (other, _) => other,
        }
    }

    /// One that cannot go is made up for by the next question.
    fn send_agreements(&mut self) {
        let outbox = &mut self.agreements.outbox;
        if !outbox.is_empty() {
            _ = burst::send(
                self.main.socket.as_fd(),
                outbox.iter(),
                |_| false,
                |_, _| false,
            );
            outbox.clear();
        }
    }

    fn explain_refusal(&self, error: io::Error, batch: &Batch) -> io::Error {
        let frame = batch.iter().next().unwrap_or_default();
        match Errno::from_io_error(&error) {
            Some(Errno::NETDOWN | Errno::NXIO | Errno::NODEV) => link_down(),
            Some(Errno::MSGSIZE | Errno::INVAL) => does_not_fit(frame, self.mtu()),
            Some(Errno::NOBUFS) => io::ErrorKind::WouldBlock.into(),
            _ => error,
        }
    }
}

impl Link for PacketLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let (agreements, takes_part) = (&mut self.agreements, self.options.offload != Offload::Off);
        let (interface, own_mac) = (self.watch.interface(), self.options.own_mac);
        let (mut count, left) = (0, Cell::new(budget));
        let mut take = |mut received: Received<'_>| {
            if takes_part && agreements.take(received.frame, interface, own_mac) {
                return false;
            }
            received.checksum_offloaded |= agreements.is_from_sender(received.frame);
            deliver(received);
            count += 1;
            true
        };
        let mut has_read = true;
        while has_read && left.get() > 0 {
            has_read = (self.main).read_run(self.long.as_ref(), &left, &mut take)?;
            if let Some(long) = &mut self.long {
                has_read |= long.read_run(Some(&self.main), &left, &mut take)?;
            }
        }
        self.send_agreements();
        Ok(count)
    }

    fn send(&mut self, batch: &Batch) -> io::Result<usize> {
        // Without a carrier the kernel takes frames and throws them away.
        if !self.watch.is_up() && !batch.is_empty() {
            return Err(link_down());
        }
        let mut sent = 0;
        while sent < batch.len() {
            match self.send_burst(batch, sent) {
                Ok(count) => sent += count,
                Err(error) if sent == 0 => return Err(self.explain_refusal(error, batch)),
                Err(_) => break,
            }
        }
        self.send_agreements();
        Ok(sent)
    }

    fn set_time(&mut self, now: SystemTime) {
        self.agreements.now = now;
    }

    fn take_agreement(&mut self) -> Option<(IpAddr, Duration)> {
        self.agreements.take_new()
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.watch.as_fd())
    }

    fn mac(&self) -> Mac {
        self.options.own_mac.unwrap_or(self.interface().mac)
    }

    fn mtu(&self) -> usize {
        self.interface().mtu
    }

    fn lost(&self) -> u64 {
        self.receivers().map(Receiver::lost).sum()
    }

    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        // A link that goes down leaves an error, which keeps the socket ready until it is read.
        for receiver in self.receivers() {
            let _ = sockopt::socket_error(&receiver.socket)?;
        }
        loop {
            match self.watch.next_event()? {
                Some(LinkEvent::MacChanged(_)) if self.options.own_mac.is_some() => {}
                Some(LinkEvent::Recreated) => {
                    return match self.attach() {
                        // If it is gone again, the next events say so.
                        Err(error) if error.raw_os_error() != Some(libc::ENODEV) => Err(error),
                        _ => Ok(Some(LinkEvent::Recreated)),
                    };
                }
                event => return Ok(event),
            }
        }
    }

    fn set_filter(&mut self, filter: Filter) -> io::Result<()> {
        let PacketOptions {
            udp_port, shard, ..
        } = self.options;
        let program =
            filter::steering::restricted(filter::program(filter, udp_port), shard, udp_port);
        (self.receivers()).try_for_each(|it| it.set_filter(&program))
    }

    fn join(&mut self, group: IpAddr) -> Result<(), Problem> {
        let membership = Membership::join(self.interface(), group)?;
        self.groups.push((group, membership));
        Ok(())
    }

    fn leave(&mut self, group: IpAddr) {
        self.groups.retain(|(joined, _)| *joined != group);
    }
}
