//! The engine's control path: making and changing its objects, and posting work.
//!
//! The caller picks QPNs and keys, since a responder must respond to the numbers it is given.

use std::net::IpAddr;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::group::AttachedCq;
use super::qp::Qp;
use super::receive_queue::{ReceiveQueue, SharedReceiveQueue};
use super::{
    Completion, CompletionQueue, CqId, DomainId, Engine, Notify, QpAttributes, QpChange, QpConfig,
    ReceiveRequest, ReceiveSource, Region, SendRequest, Spares, SrqId, VerbError, WindowKind,
    WorkKind,
};
use crate::rules::{QpState, Violation};
use crate::wire::{Psn, Qpn, Transport};

/// A queue pair as it is now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpStatus {
    pub transport: Transport,
    pub state: QpState,
    pub attributes: QpAttributes,
    /// What put it in the error state.
    #[serde(skip)]
    pub fault: Option<Violation>,
    pub expected_psn: Psn,
    /// How many messages it has completed, in 24 bits.
    pub msn: u32,
    /// Whether any packet of the peer's has been executed.
    pub has_executed: bool,
    /// The PSN of the oldest packet that is not acknowledged.
    pub oldest_psn: Psn,
    /// The PSN of the next packet that was never sent.
    pub next_psn: Psn,
    /// Posted sends that have not completed.
    pub sends_pending: usize,
    /// It is in SQD, and a send that had begun is not over.
    pub is_draining: bool,
}

/// Queue pairs.
impl Engine {
    fn qp_mut(&mut self, qpn: Qpn) -> Result<&mut Qp, VerbError> {
        self.qps
            .get_mut(&qpn)
            .map(Box::as_mut)
            .ok_or(VerbError::NoSuchQp(qpn))
    }

    pub fn has_qp(&self, qpn: Qpn) -> bool {
        self.qps.contains_key(&qpn)
    }

    /// Makes a queue pair in RESET.
    pub fn create_qp(&mut self, qpn: Qpn, config: QpConfig) -> Result<(), VerbError> {
        self.insert_qp(Qp::reset(qpn, config, &self.group))
    }

    /// Makes a queue pair that is in RTS at once.
    pub fn open_qp(
        &mut self,
        qpn: Qpn,
        config: QpConfig,
        attributes: QpAttributes,
    ) -> Result<(), VerbError> {
        attributes.validate(config.transport, QpState::ReadyToSend)?;
        if config.transport.is_connected() {
            attributes.check_fits(self.group.settings.link_mtu)?;
        }
        self.insert_qp(Qp::new(qpn, config, attributes, QpState::ReadyToSend))
    }

    pub(super) fn insert_qp(&mut self, qp: Qp) -> Result<(), VerbError> {
        let (qpn, config) = (qp.core.qpn, qp.core.config);
        if self.has_qp(qpn) {
            return Err(VerbError::QpnTaken(qpn));
        }
        for cq in [config.send_cq, config.receive_cq].into_iter().flatten() {
            self.cq_mut(cq)?;
        }
        if let ReceiveSource::Shared(srq) = config.receives {
            self.srq_mut(srq)?;
        }
        self.count_users(&config, 1);
        self.qps.insert(qpn, Box::new(qp));
        Ok(())
    }

    fn count_users(&mut self, config: &QpConfig, change: isize) {
        for cq in [config.send_cq, config.receive_cq].into_iter().flatten() {
            self.group
                .cqs
                .entry(cq)
                .and_modify(|cq| cq.users = cq.users.wrapping_add_signed(change));
        }
        if let ReceiveSource::Shared(srq) = config.receives {
            self.group
                .srqs
                .entry(srq)
                .and_modify(|srq| srq.users = srq.users.wrapping_add_signed(change));
        }
    }

