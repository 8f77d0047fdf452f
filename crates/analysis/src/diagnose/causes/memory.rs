//! Why a key or an address is wrong.

use std::fmt;

use super::if_fits;
use crate::diagnose::parameters::Parameters;
use crate::diagnose::stream::Sent;
use crate::diagnose::{Reason, Region};
use crate::rules::{Cause, Violation};
use crate::wire::{Nak, Reth};

/// How far from an announced address a region of unknown length is taken to reach.
const REACH: u64 = 1 << 30;

/// How `actual` may have come from the key of `region`.
pub fn rkey(actual: u32, region: &Region, params: &Parameters) -> Vec<Reason> {
    let right = region.rkey;
    let has_it = |regions: &[Region]| regions.iter().any(|other| other.rkey == actual);
    let kept_bits = [24, 16, 8]
        .into_iter()
        .find(|bits| actual == right & ((1 << bits) - 1));
    let reasons = [
        if_fits(has_it(&params.sender().regions), Cause::RkeyOwnSide, || {
            format!("{actual:#010x} is the sender's own key; the peer's is {right:#010x}")
        }),
        if_fits(has_it(&params.stale_regions), Cause::RkeyStale, || {
            format!(
                "{actual:#010x} was the key of an earlier connection; this one's is {right:#010x}"
            )
        }),
        if_fits(actual == right.swap_bytes(), Cause::RkeyByteSwapped, || {
            format!("{actual:#010x} is the region's key {right:#010x} with its bytes swapped")
        }),
        kept_bits.filter(|_| actual != 0).map(|bits| {
            let detail =
                format!("{actual:#010x} is the low {bits} bits of the region's key {right:#010x}");
            Reason::new(Cause::RkeyTruncated, detail)
        }),
    ];
    let is_unloaded = actual == 0 && reasons.iter().all(Option::is_none);
    let zero = if_fits(is_unloaded, Cause::RkeyZero, || {
        format!("the set-up gave key {right:#010x}, and the requests carry 0")
    });
    reasons.into_iter().chain([zero]).flatten().collect()
}

/// Whether an address may well be in a region of unknown length. perftest announces the middle
/// of its buffer, so it may lie below the announced one.
pub fn is_near(va: u64, region: &Region) -> bool {
    match va.checked_sub(region.start) {
        Some(above) => above < 4 * REACH,
        None => region.start - va <= (REACH / 64).min(region.start / 2),
    }
}

fn offset_in(va: u64, region: &Region) -> Option<u64> {
    let offset = va.checked_sub(region.start)?;
    (offset < region.len.unwrap_or(REACH)).then_some(offset)
}

/// How the address of `target` may have come from one in `region`. The nearer a mended address
/// is to the region's start, the likelier the mistake.
pub fn address(target: Reth, region: &Region, params: &Parameters) -> Vec<Reason> {
    let (va, start) = (target.va, region.start);
    if let Some(overrun) = overrun(target, region) {
        return vec![overrun];
    }
    let mut fitting: Vec<(u64, Reason)> = Vec::new();
    let mut try_out = |meant: u64, home: &Region, cause, how: fmt::Arguments<'_>| {
        if let Some(offset) = offset_in(meant, home) {
            let whole = match meant - home.start {
                0 => format!("the region's address {meant:#x}"),
                _ => format!("{meant:#x}, an address in the region"),
            };
            let detail = format!("{va:#x} is {}", how.to_string().replace("{}", &whole));
            fitting.push((offset, Reason::new(cause, detail)));
        }
    };
    for bits in [32, 40, 48, 24, 16]
        .into_iter()
        .filter(|bits| va >> bits == 0 && start >> bits != 0)
    {
        // The region may straddle the boundary. So few bits as 24 fit by chance, unless exactly.
        let offset = va.wrapping_sub(start) & ((1 << bits) - 1);
        if bits >= 32 || offset == 0 && va != 0 {
            let how = format_args!("the low {bits} bits of {{}}");
            try_out(start.wrapping_add(offset), region, Cause::VaTruncated, how);
        }
    }
    try_out(
        va.rotate_left(32),
        region,
        Cause::VaHalvesSwapped,
        format_args!("{{}} with its halves swapped"),
    );
    try_out(
        va.swap_bytes(),
        region,
        Cause::VaByteSwapped,
        format_args!("{{}} with its bytes swapped"),
    );
    let each_half = va.swap_bytes().rotate_left(32);
    try_out(
        each_half,
        region,
        Cause::VaByteSwapped,
        format_args!("{{}} with the bytes of each half swapped"),
    );
    let how = format_args!("an offset into the region, which begins at {start:#x}");
    try_out(start.wrapping_add(va), region, Cause::VaOffset, how);
    for own in &params.sender().regions {
        try_out(
            va,
            own,
            Cause::VaOwnSide,
            format_args!("in the sender's own region; the peer's is at {start:#x}"),
        );
    }
    for stale in &params.stale_regions {
        try_out(
            va,
            stale,
            Cause::VaStale,
            format_args!("from an earlier connection; this one's region is at {start:#x}"),
        );
    }
    // Of two that fit alike, an offset is the simpler story.
    fitting.sort_by_key(|(offset, reason)| (*offset, reason.cause != Cause::VaOffset));
    fitting.into_iter().map(|(_, reason)| reason).collect()
}

/// It starts inside the region, or just past it, and ends outside.
fn overrun(target: Reth, region: &Region) -> Option<Reason> {
    let (offset, len) = (target.va.checked_sub(region.start)?, region.len?);
    let excess = offset.saturating_add(target.len.into()).checked_sub(len)?;
    if_fits(offset <= len.saturating_mul(2), Cause::VaOverrun, || {
        let excess = crate::diagnose::counted(excess, "byte");
        format!(
            "{} bytes at offset {offset} end {excess} past the region's {len}",
            target.len
        )
    })
}

/// What is likely to have drawn a NAK although no check failed, and a remark on it.
pub fn behind_nak(
    nak: Nak,
    request: &Sent,
    params: &Parameters,
) -> (Option<Violation>, Option<String>) {
    let receiver = params.receiver();
    match (nak, request.target) {
        (Nak::RemoteAccess, Some(Reth { va, rkey, len })) => {
            let asked = format!("it asked for {len} bytes at {va:#x} with R_Key {rkey:#010x}");
            match receiver.regions.iter().find(|region| region.rkey == rkey) {
                Some(region) if va < region.start || !is_near(va, region) => {
                    let (start, region_len) = (region.start, region.len);
                    (
                        Some(Violation::OutOfRange {
                            va,
                            len,
                            start,
                            region_len,
                        }),
                        None,
                    )
                }
                Some(region) => {
                    let end = (va - region.start) + u64::from(len);
                    let remark = format!(
                        "{asked}, the announced key: either the region ends before offset {end}, or it lacks the right"
                    );
                    (None, Some(remark))
                }
                None => (None, Some(asked)),
            }
        }
        (Nak::InvalidRequest, _) if request.opcode.operation().needs_own_response() => {
            let depth = receiver
                .read_depth
                .filter(|depth| u32::from(request.unanswered) >= *depth);
            (depth.map(|depth| Violation::ReadDepth { depth }), None)
        }
        _ => (None, None),
    }
}
