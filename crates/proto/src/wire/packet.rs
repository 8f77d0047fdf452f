//! A packet from its BTH to its pad.

use std::fmt;

use bytes::{Buf, BufMut};

use super::{
    Aeth, AtomicEth, Bth, Deth, Extension, Feth, Opcode, Psn, Qpn, Reth, SrqNumber, Syndrome,
};

/// The BTH, and the extensions that its opcode calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    pub bth: Bth,
    /// The shared receive queue that an XRC request names.
    pub srq_number: Option<SrqNumber>,
    pub deth: Option<Deth>,
    pub reth: Option<Reth>,
    pub atomic: Option<AtomicEth>,
    pub aeth: Option<Aeth>,
    /// The value before an atomic operation.
    pub atomic_ack: Option<u64>,
    /// Read as a big-endian number.
    pub immediate: Option<u32>,
    /// The key to invalidate.
    pub invalidate: Option<u32>,
    pub feth: Option<Feth>,
}

impl From<Bth> for Headers {
    #[inline(always)]
    fn from(bth: Bth) -> Headers {
        Headers {
            bth,
            srq_number: None,
            deth: None,
            reth: None,
            atomic: None,
            aeth: None,
            atomic_ack: None,
            immediate: None,
            invalidate: None,
            feth: None,
        }
    }
}

impl Headers {
    pub fn new(opcode: Opcode, dest_qpn: Qpn, psn: Psn) -> Headers {
        Bth::new(opcode, dest_qpn, psn).into()
    }

    /// A congestion notification that asks `qpn` to slow down.
    pub fn cnp(qpn: Qpn) -> Headers {
        Bth {
            mig_req: false,
            becn: true,
            ..Bth::new(Opcode::CNP, qpn, Psn::new(0))
        }
        .into()
    }

    /// The memory that a request names: its RETH, or the eight bytes of an atomic.
    #[inline(always)]
    pub fn target(&self) -> Option<Reth> {
        self.reth.or(self.atomic.map(|atomic| Reth {
            va: atomic.va,
            rkey: atomic.rkey,
            len: 8,
        }))
    }

    /// The length of a packet with these headers, from the BTH to the pad.
    pub fn packet_len(&self, payload_len: usize) -> usize {
        self.bth.opcode.headers_len() + payload_len.next_multiple_of(4)
    }

    /// Writes the headers and the pad into `out`, which is [`Self::packet_len`] long, and
    /// returns the place of the payload.
    #[inline]
    pub fn write<'a>(&self, payload_len: usize, out: &'a mut [u8]) -> &'a mut [u8] {
        let mut rest = out;
        let pad = (payload_len.next_multiple_of(4) - payload_len) as u8;
        rest.put_slice(&Bth { pad, ..self.bth }.to_bytes());
        for extension in self.bth.opcode.extensions() {
            self.write_extension(*extension, &mut rest);
        }
        let (payload, pad) = rest.split_at_mut(payload_len);
        pad.fill(0);
        payload
    }

    /// The packet from its BTH to its pad.
    pub fn with_payload(&self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; self.packet_len(payload.len())];
        self.write(payload.len(), &mut bytes)
            .copy_from_slice(payload);
        bytes
    }

    fn write_extension(&self, extension: Extension, out: &mut &mut [u8]) {
        match extension {
            Extension::Xrc => out.put_u32(self.srq_number.unwrap_or_default().value()),
            Extension::Deth => {
                let deth = self.deth.unwrap_or_default();
                out.put_u32(deth.qkey);
                out.put_u32(deth.source_qpn.value());
            }
            Extension::Reth => {
                let reth = self.reth.unwrap_or_default();
                out.put_u64(reth.va);
                out.put_u32(reth.rkey);
                out.put_u32(reth.len);
            }
            Extension::Atomic => {
                let atomic = self.atomic.unwrap_or_default();
                out.put_u64(atomic.va);
                out.put_u32(atomic.rkey);
                out.put_u64(atomic.swap_or_add);
                out.put_u64(atomic.compare);
            }
            Extension::Aeth => out.put_u32(self.aeth.map_or(0, |aeth| {
                u32::from(aeth.syndrome.byte()) << 24 | aeth.msn & Psn::MAX
            })),
            Extension::AtomicAck => out.put_u64(self.atomic_ack.unwrap_or_default()),
            Extension::Immediate => out.put_u32(self.immediate.unwrap_or_default()),
            Extension::Invalidate => out.put_u32(self.invalidate.unwrap_or_default()),
            Extension::Feth => out.put_u32(self.feth.unwrap_or_default().word()),
            Extension::CnpReserved => out.put_bytes(0, extension.len()),
        }
    }

    /// `bytes` are the extensions. The fields are read in the order that they have on the wire.
    #[inline(always)]
    fn read(bth: Bth, mut bytes: &[u8]) -> Headers {
        let has = |extension| bth.opcode.has(extension);
        Headers {
            bth,
            srq_number: has(Extension::Xrc).then(|| SrqNumber::new(bytes.get_u32())),
            deth: has(Extension::Deth).then(|| Deth {
                qkey: bytes.get_u32(),
                source_qpn: Qpn::new(bytes.get_u32()),
            }),
            feth: has(Extension::Feth).then(|| Feth::from_word(bytes.get_u32())),
            reth: has(Extension::Reth).then(|| Reth {
                va: bytes.get_u64(),
                rkey: bytes.get_u32(),
                len: bytes.get_u32(),
            }),
            atomic: has(Extension::Atomic).then(|| AtomicEth {
                va: bytes.get_u64(),
                rkey: bytes.get_u32(),
                swap_or_add: bytes.get_u64(),
                compare: bytes.get_u64(),
            }),
            aeth: has(Extension::Aeth).then(|| {
                let word = bytes.get_u32();
                Aeth {
                    syndrome: Syndrome::from_byte((word >> 24) as u8),
                    msn: word & Psn::MAX,
                }
            }),
            atomic_ack: has(Extension::AtomicAck).then(|| bytes.get_u64()),
            immediate: has(Extension::Immediate).then(|| bytes.get_u32()),
            invalidate: has(Extension::Invalidate).then(|| bytes.get_u32()),
        }
    }
}

