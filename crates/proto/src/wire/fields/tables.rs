//! Where each header's fields lie, and how to show them.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::wire::cm::layout::{Span, bits, bytes};
use crate::wire::{Extension, Mac, Opcode, Syndrome};

/// A field's name, position and format.
pub type Row = (&'static str, Span, Show);

/// The format in which a field's value is printed.
#[derive(Clone, Copy, Debug)]
pub enum Show {
    Decimal,
    Hex,
    /// For numbers that tools print in either base.
    Both,
    Mac,
    Ipv4,
    Ipv6,
    Opcode,
    Syndrome,
}
use Show::{Both, Decimal, Hex};

impl Show {
    pub fn text(self, value: u128, bits: usize) -> String {
        let hex = format!("{value:#0width$x}", width = 2 + bits.div_ceil(4));
        match self {
            Decimal => value.to_string(),
            Hex => hex,
            Both => format!("{hex} ({value})"),
            Show::Mac => {
                let [.., a, b, c, d, e, f] = value.to_be_bytes();
                Mac([a, b, c, d, e, f]).to_string()
            }
            Show::Ipv4 => Ipv4Addr::from(value as u32).to_string(),
            Show::Ipv6 => Ipv6Addr::from(value).to_string(),
            Show::Opcode => format!("{hex} ({})", Opcode(value as u8)),
            Show::Syndrome => match Syndrome::from_byte(value as u8) {
                Syndrome::Ack(credits) => match credits.count() {
                    Some(count) => format!("{hex} (ACK, {count} credits)"),
                    None => format!("{hex} (ACK, no credit count)"),
                },
                other => other.to_string(),
            },
        }
    }
}

pub const MACS: &[Row] = &[
    ("destination", bytes(0, 6), Show::Mac),
    ("source", bytes(6, 6), Show::Mac),
];

pub const ETHER_TYPE: &[Row] = &[("EtherType", bytes(0, 2), Hex)];

pub const VLAN: &[Row] = &[
    ("TPID", bytes(0, 2), Hex),
    ("priority", bits(2, 7, 3), Decimal),
    ("drop eligible", bits(2, 4, 1), Decimal),
    ("ID", bits(2, 3, 12), Decimal),
];

pub const IPV4: &[Row] = &[
    ("version", bits(0, 7, 4), Decimal),
    ("header words", bits(0, 3, 4), Decimal),
    ("DSCP", bits(1, 7, 6), Decimal),
    ("ECN", bits(1, 1, 2), Decimal),
    ("length", bytes(2, 2), Decimal),
    ("ID", bytes(4, 2), Hex),
    ("reserved", bits(6, 7, 1), Decimal),
    ("don't fragment", bits(6, 6, 1), Decimal),
    ("more fragments", bits(6, 5, 1), Decimal),
    ("fragment offset", bits(6, 4, 13), Decimal),
    ("TTL", bytes(8, 1), Decimal),
    ("protocol", bytes(9, 1), Decimal),
    ("checksum", bytes(10, 2), Hex),
    ("source", bytes(12, 4), Show::Ipv4),
    ("destination", bytes(16, 4), Show::Ipv4),
];

/// The GRH too.
pub const IPV6: &[Row] = &[
    ("version", bits(0, 7, 4), Decimal),
    ("DSCP", bits(0, 3, 6), Decimal),
    ("ECN", bits(1, 5, 2), Decimal),
    ("flow label", bits(1, 3, 20), Hex),
    ("payload length", bytes(4, 2), Decimal),
    ("next header", bytes(6, 1), Decimal),
    ("hop limit", bytes(7, 1), Decimal),
    ("source", bytes(8, 16), Show::Ipv6),
    ("destination", bytes(24, 16), Show::Ipv6),
];

pub const UDP: &[Row] = &[
    ("source port", bytes(0, 2), Decimal),
    ("destination port", bytes(2, 2), Decimal),
    ("length", bytes(4, 2), Decimal),
    ("checksum", bytes(6, 2), Hex),
];

pub const BTH: &[Row] = &[
    ("opcode", bytes(0, 1), Show::Opcode),
    ("solicited", bits(1, 7, 1), Decimal),
    ("MigReq", bits(1, 6, 1), Decimal),
    ("pad count", bits(1, 5, 2), Decimal),
    ("version", bits(1, 3, 4), Decimal),
    ("P_Key", bytes(2, 2), Hex),
    ("FECN", bits(4, 7, 1), Decimal),
    ("BECN", bits(4, 6, 1), Decimal),
    ("reserved", bits(4, 5, 6), Hex),
    ("destination QPN", bytes(5, 3), Both),
    ("AckReq", bits(8, 7, 1), Decimal),
    ("reserved", bits(8, 6, 7), Hex),
    ("PSN", bytes(9, 3), Both),
];

/// The header of a management datagram.
pub const MAD: &[Row] = &[
    ("base version", bytes(0, 1), Decimal),
    ("management class", bytes(1, 1), Hex),
    ("class version", bytes(2, 1), Decimal),
    ("method", bytes(3, 1), Hex),
    ("status", bytes(4, 2), Hex),
    ("transaction", bytes(8, 8), Hex),
    ("attribute", bytes(16, 2), Hex),
    ("modifier", bytes(20, 4), Hex),
];

const XRCETH: &[Row] = &[
    ("reserved", bytes(0, 1), Hex),
    ("SRQ number", bytes(1, 3), Both),
];

const DETH: &[Row] = &[
    ("Q_Key", bytes(0, 4), Hex),
    ("reserved", bytes(4, 1), Hex),
    ("source QPN", bytes(5, 3), Both),
];

const RETH: &[Row] = &[
    ("virtual address", bytes(0, 8), Hex),
    ("R_Key", bytes(8, 4), Hex),
    ("DMA length", bytes(12, 4), Decimal),
];

const ATOMIC: &[Row] = &[
    ("virtual address", bytes(0, 8), Hex),
    ("R_Key", bytes(8, 4), Hex),
    ("swap or add", bytes(12, 8), Hex),
    ("compare", bytes(20, 8), Hex),
];

const AETH: &[Row] = &[
    ("syndrome", bytes(0, 1), Show::Syndrome),
    ("MSN", bytes(1, 3), Decimal),
];

const FETH: &[Row] = &[
    ("selectivity", bits(3, 5, 2), Decimal),
    ("placement", bits(3, 3, 4), Decimal),
];

pub fn of(extension: Extension) -> &'static [Row] {
    match extension {
        Extension::Xrc => XRCETH,
        Extension::Deth => DETH,
        Extension::Reth => RETH,
        Extension::Atomic => ATOMIC,
        Extension::Aeth => AETH,
        Extension::Feth => FETH,
        Extension::AtomicAck => const { &[("original value", bytes(0, 8), Hex)] },
        Extension::Immediate => const { &[("immediate", bytes(0, 4), Hex)] },
        Extension::Invalidate => const { &[("R_Key", bytes(0, 4), Hex)] },
        Extension::CnpReserved => const { &[("reserved", bytes(0, 16), Hex)] },
    }
}
