//! Walks a streaming sender through the recovery scenarios, one after the other.

use std::collections::VecDeque;
use std::str::FromStr;
use std::time::Duration;

use softroce_proto::pace::Pace;

use crate::connect::spec::{Class, FaultSpec, SenderSpec};
use crate::diagnose::Recovery;
use crate::endpoint::events::{Grade, Notice, Score};
use crate::rules::Rule;
use crate::wire::{Headers, Operation, Position, RnrTimer};

/// How many requests must be executed before the first scenario, and at the end of each.
const CALM_PACKETS: u64 = 24;
/// After so many, a fault that has not struck never will.
const MOST_PACKETS: u64 = 4096;
/// How often a scenario is run again because the sender's reaction could not be judged.
const MOST_RERUNS: u8 = 16;
/// No wait of our choice is longer than this share of the sender's patience.
const WAIT_SHARE: u32 = 8;
/// 61 ms: long enough that a busy host does not hide a sender that ignores it.
const LONGEST_RNR_CODE: u8 = 25;

/// One step of `--suite`: faults that a sender must recover from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scenario {
    pub name: &'static str,
    /// The words in braces stand for waits: see [`Scenario::faults_for`].
    faults: &'static [&'static str],
    /// What the traffic must have.
    needs: Class,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Plain,
    /// Its faults last until the sender goes back.
    Outage,
    /// It ends the connection, so a run can have only one.
    Fatal,
}

