//! The packets that are about to be replayed. Looking ahead tells a sniffer's faults from the wire's.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};

use super::Spot;
use super::outcome::Omission;
use crate::capture::Direction;
use crate::diagnose::{EndId, Place};
use crate::endpoint::faults::Mark;
use crate::endpoint::framer::Hop;
use crate::inspection::{Visit, place_of};
use crate::notes::{self, Note};
use crate::rules::{Rule, Severity};
use crate::transport::{Outcome, Path};
use crate::wire::{
    Bth, Frame, Headers, Icrc, Mtu, Operation, Psn, Qpn, Start, Syndrome, Transport,
};

/// How far a sniffer may have misplaced a packet, and how far a NAK may lag.
const LOOKAHEAD: usize = 1024;
/// How far behind its answer a request may be stored.
const ANSWER_LEAD: usize = 64;
/// The ends of a dump that has no IP headers.
const UNADDRESSED: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

/// One RoCE packet.
#[derive(Debug)]
pub struct Item {
    pub place: Place,
    pub start: Start,
    pub frame: Vec<u8>,
    pub wire_len: usize,
    /// Where a request goes, or an answer comes from.
    pub spot: Spot,
    pub responder: Option<EndId>,
    pub path: Path,
    pub hop_back: Option<Hop>,
    pub bth: Option<Bth>,
    /// `None` if the packet is malformed, or cut off within them.
    pub headers: Option<Headers>,
    /// The length of a First or a Middle.
    pub shown_mtu: Option<Mtu>,
    /// The rules of the errors that the analyser holds against it.
    pub errors: Vec<Rule>,
    /// Its ICRC is wrong, and the analyser puts that down to the capture.
    pub is_excused: bool,
    pub is_tunnelled: bool,
    pub outbound: bool,
    pub recorded_verdict: Option<(Outcome, Option<Rule>)>,
    /// The NAK that the live responder gave it on demand.
    pub forced: Option<Syndrome>,
    pub was_put_off: bool,
}

impl Item {
    /// Several if segmentation offload has joined them, and none of what has no part in a replay.
    pub fn all_in(visit: &Visit<'_, '_>, udp_port: u16) -> Vec<Result<Item, Omission>> {
        let record = visit.record;
        let mark = record.comment.and_then(Mark::in_comment);
        let Some(icrc) = visit.icrc else {
            return Vec::new();
        };
        let is_forced_answer =
            matches!(mark, Some(Mark::Refusal(_))) && record.direction == Some(Direction::Outbound);
        if is_forced_answer || mark.is_some_and(Mark::is_lost) {
            return vec![Err(Omission::Injected)];
        }
        if visit.frame.may_hide_packets() {
            return vec![Err(Omission::CutJoined)];
        }
        match matches!(icrc, Icrc::Bad { .. }).then(|| visit.frame.segments()) {
            Some(Some(parts)) => (parts.iter())
                .filter_map(|(part, icrc)| {
                    let frame = Frame::parse(part, record.start, udp_port);
                    Item::new(visit, &frame, icrc?, part.len())
                })
                .collect(),
            _ => Vec::from_iter(Item::new(visit, visit.frame.frame(), icrc, visit.wire_len)),
        }
    }

    fn new(
        visit: &Visit<'_, '_>,
        frame: &Frame<'_>,
        icrc: Icrc,
        wire_len: usize,
    ) -> Option<Result<Item, Omission>> {
        let record = visit.record;
        let roce = frame.roce()?;
        let bth = Bth::parse(roce.transport());
        let operation = bth.map(|bth| bth.opcode.operation());
        let qpn = bth.map(|bth| bth.dest_qpn).unwrap_or_default();
        if qpn == Qpn::MANAGEMENT || operation == Some(Operation::Cnp) {
            return None;
        }
        let recorded_verdict = record.comment.and_then(notes::verdict_in);
        let transport = bth.map(|bth| bth.opcode.transport());
        let is_foreign = roce.is_v1() || transport == Some(None) || qpn == Qpn::MULTICAST;
        // The responder has no XRC, though a verbs program's recording has verdicts for it.
        if (recorded_verdict.is_none() && is_foreign) || transport == Some(Some(Transport::Xrc)) {
            return Some(Err(Omission::OtherTransport));
        }
        let path = match roce.ip {
            Some(ip) => Path::new(&ip, icrc),
            None => unaddressed(visit.sender),
        };
        let is_answer = operation.is_some_and(Operation::is_response);
        let packet = roce.packet().ok();
        let errors = visit
            .findings
            .iter()
            .filter(|f| f.severity == Severity::Error);
        Some(Ok(Item {
            place: place_of(record),
            start: record.start,
            frame: frame.bytes.to_vec(),
            wire_len,
            spot: (
                if is_answer {
                    path.source
                } else {
                    path.destination
                },
                qpn,
            ),
            responder: (visit.sender)
                .map(|end_id| if is_answer { end_id } else { end_id.opposite() }),
            path,
            hop_back: frame.ethernet.as_ref().map(Hop::back),
            bth,
            headers: packet.map(|packet| packet.headers),
            shown_mtu: (packet.filter(|packet| !packet.opcode().position().ends()))
                .and_then(|packet| Mtu::from_bytes(packet.payload_len as u64)),
            errors: errors.map(|finding| finding.rule).collect(),
            is_excused: (visit.findings.iter())
                .any(|f| f.rule == Rule::IcrcMismatch && f.severity < Severity::Error),
            is_tunnelled: record.offset > 0,
            outbound: record.direction == Some(Direction::Outbound),
            recorded_verdict,
            forced: match record.comment.and_then(Mark::in_comment) {
                Some(Mark::Refusal(syndrome)) => Some(syndrome),
                _ => None,
            },
            was_put_off: false,
        }))
    }

