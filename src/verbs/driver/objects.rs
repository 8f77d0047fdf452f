//! What the driver keeps of queue pairs, queues and regions beside the engine.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::stalls::Stalls;
use softroce_io::{Flag, Node};

use super::{Driver, paths};
use crate::connect::spec::QpSpec;
use crate::endpoint::events;
use crate::endpoint::setup::{Origin, QpPlan, Setup};
use crate::rules::{QpState, Status, Violation};
use crate::transport::{
    CqId, DomainId, Engine, Notify, QpChange, QpConfig, QpStatus, SrqId, XrcDomainId,
};
use crate::verbs::error::{Explain, Result};
use crate::verbs::{Completion, Error, ErrorKind, Event};
use crate::wire::cm::CommId;
use crate::wire::{Qpn, SrqNumber, Transport};

#[derive(Debug, Default)]
pub(super) struct QpRecord {
    /// When it was made or reset: what was dropped before then says nothing of it.
    pub since: Duration,
    pub connection: Option<CommId>,
    pub stalls: Stalls,
    /// The last state that the recording was told of.
    recorded: Option<QpState>,
    pub is_failure_recorded: bool,
    groups: Vec<IpAddr>,
}

#[derive(Debug)]
pub(super) struct CqRecord {
    id: u64,
    capacity: usize,
    flag: Arc<Flag>,
    /// The flag's state, once somebody has asked for its descriptor.
    raised: Option<bool>,
    solicited_only: bool,
    overrun: bool,
    /// When it last gave a completion, or a reason for having none.
    quiet_since: Duration,
}

/// Queue pairs.
impl Driver {
    /// A random QPN or SRQ number of this process.
    fn free_number(&mut self, is_taken: impl Fn(&Engine, u32) -> bool) -> Option<u32> {
        let range = match self.endpoint.network.slot.map(u32::from) {
            Some(slot) => slot << 16..(slot + 1) << 16,
            None => 0x100..Qpn::MAX,
        };
        let mut random = (0..1000).map(|_| self.random.u32(range.clone()));
        random.find(|number| !is_taken(&self.endpoint.engine, *number))
    }

    pub fn create_qp(&mut self, fixed: Option<Qpn>, config: QpConfig) -> Result<Qpn> {
        let is_taken = |engine: &Engine, number| engine.has_qp(Qpn::new(number));
        let qpn = fixed.or_else(|| self.free_number(is_taken).map(Qpn::new));
        let qpn = qpn.ok_or_else(|| Error::new(ErrorKind::InUse, "no QPN is free"))?;
        self.endpoint
            .engine
            .create_qp(qpn, config)
            .map_err(Explain::explain)?;
        let record = QpRecord {
            since: self.now(),
            ..QpRecord::default()
        };
        self.qps.insert(qpn, record);
        Ok(qpn)
    }

    pub fn qp_status(&self, qpn: Qpn) -> QpStatus {
        self.endpoint
            .engine
            .query_qp(qpn)
            .expect("a queue pair lives as long as its handle")
    }

    pub fn modify_qp(&mut self, qpn: Qpn, change: &QpChange) -> Result<()> {
        self.endpoint
            .engine
            .modify_qp(qpn, change)
            .map_err(Explain::explain)?;
        let now = self.now();
        if change.state == Some(QpState::Reset)
            && let Some(record) = self.qps.get_mut(&qpn)
        {
            (record.since, record.stalls) = (now, Stalls::default());
            record.is_failure_recorded = false;
            if let Some(id) = record.connection.take() {
                self.close_exchange(id);
            }
        }
        self.prepare_path(qpn);
        Ok(())
    }

    /// Puts the numbers of a connected queue pair into the recording, unless CM messages show them.
    fn record_state(&mut self, qpn: Qpn, state: QpState) -> Option<()> {
        let (status, record) = (self.qp_status(qpn), self.qps.get_mut(&qpn)?);
        let qp = status.attributes;
        // A recording cannot describe an XRC queue pair.
        let is_due = record.connection.is_none()
            && matches!(status.transport, Transport::Rc | Transport::Uc);
        let step = match (record.recorded, state) {
            (None, QpState::ReadyToReceive | QpState::ReadyToSend)
            | (Some(QpState::ReadyToReceive), QpState::ReadyToSend)
                if is_due =>
            {
                record.recorded = Some(state);
                let spec = QpSpec {
                    peer: Some(qp.address.peer),
                    transport: status.transport,
                    mtu: Some(qp.mtu),
                    send_psn: (state == QpState::ReadyToSend).then_some(qp.send_psn),
                    ..QpSpec::new(qpn, qp.peer_qpn, qp.receive_psn)
                };
                Setup::Qp(QpPlan {
                    local: Some(qp.address.local),
                    ..QpPlan::new(spec, Origin::Verbs)
                })
            }
            (_, QpState::Reset) => record.recorded.take().map(|_| Setup::CloseQp(qpn))?,
            _ => return None,
        };
        self.endpoint.events.push(events::Event::Setup(step));
        None
    }

