//! How long our own waits are in simulator time.

use std::time::Duration;

use crate::wire::{RnrTimer, timeout_of};

/// The speed of a simulated bus, by which the waits that we choose are scaled.
///
/// They were chosen for software on the wall clock, and one second of them would take a simulator
/// hours. The default leaves them as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    /// How long the bus takes for [`Self::BYTES`].
    pub unit: Option<Duration>,
}

impl Pace {
    /// What a wait of 1 ms becomes, in bytes of the bus.
    pub const BYTES: u32 = 64 << 10;
    /// Until a bus is measured, it is taken to carry 1 Gb/s.
    pub const UNMEASURED: Pace = Pace {
        unit: Some(Duration::from_nanos(8 * Self::BYTES as u64)),
    };

    /// It grows with the square root, so that an ACK timeout outlasts a burst of packets, and the
    /// longest timeouts still end within minutes. A longer wait stays the longer.
    pub fn scale(self, wait: Duration) -> Duration {
        let milliseconds = wait.as_secs_f64() * 1e3;
        (self.unit).map_or(wait, |unit| unit.mul_f64(milliseconds.sqrt()))
    }

    /// The same for a timeout of 4.096 us times 2 to the power of `code`.
    pub fn scale_code(self, code: u8) -> u8 {
        let wanted = self.scale(timeout_of(code));
        (1..31)
            .find(|code| timeout_of(*code) >= wanted)
            .unwrap_or(31)
    }

    /// The same for the wait after an RNR NAK.
    pub fn scale_rnr_timer(self, timer: RnrTimer) -> RnrTimer {
        let (wanted, mut timers) = (self.scale(timer.duration()), (1..32).map(RnrTimer::new));
        (timers.find(|timer| timer.duration() >= wanted)).unwrap_or(RnrTimer::new(0))
    }
}

/// Measures a bus by how long it is busy with each of our frames.
#[derive(Clone, Copy, Debug, Default)]
pub struct PaceMeter {
    busy: Duration,
    bytes: u64,
    /// When the frame that is on the bus began, and its length.
    current: Option<(Duration, usize)>,
}

impl PaceMeter {
    /// The bus was free at `now`, and took a frame of this length, if any.
    pub fn note_free(&mut self, now: Duration, taken: Option<usize>) {
        let current = taken.map(|len| (now, len));
        if let Some((start, len)) = std::mem::replace(&mut self.current, current) {
            self.busy += now.saturating_sub(start);
            self.bytes += len as u64;
        }
    }

    /// Whether a frame is on the bus.
    pub fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    /// By all frames so far.
    pub fn pace(&self) -> Pace {
        if self.busy.is_zero() {
            return Pace::UNMEASURED;
        }
        let units = self.bytes.max(1) as f64 / f64::from(Pace::BYTES);
        let unit = Some(self.busy.div_f64(units));
        Pace { unit }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_follow_the_bus_and_stay_as_they_are_without_one() {
        let mut meter = PaceMeter::default();
        assert_eq!(meter.pace(), Pace::UNMEASURED);
        // 8 bytes in each cycle of 4 ns, and a long pause between the frames.
        for start in [0, 1_000_000] {
            meter.note_free(Duration::from_nanos(start), Some(1024));
            meter.note_free(Duration::from_nanos(start + 512), None);
        }
        let wait = Duration::from_millis(100);
        assert_eq!(meter.pace().scale(wait), Duration::from_nanos(327_680));
        assert_eq!(meter.pace().scale_code(14), 7);
        assert_eq!(Pace::default().scale(wait), wait);
        assert_eq!(Pace::default().scale_code(14), 14);
        let rnr_code = |pace: Pace| pace.scale_rnr_timer(RnrTimer::USUAL).code();
        assert_eq!([meter.pace(), Pace::default()].map(rnr_code), [3, 12]);
    }
}