    /// Posted work is forgotten, not flushed.
    pub fn destroy_qp(&mut self, qpn: Qpn) -> Result<(), VerbError> {
        let mut qp = self.qps.remove(&qpn).ok_or(VerbError::NoSuchQp(qpn))?;
        qp.requester.close_account(qpn, &mut self.group);
        self.count_users(&qp.core.config, -1);
        self.schedule.cancel(qpn, &qp.entry);
        self.group.xrc.end_loans(qpn);
        self.group.keys.change(|keys| keys.unbind_windows_of(qpn));
        self.multicast.retain(|_, members| {
            members.retain(|member| *member != qpn);
            !members.is_empty()
        });
        Ok(())
    }

    pub fn modify_qp(&mut self, qpn: Qpn, change: &QpChange) -> Result<(), VerbError> {
        let qp = self.qps.get_mut(&qpn).ok_or(VerbError::NoSuchQp(qpn))?;
        qp.modify(change, &mut self.group)?;
        if matches!(qp.core.state, QpState::Reset | QpState::Error) {
            self.group.xrc.end_loans(qpn);
        }
        if qp.may_send() {
            self.schedule.mark_ready(qpn, &mut qp.entry);
        }
        Ok(())
    }

    pub fn query_qp(&self, qpn: Qpn) -> Option<QpStatus> {
        let qp = self.qps.get(&qpn)?;
        Some(QpStatus {
            transport: qp.core.config.transport,
            state: qp.core.state,
            attributes: qp.core.attributes,
            fault: qp.core.fault(),
            expected_psn: qp.responder.expected_psn(),
            msn: qp.responder.msn(),
            has_executed: qp.responder.has_executed,
            oldest_psn: qp.requester.oldest_psn(&qp.core),
            next_psn: qp.requester.next_psn(&qp.core),
            sends_pending: qp.requester.pending(),
            is_draining: qp.core.state == QpState::SendDrained && !qp.requester.is_drained(),
        })
    }

    /// Gives up on what was lost: the responder forgets any open message and expects `psn`.
    pub fn resynchronise(&mut self, qpn: Qpn, psn: Psn) -> Result<(), VerbError> {
        self.qp_mut(qpn).map(|qp| qp.responder.expect(psn))
    }

    /// For a peer whose path MTU shows only in its packets. Sends that are posted were cut to the old one.
    pub fn set_path_mtu(&mut self, qpn: Qpn, mtu: crate::wire::Mtu) -> Result<(), VerbError> {
        let qp = self.qp_mut(qpn)?;
        if qp.requester.pending() > 0 {
            return Err(VerbError::InUse("sends are posted"));
        }
        qp.core.attributes.mtu = mtu;
        Ok(())
    }

    pub fn post_send(&mut self, qpn: Qpn, request: SendRequest) -> Result<(), VerbError> {
        self.post_sends(qpn, std::iter::once(request))
    }

    /// Posts all of them, or none.
    pub fn post_sends(
        &mut self,
        qpn: Qpn,
        requests: impl Iterator<Item = SendRequest>,
    ) -> Result<(), VerbError> {
        let qp = self.qps.get_mut(&qpn).ok_or(VerbError::NoSuchQp(qpn))?;
        qp.requester
            .post_all(&qp.core, &self.group.settings, requests)?;
        qp.requester_is_next |= self.group.settings.posts_go_first;
        match qp.core.state {
            QpState::Error | QpState::SendError => qp.requester.flush(&qp.core, &mut self.group),
            _ => self.schedule.mark_ready(qpn, &mut qp.entry),
        }
        Ok(())
    }

    pub fn spares(&mut self) -> &mut Spares {
        &mut self.group.spares
    }

    pub fn post_receive(&mut self, qpn: Qpn, request: ReceiveRequest) -> Result<(), VerbError> {
        self.post_receives(qpn, request, 1)
    }

