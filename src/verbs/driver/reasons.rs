//! Puts together what the device knows of a failure.

use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Driver;
use super::drops::{Dropped, Why};
use super::objects::QpRecord;
use crate::connect::cm::Ending;
use crate::endpoint::events::Notice;
use crate::rules::{Rule, Status, Violation};
use crate::transport::{Completion, CqId, Engine, QpAttributes, Verdict};
use crate::verbs::{Error, ErrorKind, advice};
use crate::wire::{Packet, Qpn};

impl Driver {
    /// Why nothing useful has come since then from this peer, or with none from anyone, where the
    /// reason lies on our side.
    pub fn why_silent(&self, peer: Option<IpAddr>, since: Duration) -> Option<Error> {
        let is_from_peer = |dropped: &Dropped| peer.is_none_or(|peer| peer == dropped.source);
        let dropped = self.drops.since(since, is_from_peer);
        dropped.or_else(|| self.obstacle(peer, since))
    }

    /// Why a completion queue has been empty since then.
    pub fn why_no_completion(&self, cq: CqId, since: Duration) -> Option<Error> {
        let rnr_wait = self.endpoint.engine.senders_into(cq).find_map(|qpn| {
            let wait = self.qps.get(&qpn)?.stalls.rnr_wait(&self.qp_status(qpn))?;
            Some(wait.during(format_args!("QP {qpn}")))
        });
        rnr_wait.or_else(|| self.why_silent(None, since))
    }

    pub fn why_failed(&self, completion: &Completion) -> Option<Error> {
        let Completion {
            qpn,
            status,
            violation,
            ..
        } = *completion;
        if status == Status::Success {
            return None;
        }
        let cause = violation.map(|violation| self.explain(qpn, violation));
        let by_program =
            || Error::new(ErrorKind::Disconnected, "the QP was put in the error state");
        let cause = cause
            .or_else(|| self.why_ended(qpn))
            .unwrap_or_else(by_program);
        let earlier = if status == Status::Flushed && violation.is_some() {
            ", after an earlier failure"
        } else {
            ""
        };
        Some(cause.during(format_args!("{}{earlier}", ending(completion))))
    }

    /// As [`Self::why_failed`], but it does not repeat what the log has just said.
    pub fn failure_line(&self, completion: &Completion) -> Option<String> {
        let error = self.why_failed(completion)?;
        let logged = completion.violation.filter(|it| self.drops.has_logged(*it));
        Some(match logged.map(|violation| violation.rule().id()) {
            Some(rule) => format!("{}, for the reason above [{rule}]", ending(completion)),
            None => error.to_string(),
        })
    }

    /// Why an exchange with `peer` that began then has ended.
    pub fn why_exchange_ended(&self, ending: &Ending, peer: IpAddr, since: Duration) -> Error {
        let is_unanswered = matches!(ending, Ending::Unanswered { .. });
        let cause = is_unanswered.then(|| self.why_silent(Some(peer), since));
        Error::of_ending(ending).because(cause.flatten())
    }

    pub fn why_qp_failed(&self, qpn: Qpn) -> Option<Error> {
        let fault = self.qp_status(qpn).fault;
        (fault.map(|fault| self.explain(qpn, fault))).or_else(|| self.why_ended(qpn))
    }

    fn why_ended(&self, qpn: Qpn) -> Option<Error> {
        self.check_open(self.connection_of(qpn).ok()?).err()
    }

    pub fn explain(&self, qpn: Qpn, violation: Violation) -> Error {
        /// A healthy process may have to wait this long for a core.
        const USUAL_PAUSE: Duration = Duration::from_millis(20);
        let error = self.drops.explain(violation);
        let qp = self.endpoint.engine.query_qp(qpn).zip(self.qps.get(&qpn));
        let (Violation::RetriesSpent { psn, .. }, Some((qp, record))) = (violation, qp) else {
            return error;
        };
        let dropped = || self.why_unacknowledged(qpn, &qp.attributes, record.since);
        let (error, cause) = match psn == qp.attributes.send_psn {
            true => (error, record.stalls.wrong_start(psn).or_else(dropped)),
            false => (error.with_fix(advice::PEER_FELL_SILENT), dropped()),
        };
        let tries = span_of_tries(&qp.attributes);
        let is_hasty = self.port.runtime.is_realtime() && tries < USUAL_PAUSE && !tries.is_zero();
        let first_fix = is_hasty.then(|| advice::for_hasty_tries(tries));
        error.with_first_fix(first_fix).because(cause)
    }

