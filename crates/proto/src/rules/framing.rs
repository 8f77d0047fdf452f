//! What a frame must satisfy before its BTH is looked at. A NIC drops a failure silently.

use super::{Check, Violation, none_fails};
use crate::wire::{Frame, Icrc, Mac, Roce, ipv4_checksum};

/// What the frame's bytes do not tell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// The receiver's MAC, where it is known.
    pub own_mac: Option<Mac>,
    /// The frame's length on the wire: more than its bytes if a capture cut it.
    pub wire_len: usize,
}

/// One check of the Ethernet, IP and UDP headers of a frame.
pub type FrameCheck = fn(&Frame<'_>, &Roce<'_>, &Arrival) -> Check;

/// In the order a receiver applies them.
pub const FRAME_CHECKS: [FrameCheck; 6] = [
    mac_is_ours,
    is_v2,
    ip_checksum_right,
    ip_is_plain,
    ttl_left,
    lengths_agree,
];

/// The quick way to know that [`apply`] would find nothing.
#[inline(always)]
pub fn passes(frame: &Frame<'_>, roce: &Roce<'_>, arrival: &Arrival) -> bool {
    none_fails(
        &FRAME_CHECKS,
        #[inline(always)]
        |check| check(frame, roce, arrival),
    )
}

/// Applies every frame check, up to the first that fails.
#[inline]
pub fn apply(frame: &Frame<'_>, roce: &Roce<'_>, arrival: &Arrival) -> Result<(), Violation> {
    if passes(frame, roce, arrival) {
        return Ok(());
    }
    FRAME_CHECKS
        .iter()
        .try_for_each(|check| check(frame, roce, arrival).into_result())
}

#[inline(always)]
pub fn mac_is_ours(frame: &Frame<'_>, _: &Roce<'_>, arrival: &Arrival) -> Check {
    let group = frame
        .ip
        .map(|ip| ip.destination)
        .filter(|ip| ip.is_multicast());
    Check::given(
        frame
            .ethernet
            .zip(group.map(Mac::of_group).or(arrival.own_mac)),
        |(ethernet, expected)| {
            let actual = ethernet.destination;
            Check::require(actual == expected, Violation::MacWrong { expected, actual })
        },
    )
}

#[inline(always)]
pub fn is_v2(_: &Frame<'_>, roce: &Roce<'_>, _: &Arrival) -> Check {
    Check::require(!roce.is_v1(), Violation::RoceV1)
}

#[inline(always)]
pub fn ip_checksum_right(frame: &Frame<'_>, _: &Roce<'_>, _: &Arrival) -> Check {
    Check::given(frame.ip, |ip| {
        if !ip.v4 {
            return Check::Pass;
        }
        let header = &frame.bytes[ip.offset..][..ip.header_len];
        let (expected, actual) = (
            ipv4_checksum(header),
            u16::from_be_bytes([header[10], header[11]]),
        );
        // Ones' complement has two zeros.
        Check::require(
            expected % 0xffff == actual % 0xffff,
            Violation::IpChecksum { expected, actual },
        )
    })
}

#[inline(always)]
pub fn ip_is_plain(frame: &Frame<'_>, _: &Roce<'_>, _: &Arrival) -> Check {
    Check::given(frame.ip, |ip| match ip {
        _ if ip.fragment => Check::Fail(Violation::IpFragment),
        _ => Check::require(
            !ip.has_options(),
            Violation::IpOptions {
                header_len: ip.header_len,
            },
        ),
    })
}

#[inline(always)]
pub fn ttl_left(frame: &Frame<'_>, _: &Roce<'_>, _: &Arrival) -> Check {
    Check::given(frame.ip, |ip| {
        Check::require(ip.hop_limit > 0, Violation::IpTtl)
    })
}

#[inline(always)]
pub fn lengths_agree(frame: &Frame<'_>, roce: &Roce<'_>, arrival: &Arrival) -> Check {
    Check::given(frame.ip, |ip| {
        let room = arrival.wire_len.max(frame.bytes.len()) - ip.offset;
        if ip.total_len > room || ip.total_len < ip.header_len {
            return Check::Fail(Violation::IpLength {
                room,
                actual: ip.total_len,
            });
        }
        let expected = ip.total_len - ip.header_len;
        let actual = roce.udp.map_or(expected, |udp| udp.len.into());
        Check::require(
            actual == expected,
            Violation::UdpLength { expected, actual },
        )
    })
}

pub fn icrc_right(icrc: Icrc) -> Check {
    match icrc {
        Icrc::Good => Check::Pass,
        Icrc::Bad { on_wire, correct } => Check::Fail(Violation::Icrc { on_wire, correct }),
        Icrc::Unchecked => Check::Unknown,
    }
}
