//! Work requests.

use std::net::IpAddr;

use super::driver::Driver;
use super::error::{Result, within_24_bits};
use super::{Access, Address, Buffer, Error, Remote};
use crate::transport::{self, Action, Data};
use crate::wire::{Feth, Qpn, SrqNumber, Transport};

/// Where a datagram goes: an address handle with a QPN and a Q_Key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    address: Address,
    qpn: u32,
    qkey: Option<u32>,
}

impl Destination {
    /// A peer's UD queue pair.
    pub fn new(address: impl Into<Address>, qpn: u32) -> Destination {
        Destination {
            address: address.into(),
            qpn,
            qkey: None,
        }
    }

    /// Every queue pair that has joined a multicast group.
    pub fn group(address: impl Into<Address>) -> Destination {
        Destination::new(address, Qpn::MULTICAST.value())
    }

    setters! {
        /// The receiver's Q_Key. Without it, or with its top bit set, the sender's own is used.
        qkey: u32;
    }

    getters! {
        /// The receiver's QPN.
        qpn: u32;
    }

    /// The receiver's IP address, or the group's.
    pub fn peer(&self) -> IpAddr {
        self.address.peer
    }

    fn resolve(&self, driver: &mut Driver) -> Result<transport::Destination> {
        Ok(transport::Destination {
            address: self.address.resolve(driver)?,
            qpn: Qpn::new(within_24_bits("the destination QPN", self.qpn)?),
            qkey: self.qkey.unwrap_or(u32::MAX),
        })
    }
}

/// Work for a send queue. It has id 0 and is signalled unless it is told otherwise, and it can be
/// posted any number of times.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct SendRequest<'a> {
    id: u64,
    action: Action,
    buffer: Buffer<'a>,
    inline: Option<&'a [u8]>,
    immediate: Option<u32>,
    invalidating: Option<u32>,
    to: Option<Destination>,
    srq_number: Option<u32>,
    signaled: bool,
    fence: bool,
    solicited: bool,
}

impl<'a> SendRequest<'a> {
    pub(super) fn new(action: Action, buffer: impl Into<Buffer<'a>>) -> Self {
        SendRequest {
            id: 0,
            action,
            buffer: buffer.into(),
            inline: None,
            immediate: None,
            invalidating: None,
            to: None,
            srq_number: None,
            signaled: true,
            fence: false,
            solicited: false,
        }
    }

    /// A SEND, into the peer's next receive.
    pub fn send(data: impl Into<Buffer<'a>>) -> Self {
        Self::new(Action::Send, data)
    }

    /// A SEND of bytes that are copied when it is posted, and so need no region.
    pub fn send_inline(data: &'a [u8]) -> Self {
        SendRequest {
            inline: Some(data),
            ..Self::send(Buffer::default())
        }
    }

    /// An RDMA WRITE.
    pub fn write(data: impl Into<Buffer<'a>>, to: Remote) -> Self {
        Self::new(Action::Write(to.inner()), data)
    }

    /// An RDMA WRITE of bytes that are copied when it is posted, and so need no region.
    pub fn write_inline(data: &'a [u8], to: Remote) -> Self {
        SendRequest {
            inline: Some(data),
            ..Self::write(Buffer::default(), to)
        }
    }

    /// An RDMA READ that fills `into`.
    pub fn read(into: impl Into<Buffer<'a>>, from: Remote) -> Self {
        Self::new(Action::Read(from.inner()), into)
    }

    /// Stores `swap` if the peer's word is `compare`. The 8 bytes of `original` get what it was,
    /// in this host's byte order.
    pub fn compare_swap(
        original: impl Into<Buffer<'a>>,
        at: Remote,
        compare: u64,
        swap: u64,
    ) -> Self {
        let at = at.inner();
        Self::new(Action::CompareSwap { at, compare, swap }, original)
    }

    /// Adds to the peer's word. The 8 bytes of `original` get what it was, in this host's byte order.
    pub fn fetch_add(original: impl Into<Buffer<'a>>, at: Remote, add: u64) -> Self {
        let at = at.inner();
        Self::new(Action::FetchAdd { at, add }, original)
    }

    /// An ATOMIC WRITE: the peer sees all 8 bytes change at once.
    pub fn atomic_write(bytes: [u8; 8], at: Remote) -> Self {
        let at = at.inner();
        Self::new(Action::AtomicWrite { at, bytes }, Buffer::default())
    }

    /// A FLUSH of `len` bytes, or with `None` of the whole region. `placement` is
    /// [`Access::FLUSH_GLOBAL`], [`Access::FLUSH_PERSISTENT`] or both.
    pub fn flush(at: Remote, len: Option<u32>, placement: Access) -> Self {
        let feth = Feth {
            whole_region: len.is_none(),
            global: placement.contains(Access::FLUSH_GLOBAL),
            persistent: placement.contains(Access::FLUSH_PERSISTENT),
        };
        let (at, len) = (at.inner(), len.unwrap_or(0));
        Self::new(Action::Flush { at, len, feth }, Buffer::default())
    }

