//! [`Tracker::follow`] for a packet that breaks no rule and changes nothing but counts and PSNs.

use super::Tracker;
use super::pairing::wants_test;
use crate::diagnose::Place;
use crate::diagnose::findings::Findings;
use crate::diagnose::flows::{Flow, FlowId};
use crate::diagnose::history::mtu_shown_by;
use crate::diagnose::judge::Judge;
use crate::diagnose::memory::far_target;
use crate::diagnose::routine::{found, usually};
use crate::diagnose::stream::Sent;
use crate::rules::request::{REQUEST_CHECKS, pad_right, payload_fits_opcode};
use crate::rules::response::syndrome_fits;
use crate::rules::{Check, passes};
use crate::wire::{Packet, Transport};

impl Tracker {
    /// Returns its flow, or `None` if it is no such request. The flow must be open to it.
    #[inline(always)]
    pub fn follow_routine_request(
        &mut self,
        id: FlowId,
        packet: &Packet<'_>,
        sent: &Sent,
        place: &Place,
    ) -> Option<&mut Flow> {
        let depth = self.flows.depth();
        let flow = found(self.flows.get_for_routine(id))?;
        let shows_mtu = flow.mtu_sent.is_none() && mtu_shown_by(packet).is_some();
        usually(flow.epoch == self.epoch && !shows_mtu)?;
        let (next, message, shown_mtu) = match flow.transport {
            Some(Transport::Ud) => (None, None, None),
            _ => {
                let next = found(flow.stream.admit_routine(sent, flow.mtu()))?;
                (Some(next), next.open, flow.mtu_sent)
            }
        };
        let mut facts = flow.request_facts(packet, message, shown_mtu, true);
        if let Some(region) = self.memory.look_up(packet, flow, &mut facts) {
            usually(far_target(packet, &region).is_none())?;
        }
        usually(passes(&REQUEST_CHECKS, packet, &facts))?;

        flow.requests += 1;
        flow.note_request(packet, true);
        if let Some(next) = next {
            (flow.stream).record_routine((packet, sent), next, place, depth, &flow.params);
        }
        Some(flow)
    }

    /// Returns its flow, or `None` if it is no such response. The flow must be open to it.
    #[inline(never)]
    pub fn follow_routine_response(
        &mut self,
        id: FlowId,
        packet: &Packet<'_>,
        place: &Place,
        findings: &mut Findings,
    ) -> Option<&mut Flow> {
        let conditions = self.conditions(*place);
        let flow = found(self.flows.get(id))?;
        let is_right = passes(
            &[pad_right, payload_fits_opcode],
            packet,
            &flow.response_facts(),
        ) && !matches!(syndrome_fits(packet), Check::Fail(_));
        let (partner, sends) = (found(flow.partner.filter(|_| is_right))?, flow.requests > 0);
        let requester = found(self.flows.get_for_routine(partner))?;
        let shows_mtu = requester.mtu_answered.is_none()
            && !requester.stream.has_rival
            && mtu_shown_by(packet).is_some();
        usually(!shows_mtu && !wants_test(requester))?;
        let mut judge = Judge::new(findings, requester.subject, *place);
        judge.flow = Some(partner);
        let (stream, setting) = requester.stream_in(conditions);
        usually(stream.is_routine_response(packet, setting))?;

        stream.peer_sends = sends;
        stream.take_response(packet, setting, &mut judge);
        let flow = found(self.flows.get_for_routine(id))?;
        flow.responses += 1;
        Some(flow)
    }
}
