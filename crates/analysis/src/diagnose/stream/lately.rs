//! How far back a retransmission may go: to any request that was unacknowledged a moment ago.
//!
//! A fast sender whose responder stalls for one ACK timeout goes back by many thousand PSNs, over
//! requests that have been acknowledged meanwhile.

use std::time::Duration;

use super::PAUSE;
use super::history::At;

/// The first PSN that no response had covered, as it was up to two pauses ago.
#[derive(Debug)]
pub struct Lately {
    pub unacknowledged: At,
    /// It takes that place at `until`.
    next: At,
    until: Duration,
}

impl Lately {
    pub fn new(unacknowledged: At, now: Duration) -> Lately {
        Lately {
            unacknowledged,
            next: unacknowledged,
            until: now.saturating_add(PAUSE),
        }
    }

    #[inline]
    pub fn follow(&mut self, unacknowledged: At, now: Duration) {
        if now >= self.until {
            *self = Lately {
                unacknowledged: self.next,
                ..Lately::new(unacknowledged, now)
            };
        }
    }
}
