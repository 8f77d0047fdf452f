//! Sequence numbers, queue pair numbers, the path MTU and timeout codes.

use std::fmt;
use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

const MASK_24: u32 = 0x00ff_ffff;

/// The time that an ACK timeout or a CM timeout stands for: 4.096 us times 2 to the power of `code`.
pub const fn timeout_of(code: u8) -> Duration {
    Duration::from_nanos(4096 << code)
}

/// A packet sequence number: 24 bits that wrap, and so have no total order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Psn(u32);

/// Where a PSN lies, seen from the expected one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PsnOrder {
    Expected,
    Ahead(u32),
    Behind(u32),
}

impl Psn {
    pub const MAX: u32 = MASK_24;
    /// Half of the number space counts as ahead, and half as already seen.
    pub const WINDOW: u32 = 1 << 23;

    /// Keeps the low 24 bits.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    pub const fn value(self) -> u32 {
        self.0
    }

    /// How many steps forward lead from `earlier` to this one.
    pub const fn since(self, earlier: Psn) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }

    pub const fn relative_to(self, expected: Psn) -> PsnOrder {
        match self.since(expected) {
            0 => PsnOrder::Expected,
            ahead if ahead < Self::WINDOW => PsnOrder::Ahead(ahead),
            _ => PsnOrder::Behind(expected.since(self)),
        }
    }

    pub const fn is_before(self, other: Psn) -> bool {
        self.since(other) >= Self::WINDOW
    }
}

impl Add<u32> for Psn {
    type Output = Psn;

    fn add(self, steps: u32) -> Psn {
        Psn::new(self.0.wrapping_add(steps))
    }
}

impl AddAssign<u32> for Psn {
    fn add_assign(&mut self, steps: u32) {
        *self = *self + steps;
    }
}

impl Sub<u32> for Psn {
    type Output = Psn;

    fn sub(self, steps: u32) -> Psn {
        Psn::new(self.0.wrapping_sub(steps))
    }
}

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Qpn(u32);

impl Qpn {
    pub const MAX: u32 = MASK_24;
    /// Where connection management messages go.
    pub const MANAGEMENT: Qpn = Qpn(1);
    pub const MULTICAST: Qpn = Qpn(MASK_24);

    /// Keeps the low 24 bits.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    pub const fn value(self) -> u32 {
        self.0
    }

    /// The top byte, which tells the processes that share a link apart.
    pub const fn slot(self) -> u8 {
        (self.0 >> 16) as u8
    }

    /// Whether an application's queue pair can have this number.
    pub const fn is_ordinary(self) -> bool {
        self.0 > Self::MANAGEMENT.0 && self.0 != Self::MULTICAST.0
    }
}

macro_rules! shown_as_six_hex_digits {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#08x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}
shown_as_six_hex_digits!(Psn, Qpn);

/// The 24-bit number by which an XRC request names a shared receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SrqNumber(u32);

impl SrqNumber {
    /// Keeps the low 24 bits.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// As verbs has it.
    pub const fn value(self) -> u32 {
        self.0
    }

    /// The top byte, which names its process as that of a QPN does.
    pub const fn slot(self) -> u8 {
        (self.0 >> 16) as u8
    }
}

impl fmt::Display for SrqNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// The path MTU: the most payload that one packet carries. It is not on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    Mtu256 = 1,
    /// 512 bytes.
    Mtu512,
    /// 1024 bytes.
    Mtu1024,
    /// 2048 bytes.
    Mtu2048,
    /// 4096 bytes.
    Mtu4096,
}

impl Mtu {
    /// From the smallest to the largest.
    #[doc(hidden)]
    pub const ALL: [Mtu; 5] = [
        Mtu::Mtu256,
        Mtu::Mtu512,
        Mtu::Mtu1024,
        Mtu::Mtu2048,
        Mtu::Mtu4096,
    ];
    /// What mlx5 and RDMA-CM set aside for headers.
    const OVERHEAD: u32 = 96;

    /// The payload of a full packet.
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The number that verbs, CM and perftest use: 1 for 256 up to 5 for 4096.
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// The reverse of [`Self::code`].
    pub fn from_code(code: u8) -> Option<Mtu> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }

    /// The reverse of [`Self::bytes`].
    pub fn from_bytes(bytes: u64) -> Option<Mtu> {
        Self::ALL
            .into_iter()
            .find(|mtu| u64::from(mtu.bytes()) == bytes)
    }

    /// The smallest link MTU on which a NIC offers this path MTU.
    pub const fn link_mtu_needed(self) -> u32 {
        self.bytes() + Self::OVERHEAD
    }

    /// The largest path MTU that a link with this MTU carries.
    pub fn fitting_link(link_mtu: u32) -> Option<Mtu> {
        Self::ALL
            .into_iter()
            .rfind(|mtu| mtu.link_mtu_needed() <= link_mtu)
    }

    /// How many packets, and so PSNs, a message takes. An empty one takes one.
    #[doc(hidden)]
    pub const fn packets(self, message_len: u32) -> u32 {
        if message_len == 0 {
            1
        } else {
            message_len.div_ceil(self.bytes())
        }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
