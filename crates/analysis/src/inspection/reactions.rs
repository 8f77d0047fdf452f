//! Gives a responder's recording to the recovery judge, as the responder gave it the traffic.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{place_of, shortfalls};
use crate::capture::{Direction, Record};
use crate::connect::spec::{Class, SenderSpec};
use crate::diagnose::{Finding, FindingKey, Options, Path, Place, Recovery, Report, Subject};
use crate::endpoint::faults::Mark;
use crate::notes::{self, Note};
use crate::rules::Rule;
use crate::target::Setup;
use crate::wire::{Frame, Icrc, Psn, Qpn};

/// Clear of the keys of all other findings.
const FIRST_KEY: u64 = 1 << 45;

#[derive(Debug, Default)]
pub struct Reactions {
    udp_port: u16,
    /// By `--sender`, which counts before what the recording says.
    stated: Option<SenderSpec>,
    recovery: Option<Recovery>,
    /// A recording of the first release does not say when a delayed request arrived.
    shows_arrivals: bool,
    /// Where the responses of each queue pair go, and those of one that was adopted.
    peers: FxHashMap<Qpn, Qpn>,
    adopted_peer: Option<Qpn>,
    /// The newest request to each queue pair.
    newest: FxHashMap<Qpn, (Path, Place)>,
    /// The requests that a fault holds back. The ICRC tells one from its retransmission.
    held: FxHashSet<(Qpn, Psn, Option<u32>)>,
    findings: BTreeMap<(Rule, Option<Qpn>), Finding>,
}

impl Reactions {
    pub fn new(options: &Options) -> Reactions {
        Reactions {
            udp_port: options.udp_port,
            stated: options.declared.bench.sender,
            ..Reactions::default()
        }
    }

    pub fn take_note(&mut self, note: Note, place: Place) {
        match note {
            Note::Policy(policy) => {
                (self.udp_port, self.adopted_peer) = (policy.udp_port, policy.peer_qpn);
                self.recovery = self.stated.map(|spec| Recovery::new(spec, false));
            }
            Note::Sender { spec, is_suite } => {
                self.recovery = Some(Recovery::new(self.stated.unwrap_or(spec), is_suite));
                self.shows_arrivals = true;
            }
            Note::Setup(Setup::Qp(plan)) => {
                _ = self.peers.insert(plan.spec.qpn, plan.spec.peer_qpn)
            }
            Note::Setup(Setup::CloseQp(qpn)) => _ = self.peers.remove(&qpn),
            Note::Failed { rule, message } => self.raise(rule, Subject::default(), place, message),
            _ => {}
        }
    }

    #[inline(always)]
    pub fn take(&mut self, record: &Record<'_>) {
        if let Some(now) = record.time.filter(|_| self.recovery.is_some()) {
            self.follow(now, *record);
        }
    }

    fn follow(&mut self, now: Duration, record: Record<'_>) {
        if record.dropped_before > 0 {
            self.recovery.iter_mut().for_each(Recovery::forget);
        }
        self.pass_time(now);
        self.take_frame(now, &record);
        self.collect();
    }

    pub fn pass_time(&mut self, now: Duration) {
        (self.recovery.iter_mut()).for_each(|recovery| recovery.handle_timeout(now));
        self.collect();
    }

