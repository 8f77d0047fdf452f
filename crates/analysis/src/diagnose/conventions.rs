//! What a sender does that works with some peers, or that only silence shows to be wrong.

use std::time::Duration;

use etherparse::checksum::Sum16BitWords;

use super::findings::{Claim, Tally};
use super::judge::Judge;
use super::marks::Field;
use super::{FindingKey, Place};
use crate::rules::{Cause, Rule, Severity};
use crate::wire::{Frame, Ip, Operation, Packet, Roce, Transport, Udp};

/// No requester goes so long without asking for an ACK.
const MOST_UNASKED: (u64, Duration) = (1024, Duration::from_secs(1));

#[derive(Debug, Default)]
pub struct Conventions {
    /// The messages that ended without AckReq, from the first on.
    unasked: Option<(Place, u64)>,
    has_asked: bool,
    warned: Option<FindingKey>,
}

impl Conventions {
    pub fn watch_request(&mut self, packet: &Packet<'_>, judge: &mut Judge<'_>) {
        let (bth, operation) = (packet.headers.bth, packet.opcode().operation());
        if !bth.mig_req
            && bth.dest_qpn.is_ordinary()
            && bth.opcode.transport() != Some(Transport::Ud)
        {
            let claim = || {
                Claim::new(
                    Tally::Of("request"),
                    "had MigReq 0, where a ConnectX sends 1",
                )
            };
            judge.mention(Rule::BthMigReq, Some(Field::FLAGS), claim);
        }
        if self.has_asked || !bth.opcode.is_reliable() {
            return;
        }
        if bth.ack_req || operation.needs_own_response() {
            self.has_asked = true;
            self.unasked = None;
            self.warned
                .take()
                .into_iter()
                .for_each(|key| judge.findings.withdraw(key));
        } else if bth.opcode.position().ends() && operation != Operation::Reserved {
            let (first, count) = self.unasked.get_or_insert((judge.place, 0));
            *count += 1;
            if *count >= MOST_UNASKED.0 || judge.place.is_later_by(MOST_UNASKED.1, *first) {
                self.warn_of_unasked(judge);
            }
        }
    }

    fn warn_of_unasked(&mut self, judge: &mut Judge<'_>) {
        let Some((first, count)) = self.unasked else {
            return;
        };
        let claim = || {
            Claim::new(
                Tally::Of("message"),
                "ended without AckReq, and none with it",
            )
        };
        if let Some((key, draft)) = judge
            .back_at(first)
            .blame(Rule::BthNoAckRequest, None, claim)
        {
            draft.count = count;
            self.warned = Some(key);
        }
    }

    /// Returns whether a request asked for a response, and none came.
    pub fn settle(&mut self, was_answered: bool, judge: &mut Judge<'_>) -> bool {
        if !was_answered {
            self.warn_of_unasked(judge);
        }
        std::mem::take(self).has_asked && !was_answered
    }
}

#[inline]
pub fn watch_envelope(frame: &Frame<'_>, roce: &Roce<'_>, judge: &mut Judge<'_>) {
    let (Some(ip), Some(udp)) = (&roce.ip, &roce.udp) else {
        return;
    };
    if !ip.dont_fragment {
        let claim = || Claim::new(Tally::Of("packet"), "had the don't-fragment flag clear");
        judge.mention(Rule::IpDfClear, Some(Field::IP_FLAGS), claim);
    }
    if udp.checksum != 0 {
        judge.mention(Rule::UdpChecksum, Some(Field::Udp(6, 2)), || {
            checksum_claim(frame, ip, udp)
        });
    }
}

fn checksum_claim(frame: &Frame<'_>, ip: &Ip, udp: &Udp) -> Claim {
    let partial = ip.partial_checksum(udp.len);
    if partial == udp.checksum {
        let text = "had a UDP checksum that the sending host's NIC had yet to complete";
        return Claim::new(Tally::Of("packet"), text).severity(Severity::Note);
    }
    let datagram = frame
        .bytes
        .get(udp.offset..udp.offset + usize::from(udp.len));
    let pseudo_header = Sum16BitWords::new().add_2bytes(partial.to_be_bytes());
    let is_wrong = datagram.is_some_and(|all| pseudo_header.add_slice(all).ones_complement() != 0);
    Claim::new(Tally::Of("packet"), "had a UDP checksum, where NICs send 0")
        .causes(is_wrong.then(|| Cause::UdpChecksumWrong.into()))
}
