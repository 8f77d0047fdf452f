//! How long a node's thread sleeps between looks at whether callers still poll.
//!
//! It takes over within two naps of the last poll, so they are short. But each wake-up takes the
//! core from such a caller, and in an emulated guest it costs as much as a round trip.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// For a caller that only stands in. A peer with a short ACK timeout would give up during the usual nap.
pub const BRIEF: Duration = Duration::from_micros(50);
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(10);
/// A nap lasts this many times what a wake-up costs.
const FACTOR: u32 = 50;

/// The lengths of the calling thread's naps in a row.
pub struct Naps {
    start: Duration,
    count: u32,
}

impl Naps {
    pub fn begin() -> Naps {
        Naps {
            start: cpu_time(),
            count: 0,
        }
    }

    pub fn next(&mut self) -> Duration {
        let nap = length(cpu_time().saturating_sub(self.start), self.count);
        self.count = self.count.saturating_add(1);
        nap
    }
}

fn length(cost: Duration, wake_ups: u32) -> Duration {
    // The first few run on cold caches, and say little.
    match wake_ups {
        ..4 => SHORTEST,
        _ => (cost / wake_ups * FACTOR).clamp(SHORTEST, LONGEST),
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_grow_only_where_waking_is_slow() {
        let after = |count, each| length(Duration::from_micros(each) * count, count).as_millis();
        assert_eq!([5, 15, 100, 900].map(|it| after(1000, it)), [1, 1, 5, 10]);
        assert_eq!([0, 1].map(|count| after(count, 900)), [1, 1]);
    }
}
