//! A responder's mistakes with PSNs and with its own state.
//!
//! A sniffer can lose, copy and swap responses, but cannot make their PSNs and MSNs contradict
//! each other. Only such a contradiction is an error.

use super::history::{At, Relation, psn_of};
use super::{Setting, Stream};
use crate::diagnose::findings::{Claim, Tally};
use crate::diagnose::judge::Judge;
use crate::diagnose::{Origin, Place, Subject};
use crate::rules::{Evidence, Rule, Severity};
use crate::wire::{Aeth, Nak, Operation, Packet, Psn, Syndrome};

/// What the responder has said so far that a later response may contradict.
#[derive(Debug, Default)]
pub struct Responder {
    echo: Option<Echo>,
    /// The plain ACK with the highest PSN, and its MSN.
    newest_ack: Option<(At, Psn)>,
    /// A request from before that PSN has come since.
    duplicate: Option<At>,
    pub fatal: Option<Fatal>,
}

/// A sequence NAK with the PSN of the first request after a gap.
#[derive(Clone, Copy, Debug)]
struct Echo {
    at: At,
    /// The first PSN of the gap.
    missing: At,
    msn: Psn,
    place: Place,
    /// No later request had been seen that could have drawn it.
    is_unprovoked: bool,
    /// A request of the gap has come since.
    is_filled: bool,
}

/// A NAK that has ended the connection.
#[derive(Clone, Copy, Debug)]
pub struct Fatal {
    psn: Psn,
    place: Place,
    /// The newest request since.
    asked: Option<Psn>,
}

fn psns(subject: &str, expected: At, actual: At) -> Evidence {
    Evidence {
        subject: subject.to_owned(),
        expected: psn_of(expected).to_string(),
        actual: psn_of(actual).to_string(),
    }
}

/// `judge` is for the requester's flow. The finding is about the other direction.
pub(super) fn blame_responder(
    rule: Rule,
    place: Place,
    claim: Claim,
    setting: Setting<'_>,
    judge: &mut Judge<'_>,
) {
    let mut judge = judge.back_at(place);
    judge.subject = Subject {
        path: judge.subject.path.reversed(),
        qpn: setting.params.sender().qpn,
    };
    // One that is sure stands for those that were only likely.
    if let Some((_, draft)) = judge.blame(rule, None, || claim.clone())
        && claim.severity.unwrap_or(rule.entry().severity) > draft.severity()
    {
        draft.claim = claim;
    }
}

impl Responder {
    /// Whether a plain ACK has had a higher PSN.
    #[inline(always)]
    pub fn has_acked_beyond(&self, at: At) -> bool {
        self.newest_ack.is_some_and(|(newest, _)| at < newest)
    }

    /// Whether it has sent no NAK that a later response may contradict.
    #[inline(always)]
    pub fn is_calm(&self) -> bool {
        self.echo.is_none() && self.fatal.is_none()
    }
}

impl Stream {
    /// Whether the responses are surely this flow's, and the PSNs mean what they seem to.
    pub(super) fn can_judge_responder(&self, setting: Setting<'_>) -> bool {
        !self.has_rival && !setting.lossy
    }

    #[inline(always)]
    pub(super) fn show_request_to_responder(&mut self, at: At, relation: Relation) {
        let responder = &mut self.responder;
        if let Some(echo) = &mut responder.echo {
            echo.is_filled |= (echo.missing..echo.at).contains(&at);
        }
        // A sniffer may have stored such a request late.
        if matches!(relation, Relation::Late(_)) {
            return;
        }
        if responder.has_acked_beyond(at) {
            responder.duplicate = Some(at);
        }
        if let Some(fatal) = &mut responder.fatal {
            fatal.asked = Some(psn_of(at));
        }
    }

