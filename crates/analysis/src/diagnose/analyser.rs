//! The one entry point: frames in, findings out.

use std::time::Duration;

use super::coverage::{Coverage, Lack};
use super::findings::{Claim, Findings, Tally};
use super::flows::FlowId;
use super::integrity::{self, Senders};
use super::judge::Judge;
use super::learn::{CmExchanges, CoreExchanges, TcpStreams};
use super::pauses::Egress;
use super::stream::Seal;
use super::surroundings::{self, Surroundings};
use super::tracker::{Arrived, Tracker};
use super::unknowns::Unknowns;
use super::{
    Annotation, Connection, ConnectionId, EndId, Observation, Options, Packets, Path, Place,
    Report, Subject, coalesced, conventions, framing, summary,
};
use crate::connect::spec::SenderSpec;
use crate::rules::Rule;
use crate::wire::{Bth, Content, Frame, Icrc, Malformed, Qpn, Roce};

/// After so many bad ICRCs, none of them in a coalesced frame, the search for those is given up.
const COALESCED_TRIES: u64 = 256;

/// Judges frames in the order of their capture, in bounded memory.
///
/// Call [`Self::observe`] for each frame, and [`Self::finish`] at the end.
#[derive(Debug)]
pub struct Analyser {
    findings: Findings,
    watch: Watch,
    last: Place,
    /// When the flows were last searched for silences.
    searched_at: Duration,
}

/// All that a packet is judged by. It stands apart from the findings, which a judge borrows.
#[derive(Debug)]
struct Watch {
    udp_port: u16,
    tracker: Tracker,
    senders: Senders,
    tcp: TcpStreams,
    cm: CmExchanges,
    cores: CoreExchanges,
    surroundings: Surroundings,
    packets: Packets,
    has_coalesced: bool,
}

/// What came of one frame.
#[derive(Clone, Copy, Debug)]
struct Taken {
    coverage: Coverage,
    sender: Option<EndId>,
    uncut_len: Option<usize>,
}

impl From<Coverage> for Taken {
    fn from(coverage: Coverage) -> Taken {
        Taken {
            coverage,
            sender: None,
            uncut_len: None,
        }
    }
}

impl Analyser {
    pub fn new(options: Options) -> Analyser {
        let watch = Watch {
            udp_port: options.udp_port,
            tracker: Tracker::new(&options.declared),
            senders: Default::default(),
            tcp: TcpStreams::default(),
            cm: CmExchanges::default(),
            cores: CoreExchanges::default(),
            surroundings: Surroundings::default(),
            packets: Packets::default(),
            has_coalesced: false,
        };
        Analyser {
            findings: Findings::default(),
            watch,
            last: Place::default(),
            searched_at: Duration::ZERO,
        }
    }

