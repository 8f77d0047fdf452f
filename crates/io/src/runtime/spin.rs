//! Whether a node's thread stays awake for the next frame.
//!
//! That saves a wake-up if the frame comes. But its sender may be waiting for our core, so a spin
//! that catches nothing makes the next ones rarer.

use std::time::Duration;

const MOST_SKIPS: u32 = 64;

#[derive(Debug, Default)]
pub struct Spin {
    /// Set while the thread spins, with whether it has yet found the link idle.
    until: Option<(Duration, bool)>,
    /// How many chances to spin are let pass after a miss, and how many of them are left.
    penalty: u32,
    skips: u32,
}

impl Spin {
    /// Follows each turn, and says whether the next comes at once.
    pub fn goes_on(&mut self, now: Duration, has_moved: bool, longest: Duration) -> bool {
        self.until = match (self.until, has_moved) {
            (None, false) => None,
            (None, true) if self.skips > 0 => {
                self.skips -= 1;
                None
            }
            (spin, true) => {
                if spin.is_some_and(|(_, was_idle)| was_idle) {
                    self.penalty = 0;
                }
                Some((now + longest, false))
            }
            (Some((until, _)), false) if now < until => Some((until, true)),
            (Some(_), false) => {
                (self.skips, self.penalty) = (self.penalty, (2 * self.penalty + 1).min(MOST_SKIPS));
                None
            }
        };
        self.until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand frames, this many microseconds apart, are followed by a spin.
    fn spins(spin: &mut Spin, gap: u64) -> usize {
        let mut turn = |time, has_moved| {
            let [now, longest] = [time, 10].map(Duration::from_micros);
            spin.goes_on(now, has_moved, longest)
        };
        let follow = |frame: &u64| {
            let is_spinning = turn(frame * gap, true);
            (1..gap).for_each(|idle| _ = turn(frame * gap + idle, false));
            is_spinning
        };
        (0..1000).filter(follow).count()
    }

    #[test]
    fn it_spins_only_while_that_catches_frames() {
        let mut spin = Spin::default();
        assert!(spins(&mut spin, 50) < 25);
        assert!(spins(&mut spin, 5) > 930);
    }
}
