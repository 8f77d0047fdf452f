//! The requests of one flow and the responses to them, followed by PSN.
//!
//! An error needs evidence that no loss, repetition or reordering, on the wire or in the
//! sniffer, could have made. All else is a note.

mod lately;
mod losses;
mod numbering;
mod pairing;
mod predictions;
mod reactions;
mod refusals;
mod responder;
mod responses;
mod retransmissions;
mod routine;
mod seal;
mod silence;
mod skips;
mod spills;
mod stall;
mod start;

use std::ops::Range;
use std::time::Duration;

pub use super::history::Sent;
pub use seal::Seal;
pub use silence::Silence;

use super::findings::Limit;
use super::history::{self, At, History, Relation, psn_of, unwrap};
use super::judge::Judge;
use super::neighbours::Span;
use super::parameters::Parameters;
use super::{FindingKey, Place, causes};
use crate::connect::spec::SenderSpec;
use crate::rules::{OpenMessage, Violation};
use crate::wire::{Mtu, Opcode, Psn};

/// A step in PSNs beyond which a packet is taken for one of another connection.
const FAR: At = 1 << 16;
/// The same after a pause.
const FAR_AFTER_PAUSE: At = 1 << 10;
const PAUSE: Duration = Duration::from_secs(1);

/// What the stream is judged by.
#[derive(Clone, Copy, Debug)]
pub struct Setting<'a> {
    pub params: &'a Parameters,
    pub sender: &'a SenderSpec,
    /// The path MTU by which the sender counts a READ's PSNs.
    pub mtu: Option<Mtu>,
    /// The observer itself has lost frames since the flow began.
    pub lossy: bool,
    /// The frame after which it last did.
    pub last_gap: Option<u64>,
    /// The observer is the receiver, so no sniffer can have lost a frame unnoticed.
    pub is_first_hand: bool,
    /// The path MTU that the sender's own packets show.
    pub mtu_sent: Option<Mtu>,
    pub silence: Silence,
}

#[derive(Debug, Default)]
pub struct Stream {
    history: History,
    /// The first request seen.
    first: Option<At>,
    /// The first PSN that no response has covered.
    acked: Option<At>,
    lately: Option<lately::Lately>,
    last: Place,
    last_at: At,
    /// Retransmissions are under way, from this PSN.
    rewound_to: Option<At>,
    /// The sender's IP ID tells its transmissions apart.
    ids_vary: bool,
    /// Another flow has much the same PSNs, so the responses may be meant for that one.
    pub has_rival: bool,
    pub pairing: pairing::Pairing,
    /// The responder sends requests too, so the sender's program can learn of an arrival early.
    pub peer_sends: bool,
    stalled: Option<stall::Stall>,
    predictions: predictions::Predictions,
    owed: Option<silence::Owed>,
    /// What was made of a silence. It is taken back if the flow goes on.
    blamed_silence: Option<FindingKey>,
    skips: skips::Skips,
    numbering: numbering::Numbering,
    losses: losses::Losses,
    responses: responses::Responses,
    refusals: refusals::Refusals,
    reactions: reactions::Reactions,
    responder: responder::Responder,
    shadow: Option<Box<spills::Shadow>>,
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

