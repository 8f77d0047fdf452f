//! Takes one packet to the flow, and the stream of requests, that it bears on.

use super::Tracker;
use crate::diagnose::Origin;
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::flows::FlowId;
use crate::diagnose::history::mtu_shown_by;
use crate::diagnose::judge::Judge;
use crate::diagnose::marks::Field;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::stream::{Break, Seal, Sent, Stream};
use crate::rules::request::{pad_right, payload_fits_opcode};
use crate::rules::response::syndrome_fits;
use crate::rules::{Check, Facts, Rule, Severity, Violation};
use crate::wire::{Mtu, Operation, Packet, Qpn, Transport};

/// A packet whose frame has been judged.
#[derive(Clone, Copy, Debug)]
pub struct Arrived<'a> {
    pub flow: FlowId,
    pub packet: &'a Packet<'a>,
    /// `None` without an IP header.
    pub ip_id: Option<u16>,
    pub seal: Option<Seal>,
    /// Differs between the copies of a packet that were captured before and after a router.
    pub vantage: u16,
    /// Its bytes are as the sender made them, as far as anyone can tell.
    pub is_sound: bool,
}

impl Arrived<'_> {
    fn shown_mtu(&self) -> Option<Mtu> {
        mtu_shown_by(self.packet).filter(|_| self.is_sound)
    }
}

impl Tracker {
    /// Returns whether it is a request that was not seen before.
    pub fn follow(&mut self, arrived: &Arrived<'_>, judge: &mut Judge<'_>) -> Option<bool> {
        let (id, packet) = (arrived.flow, arrived.packet);
        let opcode = packet.opcode();
        let flow = self.flows.get_mut(id)?;
        if opcode.operation() == Operation::Cnp {
            let claim = || Claim::new(Tally::Of("CNP"), "asked a sender to slow down");
            judge.mention(Rule::CnpSent, None, claim);
            return Some(false);
        }
        if packet.headers.bth.dest_qpn == Qpn::MANAGEMENT
            && opcode.transport() == Some(Transport::Ud)
        {
            if flow.transport.is_none() {
                (flow.params, flow.transport) = (Parameters::management(), Some(Transport::Ud));
            }
        } else if flow.end_id.is_none() && !self.is_foreign(packet) {
            self.place(id, packet, judge);
        }
        let flow = self.flows.get_mut(id)?;
        if opcode.transport().is_none() && !(flow.params.stated && flow.stray.is_none()) {
            let text = || {
                format!(
                    "had {} opcodes; only their frames and ICRCs are checked",
                    opcode.family()
                )
            };
            judge.mention(Rule::TransportNotAnalysed, Some(Field::OPCODE), || {
                Claim::new(Tally::Of("packet"), text())
            });
            return Some(false);
        }
        match opcode.operation().is_response() {
            true => self.follow_response(arrived, judge).map(|()| false),
            false => self.follow_request(arrived, judge),
        }
    }

    /// Of a transport that is not spoken here, and not to a queue pair that the user stated.
    fn is_foreign(&self, packet: &Packet<'_>) -> bool {
        let mut holders = self.registry.with_qpn(packet.headers.bth.dest_qpn);
        packet.opcode().transport().is_none() && !holders.any(|(_, entry)| entry.stated)
    }

    #[inline]
    fn learn_transport(&mut self, arrived: &Arrived<'_>) -> Option<()> {
        let flow = self.flows.get_mut(arrived.flow)?;
        let transport = arrived.packet.opcode().transport();
        let may_change = flow.params.connection.may_be_xrc && flow.requests + flow.responses == 0;
        if flow.transport.is_none() || (may_change && transport == Some(Transport::Xrc)) {
            flow.transport = transport;
            if arrived.is_sound && flow.stray.is_none() {
                self.registry
                    .show(flow.end_id?.connection, |shown| shown.transport = transport);
            }
        }
        Some(())
    }

    fn follow_request(&mut self, arrived: &Arrived<'_>, judge: &mut Judge<'_>) -> Option<bool> {
        let (id, packet) = (arrived.flow, arrived.packet);
        let sent = Sent::of(arrived, judge.place.frame);
        self.reconsider(arrived, &sent, judge);
        self.learn_transport(arrived);
        let conditions = self.conditions(judge.place);
        let flow = self.flows.get_mut(id)?;
        flow.requests += 1;
        let is_first = flow.stream.is_empty() && flow.transport != Some(Transport::Ud);
        flow.judge_delivery(packet, judge);
        if packet.opcode().transport().is_none() {
            return Some(false);
        }
        let is_new = flow.judge_request(packet, sent, &mut self.memory, conditions, judge);
        let shown_mtu = flow
            .mtu_sent
            .is_none()
            .then(|| arrived.shown_mtu())
            .flatten();
        flow.mtu_sent = flow.mtu_sent.or(shown_mtu);
        if let Some(end_id) = flow
            .end_id
            .filter(|_| (is_first || shown_mtu.is_some()) && flow.stray.is_none())
        {
            self.registry.show(end_id.connection, |shown| {
                shown.first_psn[end_id.end].get_or_insert(packet.psn());
                shown.mtu = shown.mtu.or(shown_mtu);
            });
        }
        if is_first {
            self.mark_rivals(id, packet.psn(), judge);
        }
        Some(is_new)
    }

