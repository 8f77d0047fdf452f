//! A packet socket on an existing interface.

mod burst;
mod coalesced;
mod filter;
mod port;
mod ring;
#[cfg(test)]
mod tests;

use super::watch::Watch;
use super::{Batch, Filter, Interface, Link, LinkEvent, Membership, Problem, Received};
use super::{ETHERNET_HEADER_LEN, MAX_FRAMING_LEN, does_not_fit, link_down, sys};
use crate::wire::Coalesced;
use crate::wire::{Mac, ROCE_PORT};
use coalesced::{OFFLOAD_HEADER_LEN, Offloads};
use port::PortHolder;
use ring::{Ring, Slot};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use softroce_proto::target::Shard;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, UNIX_EPOCH};

/// No right RoCE packet is longer, so a jumbo MTU need not cost slots. Longer frames still arrive.
const LARGEST_SLOT_MTU: usize = 4224;
/// The largest frame that the kernel coalesces by default, with room for its headers.
const OVERSIZE_LEN: usize = 65_536 + 256;
const SEND_BUFFER_LEN: usize = 4 << 20;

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
            shares_port: false,
            shard: Shard::ALL,
        }
    }
}

impl PacketOptions {
    fn program(&self, filter: Filter) -> Vec<libc::sock_filter> {
        let program = filter::program(filter, self.udp_port);
        filter::steering::restricted(program, self.shard, self.udp_port)
    }
}

