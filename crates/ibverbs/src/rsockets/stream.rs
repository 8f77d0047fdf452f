//! The data path of one connection: its queue pair, its receive ring, and flow control.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Instant;

use softroce::verbs::raw::Driver;
use softroce::verbs::{Access, Status};
use softroce_proto::transport::memory::{self, Allowance, Memory};
use softroce_proto::transport::{
    Action, Completion, Data, Notify, ReceiveRequest, Region, Remote, Segments, SendRequest,
};
use softroce_proto::wire::Qpn;

use super::Host;
use super::options::Options;
use super::wire::{Hello, MAPPING_LEN, Message, Order, RING_SPANS, SPAN_LEN, Span};
use crate::abi::*;
use crate::cm::Id;
use crate::cm::qp::rdma_destroy_qp;
use crate::failure::{Result, explain, given, invalid, quietly, refuse};
use crate::object::Ref;
use crate::verbs::cq::ibv_destroy_cq;
use crate::verbs::memory::ibv_dereg_mr;
use crate::verbs::{Cq, Mr};

/// Both queues have so many more entries, for the messages that need no credit.
const CONTROL_SLOTS: u32 = 8;
const LONGEST_WRITE: usize = 64 << 10;
/// The ID of each receive. That of a send is its length.
const RECEIVE: u64 = u64::MAX;
/// The address by which the peer knows the table. The ring follows it, in the same region.
const TABLE: u64 = 1 << 32;
const MAPPINGS_OFFSET: u64 = RING_SPANS as u64 * SPAN_LEN as u64;

/// A buffer of the program's, from `riomap`.
struct Mapping {
    mr: Ref<Mr>,
    offset: u64,
    /// Its place in the peer's table, if the peer may write to it.
    index: Option<u16>,
    is_due: bool,
}

pub struct Stream {
    host: &'static Host,
    id: Ref<Id>,
    cq: Ref<Cq>,
    qpn: Qpn,
    memory: Arc<dyn Memory>,
    pub own: Hello,
    peer: Option<Hello>,
    send_slots: u32,
    send_bytes: u64,

    /// What is left of the half of the peer's ring that we are filling, and how many we have taken.
    target: Span,
    targets_taken: u64,
    /// Messages that need a credit.
    sent: u16,
    may_send: u16,
    slots_in_use: u32,
    bytes_in_flight: u64,

    /// Positions in the incoming stream: what the program has read, what has arrived, and what the
    /// peer has room for.
    read: u64,
    arrived: u64,
    offered: u64,
    received: u16,
    /// `received` when the peer last got credits.
    credited: u16,

    mappings: Vec<Mapping>,
    /// It goes behind the data, once a slot is free.
    pub last_message: Option<Message>,
    pub has_eof: bool,
    pub is_closed_by_peer: bool,
    /// The errno, once the queue pair has failed.
    pub failure: Option<c_int>,
    pub last_heard: Instant,
}

