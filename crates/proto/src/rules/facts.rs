//! What a check may know about the queue pair that a packet is for.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Rule;
use crate::wire::{Headers, Mtu, Opcode, Operation, Packet, Psn, Transport};

bitflags::bitflags! {
    /// What a queue pair or a memory region allows. The values are those of verbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may store their results here.
        const LOCAL_WRITE = 1;
        /// The peer may WRITE, and use ATOMIC WRITE.
        const REMOTE_WRITE = 1 << 1;
        /// The peer may READ.
        const REMOTE_READ = 1 << 2;
        /// The peer may compare and swap, and fetch and add.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to the region.
        const BIND_WINDOW = 1 << 4;
        /// The peer may ask for data to be made visible to everyone.
        const FLUSH_GLOBAL = 1 << 8;
        /// The peer may ask for data to be made persistent.
        const FLUSH_PERSISTENT = 1 << 9;
    }
}

impl Access {
    /// Remote write, read and atomics.
    pub const REMOTE: Access = Access::REMOTE_WRITE
        .union(Access::REMOTE_READ)
        .union(Access::REMOTE_ATOMIC);

    /// The access flags that a request needs.
    #[doc(hidden)]
    #[inline(always)]
    pub fn needed_by(headers: &Headers) -> Access {
        match headers.bth.opcode.operation() {
            Operation::Write | Operation::AtomicWrite => Access::REMOTE_WRITE,
            Operation::Read => Access::REMOTE_READ,
            Operation::CompareSwap | Operation::FetchAdd => Access::REMOTE_ATOMIC,
            Operation::Flush => {
                let feth = headers.feth.unwrap_or_default();
                let mut needed = Access::empty();
                needed.set(Access::FLUSH_GLOBAL, feth.global);
                needed.set(Access::FLUSH_PERSISTENT, feth.persistent);
                needed
            }
            _ => Access::empty(),
        }
    }
}

impl Serialize for Access {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.bits().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Access {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Access, D::Error> {
        u32::deserialize(deserializer).map(Access::from_bits_truncate)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .iter_names()
            .map(|(name, _)| name.to_lowercase().replace('_', " "))
            .collect();
        f.write_str(&if names.is_empty() {
            "nothing".to_owned()
        } else {
            names.join(", ")
        })
    }
}

/// The states of a queue pair, numbered as in verbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum QpState {
    /// Nothing may be posted.
    #[default]
    Reset,
    /// Receives may be posted.
    Init,
    /// RTR: requests are served.
    ReadyToReceive,
    /// RTS: sends may be posted too.
    ReadyToSend,
    /// SQD: no new send is begun.
    SendDrained,
    /// SQE: a UC or UD send failed; receiving goes on.
    SendError,
    /// Nothing is served, and posted work is flushed.
    Error,
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}

/// The message that a responder is in the middle of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OpenMessage {
    #[default]
    None,
    Send {
        received: Option<u32>,
    },
    Write {
        remaining: Option<u32>,
    },
}

impl OpenMessage {
    /// What is open once `packet` has been taken, whether or not it was in order.
    #[inline(always)]
    pub fn after(self, packet: &Packet<'_>) -> OpenMessage {
        let len = packet.payload_len as u32;
        match packet.opcode().operation() {
            _ if packet.opcode().position().ends() => OpenMessage::None,
            Operation::Send => OpenMessage::Send {
                received: self
                    .received_before(packet.opcode())
                    .map(|before| before.saturating_add(len)),
            },
            Operation::Write => OpenMessage::Write {
                remaining: self
                    .remaining_at(&packet.headers)
                    .and_then(|left| left.checked_sub(len)),
            },
            _ => OpenMessage::None,
        }
    }

    /// How many bytes of a SEND came before this packet of it.
    #[inline]
    pub fn received_before(self, opcode: Opcode) -> Option<u32> {
        match self {
            _ if opcode.position().starts() => Some(0),
            OpenMessage::Send { received } => received,
            _ => None,
        }
    }

    /// How many bytes of a WRITE are due, this packet's included.
    #[inline(always)]
    pub fn remaining_at(self, headers: &Headers) -> Option<u32> {
        match (headers.reth, self) {
            (Some(reth), _) => Some(reth.len),
            (None, OpenMessage::Write { remaining }) => remaining,
            _ => None,
        }
    }
}

/// The receive that a packet would use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receive {
    NonePosted,
    Posted { len: Option<u64> },
}

/// What the R_Key in a packet stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Unregistered,
    /// It belongs to another protection domain, or is a window of another queue pair.
    Foreign,
    Grants {
        start: Option<u64>,
        len: Option<u64>,
        access: Option<Access>,
    },
}

/// How many READs and atomics await their response, and how many may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadLoad {
    pub unanswered: u32,
    pub depth: u32,
}

/// `None` is "not known". The default knows nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// The packet's own addresses.
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,

    pub transport: Option<Transport>,
    pub state: Option<QpState>,
    /// What put the queue pair in the error state.
    pub first_fault: Option<Rule>,
    pub local: Option<IpAddr>,
    pub peer: Option<IpAddr>,
    pub pkey: Option<u16>,
    pub qkey: Option<u32>,
    pub mtu: Option<Mtu>,
    pub access: Option<Access>,

    pub expected_psn: Option<Psn>,
    pub message: Option<OpenMessage>,
    pub reads: Option<ReadLoad>,
    pub receive: Option<Receive>,
    pub key: Option<Key>,
}
