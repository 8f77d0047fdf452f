//! The reports of a live endpoint: terminal lines, JSON Lines, the recording and dumps.
//!
//! A [`Reporter`] reads the endpoint's events. The responder gives it a thread of its own, and a
//! device runs it in step, as a [`Recorder`].

mod json;
mod merge;
mod outputs;
pub mod parts;
mod recorder;
mod spool;
mod summary;
mod terminal;
mod totals;
mod wording;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use merge::{Next, merge};
pub use outputs::{Outputs, Sink};
pub use recorder::Recorder;
pub use spool::{Overflow, Spool};
pub use terminal::Terminal;
pub use totals::{StreamTotals, Totals};
pub use wording::{describe_qp, describe_region};

use crate::capture::{Direction, Record, unwrap_tunnels};
use crate::diagnose::{self, Analyser, Finding, FindingKey, Observation, Place, Report};
use crate::endpoint::Judgement;
use crate::endpoint::events::{Entry, Event, Grade, Notice, Page, Reader, Seen};
use crate::endpoint::faults::Mark;
use crate::known_setup::KnownSetup;
use crate::notes::Note;
use crate::rules::{Cause, Rule, Severity};
use crate::target::{News, Policy, ServedRegion, Setup};
use crate::wire::{Frame, Icrc, Mac, Packet, Start};

/// Later packets may confirm or change a cause, so a new finding waits for this long.
const SETTLE: Duration = Duration::from_millis(200);
/// A NAK that seems ignored may have been lost, and the sender then goes back at its ACK timeout.
const NAK_SETTLE: Duration = Duration::from_secs(5);

/// A RoCE packet that arrived, or that a fault has touched, as every output shows it.
#[derive(Clone, Copy, Debug)]
struct Arrived<'a> {
    number: u64,
    time: Duration,
    frame: &'a Frame<'a>,
    packet: Option<Packet<'a>>,
    /// `None` for one that a fault kept from the engine, or that is ours.
    judgement: Option<Judgement>,
    mark: Option<Mark>,
    is_sent: bool,
}

/// Turns an endpoint's events into findings and outputs.
#[derive(Debug)]
pub struct Reporter {
    outputs: Outputs,
    analyser: Analyser,
    known_setup: KnownSetup,
    udp_port: u16,
    own_mac: Option<Mac>,
    /// As the recording numbers them.
    frames: u64,
    /// The causes with which each finding was last shown.
    shown: HashMap<FindingKey, (Severity, Vec<Cause>)>,
    revision: u64,
    unsettled_since: Option<Instant>,
    /// How often each rule was broken outside a packet, as by a handshake.
    failed: HashMap<Rule, u64>,
    /// A scenario failed or was not finished, or `--count` was not reached.
    fell_short: bool,
    /// A queue pair has failed, so a program may be about to end.
    is_urgent: bool,
    /// That of the latest entry.
    time: Duration,
    /// Every frame that arrived before this time has been reported.
    complete_until: Option<Duration>,
}

impl Reporter {
    /// How often [`Self::flush`] is due while nothing happens.
    pub const FLUSH_INTERVAL: Duration = Duration::from_millis(100);

    pub fn new(mut outputs: Outputs, policy: Policy) -> Reporter {
        outputs.note(&Note::Policy(policy));
        Reporter::of_device(outputs, policy.udp_port)
    }

    /// Its recording has no policy, so a replay knows that a program owned the memory.
    pub fn of_device(outputs: Outputs, udp_port: u16) -> Reporter {
        Reporter {
            outputs,
            analyser: Analyser::new(diagnose::Options {
                udp_port,
                ..Default::default()
            }),
            known_setup: KnownSetup::default(),
            udp_port,
            own_mac: None,
            frames: 0,
            shown: HashMap::new(),
            revision: 0,
            unsettled_since: None,
            failed: HashMap::new(),
            fell_short: false,
            is_urgent: false,
            time: Duration::ZERO,
            complete_until: None,
        }
    }

    /// Reports until the stream of every thread is closed. `clock` gives the time since 1970.
    pub fn follow(
        &mut self,
        threads: &[Reader],
        clock: impl Fn() -> Duration,
        between_pages: impl Fn(),
    ) {
        merge(threads, Self::FLUSH_INTERVAL, clock, |next| match next {
            Next::Entry(time, entry, bytes) => self.take(time, entry, bytes),
            Next::Pause(complete_until) => {
                self.pass_time(complete_until);
                self.flush();
                between_pages();
            }
        });
    }

