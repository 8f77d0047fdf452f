//! What a response says of the requests, and whether it is the right answer.

use super::history::{At, Sent, possible, psn_of};
use super::lately::Lately;
use super::losses::missed_by_capture;
use super::responder::blame_responder;
use super::{FAR, Setting, Stream};
use crate::diagnose::Place;
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::rules::response::{self, Awaited};
use crate::rules::{Cause, Check, Rule, Severity, Violation};
use crate::wire::{Aeth, Mtu, Nak, Operation, Packet, Psn, Syndrome};

#[derive(Debug, Default)]
pub struct Responses {
    pub count: u64,
    /// The first response, if it was for a PSN that had not been sent.
    first_unasked: Option<(Violation, Place)>,
    /// How many were for the very next PSN, and how many for one nowhere near.
    one_beyond: u64,
    astray: u64,
    strays: Option<Box<Strays>>,
    /// How many had another PSN than the one before. A sniffer's copies prove nothing.
    distinct: u64,
    newest: Option<At>,
    pub last: Place,
    /// The PSN of the READ response that should come next, within a READ.
    pub next_response: Option<At>,
}

/// Positive responses in a row, each for another PSN that is nowhere near a request.
#[derive(Debug)]
struct Strays {
    first: (Violation, Place),
    count: u64,
    /// The newest one's PSN, and the next request's by then.
    newest: (At, At),
}

impl Strays {
    /// Fewer may be left over from an earlier connection.
    const ENOUGH: u64 = 3;
}

impl Responses {
    /// One counts only after a new request, since a sniffer may have lost all that lay between.
    #[cold]
    fn take_stray(&mut self, at: At, next: At, first: (Violation, Place)) {
        let (count, newest) = (1, (at, next));
        let strays = (self.strays).get_or_insert_with(|| {
            Box::new(Strays {
                first,
                count,
                newest,
            })
        });
        if strays.newest.0 != at && strays.newest.1 != next {
            (strays.count, strays.newest) = (strays.count + 1, newest);
        }
    }

    /// Whether a READ response with this PSN has left one out.
    #[inline(always)]
    pub fn is_passed_over_by(&self, at: At) -> bool {
        self.next_response.is_some_and(|expected| at > expected)
    }
}

impl Stream {
    /// `judge` is for the requester's flow.
    pub fn take_response(
        &mut self,
        packet: &Packet<'_>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let at = self.at(packet.psn());
        let aeth = packet.headers.aeth;
        let syndrome = aeth.map(|aeth| aeth.syndrome);
        let is_positive = syndrome.is_none_or(Syndrome::is_ack);
        if aeth.is_none() && packet.opcode().operation() != Operation::ReadResponse {
            return;
        }
        self.judge_responder(packet, setting, judge);
        if is_positive && self.is_from_before_restart(at) {
            return;
        }
        self.responses.count += 1;
        self.responses.distinct += u64::from(self.responses.newest.replace(at) != Some(at));
        self.responses.last = judge.place;
        self.withdraw_silence(judge);
        self.judge_restart(at, !is_positive, setting, judge);
        if let Some(Aeth { msn, .. }) = aeth.filter(|_| is_positive) {
            self.doubt_wrong_start(at, msn, setting.params, judge);
        }
        let is_near = self.is_near(at, is_positive, setting, judge.place);
        if is_near {
            let end = at + At::from(is_positive);
            self.cover(end, judge);
            if self.numbering.fault().is_none() && !self.predictions.is_empty() {
                let is_fatal = matches!(syndrome, Some(Syndrome::Nak(nak)) if nak != Nak::Sequence);
                let executed = if is_fatal {
                    self.start_of_message(at)
                } else {
                    end
                };
                let is_sure = !self.has_rival && !setting.lossy;
                (self.predictions).settle_before(executed, is_sure, setting, judge);
            }
        }
        self.reactions.take_response(at, syndrome, judge);
        match syndrome {
            Some(Syndrome::Nak(Nak::Sequence)) => self.take_sequence_nak(at, setting, judge),
            Some(Syndrome::Nak(nak)) => self.take_fatal_nak(nak, at, setting, judge),
            Some(Syndrome::Rnr(timer)) => self.take_rnr_nak(timer, at, judge),
            _ if is_near => {
                self.follow_read(packet, at, judge);
                self.compare_memory(packet, setting, judge);
            }
            _ => {}
        }
    }

