//! How much of each frame could be checked. What may be RoCE and was not is a warning.

use super::findings::{Claim, Findings, Tally};
use super::judge::Judge;
use super::{Observation, Packets, Place, Subject};
use crate::rules::{Cause, Rule};
use crate::wire::{Content, Frame, Icrc, Start};

/// What was done with one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Judged,
    Other,
    Unchecked(Lack),
}

/// Why a frame was not checked in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lack {
    /// The input says that it was cut.
    Cut,
    /// It is shorter than its IP length, as if a mirror had cut it.
    Sliced,
    /// It was cut before the end of the BTH, or of the headers that would show it to be RoCE.
    CutInHeaders,
    NoIpHeader,
    /// A header that comes before RoCE's makes no sense.
    Unreadable,
    /// In a tunnel that cannot be opened.
    Wrapped,
    /// Of no one frame: some bytes of a handshake were cut off, lost or out of order.
    HandshakeBytes,
    /// It was cut, and segmentation offload may have joined several packets in it.
    CutJoined,
}

impl Coverage {
    pub fn of_roce(icrc: Icrc, has_bth: bool, observation: &Observation<'_>) -> Coverage {
        let is_cut = observation.wire_len > observation.bytes.len();
        match icrc {
            Icrc::Good | Icrc::Bad { .. } => Coverage::Judged,
            _ if is_cut && !has_bth => Coverage::Unchecked(Lack::CutInHeaders),
            _ if observation.has_no_icrc && !is_cut => Coverage::Judged,
            _ if observation.start == Start::Bth => Coverage::Unchecked(Lack::NoIpHeader),
            _ if is_cut => Coverage::Unchecked(Lack::Cut),
            // A fragment, or a wrong length: it has an error of its own.
            _ => Coverage::Judged,
        }
    }

    pub fn of_other(frame: &Frame<'_>, observation: &Observation<'_>) -> Coverage {
        match frame.content {
            Content::Unreadable("ARP" | "TCP" | "ICMP") => Coverage::Other,
            Content::Unreadable(_) if observation.wire_len > observation.bytes.len() => {
                Coverage::Unchecked(Lack::CutInHeaders)
            }
            Content::Unreadable(_) => Coverage::Unchecked(Lack::Unreadable),
            _ => Coverage::Other,
        }
    }

    #[inline(always)]
    pub fn count(self, packets: &mut Packets, findings: &mut Findings, place: &Place) {
        packets.frames += 1;
        match self {
            Coverage::Judged => packets.judged += 1,
            Coverage::Other => packets.other += 1,
            Coverage::Unchecked(lack) => {
                packets.unchecked += 1;
                lack.warn(&mut Judge::new(findings, Subject::default(), *place));
            }
        }
    }
}

impl Lack {
    pub fn warn(self, judge: &mut Judge<'_>) {
        let mut judge = Judge::new(judge.findings, Subject::default(), judge.place);
        judge.tally(Rule::CheckIncomplete, self as u8, 1, || self.claim());
    }

    fn claim(self) -> Claim {
        let (noun, text, cause) = match self {
            Lack::Cut => (
                "packet",
                "had the end cut off, so the ICRC and the payload were not checked",
                Cause::CaptureCutPackets,
            ),
            Lack::Sliced => (
                "packet",
                "ended before the IP length, so the ICRC and the payload were not checked",
                Cause::CaptureCutPackets,
            ),
            Lack::CutInHeaders => (
                "frame",
                "may be RoCE, and had too little left after the cut to be checked at all",
                Cause::CaptureCutPackets,
            ),
            Lack::CutJoined => (
                "frame",
                "had the end cut off and may hold several packets, joined by segmentation offload, so none was checked",
                Cause::CaptureCutPackets,
            ),
            Lack::HandshakeBytes => {
                let text = "had bytes missing or out of order, so the QPNs, PSNs and keys may not have been checked";
                return Claim::new(Tally::Of("handshake"), text).advice(
                    "Capture whole packets and lose none, or give the numbers with --qp and --mr.",
                );
            }
            Lack::NoIpHeader => (
                "packet",
                "had no IP header, so the ICRC was not checked",
                Cause::CaptureNoIpHeader,
            ),
            Lack::Wrapped => (
                "frame",
                "may hold RoCE and could not be read",
                Cause::CaptureUnreadable,
            ),
            Lack::Unreadable => (
                "frame",
                "may be RoCE, and had an Ethernet, IP or UDP header that is too short or makes no sense",
                Cause::CaptureUnreadable,
            ),
        };
        let mut claim = Claim::new(Tally::Of(noun), text).causes([cause.into()]);
        if self == Lack::Sliced {
            claim.possible = true;
            claim = claim.remark(
                "a mirror or a tap truncates frames so; if there is none, the sender ends its frames early",
            );
        }
        claim
    }
}
