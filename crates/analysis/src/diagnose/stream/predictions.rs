//! What the analyser says that a responder would do, held against what this one did.

use super::Stream;
use super::history::{At, psn_of};
use super::responder::blame_responder;
use super::{FAR_AFTER_PAUSE, Setting};
use crate::diagnose::FindingKey;
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::rules::Rule;
use crate::wire::Psn;

#[derive(Debug, Default)]
pub struct Predictions {
    /// Findings that rest on what the peer is thought to want. Its ACK of the PSN disproves them.
    pub presumed: Vec<(FindingKey, Psn)>,
    /// Findings that are sure, with a request that should be refused for each, and its frame.
    refusals: Vec<(FindingKey, Psn, u64)>,
}

impl Predictions {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.presumed.is_empty() && self.refusals.is_empty()
    }

    /// The request has come again without its errors, so an ACK says nothing of the earlier form.
    pub fn mend(&mut self, mended: Psn, judge: &Judge<'_>) {
        let is_error = |key| judge.findings.is_error(key);
        (self.presumed).retain(|&(key, psn)| psn != mended || !is_error(key));
    }

    /// The responder has executed every request before `end`.
    pub fn settle_before(
        &mut self,
        end: At,
        is_sure: bool,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let is_taken = |psn: Psn| psn.is_before(psn_of(end));
        for (key, _) in self.presumed.extract_if(.., |(_, psn)| is_taken(*psn)) {
            judge.findings.disprove(key);
        }
        // If the response's own ICRC is wrong too, it is the capture that changes packets.
        let is_damaged = (judge.since..judge.findings.touched.len()).any(|index| {
            let draft = judge.findings.get(judge.findings.touched[index]);
            draft.is_some_and(|draft| draft.topic.rule == Rule::IcrcMismatch)
        });
        for (key, _, frame) in self.refusals.extract_if(.., |(_, psn, _)| is_taken(*psn)) {
            if let Some(draft) = judge.findings.get(key).filter(|_| is_sure) {
                draft.accepted.get_or_insert((frame, judge.place));
                if draft.topic.rule == Rule::IcrcMismatch && !is_damaged {
                    let text = "acknowledged a request with a wrong ICRC";
                    let claim = Claim::new(Tally::Of("response"), text).remark(format!(
                        "the request is frame {frame}; or else only the capture has it damaged"
                    ));
                    let rule = Rule::ResponderIcrcUnchecked;
                    blame_responder(rule, judge.place, claim, setting, judge);
                }
            }
        }
    }
}

impl Stream {
    pub fn presume(&mut self, key: Option<FindingKey>, psn: Psn) {
        let presumed = &mut self.predictions.presumed;
        if let Some(key) = key.filter(|key| presumed.iter().all(|(known, _)| known != key)) {
            presumed.push((key, psn));
        }
    }

    /// Whether [`Self::predict`] has anything to do for a packet that broke no rule.
    pub fn has_predictions(&self) -> bool {
        !self.predictions.refusals.is_empty()
    }

    /// Notes for which faults the request that has just been judged should be refused.
    pub fn predict(&mut self, psn: Psn, setting: Setting<'_>, judge: &Judge<'_>) {
        let faults = &judge.findings.touched[judge.since..];
        let at = self.at(psn);
        // The responder may have had a good copy of one that was seen before.
        let is_first_copy = match self.history.owner(at, setting.mtu) {
            Some(index) => self.history.sent[index].frame == judge.place.frame,
            None => (self.history.next(setting.mtu))
                .is_none_or(|(next, _)| (next..next + FAR_AFTER_PAUSE).contains(&at)),
        };
        let refusals = &mut self.predictions.refusals;
        refusals.retain(|(key, known, _)| *known != psn || faults.contains(key));
        for &key in faults.iter().filter(|_| is_first_copy) {
            if judge.findings.is_prediction(key) && refusals.iter().all(|known| known.0 != key) {
                refusals.push((key, psn, judge.place.frame));
            }
        }
    }

    /// Where the message begins that has this PSN. A NIC may refuse it at any of its packets.
    pub(super) fn start_of_message(&self, at: At) -> At {
        let up_to = self.history.sent.range(..self.history.count_up_to(at));
        let mut same = up_to
            .rev()
            .take_while(|sent| sent.at == at || !sent.opcode.position().ends());
        let start = same.find(|sent| sent.opcode.position().starts());
        start.map_or(at, |sent| sent.at)
    }
}
