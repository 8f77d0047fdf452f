//! A broken rule with its evidence. It is `Copy`, so that the data path allocates nothing.

use std::net::IpAddr;

use super::{Access, OpenMessage, QpState, Rule};
use crate::wire::{Mac, Malformed, Mtu, Nak, Opcode, Psn, Qpn, SrqNumber, Transport};

/// A broken [`Rule`], with the expected and the actual values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    // The frame.
    MacWrong {
        expected: Mac,
        actual: Mac,
    },
    RoceV1,
    IpChecksum {
        expected: u16,
        actual: u16,
    },
    IpFragment,
    IpOptions {
        header_len: usize,
    },
    IpTtl,
    IpLength {
        room: usize,
        actual: usize,
    },
    UdpLength {
        expected: usize,
        actual: usize,
    },
    /// The frame is for an IP address that this endpoint does not have.
    NotOurAddress {
        actual: IpAddr,
    },
    Icrc {
        on_wire: u32,
        correct: u32,
    },
    Malformed(Malformed),

    // The way to the queue pair.
    /// A request came to the sending end of an XRC connection.
    XrcInitiator {
        qpn: Qpn,
    },
    QpnUnknown {
        qpn: Qpn,
    },
    NotInGroup {
        group: IpAddr,
    },
    BthVersion {
        actual: u8,
    },
    OpcodeTransport {
        expected: Transport,
        opcode: Opcode,
    },
    QpNotReady {
        state: QpState,
    },
    QpInError {
        first_fault: Option<Rule>,
    },
    WrongSource {
        expected: IpAddr,
        actual: IpAddr,
    },
    WrongDestination {
        expected: IpAddr,
        actual: IpAddr,
    },
    Pkey {
        expected: u16,
        actual: u16,
    },
    Qkey {
        expected: u32,
        actual: u32,
    },

    // A request.
    PsnAhead {
        expected: Psn,
        actual: Psn,
    },
    PsnDuplicate {
        expected: Psn,
        actual: Psn,
    },
    /// A repeated READ or atomic that matches none that the responder remembers.
    DuplicateUnmatched {
        opcode: Opcode,
        psn: Psn,
    },
    OpcodeReserved {
        opcode: Opcode,
    },
    OpcodeSequence {
        open: OpenMessage,
        opcode: Opcode,
    },
    /// No shared receive queue of the queue pair's XRC domain has this number.
    SrqUnknown {
        number: SrqNumber,
    },
    /// In the middle of a message.
    SrqChanged {
        expected: SrqNumber,
        actual: SrqNumber,
    },
    QpAccess {
        needed: Access,
        granted: Access,
    },
    ReadDepth {
        depth: u32,
    },
    NoReceive,
    PathMtu {
        mtu: Option<Mtu>,
        opcode: Opcode,
        actual: u32,
    },
    PayloadLength {
        opcode: Opcode,
        expected: u32,
        actual: u32,
    },
    MessageTooLong {
        len: u64,
    },
    RkeyUnknown {
        rkey: u32,
    },
    RkeyForeign {
        rkey: u32,
    },
    RegionAccess {
        rkey: u32,
        needed: Access,
        granted: Access,
    },
    OutOfRange {
        va: u64,
        len: u32,
        start: u64,
        region_len: Option<u64>,
    },
    Pad {
        payload_len: u32,
        pad: u8,
    },
    DmaLength {
        opcode: Opcode,
        remaining: u32,
        actual: u32,
    },
    ReceiveTooSmall {
        capacity: u64,
        needed: u64,
    },
    Unaligned {
        va: u64,
    },
    CannotInvalidate {
        key: u32,
    },

    // The local side.
    LocalKeyUnknown {
        lkey: u32,
    },
    LocalAccess {
        lkey: u32,
        granted: Access,
    },
    LocalOutOfRange {
        address: u64,
        len: u32,
        start: u64,
        region_len: u64,
    },
    MemoryFull {
        limit: u64,
    },
    /// The program has taken away memory that is still registered.
    MemoryLost {
        key: u32,
        start: u64,
        region_len: u64,
        address: u64,
        loss: Loss,
        /// It was reached by an L_Key, not by an R_Key.
        is_local: bool,
    },
    CqOverrun {
        capacity: usize,
    },
    CannotBind {
        why: &'static str,
    },

    // A response, or the lack of one.
    /// For a PSN that is already acknowledged.
    ResponseStale {
        oldest: Psn,
        actual: Psn,
    },
    /// For a PSN that was never sent.
    ResponseUnasked {
        next: Psn,
        actual: Psn,
    },
    /// It skips a READ or atomic response that has not arrived.
    ResponseSkips {
        missing: Psn,
        actual: Psn,
    },
    ResponseOpcode {
        psn: Psn,
        opcode: Opcode,
    },
    ResponseLength {
        psn: Psn,
        expected: u32,
        actual: u32,
    },
    SyndromeReserved {
        syndrome: u8,
    },
    Naked {
        nak: Nak,
        psn: Psn,
    },
    RetriesSpent {
        psn: Psn,
        retries: u8,
        peer_answered: bool,
    },
    RnrRetriesSpent {
        psn: Psn,
        retries: u8,
    },
}

/// What a program did to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Loss {
    #[error("unmapped (munmap or shmdt) while registered")]
    Unmapped,
    #[error("replaced by another mapping (mmap with MAP_FIXED) while registered")]
    Replaced,
    #[error("moved or unmapped (mremap) while registered")]
    Moved,
    #[error("discarded (madvise) while registered")]
    Discarded,
    #[error("freed (free, delete or realloc) while registered")]
    Freed,
    #[error("protected (mprotect) while registered")]
    Protected,
    /// In a region with on-demand paging.
    #[error("not mapped, or is protected, so it cannot be paged in")]
    Absent,
}

