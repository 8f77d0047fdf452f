//! A RoCEv2 endpoint in user space that says why a packet was ignored.
//!
//! The modules are layers: each imports only from those declared before it.

mod sync;

mod wire;

mod rules;

mod transport;

mod connect;

mod diagnose;

mod capture;

mod link;

mod device;

mod report;

pub mod offline;

mod launch;

mod cli;

pub use device::verbs;

#[doc(hidden)]
pub mod unstable;

#[cfg(test)]
#[path = "testing/sniffer.rs"]
mod sniffer;
#[cfg(test)]
mod testing;
