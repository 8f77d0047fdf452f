//! What is known of two queue pairs that talk to each other.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use crate::connect::handshake::Tool;
use crate::connect::spec::{QpSpec, RegionSpec};
use crate::rules::{Access, QpState};
use crate::wire::cm::QpAttributes;
use crate::wire::{Mtu, Psn, Qpn, Transport};

/// Counted from 0 in the order in which connections become known, declared ones first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub u64);

/// One end of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndId {
    pub connection: ConnectionId,
    /// The index in [`Connection::ends`].
    pub end: usize,
}

impl EndId {
    pub fn opposite(self) -> EndId {
        EndId {
            end: 1 - self.end,
            ..self
        }
    }
}

/// Where a connection's numbers come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    Declared,
    Handshake(Tool),
    Cm,
    /// A program has set up one end on the device that made the recording.
    Verbs,
    /// The live responder took them from a sender's first packet.
    Adopted,
    /// From the traffic alone.
    #[default]
    Inferred,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Origin::Declared => f.write_str("the options"),
            Origin::Handshake(tool) => write!(f, "the {tool} handshake"),
            Origin::Cm => f.write_str("the CM exchange"),
            Origin::Verbs => f.write_str("the recorded device's set-up"),
            Origin::Adopted => f.write_str("the sender's first packet"),
            Origin::Inferred => f.write_str("the traffic"),
        }
    }
}

/// Memory that an end offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub rkey: u32,
    /// Without `len`, only an address in the region: it need not be the first.
    pub start: u64,
    pub len: Option<u64>,
    pub access: Option<Access>,
}

impl Region {
    /// As a handshake announces it.
    pub fn at(rkey: u32, start: u64) -> Region {
        Region {
            rkey,
            start,
            len: None,
            access: None,
        }
    }
}

impl From<&RegionSpec> for Region {
    fn from(spec: &RegionSpec) -> Region {
        Region {
            len: Some(spec.len),
            access: Some(spec.access),
            ..Region::at(spec.rkey, spec.va)
        }
    }
}

/// One queue pair. `None` is "not known", and the default knows nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct End {
    pub address: Option<IpAddr>,
    pub qpn: Option<Qpn>,
    /// The first PSN that this end *sends*.
    pub first_psn: Option<Psn>,
    /// That is only the first one that was seen.
    pub start_is_inferred: bool,
    pub regions: Vec<Region>,
    /// What the queue pair allows its peer.
    pub access: Option<Access>,
    /// How many receives it ever posts.
    pub receives: Option<u64>,
    pub receive_len: Option<u64>,
    pub qkey: Option<u32>,
    /// How many READs and atomics it takes at once.
    pub read_depth: Option<u32>,
    pub state: Option<QpState>,
}

impl From<QpAttributes> for End {
    fn from(qp: QpAttributes) -> End {
        End {
            address: Some(qp.gid.ip()),
            qpn: Some(qp.qpn),
            first_psn: Some(qp.send_psn),
            read_depth: Some(qp.max_dest_rd_atomic.into()),
            ..End::default()
        }
    }
}

/// Two queue pairs that talk to each other, as far as they are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Connection {
    /// The client, the active side or the first requester; then the server, or the declared QP.
    pub ends: [End; 2],
    pub transport: Option<Transport>,
    /// Its first packets may show that it is XRC after all. libfabric asks for RC, and connects XRC.
    pub may_be_xrc: bool,
    pub mtu: Option<Mtu>,
    /// Without it, the default partition is assumed.
    pub pkey: Option<u16>,
    pub origin: Origin,
    /// The first frame of the exchange that it was learned from.
    pub exchange_from: Option<u64>,
    /// The numbers hold from this frame on. With 0, from the next frame that is observed.
    pub from_frame: u64,
    /// Where it was closed, or where a later connection took its numbers.
    pub until_frame: Option<u64>,
}

impl Connection {
    /// With `sender` as the first end.
    pub(super) fn seen_from(&self, sender: usize) -> Connection {
        let mut turned = self.clone();
        turned.ends.swap(0, sender);
        turned
    }
}

impl From<&QpSpec> for Connection {
    fn from(qp: &QpSpec) -> Connection {
        let connected = qp.transport != Transport::Ud;
        let peer = End {
            address: qp.peer,
            qpn: Some(qp.peer_qpn).filter(|qpn| qpn.is_ordinary()),
            first_psn: connected.then_some(qp.psn),
            ..End::default()
        };
        let own = End {
            qpn: Some(qp.qpn),
            first_psn: qp.send_psn,
            access: Some(qp.access),
            receives: qp.receives,
            receive_len: qp.receive_len.map(u64::from),
            qkey: Some(qp.qkey),
            read_depth: Some(qp.read_depth.into()),
            ..End::default()
        };
        Connection {
            ends: [peer, own],
            transport: Some(qp.transport),
            mtu: qp.mtu,
            origin: Origin::Declared,
            ..Connection::default()
        }
    }
}

/// The addresses of a packet. Both are `None` in a dump that starts at the BTH.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
}

/// It is taken for every packet, and the derived one has twice the steps.
impl Hash for Path {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        for address in [&self.source, &self.destination] {
            match address {
                Some(IpAddr::V4(address)) => state.write_u32(address.to_bits()),
                Some(IpAddr::V6(address)) => state.write_u128(address.to_bits()),
                None => state.write_u8(0),
            }
        }
    }
}

impl Path {
    #[inline]
    pub fn between(source: IpAddr, destination: IpAddr) -> Path {
        Path {
            source: Some(source),
            destination: Some(destination),
        }
    }

    pub fn reversed(self) -> Path {
        Path {
            source: self.destination,
            destination: self.source,
        }
    }
}

/// Whether two facts that may be unknown can be the same.
pub(super) fn compatible<T: PartialEq>(one: Option<T>, other: Option<T>) -> bool {
    one.is_none() || other.is_none() || one == other
}
