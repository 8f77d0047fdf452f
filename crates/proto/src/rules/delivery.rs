//! What any packet must satisfy to reach its queue pair. A NIC drops a failure silently.

use super::{Check, Facts, PacketCheck, QpState, Violation};
use crate::wire::{Operation, Packet, Transport};

/// In the order a receiver applies them, once it has found the queue pair.
pub const DELIVERY_CHECKS: [PacketCheck; 7] = [
    version_is_zero,
    transport_matches,
    qp_is_ready,
    source_is_peer,
    destination_is_own,
    pkey_matches,
    qkey_matches,
];

/// All that these checks read of a packet. With equal facts, packets that are alike in this pass alike.
#[inline(always)]
pub fn likeness(packet: &Packet<'_>) -> u64 {
    let (bth, operation) = (&packet.headers.bth, packet.opcode().operation());
    let kind = u8::from(operation.is_response())
        | u8::from(operation == Operation::Cnp) << 1
        | u8::from(packet.headers.deth.is_some()) << 2
        | bth.opcode.0 & 0xe0;
    let qkey = packet.headers.deth.map_or(0, |deth| deth.qkey);
    u64::from(qkey) << 32
        | u64::from(bth.pkey) << 16
        | u64::from(bth.version) << 8
        | u64::from(kind)
}

#[inline(always)]
pub fn version_is_zero(packet: &Packet<'_>, _: &Facts) -> Check {
    let actual = packet.headers.bth.version;
    Check::require(actual == 0, Violation::BthVersion { actual })
}

#[inline(always)]
pub fn transport_matches(packet: &Packet<'_>, facts: &Facts) -> Check {
    let opcode = packet.opcode();
    Check::given(facts.transport, |expected| {
        let fits = opcode.transport() == Some(expected) || opcode.operation() == Operation::Cnp;
        Check::require(fits, Violation::OpcodeTransport { expected, opcode })
    })
}

#[inline(always)]
pub fn qp_is_ready(packet: &Packet<'_>, facts: &Facts) -> Check {
    let is_response = packet.opcode().operation().is_response();
    Check::given(facts.state, |state| match state {
        QpState::Error => Check::Fail(Violation::QpInError {
            first_fault: facts.first_fault,
        }),
        QpState::Reset | QpState::Init => Check::Fail(Violation::QpNotReady { state }),
        QpState::ReadyToReceive => Check::require(!is_response, Violation::QpNotReady { state }),
        QpState::ReadyToSend | QpState::SendDrained | QpState::SendError => Check::Pass,
    })
}

#[inline(always)]
pub fn source_is_peer(_: &Packet<'_>, facts: &Facts) -> Check {
    if facts.transport == Some(Transport::Ud) {
        return Check::Pass;
    }
    Check::given(facts.peer.zip(facts.source), |(expected, actual)| {
        Check::require(
            expected == actual,
            Violation::WrongSource { expected, actual },
        )
    })
}

#[inline(always)]
pub fn destination_is_own(_: &Packet<'_>, facts: &Facts) -> Check {
    if facts.transport == Some(Transport::Ud) {
        return Check::Pass;
    }
    Check::given(facts.local.zip(facts.destination), |(expected, actual)| {
        Check::require(
            expected == actual,
            Violation::WrongDestination { expected, actual },
        )
    })
}

/// The same partition, and at least one of the two is a full member.
#[inline(always)]
pub fn pkey_matches(packet: &Packet<'_>, facts: &Facts) -> Check {
    const FULL_MEMBER: u16 = 0x8000;
    let actual = packet.headers.bth.pkey;
    Check::given(facts.pkey, |expected| {
        let matches =
            (expected ^ actual) & !FULL_MEMBER == 0 && (expected | actual) & FULL_MEMBER != 0;
        Check::require(matches, Violation::Pkey { expected, actual })
    })
}

#[inline(always)]
pub fn qkey_matches(packet: &Packet<'_>, facts: &Facts) -> Check {
    let Some(deth) = packet.headers.deth else {
        return Check::Pass;
    };
    Check::given(facts.qkey, |expected| {
        Check::require(
            expected == deth.qkey,
            Violation::Qkey {
                expected,
                actual: deth.qkey,
            },
        )
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::rules::passes;

    #[test]
    fn packets_that_are_alike_pass_alike() {
        let (mut rng, mut verdicts) = (softroce_testing::seeded(), HashMap::new());
        let facts = [Transport::Rc, Transport::Uc, Transport::Ud].map(|transport| Facts {
            transport: Some(transport),
            state: Some(QpState::ReadyToReceive),
            pkey: Some(0xffff),
            qkey: Some(0),
            ..Facts::default()
        });
        for _ in 0..20_000 {
            let mut bytes = [0; 64];
            rng.fill(&mut bytes);
            // The version, the P_Key and the Q_Key are right half of the time.
            (bytes[1], bytes[2], bytes[3]) = (bytes[1] & 0xf1, 0xff, bytes[3] | 0xfe);
            bytes[12..16].copy_from_slice(&rng.u32(..2).to_be_bytes());
            let packet = &Packet::parse(&bytes).unwrap();
            let verdict = facts.map(|facts| passes(&DELIVERY_CHECKS, packet, &facts));
            let earlier = verdicts.entry(likeness(packet)).or_insert(verdict);
            assert_eq!(*earlier, verdict, "{}", packet.headers);
        }
    }
}
