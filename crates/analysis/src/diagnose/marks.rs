//! Which bytes of a frame a violation is about.

use std::ops::Range;

use crate::rules::Violation;
use crate::wire::{Bth, Extension, Roce, icrc};

#[derive(Clone, Copy, Debug)]
pub enum Field {
    DestinationMac,
    /// An offset and a length in the IPv4 header, then in the IPv6 header.
    Ip([usize; 2], [usize; 2]),
    Udp(usize, usize),
    Bth(usize, usize),
    /// Counted from the RETH or the AtomicETH.
    Target(usize, usize),
    Payload,
    Icrc,
}

impl Field {
    pub const OPCODE: Field = Field::Bth(0, 1);
    pub const FLAGS: Field = Field::Bth(1, 1);
    pub const PSN: Field = Field::Bth(9, 3);
    pub const SYNDROME: Field = Field::Bth(Bth::LEN, 1);
    pub const IP_FLAGS: Field = Field::Ip([6, 2], [6, 1]);

    pub fn of(violation: &Violation) -> Option<Field> {
        use Violation::*;
        Some(match violation {
            MacWrong { .. } => Field::DestinationMac,
            IpChecksum { .. } => Field::Ip([10, 2], [0, 0]),
            IpFragment => Field::IP_FLAGS,
            IpOptions { .. } => Field::Ip([0, 1], [6, 1]),
            IpTtl => Field::Ip([8, 1], [7, 1]),
            IpLength { .. } => Field::Ip([2, 2], [4, 2]),
            WrongSource { .. } => Field::Ip([12, 4], [8, 16]),
            WrongDestination { .. } => Field::Ip([16, 4], [24, 16]),
            UdpLength { .. } | Malformed(_) => Field::Udp(4, 2),
            Icrc { .. } => Field::Icrc,
            OpcodeTransport { .. }
            | OpcodeReserved { .. }
            | OpcodeSequence { .. }
            | QpAccess { .. }
            | NoReceive
            | ResponseOpcode { .. } => Field::OPCODE,
            BthVersion { .. } | Pad { .. } => Field::FLAGS,
            Pkey { .. } => Field::Bth(2, 2),
            QpnUnknown { .. } => Field::Bth(5, 3),
            PsnAhead { .. } | PsnDuplicate { .. } | ResponseUnasked { .. } => Field::PSN,
            Qkey { .. } => Field::Bth(Bth::LEN, 4),
            SyndromeReserved { .. } | Naked { .. } => Field::SYNDROME,
            OutOfRange { .. } | Unaligned { .. } => Field::Target(0, 8),
            RkeyUnknown { .. } | RegionAccess { .. } => Field::Target(8, 4),
            MessageTooLong { .. } => Field::Target(12, 4),
            DmaLength { opcode, .. } if opcode.has(Extension::Reth) => Field::Target(12, 4),
            DmaLength { .. }
            | PathMtu { .. }
            | PayloadLength { .. }
            | ReceiveTooSmall { .. }
            | ResponseLength { .. } => Field::Payload,
            _ => return None,
        })
    }

    /// As far as it lies within the `captured` bytes of the frame.
    pub fn range(self, roce: &Roce<'_>, captured: usize) -> Option<Range<usize>> {
        let opcode = || Bth::parse(roce.transport()).map(|bth| bth.opcode);
        let (start, len) = match self {
            Field::DestinationMac => (0, 6),
            Field::Ip(v4, v6) => {
                let [offset, len] = if roce.ip?.v4 { v4 } else { v6 };
                (roce.ip?.offset + offset, len)
            }
            Field::Udp(offset, len) => (roce.udp?.offset + offset, len),
            Field::Bth(offset, len) => (roce.offset + offset, len),
            Field::Target(offset, len) => {
                let place = |extension| opcode()?.offset_of(extension);
                let start = place(Extension::Reth).or(place(Extension::Atomic));
                (roce.offset + start.unwrap_or(Bth::LEN) + offset, len)
            }
            Field::Payload => {
                let start = roce.offset + opcode()?.headers_len();
                (start, roce.icrc_offset().saturating_sub(start))
            }
            Field::Icrc => (roce.icrc_offset(), icrc::LEN),
        };
        Some(start..captured.min(start + len)).filter(|range| !range.is_empty())
    }
}
