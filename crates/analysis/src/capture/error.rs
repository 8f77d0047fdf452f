//! Why an input cannot be read, and where.

use std::fmt;

use super::SimTime;

/// A position in the input. Byte offsets count decompressed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Byte(u64),
    Frame { number: u64, byte: u64 },
    Line(u64),
    Time(SimTime),
}

impl Place {
    pub(super) fn error(self, cause: impl Into<String>) -> Error {
        Error {
            place: Some(self),
            cause: cause.into(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Byte(byte) => write!(f, "byte {byte}"),
            Self::Frame { number, byte } => write!(f, "frame {number} (byte {byte})"),
            Self::Line(line) => write!(f, "line {line}"),
            Self::Time(time) => write!(f, "{time}"),
        }
    }
}

/// Unreadable input. It prints as `line 12: cause`; the caller adds the file's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", place.map(|place| format!("{place}: ")).unwrap_or_default())]
pub struct Error {
    /// `None` when the cause concerns the input as a whole.
    pub place: Option<Place>,
    pub cause: String,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            place: None,
            cause: cause.into(),
        }
    }

    /// For one of several files, where the caller cannot know the name.
    pub(super) fn in_file(self, name: &str) -> Self {
        Self::new(format!("{name}: {self}"))
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> std::io::Error {
        std::io::Error::other(error)
    }
}
