//! Times in their order. A tree would allocate as they come and go.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::wire::Qpn;

type Timer = (Duration, Qpn);

#[derive(Debug, Default)]
pub(super) struct Timers {
    /// The first is never a cancelled one.
    set: BinaryHeap<Reverse<Timer>>,
    /// Those that are still in `set`, since a heap gives up only its first.
    cancelled: BinaryHeap<Reverse<Timer>>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer) {
        self.set.push(Reverse(timer));
    }

    /// It must be set.
    pub fn cancel(&mut self, timer: Timer) {
        self.cancelled.push(Reverse(timer));
        self.settle();
    }

    #[inline]
    pub fn first(&self) -> Option<Timer> {
        self.set.peek().map(|first| first.0)
    }

    pub fn pop(&mut self) {
        self.set.pop();
        self.settle();
    }

    fn settle(&mut self) {
        if 2 * self.cancelled.len() > self.set.len() {
            let mut all = std::mem::take(&mut self.set).into_sorted_vec();
            all.reverse();
            all.retain(|timer| !self.takes_back(timer));
            self.set = all.into();
        }
        while let Some(&first) = self.set.peek()
            && self.takes_back(&first)
        {
            self.set.pop();
        }
    }

    /// Whether it is the first that was cancelled, which is then forgotten.
    fn takes_back(&mut self, timer: &Reverse<Timer>) -> bool {
        self.cancelled.peek() == Some(timer) && self.cancelled.pop().is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn they_end_as_in_a_tree_and_cancelled_ones_do_not_pile_up() {
        let (mut timers, mut tree) = (Timers::default(), BTreeSet::new());
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let timer = (
                Duration::from_secs(random.u64(..8)),
                Qpn::new(random.u32(..4)),
            );
            if random.u8(..10) == 0 {
                tree.pop_first();
                timers.pop();
            } else if tree.remove(&timer) {
                timers.cancel(timer);
            } else {
                tree.insert(timer);
                timers.set(timer);
            }
            assert_eq!(timers.first(), tree.first().copied());
            assert!(timers.set.len() <= 2 * tree.len());
        }
    }
}
