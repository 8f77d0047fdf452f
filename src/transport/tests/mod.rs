//! Scripts of what one queue pair is sent and must answer, and a simulation of two.

mod answers;
mod bench;
mod packets;
mod refusals;
mod simulation;
mod unreliable;

/// What every script uses.
mod prelude {
    pub use std::time::Duration;

    pub use super::bench::*;
    pub use super::packets::*;
    pub use crate::rules::{Access, QpState, Rule, Status, Violation};
    pub use crate::transport::*;
    pub use crate::wire::{Nak, Opcode as Op, Psn, Qpn, Transport};
}
