//! Dumps with one bus beat a line, once it is known which column is which signal.

use super::signals::{Roles, is_radix_row, labelled_values};
use super::syntax::other_line;
use super::tokens::{Token, hex_value, is_unknown, split_radix, timestamp, tokens};
use crate::capture::bus::{Bus, Field, Level, Moment, Role, Values, Word};
use crate::capture::packets::Event;

/// How a line is cut into cells.
#[derive(Clone, Debug)]
pub enum Cells {
    /// Under a header; `None` separates by blanks.
    Separated {
        separator: Option<char>,
        header: Vec<String>,
        header_line: u64,
    },
    /// `tdata=... tlast=1`, with these names.
    Labelled(Vec<String>),
    /// The numbers on the line, then whether a word such as `last` is on it.
    Numbers { count: usize },
}

impl Cells {
    /// The cells, if the line has the table's shape.
    pub fn of<'a>(&self, text: &'a str) -> Option<Vec<&'a str>> {
        self.among(text, &self.words(text), &mut Roles::default())
    }

    /// A table under a header has no use for them.
    fn words<'a>(&self, text: &'a str) -> Vec<Token<'a>> {
        match self {
            Self::Separated { .. } => Vec::new(),
            _ => tokens(text),
        }
    }

    fn among<'a>(
        &self,
        text: &'a str,
        words: &[Token<'a>],
        roles: &mut Roles,
    ) -> Option<Vec<&'a str>> {
        match self {
            Self::Separated {
                separator, header, ..
            } => Some(split(text, *separator)).filter(|cells| cells.len() == header.len()),
            Self::Labelled(names) => {
                let values = labelled_values(text, words, roles);
                let value = |name: &String| {
                    values
                        .iter()
                        .find(|(label, _)| label.eq_ignore_ascii_case(name))
                };
                (!values.is_empty()).then(|| {
                    names
                        .iter()
                        .map(|name| value(name).map_or("", |pair| pair.1))
                        .collect()
                })
            }
            Self::Numbers { count } => Some(numbers(words)).filter(|cells| cells.len() == *count),
        }
    }
}

#[inline]
fn trimmed(cell: &str) -> &str {
    let is_wrapping = |c: char| matches!(c, ' ' | '\t' | '"' | '\'' | '=');
    let ends = [cell.bytes().next(), cell.bytes().next_back()];
    match ends
        .into_iter()
        .flatten()
        .any(|byte| is_wrapping(byte.into()))
    {
        true => cell.trim_matches(is_wrapping),
        false => cell,
    }
}

/// The separator is ASCII.
pub fn split(text: &str, separator: Option<char>) -> Vec<&str> {
    let Some(separator) = separator else {
        return text.split_whitespace().collect();
    };
    // A spreadsheet that found no columns quotes the whole line.
    let whole = text
        .trim()
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    let text = whole.filter(|inner| !inner.contains('"')).unwrap_or(text);
    let (mut cells, mut start, mut quoted) = (Vec::with_capacity(16), 0, false);
    for (at, byte) in text.bytes().enumerate() {
        quoted ^= byte == b'"';
        if char::from(byte) == separator && !quoted {
            cells.push(trimmed(&text[start..at]));
            start = at + 1;
        }
    }
    cells.push(trimmed(&text[start..]));
    while cells.last() == Some(&"") {
        cells.pop();
    }
    cells
}

pub fn numbers<'a>(tokens: &[Token<'a>]) -> Vec<&'a str> {
    let is_last = |token: &Token<'_>| Role::of(token.text) == Some(Role::Last);
    let last = if tokens
        .iter()
        .any(|token| token.digits == 0 && is_last(token))
    {
        "1"
    } else {
        "0"
    };
    let mut values = Vec::with_capacity(tokens.len() + 1);
    values.extend(
        tokens
            .iter()
            .filter(|token| token.is_value())
            .map(|token| token.text),
    );
    let mut cells = match values[..] {
        [word] => unpack(word).map_or(values, Vec::from),
        _ => values,
    };
    cells.push(last);
    cells
}

