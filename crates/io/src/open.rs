//! Picks and opens the link that a user's options describe. Every command comes through here.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use softroce_proto::target::Shard;

use crate::cable::Plug;
use crate::endpoint::Medium;
use crate::link::{
    self, Filter, Intent, Interface, Link, Offload, PacketLink, PacketOptions, Problem, Share,
    SharedLink, TapLink, UdpLink, Uplink, XdpSockets,
};
use crate::transport::Settings;
use crate::wire::{Mac, Mtu, ROCE_PORT, Vlans};
use crate::{Attachment, Runtime};

/// Beside AF_XDP, a packet socket gets only what is not plain RoCE.
const RING_BESIDE_XDP: usize = 16 << 20;
/// In every network namespace, whatever its name.
const LOOPBACK_INDEX: u32 = 1;

/// Where an endpoint is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// It reaches only the other processes of this host that are there, or on `lo`.
    Local,
    /// An interface of the host, by its name.
    Interface(String),
    /// The far end of this TAP.
    Tap(String),
    /// UDP sockets at these addresses of the host.
    Udp(Vec<IpAddr>),
    /// The [`Cable`](crate::Cable) that listens at this path.
    Simulator(PathBuf),
}

/// What an endpoint leaves to other processes that use the same addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nothing. It does not fall back to UDP sockets either.
    None,
    /// All but a range of QPNs, and the CM ports that it claims.
    Slot,
    /// What they claim. All the rest is its own, as suits a responder.
    Rest,
}

/// The choice of a link.
#[derive(Clone, Debug)]
pub struct LinkOptions {
    pub place: Place,
    pub sharing: Sharing,
    /// Addresses of our own, in place of the kernel's, with the tags of the frames that we begin.
    pub own_addresses: Vec<IpAddr>,
    pub vlans: Vlans,
    /// The next hop to every peer, for hardware that answers no ARP.
    pub peer_mac: Option<Mac>,
    pub udp_port: u16,
    pub ring_bytes: usize,
    /// Whether frames that may have been meant as RoCE are wanted too, whatever their MAC.
    pub hears_strays: bool,
    pub offload: Offload,
    /// The path MTU that the link is checked for.
    pub path_mtu: Option<Mtu>,
    /// Which of the links of [`Self::open_for_threads`] it is.
    pub shard: Shard,
}

/// An open link, with what its user should be told.
#[derive(Debug)]
pub struct Opened {
    pub attachment: Attachment,
    /// On the wall clock, or on a simulator's.
    pub runtime: Runtime,
    /// Our part of it, if other processes may use it too.
    pub share: Option<Arc<Share>>,
    /// What may keep packets from us.
    pub problems: Vec<Problem>,
    /// Raw sockets were refused, so it is on UDP sockets.
    pub lacks_rights: bool,
}

impl Place {
    /// Where another of our processes has this address of the host, if one does.
    pub fn of_process_at(address: IpAddr) -> Option<Place> {
        let has_it = |it: &Interface| it.addresses().iter().any(|(own, _)| *own == address);
        let owner = Interface::all().ok()?.into_iter().find(has_it)?.name;
        match Share::is_used(Some(&owner)) {
            true => Some(Place::Interface(owner)),
            false => Share::is_used(None).then_some(Place::Local),
        }
    }
}

impl LinkOptions {
    /// With the usual values for all else.
    pub fn new(place: Place, sharing: Sharing) -> LinkOptions {
        LinkOptions {
            place,
            sharing,
            own_addresses: Vec::new(),
            vlans: Vlans::NONE,
            peer_mac: None,
            udp_port: ROCE_PORT,
            ring_bytes: 32 << 20,
            hears_strays: false,
            offload: Offload::Agreed,
            path_mtu: None,
            shard: Shard::ALL,
        }
    }

    /// `seed` is for our own IP stack.
    pub fn open(&self, seed: u64) -> Result<Opened, Problem> {
        let mut opened = self.open_place(seed)?;
        opened.attachment.peer_mac = opened.attachment.peer_mac.or(self.peer_mac);
        Ok(opened)
    }

