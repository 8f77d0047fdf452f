//! Gaps in the PSNs that no retransmission mends: those of UC, and those that a sender makes.

use super::history::{At, Sent, psn_of};
use super::{Setting, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::{FindingKey, Place};
use crate::rules::{Cause, Rule, Severity, Violation};
use crate::wire::Transport;

/// So many gaps across which the IP ID rises by one are not the work of a sniffer.
const WITH_IP_IDS: u64 = 3;
/// So many gaps of one width, evenly spaced, are not chance.
const EVENLY_SPACED: u64 = 8;

/// A run of gaps that are alike.
#[derive(Debug, Default)]
pub struct Skips {
    run: Option<Run>,
    blamed: Option<FindingKey>,
}

#[derive(Clone, Copy, Debug)]
struct Run {
    /// The first PSN that is missing, and the one that came in its place.
    first: (At, At),
    place: Place,
    newest: At,
    period: Option<At>,
    gaps: u64,
    is_even: bool,
    has_ip_ids: bool,
}

impl Skips {
    /// Whether every gap has been acknowledged.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.run.is_none()
    }

    /// A gap was filled after all.
    pub fn forget(&mut self, judge: &mut Judge<'_>) {
        if let Some(key) = std::mem::take(self).blamed {
            judge.findings.withdraw(key);
        }
    }

    #[inline]
    pub fn cover(&mut self, end: At, judge: &mut Judge<'_>) {
        if self.run.is_some_and(|run| run.first.0 < end) {
            self.forget(judge);
        }
    }

    pub fn fault(&self) -> Option<FindingKey> {
        self.blamed
    }

    fn add(&mut self, from: At, at: At, has_ip_ids: bool, place: Place) -> Run {
        let longer = self.run.map(|run| Run {
            newest: from,
            period: Some(from - run.newest),
            gaps: run.gaps + 1,
            is_even: run.is_even
                && at - from == run.first.1 - run.first.0
                && run.period.is_none_or(|period| period == from - run.newest),
            has_ip_ids: run.has_ip_ids && has_ip_ids,
            ..run
        });
        let longer = longer.filter(|run| run.is_even || run.has_ip_ids);
        *self.run.insert(longer.unwrap_or(Run {
            first: (from, at),
            place,
            newest: from,
            period: None,
            gaps: 1,
            is_even: true,
            has_ip_ids,
        }))
    }
}

impl Stream {
    /// The PSNs from `from` up to this request were not seen.
    pub(super) fn take_gap(
        &mut self,
        from: At,
        sent: &Sent,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let is_uc = sent.opcode.transport() == Some(Transport::Uc);
        if is_uc && setting.is_first_hand && !setting.lossy {
            return blame_lost((sent.at - from) as u64, setting, judge);
        }
        if self.skips.blamed.is_some() {
            return;
        }
        let hole = from..sent.at;
        (self.losses).open_hole(hole, is_uc, self.acked, setting, judge);
        // How many PSNs a READ takes is not always known.
        let before = self.history.sent.back().filter(|before| !before.is_read());
        if let Some(before) = before.filter(|_| !is_uc && !setting.lossy) {
            let has_ip_ids = sent.ip_id == before.ip_id.wrapping_add(1);
            let run = self.skips.add(from, sent.at, has_ip_ids, judge.place);
            self.judge_skips(run, setting, judge);
        }
    }

    fn judge_skips(&mut self, run: Run, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let has_ip_ids = run.has_ip_ids && run.gaps >= WITH_IP_IDS;
        let is_even = run.is_even && run.gaps >= EVENLY_SPACED;
        if self.numbering.fault().is_some() || !(has_ip_ids || is_even) {
            return;
        }
        let (expected, actual) = (psn_of(run.first.0), psn_of(run.first.1));
        let text =
            "the PSNs have gap after gap, and a responder drops every request after the first";
        let mut claim = Claim::new(Tally::Uncounted, text)
            .evidence(Violation::PsnAhead { expected, actual }.evidence())
            .causes([Cause::PsnSkips.into()]);
        claim.possible = !has_ip_ids && !setting.is_first_hand;
        let claim = match claim.possible {
            true => (claim.severity(Severity::Warning))
                .remark("or else the capture has only every few packets"),
            false => claim.severity(Severity::Error),
        };
        let mut judge = judge.back_at(run.place);
        self.skips.blamed = judge
            .blame(Rule::PsnAhead, None, || claim)
            .map(|(key, _)| key);
    }
}

/// So many packets of a UC flow were not seen, and the observer knows of no loss of its own.
pub fn blame_lost(count: u64, setting: Setting<'_>, judge: &mut Judge<'_>) {
    let claim = || match setting.is_first_hand {
        true => Claim::new(
            Tally::Of("packet"),
            "never arrived, and UC does not retransmit",
        )
        .remark("the receiving side lost no frame itself"),
        false => Claim::new(
            Tally::Of("packet"),
            "went missing, and UC does not retransmit",
        )
        .severity(Severity::Warning)
        .remark("or else only the capture lost them"),
    };
    if let Some((_, draft)) = judge.blame(Rule::UcLost, None, claim) {
        draft.count += count - 1;
    }
}
