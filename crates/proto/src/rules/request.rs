//! What a request must satisfy to be executed.

use super::{Access, Check, Facts, Key, OpenMessage, PacketCheck, Receive, Violation};
use crate::wire::{
    GRH_LEN, Headers, MAX_MESSAGE, Mtu, Operation, Packet, Position, PsnOrder, Reth,
};

/// In the order a responder applies them to a request that has the expected PSN.
pub const REQUEST_CHECKS: [PacketCheck; 13] = [
    opcode_known,
    opcode_in_order,
    qp_allows,
    read_depth_left,
    receive_posted,
    payload_fits_opcode,
    key_registered,
    key_allows,
    range_in_region,
    pad_right,
    payload_fits_dma_length,
    send_fits_receive,
    atomic_aligned,
];

const ATOMIC_LEN: u32 = 8;

pub fn psn_in_sequence(packet: &Packet<'_>, facts: &Facts) -> Check {
    let actual = packet.psn();
    Check::given(facts.expected_psn, |expected| {
        match actual.relative_to(expected) {
            PsnOrder::Expected => Check::Pass,
            PsnOrder::Ahead(_) => Check::Fail(Violation::PsnAhead { expected, actual }),
            PsnOrder::Behind(_) => Check::Fail(Violation::PsnDuplicate { expected, actual }),
        }
    })
}

#[inline(always)]
pub fn opcode_known(packet: &Packet<'_>, _: &Facts) -> Check {
    let opcode = packet.opcode();
    Check::require(
        opcode.operation() != Operation::Reserved,
        Violation::OpcodeReserved { opcode },
    )
}

#[inline(always)]
pub fn opcode_in_order(packet: &Packet<'_>, facts: &Facts) -> Check {
    let opcode = packet.opcode();
    Check::given(
        facts.message,
        #[inline(always)]
        |open| {
            let in_order = match open {
                OpenMessage::None => opcode.position().starts(),
                OpenMessage::Send { .. } => {
                    !opcode.position().starts() && opcode.operation() == Operation::Send
                }
                OpenMessage::Write { .. } => {
                    !opcode.position().starts() && opcode.operation() == Operation::Write
                }
            };
            Check::require(in_order, Violation::OpcodeSequence { open, opcode })
        },
    )
}

#[inline(always)]
pub fn qp_allows(packet: &Packet<'_>, facts: &Facts) -> Check {
    let needed = Access::needed_by(&packet.headers);
    if needed.is_empty() {
        return Check::Pass;
    }
    Check::given(facts.access, |granted| {
        Check::require(
            granted.contains(needed),
            Violation::QpAccess { needed, granted },
        )
    })
}

#[inline(always)]
pub fn read_depth_left(packet: &Packet<'_>, facts: &Facts) -> Check {
    if !packet.opcode().operation().needs_own_response() {
        return Check::Pass;
    }
    Check::given(facts.reads, |reads| {
        Check::require(
            reads.unanswered < reads.depth,
            Violation::ReadDepth { depth: reads.depth },
        )
    })
}

#[inline(always)]
pub fn receive_posted(packet: &Packet<'_>, facts: &Facts) -> Check {
    if !packet.opcode().takes_receive() {
        return Check::Pass;
    }
    Check::given(facts.receive, |receive| {
        Check::require(receive != Receive::NonePosted, Violation::NoReceive)
    })
}

/// Applies to READ responses too.
#[inline(always)]
pub fn payload_fits_opcode(packet: &Packet<'_>, facts: &Facts) -> Check {
    let (opcode, actual) = (packet.opcode(), packet.payload_len as u32);
    let exactly = |expected| {
        Check::require(
            actual == expected,
            Violation::PayloadLength {
                opcode,
                expected,
                actual,
            },
        )
    };
    if let Some(reth) = packet
        .headers
        .reth
        .filter(|reth| u64::from(reth.len) > MAX_MESSAGE)
    {
        return Check::Fail(Violation::MessageTooLong {
            len: reth.len.into(),
        });
    }
    match opcode.operation() {
        Operation::AtomicWrite => return exactly(ATOMIC_LEN),
        operation if !operation.carries_payload() => return exactly(0),
        _ => {}
    }
    let fits = |mtu: Mtu| match opcode.position() {
        Position::First | Position::Middle => actual == mtu.bytes(),
        Position::Last => (1..=mtu.bytes()).contains(&actual),
        Position::Only => actual <= mtu.bytes(),
    };
    let misfit = Violation::PathMtu {
        mtu: facts.mtu,
        opcode,
        actual,
    };
    match facts.mtu {
        Some(mtu) => Check::require(fits(mtu), misfit),
        None if Mtu::ALL.into_iter().all(fits) => Check::Pass,
        None if Mtu::ALL.into_iter().any(fits) => Check::Unknown,
        None => Check::Fail(misfit),
    }
}

/// The memory that must be granted. A WRITE or READ of no bytes touches none, so its key is
/// never looked at.
#[inline(always)]
pub fn keyed_target(headers: &Headers) -> Option<Reth> {
    headers
        .target()
        .filter(|target| target.len > 0 || headers.feth.is_some())
}

