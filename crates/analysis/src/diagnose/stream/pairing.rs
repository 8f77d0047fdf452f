//! Whether the responses that a flow was given are its own, where another flow has much the same PSNs.

use super::Stream;
use crate::diagnose::findings::Claim;
use crate::diagnose::neighbours::Span;
use crate::rules::Severity;
use crate::wire::Psn;

/// One match may be the work of a sniffer that lost the other flow's request.
const MATCHES_NEEDED: u8 = 2;
/// Each test looks at every flow between the two hosts.
const MOST_TESTS: u8 = 32;
const OR_ANOTHER_QP: &str = "or else the responses belong to another queue pair with much the same PSNs; --qp tells them apart";

#[derive(Debug, Default)]
pub struct Pairing {
    tests: u8,
    /// Responses that fit a request of this flow and of no other.
    matches: u8,
    /// A response was for a request that this flow was not seen to send.
    has_mismatch: bool,
}

impl Stream {
    /// Whether it was seen to send this PSN.
    pub fn has_sent(&self, psn: Psn) -> bool {
        self.history.owner(self.at(psn), None).is_some()
    }

    /// Whether a response with this PSN may be the one that the flow waits for.
    pub fn awaits(&self, psn: Psn) -> bool {
        let is_open = self.acked.is_none_or(|acked| acked <= self.at(psn));
        self.has_sent(psn) && (is_open || self.pairing.has_mismatch)
    }

    /// Holds every PSN that it awaits.
    pub fn awaited_span(&self) -> Span {
        let ends = self.history.sent.front().zip(self.history.sent.back());
        ends.map_or(Span::default(), |(oldest, newest)| {
            let acked = self.acked.filter(|_| !self.pairing.has_mismatch);
            Span::between(
                oldest.at.max(acked.unwrap_or(oldest.at)),
                newest.end(None).1,
            )
        })
    }

    pub fn wants_pairing_test(&self) -> bool {
        self.pairing.matches < MATCHES_NEEDED && self.pairing.tests < MOST_TESTS
    }

    /// Comes before the response is taken. `fits_another` says that another flow awaits it too.
    pub fn test_pairing(&mut self, psn: Psn, fits_another: bool) {
        self.pairing.tests += 1;
        self.pairing.matches += u8::from(self.awaits(psn) && !fits_another);
        self.pairing.has_mismatch |= !self.has_sent(psn);
    }

    /// Whether its responses may be another flow's.
    pub fn is_ambiguous(&self) -> bool {
        self.has_rival && (self.pairing.matches < MATCHES_NEEDED || self.pairing.has_mismatch)
    }

    /// For a finding that rests on which responses came.
    pub(super) fn unless_ambiguous(&self, claim: Claim) -> Claim {
        match self.is_ambiguous() {
            true => claim.severity(Severity::Warning).remark(OR_ANOTHER_QP),
            false => claim,
        }
    }
}
