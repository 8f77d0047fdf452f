//! Gaps in the PSNs: lost on the wire and retransmitted, lost or misplaced by the sniffer, or skipped
//! by a sender that then ignores the NAK.

use std::collections::VecDeque;
use std::ops::Range;

use super::history::{At, Sent, psn_of};
use super::silence::unless_sure;
use super::skips::blame_lost;
use super::{Setting, Silence, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::report::seen_by_program;
use crate::diagnose::{FindingKey, Place};
use crate::rules::{Cause, Rule, Severity, Status, Violation};

/// An older gap is judged by what is known of it so far.
const MAX_HOLES: usize = 32;
/// No sender has this many first packets under way without one reaching the sniffer.
const WIDE_GAP: At = 256;

const WAITS: &str = "the responder waits for one PSN, and drops every later request";

/// The things that are said under `psn.ahead`.
#[derive(Clone, Copy)]
enum Gap {
    Recovered,
    Retransmitted,
    Unexplained,
    StillOpen,
    Unseen,
}

#[derive(Debug)]
struct Hole {
    psns: Range<At>,
    missing: u64,
    place: Place,
    is_uc: bool,
}

/// A sequence NAK whose PSN has not been sent again.
#[derive(Clone, Copy, Debug)]
struct Unheeded {
    at: At,
    place: Place,
    /// The requests beyond that PSN since the NAK, and the first of them.
    sent_after: u64,
    /// One of them had been sent before.
    went_back: bool,
    first_after: Option<(At, Place)>,
    blamed: Option<FindingKey>,
}

impl Unheeded {
    fn remark(&self) -> String {
        let (place, psn) = (self.place, psn_of(self.at));
        format!("the NAK at {place} asks for PSN {psn}, which never comes")
    }
}

#[derive(Debug, Default)]
pub struct Losses {
    holes: VecDeque<Hole>,
    /// Requests that came late, unasked for. What follows tells whether they were retransmitted.
    late: Option<(Place, u64)>,
    unheeded: Option<Unheeded>,
    /// The PSNs that were outstanding at the newest sequence NAK.
    naked: Range<At>,
    /// The most requests that were seen to be in flight.
    pub window: u64,
}

impl Losses {
    /// Whether no NAK and no late request waits for what follows.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.late.is_none() && self.unheeded.is_none()
    }

    pub fn open_hole(
        &mut self,
        psns: Range<At>,
        is_uc: bool,
        acked: Option<At>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        if self.holes.len() == MAX_HOLES
            && let Some(oldest) = self.holes.pop_front()
        {
            oldest.report(acked, setting, judge);
        }
        self.holes.push_back(Hole {
            missing: (psns.end - psns.start) as u64,
            psns,
            place: judge.place,
            is_uc,
        });
    }

    pub fn fill(
        &mut self,
        sent: &Sent,
        is_rewound: bool,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let Some(index) = self
            .holes
            .iter()
            .position(|hole| hole.psns.contains(&sent.at))
        else {
            return;
        };
        let hole = &mut self.holes[index];
        let span = (sent.end(setting.mtu).1 - sent.at) as u64;
        hole.missing = hole.missing.saturating_sub(span);
        if hole.missing == 0 {
            self.holes.remove(index);
        }
        if !is_rewound && !self.naked.contains(&sent.at) {
            self.late.get_or_insert((judge.place, 0)).1 += 1;
        }
    }

    /// The first PSN of the gap that ends right before `at`.
    pub fn hole_before(&self, at: At) -> Option<At> {
        let hole = self.holes.iter().find(|hole| hole.psns.end == at)?;
        Some(hole.psns.start)
    }

    /// The newest sequence NAK was the responder's mistake.
    pub fn forget_nak(&mut self, judge: &mut Judge<'_>) {
        if let Some(key) = self.take_blame() {
            judge.findings.withdraw(key);
        }
        (self.unheeded, self.late) = (None, None);
    }

    pub fn take_blame(&mut self) -> Option<FindingKey> {
        self.unheeded.as_mut()?.blamed.take()
    }

    /// A request came again.
    pub fn retransmitted(&mut self, judge: &mut Judge<'_>) {
        if let Some((place, count)) = self.late.take() {
            let claim = || Claim::new(Tally::Of("request"), "got lost on the wire and came again");
            judge
                .back_at(place)
                .tally(Rule::PsnAhead, Gap::Retransmitted as u8, count, claim);
        }
        let claim = || {
            Claim::new(
                Tally::Of("request"),
                "came again, as after a loss or a timeout",
            )
        };
        judge.mention(Rule::PsnDuplicate, None, claim);
    }

    /// A new request came.
    pub fn go_on(&mut self, judge: &mut Judge<'_>) {
        if let Some((place, count)) = self.late.take() {
            let claim = || {
                Claim::new(
                    Tally::Of("request"),
                    "came after later ones, and drew no NAK",
                )
            };
            judge
                .back_at(place)
                .tally(Rule::CaptureReordered, 0, count, claim);
        }
    }

    /// The responder has, or was sent again, everything up to `at`.
    pub fn recover(&mut self, at: At, judge: &mut Judge<'_>) {
        let Some(nak) = self.unheeded.take_if(|nak| nak.at <= at) else {
            return;
        };
        self.window = self.window.max(nak.sent_after);
        if let Some(key) = nak.blamed {
            judge.findings.withdraw(key);
        }
        let text = "reported loss on the wire, and the sender went back as it should";
        let claim = || Claim::new(Tally::Of("sequence NAK"), text);
        judge
            .back_at(nak.place)
            .tally(Rule::PsnAhead, Gap::Recovered as u8, 1, claim);
    }
}

