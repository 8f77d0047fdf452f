//! Puts together what the device knows of a failure.

use std::net::IpAddr;
use std::time::Duration;

use super::Driver;
use crate::connect::cm::Ending;
use crate::device::verbs::{Error, ErrorKind};
use crate::rules::{Status, Violation};
use crate::transport::Completion;
use crate::wire::Qpn;

impl Driver {
    /// Why nothing useful has come since then from this peer or for this queue pair, or with
    /// neither from anyone, where the reason lies on our side.
    pub fn why_silent(
        &self,
        peer: Option<IpAddr>,
        qpn: Option<Qpn>,
        since: Duration,
    ) -> Option<Error> {
        let dropped = self.port.drops().since(since, peer, qpn);
        dropped.or_else(|| self.port.obstacle(peer, since))
    }

    pub fn why_failed(&self, completion: &Completion) -> Option<Error> {
        let Completion {
            id,
            qpn,
            kind,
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
        Some(cause.during(format_args!(
            "{kind:?} {id} on QP {qpn} ended with {status}{earlier}"
        )))
    }

    /// Why an exchange with `peer` that began then has ended.
    pub fn why_exchange_ended(&self, ending: &Ending, peer: IpAddr, since: Duration) -> Error {
        let is_unanswered = matches!(ending, Ending::Unanswered { .. });
        let cause = is_unanswered.then(|| self.why_silent(Some(peer), None, since));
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
        let cause = || {
            let peer = self.engine.query_qp(qpn)?.attributes.address.peer;
            self.why_silent(Some(peer), Some(qpn), self.qps.get(&qpn)?.since)
        };
        let timed_out = matches!(violation, Violation::RetriesSpent { .. });
        Error::of_violation(violation).because(timed_out.then(cause).flatten())
    }
}
