//! Gives up the core when polling finds nothing, since the peer may be waiting for that core.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A yield that returns sooner has let nobody run.
const UNCONTENDED: Duration = Duration::from_micros(2);
/// On a slow or emulated processor, so has one that takes less than so many readings of the clock.
const UNCONTENDED_READINGS: u32 = 64;
/// One that lasts longer has given a whole time slice to a thread that does not yield.
const TIME_SLICE: Duration = Duration::from_micros(500);

/// What one thread has learnt about its core.
#[derive(Clone, Copy)]
struct Backoff {
    idle_polls: u32,
    /// So many idle polls in a row are followed by a yield.
    limit: u32,
}

thread_local! {
    static BACKOFF: Cell<Backoff> = const { Cell::new(Backoff { idle_polls: 0, limit: 64 }) };
}

/// How many idle polls come before the next yield, after one that took this long.
fn limit_after(limit: u32, yielded: Duration, reading: Duration) -> u32 {
    match yielded {
        // A reply from another core comes within 64 polls, so a round trip makes no yield. The
        // limit grows slowly, since the scheduler also passes over threads that do wait.
        _ if yielded < UNCONTENDED.max(reading * UNCONTENDED_READINGS) => (limit + 1).min(64),
        _ if yielded < TIME_SLICE => 1,
        // The core is better kept for as long as a reply may take.
        _ => 256,
    }
}

/// Follows each poll, outside the device's lock. An idle one found no completion and moved no packet.
#[inline]
pub(super) fn after_poll(is_idle: bool) {
    let mut backoff = BACKOFF.get();
    backoff.idle_polls = if is_idle { backoff.idle_polls + 1 } else { 0 };
    if backoff.idle_polls >= backoff.limit {
        let (before, start) = (Instant::now(), Instant::now());
        std::thread::yield_now();
        backoff.limit = limit_after(backoff.limit, start.elapsed(), start - before);
        backoff.idle_polls = 0;
    }
    BACKOFF.set(backoff);
}
