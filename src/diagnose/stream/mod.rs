//! The requests of one flow and the answers to them, followed by PSN.
//!
//! An error needs evidence that no loss, repetition or reordering, on the wire or in the
//! sniffer, could have made. All else is a note.

mod answers;
mod history;
mod losses;
mod numbering;
mod refusals;
mod start;

use std::time::Duration;

pub use history::Sent;

use super::findings::{Claim, Tally};
use super::judge::Judge;
use super::report::seen_by_program;
use super::terms::Terms;
use super::{FindingKey, Place};
use crate::rules::{OpenMessage, Rule, Severity, Status};
use crate::wire::{Mtu, Psn};
use history::{At, History, Relation, psn_of, unwrap};

/// A step in PSNs beyond which a packet is taken for one of another connection.
const FAR: At = 1 << 16;
/// The same after a pause.
const FAR_AFTER_PAUSE: At = 1 << 10;
const PAUSE: Duration = Duration::from_secs(1);
/// A requester gives up after seven retries.
const MOST_TRIES: u64 = 8;

/// What the stream is judged by.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    pub terms: &'a Terms,
    /// The path MTU by which the sender counts a READ's PSNs.
    pub mtu: Option<Mtu>,
    /// The observer itself has lost frames since the flow began.
    pub lossy: bool,
}

#[derive(Debug, Default)]
pub struct Stream {
    history: History,
    /// The first request seen.
    first: Option<At>,
    /// The first PSN that no answer has covered.
    acked: Option<At>,
    last: Place,
    last_at: At,
    /// Retransmissions are under way, from this PSN.
    rewound_to: Option<At>,
    /// The sender's IP ID tells its transmissions apart.
    ids_vary: bool,
    /// Another flow has much the same PSNs, so the answers may be meant for that one.
    pub has_rival: bool,
    stalled: Option<Stall>,
    /// Findings that rest on what the peer is thought to want. Its ACK of the PSN disproves them.
    presumed: Vec<(FindingKey, Psn)>,
    numbering: numbering::Numbering,
    losses: losses::Losses,
    answers: answers::Answers,
    refusals: refusals::Refusals,
}

/// The request that the sender keeps going back to, and where it was last sent.
#[derive(Clone, Copy, Debug)]
struct Stall {
    sent: Sent,
    tries: u64,
    place: Place,
}

/// Where a request stands, and what it is to be checked against.
#[derive(Clone, Copy, Debug)]
pub struct Admitted {
    pub sent: Sent,
    relation: Relation,
    pub open: Option<OpenMessage>,
}

impl Admitted {
    pub fn is_new(&self) -> bool {
        !matches!(self.relation, Relation::Repeat(_) | Relation::Forgotten)
    }

    pub fn is_forgotten(&self) -> bool {
        self.relation == Relation::Forgotten
    }
}

/// A request that cannot belong with those before it.
#[derive(Clone, Copy, Debug)]
pub struct Break {
    pub is_ahead: bool,
    pub after_pause: bool,
}

impl Stream {
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn next_psn(&self, mtu: Option<Mtu>) -> Option<Psn> {
        self.history.next(mtu).map(|(least, _)| psn_of(least))
    }

    pub fn was_answered(&self) -> bool {
        self.answers.count > 0
    }

    fn at(&self, psn: Psn) -> At {
        let newest = self.history.sent.back().map(|sent| sent.at);
        unwrap(psn, newest.or(self.acked).unwrap_or(psn.value().into()))
    }

    /// Whether an answer with this PSN is likely to be for these requests.
    pub fn expects(&self, psn: Psn) -> bool {
        const BEFORE: At = 1024;
        const BEYOND: At = 4096;
        let Some((oldest, newest)) = self.history.sent.front().zip(self.history.sent.back()) else {
            return false;
        };
        let end = newest.end(None).1.min(newest.at + FAR);
        (oldest.at - BEFORE..end + BEYOND).contains(&self.at(psn))
            || self.numbering.before_restart == Some(psn + 1)
    }

    pub fn presume(&mut self, key: Option<FindingKey>, psn: Psn) {
        if let Some(key) = key.filter(|key| self.presumed.iter().all(|(known, _)| known != key)) {
            self.presumed.push((key, psn));
        }
    }

    /// The flow was held against a connection that is not its own.
    pub fn forget_terms(&mut self) {
        self.numbering = Default::default();
        self.presumed.clear();
        self.losses = Default::default();
    }

