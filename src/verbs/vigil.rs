//! Who serves the peer's one-sided requests: a program that polls, or the device's thread.
//!
//! A program may stop polling at any time and spin on its memory instead. The thread must then be
//! on watch, but waking it costs many times what a packet does.

use std::time::Duration;

/// How long the thread stays on watch after it has had to serve a request for an absent program.
const SHORTEST_VIGIL: Duration = Duration::from_millis(10);
const LONGEST_VIGIL: Duration = Duration::from_secs(1);
/// A program whose polls are further apart has been doing something else.
const ABSENCE: Duration = Duration::from_micros(50);
const BUSY_POLLING: Duration = Duration::from_micros(5);
/// So many requests in a row that find the program polling end the watch.
const ENOUGH_ATTENDED: u32 = 16;
const FEWEST_ROUNDS: u32 = 4;
const MOST_ROUNDS: u32 = 4096;

/// How many one-sided requests the device has served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Served {
    pub writes: u64,
    pub others: u64,
}

/// What a program's calls have shown of its habits.
#[derive(Debug, Default)]
pub struct Vigil {
    served: Served,
    /// When the last poll was, and whether it found no completion.
    last_poll: (Duration, bool),
    is_on: bool,
    /// The end and the length of the last watch.
    until: Duration,
    length: Duration,
    attended: u32,
    /// As they were at the last call that may have posted.
    writes_at_post: u64,
    completions_since_post: usize,
    /// In a row, of a post, its completion and one WRITE from the peer.
    rounds: u32,
    /// Added to the rounds that make a ping-pong, for each time that one has ended.
    distrust: u32,
}

impl Vigil {
    /// `before` and `served` are from the start and the end of the poll.
    pub fn note_poll(
        &mut self,
        now: impl FnOnce() -> Duration,
        [before, served]: [Served; 2],
        taken: usize,
    ) {
        self.completions_since_post += taken;
        if served == Served::default() {
            return;
        }
        let now = now();
        let (last_poll, was_empty) = std::mem::replace(&mut self.last_poll, (now, taken == 0));
        let (gap, known) = (now.saturating_sub(last_poll), self.served);
        (self.served, self.is_on) = (served, self.is_on && now <= self.until);
        if served == known {
            return;
        }
        let is_attended = before == known || (was_empty && gap < BUSY_POLLING);
        self.attended = match is_attended {
            true => self.attended.saturating_add(1),
            false => 0,
        };
        if self.is_on && self.attended >= ENOUGH_ATTENDED {
            (self.is_on, self.length) = (false, Duration::ZERO);
        } else if !self.is_on && !is_attended && gap > ABSENCE {
            self.begin(now);
        }
    }

    /// Only the end of a watch shows whether it was needed, so one that was is followed by a longer one.
    fn begin(&mut self, now: Duration) {
        self.length = match now < self.until + SHORTEST_VIGIL {
            true => (2 * self.length).clamp(SHORTEST_VIGIL, LONGEST_VIGIL),
            false => SHORTEST_VIGIL,
        };
        (self.is_on, self.until) = (true, now + self.length);
    }

    pub fn note_post(&mut self, writes: u64) {
        let arrived = writes - std::mem::replace(&mut self.writes_at_post, writes);
        match (std::mem::take(&mut self.completions_since_post), arrived) {
            (1, 1) => self.rounds = self.rounds.saturating_add(1),
            (0, 0) => {}
            _ => self.end_ping_pong(),
        }
    }

    pub fn end_ping_pong(&mut self) {
        if self.is_ping_pong() {
            let has_paid = self.rounds > MOST_ROUNDS + self.distrust;
            let more = (2 * self.distrust + FEWEST_ROUNDS).min(MOST_ROUNDS);
            self.distrust = if has_paid { 0 } else { more };
        }
        self.rounds = 0;
    }

    fn is_ping_pong(&self) -> bool {
        self.rounds >= FEWEST_ROUNDS + self.distrust
    }

    /// Whether the program has just had its completion, and would now spin until the peer's WRITE.
    /// It gets that sooner if its poll waits for it.
    pub fn awaits_write(&self, writes: u64) -> bool {
        self.is_ping_pong() && self.completions_since_post == 1 && writes == self.writes_at_post
    }

    /// Whether the thread must watch the link although the program polls.
    pub fn needs_thread(&self) -> bool {
        self.is_on && !self.is_ping_pong()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The thread has served the WRITEs that are new.
    fn poll(vigil: &mut Vigil, microseconds: u64, writes: u64, taken: usize) {
        let now = || Duration::from_micros(microseconds);
        vigil.note_poll(now, [Served { writes, others: 0 }; 2], taken);
    }

    #[test]
    fn the_thread_watches_only_for_a_program_that_is_away_when_requests_come() {
        let mut vigil = Vigil::default();
        for round in 1..100 {
            poll(&mut vigil, 500 * round, round, 0);
            assert!(vigil.needs_thread());
        }
        (100..120).for_each(|round| poll(&mut vigil, 50_000 + round, round, 0));
        assert!(!vigil.needs_thread());
        poll(&mut vigil, 60_000, 120, 0);
        assert!(vigil.needs_thread());
        poll(&mut vigil, 80_000, 120, 0);
        assert!(!vigil.needs_thread());
    }

    #[test]
    fn a_poll_that_serves_a_long_read_itself_was_no_absence() {
        let (mut vigil, reads) = (Vigil::default(), |others| Served { writes: 0, others });
        for round in 1..100 {
            let now = || Duration::from_micros(500 * round);
            vigil.note_poll(now, [reads(round - 1), reads(round)], 0);
            assert!(!vigil.needs_thread());
        }
    }

    #[test]
    fn a_watch_that_is_always_needed_seldom_ends() {
        let (mut vigil, mut ends) = (Vigil::default(), 0);
        for round in 1..100_000 {
            poll(&mut vigil, 100 * round, round, 0);
            poll(&mut vigil, 100 * round + 40, round, 0);
            ends += usize::from(vigil.until < Duration::from_micros(100 * round + 100));
        }
        assert!((10..20).contains(&ends), "{ends} in 10 s");
    }

    #[test]
    fn a_wait_that_keeps_failing_is_seldom_tried() {
        let (mut vigil, mut waits) = (Vigil::default(), Vec::new());
        for round in 0..10_000 {
            vigil.note_post(round);
            poll(&mut vigil, 100 * round, round, 1);
            if vigil.awaits_write(round) {
                waits.push(round);
                vigil.end_ping_pong();
            }
        }
        assert_eq!((waits[0], waits.len()), (4, 11));
    }
}