    /// The link of the first thread, and those of the others. With several, or with AF_XDP, they
    /// have the interface to themselves.
    pub fn open_for_threads(
        &self,
        count: u32,
        uses_xdp: bool,
        seed: u64,
    ) -> Result<(Opened, Vec<Attachment>), Problem> {
        if count == 1 && !uses_xdp {
            return Ok((self.open(seed)?, Vec::new()));
        }
        let what = if uses_xdp {
            "AF_XDP"
        } else {
            "several threads"
        };
        let refusal = |why| Problem::system("use", what)(io::Error::other(why));
        let interface = match &self.place {
            Place::Interface(name) => {
                Some(Interface::find(name)?).filter(|it| it.index != LOOPBACK_INDEX)
            }
            _ => None,
        };
        let interface = interface.ok_or_else(|| {
            refusal("that takes an Ethernet interface, not lo, a TAP or a simulator")
        })?;
        if Share::is_used(Some(&interface.name)) {
            return Err(refusal(
                "another softroce process uses the interface, which cannot be shared then",
            ));
        }
        let options = |index| LinkOptions {
            shard: Shard { index, count },
            sharing: Sharing::None,
            ring_bytes: if uses_xdp {
                self.ring_bytes.min(RING_BESIDE_XDP)
            } else {
                self.ring_bytes
            },
            ..self.clone()
        };
        let mut first = options(0).open(seed)?;
        let mut links = vec![first.attachment];
        for index in 1..count {
            let link = Box::new(options(index).open_packet(&interface.name, false)?);
            // Only the first has an IP stack, since it alone gets what is not RoCE.
            links.push(match &self.own_addresses[..] {
                [] => Attachment::of_kernel(link, interface.clone()),
                own => Attachment::new(link, Medium::Kernel, own.to_vec()),
            });
        }
        if uses_xdp {
            let sockets = XdpSockets::open(&interface, self.udp_port, count, self.ring_bytes)?;
            let join = |(old, sockets): (Attachment, XdpSockets)| {
                Ok(Attachment {
                    link: sockets.beside(old.link)?,
                    ..old
                })
            };
            let joined: io::Result<_> = links.into_iter().zip(sockets).map(join).collect();
            links = joined.map_err(Problem::system("use", what))?;
        }
        first.attachment = links.remove(0);
        Ok((first, links))
    }

    fn open_place(&self, seed: u64) -> Result<Opened, Problem> {
        let own_mac = self.own_addresses.first().copied().map(link::own_mac);
        let (link, interface, problem): (Box<dyn Link>, _, _) = match (&self.place, own_mac) {
            (Place::Tap(name), Some(mac)) => {
                let tap = TapLink::open(name, mac)?;
                let interface = tap.interface().clone();
                (Box::new(tap), interface, None)
            }
            (Place::Interface(name), Some(_)) => {
                let mut socket = self.open_packet(name, false)?;
                let (interface, problem) = (socket.interface().clone(), socket.take_port_problem());
                (Box::new(socket), interface, problem)
            }
            (Place::Interface(name), None) => return self.open_interface(name),
            (Place::Local, None) => return self.open_local(None),
            (Place::Udp(addresses), None) => {
                let link = UdpLink::open(addresses, self.udp_port)?;
                return Opened::on_udp(link, None);
            }
            (Place::Simulator(path), Some(_)) => return self.open_cable(path, seed),
            (Place::Tap(_) | Place::Simulator(_), None)
            | (Place::Local | Place::Udp(_), Some(_)) => {
                return Err(Problem::BadOwnAddress {
                    address: (self.own_addresses.first())
                        .map_or("nothing".into(), IpAddr::to_string),
                    reason: "an address of our own goes with an interface, a TAP or a simulator, and the last two need one",
                });
            }
        };
        let own = (&self.own_addresses[..], self.vlans);
        let attachment = Attachment::of_own_stack(link, own, seed)?;
        Ok(self.checked(attachment, interface, problem))
    }

    fn open_cable(&self, path: &Path, seed: u64) -> Result<Opened, Problem> {
        let addresses = &self.own_addresses[..];
        let plug = Plug::connect(path, (addresses[0], addresses), self.udp_port, seed)?;
        let link = Attachment::of_own_stack(Box::new(plug.link), (addresses, self.vlans), seed)?;
        let peer_mac = plug.peer_mac;
        Ok(Opened {
            runtime: plug.runtime,
            ..Opened::from(Attachment { peer_mac, ..link })
        })
    }

    fn open_packet(&self, name: &str, shares_port: bool) -> Result<PacketLink, Problem> {
        let own_mac = self.own_addresses.first().copied().map(link::own_mac);
        let options = PacketOptions {
            udp_port: self.udp_port,
            ring_bytes: self.ring_bytes,
            filter: match self.hears_strays || own_mac.is_some() {
                true => Filter::Related,
                false => Filter::Roce,
            },
            promiscuous: self.hears_strays,
            own_mac,
            offload: self.offload,
            takes_long_frames: !self.hears_strays,
            shares_port,
            shard: self.shard,
        };
        PacketLink::open(name, options)
    }

    /// Only RoCE's own port is shared, and a second responder has nothing left to take.
    fn share(&self, interface: Option<&str>) -> Result<Option<Arc<Share>>, Problem> {
        match self.sharing {
            _ if self.udp_port != ROCE_PORT => Ok(None),
            Sharing::None => Ok(None),
            Sharing::Slot => Share::take(interface).map(Some),
            Sharing::Rest => Share::take_rest(interface),
        }
    }