    /// Follows a change of state. It records the change, and starts the search for a connected
    /// queue pair's next hop, so that its first packet need not wait.
    pub fn prepare_path(&mut self, qpn: Qpn) {
        let status = self.qp_status(qpn);
        if self.endpoint.events.is_on() {
            self.record_state(qpn, status.state);
        }
        let peer = status.attributes.address.peer;
        if matches!(status.state, QpState::ReadyToReceive | QpState::ReadyToSend)
            && !std::mem::replace(&mut self.has_connected, true)
        {
            self.port.with_link(|link| link.expect_traffic());
        }
        if !peer.is_unspecified() && status.state != QpState::Error {
            self.look_for(peer);
        }
    }

    pub fn destroy_qp(&mut self, qpn: Qpn) {
        // Its last ACK may be waiting behind the packets of other queue pairs.
        const ROUNDS: usize = 64;
        for _ in 0..ROUNDS {
            if self.endpoint.wants_to_transmit() && !self.port.is_busy() {
                self.transmit();
            }
        }
        if self.qps.contains_key(&qpn) {
            self.record_state(qpn, QpState::Reset);
        }
        let record = self.qps.remove(&qpn).unwrap_or_default();
        record
            .connection
            .into_iter()
            .for_each(|id| self.close_exchange(id));
        record
            .groups
            .into_iter()
            .for_each(|group| self.leave_group(group));
        self.drops.note_destroyed(qpn);
        let _it_is_there_until_now = self.endpoint.engine.destroy_qp(qpn);
        self.note_activity(self.now());
    }

    pub fn join(&mut self, qpn: Qpn, group: IpAddr) -> Result<()> {
        self.endpoint
            .engine
            .attach_to_group(qpn, group)
            .map_err(Explain::explain)?;
        let groups = &mut self.qps.entry(qpn).or_default().groups;
        if groups.contains(&group) {
            return Ok(());
        }
        let joined = paths::join(&mut self.endpoint.network, &self.port, group);
        match joined {
            Ok(()) => groups.push(group),
            Err(_) => drop(self.endpoint.engine.detach_from_group(qpn, group)),
        }
        joined
    }

    pub fn leave(&mut self, qpn: Qpn, group: IpAddr) -> Result<()> {
        self.endpoint
            .engine
            .detach_from_group(qpn, group)
            .map_err(Explain::explain)?;
        self.qps
            .entry(qpn)
            .or_default()
            .groups
            .retain(|joined| *joined != group);
        self.leave_group(group);
        Ok(())
    }
}

/// Completion queues.
impl Driver {
    pub fn create_cq(&mut self, capacity: usize, flag: Arc<Flag>) -> (u64, CqId) {
        let (id, cq) = (self.next_id(), self.endpoint.engine.create_cq(capacity));
        let record = CqRecord {
            id,
            capacity,
            flag,
            raised: None,
            solicited_only: false,
            overrun: false,
            quiet_since: self.now(),
        };
        self.cqs.insert(cq, record);
        (id, cq)
    }

    pub fn destroy_cq(&mut self, cq: CqId) {
        self.cqs.remove(&cq);
        let _its_queue_pairs_went_first = self.endpoint.engine.destroy_cq(cq);
    }

    /// The clock of timestamps: nanoseconds since 1970, which never go back.
    pub fn clock(&self) -> u64 {
        (self.port.runtime.epoch() + self.now()).as_nanos() as u64
    }

    /// From now on each completion has the time of the turn that made it.
    pub fn stamp_cq(&mut self, cq: CqId) {
        self.stamped_cqs.push(cq);
    }