/// With no protocol, nothing arrives before the filter and the ring are in place.
fn packet_socket() -> Result<sys::CloseOnFork, Problem> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    match sys::CloseOnFork::open(|| {
        net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)
    }) {
        Err(Errno::PERM | Errno::ACCESS) => Err(Problem::no_raw_permission()),
        other => other.map_err(Problem::system("open", "a packet socket")),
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
    socket: sys::CloseOnFork,
    ring: Ring,
    unpacker: Unpacker,
    watch: Watch,
    port: PortHolder,
    groups: Vec<(IpAddr, Membership)>,
    options: PacketOptions,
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
        configure(socket.as_fd(), &options).map_err(Problem::system("set up", name))?;
        let frame_len = watch.interface().mtu.min(LARGEST_SLOT_MTU) + MAX_FRAMING_LEN;
        let ring = Ring::new(socket.as_fd(), options.ring_bytes, frame_len)
            .map_err(Problem::system("make the receive ring for", name))?;
        let mut link = Self {
            socket,
            ring,
            unpacker: Unpacker::new(),
            watch,
            port: PortHolder::default(),
            groups: Vec::new(),
            options,
        };
        link.attach().map_err(Problem::system("listen on", name))?;
        Ok(link)
    }

    /// The interface as of the last event.
    pub fn interface(&self) -> &Interface {
        self.watch.interface()
    }

    /// For options of the socket that the link leaves to its owner.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// How many frames can wait before we lose one.
    pub fn ring_slots(&self) -> usize {
        self.ring.slots()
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
            sys::add_membership(&self.socket, *index, libc::PACKET_MR_PROMISC, &[])?;
        }
        if let Some(mac) = self.options.own_mac {
            sys::add_membership(&self.socket, *index, libc::PACKET_MR_UNICAST, &mac.0)?;
            // For neighbour solicitations.
            sys::add_membership(&self.socket, *index, libc::PACKET_MR_ALLMULTI, &[])?;
        } else {
            // The old sockets go first, in case the index is the same again.
            self.port = PortHolder::default();
            self.port = PortHolder::new(name, self.options.udp_port, self.options.shares_port);
        }
        for (group, membership) in &mut self.groups {
            *membership =
                Membership::join(self.watch.interface(), *group).map_err(io::Error::other)?;
        }
        sys::bind_packet_socket(&self.socket, *index)
    }

    fn send_burst(&mut self, batch: &Batch, first: usize) -> io::Result<usize> {
        let (joins, longest) = (
            self.options.offload == Offload::On,
            self.mtu() + ETHERNET_HEADER_LEN,
        );
        let send = |joinable| burst::send(self.socket.as_fd(), batch.iter().skip(first), joinable);
        match send(if joins { longest } else { 0 }) {
            // The socket reports a link that went down once, even if it is up again.
            Err(error) if error.kind() == io::ErrorKind::NetworkDown => send(0),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && joins => {
                let sent = send(0)?;
                tracing::warn!(
                    "the kernel refuses segmentation offload, which takes Linux 6.2: going without"
                );
                self.options.offload = Offload::Off;
                Ok(sent)
            }
            other => other,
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

fn configure(socket: BorrowedFd<'_>, options: &PacketOptions) -> io::Result<()> {
    sys::attach_filter(socket, &options.program(options.filter))?;
    sys::set_packet_option(socket, libc::PACKET_VNET_HDR, 1)?;
    // A frame too long for its slot is also queued whole on the socket.
    sys::set_packet_option(socket, libc::PACKET_COPY_THRESH, 1)?;
    // This only saves the kernel a clone; the filter does the job where it is missing.
    let _ = sys::set_packet_option(socket, libc::PACKET_IGNORE_OUTGOING, 1);
    sys::set_buffer_lens(socket, options.ring_bytes.min(1 << 29), SEND_BUFFER_LEN)
}

impl Link for PacketLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let socket = self.socket.as_fd();
        let mut count = 0;
        while count < budget {
            let any = self.ring.read_run(socket, |slot| {
                count += self.unpacker.unpack(socket, slot, deliver);
                count < budget
            })?;
            if !any {
                break;
            }
        }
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
        Ok(sent)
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
        self.ring.lost() + self.unpacker.lost
    }

    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        // A link that goes down leaves an error, which keeps the socket ready until it is read.
        let _ = sockopt::socket_error(&self.socket)?;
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
        sys::attach_filter(&self.socket, &self.options.program(filter))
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

/// Turns a slot into the frames that were on the wire.
#[derive(Debug)]
struct Unpacker {
    oversize: Box<[u8]>,
    /// Segments lost because neither their slot nor the socket's queue could hold them.
    lost: u64,
    /// Losses that the next frame delivered will tell of.
    untold: u64,
}

impl Unpacker {
    fn new() -> Self {
        Self {
            oversize: vec![0; OVERSIZE_LEN].into(),
            lost: 0,
            untold: 0,
        }
    }

    fn unpack(
        &mut self,
        socket: BorrowedFd<'_>,
        slot: Slot<'_>,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> usize {
        let header = slot.header;
        let offloads = Offloads::before(slot.bytes, slot.frame_start);
        self.untold += slot.lost_before;
        let (frame, missing) = frame_of(socket, slot, &mut self.oversize);
        let full_len = frame.len() + missing;
        let mut count = 0;
        let mut hand_over = |frame: &[u8], cut_from| {
            count += 1;
            deliver(Received {
                frame,
                cut_from,
                time: UNIX_EPOCH + Duration::new(header.tp_sec.into(), header.tp_nsec),
                checksum_offloaded: offloads.partial_checksum || offloads.segment_len.is_some(),
                lost_before: std::mem::take(&mut self.untold),
            });
        };
        let segment_len = offloads.segment_len;
        match segment_len.and_then(|len| Coalesced::parse(frame, len)) {
            None => hand_over(frame, (missing > 0).then_some(full_len)),
            Some(coalesced) => {
                let lost = coalesced.split(frame, full_len, |segment| hand_over(segment, None));
                self.lost += lost as u64;
                self.untold += lost as u64;
            }
        }
        count
    }
}

/// The slot's frame with its VLAN tag, and how many bytes are missing from its end.
fn frame_of<'a>(
    socket: BorrowedFd<'_>,
    slot: Slot<'a>,
    oversize: &'a mut [u8],
) -> (&'a mut [u8], usize) {
    let header = slot.header;
    let queued = (header.tp_status & libc::TP_STATUS_COPY != 0).then(|| {
        let mut read = || net::recv(socket, &mut *oversize, RecvFlags::empty());
        // The first call may only report that the link went down.
        read().or_else(|_| read())
    });
    let (bytes, mut start, end) = match queued {
        Some(Ok((len, _))) => (oversize, OFFLOAD_HEADER_LEN, len),
        _ => {
            let end = slot.frame_start + header.tp_snaplen as usize;
            (slot.bytes, slot.frame_start, end)
        }
    };
    let missing = (header.tp_len as usize).saturating_sub(end - start);
    if header.tp_status & libc::TP_STATUS_VLAN_VALID != 0 && end - start >= ETHERNET_HEADER_LEN {
        start = coalesced::restore_tag(bytes, start, header.tp_vlan_tpid, header.tp_vlan_tci);
    }
    (&mut bytes[start..end], missing)
}