    pub fn observe(&mut self, observation: &Observation<'_>) -> Annotation<'_> {
        self.findings.touched.clear();
        self.last = observation.place;
        let taken = self.watch.take_frame(observation, &mut self.findings);
        let (watch, mut judge) = self.between_frames();
        taken.coverage.count(&mut watch.packets, &mut judge);
        Annotation {
            sender: taken.sender,
            uncut_len: taken.uncut_len,
            findings: &self.findings.touched,
        }
    }

    /// Counts a frame that may hold RoCE, and that the caller could not open.
    pub fn observe_unreadable(&mut self, place: Place) {
        self.last = place;
        let (watch, mut judge) = self.between_frames();
        Coverage::Unchecked(Lack::Wrapped).count(&mut watch.packets, &mut judge);
    }

    /// Takes a frame of which nothing can be judged but its bytes that are X or Z.
    pub fn observe_unknown(&mut self, observation: &Observation<'_>) {
        let judge = &mut Judge::new(&mut self.findings, Subject::default(), observation.place);
        integrity::blame_unknown(observation.unknown, judge);
    }

    /// Takes a connection whose numbers the caller knows at first hand.
    pub fn learn(&mut self, connection: Connection) -> ConnectionId {
        self.add(connection, true)
    }

    /// Takes a connection as if from a handshake: other traffic may run beside it.
    pub fn assume(&mut self, connection: Connection) -> ConnectionId {
        self.add(connection, false)
    }

    fn add(&mut self, mut connection: Connection, stated: bool) -> ConnectionId {
        if connection.from_frame == 0 {
            connection.from_frame = self.last.frame + 1;
        }
        let (watch, mut judge) = self.between_frames();
        watch.tracker.learn(connection, stated, &mut judge)
    }

    /// More has become known of a connection, or it has changed.
    pub fn amend(&mut self, id: ConnectionId, mut connection: Connection) {
        if let Some(known) = self.connection(id).filter(|_| connection.from_frame == 0) {
            connection.from_frame = known.from_frame;
        }
        let (watch, mut judge) = self.between_frames();
        watch.tracker.amend(id, connection, &mut judge);
    }

    /// The connection is over, and what it left open is judged. Its numbers are remembered for a
    /// while, as stale ones.
    pub fn close(&mut self, id: ConnectionId) {
        let (watch, mut judge) = self.between_frames();
        watch.tracker.retire_all_of(id, &mut judge);
        watch.tracker.close(id, &mut judge);
    }

    /// Frames were lost on the observing side here. No sender is blamed for what follows from it.
    pub fn gap(&mut self) {
        self.watch.tracker.last_gap = Some(self.last.frame);
    }

    /// The observer was listening until this time, and saw no more frames.
    pub fn pass_time(&mut self, now: Duration) {
        /// Each search goes through all the flows.
        const BETWEEN_SEARCHES: Duration = Duration::from_millis(500);
        self.last.time = self.last.time.max(Some(now));
        if now.saturating_sub(self.searched_at) >= BETWEEN_SEARCHES {
            self.searched_at = now;
            let (watch, mut judge) = self.between_frames();
            watch.tracker.judge_silences(&mut judge);
        }
    }

    /// The frames are the receiver's own account: none is missing unless [`Self::gap`] says so.
    pub fn observe_as_receiver(&mut self) {
        self.watch.tracker.is_first_hand = true;
    }

    /// The senders' settings, unless the options state them.
    pub fn assume_sender(&mut self, sender: SenderSpec) {
        self.watch.tracker.sender.get_or_insert(sender);
    }

    /// The findings so far. What only the end of the traffic can tell is not among them.
    pub fn report(&mut self) -> Report {
        let Watch {
            tracker,
            packets,
            surroundings,
            ..
        } = &mut self.watch;
        let lacking = tracker.refresh(&mut self.findings);
        Report {
            packets: *packets,
            findings: self.findings.to_vec(),
            learned: summary::learned(&tracker.registry),
            unchecked: lacking.sentences().collect(),
            other_traffic: surroundings.other_traffic(),
        }
    }

    /// The input has ended: judges what was still open, and reports.
    pub fn finish(&mut self) -> Report {
        let (watch, mut judge) = self.between_frames();
        let tracker = &watch.tracker;
        let is_quiet = watch.packets.roce == 0;
        let matters = |path: Path| {
            let is_announced = tracker.registry.recent().any(|(end_id, entry)| {
                entry.carries(end_id.end, path) && entry.path_from(end_id.end).destination.is_some()
            });
            let is_heard = tracker.flows.along(path.reversed()).next().is_some();
            tracker.flows.along(path).next().is_none() && (is_announced || is_heard)
        };
        watch
            .surroundings
            .settle(|path| is_quiet || matters(path), &mut judge);
        watch.cm.settle(&mut judge);
        watch.tracker.settle_all(&mut judge);
        self.report()
    }

    fn between_frames(&mut self) -> (&mut Watch, Judge<'_>) {
        let judge = Judge::new(&mut self.findings, Subject::default(), self.last);
        (&mut self.watch, judge)
    }

    /// Changes whenever a finding is new, so that a caller knows when to ask for a report.
    pub fn findings_revision(&self) -> u64 {
        self.findings.revision
    }

    /// In the order in which they became known.
    #[cfg(test)]
    pub fn connections(&self) -> impl Iterator<Item = (ConnectionId, Connection)> {
        let all = self.watch.tracker.registry.iter();
        let whole = all.filter(|(_, entry)| entry.merged.is_none());
        whole.map(|(id, entry)| (id, entry.view()))
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Connection> {
        self.watch
            .tracker
            .registry
            .get(id)
            .map(|entry| entry.view())
    }

    /// Whether a connection that has ended may have been given another's responses.
    pub fn is_ambiguous(&self, id: ConnectionId) -> bool {
        (self.watch.tracker.registry.get(id)).is_some_and(|entry| entry.shown.is_ambiguous)
    }

    /// Where an end of an earlier annotation is now, as inferred halves are joined.
    pub fn settled_end_id(&self, end_id: EndId) -> EndId {
        let entry = self.watch.tracker.registry.get(end_id.connection);
        match entry.and_then(|entry| entry.merged) {
            Some(first) if end_id.end == 0 => first,
            Some(first) => first.opposite(),
            None => end_id,
        }
    }
}

impl Watch {
    fn take_frame(&mut self, observation: &Observation<'_>, findings: &mut Findings) -> Taken {
        let frame = Frame::parse(observation.bytes, observation.start, self.udp_port);
        let path = frame.ip.map(|ip| Path::between(ip.source, ip.destination));
        let subject = Subject {
            path: path.unwrap_or_default(),
            qpn: None,
        };
        let judge = &mut Judge::new(findings, subject, observation.place);
        integrity::blame_unknown(observation.unknown, judge);
        if !matches!(frame.content, Content::Arp(_)) {
            self.surroundings.note_sent(subject.path);
        }
        if let Some(roce) = frame.roce() {
            return self.take_roce(&frame, roce, observation, judge);
        }
        self.cores.observe(&frame, &mut self.tracker, judge);
        match (frame.content, frame.ip) {
            (Content::Arp(arp), _) => self.surroundings.take_arp(arp, judge.place),
            (Content::Icmp(icmp), Some(ip)) => {
                surroundings::take_icmp(icmp, &ip, self.udp_port, judge)
            }
            (Content::Tcp(tcp), Some(ip)) => {
                let is_handshake = self.tcp.observe(&ip, &tcp, &mut self.tracker, judge);
                if let Some(ethernet) = observation.link_of(&frame) {
                    (self.surroundings).note_next_hop(ip.destination, ethernet.destination);
                    if is_handshake {
                        self.surroundings.note_mac(ip.source, ethernet.source);
                    }
                }
            }
            (Content::Udp(udp), _) => {
                if let Some(meant) =
                    surroundings::as_misdirected(&frame, udp, observation.start, self.udp_port)
                    && let Some(roce) = meant.roce()
                {
                    self.surroundings.count(&frame);
                    return self.take_roce(&meant, roce, observation, judge);
                }
            }
            _ => self.tracker.pauses.observe(&frame, judge),
        }
        let coverage = Coverage::of_other(&frame, observation);
        if coverage == Coverage::Other {
            self.surroundings.count(&frame);
        }
        coverage.into()
    }

    fn take_roce<'a>(
        &mut self,
        frame: &Frame<'a>,
        roce: &Roce<'a>,
        observation: &'a Observation<'a>,
        judge: &mut Judge<'a>,
    ) -> Taken {
        let icrc = observation.icrc.unwrap_or_else(|| roce.icrc());
        judge.packet = Some((observation, *roce));
        if matches!(icrc, Icrc::Bad { .. })
            && (self.has_coalesced || self.packets.icrc_bad < COALESCED_TRIES)
            && let Some(frames) = coalesced::split(frame, roce, observation.start)
        {
            return self.take_coalesced(&frames, observation, judge);
        }
        let bth = frame.bytes.get(roce.offset..).and_then(Bth::parse);
        judge.subject.qpn = bth.map(|bth| bth.dest_qpn);
        let id = self.tracker.flow_of(judge);
        judge.flow = Some(id);
        judge.since = judge.findings.touched.len();
        let mut taken = Taken::from(Coverage::of_roce(icrc, bth.is_some(), observation));
        let flow = self.tracker.flows.get_mut(id);
        taken.uncut_len = flow.and_then(|flow| flow.slicing.uncut_len(roce, observation, judge));
        if taken.uncut_len.is_some() {
            taken.coverage = Coverage::Unchecked(Lack::Sliced);
        }
        let wire_len = taken.uncut_len.unwrap_or(observation.wire_len);
        self.judge_roce(frame, icrc, wire_len, id, judge);
        let conditions = self.tracker.conditions(judge.place);
        if let Some(flow) = self.tracker.flows.get_mut(id) {
            flow.finish_packet(bth, conditions, judge);
            taken.sender = flow.end_id;
        }
        taken
    }

    fn take_coalesced(
        &mut self,
        frames: &[Vec<u8>],
        whole: &Observation<'_>,
        judge: &mut Judge<'_>,
    ) -> Taken {
        self.has_coalesced = true;
        judge.mention(Rule::CaptureCoalesced, None, || {
            Claim::new(Tally::Of("frame"), "held several packets")
        });
        let senders = frames.iter().map(|bytes| {
            let part = Observation {
                bytes,
                wire_len: bytes.len(),
                icrc: None,
                icrc_value: None,
                ..*whole
            };
            self.take_frame(&part, judge.findings).sender
        });
        Taken {
            sender: senders.fold(None, Option::or),
            ..Coverage::Judged.into()
        }
    }

    fn judge_roce<'a>(
        &mut self,
        frame: &Frame<'a>,
        icrc: Icrc,
        wire_len: usize,
        id: FlowId,
        judge: &mut Judge<'a>,
    ) -> Option<()> {
        let (observation, stated) = judge.packet?;
        let egress = || Egress::new(observation.link_of(frame), stated.ip);
        self.tracker.follow_pauses(id, egress, judge);
        let flow = self.tracker.flows.get_mut(id)?;
        flow.packets += 1;
        if flow.packets == 1 {
            flow.source_port = stated.udp.map(|udp| udp.source_port);
        }
        if observation.own_mac.is_none()
            && let Some((ethernet, ip)) = observation.link_of(frame).zip(stated.ip)
        {
            let heard = || {
                self.surroundings
                    .mac_of(ip.destination, ethernet.destination)
            };
            if let Some(key) = flow.macs.watch(&ethernet, &ip, heard, judge)
                && let Some(bth) = Bth::parse(stated.transport())
            {
                flow.stream.presume(Some(key), bth.psn);
            }
        }
        let misdirected = stated
            .udp
            .filter(|udp| udp.destination_port != self.udp_port);
        if let Some(udp) = misdirected {
            surroundings::blame_port(udp, self.udp_port, judge);
        }
        let roce = framing::judge_frame(frame, &stated, observation, wire_len, flow, judge);
        let icrc = if roce.len == stated.len {
            icrc
        } else {
            roce.icrc()
        };
        // A fragment has only a part of the packet.
        let is_fragment = roce.ip.is_some_and(|ip| ip.fragment) && icrc != Icrc::Good;
        let icrc = if is_fragment { Icrc::Unchecked } else { icrc };
        judge.packet = Some((observation, roce));
        if misdirected.is_none() {
            self.packets.count(icrc);
            self.packets.readable +=
                u64::from(judge.subject.qpn.is_some() || wire_len <= frame.bytes.len());
        }
        let is_sound = self.judge_icrc(frame, &roce, icrc, id, judge)?;
        conventions::watch_envelope(frame, &roce, judge);

        let flow = self.tracker.flows.get_mut(id)?;
        let bare;
        let parsed = flow.integrity.packet(frame, &roce);
        let packet = match &parsed {
            _ if is_fragment => return None,
            Ok(packet) => packet,
            Err(Malformed::Cut) => {
                flow.unknowns |= Unknowns::HEADERS;
                bare = framing::bare_packet(&roce)?;
                &bare
            }
            &Err(malformed) => return judge.violation(malformed.into(), Vec::new).map(drop),
        };
        let arrived = Arrived {
            flow: id,
            packet,
            ip: roce.ip.as_ref(),
            seal: (observation.icrc_value.or_else(|| roce.icrc_on_wire()))
                .filter(|_| icrc == Icrc::Good)
                .and_then(|value| Seal::of(&roce, value)),
            vantage: vantage(frame),
            is_sound,
        };
        let is_new_request = self.tracker.follow(&arrived, judge)?;
        match self
            .tracker
            .flows
            .get(id)?
            .end_id
            .filter(|_| is_new_request)
        {
            Some(sender) => self.cm.overhear(sender, packet, &mut self.tracker, judge),
            None if packet.headers.bth.dest_qpn == Qpn::MANAGEMENT && is_sound => {
                self.cm.observe(packet, &mut self.tracker, judge);
            }
            None => {}
        }
        Some(())
    }

