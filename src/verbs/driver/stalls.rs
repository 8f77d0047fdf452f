//! Faults that no single packet shows: first PSNs that disagree, and RNR NAKs without end.

use std::time::Duration;

use crate::rules::{Cause, Rule, Violation};
use crate::transport::{Outcome, QpAttributes, QpStatus, Verdict};
use crate::verbs::{Error, ErrorKind, advice};
use crate::wire::{Operation, Packet, Psn, Syndrome};

/// A shorter wait for a receive is ordinary flow control.
const LONG_RNR_WAIT: Duration = Duration::from_secs(2);
/// The longest RNR timer is 655 ms, so NAKs further apart belong to different waits.
const RNR_GAP: Duration = Duration::from_millis(1500);
/// A first request that comes ahead once or twice may only follow a lost one.
const TRIES_AHEAD: u8 = 3;

/// RNR NAKs for one PSN.
#[derive(Clone, Copy, Debug)]
struct RnrWait {
    psn: Psn,
    first: Duration,
    last: Duration,
}

impl RnrWait {
    /// Notes a NAK, and says whether it is the one that makes the wait long.
    fn note(wait: &mut Option<RnrWait>, now: Duration, psn: Psn) -> bool {
        wait.take_if(|wait| wait.psn != psn || now - wait.last > RNR_GAP);
        let wait = wait.get_or_insert(RnrWait {
            psn,
            first: now,
            last: now,
        });
        let was_short = wait.last - wait.first < LONG_RNR_WAIT;
        wait.last = now;
        was_short && now - wait.first >= LONG_RNR_WAIT
    }
}

/// What one queue pair has seen of them since it was made or reset.
#[derive(Debug, Default)]
pub struct Stalls {
    pub found: u64,
    rnr_sent: Option<RnrWait>,
    rnr_received: Option<RnrWait>,
    /// The lowest PSN that came ahead of `rq_psn`, and how often.
    lowest_ahead: Option<(Psn, u8)>,
    /// The first PSN has been reported as wrong, or has proved right.
    is_start_settled: bool,
    /// A response that fits no request, and came before any that did.
    misfit: Option<(Psn, Syndrome)>,
}

impl Stalls {
    /// Takes a packet that broke a rule, or an RNR NAK. Returns what the user should now be told.
    pub fn note(
        &mut self,
        now: Duration,
        qp: &QpStatus,
        packet: &Packet<'_>,
        verdict: Verdict,
    ) -> Option<Error> {
        let psn = packet.psn();
        let syndrome = packet.headers.aeth.map(|aeth| aeth.syndrome);
        // The packets behind one that drew a NAK, as for want of a receive, are ahead by no fault.
        self.is_start_settled |=
            verdict.outcome == Outcome::Naked && psn == qp.attributes.receive_psn;
        match verdict.violation {
            None => {
                let is_endless = qp.attributes.rnr_retry == QpAttributes::RNR_RETRY_FOREVER;
                let is_long = RnrWait::note(&mut self.rnr_received, now, psn);
                self.rnr_wait(qp).filter(|_| is_long && is_endless)
            }
            Some(Violation::NoReceive) if verdict.outcome == Outcome::Naked => {
                RnrWait::note(&mut self.rnr_sent, now, psn).then(|| {
                    let evidence = format!(
                        "no receive is posted, so the peer's request at PSN {psn} has been refused with RNR NAKs for {LONG_RNR_WAIT:?}"
                    );
                    protocol(evidence, Rule::RnrNoReceive)
                })
            }
            Some(Violation::ResponseStale { .. } | Violation::ResponseUnasked { .. }) => {
                if qp.oldest_psn == qp.attributes.send_psn
                    && packet.opcode().operation() == Operation::Acknowledge
                {
                    self.misfit = syndrome.map(|syndrome| (psn, syndrome));
                }
                None
            }
            Some(violation) if !qp.has_executed && !self.is_start_settled => {
                let wrong_start = self.note_first_request(qp, psn, violation);
                wrong_start.inspect(|_| self.is_start_settled = true)
            }
            Some(_) => None,
        }
    }

