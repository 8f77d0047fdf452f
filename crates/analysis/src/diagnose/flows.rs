//! The flows that are being followed: all packets from one address to one queue pair.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::IpAddr;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::conventions::Conventions;
use super::findings::Findings;
use super::integrity::Integrity;
use super::judge::Judge;
use super::macs::Macs;
use super::neighbours::Neighbour;
use super::parameters::Parameters;
use super::pauses::{Paused, Pauses};
use super::routine::Precedent;
use super::slicing::Slicing;
use super::stream::{Setting, Silence, Stream};
use super::unknowns::Unknowns;
use super::{EndId, FindingKey, Path, Place, Reason, Subject};
use crate::connect::spec::SenderSpec;
use crate::rules::Rule;
use crate::wire::{Bth, Mtu, Psn, Qpn, Transport};

/// A connection has two.
pub const MAX_FLOWS: usize = 1 << 16;
/// How many flows between the same two addresses are searched for a partner.
const MAX_NEIGHBOURS: usize = 1024;
/// How many requests all flows together remember, and the bounds for one.
const REMEMBERED: usize = 1 << 19;
pub const DEPTHS: (usize, usize) = (32, 2048);

/// Never names another flow, though the slot is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowId {
    slot: u32,
    serial: u32,
}

/// A flow's subject in whole words, which are quick to hash and to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowKey {
    /// Of the other fields. It is taken ahead, so that a look-up need not wait for it.
    hash: u64,
    source: (u64, u64),
    destination: (u64, u64),
    /// The QPN, and the version of each address.
    rest: u64,
}

impl FlowKey {
    #[inline(always)]
    pub fn of(subject: &Subject) -> FlowKey {
        let words = |address| match address {
            None => (0, (0, 0)),
            Some(IpAddr::V4(address)) => (4, (0, address.to_bits().into())),
            Some(IpAddr::V6(address)) => (
                6,
                ((address.to_bits() >> 64) as u64, address.to_bits() as u64),
            ),
        };
        let ((from, source), (to, destination)) =
            (words(subject.path.source), words(subject.path.destination));
        let qpn = subject.qpn.map_or(u32::MAX, Qpn::value);
        let rest = from << 40 | to << 32 | u64::from(qpn);
        FlowKey {
            hash: FxBuildHasher.hash_one((source, destination, rest)),
            source,
            destination,
            rest,
        }
    }
}

impl Hash for FlowKey {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// A flow that is meant for a connection and has the wrong QPN.
#[derive(Debug)]
pub struct Stray {
    pub right_qpn: Qpn,
    pub causes: Vec<Reason>,
    /// Its PSNs are those of that connection.
    pub is_in_step: bool,
}

#[derive(Debug)]
pub struct Flow {
    pub id: FlowId,
    pub subject: Subject,
    pub source_port: Option<u16>,
    /// The end that sends it, once a packet has shown that.
    pub end_id: Option<EndId>,
    pub params: Parameters,
    pub stray: Option<Stray>,
    /// The flow whose requests this one answers.
    pub partner: Option<FlowId>,
    /// That of the newest response for which no requests were known.
    pub unpaired_psn: Option<Psn>,
    /// How many connections had been announced when it was last placed.
    pub epoch: u64,
    pub transport: Option<Transport>,
    /// The path MTU that its own requests show, and the one that the responses to them show.
    pub mtu_sent: Option<Mtu>,
    pub mtu_answered: Option<Mtu>,
    pub stream: Stream,
    pub sender: SenderSpec,
    pub integrity: Integrity,
    pub slicing: Slicing,
    pub conventions: Conventions,
    pub macs: Macs,
    /// Its connection was closed, and it has sent nothing since: silence is to be expected.
    pub is_closed: bool,
    pub paused: Paused,
    /// The DMA length of the newest WRITE.
    pub dma_len: Option<u32>,
    pub receives_taken: u64,
    /// Its responses have the wrong length, so their PSNs mean nothing either.
    pub missizes_responses: bool,
    pub packets: u64,
    pub requests: u64,
    pub responses: u64,
    pub first: Place,
    pub last: Place,
    pub unknowns: Unknowns,
    /// The findings that its packets count toward.
    pub findings: Vec<FindingKey>,
    /// For its requests, and for its responses.
    pub precedents: [Option<Precedent>; 2],
}

/// What holds for all flows at a moment.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// After this frame the observer lost some.
    pub last_gap: Option<u64>,
    pub depth: usize,
    pub is_first_hand: bool,
    pub silence: Silence,
}

impl Flow {
    fn new(id: FlowId, subject: Subject, first: Place) -> Flow {
        Flow {
            id,
            subject,
            source_port: None,
            end_id: None,
            params: Parameters::default(),
            stray: None,
            partner: None,
            unpaired_psn: None,
            epoch: 0,
            transport: None,
            mtu_sent: None,
            mtu_answered: None,
            stream: Stream::default(),
            sender: SenderSpec::default(),
            integrity: Integrity::default(),
            slicing: Slicing::default(),
            conventions: Conventions::default(),
            macs: Macs::default(),
            is_closed: false,
            paused: Paused::default(),
            dma_len: None,
            receives_taken: 0,
            missizes_responses: false,
            packets: 0,
            requests: 0,
            responses: 0,
            first,
            last: first,
            unknowns: Unknowns::empty(),
            findings: Vec::new(),
            precedents: [None; 2],
        }
    }

