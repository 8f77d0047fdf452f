//! MAC addresses that cannot be right, or that only silence shows to be wrong.

use super::findings::{Claim, Tally};
use super::judge::Judge;
use super::marks::Field;
use super::stream::Stream;
use super::{FindingKey, Place};
use crate::rules::{Cause, Evidence, Rule, Severity, Violation};
use crate::wire::{Ethernet, Ip, Mac, Psn};

/// Those of one flow.
#[derive(Debug, Default)]
pub struct Macs {
    /// The destination of the newest frame.
    newest: Option<Mac>,
    /// The one that the peer was heard from, if the frames have gone only to others.
    heard: Option<Mac>,
    /// What is said if nothing is ever answered.
    suspect: Option<Box<(Claim, Place)>>,
    change: Option<Change>,
}

/// The newest change of destination. It may be a failover, so it counts only if the responses end.
#[derive(Debug)]
struct Change {
    from: Mac,
    to: Mac,
    is_to_own: bool,
    place: Place,
    /// That of the first new request since.
    psn: Psn,
}

impl Change {
    fn claim(&self) -> Claim {
        let (expected, actual) = (self.from, self.to);
        let text = "the requests change their destination MAC, and none gets a response after that";
        (Claim::new(Tally::Uncounted, text).severity(Severity::Warning))
            .evidence(Violation::MacWrong { expected, actual }.evidence())
            .causes(self.is_to_own.then(|| Cause::MacOwn.into()))
            .remark("or else the responses took another path, which the capture lacks")
    }
}

/// Why no receiver takes this frame.
#[inline(always)]
pub fn fault(ethernet: &Ethernet, ip: &Ip) -> Option<Cause> {
    let (destination, source) = (ethernet.destination, ethernet.source);
    if destination == Mac::ZERO {
        std::hint::cold_path();
        // A loopback interface has zeros at both ends.
        return (source != Mac::ZERO).then_some(Cause::MacZero);
    }
    (destination.is_multicast() && !ip.destination.is_multicast()).then_some(Cause::MacGroup)
}

impl Macs {
    /// Whether a frame to this MAC tells nothing new.
    #[inline(always)]
    pub fn is_routine(&self, destination: Mac) -> bool {
        self.newest == Some(destination)
    }

    /// Returns the finding about a frame that no receiver takes. `heard` gives the MAC that the
    /// peer was heard from, unless this destination is known to reach it as well.
    #[inline]
    pub fn watch(
        &mut self,
        ethernet: &Ethernet,
        ip: &Ip,
        heard: impl FnOnce() -> Option<Mac>,
        stream: &Stream,
        judge: &mut Judge<'_>,
    ) -> Option<FindingKey> {
        let destination = ethernet.destination;
        let before = self.newest.replace(destination);
        if before != Some(destination) {
            // If it is the one that was heard, the first copy was captured before a router.
            let heard = before.map_or_else(heard, |_| self.heard);
            self.heard = heard.filter(|heard| *heard != destination);
            let claim = self.suspicion(ethernet, ip);
            self.suspect = claim.map(|claim| Box::new((claim, judge.place)));
            self.change = before.zip(stream.next_psn(None)).map(|(from, psn)| Change {
                from,
                to: destination,
                is_to_own: destination == ethernet.source,
                place: judge.place,
                psn,
            });
        }
        let cause = fault(ethernet, ip)?;
        (self.suspect, self.change) = (None, None);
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
        stream: &Stream,
        judge: &mut Judge<'_>,
    ) -> Option<FindingKey> {
        let Macs {
            suspect,
            heard,
            change,
            ..
        } = std::mem::take(self);
        let (claim, place) = match suspect.filter(|_| is_ignored).map(|suspect| *suspect) {
            Some((claim, place)) if !sees_responses && heard.is_none() => {
                let claim = claim.severity(Severity::Warning);
                (
                    claim.remark("the capture may lack the other direction"),
                    place,
                )
            }
            Some(suspect) => suspect,
            None => {
                let change = change.filter(|change| stream.is_unheard_from(change.psn))?;
                (change.claim(), change.place)
            }
        };
        let mut judge = judge.back_at(place);
        judge
            .blame(Rule::MacWrong, None, || claim)
            .map(|(key, _)| key)
    }
}
