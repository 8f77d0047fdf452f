//! The packets that the device did not take: counted by rule, logged, and remembered for a while.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use crate::connect::cm::Refusal;
use crate::diagnose::counted;
use crate::endpoint::Judged;
use crate::endpoint::management::destination_qpn;
use crate::rules::{Cause, Rule, Severity, Violation};
use crate::transport::Outcome;
use crate::verbs::{Error, ErrorKind, advice};
use crate::wire::Qpn;

/// How many runs of like drops are remembered.
const RECENT: usize = 64;
/// How many destroyed queue pairs are, and how many deregistered keys.
const REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Why {
    Packet(Violation),
    Message(Refusal),
}

#[derive(Clone, Copy, Debug)]
pub struct Dropped {
    pub time: Duration,
    pub source: IpAddr,
    pub qpn: Option<Qpn>,
    pub why: Why,
    /// A working program draws it too: the sender was asked to try again, it is our own copy of
    /// what we sent to a group, or it answers a process that has ended.
    pub is_routine: bool,
    /// It was refused for a key whose region the program had deregistered.
    is_deregistered: bool,
}

impl Dropped {
    /// `None` for a packet that was taken.
    #[inline]
    pub fn of(time: Duration, judged: &Judged<'_>) -> Option<Dropped> {
        let (source, verdict, refusal) = (judged.source, judged.judgement.verdict, judged.refusal);
        let why = match (verdict.outcome, refusal) {
            (_, Some(refusal)) if refusal.is_harmless() => {
                tracing::debug!("from {source}: {refusal}");
                return None;
            }
            (_, Some(refusal)) => Why::Message(refusal),
            (Outcome::Dropped | Outcome::Naked, _) => Why::Packet(verdict.violation?),
            (Outcome::Executed | Outcome::Duplicate, _) => return None,
        };
        Some(Dropped {
            time,
            source,
            qpn: destination_qpn(judged.bytes),
            why,
            is_deregistered: false,
            is_routine: (verdict.outcome == Outcome::Naked && !verdict.fatal)
                || matches!(
                    refusal,
                    Some(Refusal::UnknownConnection {
                        message: "DREP" | "RTU",
                        ..
                    })
                ),
        })
    }

    fn rule(&self) -> Rule {
        match self.why {
            Why::Packet(violation) => violation.rule(),
            Why::Message(Refusal::Rejected { .. }) => Rule::CmRejected,
            Why::Message(
                Refusal::UnknownConnection { .. }
                | Refusal::NothingToDisconnect(_)
                | Refusal::WrongSender { .. }
                | Refusal::WrongQpn { .. },
            ) => Rule::CmUnknownId,
            Why::Message(_) => Rule::CmMalformed,
        }
    }

    pub fn error(&self) -> Error {
        let error = match self.why {
            Why::Packet(violation) => Error::of_violation(violation),
            Why::Message(refusal) => {
                let fix = match refusal {
                    Refusal::Rejected { objection, .. } => {
                        advice::for_rejection(objection.reason())
                    }
                    _ => None,
                };
                Error::new(ErrorKind::Protocol, refusal)
                    .with_rule(self.rule())
                    .with_fix(fix)
            }
        };
        let error = error.because(self.is_deregistered.then(deregistered));
        error.during(format_args!("from {}", self.source))
    }

    /// Whether it is for a queue pair or a connection that is not here. A dead process's peers send such.
    fn is_stray(&self) -> bool {
        matches!(
            self.why,
            Why::Packet(Violation::QpnUnknown { .. })
                | Why::Message(Refusal::UnknownConnection { .. } | Refusal::NothingToDisconnect(_))
        )
    }

    /// Loss and reordering draw the others from two correct peers.
    fn is_fault(&self) -> bool {
        use Rule::*;
        let rule = self.rule();
        rule.entry().severity > Severity::Note
            && !matches!(rule, PsnAhead | ResponseMissing | QpInError)
    }
}

/// What was refused, by rule and of late.
#[derive(Debug, Default)]
pub struct Drops {
    by_rule: BTreeMap<Rule, (Error, u64)>,
    latest: BTreeMap<Rule, Dropped>,
    /// The last of each run, with the run's length.
    recent: VecDeque<(Dropped, u64)>,
    /// The newest queue pairs to be destroyed, whose packets may still be on their way.
    destroyed: VecDeque<Qpn>,
    /// The newest keys to be deregistered.
    deregistered: VecDeque<u32>,
    /// What the latest line in the log was about.
    logged: Option<Violation>,
    /// A packet that was meant for this program has been refused.
    pub has_refused: bool,
    /// One has been refused that may be meant for a process that has ended.
    pub has_strays: bool,
    /// Takes the lines about those in place of the log, and says whether it did.
    pub hold: Option<fn(&str) -> bool>,
}

fn deregistered() -> Error {
    let evidence = format!(
        "the key's region has been deregistered ({})",
        Cause::RkeyDeregistered
    );
    Error::new(ErrorKind::Protocol, evidence).with_fix(advice::DEREGISTERED)
}

