//! Joins the two directions of a connection that nobody announced, by their PSNs.

use super::Tracker;
use crate::diagnose::flows::{Flow, FlowId};
use crate::diagnose::judge::Judge;
use crate::diagnose::{Origin, Seat};
use crate::wire::{Psn, Transport};

fn is_inferred(flow: &Flow) -> bool {
    flow.terms.connection.origin == Origin::Inferred
}

impl Tracker {
    /// Looks for the flow whose requests this one answers with `psn`.
    pub(super) fn pair(&mut self, id: FlowId, psn: Psn, judge: &mut Judge<'_>) -> Option<FlowId> {
        let flow = self.flows.get(id)?;
        // The search grows with the number of flows, so one that fails is repeated ever less.
        if flow.responses > 16
            && !flow.responses.is_power_of_two()
            && !flow.responses.is_multiple_of(1024)
        {
            return None;
        }
        let fitting = self
            .flows
            .along(flow.subject.path.reversed())
            .filter(|other| other.transport == Some(Transport::Rc) && other.stream.expects(psn));
        let fitting: Vec<_> = fitting.collect();
        let is_free = |other: &&&Flow| {
            let is_unanswered = other.stray.is_some()
                || other.partner.is_none_or(|id| self.flows.get(id).is_none());
            is_unanswered && (is_inferred(other) || other.stray.is_some() || is_inferred(flow))
        };
        let free: Vec<_> = fitting.iter().filter(is_free).collect();
        // Linux and ConnectX derive one source port from both QPNs.
        let same_port: Vec<_> = free
            .iter()
            .filter(|other| other.source_port == flow.source_port)
            .collect();
        let requester = match (&free[..], &same_port[..]) {
            ([only], _) => only.id,
            (_, [only]) => only.id,
            _ => return None,
        };
        let has_rival = fitting.len() > 1;
        if self.flows.get(requester)?.stray.is_some() {
            self.acquit(requester, judge);
        }
        self.flows.get_mut(requester)?.stream.has_rival |= has_rival;
        self.join(requester, id)?;
        Some(requester)
    }

    fn join(&mut self, requester: FlowId, responder: FlowId) -> Option<()> {
        self.flows.get_mut(requester)?.partner = Some(responder);
        self.flows.get_mut(responder)?.partner = Some(requester);
        let mut halves = [self.flows.get(requester)?, self.flows.get(responder)?];
        halves.sort_by_key(|flow| flow.seat.map(|seat| seat.connection));
        let [kept, merged] = halves;
        let (seat, old_seat) = (kept.seat?.opposite(), merged.seat?);
        if !is_inferred(kept) || !is_inferred(merged) || seat.connection == old_seat.connection {
            return Some(());
        }
        let (merged, qpn) = (merged.id, merged.subject.qpn);
        let old = self.registry.get_mut(old_seat.connection)?;
        old.merged = Some(if old_seat.end == 0 {
            seat
        } else {
            seat.opposite()
        });
        old.flows = [None; 2];
        let shown = old.shown;
        self.registry.show(seat.connection, |kept| {
            kept.first_psn[seat.end] = shown.first_psn[old_seat.end];
            kept.mtu = kept.mtu.or(shown.mtu);
        });
        let entry = self.registry.get_mut(seat.connection)?;
        entry.flows[seat.end] = Some(merged);
        entry.connection.ends[1 - seat.end].qpn = qpn;
        self.flows.get_mut(merged)?.seat = Some(seat);
        self.renew_terms(seat.connection);
        Some(())
    }

    /// Many programs start every queue pair at PSN 0. Their answers cannot be told apart by PSN.
    pub(super) fn mark_rivals(&mut self, id: FlowId, psn: Psn) {
        let Some(flow) = self.flows.get(id).filter(|flow| is_inferred(flow)) else {
            return;
        };
        let rivals = self
            .flows
            .along(flow.subject.path)
            .filter(|other| other.id != id && other.stream.expects(psn));
        let mut rivals: Vec<_> = rivals.map(|other| other.id).collect();
        if !rivals.is_empty() {
            rivals.push(id);
        }
        for rival in rivals {
            if let Some(flow) = self.flows.get_mut(rival).filter(|flow| is_inferred(flow)) {
                flow.stream.has_rival = true;
            }
        }
    }
}
