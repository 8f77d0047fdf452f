//! The engine. It opens no socket, reads no clock and starts no thread.
//!
//! Packets go in from the BTH on, each for a [`Verdict`], and come out through an [`Outbox`].
//! Time is an argument: a `Duration` since any fixed start.

mod attributes;
mod completion_queue;
mod congestion;
mod counters;
mod engine;
mod error;
mod group;
mod in_flight;
mod inspect;
mod key_table;
mod keys;
pub mod memory;
mod outbox;
mod qp;
mod receive_queue;
mod requester;
mod responder;
mod schedule;
mod seam;
mod settings;
mod spares;
#[cfg(test)]
mod tests;
mod timers;
mod verbs;
mod verdict;
mod work;
mod xrc;

pub use attributes::{Address, QpAttributes, QpChange, QpConfig, ReceiveSource};
pub use completion_queue::{CompletionQueue, CqId, Notify};
pub use counters::Counters;
pub use engine::Engine;
pub use error::VerbError;
pub use keys::{Bind, DomainId, Region, WindowKind};
pub use outbox::{Outbox, Series};
pub use receive_queue::SrqId;
pub use seam::{Parts, Path, Route};
pub use settings::Settings;
pub use spares::Spares;
pub use verbs::QpStatus;
pub use verdict::{Outcome, Reply, Verdict};
pub use work::{
    Action, Completion, Data, Destination, Event, QpErrorKind, ReceiveRequest, Remote, Segment,
    Segments, SendRequest, Sender, WorkKind,
};
pub use xrc::{Relay, XrcDomainId};