#[inline(always)]
fn on_target(packet: &Packet<'_>, facts: &Facts, check: impl FnOnce(Reth, Key) -> Check) -> Check {
    match (keyed_target(&packet.headers), facts.key) {
        (Some(target), Some(key)) => check(target, key),
        (Some(_), None) => Check::Unknown,
        (None, _) => Check::Pass,
    }
}

#[inline(always)]
pub fn key_registered(packet: &Packet<'_>, facts: &Facts) -> Check {
    on_target(packet, facts, |target, key| key.is_registered(target.rkey))
}

#[inline(always)]
pub fn key_allows(packet: &Packet<'_>, facts: &Facts) -> Check {
    on_target(packet, facts, |target, key| {
        key.allows(target.rkey, Access::needed_by(&packet.headers))
    })
}

#[inline(always)]
pub fn range_in_region(packet: &Packet<'_>, facts: &Facts) -> Check {
    if packet.headers.feth.is_some_and(|feth| feth.whole_region) {
        return Check::Pass;
    }
    on_target(packet, facts, |target, key| {
        key.covers(target.va, target.len)
    })
}

impl Key {
    #[inline]
    pub fn is_registered(self, rkey: u32) -> Check {
        match self {
            Key::Unregistered => Check::Fail(Violation::RkeyUnknown { rkey }),
            Key::Foreign => Check::Fail(Violation::RkeyForeign { rkey }),
            Key::Grants { .. } => Check::Pass,
        }
    }

    #[inline]
    pub fn allows(self, rkey: u32, needed: Access) -> Check {
        let Key::Grants {
            access: Some(granted),
            ..
        } = self
        else {
            return Check::Unknown;
        };
        Check::require(
            granted.contains(needed),
            Violation::RegionAccess {
                rkey,
                needed,
                granted,
            },
        )
    }

    /// Of a region whose length is not known, only the start can be held against an address.
    #[inline]
    pub fn covers(self, va: u64, len: u32) -> Check {
        let Key::Grants {
            start: Some(start),
            len: region_len,
            ..
        } = self
        else {
            return Check::Unknown;
        };
        let outside = Violation::OutOfRange {
            va,
            len,
            start,
            region_len,
        };
        let end = va
            .checked_sub(start)
            .and_then(|offset| offset.checked_add(len.into()));
        match (end, region_len) {
            (None, _) => Check::Fail(outside),
            (Some(end), Some(region_len)) => Check::require(end <= region_len, outside),
            (Some(_), None) => Check::Unknown,
        }
    }
}

/// Applies to READ responses too.
#[inline(always)]
pub fn pad_right(packet: &Packet<'_>, _: &Facts) -> Check {
    let (payload_len, pad) = (packet.payload_len as u32, packet.headers.bth.pad);
    Check::require(
        (payload_len + u32::from(pad)).is_multiple_of(4),
        Violation::Pad { payload_len, pad },
    )
}

#[inline(always)]
pub fn payload_fits_dma_length(packet: &Packet<'_>, facts: &Facts) -> Check {
    let (opcode, actual) = (packet.opcode(), packet.payload_len as u32);
    if !matches!(
        opcode.operation(),
        Operation::Write | Operation::AtomicWrite
    ) {
        return Check::Pass;
    }
    Check::given(
        facts
            .message
            .unwrap_or_default()
            .remaining_at(&packet.headers),
        |remaining| {
            let fits = if opcode.position().ends() {
                actual == remaining
            } else {
                actual < remaining
            };
            Check::require(
                fits,
                Violation::DmaLength {
                    opcode,
                    remaining,
                    actual,
                },
            )
        },
    )
}

#[inline(always)]
pub fn send_fits_receive(packet: &Packet<'_>, facts: &Facts) -> Check {
    if packet.opcode().operation() != Operation::Send {
        return Check::Pass;
    }
    let Some(Receive::Posted {
        len: Some(capacity),
    }) = facts.receive
    else {
        return Check::Unknown;
    };
    Check::given(
        facts
            .message
            .unwrap_or_default()
            .received_before(packet.opcode()),
        |before| {
            let header = if packet.headers.deth.is_some() {
                GRH_LEN
            } else {
                0
            };
            let (needed, capacity) = (
                u64::from(before) + (header + packet.payload_len) as u64,
                capacity.min(MAX_MESSAGE),
            );
            Check::require(
                needed <= capacity,
                Violation::ReceiveTooSmall { capacity, needed },
            )
        },
    )
}

#[inline(always)]
pub fn atomic_aligned(packet: &Packet<'_>, _: &Facts) -> Check {
    let operation = packet.opcode().operation();
    match packet.headers.target() {
        Some(Reth { va, .. }) if operation.is_atomic() || operation == Operation::AtomicWrite => {
            Check::require(
                va.is_multiple_of(ATOMIC_LEN.into()),
                Violation::Unaligned { va },
            )
        }
        _ => Check::Pass,
    }
}
