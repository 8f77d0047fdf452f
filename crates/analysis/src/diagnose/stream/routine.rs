//! The next request or a positive response, in a stream where nothing is wrong or awaited.

use super::history::{At, Relation, Sent, unwrap};
use super::{Setting, Stream};
use crate::diagnose::Place;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::routine::{found, usually};
use crate::rules::{Check, OpenMessage};
use crate::wire::{Mtu, Opcode, Operation, Packet, Transport};

/// A request that follows the newest.
#[derive(Clone, Copy, Debug)]
pub struct Next {
    at: At,
    /// What is open before it.
    pub open: Option<OpenMessage>,
}

impl Stream {
    /// Whether no part of it waits for the next packet. Every field is named, so that a new one
    /// cannot be overlooked.
    #[inline(always)]
    fn is_calm(&self) -> bool {
        let Stream {
            first: Some(_),
            rewound_to: None,
            stalled: None,
            owed: None,
            blamed_silence: None,
            numbering,
            losses,
            refusals,
            reactions,
            responder,
            // Only a response acts on these.
            skips: _,
            predictions: _,
            responses: _,
            shadow: _,
            // These only remember.
            history: _,
            acked: _,
            lately: _,
            last: _,
            last_at: _,
            ids_vary: _,
            has_rival: _,
            pairing: _,
            peer_sends: _,
        } = self
        else {
            return false;
        };
        numbering.is_calm()
            && losses.is_calm()
            && refusals.is_calm()
            && reactions.is_calm()
            && responder.is_calm()
    }

    /// Whether a request with this opcode has nothing to clear up.
    pub fn is_open_to(&self, opcode: Opcode) -> bool {
        let is_datagram = opcode.transport() == Some(Transport::Ud);
        !self.has_predictions()
            && if is_datagram {
                self.is_empty()
            } else {
                self.is_calm()
            }
    }

    /// In a calm stream: if the request is the next, where it stands.
    #[inline(always)]
    pub fn admit_routine(&self, sent: &Sent, mtu: Option<Mtu>) -> Option<Next> {
        let newest = found(self.history.sent.back())?;
        let at = unwrap(sent.psn(), newest.at);
        let is_sure = newest.end(mtu) == (at, at);
        // How many PSNs a READ takes is not always known.
        usually(is_sure || self.history.relate(&Sent { at, ..*sent }, mtu) == Relation::Next)?;
        let open = self.open_after(Some(newest).filter(|_| is_sure), at);
        Some(Next { at, open })
    }

    /// Remembers such a request, which has passed every check.
    #[inline(always)]
    pub fn record_routine(
        &mut self,
        (packet, sent): (&Packet<'_>, &Sent),
        Next { at, open }: Next,
        place: &Place,
        depth: usize,
        params: &Parameters,
    ) {
        self.compare_ip_id(sent);
        self.show_request_to_responder(at, Relation::Next);
        self.follow_memory(packet, true, place.frame);
        let unanswered = self.note_last(sent.opcode, at, *place, params);
        let kept = self.history.push(sent);
        (kept.at, kept.unanswered, kept.original) = (at, unanswered, open.is_some());
        kept.open = Some(open.unwrap_or_default().after(packet));
        self.history.forget_beyond(depth);
    }

    /// Whether a response fits its request, and [`Self::take_response`] will only note it.
    #[inline(always)]
    pub fn is_routine_response(&self, packet: &Packet<'_>, setting: Setting<'_>) -> bool {
        let at = self.at(packet.psn());
        let is_in_order = match packet.opcode().operation() {
            Operation::ReadResponse => {
                !self.responses.is_passed_over_by(at)
                    && !self.shadow.as_ref().is_some_and(|it| it.has_writes())
            }
            _ => !self.responder.has_acked_beyond(at),
        };
        let fits = |index| {
            self.history.overlapping(index, setting.mtu).is_none()
                && !matches!(self.fit(packet, index, setting), Check::Fail(_))
        };
        is_in_order
            && (packet.headers.aeth).is_none_or(|aeth| aeth.syndrome.is_ack())
            && self.is_calm()
            && self.skips.is_calm()
            && self.predictions.is_empty()
            && self.request_of(packet, setting.mtu).is_none_or(fits)
    }
}
