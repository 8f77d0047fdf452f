//! A case as it is fitted to one responder: its set-up, its packets and what must come of them.

use std::fmt;

use serde::Deserialize;

use super::case::Fit;
use crate::rules::{Access, QpState};
use crate::wire::{Headers, Mtu, Nak, Opcode, Operation, Psn, Qpn, RnrTimer, Syndrome, Transport};

/// Where in the region the word of the atomic cases lies.
pub const WORD: usize = 8;

/// A case with its numbers filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Script {
    pub setup: Setup,
    pub steps: Vec<Step>,
    /// What the region holds at the end, at these offsets. The rest is as it was.
    pub changes: Vec<(u64, Vec<u8>)>,
    /// The word at [`WORD`], at the start and at the end.
    pub word: Option<(u64, u64)>,
    pub completions: Vec<Completion>,
    pub ends_in_error: bool,
    /// The rules that softroce cites, sorted.
    pub rules: Vec<String>,
    /// It aims at the very edge of the region.
    pub needs_bounds: bool,
    /// Its subject is the MSN.
    pub counts_messages: bool,
    /// Its subject is a queue pair that has executed nothing.
    pub is_first: bool,
    /// A NAK that is as right as the one in the script.
    pub other_nak: Option<u8>,
}

impl Script {
    /// Whether it has a WRITE.
    pub fn writes(&self) -> bool {
        let mut opcodes = self.steps.iter().map(|it| it.request.headers.bth.opcode);
        opcodes.any(|opcode| opcode.operation() == Operation::Write)
    }

    /// Whether it has a fetch-and-add or a compare-and-swap.
    pub fn has_atomics(&self) -> bool {
        let mut opcodes = self.steps.iter().map(|it| it.request.headers.bth.opcode);
        opcodes.any(|opcode| opcode.operation().is_atomic())
    }

    /// The region at the end, as far as the set-up gives it.
    pub fn memory(&self) -> Vec<u8> {
        let mut memory = self.setup.region.clone();
        let word = (self.word).map(|(_, after)| (WORD as u64, after.to_ne_bytes().to_vec()));
        for (offset, data) in self.changes.iter().chain(&word) {
            let place = memory.iter_mut().skip(*offset as usize);
            place.zip(data).for_each(|(byte, new)| *byte = *new);
        }
        memory
    }
}

/// One queue pair with one region, as the target must provide them.
#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub transport: Transport,
    pub state: QpState,
    pub mtu: Mtu,
    /// The first PSN that is expected. A script's PSNs count from here.
    pub psn: Psn,
    pub access: Access,
    pub read_depth: u8,
    pub rnr_timer: u8,
    /// The region at the start.
    pub region: Vec<u8>,
    pub region_access: Access,
    /// The region is in another protection domain.
    pub foreign_region: bool,
    pub receives: u32,
    pub receive_len: u32,
    /// The receives name a key that does not exist.
    pub bad_lkey: bool,
    pub cq_len: usize,
}

impl Setup {
    pub const USUAL_PSN: Psn = Psn::new(0x12_3456);
    pub const QKEY: u32 = 0x1111_1111;

    pub fn usual(fit: &Fit) -> Setup {
        Setup {
            transport: Transport::Rc,
            state: QpState::ReadyToSend,
            mtu: fit.mtu,
            psn: Self::USUAL_PSN,
            access: Access::REMOTE,
            read_depth: 4,
            rnr_timer: 12,
            region: fit.contents.clone(),
            region_access: Access::REMOTE,
            foreign_region: false,
            receives: 4,
            receive_len: 4 * fit.mtu.bytes(),
            bad_lkey: false,
            cq_len: 128,
        }
    }
}

impl Default for Setup {
    fn default() -> Setup {
        Setup::usual(&Fit::new(Mtu::Mtu256))
    }
}

/// One request, and the responses that it must draw.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// As it is written in the case, with the lengths that it has at this path MTU.
    pub text: String,
    pub request: Request,
    /// None means silence.
    pub answers: Vec<Answer>,
    /// It only shows whether the queue pair still works.
    pub is_closing: bool,
}

