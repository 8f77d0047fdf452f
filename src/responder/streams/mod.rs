//! The receiver for streams: which frames came whole, and their delivery. See docs/streams.md.
//!
//! A frame is copied from its packets as they are executed, so no later WRITE can change it.

mod assembler;
mod delivery;
mod frame;
mod partial;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rustc_hash::FxHashMap;

pub use delivery::{Consumer, Delivery};

use crate::connect::spec::{Ring, StreamSpec};
use crate::diagnose::counted;
use crate::endpoint::Judged;
use crate::endpoint::events::{Events, Notice};
use crate::report::live::StreamTotals;
use crate::rules::Rule;
use crate::target::{Cursors, Origin, QpPlan, Target};
use crate::transport::Outcome;
use crate::wire::{Operation, Packet, Psn, Qpn, Transport};
use assembler::{Assembler, LATE, Outlet, Piece};
use frame::{Cause, Frame, Source, State};

const MAX_STREAMS: usize = 1 << 12;
/// So many frames that are not whole get a line each, and so many an entry in the summary's JSON.
const MAX_SAID: usize = 100;
const MAX_LISTED: usize = 10_000;

/// How often we ourselves have lost packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct OurLosses {
    in_ring: u64,
    injected: u64,
}

#[derive(Debug)]
struct Stream {
    assembler: Assembler,
    /// Changes when its queue pair is made anew.
    incarnation: u32,
    /// As they were at its last packet.
    losses: OurLosses,
    /// Nobody has asked for it, so it counts only once an immediate has shown that it has frames.
    is_guessed: bool,
}

/// Every stream that the responder follows.
#[derive(Debug, Default)]
pub struct Streams {
    /// Without it, a queue pair has what its handshake says. UC WRITEs are always followed.
    spec: Option<StreamSpec>,
    of_handshakes: FxHashMap<Qpn, StreamSpec>,
    delivery: Option<Delivery>,
    /// Holds the time of a signal, after which a consumer that does not read is given up.
    pub signalled: Arc<OnceLock<Instant>>,
    streams: FxHashMap<Source, Stream>,
    cursors: Cursors,
    losses: OurLosses,
    /// The bytes of all open frames.
    held: u64,
    ended: Vec<Frame>,
    totals: StreamTotals,
    has_warned: bool,
    has_said_failure: bool,
    has_said_outside: bool,
}

impl Streams {
    pub fn new(spec: Option<StreamSpec>, delivery: Option<Delivery>) -> Streams {
        Streams {
            spec,
            delivery,
            ..Streams::default()
        }
    }

    /// What a handshake says of the stream to this queue pair.
    pub(super) fn describe(&mut self, qpn: Qpn, spec: Option<StreamSpec>) {
        match spec {
            Some(spec) => self.of_handshakes.insert(qpn, spec),
            None => self.of_handshakes.remove(&qpn),
        };
    }

    /// What the options or a handshake say of that stream.
    pub(super) fn spec_of(&self, qpn: Qpn) -> Option<StreamSpec> {
        let usual = self.delivery.as_ref().map(|_| StreamSpec::MESSAGES);
        (self.spec.or_else(|| self.of_handshakes.get(&qpn).copied())).or(usual)
    }

    /// The frames that wait, as `--deliver` would write them. `None` unless they are kept for this.
    pub fn take_records(&self) -> Option<Vec<u8>> {
        let kept = self.delivery.as_ref().filter(|it| !it.has_consumer);
        kept.map(Delivery::take_records)
    }

    pub(super) fn note_loss(&mut self) {
        self.losses.in_ring += 1;
    }

    pub(super) fn note_injected_loss(&mut self) {
        self.losses.injected += 1;
    }

