//! The BTH and the headers that may follow it.

use super::{DEFAULT_PKEY, Opcode, Psn, Qpn};

/// The base transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    pub opcode: Opcode,
    pub solicited: bool,
    pub mig_req: bool,
    /// How many bytes of padding follow the payload, 0 to 3.
    pub pad: u8,
    pub version: u8,
    pub pkey: u16,
    pub fecn: bool,
    pub becn: bool,
    pub dest_qpn: Qpn,
    pub ack_req: bool,
    pub psn: Psn,
}

impl Bth {
    pub const LEN: usize = 12;

    /// With the flags that a ConnectX sends.
    pub const fn new(opcode: Opcode, dest_qpn: Qpn, psn: Psn) -> Bth {
        Bth {
            opcode,
            solicited: false,
            mig_req: true,
            pad: 0,
            version: 0,
            pkey: DEFAULT_PKEY,
            fecn: false,
            becn: false,
            dest_qpn,
            ack_req: false,
            psn,
        }
    }

    /// Reads the first twelve bytes. Reserved bits are ignored: real NICs set them.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Option<Bth> {
        Some(Bth::from_bytes(bytes.first_chunk()?))
    }

    #[inline(always)]
    pub(super) fn from_bytes(bytes: &[u8; Self::LEN]) -> Bth {
        let word = |at: usize| u32::from_be_bytes(bytes.as_chunks().0[at]);
        let (opcode, flags, ecn, ack) = (bytes[0], bytes[1], bytes[4], bytes[8]);
        Bth {
            opcode: Opcode(opcode),
            solicited: flags & 0x80 != 0,
            mig_req: flags & 0x40 != 0,
            pad: flags >> 4 & 3,
            version: flags & 0x0f,
            pkey: word(0) as u16,
            fecn: ecn & 0x80 != 0,
            becn: ecn & 0x40 != 0,
            dest_qpn: Qpn::new(word(1)),
            ack_req: ack & 0x80 != 0,
            psn: Psn::new(word(2)),
        }
    }

    /// How many bytes of its packet, from the BTH to the pad, are not payload.
    #[inline(always)]
    pub fn overhead(&self) -> usize {
        self.opcode.headers_len() + usize::from(self.pad)
    }

    #[inline]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let top_bits = |first: bool, second: bool| u8::from(first) << 7 | u8::from(second) << 6;
        let flags =
            top_bits(self.solicited, self.mig_req) | (self.pad & 3) << 4 | self.version & 0x0f;
        let [pkey_high, pkey_low] = self.pkey.to_be_bytes();
        let [_, q2, q1, q0] = self.dest_qpn.value().to_be_bytes();
        let [_, p2, p1, p0] = self.psn.value().to_be_bytes();
        let (ecn, ack) = (
            top_bits(self.fecn, self.becn),
            top_bits(self.ack_req, false),
        );
        [
            self.opcode.0,
            flags,
            pkey_high,
            pkey_low,
            ecn,
            q2,
            q1,
            q0,
            ack,
            p2,
            p1,
            p0,
        ]
    }
}

/// A kind of header between the BTH and the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extension {
    Xrc,
    Deth,
    Reth,
    Atomic,
    Aeth,
    AtomicAck,
    Immediate,
    Invalidate,
    Feth,
    CnpReserved,
}

impl Extension {
    #[expect(clippy::len_without_is_empty, reason = "no header is empty")]
    pub const fn len(self) -> usize {
        match self {
            Self::Xrc | Self::Aeth | Self::Immediate | Self::Invalidate | Self::Feth => 4,
            Self::Deth | Self::AtomicAck => 8,
            Self::Reth | Self::CnpReserved => 16,
            Self::Atomic => 28,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Xrc => "XRCETH",
            Self::Deth => "DETH",
            Self::Reth => "RETH",
            Self::Atomic => "AtomicETH",
            Self::Aeth => "AETH",
            Self::AtomicAck => "AtomicAckETH",
            Self::Immediate => "ImmDt",
            Self::Invalidate => "IETH",
            Self::Feth => "FETH",
            Self::CnpReserved => "CNP reserved",
        }
    }
}

/// The datagram header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deth {
    pub qkey: u32,
    pub source_qpn: Qpn,
}

/// The RDMA header: a range of the responder's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub va: u64,
    pub rkey: u32,
    /// The length of the whole message, not of this packet.
    pub len: u32,
}

/// The atomic extended transport header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicEth {
    pub va: u64,
    pub rkey: u32,
    pub swap_or_add: u64,
    pub compare: u64,
}

/// The FLUSH header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feth {
    /// The whole region is meant, not the RETH's range.
    pub whole_region: bool,
    /// The data must be visible to everyone.
    pub global: bool,
    /// The data must survive a power failure.
    pub persistent: bool,
}

impl Feth {
    pub(super) const fn from_word(word: u32) -> Feth {
        Feth {
            whole_region: word & 0x30 == 0x10,
            global: word & 1 != 0,
            persistent: word & 2 != 0,
        }
    }

    pub(super) const fn word(self) -> u32 {
        (self.whole_region as u32) << 4 | (self.persistent as u32) << 1 | self.global as u32
    }
}
