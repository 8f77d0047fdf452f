//! Bytes to packets and back. Nothing here judges a packet: that is the job of `rules`.

mod address;
mod aeth;
pub mod cm;
mod coalesced;
mod envelope;
mod fields;
mod frame;
mod headers;
pub mod icrc;
mod numbers;
mod opcode;
mod packet;
pub mod register;
#[cfg(test)]
mod tests;

pub use address::{Gid, Mac, Vlan, Vlans};
pub use aeth::{Aeth, Credits, Nak, RnrTimer, Syndrome};
pub use coalesced::{Coalesced, Run};
pub use envelope::{Envelope, Template, ipv4_checksum, source_port};
pub use fields::{Field, fields, spaced_hex};
pub use frame::{Arp, Content, Ethernet, Frame, Icmp, Ip, Roce, Start, Tcp, Udp};
pub use headers::{AtomicEth, Bth, Deth, Extension, Feth, Reth};
pub use icrc::Icrc;
pub use numbers::{Mtu, Psn, PsnOrder, Qpn, SrqNumber, timeout_of};
pub use opcode::{Opcode, Operation, Position, Transport};
pub use packet::{Headers, Malformed, Packet};

/// The UDP destination port of RoCE v2.
pub const ROCE_PORT: u16 = 4791;
/// The EtherType of RoCE v1.
pub const ROCE_V1_ETHERTYPE: u16 = 0x8915;
/// That of 802.3x pause frames and of PFC.
pub const PAUSE_ETHERTYPE: u16 = 0x8808;
/// A full member of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The longest message, in bytes.
pub const MAX_MESSAGE: u64 = 1 << 31;
/// The network header at the start of a RoCE v1 packet and of every UD receive buffer.
pub const GRH_LEN: usize = 40;
