//! One process's part of an interface: a slot, and its CM ports.
//!
//! Each is the name of an abstract Unix socket, which needs no daemon and vanishes with its owner.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::sync::Mutex;
use rustc_hash::FxHashSet;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::link::Problem;
use crate::link::sys::CloseOnFork;
use crate::wire::Qpn;
use crate::wire::cm::ServiceId;

/// The top byte of a process's QPNs and comm IDs.
pub const SLOTS: std::ops::RangeInclusive<u8> = 0..=63;
/// The slot of a responder, which also has every QPN and every port that nobody else has.
pub const REST: u8 = 0;
/// Those of the QPNs that a responder picks. Other processes take them last.
pub const PICKED_BY_REST: std::ops::Range<u8> = 0x10..0x30;

const LOCAL: &str = "the local device";

/// A process's slot on an interface, with its CM ports.
#[derive(Debug)]
pub struct Share {
    /// What is shared: an interface, or nothing for the local device.
    pub(super) place: String,
    slot: u8,
    pub(super) inbox: CloseOnFork,
    ports: Mutex<FxHashSet<ServiceId>>,
    /// The names of the slots that no other process may take.
    reserved: Mutex<Vec<(u8, CloseOnFork)>>,
}

/// A CM port, held until it is dropped.
#[derive(Debug)]
pub struct Claim {
    share: Arc<Share>,
    service: ServiceId,
    _name: CloseOnFork,
}

pub(super) fn datagram_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        flags,
        None,
    )?)
}

/// The 2 stands for what passes between the sockets.
pub(super) fn name(place: &str, what: std::fmt::Arguments<'_>) -> io::Result<SocketAddrUnix> {
    let name = format!("softroce/2/{place}/{what}");
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// `None` if another socket has the name.
pub(super) fn take(name: &SocketAddrUnix) -> io::Result<Option<CloseOnFork>> {
    let socket = CloseOnFork::open(datagram_socket)?;
    match net::bind(&socket, name) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::ADDRINUSE) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn connect(socket: &OwnedFd, place: &str, slot: u8) -> bool {
    name(place, format_args!("slot/{slot}")).is_ok_and(|name| net::connect(socket, &name).is_ok())
}

/// A bit for each slot that a process has. One socket tries them all, since making it costs the most.
pub(super) fn used_slots(place: &str) -> u64 {
    let Ok(socket) = datagram_socket() else {
        return 0;
    };
    let used = SLOTS.filter(|slot| connect(&socket, place, *slot));
    used.fold(0, |bits, slot| bits | 1 << slot)
}

impl Share {
    /// Takes a free slot of the interface, or with none of the local device.
    pub fn take(interface: Option<&str>) -> Result<Arc<Share>, Problem> {
        let first = SLOTS.filter(|slot| *slot != REST && !PICKED_BY_REST.contains(slot));
        Share::first_free(interface, first.chain(PICKED_BY_REST))?.ok_or_else(|| {
            let why = format!("{} processes use it already", SLOTS.len() - 1);
            Problem::system("share", interface.unwrap_or(LOCAL))(io::Error::other(why))
        })
    }

    /// Takes all that no other process has. `None` if another has done so.
    pub fn take_rest(interface: Option<&str>) -> Result<Option<Arc<Share>>, Problem> {
        Share::first_free(interface, [REST].into_iter())
    }

    fn first_free(
        interface: Option<&str>,
        slots: impl Iterator<Item = u8>,
    ) -> Result<Option<Arc<Share>>, Problem> {
        let place = interface.unwrap_or_default();
        for slot in slots {
            let inbox = name(place, format_args!("slot/{slot}")).and_then(|name| take(&name));
            if let Some(inbox) =
                inbox.map_err(Problem::system("share", interface.unwrap_or(LOCAL)))?
            {
                return Ok(Some(Arc::new(Share {
                    place: place.to_owned(),
                    slot,
                    inbox,
                    ports: Mutex::default(),
                    reserved: Mutex::default(),
                })));
            }
        }
        Ok(None)
    }

    /// For a responder: keeps other processes from the range of a QPN that it was given.
    pub fn reserve(&self, qpn: Qpn) -> Result<(), Problem> {
        let (slot, mut reserved) = (qpn.slot(), self.reserved.lock());
        if slot == self.slot || !SLOTS.contains(&slot) || reserved.iter().any(|it| it.0 == slot) {
            return Ok(());
        }
        let hold = || {
            let why = "another softroce process of this host has its range; pick one below 0x10000";
            let socket = take(&name(&self.place, format_args!("slot/{slot}"))?)?;
            let socket = socket.ok_or_else(|| io::Error::other(why))?;
            // A connected socket refuses other senders, so the slot still looks empty to them.
            let own = name(&self.place, format_args!("slot/{}", self.slot))?;
            net::connect(&socket, &own)?;
            io::Result::Ok(socket)
        };
        let socket = hold().map_err(Problem::system("use", &format!("QP {qpn}")))?;
        reserved.push((slot, socket));
        Ok(())
    }

    /// Whether any process has a slot there.
    pub fn is_used(interface: Option<&str>) -> bool {
        used_slots(interface.unwrap_or_default()) != 0
    }

    pub(super) fn is_local(&self) -> bool {
        self.place.is_empty()
    }

    pub fn slot(&self) -> u8 {
        self.slot
    }

    /// For the [`Executor`](super::Executor) of the process in that slot.
    pub fn name_of(&self, slot: u8) -> String {
        format!("{}/{slot}", self.place)
    }

    /// `None` if this process or another has the port.
    pub fn claim(self: &Arc<Share>, service: ServiceId) -> io::Result<Option<Claim>> {
        Ok(take(&self.port_name(service)?)?.map(|name| {
            self.ports.lock().insert(service);
            Claim {
                share: Arc::clone(self),
                service,
                _name: name,
            }
        }))
    }

    /// Up to `count` of the CM ports that this process holds.
    pub(super) fn lowest_ports(&self, count: usize) -> Vec<ServiceId> {
        let mut ports = Vec::from_iter(self.ports.lock().iter().copied());
        ports.sort_by_key(|service| (service.0 as u16, service.0));
        ports.truncate(count);
        ports
    }

    pub(super) fn holds(&self, service: ServiceId) -> bool {
        self.ports.lock().contains(&service)
    }

    pub(super) fn is_claimed(&self, service: ServiceId) -> bool {
        let knock = || io::Result::Ok(net::connect(datagram_socket()?, &self.port_name(service)?)?);
        knock().is_ok()
    }

    /// A socket to the process in that slot, if there is one.
    pub(super) fn reach(&self, slot: u8) -> Option<OwnedFd> {
        let is_reserved = self.reserved.lock().iter().any(|it| it.0 == slot);
        let socket = datagram_socket().ok()?;
        (!is_reserved && connect(&socket, &self.place, slot)).then_some(socket)
    }

    fn port_name(&self, service: ServiceId) -> io::Result<SocketAddrUnix> {
        name(&self.place, format_args!("port/{:x}", service.0))
    }
}

impl Claim {
    pub fn service(&self) -> ServiceId {
        self.service
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.share.ports.lock().remove(&self.service);
    }
}
