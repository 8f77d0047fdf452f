//! Work requests, and the completions and events that come of them.

use std::net::IpAddr;

use smallvec::SmallVec;

use super::{Address, Bind, CqId, SrqId};
use crate::rules::{Status, Violation};
use crate::wire::{Feth, Nak, Qpn, SrqNumber, Transport};

/// A piece of local memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// A scatter/gather list.
pub type Segments = SmallVec<[Segment; 2]>;

pub(super) fn total_len(segments: &[Segment]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.len)).sum()
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub va: u64,
    pub rkey: u32,
}

/// What a send work request does: its opcode and operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Send,
    SendWithImmediate(u32),
    /// Also invalidates this key of the peer's.
    SendWithInvalidate(u32),
    Write(Remote),
    WriteWithImmediate(Remote, u32),
    Read(Remote),
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        at: Remote,
        add: u64,
    },
    Flush {
        at: Remote,
        len: u32,
        feth: Feth,
    },
    AtomicWrite {
        at: Remote,
        bytes: [u8; 8],
    },
    Bind(Bind),
    /// Invalidates a key of our own.
    Invalidate(u32),
}

impl Action {
    pub fn kind(&self) -> WorkKind {
        match self {
            Action::Send | Action::SendWithImmediate(_) | Action::SendWithInvalidate(_) => {
                WorkKind::Send
            }
            Action::Write(_) | Action::WriteWithImmediate(..) => WorkKind::Write,
            Action::Read(_) => WorkKind::Read,
            Action::CompareSwap { .. } => WorkKind::CompareSwap,
            Action::FetchAdd { .. } => WorkKind::FetchAdd,
            Action::Flush { .. } => WorkKind::Flush,
            Action::AtomicWrite { .. } => WorkKind::AtomicWrite,
            Action::Bind(_) => WorkKind::Bind,
            Action::Invalidate(_) => WorkKind::Invalidate,
        }
    }

    pub(super) fn exists_on(&self, transport: Transport) -> bool {
        match self {
            Action::Send | Action::SendWithImmediate(_) => true,
            Action::Write(_)
            | Action::WriteWithImmediate(..)
            | Action::Bind(_)
            | Action::Invalidate(_) => transport.is_connected(),
            _ => transport.is_reliable(),
        }
    }
}

/// What a request sends, or where a READ or an atomic puts its result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Data {
    Segments(Segments),
    /// Copied when the request is posted, so it needs no region.
    Inline(Vec<u8>),
}

impl From<Segment> for Data {
    fn from(segment: Segment) -> Data {
        Data::Segments(smallvec::smallvec![segment])
    }
}

impl Data {
    pub fn none() -> Data {
        Data::Segments(Segments::new())
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Data::Segments(segments) => total_len(segments),
            Data::Inline(bytes) => bytes.len() as u64,
        }
    }

    pub(super) fn segments(&self) -> &[Segment] {
        match self {
            Data::Segments(segments) => segments,
            Data::Inline(_) => &[],
        }
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    pub address: Address,
    pub qpn: Qpn,
    /// With its top bit set, the sending queue pair's own is used.
    pub qkey: u32,
}

/// A work request for the send queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SendRequest {
    pub id: u64,
    pub action: Action,
    pub data: Data,
    /// Completes visibly. A failure always does.
    pub signaled: bool,
    /// Waits until the READs and atomics before it are answered.
    pub fence: bool,
    /// Wakes a receiver that waits for solicited completions only.
    pub solicited: bool,
    /// For UD.
    pub destination: Option<Box<Destination>>,
    /// For XRC: the peer's shared receive queue, whose protection domain also serves READs and WRITEs.
    pub srq_number: SrqNumber,
}

impl SendRequest {
    /// A signaled request.
    pub fn new(id: u64, action: Action, data: impl Into<Data>) -> SendRequest {
        SendRequest {
            id,
            action,
            data: data.into(),
            signaled: true,
            fence: false,
            solicited: false,
            destination: None,
            srq_number: SrqNumber::default(),
        }
    }
}

/// A work request for a receive queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReceiveRequest {
    pub id: u64,
    pub segments: Segments,
}

impl ReceiveRequest {
    pub fn new(id: u64, segment: Segment) -> ReceiveRequest {
        ReceiveRequest {
            id,
            segments: smallvec::smallvec![segment],
        }
    }
}

/// What a completed request was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WorkKind {
    /// A SEND.
    Send,
    /// An RDMA WRITE.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare and swap.
    CompareSwap,
    /// An atomic fetch and add.
    FetchAdd,
    /// A FLUSH.
    Flush,
    /// An ATOMIC WRITE.
    AtomicWrite,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a key of our own.
    Invalidate,
    /// A receive that a SEND filled.
    Receive,
    /// A receive that a WRITE with immediate took. Its buffer is untouched.
    ReceiveWrite,
}

/// Who sent a datagram, and to which of our addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub qpn: Qpn,
}

/// An entry of a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub id: u64,
    pub qpn: Qpn,
    pub kind: WorkKind,
    pub status: Status,
    /// Why it failed. For a flushed request, why the queue pair did.
    pub violation: Option<Violation>,
    /// A datagram's counts the 40 bytes of network header before it.
    pub len: u32,
    pub immediate: Option<u32>,
    pub invalidated: Option<u32>,
    pub solicited: bool,
    pub sender: Option<Sender>,
    /// How many slots of its work queue are freed when it is polled.
    pub slots: u32,
    /// The shared receive queue that has those slots.
    pub srq: Option<SrqId>,
    /// Nanoseconds by the owner's clock, once [`CompletionQueue::stamp`](super::CompletionQueue::stamp) has set it.
    pub timestamp: u64,
    /// A WRITE of no bytes has failed, so no data is lost.
    pub was_empty_write: bool,
}

impl Completion {
    pub(super) fn success(id: u64, qpn: Qpn, kind: WorkKind, len: u32) -> Completion {
        Completion {
            id,
            qpn,
            kind,
            status: Status::Success,
            violation: None,
            len,
            immediate: None,
            invalidated: None,
            solicited: false,
            sender: None,
            slots: 0,
            srq: None,
            timestamp: 0,
            was_empty_write: false,
        }
    }

    pub(super) fn failure(
        id: u64,
        qpn: Qpn,
        kind: WorkKind,
        status: Status,
        violation: Option<Violation>,
    ) -> Completion {
        Completion {
            status,
            violation,
            ..Completion::success(id, qpn, kind, 0)
        }
    }
}

/// Which asynchronous event of verbs a failed queue pair raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpErrorKind {
    Fatal,
    InvalidRequest,
    Access,
}

impl QpErrorKind {
    /// For a responder that has sent this NAK.
    pub(super) fn of(nak: Nak) -> QpErrorKind {
        match nak {
            Nak::InvalidRequest => QpErrorKind::InvalidRequest,
            Nak::RemoteAccess => QpErrorKind::Access,
            _ => QpErrorKind::Fatal,
        }
    }
}

/// A completion event or an asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// An armed completion queue has a new completion.
    Completion(CqId),
    CqOverrun(CqId),
    /// A queue pair failed with no work request to carry the reason.
    QpError {
        qpn: Qpn,
        kind: QpErrorKind,
        violation: Violation,
    },
    /// The first request came while the queue pair was in RTR.
    Established(Qpn),
    SendDrained(Qpn),
    SrqLimit(SrqId),
    /// A failed queue pair will take no more from its shared receive queue.
    LastReceive(Qpn),
}
