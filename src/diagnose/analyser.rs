//! The one entry point: frames in, findings out.

use super::findings::{Claim, Findings, Tally};
use super::flows::FlowId;
use super::judge::Judge;
use super::learn::{CmExchanges, TcpStreams};
use super::surroundings::{self, Surroundings};
use super::tracker::{Arrived, Tracker};
use super::unknowns::Unknowns;
use super::{
    Annotation, Connection, ConnectionId, Observation, Options, Packets, Path, Place, Report, Seat,
    Subject, coalesced, counted, framing, habits, summary,
};
use crate::rules::Rule;
use crate::wire::{Bth, Content, Frame, Icrc, Malformed, Qpn, Roce};

/// After so many bad ICRCs, none of them in a coalesced frame, the search for those is given up.
const COALESCED_TRIES: u64 = 256;

#[derive(Debug)]
pub struct Analyser {
    findings: Findings,
    watch: Watch,
    last: Place,
}

/// All that a packet is judged by. It stands apart from the findings, which a judge borrows.
#[derive(Debug)]
struct Watch {
    udp_port: u16,
    tracker: Tracker,
    tcp: TcpStreams,
    cm: CmExchanges,
    surroundings: Surroundings,
    packets: Packets,
    has_coalesced: bool,
}

impl Analyser {
    pub fn new(options: Options) -> Analyser {
        let watch = Watch {
            udp_port: options.udp_port,
            tracker: Tracker::new(&options.declared),
            tcp: TcpStreams::default(),
            cm: CmExchanges::default(),
            surroundings: Surroundings::default(),
            packets: Packets::default(),
            has_coalesced: false,
        };
        Analyser {
            findings: Findings::default(),
            watch,
            last: Place::default(),
        }
    }

