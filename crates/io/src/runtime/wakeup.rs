//! How callers wake a node's thread, and keep it out of their way while they poll.
//!
//! `tools/loom` compiles this file with loom's types, and tries every order of the steps.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::{AtomicBool, Flag};

/// The part that needs no lock.
pub struct Wakeup {
    flag: Flag,
    /// A caller has polled since the thread last looked. It is only ever swapped, which orders
    /// `napping` also in loom, where a `SeqCst` store is weaker than in Rust.
    polled: AtomicBool,
    /// The thread is leaving the link to such a caller.
    napping: AtomicBool,
}

impl Wakeup {
    pub fn new(flag: Flag) -> Wakeup {
        Wakeup {
            flag,
            polled: AtomicBool::new(false),
            napping: AtomicBool::new(false),
        }
    }

    /// Ends the thread's current sleep, or else its next one.
    pub fn wake(&self) {
        self.flag.set(true);
    }

    /// A caller polls, and will soon poll again.
    #[inline]
    pub fn note_poll(&self) {
        self.polled.swap(true, SeqCst);
    }

    /// The caller stops polling, so the thread must not nap any longer.
    pub fn hand_over(&self) {
        self.polled.swap(false, SeqCst);
        if self.napping.load(SeqCst) {
            self.wake();
        }
    }

    pub fn is_polled(&self) -> bool {
        self.polled.load(SeqCst)
    }

    /// The thread calls `nap` for as long as callers poll.
    pub fn nap_while_polled(&self, mut nap: impl FnMut()) {
        if self.is_polled() {
            self.napping.store(true, SeqCst);
            while self.polled.swap(false, SeqCst) {
                nap();
            }
            self.napping.store(false, SeqCst);
        }
    }

    /// The thread sleeps in `wait`, which says whether the flag was raised.
    pub fn sleep(&self, wait: impl FnOnce(&Flag) -> bool) {
        if wait(&self.flag) {
            self.flag.set(false);
        }
    }
}

/// When the thread will wake by itself. It is kept under the node's lock.
pub struct Alarm(Duration);

impl Alarm {
    /// The thread is awake, or has been told to wake.
    pub const AWAKE: Alarm = Alarm(Duration::ZERO);

    /// The thread is about to sleep until this time, or with no limit.
    pub fn at(time: Option<Duration>) -> Alarm {
        Alarm(time.unwrap_or(Duration::MAX))
    }

    /// Wakes the thread if work is `due` before it would wake.
    #[inline]
    pub fn advance(&mut self, wakeup: &Wakeup, due: impl FnOnce() -> Option<Duration>) {
        if !self.0.is_zero() && due().is_some_and(|due| due < self.0) {
            *self = Alarm::AWAKE;
            wakeup.wake();
        }
    }
}