impl Hole {
    fn report(&self, acked: Option<At>, setting: Setting<'_>, judge: &mut Judge<'_>) {
        if setting.lossy || acked.is_some_and(|acked| acked >= self.psns.end) {
            return missed_by_capture(self.missing, &mut judge.back_at(self.place));
        }
        if self.is_uc {
            return blame_lost(self.missing, setting, &mut judge.back_at(self.place));
        }
        let text = match setting.is_first_hand {
            true => "never reached the responder",
            false => "went missing; no response tells whether on the wire or in the capture",
        };
        let claim = || Claim::new(Tally::Of("PSN"), text);
        let mut judge = judge.back_at(self.place);
        judge.tally(Rule::PsnAhead, Gap::Unexplained as u8, self.missing, claim);
    }
}

pub fn missed_by_capture(count: u64, judge: &mut Judge<'_>) {
    let claim = || {
        Claim::new(
            Tally::Of("PSN"),
            "went by on the wire and did not reach the capture",
        )
    };
    judge.tally(Rule::CaptureLoss, 0, count, claim);
}

impl Stream {
    pub(super) fn take_sequence_nak(
        &mut self,
        at: At,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let owner = self.history.owner(at, setting.mtu);
        let dropped = owner.and_then(|index| self.history.sent[index].fault);
        if let Some(fault) = self.numbering.fault().or(dropped) {
            if let Some(draft) = judge.findings.get(fault) {
                draft.follow_on(Rule::PsnAhead, judge.place, "drew a sequence NAK");
            }
            return;
        }
        let is_known = self.losses.unheeded.is_some_and(|nak| nak.at == at);
        let is_stale = self.acked.is_some_and(|acked| acked > at);
        if is_known || is_stale || self.refusals.waits_at(at) {
            return;
        }
        let next = self.history.next(setting.mtu);
        self.losses.naked = at..next.map_or(at, |(least, _)| least);
        self.losses.late = None;
        self.owe(at, None, judge.place);
        self.losses.unheeded = Some(Unheeded {
            at,
            place: judge.place,
            sent_after: 0,
            went_back: false,
            first_after: None,
            blamed: None,
        });
        if self.is_wide_of_start(at) {
            self.blame_unheeded(setting, judge);
        }
    }

    /// The responder still waits for the agreed first PSN, and the sender began far from it.
    fn is_wide_of_start(&self, naked: At) -> bool {
        self.numbering.agreed == Some(naked)
            && self.first.is_some_and(|first| first - naked > WIDE_GAP)
    }

    pub(super) fn follow_nak(&mut self, sent: &Sent, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let Some(nak) = &mut self.losses.unheeded else {
            return;
        };
        if (sent.at..sent.end(setting.mtu).1).contains(&nak.at) {
            let at = nak.at;
            return self.losses.recover(at, judge);
        }
        if sent.at > nak.at {
            nak.sent_after += 1;
            nak.went_back |= sent.at < self.losses.naked.end;
            nak.first_after.get_or_insert((sent.at, judge.place));
            if nak.sent_after > 1 && judge.place.is_later_by(Silence::AT_THE_END, nak.place) {
                self.blame_unheeded(setting, judge);
            }
        }
    }

