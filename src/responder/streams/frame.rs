//! A frame of a stream: one message, or the messages that make up one picture or event.

use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::diagnose::counted;
use crate::wire::Qpn;

/// How much of a frame has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Whole,
    Damaged,
    Lost,
    /// It began before we listened, or had not ended when we stopped.
    Partial,
}

/// Why a frame is damaged or lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// The PSNs have a gap.
    NotReceived,
    /// They have none.
    NotSent,
    Refused,
    OurRing,
    Injected,
}

impl Cause {
    pub fn is_ours(self) -> bool {
        matches!(self, Cause::OurRing | Cause::Injected)
    }
}

/// Whose stream it is. A UD queue pair has one for each sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Source {
    pub qpn: Qpn,
    pub address: IpAddr,
    pub sender_qpn: Option<Qpn>,
}

/// A frame that has ended, or a run of lost ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub source: Source,
    /// In its stream, from 0. Lost frames have numbers too.
    pub number: u64,
    /// More than 1 only for lost ones.
    pub count: u64,
    pub state: State,
    pub cause: Option<Cause>,
    /// Since 1970.
    pub time: Duration,
    pub va: Option<u64>,
    pub len: u64,
    pub immediate: Option<u32>,
    pub missing: Vec<Range<u64>>,
    /// The packet that should have ended it is missing.
    pub lacks_end: bool,
    /// Packets of it that arrived, and that UC discarded after a loss.
    pub discarded: u64,
    pub metadata: Vec<u8>,
    /// With zeros where bytes are missing. `None` if it was not kept.
    pub data: Option<Vec<u8>>,
}

impl Frame {
    /// All but its data. Fields without a value are left out.
    pub fn describe(&self) -> Value {
        let mut fields = json!({
            "qpn": self.source.qpn.value(),
            "source": self.source.address,
            "source_qpn": self.source.sender_qpn.map(Qpn::value),
            "number": self.number,
            "count": self.count,
            "state": self.state,
            "cause": self.cause,
            "time": self.time.as_secs_f64(),
            "va": self.va.map(|va| format!("{va:#x}")),
            "len": self.len,
            "immediate": self.immediate,
            "missing": Vec::from_iter(self.missing.iter().map(|it| [it.start, it.end])),
            "metadata": (!self.metadata.is_empty()).then(|| hex::encode(&self.metadata)),
        });
        if let Value::Object(fields) = &mut fields {
            fields.retain(|_, value| !value.is_null());
        }
        fields
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        let (Source { qpn, address, .. }, number) = (self.source, self.number);
        write!(f, "the stream from {address} to QP {qpn}: ")?;
        match (self.state, self.count) {
            (State::Lost, 1) => write!(f, "frame {number} is lost")?,
            (State::Lost, n) => write!(f, "frames {number} to {} are lost", number + n - 1)?,
            _ => {
                let ranges = self.missing.iter().take(SHOWN);
                let ranges = ranges.map(|it| format!("bytes {} to {}", it.start, it.end - 1));
                let more = self.missing.len().saturating_sub(SHOWN) as u64;
                let more = (more > 0).then(|| counted(more, "more range"));
                let end = (self.lacks_end).then(|| "its last packet".to_owned());
                let lacks = Vec::from_iter(ranges.chain(more).chain(end));
                write!(f, "frame {number} ({} bytes", self.len)?;
                (self.immediate.iter()).try_for_each(|it| write!(f, ", immediate {it:#010x}"))?;
                write!(f, ") lacks {}", lacks.join(", "))?;
            }
        }
        f.write_str(match self.cause {
            None => "; we did not listen for all of its time",
            Some(Cause::NotReceived) => "; packets never arrived",
            Some(Cause::NotSent) => "; no PSN is missing, so the sender left that out",
            Some(Cause::Refused) => "; a packet was refused",
            Some(Cause::OurRing) => "; our receive ring was full: not the sender's fault",
            Some(Cause::Injected) => "; that comes of an injected fault",
        })?;
        if self.discarded > 0 {
            let later = counted(self.discarded, "later packet");
            write!(
                f,
                "; {later} did arrive, but UC discards the rest of a message after a loss"
            )?;
        }
        Ok(())
    }
}
