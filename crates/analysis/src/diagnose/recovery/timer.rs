//! What a sender's retransmissions show of its ACK timer, and how many of them its settings allow.
//!
//! A fixed timer retransmits once per timeout, up to the retry count. An adaptive one, as in a
//! ConnectX, begins far below the timeout and doubles, and gives up after a total time.

use std::time::Duration;

use crate::connect::spec::SenderSpec;

/// A wait below this share of the timeout is not the timeout's.
const EARLY: f64 = 0.75;
/// A timer may fire a tick early, and a frame may wait in a queue.
pub const TOLERANCE: f64 = 0.85;
/// A device may take so many times its timeout.
const SLOWEST: u32 = 4;
/// This share of the patience stands for a timeout that is not known.
const TIMEOUT_SHARE: u32 = 50;

/// The shortest and the longest wait before a retransmission that no NAK asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits(Option<(Duration, Duration)>);

impl Waits {
    pub fn add(&mut self, wait: Duration) {
        let (shortest, longest) = self.0.unwrap_or((wait, wait));
        self.0 = Some((shortest.min(wait), longest.max(wait)));
    }

    /// How to judge a sender after a fatal NAK, when a wait of `brief` would suit the bus. Nothing
    /// but time shows that it has stopped, so the wait is cut only if it still outlasts its timer.
    pub fn hasten(self, spec: SenderSpec, brief: Option<Duration>) -> SenderSpec {
        let timer = spec.timeout.max(self.0.map(|(_, longest)| longest));
        let enough = (brief.zip(timer)).map(|(brief, timer)| brief.max(timer * TIMEOUT_SHARE));
        SenderSpec {
            patience: enough.map_or(spec.patience, |enough| enough.min(spec.patience)),
            ..spec
        }
    }

    pub fn are_adaptive(self, spec: &SenderSpec) -> bool {
        let shows = |(shortest, longest): (Duration, Duration)| match spec.timeout {
            Some(timeout) => shortest < timeout.mul_f64(EARLY),
            None => shortest < longest.mul_f64(EARLY),
        };
        spec.adaptive && self.0.is_some_and(shows)
    }
}

/// The total time that `retries` stand for, if the timeout is known.
pub fn budget(spec: &SenderSpec, retries: u8) -> Option<Duration> {
    Some(spec.timeout? * retries.into())
}

/// An adaptive sender that still retransmits after this long never gives up. A NIC may have a longer
/// total time of its own, so it gets at least the patience.
pub fn longest_budget(spec: &SenderSpec, retries: u8) -> Duration {
    (budget(spec, retries + 1).unwrap_or_default() * SLOWEST).max(spec.patience)
}

/// For so long after a fatal NAK, an adaptive sender's retransmission may have been on its way or in our
/// queue. One that ignores the NAK goes on for its whole budget.
pub fn crossing_time(spec: &SenderSpec) -> Duration {
    let timeout = spec.timeout.unwrap_or(spec.patience / TIMEOUT_SHARE);
    let budget = spec.retries.and_then(|retries| budget(spec, retries));
    timeout.max(budget.unwrap_or_default() / 2)
}
