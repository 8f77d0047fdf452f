//! Why the engine refused a call.

use std::net::IpAddr;

use super::WorkKind;
use crate::rules::QpState;
use crate::wire::{Mtu, Qpn, SrqNumber, Transport};

/// Why the engine refused a call. The call has changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VerbError {
    #[error("there is no QP {0}")]
    NoSuchQp(Qpn),
    #[error("QP {0} exists already")]
    QpnTaken(Qpn),
    #[error("SRQ {0} exists already")]
    SrqNumberTaken(SrqNumber),
    #[error("there is no such {0}")]
    NoSuchQueue(&'static str),
    #[error("there is no region or window with key {0:#010x}")]
    NoSuchKey(u32),
    #[error("key {0:#010x} is taken")]
    KeyTaken(u32),
    #[error("a region that allows remote writes or atomics must allow local writes too")]
    NeedsLocalWrite,
    #[error("it is in use: {0}")]
    InUse(&'static str),
    #[error("the {queue} queue is full: it holds {depth} requests")]
    QueueFull { queue: &'static str, depth: usize },
    #[error(
        "the {queue} queue is full: it holds {depth} requests, and as on a ConnectX each keeps its slot until ibv_poll_cq returns its completion{}. Fix: Poll the CQ before posting more, or ask for a deeper queue.",
        if *queue == "send" { " or a later one" } else { "" }
    )]
    Unpolled { queue: &'static str, depth: usize },
    #[error(
        "the send queue is full for good: none of its {depth} requests is signaled, and as on a ConnectX slots are freed only when ibv_poll_cq returns a completion. Fix: Set IBV_SEND_SIGNALED on at least one request in every {depth}, and poll the send CQ."
    )]
    NoneSignaled { depth: usize },
    #[error("the queue holds {held} entries, so it cannot shrink to {asked}")]
    TooFull { held: usize, asked: usize },

    #[error("a QP cannot go from {from} to {to}; the way up is RESET, INIT, RTR, RTS")]
    NoSuchTransition { from: QpState, to: QpState },
    #[error("the QP is in {actual}, not in {assumed}")]
    NotInState { assumed: QpState, actual: QpState },
    #[error("taking a {transport} QP from {from} to {to} needs {names}")]
    MissingAttributes {
        transport: Transport,
        from: QpState,
        to: QpState,
        names: String,
    },
    #[error("taking a {transport} QP from {from} to {to} cannot set {names}")]
    ForbiddenAttributes {
        transport: Transport,
        from: QpState,
        to: QpState,
        names: String,
    },
    #[error("{name} is {actual}, and can be at most {max}")]
    TooLarge {
        name: &'static str,
        max: u32,
        actual: u32,
    },
    #[error("there is only port 1, not port {0}")]
    NoSuchPort(u8),
    #[error("path MTU {asked} needs a link MTU of {}, and this link carries only path MTU {link}", asked.link_mtu_needed())]
    MtuTooLarge { asked: Mtu, link: Mtu },
    #[error("the peer's GID is zero; on Ethernet it must hold the peer's IP address")]
    ZeroGid,
    #[error("the local GID {local} and the peer's GID {peer} are not both IPv4 or both IPv6")]
    MixedFamilies { local: IpAddr, peer: IpAddr },
    #[error("the peer's GID {0} is a multicast group, which only a UD QP can send to")]
    ConnectedToGroup(IpAddr),
    #[error("{0} is not a multicast group")]
    NotAGroup(IpAddr),
    #[error("the QP has not joined group {0}")]
    NotAMember(IpAddr),

    #[error("{what} cannot be posted while the QP is in {state}; it must be in {needed}")]
    CannotPost {
        what: &'static str,
        state: QpState,
        needed: QpState,
    },
    #[error("a {transport} QP has no {kind:?} operation")]
    NoSuchOperation {
        transport: Transport,
        kind: WorkKind,
    },
    #[error("a UD send needs a destination: an address, a QPN and a Q_Key")]
    NoDestination,
    #[error("the UD send's destination QPN is 0, which no QP has; set it to the receiver's QPN")]
    NoDestinationQpn,
    #[error("a UD send to the group {0} needs destination QPN 0xffffff")]
    NotMulticastQpn(IpAddr),
    #[error("the result of a READ or an atomic needs a registered buffer, not inline data")]
    InlineResult,
    #[error("an atomic needs a local buffer of 8 bytes, not {0}")]
    AtomicBuffer(u64),
    #[error("the QP's max_rd_atomic is 0, so it can send no READ or atomic")]
    NoReadDepth,
    #[error("the QP takes its receives from a shared receive queue")]
    UsesSharedQueue,
    #[error("an XRC QP has no receive queue; post to an SRQ of the XRC domain")]
    XrcReceives,
    #[error("an XRC receive QP does not send; post to an XRC send QP")]
    XrcTargetSends,
    #[error("only a UD QP can join a multicast group")]
    NotDatagram,
}

impl VerbError {
    pub(super) fn unless_holding(held: usize, asked: usize) -> Result<usize, VerbError> {
        let too_full = VerbError::TooFull { held, asked };
        (held <= asked).then_some(asked).ok_or(too_full)
    }
}
