//! Judges a frame up to its ICRC, and finds the packet that its sender meant.

use super::findings::{Claim, Tally};
use super::flows::Flow;
use super::judge::Judge;
use super::{Observation, causes};
use crate::rules::framing::{self, Arrival, FRAME_CHECKS};
use crate::rules::{Rule, Severity, Violation};
use crate::wire::{Bth, Frame, Headers, Icrc, Packet, Roce, icrc};

/// Applies the frame checks. Returns the packet with the length that its sender likely meant, if
/// the stated one is wrong.
#[inline]
pub fn judge_frame<'a>(
    frame: &Frame<'a>,
    roce: &Roce<'a>,
    observation: &Observation<'_>,
    wire_len: usize,
    flow: &mut Flow,
    judge: &mut Judge<'_>,
) -> Option<Roce<'a>> {
    let arrival = Arrival {
        own_mac: observation.own_mac,
        wire_len,
    };
    if framing::passes(frame, roce, &arrival) {
        return None;
    }
    blame_frame(frame, roce, observation, arrival, flow, judge)
}

#[cold]
fn blame_frame<'a>(
    frame: &Frame<'a>,
    roce: &Roce<'a>,
    observation: &Observation<'_>,
    arrival: Arrival,
    flow: &mut Flow,
    judge: &mut Judge<'_>,
) -> Option<Roce<'a>> {
    let is_receiver = observation.own_mac.is_some();
    let mut meant = None;
    for check in FRAME_CHECKS {
        let Some(violation) = check(frame, roce, &arrival).violation() else {
            continue;
        };
        match violation {
            Violation::RoceV1 => note_v1(is_receiver, judge),
            // Older NICs map an IPv4 group to another MAC, and that works between them.
            Violation::MacWrong { .. } if !is_receiver => {}
            Violation::IpChecksum { actual: 0, .. } if observation.outbound => {}
            // It may have been captured before a NIC filled it in: then the peer takes it.
            Violation::IpChecksum { actual: 0, .. } if !is_receiver => {
                let key = judge.violation(violation, Vec::new);
                if let Some(bth) = Bth::parse(roce.transport()) {
                    flow.stream.presume(key, bth.psn);
                }
            }
            _ => {
                judge.violation(violation, || causes::of_violation(violation, None, 0));
                if matches!(violation.rule(), Rule::LengthIp | Rule::LengthUdp) {
                    meant = Some(mend_length(frame, roce, &arrival));
                }
            }
        }
    }
    meant
}

fn note_v1(is_receiver: bool, judge: &mut Judge<'_>) {
    let severity = if is_receiver {
        Severity::Error
    } else {
        Severity::Warning
    };
    judge.mention(Rule::GidRoceV1, None, || {
        Claim::new(
            Tally::Of("packet"),
            "used RoCE v1, which a RoCE v2 queue pair never sees",
        )
        .severity(severity)
    });
}

/// Of the lengths that UDP, IP and the frame give: one that the ICRC bears out, or one that fits.
fn mend_length<'a>(frame: &Frame<'a>, roce: &Roce<'a>, arrival: &Arrival) -> Roce<'a> {
    let room = arrival
        .wire_len
        .max(frame.bytes.len())
        .saturating_sub(roce.offset);
    let by_ip = roce.ip.map_or(0, |ip| {
        (ip.offset + ip.total_len).saturating_sub(roce.offset)
    });
    let before_fcs = room.saturating_sub(4);
    let candidates = [by_ip, roce.len, room, before_fcs].map(|len| roce.with_len(len));
    let fitting = |each: &&Roce<'_>| (Bth::LEN + icrc::LEN..=room).contains(&each.len);
    let verified = candidates
        .iter()
        .filter(fitting)
        .find(|each| each.icrc() == Icrc::Good);
    *verified
        .or(candidates[..2].iter().find(fitting))
        .unwrap_or(roce)
}

/// What is left to judge of a packet that a snap length cut after its BTH.
pub fn bare_packet<'a>(roce: &Roce<'a>) -> Option<Packet<'a>> {
    let bth = Bth::parse(roce.transport())?;
    let overhead = bth.overhead() + icrc::LEN;
    Some(Packet {
        headers: Headers::from(bth),
        payload: &[],
        payload_len: roce.len.checked_sub(overhead)?,
    })
}