impl Drops {
    pub fn note_destroyed(&mut self, qpn: Qpn) {
        self.destroyed.truncate(REMEMBERED - 1);
        self.destroyed.push_front(qpn);
    }

    pub fn note_deregistered(&mut self, key: u32) {
        self.deregistered.truncate(REMEMBERED - 1);
        self.deregistered.push_front(key);
    }

    pub fn note_registered(&mut self, key: u32) {
        self.deregistered.retain(|old| *old != key);
    }

    fn is_deregistered(&self, violation: Violation) -> bool {
        use Violation::*;
        // A region that posted work still needs loses its remote access first, and its key later.
        matches!(violation,
            RkeyUnknown { rkey: key } | RegionAccess { rkey: key, .. } | LocalKeyUnknown { lkey: key }
            if self.deregistered.contains(&key))
    }

    /// The violation, with the deregistration that is behind it if there is one.
    pub fn explain(&self, violation: Violation) -> Error {
        Error::of_violation(violation).because(self.is_deregistered(violation).then(deregistered))
    }

    /// Whether this is what the latest packet to be refused by its rule broke.
    pub fn has_noted(&self, violation: Violation) -> bool {
        let latest = self.latest.get(&violation.rule());
        latest.is_some_and(|dropped| matches!(dropped.why, Why::Packet(why) if why == violation))
    }

    /// Whether the latest line in the log has explained this.
    pub fn has_logged(&self, violation: Violation) -> bool {
        self.logged == Some(violation)
    }

    pub fn note(&mut self, mut dropped: Dropped) {
        dropped.is_deregistered =
            matches!(dropped.why, Why::Packet(why) if self.is_deregistered(why));
        let rule = dropped.rule();
        let before = self.latest.insert(rule, dropped);
        let is_repeated = matches!(dropped.why, Why::Message(_))
            && before.is_some_and(|before| {
                before.source == dropped.source
                    && dropped.time - before.time < Duration::from_secs(1)
            });
        let (_, count) = self
            .by_rule
            .entry(rule)
            .or_insert_with(|| (dropped.error(), 0));
        *count += 1;
        let deed = match dropped.why {
            Why::Packet(Violation::Naked { .. } | Violation::RnrRetriesSpent { .. }) => {
                "a request has failed, after a NAK"
            }
            _ => "refused a packet",
        };
        // A flood must not flood the log.
        let is_late = || dropped.qpn.is_some_and(|qpn| self.destroyed.contains(&qpn));
        let is_news = dropped.is_fault() && !dropped.is_routine && !is_repeated && !is_late();
        let is_due = is_news && count.is_power_of_two();
        self.has_strays |= is_news && dropped.is_stray();
        self.has_refused |= is_news && !dropped.is_stray();
        let hold = self.hold.filter(|_| is_due && dropped.is_stray());
        let is_held = hold.is_some_and(|hold| hold(&format!("{deed} {}\n", dropped.error())));
        if is_due && !is_held {
            self.logged = match dropped.why {
                Why::Packet(violation) => Some(violation),
                Why::Message(_) => None,
            };
            tracing::warn!(rule = rule.id(), count, "{deed} {}", dropped.error());
        } else {
            tracing::debug!(rule = rule.id(), count, "{deed} {}", dropped.error());
        }
        let is_alike = |(other, _): &mut (Dropped, u64)| {
            (other.rule(), other.source, other.qpn) == (rule, dropped.source, dropped.qpn)
        };
        if dropped.is_fault() {
            let before = self
                .recent
                .pop_back_if(is_alike)
                .map_or(0, |(_, count)| count);
            if self.recent.len() == RECENT {
                self.recent.pop_front();
            }
            self.recent.push_back((dropped, before + 1));
        }
    }

    /// Packets of ours that had nowhere to go.
    pub fn note_unsent(&mut self, problem: Error, packets: u64) {
        tracing::warn!("gave up {}: {problem}", counted(packets, "packet"));
        let before = self
            .by_rule
            .get(&Rule::ArpUnanswered)
            .map_or(0, |(_, count)| *count);
        let problem = problem.with_rule(Rule::ArpUnanswered);
        self.by_rule
            .insert(Rule::ArpUnanswered, (problem, before + packets));
    }

    pub fn by_rule(&self) -> Vec<(Error, u64)> {
        let latest = |rule| self.latest.get(rule).map(Dropped::error);
        (self.by_rule.iter())
            .map(|(rule, (first, count))| (latest(rule).unwrap_or_else(|| first.clone()), *count))
            .collect()
    }

    /// What was refused since then, of that which is relevant.
    pub fn since(&self, since: Duration, is_relevant: impl Fn(&Dropped) -> bool) -> Option<Error> {
        let concerns = |dropped: &Dropped| dropped.time >= since && is_relevant(dropped);
        let runs = || self.recent.iter().filter(|(dropped, _)| concerns(dropped));
        let count = counted(runs().map(|(_, count)| count).sum::<u64>(), "packet");
        let (last, _) = runs().next_back()?;
        Some(
            last.error()
                .during(format_args!("this device refused {count}, the last")),
        )
    }
}
