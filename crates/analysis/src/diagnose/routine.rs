//! The short way for most packets: one that breaks no rule, in a flow where nothing is awaited.
//!
//! It applies the same checks as [`Watch::take_frame`], but raises no finding. At the first doubt
//! it leaves the packet to that. `tests/routine.rs` holds the two ways against each other.

use super::conventions::Habits;
use super::findings::Findings;
use super::flows::{Flow, FlowKey};
use super::stream::{Seal, Sent};
use super::watch::Watch;
use super::{EndId, Observation, Path, Place, Subject, dissected, macs};
use crate::rules::delivery::{self, DELIVERY_CHECKS};
use crate::rules::framing::{self, Arrival};
use crate::rules::passes;
use crate::wire::{Frame, Icrc, Mac, Packet, Start};

/// Tells the compiler which way is the usual one. It would inline nothing after so many exits.
#[inline(always)]
pub fn found<T>(option: Option<T>) -> Option<T> {
    if option.is_none() {
        std::hint::cold_path();
    }
    option
}

#[inline(always)]
pub fn usually(holds: bool) -> Option<()> {
    found(holds.then_some(()))
}

/// What is still needed of a frame that has a good ICRC and passes the frame checks.
#[derive(Debug)]
pub struct Vetted<'a> {
    pub(super) place: Place,
    flow: FlowKey,
    precedent: Precedent,
    ip_len: u32,
    habits: Habits,
    packet: Packet<'a>,
    /// As it will be remembered. `None` for a response.
    request: Option<Sent>,
}

/// What [`Flow::is_open_to`] reads of a packet. A flow keeps that of the newest one that passed,
/// until it changes in any other way than by a routine packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precedent {
    delivery: u64,
    /// The destination MAC, or ones if the MACs are not judged.
    destination: [u8; 8],
}

impl<'a> Vetted<'a> {
    pub fn of(observation: &Observation<'a>, udp_port: u16) -> Option<Vetted<'a>> {
        let mut vetted = None;
        Vetted::put(&mut vetted, observation, udp_port);
        vetted
    }

    /// Builds it in `room`: a processor is slow to copy fields that it has just stored.
    #[inline(always)]
    pub fn put(
        room: &mut Option<Vetted<'a>>,
        observation: &Observation<'a>,
        udp_port: u16,
    ) -> Option<()> {
        let is_whole = observation.icrc == Some(Icrc::Good) && observation.unknown.is_none();
        usually(is_whole && observation.start == Start::Ethernet)?;
        // Each version has its own code, in which an address is a plain number.
        match Frame::parse_roce(observation.bytes, true, udp_port) {
            Some(frame) => Vetted::put_frame(room, &frame, observation),
            None => Vetted::put_frame(
                room,
                &Frame::parse_roce(observation.bytes, false, udp_port)?,
                observation,
            ),
        }
    }

    #[inline(always)]
    fn put_frame(
        room: &mut Option<Vetted<'a>>,
        frame: &Frame<'a>,
        observation: &Observation<'a>,
    ) -> Option<()> {
        let roce = frame.roce()?;
        let (ip, udp) = (roce.ip.as_ref()?, roce.udp.as_ref()?);
        let arrival = Arrival {
            own_mac: observation.own_mac,
            wire_len: observation.wire_len,
        };
        usually(framing::passes(frame, roce, &arrival))?;
        let destination = match observation.link_of(frame) {
            Some(ethernet) if arrival.own_mac.is_none() => {
                usually(macs::fault(ethernet, ip).is_none())?;
                let [a, b, c, d, e, f] = ethernet.destination.0;
                [a, b, c, d, e, f, 0, 0]
            }
            _ => [u8::MAX; 8],
        };
        let Ok(packet) = roce.packet() else {
            std::hint::cold_path();
            return None;
        };
        let vetted = room.insert(Vetted {
            place: observation.place,
            flow: FlowKey::of(&Subject {
                path: Path::between(ip.source, ip.destination),
                qpn: Some(packet.headers.bth.dest_qpn),
            }),
            precedent: Precedent {
                delivery: delivery::likeness(&packet),
                destination,
            },
            ip_len: ip.total_len as u32,
            habits: Habits::of_envelope(ip, udp).and_of(packet.headers.bth),
            packet,
            request: None,
        });
        if !packet.opcode().operation().is_response() {
            vetted.request = Some(Sent {
                seal: Seal::of(roce, observation.icrc_value),
                ip_id: ip.id,
                vantage: dissected::vantage(frame),
                frame: observation.place.frame,
                ..Sent::new(&vetted.packet, Sent::digested(&vetted.packet, true))
            });
        }
        Some(())
    }

    fn destination(&self) -> Option<Mac> {
        match self.precedent.destination {
            [mac @ .., 0, 0] => Some(Mac(mac)),
            _ => None,
        }
    }
}

impl Flow {
    /// Whether the flow has settled down, and the packet would reach its queue pair. No routine
    /// packet can make this untrue.
    #[cold]
    #[inline(never)]
    fn is_open_to(&self, vetted: &Vetted<'_>) -> bool {
        let packet = &vetted.packet;
        let bth = packet.headers.bth;
        let is_calm = match bth.opcode.operation().is_response() {
            true => !self.missizes_responses,
            false => !self.conventions.watches_ack_req(bth) && self.stream.is_open_to(bth.opcode),
        };
        is_calm
            && self.stray.is_none()
            && self.requests + self.responses > 0
            && self.transport.is_some()
            && self.transport == bth.opcode.transport()
            && bth.dest_qpn.is_ordinary()
            && self.integrity.is_routine()
            && vetted
                .destination()
                .is_none_or(|mac| self.macs.is_routine(mac))
            && passes(&DELIVERY_CHECKS, packet, &self.delivery_facts(packet))
    }
}

impl Watch {
    /// Returns the sender. With `None`, [`Self::take_frame`] must take the frame.
    #[inline(never)]
    pub fn take_routine(&mut self, vetted: &Vetted<'_>, findings: &mut Findings) -> Option<EndId> {
        let place = &vetted.place;
        let id = found(self.tracker.flows.find_by(&vetted.flow))?;
        let flow = found(self.tracker.flows.get_for_routine(id))?;
        let (packet, is_response) = (&vetted.packet, vetted.request.is_none());
        if flow.precedents[usize::from(is_response)] != Some(vetted.precedent) {
            flow.is_open_to(vetted).then_some(())?;
            flow.precedents[usize::from(is_response)] = Some(vetted.precedent);
        }
        let (sender, habits) = (found(flow.end_id)?, vetted.habits);
        let is_routine = flow.slicing.is_routine(vetted.ip_len as usize)
            && !self.senders.remember_all()
            && (habits.is_empty() || flow.conventions.has_mentioned(habits, findings))
            && self.tracker.pauses.are_known_to(flow)
            && !self.cm.listens_to(sender, packet);
        usually(is_routine)?;
        let flow = found(match &vetted.request {
            Some(sent) => self.tracker.follow_routine_request(id, packet, sent, place),
            None => self
                .tracker
                .follow_routine_response(id, packet, place, findings),
        })?;

        flow.packets += 1;
        flow.integrity.count_good();
        flow.note_last(*place);
        if !habits.is_empty() {
            flow.conventions.mention_again(habits, *place, findings);
        }
        self.surroundings.note_sent(&flow.subject.path);
        self.packets.count(Icrc::Good);
        self.packets.readable += 1;
        Some(sender)
    }
}
