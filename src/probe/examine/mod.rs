//! Plays the probe's cases to a responder that is not ours, and grades its answers.
//!
//! Its set-up is what it is, so a case is played only if it needs nothing else. See docs/probe.md.

mod connect;
mod exchange;
mod fitness;
mod mistakes;
mod play;
mod requester;
mod unreliable;

use std::time::Duration;

use anyhow::{Context, Result};
pub use connect::{Connect, Peer};
use serde::Serialize;

use super::{Case, Fit, Side, Tap};
use crate::rules::Rule;
use crate::wire::{Mtu, Psn, Transport};
use connect::Connector;
use play::{NO_ATOMICS, Played, Session};
use unreliable::Unreliable;

/// How a responder did in one case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Pass,
    Fail,
    /// Right responders differ here, so what came is only reported.
    Observed,
    Skipped,
}

/// The result of one case.
#[derive(Clone, Debug, Serialize)]
pub struct Graded {
    pub case: &'static str,
    pub result: Grade,
    pub message: String,
    /// The rules that the case is about.
    pub rules: Vec<String>,
    /// What the responder did wrong, if the case failed.
    pub mistake: Option<Rule>,
}

/// Runs the cases that may end a connection last, and gives each result to `report`.
/// `wait` is the longest that a response may take, if it is not to suit the link.
pub fn examine(
    (peer, tap): (&Peer, &Tap),
    mut cases: Vec<Case<'static>>,
    wait: Option<Duration>,
    report: &mut dyn FnMut(Graded),
) -> Result<()> {
    let mut examiner = Examiner {
        connector: Connector::new(peer, tap, wait)?,
        session: None,
        unreliable: Vec::new(),
        rc_fit: Fit::new(Mtu::Mtu256),
        latest: None,
        lacks_atomics: false,
    };
    let connected = examiner.connect();
    tap.check_link().and(connected)?;
    let has_few_qps = !examiner.connector.can_always_connect();
    cases.sort_by_cached_key(|case| {
        let script = case.script(Side::Ours, &examiner.rc_fit).ok()?;
        // No case makes a UC queue pair fresh, and rxe's is of no use after some of these.
        let may_upset = script.setup.transport != Transport::Rc && case.differs.is_some();
        let risk = has_few_qps.then(|| fitness::risk(case, &script));
        Some((risk, script.ends_in_error, may_upset))
    });
    cases.iter().try_for_each(|case| {
        let mut graded = None;
        let ending = examiner.examine(case, &mut |it| graded = Some(it));
        // What a failed link made of a case is not the responder's doing.
        tap.check_link()?;
        graded.into_iter().for_each(&mut *report);
        ending
    })
}

/// The connections to the responder under test.
struct Examiner<'a> {
    connector: Connector<'a>,
    session: Option<Session<'a>>,
    unreliable: Vec<(Transport, Unreliable<'a>)>,
    /// That of the first RC connection.
    rc_fit: Fit,
    /// The case that was played last, which is the likely cause if the responder hangs.
    latest: Option<&'static str>,
    /// Finding that out has cost a queue pair, and one is enough.
    lacks_atomics: bool,
}

impl<'a> Examiner<'a> {
    fn connect(&mut self) -> Result<()> {
        if self.connector.offer(Transport::Rc).is_some() {
            let session = Session::open(&mut self.connector, None)?;
            self.rc_fit = session.fit.clone();
            self.session = Some(session);
        }
        Ok(())
    }