    #[inline]
    pub(super) fn assess(&mut self, judged: &Judged<'_>, target: &mut Target) {
        const UC_WRITES: std::ops::RangeInclusive<u8> = 0x26..=0x2b;
        let is_asked_for =
            self.spec.is_some() || self.delivery.is_some() || !self.of_handshakes.is_empty();
        if is_asked_for
            || judged
                .bytes
                .first()
                .is_some_and(|it| UC_WRITES.contains(it))
        {
            self.take(judged, target);
        }
    }

    fn take(&mut self, judged: &Judged<'_>, target: &mut Target) -> Option<()> {
        let (packet, verdict) = (judged.packet()?, judged.judgement.verdict);
        let (headers, opcode) = (&packet.headers, packet.opcode());
        let source = Source {
            qpn: headers.bth.dest_qpn,
            address: judged.source,
            sender_qpn: headers.deth.map(|deth| deth.source_qpn),
        };
        let (plan, incarnation) = target
            .plan(source.qpn)
            .zip(target.incarnation(source.qpn))?;
        let (transport, is_refused) = (plan.spec.transport, verdict.outcome != Outcome::Executed);
        let is_from_peer = !transport.is_connected() || plan.spec.peer == Some(source.address);
        // RC sends again what was not executed, unless the queue pair has failed.
        if is_refused && transport.is_reliable() && !verdict.fatal
            || opcode.transport() != Some(transport)
            || !is_from_peer
        {
            return None;
        }
        if !matches!(opcode.operation(), Operation::Send | Operation::Write) {
            let stream = self.streams.get_mut(&source)?;
            (stream.assembler.next_psn).take_if(|_| !opcode.operation().is_response());
            return None;
        }
        if (self.streams.get(&source)).is_none_or(|it| it.incarnation != incarnation) {
            let stream = self.begin(source, incarnation, &packet, plan)?;
            self.make_room(source, target);
            self.streams.insert(source, stream);
        }
        let stream = self.streams.get_mut(&source)?;
        if let Some(ring) = stream.assembler.ring().filter(|it| it.va.is_none()) {
            let region = headers.reth.and_then(|reth| target.region(reth.rkey));
            let known = region.map(|it| &it.plan).filter(|it| it.len_known);
            ring.va = (known.map(|it| it.spec.va)).or(headers.reth.map(|it| it.va));
        }
        let holds_frames = (target.endpoint.faults.as_ref()).is_some_and(|it| it.holds_frames());
        let gap_cause = match std::mem::replace(&mut stream.losses, self.losses) {
            before if before.in_ring != self.losses.in_ring => Cause::OurRing,
            before if before != self.losses || holds_frames || judged.mark.is_some() => {
                Cause::Injected
            }
            _ => Cause::NotReceived,
        };
        let payload = packet.payload;
        let stored = (!is_refused).then(|| self.cursors.advance(headers, payload.len() as u32));
        let metadata_len = (headers.immediate).map_or(0, |_| stream.assembler.metadata_len());
        let (data, metadata) = payload.split_at(payload.len().saturating_sub(metadata_len));
        let piece = Piece {
            psn: packet.psn(),
            position: opcode.position(),
            va: stored.flatten().and_then(|it| Some(it.place?.va)),
            message_len: headers.reth.map(|reth| reth.len.into()),
            data,
            metadata,
            immediate: headers.immediate,
            is_refused,
            gap_cause,
        };
        self.run(source, &mut target.endpoint.events, |assembler, out| {
            assembler.take(&piece, out);
            if verdict.fatal {
                assembler.stop(out);
            }
        });
        let assembler = &mut self.streams.get_mut(&source)?.assembler;
        if assembler.packets_outside > 0 && !std::mem::replace(&mut self.has_said_outside, true) {
            let message = outside_ring(source, piece.va, *assembler.ring()?);
            (target.endpoint.events).notice(Notice::broken(Rule::StreamOutsideRing, message));
        }
        Some(())
    }

