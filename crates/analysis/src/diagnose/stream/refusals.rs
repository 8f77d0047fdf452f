//! RNR NAKs and fatal NAKs, each tied to the request that drew it.

use super::history::{At, Relation, Sent, psn_of};
use super::{Setting, Silence, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::{FindingKey, Place, Reason, Refused, causes};
use crate::rules::{Cause, Rule, Violation};
use crate::wire::{Nak, RnrTimer};

#[derive(Debug, Default)]
pub struct Refusals {
    not_ready: Option<NotReady>,
    failure: Option<Failure>,
}

#[derive(Clone, Copy, Debug)]
struct NotReady {
    at: At,
    timer: RnrTimer,
    /// Of the NAK, until the retry comes.
    place: Option<Place>,
    key: Option<FindingKey>,
    /// How many new requests have come since. `None` once the sender has gone back.
    sent_after: Option<u64>,
    /// The finding that the sender has ignored it.
    ignored: Option<FindingKey>,
}

#[derive(Clone, Copy, Debug)]
struct Failure {
    at: At,
    refused: Refused,
    key: Option<FindingKey>,
}

impl Refusals {
    /// Whether no request stands refused.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        !self.explain_silence()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn waits_at(&self, at: At) -> bool {
        self.not_ready.is_some_and(|rnr| rnr.at == at)
    }

    /// Whether the responder has said why it takes no more.
    pub fn explain_silence(&self) -> bool {
        self.has_failed() || self.not_ready.is_some()
    }

    pub fn is_ignored(&self) -> bool {
        self.not_ready.is_some_and(|rnr| rnr.ignored.is_some())
    }

    /// The sender did go back after the RNR NAK, although the capture may not show it.
    fn acquit(&mut self, judge: &mut Judge<'_>) {
        if let Some(rnr) = &mut self.not_ready {
            rnr.sent_after = None;
            (rnr.ignored.take().into_iter()).for_each(|key| judge.findings.withdraw(key));
        }
    }

    pub fn cover(&mut self, end: At, judge: &mut Judge<'_>) {
        if self.not_ready.is_some_and(|rnr| rnr.at < end) {
            self.acquit(judge);
            self.not_ready = None;
        }
        // Only a queue pair that was reset gets past the request that it refused.
        self.failure.take_if(|failure| failure.at < end);
    }
}

impl Stream {
    pub(super) fn take_rnr_nak(&mut self, timer: RnrTimer, at: At, judge: &mut Judge<'_>) {
        let place = judge.place;
        let text = format!(
            "said that no receive was posted, and asked for a wait of {:?}",
            timer.duration()
        );
        let claim = || Claim::new(Tally::Of("RNR NAK"), text);
        let raised = judge
            .blame(Rule::RnrNoReceive, None, claim)
            .map(|(key, draft)| {
                // The requests are counted already, where the receives are known.
                draft.count -= u64::from(matches!(draft.claim.tally, Tally::Share));
                key
            });
        self.owe(at, Some(timer), place);
        self.refusals.acquit(judge);
        self.refusals.not_ready = Some(NotReady {
            at,
            timer,
            place: Some(place),
            key: raised,
            sent_after: Some(0),
            ignored: None,
        });
    }

    /// A sender must not go on with new requests, since the responder drops them all.
    #[inline]
    pub(super) fn follow_rnr_nak(
        &mut self,
        sent: &Sent,
        relation: Relation,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let rnr = self.refusals.not_ready.as_mut()?;
        if sent.at <= rnr.at || matches!(relation, Relation::Repeat(_) | Relation::Late(_)) {
            self.refusals.acquit(judge);
            return None;
        }
        let (count, nak) = (rnr.sent_after? + 1, rnr.place?);
        rnr.sent_after = Some(count);
        let is_overdue = judge
            .place
            .is_later_by(rnr.timer.duration() + Silence::AT_THE_END, nak);
        (count > 1 && is_overdue && rnr.ignored.is_none() && !setting.lossy).then_some(())?;
        let text = format!(
            "the sender went on after an RNR NAK and never retransmitted PSN {}, so no later request is executed",
            psn_of(rnr.at)
        );
        let claim = Claim::new(Tally::Uncounted, text).remark(format!("the RNR NAK is at {nak}"));
        let claim = || self.unless_ambiguous(claim);
        let (key, _) = judge.blame(Rule::RecoveryNoResend, None, claim)?;
        self.refusals.not_ready.as_mut()?.ignored = Some(key);
        None
    }

