//! The data path, written once, and the places where an application has a say in it.

use std::net::IpAddr;
use std::time::Duration;

use super::events::{Seen, wall_time};
use super::faults::Mark;
use super::framer::{self, Framer, Hop};
use super::{Endpoint, PacketOutbox, Received};
use crate::connect::cm::Refusal;
use crate::connect::spec::Direction;
use crate::prefetch::Upcoming;
use crate::rules::Violation;
use crate::rules::framing::Arrival;
use crate::transport::{Outcome, Parts, Path, Verdict};
use crate::wire::{Frame, Icrc, Packet, Roce, Start};

/// A verdict, and whether the sender is to blame for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub verdict: Verdict,
    /// The packet is out of sequence because frames were lost on our side.
    pub our_loss: bool,
    /// It came of a fault that we injected.
    pub is_ours: bool,
}

impl From<Verdict> for Judgement {
    fn from(verdict: Verdict) -> Judgement {
        Judgement {
            verdict,
            our_loss: false,
            is_ours: false,
        }
    }
}

/// A packet and what became of it.
#[derive(Clone, Copy, Debug)]
pub struct Judged<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// From the BTH to the pad, but see [`Application::READS_PAYLOADS`].
    pub bytes: &'a [u8],
    /// Its frame and its ICRC were right, so its headers can be believed.
    pub is_sound: bool,
    pub judgement: Judgement,
    /// Why a CM message moved nothing forward.
    pub refusal: Option<Refusal>,
    /// What a fault of ours did to it.
    pub mark: Option<Mark>,
}

impl<'a> Judged<'a> {
    /// `None` unless it is sound and well formed.
    pub fn packet(&self) -> Option<Packet<'a>> {
        Packet::parse(self.bytes).ok().filter(|_| self.is_sound)
    }
}

/// What passes the faults, for an application that judges how the peer recovers from them.
#[derive(Clone, Copy, Debug)]
pub enum Traffic<'a> {
    /// A sound packet, before any fault.
    Arrived(&'a Packet<'a>),
    /// A fault has dropped or corrupted it.
    Struck(Mark),
    /// All that had arrived is judged and answered.
    Settled,
    /// One of ours to this address, after the faults.
    Leaving(IpAddr, &'a Packet<'a>, Option<Mark>),
}

/// The owner of an [`Endpoint`]. The first methods are its say in the data path, and the last four
/// are the data path.
pub trait Application: Sized {
    /// If not, its say may be given a packet without its payload, which saves a copy.
    const READS_PAYLOADS: bool = true;

    /// The same one at every call.
    fn endpoint(&mut self) -> &mut Endpoint;

    /// Whether RoCE from this address is judged at all.
    fn admits(&mut self, _source: IpAddr) -> bool {
        true
    }

    /// Comes before the engine sees a packet. An error is the packet's verdict.
    fn prepare(&mut self, _now: Duration, _path: &Path, _bytes: &[u8]) -> Result<(), Violation> {
        Ok(())
    }

