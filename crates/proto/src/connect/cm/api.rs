//! What the caller gives to the connection manager, and gets from it.

use std::net::{IpAddr, SocketAddr};

use std::time::Duration;

use super::Ending;
use crate::wire::cm::{CommId, Ece, MANAGEMENT_QKEY, Mad, PortSpace, QpAttributes, ServiceId};
use crate::wire::{Deth, Headers, Mtu, Opcode, Psn, Qpn, Transport};

/// The settings of a [`Manager`](super::Manager).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Draw it at random: a peer takes a restart with the same identities for a stale connection.
    pub seed: u64,
    /// The largest path MTU that is accepted.
    pub mtu: Mtu,
    /// The most READs and atomics that a queue pair has outstanding, each way.
    pub read_depth: u8,
    /// Requests from peers that are not yet established.
    pub max_half_open: usize,
    /// In every state, time-wait included.
    pub max_connections: usize,
    /// The top byte of our comm IDs, where several managers share an address.
    pub id_prefix: Option<u8>,
    /// How long a REQ or a SIDR_REQ that finds no listener is retried. Stock servers tell their
    /// client to connect before they listen.
    pub listener_timeout: Duration,
    /// Whether a REQ may ask for XRC.
    pub has_xrc: bool,
}

impl Config {
    pub const fn new(seed: u64) -> Config {
        Config {
            seed,
            mtu: Mtu::Mtu4096,
            read_depth: 16,
            max_half_open: 4096,
            max_connections: 1 << 17,
            id_prefix: None,
            listener_timeout: Duration::ZERO,
            has_xrc: false,
        }
    }
}

/// The service IDs on which a manager accepts requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Listen {
    Service(ServiceId),
    /// Every RDMA-CM port, for connections and for datagrams.
    AnyPort,
}

/// Our queue pair, as a REQ or a REP describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer<'a> {
    pub qpn: Qpn,
    /// The PSN with which the peer must start.
    pub receive_psn: Psn,
    /// How many READs and atomics we take at once. Cut to the configured depth.
    pub responder_resources: u8,
    /// How many we issue at once. Cut to that depth too, and in a REP to what the peer takes.
    pub initiator_depth: u8,
    /// How often the *peer* tries again after an RNR NAK; 7 is unlimited.
    pub rnr_retry: u8,
    pub flow_control: bool,
    pub srq: bool,
    /// Zero turns a vendor's options off.
    pub ece: Ece,
    pub private: &'a [u8],
}

impl Offer<'_> {
    /// With as many READs and atomics as both sides allow.
    pub const fn new(qpn: Qpn, receive_psn: Psn) -> Self {
        Offer {
            qpn,
            receive_psn,
            responder_resources: u8::MAX,
            initiator_depth: u8::MAX,
            rnr_retry: 7,
            flow_control: false,
            srq: false,
            ece: Ece {
                vendor: 0,
                options: 0,
            },
            private: &[],
        }
    }
}

/// What the active side alone decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// With port 0, one is picked.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub space: PortSpace,
    pub transport: Transport,
    pub mtu: Mtu,
    pub traffic_class: u8,
    /// For both queue pairs.
    pub retry_count: u8,
    /// For both queue pairs, as a time code.
    pub ack_timeout: u8,
}

impl Route {
    /// With Linux's defaults.
    pub const fn new(source: IpAddr, destination: SocketAddr, mtu: Mtu) -> Route {
        Route {
            source: SocketAddr::new(source, 0),
            destination,
            space: PortSpace::Tcp,
            transport: Transport::Rc,
            mtu,
            traffic_class: 0,
            retry_count: 7,
            ack_timeout: 17,
        }
    }
}

/// Who asks for what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub id: CommId,
    pub service: ServiceId,
    pub local: IpAddr,
    /// The port is 0 if the service is not RDMA-CM's.
    pub peer: SocketAddr,
    /// The application's whole area, zero-filled.
    pub private: Vec<u8>,
}

/// Each ID gets one `Ended`, and later one `Released`, which is its last event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer asks for a connection: call `accept` or `reject`. The attributes are those of an
    /// accept with [`Offer::new`], but for our own QPN and the PSN that we expect, which are 0.
    Requested(Request, QpAttributes),
    /// The peer accepted: apply the attributes, then call `establish`, or else `reject`.
    Accepted {
        id: CommId,
        attributes: QpAttributes,
        private: Vec<u8>,
    },
    Established(CommId),
    /// A peer asks which UD queue pair gives a service: call `answer_lookup` or `reject`.
    LookupRequested(Request),
    /// The answer to `look_up`.
    Found {
        id: CommId,
        qpn: Qpn,
        qkey: u32,
        private: Vec<u8>,
    },
    /// Take the connection's queue pair, if there is one, to the error state.
    Ended(CommId, Ending),
    /// Time-wait is over: no packet of the connection is in flight, and its QPN may be reused.
    Released(CommId),
}

/// A datagram to send from our queue pair 1 to the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transmit {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub mad: Mad,
}

impl Transmit {
    /// The packet from its BTH on. Any PSN will do.
    pub fn packet(&self, psn: Psn) -> Vec<u8> {
        let mut headers = Headers::new(Opcode::SEND_ONLY.on(Transport::Ud), Qpn::MANAGEMENT, psn);
        headers.deth = Some(Deth {
            qkey: MANAGEMENT_QKEY,
            source_qpn: Qpn::MANAGEMENT,
        });
        headers.with_payload(&self.mad.to_bytes())
    }
}
