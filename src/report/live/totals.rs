//! The counts of a whole run.

use crate::endpoint::{Endpoint, Tally};
use crate::transport::Counters;

/// What is known for certain at the end, whatever the log has lost.
#[derive(Clone, Debug)]
pub struct Totals {
    pub tally: Tally,
    pub counters: Counters,
    /// What came instead, if no RoCE did.
    pub instead: Vec<String>,
    /// How many entries the log had no room for.
    pub unlogged: u64,
    /// What the faults on demand and the payload checker came to.
    pub of_harness: Vec<String>,
    pub stream: Option<StreamTotals>,
}

/// How many frames of all streams came in what state.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct StreamTotals {
    pub whole: u64,
    pub damaged: u64,
    pub lost: u64,
    pub partial: u64,
    /// Of the damaged and lost ones.
    pub by_our_loss: u64,
    /// They arrived, and the consumer did not get them.
    pub undelivered: u64,
    pub packets_lost: u64,
    pub packets_late: u64,
    /// Their data is in no slot of the ring.
    pub packets_outside: u64,
    /// The first frames that were not whole.
    pub incomplete: Vec<serde_json::Value>,
    #[serde(skip)]
    pub has_error: bool,
    #[serde(skip)]
    pub output_failed: bool,
}

impl Totals {
    pub fn of(endpoint: &Endpoint) -> Totals {
        let mut tally = endpoint.tally.clone();
        tally.close_window();
        // A simulator waits for us, so there is no rate to keep up with.
        if endpoint.pace().unit.is_some() {
            (tally.peak, tally.peak_without_loss) = (None, None);
        }
        Totals {
            tally,
            counters: *endpoint.engine.counters(),
            instead: Vec::new(),
            unlogged: endpoint.events.unlogged(),
            of_harness: Vec::new(),
            stream: None,
        }
    }

    /// Adds those of another thread, which has no harness.
    pub fn add(&mut self, other: Totals) {
        self.tally.add(&other.tally);
        self.counters.add(&other.counters);
        self.unlogged += other.unlogged;
        if self.tally.packets() > 0 {
            self.instead.clear();
        }
        if let Some(stream) = other.stream {
            self.stream.get_or_insert_default().add(stream);
        }
    }

    /// The frames that the analyser never saw.
    pub fn not_checked(&self) -> u64 {
        self.tally.lost + self.unlogged
    }
}

impl StreamTotals {
    fn add(&mut self, other: StreamTotals) {
        self.whole += other.whole;
        self.damaged += other.damaged;
        self.lost += other.lost;
        self.partial += other.partial;
        self.by_our_loss += other.by_our_loss;
        self.undelivered += other.undelivered;
        self.packets_lost += other.packets_lost;
        self.packets_late += other.packets_late;
        self.packets_outside += other.packets_outside;
        self.incomplete.extend(other.incomplete);
        self.has_error |= other.has_error;
        self.output_failed |= other.output_failed;
    }
}
