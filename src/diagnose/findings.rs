//! The findings so far: one for each rule and subject, however often it recurs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::flows::FlowId;
use super::{Excerpt, Finding, FindingKey, FollowOn, Place, Reason, Refused, Subject};
use crate::rules::{Evidence, Refusal, Rule, Severity};
use crate::wire::Nak;

/// Errors and the rest are capped apart, so that notes never crowd out an error.
pub const MAX_FINDINGS: usize = 2048;
/// Beyond so many, each must be disproved anew.
const MAX_DISPROVED: usize = 1 << 16;
const MAX_CAUSES: usize = 4;

/// What tells one finding from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Topic {
    pub rule: Rule,
    pub subject: Subject,
    /// A later connection may have the same subject.
    pub flow: Option<FlowId>,
    /// Where one rule has several things to say of one subject.
    pub variant: u8,
}

/// How a headline begins.
#[derive(Clone, Copy, Debug)]
pub enum Tally {
    /// "3 of 5 requests", of the flow's total.
    Share,
    /// "3 NAKs", from the singular.
    Of(&'static str),
    Uncounted,
}

/// What is said the first time.
#[derive(Clone, Debug)]
pub struct Claim {
    pub tally: Tally,
    /// Follows the count, so its verb must suit one and many.
    pub text: Cow<'static, str>,
    /// Where it is not the rule's.
    pub severity: Option<Severity>,
    pub advice: Option<&'static str>,
    pub evidence: Option<Evidence>,
    pub causes: Vec<Reason>,
    pub possible: bool,
    pub remarks: Vec<String>,
    /// What an RC responder does with such a packet.
    pub refusal: Refusal,
}

impl Claim {
    pub fn new(tally: Tally, text: impl Into<Cow<'static, str>>) -> Claim {
        Claim {
            tally,
            text: text.into(),
            severity: None,
            advice: None,
            evidence: None,
            causes: Vec::new(),
            possible: false,
            remarks: Vec::new(),
            refusal: Refusal::Silence,
        }
    }

    pub fn severity(mut self, severity: Severity) -> Claim {
        self.severity = Some(severity);
        self
    }

    pub fn advice(mut self, advice: &'static str) -> Claim {
        self.advice = Some(advice);
        self
    }

    pub fn evidence(mut self, evidence: Evidence) -> Claim {
        self.evidence = Some(evidence);
        self
    }

    pub fn causes(mut self, causes: impl IntoIterator<Item = Reason>) -> Claim {
        self.causes.extend(causes);
        self
    }

