//! The clock and all waiting: on the wall clock with threads, or in virtual time, which may be a
//! simulator's.

mod callers;
mod flag;
mod nap;
mod realtime;
mod simulated;
mod spin;
mod wakeup;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io};

pub use flag::Flag;
use realtime::Realtime;
use simulated::{Simulated, World};
pub(crate) use spin::Spin;

use softroce_proto::pace::Pace;

use crate::Node;
use crate::endpoint::events::since_1970;

/// A clock, and the way to wait on it. A clone is another handle to the same one.
#[derive(Clone, Debug)]
pub struct Runtime(Clock);

#[derive(Clone, Debug)]
enum Clock {
    Wall { start: Instant, epoch: Duration },
    Virtual(Arc<World>),
}

impl Runtime {
    /// On the wall clock. Each node has a thread, which leaves the work to a caller that polls.
    pub fn realtime() -> Runtime {
        Runtime(Clock::Wall {
            start: Instant::now(),
            epoch: since_1970(SystemTime::now()),
        })
    }

    /// In virtual time, which passes only while a caller waits or says so. Used from one thread,
    /// every run with the same seed is the same.
    pub fn simulated(seed: u64) -> Runtime {
        Runtime(Clock::Virtual(Arc::new(World::new(seed, None))))
    }

    /// In virtual time that another thread sets, with [`Self::set_clock`] and [`Self::run_due`].
    pub(crate) fn following(seed: u64) -> Runtime {
        let callers = Some(callers::Callers::default());
        Runtime(Clock::Virtual(Arc::new(World::new(seed, callers))))
    }

    /// The speed of the simulator's bus, if a simulator owns the clock.
    pub fn pace(&self) -> Pace {
        match &self.0 {
            Clock::Wall { .. } => Pace::default(),
            Clock::Virtual(world) => *world.pace.lock(),
        }
    }

    /// A wait of our own choice, in the time of this runtime. See [`Pace::scale`].
    pub fn scaled(&self, wait: Duration) -> Duration {
        self.pace().scale(wait)
    }

    /// Whether time passes by itself.
    pub fn is_realtime(&self) -> bool {
        matches!(self.0, Clock::Wall { .. })
    }

    /// Whether a simulator owns the clock.
    pub fn is_simulator(&self) -> bool {
        self.pace().unit.is_some()
    }

    /// Since it was made.
    #[inline]
    pub fn now(&self) -> Duration {
        match &self.0 {
            Clock::Wall { start, .. } => start.elapsed(),
            Clock::Virtual(world) => world.now(),
        }
    }

    /// When it was made, since 1970. Zero in virtual time.
    #[inline]
    pub fn epoch(&self) -> Duration {
        match self.0 {
            Clock::Wall { epoch, .. } => epoch,
            Clock::Virtual(_) => Duration::ZERO,
        }
    }

    /// A fresh seed for whatever must be random.
    pub fn seed(&self) -> u64 {
        match &self.0 {
            Clock::Wall { .. } => fastrand::u64(..),
            Clock::Virtual(world) => world.seed(),
        }
    }

    /// Lets this much time pass, while the nodes go on.
    pub fn sleep(&self, time: Duration) {
        match &self.0 {
            Clock::Wall { .. } => std::thread::sleep(time),
            Clock::Virtual(world) => _ = world.wait_for(time, || None::<()>),
        }
    }

    /// For a simulator that owns virtual time: sets the clock, and gives no node a turn.
    /// Time never goes back, and the wall clock is not set.
    pub fn set_clock(&self, time: Duration, pace: Pace) {
        if let Clock::Virtual(world) = &self.0 {
            world.advance_to(time);
            *world.pace.lock() = pace;
        }
    }

    /// For that simulator: lets the nodes do all that is due now. Returns when more is.
    pub fn run_due(&self) -> Option<Duration> {
        match &self.0 {
            Clock::Wall { .. } => None,
            Clock::Virtual(world) => world.run_due(),
        }
    }

    pub(crate) fn has_nodes(&self) -> bool {
        matches!(&self.0, Clock::Virtual(world) if world.has_nodes())
    }

    /// Drives `node`, whose port must be of this runtime, until the handle is dropped.
    pub fn spawn<N: Node>(&self, node: N) -> io::Result<Handle<N>> {
        Ok(Handle(match &self.0 {
            Clock::Wall { .. } => Driven::Realtime(Realtime::start(node)?),
            Clock::Virtual(world) => Driven::Simulated(Simulated::start(world, node)),
        }))
    }
}

/// A node that a runtime drives. No other handle may be used or dropped within its calls.
pub struct Handle<N: Node>(Driven<N>);

enum Driven<N: Node> {
    Realtime(Realtime<N>),
    Simulated(Simulated<N>),
}

impl<N: Node> Handle<N> {
    /// Runs `call` with the node, and then sends what it has made due.
    pub fn with<T>(&self, call: impl FnOnce(&mut N) -> T) -> T {
        self.lock(|node| {
            let result = call(node);
            node.transmit();
            result
        })
    }

    /// Runs `call` with the node, and nothing else.
    #[inline]
    pub fn lock<T>(&self, call: impl FnOnce(&mut N) -> T) -> T {
        match &self.0 {
            Driven::Realtime(node) => node.lock(call),
            Driven::Simulated(node) => node.lock(call),
        }
    }

    /// Gives the data path a turn, if that `is_needed`, before `call`, which must make nothing due.
    /// If the caller `will_spin`, the node's thread keeps out of its way.
    #[inline]
    pub fn poll<T>(
        &self,
        is_needed: impl FnOnce(&N) -> bool,
        will_spin: bool,
        call: impl FnOnce(&mut N) -> T,
    ) -> T {
        match &self.0 {
            Driven::Realtime(node) => node.poll(is_needed, will_spin, call),
            Driven::Simulated(node) => node.poll(is_needed, call),
        }
    }

    /// Waits until `look` finds something. It looks again whenever there is news.
    pub fn wait_for<T>(
        &self,
        timeout: Duration,
        look: impl FnMut(&mut N) -> Option<T>,
    ) -> Option<T> {
        match &self.0 {
            Driven::Realtime(node) => node.wait_for(timeout, look),
            Driven::Simulated(node) => node.wait_for(timeout, look),
        }
    }

    /// The caller is about to poll instead of sleeping. The node's thread keeps out of its way, but
    /// is back soon after the last such call.
    pub fn stand_in(&self) {
        if let Driven::Realtime(node) = &self.0 {
            node.stand_in();
        }
    }

    /// The caller that polled is about to sleep, so the node's thread takes over at once.
    pub fn hand_over(&self) {
        if let Driven::Realtime(node) = &self.0 {
            node.hand_over();
        }
    }

    /// Whether the node's lock can be had within this time.
    pub fn is_free(&self, timeout: Duration) -> bool {
        match &self.0 {
            Driven::Realtime(node) => node.is_free(timeout),
            Driven::Simulated(_) => true,
        }
    }
}

impl<N: Node> fmt::Debug for Handle<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