/// `{tlast, tkeep, tdata}` in one word, as vectors for `$readmemh` have it.
fn unpack(word: &str) -> Option<[&str; 3]> {
    let digits = split_radix(word).0;
    let lanes = [8, 16, 32, 64, 128]
        .into_iter()
        .find(|lanes| digits.len() == 1 + lanes / 4 + 2 * lanes)?;
    let (last, rest) = digits.split_at(1);
    let (keep, data) = rest.split_at(lanes / 4);
    Some([last, keep, data])
}

/// The cells of one line, as the values of signals.
#[derive(Debug)]
pub struct Sample<'a> {
    pub cells: &'a [&'a str],
    /// Each line names its signals, so it may be about another bus.
    pub is_labelled: bool,
}

impl Values for Sample<'_> {
    fn has(&self, column: usize) -> bool {
        !self.cells[column].is_empty()
    }

    fn is_about(&self, data: usize) -> bool {
        !self.is_labelled || self.has(data)
    }

    fn level(&self, column: usize) -> Option<Level> {
        let cell = self.cells[column];
        match level(cell) {
            Some(true) => Some(Level::High),
            _ if split_radix(cell).0.contains(is_unknown) => Some(Level::Unknown),
            low => low.map(|_| Level::Low),
        }
    }

    fn word(&self, field: Field) -> Option<Word> {
        parse_number(self.cells[field.column], field.radix, field.len)
    }

    fn fault(&self, column: usize) -> String {
        let cell = self.cells[column];
        if cell.contains("E+") || cell.contains("e+") {
            format!("a spreadsheet has rounded a value to `{cell:.40}`; export the file again")
        } else if split_radix(cell).0.starts_with(is_unknown) {
            format!("a signal is `{cell:.40}`, so it is not known what the bus carried")
        } else {
            format!("`{cell:.40}` is not a value of its signal")
        }
    }
}

/// A one-bit signal. One that is unknown or not printed is low.
pub fn level(cell: &str) -> Option<bool> {
    if let [bit @ (b'0' | b'1')] = cell.as_bytes() {
        return Some(*bit == b'1');
    }
    let digits = split_radix(cell).0;
    let digits = digits
        .split_once(['.', ','])
        .filter(|(_, zeros)| zeros.bytes().all(|byte| byte == b'0'))
        .map_or(digits, |(whole, _)| whole);
    match digits.trim_start_matches('0') {
        "1" | "-1" => Some(true),
        rest if rest.chars().all(is_unknown) => Some(false),
        _ if digits.eq_ignore_ascii_case("true") => Some(true),
        _ if digits.eq_ignore_ascii_case("false") => Some(false),
        _ => None,
    }
}

/// A number as `len` bytes.
fn parse_number(cell: &str, radix: u32, len: usize) -> Option<Word> {
    let (digits, stated) = split_radix(cell);
    let radix = stated.unwrap_or(radix);
    let (digits, negative) = digits
        .strip_prefix('-')
        .filter(|_| radix == 10)
        .map_or((digits, false), |rest| (rest, true));
    if digits.is_empty() || digits.len() > 16 * len + 64 {
        return None;
    }
    let is_hex = |all, digit: u8| all & digit.is_ascii_hexdigit();
    if radix == 16 && digits.len() == 2 * len && digits.bytes().fold(true, is_hex) {
        let mut word = Word::zero(len);
        for (byte, &[high, low]) in word.bytes.iter_mut().zip(digits.as_bytes().as_chunks().0) {
            *byte = hex_value(high) << 4 | hex_value(low);
        }
        return Some(word);
    }
    let Word {
        mut bytes,
        mut unknown,
        ..
    } = Word::zero(len);
    let digits = digits.chars().filter(|&c| c != '_');
    if let 2 | 16 = radix {
        for (digit, bit) in digits.rev().zip((0..).step_by(radix.ilog2() as usize)) {
            match len.checked_sub(1 + bit / 8) {
                Some(index) if is_unknown(digit) => unknown.push(index),
                Some(index) => bytes[index] |= (digit.to_digit(radix)? as u8) << (bit % 8),
                None if digit == '0' => {}
                None => return None,
            }
        }
        return Some(Word {
            bytes,
            unknown,
            negative,
        });
    }
    for digit in digits {
        if multiply_add(&mut bytes, radix, digit.to_digit(radix)?) != 0 {
            return None;
        }
    }
    if negative {
        bytes.iter_mut().for_each(|byte| *byte = !*byte);
        multiply_add(&mut bytes, 1, 1);
    }
    Some(Word {
        bytes,
        unknown,
        negative,
    })
}

