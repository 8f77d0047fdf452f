//! MAC addresses that cannot be right, or that only silence shows to be wrong.

use super::findings::{Claim, Tally};
use super::judge::Judge;
use super::marks::Field;
use super::{FindingKey, Place};
use crate::rules::{Cause, Evidence, Rule, Severity, Violation};
use crate::wire::{Ethernet, Ip, Mac};

/// Those of one flow.
#[derive(Debug, Default)]
pub struct Macs {
    has_frames: bool,
    /// The one that the peer was heard from, if the frames have gone only to others.
    heard: Option<Mac>,
    /// What is said if nothing is ever answered.
    suspect: Option<Box<(Claim, Place)>>,
}

/// Why no receiver takes this frame.
#[inline(always)]
pub fn fault(ethernet: &Ethernet, ip: &Ip) -> Option<Cause> {
    let (destination, source) = (ethernet.destination, ethernet.source);
    // A loopback interface has zeros at both ends.
    if destination == Mac::ZERO && source != Mac::ZERO {
        return Some(Cause::MacZero);
    }
    (destination.is_multicast() && !ip.destination.is_multicast()).then_some(Cause::MacGroup)
}

impl Macs {
    /// Whether a frame to this MAC tells nothing new.
    #[inline(always)]
    pub fn is_routine(&self, destination: Mac) -> bool {
        self.has_frames && self.heard != Some(destination)
    }

    /// Returns the finding about a frame that no receiver takes. `heard` gives the MAC that the
    /// peer was heard from, unless this destination is known to reach it as well.
    #[inline]
    pub fn watch(
        &mut self,
        ethernet: &Ethernet,
        ip: &Ip,
        heard: impl FnOnce() -> Option<Mac>,
        judge: &mut Judge<'_>,
    ) -> Option<FindingKey> {
        let destination = ethernet.destination;
        if !std::mem::replace(&mut self.has_frames, true) {
            self.heard = heard().filter(|heard| *heard != destination);
            let claim = self.suspicion(ethernet, ip);
            self.suspect = claim.map(|claim| Box::new((claim, judge.place)));
        } else if self.heard == Some(destination) {
            // The first copy was captured before a router.
            (self.heard, self.suspect) = (None, None);
        }
        let cause = fault(ethernet, ip)?;
        self.suspect = None;
        let claim = || {
            let mut claim = Claim::new(Tally::Share, "would not reach the peer");
            claim.evidence = Some(self.evidence("destination", destination));
            claim.causes([cause.into()])
        };
        let raised = judge.blame(Rule::MacWrong, Some(Field::DestinationMac), claim);
        raised.map(|(key, _)| key)
    }

    /// Routers and bonds answer from other MACs than they take, and a NIC loops back frames to its
    /// own, so none of these is wrong unless the requests go unanswered.
    fn suspicion(&self, ethernet: &Ethernet, ip: &Ip) -> Option<Claim> {
        let (destination, source) = (ethernet.destination, ethernet.source);
        let is_local = ip.source == ip.destination || ip.destination.is_loopback();
        let (cause, evidence) = match () {
            () if is_local || [destination, source] == [Mac::MADE_UP; 2] => return None,
            () if destination == Mac::ZERO => (
                Some(Cause::MacZero),
                self.evidence("destination", destination),
            ),
            () if destination == source => (
                Some(Cause::MacOwn),
                self.evidence("destination", destination),
            ),
            () if source == Mac::ZERO => (Some(Cause::MacZero), self.evidence("source", source)),
            () if source.is_multicast() => (Some(Cause::MacGroup), self.evidence("source", source)),
            () => {
                let (expected, actual) = (self.heard?, destination);
                (None, Violation::MacWrong { expected, actual }.evidence())
            }
        };
        let text = match cause {
            Some(_) => "the requests have a MAC that cannot be right, and none gets a response",
            None => "the requests go to another MAC than the peer's, and none gets a response",
        };
        let claim = Claim::new(Tally::Uncounted, text).evidence(evidence);
        Some(claim.causes(cause.map(Into::into)))
    }

    fn evidence(&self, which: &str, actual: Mac) -> Evidence {
        let expected = match (which, self.heard) {
            ("source", _) => "the sender's".to_owned(),
            (_, Some(heard)) => heard.to_string(),
            (_, None) => "the peer's or a router's".to_owned(),
        };
        Evidence {
            subject: format!("{which} MAC"),
            expected,
            actual: actual.to_string(),
        }
    }

    /// `is_ignored` says that requests asked for a response and got none.
    pub fn settle(
        &mut self,
        is_ignored: bool,
        sees_responses: bool,
        judge: &mut Judge<'_>,
    ) -> Option<FindingKey> {
        let Macs { suspect, heard, .. } = std::mem::take(self);
        let (mut claim, place) = *suspect.filter(|_| is_ignored)?;
        if !sees_responses && heard.is_none() {
            claim = (claim.severity(Severity::Warning))
                .remark("the capture may lack the other direction");
        }
        let mut judge = judge.back_at(place);
        judge
            .blame(Rule::MacWrong, None, || claim)
            .map(|(key, _)| key)
    }
}
