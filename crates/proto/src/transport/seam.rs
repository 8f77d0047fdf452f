//! Where the engine meets the network: framing and the ICRC stay on the other side.

use std::borrow::Cow;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Address, Engine};
use crate::wire::{Envelope, Icrc, Ip, Malformed, Packet, Qpn};

const ECN_BITS: u8 = 0b11;

/// How a packet arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    /// That of the outer VLAN tag, and 0 without one.
    pub priority: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    /// Known only if it came with no frame, for the one that a recording makes up.
    pub source_port: u16,
    pub icrc: Icrc,
}

/// What a response takes over from a request's [`Path`].
#[derive(Clone, Copy, Debug)]
pub struct RequestClass {
    pub(super) source: IpAddr,
    traffic_class: u8,
    priority: u8,
}

impl RequestClass {
    #[inline]
    pub(super) fn is_that_of(&self, path: &Path) -> bool {
        self.source == path.source
            && (self.traffic_class, self.priority) == (path.traffic_class, path.priority)
    }
}

impl From<&Path> for RequestClass {
    fn from(path: &Path) -> RequestClass {
        RequestClass {
            source: path.source,
            traffic_class: path.traffic_class,
            priority: path.priority,
        }
    }
}

impl Path {
    pub fn new(ip: &Ip, icrc: Icrc) -> Path {
        let Ip {
            source,
            destination,
            traffic_class,
            hop_limit,
            flow_label,
            ..
        } = *ip;
        Path {
            source,
            destination,
            traffic_class,
            hop_limit,
            flow_label,
            priority: 0,
            source_port: 0,
            icrc,
        }
    }

    /// A packet that went along `route` and arrived as it was sent.
    pub fn along(route: &Route) -> Path {
        let Route {
            source,
            destination,
            traffic_class,
            hop_limit,
            flow_label,
            ..
        } = *route;
        Path {
            source,
            destination,
            traffic_class,
            hop_limit,
            flow_label,
            priority: route.priority.unwrap_or(0),
            source_port: route.source_port,
            icrc: Icrc::Good,
        }
    }

    pub(super) fn met_congestion(&self) -> bool {
        self.traffic_class & ECN_BITS == ECN_BITS
    }
}

/// How a packet is to leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub source_port: u16,
    /// As in the packet's BTH, for a link that must know it before the packet is built.
    pub dest_qpn: Qpn,
    /// The VLAN priority, if the connection has one.
    pub priority: Option<u8>,
    /// A CNP has a class and a priority of its own.
    pub is_cnp: bool,
}

impl Route {
    pub fn new(address: &Address, dest_qpn: Qpn, source_port: u16) -> Route {
        Route {
            source: address.local,
            destination: address.peer,
            traffic_class: Envelope::with_ect_0(address.traffic_class),
            hop_limit: address.hop_limit,
            flow_label: address.flow_label,
            source_port,
            dest_qpn,
            priority: None,
            is_cnp: false,
        }
    }

    /// Whether the two differ at most in what tells queue pairs apart.
    #[inline]
    pub fn has_way_of(&self, other: &Route) -> bool {
        let rest = |it: &Route| {
            (
                it.traffic_class,
                it.hop_limit,
                it.flow_label,
                it.priority,
                it.is_cnp,
            )
        };
        self.source == other.source
            && self.destination == other.destination
            && rest(self) == rest(other)
    }

    /// With the priority of the peer's `request`, and its DSCP unless the route has one.
    pub fn following(self, request: impl Into<RequestClass>) -> Route {
        let request = request.into();
        let traffic_class = match self.traffic_class & !ECN_BITS {
            0 => Envelope::with_ect_0(request.traffic_class),
            _ => self.traffic_class,
        };
        Route {
            traffic_class,
            priority: Some(request.priority),
            ..self
        }
    }

    /// With made-up MACs, for the caller to replace.
    pub fn envelope(&self) -> Envelope {
        let Route {
            source,
            destination,
            traffic_class,
            hop_limit,
            flow_label,
            source_port,
            ..
        } = *self;
        Envelope {
            traffic_class,
            hop_limit,
            flow_label,
            source_port,
            ..Envelope::between(source, destination)
        }
    }
}

impl Engine {
    /// Has a queue pair follow the REQ that it was made for, until its own first request comes.
    /// Says whether there is such a queue pair.
    pub fn follow(&mut self, qpn: Qpn, request: &Path) -> bool {
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return false;
        };
        if qp.core.last_request.is_none() {
            qp.core.follow(request);
        }
        true
    }
}

/// A packet from its BTH to its pad. A link that copies the headers may leave the payload where it is.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    pub head: &'a [u8],
    /// Empty, or all that follows the headers.
    pub rest: &'a [u8],
}

impl<'a> Parts<'a> {
    #[inline]
    pub fn whole(head: &'a [u8]) -> Parts<'a> {
        Parts { head, rest: &[] }
    }

    #[inline]
    pub fn packet_len(self) -> usize {
        self.head.len() + self.rest.len()
    }

    /// In one piece, which may take a copy.
    pub fn joined(self) -> Cow<'a, [u8]> {
        match self.rest {
            [] => self.head.into(),
            rest => [self.head, rest].concat().into(),
        }
    }

    #[inline(always)]
    pub(super) fn parse(self) -> Result<Packet<'a>, Malformed> {
        let mut packet = Packet::parse_prefix(self.head, self.packet_len())?;
        if !self.rest.is_empty() {
            packet.payload = self.rest.get(..packet.payload_len).ok_or(Malformed::Cut)?;
        }
        Ok(packet)
    }
}