/// The opcode and the numbers that matter, on one line.
impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} qp={} psn={}",
            self.bth.opcode, self.bth.dest_qpn, self.bth.psn
        )?;
        if let Some(number) = self.srq_number {
            write!(f, " srq={number}")?;
        }
        if let Some(deth) = self.deth {
            write!(f, " from-qp={} qkey={:#010x}", deth.source_qpn, deth.qkey)?;
        }
        if let Some(target) = self.target() {
            write!(
                f,
                " va={:#x} rkey={:#010x} len={}",
                target.va, target.rkey, target.len
            )?;
        }
        if let Some(aeth) = self.aeth {
            write!(f, " {} msn={}", aeth.syndrome, aeth.msn)?;
        }
        if let Some(immediate) = self.immediate {
            write!(f, " imm={immediate:#010x}")?;
        }
        if let Some(key) = self.invalidate {
            write!(f, " invalidate={key:#010x}")?;
        }
        Ok(())
    }
}

/// A parsed RoCE packet: its transport headers and its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    pub headers: Headers,
    /// Shorter than `payload_len` only where a capture cut the packet.
    pub payload: &'a [u8],
    pub payload_len: usize,
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// The packet as it was sent has no room for its headers and pad.
    TooShort {
        opcode: Option<Opcode>,
        needed: usize,
        actual: usize,
    },
    /// The packet may be whole, but its headers were not all captured.
    Cut,
}

impl<'a> Packet<'a> {
    /// Reads a whole packet, from the BTH to the pad.
    pub fn parse(bytes: &'a [u8]) -> Result<Packet<'a>, Malformed> {
        Self::parse_prefix(bytes, bytes.len())
    }

    /// Reads a packet of `len` bytes of which a capture kept only `bytes`.
    #[inline(always)]
    pub fn parse_prefix(bytes: &'a [u8], len: usize) -> Result<Packet<'a>, Malformed> {
        if len < Bth::LEN {
            return Err(Malformed::TooShort {
                opcode: None,
                needed: Bth::LEN,
                actual: len,
            });
        }
        let Some(bth) = bytes.first_chunk() else {
            return Err(Malformed::Cut);
        };
        let bth = Bth::from_bytes(bth);
        let headers_len = bth.opcode.headers_len();
        let needed = bth.overhead();
        let too_short = Malformed::TooShort {
            opcode: Some(bth.opcode),
            needed,
            actual: len,
        };
        let payload_len = len.checked_sub(needed).ok_or(too_short)?;
        let (all_headers, rest) = bytes.split_at_checked(headers_len).ok_or(Malformed::Cut)?;
        Ok(Packet {
            headers: Headers::read(bth, &all_headers[Bth::LEN..]),
            payload: &rest[..payload_len.min(rest.len())],
            payload_len,
        })
    }

    pub fn opcode(&self) -> Opcode {
        self.headers.bth.opcode
    }

    pub fn psn(&self) -> Psn {
        self.headers.bth.psn
    }
}
