//! Counters, under the names that mlx5 gives them in sysfs.

use super::{Completion, WorkKind};
use crate::rules::{Refusal, Status, Violation};
use crate::wire::Nak;

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        /// The events that an engine has counted since it was made.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Counters {
            $(pub $name: u64,)*
        }

        impl Counters {
            pub fn named(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }

            /// Adds those of another group.
            pub fn add(&mut self, other: &Counters) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    rx_write_requests,
    rx_read_requests,
    rx_atomic_requests,
    rx_icrc_encapsulated,
    out_of_buffer,
    out_of_sequence,
    duplicate_request,
    resp_local_length_error,
    resp_remote_access_errors,
    resp_cqe_error,
    resp_cqe_flush_error,
    packet_seq_err,
    rnr_nak_retry_err,
    implied_nak_seq_err,
    local_ack_timeout_err,
    req_transport_retries_exceeded,
    req_rnr_retries_exceeded,
    req_remote_invalid_request,
    req_remote_access_errors,
    req_cqe_error,
    req_cqe_flush_error,
    np_ecn_marked_roce_packets,
    np_cnp_sent,
    rp_cnp_handled,
    roce_adp_retrans,
}

impl Counters {
    pub(super) fn count_violation(&mut self, violation: &Violation) {
        *match violation {
            Violation::Icrc { .. } => &mut self.rx_icrc_encapsulated,
            Violation::NoReceive => &mut self.out_of_buffer,
            Violation::PsnAhead { .. } => &mut self.out_of_sequence,
            Violation::PsnDuplicate { .. } | Violation::DuplicateUnmatched { .. } => {
                &mut self.duplicate_request
            }
            Violation::ReceiveTooSmall { .. } => &mut self.resp_local_length_error,
            _ if violation.refusal() == Refusal::Fatal(Nak::RemoteAccess) => {
                &mut self.resp_remote_access_errors
            }
            _ => return,
        } += 1;
    }

    pub(super) fn count_failure(&mut self, completion: &Completion) {
        let flushed = u64::from(completion.status == Status::Flushed);
        if matches!(completion.kind, WorkKind::Receive | WorkKind::ReceiveWrite) {
            self.resp_cqe_error += 1;
            self.resp_cqe_flush_error += flushed;
            return;
        }
        self.req_cqe_error += 1;
        self.req_cqe_flush_error += flushed;
        *match completion.status {
            Status::RetryExceeded => &mut self.req_transport_retries_exceeded,
            Status::RnrRetryExceeded => &mut self.req_rnr_retries_exceeded,
            Status::RemoteInvalidRequest => &mut self.req_remote_invalid_request,
            Status::RemoteAccess => &mut self.req_remote_access_errors,
            _ => return,
        } += 1;
    }
}
