//! An endpoint's link, with the clock and with what the host knows of the interface.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::Runtime;
use crate::endpoint::framer::Marking;
use crate::endpoint::setup::Identity;
use crate::endpoint::stack::OwnStack;
use crate::endpoint::{Endpoint, Medium, Network, Unreachable};
use crate::link::{self, Interface, Link, LinkEvent, Problem};
use crate::sync::Mutex;
use crate::wire::{Mac, Mtu, Vlan, Vlans};

/// An opened link, and the addresses that an endpoint has on it.
#[derive(Debug)]
pub struct Attachment {
    pub link: Box<dyn Link>,
    pub medium: Medium,
    pub identity: Identity,
    /// The interface behind the link, if there is one.
    pub interface: Option<Interface>,
    /// The next hop to every peer, if it is not to be looked for.
    pub peer_mac: Option<Mac>,
    /// Our slot among the processes that share the link.
    pub slot: Option<u8>,
    /// How many packets of one queue pair may be in flight, where the usual number does not suit.
    pub window: Option<u32>,
    /// The same for all queue pairs together.
    pub max_in_flight: Option<u32>,
}

impl Attachment {
    /// With these addresses, and no interface.
    pub fn new(link: Box<dyn Link>, medium: Medium, addresses: Vec<IpAddr>) -> Attachment {
        let mac = Some(link.mac());
        Attachment {
            link,
            medium,
            identity: Identity { mac, addresses },
            interface: None,
            peer_mac: None,
            slot: None,
            window: None,
            max_in_flight: None,
        }
    }

    /// With the addresses that the kernel has on `interface`.
    pub fn of_kernel(link: Box<dyn Link>, interface: Interface) -> Attachment {
        let addresses = kernel_addresses(&interface);
        Attachment {
            interface: Some(interface),
            ..Attachment::new(link, Medium::Kernel, addresses)
        }
    }

    /// With addresses of our own, for which we answer ARP, neighbour discovery, ping and TCP.
    pub fn of_own_stack(
        link: Box<dyn Link>,
        (addresses, vlans): (&[IpAddr], Vlans),
        seed: u64,
    ) -> Result<Attachment, Problem> {
        let stack = Box::new(OwnStack::new(link.mac(), addresses, link.mtu(), seed)?);
        let addresses = stack.addresses().to_vec();
        Ok(Attachment::new(
            link,
            Medium::Own { stack, vlans },
            addresses,
        ))
    }

    /// The largest path MTU that the link carries.
    pub fn path_mtu(&self) -> Result<Mtu, String> {
        path_mtu(&*self.link)
    }

    /// Refuses a priority that would not reach the wire.
    pub fn check_marking(&self, marking: Marking) -> Result<(), String> {
        match (&self.medium, marking.vlan_priority, &self.interface) {
            (_, Some(priority), _) if priority > Vlan::MAX_PRIORITY => Err(format!(
                "the VLAN priority is {priority}, and can be at most {}",
                Vlan::MAX_PRIORITY
            )),
            (Medium::Udp, Some(_), _) => Err("cannot set a VLAN priority through a UDP socket; \
                that takes an Ethernet interface and CAP_NET_RAW"
                .to_owned()),
            (_, _, Some(interface)) => interface.check_marking(marking),
            _ => Ok(()),
        }
    }

    /// Puts `endpoint` on the link.
    pub fn attach(self, endpoint: &mut Endpoint, runtime: &Runtime) -> Port {
        endpoint.events.epoch = runtime.epoch();
        endpoint.events.set_time(runtime.now());
        endpoint.network.set_medium(self.medium);
        (endpoint.network.identity, endpoint.network.slot) = (self.identity, self.slot);
        endpoint.network.peer_mac = self.peer_mac;
        endpoint.set_pace(runtime.pace());
        Port {
            link: Arc::new(Mutex::new(self.link)),
            runtime: runtime.clone(),
            interface: self.interface,
            moved: 0,
            discarded: 0,
            is_busy: false,
            read_error: None,
            send_error: None,
            overflowed: None,
            last_arrival: None,
        }
    }
}

fn kernel_addresses(interface: &Interface) -> Vec<IpAddr> {
    interface
        .addresses()
        .into_iter()
        .map(|(ip, _)| ip)
        .collect()
}

fn path_mtu(link: &dyn Link) -> Result<Mtu, String> {
    let (mtu, needed) = (link.mtu(), Mtu::Mtu256.link_mtu_needed());
    Mtu::fitting_link(mtu as u32)
        .ok_or_else(|| format!("the link's MTU is {mtu}, and RoCE needs {needed}"))
}