    pub fn remark(mut self, remark: impl Into<String>) -> Claim {
        self.remarks.push(remark.into());
        self
    }
}

#[derive(Debug)]
pub struct Draft {
    pub topic: Topic,
    pub claim: Claim,
    pub count: u64,
    /// The flow's packets, and what to call one of them.
    pub total: Option<(u64, &'static str)>,
    pub first: Place,
    pub last: Place,
    pub behind: Option<FindingKey>,
    pub refused: Option<Refused>,
    pub excerpt: Option<Excerpt>,
    follow_ons: Vec<(FollowOn, &'static str)>,
    /// Which cap it counts toward.
    began_as_error: bool,
}

impl Draft {
    pub fn severity(&self) -> Severity {
        let of_rule = self.topic.rule.entry().severity;
        self.claim.severity.unwrap_or(of_rule)
    }

    /// Whether this occurrence is worth a search for causes.
    pub fn is_due(&self) -> bool {
        self.count <= 64 || self.count.is_multiple_of(64)
    }

    /// Takes the causes that fit one packet, best first. One that is known already will do.
    pub fn explain(&mut self, fitting: Vec<Reason>) {
        let causes = &mut self.claim.causes;
        let is_known = |new: &Reason| causes.iter().any(|known| known.cause == new.cause);
        if causes.len() < MAX_CAUSES && !fitting.iter().any(is_known) {
            causes.extend(fitting.into_iter().next());
        }
    }

    /// `text` follows a count of requests.
    pub fn follow_on(&mut self, rule: Rule, place: Place, text: &'static str) {
        match self.follow_ons.iter_mut().find(|(f, _)| f.rule == rule) {
            Some((known, _)) => known.count += 1,
            None => {
                let follow_on = FollowOn {
                    rule,
                    count: 1,
                    first: place,
                    headline: String::new(),
                };
                self.follow_ons.push((follow_on, text));
            }
        }
    }

    fn headline(&self) -> String {
        let (count, text) = (self.count, &self.claim.text);
        match (self.claim.tally, self.total) {
            (Tally::Share, Some((total, noun))) => {
                format!("{count} of {} {text}", counted(total.max(count), noun))
            }
            (Tally::Share, None) => format!("{} {text}", counted(count, "packet")),
            (Tally::Of(noun), _) => format!("{} {text}", counted(count, noun)),
            (Tally::Uncounted, _) => text.to_string(),
        }
    }

    fn finding(&self, key: FindingKey, behind: Option<FindingKey>) -> Finding {
        let worded = |(follow_on, text): &(FollowOn, &str)| FollowOn {
            headline: format!("{} {text}", counted(follow_on.count, "request")),
            ..follow_on.clone()
        };
        let rule = self.topic.rule;
        Finding {
            key,
            severity: self.severity(),
            rule,
            subject: self.topic.subject,
            headline: self.headline(),
            evidence: self.claim.evidence.clone(),
            causes: self.claim.causes.clone(),
            possible: self.claim.possible,
            remarks: self.claim.remarks.clone(),
            advice: self.claim.advice.unwrap_or(rule.entry().fix),
            count: self.count,
            first: self.first,
            last: self.last,
            behind,
            refused: self.refused,
            follow_ons: self.follow_ons.iter().map(worded).collect(),
            excerpt: self.excerpt.clone(),
        }
    }
}

/// "1 packet", "2 packets".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[derive(Debug, Default)]
pub struct Findings {
    drafts: BTreeMap<FindingKey, Draft>,
    by_topic: FxHashMap<Topic, FindingKey>,
    /// The peer took such a packet, so these are not raised again.
    disproved: FxHashSet<Topic>,
    next_key: u64,
    errors: usize,
    /// Rises whenever a finding is new.
    pub revision: u64,
    /// Those that the current frame counts toward.
    pub touched: Vec<FindingKey>,
}

impl Findings {
    /// Adds `count` occurrences. `None` if the finding was disproved, or there is no room.
    pub fn raise(
        &mut self,
        topic: Topic,
        place: Place,
        count: u64,
        claim: impl FnOnce() -> Claim,
    ) -> Option<(FindingKey, &mut Draft)> {
        let key = match self.by_topic.get(&topic) {
            Some(&key) => key,
            None if self.disproved.contains(&topic) => return None,
            None => self.open(topic, place, claim())?,
        };
        let draft = self.drafts.get_mut(&key)?;
        draft.count += count;
        if place.frame < draft.first.frame {
            draft.first = place;
        } else if place.frame > draft.last.frame {
            draft.last = place;
        }
        Some((key, draft))
    }

    fn open(&mut self, topic: Topic, place: Place, claim: Claim) -> Option<FindingKey> {
        let is_error = claim.severity.unwrap_or(topic.rule.entry().severity) == Severity::Error;
        let draft = Draft {
            began_as_error: is_error,
            topic,
            claim,
            count: 0,
            total: None,
            first: place,
            last: place,
            behind: None,
            refused: None,
            excerpt: None,
            follow_ons: Vec::new(),
        };

        let others = self.drafts.len() - self.errors;
        let peers = if is_error { self.errors } else { others };
        if peers >= MAX_FINDINGS && topic.rule != Rule::CheckLimit {
            self.reach(Limit::Findings, place);
            return None;
        }
        let key = FindingKey(self.next_key);
        self.next_key += 1;
        self.revision += 1;
        self.errors += usize::from(is_error);
        self.by_topic.insert(topic, key);
        self.drafts.insert(key, draft);
        Some(key)
    }

    pub fn reach(&mut self, limit: Limit, place: Place) {
        let topic = Topic {
            rule: Rule::CheckLimit,
            subject: Subject::default(),
            flow: None,
            variant: limit as u8,
        };
        self.raise(topic, place, 1, || {
            Claim::new(Tally::Uncounted, limit.consequence())
        });
    }

    pub fn get(&mut self, key: FindingKey) -> Option<&mut Draft> {
        self.drafts.get_mut(&key)
    }

    pub fn has(&self, topic: &Topic) -> bool {
        self.by_topic.contains_key(topic) || self.disproved.contains(topic)
    }

    pub fn stands(&self, key: FindingKey) -> bool {
        self.drafts.contains_key(&key)
    }

    pub fn is_error(&self, key: FindingKey) -> bool {
        self.drafts
            .get(&key)
            .is_some_and(|draft| draft.severity() == Severity::Error)
    }

    /// Whether a responder drops such a packet and goes on as if it had not come.
    pub fn is_silent_drop(&self, key: FindingKey) -> bool {
        self.drafts
            .get(&key)
            .is_some_and(|draft| draft.claim.refusal == Refusal::Silence)
    }

    /// The first fault of a flow that draws this NAK. Failing that, one that draws any: NICs differ.
    pub fn drawing(&self, flow: FlowId, nak: Nak) -> Option<FindingKey> {
        let fatal = self.standing().filter(|(_, draft)| {
            draft.topic.flow == Some(flow) && matches!(draft.claim.refusal, Refusal::Fatal(_))
        });
        let best =
            fatal.min_by_key(|(key, draft)| (draft.claim.refusal != Refusal::Fatal(nak), *key));
        best.map(|(key, _)| key)
    }

    /// Makes a note of an error that proved harmless.
    pub fn demote(&mut self, key: FindingKey, why: String) {
        if let Some(draft) = self.get(key) {
            draft.claim.severity = Some(Severity::Note);
            draft.claim.remarks = vec![why];
        }
    }

    /// Takes back a finding that rests on a connection to which its flow does not belong after all.
    pub fn withdraw_if_held_against_connection(&mut self, key: FindingKey) {
        use Rule::*;
        let rule = self
            .drafts
            .get(&key)
            .filter(|draft| draft.topic.flow.is_some())
            .map(|draft| draft.topic.rule);
        if let Some(
            QpnUnknown | GidMismatch | OpcodeTransport | QpNotReady | QkeyMismatch | PsnAhead
            | PsnDuplicate | AccessQp | ReadDepth | RnrNoReceive | LengthPathMtu | RkeyUnknown
            | AccessMr | VaOutOfRange | LengthReceive | ResponseLength,
        ) = rule
        {
            self.withdraw(key);
        }
    }

    /// Takes a finding back. It may be raised again.
    pub fn withdraw(&mut self, key: FindingKey) {
        if let Some(draft) = self.drafts.remove(&key) {
            self.errors -= usize::from(draft.began_as_error);
            self.by_topic.remove(&draft.topic);
        }
    }

    /// Takes a finding back for good.
    pub fn disprove(&mut self, key: FindingKey) {
        if self.disproved.len() == MAX_DISPROVED {
            self.disproved.clear();
        }
        self.disproved
            .extend(self.drafts.get(&key).map(|draft| draft.topic));
        self.withdraw(key);
    }

    fn standing(&self) -> impl Iterator<Item = (FindingKey, &Draft)> {
        self.drafts.iter().map(|(key, draft)| (*key, draft))
    }

    pub fn to_vec(&self) -> Vec<Finding> {
        let stands = |key: &FindingKey| self.stands(*key);
        let mut findings: Vec<_> = self
            .standing()
            .map(|(key, draft)| draft.finding(key, draft.behind.filter(stands)))
            .collect();
        findings.sort_by_key(|f| (std::cmp::Reverse(f.severity), f.first.frame, f.key));
        findings
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Findings,
    Flows,
    Connections,
    Exchanges,
}

impl Limit {
    fn consequence(self) -> String {
        match self {
            Limit::Findings => format!(
                "the limit of {MAX_FINDINGS} errors, or as many other findings, was reached; later ones are not listed"
            ),
            Limit::Flows => format!(
                "more than {} flows were open; the quietest were forgotten, and are taken up anew if they go on",
                super::flows::MAX_FLOWS
            ),
            Limit::Connections => format!(
                "more than {} connections were open; the oldest idle ones were forgotten",
                super::registry::MAX_CONNECTIONS
            ),
            Limit::Exchanges => format!(
                "more than {} handshakes or CM exchanges were open; the oldest were forgotten",
                super::MAX_EXCHANGES
            ),
        }
    }
}
