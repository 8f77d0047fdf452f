//! Hand-made packets with the answers that they must draw, for any responder.
//!
//! The cases are the text files in `cases/`. A [`Bench`] is a responder whose set-up and memory
//! are ours, and is held to them exactly.

mod bench;
mod case;
pub mod examine;
mod fields;
mod frames;
mod parse;
mod script;
mod tap;
#[cfg(test)]
mod tests;
mod wire;

pub use bench::{Bench, FinalState, SENDER_QPN, WITNESS_PEER_QPN, play, play_all, same_bytes};
pub use case::{Case, Fit, HealthCheck, Side, pattern};
pub use frames::{Ends, Numbers, Station};
pub use parse::{health_check, script};
pub use script::{Answer, Completion, Data, Quirk, Request, Script, Setup, Step, WORD};
pub use tap::Tap;
pub use wire::{OnDevice, Wire};