/// A packet to send, with what is to be odd about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The PSN and the address are offsets, and the key is XORed with the region's.
    pub headers: Headers,
    pub payload: Vec<u8>,
    /// In place of the target's.
    pub qpn: Option<Qpn>,
    pub quirks: Vec<Quirk>,
}

/// What is odd or wrong about a frame, apart from the values in its transport headers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    BadIcrc,
    BadIpChecksum,
    MayFragment,
    IpOptions,
    /// A right one, in place of zero.
    UdpChecksum,
    OtherSource,
    OtherDestination,
    OtherSourceMac,
    SourcePort(u16),
    CongestionMark,
    ReservedBits,
    /// The pad is left out, and its count is zero.
    Unpadded,
    /// Only this many bytes from the BTH on come before the ICRC.
    Cut(usize),
}

/// What an answer means. Credits are left out, since a responder is free in them.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub opcode: Opcode,
    /// Counted from the first PSN.
    pub psn: i32,
    /// The syndrome, which is 0 for any ACK, and the MSN.
    pub aeth: Option<(u8, u32)>,
    pub original: Option<u64>,
    pub data: Data,
}

impl Answer {
    /// Its syndrome, if it is a NAK or an RNR NAK.
    pub fn refusal(&self) -> Option<Syndrome> {
        Some(Syndrome::from_byte(self.aeth?.0)).filter(|syndrome| !syndrome.is_ack())
    }

    pub fn is_plain_ack(&self) -> bool {
        self.opcode == Opcode::ACKNOWLEDGE && self.refusal().is_none()
    }

    /// Whether it is a NAK that ends the connection.
    pub fn is_fatal(&self) -> bool {
        matches!(self.refusal(), Some(Syndrome::Nak(nak)) if nak != Nak::Sequence)
    }

    pub fn rnr_timer(&self) -> Option<RnrTimer> {
        match self.refusal()? {
            Syndrome::Rnr(timer) => Some(timer),
            _ => None,
        }
    }

    /// With `in_full`, also their MSNs and RNR timers.
    pub fn list(answers: &[Answer], in_full: bool) -> String {
        let show = |answer: &Answer| match in_full {
            true => format!("{answer:#}"),
            false => answer.to_string(),
        };
        match answers {
            [] => "silence".to_owned(),
            _ => answers.iter().map(show).collect::<Vec<_>>().join(" + "),
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.aeth.map(|(syndrome, _)| Syndrome::from_byte(syndrome)) {
            Some(Syndrome::Rnr(_)) => f.write_str("RNR NAK")?,
            Some(syndrome) if !syndrome.is_ack() => write!(f, "NAK {:#04x}", syndrome.byte())?,
            _ if self.opcode == Opcode::ACKNOWLEDGE => f.write_str("ACK")?,
            _ if self.opcode == Opcode::CNP => return f.write_str("CNP"),
            _ => self.opcode.fmt(f)?,
        }
        write!(f, " psn={}", self.psn)?;
        if let Some(timer) = self.rnr_timer().filter(|_| f.alternate()) {
            write!(f, " timer={}", timer.code())?;
        }
        if let Some((_, msn)) = self.aeth.filter(|_| f.alternate()) {
            write!(f, " msn={msn}")?;
        }
        if let Some(original) = self.original {
            write!(f, " original={original:#x}")?;
        }
        if !self.data.0.is_empty() {
            write!(f, " data={:?}", self.data)?;
        }
        Ok(())
    }
}

/// A completion that was not flushed. One that failed has only its status.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Completion {
    /// As in verbs.
    pub status: u32,
    pub len: u32,
    pub immediate: Option<u32>,
    /// What a SEND left in the buffer.
    pub data: Data,
}

/// Bytes that are read from hex, and shown briefly.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Data(pub Vec<u8>);

impl TryFrom<String> for Data {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Data, Self::Error> {
        hex::decode(text).map(Data)
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = hex::encode(&self.0[..self.0.len().min(8)]);
        write!(f, "{start}({} bytes)", self.0.len())
    }
}
