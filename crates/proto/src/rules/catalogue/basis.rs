//! What each rule rests on. The introduction of docs/rules.md describes the sources.

use std::fmt;

use super::Rule;

/// One piece of evidence for a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// Clauses of a standard, and the public source in which they are cited.
    Clause(&'static str, &'static str),
    /// Code of Linux 6.12: rxe, the qib driver, the RDMA core or the IP stack.
    Linux(&'static str),
    /// A case in `src/probe/cases`, to which rxe responds as softroce does.
    Case(&'static str),
    /// What public captures of ConnectX NICs show.
    ConnectX(&'static str),
    /// No outside source demands it. The text says what kind of rule it is.
    Own(&'static str),
}

impl fmt::Display for Basis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Basis::Clause(clause, source) => {
                write!(f, "Specification: {clause}, as cited in {source}.")
            }
            Basis::Linux(code) => write!(f, "Linux: {code}."),
            Basis::Case(name) => write!(f, "Tested against rxe: probe case `{name}`."),
            Basis::ConnectX(seen) => write!(f, "Recorded ConnectX: {seen}."),
            Basis::Own(kind) => write!(f, "softroce's own: {kind}."),
        }
    }
}

const NOTES: &str = "Rocev2_Learning";
const RXE: &str = "rxe";

const LIMIT: Basis = Basis::Own("a limit of this program");
const CAPTURE: Basis = Basis::Own("it describes the capture, not the protocol");
const PATTERN: Basis = Basis::Own("a comparison with the pattern that `--pattern` declares");
const HANDSHAKE: Basis =
    Basis::Own("no standard covers these handshakes; the formats are those of the stock programs");