    #[inline(always)]
    fn without_precedents(&mut self) -> &mut Flow {
        self.precedents = [None; 2];
        self
    }

    pub fn name(&self) -> (FlowId, Subject) {
        (self.id, self.subject)
    }

    /// The path MTU that the sender evidently works with.
    pub fn mtu(&self) -> Option<Mtu> {
        self.mtu_sent
            .or(self.params.connection.mtu)
            .or(self.mtu_answered)
    }

    #[inline(always)]
    pub fn stream_in(&mut self, conditions: Conditions) -> (&mut Stream, Setting<'_>) {
        let from_frame = self.params.connection.from_frame;
        let setting = Setting {
            params: &self.params,
            sender: &self.sender,
            mtu: self.mtu(),
            lossy: conditions.last_gap.is_some_and(|gap| gap + 1 >= from_frame),
            last_gap: conditions.last_gap,
            is_first_hand: conditions.is_first_hand,
            mtu_sent: self.mtu_sent,
            silence: Silence {
                until: conditions.silence.until.filter(|_| !self.is_closed),
                ..conditions.silence
            },
        };
        (&mut self.stream, setting)
    }

    #[inline(always)]
    pub fn note_last(&mut self, place: Place) {
        (self.last, self.is_closed) = (place, false);
    }

    /// Notes what the packet that has just been judged counts toward.
    #[inline]
    pub fn finish_packet(&mut self, bth: Option<Bth>, conditions: Conditions, judge: &Judge<'_>) {
        self.note_last(judge.place);
        if (judge.leading.is_some() || self.stream.has_predictions())
            && let Some(bth) = bth.filter(|bth| !bth.opcode.operation().is_response())
        {
            let (stream, setting) = self.stream_in(conditions);
            stream.predict(bth.psn, setting, judge);
        }
        for key in &judge.findings.touched {
            if !self.findings.contains(key) {
                // One that was withdrawn comes back under a new key.
                self.findings.retain(|known| judge.findings.stands(*known));
                self.findings.push(*key);
            }
        }
    }

    /// Judges the time since its last packet.
    pub fn judge_silence(
        &mut self,
        conditions: Conditions,
        pauses: &Pauses,
        judge: &mut Judge<'_>,
    ) {
        if pauses.stall(&self.paused, self.last, judge.place).is_none() {
            let mut judge = judge.recalling(self.name(), self.last);
            let (stream, setting) = self.stream_in(conditions);
            stream.judge_silence(setting, &mut judge);
        }
    }

    /// Judges what was left open, as no more packets of this connection will come.
    pub fn settle(&mut self, mut conditions: Conditions, pauses: &Pauses, judge: &mut Judge<'_>) {
        let stall = pauses.stall(&self.paused, self.last, judge.place);
        let mut judge = judge.recalling(self.name(), self.last);
        if let Some(claim) = stall.filter(|_| self.stream.is_unfinished()) {
            judge.blame(Rule::PfcStall, None, || claim);
            conditions.silence.until = None;
        }
        let is_ignored = self
            .conventions
            .settle(self.stream.was_answered(), &mut judge);
        let sees_responses = self.params.shows_both_directions();
        let fault = self
            .macs
            .settle(is_ignored, sees_responses, &self.stream, &mut judge);
        let (stream, setting) = self.stream_in(conditions);
        stream.settle(fault, setting, &mut judge);
    }

    /// Brings the totals and the ICRC's explanation in its findings up to date.
    pub fn refresh(&mut self, sender_is_able: bool, findings: &mut Findings) {
        let noun = match self.packets {
            all if all == self.requests => "request",
            all if all == self.responses => "response",
            _ => "packet",
        };
        self.integrity.refresh(findings);
        let corruption = self.integrity.corruption().filter(|_| sender_is_able);
        for &key in &self.findings {
            match findings
                .get(key)
                .filter(|draft| draft.topic.flow == Some(self.id))
            {
                // What a corrupted packet seemed to hold says nothing of its sender.
                Some(draft) if corruption.is_some() && draft.behind == corruption => {
                    findings.withdraw(key)
                }
                Some(draft) => draft.total = Some((self.packets, noun)),
                None => {}
            }
        }
    }
}

#[derive(Debug, Default)]
struct Slot {
    flow: Option<Box<Flow>>,
    /// That of its flow, which can so be told from an earlier one without a visit.
    serial: u32,
    is_stale: bool,
}

#[derive(Debug, Default)]
pub struct Flows {
    slots: Vec<Slot>,
    free: Vec<u32>,
    by_subject: FxHashMap<FlowKey, FlowId>,
    found_last: Option<(FlowKey, FlowId)>,
    /// Oldest first.
    by_path: FxHashMap<Path, VecDeque<Neighbour>>,
    /// The slots whose flows may have changed since they were summed up in `by_path`.
    stale: Vec<u32>,
    serial: u32,
}

