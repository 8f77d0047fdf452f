//! Between frames and the engine: the checks on the way in, and the envelope on the way out.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::Batch;
use crate::rules::Violation;
use crate::rules::framing::{self, Arrival};
use crate::transport::{Outbox, Path, Route};
use crate::wire::{Envelope, Ethernet, Frame, Mac, Malformed, Roce, Template, Vlans, icrc};

/// What the engine needs of a frame that passes the checks below the BTH.
#[inline]
pub fn unwrap<'a>(
    frame: &Frame<'a>,
    roce: &Roce<'a>,
    arrival: &Arrival,
) -> Result<(Path, &'a [u8]), Violation> {
    framing::apply(frame, roce, arrival)?;
    match roce.ip {
        Some(ip) if roce.covered().is_some() => {
            let path = Path {
                priority: frame.ethernet.map_or(0, |it| it.vlans.priority()),
                ..Path::new(&ip, roce.icrc())
            };
            Ok((path, roce.transport()))
        }
        _ => Err(Malformed::Cut.into()),
    }
}

/// How frames get to one IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub own_mac: Mac,
    /// That of the peer, of the router before it, or of a multicast group.
    pub next_mac: Mac,
    pub vlans: Vlans,
}

impl Hop {
    /// The way back to the sender of a unicast frame.
    pub fn back(ethernet: &Ethernet) -> Hop {
        Hop {
            own_mac: ethernet.destination,
            next_mac: ethernet.source,
            vlans: ethernet.vlans,
        }
    }
}

/// What the user has chosen for every packet but a CNP, whatever its queue pair or its peer has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marking {
    /// Its ECN bits are not used.
    pub traffic_class: Option<u8>,
    pub vlan_priority: Option<u8>,
}

impl Marking {
    /// A ConnectX's default, which keeps a CNP out of the queue whose congestion it reports.
    const CNP_PRIORITY: u8 = 6;

    /// The route as the user wants it, for a link that has no envelopes.
    pub(super) fn of(self, route: &Route) -> Route {
        let class = self.traffic_class.filter(|_| !route.is_cnp);
        Route {
            traffic_class: class.map_or(route.traffic_class, Envelope::with_ect_0),
            priority: self.vlan_priority.or(route.priority),
            ..*route
        }
    }

    fn apply(self, route: &Route, envelope: &mut Envelope) {
        let route = self.of(route);
        if let Some(priority) = route.priority {
            envelope.vlans = envelope.vlans.with_priority(priority);
        }
        if route.is_cnp && envelope.vlans != Vlans::NONE {
            envelope.vlans = envelope.vlans.with_priority(Self::CNP_PRIORITY);
        }
        envelope.traffic_class = route.traffic_class;
    }
}

/// The engine's outbox: it turns packets into frames, which wait here for the link.
#[derive(Debug)]
pub struct Framer {
    pub frames: Batch,
    pub marking: Marking,
    pub(super) udp_port: u16,
    hops: FxHashMap<IpAddr, Hop>,
    ip_id: u16,
    as_udp_socket: bool,
    /// For the newest frame. The next most likely goes the same way.
    template: Option<(Route, Marking, Template)>,
    /// The newest frame is not committed yet.
    is_unsealed: bool,
}

impl Framer {
    /// How many frames are built before the link has taken any.
    pub const BATCH: usize = 64;

    pub fn new(udp_port: u16) -> Framer {
        Framer {
            frames: Batch::new(),
            marking: Marking::default(),
            udp_port,
            hops: FxHashMap::default(),
            ip_id: 0,
            as_udp_socket: false,
            template: None,
            is_unsealed: false,
        }
    }

    /// Builds frames as the UDP link sends them, so that a recording is true and the ICRC is
    /// computed once.
    pub fn imitate_udp_socket(&mut self) {
        self.as_udp_socket = true;
    }

    /// A frame to an address without a hop gets made-up MACs, which suits a link in memory.
    pub fn set_hop(&mut self, to: IpAddr, hop: Hop) {
        if self.hops.insert(to, hop) != Some(hop) {
            self.template = None;
        }
    }

    pub fn hop(&self, to: IpAddr) -> Option<Hop> {
        self.hops.get(&to).copied()
    }

    pub fn retain_hops(&mut self, mut is_needed: impl FnMut(IpAddr) -> bool) {
        self.template = None;
        self.hops.retain(|to, _| is_needed(*to));
    }

    pub fn hop_count(&self) -> usize {
        self.hops.len()
    }

    #[cold]
    fn template_for(&self, route: &Route) -> Template {
        let mut envelope = Envelope {
            destination_port: self.udp_port,
            ..route.envelope()
        };
        if let Some(hop) = self.hop(route.destination) {
            (envelope.source_mac, envelope.destination_mac) = (hop.own_mac, hop.next_mac);
            envelope.vlans = hop.vlans;
        }
        self.marking.apply(route, &mut envelope);
        envelope.template()
    }
}

impl Outbox for Framer {
    fn has_room(&self) -> bool {
        self.frames.len() < Self::BATCH
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        // As on a ConnectX: one counter for all queue pairs, and never zero.
        self.ip_id = self.ip_id.checked_add(1).unwrap_or(1);
        let (ip_id, source_port) = match self.as_udp_socket {
            true => (0, self.udp_port),
            false => (self.ip_id, route.source_port),
        };
        let template = match &self.template {
            Some((last, marking, template))
                if last.has_way_of(route) && *marking == self.marking =>
            {
                template
            }
            _ => {
                &self
                    .template
                    .insert((*route, self.marking, self.template_for(route)))
                    .2
            }
        };
        let frame = (self.frames).push_blank(template.bth_offset() + len + icrc::LEN);
        template.write_headers(frame, ip_id, source_port);
        self.is_unsealed = true;
        &mut frame[template.bth_offset()..][..len]
    }

    fn commit(&mut self) {
        if std::mem::take(&mut self.is_unsealed)
            && let (Some((.., template)), Some(frame)) = (&self.template, self.frames.last_mut())
        {
            template.write_icrc(frame);
        }
    }

    fn cancel(&mut self) {
        if std::mem::take(&mut self.is_unsealed) {
            self.frames.pop();
        }
    }
}