    fn blame_unheeded(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let Some(nak) = self.losses.unheeded else {
            return;
        };
        if nak.blamed.is_some() || setting.lossy {
            return;
        }
        self.withdraw_silence(judge);
        let (cause, (actual, place)) =
            match (self.is_wide_of_start(nak.at), self.first, nak.first_after) {
                (true, Some(first), _) => (Cause::PsnStartAhead, (first, nak.place)),
                // It goes back, but only to its own first PSN.
                (_, Some(first), _)
                    if [Some(nak.at), Some(first)].contains(&self.numbering.agreed)
                        && nak.at < first
                        && nak.went_back =>
                {
                    (Cause::PsnStartAhead, (first, nak.place))
                }
                (_, _, Some(after)) => (Cause::PsnNakIgnored, after),
                _ => return,
            };
        let (expected, actual) = (psn_of(nak.at), psn_of(actual));
        let mut judge = judge.back_at(place);
        let blamed = judge.error(Violation::PsnAhead { expected, actual }, || {
            vec![cause.into()]
        });
        if let Some(draft) = blamed.and_then(|key| judge.findings.get(key)) {
            // It may have been raised for the gaps alone, as a warning.
            (draft.claim.severity, draft.claim.possible) = (Some(Severity::Error), false);
            draft.claim.tally = Tally::Uncounted;
            draft.claim.text = WAITS.into();
            draft.claim.remarks = vec![nak.remark(), seen_by_program(Status::RetryExceeded)];
            draft.claim = self.unless_ambiguous(draft.claim.clone());
        }
        self.losses.unheeded = Some(Unheeded { blamed, ..nak });
    }

    /// The sender had nothing more to send when the NAK came, and did not go back.
    pub(super) fn blame_unheeded_in_silence(
        &mut self,
        then: String,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let Some(nak) = self.losses.unheeded.filter(|nak| nak.blamed.is_none()) else {
            return;
        };
        let (expected, actual) = (psn_of(nak.at), psn_of(self.last_at));
        let claim = Claim::new(Tally::Uncounted, WAITS)
            .severity(Severity::Error)
            .evidence(Violation::PsnAhead { expected, actual }.evidence())
            .remark(format!("{}; {then}", nak.remark()));
        let claim = || self.unless_ambiguous(unless_sure(claim, setting.is_first_hand));
        if let Some((key, draft)) = judge.back_at(nak.place).blame(Rule::PsnAhead, None, claim) {
            draft.explain(vec![Cause::PsnNakIgnored.into()]);
            self.blamed_silence = Some(key).filter(|_| self.skips.fault().is_none());
        }
    }

    /// For responses whose requests are not in the capture.
    pub fn settle_unseen(&self, judge: &mut Judge<'_>) {
        if self.losses.unheeded.is_some() {
            let claim = || {
                Claim::new(
                    Tally::Of("sequence NAK"),
                    "reported loss among requests that were not seen",
                )
            };
            judge.tally(Rule::PsnAhead, Gap::Unseen as u8, 1, claim);
        }
    }

    pub(super) fn settle_losses(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        self.losses.go_on(judge);
        // What was in flight when the NAK came proves nothing.
        let in_flight = (2 * self.losses.window).max(3);
        let is_late = |nak: Unheeded| {
            nak.sent_after > 0 && self.last.is_later_by(Silence::AT_THE_END, nak.place)
        };
        // A sniffer that loses packets may have lost the retransmission too.
        let is_excused = |nak: Unheeded| {
            let mut holes = self.losses.holes.iter();
            holes.any(|hole| {
                hole.psns.start < nak.at || nak.went_back && hole.psns != (nak.at..nak.at + 1)
            })
        };
        if self
            .losses
            .unheeded
            .is_some_and(|nak| !is_excused(nak) && (nak.sent_after > in_flight || is_late(nak)))
        {
            self.blame_unheeded(setting, judge);
        }
        match self.losses.unheeded {
            Some(nak)
                if nak
                    .blamed
                    .or(self.blamed_silence)
                    .or(self.skips.fault())
                    .is_some() =>
            {
                self.stalled = None;
                self.losses
                    .holes
                    .retain(|hole| !hole.psns.contains(&nak.at));
            }
            Some(nak) => {
                let text = match setting.lossy {
                    true => "had no retransmission; frames were lost on the observing side",
                    false => "had no retransmission yet when the traffic ended",
                };
                let claim = Claim::new(Tally::Of("sequence NAK"), text);
                // A capture may end anywhere, but a responder is stopped when its test is over.
                let claim = || match setting.is_first_hand && !setting.lossy {
                    true => claim.severity(Severity::Warning).remark(format!(
                        "no request from PSN {} on was executed",
                        psn_of(nak.at)
                    )),
                    false => claim,
                };
                judge
                    .back_at(nak.place)
                    .tally(Rule::PsnAhead, Gap::StillOpen as u8, 1, claim);
            }
            None => {}
        }
        for hole in self
            .losses
            .holes
            .iter()
            .filter(|_| self.skips.fault().is_none())
        {
            hole.report(self.acked, setting, judge);
        }
    }
}
