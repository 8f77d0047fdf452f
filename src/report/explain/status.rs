//! Completion statuses, and the vendor errors that mlx5 reports with them.

use super::{Answer, CAPTURE_IT};
use crate::rules::Rule::{self, *};
use crate::rules::Status;
use crate::wire::Nak;

/// What `ibv_wc_status_str` gives for each number.
const TEXTS: [&str; 24] = [
    "success",
    "local length error",
    "local QP operation error",
    "local EE context operation error",
    "local protection error",
    "Work Request Flushed Error",
    "memory management operation error",
    "bad response error",
    "local access error",
    "remote invalid request error",
    "remote access error",
    "remote operation error",
    "transport retry counter exceeded",
    "RNR retry counter exceeded",
    "local RDD violation error",
    "remote invalid RD request",
    "aborted error",
    "invalid EE context number",
    "invalid EE context state",
    "fatal error",
    "response timeout error",
    "general error",
    "TM error",
    "TM software rendezvous",
];

/// The names of the numbers that no RC, UC or UD queue pair gives.
const FOREIGN: [(u8, &str); 8] = [
    (3, "LOC_EEC_OP_ERR"),
    (14, "LOC_RDD_VIOL_ERR"),
    (15, "REM_INV_RD_REQ_ERR"),
    (17, "INV_EECN_ERR"),
    (18, "INV_EEC_STATE_ERR"),
    (20, "RESP_TIMEOUT_ERR"),
    (22, "TM_ERR"),
    (23, "TM_RNDV_INCOMPLETE"),
];

/// How UCX, SPDK and the kernel word some of them.
const OTHER_TEXTS: [(Status, &str); 6] = [
    (Status::RetryExceeded, "transport retry count exceeded"),
    (
        Status::RnrRetryExceeded,
        "receive-no-ready retry count exceeded",
    ),
    (Status::Flushed, "wr flushed"),
    (Status::RemoteInvalidRequest, "remote invalid request"),
    (Status::RemoteInvalidRequest, "invalid request error"),
    (Status::WindowBind, "memory bind operation error"),
];

/// Each status's number and name, without `IBV_WC_`.
pub fn names() -> impl Iterator<Item = (u8, &'static str)> {
    Status::all()
        .map(|status| (status as u8, status.name()))
        .chain(FOREIGN)
}

pub fn texts() -> impl Iterator<Item = (u8, &'static str)> {
    (0..)
        .zip(TEXTS)
        .chain(OTHER_TEXTS.map(|(status, text)| (status as u8, text)))
}

/// Whether any program might print these words about something else.
pub fn is_common_phrase(number: u8) -> bool {
    [Status::Success, Status::Fatal, Status::General]
        .map(|status| status as u8)
        .contains(&number)
}

pub fn with_syndrome(syndrome: u64) -> Option<Status> {
    Status::all().find(|status| status.mlx5_syndrome().map(u64::from) == Some(syndrome))
}

pub fn with_vendor_error(code: u64) -> Option<Status> {
    Status::all().find(|status| status.mlx5_vendor_error().map(u64::from) == Some(code))
}

pub fn by_number(number: u64) -> Option<Answer> {
    if let Some(status) = Status::all().find(|status| *status as u64 == number) {
        return Some(answer(status));
    }
    let (number, name) = FOREIGN.into_iter().find(|row| u64::from(row.0) == number)?;
    let title = format!("status {number} ({name}): {}", TEXTS[usize::from(number)]);
    let meaning = "It belongs to reliable datagrams, tag matching or management requests, not to an RC, UC or UD queue pair.";
    let advice = "Check that the number is a completion's status, and not its opcode, an errno or a CM event's status.";
    Some(Answer::new(title, meaning).advice(advice))
}

pub fn answer(status: Status) -> Answer {
    let (meaning, advice) = meaning_and_advice(status);
    let mlx5 = match (status.mlx5_syndrome(), status.mlx5_vendor_error()) {
        (Some(syndrome), Some(code)) => {
            format!("syndrome {syndrome:#04x}, often with vendor error {code:#04x} ({code})")
        }
        (Some(syndrome), None) => format!("syndrome {syndrome:#04x}"),
        _ => String::new(),
    };
    let is_remote = Nak::ALL.map(Status::after_nak).contains(&status);
    Answer::new(format!("{status}: {}", TEXTS[status as usize]), meaning)
        .line("on mlx5", mlx5)
        .rules(rules(status))
        .advice(advice)
        .advice(if is_remote { CAPTURE_IT } else { "" })
        .unverified(doubt(status))
}

pub fn vendor_error(code: u64) -> Answer {
    let title = format!("vendor error {code:#04x} ({code})");
    match with_vendor_error(code) {
        Some(status) => Answer::new(title, format!("On mlx5 it comes with {status}.")).unverified(
            "Vendor errors have no public table. This pairing is from bug reports, and other makers use other numbers.",
        ),
        None => Answer::new(title, "Vendor errors have no public table, and this one is not known here.")
            .advice("Go by the status beside it: `softroce explain status=N`."),
    }
}

