//! What a replay has found, in the analyser's terms.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Serialize;

use super::lane::{Lane, Ours};
use super::window::Item;
use crate::device::target::ServedRegion;
use crate::diagnose::{Excerpt, Finding, FindingKey, Place, Report, counted};
use crate::rules::{Cause, Evidence, Rule};
use crate::transport::Outcome;
use crate::wire::Psn;

const MAX_FINDINGS: usize = 2048;
/// Clear of the analyser's keys, and still exact as a JSON number.
const FIRST_KEY: u64 = 1 << 48;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub requests: u64,
    pub executed: u64,
    pub duplicate: u64,
    pub dropped: u64,
    pub naked: u64,
    pub answers_sent: u64,
    pub answers_recorded: u64,
    pub answers_compared: u64,
    pub verdicts_compared: u64,
    pub differences: u64,
}

impl Counts {
    pub(super) fn count_request(&mut self, outcome: Outcome) {
        self.requests += 1;
        *match outcome {
            Outcome::Executed => &mut self.executed,
            Outcome::Duplicate => &mut self.duplicate,
            Outcome::Dropped => &mut self.dropped,
            Outcome::Naked => &mut self.naked,
        } += 1;
    }
}

/// Why something was not replayed or not compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    OtherTransport,
    Injected,
    HeadersCut,
    StartMissing,
    TooMany,
    TooLong,
    RequestMissing,
    Unsound,
    LostLater,
    ReceivesUnknown,
    Parted,
    Unanswered,
}

impl Omission {
    fn sentence(self, count: u64) -> String {
        let (what, why) = match self {
            Omission::OtherTransport => ("packet", "RoCE v1, multicast or another transport"),
            Omission::Injected => ("packet", "an injected fault took their place"),
            Omission::HeadersCut => ("request", "the capture cuts off their headers"),
            Omission::StartMissing => ("request", "the capture lacks the start of their messages"),
            Omission::TooMany => ("request", "there are too many hosts or queue pairs"),
            Omission::TooLong => ("READ", "they ask for far more than the capture holds"),
            Omission::RequestMissing => ("recorded answer", "their requests were not replayed"),
            Omission::Unsound => ("recorded answer", "they are corrupt, malformed or cut off"),
            Omission::LostLater => ("sequence NAK", "the request was lost behind the sniffer"),
            Omission::ReceivesUnknown => (
                "RNR NAK",
                "--qp with recv= says how many receives there were",
            ),
            Omission::Parted => (
                "recorded answer",
                "the two responders had parted ways before",
            ),
            Omission::Unanswered => ("flow", "the capture lacks the answers to the last requests"),
        };
        format!("in the replay, {}: {why}", counted(count, what))
    }
}

#[derive(Debug)]
pub struct Difference {
    pub cause: Cause,
    ours: String,
    recorded: String,
    request_frame: Option<u64>,
}

impl Difference {
    pub fn new(cause: Cause, ours: impl Into<String>, recorded: impl Into<String>) -> Difference {
        Difference {
            cause,
            ours: ours.into(),
            recorded: recorded.into(),
            request_frame: None,
        }
    }

    pub fn of(self, ours: Ours) -> Difference {
        Difference {
            request_frame: Some(ours.request_frame),
            ..self
        }
    }
}

/// One finding for each lane and cause.
#[derive(Debug, Default)]
pub struct Differences {
    findings: BTreeMap<(u64, Cause), Finding>,
    total: u64,
}

impl Differences {
    pub fn add(&mut self, lane: &Lane, item: &Item, difference: Difference) {
        self.add_at(lane, item.place, item.psn(), Some(item), difference);
    }

    pub fn add_at(
        &mut self,
        lane: &Lane,
        place: Place,
        psn: Option<Psn>,
        item: Option<&Item>,
        difference: Difference,
    ) {
        self.total += 1;
        let (topic, made) = ((lane.id, difference.cause), self.findings.len());
        if made >= MAX_FINDINGS && !self.findings.contains_key(&topic) {
            return;
        }
        let rule = Rule::ReplayDiffers;
        let finding = self.findings.entry(topic).or_insert_with(|| Finding {
            key: FindingKey(FIRST_KEY + made as u64),
            severity: rule.entry().severity,
            rule,
            subject: lane.subject,
            headline: String::new(),
            evidence: Some(Evidence {
                subject: psn.map_or("the packet".to_owned(), |psn| format!("PSN {psn}")),
                expected: difference.ours,
                actual: difference.recorded,
            }),
            causes: vec![difference.cause.into()],
            possible: false,
            remarks: Vec::from_iter(
                (difference.request_frame).map(|frame| format!("the request is frame {frame}")),
            ),
            advice: rule.entry().fix,
            count: 0,
            first: place,
            last: place,
            behind: None,
            refused: None,
            follow_ons: Vec::new(),
            excerpt: item.map(|item| Excerpt {
                start: item.start,
                bytes: Bytes::copy_from_slice(&item.frame),
                marked: None,
                offset: 0,
            }),
        });
        finding.count += 1;
        finding.last = place;
        let differences = counted(finding.count, "difference");
        finding.headline = format!("{differences} between the recorded responder and ours");
    }
}

#[derive(Debug)]
pub struct Replayed {
    pub counts: Counts,
    /// As the requests have left them.
    pub declared_regions: Vec<ServedRegion>,
    findings: Vec<Finding>,
    unchecked: Vec<String>,
}

impl Replayed {
    pub(super) fn new(
        counts: Counts,
        differences: Differences,
        omitted: &BTreeMap<Omission, u64>,
        declared_regions: Vec<ServedRegion>,
    ) -> Replayed {
        let sentence = |(omission, count): (&Omission, &u64)| omission.sentence(*count);
        Replayed {
            counts: Counts {
                differences: differences.total,
                ..counts
            },
            declared_regions,
            findings: differences.findings.into_values().collect(),
            unchecked: omitted.iter().map(sentence).collect(),
        }
    }

    /// Adds the differences to what the analyser has found.
    pub fn add_to(&self, report: &mut Report) {
        report.findings.extend(self.findings.iter().cloned());
        (report.findings).sort_by_key(|f| (std::cmp::Reverse(f.severity), f.first.frame, f.key));
        report.unchecked.extend(self.unchecked.iter().cloned());
    }
}
