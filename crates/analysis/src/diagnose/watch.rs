//! Takes one frame through the checks, from its Ethernet header to its flow.

use super::coalesced::Segments;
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
use super::{Dissected, EndId, Observation, Options, Packets, dissected, framing};
use crate::rules::Rule;
use crate::wire::{Bth, Content, Frame, Icrc, Malformed, Qpn, Roce};

/// After so many bad ICRCs, none of them in a coalesced frame, the search for those is given up.
const COALESCED_TRIES: u64 = 256;

/// All that a packet is judged by. It stands apart from the findings, which a judge borrows.
#[derive(Debug)]
pub struct Watch {
    pub udp_port: u16,
    pub tracker: Tracker,
    pub senders: Senders,
    tcp: TcpStreams,
    pub cm: CmExchanges,
    cores: CoreExchanges,
    pub surroundings: Surroundings,
    pub packets: Packets,
    has_coalesced: bool,
}

/// What came of one frame.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    pub coverage: Coverage,
    pub sender: Option<EndId>,
    pub uncut_len: Option<usize>,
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

impl Watch {
    pub fn new(options: &Options) -> Watch {
        Watch {
            udp_port: options.udp_port,
            tracker: Tracker::new(&options.declared),
            senders: Default::default(),
            tcp: TcpStreams::default(),
            cm: CmExchanges::default(),
            cores: CoreExchanges::default(),
            surroundings: Surroundings::default(),
            packets: Packets::default(),
            has_coalesced: false,
        }
    }

    #[inline(always)]
    pub fn take_frame(
        &mut self,
        observation: &Observation<'_>,
        dissected: &Dissected<'_>,
        findings: &mut Findings,
    ) -> Taken {
        let (frame, mut mended) = (&dissected.frame, None);
        let judge = &mut Judge::new(findings, dissected.subject, observation.place);
        if observation.unknown.is_some() {
            integrity::blame_unknown(observation.unknown, judge);
        }
        if !matches!(frame.content, Content::Arp(_)) {
            self.surroundings.note_sent(&dissected.subject.path);
        }
        match frame.roce() {
            Some(roce) => self.take_roce(dissected, roce, &mut mended, observation, judge),
            None => self.take_other(frame, observation, judge),
        }
    }

    #[inline(never)]
    fn take_other(
        &mut self,
        frame: &Frame<'_>,
        observation: &Observation<'_>,
        judge: &mut Judge<'_>,
    ) -> Taken {
        self.cores.observe(frame, &mut self.tracker, judge);
        match (frame.content, frame.ip) {
            (Content::Arp(arp), _) => self.surroundings.take_arp(arp, judge.place),
            (Content::Icmp(icmp), Some(ip)) => {
                surroundings::take_icmp(icmp, &ip, self.udp_port, judge)
            }
            (Content::Tcp(tcp), Some(ip)) => {
                let is_handshake = self.tcp.observe(&ip, &tcp, &mut self.tracker, judge);
                if let Some(ethernet) = observation.link_of(frame) {
                    (self.surroundings).note_next_hop(ip.destination, ethernet.destination);
                    if is_handshake {
                        self.surroundings.note_mac(ip.source, ethernet.source);
                    }
                }
            }
            (Content::Udp(udp), _) => {
                if let Some(meant) =
                    surroundings::as_misdirected(frame, udp, observation.start, self.udp_port)
                    && let meant = Dissected::of(meant, observation.start)
                    && let Some(roce) = meant.frame.roce()
                {
                    self.surroundings.count(frame);
                    let (mut mended, leading) = (None, judge.leading);
                    let judge = &mut Judge::new(judge.findings, meant.subject, judge.place);
                    judge.leading = leading;
                    return self.take_roce(&meant, roce, &mut mended, observation, judge);
                }
            }
            _ => self.tracker.pauses.observe(frame, judge),
        }
        let coverage = Coverage::of_other(frame, observation);
        if coverage == Coverage::Other {
            self.surroundings.count(frame);
        }
        coverage.into()
    }

