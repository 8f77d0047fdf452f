//! An analyser's report for the terminal, as JSON and as JUnit cases, and whether it passes.

pub mod cases;
pub mod json;
mod policy;
pub mod terminal;

pub use policy::{Policy, Verdict, identifier};

use std::collections::BTreeMap;

use crate::capture::{FileSpan, LineCounts, Origin, Reader};
use crate::diagnose::{Packets, counted};
use crate::replay::Counts;

/// What the reader of the input has to say besides the packets.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Input {
    pub name: String,
    /// What was assumed about its form.
    pub guesses: Vec<String>,
    /// What was cut off, left unused or lost.
    pub notes: Vec<String>,
    /// Of a text dump.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<LineCounts>,
    /// Of a rotated capture, in the order of time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileSpan>,
    /// Of a waveform or a table.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Link>,
    /// Where the frames that findings name are, in a waveform or among several buses.
    #[serde(skip)]
    pub origins: BTreeMap<u64, Origin>,
    /// What came of replaying it.
    #[serde(skip)]
    pub replay: Option<Counts>,
}

/// One bus, or the two directions of a link, which is judged as a capture of its own.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Link {
    /// The data signal of each bus.
    pub signals: Vec<String>,
    pub first_frame: u64,
    pub packets: Packets,
}

impl Link {
    pub fn name(&self) -> String {
        self.signals.join(" + ")
    }
}

impl Input {
    pub fn has_several_buses(&self) -> bool {
        self.links.iter().flat_map(|link| &link.signals).count() > 1
    }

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
            lines: reader.lines(),
            files: reader.files().to_vec(),
            ..Input::default()
        }
    }
}