/// A link that an endpoint is on.
#[derive(Debug)]
pub struct Port {
    /// Shared with nobody. It is held apart while its frames go to the application that owns it.
    pub(crate) link: Arc<Mutex<Box<dyn Link>>>,
    pub runtime: Runtime,
    pub interface: Option<Interface>,
    /// How many frames and packets have come or gone.
    pub(crate) moved: u64,
    /// How many frames the link refused.
    pub discarded: u64,
    /// The link had no room for all that was due.
    pub(crate) is_busy: bool,
    /// Why the last read failed, if it did.
    pub read_error: Option<io::Error>,
    /// When the link last refused a frame, and why.
    pub send_error: Option<(Duration, io::Error)>,
    /// When we last had no room for a frame.
    pub overflowed: Option<Duration>,
    /// When the last frame that was taken had arrived.
    pub last_arrival: Option<SystemTime>,
}

impl Port {
    /// By the runtime's clock.
    #[inline]
    pub fn now(&self) -> Duration {
        self.runtime.now()
    }

    #[inline]
    pub(crate) fn wall_time(&self, now: Duration) -> SystemTime {
        SystemTime::UNIX_EPOCH + (self.runtime.epoch() + now)
    }

    /// For the calls that the data path does not make. Not while a frame is being handled.
    pub fn with_link<T>(&self, call: impl FnOnce(&mut dyn Link) -> T) -> T {
        call(&mut **self.link.lock())
    }

    /// The largest path MTU that the link carries now.
    pub fn path_mtu(&self) -> Result<Mtu, String> {
        self.with_link(|link| path_mtu(link))
    }

    /// Whether the link had no room for all that was due.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Whether the link is gone for good, as it is when a simulation ends.
    pub fn has_ended(&self) -> bool {
        (self.read_error.as_ref()).is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof)
    }

    /// Takes over the addresses that the kernel has now, if ours are the kernel's.
    pub fn read_addresses(&self, network: &mut Network) {
        if let (Medium::Kernel, Some(interface)) = (network.medium(), &self.interface) {
            network.identity.addresses = kernel_addresses(interface);
        }
    }

    /// The next change of the link, which `network` has been adapted to already.
    pub fn poll_event(&mut self, network: &mut Network) -> Option<LinkEvent> {
        let (polled, mac) = self.with_link(|link| (link.poll_event(), link.mac()));
        let event = self.unless_failing(polled)??;
        tracing::info!("the link changed: {event:?}");
        if let (LinkEvent::Recreated, Some(interface)) = (event, &mut self.interface)
            && let Ok(new) = Interface::find(&interface.name)
        {
            *interface = new;
        }
        network.set_mac(mac);
        self.read_addresses(network);
        Some(event)
    }

    pub(crate) fn unless_failing<T>(&mut self, result: io::Result<T>) -> Option<T> {
        let was_failing = self.read_error.is_some();
        if !self.has_ended() {
            self.read_error = None;
        }
        let note = |error: io::Error| {
            match error.kind() {
                _ if was_failing => {}
                io::ErrorKind::UnexpectedEof => tracing::warn!("{error}"),
                _ => tracing::error!("cannot read the link: {error}"),
            }
            self.read_error = Some(error);
        };
        result.map_err(note).ok()
    }

    /// What finds the next hop to `peer`. It may block, and so does not borrow the port.
    pub(crate) fn search(
        &self,
        has_own_address: bool,
        (peer, asks_kernel): (IpAddr, bool),
    ) -> impl FnOnce(Duration) -> Result<Mac, Unreachable> + use<> {
        let interface = self.interface.clone();
        move |timeout| {
            let found = (interface.as_ref().filter(|_| asks_kernel))
                .map(|interface| link::next_hop(interface, peer, timeout));
            let problem = match found {
                Some(Ok(hop)) => return Ok(hop.mac),
                // The kernel's lack of a route says nothing about an address of our own.
                Some(Err(problem)) if !has_own_address => problem,
                Some(Err(problem @ Problem::NeighbourSilent { .. })) => problem,
                _ => match interface {
                    Some(Interface { name, .. }) => Problem::NeighbourSilent {
                        interface: name,
                        neighbour: peer,
                    },
                    None => Problem::DesignSilent { neighbour: peer },
                },
            };
            Err(Unreachable {
                message: problem.to_string(),
                fix: problem.fix(),
                is_silent: matches!(
                    problem,
                    Problem::NeighbourSilent { .. } | Problem::DesignSilent { .. }
                ),
            })
        }
    }
}