    fn begin(
        &self,
        source: Source,
        incarnation: u32,
        first: &Packet<'_>,
        plan: &QpPlan,
    ) -> Option<Stream> {
        let given = self.spec_of(source.qpn);
        let is_of_hardware = matches!(plan.origin, Origin::Declared | Origin::Adopted);
        let is_uc_write =
            first.opcode().operation() == Operation::Write && plan.spec.transport == Transport::Uc;
        let spec = given.or((is_of_hardware && is_uc_write).then_some(StreamSpec::FRAMES))?;
        // UC takes any first PSN, so only one that is a little ahead shows a loss.
        let is_agreed = plan.origin != Origin::Adopted
            && plan.spec.transport.is_connected()
            && (plan.has_first_psn() || self.losses != OurLosses::default());
        let is_near = |psn: &Psn| is_agreed && first.psn().since(*psn) <= LATE;
        let first_psn = Some(plan.spec.psn).filter(|_| !plan.spec.transport.is_reliable());
        let first_psn = first_psn.filter(is_near);
        // With no address and no PSN to count from, nothing says where this packet belongs.
        let lacks_va = spec.ring.is_some_and(|it| it.va.is_none()) && first.headers.reth.is_none();
        (!lacks_va || first_psn.is_some()).then(|| Stream {
            assembler: Assembler::new(source, spec, first_psn),
            incarnation,
            losses: OurLosses::default(),
            is_guessed: given.is_none(),
        })
    }

    /// Ends an earlier stream of this source, and those that are over if there are too many.
    fn make_room(&mut self, source: Source, target: &mut Target) {
        let mut over = vec![source];
        if self.streams.len() >= MAX_STREAMS {
            let mut all = Vec::from_iter(self.streams.keys().copied());
            all.sort_by_key(|it| (target.has_qp(it.qpn), *it));
            over.extend(&all[..MAX_STREAMS / 4]);
        }
        (over.into_iter()).for_each(|source| self.end(source, &mut target.endpoint.events));
    }

    fn end(&mut self, source: Source, events: &mut Events) {
        self.run(source, events, Assembler::stop);
        let Some(Stream {
            assembler,
            is_guessed,
            ..
        }) = self.streams.remove(&source)
        else {
            return;
        };
        if !is_guessed || assembler.has_immediates == Some(true) {
            self.totals.packets_lost += assembler.packets_lost;
            self.totals.packets_late += assembler.packets_late;
            self.totals.packets_outside += assembler.packets_outside;
        }
    }

    /// Lets a stream's assembler work, and passes on the frames that end.
    fn run(
        &mut self,
        source: Source,
        events: &mut Events,
        work: impl FnOnce(&mut Assembler, &mut Outlet<'_>),
    ) -> Option<()> {
        let stream = self.streams.get_mut(&source)?;
        let of_others = self.held - stream.assembler.held();
        let mut out = Outlet {
            time: events.now(),
            room: (self.delivery.as_ref()).map(|it| it.capacity.saturating_sub(of_others)),
            frames: &mut self.ended,
        };
        work(&mut stream.assembler, &mut out);
        self.held = of_others + stream.assembler.held();
        if stream.is_guessed && stream.assembler.has_immediates != Some(true) {
            self.ended.clear();
        }
        if !self.ended.is_empty() {
            let mut ended = std::mem::take(&mut self.ended);
            ended
                .drain(..)
                .for_each(|frame| self.pass_on(frame, events));
            self.ended = ended;
        }
        Some(())
    }

    fn pass_on(&mut self, frame: Frame, events: &mut Events) {
        let totals = &mut self.totals;
        *match frame.state {
            State::Whole => &mut totals.whole,
            State::Damaged => &mut totals.damaged,
            State::Lost => &mut totals.lost,
            State::Partial => &mut totals.partial,
        } += frame.count;
        if frame.state != State::Whole {
            self.report(&frame, events);
        }
        let Some(delivery) = &self.delivery else {
            return;
        };
        let (number, is_kept) = (frame.number, frame.data.is_some());
        if !delivery.push(frame)
            && !self.report_failure(events)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let why = match is_kept {
                true => "frames are not taken as fast as they come",
                false => "it is longer than --deliver-buffer",
            };
            let message = format!("frame {number} is the first that is not delivered: {why}");
            events.notice(Notice::broken(Rule::StreamUndelivered, message));
        }
    }

