//! One posted request: whether it may be posted, and the packets that it becomes.

use crate::rules::{Status, Violation};
use crate::transport::qp::Core;
use crate::transport::{Action, Data, Remote, SendRequest, VerbError, WorkKind};
use crate::wire::{
    AtomicEth, Deth, Headers, MAX_MESSAGE, Opcode, Operation, Position, Psn, Qpn, Reth,
};

#[derive(Debug)]
pub(super) struct Work {
    pub request: SendRequest,
    pub len: u32,
    /// Its packets, or those of its response. A bind or an invalidation has none.
    pub first: u64,
    pub end: u64,
    /// How many earlier requests take a receive of the peer's.
    pub receives_before: u64,
    pub begun: bool,
    /// It fails once every request before it has completed.
    pub failure: Option<(Status, Violation)>,
}

impl Work {
    #[inline]
    pub fn new(qp: &Core, request: SendRequest, first: u64) -> Result<Work, VerbError> {
        let len = match request.action {
            Action::AtomicWrite { bytes, .. } => bytes.len() as u64,
            Action::Flush { .. } | Action::Bind(_) | Action::Invalidate(_) => 0,
            _ => request.data.len(),
        };
        let mut work = Work {
            request,
            len: len as u32,
            first,
            end: first,
            receives_before: 0,
            begun: false,
            failure: None,
        };
        work.validate(qp, len)?;
        let mtu = qp.attributes.mtu;
        if len > MAX_MESSAGE {
            work.failure = Some((Status::LocalLength, Violation::MessageTooLong { len }));
        } else if !qp.is_connected() && work.len > mtu.bytes() {
            let too_long = Violation::PathMtu {
                mtu: Some(mtu),
                opcode: Opcode::UD_SEND_ONLY,
                actual: work.len,
            };
            work.failure = Some((Status::LocalLength, too_long));
        } else if work.operation().is_some() {
            work.end += u64::from(mtu.packets(work.len));
        }
        Ok(work)
    }

    fn validate(&self, qp: &Core, len: u64) -> Result<(), VerbError> {
        let (transport, action) = (qp.config.transport, &self.request.action);
        match self.request.destination.as_deref() {
            _ if !action.exists_on(transport) => Err(VerbError::NoSuchOperation {
                transport,
                kind: action.kind(),
            }),
            _ if self.stores_result() && matches!(self.request.data, Data::Inline(_)) => {
                Err(VerbError::InlineResult)
            }
            _ if self.operation().is_some_and(Operation::is_atomic) && len != 8 => {
                Err(VerbError::AtomicBuffer(len))
            }
            _ if self.needs_own_response() && qp.attributes.initiator_depth == 0 => {
                Err(VerbError::NoReadDepth)
            }
            _ if transport.is_connected() => Ok(()),
            None => Err(VerbError::NoDestination),
            Some(to) if to.address.peer.is_multicast() && to.qpn != Qpn::MULTICAST => {
                Err(VerbError::NotMulticastQpn(to.address.peer))
            }
            Some(to) if to.qpn.value() == 0 => Err(VerbError::NoDestinationQpn),
            Some(to) => to.address.validate(),
        }
    }

    /// `None` for what happens on this side alone.
    pub fn operation(&self) -> Option<Operation> {
        Some(match self.request.action.kind() {
            WorkKind::Send => Operation::Send,
            WorkKind::Write => Operation::Write,
            WorkKind::Read => Operation::Read,
            WorkKind::CompareSwap => Operation::CompareSwap,
            WorkKind::FetchAdd => Operation::FetchAdd,
            WorkKind::Flush => Operation::Flush,
            WorkKind::AtomicWrite => Operation::AtomicWrite,
            _ => return None,
        })
    }

    /// Whether it has failed, or its packets are all before `acked`.
    #[inline]
    pub fn is_over(&self, acked: u64) -> bool {
        self.failure.is_some() || (self.begun && self.end <= acked)
    }