    #[inline(never)]
    pub(super) fn stamp_completions(&mut self) {
        let (clock, engine) = (self.clock(), &self.endpoint.engine);
        // It also forgets those that were destroyed.
        self.stamped_cqs
            .retain(|cq| engine.cq(*cq).map(|cq| cq.stamp(clock)).is_some());
    }

    /// Whether a waiter should wake. If not, the engine is asked to say when; and the flag follows.
    pub fn is_cq_ready(&mut self, cq: CqId) -> bool {
        let Some(record) = self.cqs.get_mut(&cq) else {
            return false;
        };
        let wakes = |entry: &crate::transport::Completion| {
            !record.solicited_only || entry.solicited || entry.status != Status::Success
        };
        let is_ready = record.overrun || self.endpoint.engine.cq_holds(cq, wakes);
        if !is_ready {
            let notify = if record.solicited_only {
                Notify::Solicited
            } else {
                Notify::Any
            };
            let _it_is_there = self.endpoint.engine.arm_cq(cq, notify);
        }
        if record.raised == Some(!is_ready) {
            record.raised = Some(is_ready);
            record.flag.set(is_ready);
        }
        is_ready
    }

    fn change_cq(&mut self, cq: CqId, change: impl FnOnce(&mut CqRecord)) {
        self.cqs.entry(cq).and_modify(change);
        self.has_news |= self.is_cq_ready(cq);
    }

    pub fn watch_cq(&mut self, cq: CqId) {
        self.change_cq(cq, |record| record.raised = Some(false));
    }

    pub fn set_solicited_only(&mut self, cq: CqId, solicited_only: bool) {
        self.change_cq(cq, |record| record.solicited_only = solicited_only);
    }

    pub(super) fn note_overrun(&mut self, cq: CqId) -> Option<Event> {
        self.change_cq(cq, |record| record.overrun = true);
        self.cqs
            .get(&cq)
            .map(|record| Event::CqOverrun { cq: record.id })
    }

    /// Returns since when the queue has been quiet.
    pub fn end_quiet(&mut self, cq: CqId) -> Duration {
        let now = self.now();
        let record = self.cqs.get_mut(&cq);
        record.map_or(now, |record| {
            std::mem::replace(&mut record.quiet_since, now)
        })
    }

    pub fn take_completions(
        &mut self,
        cq: CqId,
        max: usize,
        mut take: impl FnMut(Completion),
    ) -> Result<()> {
        let mut count = 0;
        while count < max
            && let Some(completion) = self.endpoint.engine.poll_cq(cq)
        {
            take(Completion::new(&completion, self.why_failed(&completion)));
            count += 1;
        }
        if count > 0 {
            self.end_quiet(cq);
        }
        match self.cqs.get(&cq) {
            Some(&CqRecord {
                overrun: true,
                capacity,
                ..
            }) if count == 0 && max > 0 => {
                return Err(Error::of_violation(Violation::CqOverrun { capacity }));
            }
            Some(record) if count > 0 && record.raised.is_some() => drop(self.is_cq_ready(cq)),
            _ => {}
        }
        Ok(())
    }
}

/// Shared receive queues.
impl Driver {
    /// With an XRC domain and a completion queue, it also gets a number.
    pub fn create_srq(
        &mut self,
        domain: DomainId,
        depth: usize,
        xrc: Option<(XrcDomainId, CqId)>,
    ) -> Result<(SrqId, Option<SrqNumber>)> {
        let Some((xrc_domain, cq)) = xrc else {
            return Ok((self.endpoint.engine.create_srq(domain, depth), None));
        };
        let is_taken = |engine: &Engine, number| engine.has_srq_number(SrqNumber::new(number));
        let number = self.free_number(is_taken).map(SrqNumber::new);
        let number = number.ok_or_else(|| Error::new(ErrorKind::InUse, "no SRQ number is free"))?;
        let srq = (self.endpoint.engine).create_xrc_srq((xrc_domain, number), domain, cq, depth);
        Ok((srq.map_err(Explain::explain)?, Some(number)))
    }

    /// Gives it the ID by which events name it.
    pub fn name_srq(&mut self, srq: SrqId) -> u64 {
        let id = self.next_id();
        self.srqs.insert(srq, id);
        id
    }

    pub fn destroy_srq(&mut self, srq: SrqId) {
        self.srqs.remove(&srq);
        let _its_queue_pairs_went_first = self.endpoint.engine.destroy_srq(srq);
        self.note_activity(self.now());
    }
}