/// What an RC responder does with a request that breaks a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Silence,
    /// It responds as it did before, and does not execute.
    Repeat,
    /// Once per gap.
    SequenceNak,
    RnrNak,
    /// The queue pair goes to the error state.
    Fatal(Nak),
}

impl Violation {
    pub fn rule(&self) -> Rule {
        use Violation::*;
        match self {
            MacWrong { .. } => Rule::MacWrong,
            RoceV1 => Rule::GidRoceV1,
            IpChecksum { .. } => Rule::IpChecksum,
            IpFragment => Rule::IpFragment,
            IpOptions { .. } => Rule::IpOptions,
            IpTtl => Rule::IpTtl,
            IpLength { .. } => Rule::LengthIp,
            UdpLength { .. } => Rule::LengthUdp,
            Icrc { .. } => Rule::IcrcMismatch,
            Malformed(_) => Rule::LengthHeaders,
            QpnUnknown { .. } | NotInGroup { .. } | XrcInitiator { .. } => Rule::QpnUnknown,
            BthVersion { .. } => Rule::BthVersion,
            OpcodeTransport { .. } => Rule::OpcodeTransport,
            QpNotReady { .. } => Rule::QpNotReady,
            QpInError { .. } => Rule::QpInError,
            NotOurAddress { .. } | WrongSource { .. } | WrongDestination { .. } => {
                Rule::GidMismatch
            }
            Pkey { .. } => Rule::PkeyMismatch,
            Qkey { .. } => Rule::QkeyMismatch,
            PsnAhead { .. } => Rule::PsnAhead,
            PsnDuplicate { .. } | DuplicateUnmatched { .. } => Rule::PsnDuplicate,
            OpcodeReserved { .. } => Rule::OpcodeReserved,
            OpcodeSequence { .. } => Rule::OpcodeSequence,
            SrqUnknown { .. } | SrqChanged { .. } => Rule::SrqUnknown,
            QpAccess { .. } => Rule::AccessQp,
            ReadDepth { .. } => Rule::ReadDepth,
            NoReceive => Rule::RnrNoReceive,
            PathMtu { .. } => Rule::LengthPathMtu,
            PayloadLength { .. } => Rule::LengthPayload,
            MessageTooLong { .. } | DmaLength { .. } => Rule::LengthDma,
            RkeyUnknown { .. } | RkeyForeign { .. } => Rule::RkeyUnknown,
            RegionAccess { .. } => Rule::AccessMr,
            OutOfRange { .. } => Rule::VaOutOfRange,
            Pad { .. } => Rule::LengthPad,
            ReceiveTooSmall { .. } => Rule::LengthReceive,
            Unaligned { .. } => Rule::VaUnaligned,
            CannotInvalidate { .. } => Rule::RkeyNotInvalidated,
            LocalKeyUnknown { .. } | LocalAccess { .. } | LocalOutOfRange { .. } => {
                Rule::LkeyInvalid
            }
            MemoryFull { .. } => Rule::MemoryFull,
            MemoryLost { .. } => Rule::MemoryLost,
            CqOverrun { .. } => Rule::CqOverrun,
            CannotBind { .. } => Rule::WindowBind,
            ResponseStale { .. } => Rule::ResponseStale,
            ResponseUnasked { .. } => Rule::ResponseUnasked,
            ResponseSkips { .. } => Rule::ResponseMissing,
            ResponseOpcode { .. } => Rule::ResponseOpcode,
            ResponseLength { .. } => Rule::ResponseLength,
            SyndromeReserved { .. } => Rule::AethReserved,
            Naked {
                nak: Nak::Sequence, ..
            } => Rule::PsnAhead,
            Naked {
                nak: Nak::InvalidRequest,
                ..
            } => Rule::NakInvalidRequest,
            Naked {
                nak: Nak::RemoteAccess,
                ..
            } => Rule::NakRemoteAccess,
            Naked {
                nak: Nak::RemoteOperation,
                ..
            } => Rule::NakRemoteOperation,
            RetriesSpent { .. } => Rule::RetryExceeded,
            RnrRetriesSpent { .. } => Rule::RnrRetryExceeded,
        }
    }

    pub fn refusal(&self) -> Refusal {
        use Violation::*;
        match self {
            PsnAhead { .. } => Refusal::SequenceNak,
            PsnDuplicate { .. } => Refusal::Repeat,
            NoReceive => Refusal::RnrNak,
            OpcodeReserved { .. }
            | OpcodeSequence { .. }
            | QpAccess { .. }
            | ReadDepth { .. }
            | PathMtu { .. }
            | PayloadLength { .. }
            | MessageTooLong { .. }
            | Pad { .. }
            | DmaLength { .. }
            | ReceiveTooSmall { .. }
            | Unaligned { .. } => Refusal::Fatal(Nak::InvalidRequest),
            SrqUnknown { .. }
            | SrqChanged { .. }
            | RkeyUnknown { .. }
            | RkeyForeign { .. }
            | RegionAccess { .. }
            | OutOfRange { .. } => Refusal::Fatal(Nak::RemoteAccess),
            LocalKeyUnknown { .. }
            | LocalAccess { .. }
            | LocalOutOfRange { .. }
            | MemoryFull { .. }
            | MemoryLost { is_local: true, .. } => Refusal::Fatal(Nak::RemoteOperation),
            MemoryLost { .. } => Refusal::Fatal(Nak::RemoteAccess),
            _ => Refusal::Silence,
        }
    }
}

impl From<Malformed> for Violation {
    fn from(malformed: Malformed) -> Violation {
        Violation::Malformed(malformed)
    }
}
