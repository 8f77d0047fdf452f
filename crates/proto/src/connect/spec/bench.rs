//! All that turns a responder into a test bench: faults, a profile, and what to expect.

use std::str::FromStr;
use std::time::Duration;

use super::faults::parse_wait;
use super::fields::{Fields, parse_name};
use super::{FaultKind, FaultSpec, PatternSpec, parse_number};
use crate::wire::{Psn, timeout_of};

/// The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BenchSpec {
    pub faults: Vec<FaultSpec>,
    /// For the faults that have a rate. Without it, 0.
    pub seed: Option<u64>,
    pub profile: Option<Profile>,
    pub sender: Option<SenderSpec>,
    pub pattern: Option<PatternSpec>,
}

impl BenchSpec {
    pub fn is_empty(&self) -> bool {
        self.faults.is_empty() && self.profile.is_none() && self.pattern.is_none()
    }

    /// The PSN that a `wrap` fault has us pick.
    pub fn first_psn(&self) -> Option<Psn> {
        self.faults.iter().find_map(|fault| match fault.kind {
            FaultKind::FirstPsn(psn) => Some(psn),
            _ => None,
        })
    }

    /// Adds the faults of `other`, and whatever is not stated here.
    pub fn fill_from(&mut self, other: BenchSpec) {
        self.faults.extend(other.faults);
        self.seed = self.seed.or(other.seed);
        self.profile = self.profile.or(other.profile);
        self.sender = self.sender.or(other.sender);
        self.pattern = self.pattern.or(other.pattern);
    }
}

/// The NIC whose responses we imitate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Connectx,
    Rxe,
}

impl Profile {
    const NAMES: [(&str, Profile); 2] = [("connectx", Profile::Connectx), ("rxe", Profile::Rxe)];
}

impl FromStr for Profile {
    type Err = String;

    fn from_str(text: &str) -> Result<Profile, String> {
        parse_name(text, "profiles", &Self::NAMES)
    }
}

/// How the sender under test is set up. None of it is on the wire, and what is not stated is not judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SenderSpec {
    pub retries: Option<u8>,
    /// `None` also for 7, which means without limit.
    pub rnr_retries: Option<u8>,
    pub timeout: Option<Duration>,
    /// It may retransmit before its timeout, and give up after a total time, not a count.
    pub adaptive: bool,
    /// How long it may stay silent before it counts as stopped.
    pub patience: Duration,
}

impl Default for SenderSpec {
    fn default() -> SenderSpec {
        SenderSpec {
            retries: None,
            rnr_retries: None,
            timeout: None,
            adaptive: true,
            patience: Duration::from_secs(5),
        }
    }
}

impl SenderSpec {
    pub(super) const KEYS: &[&str] = &["retry", "rnr-retry", "timeout", "timer", "patience"];

    pub(super) fn from_fields(fields: &Fields) -> Result<SenderSpec, String> {
        let count = |text: &str| parse_number(text, 7_u8);
        let timer =
            |text: &str| parse_name(text, "timers", &[("adaptive", true), ("fixed", false)]);
        let timeout = fields.optional("timeout", |text| match parse_number(text, u64::MAX) {
            Ok(code @ 1..=31) => Ok(timeout_of(code as u8)),
            Ok(_) => Err("a code is 1 to 31; or give a time, such as 50us".to_owned()),
            Err(_) => parse_wait(text),
        })?;
        // A device may take four times its timeout.
        let usual = (SenderSpec::default().patience).max(5 * timeout.unwrap_or_default());
        let patience = fields.optional("patience", parse_wait)?.unwrap_or(usual);
        if timeout.is_some_and(|timeout| patience <= timeout) {
            return Err("patience must be longer than timeout".to_owned());
        }
        Ok(SenderSpec {
            retries: fields.optional("retry", count)?,
            rnr_retries: (fields.optional("rnr-retry", count)?).filter(|count| *count < 7),
            timeout,
            adaptive: fields.optional("timer", timer)?.unwrap_or(true),
            patience,
        })
    }
}

impl FromStr for SenderSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<SenderSpec, String> {
        SenderSpec::from_fields(&Fields::from_option(text, Self::KEYS)?)
    }
}
