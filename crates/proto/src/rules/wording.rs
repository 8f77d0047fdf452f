//! A violation in words: what it is about, what was expected, and what arrived.

use std::fmt;

use super::{OpenMessage, Violation};
use crate::wire::{MAX_MESSAGE, Malformed, Opcode, Position, Syndrome};

/// The parts of the message "SUBJECT: expected EXPECTED, got ACTUAL".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Evidence {
    pub subject: String,
    pub expected: String,
    pub actual: String,
}

fn evidence(subject: impl ToString, expected: impl ToString, actual: impl ToString) -> Evidence {
    Evidence {
        subject: subject.to_string(),
        expected: expected.to_string(),
        actual: actual.to_string(),
    }
}

fn hex16(value: u16) -> String {
    format!("{value:#06x}")
}

fn hex32(value: u32) -> String {
    format!("{value:#010x}")
}

fn bytes(count: impl fmt::Display) -> String {
    format!("{count} bytes")
}

/// In the order in which they are sent.
pub fn icrc_bytes(icrc: u32) -> String {
    crate::wire::spaced_hex(&icrc.to_le_bytes())
}

fn range(start: u64, len: Option<u64>) -> String {
    match len {
        Some(len) => format!("{start:#x}..{:#x}", u128::from(start) + u128::from(len)),
        None => format!("{start:#x} and up"),
    }
}

fn payload_of(opcode: Opcode) -> String {
    format!("payload of {opcode}")
}