    /// Comes before the response is taken at its word.
    pub(super) fn judge_responder(
        &mut self,
        packet: &Packet<'_>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let Some(Aeth { syndrome, msn }) = packet.headers.aeth else {
            return;
        };
        if !self.can_judge_responder(setting) {
            self.responder = Responder::default();
            return;
        }
        let (at, msn) = (self.at(packet.psn()), Psn::new(msn));
        match syndrome {
            Syndrome::Nak(Nak::Sequence) => self.suspect_echo(at, msn, setting, judge.place),
            Syndrome::Nak(_) if self.history.owner(at, setting.mtu).is_some() => {
                self.responder.fatal.get_or_insert(Fatal {
                    psn: packet.psn(),
                    place: judge.place,
                    asked: None,
                });
            }
            _ if syndrome.is_ack() => {
                let is_plain = packet.opcode().operation() == Operation::Acknowledge;
                self.judge_after_fatal(packet.psn(), setting, judge);
                self.judge_echo(at, is_plain.then_some(msn), setting, judge);
                if is_plain {
                    self.judge_duplicate_ack(at, msn, setting, judge);
                }
            }
            _ => {}
        }
    }

    fn suspect_echo(&mut self, at: At, msn: Psn, setting: Setting<'_>, place: Place) {
        let request = (self.history.owner(at, setting.mtu)).map(|index| &self.history.sent[index]);
        let is_sound = request.is_some_and(|it| it.at == at && it.fault.is_none());
        let missing = self.losses.hole_before(at);
        if let Some(missing) = missing.filter(|_| is_sound && self.acked.is_none_or(|it| it < at)) {
            self.responder.echo = Some(Echo {
                at,
                missing: self.acked.map_or(missing, |acked| acked.max(missing)),
                msn,
                place,
                is_unprovoked: self.history.sent.back().is_some_and(|it| it.at == at),
                is_filled: false,
            });
        }
    }

    /// A right NAK says that all before its PSN has been executed. `msn` is that of a plain ACK.
    fn judge_echo(
        &mut self,
        at: At,
        msn: Option<Psn>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        self.responder.echo.take_if(|echo| echo.at <= at);
        let is_sure = |echo: &Echo| msn.is_some_and(|msn| echo.msn.is_before(msn));
        let is_shown = |echo: &mut Echo| {
            echo.is_filled && echo.missing <= at && (is_sure(echo) || echo.is_unprovoked)
        };
        let Some(echo) = self.responder.echo.take_if(is_shown) else {
            return;
        };
        let proof = format!(
            "the response at {} shows that it still awaited PSN {}",
            judge.place,
            psn_of(at)
        );
        echo.blame(is_sure(&echo), Some(proof), setting, judge);
        // The NAK has acknowledged nothing, and asked nothing of the sender.
        self.losses.forget_nak(judge);
        (self.acked, self.owed) = (Some(echo.missing), None);
    }

    pub(super) fn settle_responder(&mut self, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let echo = self.responder.echo.take();
        if let Some(echo) = echo.filter(|it| it.is_unprovoked && self.can_judge_responder(setting))
        {
            echo.blame(false, None, setting, judge);
        }
    }

    fn judge_duplicate_ack(
        &mut self,
        at: At,
        msn: Psn,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let Some((newest, newest_msn)) = self.responder.newest_ack.filter(|it| at < it.0) else {
            (self.responder.newest_ack, self.responder.duplicate) = (Some((at, msn)), None);
            return;
        };
        // A copy of the first ACK of this PSN would have an older MSN.
        let newest_request = self.history.owner(newest, setting.mtu);
        let is_new = newest_request
            .is_some_and(|it| self.history.sent[it].opcode.position().ends())
            && newest_msn != Psn::new(0)
            && !msn.is_before(newest_msn);
        if is_new && self.responder.duplicate.take() == Some(at) {
            let text = "carried the PSN of a duplicate, not the newest that was executed";
            let claim = Claim::new(Tally::Of("ACK"), text).evidence(psns("PSN", newest, at));
            blame_responder(
                Rule::ResponderDuplicateAck,
                judge.place,
                claim,
                setting,
                judge,
            );
        }
    }

    fn judge_after_fatal(&mut self, psn: Psn, setting: Setting<'_>, judge: &mut Judge<'_>) {
        let is_answer = |it: &mut Fatal| it.asked.is_some_and(|asked| !psn.is_before(asked));
        let Some(fatal) = self.responder.fatal.take_if(is_answer) else {
            return;
        };
        // Only a handshake shows that a queue pair was not reset.
        let origin = setting.params.connection.origin;
        let is_announced = matches!(origin, Origin::Cm | Origin::Handshake(_));
        let goes_on = !self.numbering.is_restarted && fatal.psn.is_before(psn);
        if !is_announced && !goes_on {
            return;
        }
        let claim = Claim::new(
            Tally::Of("response"),
            "came after the responder's fatal NAK",
        )
        .remark(format!("the NAK is at {}", fatal.place));
        let claim = match is_announced && goes_on {
            true => claim,
            false => (claim.severity(Severity::Warning))
                .remark("or else the queue pair was reset, or the capture is out of order"),
        };
        blame_responder(
            Rule::ResponderAfterFatal,
            judge.place,
            claim,
            setting,
            judge,
        );
    }
}

impl Echo {
    fn blame(
        &self,
        is_sure: bool,
        proof: Option<String>,
        setting: Setting<'_>,
        judge: &mut Judge<'_>,
    ) {
        let text = "carried the PSN that came, not the one that the responder expects";
        let mut claim = Claim::new(Tally::Of("sequence NAK"), text);
        claim.remarks.extend(proof);
        let claim = claim.evidence(psns("PSN", self.missing, self.at));
        let claim = match is_sure {
            true => claim,
            false => (claim.severity(Severity::Warning))
                .remark("or else the capture lacks the requests before and after that one"),
        };
        blame_responder(Rule::ResponderNakPsn, self.place, claim, setting, judge);
    }
}