    /// Posts the same receive `times` times, in one place of the queue.
    pub fn post_receives(
        &mut self,
        qpn: Qpn,
        request: ReceiveRequest,
        times: u64,
    ) -> Result<(), VerbError> {
        let qp = self.qps.get_mut(&qpn).ok_or(VerbError::NoSuchQp(qpn))?;
        let state = qp.core.state;
        if qp.core.config.transport == Transport::Xrc {
            return Err(VerbError::XrcReceives);
        }
        if state == QpState::Reset {
            return Err(VerbError::CannotPost {
                what: "a receive",
                state,
                needed: QpState::Init,
            });
        }
        qp.responder.post(request, times)?;
        if state == QpState::Error {
            qp.responder.flush(&qp.core, &mut self.group);
        }
        Ok(())
    }

    pub fn attach_to_group(&mut self, qpn: Qpn, group: IpAddr) -> Result<(), VerbError> {
        if self.qp_mut(qpn)?.core.is_connected() {
            return Err(VerbError::NotDatagram);
        }
        if !group.is_multicast() {
            return Err(VerbError::NotAGroup(group));
        }
        let members = self.multicast.entry(group).or_default();
        if !members.contains(&qpn) {
            members.push(qpn);
        }
        Ok(())
    }

    pub fn detach_from_group(&mut self, qpn: Qpn, group: IpAddr) -> Result<(), VerbError> {
        let members = self
            .multicast
            .get_mut(&group)
            .filter(|members| members.contains(&qpn));
        let members = members.ok_or(VerbError::NotAMember(group))?;
        members.retain(|member| *member != qpn);
        if members.is_empty() {
            self.multicast.remove(&group);
        }
        Ok(())
    }
}

/// Regions and windows.
impl Engine {
    pub fn has_key(&self, key: u32) -> bool {
        self.group.keys.read().is_taken(key)
    }

    pub fn register(&mut self, key: u32, region: Region) -> Result<(), VerbError> {
        self.group.keys.change(|keys| keys.register(key, region))
    }

    /// The memory is not touched again, even by a message that is under way.
    pub fn deregister(&mut self, key: u32) -> Result<Region, VerbError> {
        self.group.keys.change(|keys| keys.deregister(key))
    }

    /// The window takes all 256 keys that differ from `key` in the low byte.
    pub fn allocate_window(
        &mut self,
        key: u32,
        domain: DomainId,
        kind: WindowKind,
    ) -> Result<(), VerbError> {
        self.group
            .keys
            .change(|keys| keys.allocate_window(key, domain, kind))
    }

    pub fn free_window(&mut self, key: u32) -> Result<(), VerbError> {
        self.group.keys.change(|keys| keys.free_window(key))
    }
}

/// Completion queues and shared receive queues.
impl Engine {
    pub(super) fn cq_mut(&mut self, cq: CqId) -> Result<&mut AttachedCq, VerbError> {
        self.group
            .cqs
            .get_mut(&cq)
            .ok_or(VerbError::NoSuchQueue("completion queue"))
    }

    pub(super) fn srq_mut(&mut self, srq: SrqId) -> Result<&mut SharedReceiveQueue, VerbError> {
        self.group
            .srqs
            .get_mut(&srq)
            .ok_or(VerbError::NoSuchQueue("shared receive queue"))
    }

    fn next_queue_number(&self) -> u32 {
        (self.queues_made.fetch_add(1, Ordering::Relaxed)).wrapping_add(1)
    }

    pub fn create_cq(&mut self, capacity: usize) -> CqId {
        self.attach_cq(CompletionQueue::new(
            CqId(self.next_queue_number()),
            capacity,
        ))
    }

    /// The queue itself. A clone of it serves another thread, or another group of this device.
    pub fn cq(&self, cq: CqId) -> Option<&CompletionQueue> {
        self.group.cqs.get(&cq).map(|cq| &cq.queue)
    }

    /// Lets this group's queue pairs complete into a queue of another group of this device.
    pub fn attach_cq(&mut self, queue: CompletionQueue) -> CqId {
        let id = queue.id();
        (self.group.cqs.entry(id)).or_insert(AttachedCq { queue, users: 0 });
        id
    }

