//! Why a connection ended, a message was not taken, or a call failed.

use std::net::IpAddr;

use super::State;
use crate::wire::cm::{
    BadIpHeader, BadMad, CommId, RejectReason, ServiceId, SidrStatus, TooMuchPrivateData,
    UnusableReq,
};
use crate::wire::{Gid, Mtu, Qpn};

/// Why a connection or a lookup ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ending {
    #[error("disconnected")]
    Disconnected,
    #[error("the peer disconnected")]
    PeerDisconnected,
    #[error("rejected or abandoned by this side")]
    Withdrawn,
    #[error("the lookup was answered")]
    Answered,
    #[error("the peer sent {reason}")]
    Rejected {
        reason: RejectReason,
        private: Vec<u8>,
    },
    #[error("the peer sent {status}")]
    LookupFailed {
        status: SidrStatus,
        private: Vec<u8>,
    },
    #[error(
        "{peer} did not answer our {message}, sent {times} times: it is down or cannot reach us, or one side drops the other's packets"
    )]
    Unanswered {
        peer: IpAddr,
        message: &'static str,
        times: u8,
    },
    #[error("this side's program neither accepted nor rejected in time")]
    Neglected,
    #[error(
        "the peer started a new connection with the same QPN or comm ID, so it must have restarted"
    )]
    Stale,
    #[error("we rejected the peer's REP: {0}")]
    BadReply(Objection),
}

impl Ending {
    pub fn is_failure(&self) -> bool {
        use Ending::*;
        !matches!(self, Disconnected | PeerDisconnected | Withdrawn | Answered)
    }
}

/// Why a request or a REP is rejected without asking the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Objection {
    #[error("nobody listens on {0}")]
    NoListener(ServiceId),
    #[error(
        "the sender's QP {0} or its comm ID was still in use by a connection, which has now been ended"
    )]
    Stale(Qpn),
    #[error("its {which} GID is {gid}, but the packet's address is {packet}")]
    Gid {
        which: &'static str,
        gid: Gid,
        packet: IpAddr,
    },
    #[error("its P_Key is {0:#06x}, and we are only in the default partition, 0xffff")]
    Pkey(u16),
    #[error("its QPN is {0}, which no application's queue pair can have")]
    Qpn(Qpn),
    #[error(transparent)]
    Unusable(#[from] UnusableReq),
    #[error("it asks for path MTU {asked}, and we accept at most {most}. Linux takes the path MTU from the MTU of the client's interface, whatever perftest's -m says: lower that to {}, or raise our limit (--mtu, or the MTU of our interface)", most.bytes() + 96)]
    Mtu { asked: Mtu, most: Mtu },
    #[error(transparent)]
    IpHeader(#[from] BadIpHeader),
    #[error("the destination in its private data is {named}, but it was sent to {packet}")]
    Destination { named: IpAddr, packet: IpAddr },
    #[error("the limit of {0} half-open connections is reached")]
    TooManyHalfOpen(usize),
    #[error("the limit of {0} connections is reached")]
    TooManyConnections(usize),
}

impl Objection {
    /// What the REJ says.
    pub fn reason(self) -> RejectReason {
        match self {
            Self::NoListener(_) => RejectReason::BAD_SERVICE_ID,
            Self::Stale(_) => RejectReason::STALE_CONNECTION,
            Self::Gid { .. } | Self::Pkey(_) => RejectReason::BAD_GID,
            Self::Qpn(_) => RejectReason::UNSUPPORTED,
            Self::Unusable(UnusableReq::Transport(_)) => RejectReason::BAD_TRANSPORT,
            Self::Unusable(UnusableReq::Mtu(_)) | Self::Mtu { .. } => RejectReason::BAD_MTU,
            Self::IpHeader(_) | Self::Destination { .. } => RejectReason::APPLICATION,
            Self::TooManyHalfOpen(_) | Self::TooManyConnections(_) => RejectReason::NO_RESOURCES,
        }
    }
}

/// Why a message changed the state of no connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("ignored: {0}")]
    Malformed(#[from] BadMad),
    #[error(
        "ignored: its management class is {0:#04x}, and CM has 0x07. NVIDIA's NICs send their RTT probes in another class"
    )]
    OtherClass(u8),
    #[error("{message} rejected: {objection}")]
    Rejected {
        message: &'static str,
        objection: Objection,
    },
    #[error("{message} repeated; {}", answer.map_or("it needs no answer".into(), |a| format!("answered with {a}")))]
    Repeated {
        message: &'static str,
        answer: Option<&'static str>,
    },
    #[error("{message} ignored: its remote comm ID, {id}, names no connection of ours")]
    UnknownConnection { message: &'static str, id: CommId },
    #[error("DREQ answered, though its comm IDs name no connection of ours (remote {0})")]
    NothingToDisconnect(CommId),
    #[error("REJ ignored: it withdraws the REQ of comm ID {0}, which is not pending here")]
    NothingToWithdraw(CommId),
    #[error(
        "{message} ignored: its local comm ID is {actual}, and the peer of that connection has {expected}"
    )]
    WrongSender {
        message: &'static str,
        expected: CommId,
        actual: CommId,
    },
    #[error("DREQ ignored: it must name the recipient's QP, {expected}, and names {actual}")]
    WrongQpn { expected: Qpn, actual: Qpn },
    #[error("{message} ignored: the connection is {state}")]
    Untimely { message: &'static str, state: State },
}

impl Refusal {
    /// Whether it can happen between two correct peers.
    pub fn is_harmless(&self) -> bool {
        matches!(
            self,
            Self::OtherClass(_)
                | Self::Repeated { .. }
                | Self::NothingToDisconnect(_)
                | Self::NothingToWithdraw(_)
                | Self::Untimely { .. }
        )
    }
}

/// Why a call did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("something already listens there")]
    AlreadyListening,
    #[error("there is no connection {0}")]
    UnknownConnection(CommId),
    #[error("cannot {action}: the connection is {state}")]
    Untimely { action: &'static str, state: State },
    #[error("{from} cannot reach {to}: one is IPv4 and the other IPv6")]
    MixedFamilies { from: IpAddr, to: IpAddr },
    #[error("the {name} is {value}, and must be at most {most}")]
    OutOfRange {
        name: &'static str,
        value: u8,
        most: u8,
    },
    #[error(transparent)]
    PrivateData(#[from] TooMuchPrivateData),
    #[error(transparent)]
    Refused(#[from] Objection),
}

impl Error {
    pub(super) fn unless_within(name: &'static str, value: u8, most: u8) -> Result<u8, Error> {
        (value <= most)
            .then_some(value)
            .ok_or(Error::OutOfRange { name, value, most })
    }
}
