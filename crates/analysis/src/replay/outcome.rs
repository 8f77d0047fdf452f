//! What a replay has found, in the analyser's terms.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use serde::Serialize;

use super::holes::Holes;
use super::lane::{Lane, Ours};
use super::window::Item;
use crate::diagnose::{Excerpt, Finding, FindingKey, Place, Subject, counted};
use crate::inspection::Analysis;
use crate::rules::{Cause, Evidence, Rule};
use crate::target::ServedRegion;
use crate::transport::Outcome;
use crate::wire::Psn;

const MAX_FINDINGS: usize = 2048;
/// Clear of the analyser's keys, and still exact as a JSON number.
const FIRST_KEY: u64 = 1 << 48;
const FIRST_LIMIT_KEY: u64 = 1 << 49;
const DUMP_KEY: u64 = 1 << 50;
const MAX_REGIONS_LISTED: usize = 32;

/// How many requests were replayed, and what came of them.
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
    Tunnelled,
    Damaged,
    MtuUnknown,
    Ambiguous,
    HeadersCut,
    CutJoined,
    StartMissing,
    TooMany,
    TooLong,
    MemoryFull,
    Stopped,
    Forgotten,
    RequestMissing,
    RequestLost,
    Unsound,
    LostLater,
    ReceivesUnknown,
    Parted,
    Unanswered,
}

/// The requests that were left out for one reason.
#[derive(Clone, Copy, Debug)]
pub struct Omitted {
    pub count: u64,
    pub first: Place,
    pub last: Place,
}

impl Omission {
    /// Whether softroce is the reason, and not the capture.
    fn is_our_limit(self) -> bool {
        matches!(
            self,
            Omission::TooMany | Omission::TooLong | Omission::MemoryFull | Omission::Forgotten
        )
    }

    fn sentence(self, count: u64) -> String {
        let (what, why) = match self {
            Omission::OtherTransport => ("packet", "RoCE v1, multicast or another transport"),
            Omission::Injected => ("packet", "an injected fault took their place"),
            Omission::Tunnelled => (
                "packet",
                "the recorded responder did not serve their tunnel",
            ),
            Omission::Damaged => (
                "request",
                "their ICRCs are wrong, and the capture may have changed them",
            ),
            Omission::MtuUnknown => ("READ", "the path MTU is not known; --qp takes mtu="),
            Omission::Ambiguous => (
                "recorded response",
                "they may be for another queue pair with much the same PSNs; --qp tells them apart",
            ),
            Omission::HeadersCut => ("request", "the capture cuts off their headers"),
            Omission::CutJoined => ("frame", "they are cut, and may hold several packets each"),
            Omission::StartMissing => ("request", "the capture lacks the start of their messages"),
            Omission::TooMany => (
                "request",
                "a replay has room for 1,024 hosts and 65,536 queue pairs",
            ),
            Omission::TooLong => (
                "request",
                "they begin with a READ of far more than the capture holds; a replay builds 1 GiB of responses, and 16 times the capture's size",
            ),
            Omission::MemoryFull => ("request", "a replay has room for 1 GiB of written memory"),
            Omission::Stopped => (
                "recorded response",
                "a limit had ended the replay of their queue pair",
            ),
            Omission::Forgotten => (
                "recorded response",
                "a replay remembers only the last 262,144 PSNs",
            ),
            Omission::RequestLost => ("recorded response", "the capture lacks their requests"),
            Omission::RequestMissing => ("recorded response", "their requests were not replayed"),
            Omission::Unsound => (
                "recorded response",
                "they are corrupt, malformed or cut off",
            ),
            Omission::LostLater => ("sequence NAK", "the request was lost behind the sniffer"),
            Omission::ReceivesUnknown => (
                "RNR NAK",
                "--qp with recv= says how many receives there were",
            ),
            Omission::Parted => (
                "recorded response",
                "the two responders had parted ways before",
            ),
            Omission::Unanswered => (
                "flow",
                "the capture lacks the responses to the last requests",
            ),
        };
        format!("in the replay, {}: {why}", counted(count, what))
    }
}

