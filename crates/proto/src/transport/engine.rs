//! The engine's data path: packets in, packets out, and time.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::group::Group;
use super::qp::Qp;
use super::schedule::Schedule;
use super::{Counters, Event, Outbox, Outcome, Parts, Path, Settings, Verdict};
use crate::rules::{Check, Violation, framing};
use crate::wire::{Nak, Packet, Qpn, Syndrome};

/// A group of queue pairs, which one thread drives. Most devices have one; [`Engine::new_group`]
/// makes more.
#[derive(Debug, Default)]
pub struct Engine {
    pub(super) qps: FxHashMap<Qpn, Box<Qp>>,
    pub(super) multicast: FxHashMap<IpAddr, Vec<Qpn>>,
    pub(super) group: Group,
    pub(super) schedule: Schedule,
    /// Counted for the whole device.
    pub(super) queues_made: Arc<AtomicU32>,
}

impl Engine {
    /// How many packets a queue pair sends before the next has its turn.
    const BURST: u32 = 16;

    pub fn new(settings: Settings) -> Engine {
        Engine {
            group: Group {
                settings,
                ..Group::default()
            },
            ..Engine::default()
        }
    }

    /// Another group of the same device, for another thread. It has the same regions and windows,
    /// and [`Self::attach_cq`] gives it a completion queue of this one.
    ///
    /// The caller keeps QPNs distinct, gives each packet to the group that has its queue pair, and
    /// divides [`Settings::max_in_flight`] among the groups.
    pub fn new_group(&mut self, settings: Settings) -> Engine {
        let mut engine = Engine::new(settings);
        engine.group.keys = self.group.keys.share();
        engine.queues_made = self.queues_made.clone();
        engine
    }

    pub fn settings_mut(&mut self) -> &mut Settings {
        &mut self.group.settings
    }

    /// Gives the queue pairs that send to `peer` this [`Settings::window`], until `end`.
    pub fn widen_window(&mut self, peer: IpAddr, window: u32, end: Duration) {
        self.group.in_flight.widen(peer, (window, end));
    }

    pub fn counters(&self) -> &Counters {
        &self.group.counters
    }

    /// Takes one packet, from its BTH to its pad.
    #[inline]
    pub fn handle_packet(&mut self, now: Duration, path: &Path, bytes: &[u8]) -> Verdict {
        self.handle_parts(now, path, Parts::whole(bytes))
    }

    /// The same for one whose payload may lie apart.
    pub fn handle_parts(&mut self, now: Duration, path: &Path, parts: Parts<'_>) -> Verdict {
        let verdict = self.deliver(now, path, parts);
        if let Some(violation) = &verdict.violation {
            self.group.counters.count_violation(violation);
        }
        verdict
    }

    /// The ICRC is judged first, since no field of a corrupt packet means anything.
    #[inline(always)]
    fn deliver(&mut self, now: Duration, path: &Path, parts: Parts<'_>) -> Verdict {
        if let Check::Fail(violation) = framing::icrc_right(path.icrc) {
            return Verdict::dropped(violation);
        }
        let packet = match parts.parse() {
            Ok(packet) => packet,
            Err(malformed) => return Verdict::dropped(malformed.into()),
        };
        match (packet.headers.bth.dest_qpn, packet.headers.srq_number) {
            (qpn, Some(number)) => (self.deliver_xrc(now, path, (&parts.joined(), qpn, number)))
                .unwrap_or_else(Verdict::dropped),
            (Qpn::MULTICAST, None) => self.deliver_to_group(now, path, &packet),
            (qpn, None) => self.deliver_to(qpn, now, path, &packet),
        }
    }

    #[inline(never)]
    fn deliver_to_group(&mut self, now: Duration, path: &Path, packet: &Packet<'_>) -> Verdict {
        let mut verdict = Verdict::dropped(Violation::NotInGroup {
            group: path.destination,
        });
        let member =
            |engine: &Engine, index| engine.multicast.get(&path.destination)?.get(index).copied();
        let mut index = 0;
        while let Some(qpn) = member(self, index) {
            let own = self.deliver_to(qpn, now, path, packet);
            if verdict.outcome != Outcome::Executed {
                verdict = own;
            }
            index += 1;
        }
        verdict
    }