    pub fn needs_own_response(&self) -> bool {
        self.operation().is_some_and(Operation::needs_own_response)
    }

    /// Whether its buffer is written, not read.
    pub fn stores_result(&self) -> bool {
        self.operation()
            .is_some_and(|operation| operation == Operation::Read || operation.is_atomic())
    }

    pub fn takes_receive(&self) -> bool {
        self.operation() == Some(Operation::Send)
            || matches!(self.request.action, Action::WriteWithImmediate(..))
    }

    /// The headers of the packet at `offset` bytes into the message. A READ asks for all that
    /// is left from there.
    #[inline]
    pub fn headers(&self, qp: &Core, psn: Psn, position: Position, offset: u32) -> Headers {
        use Opcode as Op;
        let pick = |first, middle, last, only| match position {
            Position::First => first,
            Position::Middle => middle,
            Position::Last => last,
            Position::Only => only,
        };
        let on = |opcode: Opcode| {
            Headers::new(opcode.on(qp.config.transport), qp.attributes.peer_qpn, psn)
        };
        let send = |last, only| on(pick(Op::SEND_FIRST, Op::SEND_MIDDLE, last, only));
        let reth = |at: Remote, len| {
            Some(Reth {
                va: at.va.wrapping_add(offset.into()),
                rkey: at.rkey,
                len,
            })
        };
        let write = |at, last, only| Headers {
            reth: reth(at, self.len),
            ..on(pick(Op::WRITE_FIRST, Op::WRITE_MIDDLE, last, only))
        };
        let atomic = |opcode, at: Remote, swap_or_add, compare| Headers {
            atomic: Some(AtomicEth {
                va: at.va,
                rkey: at.rkey,
                swap_or_add,
                compare,
            }),
            ..on(opcode)
        };
        // Only the extensions that the opcode has are written.
        let mut headers = match self.request.action {
            Action::Send | Action::Bind(_) | Action::Invalidate(_) => {
                send(Op::SEND_LAST, Op::SEND_ONLY)
            }
            Action::SendWithImmediate(value) => Headers {
                immediate: Some(value),
                ..send(Op::SEND_LAST_IMM, Op::SEND_ONLY_IMM)
            },
            Action::SendWithInvalidate(key) => Headers {
                invalidate: Some(key),
                ..send(Op::SEND_LAST_INVALIDATE, Op::SEND_ONLY_INVALIDATE)
            },
            Action::Write(at) => write(at, Op::WRITE_LAST, Op::WRITE_ONLY),
            Action::WriteWithImmediate(at, value) => Headers {
                immediate: Some(value),
                ..write(at, Op::WRITE_LAST_IMM, Op::WRITE_ONLY_IMM)
            },
            Action::Read(at) => Headers {
                reth: reth(at, self.len - offset),
                ..on(Op::READ_REQUEST)
            },
            Action::CompareSwap { at, compare, swap } => {
                atomic(Op::COMPARE_SWAP, at, swap, compare)
            }
            Action::FetchAdd { at, add } => atomic(Op::FETCH_ADD, at, add, 0),
            Action::Flush { at, len, feth } => Headers {
                reth: reth(at, len),
                feth: Some(feth),
                ..on(Op::FLUSH)
            },
            Action::AtomicWrite { at, .. } => Headers {
                reth: reth(at, self.len),
                ..on(Op::ATOMIC_WRITE)
            },
        };
        headers.srq_number = Some(self.request.srq_number);
        headers.bth.solicited = self.request.solicited && position.ends() && self.takes_receive();
        if let Some(to) = self
            .request
            .destination
            .as_ref()
            .filter(|_| !qp.is_connected())
        {
            const USE_OWN: u32 = 1 << 31;
            let qkey = if to.qkey & USE_OWN == 0 {
                to.qkey
            } else {
                qp.attributes.qkey
            };
            (headers.bth.dest_qpn, headers.deth) = (
                to.qpn,
                Some(Deth {
                    qkey,
                    source_qpn: qp.qpn,
                }),
            );
        }
        headers
    }
}