    /// What this device did, while the retries lasted, that may have cost a request its ACK.
    fn why_unacknowledged(&self, qpn: Qpn, qp: &QpAttributes, made: Duration) -> Option<Error> {
        /// The program may poll some time after the last retry.
        const SLACK: Duration = Duration::from_secs(5);
        let since = made.max(self.now().saturating_sub(span_of_tries(qp) + SLACK));
        let peer = qp.address.peer;
        let is_relevant = |dropped: &Dropped| match dropped.qpn {
            _ if dropped.is_routine || matches!(dropped.why, Why::Message(_)) => false,
            Some(to) if to == qpn => true,
            // Both ends may be on this device.
            Some(to) if self.endpoint.engine.has_qp(to) => {
                to == qp.peer_qpn && dropped.source == qp.address.local
            }
            _ => dropped.source == peer,
        };
        let dropped = self.drops.since(since, is_relevant);
        (dropped.map(|dropped| dropped.during("possible cause")))
            .or_else(|| self.obstacle(Some(peer), made))
    }

    /// Logs the failure of a queue pair, unless a refused packet or the CQ has a line for it.
    pub(super) fn report_failure(&self, qpn: Qpn, violation: Violation) {
        if violation.rule() != Rule::CqOverrun && !self.drops.has_noted(violation) {
            tracing::warn!("{}", self.describe_failure(qpn, violation));
        }
    }

    fn describe_failure(&self, qpn: Qpn, violation: Violation) -> String {
        let is_xrc_target = self.endpoint.engine.xrc_domain_of(qpn).is_some();
        match violation {
            Violation::Naked { psn, .. } if is_xrc_target => format!(
                "QP {qpn} has failed: the request with PSN {psn} was refused by the process that has its SRQ, which says why"
            ),
            _ => format!("QP {qpn} has failed: {}", self.explain(qpn, violation)),
        }
    }

    /// Puts each failed request into the recording, unless a NAK in it shows the failure.
    pub(super) fn record_failures(&mut self) {
        let counters = self.endpoint.engine.counters();
        let failed = counters.req_cqe_error - counters.req_cqe_flush_error;
        if std::mem::replace(&mut self.failed_requests, failed) == failed {
            return;
        }
        let engine = &self.endpoint.engine;
        let faults = self.qps.iter_mut().filter_map(|(&qpn, record)| {
            let violation = engine.query_qp(qpn)?.fault?;
            (!std::mem::replace(&mut record.is_failure_recorded, true)).then_some((qpn, violation))
        });
        for (qpn, violation) in Vec::from_iter(faults) {
            let rule = violation.rule();
            if rule == Rule::RnrRetryExceeded || !self.drops.has_noted(violation) {
                let message = self.describe_failure(qpn, violation);
                self.endpoint.events.notice(Notice::broken(rule, message));
            }
        }
    }
}

fn span_of_tries(qp: &QpAttributes) -> Duration {
    qp.ack_timeout().unwrap_or_default() * (u32::from(qp.retry_count) + 1)
}

fn ending(completion: &Completion) -> String {
    let Completion {
        id,
        qpn,
        kind,
        status,
        ..
    } = completion;
    format!("{kind:?} {id} on QP {qpn} ended with {status}")
}

/// Takes a packet that broke a rule, or an RNR NAK, and logs the stall that it shows.
#[cold]
pub(super) fn look_for_stall(
    qps: &mut FxHashMap<Qpn, QpRecord>,
    engine: &Engine,
    now: Duration,
    (packet, verdict): (&[u8], Verdict),
) -> Option<()> {
    let packet = Packet::parse(packet).ok()?;
    let qpn = packet.headers.bth.dest_qpn;
    let (stalls, qp) = (&mut qps.get_mut(&qpn)?.stalls, engine.query_qp(qpn)?);
    let stall = stalls.note(now, &qp, &packet, verdict)?;
    // A receiver that is always slow must not flood the log.
    stalls.found += 1;
    if stalls.found.is_power_of_two() {
        let (count, peer) = (stalls.found, qp.attributes.address.peer);
        tracing::warn!(
            rule = stall.rule(),
            count,
            "QP {qpn}, connected to {peer}: {stall}"
        );
    }
    Some(())
}