impl Rule {
    /// Why softroce has this rule. Never empty.
    #[rustfmt::skip]
    pub fn basis(self) -> &'static [Basis] {
        use Basis::*;
        use Rule::*;
        match self {
            MacWrong => &[Linux("`ip_rcv_core` drops a frame that is addressed to another host")],
            GidRoceV1 => &[Clause("CA17-41", NOTES), ConnectX("one capture has RoCE v1 and v2 packets side by side")],
            GidZero => &[Clause("C9-47.1.1 (the zero GID is reserved)", NOTES)],
            GidLinkLocal => &[Own("advice. A link-local GID is legal, but is usually chosen by accident")],
            GidMismatch => &[Clause("C9-47.1.1", NOTES), Linux("rxe's `check_addr`"), Case("other-source")],
            ArpUnanswered => &[Linux("`ib_resolve_eth_dmac` must find the peer's MAC before the queue pair reaches RTR")],
            IpChecksum => &[Clause("RFC 1122 section 3.2.1.2", NOTES), Linux("`ip_rcv_core`"), Case("bad-ip-checksum")],
            IpFragment => &[Clause("CA17-7, CA17-8 and CA17-24", NOTES)],
            IpOptions => &[Clause("CA17-3, CA17-16 and CA17-24", NOTES), Case("ip-options")],
            IpTtl => &[Clause("RFC 1122 section 3.2.1.7", "smoltcp"), Own("the clause binds the sender only. softroce drops the packet, so that the mistake is seen")],
            LengthIp => &[Clause("CA17-6, CA17-15 and CA17-24", NOTES), Linux("`ip_rcv_core`")],
            LengthUdp => &[Clause("CA17-21 and CA17-24", NOTES)],
            UdpPort => &[Clause("CA17-20", NOTES)],
            IcrcMismatch => &[Clause("CA17-22 and CA17-24", NOTES), Linux("`rxe_icrc_check`"), Case("bad-icrc"), ConnectX("softroce computes the same ICRCs as a ConnectX-4 and a ConnectX-5")],
            LengthHeaders => &[Linux("`rxe_rcv`"), Case("no-room-for-the-reth")],
            BthVersion => &[Clause("C9-36", NOTES), Linux("rxe's `hdr_check`"), Case("header-version-1")],
            QpnUnknown => &[Clause("C9-37, C9-39 and CA17-33", NOTES), Linux("rxe's `hdr_check`"), Case("unknown-qpn")],
            OpcodeTransport => &[Clause("C9-38 and C9-39", NOTES), Linux("rxe's `check_type_state`"), Case("uc-opcode-on-rc")],
            QpNotReady => &[Clause("C9-37 and C9-39", NOTES), Linux("rxe's `check_type_state`"), Case("request-in-init")],
            QpInError => &[Clause("C10-41.2.1", NOTES), Linux("`rxe_receiver`")],
            PkeyMismatch => &[Clause("C9-43", NOTES), Linux("rxe's `check_keys`"), Case("other-partition")],
            QkeyMismatch => &[Clause("C9-49 and C9-50", NOTES), Linux("rxe's `check_keys`"), Case("ud-with-another-qkey")],
            PsnAhead => &[Clause("C9-79, C9-114 and C9-121", NOTES), Linux("`check_psn` in rxe_resp.c"), Case("gap-is-naked-once")],
            PsnDuplicate => &[Clause("C9-105", RXE), Clause("C9-78, C9-107 and o9-66", NOTES), Linux("rxe's `duplicate_request`"), Case("duplicate-write-is-not-executed")],
            OpcodeReserved => &[Clause("C9-82 to C9-84", NOTES)],
            OpcodeSequence => &[Clause("C9-67 and C9-81", NOTES), Linux("rxe's `check_op_seq`"), Case("write-last-with-no-first")],
            AccessQp => &[Clause("C9-82 to C9-84", NOTES), Linux("rxe's `check_op_valid`"), Case("qp-forbids-write")],
            ReadDepth => &[Clause("C9-86", NOTES), Linux("rxe's `check_resource`, which refuses only when the depth is 0"), Case("read-with-no-depth")],
            RnrNoReceive => &[Clause("section 9.7.5.2.8", NOTES), Linux("rxe's `check_resource`"), Case("send-with-no-receive")],
            LengthPathMtu => &[Clause("C9-92", RXE), Clause("C9-69 to C9-71", NOTES), Linux("`rxe_resp_check_length`"), Case("first-below-the-mtu")],
            LengthPayload => &[Clause("oA19-28, for ATOMIC WRITE", RXE), Own("for the other opcodes. rxe ignores extra bytes in a READ request")],
            SrqUnknown => &[Own("the NAK was not tested against a NIC. Linux's qedr driver reports an access error for a wrong XRC domain")],
            RkeyUnknown => &[Clause("C9-89 and C9-90", NOTES), Linux("rxe's `check_rkey`"), Case("write-with-an-unknown-key")],
            AccessMr => &[Clause("C9-89 and C9-90", NOTES), Linux("rxe's `check_rkey`"), Case("region-forbids-write")],
            VaOutOfRange => &[Clause("C9-89 and C9-90", NOTES), Linux("rxe's `check_rkey`"), Case("write-one-byte-past-the-region")],
            LengthPad => &[Linux("rxe's `check_rkey`, for a WRITE"), Case("write-without-its-pad"), Own("the same check for a SEND, which rxe does not make")],
            LengthDma => &[Clause("C9-94, for the limit of 2^31", RXE), Clause("section 9.7.4.1.6, where the check of the sum is optional", NOTES), Linux("rxe's `check_rkey`"), Case("payload-below-the-dma-length")],
            LengthReceive => &[Clause("C9-91", NOTES), Linux("rxe's `send_data_in` refuses it too, but with NAK 0x63")],
            VaUnaligned => &[Clause("section 9.4.5", NOTES), Case("unaligned-atomic")],
            RkeyNotInvalidated => &[Clause("o10-37.2.26, for a type 1 window", RXE), Linux("rxe's `invalidate_rkey`"), Case("key-cannot-be-invalidated")],
            LkeyInvalid => &[Clause("C9-126, for the NAK", NOTES), Linux("rxe's `lookup_mr`")],
            MemoryLost => &[Own("a NIC pins the pages, and so hides this mistake")],
            MemoryFull | CheckLimit | HandshakeUnsupported => &[LIMIT],
            CqOverrun => &[Linux("`rxe_cq_post`")],
            WindowBind => &[Clause("C10-72 to C10-75", RXE), Linux("`rxe_check_bind_mw`")],
            ResponseStale => &[Clause("C9-138 and C9-145", NOTES), Linux("`check_psn` in rxe_comp.c")],
            ResponseUnasked => &[Clause("C9-136", NOTES)],
            ResponseMissing => &[Clause("section 9.7.5.1.2 (implied NAK)", NOTES), Linux("`check_psn` in rxe_comp.c")],
            ResponseOpcode => &[Clause("section 9.9.2.3 (bad response)", NOTES), Linux("rxe's `check_ack` fails the request too, with another status")],
            ResponseLength => &[Linux("rxe's `read_reply` fills every response but the last to the path MTU"), Own("that the requester checks the length of each response")],
            AethReserved => &[Clause("C9-135, by which the packet is dropped", NOTES), Linux("qib ignores the packet; rxe's `check_ack` fails the request")],
            NakInvalidRequest => &[Clause("C9-125", NOTES), Linux("rxe's `check_ack`")],
            NakRemoteAccess => &[Clause("C9-124", NOTES), Linux("rxe's `check_ack`")],
            NakRemoteOperation => &[Clause("C9-126", NOTES), Linux("rxe's `check_ack`")],
            RetryExceeded => &[Clause("C9-142 and C9-143", NOTES), Linux("`rxe_completer`")],
            ResponderNakPsn => &[Clause("C9-79, C9-114 and C9-121", NOTES), Linux("`rxe_receiver` sends the NAK with the expected PSN"), Case("gap-is-naked-once")],
            ResponderNakRepeated => &[Linux("`check_psn` in rxe_resp.c"), Case("gap-is-naked-once")],
            ResponderNakCode => &[Clause("C9-124 to C9-126", NOTES), Case("write-with-an-unknown-key")],
            ResponderDuplicateAck | ResponderDuplicateExecuted => &[Clause("C9-105", RXE), Linux("rxe's `duplicate_request`"), Case("duplicate-write-is-not-executed")],
            ResponderIcrcUnchecked => &[Clause("CA17-22 and CA17-24", NOTES), Linux("`rxe_icrc_check`"), Case("bad-icrc")],
            ResponderAcceptsInvalid => &[Case("write-one-byte-past-the-region")],
            ResponderRefusesValid | ResponderSilent | ResponderWrongResponse => &[Case("write-only")],
            ResponderAfterFatal => &[Clause("C10-41.2.1", NOTES), Linux("`rxe_receiver`"), Case("failed-qp-discards-right-requests")],
            ResponderMsn => &[Case("msn-counts-messages"), ConnectX("the MSN counts finished messages")],
            ResponderWriteSpills => &[Case("write-with-each-pad")],
            ResponderData => &[Case("read-sees-an-earlier-write")],
            MessageUnfinished => &[Own("advice. Such a message never completes")],
            ReadResume => &[Clause("section 9.7.5.1.4", NOTES), Linux("rxe's `req_retry` and `duplicate_request`")],
            UcLost => &[Linux("`check_psn` in rxe_resp.c drops the rest of the message")],
            RnrRetryExceeded => &[Clause("C9-132", NOTES), Linux("`rxe_completer`")],
            CmRejected => &[Linux("`cm_rej_handler`; `cm_match_req` sends reason 8")],
            UdpChecksum => &[Clause("section A17.3.2.4, which recommends 0", NOTES), ConnectX("the checksum is 0")],
            UdpUnreachable => &[Linux("`__udp4_lib_rcv` sends it when no socket has the port")],
            IpDfClear => &[Clause("CA17-7 and CA17-24, by which the packet is dropped", NOTES), ConnectX("the flag is set"), Own("it is only a warning, because rxe accepts such a packet")],
            BthNoAckRequest => &[Clause("C9-60 and C9-116", NOTES), ConnectX("every Last and Only request has AckReq")],
            BthMigReq => &[ConnectX("MigReq is 1 in every packet but a CNP"), Case("mig-req-clear")],
            CnpSent => &[Clause("CA17-44", NOTES), ConnectX("one capture has a CNP of a ConnectX-4 Lx")],
            PfcPause => &[Own("information. Pause frames are legal")],
            PfcStall => &[Own("advice, from the timing of the flow and of the pause frames")],
            CmMalformed => &[Linux("`validate_mad`, for the header")],
            CmUnknownId => &[Linux("`cm_acquire_id`")],
            CmUnanswered => &[Linux("`cm_process_send_error`")],
            HandshakeMalformed | HandshakeFailed => &[HANDSHAKE],
            TransportNotAnalysed => &[LIMIT, ConnectX("one capture has DC packets, which use the opcodes of RD")],
            CaptureLoss | CaptureReordered | CaptureDuplicate | CaptureCoalesced | CheckIncomplete | ReplayDumpIncomplete => &[CAPTURE],
            RecoveryNoResend => &[Clause("C9-137 and C9-139", NOTES), Linux("`rxe_completer` and `req_retry`")],
            RecoveryWrongPsn => &[Clause("C9-121 and C9-122", NOTES)],
            RecoveryOtherData => &[Clause("C9-105 and, after an RNR NAK, C9-128", NOTES)],
            RecoveryTooEarly => &[Clause("C9-130 and C9-141", NOTES)],
            RecoveryNakIgnored => &[Clause("C9-137", NOTES), Linux("rxe's `check_ack` starts the retransmission at once")],
            RecoveryTooMany => &[Clause("C9-142 and C9-143", NOTES), Own("the time limit for adaptive retransmission")],
            RecoveryGaveUp => &[Clause("C9-137 and C9-142", NOTES), Linux("rxe's `reset_retry_counters`")],
            RecoveryAfterFatal => &[Clause("section 9.9.2.2", NOTES), Linux("rxe's `check_ack`")],
            RecoveryStalled => &[Own("a sender under test must keep sending")],
            StreamIncomplete => &[Own("a stream must bring every byte of every frame")],
            StreamOutsideRing => &[Own("a comparison with the ring that `--stream` or a handshake describes")],
            DataUnknown => &[Own("a design must drive every byte that it marks as valid")],
            StreamUndelivered => &[Own("the data path never waits for a consumer")],
            DataCorrupt | DataMisplaced | DataUnwritten => &[PATTERN],
            ReplayDiffers => &[Own("a comparison with softroce's responder, which follows the other rules")],
        }
    }
}
