//! One RoCEv2 endpoint: everything between a link and the verbs.
//!
//! An [`Endpoint`] holds the engine, the connection manager, the way to each peer, the faults on
//! demand and the event stream. Whoever owns it is an [`Application`], and drives it in this order:
//!
//! 1. [`Application::handle_frame`] or [`Application::handle_packet`] for all that has arrived;
//! 2. [`Application::handle_timeout`], at [`Endpoint::poll_timeout`] at the latest;
//! 3. [`Endpoint::poll_event`] until it has no more, since an event may make a packet due;
//! 4. [`Application::poll_transmit`], and then [`Endpoint::flush`] to take the frames.
//!
//! A time is a duration since any fixed moment.

mod application;
mod batch;
mod bus;
pub mod events;
pub mod faults;
pub mod framer;
pub mod management;
mod neighbours;
mod network;
mod notice;
pub mod setup;
pub mod stack;
mod tally;
#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

pub use application::{Application, Judged, Judgement, Traffic};
pub use batch::Batch;
pub use bus::LowerHeaders;
use events::{Events, Seen};
use faults::{Faults, Mark};
use framer::Hop;
use management::{Management, destination_qpn};
pub use neighbours::Unreachable;
pub use network::{Medium, Network, PacketOutbox};
pub use tally::{Rate, Tally};

use crate::connect::cm;
use crate::pace::Pace;
use crate::prefetch::Upcoming;
use crate::transport::{Engine, Settings};
use crate::wire::{Content, Frame, PAUSE_ETHERTYPE, Start, Syndrome};

/// A frame as it was on the wire, VLAN tags included.
#[derive(Clone, Copy, Debug)]
pub struct Received<'a> {
    pub frame: &'a [u8],
    /// The length on the wire, if `frame` is only the start of it.
    pub cut_from: Option<usize>,
    pub time: SystemTime,
    /// The UDP or TCP checksum was left to an offload, so the field says nothing of the sender.
    pub checksum_offloaded: bool,
    /// How many frames we ourselves lost between the previous frame and this one.
    pub lost_before: u64,
    pub upcoming: Option<Upcoming>,
}

impl<'a> Received<'a> {
    pub fn whole(frame: &'a [u8], time: SystemTime) -> Self {
        Self {
            frame,
            cut_from: None,
            time,
            checksum_offloaded: false,
            lost_before: 0,
            upcoming: None,
        }
    }
}

/// The protocol of one device, with no I/O.
#[derive(Debug)]
pub struct Endpoint {
    pub engine: Engine,
    /// Queue pair 1. It rejects every connection until it is told to listen.
    pub management: Management,
    pub network: Network,
    /// Without any, the data path pays nothing for them.
    pub faults: Option<Box<Faults>>,
    /// The next request is refused with this, as a recording says that it was.
    pub refuse_next: Option<Syndrome>,
    pub events: Events,
    pub tally: Tally,
}

impl Endpoint {
    /// `udp_port` is that of RoCE, in both directions.
    pub fn new(settings: Settings, cm: cm::Config, udp_port: u16) -> Endpoint {
        Endpoint {
            engine: Engine::new(settings),
            management: Management::new(cm),
            network: Network::new(udp_port),
            faults: None,
            refuse_next: None,
            events: Events::default(),
            tally: Tally::default(),
        }
    }

    /// In simulator time: the timeouts that we choose follow the bus.
    pub fn set_pace(&mut self, pace: Pace) {
        self.network.set_pace(pace);
        self.management.manager.pace = pace;
    }

    /// As it was last set.
    pub fn pace(&self) -> Pace {
        self.network.pace()
    }

    /// The connection manager's next event, which has been applied to its queue pair already.
    pub fn poll_event(&mut self, now: Duration) -> Option<cm::Event> {
        self.management.poll_event(&mut self.engine, now)
    }

