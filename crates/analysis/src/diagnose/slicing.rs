//! Tells a frame that a mirror has cut from one whose IP length is wrong.
//!
//! A mirror or a tap cuts every frame at one length, and the file then gives that as the original.

use super::findings::Claim;
use super::judge::Judge;
use super::{FindingKey, Observation, Place};
use crate::rules::{Rule, Violation};
use crate::wire::{Icrc, Operation, Position, Roce, icrc};

/// No mirror cuts below Ethernet's shortest frame.
const SHORTEST: usize = 60;
/// The copies of one frame may differ by tags and by an FCS, or by a tunnel that is cut with them.
const SLACK: usize = 128;

/// One flow's frames. Lengths count from the IP header.
#[derive(Debug, Default)]
pub struct Slicing {
    /// The longest IP packet that the input has whole.
    longest: usize,
    /// The first frame that was taken as cut, and how many were.
    sliced: Option<(Violation, Place, u64)>,
    /// The length of a frame that lacks just its ICRC, and the finding.
    short: Option<(usize, Option<FindingKey>)>,
}

impl Slicing {
    /// Whether a whole IP packet of this length tells nothing new.
    #[inline(always)]
    pub fn is_routine(&self, total_len: usize) -> bool {
        total_len <= self.longest
    }

    /// Returns the frame's length on the wire, if it is likely to have been cut.
    #[inline]
    pub fn uncut_len(
        &mut self,
        roce: &Roce<'_>,
        observation: &Observation<'_>,
        judge: &mut Judge<'_>,
    ) -> Option<usize> {
        let ip = roce.ip.as_ref()?;
        let room = observation.len() - ip.offset;
        if ip.total_len <= room {
            if ip.total_len > self.longest {
                self.longest = ip.total_len;
                self.refute(judge);
            }
            return None;
        }
        let is_first_hand = observation.own_mac.is_some()
            || observation.place.line.is_some()
            || observation.is_from_bus;
        let may_be_cut = !is_first_hand
            && observation.len() + observation.offset >= SHORTEST
            && roce.offset + roce.len > observation.len()
            && self.longest <= room + SLACK
            && !is_whole_as_it_stands(roce, observation.len() - roce.offset.min(observation.len()));
        if !may_be_cut || !self.is_no_missing_icrc(room, ip.total_len, judge) {
            return None;
        }
        let actual = ip.total_len;
        let first = (Violation::IpLength { room, actual }, judge.place, 0);
        self.sliced.get_or_insert(first).2 += 1;
        Some(ip.offset + ip.total_len)
    }

    /// A frame that is four bytes short lacks its ICRC, unless longer ones end at the same place.
    fn is_no_missing_icrc(&mut self, room: usize, stated: usize, judge: &mut Judge<'_>) -> bool {
        if stated - room != icrc::LEN {
            if let Some((_, Some(key))) = self.short.take_if(|(short, ..)| *short == room) {
                judge.findings.withdraw(key);
            }
            return true;
        }
        let is_known_cut = matches!(self.sliced,
            Some((Violation::IpLength { room: known, .. }, ..)) if known == room);
        if !is_known_cut {
            let actual = stated;
            let key = judge.violation(Violation::IpLength { room, actual }, Vec::new);
            self.short = Some((room, key));
        }
        is_known_cut
    }

    /// A whole frame that is longer than the cut shows that no mirror made it.
    fn refute(&mut self, judge: &mut Judge<'_>) {
        let is_refuted = |(violation, ..): &mut (Violation, Place, u64)| matches!(*violation, Violation::IpLength { room, .. } if self.longest > room + SLACK);
        let Some((violation, place, count)) = self.sliced.take_if(is_refuted) else {
            return;
        };
        let remark = format!("no mirror cut it, since {} is longer", judge.place);
        let claim = || Claim::predicting(violation, true, false).remark(remark);
        if let Some((_, draft)) = judge.back_at(place).blame(Rule::LengthIp, None, claim) {
            draft.count += count - 1;
        }
    }
}

/// Whether its ICRC or its DMA length bears out that the packet ends where the frame does.
fn is_whole_as_it_stands(roce: &Roce<'_>, room: usize) -> bool {
    const FCS: usize = 4;
    [room, room.saturating_sub(FCS)].into_iter().any(|len| {
        let roce = roce.with_len(len);
        let has_dma_len = roce.packet().is_ok_and(|packet| {
            let opcode = packet.opcode();
            (opcode.operation(), opcode.position()) == (Operation::Write, Position::Only)
                && packet.headers.reth.map(|reth| reth.len as usize) == Some(packet.payload_len)
        });
        has_dma_len || roce.icrc() == Icrc::Good
    })
}
