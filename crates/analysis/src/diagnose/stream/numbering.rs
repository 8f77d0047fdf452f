//! A sender's mistakes with PSNs: one PSN for two requests, or for all of them.

use std::time::Duration;

use super::history::{At, Relation, Sent, psn_of};
use super::start::{OR_OTHER_DATA, WrongStart};
use super::{Setting, Stream};
use crate::diagnose::findings::Tally;
use crate::diagnose::judge::Judge;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::{FindingKey, Origin, Place, Reason, causes};
use crate::rules::{Cause, Rule, Violation};
use crate::wire::Psn;

/// One request that is acknowledged so often, and still sent again, is no retransmission.
const STANDSTILL_ACKS: u64 = 3;
/// Adaptive retransmission is faster than this.
const STANDSTILL_PACE: Duration = Duration::from_millis(1);

#[derive(Debug, Default)]
pub struct Numbering {
    /// Where the sender began, if no request can have come before it.
    pub start: Option<At>,
    /// The agreed first PSN, if the stream was held against it.
    pub agreed: Option<At>,
    pub is_restarted: bool,
    /// That came with no pause before it.
    pub may_be_retransmission: bool,
    /// The one request so far has come again with other data, as after a timeout.
    has_changed_once: bool,
    /// The PSN that was next when the stream was restarted, until a response comes.
    pub before_restart: Option<Psn>,
    pub wrong_start: Option<WrongStart>,
    pub reuse: Option<FindingKey>,
    /// Two packets had one PSN, so the PSNs do not tell which packet follows which.
    pub shares_psns: bool,
    is_shown_by_responses: bool,
    reused_in_message: bool,
    reused_across_messages: bool,
    has_advanced: bool,
    /// How many answers there were at the newest repeat, and how many repeats followed a new one.
    rounds: (u64, u64),
    /// The one request so far, if it looks as if the PSN stood still.
    standstill: Option<(Place, Option<FindingKey>)>,
}

impl Numbering {
    /// Whether the PSNs advance, and nothing is said or suspected of them.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.has_advanced
            && self.fault().is_none()
            && !self.shares_psns
            && self.before_restart.is_none()
    }

    /// The finding that makes the PSNs, and so the responses to them, meaningless.
    pub fn fault(&self) -> Option<FindingKey> {
        self.wrong_start.map(|wrong| wrong.key).or(self.reuse)
    }

    /// The sender gives one PSN to packet after packet.
    pub fn is_stuck(&self) -> bool {
        self.reused_in_message || self.reused_across_messages && !self.has_advanced
    }

    pub fn is_mended_by(&self, psn: Psn) -> bool {
        self.wrong_start.is_some() && self.agreed.map(psn_of) == Some(psn)
    }

    pub fn advance(&mut self, judge: &mut Judge<'_>) {
        if std::mem::replace(&mut self.has_advanced, true) {
            return;
        }
        if let Some((_, Some(key))) = self.standstill.take()
            && self.reuse.is_none()
        {
            judge.findings.withdraw(key);
        }
        self.name_pattern(judge);
    }

    /// Which it is shows only as the flow goes on.
    fn name_pattern(&self, judge: &mut Judge<'_>) {
        let pattern = match self.reused_across_messages && !self.has_advanced {
            true => Some(Cause::PsnNeverAdvances),
            false => self.reused_in_message.then_some(Cause::PsnPerMessage),
        };
        if let Some(draft) = self.reuse.and_then(|key| judge.findings.get(key)) {
            let causes = &mut draft.claim.causes;
            if pattern.is_none_or(|pattern| causes.iter().all(|known| known.cause != pattern)) {
                causes.retain(|r| {
                    ![Cause::PsnNeverAdvances, Cause::PsnPerMessage].contains(&r.cause)
                });
                causes.extend(pattern.map(Reason::from));
            }
        }
    }
}

impl Stream {
    /// Whether a clash is better explained by a sender that was started again.
    pub(super) fn is_rerun(
        &self,
        sent: &Sent,
        index: usize,
        after_pause: bool,
        params: &Parameters,
    ) -> bool {
        let earlier = &self.history.sent[index];
        let is_pattern = self.numbering.reuse.is_some() || earlier.at != sent.at;
        if is_pattern || is_within_message(earlier, sent) && index + 1 == self.history.sent.len() {
            return false;
        }
        let from_start = [Some(sent.at), self.rewound_to].contains(&self.first);
        let is_inferred = params.connection.origin == Origin::Inferred;
        self.refusals.has_failed()
            || self.numbering.has_advanced && (from_start || after_pause && !params.stated)
            || after_pause && is_inferred
    }