    /// Says whether the consumer has failed.
    fn report_failure(&mut self, events: &mut Events) -> bool {
        if !self.has_said_failure
            && let Some(failure) = self.delivery.as_ref().and_then(Delivery::failure)
        {
            let fix = "Deliver to a disk that has room, or to a reader that stays to the end.";
            events.notice(Notice::broken(Rule::StreamUndelivered, failure).with_fix(fix));
            self.has_said_failure = true;
        }
        self.has_said_failure
    }

    fn report(&mut self, frame: &Frame, events: &mut Events) {
        let totals = &mut self.totals;
        totals.by_our_loss += frame.count * u64::from(frame.cause.is_some_and(Cause::is_ours));
        // A refused packet has an error of its own.
        let is_error = matches!(frame.cause, Some(Cause::NotReceived | Cause::NotSent));
        let is_first_error = is_error && !std::mem::replace(&mut totals.has_error, true);
        if totals.incomplete.len() < MAX_SAID || is_first_error {
            events.notice(match is_error {
                true => Notice::broken(Rule::StreamIncomplete, frame.to_string()),
                false => Notice::note(frame.to_string()),
            });
        } else if totals.incomplete.len() == MAX_SAID {
            let message = "further frames that are not whole are only counted here";
            events.notice(Notice::note(message));
        }
        if totals.incomplete.len() < MAX_LISTED {
            totals.incomplete.push(frame.describe());
        }
    }

    /// Ends every stream, and waits for the consumer. `None` if there was no stream to speak of.
    pub(super) fn finish(&mut self, events: &mut Events) -> Option<StreamTotals> {
        let mut sources = Vec::from_iter(self.streams.keys().copied());
        sources.sort();
        (sources.into_iter()).for_each(|source| self.end(source, events));
        let mut totals = std::mem::take(&mut self.totals);
        if totals.partial > 0
            && totals.whole + totals.damaged == 0
            && self.spec == Some(StreamSpec::FRAMES)
        {
            let fix = "Give the frames' length with size=, or use --stream messages.";
            events.notice(Notice::warning("no immediate came to end a frame").with_fix(fix));
        }
        if let Some(delivery) = &self.delivery {
            totals.undelivered = delivery.finish(|| self.signalled.get().copied());
            totals.output_failed = self.report_failure(events);
            if !totals.output_failed && totals.undelivered > 0 && !self.has_warned {
                let message = format!("{} were never taken", counted(totals.undelivered, "frame"));
                events.notice(Notice::broken(Rule::StreamUndelivered, message));
            }
        }
        let has_frames = totals.whole + totals.damaged + totals.lost + totals.partial > 0;
        let is_awaited = self.spec.is_some()
            || self.delivery.as_ref().is_some_and(|it| it.has_consumer)
            || !self.of_handshakes.is_empty()
            || totals.packets_outside > 0;
        if is_awaited && !has_frames {
            events.notice(Notice::warning("the stream got no frame"));
        }
        (has_frames || is_awaited).then_some(totals)
    }
}

fn outside_ring(source: Source, va: Option<u64>, ring: Ring) -> String {
    let Source { qpn, address, .. } = source;
    let what = va.map_or("a SEND".to_owned(), |va| format!("a WRITE to {va:#x}"));
    let slots = ring
        .slots
        .map_or("slots".to_owned(), |it| counted(it, "slot"));
    let start = ring.va.map_or(String::new(), |va| format!(" from {va:#x}"));
    format!(
        "the stream from {address} to QP {qpn}: {what} is outside the ring ({slots} of {} bytes{start}), and so in no frame; further such packets are only counted",
        ring.size
    )
}
