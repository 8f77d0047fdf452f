//! Scripts of what one queue pair is sent and must answer, and a simulation of two.

mod allocation;
mod answers;
mod bench;
mod congestion;
mod groups;
mod load;
mod nonsense;
mod packets;
mod queues;
mod recovery;
mod refusals;
mod requests;
mod series;
mod simulation;
mod states;
mod unreliable;
mod windows;

/// What every script uses.
mod prelude {
    pub use std::time::Duration;

    pub use super::bench::*;
    pub use super::packets::*;
    pub use crate::rules::{
        Access, QpState, Rule, Status, Status::Flushed, Status::Success, Violation,
    };
    pub use crate::transport::*;
    pub use crate::wire::{Nak, Opcode as Op, Psn, Qpn, Transport};
}