    pub(super) fn take_fatal_nak(
        &mut self,
        nak: Nak,
        at: At,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        if self
            .refusals
            .failure
            .is_some_and(|failure| failure.at == at)
        {
            return;
        }
        let owner = self
            .history
            .owner(at, setting.mtu)
            .filter(|_| !self.has_rival);
        let request = owner.map(|index| self.history.sent[index]);
        let refused = Refused {
            nak,
            place: judge.place,
            request_frame: request.map(|request| request.frame),
        };
        let known = request.and_then(|request| self.fault_drawing(nak, &request, judge));
        let key = known.or_else(|| {
            // A warning that hinted at this gives way.
            let hints = self
                .predictions
                .presumed
                .iter()
                .filter(|(_, psn)| *psn == psn_of(at));
            for &(key, _) in hints {
                if !judge.findings.is_error(key) {
                    judge.findings.withdraw(key);
                }
            }
            blame_nak(nak, at, request.as_ref(), setting.params, judge)
        });
        if let Some(draft) = key.and_then(|key| judge.findings.get(key)) {
            draft.refused.get_or_insert(refused);
        }
        self.refusals.failure = Some(Failure { at, refused, key });
    }

    /// The fault in this request, or else in the numbering, for which a responder sends a fatal NAK.
    fn fault_drawing(&self, nak: Nak, request: &Sent, judge: &Judge<'_>) -> Option<FindingKey> {
        // A NIC may refuse a message at a later packet than the one that is at fault.
        let start = self
            .history
            .count_up_to(self.start_of_message(request.at) - 1);
        let before = self
            .history
            .sent
            .range(start..)
            .take_while(|sent| sent.at < request.at);
        let own = before
            .chain([request])
            .find_map(|sent| sent.fault)
            .and_then(|_| judge.findings.drawing(judge.flow?, judge.subject, nak));
        let numbering = self
            .numbering
            .fault()
            .filter(|_| nak == Nak::InvalidRequest);
        own.or(numbering)
    }

    /// A sniffer may store the NAK before its request.
    pub(super) fn tie_early_nak(&mut self, sent: &Sent, judge: &mut Judge<'_>) {
        let is_untied =
            |failure: &Failure| failure.at == sent.at && failure.refused.request_frame.is_none();
        let Some(mut failure) = self.refusals.failure.filter(is_untied) else {
            return;
        };
        failure.refused.request_frame = Some(sent.frame);
        if let Some(fault) = self.fault_drawing(failure.refused.nak, sent, judge) {
            failure
                .key
                .replace(fault)
                .into_iter()
                .filter(|key| *key != fault)
                .for_each(|key| judge.findings.withdraw(key));
        }
        if let Some(draft) = failure.key.and_then(|key| judge.findings.get(key)) {
            draft.refused = Some(failure.refused);
        }
        self.refusals.failure = Some(failure);
    }

    pub(super) fn follow_refusals(&mut self, sent: &Sent, judge: &mut Judge<'_>) {
        if let Some(rnr) = self.refusals.not_ready.as_mut().filter(|rnr| rnr.at == sent.at)
            && let Some(waited) = rnr.place.take().and_then(|nak| judge.place.since(nak))
            // The sniffer's clock is not the sender's.
            && waited < rnr.timer.duration() / 2
            && let Some(draft) = rnr.key.and_then(|key| judge.findings.get(key))
        {
            let (place, due) = (judge.place, rnr.timer.duration());
            let detail = format!("the retry at {place} came after {waited:?}, not {due:?}");
            draft.explain(vec![Reason::new(Cause::RnrRetryEarly, detail)]);
        }
        let is_after =
            |failure: &Failure| failure.refused.request_frame.is_some() || sent.at > failure.at;
        if let Some(key) = self
            .refusals
            .failure
            .filter(is_after)
            .and_then(|failure| failure.key)
            && let Some(draft) = judge.findings.get(key)
        {
            draft.follow_on(
                Rule::QpInError,
                judge.place,
                "then found the queue pair in the error state",
            );
            judge.leading.get_or_insert(key);
        }
    }
}

/// A fatal NAK for a request in which no check found a fault.
fn blame_nak(
    nak: Nak,
    at: At,
    request: Option<&Sent>,
    params: &Parameters,
    judge: &mut Judge<'_>,
) -> Option<FindingKey> {
    let naked = Violation::Naked {
        nak,
        psn: psn_of(at),
    };
    let (likely, remark) = request.map_or((None, None), |request| {
        causes::behind_nak(nak, request, params)
    });
    let violation = likely.unwrap_or(naked);
    let what = request.map_or("a request".to_owned(), |request| {
        format!("a {}", request.opcode)
    });
    let mut claim = Claim::new(
        Tally::Uncounted,
        format!("{what} was refused, and the connection failed"),
    );
    claim.remarks.extend(remark);
    let claim = claim.evidence(violation.evidence());
    judge
        .blame(violation.rule(), None, || claim)
        .map(|(key, _)| key)
}