    pub fn is_next(&self) -> bool {
        self.relation == Relation::Next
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

    /// Whether the responses that were seen fall short of the newest request.
    pub fn awaits_response(&self) -> bool {
        let newest = self.history.sent.back().zip(self.acked);
        newest
            .is_some_and(|(sent, acked)| acked <= sent.at || self.responses.next_response.is_some())
    }

    pub fn was_answered(&self) -> bool {
        self.responses.count > 0
    }

    #[inline(always)]
    fn at(&self, psn: Psn) -> At {
        let newest = self.history.sent.back().map(|sent| sent.at);
        unwrap(psn, newest.or(self.acked).unwrap_or(psn.value().into()))
    }

    /// Whether a response with this PSN is likely to be for these requests.
    pub fn expects(&self, psn: Psn) -> bool {
        self.expected().contains(&self.at(psn))
            || !self.history.sent.is_empty() && self.numbering.before_restart == Some(psn + 1)
    }

    fn expected(&self) -> Range<At> {
        const BEFORE: At = 1024;
        const BEYOND: At = 4096;
        let ends = self.history.sent.front().zip(self.history.sent.back());
        ends.map_or(0..0, |(oldest, newest)| {
            oldest.at - BEFORE..newest.end(None).1.min(newest.at + FAR) + BEYOND
        })
    }

    /// Holds every PSN that it expects.
    pub fn expected_span(&self) -> Span {
        match (self.numbering.before_restart, self.expected()) {
            (None, expected) => Span::between(expected.start, expected.end),
            (Some(_), _) => Span::ALL,
        }
    }

    /// Forgets the acknowledged requests, as far as they lie beyond this depth.
    pub fn forget_acknowledged(&mut self, depth: usize) {
        let acknowledged = self.acked.map_or(0, |at| self.history.count_up_to(at - 1));
        (self.history).forget_beyond(self.history.sent.len() - acknowledged + depth);
    }

    /// The flow was held against a connection that is not its own.
    pub fn forget_params(&mut self) {
        self.numbering = Default::default();
        self.predictions = Default::default();
        self.losses = Default::default();
    }

    /// Whether this request looks like the start of a new life of the sender.
    #[inline]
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
            Relation::Repeat(index) => {
                self.is_rerun_with_other_data(&sent, index, after_pause, setting.params)
            }
            Relation::Clash(index) => self.is_rerun(&sent, index, after_pause, setting.params),
            _ if is_outstanding => false,
            _ if after_pause => distance > FAR_AFTER_PAUSE,
            _ => distance > FAR && !(at < least && self.may_go_back_to(at)),
        };
        is_break.then_some(Break {
            is_ahead: at > most,
            after_pause,
        })
    }

    /// Whether a retransmission may begin or go on there. The very first PSN suggests a restart.
    fn may_go_back_to(&self, at: At) -> bool {
        (self.lately.as_ref()).is_some_and(|lately| at >= lately.unacknowledged)
            && self.first.is_some_and(|first| at > first)
            || (self.last_at..self.last_at + FAR_AFTER_PAUSE).contains(&at)
    }

    /// Judges what is still open, and begins again as if nothing had been seen.
    pub fn restart(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let before_restart = self.next_psn(setting.mtu);
        let is_sudden = !judge.place.is_later_by(PAUSE, self.last);
        let fatal = self.responder.fatal.filter(|_| is_sudden);
        self.settle(None, setting, judge);
        self.responder.fatal = fatal;
        self.numbering.may_be_retransmission = is_sudden;
        self.numbering.before_restart = before_restart;
        self.numbering.is_restarted = true;
    }

    /// Places a request among the others, and judges its PSN.
    #[inline(always)]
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
        let is_copy = matches!(relation, Relation::Repeat(index)
            if self.history.sent[index].vantage != sent.vantage);
        match relation {
            Relation::Repeat(index) => self.repeat(&sent, index, setting, judge),
            Relation::Forgotten => {
                self.losses.retransmitted(judge);
                judge.findings.reach(Limit::Requests, judge.place);
            }
            Relation::Clash(_) => {}
            Relation::Late(_) => {
                self.numbering.advance(judge);
                self.skips.forget(judge);
                self.losses
                    .fill(&sent, self.rewound_to.is_some(), setting, judge);
            }
            Relation::Next => self.advance(&sent, judge),
            Relation::Ahead(from) => {
                self.advance(&sent, judge);
                self.take_gap(from, &sent, setting, judge);
            }
        }
        // A copy from the far side of a router may come after the response to the original.
        if !is_copy {
            self.show_request_to_responder(sent.at, relation);
            self.end_silence(&sent, relation, judge);
            self.follow_nak(&sent, setting, judge);
            self.follow_refusals(&sent, judge);
            self.follow_rnr_nak(&sent, relation, setting, judge);
            self.judge_reaction(&sent, relation, setting, judge);
        }
        sent.unanswered = self.note_last(sent.opcode, sent.at, judge.place, setting.params);
        Admitted {
            sent,
            relation,
            open,
        }
    }

    /// Returns how many READs and atomics are unanswered, if that matters.
    #[inline(always)]
    fn note_last(&mut self, opcode: Opcode, at: At, place: Place, params: &Parameters) -> u8 {
        (self.last, self.last_at) = (place, at);
        match opcode.operation().needs_own_response() && params.receiver().read_depth.is_some() {
            true => self.unanswered_reads(),
            false => 0,
        }
    }

    /// Remembers a request once it has been checked. `open` is what is open after it.
    #[inline(always)]
    pub fn record(
        &mut self,
        admitted: Admitted,
        open: Option<OpenMessage>,
        depth: usize,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let fault = judge.leading;
        let sent = Sent {
            open,
            fault,
            ..admitted.sent
        };
        if fault.is_none() && !matches!(admitted.relation, Relation::Next | Relation::Ahead(_)) {
            self.predictions.mend(sent.psn(), judge);
        }
        let history = &mut self.history;
        match admitted.relation {
            Relation::Next | Relation::Ahead(_) => history.insert(history.sent.len(), sent, depth),
            Relation::Late(index) => history.insert(index, sent, depth),
            Relation::Clash(index) if history.sent[index].at == sent.at => {
                history.replace(index, sent)
            }
            Relation::Clash(index) => history.insert(index + 1, sent, depth),
            Relation::Repeat(index) => history.sent[index].fault = fault,
            Relation::Forgotten => {}
        }
        if let Relation::Late(_) = admitted.relation {
            self.judge_successor(&sent, judge);
            let index = self.history.owner(sent.at, setting.mtu);
            if let Some(index) = index.filter(|_| self.numbering.fault().is_none()) {
                self.find_overlap(index, setting, judge);
            }
        }
        self.tie_early_nak(&sent, judge);
    }

    /// The request after a late one came when it was not known what it had to continue.
    fn judge_successor(&self, late: &Sent, judge: &mut Judge<'_>) -> Option<FindingKey> {
        let next = self.history.sent.get(self.history.count_up_to(late.at))?;
        let is_sound = |sent: &Sent| sent.fault.is_none() && sent.opcode.is_reliable();
        let is_adjacent = next.at == late.at + 1 && !late.is_read() && !self.numbering.shares_psns;
        let is_broken = late.opcode.position().ends() != next.opcode.position().starts();
        (is_adjacent && is_broken && is_sound(late) && is_sound(next)).then_some(())?;
        let violation = Violation::OpcodeSequence {
            open: late.open?,
            opcode: next.opcode,
        };
        let place = Place {
            frame: next.frame,
            ..Place::default()
        };
        (judge.back_at(place)).violation(violation, || causes::of_violation(violation, None, 0))
    }

    #[inline(always)]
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
            _ if self.numbering.shares_psns => None,
            Relation::Clash(_) => None,
            _ => self.open_after(self.history.predecessor(sent.at, mtu), sent.at),
        }
    }

    #[inline(always)]
    fn open_after(&self, predecessor: Option<&Sent>, at: At) -> Option<OpenMessage> {
        match self.numbering.start == Some(at) {
            true => Some(OpenMessage::None),
            false => predecessor?.open,
        }
    }

    fn advance(&mut self, sent: &Sent, judge: &mut Judge<'_>) {
        if !self.history.sent.is_empty() {
            self.compare_ip_id(sent);
            self.numbering.advance(judge);
        }
        self.losses.go_on(judge);
        self.rewound_to = None;
        self.stalled = None;
    }

    #[inline(always)]
    fn compare_ip_id(&mut self, sent: &Sent) {
        self.ids_vary |=
            (self.history.sent.back()).is_some_and(|newest| newest.ip_id != sent.ip_id);
    }

    fn unanswered_reads(&self) -> u8 {
        let newest_first = self.history.sent.iter().rev().take(u8::MAX.into());
        let open = newest_first.take_while(|sent| self.acked.is_none_or(|acked| acked <= sent.at));
        let reads = open.filter(|sent| sent.opcode.operation().needs_own_response());
        reads.count() as u8
    }

    /// Judges what was left open, and forgets everything. `fault` may be why nothing is answered.
    pub fn settle(
        &mut self,
        fault: Option<FindingKey>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        self.settle_responder(setting, judge);
        self.settle_standstill(judge);
        self.settle_responses(setting, judge);
        self.judge_silence(setting, judge);
        self.judge_abrupt_end(setting, judge);
        self.settle_losses(setting, judge);
        self.settle_stall(fault, setting, judge);
        *self = Stream::default();
    }
}
