//! What a verbs program can change, for each rule that it can meet.
//!
//! The catalogue's fixes are for those who build packets. These name calls and attributes, as
//! libibverbs spells them, and no option of any command.

use std::time::Duration;

use crate::rules::Rule::{self, *};
use crate::rules::Violation;
use crate::wire::Opcode;
use crate::wire::cm::RejectReason;

/// The rules that no choice of a verbs program, on either end, can break.
#[rustfmt::skip]
const BELOW_VERBS: &[Rule] = &[
    MacWrong, IpChecksum, IpFragment, IpOptions, LengthIp, LengthUdp, IcrcMismatch, LengthHeaders,
    BthVersion, OpcodeReserved, LengthPayload, LengthPad, AethReserved, CmMalformed,
];
const NOT_THE_PROGRAM: &str = "No verbs call causes this: it comes from the peer's device or from the network. `softroce explain` with the rule's identifier describes the fault, and `softroce check` on a capture looks for its cause.";

#[rustfmt::skip]
const ADVICE: &[(Rule, &str)] = &[
    (GidRoceV1, "On the peer, set ah_attr.grh.sgid_index to a GID of type RoCE v2; `ibv_devinfo -v` lists them."),
    (GidMismatch, "In ibv_modify_qp to RTR, each end's ah_attr.grh.dgid must be the GID that the other end chose with sgid_index. If they agree, check the sender's dest_qp_num."),
    (ArpUnanswered, "Check the peer's address (ah_attr.grh.dgid), and ping it. For hardware without ARP or ND: sudo ip neigh replace ADDRESS lladdr MAC dev IF."),
    (IpTtl, "Set the sender's ah_attr.grh.hop_limit to 64."),
    (QpnUnknown, "Set the sender's dest_qp_num (on UD, wr.ud.remote_qpn) to the qp_num of the receiving QP."),
    (OpcodeTransport, "Give both ends the same qp_type in ibv_create_qp, and check the sender's dest_qp_num."),
    (QpNotReady, "Take the receiving QP to RTR with ibv_modify_qp before the peer calls ibv_post_send."),
    (QpInError, "Fix the first failure. To use the QP again, take both ends through RESET, INIT, RTR and RTS with ibv_modify_qp."),
    (PkeyMismatch, "On the peer, set pkey_index to the default partition, 0xffff, which is usually index 0."),
    (QkeyMismatch, "Set the sender's wr.ud.remote_qkey to the qkey that the receiving QP was given in ibv_modify_qp."),
    (PsnAhead, SAME_PSN),
    (PsnDuplicate, SAME_PSN),
    (OpcodeSequence, "Check that the sender's sq_psn equals the receiver's rq_psn, and that only one QP has the receiver as its dest_qp_num."),
    (AccessQp, "Add the flag, such as IBV_ACCESS_REMOTE_WRITE, to qp_access_flags when ibv_modify_qp takes the target QP to INIT."),
    (ReadDepth, "In ibv_modify_qp, set the target's max_dest_rd_atomic above 0, and to at least the sender's max_rd_atomic."),
    (RnrNoReceive, "On the receiving end, call ibv_post_recv (or ibv_post_srq_recv) before the peer sends. Each SEND, and each WRITE with immediate, takes one receive."),
    (LengthPathMtu, SAME_MTU),
    (LengthDma, "Keep a work request's sg_list to at most 2^31 bytes in all, and give both ends the same path_mtu."),
    (LengthReceive, "Give ibv_post_recv buffers that hold the longest message. A UD receive needs 40 bytes more than the message."),
    (SrqUnknown, "Set the sender's remote_srqn to what ibv_get_srq_num gives on the target, for an SRQ in the same XRC domain as the receiving QP."),
    (RkeyUnknown, "Set the sender's rkey to the rkey of a region that ibv_reg_mr returned on the target, or of a window that is still bound there."),
    (RkeyNotInvalidated, "Set invalidate_rkey to the key of a type 2 memory window that is bound to the QP. A region from ibv_reg_mr cannot be invalidated."),
    (AccessMr, "Add the flag, such as IBV_ACCESS_REMOTE_WRITE, to the access flags of ibv_reg_mr (or of the window's bind) on the target."),
    (VaOutOfRange, "Set the sender's remote_addr to the target region's address plus an offset, and keep the offset and the length within what ibv_reg_mr registered."),
    (VaUnaligned, "Set the sender's remote_addr to a multiple of 8."),
    (LkeyInvalid, "Set each ibv_sge's lkey to that of a region which holds the whole buffer and is in the QP's PD. To receive or READ into it, give ibv_reg_mr IBV_ACCESS_LOCAL_WRITE."),
    (MemoryLost, "Wait for the work that uses the buffer, and call ibv_dereg_mr, before munmap, free or mprotect. A registration cache must drop its entry then. With IBV_ACCESS_ON_DEMAND, map the address before it is used."),
    (MemoryFull, "Register a smaller region, or free memory."),
    (CqOverrun, "Call ibv_poll_cq sooner, or give ibv_create_cq a cqe as large as all the queues that complete into it."),
    (WindowBind, "Bind to a range inside a region of the same PD that has IBV_ACCESS_MW_BIND. Invalidate a type 2 window before binding it again."),
    (ResponseStale, "A late response is harmless. If requests then fail, check that sq_psn equals the peer's rq_psn."),
    (ResponseUnasked, "Check that sq_psn equals the peer's rq_psn, and that only one QP has this one as its dest_qp_num. If both hold, the peer's device is at fault: see `softroce explain response.unasked`."),
    (ResponseMissing, "A lost response is asked for again. If READs keep failing, check that the network carries path_mtu."),
    (ResponseOpcode, "Check that both ends have the same path_mtu, and that sq_psn equals the peer's rq_psn. If they do, the peer's device is at fault."),
    (ResponseLength, "If the length is another path MTU, give both ends the same path_mtu in ibv_modify_qp. Otherwise the peer's device has miscounted."),
    (NakInvalidRequest, "The NAK does not say why. Check the peer's qp_access_flags and max_dest_rd_atomic, the size of its receive, that both ends have the same path_mtu, and that an atomic's remote_addr is a multiple of 8."),
    (NakRemoteAccess, "The NAK does not say why. Check rkey, remote_addr and the length against the peer's region, its access flags and PD, and that the peer has not called ibv_dereg_mr."),
    (NakRemoteOperation, "The failure is on the peer's side. For a SEND, check the lkey, address and access flags of the buffer that it gave ibv_post_recv."),
    (RetryExceeded, "Check dest_qp_num and ah_attr.grh.dgid on both ends, that sq_psn equals the peer's rq_psn, that the peer's QP exists and is in RTR or RTS, and that the network carries path_mtu."),
    (RnrRetryExceeded, "Have the peer call ibv_post_recv earlier, or raise rnr_retry (7 means without limit) or the peer's min_rnr_timer."),
    (CmRejected, "Check that the server has called rdma_listen on the address and port that the client uses. `softroce explain reject N` describes each reason."),
    (CmUnknownId, "It is harmless if the connection has just ended. Otherwise check that neither end restarted, or called rdma_destroy_id, while connecting."),
    (CmUnanswered, "Check the address given to rdma_resolve_addr, that the peer has RoCE v2 on it and a route back, and that it answers each request with rdma_accept or rdma_reject."),
];

