//! Keeps flows and connections in step: which belongs to which, and when each ends.

mod declared;
mod pairing;
mod placement;
mod pruning;
mod routine;
mod traffic;

use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

pub use traffic::Arrived;

use super::connection::compatible;
use super::findings::{Findings, Limit};
use super::flows::{Conditions, FlowId, Flows, MAX_FLOWS};
use super::judge::Judge;
use super::memory::Memory;
use super::pauses::Pauses;
use super::registry::Registry;
use super::stream::Silence;
use super::unknowns::{Lacking, Unknowns};
use super::{Connection, ConnectionId, Origin, Path, Place, Subject};
use crate::connect::spec::{Declared, SenderSpec};
use crate::wire::{Qpn, Transport};

#[derive(Debug)]
pub struct Tracker {
    pub flows: Flows,
    pub registry: Registry,
    declared: FxHashMap<Qpn, ConnectionId>,
    memory: Memory,
    /// The senders that have shown that they can compute an ICRC.
    able: FxHashSet<Path>,
    /// How many connections have been announced.
    epoch: u64,
    pub last_gap: Option<u64>,
    /// The observer is the receiver.
    pub is_first_hand: bool,
    pub pauses: Pauses,
    /// The settings of every sender, if they are stated.
    pub sender: Option<SenderSpec>,
    /// How long a flow may have been quiet when it ends.
    allowed_silence: Duration,
    /// Of the flows that are over.
    lacking: Lacking,
    pruning: pruning::Pruning,
}

impl Tracker {
    pub fn new(declared: &Declared) -> Tracker {
        let mut registry = Registry::default();
        let qps = declared.qps.iter();
        Tracker {
            declared: qps
                .map(|qp| (qp.qpn, registry.add(qp.into(), true)))
                .collect(),
            flows: Flows::default(),
            registry,
            memory: Memory::new(declared),
            able: FxHashSet::default(),
            epoch: 0,
            last_gap: None,
            is_first_hand: false,
            pauses: Pauses::default(),
            sender: declared.bench.sender,
            allowed_silence: Silence::BEFORE_A_CLOSE,
            lacking: Lacking::default(),
            pruning: Default::default(),
        }
    }

    #[inline]
    pub fn conditions(&self, now: Place) -> Conditions {
        Conditions {
            last_gap: self.last_gap,
            depth: self.flows.depth(),
            is_first_hand: self.is_first_hand,
            silence: Silence {
                until: now.time,
                allowed: self.allowed_silence,
            },
        }
    }

    /// Judges the flows that have been quiet for long, while the observer goes on listening.
    pub fn judge_silences(&mut self, judge: &mut Judge<'_>) {
        let mut conditions = self.conditions(judge.place);
        conditions.silence.allowed = Silence::WHILE_LISTENING;
        let unfinished = self
            .flows
            .iter_mut()
            .filter(|flow| flow.stream.is_unfinished());
        unfinished.for_each(|flow| flow.judge_silence(conditions, &self.pauses, judge));
    }

    pub fn is_able(&self, path: Path) -> bool {
        self.able.contains(&path)
    }

    /// The flow has its first good ICRC. What corrupt packets before it seemed to hold is forgotten.
    pub fn note_able(&mut self, id: FlowId, judge: &mut Judge<'_>) {
        if self.able.len() < MAX_FLOWS {
            self.able.insert(judge.subject.path);
        }
        if let Some(flow) = self
            .flows
            .get_mut(id)
            .filter(|flow| flow.integrity.corruption().is_some())
        {
            flow.refresh(true, judge.findings);
            flow.stream = Default::default();
            flow.transport = flow.params.connection.transport;
        }
    }

    #[inline]
    pub fn flow_of(&mut self, subject: &Subject, judge: &mut Judge<'_>) -> FlowId {
        self.flows
            .find(subject)
            .unwrap_or_else(|| self.open_flow(judge))
    }

    #[cold]
    fn open_flow(&mut self, judge: &mut Judge<'_>) -> FlowId {
        if self.flows.len() >= MAX_FLOWS {
            self.retire_quietest(judge);
        }
        self.pruning.note_opened(&mut self.flows, judge.place);
        let id = self.flows.open(judge.subject, judge.place);
        if let Some((flow, sender)) = self.flows.get_mut(id).zip(self.sender) {
            flow.sender = sender;
        }
        id
    }

    fn retire_quietest(&mut self, judge: &mut Judge<'_>) {
        let mut flows: Vec<_> = self
            .flows
            .iter()
            .map(|flow| (flow.last.frame, flow.id))
            .collect();
        flows.sort_unstable_by_key(|(frame, _)| *frame);
        for (_, id) in flows.into_iter().take(MAX_FLOWS / 4) {
            self.retire(id, judge);
        }
        judge.findings.reach(Limit::Flows, judge.place);
    }

    /// Judges what the flow left open, and takes it out of its connection.
    fn detach(&mut self, id: FlowId, judge: &mut Judge<'_>) {
        let conditions = self.conditions(judge.place);
        let Some(flow) = self.flows.get_mut(id) else {
            return;
        };
        let next_psn = flow.stream.next_psn(flow.mtu());
        flow.unknowns.set(Unknowns::PAIRING, flow.stream.has_rival);
        flow.unknowns
            .set(Unknowns::END, flow.stream.is_within_message());
        self.lacking.add(
            std::mem::take(&mut flow.unknowns),
            flow.stream.was_answered(),
        );
        if let Some(end_id) = flow.end_id.filter(|_| flow.stream.is_ambiguous()) {
            (self.registry).show(end_id.connection, |shown| shown.is_ambiguous = true);
        }
        flow.settle(conditions, &self.pauses, judge);
        (flow.stray, flow.partner, flow.transport) = (None, None, None);
        (flow.mtu_sent, flow.mtu_answered, flow.receives_taken) = (None, None, 0);
        let Some((end_id, entry)) = flow
            .end_id
            .take()
            .and_then(|end_id| Some((end_id, self.registry.get_mut(end_id.connection)?)))
        else {
            return;
        };
        entry.strays.retain(|stray| *stray != id);
        if entry.flows[end_id.end].take_if(|own| *own == id).is_some() {
            entry.shown.next_psn[end_id.end] = next_psn;
        }
    }