impl Violation {
    pub fn evidence(&self) -> Evidence {
        use Violation::*;
        match *self {
            MacWrong { expected, actual } => evidence("destination MAC", expected, actual),
            RoceV1 => evidence("RoCE version", "v2 (UDP)", "v1 (EtherType 0x8915)"),
            IpChecksum { expected, actual } => {
                evidence("IPv4 header checksum", hex16(expected), hex16(actual))
            }
            IpFragment => evidence("IP packet", "a whole one", "a fragment"),
            IpOptions { header_len } => evidence(
                "IP header",
                "no options or extension headers",
                bytes(header_len),
            ),
            IpTtl => evidence("TTL or hop limit", "1 or more", 0),
            IpLength { room, actual } => evidence(
                "IP length",
                format!("the {room} bytes that the frame holds"),
                actual,
            ),
            UdpLength { expected, actual } => evidence(
                "UDP length",
                format!("{expected}, by the IP length"),
                actual,
            ),
            NotOurAddress { actual } => {
                evidence("destination IP", "an address of this endpoint", actual)
            }
            Icrc { on_wire, correct } => evidence("ICRC", icrc_bytes(correct), icrc_bytes(on_wire)),
            Malformed(self::Malformed::TooShort {
                opcode,
                needed,
                actual,
            }) => {
                let subject = opcode.map_or("BTH".to_owned(), |opcode| {
                    format!("headers and pad of {opcode}")
                });
                evidence(subject, format!("{needed} bytes before the ICRC"), actual)
            }
            Malformed(self::Malformed::Cut) => {
                evidence("headers", "all of them", "a frame that was cut short")
            }

            QpnUnknown { qpn } => evidence("destination QPN", "an existing QP", qpn),
            NotInGroup { group } => evidence("multicast group", "one that a QP has joined", group),
            BthVersion { actual } => evidence("BTH version", 0, actual),
            OpcodeTransport { expected, opcode } => evidence(
                "opcode",
                format!("one for {expected}"),
                format!("{:#04x} ({})", opcode.0, opcode.family()),
            ),
            QpNotReady { state } => {
                evidence("QP state", "RTR for a request, RTS for a response", state)
            }
            QpInError {
                first_fault: Some(rule),
            } => evidence("QP state", "RTR or RTS", format!("ERR, since {rule}")),
            QpInError { first_fault: None } => evidence("QP state", "RTR or RTS", "ERR"),
            WrongSource { expected, actual } => evidence("source IP", expected, actual),
            WrongDestination { expected, actual } => evidence("destination IP", expected, actual),
            Pkey { expected, actual } => evidence("P_Key", hex16(expected), hex16(actual)),
            Qkey { expected, actual } => evidence("Q_Key", hex32(expected), hex32(actual)),

            PsnAhead { expected, actual } => evidence(
                "PSN",
                expected,
                format!("{actual} ({} ahead)", actual.since(expected)),
            ),
            PsnDuplicate { expected, actual } => evidence(
                "PSN",
                expected,
                format!("{actual} ({} behind)", expected.since(actual)),
            ),
            DuplicateUnmatched { opcode, psn } => evidence(
                format!("repeated {opcode}"),
                "one that is still remembered",
                format!("another, at PSN {psn}"),
            ),
            OpcodeReserved { opcode } => {
                evidence("opcode", "a defined one", format!("{:#04x}", opcode.0))
            }
            OpcodeSequence { open, opcode } => {
                let expected = match open {
                    OpenMessage::None => "First or Only, as no message is open",
                    OpenMessage::Send { .. } => "SEND Middle or Last, as a SEND is open",
                    OpenMessage::Write { .. } => "WRITE Middle or Last, as a WRITE is open",
                };
                evidence("opcode", expected, opcode)
            }
            SrqUnknown { number } => {
                evidence("SRQ number", "an SRQ of the QP's XRC domain", number)
            }
            SrqChanged { expected, actual } => {
                evidence("SRQ number within a message", expected, actual)
            }
            XrcInitiator { qpn } => evidence(
                "destination QPN",
                "an XRC receive QP",
                format!("{qpn}, an XRC send QP"),
            ),
            QpAccess { needed, granted } => evidence("the QP's access flags", needed, granted),
            ReadDepth { depth } => evidence(
                "outstanding READs and atomics",
                format!("at most {depth}"),
                depth + 1,
            ),
            NoReceive => evidence("posted receive WQEs", "1 or more", 0),
            PathMtu {
                mtu,
                opcode,
                actual,
            } => {
                let bound = match opcode.position() {
                    Position::First | Position::Middle => "exactly",
                    Position::Last => "from 1 byte to",
                    Position::Only => "at most",
                };
                let mtu = mtu.map_or("256, 512, 1024, 2048 or 4096".to_owned(), |mtu| {
                    mtu.to_string()
                });
                evidence(
                    payload_of(opcode),
                    format!("{bound} the path MTU of {mtu}"),
                    bytes(actual),
                )
            }
            PayloadLength {
                opcode,
                expected,
                actual,
            } => evidence(payload_of(opcode), bytes(expected), actual),
            MessageTooLong { len } => {
                evidence("message length", format!("at most {MAX_MESSAGE}"), len)
            }
            RkeyUnknown { rkey } => evidence("R_Key", "a registered key", hex32(rkey)),
            RkeyForeign { rkey } => evidence(
                "R_Key",
                "a key of this QP and its protection domain",
                format!("{}, which belongs to another QP or domain", hex32(rkey)),
            ),
            RegionAccess {
                rkey,
                needed,
                granted,
            } => evidence(
                format!("the access flags of region {}", hex32(rkey)),
                needed,
                granted,
            ),
            OutOfRange {
                va,
                len,
                start,
                region_len,
            } => evidence(
                "addresses",
                format!("within {}", range(start, region_len)),
                range(va, Some(len.into())),
            ),
            Pad { payload_len, pad } => evidence(
                "payload and pad",
                "a multiple of 4 bytes",
                format!("{payload_len} + {pad}"),
            ),
            DmaLength {
                opcode,
                remaining,
                actual,
            } => {
                let bound = if opcode.position().ends() {
                    "the"
                } else {
                    "fewer than the"
                };
                evidence(
                    payload_of(opcode),
                    format!("{bound} {remaining} bytes left of the DMA length"),
                    actual,
                )
            }
            ReceiveTooSmall { capacity, needed } => evidence(
                "message length",
                format!("at most the {capacity} bytes of the receive buffer"),
                format!("{needed} so far"),
            ),
            Unaligned { va } => evidence("atomic address", "a multiple of 8", format!("{va:#x}")),
            CannotInvalidate { key } => evidence(
                "key to invalidate",
                "a type 2 window bound to this QP",
                hex32(key),
            ),

            LocalKeyUnknown { lkey } => evidence(
                "L_Key",
                "a region of the QP's protection domain",
                hex32(lkey),
            ),
            LocalAccess { lkey, granted } => evidence(
                format!("the access flags of local region {}", hex32(lkey)),
                "local write",
                granted,
            ),
            LocalOutOfRange {
                address,
                len,
                start,
                region_len,
            } => evidence(
                "local buffer",
                format!("within {}", range(start, Some(region_len))),
                range(address, Some(len.into())),
            ),
            MemoryFull { limit } => evidence(
                "sparse memory in use",
                format!("at most {limit} bytes"),
                "more",
            ),
            MemoryLost {
                key,
                start,
                region_len,
                address,
                loss,
                ..
            } => evidence(
                format!("region {}, {}", hex32(key), range(start, Some(region_len))),
                format!("its memory at {address:#x}"),
                format!("memory that was {loss}"),
            ),
            CqOverrun { capacity } => evidence(
                "unpolled completions",
                format!("at most {capacity}"),
                capacity + 1,
            ),
            CannotBind { why } => evidence("memory window", "a valid bind", why),

            ResponseStale { oldest, actual } => {
                evidence("PSN of the response", format!("{oldest} or later"), actual)
            }
            ResponseUnasked { next, actual } => evidence(
                "PSN of the response",
                format!("a PSN that was sent, before {next}"),
                actual,
            ),
            ResponseSkips { missing, actual } => evidence("PSN of the response", missing, actual),
            ResponseOpcode { psn, opcode } => evidence(
                format!("response at PSN {psn}"),
                "one that fits the request",
                opcode,
            ),
            ResponseLength {
                psn,
                expected,
                actual,
            } => evidence(
                format!("payload of the READ response at PSN {psn}"),
                bytes(expected),
                actual,
            ),
            SyndromeReserved { syndrome } => {
                evidence("AETH", "an ACK or a NAK", Syndrome::Reserved(syndrome))
            }
            Naked { nak, psn } => evidence(format!("response to PSN {psn}"), "an ACK", nak),
            RetriesSpent {
                psn,
                retries,
                peer_answered,
            } => {
                let got = if peer_answered {
                    "none"
                } else {
                    "no response at all on this QP"
                };
                evidence(
                    format!("response to PSN {psn}"),
                    "an ACK",
                    format!("{got} in {} tries", u16::from(retries) + 1),
                )
            }
            RnrRetriesSpent { psn, retries } => evidence(
                format!("response to PSN {psn}"),
                "an ACK",
                format!(
                    "an RNR NAK (no receive posted) in each of {} tries",
                    u16::from(retries) + 1
                ),
            ),
        }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Evidence {
            subject,
            expected,
            actual,
        } = self.evidence();
        write!(f, "{subject}: expected {expected}, got {actual}")
    }
}