    /// When [`Application::handle_timeout`] is next due.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let times = [
            self.management.poll_timeout(&self.engine),
            self.faults
                .as_ref()
                .and_then(|faults| faults.poll_timeout()),
            self.network.poll_timeout(),
        ];
        times.into_iter().flatten().min()
    }

    /// Whether [`Application::poll_transmit`] would build a packet.
    pub fn wants_to_transmit(&self) -> bool {
        self.engine.wants_to_transmit() || self.management.manager.wants_to_transmit()
    }

    /// Whether frames are built and wait for the link.
    pub fn has_frames(&self) -> bool {
        !self.network.framer.frames.is_empty()
            || (self.faults.as_ref()).is_some_and(|faults| !faults.ready.is_empty())
    }

    /// Whether nothing waits to leave, or to come back to us.
    pub fn is_drained(&self) -> bool {
        !self.wants_to_transmit()
            && !self.has_frames()
            && !self.network.holds_packets()
            && !(self.faults.as_ref()).is_some_and(|faults| faults.holds_frames())
    }

    /// Lends the frames that are built to `send`, which removes those that it sends or gives up,
    /// and calls back for each that it sends.
    pub fn flush<T>(
        &mut self,
        now: Duration,
        send: impl FnOnce(&mut Batch, &mut dyn FnMut(&[u8])) -> T,
    ) -> T {
        self.events.set_time(now);
        if let Some(faults) = &mut self.faults {
            // These were reported as they passed the faults.
            return send(&mut faults.ready, &mut |_| ());
        }
        let mut frames = std::mem::take(&mut self.network.framer.frames);
        let outcome = send(&mut frames, &mut |frame| self.note_sent(frame, None));
        self.network.framer.frames = frames;
        outcome
    }

    #[inline]
    fn note_sent(&mut self, bytes: &[u8], mark: Option<Mark>) {
        let network = &self.network;
        let mut is_reported = self.events.is_on();
        let mut is_counted = !mark.is_some_and(Mark::is_lost);
        if network.stack().is_some() || is_reported && network.slot.is_some() {
            let frame = Frame::parse(bytes, Start::Ethernet, network.udp_port());
            let qpn = frame
                .roce()
                .and_then(|roce| destination_qpn(roce.transport()));
            // One from us to us is reported as it arrives.
            let comes_back = frame.ip.zip(qpn).is_some_and(|(ip, qpn)| {
                network.slot == Some(qpn.slot()) && network.is_own(ip.destination) && is_counted
            }) && !network.is_responder;
            is_counted &= qpn.is_some();
            is_reported &= !comes_back && (qpn.is_some() || !network.is_responder);
        }
        self.tally.sent += u64::from(is_counted);
        self.tally.sent_bytes += u64::from(is_counted) * bytes.len() as u64;
        if is_reported {
            self.events.sent(bytes, mark);
        }
    }

    /// Takes a frame that is not RoCE for us. Says whether it was for our own IP stack.
    fn take_other(&mut self, now: Duration, frame: &Frame<'_>, received: &Received<'_>) -> bool {
        let Some(ethernet) = frame.ethernet else {
            return false;
        };
        let is_pause = ethernet.ether_type == PAUSE_ETHERTYPE;
        self.tally.pause_frames += u64::from(is_pause);
        let is_for_stack = self.network.give_to_stack(now, frame, received);
        let is_to_us = Some(ethernet.destination) == self.network.identity.mac;
        // A responder that must send first has no other way to know the client's MAC and VLAN.
        if let (Content::Tcp(tcp), Some(ip)) = (frame.content, frame.ip)
            && (is_to_us && tcp.syn && !tcp.ack)
        {
            self.network.learn(now, ip.source, Hop::back(&ethernet));
        }
        // A datagram may have been meant for the RoCE port.
        let is_misdirected = is_to_us && matches!(frame.content, Content::Udp(_));
        if is_pause || is_misdirected || is_for_stack && !self.network.is_responder {
            self.events.received(received, Seen::Other, None);
        }
        is_for_stack
    }
}
