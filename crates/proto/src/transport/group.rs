//! What the queue pairs of one group share. One thread owns it; only the key table and the
//! completion queues reach beyond it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::in_flight::InFlight;
use super::key_table::KeyTable;
use super::receive_queue::SharedReceiveQueue;
use super::xrc::Xrc;
use super::{Completion, CompletionQueue, Counters, CqId, Event, Settings, Spares, SrqId};
use crate::rules::{Status, Violation};

#[derive(Debug, Default)]
pub(super) struct Group {
    pub settings: Settings,
    pub keys: KeyTable,
    pub in_flight: InFlight,
    pub cqs: FxHashMap<CqId, AttachedCq>,
    pub srqs: FxHashMap<SrqId, SharedReceiveQueue>,
    pub events: VecDeque<Event>,
    pub counters: Counters,
    pub spares: Spares,
    pub xrc: Xrc,
}

#[derive(Debug)]
pub(super) struct AttachedCq {
    pub queue: CompletionQueue,
    /// How many of the group's send and receive queues complete into it.
    pub users: usize,
}

impl Group {
    pub fn complete(&mut self, cq: Option<CqId>, completion: Completion) -> Result<(), Violation> {
        if completion.status != Status::Success {
            self.counters.count_failure(&completion);
        }
        match cq.and_then(|id| self.cqs.get(&id)) {
            Some(cq) => cq.queue.push(completion, &mut self.events),
            None => Ok(()),
        }
    }

    /// For a queue pair that has failed already, and so has nothing more to lose by an overrun.
    pub fn complete_failed(&mut self, cq: Option<CqId>, completion: Completion) {
        // An overrun has raised its own event.
        self.complete(cq, completion).ok();
    }
}