    /// Unbinds the type 2 window of ours that has this key.
    pub fn invalidate(key: u32) -> Self {
        Self::new(Action::Invalidate(key), Buffer::default())
    }

    /// What its completion carries.
    pub fn id(self, id: u64) -> Self {
        SendRequest { id, ..self }
    }

    /// Whether success gives a completion. Failure always does.
    pub fn signaled(self, signaled: bool) -> Self {
        SendRequest { signaled, ..self }
    }

    /// Whether it waits until the READs and atomics before it are answered.
    pub fn fence(self, fence: bool) -> Self {
        SendRequest { fence, ..self }
    }

    /// Whether it wakes a receiver that waits for solicited completions only.
    pub fn solicited(self, solicited: bool) -> Self {
        SendRequest { solicited, ..self }
    }

    setters! {
        /// For a SEND or a WRITE: a number for the peer's completion. It is big-endian on the wire.
        immediate: u32;
        /// For a SEND: a key of the peer's that it invalidates.
        invalidating: u32;
        /// For UD: where it goes.
        to: Destination;
        /// For XRC: the [`number`](super::SharedReceiveQueue::number) of the peer's queue. READs and WRITEs need it too.
        srq_number: u32;
    }

    fn full_action(&self) -> Result<Action> {
        let refuse = |why| Err(Error::invalid(why));
        match (self.action, self.immediate, self.invalidating) {
            (Action::Flush { feth, .. }, ..) if !feth.global && !feth.persistent => {
                refuse("a FLUSH needs FLUSH_GLOBAL or FLUSH_PERSISTENT as its placement")
            }
            (action, None, None) => Ok(action),
            (Action::Send, Some(value), None) => Ok(Action::SendWithImmediate(value)),
            (Action::Send, None, Some(key)) => Ok(Action::SendWithInvalidate(key)),
            (Action::Write(to), Some(value), None) => Ok(Action::WriteWithImmediate(to, value)),
            (Action::Send, ..) => {
                refuse("a SEND cannot both carry an immediate and invalidate a key")
            }
            (_, _, Some(_)) => refuse("only a SEND can invalidate a key of the peer's"),
            _ => refuse("only a SEND or a WRITE can carry an immediate"),
        }
    }

    pub(super) fn lower(
        &self,
        driver: &mut Driver,
        transport: Transport,
    ) -> Result<transport::SendRequest> {
        let destination = match &self.to {
            Some(to) if transport == Transport::Ud => Some(Box::new(to.resolve(driver)?)),
            Some(_) => return Err(Error::invalid("only a send on a UD QP takes a destination")),
            None => None,
        };
        let is_local = matches!(self.action, Action::Bind(_) | Action::Invalidate(_));
        let srq_number = match (self.srq_number, transport == Transport::Xrc) {
            (Some(number), true) => within_24_bits("the SRQ number", number)?,
            (Some(_), false) => {
                return Err(Error::invalid(
                    "only a request on an XRC QP takes an SRQ number",
                ));
            }
            (None, true) if !is_local => {
                return Err(Error::invalid("a request on an XRC QP needs an SRQ number"));
            }
            (None, _) => 0,
        };
        let data = match self.inline {
            Some(bytes) => Data::Inline(bytes.to_vec()),
            None => Data::Segments(self.buffer.segments.clone()),
        };
        Ok(transport::SendRequest {
            signaled: self.signaled,
            fence: self.fence,
            solicited: self.solicited,
            destination,
            srq_number: SrqNumber::new(srq_number),
            ..transport::SendRequest::new(self.id, self.full_action()?, data)
        })
    }
}

/// Work for a receive queue. It can be posted any number of times.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct ReceiveRequest<'a> {
    id: u64,
    buffer: Buffer<'a>,
}

impl<'a> ReceiveRequest<'a> {
    /// Room for one message, with id 0. A datagram starts [`GRH_LEN`](super::GRH_LEN) bytes into it.
    pub fn new(into: impl Into<Buffer<'a>>) -> Self {
        ReceiveRequest {
            id: 0,
            buffer: into.into(),
        }
    }

    /// What its completion carries.
    pub fn id(self, id: u64) -> Self {
        ReceiveRequest { id, ..self }
    }

    pub(super) fn lower(&self) -> transport::ReceiveRequest {
        transport::ReceiveRequest {
            id: self.id,
            segments: self.buffer.segments.clone(),
        }
    }
}

/// Posts in order, up to the first request that is refused.
pub(super) fn post_each<T>(requests: &[T], mut post: impl FnMut(&T) -> Result<()>) -> Result<()> {
    requests
        .iter()
        .enumerate()
        .try_for_each(|(index, request)| {
            post(request).map_err(|error| match index {
                0 => error,
                _ => {
                    (error.after_posting(index)).during(format_args!("request {index} of the list"))
                }
            })
        })
}