    /// Returns whether the packet's bytes can be trusted, and `None` if they are surely corrupt.
    fn judge_icrc(
        &mut self,
        frame: &Frame<'_>,
        roce: &Roce<'_>,
        icrc: Icrc,
        id: FlowId,
        judge: &mut Judge<'_>,
    ) -> Option<bool> {
        let flow = self.tracker.flows.get_mut(id)?;
        match icrc {
            Icrc::Unchecked => Some(true),
            Icrc::Good => {
                flow.integrity.note_good(&mut self.senders, judge);
                if flow.integrity.good == 1 {
                    self.tracker.note_able(id, judge);
                }
                Some(true)
            }
            Icrc::Bad { .. } => {
                flow.integrity
                    .note_bad(frame, roce, icrc, &mut self.senders, judge);
                let has_cause = flow.integrity.has_cause();
                (has_cause || !self.tracker.is_able(judge.subject.path)).then_some(has_cause)
            }
        }
    }
}

/// A router lowers the hop limit and sends from its own MAC, and a tunnel's end does one of the two.
fn vantage(frame: &Frame<'_>) -> u16 {
    let source = frame.ethernet.map_or(0, |ethernet| {
        ethernet.source.0.into_iter().fold(0, u8::wrapping_add)
    });
    u16::from_be_bytes([frame.ip.map_or(0, |ip| ip.hop_limit), source])
}