    /// The queue lives on in any other group that has it.
    pub fn destroy_cq(&mut self, cq: CqId) -> Result<(), VerbError> {
        if self.cq_mut(cq)?.users > 0 {
            return Err(VerbError::InUse("a QP or an SRQ completes into the queue"));
        }
        self.group.cqs.remove(&cq);
        Ok(())
    }

    pub fn resize_cq(&mut self, cq: CqId, capacity: usize) -> Result<(), VerbError> {
        self.cq_mut(cq)?.queue.resize(capacity)
    }

    /// For a queue that only this group fills. See [`CompletionQueue::poll`] for others.
    pub fn poll_cq(&mut self, cq: CqId) -> Option<Completion> {
        let completion = self.cq(cq)?.poll()?;
        self.free_slots(&completion);
        Some(completion)
    }

    /// Frees the slots of its work queue that a completion kept until it was polled.
    pub fn free_slots(&mut self, completion: &Completion) {
        let count = completion.slots as usize;
        if let Some(srq) = completion.srq {
            if let Some(srq) = self.group.srqs.get_mut(&srq) {
                srq.queue.free_slots(count);
            }
        } else if count > 0
            && let Some(qp) = self.qps.get_mut(&completion.qpn)
        {
            match completion.kind {
                WorkKind::Receive | WorkKind::ReceiveWrite => qp.responder.free_slots(count),
                _ => qp.requester.free_slots(count),
            }
        }
    }

    /// Takes a queue pair's completions out of its queues, which frees their slots.
    pub fn forget_completions(&mut self, qpn: Qpn) {
        let cqs = self
            .qps
            .get(&qpn)
            .map(|qp| [qp.core.config.send_cq, qp.core.config.receive_cq]);
        for cq in cqs.into_iter().flatten().flatten() {
            let removed = self.cq(cq).map(|cq| cq.remove(|it| it.qpn == qpn));
            for completion in removed.into_iter().flatten() {
                self.free_slots(&completion);
            }
        }
    }

    /// Asks for one event at the next such completion.
    pub fn arm_cq(&mut self, cq: CqId, notify: Notify) -> Result<(), VerbError> {
        self.cq_mut(cq).map(|cq| cq.queue.arm(notify))
    }

    pub fn create_srq(&mut self, domain: DomainId, depth: usize) -> SrqId {
        let srq = SrqId(self.next_queue_number());
        self.group.srqs.insert(
            srq,
            SharedReceiveQueue {
                domain,
                queue: ReceiveQueue::new(depth),
                limit: 0,
                users: 0,
                number: None,
            },
        );
        srq
    }

    pub fn destroy_srq(&mut self, srq: SrqId) -> Result<(), VerbError> {
        if self.srq_mut(srq)?.users > 0 {
            return Err(VerbError::InUse("a QP receives from the queue"));
        }
        if let Some(number) = self.group.srqs.remove(&srq).and_then(|srq| srq.number) {
            self.forget_xrc_srq(number);
        }
        Ok(())
    }

    pub fn resize_srq(&mut self, srq: SrqId, depth: usize) -> Result<(), VerbError> {
        let queue = &mut self.srq_mut(srq)?.queue;
        queue.capacity = VerbError::unless_holding(queue.iter().count(), depth)?;
        Ok(())
    }

    pub fn post_shared_receive(
        &mut self,
        srq: SrqId,
        request: ReceiveRequest,
    ) -> Result<(), VerbError> {
        self.srq_mut(srq)?.queue.post(request, 1)
    }

    /// Asks for one event when fewer than `limit` receives are left.
    pub fn arm_srq(&mut self, srq: SrqId, limit: u32) -> Result<(), VerbError> {
        let srq = self.srq_mut(srq)?;
        if limit as usize > srq.queue.capacity {
            return Err(VerbError::TooLarge {
                name: "the limit",
                max: srq.queue.capacity as u32,
                actual: limit,
            });
        }
        srq.limit = limit;
        Ok(())
    }
}