    /// Adds the findings that are due, and writes out all that has been reported.
    pub fn flush(&mut self) {
        self.show_settled_findings();
        self.outputs.flush();
    }

    /// Reports what has been written, without waiting for more.
    pub fn catch_up(&mut self, events: &Reader) {
        events
            .written
            .try_iter()
            .for_each(|page| self.read(page, events));
    }

    fn read(&mut self, page: Page, events: &Reader) {
        (page.entries.iter()).for_each(|(time, entry)| self.take(*time, entry, &page.bytes));
        self.pass_time(page.complete_until);
        events.recycle(page);
    }

    fn pass_time(&mut self, complete_until: Option<Duration>) {
        if let Some(time) = complete_until {
            self.analyser.pass_time(time);
            self.complete_until = Some(time);
        }
    }

    fn take(&mut self, time: Duration, entry: &Entry, bytes: &[u8]) {
        self.time = time;
        match *entry {
            Entry::Frame {
                seen,
                mark,
                bytes: ref range,
                wire_len,
                icrc,
                checksum_offloaded,
            } => {
                let record = Record {
                    time: Some(time),
                    original_len: wire_len,
                    direction: Some(match seen {
                        Seen::Sent => Direction::Outbound,
                        _ => Direction::Inbound,
                    }),
                    ..Record::new(Start::Ethernet, &bytes[range.clone()])
                };
                self.frames += 1;
                self.analyse(&record, seen, mark, icrc, checksum_offloaded);
                self.show(&record, seen, mark);
            }
            Entry::Event(ref event) => self.take_event(time, event),
            Entry::Gap { lost, unlogged } => {
                self.frames += 1;
                self.analyser.gap();
                self.outputs.gap(time, lost, unlogged);
            }
            Entry::Barrier(_) => {}
        }
    }

    fn analyse(
        &mut self,
        record: &Record<'_>,
        seen: Seen,
        mark: Option<Mark>,
        icrc_value: Option<u32>,
        is_offloaded: bool,
    ) {
        if mark.is_some_and(Mark::excuses_sender) {
            self.analyser.gap();
        }
        if mark.is_some_and(Mark::hides_frame) {
            return;
        }
        let is_sent = matches!(seen, Seen::Sent);
        let is_sound = is_sent
            || matches!(seen, Seen::Roce(judgement) if judgement.verdict.violation.is_none());
        let place = Place {
            frame: self.frames,
            line: None,
            time: record.time,
        };
        // We serve no tunnel, but judge what is in it as `check` will in the recording.
        let mut record = *record;
        if matches!(seen, Seen::Other) && unwrap_tunnels(&mut record, self.udp_port, drop).is_err()
        {
            return self.analyser.observe_unreadable(place);
        }
        self.analyser.observe(&Observation {
            place,
            offset: record.offset,
            wire_len: record.original_len,
            icrc: is_sound.then_some(Icrc::Good),
            icrc_value,
            own_mac: self.own_mac.filter(|_| !is_sent && record.offset == 0),
            outbound: is_sent || is_offloaded,
            ..Observation::new(self.frames, record.start, record.bytes)
        });
    }

    fn show(&mut self, record: &Record<'_>, seen: Seen, mark: Option<Mark>) {
        let judgement = match seen {
            Seen::Roce(judgement) => Some(judgement),
            _ if mark == Some(Mark::Held) => {
                let comment = Some(&*Mark::Held.to_string());
                return self.outputs.record(&Record { comment, ..*record });
            }
            _ if mark.is_some() => None,
            _ => return self.outputs.record(record),
        };
        self.is_urgent |= judgement.is_some_and(|judgement| judgement.verdict.fatal);
        let is_shown = self.outputs.count_packet(judgement.as_ref(), mark);
        if !is_shown && !self.outputs.has_files() {
            return;
        }
        let frame = Frame::parse(record.bytes, Start::Ethernet, self.udp_port);
        let arrived = Arrived {
            number: self.frames,
            time: record.time.unwrap_or_default(),
            frame: &frame,
            packet: frame.roce().and_then(|roce| roce.packet().ok()),
            judgement,
            mark,
            is_sent: matches!(seen, Seen::Sent),
        };
        self.outputs.packet(&arrived, record, is_shown);
    }

