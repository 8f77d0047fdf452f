//! The threads that wait on a clock which a simulator in another process owns.

use std::sync::Condvar;
use std::time::Duration;

use crate::sync::{Mutex, unpoisoned};

/// How long the simulation stands still for a caller that was woken and does not wait again.
const HOLD: Duration = Duration::from_millis(20);

/// They sleep until something has happened, or until their time.
#[derive(Debug, Default)]
pub struct Callers {
    state: Mutex<State>,
    woken: Condvar,
    asleep: Condvar,
}

#[derive(Debug, Default)]
struct State {
    /// How often they have been woken.
    round: u64,
    /// Until when each sleeper of this round waits, by the simulator's clock.
    ends: Vec<Duration>,
    /// How many of them have no limit on either clock.
    unlimited: usize,
}

impl Callers {
    /// A caller reads this before it looks, so that it sleeps through nothing that came after.
    pub fn round(&self) -> u64 {
        self.state.lock().round
    }

    /// Sleeps until `round` is over, or for `longest` on the wall clock.
    pub fn sleep(&self, round: u64, end: Duration, longest: Duration) {
        let mut state = self.state.lock();
        if state.round != round {
            return;
        }
        state.ends.push(end);
        state.unlimited += usize::from(end == Duration::MAX && longest == Duration::MAX);
        self.asleep.notify_one();
        let is_current = |state: &mut State| state.round == round;
        let mut state = unpoisoned(self.woken.wait_timeout_while(state, longest, is_current)).0;
        if is_current(&mut state)
            && let Some(index) = state.ends.iter().position(|it| *it == end)
        {
            state.ends.swap_remove(index);
        }
    }

    /// The earliest time that one waits for.
    pub fn next_wake(&self) -> Option<Duration> {
        let state = self.state.lock();
        let ends = state.ends.iter().copied();
        ends.filter(|end| *end != Duration::MAX).min()
    }

    /// Whether all who sleep wait for a node's news alone, so that a mere frame need not wake them.
    pub fn need_only_news(&self) -> bool {
        let state = self.state.lock();
        state.unlimited > 0 && state.unlimited == state.ends.len()
    }

    /// Wakes them, and returns once they wait again. So what they do takes no simulator time.
    pub fn wake(&self) {
        let mut state = self.state.lock();
        let count = std::mem::take(&mut state.ends).len();
        (state.round, state.unlimited) = (state.round + 1, 0);
        self.woken.notify_all();
        let are_busy = |state: &mut State| state.ends.len() < count;
        drop(self.asleep.wait_timeout_while(state, HOLD, are_busy));
    }
}
