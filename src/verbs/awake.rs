//! Whether a thread that waits for an event first drives the device for a moment.
//!
//! That saves two wake-ups, the device's thread's and its own. But nobody watches the link between
//! such a wait and the next, so it is only for a thread whose events come soon and that is soon back.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Long enough for a peer that has to wake up. A thread may stay away for as long.
pub const MOMENT: Duration = Duration::from_micros(100);
/// What staying awake saves in one wait. A loss is made up for by skipping as many as would save it.
const GAIN: Duration = Duration::from_micros(25);
/// An absence counts for more than the short silence that it causes, since a peer feels that.
const GREATEST_LOSS: Duration = Duration::from_millis(2);
const MOST_SKIPS: u32 = 1024;

/// What one thread's waits have shown.
#[derive(Clone, Copy, Debug)]
struct Record {
    /// When its last wait ended, if it stayed awake to the end.
    left: Option<Instant>,
    /// How many waits go straight to sleep after a loss, and how many of them are left.
    penalty: u32,
    skips: u32,
}

thread_local! {
    static RECORD: Cell<Record> = const { Cell::new(Record::NEW) };
}

impl Record {
    const NEW: Record = Record {
        left: None,
        penalty: 0,
        skips: 0,
    };

    fn stays_awake(&mut self, now: Instant) -> bool {
        match self.left.take().map(|left| now - left) {
            Some(absence) if absence > MOMENT => self.lose(absence.min(GREATEST_LOSS)),
            Some(_) => self.penalty = self.penalty.saturating_sub(1),
            None => {}
        }
        let stays = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        stays
    }

    fn end_wait(&mut self, now: Instant, has_come: bool) {
        match has_come {
            true => self.left = Some(now),
            false => self.lose(MOMENT),
        }
    }

    fn lose(&mut self, time: Duration) {
        self.penalty = (2 * self.penalty + time.div_duration_f32(GAIN) as u32).min(MOST_SKIPS);
        self.skips = self.penalty;
    }
}

/// Repeats `poll` for up to a moment, until it gives something. If that does not pay, it is not called.
pub fn wait<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let (start, mut record, mut found) = (Instant::now(), RECORD.get(), None);
    if record.stays_awake(start) {
        let mut now = start;
        while found.is_none() && now - start < MOMENT {
            (found, now) = (poll(), Instant::now());
        }
        record.end_wait(now, found.is_some());
    }
    RECORD.set(record);
    found
}

/// Threads that take turns to wait have better use for the cores.
pub fn note_other_waiter() {
    let mut record = RECORD.get();
    record.lose(MOMENT);
    RECORD.set(record);
}

/// Whether this thread has just left such a wait, and so is likely to come back to the next.
pub fn is_between_waits() -> bool {
    RECORD.get().left.is_some_and(|it| it.elapsed() <= MOMENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 10,000 waits it stays awake. `wait` gives the microseconds before each, and
    /// whether its event comes soon.
    fn awake(record: &mut Record, wait: impl Fn(u64) -> (u64, bool)) -> usize {
        let mut now = record.left.unwrap_or_else(Instant::now);
        let stays = |index: &u64| {
            let (absence, comes_soon) = wait(*index);
            now += Duration::from_micros(absence);
            let stays = record.stays_awake(now);
            if stays {
                record.end_wait(now, comes_soon);
            }
            stays
        };
        (0..10_000).filter(stays).count()
    }

    #[test]
    fn a_thread_stays_awake_only_while_its_events_come_soon_and_it_is_soon_back() {
        let mut record = Record::NEW;
        assert_eq!(awake(&mut record, |_| (5, true)), 10_000);
        assert!(awake(&mut record, |_| (5, false)) < 20);
        assert!(awake(&mut record, |_| (5, true)) > 8900);
        assert!(awake(&mut record, |_| (500, true)) < 20);
    }

    #[test]
    fn a_rare_absence_is_forgiven_and_a_regular_one_is_not() {
        let with_absence_every = |count| {
            let absence = |index| if index % count == 0 { 5000 } else { 5 };
            awake(&mut { Record::NEW }, |index| (absence(index), true))
        };
        assert!(with_absence_every(2000) > 9500);
        assert!(with_absence_every(5) < 100);
    }
}
