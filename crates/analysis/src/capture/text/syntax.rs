//! What the lines of a dump say, before anything is known about byte order or headers.

use super::bare::BareHex;
use super::decimal;
use super::lines::Line;
use super::offsets::OffsetDump;
use super::table::{Cells, Table};
use super::tokens::{Token, looks_like_data, tokens};
use crate::capture::packets::{Event, Framing, Shape, rows};

#[derive(Clone, Debug)]
pub enum Syntax {
    Offsets(OffsetDump),
    Bare(BareHex),
    Decimal,
    Table(Table),
}

impl Syntax {
    /// `hash_is_prefix`: a simulator has put `#` before every line, so it marks no comment.
    pub fn read(&mut self, line: &Line, hash_is_prefix: bool, events: &mut Vec<Event>) {
        let Some(text) = content(line, hash_is_prefix) else {
            return events.push(comment(line));
        };
        match self {
            Self::Offsets(dump) => dump.read(line.number, text, events),
            Self::Bare(hex) => hex.read(line.number, text, events),
            Self::Decimal => decimal::read(line.number, text, events),
            Self::Table(table) => table.read(line.number, text, events),
        }
    }

    /// `events` are those of the first lines.
    pub fn shape(&self, events: &[Event]) -> Shape {
        let (framing, beat_len) = match self {
            Self::Table(table) => return table.buses[0].shape(),
            Self::Offsets(_) => (Framing::Offsets, None),
            Self::Bare(_) => (
                Framing::Headers,
                rows(events).map(|row| row.bytes.len()).max(),
            ),
            Self::Decimal => (Framing::Headers, None),
        };
        Shape {
            framing,
            is_bus: false,
            has_lanes: false,
            beat_len: beat_len.unwrap_or(0),
            credit: 0,
        }
    }

    pub fn has_header(&self) -> bool {
        matches!(
            self,
            Self::Table(Table {
                cells: Cells::Separated { .. },
                ..
            })
        )
    }

    pub fn describe(&self) -> Vec<String> {
        match self {
            Self::Offsets(_) => vec!["read as a hex dump with offsets".to_owned()],
            Self::Bare(_) => vec!["read as hex without offsets".to_owned()],
            Self::Decimal => vec!["read as bytes in decimal".to_owned()],
            Self::Table(table) => table.buses.iter().map(|bus| bus.describe()).collect(),
        }
    }
}

/// For a line that has no content.
pub fn comment(line: &Line) -> Event {
    match looks_like_data(&tokens(line.commented().unwrap_or_default())) {
        true => Event::unused(line.number, "it is a comment"),
        false => Event::Pause,
    }
}

/// For a line that the syntax has no use for.
pub fn other_line(line: u64, tokens: &[Token<'_>]) -> Event {
    match looks_like_data(tokens) {
        true => Event::unused(
            line,
            "it looks like data, but not like the rest of the dump",
        ),
        false => Event::Pause,
    }
}

/// The text of a line, unless it is a comment.
pub fn content(line: &Line, hash_is_prefix: bool) -> Option<&str> {
    match line.commented() {
        None => Some(&line.text),
        behind => behind.filter(|_| hash_is_prefix && line.text.trim_start().starts_with('#')),
    }
}

/// The value with the greatest total weight; the greater value on a tie.
pub fn commonest(weighted: impl Iterator<Item = (usize, usize)>) -> Option<usize> {
    let mut totals = std::collections::BTreeMap::new();
    weighted.for_each(|(value, weight)| *totals.entry(value).or_insert(0) += weight);
    totals
        .into_iter()
        .max_by_key(|&(_, total)| total)
        .map(|(value, _)| value)
}