    /// Keeps count of responses for PSNs that were not sent. One alone is the sniffer's doing.
    #[inline]
    fn is_near(&mut self, at: At, is_positive: bool, setting: Setting<'_>, place: Place) -> bool {
        let Some(((_, next), oldest)) = self
            .history
            .next(setting.mtu)
            .zip(self.history.sent.front())
        else {
            return true;
        };
        let floor = match self.numbering.start {
            Some(start) => start - 1,
            // Most responses are for the newest request, and the oldest has long left the cache.
            None if at == next - 1 => at,
            None => oldest.at - FAR,
        };
        let is_near = (floor..next + FAR).contains(&at);
        if is_positive && (at >= next || !is_near) {
            let unasked = Violation::ResponseUnasked {
                next: psn_of(next),
                actual: psn_of(at),
            };
            self.responses.one_beyond += u64::from(at == next);
            self.responses.astray += u64::from(!is_near);
            // With very much in flight, a right response is behind all that is remembered.
            if !is_near
                && self
                    .acked
                    .is_some_and(|acked| !(acked - FAR..next).contains(&at))
            {
                self.responses.take_stray(at, next, (unasked, place));
            }
            if self.responses.count == 1 {
                self.responses.first_unasked = Some((unasked, place));
            }
        }
        if is_near {
            (self.responses.strays).take_if(|strays| strays.count < Strays::ENOUGH);
        }
        is_near
    }

    /// The responder has taken every request before `end`.
    #[inline]
    fn cover(&mut self, end: At, judge: &mut Judge<'_>) {
        let in_flight = self.history.sent.len() - self.history.count_up_to(end - 1);
        self.losses.window = self.losses.window.max(in_flight as u64);
        if let Some((before, now)) = self.acked.or(self.first).zip(judge.place.time) {
            (self.lately.get_or_insert_with(|| Lately::new(before, now))).follow(before, now);
        }
        self.acked = Some(self.acked.map_or(end, |acked| acked.max(end)));
        self.losses.recover(end - 1, judge);
        self.refusals.cover(end, judge);
        self.stalled.take_if(|stall| stall.sent.at < end);
        self.skips.cover(end, judge);
        self.owed.take_if(|owed| owed.last < end);
    }

    #[inline]
    fn follow_read(&mut self, packet: &Packet<'_>, at: At, judge: &mut Judge<'_>) {
        if packet.opcode().operation() != Operation::ReadResponse {
            return;
        }
        if self.responses.is_passed_over_by(at) {
            let text = "passed over a READ response that the wire or the capture lost";
            judge.tally(Rule::ResponseMissing, 0, 1, || {
                Claim::new(Tally::Of("response"), text)
            });
        }
        self.responses.next_response = (!packet.opcode().position().ends()).then_some(at + 1);
    }

    /// Whether a response fits the request that has its PSN.
    pub fn check_response(
        &mut self,
        packet: &Packet<'_>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) -> Check {
        let Some(index) = self.request_of(packet, setting.mtu) else {
            return Check::Unknown;
        };
        if self.numbering.fault().is_none() {
            self.find_overlap(index, setting, judge);
        }
        self.fit(packet, index, setting)
    }

    /// The index of the request that a response must fit. A plain ACK fits any.
    #[inline(always)]
    pub(super) fn request_of(&self, packet: &Packet<'_>, mtu: Option<Mtu>) -> Option<usize> {
        let is_moot = self.has_rival || packet.opcode().operation() == Operation::Acknowledge;
        (!is_moot).then(|| self.history.owner(self.at(packet.psn()), mtu))?
    }