    pub fn is_answer(&self) -> bool {
        (self.bth).is_some_and(|bth| bth.opcode.operation().is_response())
    }

    pub fn may_write(&self) -> bool {
        let operation = self.bth.map(|bth| bth.opcode.operation());
        !matches!(operation, Some(Operation::Read | Operation::Send))
    }

    pub fn is_corrupt(&self) -> bool {
        matches!(self.path.icrc, Icrc::Bad { .. })
    }

    pub fn psn(&self) -> Option<Psn> {
        self.bth.map(|bth| bth.psn)
    }

    pub fn refusal(&self) -> Option<Syndrome> {
        let syndrome = self.headers?.aeth?.syndrome;
        (!syndrome.is_ack()).then_some(syndrome)
    }

    /// The PSN up to which this answer shows everything to be executed, that one not included.
    pub fn proves(&self) -> Option<Psn> {
        let psn = self.headers?.bth.psn;
        (self.is_answer() && !self.is_corrupt()).then(|| psn + u32::from(self.refusal().is_none()))
    }
}

fn unaddressed(sender: Option<EndId>) -> Path {
    let end = sender.map_or(0, |end_id| end_id.end);
    Path {
        source: IpAddr::V4(UNADDRESSED[end]),
        destination: IpAddr::V4(UNADDRESSED[1 - end]),
        traffic_class: 0,
        priority: 0,
        source_port: 0,
        hop_limit: 64,
        flow_label: 0,
        icrc: Icrc::Unchecked,
    }
}

#[derive(Debug)]
pub enum Step {
    Note(Box<Note>),
    Packet(Box<Item>),
}

#[derive(Debug, Default)]
pub struct Window(VecDeque<Step>);

impl Window {
    pub fn push(&mut self, step: Step) {
        self.0.push_back(step);
    }

    pub fn pop(&mut self) -> Option<Step> {
        self.0.pop_front()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() > LOOKAHEAD
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Tries an answer again after the next few packets.
    pub fn put_off(&mut self, mut answer: Box<Item>) {
        answer.was_put_off = true;
        (self.0).insert(ANSWER_LEAD.min(self.0.len()), Step::Packet(answer));
    }

    /// The sound packets to and from the same responder, with their indices.
    fn siblings<'a>(&'a self, of: &'a Item) -> impl Iterator<Item = (usize, &'a Item)> {
        (self.0.iter().enumerate()).filter_map(move |(index, step)| match step {
            Step::Packet(item) if (item.spot, item.responder) == (of.spot, of.responder) => {
                Some((index, &**item)).filter(|_| !item.is_corrupt())
            }
            _ => None,
        })
    }

    pub fn answers<'a>(&'a self, to: &'a Item) -> impl Iterator<Item = &'a Item> {
        let siblings = self.siblings(to).map(|(_, item)| item);
        siblings.filter(|item| item.is_answer())
    }

    /// The path MTU that a full response to a READ shows, or else the PSN of the next request.
    pub fn mtu_of(&self, read: &Item, len: u32) -> Option<Mtu> {
        let psn = read.psn().filter(|_| len > Mtu::Mtu256.bytes())?;
        let ahead = |item: &Item| item.psn().map(|other| other.since(psn));
        let full = self.answers(read).find_map(|answer| {
            let mtu = answer.shown_mtu?;
            (ahead(answer)? < mtu.packets(len)).then_some(mtu)
        });
        full.or_else(|| {
            let requests = self.siblings(read).filter(|(_, item)| !item.is_answer());
            let distances = requests.filter_map(|(_, item)| ahead(item));
            let packets = distances.filter(|distance| *distance > 0).min()?;
            Mtu::ALL
                .into_iter()
                .rfind(|mtu| mtu.packets(len) == packets)
        })
    }

    /// Takes out the request with this PSN that belongs with `sibling`.
    pub fn take_request(&mut self, sibling: &Item, psn: Psn) -> Option<Box<Item>> {
        let is_it = |(_, item): &(usize, &Item)| !item.is_answer() && item.psn() == Some(psn);
        let (index, _) = self.siblings(sibling).find(is_it)?;
        match self.0.remove(index)? {
            Step::Packet(item) => Some(item),
            Step::Note(_) => None,
        }
    }
}