    #[inline(always)]
    pub(super) fn deliver_to(
        &mut self,
        qpn: Qpn,
        now: Duration,
        path: &Path,
        packet: &Packet<'_>,
    ) -> Verdict {
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return Verdict::dropped(Violation::QpnUnknown { qpn });
        };
        let verdict = qp.handle_packet(now, path, packet, &mut self.group);
        reschedule(&mut self.schedule, qp, now);
        verdict
    }

    /// A fault on demand: the request that is expected draws this NAK, and is not executed.
    pub fn refuse(&mut self, now: Duration, qpn: Qpn, syndrome: Syndrome) -> Option<Verdict> {
        let qp = self.qps.get_mut(&qpn)?;
        let reply = Some(qp.responder.send_nak(syndrome));
        let fatal = matches!(syndrome, Syndrome::Nak(nak) if nak != Nak::Sequence);
        if fatal {
            qp.fail(None, &mut self.group);
        }
        reschedule(&mut self.schedule, qp, now);
        Some(Verdict {
            outcome: Outcome::Naked,
            violation: None,
            reply,
            fatal,
        })
    }

    /// A fault on demand: a CNP goes to the queue pair's peer.
    pub fn force_cnp(&mut self, now: Duration, qpn: Qpn) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.force_cnp(now);
            reschedule(&mut self.schedule, qp, now);
        }
    }

    /// Whether [`Self::poll_transmit`] may have something.
    pub fn wants_to_transmit(&self) -> bool {
        let Group {
            in_flight,
            settings,
            ..
        } = &self.group;
        !self.schedule.ready.is_empty()
            || (in_flight.is_contended() && in_flight.can_admit(settings.in_flight_limit()))
    }

    /// Builds packets until the outbox is full or none is due. A long message or READ response
    /// is built only as it leaves.
    pub fn poll_transmit(&mut self, now: Duration, outbox: &mut dyn Outbox) {
        while outbox.has_room() {
            if self.group.in_flight.is_contended() {
                self.admit_waiting(now);
            }
            let Some(qp) = self
                .schedule
                .ready
                .pop_front()
                .and_then(|qpn| self.qps.get_mut(&qpn))
            else {
                return;
            };
            qp.entry.is_ready = false;
            let (mut sent, mut ran_dry) = (0, false);
            // A burst goes on to its AckReq. If many were cut short of it, a long stretch of the
            // link would draw no ACK, and that looks like a dead peer.
            while !ran_dry
                && (sent < Self::BURST || qp.requester.owes_ack_request())
                && outbox.has_room()
            {
                let most = (Self::BURST.checked_sub(sent + 1)).map_or(u32::MAX, |more| more + 1);
                let packets = qp.send_next(now, most, &mut self.group, outbox).packets();
                ran_dry = packets == 0 || !qp.may_send();
                sent += packets;
            }
            if ran_dry {
                schedule_wake(&mut self.schedule, qp, now);
                continue;
            }
            if qp.requester.owes_ack_request() {
                self.schedule.resume_first(qp.core.qpn, &mut qp.entry);
            }
            reschedule(&mut self.schedule, qp, now);
        }
    }

    /// Hands the room that has come free to the queue pairs that wait for it.
    fn admit_waiting(&mut self, now: Duration) {
        let limit = self.group.settings.in_flight_limit();
        while let Some(qp) =
            (self.group.in_flight.admit(limit)).and_then(|qpn| self.qps.get_mut(&qpn))
        {
            qp.admit(now, &mut self.group);
            reschedule(&mut self.schedule, qp, now);
        }
    }

    /// When [`Self::handle_timeout`] should next be called.
    pub fn poll_timeout(&self) -> Option<Duration> {
        self.schedule.next_wake()
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        while let Some(qp) = self
            .schedule
            .pop_due(now)
            .and_then(|qpn| self.qps.get_mut(&qpn))
        {
            qp.entry.wake = None;
            qp.handle_timeout(now, &mut self.group);
            reschedule(&mut self.schedule, qp, now);
        }
    }

    /// Events pile up until they are taken.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.group.events.pop_front()
    }
}

#[inline]
fn reschedule(schedule: &mut Schedule, qp: &mut Qp, now: Duration) {
    if qp.may_send() {
        schedule.mark_ready(qp.core.qpn, &mut qp.entry);
    }
    schedule_wake(schedule, qp, now);
}

#[inline]
fn schedule_wake(schedule: &mut Schedule, qp: &mut Qp, now: Duration) {
    if let Some(time) = qp.next_wake(now) {
        schedule.wake_by(time, qp.core.qpn, &mut qp.entry);
    }
}
