//! When a sender retransmits after a NAK that no injected fault caused.
//!
//! A capture cannot show that the NAK reached the sender, so these findings are warnings.

use super::history::{At, Relation, Sent};
use super::{PAUSE, Setting, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::recovery::naks::{Repeats, mistimed};
use crate::diagnose::{FindingKey, Place};
use crate::rules::{Rule, Severity};
use crate::wire::Syndrome;

#[derive(Debug, Default)]
pub struct Reactions {
    /// The newest NAK, until the reaction to it has been judged.
    nak: Option<(At, Syndrome, Place)>,
    repeats: Repeats,
    /// The finding about a retransmission after a fatal NAK.
    after_fatal: Option<FindingKey>,
}

impl Reactions {
    /// Whether no reaction is awaited or in doubt.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.nak.is_none() && self.after_fatal.is_none()
    }

    pub fn take_response(&mut self, at: At, syndrome: Option<Syndrome>, judge: &mut Judge<'_>) {
        self.nak = (syndrome.filter(|it| !it.is_ack())).map(|nak| (at, nak, judge.place));
        // Only a queue pair that was reset responds again, so that was a new connection.
        if let Some(key) = self.after_fatal.take() {
            judge.findings.withdraw(key);
        }
    }
}

impl Stream {
    pub(super) fn judge_reaction(
        &mut self,
        sent: &Sent,
        relation: Relation,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        let (_, nak, place) = self.reactions.nak.filter(|(at, ..)| *at == sent.at)?;
        let is_retransmission = match relation {
            Relation::Repeat(index) => !self.history.sent[index].mirrored,
            _ => matches!(relation, Relation::Late(_)),
        };
        // Without a wait, the sniffer has stored the NAK before its request.
        let waited = judge.place.since(place).filter(|wait| !wait.is_zero());
        let waited =
            waited.filter(|_| is_retransmission && !setting.lossy && !self.is_ambiguous())?;
        let (mistake, is_fatal) = (
            mistimed(setting.sender, nak, waited),
            self.refusals.has_failed(),
        );
        // Retransmissions that cross a fatal NAK may be followed by ones that ignore it.
        self.reactions
            .nak
            .take_if(|_| !is_fatal || mistake.is_some());
        let rule = mistake.as_ref().map(|(rule, _)| *rule);
        let excuse = (self.reactions.repeats).excuse(nak, rule, setting.sender.adaptive, true);
        let is_new_run = is_fatal && judge.place.is_later_by(PAUSE, self.last);
        let (rule, deed) = mistake.filter(|_| excuse.is_none() && !is_new_run)?;
        let claim = || {
            let text = format!("after {nak} for PSN {}, the sender {deed}", sent.psn());
            let remark = format!("the NAK is at {place}; it may not have reached the sender");
            (Claim::new(Tally::Uncounted, text).severity(Severity::Warning)).remark(remark)
        };
        let (key, _) = judge.blame(rule, None, claim)?;
        self.reactions.after_fatal = (rule == Rule::RecoveryAfterFatal).then_some(key);
        None
    }
}