    /// Judges a request that is not the next, and returns how it is to be remembered.
    pub(super) fn judge_reuse(
        &mut self,
        sent: &mut Sent,
        relation: Relation,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Relation {
        if let Some((next, _)) = self.history.next(setting.mtu)
            && next - sent.at == 1 << 16
            && sent.at & 0xffff == 0
            && !matches!(relation, Relation::Repeat(_))
        {
            let (expected, actual) = (psn_of(next), sent.psn());
            let violation = Violation::PsnDuplicate { expected, actual };
            self.numbering.reuse = judge.error(violation, || vec![Cause::PsnTruncated.into()]);
            self.history = Default::default();
            return Relation::Next;
        }
        if matches!(relation, Relation::Late(_) | Relation::Forgotten) {
            self.judge_jump_back(sent, setting, judge);
        }
        let index = match relation {
            Relation::Clash(index) => index,
            Relation::Repeat(index) if self.is_new_after_all(sent, index, judge.place) => index,
            _ => return relation,
        };
        if self.blame_resumed_read(sent, index, setting, judge) {
            return Relation::Repeat(index);
        }
        let earlier = self.history.sent[index];
        // The responder dropped the earlier one, so its PSN was still free.
        let replaces_faulty = earlier.at == sent.at
            && judge.leading.is_none()
            && !self.numbering.has_changed_once
            && earlier.fault.is_some_and(|key| {
                Some(key) != self.numbering.fault() && judge.findings.is_silent_drop(key)
            });
        if !replaces_faulty {
            self.blame_reuse(
                sent,
                &earlier,
                index + 1 == self.history.sent.len(),
                setting,
                judge,
            );
        }
        Relation::Clash(index)
    }

    /// Equal headers are a retransmission, unless the PSN is known or seen to stand still.
    fn is_new_after_all(&mut self, sent: &Sent, index: usize, place: Place) -> bool {
        let earlier = &self.history.sent[index];
        let has_other_data = earlier.has_other_data(sent);
        let is_newest = index + 1 == self.history.sent.len() && earlier.at == sent.at;
        let is_in_step = self.numbering.is_stuck() && !self.is_mirrored(sent, earlier, place);
        let is_middle = !sent.opcode.position().starts() && !sent.opcode.position().ends();
        let is_unanswered = self.acked.is_none_or(|acked| acked <= sent.at);
        if has_other_data
            && is_unanswered
            && !self.numbering.is_stuck()
            && place.is_later_by(STANDSTILL_PACE, self.last)
            && !std::mem::replace(&mut self.numbering.has_changed_once, true)
        {
            return false;
        }
        is_newest
            && (has_other_data && !self.numbering.has_advanced
                || is_in_step && (is_middle || !self.numbering.has_advanced))
    }

    fn blame_reuse(
        &mut self,
        sent: &Sent,
        earlier: &Sent,
        is_newest: bool,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let expected = self.next_psn(setting.mtu).unwrap_or_default();
        let actual = sent.psn();
        let causes = || causes::read_psns(earlier, sent, setting.mtu_sent);
        let violation = Violation::PsnDuplicate { expected, actual };
        let is_first = self.numbering.reuse.is_none();
        self.numbering.reuse = judge.error(violation, causes);
        if is_first
            && let Some(draft) = self.numbering.reuse.and_then(|key| judge.findings.get(key))
        {
            let (opcode, frame) = (earlier.opcode, earlier.frame);
            let remark =
                format!("PSN {actual} belongs to another request, the {opcode} of frame {frame}");
            draft.claim.remarks.push(remark);
        }
        // Two requests with equal headers do not yet show that the PSN stands still.
        if let Some(draft) = self.numbering.reuse.and_then(|key| judge.findings.get(key)) {
            let is_open = is_first
                && earlier.has_headers_of(sent)
                && !self.numbering.has_changed_once
                && judge.place.is_later_by(STANDSTILL_PACE, self.last);
            draft.claim.possible = is_open;
            draft.claim.remarks.retain(|remark| remark != OR_OTHER_DATA);
            draft
                .claim
                .remarks
                .extend(is_open.then(|| OR_OTHER_DATA.to_owned()));
        }
        if self.numbering.has_changed_once && !self.numbering.has_advanced {
            judge.withdraw(Rule::RecoveryOtherData);
        }
        if earlier.at == sent.at && !std::mem::replace(&mut self.numbering.shares_psns, true) {
            judge.withdraw(Rule::OpcodeSequence);
        }
        if is_newest && earlier.at == sent.at {
            let is_within = is_within_message(earlier, sent);
            self.numbering.reused_in_message |= is_within;
            self.numbering.reused_across_messages |= !is_within;
            self.numbering.name_pattern(judge);
        }
    }

    /// The response to a READ shows, by its path MTU, that the next request came too early.
    pub(super) fn find_overlap(
        &mut self,
        index: usize,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let Some(next) = self.history.overlapping(index, setting.mtu) else {
            return;
        };
        let read = self.history.sent[index];
        let end = read.end(setting.mtu).0;
        let (expected, actual) = (psn_of(end), next.psn());
        let place = Place {
            frame: next.frame,
            ..Place::default()
        };
        let violation = Violation::PsnDuplicate { expected, actual };
        let causes = || causes::read_psns(&read, next, setting.mtu_sent);
        self.numbering.reuse = judge.back_at(place).error(violation, causes);
        self.numbering.is_shown_by_responses = true;
    }

    /// The same request again and again, although each copy is acknowledged.
    pub(super) fn suspect_standstill(
        &mut self,
        earlier: &Sent,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let is_acked = self.acked.is_some_and(|acked| acked > earlier.at);
        let (answers, rounds) = &mut self.numbering.rounds;
        *rounds +=
            u64::from(std::mem::replace(answers, self.responses.count) != self.responses.count);
        let rounds = *rounds;
        if self.numbering.has_advanced
            || self.has_rival
            || setting.lossy
            || earlier.is_read()
            || !is_acked
            // With no IP ID, one retransmission that was mirrored looks like three.
            || rounds < STANDSTILL_ACKS + u64::from(earlier.ip_id == 0)
        {
            return;
        }
        let is_paced = judge.place.is_later_by(STANDSTILL_PACE, self.last);
        let known = self.numbering.standstill.and_then(|(_, key)| key);
        let key = known.or_else(|| is_paced.then(|| self.blame_standstill(judge)).flatten());
        self.numbering.standstill = Some((judge.place, key));
    }

    /// Takes back what rests on the responses being this flow's.
    pub fn doubt_responses(&mut self, judge: &mut Judge<'_>) {
        self.has_rival = true;
        let standstill = self.numbering.standstill.take().and_then(|(_, key)| key);
        let overlap = self
            .numbering
            .reuse
            .take_if(|_| self.numbering.is_shown_by_responses);
        for key in [standstill, overlap, self.losses.take_blame()]
            .into_iter()
            .flatten()
        {
            judge.findings.withdraw(key);
        }
    }

    pub(super) fn settle_standstill(&mut self, judge: &mut Judge<'_>) {
        if let Some((place, None)) = self.numbering.standstill {
            self.blame_standstill(&mut judge.back_at(place));
        }
    }

    fn blame_standstill(&self, judge: &mut Judge<'_>) -> Option<FindingKey> {
        let actual = psn_of(self.first?);
        let violation = Violation::PsnDuplicate {
            expected: actual + 1,
            actual,
        };
        let key = judge.error(violation, || vec![Cause::PsnNeverAdvances.into()])?;
        let claim = &mut judge.findings.get(key)?.claim;
        claim.tally = Tally::Uncounted;
        claim.text =
            "one request is sent again and again, although it is acknowledged each time".into();
        claim.possible = true;
        claim
            .remarks
            .push("or else the sender does not get the ACKs, or does not accept them".to_owned());
        Some(key)
    }
}

fn is_within_message(earlier: &Sent, sent: &Sent) -> bool {
    !earlier.opcode.position().ends() && !sent.opcode.position().starts()
}
