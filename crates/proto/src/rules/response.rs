//! What a response must satisfy to be accepted.

use super::{Check, Violation};
use crate::wire::{Mtu, Operation, Packet, Psn, Syndrome};

/// The request that owns a response's PSN.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    pub operation: Operation,
    /// Of the request as it was first sent.
    pub first_psn: Psn,
    pub len: u32,
    pub mtu: Option<Mtu>,
}

/// `oldest` is the first PSN not yet acknowledged, and `next` the first never sent.
pub fn psn_outstanding(actual: Psn, oldest: Psn, next: Psn) -> Check {
    if actual.is_before(oldest) {
        return Check::Fail(Violation::ResponseStale { oldest, actual });
    }
    Check::require(
        actual.since(oldest) < next.since(oldest),
        Violation::ResponseUnasked { next, actual },
    )
}

/// Only an Acknowledge may carry a NAK.
#[inline]
pub fn syndrome_fits(packet: &Packet<'_>) -> Check {
    let opcode = packet.opcode();
    match packet.headers.aeth.map(|aeth| aeth.syndrome) {
        Some(Syndrome::Reserved(syndrome)) => Check::Fail(Violation::SyndromeReserved { syndrome }),
        Some(Syndrome::Nak(_) | Syndrome::Rnr(_))
            if opcode.operation() != Operation::Acknowledge =>
        {
            Check::Fail(Violation::ResponseOpcode {
                psn: packet.psn(),
                opcode,
            })
        }
        _ => Check::Pass,
    }
}

/// For a READ response or an atomic acknowledge. A plain ACK fits any request.
#[inline]
pub fn answers_request(packet: &Packet<'_>, awaited: &Awaited) -> Check {
    let wrong_opcode = Violation::ResponseOpcode {
        psn: packet.psn(),
        opcode: packet.opcode(),
    };
    match (packet.opcode().operation(), awaited.operation) {
        (Operation::Acknowledge, _) => Check::Pass,
        (Operation::AtomicAcknowledge, request) => {
            Check::require(request.is_atomic(), wrong_opcode)
        }
        (Operation::ReadResponse, Operation::Read) => Check::given(awaited.mtu, |mtu| {
            is_part_of_read(packet, awaited.first_psn, awaited.len, mtu)
        }),
        (Operation::ReadResponse, Operation::Flush | Operation::AtomicWrite) => {
            is_part_of_read(packet, awaited.first_psn, 0, Mtu::Mtu256)
        }
        _ => Check::Fail(wrong_opcode),
    }
}

/// The response to a partial retry may open with First or go on with Middle, so a packet in the
/// middle of the READ may be either.
#[inline]
fn is_part_of_read(packet: &Packet<'_>, first_psn: Psn, len: u32, mtu: Mtu) -> Check {
    let (psn, opcode, actual) = (packet.psn(), packet.opcode(), packet.payload_len as u32);
    let index = psn.since(first_psn);
    let expected = len
        .saturating_sub(index.saturating_mul(mtu.bytes()))
        .min(mtu.bytes());
    if actual != expected {
        return Check::Fail(Violation::ResponseLength {
            psn,
            expected,
            actual,
        });
    }
    let position = opcode.position();
    let in_place =
        position.ends() == (index + 1 == mtu.packets(len)) && (index > 0 || position.starts());
    Check::require(in_place, Violation::ResponseOpcode { psn, opcode })
}