    fn note_first_request(&mut self, qp: &QpStatus, psn: Psn, why: Violation) -> Option<Error> {
        let rq_psn = qp.attributes.receive_psn;
        let evidence = match why {
            Violation::PsnDuplicate { .. } | Violation::DuplicateUnmatched { .. } => format!(
                "the peer's first request has PSN {psn}, {} behind rq_psn {rq_psn}, so it counts as a repeat and is not executed, even if it is acknowledged; possible cause: its sq_psn is behind ({})",
                rq_psn.since(psn),
                Cause::PsnStartBehind
            ),
            Violation::PsnAhead { .. } => {
                self.lowest_ahead.take_if(|(low, _)| psn.is_before(*low));
                let (lowest, tries) = self.lowest_ahead.get_or_insert((psn, 0));
                *tries += u8::from(*lowest == psn);
                if *tries < TRIES_AHEAD {
                    return None;
                }
                format!(
                    "the peer's requests keep beginning at PSN {psn}, {} ahead of rq_psn {rq_psn}, and none is executed; possible causes: its sq_psn is ahead ({}), or the network drops the packets before that one, as it would if path_mtu is too large",
                    psn.since(rq_psn),
                    Cause::PsnStartAhead
                )
            }
            _ => return None,
        };
        Some(protocol(evidence, why.rule()))
    }

    /// The wait that the oldest send is in, if the peer has no receive for it.
    pub fn rnr_wait(&self, qp: &QpStatus) -> Option<Error> {
        let is_current = |wait: &RnrWait| qp.sends_pending > 0 && wait.psn == qp.oldest_psn;
        let RnrWait { psn, first, last } = self.rnr_received.filter(is_current)?;
        let limit = match qp.attributes.rnr_retry {
            QpAttributes::RNR_RETRY_FOREVER => {
                "; rnr_retry is 7, so it is sent again without limit, and does not complete until the peer posts one"
            }
            _ => "",
        };
        let evidence = format!(
            "the peer has no receive posted, and has refused the request at PSN {psn} with RNR NAKs for {:.1?}{limit}",
            last - first
        );
        Some(protocol(evidence, Rule::RnrNoReceive))
    }

    /// What the peer's responses say of `sq_psn`, for a first request that was never acknowledged.
    pub fn wrong_start(&self, sq_psn: Psn) -> Option<Error> {
        let (psn, syndrome) = self.misfit?;
        // An ACK of a repeat carries the last PSN that was executed, and a NAK the one expected.
        let (expected, sign) = match syndrome {
            Syndrome::Ack(_) => (psn + 1, "acknowledged"),
            _ => (psn, "sent a NAK for"),
        };
        let cause = match expected {
            _ if expected == sq_psn => return None,
            _ if sq_psn.is_before(expected) => Cause::PsnStartBehind,
            _ => Cause::PsnStartAhead,
        };
        let evidence = format!(
            "the peer {sign} PSN {psn}, which this QP never sent; possible cause: the peer's rq_psn is {expected}, while sq_psn is {sq_psn} ({cause})"
        );
        Some(Error::new(ErrorKind::Protocol, evidence).with_fix(advice::SAME_PSN))
    }
}

fn protocol(evidence: String, rule: Rule) -> Error {
    Error::new(ErrorKind::Protocol, evidence).with_rule(rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times, in ms, at which a wait is found to be long.
    fn reports(naks: impl Iterator<Item = (u64, u32)>) -> Vec<u64> {
        let mut wait = None;
        let mut note = |ms, psn| RnrWait::note(&mut wait, Duration::from_millis(ms), Psn::new(psn));
        naks.filter_map(|(ms, psn)| note(ms, psn).then_some(ms))
            .collect()
    }

    #[test]
    fn an_rnr_wait_is_reported_once_and_only_if_it_is_long() {
        let times = || (0..10_000).step_by(100);
        assert_eq!(reports(times().map(|ms| (ms, 7))), [2000]);
        assert!(reports(times().map(|ms| (ms, ms as u32 / 1900))).is_empty());
        assert!(reports(times().step_by(30).map(|ms| (ms, 7))).is_empty());
    }
}
