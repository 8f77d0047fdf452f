//! An application on a link: the moves between its endpoint and its port, written once.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::Port;
use crate::endpoint::{Application, PacketOutbox};
use crate::link;

/// How soon a link that had no room is tried again.
const BUSY_LINK_PAUSE: Duration = Duration::from_micros(100);

/// What a [`Runtime`](crate::Runtime) drives. It implements the first methods with the last three.
pub trait Node: Application + Send + 'static {
    /// How long after the last frame the link may be watched without sleeping.
    const SPIN: Duration = Duration::from_micros(50);

    /// The same one at every call.
    fn port(&mut self) -> &mut Port;

    /// Takes what has arrived, runs the timers and sends what is due. If the caller `will_spin`,
    /// the next turn comes at once. Says whether anything arrived.
    fn turn(&mut self, will_spin: bool) -> bool;

    /// Acts on the endpoint's events, and sends what is due or as much as is fair.
    fn transmit(&mut self);

    /// When the next turn is due, if nothing arrives.
    fn next_wake(&mut self) -> Option<Duration>;

    /// Whether something has happened, since the last call, that a caller may be waiting for.
    fn take_news(&mut self) -> bool;

    /// The link woke us and had no frame, so it may have changed.
    fn take_link_events(&mut self);

    /// The link had nothing more at `now`, and the runtime is about to sleep.
    fn note_idle(&mut self, _now: Duration) {}

    /// Another descriptor that wakes the node.
    fn second_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Gives the endpoint up to `budget` frames or packets, each followed by `after`.
    /// Returns how many there were.
    #[inline]
    fn receive(&mut self, now: Duration, budget: usize, mut after: impl FnMut(&mut Self)) -> usize {
        let (link, time) = (Arc::clone(&self.port().link), self.port().wall_time(now));
        let mut link = link.lock();
        link.set_time(time);
        let packets = link.packets().map_or(0, |packets| {
            packets.receive_packets(budget, &mut |path, packet| {
                self.handle_packet(now, path, packet);
                after(self);
            })
        });
        let frames = link.receive(budget.saturating_sub(packets), &mut |received| {
            let port = self.port();
            port.last_arrival = Some(received.time);
            if received.lost_before > 0 {
                port.overflowed = Some(now);
            }
            self.handle_frame(now, &received);
            after(self);
        });
        while let Some((peer, span)) = link.take_agreement() {
            (self.endpoint().engine).widen_window(peer, link::OFFLOAD_WINDOW, now + span);
        }
        let port = self.port();
        let count = packets + port.unless_failing(frames).unwrap_or(0);
        port.moved += count as u64;
        count
    }

    /// Builds one batch and sends what the link takes. Returns how many frames or packets left.
    #[inline]
    fn send(&mut self, now: Duration) -> usize {
        let endpoint = self.endpoint();
        if endpoint.faults.is_none() && !endpoint.wants_to_transmit() && !endpoint.has_frames() {
            self.port().is_busy = false;
            return 0;
        }
        let (link, time) = (Arc::clone(&self.port().link), self.port().wall_time(now));
        let mut link = link.lock();
        link.set_time(time);
        self.poll_transmit(
            now,
            link.packets()
                .map(|packets| packets as &mut dyn PacketOutbox),
        );
        let mut count = link.packets().map_or(0, |packets| packets.send_packets());
        while self.endpoint().has_frames() {
            let (outcome, sent, gone) = self.endpoint().flush(now, |frames, went| {
                let (before, mut sent) = (frames.len(), 0);
                let outcome = link::flush(frames, &mut **link, |frame| {
                    sent += 1;
                    went(frame);
                });
                (outcome, sent, before - frames.len())
            });
            count += sent;
            let Err(error) = outcome else { break };
            let port = self.port();
            port.discarded += (gone - sent) as u64;
            port.send_error = Some((now, error));
        }
        let is_full = link.packets().is_some_and(|packets| !packets.has_room());
        let is_busy = is_full || self.endpoint().has_frames();
        let port = self.port();
        (port.moved, port.is_busy) = (port.moved + count as u64, is_busy);
        count
    }

    /// When the endpoint next needs a turn, if nothing arrives.
    fn endpoint_wake(&mut self) -> Option<Duration> {
        let (is_busy, endpoint) = (self.port().is_busy, self.endpoint());
        let timeout = endpoint.poll_timeout();
        if is_busy {
            let retry = self.port().now() + BUSY_LINK_PAUSE;
            return Some(timeout.map_or(retry, |timeout| timeout.min(retry)));
        }
        (endpoint.wants_to_transmit() || endpoint.has_frames())
            .then_some(Duration::ZERO)
            .or(timeout)
    }
}
