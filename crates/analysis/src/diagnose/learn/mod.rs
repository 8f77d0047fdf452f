//! Learns connections from the exchanges that set them up.

mod cm;
mod cores;
mod handshake;
mod tcp;

pub use cm::CmExchanges;
pub use cores::CoreExchanges;
pub use tcp::TcpStreams;
