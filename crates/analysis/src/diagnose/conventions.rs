//! What a sender does that works with some peers, or that only silence shows to be wrong.

use std::time::Duration;

use etherparse::checksum::Sum16BitWords;

use super::findings::{Claim, Findings, Tally};
use super::judge::Judge;
use super::marks::Field;
use super::{FindingKey, Place};
use crate::rules::{Cause, Rule, Severity};
use crate::wire::{Bth, Frame, Ip, Operation, Packet, Roce, Transport, Udp};

/// No requester goes so long without asking for an ACK.
const MOST_UNASKED: (u64, Duration) = (1024, Duration::from_secs(1));

/// What a sender may do in every packet, and some peers accept. In the order of the checks.
#[derive(Clone, Copy, Debug)]
enum Habit {
    DfClear,
    UdpChecksum,
    NoMigReq,
}

/// Those that one packet shows, by [`Habit`].
#[derive(Clone, Copy, Debug)]
pub struct Habits([bool; 3]);

impl Habits {
    #[inline(always)]
    pub fn of_envelope(ip: &Ip, udp: &Udp) -> Habits {
        Habits([!ip.dont_fragment, udp.checksum != 0, false])
    }

    #[inline(always)]
    pub fn and_of(mut self, bth: Bth) -> Habits {
        self.0[Habit::NoMigReq as usize] =
            !bth.opcode.operation().is_response() && lacks_mig_req(bth);
        self
    }

    fn has(self, habit: Habit) -> bool {
        self.0[habit as usize]
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        !(self.0[0] | self.0[1] | self.0[2])
    }
}

#[inline(always)]
fn lacks_mig_req(bth: Bth) -> bool {
    !bth.mig_req && bth.dest_qpn.is_ordinary() && bth.opcode.transport() != Some(Transport::Ud)
}

#[derive(Debug, Default)]
pub struct Conventions {
    /// The finding about each [`Habit`].
    mentioned: [Option<FindingKey>; 3],
    /// The messages that ended without AckReq, from the first on.
    unasked: Option<(Place, u64)>,
    has_asked: bool,
    warned: Option<FindingKey>,
}

impl Conventions {
    #[inline]
    pub fn watch_envelope(&mut self, frame: &Frame<'_>, roce: &Roce<'_>, judge: &mut Judge<'_>) {
        let (Some(ip), Some(udp)) = (&roce.ip, &roce.udp) else {
            return;
        };
        let habits = Habits::of_envelope(ip, udp);
        if habits.has(Habit::DfClear) {
            let claim = || Claim::new(Tally::Of("packet"), "had the don't-fragment flag clear");
            self.mentioned[Habit::DfClear as usize] =
                judge.mention(Rule::IpDfClear, Some(Field::IP_FLAGS), claim);
        }
        if habits.has(Habit::UdpChecksum) {
            let claim = || checksum_claim(frame, ip, udp);
            self.mentioned[Habit::UdpChecksum as usize] =
                judge.mention(Rule::UdpChecksum, Some(Field::Udp(6, 2)), claim);
        }
    }

    /// The finding about each of these habits, or `None` for one that is new.
    fn findings_about(&self, habits: Habits) -> impl Iterator<Item = Option<FindingKey>> {
        let all = self.mentioned.iter().zip(habits.0);
        all.filter_map(|(key, is_shown)| is_shown.then_some(*key))
    }

    pub fn has_mentioned(&self, habits: Habits, findings: &Findings) -> bool {
        (self.findings_about(habits)).all(|key| key.is_some_and(|key| findings.stands(key)))
    }

    /// Counts a packet toward the findings that [`Self::has_mentioned`].
    pub fn mention_again(&self, habits: Habits, place: Place, findings: &mut Findings) {
        for key in self.findings_about(habits).flatten() {
            findings.count(key, place, 1);
            findings.touched.push(key);
        }
    }

    #[inline(always)]
    pub fn watches_ack_req(&self, bth: Bth) -> bool {
        !self.has_asked && bth.opcode.is_reliable()
    }

    pub fn watch_request(&mut self, packet: &Packet<'_>, judge: &mut Judge<'_>) {
        let (bth, operation) = (packet.headers.bth, packet.opcode().operation());
        if lacks_mig_req(bth) {
            let claim = || {
                Claim::new(
                    Tally::Of("request"),
                    "had MigReq 0, where a ConnectX sends 1",
                )
            };
            self.mentioned[Habit::NoMigReq as usize] =
                judge.mention(Rule::BthMigReq, Some(Field::FLAGS), claim);
        }
        if !self.watches_ack_req(bth) {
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
