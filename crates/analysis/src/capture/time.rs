//! The time of a simulation.

use std::fmt;
use std::time::Duration;

const FEMTOSECONDS_PER_NS: u128 = 1_000_000;

/// The time since a simulation began. It prints in nanoseconds, with all of its digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SimTime {
    femtoseconds: u128,
}

impl SimTime {
    pub const fn from_picoseconds(picoseconds: u64) -> Self {
        Self {
            femtoseconds: picoseconds as u128 * 1000,
        }
    }

    pub fn nanoseconds(self) -> f64 {
        self.femtoseconds as f64 / FEMTOSECONDS_PER_NS as f64
    }

    /// Rounded down to a nanosecond.
    pub fn duration(self) -> Duration {
        let nanoseconds = self.femtoseconds / FEMTOSECONDS_PER_NS;
        Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
    }
}

impl fmt::Display for SimTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.femtoseconds / FEMTOSECONDS_PER_NS;
        let fraction = format!(".{:06}", self.femtoseconds % FEMTOSECONDS_PER_NS);
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        write!(f, "{whole}{fraction} ns")
    }
}

/// The unit in which a waveform counts its times.
#[derive(Clone, Copy, Debug)]
pub struct Timescale {
    femtoseconds: u64,
}

impl Timescale {
    /// `factor` times 10 to the `exponent` seconds.
    pub fn new(factor: u32, exponent: i8) -> Self {
        let unit = 10u64.saturating_pow((i32::from(exponent) + 15).max(0) as u32);
        Self {
            femtoseconds: unit.saturating_mul(factor.into()),
        }
    }

    pub fn time(self, ticks: u64) -> SimTime {
        SimTime {
            femtoseconds: u128::from(ticks) * u128::from(self.femtoseconds),
        }
    }
}
