//! The handshakes of the stock test tools: perftest, the pingpong programs and qperf.
//! Those of FPGA cores are in [`cores`].

mod client;
pub mod cores;
mod decoder;
mod error;
mod observer;
mod options;
mod perftest;
mod qperf;
mod record;
mod script;
mod server;
#[cfg(test)]
mod tests;

use std::fmt;

pub use client::{Client, ClientStep};
pub use error::{Error, Flaw};
pub use observer::{Learned, Observer};
pub use options::{Method, Test, Verb};
pub use perftest::{Report, Version};
pub use record::QpRecord;
pub use server::{Abilities, QpRequest, Server, ServerStep};

/// Of perftest and the pingpong programs, in TCP and in RDMA-CM.
pub const PORT: u16 = 18515;
/// Of their UD queue pairs, unless RDMA-CM sets those up.
pub const QKEY: u32 = 0x1111_1111;
/// The longest message on a control connection.
pub const MAX_SEND_LEN: usize = options::Negotiation::LONG;
/// The most queue pairs in one handshake.
pub const MAX_QPS: usize = 1 << 16;

/// The family of stock programs that a handshake belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Perftest,
    /// `ibv_rc_pingpong` and its UC, UD and SRQ siblings, whose handshakes look alike.
    Pingpong,
    Qperf,
    Core(&'static cores::Kind),
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Tool::Perftest => "perftest",
            Tool::Pingpong => "pingpong",
            Tool::Qperf => "qperf",
            Tool::Core(kind) => kind.title,
        })
    }
}

/// The client is the side that was given a host name. It speaks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Side::Client => "client",
            Side::Server => "server",
        })
    }
}

/// What the messages travel in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Tcp,
    /// One SEND each, on the control connection of perftest's `-R` or `-z`.
    Sends,
}