impl Stream {
    pub fn create(host: &'static Host, id: Ref<Id>, options: &Options) -> Result<Stream> {
        let half = options.receive_bytes / RING_SPANS;
        let ring = MAPPINGS_OFFSET + u64::from(options.mappings) * MAPPING_LEN as u64;
        let len = ring + u64::from(half * RING_SPANS);
        let memory = memory::zeroed(len, &Allowance::new(u64::MAX));
        let region = Region {
            domain: host.domain.id,
            start: TABLE,
            len,
            access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            memory: Arc::clone(&memory),
            invalidatable: false,
        };
        let cap = ibv_qp_cap {
            max_send_wr: options.send_slots + CONTROL_SLOTS,
            max_recv_wr: options.receive_slots + CONTROL_SLOTS,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (entries, channel) = (cap.max_send_wr + cap.max_recv_wr, Some(host.completions));
        let key = host.adapter.with(|driver| driver.register(None, region))?;
        let span = |address, len| Span { address, key, len };
        let mut stream = Stream {
            host,
            id,
            cq: Cq::create(
                host.domain.context,
                entries,
                std::ptr::null_mut(),
                channel,
                0,
            )?,
            qpn: Qpn::default(),
            memory,
            own: Hello {
                order: Order::NATIVE,
                credits: options.receive_slots as u16,
                mappings: options.mappings,
                table: span(TABLE, RING_SPANS),
                ring: span(TABLE + ring, half),
            },
            peer: None,
            send_slots: options.send_slots,
            send_bytes: options.send_bytes.into(),
            target: Span::default(),
            targets_taken: 1,
            sent: 0,
            may_send: 0,
            slots_in_use: 0,
            bytes_in_flight: 0,
            read: 0,
            arrived: 0,
            offered: half.into(),
            received: 0,
            credited: 0,
            mappings: Vec::new(),
            last_message: None,
            has_eof: false,
            is_closed_by_peer: false,
            failure: None,
            last_heard: Instant::now(),
        };
        let mut wanted = ibv_qp_init_attr {
            send_cq: Some(stream.cq),
            recv_cq: Some(stream.cq),
            cap,
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        Id::create_qp(id, None, &mut wanted, (None, None))?;
        stream.qpn = given(id.qpn.get(), "the QP")?;
        (host.adapter)
            .with(|driver| (0..cap.max_recv_wr).try_for_each(|_| stream.post_receive(driver)))?;
        Ok(stream)
    }

    pub fn meet(&mut self, peer: Hello) {
        (self.peer, self.target, self.may_send) = (Some(peer), peer.ring, peer.credits);
    }

    fn post_receive(&self, driver: &mut Driver) -> Result<()> {
        let request = ReceiveRequest {
            id: RECEIVE,
            segments: Segments::new(),
        };
        Ok(driver.endpoint.engine.post_receive(self.qpn, request)?)
    }

    fn post(&mut self, to: Span, bytes: Vec<u8>, message: Option<Message>) {
        let (to, len) = (
            Remote {
                va: to.address,
                rkey: to.key,
            },
            bytes.len() as u64,
        );
        let action = message.map_or(Action::Write(to), |message| {
            Action::WriteWithImmediate(to, message.immediate())
        });
        let request = SendRequest::new(len, action, Data::Inline(bytes));
        let post = |driver: &mut Driver| driver.endpoint.engine.post_send(self.qpn, request);
        if let Err(error) = self.host.adapter.with(post) {
            return self.fail(libc::EIO, error);
        }
        self.slots_in_use += 1;
        self.bytes_in_flight += len;
        let needs_credit = matches!(message, Some(Message::Data(_) | Message::Mapping(_)));
        self.sent = self.sent.wrapping_add(needs_credit.into());
    }

    fn fail(&mut self, errno: c_int, why: impl std::fmt::Display) {
        if self.is_open() {
            explain(format_args!("an rsocket has failed: {why}"));
            self.failure = Some(errno);
        }
    }

    pub fn is_open(&self) -> bool {
        self.failure.is_none() && !self.is_closed_by_peer
    }

    /// Takes the completions, and sends what they have made possible.
    pub fn make_progress(&mut self, will_sleep: bool) {
        let (adapter, cq) = (self.host.adapter, self.cq.id);
        if will_sleep {
            // The CQ is there for as long as the stream.
            let _ = adapter.with(|driver| driver.endpoint.engine.arm_cq(cq, Notify::Any));
        }
        adapter.launched.device.poll(will_sleep, cq, |driver| {
            let mut count = 0;
            while let Some(completion) = driver.endpoint.engine.poll_cq(cq) {
                self.complete(driver, &completion);
                count += 1;
            }
            count
        });
        self.send_control();
    }

    fn complete(&mut self, driver: &mut Driver, completion: &Completion) {
        if completion.id != RECEIVE {
            self.slots_in_use -= 1;
            self.bytes_in_flight -= completion.id;
        }
        if completion.status == Status::Flushed && driver.qp_status(self.qpn).fault.is_none() {
            // The connection manager has ended the connection.
            self.is_closed_by_peer = true;
            return;
        } else if let Some(why) = driver.why_failed(completion) {
            return self.fail(libc::EIO, why);
        }
        self.last_heard = Instant::now();
        if completion.id != RECEIVE {
            return;
        }
        // If the QP has failed meanwhile, a later completion says so.
        let _ = self.post_receive(driver);
        match completion.immediate.and_then(Message::parse) {
            Some(Message::Data(len)) if self.arrived + u64::from(len) > self.offered => {
                self.fail(libc::EPROTO, "the peer sent more than it had room for")
            }
            Some(Message::Data(len)) => {
                self.arrived += u64::from(len);
                self.received = self.received.wrapping_add(1);
            }
            Some(Message::Mapping(_)) => self.received = self.received.wrapping_add(1),
            Some(Message::Credits(limit)) => self.may_send = limit,
            Some(Message::Shutdown) => self.has_eof = true,
            Some(Message::Close) => self.is_closed_by_peer = true,
            None => {}
        }
    }

    fn has_control_slot(&self) -> bool {
        self.is_open() && self.slots_in_use < self.send_slots + CONTROL_SLOTS
    }

    fn has_data_slot(&self) -> bool {
        self.is_open()
            && self.slots_in_use < self.send_slots
            && self.bytes_in_flight < self.send_bytes
            && self.sent != self.may_send
    }

    /// Gives the peer room and credits, and tells it of new mappings and of the stream's end.
    pub fn send_control(&mut self) {
        let Some(peer) = self.peer else { return };
        let in_table = |offset: u64| Span {
            address: peer.table.address.wrapping_add(offset),
            ..peer.table
        };
        let half = u64::from(self.own.ring.len);
        while self.has_control_slot() {
            let is_half_free = self.offered <= self.read + half;
            if !is_half_free && self.received.wrapping_sub(self.credited) < self.own.credits / 2 {
                break;
            }
            self.credited = self.received;
            let credits = Message::Credits(self.received.wrapping_add(self.own.credits));
            let free = Span {
                address: self.own.ring.address + self.offered % (2 * half),
                ..self.own.ring
            };
            let place = in_table(self.offered / half % u64::from(peer.table.len) * SPAN_LEN as u64);
            let bytes = is_half_free.then(|| peer.order.span(free));
            self.offered += half * u64::from(is_half_free);
            self.post(place, bytes.unwrap_or_default(), Some(credits));
        }
        while self.has_data_slot()
            && let Some(mapping) = self.mappings.iter_mut().find(|mapping| mapping.is_due)
            && let Some(index) = mapping.index
        {
            mapping.is_due = false;
            let span = Span {
                address: mapping.mr.c.addr.get().addr() as u64,
                key: mapping.mr.c.rkey,
                len: mapping.mr.c.length.get() as u32,
            };
            let first = u64::from(peer.table.len) * SPAN_LEN as u64;
            let place = in_table(first + u64::from(index) * MAPPING_LEN as u64);
            let bytes = peer.order.mapping(mapping.offset, span);
            self.post(place, bytes, Some(Message::Mapping(index)));
        }
        if self.has_control_slot()
            && let Some(message) = self.last_message.take()
        {
            self.post(Span::default(), Vec::new(), Some(message));
        }
    }

    /// A WRITE of no bytes, which fails if the peer is gone.
    pub fn probe(&mut self) {
        self.last_heard = Instant::now();
        if self.has_control_slot() {
            self.post(Span::default(), Vec::new(), None);
        }
    }

    /// Whether the peer has all that we had for it, or never will.
    pub fn is_flushed(&self) -> bool {
        !self.is_open() || (self.slots_in_use == 0 && self.last_message.is_none())
    }

    /// How many bytes one WRITE may have now. Data does not overtake a mapping, which it may announce.
    fn room(&self) -> usize {
        match self.has_data_slot() && !self.mappings.iter().any(|mapping| mapping.is_due) {
            true => LONGEST_WRITE.min((self.send_bytes - self.bytes_in_flight) as usize),
            false => 0,
        }
    }

    /// The same for the peer's ring.
    pub fn room_in_ring(&mut self) -> usize {
        if self.target.len == 0 {
            let place = self.targets_taken % u64::from(RING_SPANS) * SPAN_LEN as u64;
            let mut bytes = [0; SPAN_LEN];
            self.memory.read(place, &mut bytes);
            self.target = Order::NATIVE.read_span(&bytes);
            // The peer uses this place again only when we have filled that half.
            if self.target.len > 0 && self.memory.write(place, &[0; SPAN_LEN]).is_ok() {
                self.targets_taken += 1;
            }
        }
        self.room().min(self.target.len as usize)
    }

    /// Sends as many of the bytes as there is room for in one WRITE.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        let (len, to) = (self.room_in_ring().min(bytes.len()), self.target);
        if len > 0 {
            self.target.address = to.address.wrapping_add(len as u64);
            self.target.len -= len as u32;
            self.post(to, bytes[..len].into(), Some(Message::Data(len as u32)));
        }
        len
    }

    /// The same, into the buffer that the peer has mapped at `offset`.
    pub fn write_at(&mut self, bytes: &[u8], offset: u64) -> Result<usize> {
        let mapped = (0..u64::from(self.own.mappings)).find_map(|index| {
            let mut entry = [0; MAPPING_LEN];
            (self.memory).read(MAPPINGS_OFFSET + index * MAPPING_LEN as u64, &mut entry);
            let (start, span) = Order::NATIVE.read_mapping(&entry);
            let skipped = u32::try_from(offset.checked_sub(start)?).ok()?;
            (skipped < span.len).then(|| Span {
                address: span.address.wrapping_add(skipped.into()),
                len: span.len - skipped,
                ..span
            })
        });
        let Some(to) = mapped else {
            return invalid(format!(
                "the peer has mapped no buffer at offset {offset:#x}"
            ));
        };
        let len = self.room().min(bytes.len()).min(to.len as usize);
        if len > 0 {
            self.post(to, bytes[..len].into(), None);
        }
        Ok(len)
    }

    pub fn unread(&self) -> usize {
        (self.arrived - self.read) as usize
    }

    /// Copies out what has arrived, from `skip` bytes into it.
    pub fn peek(&self, skip: usize, out: &mut [u8]) -> usize {
        let (ring, ring_len) = (
            self.own.ring.address - TABLE,
            2 * u64::from(self.own.ring.len),
        );
        let len = out.len().min(self.unread().saturating_sub(skip));
        let start = (self.read + skip as u64) % ring_len;
        let (first, wrapped) = out[..len].split_at_mut(len.min((ring_len - start) as usize));
        self.memory.read(ring + start, first);
        self.memory.read(ring, wrapped);
        len
    }

    pub fn consume(&mut self, len: usize) {
        self.read += len as u64;
        self.send_control();
    }

    pub fn map(
        &mut self,
        start: *mut c_void,
        len: usize,
        offset: u64,
        is_shared: bool,
    ) -> Result<()> {
        let room = self.peer.map_or(0, |peer| peer.mappings);
        let is_free = |index: &u16| self.mappings.iter().all(|it| it.index != Some(*index));
        let index = (0..room).find(is_free).filter(|_| is_shared);
        if is_shared && index.is_none() {
            let why = format!("the peer takes {room} mappings; raise its RDMA_IOMAPSIZE");
            return refuse(libc::ENOMEM, why);
        } else if u32::try_from(len).is_err() {
            return invalid("a mapping must be shorter than 4 GiB");
        }
        let access = match is_shared {
            true => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            false => Access::LOCAL_WRITE,
        };
        let mr = Mr::register(
            self.host.domain,
            start,
            len,
            start.addr() as u64,
            access.bits(),
        )?;
        self.mappings.push(Mapping {
            mr,
            offset,
            index,
            is_due: is_shared,
        });
        self.send_control();
        Ok(())
    }

    pub fn unmap(&mut self, start: *mut c_void, len: usize) -> Result<()> {
        let is_it = |it: &Mapping| (it.mr.c.addr.get(), it.mr.c.length.get()) == (start, len);
        let place = self.mappings.iter().position(is_it);
        place.map_or(quietly(libc::EINVAL), |place| {
            self.mappings.remove(place);
            Ok(())
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: only we have the region.
        unsafe { ibv_dereg_mr(self.mr) };
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: only we have them.
        unsafe {
            rdma_destroy_qp(&self.id);
            ibv_destroy_cq(self.cq);
        }
        // No window is bound to it, so this succeeds.
        let _ = (self.host.adapter).with(|driver| driver.deregister(self.own.ring.key));
    }
}
