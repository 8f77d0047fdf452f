//! The JSON form of a report. A field is never removed and never changes its meaning.

use std::io::{self, Write};
use std::net::IpAddr;

use serde::Serialize;

use super::{Input, Policy};
use crate::capture::FileSpan;
use crate::diagnose::{Finding, Packets, Report};
use crate::replay::Counts;
use crate::rules::{Cause, Rule, Severity};

const VERSION: u32 = 1;

/// The JSON report.
#[derive(Debug, Serialize)]
pub struct Document<'a> {
    version: u32,
    input: &'a Input,
    packets: Packets,
    #[serde(skip_serializing_if = "Option::is_none")]
    replay: Option<Counts>,
    findings: Vec<JsonFinding<'a>>,
    missing: Vec<&'static str>,
    learned: &'a [String],
    unchecked: &'a [String],
    other_traffic: &'a [String],
}

impl<'a> Document<'a> {
    pub fn new(report: &'a Report, input: &'a Input, policy: &Policy) -> Document<'a> {
        let finding = |finding: &'a Finding| {
            let place = FileSpan::locate(&input.files, finding.first.frame);
            let origin = input.origins.get(&finding.first.frame);
            JsonFinding {
                first_file: place.map(|(name, _)| name),
                first_frame_in_file: place.map(|(_, frame)| frame),
                first_signal: origin.map(|origin| &*origin.signal),
                first_time_ns: origin.and_then(|origin| Some(origin.time?.nanoseconds())),
                ..JsonFinding::new(finding, policy)
            }
        };
        Document {
            version: VERSION,
            input,
            packets: report.packets,
            replay: input.replay,
            findings: report.findings.iter().map(finding).collect(),
            missing: policy.missing(report),
            learned: &report.learned,
            unchecked: &report.unchecked,
            other_traffic: &report.other_traffic,
        }
    }
}

pub fn write(out: &mut dyn Write, document: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, document)?;
    writeln!(out)
}

/// A finding as JSON has it.
#[derive(Debug, Serialize)]
pub struct JsonFinding<'a> {
    key: u64,
    severity: Severity,
    rule: Rule,
    causes: Vec<Cause>,
    count: u64,
    first_frame: u64,
    last_frame: u64,
    first_line: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_file: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_frame_in_file: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_signal: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_time_ns: Option<f64>,
    message: String,
    fix: String,
    /// The causes' particulars, then the remarks.
    details: Vec<&'a str>,
    possible: bool,
    allowed: bool,
    source: Option<IpAddr>,
    destination: Option<IpAddr>,
    qpn: Option<u32>,
    expected: Option<&'a str>,
    actual: Option<&'a str>,
    /// The first and the last.
    bytes: Option<(usize, usize)>,
    behind: Option<u64>,
    nak: Option<JsonNak>,
    follow_ons: Vec<JsonFollowOn>,
}

#[derive(Debug, Serialize)]
struct JsonNak {
    frame: u64,
    request_frame: Option<u64>,
    syndrome: u8,
    status: u8,
    vendor_error: Option<u8>,
}

#[derive(Debug, Serialize)]
struct JsonFollowOn {
    rule: Rule,
    count: u64,
    first_frame: u64,
}

impl<'a> JsonFinding<'a> {
    pub fn new(finding: &'a Finding, policy: &Policy) -> JsonFinding<'a> {
        let details = finding.causes.iter().map(|reason| &reason.detail);
        let evidence = finding.evidence.as_ref();
        let follow_ons = finding.follow_ons.iter().map(|follow_on| JsonFollowOn {
            rule: follow_on.rule,
            count: follow_on.count,
            first_frame: follow_on.first.frame,
        });
        JsonFinding {
            key: finding.key.0,
            severity: finding.severity,
            rule: finding.rule,
            causes: finding.causes.iter().map(|reason| reason.cause).collect(),
            count: finding.count,
            first_frame: finding.first.frame,
            last_frame: finding.last.frame,
            first_line: finding.first.line,
            first_file: None,
            first_frame_in_file: None,
            first_signal: None,
            first_time_ns: None,
            message: finding.message(),
            fix: finding.fix(),
            details: details
                .chain(&finding.remarks)
                .map(String::as_str)
                .collect(),
            possible: finding.possible,
            allowed: policy.excuses(finding),
            source: finding.subject.path.source,
            destination: finding.subject.path.destination,
            qpn: finding.subject.qpn.map(|qpn| qpn.value()),
            expected: evidence.map(|evidence| evidence.expected.as_str()),
            actual: evidence.map(|evidence| evidence.actual.as_str()),
            bytes: finding
                .excerpt
                .as_ref()
                .and_then(|excerpt| excerpt.marked_in_frame()),
            behind: finding.behind.map(|key| key.0),
            nak: finding.refused.map(|refused| JsonNak {
                frame: refused.place.frame,
                request_frame: refused.request_frame,
                syndrome: refused.nak as u8,
                status: refused.status() as u8,
                vendor_error: refused.status().mlx5_vendor_error(),
            }),
            follow_ons: follow_ons.collect(),
        }
    }
}
