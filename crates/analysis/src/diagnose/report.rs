//! What the analyser has found, as data for every renderer.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;

use super::{Path, Place};
use crate::rules::{Cause, Evidence, Rule, Severity, Status};
use crate::wire::{Icrc, Nak, Qpn, Start};

/// All that the analyser has found.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub packets: Packets,
    /// Errors, then warnings, then notes; each in the order of their first frames.
    pub findings: Vec<Finding>,
    /// One sentence for each exchange that gave a connection's numbers.
    pub learned: Vec<String>,
    /// What could not be checked, and what it would take.
    pub unchecked: Vec<String>,
    /// What there was besides RoCE, such as "3 ARP or ND messages", the most frequent first.
    pub other_traffic: Vec<String>,
}

impl Report {
    pub fn count(&self, severity: Severity) -> usize {
        let findings = self.findings.iter();
        findings.filter(|f| f.severity == severity).count()
    }
}

/// How many frames there were, by kind and by ICRC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Packets {
    /// Of every kind: the sum of `judged`, `other` and `unchecked`.
    pub frames: u64,
    /// RoCE frames that were checked in full.
    pub judged: u64,
    /// Frames that are surely not RoCE.
    pub other: u64,
    /// Frames that may be RoCE and were not checked in full.
    pub unchecked: u64,
    /// RoCE packets. One frame may hold several.
    pub roce: u64,
    /// Those of them whose BTH is in the input.
    #[serde(skip)]
    pub readable: u64,
    pub icrc_good: u64,
    pub icrc_bad: u64,
    pub icrc_unchecked: u64,
}

impl Packets {
    pub(super) fn count(&mut self, icrc: Icrc) {
        self.roce += 1;
        match icrc {
            Icrc::Good => self.icrc_good += 1,
            Icrc::Bad { .. } => self.icrc_bad += 1,
            Icrc::Unchecked => self.icrc_unchecked += 1,
        }
    }

    /// Whether the headers, at least, of one RoCE packet were checked.
    pub fn has_judged(&self) -> bool {
        self.readable > 0
    }
}

/// Names one finding for as long as its analyser lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FindingKey(pub u64);

/// Whose packets a finding is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Subject {
    pub path: Path,
    /// The destination QPN, where the finding is about one flow.
    pub qpn: Option<Qpn>,
}

/// Empty for the capture as a whole.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.path.source.map(|source| format!("from {source}"));
        let destination = self.path.destination.map(|to| format!("to {to}"));
        let qpn = self.qpn.map(|qpn| format!("QP {qpn}"));
        let parts: Vec<_> = [source, destination, qpn].into_iter().flatten().collect();
        f.write_str(&parts.join(" "))
    }
}

/// One broken rule, with its causes and all the packets that break it in the same way.
#[derive(Clone, Debug)]
pub struct Finding {
    pub key: FindingKey,
    pub severity: Severity,
    pub rule: Rule,
    pub subject: Subject,
    /// What happens, with the count: "5 of 5 requests would be dropped silently".
    pub headline: String,
    /// Of the first packet.
    pub evidence: Option<Evidence>,
    pub causes: Vec<Reason>,
    /// The causes fit, but the evidence does not rule out others.
    pub possible: bool,
    /// How many of the packets fit none of the causes, although others do.
    pub unexplained: u64,
    /// Further sentences, without their full stops.
    pub remarks: Vec<String>,
    /// What to do about the rule. Each cause has a fix of its own.
    pub advice: &'static str,
    pub count: u64,
    pub first: Place,
    pub last: Place,
    /// The fault that stops these packets earlier: this one shows once that is fixed.
    pub behind: Option<FindingKey>,
    /// The fatal NAK that the peer sent for it.
    pub refused: Option<Refused>,
    /// What went wrong only because of this.
    pub follow_ons: Vec<FollowOn>,
    /// The first faulty frame.
    pub excerpt: Option<Excerpt>,
}

