//! What a reader has to tell besides packets, in bounded memory.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use super::coverage::LineLedger;
use super::time::Timescale;
use super::{Extent, Place, Shortfall};

const MAX_NOTES: usize = 20;
const MAX_COMMENTS: usize = 256;
const MAX_COMMENT_BYTES: usize = 16 << 20;

/// What a reader has to say of its input, besides the records.
#[derive(Debug, Default)]
pub struct Remarks {
    pub guesses: Vec<String>,
    pub comments: Vec<String>,
    pub shortfalls: BTreeMap<Shortfall, Extent>,
    pub lines: LineLedger,
    /// The number of the newest frame, counted through all files.
    pub frame: u64,
    /// The latest time at which the file says that the capture was running.
    pub listened_until: Option<Duration>,
    /// Set for a waveform, whose rows have times in place of line numbers.
    pub timescale: Option<Timescale>,
    /// Begins each note, where there are several files.
    file: String,
    file_is_cut: bool,
    notes: Vec<String>,
    notes_left_out: u64,
}

impl Remarks {
    pub fn guess(&mut self, sentence: impl AsRef<str>) {
        let sentence = sentence.as_ref();
        if !self.guesses.iter().any(|known| known == sentence) {
            self.guesses.push(sentence.to_owned());
        }
    }

    pub fn begin_file(&mut self, name: &str) {
        (self.file, self.file_is_cut) = (format!("{name}: "), false);
        self.lines.begin_file();
    }

    fn count(&mut self, shortfall: Shortfall, count: u64, frame: u64, line: Option<u64>) {
        let extent = self.shortfalls.entry(shortfall).or_insert(Extent {
            count: 0,
            first_frame: frame,
            last_frame: frame,
            first_line: line,
        });
        extent.count = extent.count.saturating_add(count);
        extent.last_frame = frame;
    }

    /// The file ends early or is damaged, in or behind the newest frame.
    pub fn cut_file(&mut self, place: Place, text: impl Display) {
        self.note(place, text);
        if !std::mem::replace(&mut self.file_is_cut, true) {
            self.count(Shortfall::CutFile, 1, self.frame, None);
        }
    }

    pub fn dropped(&mut self, packets: u64) {
        if packets > 0 {
            self.count(Shortfall::Drops, packets, self.frame, None);
        }
    }

    /// The newest frame cannot be read.
    pub fn unreadable(&mut self) {
        self.count(Shortfall::Unreadable, 1, self.frame, None);
    }

    /// The newest frame goes on with another packet.
    pub fn joined(&mut self, line: Option<u64>) {
        self.count(Shortfall::Joined, 1, self.frame, line);
    }

    pub fn unused_line(&mut self, line: u64) {
        if self.lines.mark_unused(line) {
            self.count_unused(line, 1);
        }
    }

    /// For rows of which only the first is still known.
    pub fn unused_lines(&mut self, first: u64, count: u64) {
        if count > 0 {
            self.lines.add_unused(count);
            self.count_unused(first, count);
        }
    }

    fn count_unused(&mut self, line: u64, count: u64) {
        let line = self.timescale.is_none().then_some(line);
        self.count(Shortfall::UnusedLines, count, 0, line);
    }

    /// Where a row is.
    pub fn place(&self, line: u64) -> Place {
        (self.timescale).map_or(Place::Line(line), |unit| Place::Time(unit.time(line)))
    }

    /// Takes the notes and the unused rows of one bus. `prefix` begins each note.
    pub fn absorb(&mut self, bus: &Remarks, prefix: &str) {
        for note in &bus.notes {
            self.add_note(format_args!("{prefix}{note}"));
        }
        self.notes_left_out += bus.notes_left_out;
        let (known, others) = bus.lines.unused();
        let unused = bus.shortfalls.get(&Shortfall::UnusedLines);
        self.unused_lines(unused.and_then(|it| it.first_line).unwrap_or(0), others);
        known.for_each(|line| self.unused_line(line));
    }

    pub fn note(&mut self, place: impl Display, text: impl Display) {
        self.add_note(format_args!("{place}: {text}"));
    }

    fn add_note(&mut self, text: impl Display) {
        if self.notes.len() < MAX_NOTES {
            let note = format!("{}{text}", self.file);
            self.notes
                .extend((!self.notes.contains(&note)).then_some(note));
        } else {
            self.notes_left_out += 1;
        }
    }

    pub fn comment(&mut self, place: Place, text: &[u8]) {
        let held: usize = self.comments.iter().map(String::len).sum();
        if self.comments.len() < MAX_COMMENTS && held < MAX_COMMENT_BYTES {
            self.comments
                .push(String::from_utf8_lossy(text).into_owned());
        } else {
            self.note(place, "a section comment was left out: there are too many");
        }
    }

    pub fn notes(&self) -> Vec<String> {
        let rest = (self.notes_left_out > 0)
            .then(|| format!("and {} more notes on the input", self.notes_left_out));
        self.notes.iter().cloned().chain(rest).collect()
    }
}