/// A recorded response or verdict that is not the engine's.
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
    pub total: u64,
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
        let made = self.findings.len();
        let has_room =
            made < MAX_FINDINGS || self.findings.contains_key(&(lane.id, difference.cause));
        // The rest share one finding for each cause, so that allowing one cannot hide another.
        let (id, subject) = match has_room {
            true => (lane.id, lane.subject),
            false => (u64::MAX, Subject::default()),
        };
        let key = FindingKey(FIRST_KEY + made as u64);
        let finding = self
            .findings
            .entry((id, difference.cause))
            .or_insert_with(|| Finding {
                evidence: Some(Evidence {
                    subject: psn.map_or("the packet".to_owned(), |psn| format!("PSN {psn}")),
                    expected: difference.ours,
                    actual: difference.recorded,
                }),
                causes: vec![difference.cause.into()],
                remarks: Vec::from_iter(
                    (difference.request_frame).map(|frame| format!("the request is frame {frame}")),
                ),
                excerpt: item.map(|item| Excerpt {
                    start: item.start,
                    bytes: Bytes::copy_from_slice(&item.frame),
                    marked: None,
                    offset: 0,
                }),
                ..Finding::new(key, Rule::ReplayDiffers, subject, place)
            });
        finding.count += 1;
        finding.last = place;
        let differences = counted(finding.count, "difference");
        finding.headline = format!("{differences} between the recorded responder and ours");
    }
}

/// The result of a replay.
#[derive(Debug)]
pub struct Replayed {
    pub counts: Counts,
    /// As the requests have left them.
    pub declared_regions: Vec<ServedRegion>,
    pub(super) differences: Differences,
    pub(super) omitted: BTreeMap<Omission, Omitted>,
    /// What each host lacks, and what it has in surplus.
    pub(super) holes: Vec<(IpAddr, Holes, Holes)>,
    pub(super) first_lost_write: Option<Place>,
}

impl Replayed {
    /// Adds the differences, and what was left out, to what the analyser has found.
    pub fn add_to(&self, analysis: &mut Analysis) {
        analysis.add_findings(self.differences.findings.values().cloned());
        for (&omission, omitted) in &self.omitted {
            let sentence = omission.sentence(omitted.count);
            if !omission.is_our_limit() {
                analysis.report.unchecked.push(sentence);
                continue;
            }
            let key = FindingKey(FIRST_LIMIT_KEY + omission as u64);
            analysis.add_findings([Finding {
                headline: format!("left out {sentence}"),
                remarks: vec![
                    "this is a limit of softroce, and no fault of either host".to_owned(),
                ],
                count: omitted.count,
                last: omitted.last,
                ..Finding::new(key, Rule::CheckLimit, Subject::default(), omitted.first)
            }]);
        }
    }

    /// The warning for dumps that differ from what the requests on the wire have written.
    pub fn incomplete_dump(&self, is_dumped: impl Fn(u32) -> bool) -> Option<Finding> {
        let (mut bytes, mut remarks, mut places) =
            (0u64, Vec::new(), Vec::from_iter(self.first_lost_write));
        let mut refused = 0u64;
        for (host, holes, surplus) in &self.holes {
            for (len, sentence) in surplus.describe(*host, &is_dumped) {
                refused = refused.saturating_add(len);
                remarks.push(format!(
                    "refused or dropped, and never sent again, {sentence}"
                ));
                places.extend(surplus.first);
            }
            for (len, sentence) in holes.describe(*host, &is_dumped) {
                bytes = bytes.saturating_add(len);
                remarks.push(sentence);
                places.extend(holes.first);
            }
        }
        let first = places.into_iter().min_by_key(|place| place.frame)?;
        if remarks.len() > MAX_REGIONS_LISTED {
            let more = remarks.drain(MAX_REGIONS_LISTED..).len() as u64;
            remarks.push(format!("and in {}", counted(more, "more region")));
        }
        if self.first_lost_write.is_some() {
            remarks.push("some requests are missing or were not replayed; their addresses are not known, so any byte may differ".to_owned());
        }
        Some(Finding {
            headline: match bytes {
                0 if refused > 0 => format!(
                    "the dump has {} that the recorded responder did not store",
                    counted(refused, "byte")
                ),
                0 => "the dump may lack data that was written".to_owned(),
                _ => format!(
                    "the dump has zeros or older data in place of {}",
                    counted(bytes, "written byte")
                ),
            },
            remarks,
            count: 1,
            ..Finding::new(
                FindingKey(DUMP_KEY),
                Rule::ReplayDumpIncomplete,
                Subject::default(),
                first,
            )
        })
    }
}
