//! Packet buses, decoded once for waveforms, tables and logs.
//!
//! [`find`] groups signals into buses by their names. A [`Bus`] turns the [`Values`] of each clock
//! cycle into rows. The [`Collector`] learns which buses carry packets, and keeps those in
//! [`Buses`], where the two directions of a link are one capture.

mod choice;
mod clock;
mod collect;
mod decode;
mod links;
mod names;
mod phy;
mod store;
mod wiring;

#[cfg(test)]
pub mod tests;

pub use choice::{BusChoice, signal_named};
pub use clock::{ClockFit, Edges};
pub use collect::Collector;
pub use decode::{
    Bus, Field, Handshake, KeepField, KeepKind, Level, Moment, Protocol, Segment, Values, Word,
};
pub use names::{Role, Signal, is_clock, is_input, shared_prefix, split_range};
pub use store::{Buses, Origin, Playback};
pub use wiring::{Fields, Source, find};

/// 8192 bits.
pub const MAX_LANES: usize = 1024;
