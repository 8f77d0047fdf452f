//! What a packet must satisfy, and the catalogue of what can go wrong.
//!
//! A check is a pure function of a packet and of [`Facts`] that may be unknown. The engine
//! knows every fact and stops at the first failure; `diagnose` knows some and collects all.

mod catalogue;
pub mod delivery;
mod facts;
pub mod framing;
pub mod request;
pub mod response;
mod status;
mod violation;
mod wording;

pub use catalogue::{Basis, Cause, Rule, Severity};
pub use facts::{Access, Facts, Key, OpenMessage, QpState, ReadLoad, Receive};
pub use status::Status;
pub use violation::{Loss, Refusal, Violation};
pub use wording::{Evidence, icrc_bytes};

use crate::wire::Packet;

/// The result of one check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Pass,
    Fail(Violation),
    /// A fact that the check needs is not known.
    Unknown,
}

/// One check of a packet against a queue pair.
pub type PacketCheck = fn(&Packet<'_>, &Facts) -> Check;

impl Check {
    #[inline(always)]
    fn require(holds: bool, otherwise: Violation) -> Check {
        if holds {
            Check::Pass
        } else {
            Check::Fail(otherwise)
        }
    }

    /// Runs `check` if the fact is known.
    #[inline(always)]
    fn given<T>(fact: Option<T>, check: impl FnOnce(T) -> Check) -> Check {
        match fact {
            Some(fact) => check(fact),
            None => Check::Unknown,
        }
    }

    #[inline(always)]
    pub fn violation(self) -> Option<Violation> {
        match self {
            Check::Fail(violation) => Some(violation),
            Check::Pass | Check::Unknown => None,
        }
    }

    /// What is unknown is let through.
    pub fn into_result(self) -> Result<(), Violation> {
        self.violation().map_or(Ok(()), Err)
    }
}

/// Whether none fails. It is written out because the compiler keeps a loop, and then calls each
/// check through a pointer and builds violations that nobody reads.
#[inline(always)]
fn none_fails<C, const N: usize>(checks: &[C; N], run: impl Fn(&C) -> Check) -> bool {
    const { assert!(N <= 16) };
    macro_rules! at {
        ($($index:literal)*) => {
            $((N <= $index || !matches!(run(&checks[$index % N]), Check::Fail(_))))&&*
        };
    }
    at!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
}

/// The quick way to know that [`apply`] would find nothing.
#[inline(always)]
pub fn passes<const N: usize>(
    checks: &[PacketCheck; N],
    packet: &Packet<'_>,
    facts: &Facts,
) -> bool {
    none_fails(
        checks,
        #[inline(always)]
        |check| check(packet, facts),
    )
}

/// Applies checks in order, up to the first that fails.
#[inline(always)]
pub fn apply<const N: usize>(
    checks: &[PacketCheck; N],
    packet: &Packet<'_>,
    facts: &Facts,
) -> Result<(), Violation> {
    if passes(checks, packet, facts) {
        return Ok(());
    }
    checks
        .iter()
        .try_for_each(|check| check(packet, facts).into_result())
}