    fn retire(&mut self, id: FlowId, judge: &mut Judge<'_>) {
        self.detach(id, judge);
        if let Some(mut flow) = self.flows.remove(id) {
            flow.refresh(self.is_able(flow.subject.path), judge.findings);
        }
    }

    pub fn retire_all_of(&mut self, id: ConnectionId, judge: &mut Judge<'_>) {
        let flows = self.registry.get(id).map(|entry| entry.all_flows());
        for flow in flows.unwrap_or_default() {
            self.retire(flow, judge);
        }
    }

    fn register(
        &mut self,
        connection: Connection,
        stated: bool,
        judge: &mut Judge<'_>,
    ) -> ConnectionId {
        if self.registry.make_room() {
            judge.findings.reach(Limit::Connections, judge.place);
        }
        self.registry.add(connection, stated)
    }

    pub fn learn(
        &mut self,
        connection: Connection,
        stated: bool,
        judge: &mut Judge<'_>,
    ) -> ConnectionId {
        self.make_way(None, &connection, judge);
        self.epoch += 1;
        self.register(connection, stated, judge)
    }

    pub fn amend(&mut self, id: ConnectionId, connection: Connection, judge: &mut Judge<'_>) {
        self.make_way(Some(id), &connection, judge);
        // A sniffer may store a first request before the record that gives the right QPN.
        let flows = self.registry.get(id).map_or([None; 2], |entry| entry.flows);
        for (flow, receiver) in flows.into_iter().zip(connection.ends.iter().rev()) {
            let flow = flow.and_then(|flow| self.flows.get(flow));
            if let Some(flow) = flow.filter(|flow| !compatible(flow.subject.qpn, receiver.qpn)) {
                self.retire(flow.id, judge);
            }
        }
        self.registry.replace(id, connection);
        self.renew_params(id);
    }

    /// Ends whatever else has the queue pairs of a new connection.
    fn make_way(
        &mut self,
        own: Option<ConnectionId>,
        connection: &Connection,
        judge: &mut Judge<'_>,
    ) {
        self.take_over_declared(connection);
        for (receiver, sender) in
            [(0, 1), (1, 0)].map(|(a, b)| (&connection.ends[a], &connection.ends[b]))
        {
            let Some((address, qpn)) = receiver.address.zip(receiver.qpn) else {
                continue;
            };
            let holders = self.registry.with_qpn(qpn).filter(|(end_id, entry)| {
                let end = &entry.connection.ends[end_id.end];
                // A sniffer may store a first request before the end of its handshake.
                let is_early = entry.connection.origin == Origin::Inferred
                    && entry.connection.ends[1 - end_id.end].address == sender.address
                    && entry.flows[end_id.end].is_none();
                Some(end_id.connection) != own
                    && (end.address == Some(address) || is_early)
                    && entry.connection.origin != Origin::Declared
            });
            // A datagram queue pair serves many peers at once.
            let is_shared = connection.transport == Some(Transport::Ud);
            let holders: Vec<_> = holders
                .filter(|_| !is_shared)
                .map(|(end_id, _)| end_id.connection)
                .collect();
            for id in holders {
                self.retire_all_of(id, judge);
                self.registry.supersede(id);
                self.close(id, judge);
            }
            let path = Path {
                source: sender.address,
                destination: Some(address),
            };
            let subject = Subject {
                path,
                qpn: Some(qpn),
            };
            let flow = self.flows.find(&subject).and_then(|id| self.flows.get(id));
            if let Some(flow) = flow
                .filter(|flow| own.is_none() || flow.end_id.map(|end_id| end_id.connection) != own)
            {
                self.retire(flow.id, judge);
            }
        }
    }

    pub fn close(&mut self, id: ConnectionId, judge: &mut Judge<'_>) {
        let conditions = self.conditions(judge.place);
        for flow in self
            .registry
            .get(id)
            .map(|entry| entry.all_flows())
            .unwrap_or_default()
        {
            if let Some(flow) = self.flows.get_mut(flow) {
                flow.judge_silence(conditions, &self.pauses, judge);
                flow.is_closed = true;
            }
        }
        if let Some(forgotten) = self.registry.close(id, judge.place.frame) {
            self.retire_all_of(forgotten, judge);
            self.registry.remove(forgotten);
        }
    }

    pub fn settle_all(&mut self, judge: &mut Judge<'_>) {
        self.allowed_silence = Silence::AT_THE_END;
        let mut flows: Vec<_> = self
            .flows
            .iter()
            .map(|flow| (flow.first.frame, flow.id))
            .collect();
        flows.sort_unstable_by_key(|(frame, _)| *frame);
        for (_, id) in flows {
            self.retire(id, judge);
        }
    }

    /// Brings the findings up to date, and says what could not be checked.
    pub fn refresh(&mut self, findings: &mut Findings) -> Lacking {
        let mut lacking = self.lacking;
        for flow in self.flows.iter_mut() {
            lacking.add(flow.unknowns, flow.stream.was_answered());
            if !flow.findings.is_empty() {
                flow.refresh(self.able.contains(&flow.subject.path), findings);
            }
        }
        lacking
    }
}