const fn plain(name: &'static str, needs: Class, faults: &'static [&'static str]) -> Scenario {
    let kind = Kind::Plain;
    Scenario {
        name,
        faults,
        needs,
        kind,
    }
}

const DROP_ONE: &str = "drop,op=request,nth=2";

impl Scenario {
    const ALL: [Scenario; 19] = [
        plain("lost-request", Class::Request, &[DROP_ONE]),
        plain(
            "lost-first",
            Class::At(Position::First),
            &["drop,op=first,nth=1"],
        ),
        plain(
            "lost-middle",
            Class::At(Position::Middle),
            &["drop,op=middle,nth=1"],
        ),
        plain(
            "lost-last",
            Class::At(Position::Last),
            &["drop,op=last,nth=1"],
        ),
        plain(
            "corrupt-request",
            Class::Request,
            &["corrupt,op=request,nth=2"],
        ),
        plain(
            "reordered",
            Class::Request,
            &["reorder,op=request,nth=2,by={10ms}"],
        ),
        plain(
            "lost-resend",
            Class::Request,
            &["drop,op=request,nth=2,again=1"],
        ),
        plain("lost-nak", Class::Request, &[DROP_ONE, "drop,op=nak,nth=1"]),
        plain(
            "late-nak",
            Class::Request,
            &[DROP_ONE, "delay-nak,by={2ms},nth=1"],
        ),
        plain("lost-ack", Class::Ack, &["lose-ack,nth=1"]),
        plain(
            "lost-response",
            Class::Response,
            &["drop,op=response,nth=2"],
        ),
        Scenario {
            kind: Kind::Outage,
            ..plain("no-answers", Class::Request, &["drop,op=answer"])
        },
        plain(
            "duplicate-answers",
            Class::Request,
            &["duplicate,op=answer,count=4"],
        ),
        plain("coalesced-acks", Class::Ack, &["coalesce,count=8,by={1ms}"]),
        plain("no-credits", Class::Ack, &["credits,count=8"]),
        plain(
            "rnr",
            Class::Of(Operation::Send),
            &["rnr,op=send,timer={rnr},nth=1"],
        ),
        plain("cnp", Class::Request, &["cnp,nth=1"]),
        Scenario {
            kind: Kind::Fatal,
            ..plain(
                "fatal-nak",
                Class::Request,
                &["nak,code=remote-access,nth=1"],
            )
        },
        Scenario {
            kind: Kind::Fatal,
            ..plain(
                "retry-limit",
                Class::Request,
                &["drop,op=request,nth=1,again=all"],
            )
        },
    ];

    /// Its faults, with waits that fit a sender with this patience, on a bus of this pace.
    fn faults_for(&self, patience: Duration, pace: Pace) -> Vec<FaultSpec> {
        let fit = |usual: Duration| {
            let wait = usual.min(pace.scale(usual)).min(patience / WAIT_SHARE);
            wait.max(Duration::from_nanos(1))
        };
        let longest = fit(RnrTimer::new(LONGEST_RNR_CODE).duration());
        let mut codes = (1..=LONGEST_RNR_CODE).rev();
        let rnr_code = codes.find(|&code| RnrTimer::new(code).duration() <= longest);
        let fitted = |text: &&str| {
            let mut text = text.replace("{rnr}", &rnr_code.unwrap_or(1).to_string());
            for millis in [1, 2, 10] {
                let wait = fit(Duration::from_millis(millis)).as_nanos();
                text = text.replace(&format!("{{{millis}ms}}"), &format!("{wait}ns"));
            }
            text.parse().expect("a valid fault")
        };
        self.faults.iter().map(fitted).collect()
    }

    /// All but the last, since the one before it has ended the connection.
    pub fn usual() -> Vec<Scenario> {
        Self::ALL[..Self::ALL.len() - 1].to_vec()
    }
}

impl FromStr for Scenario {
    type Err = String;

    fn from_str(text: &str) -> Result<Scenario, String> {
        let name = text.trim().to_lowercase().replace('_', "-");
        let found = Scenario::ALL.into_iter().find(|known| known.name == name);
        found.ok_or_else(|| {
            format!(
                "the scenarios are {}",
                Scenario::ALL.map(|s| s.name).join(", ")
            )
        })
    }
}

#[derive(Debug)]
struct Running {
    scenario: Scenario,
    is_armed: bool,
    has_struck: bool,
    resends_before: u64,
    undecided_before: u64,
    /// The first failure, or else the latest success.
    outcome: Option<(Option<Rule>, String)>,
}

#[derive(Debug)]
pub struct Suite {
    waiting: VecDeque<Scenario>,
    running: Option<Running>,
    scores: Vec<Score>,
    announced: usize,
    reruns: u8,
    patience: Duration,
    pub pace: Pace,
    /// When a request was last executed, unless the user has been told of the pause since.
    last_executed: Option<Duration>,
    seen: Vec<Class>,
    /// How many requests were executed since the scenario began, and since the last trouble.
    packets: u64,
    calm_packets: u64,
    progressed: Option<Duration>,
}

impl Suite {
    pub fn new(mut scenarios: Vec<Scenario>, patience: Duration) -> Suite {
        scenarios.sort_by_key(|scenario| scenario.kind == Kind::Fatal);
        Suite {
            waiting: scenarios.into(),
            running: None,
            scores: Vec::new(),
            announced: 0,
            reruns: 0,
            patience,
            pace: Pace::default(),
            last_executed: None,
            seen: Vec::new(),
            packets: 0,
            calm_packets: 0,
            progressed: None,
        }
    }

    pub fn saw(&mut self, headers: &Headers) {
        for Scenario { needs, .. } in &self.waiting {
            // READ responses have positions too, but those scenarios drop requests.
            let is_response = matches!(needs, Class::At(_)) && !Class::Request.holds(headers);
            if !self.seen.contains(needs) && needs.holds(headers) && !is_response {
                self.seen.push(*needs);
            }
        }
    }

    pub fn executed(&mut self, now: Duration) {
        self.packets += 1;
        self.calm_packets += 1;
        (self.progressed, self.last_executed) = (Some(now), Some(now));
    }

    /// What would suit a simulator's bus in place of the usual patience, which takes it days.
    pub fn brief_patience(&self) -> Option<Duration> {
        let is_usual = self.patience == SenderSpec::default().patience;
        Some(self.pace.scale(self.patience)).filter(|brief| is_usual && *brief < self.patience)
    }

    fn remark_time(&self) -> Option<Duration> {
        let is_fatal = (self.running.as_ref()).is_some_and(|it| it.scenario.kind == Kind::Fatal);
        let since = (self.last_executed).filter(|_| !is_fatal && !self.is_finished())?;
        Some(since + self.brief_patience()?)
    }

    /// Says why a simulation seems to hang. It is no verdict, since the sender's timer may be slow.
    pub fn remark_on_pause(&mut self, now: Duration) -> Option<Notice> {
        self.remark_time().filter(|time| *time <= now)?;
        let pause = now - self.last_executed.take()?;
        Some(Notice::note(format!(
            "the sender has made no progress for {pause:.1?} of simulator time, and counts as \
             stopped only after {:?}; to judge it sooner, give --sender patience=TIME",
            self.patience
        )))
    }

    pub fn hear(&mut self, notice: &Notice) {
        let running = self.running.as_mut();
        if let Some(running) = running.filter(|it| !matches!(it.outcome, Some((Some(_), _)))) {
            running.outcome = Some((notice.rule, notice.message.clone()));
        }
    }

    pub fn is_finished(&self) -> bool {
        self.running.is_none() && self.waiting.is_empty()
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        let remark = self.remark_time();
        remark.into_iter().chain(self.deadline()).min()
    }

    /// Later than the judge's own deadline, so that the judge names the reason if there is one.
    fn deadline(&self) -> Option<Duration> {
        let progressed = self.progressed.filter(|_| !self.is_finished())?;
        Some(progressed + self.patience + self.patience / 4)
    }

    /// `hits` is that of the least used fault. Returns the faults that are now to be armed.
    pub fn advance(
        &mut self,
        now: Duration,
        hits: u64,
        recovery: &Recovery,
    ) -> Option<Vec<FaultSpec>> {
        if !recovery.is_calm() {
            (self.calm_packets, self.progressed) = (0, Some(now));
        }
        let has_stalled = self.deadline().is_some_and(|deadline| deadline <= now);
        let Some(running) = &mut self.running else {
            if has_stalled {
                self.give_up("the sender stopped sending");
            }
            return (self.calm_packets >= CALM_PACKETS).then(|| self.begin_next(recovery));
        };
        if running.is_armed && hits > 0 && !std::mem::replace(&mut running.has_struck, true) {
            self.calm_packets = 0;
        }
        let kind = running.scenario.kind;
        if kind == Kind::Outage && running.is_armed && recovery.resends > running.resends_before {
            running.is_armed = false;
            return Some(Vec::new());
        }
        let was_undecided = kind == Kind::Plain && recovery.undecided > running.undecided_before;
        let is_settled = running.outcome.is_some() || running.has_struck || was_undecided;
        let has_failed = matches!(running.outcome, Some((Some(_), _)));
        let is_over = match kind {
            Kind::Fatal => running.outcome.is_some(),
            _ if is_settled => self.calm_packets >= CALM_PACKETS,
            _ => self.packets >= MOST_PACKETS,
        };
        if !is_over && !has_stalled {
            return None;
        }
        let is_undecided = was_undecided && is_over && !has_failed;
        if is_undecided && self.reruns < MOST_RERUNS {
            self.reruns += 1;
            self.waiting.push_front(running.scenario);
            return Some(self.begin_next(recovery));
        }
        let (scenario, outcome) = (running.scenario.name, running.outcome.take());
        let (grade, rule, message) = match outcome {
            Some((rule, message)) if has_failed => (Grade::Fail, rule, message),
            None if !is_settled && has_stalled => (
                Grade::Unfinished,
                None,
                "the sender stopped sending".to_owned(),
            ),
            None if is_undecided => (
                Grade::Skip,
                None,
                "its fault affected only unnecessary copies of packets".to_owned(),
            ),
            _ if !is_over => (
                Grade::Fail,
                Some(Rule::RecoveryStalled),
                "the sender did not go on".to_owned(),
            ),
            Some((_, message)) => (Grade::Pass, None, message),
            None if is_settled => (Grade::Pass, None, "the sender went on".to_owned()),
            None => (
                Grade::Skip,
                None,
                "its fault found no packet to affect".to_owned(),
            ),
        };
        (self.running, self.reruns) = (None, 0);
        self.scores.push(Score {
            scenario,
            grade,
            rule,
            message,
        });
        if !is_over || kind == Kind::Fatal {
            self.give_up("the connection had ended");
        }
        Some(self.begin_next(recovery))
    }

    fn begin_next(&mut self, recovery: &Recovery) -> Vec<FaultSpec> {
        while let Some(scenario) = self.waiting.pop_front() {
            if !self.seen.contains(&scenario.needs) {
                self.leave_out(scenario, Grade::Skip, "the traffic has no such packet");
                continue;
            }
            (self.packets, self.calm_packets) = (0, 0);
            self.running = Some(Running {
                scenario,
                is_armed: true,
                has_struck: false,
                resends_before: recovery.resends,
                undecided_before: recovery.undecided,
                outcome: None,
            });
            return scenario.faults_for(self.patience, self.pace);
        }
        Vec::new()
    }

    fn leave_out(&mut self, scenario: Scenario, grade: Grade, why: &str) {
        self.scores.push(Score {
            scenario: scenario.name,
            grade,
            rule: None,
            message: why.to_owned(),
        });
    }

    pub fn give_up(&mut self, why: &str) {
        let running = self.running.take().map(|running| running.scenario);
        for scenario in running.into_iter().chain(std::mem::take(&mut self.waiting)) {
            self.leave_out(scenario, Grade::Unfinished, why);
        }
    }

    /// Those that have not been asked for yet.
    pub fn scores(&mut self) -> impl Iterator<Item = Score> {
        let first = std::mem::replace(&mut self.announced, self.scores.len());
        self.scores[first..].iter().cloned()
    }

    pub fn scorecard(&self) -> Vec<String> {
        let count = |grade| {
            self.scores
                .iter()
                .filter(|score| score.grade == grade)
                .count()
        };
        let [passed, failed, skipped, unfinished] =
            [Grade::Pass, Grade::Fail, Grade::Skip, Grade::Unfinished].map(count);
        let title = format!(
            "scorecard: {passed} passed, {failed} failed, {skipped} skipped, {unfinished} not run"
        );
        let rows = self.scores.iter().map(|score| format!("  {score}"));
        [title].into_iter().chain(rows).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::spec::FaultKind;
    use crate::wire::Syndrome;

    fn longest_wait(patience: Duration, pace: Pace) -> Option<Duration> {
        let faults = Scenario::ALL
            .iter()
            .flat_map(|it| it.faults_for(patience, pace));
        let waits = faults.filter_map(|fault| match fault.kind {
            FaultKind::Refuse(Syndrome::Rnr(timer)) => Some(timer.duration()),
            FaultKind::Delay(longest)
            | FaultKind::Reorder { longest, .. }
            | FaultKind::Coalesce { longest, .. } => Some(longest),
            _ => None,
        });
        waits.max()
    }

    #[test]
    fn every_wait_fits_the_patience() {
        for (patience, longest) in [(5_000_000, 61_440), (800, 100), (80, 10), (8, 10)] {
            let [patience, longest] = [patience, longest].map(Duration::from_micros);
            assert_eq!(longest_wait(patience, Pace::default()), Some(longest));
        }
    }

    #[test]
    fn every_wait_fits_the_bus() {
        for (unit, longest) in [(4, 30), (1_000_000, 61_440)] {
            let [unit, longest] = [unit, longest].map(Duration::from_micros);
            let (patience, unit) = (SenderSpec::default().patience, Some(unit));
            assert_eq!(longest_wait(patience, Pace { unit }), Some(longest));
        }
    }
}
