//! Whether a program that polls a CQ may be about to sleep on the CQ's channel.
//!
//! UCX gives every CQ a channel, and arms only those that it has stopped polling. While it spins,
//! the device's thread would only take the core and the lock from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicUsize, Ordering::Relaxed};

/// A program that is woken for each completion arms its CQ again within so many empty polls.
/// It may make one for each request of a backlog.
const EMPTY_POLLS: u16 = 1024;

/// How many CQs of a channel are armed. A program may poll one CQ and then sleep for another.
pub type ArmedCount = Arc<AtomicUsize>;

/// One CQ's part. It changes under the device's lock.
#[derive(Debug)]
pub struct Arming {
    of_channel: ArmedCount,
    is_armed: AtomicBool,
    empty_polls_left: AtomicU16,
}

impl Arming {
    pub fn new(of_channel: &ArmedCount) -> Arming {
        Arming {
            of_channel: Arc::clone(of_channel),
            is_armed: AtomicBool::new(false),
            empty_polls_left: AtomicU16::new(0),
        }
    }

    pub fn arm(&self) {
        self.empty_polls_left.store(EMPTY_POLLS, Relaxed);
        if !self.is_armed.swap(true, Relaxed) {
            self.of_channel.fetch_add(1, Relaxed);
        }
    }

    pub fn disarm(&self) {
        if self.is_armed.swap(false, Relaxed) {
            self.of_channel.fetch_sub(1, Relaxed);
        }
    }

    pub fn note_poll(&self, taken: usize) {
        if let (0, left @ 1..) = (taken, self.empty_polls_left.load(Relaxed)) {
            self.empty_polls_left.store(left - 1, Relaxed);
        }
    }

    pub fn may_sleep(&self) -> bool {
        self.empty_polls_left.load(Relaxed) > 0 || self.of_channel.load(Relaxed) > 0
    }
}

impl Drop for Arming {
    fn drop(&mut self) {
        self.disarm();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_spins_once_no_cq_of_the_channel_is_armed_and_its_polls_stay_empty() {
        let channel = ArmedCount::default();
        let (polled, other) = (Arming::new(&channel), Arming::new(&channel));
        assert!(!polled.may_sleep());
        other.arm();
        other.arm();
        assert!(polled.may_sleep());
        drop(other);
        assert!(!polled.may_sleep());

        polled.arm();
        polled.disarm();
        (0..2000).for_each(|_| polled.note_poll(1));
        (0..500).for_each(|_| polled.note_poll(0));
        assert!(polled.may_sleep());
        (0..2000).for_each(|_| polled.note_poll(0));
        assert!(!polled.may_sleep());
    }
}
