//! Several targets that act as one, each on its own thread with a part of the QPNs.

use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustc_hash::FxHashSet;

use super::Target;
use crate::sync::Mutex;
use crate::wire::Qpn;

/// The part of all QPNs that one of `count` threads serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

impl Shard {
    /// That of a single thread.
    pub const ALL: Shard = Shard { index: 0, count: 1 };

    /// The index of the thread that serves a queue pair. The first has the connection manager.
    #[inline]
    pub fn owner_of(self, qpn: Qpn) -> u32 {
        match qpn {
            Qpn::MANAGEMENT => 0,
            _ => qpn.value() % self.count,
        }
    }

    #[inline]
    pub fn owns(self, qpn: Qpn) -> bool {
        self.owner_of(qpn) == self.index
    }
}

/// What the shards of a target count together, so that its limits are those of a single one.
#[derive(Debug, Default)]
pub(super) struct Common {
    pub adopted: AtomicUsize,
    /// With those that have been invalidated since.
    pub adopted_keys: Mutex<FxHashSet<u32>>,
    pub inboxes_made: AtomicU32,
}

impl Target {
    /// Makes a fresh target the first of `count` shards, and returns the others.
    ///
    /// They reach the same regions. Each must be given every step but those for regions, and the
    /// packets for its own QPNs.
    pub fn split(&mut self, count: u32) -> Vec<Target> {
        self.shard = Shard { index: 0, count };
        let other = |index| {
            let mut target = Target {
                shard: Shard { index, count },
                common: self.common.clone(),
                allowance: self.allowance.clone(),
                ..Target::new(self.policy)
            };
            let engine = &mut target.endpoint.engine;
            *engine = self.endpoint.engine.new_group(*engine.settings_mut());
            target.cq = engine.create_cq(usize::MAX);
            target
        };
        (1..count).map(other).collect()
    }

    #[inline]
    pub fn shard(&self) -> Shard {
        self.shard
    }
}