impl Finding {
    /// With the rule's severity and advice, and a count of 0.
    pub fn new(key: FindingKey, rule: Rule, subject: Subject, place: Place) -> Finding {
        Finding {
            key,
            severity: rule.entry().severity,
            rule,
            subject,
            headline: String::new(),
            evidence: None,
            causes: Vec::new(),
            possible: false,
            unexplained: 0,
            remarks: Vec::new(),
            advice: rule.entry().fix,
            count: 0,
            first: place,
            last: place,
            behind: None,
            refused: None,
            follow_ons: Vec::new(),
            excerpt: None,
        }
    }

    /// The headline and the evidence as one sentence.
    pub fn message(&self) -> String {
        match &self.evidence {
            Some(e) => format!(
                "{}: {}: expected {}, got {}",
                self.headline, e.subject, e.expected, e.actual
            ),
            None => self.headline.clone(),
        }
    }

    /// That of the causes, or else that of the rule.
    pub fn fix(&self) -> String {
        let fixes = self.causes.iter().map(|reason| reason.cause.entry().fix);
        match fixes.collect::<Vec<_>>() {
            fixes if fixes.is_empty() => self.advice.to_owned(),
            fixes => fixes.join(" "),
        }
    }

    /// The frames that it names.
    pub fn frames(&self) -> Vec<u64> {
        let mut frames = vec![self.first.frame];
        frames.extend(self.refused.map(|refused| refused.place.frame));
        frames.extend(self.follow_ons.iter().map(|it| it.first.frame));
        frames.dedup();
        frames
    }

    /// Its rule, its causes, and the rules that are folded under it.
    pub fn ids(&self) -> impl Iterator<Item = &'static str> + '_ {
        let causes = self.causes.iter().map(|reason| reason.cause.id());
        let nak = self.refused.map(|refused| refused.rule().id());
        let follow_ons = self.follow_ons.iter().map(|follow_on| follow_on.rule.id());
        [self.rule.id()]
            .into_iter()
            .chain(causes)
            .chain(nak)
            .chain(follow_ons)
    }
}

/// A cause with its particulars.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub cause: Cause,
    /// Completes "cause: ...".
    pub detail: String,
}

impl Reason {
    pub(super) fn new(cause: Cause, detail: impl Into<String>) -> Reason {
        Reason {
            cause,
            detail: detail.into(),
        }
    }
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Reason {
        Reason::new(cause, cause.entry().summary)
    }
}

/// A fatal NAK, and the request that drew it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    pub nak: Nak,
    pub place: Place,
    /// The frame of the refused request, if it was seen.
    pub request_frame: Option<u64>,
}

impl Refused {
    pub fn status(self) -> Status {
        Status::after_nak(self.nak)
    }

    pub fn rule(self) -> Rule {
        let (nak, psn) = (self.nak, Default::default());
        crate::rules::Violation::Naked { nak, psn }.rule()
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the responder answered")?;
        if let Some(frame) = self.request_frame {
            write!(f, " frame {frame}")?;
        }
        let seen = seen_by_program(self.status());
        write!(f, " with {} at {}; {seen}", self.nak, self.place)
    }
}

pub(super) fn seen_by_program(status: Status) -> String {
    let vendor = status.mlx5_vendor_error();
    let vendor = vendor.map(|code| format!(", on mlx5 with vendor error {code:#04x}"));
    format!("a verbs sender sees {status}{}", vendor.unwrap_or_default())
}

/// A rule that was broken only as a result of another finding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FollowOn {
    pub rule: Rule,
    pub count: u64,
    pub first: Place,
    pub headline: String,
}

/// The bytes of a faulty frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt {
    pub start: Start,
    pub bytes: Bytes,
    /// The faulty field, within `bytes`.
    pub marked: Option<Range<usize>>,
    /// Where `bytes` begin in the frame as the user's tools show it.
    pub offset: usize,
}

impl Excerpt {
    /// The first and the last marked byte, as the user's tools number them.
    pub fn marked_in_frame(&self) -> Option<(usize, usize)> {
        let marked = self.marked.as_ref()?;
        Some((self.offset + marked.start, self.offset + marked.end - 1))
    }
}