    /// Whether this request looks like the start of a new life of the sender.
    pub fn breaks_at(&self, sent: &Sent, place: Place, setting: Setting<'_>) -> Option<Break> {
        let (least, most) = self.history.next(setting.mtu)?;
        let at = self.at(sent.psn());
        if (least..=most).contains(&at) || self.numbering.is_mended_by(sent.psn()) {
            return None;
        }
        let after_pause = place.is_later_by(PAUSE, self.last);
        let sent = Sent { at, ..*sent };
        let relation = self.history.relate(&sent, setting.mtu);
        let is_outstanding = (self.acked.unwrap_or(least)..least).contains(&at);
        let distance = (least - at).max(at - most);
        let is_break = match relation {
            Relation::Repeat(_) => false,
            Relation::Clash(index) => self.is_rerun(&sent, index, after_pause, setting.terms),
            _ if is_outstanding => false,
            _ if after_pause => distance > FAR_AFTER_PAUSE,
            _ => distance > FAR,
        };
        is_break.then_some(Break {
            is_ahead: at > most,
            after_pause,
        })
    }

    /// Judges what is still open, and begins again as if nothing had been seen.
    pub fn restart(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let before_restart = self.next_psn(setting.mtu);
        self.settle(setting, judge);
        self.numbering.before_restart = before_restart;
        self.numbering.is_restarted = true;
    }

    /// Places a request among the others, and judges its PSN.
    pub fn admit(&mut self, sent: Sent, setting: Setting<'_>, judge: &mut Judge<'_>) -> Admitted {
        self.follow_wrong_start(sent.psn(), judge);
        let mut sent = Sent {
            at: self.at(sent.psn()),
            ..sent
        };
        let mut relation = match self.first {
            None => self.begin(sent.at, setting, judge),
            Some(_) => self.history.relate(&sent, setting.mtu),
        };
        if relation != Relation::Next {
            relation = self.judge_reuse(&mut sent, relation, setting, judge);
        }
        let open = self.open_before(&sent, relation, setting.mtu);
        sent.original = open.is_some();
        match relation {
            Relation::Repeat(index) => self.repeat(&sent, index, setting, judge),
            Relation::Forgotten => self.losses.resent(judge),
            Relation::Clash(_) => {}
            Relation::Late(_) => {
                self.numbering.advance(judge);
                self.losses
                    .fill(&sent, self.rewound_to.is_some(), setting, judge);
            }
            Relation::Next => self.advance(&sent, judge),
            Relation::Ahead(from) => {
                self.advance(&sent, judge);
                self.losses
                    .open_hole(from..sent.at, self.acked, setting, judge);
            }
        }
        self.follow_nak(&sent, setting, judge);
        self.follow_refusals(&sent, judge);
        (self.last, self.last_at) = (judge.place, sent.at);
        if sent.opcode.operation().needs_own_response()
            && setting.terms.receiver().read_depth.is_some()
        {
            sent.unanswered = self.unanswered_reads();
        }
        Admitted {
            sent,
            relation,
            open,
        }
    }

    /// Remembers a request once it has been checked. `open` is what is open after it.
    pub fn record(
        &mut self,
        admitted: Admitted,
        open: Option<OpenMessage>,
        depth: usize,
        judge: &mut Judge<'_>,
    ) {
        let fault = judge.leading;
        let sent = Sent {
            open,
            fault,
            ..admitted.sent
        };
        if fault.is_none() && !matches!(admitted.relation, Relation::Next | Relation::Ahead(_)) {
            // The sender mended it, so an ACK says nothing of the earlier form.
            let is_error = |key| judge.findings.is_error(key);
            self.presumed
                .retain(|&(key, psn)| psn != sent.psn() || !is_error(key));
        }
        let history = &mut self.history;
        match admitted.relation {
            Relation::Next | Relation::Ahead(_) => history.insert(history.sent.len(), sent, depth),
            Relation::Late(index) => history.insert(index, sent, depth),
            Relation::Clash(index) if history.sent[index].at == sent.at => {
                history.sent[index] = sent
            }
            Relation::Clash(index) => history.insert(index + 1, sent, depth),
            Relation::Repeat(index) => history.sent[index].fault = fault,
            Relation::Forgotten => {}
        }
        self.tie_early_nak(&sent, judge);
    }

