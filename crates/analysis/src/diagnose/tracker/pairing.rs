//! Joins the two directions of a connection that nobody announced, by their PSNs.

use super::Tracker;
use crate::diagnose::Origin;
use crate::diagnose::flows::{Flow, FlowId};
use crate::diagnose::judge::Judge;
use crate::diagnose::neighbours::Neighbour;
use crate::rules::Rule;
use crate::wire::{Psn, Transport};

fn is_inferred(flow: &Flow) -> bool {
    flow.params.connection.origin == Origin::Inferred
}

#[inline(always)]
pub(super) fn wants_test(flow: &Flow) -> bool {
    flow.stream.wants_pairing_test() && is_inferred(flow)
}

fn only<'a>(mut flows: impl Iterator<Item = &'a Flow>) -> Option<FlowId> {
    let first = flows.next()?;
    flows.next().is_none().then_some(first.id)
}

impl Tracker {
    /// Looks for the flow whose requests this one answers with `psn`.
    pub(super) fn pair(&mut self, id: FlowId, psn: Psn, judge: &mut Judge<'_>) -> Option<FlowId> {
        self.flows.get_mut(id)?.unpaired_psn = Some(psn);
        let flow = self.flows.get(id)?;
        // The search grows with the number of flows, so one that fails is repeated ever less.
        if flow.responses > 16
            && !flow.responses.is_power_of_two()
            && !flow.responses.is_multiple_of(1024)
        {
            return None;
        }
        let (path, port, is_own_inferred) = (
            flow.subject.path.reversed(),
            flow.source_port,
            is_inferred(flow),
        );
        let flows = self.flows.survey();
        let fits = |other: &&Flow| {
            other.transport.is_some_and(Transport::is_reliable) && other.stream.expects(psn)
        };
        let free = |only_same_port: bool| {
            let may_be_free = move |other: &Neighbour| {
                other.expected.holds(psn)
                    && (!only_same_port || other.source_port == port)
                    && other.answered_by.is_none_or(|id| !flows.0.has(id))
            };
            (flows.along(path, may_be_free).filter(fits))
                .filter(|other| is_inferred(other) || other.stray.is_some() || is_own_inferred)
        };
        // Linux and ConnectX derive one source port from both QPNs.
        let requester = only(free(false))
            .or_else(|| only(free(true)))
            .or_else(|| only(free(false).filter(|other| other.stream.has_sent(psn))));
        let fitting = || {
            flows
                .along(path, |other| other.expected.holds(psn))
                .filter(fits)
        };
        if requester.is_none() || fitting().nth(1).is_some() {
            let undoubted =
                flows.along(path, |other| !other.has_rival && other.expected.holds(psn));
            for rival in Vec::from_iter(undoubted.filter(fits).map(|other| other.id)) {
                self.doubt(rival, judge);
            }
        }
        let requester = requester?;
        if self.flows.get(requester)?.stray.is_some() {
            self.acquit(requester, judge);
        }
        if self.is_answered_alike(id, requester) {
            self.doubt(requester, judge);
        }
        self.join(requester, id)?;
        Some(requester)
    }

    /// Gathers evidence that the responses which an inferred flow is given are its own.
    pub(super) fn test_pairing(&mut self, id: FlowId, psn: Psn) -> Option<()> {
        let flow = self.flows.get(id)?;
        wants_test(flow).then_some(())?;
        let path = flow.subject.path;
        let may_await = |other: &Neighbour| other.awaited.holds(psn) && other.id != id;
        let fits_another =
            (self.flows.survey().along(path, may_await)).any(|other| other.stream.awaits(psn));
        self.flows
            .get_mut(id)?
            .stream
            .test_pairing(psn, fits_another);
        None
    }

    /// Whether another flow beside this one has responses that found no requests, and would fit these.
    fn is_answered_alike(&mut self, id: FlowId, requester: FlowId) -> bool {
        let flows = self.flows.survey();
        let Some((flow, requester)) = flows.0.get(id).zip(flows.0.get(requester)) else {
            return false;
        };
        let (stream, expected) = (&requester.stream, requester.stream.expected_span());
        let fits = |psn| expected.holds(psn) && stream.expects(psn);
        let is_alike = |other: &Neighbour| other.unpaired_psn.is_some_and(fits) && other.id != id;
        flows.along(flow.subject.path, is_alike).next().is_some()
    }

    /// The responses that this flow was given may have been another's.
    fn doubt(&mut self, id: FlowId, judge: &mut Judge<'_>) {
        let Some(flow) = self
            .flows
            .get_mut(id)
            .filter(|flow| is_inferred(flow) && !flow.stream.has_rival)
        else {
            return;
        };
        flow.stream.doubt_responses(judge);
        let partner = flow.partner.and_then(|partner| self.flows.get(partner));
        for &key in partner.into_iter().flat_map(|partner| &partner.findings) {
            let rule = judge.findings.get(key).map(|draft| draft.topic.rule);
            if matches!(rule, Some(Rule::ResponseOpcode | Rule::ResponseLength)) {
                judge.findings.withdraw(key);
            }
        }
    }

    fn join(&mut self, requester: FlowId, responder: FlowId) -> Option<()> {
        self.flows.get_mut(requester)?.partner = Some(responder);
        self.flows.get_mut(responder)?.partner = Some(requester);
        let mut halves = [self.flows.get(requester)?, self.flows.get(responder)?];
        halves.sort_by_key(|flow| flow.end_id.map(|end_id| end_id.connection));
        let [kept, merged] = halves;
        let (end_id, old_end_id) = (kept.end_id?.opposite(), merged.end_id?);
        if !is_inferred(kept) || !is_inferred(merged) || end_id.connection == old_end_id.connection
        {
            return Some(());
        }
        let (merged, qpn) = (merged.id, merged.subject.qpn);
        let old = self.registry.get_mut(old_end_id.connection)?;
        old.merged = Some(if old_end_id.end == 0 {
            end_id
        } else {
            end_id.opposite()
        });
        old.flows = [None; 2];
        let shown = old.shown;
        self.registry.show(end_id.connection, |kept| {
            kept.first_psn[end_id.end] = shown.first_psn[old_end_id.end];
            kept.mtu = kept.mtu.or(shown.mtu);
        });
        let entry = self.registry.get_mut(end_id.connection)?;
        entry.flows[end_id.end] = Some(merged);
        entry.connection.ends[1 - end_id.end].qpn = qpn;
        self.flows.get_mut(merged)?.end_id = Some(end_id);
        self.renew_params(end_id.connection);
        Some(())
    }

    /// Many programs start every queue pair at PSN 0. Their responses cannot be told apart by PSN.
    pub(super) fn mark_rivals(&mut self, id: FlowId, psn: Psn, judge: &mut Judge<'_>) {
        let Some(flow) = self.flows.get(id).filter(|flow| is_inferred(flow)) else {
            return;
        };
        let (path, flows) = (flow.subject.path, self.flows.survey());
        let is_rival = |other: &&Flow| other.id != id && other.stream.expects(psn);
        if !(flows.along(path, |other| other.expected.holds(psn))).any(|other| is_rival(&other)) {
            return;
        }
        let undoubted = flows.along(path, |other| !other.has_rival && other.expected.holds(psn));
        let rivals = Vec::from_iter(undoubted.filter(is_rival).map(|other| other.id).chain([id]));
        for rival in rivals {
            self.doubt(rival, judge);
        }
    }
}
