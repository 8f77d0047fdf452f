//! One flow's ICRCs: how many were good, and the finding about the bad ones.

use super::findings::{Claim, Findings, Tally};
use super::icrc::Search;
pub use super::icrc::Senders;
use super::judge::Judge;
use super::{FindingKey, Reason};
use crate::capture::UnknownByte;
use crate::rules::Rule;
use crate::rules::framing::icrc_right;
use crate::wire::{Frame, Icrc, Malformed, Packet, Roce, icrc};

/// The frame under judgement has bytes that are X or Z, if `first` is one.
pub fn blame_unknown(first: Option<UnknownByte>, judge: &mut Judge<'_>) {
    let Some(UnknownByte { offset, place }) = first else {
        return;
    };
    judge.mention(Rule::DataUnknown, None, || {
        Claim::new(Tally::Of("frame"), "had X or Z in valid bytes").remark(format!(
            "the first is byte {offset}, at {place}; such bytes are read as zero, and the ICRC is not checked"
        ))
    });
}

#[derive(Debug, Default)]
pub struct Integrity {
    search: Search,
    pub good: u64,
    bad: u64,
    /// How many were bad when the explanation was last taken.
    explained_at: u64,
    has_cause: bool,
    finding: Option<FindingKey>,
}

impl Integrity {
    #[inline]
    pub fn note_good(&mut self, senders: &mut Senders, judge: &Judge<'_>) {
        self.good += 1;
        if let Some((observation, roce)) = &judge.packet {
            self.search.note_good(senders, observation.bytes, roce);
        }
    }

    pub fn note_bad(
        &mut self,
        frame: &Frame<'_>,
        roce: &Roce<'_>,
        icrc: Icrc,
        senders: &mut Senders,
        judge: &mut Judge<'_>,
    ) {
        self.bad += 1;
        self.search.observe(senders, frame, roce, judge.place.frame);
        self.finding = icrc_right(icrc)
            .violation()
            .and_then(|v| judge.violation(v, Vec::new));
        if self.bad <= 16 || self.bad.is_power_of_two() {
            self.refresh(judge.findings);
        }
    }

    /// Whether a good packet need only be counted, and has the length that its headers give.
    #[inline(always)]
    pub fn is_routine(&self) -> bool {
        self.bad == 0 && !self.search.is_young()
    }

    #[inline(always)]
    pub fn count_good(&mut self) {
        self.good += 1;
        self.search.count_good();
    }

    pub fn has_cause(&self) -> bool {
        self.has_cause
    }

    /// The finding, if no mistake of the sender explains it.
    pub fn corruption(&self) -> Option<FindingKey> {
        self.finding.filter(|_| !self.has_cause)
    }

    pub fn refresh(&mut self, findings: &mut Findings) {
        let packets = self.good + self.bad;
        let Some(draft) = self.finding.and_then(|key| findings.get(key)) else {
            return;
        };
        if std::mem::replace(&mut self.explained_at, packets) == packets {
            return;
        }
        let explanation = self.search.explanation();
        draft.set_unexplained(explanation.unexplained);
        self.has_cause = !explanation.causes.is_empty();
        let causes = explanation.causes.into_iter();
        draft.claim.causes = causes
            .map(|(cause, detail)| {
                Reason::new(cause, format!("{}: {detail}", cause.entry().summary))
            })
            .collect();
        draft.claim.possible = explanation.possible;
        draft.claim.remarks = explanation
            .corruption
            .into_iter()
            .chain(explanation.doubt)
            .collect();
        draft.claim.advice = (!self.has_cause && self.good > 0)
            .then_some("Look for what damages packets: timing, a FIFO, a cable or a switch.");
    }

    /// The packet from its BTH to its pad, wherever the ICRC search says that it ends.
    #[inline(always)]
    pub fn packet<'a>(&self, frame: &Frame<'a>, roce: &Roce<'a>) -> Result<Packet<'a>, Malformed> {
        let mended = (self.bad > 0).then(|| self.search.mended_len(frame, roce));
        let len = mended.flatten().map_or(roce.len, |len| len + icrc::LEN);
        roce.with_len(len).packet()
    }
}
