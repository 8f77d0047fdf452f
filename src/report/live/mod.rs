//! The live responder's reports: terminal lines, JSON Lines, the recording and dumps.
//!
//! All of it happens on a thread of its own, which reads the responder's journal.

mod json;
mod outputs;
mod summary;
mod terminal;
mod wording;

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::RecvTimeoutError;
pub use outputs::Outputs;
pub use terminal::Terminal;
pub use wording::{describe_qp, describe_region};

use crate::capture::{Direction, Record};
use crate::device::notes::Note;
use crate::device::responder::Totals;
use crate::device::responder::journal::{Entry, Event, Notice, Reader, Seen, since_1970};
use crate::device::shadow::Shadow;
use crate::device::target::{Judgement, News, Policy, ServedRegion, Setup};
use crate::diagnose::{self, Analyser, FindingKey, Observation, Place, Report};
use crate::rules::{Cause, Rule, Severity, Violation};
use crate::wire::{Frame, Icrc, Mac, Packet, Start};

/// Later packets may confirm or change a cause, so a new finding waits for this long.
const SETTLE: Duration = Duration::from_millis(200);

/// A RoCE packet that arrived, as every output shows it.
#[derive(Clone, Copy, Debug)]
struct Arrived<'a> {
    number: u64,
    time: Duration,
    frame: &'a Frame<'a>,
    packet: Option<Packet<'a>>,
    judgement: Judgement,
}

#[derive(Debug)]
pub struct Reporter {
    outputs: Outputs,
    analyser: Analyser,
    shadow: Shadow,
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
}

impl Reporter {
    pub fn new(mut outputs: Outputs, policy: Policy) -> Reporter {
        let udp_port = policy.udp_port;
        outputs.note(&Note::Policy(policy));
        Reporter {
            outputs,
            analyser: Analyser::new(diagnose::Options {
                udp_port,
                ..Default::default()
            }),
            shadow: Shadow::default(),
            udp_port,
            own_mac: None,
            frames: 0,
            shown: HashMap::new(),
            revision: 0,
            unsettled_since: None,
            failed: HashMap::new(),
        }
    }

    /// Reports until the journal is closed.
    pub fn follow(&mut self, journal: &Reader) {
        loop {
            match journal.written.recv_timeout(SETTLE / 2) {
                Ok(page) => {
                    page.entries
                        .iter()
                        .for_each(|(time, entry)| self.take(*time, entry, &page.bytes));
                    journal.recycle(page);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.show_settled_findings();
            self.outputs.flush();
        }
    }

    fn take(&mut self, time: Duration, entry: &Entry, bytes: &[u8]) {
        match *entry {
            Entry::Frame {
                seen,
                bytes: ref range,
                wire_len,
                checksum_offloaded,
            } => {
                self.take_frame(
                    time,
                    seen,
                    &bytes[range.clone()],
                    wire_len,
                    checksum_offloaded,
                );
            }
            Entry::Event(ref event) => self.take_event(time, event),
            Entry::Gap { lost, unlogged } => {
                self.frames += 1;
                self.analyser.gap();
                self.outputs.gap(time, lost, unlogged);
            }
        }
    }

    fn take_frame(
        &mut self,
        time: Duration,
        seen: Seen,
        bytes: &[u8],
        wire_len: usize,
        checksum_offloaded: bool,
    ) {
        self.frames += 1;
        let is_sent = matches!(seen, Seen::Sent);
        let is_sound = is_sent
            || matches!(seen, Seen::Roce(judgement) if judgement.verdict.violation.is_none());
        self.analyser.observe(&Observation {
            place: Place {
                frame: self.frames,
                line: None,
                time: Some(time),
            },
            wire_len,
            icrc: is_sound.then_some(Icrc::Good),
            own_mac: self.own_mac.filter(|_| !is_sent),
            outbound: is_sent || checksum_offloaded,
            ..Observation::new(self.frames, Start::Ethernet, bytes)
        });
        let direction = Some(if is_sent {
            Direction::Outbound
        } else {
            Direction::Inbound
        });
        let record = Record {
            time: Some(time),
            original_len: wire_len,
            direction,
            ..Record::new(Start::Ethernet, bytes)
        };
        let Seen::Roce(judgement) = seen else {
            return self.outputs.record(&record);
        };
        let frame = Frame::parse(bytes, Start::Ethernet, self.udp_port);
        let packet = frame.roce().and_then(|roce| roce.packet().ok());
        self.outputs.packet(
            &Arrived {
                number: self.frames,
                time,
                frame: &frame,
                packet,
                judgement,
            },
            &record,
        );
    }

    fn take_event(&mut self, time: Duration, event: &Event) {
        match event {
            Event::Setup(step) => {
                if let Setup::Identity(identity) = step {
                    self.own_mac = identity.mac;
                }
                self.shadow.set_up(&mut self.analyser, step);
                self.outputs.note(&Note::Setup(step.clone()));
                self.frames += u64::from(self.outputs.spill_notes(time));
            }
            Event::News(News::RegionClosed(region)) => self.outputs.dump(region),
            Event::News(news) => self.shadow.hear(&mut self.analyser, news),
            Event::Notice(Notice {
                rule: Some(rule), ..
            }) => *self.failed.entry(*rule).or_default() += 1,
            Event::Notice(_) => {}
        }
        self.outputs.event(time, event);
    }

    fn show_settled_findings(&mut self) {
        let revision = self.analyser.findings_revision();
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.unsettled_since.get_or_insert_with(Instant::now);
        }
        if self
            .unsettled_since
            .take_if(|since| since.elapsed() >= SETTLE)
            .is_some()
        {
            let report = self.analyser.report();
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
                self.outputs.finding(since_1970(SystemTime::now()), finding);
            }
        }
    }

    /// Completes every output.
    pub fn finish(mut self, mut totals: Totals, regions: &[ServedRegion]) -> Ending {
        let report = self.analyser.finish();
        self.show_new_findings(&report);
        regions.iter().for_each(|region| self.outputs.dump(region));
        for (rule, count) in self.failed {
            *totals.tally.rules.entry(rule).or_default() += count;
        }
        let is_error = |rule: &Rule| rule.entry().severity == Severity::Error;
        let found_errors =
            report.count(Severity::Error) > 0 || totals.tally.rules.keys().any(is_error);
        self.outputs
            .summary(since_1970(SystemTime::now()), &totals, &report);
        Ending {
            found_errors,
            output_failed: self.outputs.finish(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub found_errors: bool,
    /// A file could not be written in full.
    pub output_failed: bool,
}