    /// Comes before the packet is counted and reported, and may say who is to blame.
    fn assess(&mut self, _now: Duration, _judged: &mut Judged<'_>) {}

    /// Comes after that.
    fn react(&mut self, _now: Duration, _judged: &Judged<'_>) {}

    /// Frames were lost on our side just before the next one.
    fn note_loss(&mut self) {}

    /// A frame that is not RoCE for us.
    fn note_other(&mut self, _frame: &Frame<'_>, _is_for_own_stack: bool) {}

    /// Called only if the endpoint has faults.
    fn watch(&mut self, _now: Duration, _traffic: Traffic<'_>) {}

    /// Takes any Ethernet frame.
    #[inline]
    fn handle_frame(&mut self, now: Duration, received: &Received<'_>) {
        if received.lost_before > 0 {
            self.lost_frames(received.lost_before);
        }
        take_frame(self, now, received, false);
    }

    /// Takes a packet off a link that has no frames.
    fn handle_packet(&mut self, now: Duration, path: &Path, parts: Parts<'_>) {
        let endpoint = self.endpoint();
        if endpoint.faults.is_some() || endpoint.events.is_on() {
            // Faults and recordings work on frames.
            let frame = endpoint.network.frame_of(path, &parts.joined());
            endpoint.events.set_time(now);
            let received = Received::whole(&frame, wall_time(endpoint.events.now()));
            self.handle_frame(now, &received);
        } else if self.admits(path.source) {
            match Self::READS_PAYLOADS {
                true => self.judge_packet(now, path, Parts::whole(&parts.joined())),
                false => self.judge_packet(now, path, parts),
            };
        }
    }

    /// Runs the timers that have ended, and takes the frames that we sent to ourselves.
    /// Returns how many those were.
    fn handle_timeout(&mut self, now: Duration) -> usize {
        let endpoint = self.endpoint();
        endpoint.events.set_time(now);
        let (looped, time) = (endpoint.network.take_looped(), endpoint.events.now());
        let count = looped.len();
        for frame in looped.iter() {
            take_frame(self, now, &Received::whole(frame, wall_time(time)), true);
        }
        let endpoint = self.endpoint();
        endpoint.network.recycle_looped(looped);
        endpoint.network.handle_timeout(now);
        (endpoint.management).handle_timeout(&mut endpoint.engine, now);
        if let Some(faults) = &mut endpoint.faults {
            faults.release_arrivals(now);
            take_past_faults(self, now, &Received::whole(&[], wall_time(time)));
        }
        count
    }

    /// Builds the packets that are due: straight into `direct` where that reaches the peer, and
    /// otherwise as frames for [`Endpoint::flush`].
    #[inline]
    fn poll_transmit(&mut self, now: Duration, direct: Option<&mut dyn PacketOutbox>) {
        let endpoint = self.endpoint();
        if endpoint.faults.is_some() {
            return transmit_through_faults(self, now);
        }
        endpoint.build(now, direct.filter(|_| !endpoint.events.is_on()));
    }

    /// So many frames arrived and found no room.
    fn lost_frames(&mut self, count: u64) {
        let endpoint = self.endpoint();
        endpoint.tally.lost += count;
        endpoint.events.lost(count);
        self.note_loss();
    }

    /// Judges a RoCE frame that is known to be for us, and is past the faults.
    #[inline]
    fn judge_frame(
        &mut self,
        now: Duration,
        (frame, roce): (&Frame<'_>, &Roce<'_>),
        received: &Received<'_>,
        mark: Option<Mark>,
    ) -> Judgement {
        let arrival = Arrival {
            own_mac: self.endpoint().network.identity.mac,
            wire_len: received.cut_from.unwrap_or(frame.bytes.len()),
        };
        let mut judged = match framer::unwrap(frame, roce, &arrival) {
            Ok((path, bytes)) => {
                received.upcoming.into_iter().for_each(Upcoming::fetch);
                execute(self, now, &path, Parts::whole(bytes), mark)
            }
            Err(violation) => {
                let unknown = IpAddr::from([0; 4]);
                Judged {
                    source: roce.ip.map_or(unknown, |ip| ip.source),
                    destination: roce.ip.map_or(unknown, |ip| ip.destination),
                    bytes: roce.transport(),
                    is_sound: false,
                    judgement: Verdict::dropped(violation).into(),
                    refusal: None,
                    mark,
                }
            }
        };
        if let Some(ethernet) = &frame.ethernet
            && judged.judgement.verdict.outcome != Outcome::Dropped
        {
            (self.endpoint().network).learn(now, judged.source, Hop::back(ethernet));
        }
        let is_first_of_kind = count(self, now, &mut judged, arrival.wire_len);
        // A frame of ours to a group is reported as it leaves.
        let endpoint = self.endpoint();
        let is_copy = judged.destination.is_multicast()
            && endpoint.network.slot.is_none()
            && endpoint.network.is_own(judged.source);
        if endpoint.events.is_on() && !is_copy {
            (endpoint.events).judged(received, roce.icrc_on_wire(), &judged, is_first_of_kind);
        }
        self.react(now, &judged);
        judged.judgement
    }

    /// The same for a packet without a frame, which no event reports.
    fn judge_packet(&mut self, now: Duration, path: &Path, parts: Parts<'_>) -> Judgement {
        let mut judged = execute(self, now, path, parts, None);
        count(self, now, &mut judged, parts.packet_len());
        self.react(now, &judged);
        judged.judgement
    }
}

impl Application for Endpoint {
    fn endpoint(&mut self) -> &mut Endpoint {
        self
    }
}

#[inline]
fn take_frame(app: &mut impl Application, now: Duration, received: &Received<'_>, is_looped: bool) {
    let endpoint = app.endpoint();
    endpoint.events.set_time(now);
    let frame = Frame::parse(received.frame, Start::Ethernet, endpoint.network.udp_port());
    let roce = (frame.roce()).filter(|_| endpoint.network.is_for_us(&frame, is_looped));
    let Some((roce, ip)) = roce.zip(frame.ip.as_ref()) else {
        let is_for_own_stack = endpoint.take_other(now, &frame, received);
        return app.note_other(&frame, is_for_own_stack);
    };
    if !app.admits(ip.source) {
        return;
    }
    if app.endpoint().faults.is_none() {
        app.judge_frame(now, (&frame, roce), received, None);
        return;
    }
    if let Some(packet) = roce.packet().ok().filter(|_| is_sound(roce.icrc())) {
        app.watch(now, Traffic::Arrived(&packet));
    }
    if let Some(faults) = &mut app.endpoint().faults {
        faults.pass_arrival(now, received.frame);
    }
    take_past_faults(app, now, received);
}

fn is_sound(icrc: Icrc) -> bool {
    !matches!(icrc, Icrc::Bad { .. })
}

/// Each is answered before the next is taken, so that only a fault or a profile joins ACKs.
fn take_past_faults(app: &mut impl Application, now: Duration, latest: &Received<'_>) {
    let endpoint = app.endpoint();
    let udp_port = endpoint.network.udp_port();
    let Some(arrived) = endpoint
        .faults
        .as_mut()
        .map(|faults| faults.lend(Direction::In))
    else {
        return;
    };
    for (bytes, mark) in arrived.iter() {
        let received = match bytes == latest.frame {
            true => *latest,
            false => Received::whole(bytes, latest.time),
        };
        if let Some(mark @ (Mark::Drop | Mark::Corrupt)) = mark {
            app.watch(now, Traffic::Struck(mark));
        }
        let frame = Frame::parse(bytes, Start::Ethernet, udp_port);
        match frame.roce().filter(|_| !mark.is_some_and(Mark::is_lost)) {
            Some(roce) => drop(app.judge_frame(now, (&frame, roce), &received, mark)),
            None => (app.endpoint().events).received(&received, Seen::Withheld, mark),
        }
        // An event of the connection manager has to be acted on first.
        if !app.endpoint().management.manager.has_events() {
            transmit_through_faults(app, now);
        }
    }
    if let Some(faults) = &mut app.endpoint().faults {
        faults.give_back(Direction::In, arrived);
    }
    app.watch(now, Traffic::Settled);
}

fn transmit_through_faults(app: &mut impl Application, now: Duration) {
    let endpoint = app.endpoint();
    endpoint.events.set_time(now);
    if (endpoint.faults.as_ref()).is_some_and(|faults| faults.ready.len() < Framer::BATCH) {
        endpoint.build(now, None);
    }
    let udp_port = endpoint.network.udp_port();
    let Some(faults) = &mut endpoint.faults else {
        return;
    };
    faults.pass_departures(now, &mut endpoint.network.framer.frames);
    let leaving = faults.lend(Direction::Out);
    for (bytes, mark) in leaving.iter() {
        let frame = Frame::parse(bytes, Start::Ethernet, udp_port);
        if let Some((packet, ip)) = (frame.roce().and_then(|roce| roce.packet().ok())).zip(frame.ip)
        {
            app.watch(now, Traffic::Leaving(ip.destination, &packet, mark));
        }
        app.endpoint().note_sent(bytes, mark);
    }
    if let Some(faults) = &mut app.endpoint().faults {
        faults.give_back(Direction::Out, leaving);
    }
}

#[inline(always)]
fn execute<'a>(
    app: &mut impl Application,
    now: Duration,
    path: &Path,
    parts: Parts<'a>,
    mut mark: Option<Mark>,
) -> Judged<'a> {
    let bytes = parts.head;
    let prepared = app.prepare(now, path, bytes);
    let endpoint = app.endpoint();
    let (verdict, refusal) = match prepared {
        Err(violation) => (Verdict::dropped(violation), None),
        Ok(()) => match endpoint.force(now, path, bytes, &mut mark) {
            Some(verdict) => (verdict, None),
            None => (endpoint.management).handle_packet(&mut endpoint.engine, now, path, parts),
        },
    };
    Judged {
        source: path.source,
        destination: path.destination,
        bytes,
        is_sound: is_sound(path.icrc),
        judgement: verdict.into(),
        refusal,
        mark,
    }
}

/// Says whether this is the first packet to break its rule.
#[inline(always)]
fn count(app: &mut impl Application, now: Duration, judged: &mut Judged<'_>, len: usize) -> bool {
    app.assess(now, judged);
    judged.judgement.is_ours = judged.mark.is_some();
    let endpoint = app.endpoint();
    if let Some(faults) = &mut endpoint.faults {
        faults.note_judged(judged);
    }
    endpoint.tally.count_packet(now, &judged.judgement, len)
}

impl Endpoint {
    #[inline]
    fn build(&mut self, now: Duration, direct: Option<&mut dyn PacketOutbox>) {
        let mut outlet = self.network.outlet(now, direct);
        (self.management).poll_transmit(&mut self.engine, now, &mut outlet);
        self.tally.sent += outlet.sent_directly;
        self.tally.sent_bytes += outlet.bytes_sent_directly;
    }
}
