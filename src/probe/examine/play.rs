//! One RC connection to the responder under test, over which case follows case.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::connect::Connector;
use super::exchange::{Comparison, Model, due, psn_of};
use super::mistakes::{self, Departure};
use super::requester::Requester;
use crate::probe::{
    Answer, Case, Fit, HealthCheck, Script, Side, Step, WORD, health_check, pattern, script,
};
use crate::rules::{Access, Rule};
use crate::wire::{Nak, Psn, Syndrome};

/// No case has more PSNs than this executed.
const MOST_PSNS: i32 = 16;

pub const NO_ATOMICS: &str = "it needs atomics, which drew NAK 0x61";

/// What came of one case.
#[derive(Debug, Default)]
pub struct Played {
    pub departure: Option<Departure>,
    /// All that came, in words.
    pub answers: String,
    /// A sender would have dropped an answer, whatever it meant.
    pub is_unsound: bool,
    /// What kept the case from being judged in full.
    pub unseen: Option<&'static str>,
    /// Why it was not played after all.
    pub obstacle: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Nothing has been sent, since the case is about the first request.
    Untouched,
    InStep,
    /// It may expect any of the next so many PSNs.
    Astray(u32),
    Ended,
}

#[derive(Debug)]
pub struct Session<'a> {
    pub fit: Fit,
    pub requester: Requester<'a>,
    /// A case has been played on it.
    pub is_used: bool,
    /// The responder's, before the case that is next.
    msn: u32,
    state: State,
}