impl Flows {
    pub fn len(&self) -> usize {
        self.by_subject.len()
    }

    /// How many requests each flow may remember.
    #[inline(always)]
    pub fn depth(&self) -> usize {
        (REMEMBERED >> (2 * self.len().max(1) - 1).ilog2()).clamp(DEPTHS.0, DEPTHS.1)
    }

    #[inline]
    pub fn find(&self, subject: &Subject) -> Option<FlowId> {
        self.by_subject.get(&FlowKey::of(subject)).copied()
    }

    /// Quick if it is the flow that was found last, as within a message.
    #[inline(always)]
    pub fn find_again(&mut self, key: &FlowKey) -> Option<FlowId> {
        match &self.found_last {
            Some((last, id)) if last == key => Some(*id),
            _ => Some(self.found_last.insert((*key, *self.by_subject.get(key)?)).1),
        }
    }

    pub fn open(&mut self, subject: Subject, place: Place) -> FlowId {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        self.serial = self.serial.wrapping_add(1);
        let id = FlowId {
            slot,
            serial: self.serial,
        };
        let flow = Box::new(Flow::new(id, subject, place));
        // Most hosts have few flows.
        let neighbours =
            (self.by_path.entry(subject.path)).or_insert_with(|| VecDeque::with_capacity(1));
        neighbours.push_back(Neighbour::of(&flow));
        let slot = &mut self.slots[slot as usize];
        (slot.flow, slot.serial) = (Some(flow), id.serial);
        self.by_subject.insert(FlowKey::of(&subject), id);
        id
    }

    pub fn remove(&mut self, id: FlowId) -> Option<Box<Flow>> {
        let flow = self.slots[id.slot as usize]
            .flow
            .take_if(|flow| flow.id == id)?;
        self.found_last = None;
        self.free.push(id.slot);
        self.by_subject.remove(&FlowKey::of(&flow.subject));
        let neighbours = self.by_path.entry(flow.subject.path).or_default();
        if let Some(place) = place_among(neighbours, id, self.serial) {
            neighbours.remove(place);
        }
        if neighbours.is_empty() {
            self.by_path.remove(&flow.subject.path);
        }
        Some(flow)
    }

    #[inline]
    pub fn has(&self, id: FlowId) -> bool {
        self.get(id).is_some()
    }

    #[inline(always)]
    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        let slot = &self.slots[id.slot as usize];
        slot.flow.as_deref().filter(|_| slot.serial == id.serial)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.get_for_routine(id).map(Flow::without_precedents)
    }

    /// For a change that keeps its precedents true.
    #[inline(always)]
    pub fn get_for_routine(&mut self, id: FlowId) -> Option<&mut Flow> {
        let slot = &mut self.slots[id.slot as usize];
        match slot.serial == id.serial {
            true => slot.change(id.slot, &mut self.stale),
            false => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Flow> {
        self.slots.iter().filter_map(|slot| slot.flow.as_deref())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Flow> {
        let slots = self.slots.iter_mut().zip(0..);
        slots
            .filter_map(|(slot, index)| slot.change(index, &mut self.stale))
            .map(Flow::without_precedents)
    }

    pub fn has_any_along(&self, path: Path) -> bool {
        self.by_path.contains_key(&path)
    }

    /// Brings the summaries up to date, for a search.
    pub fn survey(&mut self) -> Survey<'_> {
        for index in self.stale.drain(..) {
            let slot = &mut self.slots[index as usize];
            slot.is_stale = false;
            if let Some(flow) = &slot.flow
                && let Some(neighbours) = self.by_path.get_mut(&flow.subject.path)
                && let Some(place) = place_among(neighbours, flow.id, self.serial)
            {
                neighbours[place] = Neighbour::of(flow);
            }
        }
        Survey(self)
    }
}

impl Slot {
    #[inline(always)]
    fn change(&mut self, index: u32, stale: &mut Vec<u32>) -> Option<&mut Flow> {
        if !self.is_stale {
            self.is_stale = true;
            stale.push(index);
        }
        self.flow.as_deref_mut()
    }
}

fn place_among(neighbours: &VecDeque<Neighbour>, id: FlowId, newest: u32) -> Option<usize> {
    let age = |id: FlowId| Reverse(newest.wrapping_sub(id.serial));
    (neighbours.binary_search_by_key(&age(id), |other| age(other.id))).ok()
}

/// The flows, while their summaries are up to date.
#[derive(Clone, Copy, Debug)]
pub struct Survey<'a>(pub &'a Flows);

impl<'a> Survey<'a> {
    /// Those of the newest flows between two addresses whose summaries fit, newest first.
    pub fn along(
        self,
        path: Path,
        fits: impl Fn(&Neighbour) -> bool,
    ) -> impl Iterator<Item = &'a Flow> {
        static NONE: VecDeque<Neighbour> = VecDeque::new();
        let all = self.0.by_path.get(&path).unwrap_or(&NONE);
        let newest = all.range(all.len().saturating_sub(MAX_NEIGHBOURS)..).rev();
        (newest.filter(move |other| fits(other))).filter_map(move |other| self.0.get(other.id))
    }
}
