//! Raises findings about one packet, and remembers which fault stops it first.

use bytes::Bytes;

use super::findings::{Claim, Draft, Findings, Topic};
use super::flows::FlowId;
use super::marks::Field;
use super::{Excerpt, FindingKey, Observation, Place, Reason, Subject};
use crate::rules::{Rule, Severity, Violation};
use crate::wire::{Bth, Icrc, Roce};

/// A jumbo frame fits.
const MAX_EXCERPT: usize = 9216;

#[derive(Debug)]
pub struct Judge<'a> {
    pub findings: &'a mut Findings,
    pub place: Place,
    pub subject: Subject,
    pub flow: Option<FlowId>,
    /// `None` when a judgement is made after the packet has gone by.
    pub packet: Option<(&'a Observation<'a>, &'a Roce<'a>)>,
    /// The first error of this packet.
    pub leading: Option<FindingKey>,
    /// How many findings the frame had touched before this packet of it.
    pub since: usize,
}

impl<'a> Judge<'a> {
    pub fn new(findings: &'a mut Findings, subject: Subject, place: Place) -> Judge<'a> {
        Judge {
            findings,
            place,
            subject,
            flow: None,
            packet: None,
            leading: None,
            since: 0,
        }
    }

    /// For a packet of `flow` that has gone by.
    pub fn recalling(&mut self, (flow, subject): (FlowId, Subject), place: Place) -> Judge<'_> {
        Judge {
            flow: Some(flow),
            ..Judge::new(self.findings, subject, place)
        }
    }

    /// For the flow that this packet answers.
    pub fn answering(&mut self, (flow, subject): (FlowId, Subject)) -> Judge<'_> {
        Judge {
            flow: Some(flow),
            packet: self.packet,
            since: self.since,
            ..Judge::new(self.findings, subject, self.place)
        }
    }

    /// Whether the packet is of RC or XRC, as far as is known.
    pub fn is_reliable(&self) -> bool {
        let bth = self
            .packet
            .and_then(|(_, roce)| Bth::parse(roce.transport()));
        bth.is_none_or(|bth| bth.opcode.is_reliable())
    }

    pub fn has_blamed(&self, rule: Rule) -> bool {
        self.findings.has(&self.of_flow(rule))
    }

    /// Takes back this flow's finding of that rule.
    pub fn withdraw(&mut self, rule: Rule) {
        if let Some(key) = self.findings.find(&self.of_flow(rule)) {
            self.findings.withdraw(key);
        }
    }

    /// For an earlier packet of the same flow.
    pub fn back_at(&mut self, place: Place) -> Judge<'_> {
        Judge {
            flow: self.flow,
            ..Judge::new(self.findings, self.subject, place)
        }
    }

    /// A finding about this flow.
    pub fn blame(
        &mut self,
        rule: Rule,
        field: Option<Field>,
        claim: impl FnOnce() -> Claim,
    ) -> Option<(FindingKey, &mut Draft)> {
        self.raise(self.of_flow(rule), 1, field, claim)
    }

    /// A finding about all flows between the two addresses.
    pub fn mention(
        &mut self,
        rule: Rule,
        field: Option<Field>,
        claim: impl FnOnce() -> Claim,
    ) -> Option<FindingKey> {
        let raised = self.raise(self.of_path(rule, 0), 1, field, claim);
        raised.map(|(key, _)| key)
    }

    /// As [`Self::mention`], for `count` packets at once.
    pub fn tally(&mut self, rule: Rule, variant: u8, count: u64, claim: impl FnOnce() -> Claim) {
        self.raise(self.of_path(rule, variant), count, None, claim);
    }

    /// A failed check, with the causes that fit it, best first.
    pub fn violation(
        &mut self,
        violation: Violation,
        causes: impl FnOnce() -> Vec<Reason>,
    ) -> Option<FindingKey> {
        self.fail(violation, violation.rule().entry().severity, causes)
    }

    /// As [`Self::violation`], where the evidence makes an error of what is otherwise a note.
    pub fn error(
        &mut self,
        violation: Violation,
        causes: impl FnOnce() -> Vec<Reason>,
    ) -> Option<FindingKey> {
        self.fail(violation, Severity::Error, causes)
    }

    fn fail(
        &mut self,
        violation: Violation,
        severity: Severity,
        causes: impl FnOnce() -> Vec<Reason>,
    ) -> Option<FindingKey> {
        let (roce, is_reliable) = (self.packet.map(|(_, roce)| roce), self.is_reliable());
        // A length that is wrong by four may be an absent ICRC, which only the whole packet shows.
        let is_unsure = matches!(
            violation.rule(),
            Rule::LengthDma | Rule::LengthPathMtu | Rule::ResponseLength
        ) && self.packet.is_some_and(|(observation, roce)| {
            observation.icrc != Some(Icrc::Good) && roce.icrc_on_wire().is_none()
        });
        let claim = || {
            let bth = roce.and_then(|roce| Bth::parse(roce.transport()));
            let is_response = bth.is_some_and(|bth| bth.opcode.operation().is_response());
            Claim::predicting(violation, is_reliable, is_response).severity(severity)
        };
        let (key, draft) = self.blame(violation.rule(), Field::of(&violation), claim)?;
        draft.explain(causes());
        draft.claim.possible |= is_unsure && draft.count == 1;
        Some(key)
    }

    fn of_flow(&self, rule: Rule) -> Topic {
        Topic {
            rule,
            subject: self.subject,
            flow: self.flow,
            variant: 0,
        }
    }

    fn of_path(&self, rule: Rule, variant: u8) -> Topic {
        Topic {
            rule,
            subject: Subject {
                qpn: None,
                ..self.subject
            },
            flow: None,
            variant,
        }
    }

    fn raise(
        &mut self,
        topic: Topic,
        count: u64,
        field: Option<Field>,
        claim: impl FnOnce() -> Claim,
    ) -> Option<(FindingKey, &mut Draft)> {
        let has_room = self.findings.has_room_for_excerpts();
        let (key, draft) = self.findings.raise(topic, self.place, count, claim)?;
        let (is_new, severity) = (draft.count == count, draft.severity());
        if is_new {
            draft.behind = self.leading.filter(|_| severity == Severity::Error);
            let packet = self.packet.filter(|_| has_room);
            draft.excerpt = packet.map(|packet| excerpt(packet, field));
        } else if self.leading.is_none() {
            draft.behind = None;
        }
        if severity == Severity::Error {
            self.leading.get_or_insert(key);
        }
        let is_repeat = self.packet.is_some() && self.findings.touched[self.since..].contains(&key);
        if self.packet.is_some() && !is_repeat {
            self.findings.touched.push(key);
        }
        let draft = self.findings.get(key)?;
        // One packet may break one rule in two ways.
        if is_repeat && topic.flow.is_some() {
            draft.count -= count;
        }
        Some((key, draft))
    }
}

fn excerpt((observation, roce): (&Observation<'_>, &Roce<'_>), field: Option<Field>) -> Excerpt {
    let bytes = &observation.bytes[..observation.bytes.len().min(MAX_EXCERPT)];
    Excerpt {
        start: observation.start,
        bytes: Bytes::copy_from_slice(bytes),
        marked: field.and_then(|field| field.range(roce, bytes.len())),
        offset: observation.offset,
    }
}