    fn open_before(
        &self,
        sent: &Sent,
        relation: Relation,
        mtu: Option<Mtu>,
    ) -> Option<OpenMessage> {
        match relation {
            Relation::Clash(index) if self.numbering.is_stuck() => {
                let before = &self.history.sent[index];
                let continues = !before.opcode.position().ends();
                before
                    .open
                    .filter(|_| continues != sent.opcode.position().starts())
            }
            // Which packet of the message it is cannot be told.
            Relation::Next if self.numbering.is_stuck() => None,
            Relation::Clash(_) => None,
            Relation::Repeat(_) | Relation::Late(_) if self.numbering.is_stuck() => None,
            _ if self.numbering.start == Some(sent.at) => Some(OpenMessage::None),
            _ => self.history.predecessor(sent.at, mtu)?.open,
        }
    }

    fn advance(&mut self, sent: &Sent, judge: &mut Judge<'_>) {
        if let Some(newest) = self.history.sent.back() {
            self.ids_vary |= newest.ip_id != sent.ip_id;
            self.numbering.advance(judge);
        }
        self.losses.go_on(judge);
        self.rewound_to = None;
        self.stalled = None;
    }

    fn is_mirrored(&self, sent: &Sent, earlier: &Sent, place: Place) -> bool {
        const AT_ONCE: Duration = Duration::from_micros(2);
        let is_at_once = place.since(self.last).is_some_and(|wait| wait <= AT_ONCE);
        let is_second = !earlier.mirrored && (sent.ip_id != 0 || is_at_once);
        sent.ip_id == earlier.ip_id && (self.ids_vary || is_second)
    }

    fn repeat(&mut self, sent: &Sent, index: usize, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let is_mirrored = self.is_mirrored(sent, &self.history.sent[index], judge.place);
        let earlier = &mut self.history.sent[index];
        earlier.mirrored = is_mirrored;
        if is_mirrored {
            let claim = || Claim::new(Tally::Of("request"), "came twice in the capture");
            judge.mention(Rule::CaptureDuplicate, None, claim);
            return;
        }
        earlier.ip_id = sent.ip_id;

        let end_of = |read: &Sent| read.target.map(|t| t.va.wrapping_add(t.len.into()));
        earlier.reshaped |= end_of(earlier) != end_of(sent);
        let earlier = *earlier;
        if sent.at <= self.last_at && self.acked.is_none_or(|acked| acked <= sent.at) {
            // Only going back to the same PSN uses up the retries.
            let before = self
                .stalled
                .filter(|stall| stall.sent.at == sent.at)
                .map_or(1, |stall| stall.tries);
            self.stalled = Some(Stall {
                sent: Sent {
                    at: sent.at,
                    ..earlier
                },
                tries: before + 1,
                place: judge.place,
            });
        }
        self.rewound_to = Some(self.rewound_to.map_or(sent.at, |at| at.min(sent.at)));
        self.losses.resent(judge);
        self.suspect_standstill(&earlier, setting, judge);
    }

    fn unanswered_reads(&self) -> u8 {
        let newest_first = self.history.sent.iter().rev().take(u8::MAX.into());
        let open = newest_first.take_while(|sent| self.acked.is_none_or(|acked| acked <= sent.at));
        let reads = open.filter(|sent| sent.opcode.operation().needs_own_response());
        reads.count() as u8
    }

    /// Judges what was left open, and forgets everything.
    pub fn settle(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        self.settle_standstill(judge);
        self.settle_answers(setting, judge);
        self.settle_losses(setting, judge);
        self.settle_stall(setting.terms, judge);
        *self = Stream::default();
    }

    fn settle_stall(&mut self, terms: &Terms, judge: &mut Judge<'_>) {
        let is_moot = self.has_rival || self.refusals.explain_silence();
        let Some(Stall { sent, tries, place }) = self
            .stalled
            .filter(|stall| stall.tries >= MOST_TRIES && !is_moot)
        else {
            return;
        };
        let earlier_fault = self.history.sent.iter().find_map(|earlier| earlier.fault);
        let fault = sent.fault.or(self.numbering.fault()).or(earlier_fault);
        let seen = seen_by_program(Status::RetryExceeded);
        if let Some(draft) = fault.and_then(|key| judge.findings.get(key)) {
            draft.follow_on(
                Rule::RetryExceeded,
                place,
                "went unanswered until the retries ran out",
            );
            draft.claim.remarks.push(seen);
            return;
        }
        let psn = sent.psn();
        let text =
            format!("the request with PSN {psn} was sent {tries} times and never acknowledged");
        let claim = Claim::new(Tally::Uncounted, text).remark(seen);
        let claim = match self.was_answered() || terms.shows_both_directions() {
            true => claim,
            false => claim
                .severity(Severity::Warning)
                .remark("the capture may lack the other direction"),
        };
        judge
            .back_at(place)
            .blame(Rule::RetryExceeded, None, || claim);
    }
}
