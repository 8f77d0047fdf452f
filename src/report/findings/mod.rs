//! An analyser's report for the terminal, as JSON and as JUnit cases, and whether it passes.

pub mod cases;
pub mod json;
mod policy;
pub mod terminal;

pub use policy::{Policy, identifier};

use crate::capture::Reader;
use crate::device::replay::Counts;
use crate::diagnose::counted;

/// What the reader of the input has to say besides the packets.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Input {
    pub name: String,
    /// What was assumed about its form.
    pub guesses: Vec<String>,
    /// What was cut off, left unused or lost.
    pub notes: Vec<String>,
    /// What came of replaying it.
    #[serde(skip)]
    pub replay: Option<Counts>,
}

impl Input {
    /// Takes the reader, so that its progress bar is gone before anything is printed.
    pub fn of(reader: Reader<'_>, name: String) -> Input {
        let mut notes = reader.notes();
        if reader.dropped() > 0 {
            let dropped = counted(reader.dropped(), "packet");
            notes.push(format!("the capturing side says that it lost {dropped}"));
        }
        Input {
            name,
            guesses: reader.guesses().to_vec(),
            notes,
            replay: None,
        }
    }
}