    /// Moves the flow to a later connection, if this request belongs to one.
    fn reconsider(
        &mut self,
        arrived: &Arrived<'_>,
        sent: &Sent,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let (id, conditions) = (arrived.flow, self.conditions(judge.place));
        let flow = self.flows.get_mut(id)?;
        let has_news = std::mem::replace(&mut flow.epoch, self.epoch) != self.epoch;
        let (stream, setting) = flow.stream_in(conditions);
        let pause = stream.breaks_at(sent, judge.place, setting);
        if pause.is_none() && !has_news {
            return None;
        }
        let connection = &self.registry.get(flow.end_id?.connection)?.connection;
        let (closed_at, is_announced) = (
            connection.until_frame,
            connection.origin != Origin::Inferred,
        );
        let (stated, since) = (flow.params.stated, flow.last.frame);
        if pause.is_some() || closed_at.is_some() {
            let later_than = if pause.is_some() {
                Some(since)
            } else {
                closed_at
            };
            if let Some(placement) =
                self.by_likeness(judge.subject.path, arrived.packet, later_than)
            {
                self.detach(id, judge);
                self.attach(id, placement, judge);
                return None;
            }
        }
        let Break {
            is_ahead,
            after_pause,
        } = pause?;
        let goes_on = stated || is_announced && closed_at.is_none() && !after_pause;
        if !(goes_on && is_ahead) {
            self.begin_anew(arrived, goes_on, judge);
        }
        None
    }

    /// The sender has been started again, in the same connection or in one that was not seen to begin.
    fn begin_anew(
        &mut self,
        arrived: &Arrived<'_>,
        goes_on: bool,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let (id, conditions) = (arrived.flow, self.conditions(judge.place));
        let flow = self.flows.get_mut(id)?;
        let (partner, end_id, stated) = (flow.partner, flow.end_id?, flow.params.stated);
        let (stream, setting) = flow.stream_in(conditions);
        stream.restart(setting, judge);
        judge.tally(Rule::PsnDuplicate, 1, 1, || {
            Claim::new(
                Tally::Of("break"),
                "in the PSNs looked like a new connection with the same QPN",
            )
            .severity(if stated {
                Severity::Warning
            } else {
                Severity::Note
            })
            .advice(
                "The responder must have been reset too, or it executes none of these requests.",
            )
        });
        if goes_on {
            return None;
        }
        let stream = std::mem::take(&mut flow.stream);
        self.detach(id, judge);
        if let Some(partner) = partner.filter(|partner| *partner != id) {
            self.detach(partner, judge);
        }
        self.close(end_id.connection, judge);
        let placement = self.infer(arrived.packet, judge);
        self.attach(id, placement, judge);
        self.flows.get_mut(id)?.stream = stream;
        None
    }

    fn follow_response(&mut self, arrived: &Arrived<'_>, judge: &mut Judge<'_>) -> Option<()> {
        let (id, mut mended) = (arrived.flow, None);
        self.learn_transport(arrived);
        let flow = self.flows.get_mut(id)?;
        flow.responses += 1;
        flow.judge_delivery(arrived.packet, judge);
        if pad_right(arrived.packet, &Facts::default())
            .violation()
            .is_some()
        {
            flow.mend_pad(mended.insert(*arrived.packet), judge);
        }
        let packet = mended.as_ref().unwrap_or(arrived.packet);
        if let Some(violation) = syndrome_fits(packet).violation() {
            judge.violation(violation, Vec::new);
        }
        let (partner, facts) = (flow.partner, flow.response_facts());
        let sends = flow.requests > 0;
        let partner = partner.filter(|partner| self.flows.get(*partner).is_some());
        let fit = match partner.or_else(|| self.pair(id, packet.psn(), judge)) {
            Some(requester) => self.answer(requester, arrived, packet, sends, judge)?,
            None => self.answer_unseen(id, packet, judge)?,
        };
        let flow = self.flows.get_mut(id)?;
        let violation = match fit {
            Check::Fail(Violation::ResponseOpcode { .. }) if flow.missizes_responses => None,
            Check::Fail(violation) => Some(violation),
            _ if flow.missizes_responses => None,
            _ => payload_fits_opcode(packet, &facts).violation(),
        };
        if let Some(violation) = violation {
            flow.missizes_responses |= violation.rule() == Rule::ResponseLength;
            flow.blame_shape(violation, packet, judge);
        }
        Some(())
    }

    /// Shows a response to the requests that it answers, and returns whether it fits them.
    fn answer(
        &mut self,
        requester: FlowId,
        arrived: &Arrived<'_>,
        packet: &Packet<'_>,
        responder_sends: bool,
        judge: &mut Judge<'_>,
    ) -> Option<Check> {
        let conditions = self.conditions(judge.place);
        self.test_pairing(requester, packet.psn());
        let flow = self.flows.get_mut(requester)?;
        flow.stream.peer_sends = responder_sends;
        if flow.mtu_answered.is_none()
            && !flow.stream.has_rival
            && let Some(mtu) = arrived.shown_mtu()
        {
            flow.mtu_answered = Some(mtu);
            self.registry.show(flow.end_id?.connection, |shown| {
                shown.mtu = shown.mtu.or(Some(mtu))
            });
        }
        let mut judge = judge.answering(flow.name());
        let (stream, setting) = flow.stream_in(conditions);
        let fit = stream.check_response(packet, setting, &mut judge);
        stream.take_response(packet, setting, &mut judge);
        Some(fit)
    }

    /// A NAK matters even when the capture lacks its request.
    fn answer_unseen(
        &mut self,
        id: FlowId,
        packet: &Packet<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<Check> {
        let conditions = self.conditions(judge.place);
        if packet
            .headers
            .aeth
            .is_some_and(|aeth| !aeth.syndrome.is_ack())
        {
            let flow = self.flows.get_mut(id)?;
            let mut judge = judge.answering(flow.name());
            let (_, setting) = flow.stream_in(conditions);
            let mut unseen = Stream::default();
            unseen.take_response(packet, setting, &mut judge);
            unseen.settle_unseen(&mut judge);
        }
        Some(Check::Unknown)
    }
}