    fn take_event(&mut self, time: Duration, event: &Event) {
        match event {
            Event::Setup(step) => {
                if let Setup::Identity(identity) = step {
                    self.own_mac = identity.mac;
                }
                self.note(time, &Note::Setup(step.clone()));
            }
            Event::News(News::RegionClosed(region)) => self.outputs.dump(region),
            Event::News(news) => {
                (Note::of_news(news).iter()).for_each(|note| self.note(time, note))
            }
            &Event::Sender { spec, is_suite } => self.note(time, &Note::Sender { spec, is_suite }),
            Event::Notice(
                notice @ Notice {
                    rule: Some(rule), ..
                },
            ) => {
                *self.failed.entry(*rule).or_default() += 1;
                // `check` judges recovery itself.
                if notice.severity == Severity::Error && !rule.id().starts_with("recovery.") {
                    let (rule, message) = (*rule, notice.message.clone());
                    self.note(time, &Note::Failed { rule, message });
                }
            }
            Event::Notice(notice) => self.fell_short |= notice.severity == Severity::Error,
            Event::Score(score) => {
                self.fell_short |= !matches!(score.grade, Grade::Pass | Grade::Skip);
                if let Some(rule) = score.rule {
                    self.failed.entry(rule).or_insert(1);
                }
                // Only the suite knows that the sender had more to send.
                if let Some(rule @ Rule::RecoveryStalled) = score.rule {
                    let message = format!("in the scenario {}, {}", score.scenario, score.message);
                    self.note(time, &Note::Failed { rule, message });
                }
            }
        }
        self.outputs.event(time, event);
    }

    /// The analyser learns it here, and `check` from the recording.
    fn note(&mut self, time: Duration, note: &Note) {
        self.known_setup.take(&mut self.analyser, note);
        self.outputs.note(note);
        // No frame may follow a failure.
        let is_urgent = matches!(note, Note::Failed { .. });
        self.frames += u64::from(self.outputs.spill_notes(time, is_urgent));
    }

    fn show_settled_findings(&mut self) {
        let revision = self.analyser.findings_revision();
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.unsettled_since.get_or_insert_with(Instant::now);
        }
        let is_urgent = std::mem::take(&mut self.is_urgent);
        if self
            .unsettled_since
            .take_if(|since| is_urgent || since.elapsed() >= SETTLE)
            .is_some()
        {
            let mut report = self.analyser.report();
            let now = self.complete_until.unwrap_or_default().max(self.time);
            let may_be_withdrawn = |finding: &mut Finding| {
                (finding.causes.iter()).any(|reason| reason.cause == Cause::PsnNakIgnored)
                    && finding
                        .first
                        .time
                        .is_some_and(|time| now < time + NAK_SETTLE)
                    && !is_urgent
            };
            if report.findings.extract_if(.., may_be_withdrawn).count() > 0 {
                self.unsettled_since = Some(Instant::now());
            }
            self.show_new_findings(&report);
        }
    }

    fn show_new_findings(&mut self, report: &Report) {
        for finding in &report.findings {
            let now = (
                finding.severity,
                finding.causes.iter().map(|reason| reason.cause).collect(),
            );
            if self.shown.get(&finding.key) != Some(&now) {
                self.shown.insert(finding.key, now);
                self.outputs.finding(self.time, finding);
            }
        }
    }

    /// Completes every output.
    pub fn finish(
        mut self,
        time: Duration,
        mut totals: Totals,
        regions: &[ServedRegion],
    ) -> Ending {
        let report = self.analyser.finish();
        self.show_new_findings(&report);
        regions.iter().for_each(|region| self.outputs.dump(region));
        for (rule, count) in self.failed {
            *totals.tally.rules.entry(rule).or_default() += count;
        }
        let rules = totals.tally.rules.keys();
        let broken = rules.filter(|rule| rule.entry().severity == Severity::Error);
        let findings = report
            .findings
            .iter()
            .filter(|f| f.severity == Severity::Error);
        let errors: BTreeSet<_> = (broken
            .map(|rule| rule.id())
            .chain(findings.flat_map(Finding::ids)))
        .collect();
        if let Some(time) = self.complete_until {
            self.outputs.listened_until(time);
        }
        self.outputs.summary(time, &totals, &report);
        Ending {
            found_errors: self.fell_short || !errors.is_empty(),
            errors,
            output_failed: self.outputs.finish()
                || totals.stream.is_some_and(|it| it.output_failed),
        }
    }
}

/// What decides the exit status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    /// The rules and causes of the errors.
    pub errors: BTreeSet<&'static str>,
    pub found_errors: bool,
    /// A file could not be written in full.
    pub output_failed: bool,
}
