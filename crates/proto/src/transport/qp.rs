//! A queue pair: a responder and a requester under one state.

use std::time::Duration;

use super::congestion::Congestion;
use super::group::Group;
use super::keys::Accessor;
use super::requester::Requester;
use super::responder::Responder;
use super::schedule::ScheduleEntry;
use super::seam::RequestClass;
use super::{
    Address, Event, Outbox, Path, QpAttributes, QpChange, QpConfig, Route, VerbError, Verdict,
};
use crate::rules::delivery::DELIVERY_CHECKS;
use crate::rules::{self, Facts, QpState, Violation};
use crate::wire::{self, DEFAULT_PKEY, Headers, Operation, Packet, Qpn};

/// What the responder and the requester both read.
#[derive(Debug)]
pub(super) struct Core {
    pub qpn: Qpn,
    pub config: QpConfig,
    pub attributes: QpAttributes,
    pub state: QpState,
    fault: Option<Box<Violation>>,
    /// How the peer's last request came. What goes back takes its traffic class and priority.
    pub last_request: Option<RequestClass>,
    /// To the peer of a connected queue pair.
    pub route: Route,
}

impl Core {
    /// What put the queue pair in the error state.
    pub fn fault(&self) -> Option<Violation> {
        self.fault.as_deref().copied()
    }

    pub fn accessor(&self) -> Accessor {
        Accessor {
            domain: self.config.domain,
            qpn: self.qpn,
        }
    }

    pub fn route_to(&self, address: &Address, qpn: Qpn) -> Route {
        let route = Route::new(
            address,
            qpn,
            wire::source_port(address.flow_label, self.qpn, qpn),
        );
        match self.last_request {
            Some(request) if request.source == address.peer => route.following(request),
            _ => route,
        }
    }

    pub fn set_attributes(&mut self, attributes: QpAttributes) {
        self.route = self.route_to(&attributes.address, attributes.peer_qpn);
        self.attributes = attributes;
    }

    #[cold]
    pub fn follow(&mut self, request: &Path) {
        self.last_request = Some(request.into());
        self.set_attributes(self.attributes);
    }

    pub fn is_reliable(&self) -> bool {
        self.config.transport.is_reliable()
    }

    pub fn is_connected(&self) -> bool {
        self.config.transport.is_connected()
    }
}

/// All that a responder or a requester may touch beside itself.
pub(super) struct Context<'a> {
    pub now: Duration,
    pub qp: &'a Core,
    pub group: &'a mut Group,
}

/// What a turn to send produced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sent {
    Nothing,
    /// An acknowledgement, which congestion control does not hold back.
    Control,
    /// So many packets.
    Data(u32),
}

impl Sent {
    pub fn packets(self) -> u32 {
        match self {
            Sent::Nothing => 0,
            Sent::Control => 1,
            Sent::Data(count) => count,
        }
    }
}

/// In this order, so that an arriving request touches few cache lines.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Qp {
    pub core: Core,
    established: bool,
    /// The last data packet was a READ response, so the next is a request if one waits.
    pub requester_is_next: bool,
    pub entry: ScheduleEntry,
    /// Only once there has been any, since small queue pairs are faster when there are many.
    congestion: Option<Box<Congestion>>,
    pub responder: Responder,
    pub requester: Requester,
}

impl Qp {
    pub fn new(qpn: Qpn, config: QpConfig, attributes: QpAttributes, state: QpState) -> Qp {
        let mut core = Core {
            qpn,
            config,
            attributes,
            state,
            fault: None,
            last_request: None,
            route: Route::new(&attributes.address, attributes.peer_qpn, 0),
        };
        core.set_attributes(attributes);
        Qp {
            core,
            responder: Responder::new(&config, attributes.receive_psn),
            requester: Requester::default(),
            entry: ScheduleEntry::default(),
            congestion: None,
            established: false,
            requester_is_next: false,
        }
    }

    /// A queue pair in RESET.
    pub fn reset(qpn: Qpn, config: QpConfig, group: &Group) -> Qp {
        let attributes = QpAttributes {
            mtu: group.settings.link_mtu,
            ..QpAttributes::default()
        };
        Qp::new(qpn, config, attributes, QpState::Reset)
    }

