//! Flow tracking and root causes, for captures and live traffic alike.

mod analyser;
mod causes;
mod coalesced;
mod connection;
mod conventions;
mod coverage;
mod dissected;
mod findings;
mod flows;
mod framing;
mod history;
pub mod icrc;
mod integrity;
mod judge;
mod learn;
mod macs;
mod marks;
mod memory;
mod neighbours;
mod observation;
mod parameters;
mod pauses;
mod recovery;
mod registry;
mod report;
mod requests;
mod routine;
mod slicing;
mod stream;
mod summary;
mod surroundings;
#[cfg(test)]
mod tests;
mod tracker;
mod unknowns;
mod watch;

pub use analyser::Analyser;
pub use connection::{Connection, ConnectionId, End, EndId, Origin, Path, Region};
pub(crate) use dissected::Ahead;
pub use dissected::Dissected;
pub use findings::counted;
pub use observation::{Annotation, Observation, Options, Place};
pub use recovery::{Reaction, Recovery};
pub use report::{
    Excerpt, Finding, FindingKey, FollowOn, Packets, Reason, Refused, Report, Subject,
};
pub(crate) use routine::Vetted;

/// The most TCP streams, CM exchanges or ARP questions that are followed at once.
const MAX_EXCHANGES: usize = 1 << 12;