/// What breaks so that a request ends this way.
pub fn rules(status: Status) -> &'static [Rule] {
    match status {
        Status::LocalLength => &[LengthReceive, ResponseLength],
        Status::LocalQpOperation | Status::LocalProtection => &[LkeyInvalid],
        Status::Flushed => &[QpInError],
        Status::WindowBind => &[WindowBind, RkeyNotInvalidated],
        Status::BadResponse => &[ResponseOpcode, AethReserved],
        Status::LocalAccess => &[RkeyUnknown, VaOutOfRange, AccessMr],
        Status::RemoteInvalidRequest => &[
            NakInvalidRequest,
            AccessQp,
            LengthPathMtu,
            LengthReceive,
            ReadDepth,
            LengthDma,
            LengthPad,
            LengthPayload,
            OpcodeSequence,
            OpcodeReserved,
            VaUnaligned,
        ],
        Status::RemoteAccess => &[NakRemoteAccess, RkeyUnknown, VaOutOfRange, AccessMr],
        Status::RemoteOperation => &[NakRemoteOperation, LkeyInvalid, MemoryFull],
        Status::RetryExceeded => &[
            RetryExceeded,
            QpnUnknown,
            GidMismatch,
            GidRoceV1,
            GidLinkLocal,
            PsnAhead,
            QpNotReady,
            QpInError,
            IcrcMismatch,
            MacWrong,
            PkeyMismatch,
            OpcodeTransport,
            ResponseUnasked,
        ],
        Status::RnrRetryExceeded => &[RnrRetryExceeded, RnrNoReceive],
        Status::Success | Status::RemoteAbort | Status::Fatal | Status::General => &[],
    }
}

fn meaning_and_advice(status: Status) -> (&'static str, &'static str) {
    match status {
        Status::Success => (
            "The request completed. On RC that means it was acknowledged; on UC and UD, only that it was sent.",
            "If the data did not arrive on RC, check the first PSN: see psn.start-behind.",
        ),
        Status::LocalLength => (
            "A message did not fit the posted receive, or a READ's response had another length than was asked for.",
            "Post larger receives (40 bytes more on UD), and give both ends the same path MTU.",
        ),
        Status::LocalQpOperation => (
            "The local device found the work request unfit for its queue pair. rxe also gives it to a receive with a bad buffer.",
            "Check the opcode against the queue pair's type, the number of buffers, and the receive's L_Key.",
        ),
        Status::LocalProtection => (
            "A local buffer of the work request is not in a registered region that allows its use.",
            LkeyInvalid.entry().fix,
        ),
        Status::Flushed => (
            "The queue pair was already in the error state, so this request was thrown away. It is not the fault.",
            "Find the first completion with another status, on either end, or the asynchronous event before it.",
        ),
        Status::WindowBind => (
            "A memory window could not be bound, or a key could not be invalidated.",
            WindowBind.entry().fix,
        ),
        Status::BadResponse => (
            "The responder answered with the wrong kind of packet.",
            ResponseOpcode.entry().fix,
        ),
        Status::LocalAccess => (
            "A WRITE with immediate took this receive, and was not allowed into the memory that it named.",
            NakRemoteAccess.entry().fix,
        ),
        Status::RemoteInvalidRequest => (
            "The responder refused the request with NAK 0x61, and both queue pairs went to the error state.",
            NakInvalidRequest.entry().fix,
        ),
        Status::RemoteAccess => (
            "The responder refused the request with NAK 0x62, and both queue pairs went to the error state.",
            NakRemoteAccess.entry().fix,
        ),
        Status::RemoteOperation => (
            "The responder could not carry out a valid request and sent NAK 0x63. The fault is on its side.",
            NakRemoteOperation.entry().fix,
        ),
        Status::RetryExceeded => (
            "No acknowledgement came, however often the request was sent. Every silent drop, of the request or of its answer, ends like this.",
            RetryExceeded.entry().fix,
        ),
        Status::RnrRetryExceeded => (
            "The responder answered every try with an RNR NAK: it had no receive posted.",
            RnrRetryExceeded.entry().fix,
        ),
        Status::RemoteAbort => (
            "The operation was aborted. On mlx5, vendor error 0x93 marks a fault in on-demand paging.",
            "Check that memory which is registered on demand is still mapped.",
        ),
        Status::Fatal | Status::General => (
            "The device or its driver failed in a way that has no status of its own.",
            "Read the kernel log on this host.",
        ),
    }
}

fn doubt(status: Status) -> &'static str {
    match status {
        Status::LocalLength => {
            "That a ConnectX gives it to a receive that is too small. rxe gives status 9."
        }
        Status::LocalQpOperation | Status::LocalAccess => "When exactly a ConnectX gives it.",
        Status::LocalProtection => {
            "That a ConnectX gives it to a receive with a bad buffer. rxe gives status 2."
        }
        Status::RemoteInvalidRequest => {
            "Vendor error 0x8a, and that a ConnectX answers a missing QP access flag with this NAK, as rxe does."
        }
        Status::RnrRetryExceeded => "Vendor error 0x87.",
        _ => "",
    }
}