    pub(super) fn fit(&self, packet: &Packet<'_>, index: usize, setting: Setting<'_>) -> Check {
        let at = self.at(packet.psn());
        let request = &self.history.sent[index];
        let is_surely_its = at < request.end(setting.mtu).0;
        let is_cut = request.is_read() && request.target.is_none();
        if self.numbering.fault().is_some()
            || request.fault.is_some()
            || request.reshaped
            || is_cut
            || !is_surely_its
        {
            return Check::Unknown;
        }
        let mtu = setting.params.connection.mtu.or(setting.mtu);
        let checks = possible(mtu)
            .map(|mtu| response::answers_request(packet, &awaited(request, packet, mtu)));
        checks
            .reduce(|kept, check| {
                if check == Check::Pass || kept != Check::Pass {
                    check
                } else {
                    kept
                }
            })
            .unwrap_or(Check::Unknown)
    }

    pub(super) fn settle_responses(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let Some((_, next)) = self.history.next(setting.mtu) else {
            return;
        };
        if self.has_rival
            || self.numbering.fault().is_some()
            || self.blame_unasked(next, setting, judge)
        {
            return;
        }
        self.blame_strays(setting, judge);
        if let Some(beyond) = self
            .acked
            .map(|acked| acked - next)
            .filter(|beyond| *beyond > 0)
        {
            missed_by_capture(beyond as u64, &mut judge.back_at(self.responses.last));
        }
    }

    fn blame_strays(&self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let strays = self.responses.strays.as_deref();
        if let Some(strays) = strays.filter(|it| it.count >= Strays::ENOUGH && !setting.lossy) {
            let (violation, place) = strays.first;
            let count = self.responses.astray;
            let text = format!("{count} responses are for PSNs that had not been sent");
            let claim = Claim::new(Tally::Uncounted, text).evidence(violation.evidence());
            blame_responder(Rule::ResponseUnasked, place, claim, setting, judge);
        }
    }

    /// Whether the responses end before this request, and more followed than can be in flight.
    pub fn is_unheard_from(&self, psn: Psn) -> bool {
        const ENOUGH: usize = 3;
        let from = self.at(psn);
        let since = self
            .history
            .sent
            .range(self.history.count_up_to(from - 1)..);
        self.acked.is_some_and(|acked| acked <= from)
            && self.last_at - from > 2 * self.losses.window as At
            && since.filter(|sent| sent.needs_response).count() >= ENOUGH
    }

    /// Only if every response was for a PSN that had not been sent.
    fn blame_unasked(&self, next: At, setting: Setting<'_>, judge: &mut Judge<'_>) -> bool {
        let answers = &self.responses;
        let is_off_by_one =
            answers.one_beyond == answers.count && answers.distinct > 2 && self.acked > Some(next);
        let is_astray = answers.astray == answers.count && answers.count > 1;
        let Some((violation, place)) = answers
            .first_unasked
            .filter(|_| (is_off_by_one || is_astray) && !setting.lossy)
        else {
            return false;
        };
        let text = format!(
            "all {} responses are for PSNs that had not been sent",
            answers.count
        );
        let claim = Claim::new(Tally::Uncounted, text).evidence(violation.evidence());
        let claim = claim.causes(is_off_by_one.then(|| Cause::ResponseNextPsn.into()));
        let claim = match is_astray || self.numbering.start.is_some() {
            true => claim,
            false => claim
                .severity(Severity::Warning)
                .remark("or else the sniffer stores each ACK before its request"),
        };
        blame_responder(Rule::ResponseUnasked, place, claim, setting, judge);
        true
    }
}

fn awaited(request: &Sent, response: &Packet<'_>, mtu: Mtu) -> Awaited {
    // It may be the retry of a tail, whose response need not open with First.
    let may_be_tail =
        request.is_read() && !request.original && !response.opcode().position().starts();
    let skipped = u32::from(may_be_tail);
    let len = request.target.map_or(0, |target| target.len);
    Awaited {
        operation: request.opcode.operation(),
        first_psn: request.psn() - skipped,
        len: len.saturating_add(skipped * mtu.bytes()),
        mtu: Some(mtu),
    }
}