    pub fn modify(&mut self, change: &QpChange, group: &mut Group) -> Result<(), VerbError> {
        let Core {
            qpn,
            config,
            state: from,
            ..
        } = self.core;
        let to = change.target(&config, from)?;
        let attributes = change.applied_to(&self.core.attributes);
        attributes.validate(config.transport, to)?;
        self.core.set_attributes(attributes);
        if to == QpState::Reset || change.address.is_some() {
            self.requester.close_account(qpn, group);
        }
        match to {
            QpState::Reset => {
                group.keys.change(|keys| keys.unbind_windows_of(qpn));
                *self = Qp {
                    entry: std::mem::take(&mut self.entry),
                    ..Qp::reset(qpn, config, group)
                };
            }
            QpState::Error => {
                self.responder.stop_reading();
                self.fail(None, group);
            }
            QpState::ReadyToReceive => self.responder.expect(attributes.receive_psn),
            QpState::ReadyToSend => {
                (self.core.fault, self.core.attributes.notify_drained) = (None, false);
            }
            _ => {}
        }
        self.core.state = to;
        self.report_if_drained(group);
        Ok(())
    }

    /// Goes to the error state and flushes both queues. A NAK that is due still leaves.
    pub fn fail(&mut self, fault: Option<Violation>, group: &mut Group) {
        let was_in_error =
            std::mem::replace(&mut self.core.state, QpState::Error) == QpState::Error;
        if !was_in_error {
            self.core.fault = fault.map(Box::new);
        }
        self.requester.flush(&self.core, group);
        self.responder.flush(&self.core, group);
        if !was_in_error && matches!(self.core.config.receives, super::ReceiveSource::Shared(_)) {
            group.events.push_back(Event::LastReceive(self.core.qpn));
        }
    }

    /// Completes the sends that are done, and fails if one of them has. Says whether one had.
    fn settle_sends(&mut self, group: &mut Group) -> bool {
        let failure = self.requester.retire(&self.core, group).err();
        match failure {
            Some(fault)
                if self.core.is_reliable() || matches!(fault, Violation::CqOverrun { .. }) =>
            {
                self.fail(failure, group);
            }
            Some(_) => {
                (self.core.state, self.core.fault) = (QpState::SendError, failure.map(Box::new));
                self.requester.flush(&self.core, group);
            }
            None => self.report_if_drained(group),
        }
        failure.is_some()
    }

    fn report_if_drained(&mut self, group: &mut Group) {
        let core = &mut self.core;
        if core.attributes.notify_drained
            && core.state == QpState::SendDrained
            && self.requester.is_drained()
        {
            core.attributes.notify_drained = false;
            group.events.push_back(Event::SendDrained(core.qpn));
        }
    }

    #[inline(always)]
    fn facts(&self, path: &Path) -> Facts {
        let Core {
            config,
            attributes,
            state,
            fault,
            ..
        } = &self.core;
        Facts {
            source: Some(path.source),
            destination: Some(path.destination),
            transport: Some(config.transport),
            state: Some(*state),
            first_fault: fault.as_deref().map(Violation::rule),
            local: Some(attributes.address.local),
            peer: Some(attributes.address.peer),
            pkey: Some(DEFAULT_PKEY),
            qkey: Some(attributes.qkey),
            mtu: Some(attributes.mtu),
            access: Some(attributes.access),
            ..Facts::default()
        }
    }

    pub fn handle_packet(
        &mut self,
        now: Duration,
        path: &Path,
        packet: &Packet<'_>,
        group: &mut Group,
    ) -> Verdict {
        let mut facts = self.facts(path);
        if let Err(violation) = rules::apply(&DELIVERY_CHECKS, packet, &facts) {
            return Verdict::dropped(violation);
        }
        let operation = packet.opcode().operation();
        if operation == Operation::Cnp {
            group.counters.rp_cnp_handled += 1;
            self.congestion().pacer.slow_down(now);
            return Verdict::executed(None);
        }
        let is_as_before = |last: &RequestClass| last.is_that_of(path);
        if !operation.is_response() && !self.core.last_request.as_ref().is_some_and(is_as_before) {
            self.core.follow(path);
        }
        if path.met_congestion() {
            group.counters.np_ecn_marked_roce_packets += 1;
            self.notify_congestion(now, path, packet);
        }
        self.note_arrival(group);
        let mut context = Context {
            now,
            qp: &self.core,
            group,
        };
        if operation.is_response() {
            let verdict = self.requester.handle_response(&mut context, packet);
            return Verdict {
                fatal: self.settle_sends(group),
                ..verdict
            };
        }
        let verdict = (self.responder).handle_request(&mut context, path, packet, &mut facts);
        if verdict.fatal {
            self.fail(verdict.violation, group);
        }
        verdict
    }

    /// The first packet in RTR raises an event.
    #[inline]
    pub fn note_arrival(&mut self, group: &mut Group) {
        if self.core.state == QpState::ReadyToReceive
            && self.core.is_connected()
            && !std::mem::replace(&mut self.established, true)
        {
            group.events.push_back(Event::Established(self.core.qpn));
        }
    }

