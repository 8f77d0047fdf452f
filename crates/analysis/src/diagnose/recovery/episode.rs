//! One injected fault, from its packet until the sender has dealt with it.

use std::time::Duration;

use super::requests::Arrival;
use super::timer::{self, TOLERANCE, Waits};
use crate::connect::spec::SenderSpec;
use crate::diagnose::counted;
use crate::endpoint::faults::Mark;
use crate::rules::Rule;
use crate::wire::{Nak, Psn, Syndrome};

/// A sender that has not gone back after a fatal NAK within this share of the patience never will.
const STOP_SHARE: u32 = 5;

/// What must happen for the connection to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Request,
    /// Any later response will do.
    Ack,
    Response,
    /// Nothing: the sender must not try again.
    Stop,
}

#[derive(Clone, Debug)]
pub struct Ending {
    /// What the sender did wrong.
    pub rule: Option<Rule>,
    pub words: String,
}

impl Ending {
    pub fn failed(rule: Rule, words: String) -> Ending {
        let rule = Some(rule);
        Ending { rule, words }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Episode {
    pub need: Need,
    pub psn: Psn,
    mark: Mark,
    injected: Duration,
    /// When the sender last acted on it, or was told to.
    active: Duration,
    nak: Option<Syndrome>,
    /// When the NAK left that the sender has not yet followed with a retransmission.
    nak_left: Option<Duration>,
    resends: u32,
    /// How long after the fault the latest retransmission came.
    persisted: Duration,
    waits: Waits,
}

impl Episode {
    pub fn new(mark: Mark, need: Need, psn: Psn, now: Duration) -> Episode {
        Episode {
            need,
            psn,
            mark,
            injected: now,
            active: now,
            nak: None,
            nak_left: None,
            resends: 0,
            persisted: Duration::ZERO,
            waits: Waits::default(),
        }
    }

    pub fn is_about(&self, other: &Episode) -> bool {
        (self.need, self.psn) == (other.need, other.psn)
    }

    pub fn nak_left(&mut self, now: Duration, syndrome: Syndrome) {
        (self.nak, self.nak_left, self.active) = (Some(syndrome), Some(now), now);
    }

    fn ending(&self, rule: Option<Rule>, deed: String) -> Ending {
        let (psn, fault) = (self.psn, self.mark.name());
        let what = match (self.mark, self.need) {
            (Mark::Refusal(syndrome), _) => format!("our {syndrome} for PSN {psn}"),
            (_, Need::Ack) => format!("our {fault} fault on the ACK of PSN {psn}"),
            (_, Need::Response) => format!("our {fault} fault on the response with PSN {psn}"),
            _ => format!("our {fault} fault on the request with PSN {psn}"),
        };
        let words = format!("after {what}, {deed}");
        Ending { rule, words }
    }

    fn is_rnr(&self) -> bool {
        matches!(self.mark, Mark::Refusal(Syndrome::Rnr(_)))
    }

    /// The retry count that applies, if it is known.
    fn allowed(&self, spec: &SenderSpec) -> Option<u8> {
        if self.is_rnr() {
            spec.rnr_retries
        } else {
            spec.retries
        }
    }

    /// Gives an ending if this request is one too many. `is_adaptive` is what the flow has shown.
    pub fn request_came(
        &mut self,
        spec: &SenderSpec,
        now: Duration,
        (psn, arrival): (Psn, &Arrival),
        is_adaptive: bool,
    ) -> Option<Ending> {
        if !arrival.is_repeat || self.psn.since(psn) >= arrival.psns {
            return None;
        }
        if self.need == Need::Stop {
            let crossing = timer::crossing_time(spec);
            let left = self
                .nak_left
                .filter(|&left| !is_adaptive || now > left + crossing);
            let deed = "the sender sent it again".to_owned();
            return left.map(|_| self.ending(Some(Rule::RecoveryAfterFatal), deed));
        }
        // A READ is also asked for again as soon as a later response shows the gap.
        let shows_gap = arrival.has_own_response && self.resends == 0;
        if self.nak_left.take().is_none() && !shows_gap {
            self.waits.add(now - self.active);
        }
        (self.resends, self.active) = (self.resends.saturating_add(1), now);
        self.persisted = now - self.injected;
        // With no timeout to hold them against, the first waits of an adaptive timer look fixed.
        let may_adapt = self.waits.are_adaptive(spec)
            || spec.adaptive && spec.timeout.is_none() && !self.is_rnr();
        let allowed = self
            .allowed(spec)
            .filter(|&allowed| self.resends > allowed.into())?;
        (!may_adapt || self.persisted > timer::longest_budget(spec, allowed))
            .then(|| self.too_many(spec, allowed))
    }

    fn too_many(&self, spec: &SenderSpec, allowed: u8) -> Ending {
        let allowed = counted(allowed.into(), "retransmission");
        let deed = match self.waits.are_adaptive(spec) {
            true => format!(
                "the sender still retransmitted after {:.1?}, far beyond the time of its {allowed}",
                self.persisted
            ),
            false => format!("the sender exceeded its {allowed}"),
        };
        self.ending(Some(Rule::RecoveryTooMany), deed)
    }

    pub fn recovered(&self, now: Duration) -> Ending {
        let (time, resends) = (
            now - self.injected,
            counted(self.resends.into(), "retransmission"),
        );
        let deed = match (self.resends, self.nak) {
            (0, _) if self.need == Need::Ack => "a later response covered it".to_owned(),
            (_, Some(Syndrome::Nak(Nak::Sequence))) if self.resends == 1 => {
                format!("the sender went back on our NAK, in {time:.1?}")
            }
            _ => format!("the sender recovered with {resends}, in {time:.1?}"),
        };
        self.ending(None, deed)
    }

    pub fn deadline(&self, spec: &SenderSpec) -> Duration {
        // A sender that obeys an RNR NAK is silent for that long.
        let asked_to_wait = match self.nak {
            Some(Syndrome::Rnr(timer)) => timer.duration(),
            _ => Duration::ZERO,
        };
        match self.need {
            Need::Stop => {
                self.active + (spec.patience / STOP_SHARE).max(2 * spec.timeout.unwrap_or_default())
            }
            _ => self.active + asked_to_wait + spec.patience,
        }
    }

    pub fn timed_out(&self, spec: &SenderSpec) -> Ending {
        match self.allowed(spec) {
            _ if self.need == Need::Stop => self.ending(None, "the sender stopped".to_owned()),
            allowed if self.resends == 0 && allowed != Some(0) => {
                let cue = match self.nak {
                    Some(nak) => format!("although it got {nak}"),
                    None => "although its ACK timeout must have ended".to_owned(),
                };
                let deed = format!(
                    "the sender did not retransmit within {:?}, {cue}",
                    spec.patience
                );
                self.ending(Some(Rule::RecoveryNoResend), deed)
            }
            Some(allowed) => self.judge_giving_up(spec, allowed),
            None => self.gave_up(None, ""),
        }
    }

    fn judge_giving_up(&self, spec: &SenderSpec, allowed: u8) -> Ending {
        let is_adaptive = self.waits.are_adaptive(spec);
        let budget = timer::budget(spec, allowed).filter(|_| spec.adaptive && !self.is_rnr());
        match budget.zip(spec.timeout) {
            // It waits for up to one more timeout after its last retransmission.
            Some((budget, timeout))
                if is_adaptive && self.persisted + timeout < budget.mul_f64(TOLERANCE) =>
            {
                let why = format!(
                    " in {:.1?}, where its retries stand for {budget:.1?}",
                    self.persisted
                );
                self.gave_up(Some(Rule::RecoveryGaveUp), &why)
            }
            Some(_) if is_adaptive => self.gave_up(
                None,
                &format!(" in {:.1?}, with adaptive retransmission", self.persisted),
            ),
            _ if self.resends > allowed.into() && !is_adaptive => self.too_many(spec, allowed),
            _ if self.resends < allowed.into()
                && budget.is_none_or(|budget| self.persisted < budget) =>
            {
                self.gave_up(Some(Rule::RecoveryGaveUp), &format!(", not {allowed}"))
            }
            _ => self.gave_up(None, ""),
        }
    }

    fn gave_up(&self, rule: Option<Rule>, more: &str) -> Ending {
        let resends = counted(self.resends.into(), "retransmission");
        self.ending(rule, format!("the sender gave up after {resends}{more}"))
    }
}
