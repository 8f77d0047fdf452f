//! One RC request and its responses, with all that a right responder is free to do.

use std::time::Duration;

use anyhow::Result;

use super::requester::Requester;
use crate::probe::{Answer, Script, Step};
use crate::wire::{Opcode, Psn, PsnOrder};

/// The state of a right responder, with PSNs counted as in a script.
#[derive(Clone, Debug, Default)]
pub struct Model {
    pub expected: i32,
    /// The NAK with which it has ended the connection.
    pub fatal: Option<Answer>,
}

impl Model {
    /// The state once it has responded as the step says.
    pub fn after(&self, step: &Step) -> Model {
        let bth = step.request.headers.bth;
        let due = due(step);
        // In a script, a request without AckReq that draws silence at the expected PSN is valid.
        let is_request = bth.opcode != Opcode::CNP && !bth.opcode.operation().is_response();
        let executed = match due.last() {
            _ if psn_of(step) != self.expected || !is_request || self.fatal.is_some() => None,
            Some(last) => last.refusal().is_none().then_some(last.psn),
            None => (!bth.ack_req).then_some(self.expected),
        };
        Model {
            expected: executed.map_or(self.expected, |newest| newest + 1),
            fatal: (self.fatal.clone()).or(due.into_iter().find(Answer::is_fatal)),
        }
    }

    /// A responder may acknowledge what it has executed at any time, and as often as it likes:
    /// that is also how it gives credits. One that has failed may only repeat its NAK.
    fn may_send(&self, answer: &Answer) -> bool {
        match &self.fatal {
            Some(nak) => (answer.refusal(), answer.psn) == (nak.refusal(), nak.psn),
            None => answer.is_plain_ack() && answer.psn < self.expected,
        }
    }
}

pub fn psn_of(step: &Step) -> i32 {
    match step.request.headers.bth.psn.relative_to(Psn::new(0)) {
        PsnOrder::Expected => 0,
        PsnOrder::Ahead(steps) => steps as i32,
        PsnOrder::Behind(steps) => -(steps as i32),
    }
}

/// The responses that the step must draw. A responder need not send CNPs.
pub fn due(step: &Step) -> Vec<Answer> {
    let answers = step.answers.iter().cloned();
    answers.filter(|it| it.opcode != Opcode::CNP).collect()
}

/// What one request drew.
#[derive(Debug, Default)]
pub struct Drawn {
    pub answers: Vec<Answer>,
    /// What a right responder is free to send besides.
    pub unasked: Vec<Answer>,
    /// Why a requester would have dropped a response.
    pub unsound: Option<String>,
    /// Until the first of `answers`.
    pub delay: Duration,
}

impl Drawn {
    /// In words. An ACK that was not asked for is told only where it came in place of a response.
    /// With `first_msn`, it has the MSNs, counted from that one as in a script.
    pub fn words(&self, step: &Step, first_msn: Option<u32>) -> String {
        let is_in_place = self.answers.is_empty() && !due(step).is_empty();
        let mut told = match is_in_place {
            true => self.unasked.clone(),
            false => self.answers.clone(),
        };
        for (_, msn) in told.iter_mut().filter_map(|answer| answer.aeth.as_mut()) {
            *msn = Psn::new(*msn).since(Psn::new(first_msn.unwrap_or(0)));
        }
        (self.unsound.clone()).unwrap_or_else(|| Answer::list(&told, first_msn.is_some()))
    }
}

impl Requester<'_> {
    /// Sends the step's request to a responder in state `before`, and takes its responses.
    pub fn exchange(&self, step: &Step, before: &Model) -> Result<Drawn> {
        let (due, end) = (due(step), self.tap.now() + self.longest_wait());
        let is_rnr_due = due.iter().any(|answer| answer.rnr_timer().is_some());
        loop {
            let drawn = self.exchange_once(step, &due, before)?;
            // A responder may be not ready for a moment, whatever the request.
            let refusal = drawn.answers.first().filter(|it| it.psn == psn_of(step));
            let pause = refusal.and_then(Answer::rnr_timer).filter(|_| !is_rnr_due);
            match pause.map(|timer| timer.duration().max(self.silence())) {
                Some(pause) if self.tap.now() + pause < end => {
                    self.tap.device().runtime().sleep(pause);
                }
                _ => return Ok(drawn),
            }
        }
    }

    fn exchange_once(&self, step: &Step, due: &[Answer], before: &Model) -> Result<Drawn> {
        // An ACK in place of a READ's or an atomic's response would make the requester ask again.
        let model = match due.is_empty() {
            true => &before.after(step),
            false => before,
        };
        let (sent, mut drawn) = (self.send(&step.request)?, Drawn::default());
        let deadline = match due.is_empty() {
            true => sent + self.silence(),
            false => sent + self.wait(),
        };
        while let Some(heard) = self.hear(deadline)? {
            let answer = match heard {
                Ok(answer) => answer,
                Err(fault) => {
                    drawn.unsound = Some(fault);
                    break;
                }
            };
            let next = due.get(drawn.answers.len());
            let is_due = next.is_some_and(|it| it.is_plain_ack() && it.psn == answer.psn);
            if model.may_send(&answer) && !is_due {
                if drawn.unasked.last() != Some(&answer) {
                    drawn.unasked.push(answer);
                }
                match self.tap.now() < deadline {
                    true => continue,
                    false => break,
                }
            }
            if drawn.answers.is_empty() {
                drawn.delay = self.tap.now() - sent;
            }
            let is_last = answer.refusal().is_some() || answer.opcode.position().ends();
            drawn.answers.push(answer);
            if is_last || drawn.answers.len() == due.len() || self.tap.now() >= deadline {
                break;
            }
        }
        Ok(drawn)
    }
}

/// What must be alike in a response and in the script's.
#[derive(Clone, Copy, Debug)]
pub struct Comparison<'a> {
    pub script: &'a Script,
    /// The responder's, before the case.
    pub msn: u32,
    pub knows_memory: bool,
}

impl Comparison<'_> {
    /// The first response that is not as due, and the one that was due in its place.
    pub fn difference(
        &self,
        step: &Step,
        came: &[Answer],
    ) -> Option<(Option<Answer>, Option<Answer>)> {
        let due = due(step);
        let pairs = (0..came.len().max(due.len())).map(|index| {
            let came = came.get(index).map(|it| self.meaning(step, it, self.msn));
            (came, due.get(index).map(|it| self.meaning(step, it, 0)))
        });
        pairs.into_iter().find(|(came, due)| came != due)
    }

    fn meaning(&self, step: &Step, answer: &Answer, first_msn: u32) -> Answer {
        const ANY_RNR_NAK: u8 = 0x20;
        let (is_rnr, mut answer) = (answer.rnr_timer().is_some(), answer.clone());
        if let Some((syndrome, msn)) = &mut answer.aeth {
            let counted = Psn::new(*msn).since(Psn::new(first_msn));
            *msn = counted * u32::from(self.script.counts_messages);
            if is_rnr {
                *syndrome = ANY_RNR_NAK;
            } else if Some(*syndrome) == self.script.other_nak {
                let due = step.answers.iter().find(|due| due.is_fatal());
                *syndrome = due.and_then(|due| due.aeth).map_or(*syndrome, |it| it.0);
            }
        }
        answer.original.take_if(|_| step.is_closing);
        if !self.knows_memory {
            answer.data.0.fill(0);
        }
        answer
    }
}