    fn notify_congestion(&mut self, now: Duration, path: &Path, packet: &Packet<'_>) {
        let sender = packet
            .headers
            .deth
            .map_or(self.core.attributes.peer_qpn, |deth| deth.source_qpn);
        if !path.destination.is_multicast() {
            let back = self
                .core
                .route_to(&Address::new(path.destination, path.source), sender);
            self.congestion().notifier.saw_mark(now, back);
        }
    }

    pub fn force_cnp(&mut self, now: Duration) {
        let route = self.core.route;
        self.congestion().notifier.saw_mark(now, route);
    }

    fn congestion(&mut self) -> &mut Congestion {
        self.congestion.get_or_insert_default()
    }

    /// When the next data packet may leave, if that is not now.
    #[inline]
    fn held_until(&self, now: Duration) -> Option<Duration> {
        self.congestion.as_ref()?.pacer.holds_until(now)
    }

    /// Whether a turn might produce a packet.
    #[inline]
    pub fn may_send(&self) -> bool {
        self.responder.has_responses()
            || self.requester.has_unsent()
            || (self.congestion.as_ref()).is_some_and(|it| it.notifier.due.is_some())
    }

    /// Sends the packet that is due, or up to `most` Middle packets. Responses go before requests,
    /// except that READ responses and requests take turns: a peer that keeps reading must not stop
    /// our own sends.
    pub fn send_next(
        &mut self,
        now: Duration,
        most: u32,
        group: &mut Group,
        outbox: &mut dyn Outbox,
    ) -> Sent {
        if let Some(cnp) = (self.congestion.as_mut()).and_then(|it| it.notifier.due.take()) {
            group.counters.np_cnp_sent += 1;
            outbox.send_headers(&cnp, &Headers::cnp(cnp.dest_qpn));
            return Sent::Control;
        }
        let data_allowed = self.held_until(now).is_none();
        // Pacing and taking turns go packet by packet.
        let is_shared = self.responder.has_responses() && self.requester.has_unsent();
        let is_paced = (self.congestion.as_ref()).is_some_and(|it| it.pacer.is_slowed());
        let most = if is_shared || is_paced { 1 } else { most };
        let mut sent = Sent::Nothing;
        if data_allowed && std::mem::take(&mut self.requester_is_next) {
            sent = self.send_request(now, most, group, outbox);
        }
        if sent == Sent::Nothing && self.responder.has_responses() {
            sent = self.send_response(now, if data_allowed { most } else { 0 }, group, outbox);
            self.requester_is_next |= matches!(sent, Sent::Data(_));
        }
        if sent == Sent::Nothing && data_allowed {
            sent = self.send_request(now, most, group, outbox);
        }
        if let (Sent::Data(_), Some(congestion)) = (sent, &mut self.congestion) {
            congestion.pacer.sent(now);
        }
        sent
    }

    fn send_response(
        &mut self,
        now: Duration,
        most_data: u32,
        group: &mut Group,
        outbox: &mut dyn Outbox,
    ) -> Sent {
        let mut context = Context {
            now,
            qp: &self.core,
            group,
        };
        let sent = self.responder.send_next(&mut context, most_data, outbox);
        sent.unwrap_or_else(|fault| {
            self.fail(Some(fault), group);
            Sent::Control
        })
    }

    fn send_request(
        &mut self,
        now: Duration,
        most: u32,
        group: &mut Group,
        outbox: &mut dyn Outbox,
    ) -> Sent {
        if !self.requester.has_unsent() {
            return Sent::Nothing;
        }
        let mut context = Context {
            now,
            qp: &self.core,
            group,
        };
        let sent = self.requester.send_next(&mut context, most, outbox);
        if self.requester.can_retire() {
            self.settle_sends(group);
        }
        sent
    }

    /// Its wait for room among the packets in flight is over.
    pub fn admit(&mut self, now: Duration, group: &mut Group) {
        self.requester.admit(&mut Context {
            now,
            qp: &self.core,
            group,
        });
    }

    pub fn handle_timeout(&mut self, now: Duration, group: &mut Group) {
        self.requester.handle_timeout(&mut Context {
            now,
            qp: &self.core,
            group,
        });
        self.settle_sends(group);
    }

    #[inline]
    pub fn next_wake(&self, now: Duration) -> Option<Duration> {
        let paced = self.held_until(now).filter(|_| self.may_send());
        match (paced, self.requester.deadline()) {
            (Some(paced), Some(deadline)) => Some(paced.min(deadline)),
            (paced, deadline) => paced.or(deadline),
        }
    }
}
