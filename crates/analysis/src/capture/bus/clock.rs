//! Tells the clock of a bus from other clocks, by when its signals change.
//!
//! A signal changes at most once in a cycle of its own clock, and always at the same point of it.
//! A slower clock breaks the first rule, and an unrelated one the second. A multiple of the clock
//! keeps both, so the slowest that fits is taken.

/// So many changes tell.
const ENOUGH_CHANGES: u32 = 512;

/// The rising edges of a clock so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Edges {
    last: Option<u64>,
    /// The shortest cycle, since a clock may be gated.
    period: Option<u64>,
}

impl Edges {
    /// Comes before the changes at the same time.
    pub fn rise(&mut self, time: u64) {
        if let Some(last) = self.last.replace(time) {
            let cycle = time.saturating_sub(last);
            self.period = Some(self.period.map_or(cycle, |period| period.min(cycle)));
        }
    }
}

/// How well the changes of a bus's signals follow one clock.
#[derive(Clone, Debug)]
pub struct ClockFit {
    period: Option<u64>,
    /// For each signal: the edge before its last change, and how long before that was.
    latest: Vec<Option<(u64, u64)>>,
    changes: u32,
    /// Changes of a signal that had changed in the same cycle.
    doubles: u32,
    /// Changes at another point of the cycle than the signal's change before.
    drifts: u32,
}

impl ClockFit {
    pub fn new(signals: usize) -> Self {
        Self {
            period: None,
            latest: vec![None; signals],
            changes: 0,
            doubles: 0,
            drifts: 0,
        }
    }

    pub fn change(&mut self, signal: usize, time: u64, clock: Edges) {
        if self.has_enough() {
            return;
        }
        self.period = clock.period;
        let edge = clock.last.unwrap_or(0);
        let delay = time.saturating_sub(edge);
        self.changes += 1;
        if let Some((last_edge, last_delay)) = self.latest[signal].replace((edge, delay)) {
            self.doubles += u32::from(edge == last_edge);
            self.drifts += u32::from(delay != last_delay);
        }
    }

    pub fn has_enough(&self) -> bool {
        self.changes >= ENOUGH_CHANGES
    }

    /// `None` if the clock had not run by the last change.
    pub fn period(&self) -> Option<u64> {
        self.period
    }

    /// Allows for glitches, and for what happens before the clock starts.
    pub fn fits(&self) -> bool {
        self.doubles <= self.changes / 8 + u32::from(self.period.is_some())
    }

    /// Which clock is the bus's. The first wins a tie.
    pub fn best(fits: &[ClockFit]) -> usize {
        let mut left: Vec<_> = fits.iter().enumerate().collect();
        let doubles = left.iter().map(|(_, fit)| fit.doubles).min().unwrap_or(0);
        left.retain(|(_, fit)| fit.doubles <= doubles + fit.changes / 64);
        let drifts = left.iter().map(|(_, fit)| fit.drifts).min().unwrap_or(0);
        left.retain(|(_, fit)| fit.drifts <= drifts + fit.changes / 4);
        // A period that is rounded to the file's unit may be one short.
        let slowest = left
            .iter()
            .map(|(_, fit)| fit.period)
            .max()
            .flatten()
            .unwrap_or(0);
        let is_slowest = |fit: &ClockFit| fit.period.unwrap_or(0) >= slowest - slowest / 256;
        left.iter()
            .find(|(_, fit)| is_slowest(fit))
            .map_or(0, |(index, _)| *index)
    }
}
