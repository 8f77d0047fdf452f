//! A packet socket on an existing interface.

mod agreement;
mod burst;
mod coalesced;
mod filter;
mod long;
mod port;
mod receiver;
mod ring;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_agreement;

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
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

/// No right RoCE packet is longer, so a jumbo MTU need not cost slots. Longer frames still arrive.
const LARGEST_SLOT_MTU: usize = 4224;
/// A queue that has no room for so long is not waited for.
const LONGEST_FULL_QUEUE: Duration = Duration::from_millis(500);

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

/// A link that sends only what it is given, and so no questions about offload.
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
    builder: Option<long::Builder>,
    watch: Watch,
    port: PortHolder,
    groups: Vec<(IpAddr, Membership)>,
    options: PacketOptions,
    agreements: Agreements,
    /// Only there is a peer asked. Hardware would see the question, and elsewhere the kernel mostly
    /// splits joined frames again, which gains nothing.
    is_veth: bool,
    /// Since when the kernel has dropped every frame of this length or more.
    dropping: Option<(usize, Instant)>,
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
        let main = Receiver::new(socket, 0..=u32::MAX, (options.ring_bytes, frame_len))
            .map_err(Problem::system("make the receive ring for", name))?;
        let mut link = Self {
            main,
            long: None,
            builder: None,
            watch,
            port: PortHolder::default(),
            groups: Vec::new(),
            options,
            agreements: Agreements::new(),
            is_veth: false,
            dropping: None,
        };
        (link.set_filter(link.options.filter)).map_err(Problem::system("set up", name))?;
        link.attach().map_err(Problem::system("listen on", name))?;
        if link.is_veth && link.options.takes_long_frames {
            link.builder = Some(long::Builder::new().map_err(Problem::system("set up", name))?);
        }
        Ok(link)
    }

    /// The interface as of the last event.
    pub fn interface(&self) -> &Interface {
        self.watch.interface()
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
            self.is_veth = self.watch.interface().is_veth();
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
        let (is_forced, mtu) = (self.options.offload == Offload::On, self.mtu());
        let joins = is_forced || (self.options.offload == Offload::Agreed && self.is_veth);
        // The kernel holds no segment against the MTU.
        let may_begin = |frame: &[u8]| {
            frame.len() <= mtu + ETHERNET_HEADER_LEN
                && (is_forced || agreement::may_be_for_softroce(frame))
        };
        let mut has_joined = false;
        let mut send = |joins: bool| {
            let may_join = |frame: &[u8], run: &Coalesced| {
                let may = is_forced || self.agreements.allows(frame, run.ip(), mtu);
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
                self.options.offload = Offload::Off;
                if is_forced {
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
        if !self.agreements.outbox.is_empty() && self.is_ready_to_agree() {
            let outbox = &mut self.agreements.outbox;
            _ = burst::send(
                self.main.socket.as_fd(),
                outbox.iter(),
                |_| false,
                |_, _| false,
            );
            outbox.clear();
        }
    }

    /// The second ring comes into use before our first yes. A long frame could be lost just then,
    /// so that never happens once one has come unasked.
    fn is_ready_to_agree(&mut self) -> bool {
        let is_due = self.agreements.has_senders() && !self.main.has_had_joined();
        let Some(outcome) = self
            .builder
            .as_ref()
            .filter(|_| is_due)
            .map(long::Builder::poll)
        else {
            return true;
        };
        let Poll::Ready(long) = outcome else {
            return false;
        };
        self.builder = None;
        if let Some(Err(error)) = long.map(|long| self.take_long_frames_in(long)) {
            tracing::error!("cannot use a second receive ring: {error}");
        }
        true
    }

    fn take_long_frames_in(&mut self, long: Receiver) -> io::Result<()> {
        self.watch.add(long.socket.as_fd())?;
        long.set_filter(&self.program())?;
        sys::bind_packet_socket(&long.socket, self.interface().index)?;
        (self.long, self.main.lens) = (Some(long), 0..=long::LONGEST_OTHER);
        self.main.set_filter(&self.program())
    }

    fn program(&self) -> Vec<libc::sock_filter> {
        let (port, shard) = (self.options.udp_port, self.options.shard);
        filter::steering::restricted(filter::program(self.options.filter, port), shard, port)
    }

    fn explain_refusal(&mut self, error: io::Error, batch: &Batch) -> io::Error {
        let frame = batch.iter().next().unwrap_or_default();
        match Errno::from_io_error(&error) {
            Some(Errno::NETDOWN | Errno::NXIO | Errno::NODEV) => link_down(),
            Some(Errno::MSGSIZE | Errno::INVAL) => does_not_fit(frame, self.mtu()),
            Some(Errno::NOBUFS) => self.explain_drop(frame.len()),
            _ => error,
        }
    }

    /// A full queue and a veth whose other end refuses the frame look alike, but only one passes.
    fn explain_drop(&mut self, len: usize) -> io::Error {
        let (shortest, since) = self.dropping.get_or_insert_with(|| (len, Instant::now()));
        *shortest = len.min(*shortest);
        if since.elapsed() < LONGEST_FULL_QUEUE {
            return io::ErrorKind::WouldBlock.into();
        }
        let name = &self.interface().name;
        let message = format!(
            "{name} keeps dropping frames of {len} bytes; if it is a veth, its other end has too small an MTU"
        );
        io::Error::new(io::ErrorKind::InvalidInput, message)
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
        (self.dropping).take_if(|(len, _)| batch.iter().take(sent).any(|it| it.len() >= *len));
        self.send_agreements();
        Ok(sent)
    }

    fn set_time(&mut self, now: SystemTime) {
        self.agreements.now = now;
    }

    fn expect_traffic(&mut self) {
        self.builder.iter().for_each(long::Builder::start);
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
        self.options.filter = filter;
        let program = self.program();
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
