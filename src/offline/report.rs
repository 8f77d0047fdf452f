//! The promised view of a report.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::capture::FileSpan;
use crate::report::findings::{Input, Policy, Verdict, json, terminal};
use crate::{diagnose, rules};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Severity {
    /// Worth knowing, such as loss with correct recovery.
    Note,
    /// Allowed, but likely to cause trouble.
    Warning,
    /// A correct peer would refuse it, or a connection failed.
    Error,
}

/// One kind of fault in one flow, with its repeats folded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was broken, such as `icrc.mismatch`.
    pub rule: &'static str,
    /// The mistakes that explain it, such as `icrc.byte-swapped`.
    pub causes: Vec<&'static str>,
    /// How often it happened.
    pub count: u64,
    /// Where it first happened, as Wireshark numbers the frames. Several files are numbered right
    /// through. It is 0 for what has no frame, such as a line that was not used.
    pub first_frame: u64,
    /// In a capture of several files, the name of that frame's file and its number there.
    pub first_in_file: Option<(String, u64)>,
    /// In a waveform, or a table of several buses, the data signal that carried that frame.
    pub first_signal: Option<String>,
    /// In a waveform, the simulation time at which that frame begins.
    pub first_time: Option<Duration>,
    /// What happened, as one sentence. The wording may change.
    pub message: String,
    /// What to change. The wording may change.
    pub fix: String,
    /// Whose packets it is about.
    pub source: Option<IpAddr>,
    /// The queue pair that they were sent to.
    pub qpn: Option<u32>,
    /// Whether it fails the report, given what is allowed, expected and denied.
    pub fails: bool,
}

/// How many packets there were.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packets {
    /// Frames of every kind: the sum of the next three counts.
    pub frames: u64,
    /// RoCE frames that were checked in full.
    pub judged: u64,
    /// Frames that are not RoCE.
    pub other: u64,
    /// Frames that may be RoCE and were not checked in full.
    pub unchecked: u64,
    /// RoCE packets. Each is in one of the counts below.
    pub roce: u64,
    /// With a correct ICRC.
    pub icrc_good: u64,
    /// With a wrong ICRC.
    pub icrc_bad: u64,
    /// The input lacks some of the bytes that their ICRC covers.
    pub icrc_unchecked: u64,
}

/// What a replay did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replayed {
    /// The request packets that the engine was given.
    pub requests: u64,
    /// The answers that the capture holds.
    pub answers_recorded: u64,
    /// Those that were held against ours.
    pub answers_compared: u64,
    /// In a recording of the live responder, the verdicts that were held against ours.
    pub verdicts_compared: u64,
    /// Each is in a finding with the rule `replay.differs`.
    pub differences: u64,
}

/// What was found in a capture. It prints as the command does, without colour.
#[derive(Clone)]
pub struct Report {
    findings: Vec<Finding>,
    report: diagnose::Report,
    input: Input,
    policy: Policy,
}

impl Report {
    pub(super) fn new(report: diagnose::Report, input: Input, policy: Policy) -> Report {
        let origin = |finding: &diagnose::Finding| input.origins.get(&finding.first.frame);
        let view = |finding: &diagnose::Finding| Finding {
            severity: match finding.severity {
                rules::Severity::Note => Severity::Note,
                rules::Severity::Warning => Severity::Warning,
                rules::Severity::Error => Severity::Error,
            },
            rule: finding.rule.id(),
            causes: finding.causes.iter().map(|why| why.cause.id()).collect(),
            count: finding.count,
            first_frame: finding.first.frame,
            first_in_file: FileSpan::locate(&input.files, finding.first.frame)
                .map(|(name, frame)| (name.to_owned(), frame)),
            first_signal: origin(finding).map(|origin| origin.signal.clone()),
            first_time: origin(finding).and_then(|origin| Some(origin.time?.duration())),
            message: finding.message(),
            fix: finding.fix(),
            source: finding.subject.path.source,
            qpn: finding.subject.qpn.map(|qpn| qpn.value()),
            fails: policy.fails(finding),
        };
        Report {
            findings: report.findings.iter().map(view).collect(),
            report,
            input,
            policy,
        }
    }

    /// Whether the command would exit 0. A capture in which nothing could be judged does not pass.
    pub fn passed(&self) -> bool {
        self.policy.verdict(&self.report) == Verdict::Passed
    }

    /// The command's exit status: 0 for a pass, 1 for a failure, 3 if nothing could be judged.
    pub fn status(&self) -> u8 {
        self.policy.verdict(&self.report) as u8
    }

    /// Errors, then warnings, then notes; each in the order of their first frames.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// Whether a finding has this rule or cause, or has it folded under it.
    pub fn has(&self, id: &str) -> bool {
        let mut ids = self.report.findings.iter().flat_map(|f| f.ids());
        ids.any(|found| found.eq_ignore_ascii_case(id))
    }

    /// How many packets there were.
    pub fn packets(&self) -> Packets {
        let packets = self.report.packets;
        Packets {
            frames: packets.frames,
            judged: packets.judged,
            other: packets.other,
            unchecked: packets.unchecked,
            roce: packets.roce,
            icrc_good: packets.icrc_good,
            icrc_bad: packets.icrc_bad,
            icrc_unchecked: packets.icrc_unchecked,
        }
    }

    /// `None` unless this is the report of a replay.
    pub fn replayed(&self) -> Option<Replayed> {
        self.input.replay.map(|counts| Replayed {
            requests: counts.requests,
            answers_recorded: counts.answers_recorded,
            answers_compared: counts.answers_compared,
            verdicts_compared: counts.verdicts_compared,
            differences: counts.differences,
        })
    }

    /// The document that `--json` prints.
    pub fn to_json(&self) -> String {
        let document = json::Document::new(&self.report, &self.input, &self.policy);
        serde_json::to_string_pretty(&document).expect("a report has only strings as keys")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = Vec::new();
        terminal::write_report(&mut text, &self.report, &self.input, &self.policy)
            .map_err(|_| fmt::Error)?;
        anstream::adapter::strip_str(&String::from_utf8_lossy(&text)).fmt(f)
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("packets", &self.packets())
            .field("findings", &self.findings)
            .finish_non_exhaustive()
    }
}