pub const SAME_PSN: &str = "In ibv_modify_qp, set each end's sq_psn to the other end's rq_psn.";
const SAME_MTU: &str = "Give both ends the same path_mtu in ibv_modify_qp.";

/// The peer has acknowledged earlier requests, which rules out most of the general list.
pub const PEER_FELL_SILENT: &str = "Earlier requests were acknowledged. Check whether the peer has ended, or its QP was destroyed or has failed; that the network carries path_mtu; and that timeout and retry_cnt give it enough time.";
pub const DEREGISTERED: &str =
    "Call ibv_dereg_mr only when all work that uses the region has completed, the peer's included.";

pub fn for_rule(rule: Rule) -> Option<&'static str> {
    let entry = ADVICE.iter().find(|entry| entry.0 == rule);
    (entry.map(|entry| entry.1)).or(BELOW_VERBS.contains(&rule).then_some(NOT_THE_PROGRAM))
}

pub fn for_hasty_tries(span: Duration) -> String {
    format!(
        "All tries together took only {span:.1?}, and a peer in software can pause for longer: raise timeout to 14, and retry_cnt to 7."
    )
}

/// Where the evidence narrows down the rule's advice.
pub fn for_violation(violation: Violation) -> Option<&'static str> {
    Some(match violation {
        Violation::NotInGroup { .. } => {
            "To receive from a group, call ibv_attach_mcast or rdma_join_multicast."
        }
        Violation::RkeyForeign { .. } => {
            "Give ibv_reg_mr the PD of the target QP. A type 2 window serves only the QP that bound it."
        }
        Violation::MessageTooLong { .. } => {
            "Split the message into work requests of at most 2^31 bytes."
        }
        Violation::PathMtu {
            opcode: Opcode::UD_SEND_ONLY | Opcode::UD_SEND_ONLY_IMM,
            ..
        } => "Keep a UD message within the active_mtu that ibv_query_port gives on both ends.",
        _ => return None,
    })
}

pub fn for_rejection(reason: RejectReason) -> Option<&'static str> {
    Some(match reason {
        RejectReason::BAD_SERVICE_ID => {
            "Have the server call rdma_listen before the client calls rdma_connect, on the same address, port and port space."
        }
        RejectReason::BAD_MTU => {
            "rdma_cm takes the path MTU from the client's interface. Lower that interface's MTU, or raise the server's."
        }
        RejectReason::APPLICATION => {
            "Look at the server: it called rdma_reject, dropped the request, or listens on another address."
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whatever a violation leads to, and whatever the device names itself.
    fn rules_that_a_program_can_meet() -> Vec<Rule> {
        let sources = [
            include_str!("../../crates/proto/src/rules/violation.rs"),
            include_str!("driver/drops.rs"),
            include_str!("cm.rs"),
            include_str!("error.rs"),
        ];
        let is_named = |rule: &Rule| {
            let name = format!("Rule::{rule:?}");
            sources.iter().any(|source| source.contains(&name))
        };
        Rule::ALL.iter().copied().filter(is_named).collect()
    }

    #[test]
    fn every_rule_that_a_program_can_meet_has_one_entry() {
        let mut listed = Vec::from_iter(ADVICE.iter().map(|entry| entry.0));
        listed.extend(BELOW_VERBS);
        listed.sort_unstable();
        assert_eq!(listed, rules_that_a_program_can_meet());
    }

    #[test]
    fn no_advice_names_a_header_or_an_option() {
        for rule in rules_that_a_program_can_meet() {
            let advice = for_rule(rule).unwrap();
            for word in ["--", "BTH", "RETH", "AETH", "byte first", "responder"] {
                assert!(!advice.contains(word), "{rule}: {advice}");
            }
        }
    }
}
