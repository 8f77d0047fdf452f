//! Bytes in decimal: a list as Python, NumPy, Rust, Go, Java or MATLAB prints it, or a row of CSV.

use super::syntax::other_line;
use super::tokens::{TIMESTAMP_REACH, first_tokens, timestamp, tokens};
use crate::capture::packets::{Event, Row};

/// So many numbers are data whatever words stand beside them.
const SURE_LEN: usize = 8;
const OPENING: [char; 3] = ['[', '{', '('];
const CLOSING: [char; 3] = [']', '}', ')'];

/// Java's bytes are signed, and NumPy's may be floats.
fn byte(word: &str) -> Option<u8> {
    let value = match word.bytes().any(|byte| byte == b'.') {
        true => word.parse::<f64>().ok().filter(|it| it.fract() == 0.0)? as i16,
        false => word.parse().ok()?,
    };
    (-128..=255).contains(&value).then_some(value as u8)
}

/// A byte, or one with a slip in it; not a time.
fn is_number(word: &str) -> bool {
    const MISSING: [&str; 7] = ["nan", "inf", "infinity", "na", "n/a", "none", "null"];
    byte(word).is_some()
        || MISSING.iter().any(|it| word.eq_ignore_ascii_case(it))
        || (word.starts_with('#') && word.ends_with(['!', '?', 'A']))
        || (word.contains(|c: char| c.is_ascii_digit())
            && !word.contains([':', '.'])
            && word.chars().filter(char::is_ascii_alphabetic).count() <= 1)
}

/// The numbers of each list on the line. A list lies between brackets, or behind a label.
fn lists(text: &str) -> Vec<Vec<&str>> {
    let (mut lists, mut is_open) = (Vec::new(), false);
    for part in text.split_inclusive(|c| OPENING.contains(&c) || CLOSING.contains(&c)) {
        let is_enclosed = is_open && part.ends_with(CLOSING);
        let is_prefix = part.ends_with(OPENING);
        is_open = is_prefix;
        let part = part.trim_end_matches(OPENING).trim_end_matches(CLOSING);
        let words = part.split([' ', '\t', ',', ';', '"', '\'']);
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        // od pads its offsets with zeros.
        let is_offset =
            |word: &str| word.len() > 3 && word.starts_with('0') && word.parse::<u64>().is_ok();
        let words = &words[usize::from(words.first().is_some_and(|word| is_offset(word)))..];
        let label = words.iter().rposition(|word| word.ends_with([':', '=']));
        let behind = &words[label.map_or(0, |at| at + 1)..];
        let first = behind.iter().position(|word| is_number(word));
        let last = behind.iter().rposition(|word| is_number(word));
        let Some((first, last)) = first.zip(last) else {
            continue;
        };
        let numbers = &behind[first..=last];
        // A short one is the rest of a wrapped list, unless it is an index or a length.
        let is_rest = numbers.len() == words.len() && !is_enclosed && !is_prefix;
        if is_rest
            || numbers
                .iter()
                .filter(|word| is_number(word))
                .nth(SURE_LEN - 1)
                .is_some()
        {
            lists.push(numbers.to_vec());
        }
    }
    lists
}

/// Whether nearly all numbers on these lines are bytes in decimal.
pub fn fits(lines: &[&str]) -> bool {
    let numbers = lines
        .iter()
        .take(4096)
        .flat_map(|line| lists(line))
        .flatten();
    let (bytes, others): (Vec<_>, Vec<_>) = numbers.partition(|word| byte(word).is_some());
    // Hex whose digits all happen to be decimal has no number above 99.
    bytes.len() > 16 * others.len() && bytes.iter().any(|word| word.len() >= 3)
}

pub fn read(line: u64, text: &str, events: &mut Vec<Event>) {
    let (lists, first) = (lists(text), first_tokens(text, TIMESTAMP_REACH));
    if text.trim() == "*" {
        return events.push(Event::unused(
            line,
            "`*` stands for lines that were left out; give od -v",
        ));
    }
    if lists.is_empty() && !(first.len() == 1 && text.starts_with('0')) {
        return events.push(other_line(line, &tokens(text)));
    }
    if text.contains(OPENING) {
        events.push(Event::Pause);
    }
    let cells = text.trim_end_matches([',', ';', ' ']).split([',', ';']);
    if cells.skip(1).any(|cell| cell.trim().is_empty()) {
        return events.push(Event::unused(line, "a number in it is missing"));
    }
    for list in lists {
        let bytes = list.iter().map(|word| byte(word).ok_or(word));
        events.push(match bytes.collect() {
            Ok(bytes) => Event::Row(Row {
                line,
                time: timestamp(&first),
                bytes,
                group: 1,
                ..Row::default()
            }),
            Err(word) => Event::unused(line, format_args!("`{word:.40}` is not a byte in decimal")),
        });
    }
    // NumPy leaves out the middle of a long array.
    if text.contains("...") {
        events.push(Event::unused(
            line,
            "`...` stands for bytes that were not printed",
        ));
    }
}