    /// `mended` is room for the packet with another length, which the judge then borrows.
    fn take_roce<'a>(
        &mut self,
        dissected: &Dissected<'a>,
        roce: &'a Roce<'a>,
        mended: &'a mut Option<Roce<'a>>,
        observation: &'a Observation<'a>,
        judge: &mut Judge<'a>,
    ) -> Taken {
        let icrc = observation.icrc.unwrap_or_else(|| roce.icrc());
        judge.packet = Some((observation, roce));
        if matches!(icrc, Icrc::Bad { .. })
            && (self.has_coalesced || self.packets.icrc_bad < COALESCED_TRIES)
            && let Some(segments) = dissected.segments()
        {
            return self.take_coalesced(segments, observation, judge);
        }
        if icrc == Icrc::Unchecked && dissected.may_hide_packets() {
            self.tracker.last_gap = Some(judge.place.frame);
            return Coverage::Unchecked(Lack::CutJoined).into();
        }
        let bth = dissected.bth;
        let id = self.tracker.flow_of(&dissected.subject, judge);
        judge.flow = Some(id);
        judge.since = judge.findings.touched.len();
        let mut taken = Taken::from(Coverage::of_roce(icrc, bth.is_some(), observation));
        let flow = self.tracker.flows.get_mut(id);
        taken.uncut_len = flow.and_then(|flow| flow.slicing.uncut_len(roce, observation, judge));
        if taken.uncut_len.is_some() {
            taken.coverage = Coverage::Unchecked(Lack::Sliced);
        }
        let wire_len = taken.uncut_len.unwrap_or(observation.wire_len);
        self.judge_roce(dissected, mended, icrc, wire_len, id, judge);
        let conditions = self.tracker.conditions(judge.place);
        if let Some(flow) = self.tracker.flows.get_mut(id) {
            flow.finish_packet(bth, conditions, judge);
            taken.sender = flow.end_id;
        }
        taken
    }

    #[inline(never)]
    fn take_coalesced(
        &mut self,
        segments: &Segments,
        whole: &Observation<'_>,
        judge: &mut Judge<'_>,
    ) -> Taken {
        self.has_coalesced = true;
        judge.mention(Rule::CaptureCoalesced, None, || {
            Claim::new(Tally::Of("frame"), "held several packets")
        });
        let senders = segments.iter().map(|(bytes, icrc)| {
            let part = Observation {
                bytes,
                wire_len: bytes.len(),
                icrc,
                icrc_value: None,
                ..*whole
            };
            let frame = Dissected::new(bytes, part.start, self.udp_port);
            self.take_frame(&part, &frame, judge.findings).sender
        });
        Taken {
            sender: senders.fold(None, Option::or),
            ..Coverage::Judged.into()
        }
    }

    fn judge_roce<'a>(
        &mut self,
        dissected: &Dissected<'a>,
        mended: &'a mut Option<Roce<'a>>,
        icrc: Icrc,
        wire_len: usize,
        id: FlowId,
        judge: &mut Judge<'a>,
    ) -> Option<()> {
        let (frame, (observation, stated)) = (&dissected.frame, judge.packet?);
        let egress = || Egress::new(observation.link_of(frame).copied(), stated.ip);
        self.tracker.follow_pauses(id, egress, judge);
        let flow = self.tracker.flows.get_mut(id)?;
        flow.packets += 1;
        if flow.packets == 1 {
            flow.source_port = stated.udp.map(|udp| udp.source_port);
        }
        if observation.own_mac.is_none()
            && let Some((ethernet, ip)) = observation.link_of(frame).zip(stated.ip.as_ref())
        {
            let heard = || {
                self.surroundings
                    .mac_of(ip.destination, ethernet.destination)
            };
            if let Some(key) = flow.macs.watch(ethernet, ip, heard, &flow.stream, judge)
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
        let roce = if let Some(meant) =
            framing::judge_frame(frame, stated, observation, wire_len, flow, judge)
        {
            mended.insert(meant)
        } else {
            stated
        };
        let icrc = if roce.len == stated.len {
            icrc
        } else {
            roce.icrc()
        };
        // A fragment has only a part of the packet.
        let is_fragment = roce.ip.as_ref().is_some_and(|ip| ip.fragment) && icrc != Icrc::Good;
        let icrc = if is_fragment { Icrc::Unchecked } else { icrc };
        judge.packet = Some((observation, roce));
        if misdirected.is_none() {
            self.packets.count(icrc);
            self.packets.readable +=
                u64::from(judge.subject.qpn.is_some() || wire_len <= frame.bytes.len());
        }
        let is_sound = self.judge_icrc(frame, roce, icrc, id, judge)?;
        let flow = self.tracker.flows.get_mut(id)?;
        flow.conventions.watch_envelope(frame, roce, judge);

        let bare;
        let parsed = flow.integrity.packet(frame, roce);
        let packet = match &parsed {
            _ if is_fragment => return None,
            Ok(packet) => packet,
            Err(Malformed::Cut) => {
                flow.unknowns |= Unknowns::HEADERS;
                bare = framing::bare_packet(roce)?;
                &bare
            }
            &Err(malformed) => return judge.violation(malformed.into(), Vec::new).map(drop),
        };
        let arrived = Arrived {
            flow: id,
            packet,
            ip_id: roce.ip.as_ref().map(|ip| ip.id),
            seal: Seal::of(roce, observation.icrc_value).filter(|_| icrc == Icrc::Good),
            vantage: dissected::vantage(frame),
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