impl<'a> Session<'a> {
    /// With `first_psn`, the queue pair is left untouched.
    pub fn open(connector: &mut Connector<'a>, first_psn: Option<Psn>) -> Result<Session<'a>> {
        let connection = connector.connect(first_psn)?;
        let (offer, mtu) = (connection.offer, connection.mtu);
        let checks = [
            (Access::REMOTE_WRITE, HealthCheck::Write),
            (Access::REMOTE_READ, HealthCheck::Read),
            (Access::REMOTE_ATOMIC, HealthCheck::Atomic),
        ];
        let check = checks.into_iter().find(|(right, _)| offer.allows(*right));
        let mut session = Session {
            fit: Fit {
                mtu,
                region_len: offer.usable_len(),
                contents: pattern('m', Fit::WINDOW_PACKETS * mtu.bytes() as usize),
                health_check: check.map_or(HealthCheck::Send, |(_, check)| check),
            },
            requester: Requester::new(connection, connector),
            is_used: false,
            msn: 0,
            state: State::Untouched,
        };
        if first_psn.is_none() && offer.usable_len() >= session.fit.contents.len() as u64 {
            session.prepare().context(
                "a plain request is not answered as it should be; are --test, the numbers and the access flags right, and is --wait long enough?",
            )?;
            connector.usual_delay = session.requester.delay;
        }
        Ok(session)
    }

    pub fn allows(&self, right: Access) -> bool {
        self.requester.connection.offer.allows(right)
    }

    fn step(&self, line: &str) -> Result<Step> {
        Ok(script([line], &self.fit)?.steps.remove(0))
    }

    /// A request of our own between cases, which takes `psns` and must be answered.
    fn try_asking(&mut self, line: &str, psns: u32) -> Result<Result<Vec<Answer>, Refused>> {
        let mut step = self.step(line)?;
        if step.answers.is_empty() {
            // Only how many there are matters.
            let one = self.step("read-request -> read-response-middle")?.answers;
            step.answers = (0..psns).flat_map(|_| one.clone()).collect();
        }
        self.state = State::Astray(psns);
        let drawn = self.requester.exchange(&step, &Model::default())?;
        let answers = &drawn.answers;
        let is_whole = answers.iter().map(|it| it.psn).eq(0..psns as i32);
        let nak = answers.iter().find(|answer| answer.refusal().is_some());
        if !is_whole || nak.is_some() {
            if nak.is_some_and(Answer::is_fatal) {
                self.state = State::Ended;
            }
            return Ok(Err(Refused {
                nak: nak.and_then(Answer::refusal),
                words: format!("'{}' drew {}", step.text, drawn.words(&step, Some(0))),
            }));
        }
        self.state = State::InStep;
        self.requester.connection.psn += psns;
        self.requester.delay = self.requester.delay.max(drawn.delay);
        self.msn = (answers.last().and_then(|answer| answer.aeth)).map_or(self.msn, |(_, msn)| msn);
        Ok(Ok(drawn.answers))
    }

    fn ask(&mut self, line: &str, psns: u32) -> Result<Vec<Answer>> {
        let answers = self.try_asking(line, psns)?;
        answers.or_else(|refused| bail!(refused.words))
    }

    /// The first `len` bytes of the region.
    pub fn read(&mut self, len: usize) -> Result<Vec<u8>> {
        let packets = self.fit.mtu.packets(len as u32);
        let answers = self.ask(&format!("read-request len={len:#x}"), packets)?;
        Ok(answers.into_iter().flat_map(|it| it.data.0).collect())
    }

    /// Gives the first `len` bytes their usual contents, so that every WRITE of a case shows
    /// whatever the cases before it wrote. Returns what they hold.
    pub fn refill(&mut self, len: usize) -> Result<Vec<u8>> {
        let mtu = self.fit.mtu.bytes() as usize;
        self.fit.contents = pattern('m', self.fit.contents.len());
        if self.allows(Access::REMOTE_WRITE) {
            for at in (0..len).step_by(mtu) {
                let end = len.min(at + mtu);
                self.ask(
                    &format!("write-only va={at:#x} data=m[{at:#x}..{end:#x}]"),
                    1,
                )?;
            }
        }
        self.read(len)
    }

    /// Shows that the queue pair works, and learns its memory, its MSN and its response time.
    fn prepare(&mut self) -> Result<()> {
        (self.requester.delay, self.requester.is_timed) = (Duration::ZERO, false);
        if self.allows(Access::REMOTE_READ) {
            self.fit.contents = self.refill(self.fit.contents.len())?;
        }
        // This comes last, since a READ's response may or may not count that READ.
        self.ask(&health_check(&self.fit, 0, 0), 1)?;
        self.requester.is_timed = true;
        Ok(())
    }

    /// Atomics are optional. Gives the word this value, if any, and says whether it has them.
    fn try_atomics(&mut self, value: Option<u64>) -> Result<bool> {
        let held = match self.try_asking(&format!("fetch-and-add va={WORD} value=0"), 1)? {
            Err(refused) if refused.nak == Some(Syndrome::Nak(Nak::InvalidRequest)) => {
                return Ok(false);
            }
            Err(refused) => bail!(refused.words),
            Ok(answers) => answers[0].original.context("an atomic drew no result")?,
        };
        if let Some(add) = value.map(|value| value.wrapping_sub(held)) {
            self.ask(&format!("fetch-and-add va={WORD} value={add:#x}"), 1)?;
        }
        Ok(true)
    }

    pub fn play(&mut self, case: &Case<'_>) -> Result<Played> {
        let script = case.script(Side::Ours, &self.fit)?;
        let (is_prepared, mut played) = (self.state == State::InStep, Played::default());
        self.is_used = true;
        if script.has_atomics() && self.allows(Access::REMOTE_ATOMIC) {
            match self.try_atomics(script.word.map(|(word, _)| word)) {
                Ok(true) => {}
                Ok(false) => played.obstacle = Some(NO_ATOMICS),
                Err(error) => played.departure = Some(refused("before the case", &error)),
            }
            if played.obstacle.is_some() || played.departure.is_some() {
                return Ok(played);
            }
        }
        let knows_memory = is_prepared && self.allows(Access::REMOTE_READ);
        let comparison = Comparison {
            script: &script,
            msn: self.msn,
            knows_memory,
        };
        self.requester.tap.comment(format!("case {}", case.name));
        self.send_steps(comparison, &mut played)?;
        self.requester.tap.comment(format!("after {}", case.name));
        if self.state == State::InStep && knows_memory {
            played.departure = match self.read(self.fit.contents.len()) {
                Ok(held) => mistakes::in_memory(&script, &held),
                Err(error) => Some(refused("after the case", &error)),
            };
        }
        Ok(played)
    }

    fn send_steps(&mut self, comparison: Comparison<'_>, played: &mut Played) -> Result<()> {
        let script: &Script = comparison.script;
        let (mut model, mut heard) = (Model::default(), Vec::new());
        self.state = State::Astray(reach(script));
        for (number, step) in (1..).zip(&script.steps) {
            let drawn = self.requester.exchange(step, &model)?;
            let words = drawn.words(step, script.counts_messages.then_some(comparison.msn));
            played.is_unsound |= drawn.unsound.is_some();
            let mistake = match drawn.unsound {
                Some(_) => Some(Rule::ResponderWrongResponse),
                None => (comparison.difference(step, &drawn.answers))
                    .map(|pair| mistakes::of_response((script, step), &model, &drawn, pair)),
            };
            if let Some(mistake) = mistake.filter(|_| played.departure.is_none()) {
                let due = Answer::list(&due(step), script.counts_messages);
                let words = format!("packet {number}, '{}', drew {words}, not {due}", step.text);
                played.departure = Some(Departure { mistake, words });
            }
            heard.extend((!step.is_closing).then_some(words));
            model = model.after(step);
        }
        played.answers = heard.join("; ");
        if played.departure.is_none() {
            self.requester.connection.psn += model.expected as u32;
            self.state = match script.ends_in_error {
                true => State::Ended,
                false => State::InStep,
            };
        }
        Ok(())
    }

    /// Whether the last case went as a right responder's does, and left the queue pair working.
    pub fn is_in_step(&self) -> bool {
        self.state == State::InStep
    }

    /// Gets ready for the next case, and says whether this connection can take one.
    pub fn recover(&mut self) -> bool {
        self.catch_up().is_ok() && self.prepare().is_ok()
    }

    /// Sends a harmless request at each PSN that the responder may expect. Each is executed or is
    /// a duplicate, so this rests on nothing that a faulty responder says of its PSN.
    fn catch_up(&mut self) -> Result<()> {
        match self.state {
            State::Untouched | State::InStep => return Ok(()),
            State::Ended => bail!("the connection has ended"),
            State::Astray(psns) => {
                for psn in 0..psns {
                    let step = self.step(&health_check(&self.fit, psn, 0))?;
                    self.requester.send(&step.request)?;
                    self.requester.drain()?;
                }
                self.requester.connection.psn += psns;
            }
        }
        self.state = State::InStep;
        Ok(())
    }
}

/// Why a request of our own got no proper response.
#[derive(Debug)]
struct Refused {
    nak: Option<Syndrome>,
    words: String,
}

pub fn refused(when: &str, error: &anyhow::Error) -> Departure {
    Departure {
        mistake: Rule::ResponderRefusesValid,
        words: format!("{when}, {error}"),
    }
}

/// How many PSNs a responder may have taken, if it executed every request of the script.
fn reach(script: &Script) -> u32 {
    let end = |step: &Step| {
        let answered = step.answers.iter().map(|answer| answer.psn);
        answered.fold(psn_of(step), i32::max) + 1
    };
    let ends = script.steps.iter().map(end);
    ends.filter(|end| *end <= MOST_PSNS).fold(0, i32::max) as u32
}

impl Drop for Session<'_> {
    /// A stock SEND server waits for its messages until its queue pair fails.
    fn drop(&mut self) {
        if self.fit.health_check == HealthCheck::Send
            && self.requester.connection.offer.region_len.is_none()
            && self.catch_up().is_ok()
            && let Ok(step) = self.step("send-last data=a[0..4]")
        {
            self.requester.exchange(&step, &Model::default()).ok();
        }
    }
}