    fn open_interface(&self, name: &str) -> Result<Opened, Problem> {
        let may_fall_back = self.sharing != Sharing::None;
        if let Some(loopback) = Interface::find(name)
            .ok()
            .filter(|it| it.index == LOOPBACK_INDEX)
            && may_fall_back
        {
            return self.open_local(Some(loopback));
        }
        let share = self.share(Some(name))?;
        let mut socket = match self.open_packet(name, share.is_some()) {
            Err(Problem::NoRawPermission { .. }) if may_fall_back => {
                let interface = Interface::find(name)?;
                let link = UdpLink::open_on(&interface, self.udp_port, share.is_some())?;
                return Ok(Opened {
                    lacks_rights: true,
                    ..Opened::on_udp(link, share)?
                });
            }
            socket => socket?,
        };
        let (interface, problem) = (socket.interface().clone(), socket.take_port_problem());
        let link = match &share {
            Some(share) => shared(share, Uplink::Packet(Box::new(socket)))?,
            None => Box::new(socket),
        };
        let attachment = Attachment::of_kernel(link, interface.clone());
        Ok(self.checked(attachment, interface, problem).sharing(share))
    }

    /// A responder on `lo` also takes datagrams, from programs that are not ours.
    fn open_local(&self, loopback: Option<Interface>) -> Result<Opened, Problem> {
        let share = self.share(None)?;
        if let Some(loopback) =
            loopback.filter(|_| self.sharing == Sharing::Rest || share.is_none())
        {
            return Opened::on_udp(UdpLink::open_on(&loopback, self.udp_port, false)?, share);
        }
        let share = share.map_or_else(|| Share::take(None), Ok)?;
        let link = shared(&share, Uplink::None)?;
        let attachment = Attachment::new(link, Medium::Local, local_addresses());
        Ok(Opened::from(attachment).sharing(Some(share)))
    }

    fn checked(&self, link: Attachment, interface: Interface, of_port: Option<Problem>) -> Opened {
        let intent = Intent {
            path_mtu: self.path_mtu,
            udp_port: self.udp_port,
            own_address: !self.own_addresses.is_empty(),
        };
        let problems = link::check(&interface, intent, Path::new(link::SYSFS));
        Opened {
            problems: of_port.into_iter().chain(problems).collect(),
            ..Opened::from(Attachment {
                interface: Some(interface),
                window: (self.offload == Offload::On).then_some(link::OFFLOAD_WINDOW),
                ..link
            })
        }
    }
}

impl From<Attachment> for Opened {
    fn from(attachment: Attachment) -> Opened {
        Opened {
            attachment,
            runtime: Runtime::realtime(),
            share: None,
            problems: Vec::new(),
            lacks_rights: false,
        }
    }
}

impl Opened {
    fn sharing(mut self, share: Option<Arc<Share>>) -> Opened {
        self.attachment.slot = share.as_deref().map(Share::slot);
        Opened { share, ..self }
    }

    fn on_udp(link: UdpLink, share: Option<Arc<Share>>) -> Result<Opened, Problem> {
        let interface = link.interface().clone();
        let addresses = match share.is_some() && interface.index == LOOPBACK_INDEX {
            true => local_addresses(),
            false => link.addresses(),
        };
        // A peer on this kind of link most likely has as little room as we have.
        let longest = (interface.mtu).min(Mtu::Mtu4096.link_mtu_needed() as usize);
        let capacity = link.capacity(longest);
        let window = (capacity * 2 / 3).clamp(4, Settings::default().window as usize);
        let link = match &share {
            Some(share) => shared(share, Uplink::Udp(Box::new(link), addresses.clone()))?,
            None => Box::new(link),
        };
        let attachment = Attachment {
            interface: Some(interface),
            window: Some(window as u32),
            max_in_flight: Some(capacity as u32 / 4),
            ..Attachment::new(link, Medium::Udp, addresses)
        };
        Ok(Opened::from(attachment).sharing(share))
    }

    /// What cannot be checked on this link.
    pub fn caveat(&self) -> Option<&'static str> {
        let has_ipv4 = (self.attachment.identity.addresses.iter()).any(IpAddr::is_ipv4);
        (matches!(self.attachment.medium, Medium::Udp) && has_ipv4).then_some(UdpLink::CAVEAT)
    }
}

fn shared(share: &Arc<Share>, uplink: Uplink) -> Result<Box<dyn Link>, Problem> {
    let link = SharedLink::new(Arc::clone(share), uplink);
    Ok(Box::new(
        link.map_err(Problem::system("share", "the link"))?,
    ))
}

/// The same three on every machine, and then the host's, so that a program may name any of them.
pub fn local_addresses() -> Vec<IpAddr> {
    let link_local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
    let mut all = vec![
        link_local.into(),
        Ipv4Addr::LOCALHOST.into(),
        Ipv6Addr::LOCALHOST.into(),
    ];
    for address in Interface::all_addresses() {
        if !all.contains(&address) {
            all.push(address);
        }
    }
    all
}
