//! The search for each peer's next hop, and the packets that wait for it.

use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::pace::Pace;
use crate::transport::Route;

/// As long as the kernel tries.
const GIVE_UP: Duration = Duration::from_secs(3);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// A hop that is in use is looked up again this often, in case the peer has moved.
const REFRESH: Duration = Duration::from_secs(10);
const FORGET: Duration = Duration::from_secs(300);
const MAX_HELD: usize = 8192;

/// Why packets cannot go to a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreachable {
    pub message: String,
    pub fix: Option<String>,
    /// The peer does not answer ARP or neighbour discovery. It may yet.
    pub is_silent: bool,
}

#[derive(Clone, Copy, Debug)]
struct Search {
    since: Duration,
    next: Duration,
}

/// The state of the search for one peer's next hop.
#[derive(Debug, Default)]
pub struct Neighbour {
    used: Duration,
    /// When the last search ended.
    checked: Option<Duration>,
    search: Option<Search>,
    /// Its hop is the kernel's, which arriving frames do not override.
    pub is_routed: bool,
    /// Why the last attempt found nothing.
    pub problem: Option<Unreachable>,
    held: Vec<(Route, Vec<u8>)>,
}

/// The peers whose next hops are known or looked for, and the packets that wait.
#[derive(Debug, Default)]
pub struct Neighbours {
    known: FxHashMap<IpAddr, Neighbour>,
    held: usize,
    pub has_new_searches: bool,
    pub pace: Pace,
}

impl Neighbours {
    pub fn get(&self, peer: IpAddr) -> Option<&Neighbour> {
        self.known.get(&peer)
    }

    pub fn touch(&mut self, now: Duration, peer: IpAddr) -> &mut Neighbour {
        let neighbour = self.known.entry(peer).or_default();
        neighbour.used = now;
        neighbour
    }

    /// Starts a search, unless one is under way or the hop is fresh.
    pub fn want(&mut self, now: Duration, peer: IpAddr, has_hop: bool) {
        let neighbour = self.touch(now, peer);
        let is_fresh = has_hop
            && neighbour
                .checked
                .is_some_and(|at| now.saturating_sub(at) < REFRESH);
        if !is_fresh && neighbour.search.is_none() {
            neighbour.search = Some(Search {
                since: now,
                next: now,
            });
            self.has_new_searches = true;
        }
    }

    /// The peers whose turn it is, each with how long it has been looked for.
    pub fn due(&self, now: Duration) -> Vec<(IpAddr, Duration)> {
        let due = |(peer, neighbour): (&IpAddr, &Neighbour)| {
            let search = neighbour.search.filter(|search| search.next <= now)?;
            Some((*peer, now.saturating_sub(search.since)))
        };
        self.known.iter().filter_map(due).collect()
    }

    pub fn next_search(&self) -> Option<Duration> {
        let searches = self.known.values().filter_map(|neighbour| neighbour.search);
        searches.map(|search| search.next).min()
    }

    /// Ends the search in success.
    pub fn found(&mut self, now: Duration, peer: IpAddr) {
        let neighbour = self.touch(now, peer);
        (neighbour.search, neighbour.checked, neighbour.problem) = (None, Some(now), None);
    }

    /// The hop was learned in another way, and nothing is to be remembered of the peer.
    pub fn end_search(&mut self, peer: IpAddr) {
        if let Some(neighbour) = self.known.get_mut(&peer) {
            (neighbour.search, neighbour.problem) = (None, None);
        }
    }

    /// Notes a fruitless attempt, and says whether that was the last.
    pub fn missed(&mut self, now: Duration, peer: IpAddr, problem: Option<Unreachable>) -> bool {
        let [pause, give_up] = [SHORTEST_PAUSE, GIVE_UP].map(|wait| self.pace.scale(wait));
        let neighbour = self.touch(now, peer);
        let Some(search) = &mut neighbour.search else {
            return false;
        };
        neighbour.problem = problem;
        let elapsed = now.saturating_sub(search.since);
        search.next = now + pause.max(elapsed / 4);
        if elapsed >= give_up {
            (neighbour.search, neighbour.checked) = (None, Some(now));
        }
        elapsed >= give_up
    }

    /// Keeps a packet until the search ends, if there is room.
    pub fn hold(&mut self, route: Route, packet: Vec<u8>) -> bool {
        let has_room = self.held < MAX_HELD;
        if has_room {
            self.held += 1;
            self.known
                .entry(route.destination)
                .or_default()
                .held
                .push((route, packet));
        }
        has_room
    }

    pub fn release(&mut self, peer: IpAddr) -> Vec<(Route, Vec<u8>)> {
        let held = self
            .known
            .get_mut(&peer)
            .map(|neighbour| std::mem::take(&mut neighbour.held));
        let held = held.unwrap_or_default();
        self.held -= held.len();
        held
    }

    pub fn holds_packets(&self) -> bool {
        self.held > 0
    }

    /// The problem of any peer that packets wait for.
    pub fn any_problem(&self) -> Option<Unreachable> {
        let mut awaited = self
            .known
            .values()
            .filter(|neighbour| !neighbour.held.is_empty());
        awaited.find_map(|neighbour| neighbour.problem.clone())
    }

    pub fn forget_unused(&mut self, now: Duration) {
        (self.known).retain(|_, neighbour| {
            neighbour.search.is_some() || now.saturating_sub(neighbour.used) < FORGET
        });
    }
}

impl Neighbour {
    /// A silent neighbour may yet answer, but waiting makes no route.
    pub fn may_be_found(&self) -> bool {
        self.is_searched_for() && (self.problem.as_ref()).is_none_or(|problem| problem.is_silent)
    }

    pub fn is_searched_for(&self) -> bool {
        self.search.is_some()
    }
}
