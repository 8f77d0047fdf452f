//! The acknowledge header: ACKs with credits, RNR NAKs with a timer, and NAKs.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// How many request messages the responder has finished, in 24 bits.
    pub msn: u32,
}

/// The first byte of an AETH: an ACK, an RNR NAK or a NAK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Syndrome {
    Ack(Credits),
    Rnr(RnrTimer),
    Nak(Nak),
    Reserved(u8),
}

/// The NAK codes, with the values of their syndrome bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Nak {
    Sequence = 0x60,
    InvalidRequest = 0x61,
    RemoteAccess = 0x62,
    RemoteOperation = 0x63,
}

impl Nak {
    pub const ALL: [Nak; 4] = [
        Nak::Sequence,
        Nak::InvalidRequest,
        Nak::RemoteAccess,
        Nak::RemoteOperation,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Nak::Sequence => "sequence error",
            Nak::InvalidRequest => "invalid request",
            Nak::RemoteAccess => "remote access",
            Nak::RemoteOperation => "remote operational",
        }
    }
}

impl fmt::Display for Nak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NAK {:#04x} ({})", *self as u8, self.name())
    }
}

const CODE_BITS: u8 = 0x1f;

impl Syndrome {
    pub fn from_byte(byte: u8) -> Syndrome {
        match byte {
            0x00..=0x1f => Syndrome::Ack(Credits(byte)),
            0x20..=0x3f => Syndrome::Rnr(RnrTimer::new(byte)),
            _ => Nak::ALL
                .into_iter()
                .find(|nak| *nak as u8 == byte)
                .map_or(Syndrome::Reserved(byte), Syndrome::Nak),
        }
    }

    pub const fn byte(self) -> u8 {
        match self {
            Syndrome::Ack(credits) => credits.0,
            Syndrome::Rnr(timer) => 0x20 | timer.0,
            Syndrome::Nak(nak) => nak as u8,
            Syndrome::Reserved(byte) => byte,
        }
    }

    pub const fn is_ack(self) -> bool {
        matches!(self, Syndrome::Ack(_))
    }
}

impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Syndrome::Ack(_) => f.write_str("ACK"),
            Syndrome::Rnr(timer) => write!(
                f,
                "RNR NAK {:#04x} (wait {:?})",
                self.byte(),
                timer.duration()
            ),
            Syndrome::Nak(nak) => nak.fmt(f),
            Syndrome::Reserved(byte) => write!(f, "reserved syndrome {byte:#04x}"),
        }
    }
}

/// The scale that credits and RNR timers share: 0, 1, 2, 3, 4, 6, 8, 12, 16, 24...
const fn half_octaves(code: u8) -> u32 {
    match code {
        0 | 1 => code as u32,
        _ => (2 + (code as u32 & 1)) << (code / 2 - 1),
    }
}

/// How many receives the responder has posted, as a five-bit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Credits(u8);

impl Credits {
    /// The responder does not count them.
    pub const NOT_GIVEN: Credits = Credits(CODE_BITS);

    /// Rounds down to a value that has a code.
    #[inline]
    pub fn of(receives: u64) -> Credits {
        let code = match receives.checked_ilog2() {
            None | Some(0) => receives,
            Some(octave) => u64::from(2 * octave) + (receives >> (octave - 1) & 1),
        };
        Credits(code.min(u64::from(CODE_BITS) - 1) as u8)
    }

    pub fn count(self) -> Option<u32> {
        (self != Self::NOT_GIVEN).then(|| half_octaves(self.0))
    }
}

/// How long a requester waits after an RNR NAK, as a five-bit code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// 0.64 ms, as perftest and the pingpong programs set it.
    pub const USUAL: RnrTimer = RnrTimer(12);

    /// Keeps the low five bits.
    pub const fn new(code: u8) -> RnrTimer {
        RnrTimer(code & CODE_BITS)
    }

    pub const fn code(self) -> u8 {
        self.0
    }

    pub const fn duration(self) -> Duration {
        // Code 0 is the longest wait, one step past code 31.
        let code = if self.0 == 0 { 32 } else { self.0 };
        Duration::from_micros(10 * half_octaves(code) as u64)
    }
}
