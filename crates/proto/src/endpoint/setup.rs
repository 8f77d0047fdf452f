//! What a target is told.

use std::net::IpAddr;

use crate::connect::handshake::cores::Kind;
use crate::connect::spec::{Declared, QpSpec, RegionSpec};
use crate::wire::{Gid, Mac, Mtu, Qpn, ROCE_PORT};

/// What is fixed for a target's whole life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub udp_port: u16,
    /// A sender that just starts sending gets a queue pair with the numbers that it uses.
    pub adopts_senders: bool,
    /// Each key of an adopted sender gets a region that covers every address.
    pub adopts_keys: bool,
    /// Only its first does, as in the recordings of release 0.1.
    pub adopts_one_key: bool,
    /// Where the answers to an adopted sender go. Without it, to the QPN that it sends to.
    pub peer_qpn: Option<Qpn>,
    /// The path MTU where nothing else gives it. Without it, it is learned from the packets.
    pub mtu: Option<Mtu>,
    /// After frames were lost on our side, go on from the next message instead of asking again.
    pub resynchronises: bool,
    pub read_retry_restarts: bool,
    /// How many bytes all sparse memory may hold.
    pub max_memory: u64,
}

impl Policy {
    pub const DEFAULT_MAX_MEMORY: u64 = 1 << 30;

    /// Adopts whatever the user has not declared.
    pub fn around(declared: &Declared) -> Policy {
        Policy {
            udp_port: ROCE_PORT,
            adopts_senders: declared.qps.is_empty(),
            adopts_keys: declared.regions.is_empty(),
            adopts_one_key: false,
            peer_qpn: None,
            mtu: None,
            resynchronises: false,
            read_retry_restarts: false,
            max_memory: Self::DEFAULT_MAX_MEMORY,
        }
    }
}

/// What frames for the target are addressed to. The default takes any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub mac: Option<Mac>,
    pub addresses: Vec<IpAddr>,
}

impl Identity {
    /// Without an address of its own, it answers to any. One that the kernel made up does not count.
    pub fn answers_to(&self, address: IpAddr) -> bool {
        let is_made_up = |own: &IpAddr| Gid::from(*own).is_link_local();
        self.addresses.contains(&address)
            || (self.addresses.iter().all(is_made_up) && !address.is_multicast())
    }
}

/// Where a queue pair's or a region's numbers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Declared,
    /// From the sender's own packets, so they are unchecked.
    Adopted,
    Perftest,
    Pingpong,
    Cm,
    /// A program has set it up on its own device.
    Verbs,
    /// The set-up protocol of an FPGA core.
    Core(&'static Kind),
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Origin::Declared => "declared",
            Origin::Adopted => "adopted",
            Origin::Perftest => "perftest",
            Origin::Pingpong => "pingpong",
            Origin::Cm => "cm",
            Origin::Verbs => "verbs",
            Origin::Core(kind) => kind.name,
        }
    }

    pub fn named(name: &str) -> Option<Origin> {
        use Origin::*;
        let all = [Declared, Adopted, Perftest, Pingpong, Cm, Verbs];
        (all.into_iter().find(|origin| origin.name() == name)).or(Kind::named(name).map(Core))
    }
}

/// How a queue pair sends requests of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sending {
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub read_depth: u8,
}

impl Sending {
    pub const DEPTH: usize = 64;
}

impl Default for Sending {
    /// 268 ms a try: enough for an emulated or simulated peer.
    fn default() -> Sending {
        Sending {
            timeout: 16,
            retry_count: 7,
            rnr_retry: 7,
            read_depth: 1,
        }
    }
}

/// A queue pair, as far as it is known before its first packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QpPlan {
    /// Without a path MTU here, it is learned from the packets.
    pub spec: QpSpec,
    pub origin: Origin,
    /// Without it, the address that the first packet goes to.
    pub local: Option<IpAddr>,
    /// If not, the first packet's opcode gives it.
    pub transport_known: bool,
    /// It reaches only the regions of the same domain.
    pub domain: u32,
    /// With it, the queue pair keeps its latest SEND, has completions, and may send.
    pub sending: Option<Sending>,
    /// The address and the key that the peer announced for itself.
    pub peer_memory: Option<(u64, u32)>,
}

impl QpPlan {
    pub fn new(mut spec: QpSpec, origin: Origin) -> QpPlan {
        if origin == Origin::Declared {
            spec.mtu.get_or_insert(QpSpec::DEFAULT_MTU);
        }
        QpPlan {
            spec,
            origin,
            local: None,
            transport_known: true,
            domain: 0,
            sending: None,
            peer_memory: None,
        }
    }

    /// Whether the sender has agreed to start at the PSN of `spec`. No UC core's set-up has one.
    pub fn has_first_psn(&self) -> bool {
        !matches!(self.origin, Origin::Core(_)) || self.spec.transport.is_reliable()
    }
}

/// A region that the responder serves, and where its numbers came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionPlan {
    /// Its files are the caller's business.
    pub spec: RegionSpec,
    pub origin: Origin,
    pub domain: u32,
    /// If not, the length is only a generous bound.
    pub len_known: bool,
}

impl RegionPlan {
    pub fn declared(spec: RegionSpec) -> RegionPlan {
        RegionPlan {
            spec,
            origin: Origin::Declared,
            domain: 0,
            len_known: true,
        }
    }
}

/// One change to what a target serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setup {
    Identity(Identity),
    Qp(QpPlan),
    Region(RegionPlan),
    CloseQp(Qpn),
    CloseRegion(u32),
    /// This address has done a handshake.
    Introduced(IpAddr),
    /// A sender that was reprogrammed meanwhile may begin afresh.
    LinkDropped,
}