    fn examine(&mut self, case: &Case<'static>, report: &mut dyn FnMut(Graded)) -> Result<()> {
        let script = case.script(Side::Ours, &self.rc_fit)?;
        let graded = |(result, message, mistake)| Graded {
            case: case.name,
            result,
            message,
            rules: script.rules.clone(),
            mistake,
        };
        let no_atomics = (self.lacks_atomics && script.has_atomics()).then(|| NO_ATOMICS.into());
        if let Some(why) = fitness::obstacle(case, &script, &self.connector).or(no_atomics) {
            report(graded((Grade::Skipped, why, None)));
            return Ok(());
        }
        self.connector.tap.comment(format!("before {}", case.name));
        let earlier = self.latest.replace(case.name);
        let before = || match earlier {
            Some(earlier) => format!("after case {earlier}, and before {}", case.name),
            None => format!("before case {}", case.name),
        };
        let (transport, first_psn) = (script.setup.transport, fitness::own_first_psn(&script));
        if transport != Transport::Rc {
            let played = self.play_unreliable(case, transport, script.writes());
            report(graded(self.grade(case, played.with_context(before)?)));
            return Ok(());
        }
        let Some(session) = self.ready_session(first_psn).with_context(before)? else {
            let why = "it needs a fresh queue pair: give --reset, or more --qp".to_owned();
            report(graded((Grade::Skipped, why, None)));
            return Ok(());
        };
        let (was_used, played) = (session.is_used, session.play(case)?);
        self.lacks_atomics |= played.obstacle == Some(NO_ATOMICS);
        let mut outcome = self.grade(case, played);
        // The cases before it may have left the responder in a bad state.
        if outcome.0 == Grade::Fail && was_used && self.connector.can_always_connect() {
            self.session = None;
            match Session::open(&mut self.connector, first_psn) {
                Ok(fresh) => {
                    let played = self.session.insert(fresh).play(case)?;
                    let earlier = std::mem::replace(&mut outcome, self.grade(case, played)).1;
                    if outcome.0 == Grade::Pass {
                        outcome.1 = format!("on a fresh queue pair; after other cases, {earlier}");
                    }
                }
                Err(error) => {
                    report(graded(outcome));
                    return Err(error.context(format!("after case {}", case.name)));
                }
            }
        }
        report(graded(outcome));
        Ok(())
    }

    /// An RC connection that is ready for a case, unless no queue pair is left.
    fn ready_session(&mut self, first_psn: Option<Psn>) -> Result<Option<&mut Session<'a>>> {
        let has_no_better = !self.connector.can_always_connect();
        let is_ready = first_psn.is_none()
            && self.session.as_mut().is_some_and(|it| {
                !it.is_used || (it.is_in_step() || has_no_better) && it.recover()
            });
        if !is_ready {
            self.session = None;
            if self.connector.can_connect() {
                self.session = Some(Session::open(&mut self.connector, first_psn)?);
            }
        }
        Ok(self.session.as_mut())
    }

    fn play_unreliable(
        &mut self,
        case: &Case<'_>,
        transport: Transport,
        writes: bool,
    ) -> Result<Played> {
        if writes && self.connector.offer(Transport::Rc).is_some() {
            self.ready_session(None)?;
        }
        let known = self.unreliable.iter().position(|it| it.0 == transport);
        let index = known.unwrap_or(self.unreliable.len());
        if known.is_none() {
            let peer = Unreliable::open(&mut self.connector, transport)?;
            self.unreliable.push((transport, peer));
        }
        self.unreliable[index].1.play(case, self.session.as_mut())
    }

    fn grade(&self, case: &Case<'_>, played: Played) -> (Grade, String, Option<Rule>) {
        let is_open = case.open.or(case.not_on_rxe).is_some();
        let may_differ = !played.is_unsound && (is_open || case.differs.is_some());
        let (grade, message) = match (played.departure, played.obstacle, played.unseen) {
            (_, Some(why), _) => (Grade::Skipped, why.to_owned()),
            (Some(departure), ..) if !may_differ => {
                let mut message = format!("{} [{}]", departure.words, departure.mistake);
                if let Some(caveat) = &self.connector.caveat {
                    message = format!("{message}. Note: {caveat}");
                }
                return (Grade::Fail, message, Some(departure.mistake));
            }
            (_, _, Some(why)) => (Grade::Observed, format!("{}; {why}", played.answers)),
            (None, ..) if !is_open => (Grade::Pass, String::new()),
            _ => (Grade::Observed, played.answers),
        };
        (grade, message, None)
    }
}