    pub fn observe(&mut self, observation: &Observation<'_>) -> Annotation<'_> {
        self.findings.touched.clear();
        self.last = observation.place;
        self.watch.packets.frames += 1;
        let sender = self.watch.take_frame(observation, &mut self.findings);
        Annotation {
            sender,
            findings: &self.findings.touched,
        }
    }

    /// Takes a connection whose numbers the caller knows at first hand.
    pub fn learn(&mut self, mut connection: Connection) -> ConnectionId {
        if connection.from_frame == 0 {
            connection.from_frame = self.last.frame + 1;
        }
        let (watch, mut judge) = self.between_frames();
        watch.tracker.learn(connection, true, &mut judge)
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

    /// The findings so far. What only the end of the traffic can tell is not among them.
    pub fn report(&mut self) -> Report {
        let Watch {
            tracker,
            packets,
            surroundings,
            ..
        } = &mut self.watch;
        let lacking = tracker.refresh(&mut self.findings);
        let icrcs = (packets.icrc_unchecked > 0).then(|| {
            let packets = counted(packets.icrc_unchecked, "packet");
            format!("the ICRC of {packets}: the input lacks some of the bytes that it covers")
        });
        Report {
            packets: *packets,
            findings: self.findings.to_vec(),
            learned: summary::learned(&tracker.registry),
            unchecked: icrcs.into_iter().chain(lacking.sentences()).collect(),
            other_traffic: surroundings.other_traffic(),
        }
    }

    /// The input has ended: judges what was still open, and reports.
    pub fn finish(&mut self) -> Report {
        let (watch, mut judge) = self.between_frames();
        let tracker = &watch.tracker;
        let is_quiet = watch.packets.roce == 0;
        let matters = |path: Path| {
            let is_announced = tracker.registry.recent().any(|(seat, entry)| {
                entry.carries(seat.end, path) && entry.path_from(seat.end).destination.is_some()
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

    /// Where a seat of an earlier annotation is now, as inferred halves are joined.
    pub fn settled_seat(&self, seat: Seat) -> Seat {
        let entry = self.watch.tracker.registry.get(seat.connection);
        match entry.and_then(|entry| entry.merged) {
            Some(first) if seat.end == 0 => first,
            Some(first) => first.opposite(),
            None => seat,
        }
    }
}

impl Watch {
    fn take_frame(
        &mut self,
        observation: &Observation<'_>,
        findings: &mut Findings,
    ) -> Option<Seat> {
        let frame = Frame::parse(observation.bytes, observation.start, self.udp_port);
        let path = frame.ip.map(|ip| Path::between(ip.source, ip.destination));
        let subject = Subject {
            path: path.unwrap_or_default(),
            qpn: None,
        };
        let judge = &mut Judge::new(findings, subject, observation.place);
        if !matches!(frame.content, Content::Arp(_)) {
            self.surroundings.note_sent(subject.path);
        }
        if frame.roce().is_some() {
            return self.take_roce(&frame, observation, judge);
        }
        self.surroundings.count(&frame);
        match (frame.content, frame.ip) {
            (Content::Arp(arp), _) => self.surroundings.take_arp(arp, judge.place),
            (Content::Icmp(icmp), Some(ip)) => {
                surroundings::take_icmp(icmp, &ip, self.udp_port, judge)
            }
            (Content::Tcp(tcp), Some(ip)) => {
                let is_handshake = self.tcp.observe(&ip, &tcp, &mut self.tracker, judge);
                if let Some(ethernet) = observation.link_of(&frame).filter(|_| is_handshake) {
                    self.surroundings.note_mac(ip.source, ethernet.source);
                }
            }
            (Content::Udp(udp), _) => {
                let frame =
                    surroundings::as_misdirected(&frame, udp, observation.start, self.udp_port)?;
                return self.take_roce(&frame, observation, judge);
            }
            _ => {}
        }
        None
    }

    fn take_roce<'a>(
        &mut self,
        frame: &Frame<'a>,
        observation: &'a Observation<'a>,
        judge: &mut Judge<'a>,
    ) -> Option<Seat> {
        let roce = frame.roce()?;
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
        self.judge_roce(frame, icrc, id, judge);
        let flow = self.tracker.flows.get_mut(id)?;
        flow.last = judge.place;
        for key in &judge.findings.touched {
            if !flow.findings.contains(key) {
                // One that was withdrawn comes back under a new key.
                flow.findings.retain(|known| judge.findings.stands(*known));
                flow.findings.push(*key);
            }
        }
        flow.seat
    }

    fn take_coalesced(
        &mut self,
        frames: &[Vec<u8>],
        whole: &Observation<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<Seat> {
        self.has_coalesced = true;
        judge.mention(Rule::CaptureCoalesced, None, || {
            Claim::new(Tally::Of("frame"), "held several packets")
        });
        let senders = frames.iter().map(|bytes| {
            let part = Observation {
                bytes,
                wire_len: bytes.len(),
                icrc: None,
                ..*whole
            };
            self.take_frame(&part, judge.findings)
        });
        senders.fold(None, Option::or)
    }

    fn judge_roce<'a>(
        &mut self,
        frame: &Frame<'a>,
        icrc: Icrc,
        id: FlowId,
        judge: &mut Judge<'a>,
    ) -> Option<()> {
        let (observation, stated) = judge.packet?;
        let flow = self.tracker.flows.get_mut(id)?;
        flow.packets += 1;
        if flow.packets == 1 {
            flow.source_port = stated.udp.map(|udp| udp.source_port);
        }
        if observation.own_mac.is_none()
            && let Some(ethernet) = observation.link_of(frame)
        {
            let heard = || self.surroundings.mac_of(judge.subject.path.destination?);
            flow.habits
                .watch_mac(ethernet.destination, heard, judge.place);
        }
        let misdirected = stated
            .udp
            .filter(|udp| udp.destination_port != self.udp_port);
        if let Some(udp) = misdirected {
            surroundings::blame_port(udp, self.udp_port, judge);
        }
        let roce = framing::judge_frame(frame, &stated, observation, flow, judge);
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
        }
        let is_sound = self.judge_icrc(frame, &roce, icrc, id, judge)?;
        habits::watch_envelope(frame, &roce, judge);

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
            ip_id: roce.ip.map_or(0, |ip| ip.id),
            is_sound,
        };
        let is_new_request = self.tracker.follow(&arrived, judge)?;
        match self.tracker.flows.get(id)?.seat.filter(|_| is_new_request) {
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
                flow.integrity.note_good();
                if flow.integrity.good == 1 {
                    self.tracker.note_able(id, judge);
                }
                Some(true)
            }
            Icrc::Bad { .. } => {
                flow.integrity.note_bad(frame, roce, icrc, judge);
                let has_cause = flow.integrity.has_cause();
                (has_cause || !self.tracker.is_able(judge.subject.path)).then_some(has_cause)
            }
        }
    }
}

impl Packets {
    fn count(&mut self, icrc: Icrc) {
        self.roce += 1;
        match icrc {
            Icrc::Good => self.icrc_good += 1,
            Icrc::Bad { .. } => self.icrc_bad += 1,
            Icrc::Unchecked => self.icrc_unchecked += 1,
        }
    }
}
