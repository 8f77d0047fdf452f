//! What a dump or a bus says, before anything is known about byte order or headers.

use std::time::Duration;

use smallvec::SmallVec;

/// One item for each byte of a line or a beat. The usual ones are short, and need no allocation.
pub type PerByte<T> = SmallVec<[T; 16]>;

/// The bytes of one line or bus beat, from left to right as printed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// In a waveform, the time in the file's own unit.
    pub line: u64,
    pub time: Option<Duration>,
    /// 1 for the received direction of a log that has both.
    pub stream: usize,
    pub bytes: PerByte<u8>,
    /// Bytes in each printed word.
    pub group: usize,
    /// Which bytes were printed as X or Z.
    pub unknown: Vec<usize>,
    pub keep: Option<Keep>,
    /// The row may have been filled up to its width.
    pub may_be_padded: bool,
    pub first: bool,
    pub last: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Keep {
    /// From bit 0 up.
    Mask(PerByte<bool>),
    Count(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Row(Row),
    /// A blank line, a title or an idle bus: a packet may end here.
    Pause,
    /// The last row was filled up with this many bytes.
    Trim(usize),
    /// The recording stops here and resumes later.
    Interruption,
    /// Data that is not used or is missing, so that a packet may have a hole here.
    Loss {
        line: u64,
        /// Empty if the loss before it has said all.
        why: String,
    },
}

impl Event {
    pub fn is_data(&self) -> bool {
        matches!(self, Self::Row(_) | Self::Loss { .. })
    }

    pub fn unused(line: u64, why: impl std::fmt::Display) -> Self {
        Self::Loss {
            line,
            why: format!("not used: {why}"),
        }
    }
}

/// How the end of a packet is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// A signal marks it, so that a packet without the mark is unfinished.
    Signal,
    /// The offsets begin again.
    Offsets,
    /// By the lengths in the headers and the look of what follows.
    Headers,
}
