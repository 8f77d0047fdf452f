//! The findings so far: one for each rule and subject, however often it recurs.

mod claim;
mod draft;

use std::collections::BTreeMap;

pub use claim::{Claim, Tally};
pub use draft::Draft;
use rustc_hash::{FxHashMap, FxHashSet};

use super::flows::FlowId;
use super::{Finding, FindingKey, Place, Subject};
use crate::rules::{Refusal, Rule, Severity};
use crate::wire::Nak;

/// So many errors, and as many others, are listed. Beyond that, the first of each kind still is.
pub const MAX_FINDINGS: usize = 2048;
/// When there are so many, the older half loses those that would not be listed.
const MAX_KEPT: usize = 1 << 16;
/// Beyond so many, each must be disproved anew.
const MAX_DISPROVED: usize = 1 << 16;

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
    /// How many were dropped to save memory.
    discarded: u64,
    /// Rises whenever a finding is new.
    pub revision: u64,
    /// Those that the current frame counts toward.
    pub touched: Vec<FindingKey>,
}

impl Findings {
    /// Adds `count` occurrences. `None` if the finding was disproved.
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
            None => self.open(topic, place, claim()),
        };
        Some((key, self.count(key, place, count)?))
    }

    /// Adds `count` occurrences to one that stands.
    #[inline]
    pub fn count(&mut self, key: FindingKey, place: Place, count: u64) -> Option<&mut Draft> {
        let draft = self.drafts.get_mut(&key)?;
        draft.count += count;
        if place.frame < draft.first.frame {
            draft.first = place;
        } else if place.frame > draft.last.frame {
            draft.last = place;
        }
        Some(draft)
    }

    fn open(&mut self, topic: Topic, place: Place, claim: Claim) -> FindingKey {
        if self.drafts.len() >= MAX_KEPT {
            let unlisted = self.unlisted();
            let older = &unlisted[..unlisted.len() / 2];
            older.iter().for_each(|key| self.withdraw(*key));
            self.discarded += older.len() as u64;
        }
        let key = FindingKey(self.next_key);
        self.next_key += 1;
        self.revision += 1;
        self.by_topic.insert(topic, key);
        self.drafts.insert(key, Draft::new(topic, place, claim));
        key
    }

    /// Those past the limit that are like one before them, oldest first.
    fn unlisted(&self) -> Vec<FindingKey> {
        if self.drafts.len() <= MAX_FINDINGS {
            return Vec::new();
        }
        let (mut kinds, mut counts) = (FxHashSet::default(), [0; 2]);
        let unlisted = self.standing().filter(|(_, draft)| {
            let count = &mut counts[usize::from(draft.severity() == Severity::Error)];
            *count += 1;
            !kinds.insert(draft.kind()) && *count > MAX_FINDINGS
        });
        unlisted.map(|(key, _)| key).collect()
    }

    pub fn has_room_for_excerpts(&self) -> bool {
        self.drafts.len() < 2 * MAX_FINDINGS
    }

    pub fn reach(&mut self, limit: Limit, place: Place) {
        self.raise(Limit::topic(Some(limit)), place, 1, || {
            Claim::new(Tally::Uncounted, limit.consequence())
        });
    }

    pub fn get(&mut self, key: FindingKey) -> Option<&mut Draft> {
        self.drafts.get_mut(&key)
    }

    pub fn find(&self, topic: &Topic) -> Option<FindingKey> {
        self.by_topic.get(topic).copied()
    }

    pub fn has(&self, topic: &Topic) -> bool {
        self.by_topic.contains_key(topic) || self.disproved.contains(topic)
    }

    pub fn stands(&self, key: FindingKey) -> bool {
        self.drafts.contains_key(&key)
    }

    /// Whether it stands, and the peer was not seen to accept such a packet.
    pub fn stops(&self, key: FindingKey) -> bool {
        (self.drafts.get(&key)).is_some_and(|draft| draft.accepted.is_none())
    }

    pub fn is_error(&self, key: FindingKey) -> bool {
        self.drafts
            .get(&key)
            .is_some_and(|draft| draft.severity() == Severity::Error)
    }

    pub fn is_prediction(&self, key: FindingKey) -> bool {
        (self.drafts.get(&key)).is_some_and(|draft| draft.claim.is_prediction)
    }

    /// Whether a responder drops such a packet and goes on as if it had not come.
    pub fn is_silent_drop(&self, key: FindingKey) -> bool {
        self.drafts
            .get(&key)
            .is_some_and(|draft| draft.claim.refusal == Refusal::Silence)
    }

    /// The first fault of a flow that draws this NAK. Failing that, one that draws any: NICs differ.
    pub fn drawing(&self, flow: FlowId, subject: Subject, nak: Nak) -> Option<FindingKey> {
        let fatal = Rule::ALL.iter().filter_map(|&rule| {
            let key = self.find(&Topic {
                rule,
                subject,
                flow: Some(flow),
                variant: 0,
            })?;
            let draft = self.drafts.get(&key).filter(|d| d.accepted.is_none())?;
            let refusal = draft.claim.refusal;
            matches!(refusal, Refusal::Fatal(_)).then_some((refusal != Refusal::Fatal(nak), key))
        });
        fatal.min().map(|(_, key)| key)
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
        let unlisted = self.unlisted();
        let is_listed = |key: &FindingKey| unlisted.binary_search(key).is_err();
        let stops = |key: &FindingKey| is_listed(key) && self.stops(*key);
        let mut findings: Vec<_> = (self.standing().filter(|(key, _)| is_listed(key)))
            .map(|(key, draft)| draft.finding(key, draft.behind.filter(stops)))
            .collect();
        let left_out = self.discarded + unlisted.len() as u64;
        if let Some(last) = findings.last().filter(|_| left_out > 0) {
            let text = format!(
                "went unlisted, past the limit of {MAX_FINDINGS}; each is like one that is listed"
            );
            let claim = Claim::new(Tally::Of("finding"), text);
            let mut draft = Draft::new(Limit::topic(None), last.first, claim);
            draft.count = left_out;
            findings.push(draft.finding(FindingKey(u64::MAX), None));
        }
        findings.sort_by_key(|f| (std::cmp::Reverse(f.severity), f.first.frame, f.key));
        findings
    }
}

/// A bound on what the analyser keeps.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Flows,
    Connections,
    Exchanges,
    Requests,
}

impl Limit {
    /// `None` stands for the limit on findings.
    fn topic(limit: Option<Limit>) -> Topic {
        Topic {
            rule: Rule::CheckLimit,
            subject: Subject::default(),
            flow: None,
            variant: limit.map_or(u8::MAX, |limit| limit as u8),
        }
    }

    fn consequence(self) -> String {
        match self {
            Limit::Flows => format!(
                "more than {} flows were open; the least active were dropped from tracking, which restarts if they send again",
                super::flows::MAX_FLOWS
            ),
            Limit::Connections => format!(
                "more than {} connections were open; the oldest idle ones were dropped from tracking",
                super::registry::MAX_CONNECTIONS
            ),
            Limit::Requests => format!(
                "a sender went back further than its requests are remembered ({} at most, fewer with many flows or after a long silence); those retransmissions were not compared with the originals",
                super::flows::DEPTHS.1
            ),
            Limit::Exchanges => format!(
                "more than {} handshakes or CM exchanges were open; the oldest were dropped from tracking",
                super::MAX_EXCHANGES
            ),
        }
    }
}