    fn take_frame(&mut self, now: Duration, record: &Record<'_>) -> Option<()> {
        let comment = record.comment.unwrap_or_default();
        let mark = Mark::in_comment(comment);
        let restored = (mark == Some(Mark::Corrupt)).then(|| self.before_corruption(record));
        let restored = restored.flatten();
        let bytes = restored.as_deref().unwrap_or(record.bytes);
        let frame = Frame::parse(bytes, record.start, self.udp_port);
        let (roce, ip, recovery) = (frame.roce()?, frame.ip?, self.recovery.as_mut()?);
        let mut packet = roce.packet().ok()?;
        if record.direction == Some(Direction::Outbound) {
            recovery.leaves(now, ip.destination, &packet, mark);
            return None;
        }
        if matches!(roce.icrc(), Icrc::Bad { .. }) {
            // The fault has changed the payload, so the headers can be believed.
            mark.filter(|mark| *mark == Mark::Corrupt)?;
            packet.payload = &[];
        }
        let (qpn, psn) = (packet.headers.bth.dest_qpn, packet.psn());
        let request = (qpn, psn, roce.icrc_on_wire());
        let has_arrived_before = match mark {
            Some(Mark::Delay | Mark::Reorder) if !self.shows_arrivals => {
                recovery.forget();
                return None;
            }
            Some(Mark::Delay | Mark::Reorder) => self.held.remove(&request) | true,
            Some(Mark::Refusal(_)) => self.held.remove(&request),
            mark => mark == Some(Mark::Duplicate),
        };
        if !has_arrived_before {
            recovery.arrived(now, &packet);
        }
        match mark {
            Some(mark @ (Mark::Drop | Mark::Corrupt)) => recovery.lost(now, mark),
            Some(Mark::Held) => _ = self.held.insert(request),
            _ => {}
        }
        if let Some((outcome, _)) = notes::verdict_in(comment) {
            let peer = self.peers.get(&qpn).copied().or(self.adopted_peer);
            let sender = (ip.source, peer.unwrap_or(qpn));
            recovery.judged(now, &packet, (outcome, mark), sender);
        }
        if Class::Request.holds(&packet.headers) {
            let path = Path::between(ip.source, ip.destination);
            self.newest.insert(qpn, (path, place_of(record)));
        }
        None
    }

    /// The fault flips the lowest bit of one byte: in the headers, or near the end unless it is
    /// told otherwise. The ICRC tells which.
    fn before_corruption(&self, record: &Record<'_>) -> Option<Vec<u8>> {
        let frame = Frame::parse(record.bytes, record.start, self.udp_port);
        let roce = frame
            .roce()
            .filter(|roce| matches!(roce.icrc(), Icrc::Bad { .. }))?;
        let packet = roce.offset..(roce.offset + roce.len).min(record.bytes.len());
        let mut suspects = packet.clone().rev().take(8).chain(packet.take(64));
        suspects.find_map(|offset| {
            let mut bytes = record.bytes.to_vec();
            bytes[offset] ^= 1;
            let frame = Frame::parse(&bytes, record.start, self.udp_port);
            (frame.roce()?.icrc() == Icrc::Good).then_some(bytes)
        })
    }

    fn collect(&mut self) {
        while let Some(reaction) = self.recovery.as_mut().and_then(Recovery::poll_reaction) {
            if let Some((rule, &(path, place))) = reaction.rule.zip(self.newest.get(&reaction.qpn))
            {
                let qpn = Some(reaction.qpn);
                self.raise(rule, Subject { path, qpn }, place, reaction.message);
            }
        }
    }

    fn raise(&mut self, rule: Rule, subject: Subject, place: Place, headline: String) {
        let key = FindingKey(FIRST_KEY + self.findings.len() as u64);
        let finding = self.findings.entry((rule, subject.qpn)).or_insert(Finding {
            headline,
            ..Finding::new(key, rule, subject, place)
        });
        (finding.count, finding.last) = (finding.count + 1, place);
    }

    /// Where the analyser has the same finding, which shows the bytes, it is kept.
    pub fn add_to(self, report: &mut Report) {
        let is_new = |ours: &Finding| {
            let mut known = report.findings.iter();
            !known.any(|it| {
                let is_alike = [it.subject, Subject::default()].contains(&ours.subject);
                is_alike && it.severity >= ours.severity && it.ids().any(|id| id == ours.rule.id())
            })
        };
        let mut findings = Vec::from_iter(self.findings.into_values().filter(is_new));
        for finding in findings.iter_mut().filter(|finding| finding.count > 1) {
            let (count, last) = (finding.count, finding.last);
            finding
                .remarks
                .push(format!("this happened {count} times, last at {last}"));
        }
        shortfalls::extend(report, findings);
    }
}
