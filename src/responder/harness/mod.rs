//! What turns the responder into a test bench: the judgement of how the sender reacts to the
//! endpoint's faults, and of its payload. See docs/faults.md.

mod course;
mod pattern;
mod payload;
mod suite;

use std::time::Duration;

pub use suite::Scenario;

use super::Streams;
use crate::connect::spec::{BenchSpec, Class};
use crate::diagnose::{Reaction, Recovery, counted};
use crate::endpoint::events::{Event, Notice};
use crate::endpoint::faults::Mark;
use crate::endpoint::{Endpoint, Judged, Traffic};
use crate::rules::Rule;
use crate::target::Target;
use crate::transport::Outcome;
use payload::Payload;
use suite::Suite;

/// Judges a sender's recovery and payload, and runs the suite.
#[derive(Debug)]
pub struct Harness {
    recovery: Recovery,
    /// Tells the recording how the sender is judged, before the first packet.
    announcement: Option<Event>,
    payload: Option<Payload>,
    suite: Option<Suite>,
}

impl Harness {
    /// `None` if nothing is asked for, so that the data path pays nothing.
    pub fn new(spec: &BenchSpec, suite: Option<Vec<Scenario>>) -> Option<Harness> {
        let sender = spec.sender.unwrap_or_default();
        (!spec.is_empty() || suite.is_some()).then(|| Harness {
            recovery: Recovery::new(sender, suite.is_some()),
            announcement: Some(Event::Sender {
                spec: sender,
                is_suite: suite.is_some(),
            }),
            payload: spec.pattern.map(Payload::new),
            suite: suite.map(|scenarios| Suite::new(scenarios, sender.patience)),
        })
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        let of_suite = self.suite.as_ref().and_then(Suite::poll_timeout);
        of_suite
            .into_iter()
            .chain(self.recovery.poll_timeout())
            .min()
    }

    /// The suite has run its last scenario.
    pub fn is_finished(&self) -> bool {
        self.suite.as_ref().is_some_and(Suite::is_finished)
    }

    /// What we have not seen cannot be held against the sender.
    pub fn lost_frames(&mut self) {
        self.recovery.forget();
        self.payload.iter_mut().for_each(Payload::lost_frames);
    }

    pub(super) fn watch(&mut self, now: Duration, traffic: Traffic<'_>, endpoint: &mut Endpoint) {
        let seen = match traffic {
            Traffic::Arrived(packet) => {
                if let Some((event, faults)) =
                    self.announcement.take().zip(endpoint.faults.as_mut())
                {
                    faults.reports_held = true;
                    endpoint.events.push(event);
                }
                self.recovery.handle_timeout(now);
                self.recovery.arrived(now, packet);
                &packet.headers
            }
            Traffic::Leaving(destination, packet, mark) => {
                self.recovery.leaves(now, destination, packet, mark);
                &packet.headers
            }
            Traffic::Struck(mark) => return self.recovery.lost(now, mark),
            Traffic::Settled => return self.advance(now, endpoint),
        };
        self.suite.iter_mut().for_each(|suite| suite.saw(seen));
    }

    /// Marks a packet that is out of order because of a fault of ours, and follows the requests.
    pub(super) fn assess(
        &mut self,
        now: Duration,
        judged: &mut Judged<'_>,
        target: &mut Target,
        streams: &Streams,
    ) {
        let Some(packet) = judged.packet() else {
            return;
        };
        let (verdict, qpn) = (judged.judgement.verdict, packet.headers.bth.dest_qpn);
        if let Some(qp) = target.endpoint.engine.query_qp(qpn) {
            let sender = (judged.source, qp.attributes.peer_qpn);
            (self.recovery).judged(now, &packet, (verdict.outcome, judged.mark), sender);
        }
        let holds_frames = (target.endpoint.faults.as_ref()).is_some_and(|it| it.holds_frames());
        if let Some(Rule::PsnAhead | Rule::PsnDuplicate | Rule::QpInError) =
            verdict.violation.map(|violation| violation.rule())
            && (self.recovery.is_disturbed(qpn) || holds_frames)
        {
            judged.mark.get_or_insert(Mark::Aftermath);
        }
        if verdict.outcome == Outcome::Executed && Class::Request.holds(&packet.headers) {
            self.suite.iter_mut().for_each(|suite| suite.executed(now));
            let notice = self.payload.as_mut().and_then(|payload| {
                let metadata = streams
                    .spec_of(qpn)
                    .map(|it| it.metadata)
                    .filter(|len| *len > 0);
                payload.take((judged.source, &packet), metadata, target)
            });
            if let Some(notice) = notice {
                target.endpoint.events.notice(notice);
            }
        }
    }

    /// Passes on the judgements that are made, and moves the suite on.
    fn advance(&mut self, now: Duration, endpoint: &mut Endpoint) {
        if let Some(suite) = &mut self.suite {
            suite.pace = endpoint.pace();
            self.recovery.brief_patience = suite.brief_patience();
            if let Some(notice) = suite.remark_on_pause(now) {
                endpoint.events.notice(notice);
            }
        }
        self.recovery.handle_timeout(now);
        while let Some(reaction) = self.recovery.poll_reaction() {
            let notice = notice_of(&reaction);
            (self.suite.iter_mut()).for_each(|suite| suite.hear(&notice));
            if reaction.is_worth_saying {
                endpoint.events.notice(notice);
            }
        }
        let Some((suite, faults)) = self.suite.as_mut().zip(endpoint.faults.as_mut()) else {
            return;
        };
        let hits = faults.hits().map(|(_, hits)| hits).min().unwrap_or(0);
        let next = suite.advance(now, hits, &self.recovery);
        (suite.scores()).for_each(|score| endpoint.events.push(Event::Score(score)));
        next.into_iter().for_each(|next| faults.arm(&next));
    }

    /// Says what is left to say, and gives the lines for the summary.
    pub fn finish(&mut self, endpoint: &mut Endpoint) -> Vec<String> {
        let (mut lines, events) = (Vec::new(), &mut endpoint.events);
        match &mut self.suite {
            Some(suite) => {
                suite.give_up("the responder was stopped");
                (suite.scores()).for_each(|score| events.push(Event::Score(score)));
                lines.extend(suite.scorecard());
            }
            None => {
                let line = |(fault, hits)| {
                    format!("our fault {fault} affected {}", counted(hits, "packet"))
                };
                lines.extend(endpoint.faults.iter().flat_map(|it| it.hits()).map(line));
                lines.extend(self.recovery.summary());
            }
        }
        if let Some(payload) = &self.payload {
            payload.faults().for_each(|notice| events.notice(notice));
            lines.push(payload.summary());
        }
        lines
    }
}

fn notice_of(reaction: &Reaction) -> Notice {
    let message = format!("QP {}: {}", reaction.qpn, reaction.message);
    match reaction.rule {
        Some(rule) => Notice::broken(rule, message),
        None => Notice::note(message),
    }
}
