//! Virtual time: whoever waits gives every node a turn, and moves the clock to the next event.
//! Or a simulator does both, and callers sleep meanwhile.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use softroce_proto::pace::Pace;

use super::callers::Callers;
use crate::Node;
use crate::sync::Mutex;

/// How long a round of turns takes in which something moved, and so how long a frame is under way.
const ROUND: Duration = Duration::from_micros(1);
/// How far one poll may move the clock, so that a caller that spins keeps its deadlines.
const LONGEST_POLL: Duration = Duration::from_millis(1);
/// How many rounds one instant of a simulator may take, so that a node that is always due ends.
const MOST_ROUNDS: usize = 256;

/// The clock and the nodes of one simulation.
pub struct World {
    nanoseconds: AtomicU64,
    seeds: Mutex<fastrand::Rng>,
    nodes: Mutex<Vec<Weak<dyn Step>>>,
    pub pace: Mutex<Pace>,
    /// Set if the clock follows a simulator in another process.
    callers: Option<Callers>,
}

/// What came of a turn, or of one for every node.
#[derive(Clone, Copy, Debug, Default)]
struct Turn {
    /// When the next is due.
    wake: Option<Duration>,
    /// Something has happened that a caller may be waiting for.
    has_news: bool,
    /// A frame has come or gone.
    has_moved: bool,
}

trait Step: Send + Sync {
    fn step(&self, now: Duration, pace: Pace) -> Turn;
}

impl<N: Node> Step for Mutex<N> {
    fn step(&self, now: Duration, pace: Pace) -> Turn {
        let node = &mut *self.lock();
        node.endpoint().set_pace(pace);
        let moved = node.port().moved;
        let searches = node.endpoint().network.begin_searches(now);
        let has_searched = !searches.is_empty();
        for wanted in searches {
            // No kernel is asked, so this only notes that the peer has not answered yet.
            let is_own = node.endpoint().network.stack().is_some();
            let found = node.port().search(is_own, (wanted.0, false))(Duration::ZERO);
            node.endpoint().network.end_search(now, wanted.0, found);
        }
        node.turn(false);
        if node.port().moved != moved {
            return Turn {
                wake: Some(now),
                has_news: node.take_news() || has_searched,
                has_moved: true,
            };
        }
        node.take_link_events();
        node.note_idle(now);
        let search = node.endpoint().network.next_search();
        Turn {
            wake: node.next_wake().into_iter().chain(search).min(),
            has_news: node.take_news() || has_searched,
            has_moved: false,
        }
    }
}

impl World {
    pub fn new(seed: u64, callers: Option<Callers>) -> World {
        World {
            nanoseconds: AtomicU64::new(0),
            seeds: Mutex::new(fastrand::Rng::with_seed(seed)),
            nodes: Mutex::default(),
            pace: Mutex::default(),
            callers,
        }
    }

    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    pub fn seed(&self) -> u64 {
        self.seeds.lock().u64(..)
    }

    pub fn advance_to(&self, time: Duration) {
        (self.nanoseconds).fetch_max(time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    pub fn has_nodes(&self) -> bool {
        !self.nodes.lock().is_empty()
    }

    /// Gives every node a turn.
    fn round(&self) -> Turn {
        let (now, pace, mut nodes) = (self.now(), *self.pace.lock(), self.nodes.lock());
        nodes.retain(|node| node.strong_count() > 0);
        let turns = (nodes.iter()).filter_map(|node| Some(node.upgrade()?.step(now, pace)));
        turns.fold(Turn::default(), |all, turn| Turn {
            wake: all.wake.into_iter().chain(turn.wake).min(),
            has_news: all.has_news || turn.has_news,
            has_moved: all.has_moved || turn.has_moved,
        })
    }

    /// Moves the clock to `wake`, but not past `end`. Says whether waiting can go on.
    fn pass(&self, wake: Option<Duration>, end: Duration) -> bool {
        // With nothing due and no end, it would be for ever.
        let goes_on = self.now() < end && (wake.is_some() || end != Duration::MAX);
        if goes_on {
            let wake = wake.map(|wake| wake.max(self.now() + ROUND));
            self.advance_to(wake.unwrap_or(end).min(end));
        }
        goes_on
    }

    /// Lets the nodes, and the callers that wait, do all that is due now. Returns when more is.
    pub fn run_due(&self) -> Option<Duration> {
        let (now, mut wake) = (self.now(), None);
        let is_due = |wake: Option<Duration>| wake.is_some_and(|wake| wake <= now);
        let callers_wake = || self.callers.as_ref().and_then(Callers::next_wake);
        let mut has_news = false;
        for _ in 0..MOST_ROUNDS {
            let turn = self.round();
            let is_seen = turn.has_moved && !self.callers.iter().all(Callers::need_only_news);
            (wake, has_news) = (turn.wake, has_news || turn.has_news || is_seen);
            match &self.callers {
                _ if is_due(wake) => {}
                Some(callers) if std::mem::take(&mut has_news) || is_due(callers_wake()) => {
                    callers.wake();
                }
                _ => break,
            }
        }
        let wake = wake.into_iter().chain(callers_wake()).min();
        wake.map(|wake| wake.max(now + Duration::from_nanos(1)))
    }

    /// For a caller that polls.
    fn pass_briefly(&self, is_needed: impl FnOnce() -> bool) {
        let round = self.callers.as_ref().map(|it| (it, it.round()));
        match round {
            _ if !is_needed() => {}
            Some((callers, round)) => callers.sleep(round, Duration::MAX, LONGEST_POLL),
            None => _ = self.pass(self.round().wake, self.now() + LONGEST_POLL),
        }
    }

    pub fn wait_for<T>(&self, timeout: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let end = self.now().saturating_add(timeout);
        if let Some(callers) = &self.callers {
            loop {
                let (round, is_late, found) = (callers.round(), self.now() >= end, look());
                if found.is_some() || is_late {
                    return found;
                }
                callers.sleep(round, end, Duration::MAX);
            }
        }
        loop {
            let (wake, found) = (self.round().wake, look());
            if found.is_some() || !self.pass(wake, end) {
                return found;
            }
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("World").field(&self.now()).finish()
    }
}

/// One node of a simulation.
pub struct Simulated<N> {
    node: Arc<Mutex<N>>,
    world: Arc<World>,
}

impl<N: Node> Simulated<N> {
    pub fn start(world: &Arc<World>, node: N) -> Simulated<N> {
        let node = Arc::new(Mutex::new(node));
        world.nodes.lock().push(Arc::downgrade(&node) as _);
        Simulated {
            node,
            world: Arc::clone(world),
        }
    }

    pub fn lock<T>(&self, call: impl FnOnce(&mut N) -> T) -> T {
        call(&mut self.node.lock())
    }

    pub fn poll<T>(&self, is_needed: impl FnOnce(&N) -> bool, call: impl FnOnce(&mut N) -> T) -> T {
        (self.world).pass_briefly(|| self.lock(|node| is_needed(node)));
        self.lock(call)
    }

    pub fn wait_for<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut N) -> Option<T>,
    ) -> Option<T> {
        self.world.wait_for(timeout, || self.lock(&mut look))
    }
}
