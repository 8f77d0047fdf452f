//! The short way for most packets: one that breaks no rule, in a flow where nothing is awaited.
//!
//! It applies the same checks as [`Watch::take_frame`], but raises no finding. At the first doubt
//! it leaves the packet to that. `tests/routine.rs` holds the two ways against each other.

use etherparse::{EtherType, Ethernet2HeaderSlice};
use softroce_proto::prefetch::prefetch;

use super::conventions::Habits;
use super::findings::Findings;
use super::flows::{Flow, FlowId, FlowKey};
use super::stream::{Seal, Sent};
use super::tracker::Tracker;
use super::watch::Watch;
use super::{EndId, Observation, Path, Place, Subject, dissected, macs};
use crate::rules::delivery::{self, DELIVERY_CHECKS};
use crate::rules::framing::{self, Arrival};
use crate::rules::passes;
use crate::wire::{Bth, Frame, Icrc, Mac, Opcode, Packet, Start, Udp, icrc};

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
    /// As it is captured, and its whole length. To parse it again costs less than to store its fields.
    transport: (&'a [u8], u32),
    /// `None` for a response.
    request: Option<Marks>,
}

/// What is remembered of a request, beside its transport headers.
#[derive(Clone, Copy, Debug)]
struct Marks {
    digest: Option<u32>,
    seal: Option<Seal>,
    ip_id: u16,
    vantage: u16,
}

/// What [`Flow::is_open_to`] reads of a packet. A flow keeps that of the newest one that passed,
/// until it changes in any other way than by a routine packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precedent {
    delivery: u64,
    /// The destination MAC, or ones if the MACs are not judged.
    destination: u64,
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
        // Each form has its own code, in which an address is a plain number, and in the first two
        // every offset is known.
        let link = Ethernet2HeaderSlice::from_slice(observation.bytes).ok()?;
        match link.ether_type() {
            EtherType::IPV4 => Vetted::put_as::<true>(room, observation, udp_port),
            EtherType::IPV6 => Vetted::put_as::<false>(room, observation, udp_port),
            _ if Vetted::put_as::<true>(room, observation, udp_port).is_some() => Some(()),
            _ => Vetted::put_as::<false>(room, observation, udp_port),
        }
    }

    #[inline(always)]
    fn put_as<const IPV4: bool>(
        room: &mut Option<Vetted<'a>>,
        observation: &Observation<'a>,
        udp_port: u16,
    ) -> Option<()> {
        let frame = &Frame::parse_roce(observation.bytes, IPV4, udp_port)?;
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
                u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
            }
            _ => u64::MAX,
        };
        // Sums of lengths need not saturate from here on.
        usually(usize::from(udp.len) >= Udp::LEN + Bth::LEN + icrc::LEN)?;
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
            transport: (roce.transport(), (roce.icrc_offset() - roce.offset) as u32),
            request: None,
        });
        if !packet.opcode().operation().is_response() {
            vetted.request = Some(Marks {
                digest: Sent::new(&packet, Sent::digested(&packet, true)).digest,
                seal: Seal::of(roce, observation.icrc_value),
                ip_id: ip.id,
                vantage: dissected::vantage(frame),
            });
        }
        Some(())
    }

    /// Asks for the headers, some frames before [`Watch::take_routine`] needs them.
    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(self.transport.0.as_ptr(), 1);
    }

    #[inline(always)]
    fn packet(&self) -> Packet<'a> {
        let (bytes, len) = self.transport;
        found(Packet::parse_prefix(bytes, len as usize).ok()).expect("it has been parsed before")
    }

    fn destination(&self) -> Option<Mac> {
        match self.precedent.destination.to_le_bytes() {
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
        let packet = &vetted.packet();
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
        let id = found(self.tracker.flows.find_again(&vetted.flow))?;
        let flow = found(self.tracker.flows.get_for_routine(id))?;
        let is_response = vetted.request.is_none();
        if flow.precedents[usize::from(is_response)] != Some(vetted.precedent) {
            flow.is_open_to(vetted).then_some(())?;
            flow.precedents[usize::from(is_response)] = Some(vetted.precedent);
        }
        let (sender, habits) = (found(flow.end_id)?, vetted.habits);
        let is_routine = flow.slicing.is_routine(vetted.ip_len as usize)
            && !self.senders.remember_all()
            && (habits.is_empty() || flow.conventions.has_mentioned(habits, findings))
            && self.tracker.pauses.are_known_to(flow);
        usually(is_routine)?;
        let flow = found(match &vetted.request {
            Some(marks) => {
                let opcode = Opcode(vetted.transport.0[0]);
                let is_talk = || self.cm.listens_to(sender, &vetted.packet());
                usually(opcode != Opcode::SEND_ONLY || !is_talk())?;
                let follow = Tracker::follower_of(opcode);
                follow(&mut self.tracker, id, vetted, marks)
            }
            None => (self.tracker).follow_routine_response(id, &vetted.packet(), place, findings),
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

impl Tracker {
    /// Code for one opcode is half as long, since most checks do not apply to it.
    #[inline(always)]
    fn follower_of(opcode: Opcode) -> Follower {
        macro_rules! frequent {
            ($($name:ident),*) => {
                match opcode {
                    $(Opcode::$name => Tracker::follow_vetted::<{ Opcode::$name.0 }>,)*
                    _ => Tracker::follow_vetted::<ANY_OPCODE>,
                }
            };
        }
        frequent!(
            WRITE_FIRST,
            WRITE_MIDDLE,
            WRITE_LAST,
            WRITE_ONLY,
            SEND_FIRST,
            SEND_MIDDLE,
            SEND_LAST,
            SEND_ONLY
        )
    }

    fn follow_vetted<const OPCODE: u8>(
        &mut self,
        id: FlowId,
        vetted: &Vetted<'_>,
        marks: &Marks,
    ) -> Option<&mut Flow> {
        assert!(OPCODE == ANY_OPCODE || vetted.transport.0[0] == OPCODE);
        let packet = &vetted.packet();
        let sent = Sent {
            digest: marks.digest,
            seal: marks.seal,
            ip_id: marks.ip_id,
            vantage: marks.vantage,
            frame: vetted.place.frame,
            ..Sent::new(packet, None)
        };
        self.follow_routine_request(id, packet, &sent, &vetted.place)
    }
}

const ANY_OPCODE: u8 = u8::MAX;

type Follower = for<'w> fn(&'w mut Tracker, FlowId, &Vetted<'_>, &Marks) -> Option<&'w mut Flow>;