/// Returns what overflows.
fn multiply_add(number: &mut [u8], factor: u32, addend: u32) -> u32 {
    number.iter_mut().rev().fold(addend, |carry, byte| {
        let sum = u32::from(*byte) * factor + carry;
        *byte = sum as u8;
        sum >> 8
    })
}

#[derive(Clone, Debug)]
pub struct Table {
    pub cells: Cells,
    /// Never empty.
    pub buses: Vec<Bus>,
    /// The column that counts samples from zero in each capture window.
    pub window: Option<usize>,
    /// The column of the clock, where a cycle has several rows, and whether it was low last.
    pub clock: Option<(usize, bool)>,
    pub roles: Roles,
}

impl Table {
    /// Reads the first bus.
    pub fn read(&mut self, line: u64, text: &str, events: &mut Vec<Event>) {
        if let Some((cells, moment)) = self.cycle(line, text, events) {
            let sample = self.sample(&cells);
            self.buses[0].read(&sample, moment, events);
        }
    }

    /// The cells of a line that stands for a clock cycle. `events` gets what concerns every bus.
    pub fn cycle<'a>(
        &mut self,
        line: u64,
        text: &'a str,
        events: &mut Vec<Event>,
    ) -> Option<(Vec<&'a str>, Moment)> {
        let words = self.cells.words(text);
        let cells = match &self.cells {
            Cells::Separated {
                header_line,
                separator,
                header,
            } => {
                let cells = split(text, *separator);
                if line == *header_line || is_radix_row(&cells) || cells.is_empty() {
                    return None;
                }
                if cells == *header {
                    events.push(Event::Interruption);
                    return None;
                }
                (cells.len() == header.len()).then_some(cells)
            }
            other => other.among(text, &words, &mut self.roles),
        };
        let Some(cells) = cells.filter(|cells| !self.is_title(line, text, cells)) else {
            events.push(other_line(line, &tokens(text)));
            return None;
        };
        if self.window.is_some_and(|column| cells[column] == "0") {
            events.push(Event::Interruption);
        }
        // The row where the clock falls has the values that its next rising edge takes.
        if let Some((column, was_low)) = &mut self.clock {
            let is_low = level(cells[*column]) != Some(true);
            if std::mem::replace(was_low, is_low) || !is_low {
                return None;
            }
        }
        // A testbench often logs both directions into one file.
        let is_rx = |word: &Token<'_>| {
            let mut parts = word
                .text
                .as_bytes()
                .split(|byte| matches!(byte, b'_' | b'.' | b'/'));
            word.digits == 0 && parts.any(|part| part.eq_ignore_ascii_case(b"rx"))
        };
        let moment = Moment {
            line,
            time: timestamp(&words),
            stream: usize::from(self.buses.len() == 1 && words.iter().any(is_rx)),
        };
        Some((cells, moment))
    }

    pub fn sample<'a>(&self, cells: &'a [&'a str]) -> Sample<'a> {
        let is_labelled = matches!(self.cells, Cells::Labelled(_));
        Sample { cells, is_labelled }
    }

    /// Whether a line has the right number of cells only by chance.
    fn is_title(&self, line: u64, text: &str, cells: &[&str]) -> bool {
        let mut data = self.buses.iter().map(|bus| bus.segments[0].data[0]);
        match &self.cells {
            Cells::Separated { header_line, .. } => line < *header_line,
            Cells::Labelled(_) => data.all(|field| cells[field.column].is_empty()),
            Cells::Numbers { .. } => {
                data.all(|field| cells[field.column].len() < field.len)
                    && text.contains(|c: char| {
                        c.is_alphabetic() && !c.is_ascii_hexdigit() && !is_unknown(c)
                    })
            }
        }
    }
}
