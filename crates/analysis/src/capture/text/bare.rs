//! Hex without offsets: hex streams, C arrays, `xxd -p` and what firmware prints on a UART.

use std::time::Duration;

use super::run::Run;
use super::syntax::{commonest, other_line};
use super::tokens::{Token, is_ruler, timestamp, tokens};
use crate::capture::packets::{Event, Row};

/// A run this long is data whatever words stand beside it.
const SURE_LEN: usize = 14;
/// Ethernet, IPv4 and UDP headers: a line this long can be a packet of its own.
const WHOLE_PACKET_LEN: usize = 42;
/// A prefix may have so many numbers as wide as the data's words, such as those of a date.
const MAX_STRAY_WORDS: usize = 7;
const MAX_LABELS: usize = 8;

#[derive(Clone, Debug)]
pub struct BareHex {
    /// Bytes in the usual word, and in the usual row.
    group: usize,
    row_len: usize,
    /// Words are printed without their leading zeros.
    unpadded: bool,
    /// The words that stood beside recent full rows, such as `TX`. A short row is data only if it
    /// has the same, which tells it from `packet 12`.
    labels: Vec<String>,
    last_len: usize,
    time: Option<Duration>,
}

impl BareHex {
    /// The ways to read these lines.
    pub fn candidates(lines: &[&str]) -> Vec<Self> {
        let measure = |padded_to| -> Vec<(usize, usize)> {
            let measure = |line: &&str| {
                let line = without_comments(line);
                let run = Run::longest(line, &tokens(line), padded_to);
                (run.group, run.bytes.len())
            };
            lines
                .iter()
                .map(measure)
                .filter(|&(_, len)| len > 0)
                .collect()
        };
        let padded = measure(None);
        let Some(group) = commonest(padded.iter().copied()) else {
            return Vec::new();
        };
        let style = |runs: &[(usize, usize)], unpadded| Self {
            group,
            row_len: commonest(runs.iter().map(|&(_, len)| (len, len))).unwrap_or(0),
            unpadded,
            labels: Vec::new(),
            last_len: 0,
            time: None,
        };
        let mut styles = vec![style(&padded, false)];
        if group <= 64 {
            let unpadded = measure(Some(2 * group));
            styles.extend((unpadded != padded).then(|| style(&unpadded, true)));
        }
        styles
    }

    pub fn read(&mut self, line: u64, text: &str, events: &mut Vec<Event>) {
        let text = without_comments(text);
        let tokens = tokens(text);
        let run = Run::longest(text, &tokens, self.unpadded.then_some(2 * self.group));
        self.time = timestamp(
            &tokens[..if run.has_ascii {
                run.tokens.start
            } else {
                tokens.len()
            }],
        )
        .or(self.time);
        if !self.is_data(&run, &tokens) {
            events.push(other_line(line, &tokens));
        } else if run.is_broken(&tokens) || self.lost_a_word(&run, &tokens) {
            events.push(Event::unused(
                line,
                "a word in it is not hex, or has an odd number of digits",
            ));
        } else {
            self.push(line, run, events);
        }
    }

    fn is_data(&mut self, run: &Run, tokens: &[Token<'_>]) -> bool {
        let len = run.bytes.len();
        if len == 0 || (self.last_len == 0 && is_ruler(tokens)) {
            return false;
        }
        let label = label(run, tokens);
        let in_style = run.group == self.group || (run.tokens.len() == 1 && run.group < self.group);
        if in_style && (label.is_empty() || self.labels.contains(&label)) {
            return true;
        }
        let is_full = len >= SURE_LEN || (in_style && len >= self.row_len.max(4));
        if is_full {
            self.labels.insert(0, label);
            self.labels.truncate(MAX_LABELS);
        }
        is_full
            || (in_style
                && self.row_len < 4
                && run.tokens.end == tokens.len()
                && len == self.row_len)
    }

    /// Whether a word beside the run is data that could not be read.
    fn lost_a_word(&self, run: &Run, tokens: &[Token<'_>]) -> bool {
        let is_lost = |token: &Token<'_>| token.text.len() > 16 && token.is_nearly_hex();
        let first_is_lost = run.bytes.len() + run.group == self.row_len
            && tokens[..run.tokens.start].last().is_some_and(|token| {
                !token.is_label
                    && token.text.len() == 2 * run.group
                    && token.text.contains(|c: char| c.is_ascii_digit())
            });
        let after = if run.has_ascii {
            &[]
        } else {
            &tokens[run.tokens.end..]
        };
        let beside = || tokens[..run.tokens.start].iter().chain(after);
        let is_alike =
            |token: &&Token<'_>| token.text.len() == 2 * run.group && token.is_retyped_hex();
        first_is_lost
            || beside().any(is_lost)
            || beside().filter(is_alike).count() > MAX_STRAY_WORDS
    }

    fn push(&mut self, line: u64, run: Run, events: &mut Vec<Event>) {
        let len = run.bytes.len();
        let stands_alone = len >= WHOLE_PACKET_LEN && !len.is_power_of_two();
        if stands_alone || len > self.last_len {
            events.push(Event::Pause);
        }
        events.push(Event::Row(Row {
            line,
            time: self.time.take(),
            group: run.group,
            may_be_padded: !stands_alone && len == self.row_len,
            bytes: run.bytes,
            ..Row::default()
        }));
        self.last_len = len;
    }
}

/// The letters of the words beside a run, without the numbers that change from line to line.
fn label(run: &Run, tokens: &[Token<'_>]) -> String {
    let after = if run.has_ascii {
        &[]
    } else {
        &tokens[run.tokens.end..]
    };
    let words = tokens[..run.tokens.start]
        .iter()
        .chain(after)
        .filter(|token| token.digits == 0);
    words
        .flat_map(|token| token.text.chars())
        .filter(|c| c.is_alphabetic())
        .collect()
}

/// Wireshark's C arrays have the ASCII column in a comment.
fn without_comments(text: &str) -> &str {
    if !text.contains('/') {
        return text;
    }
    let is_code = |before: &str| !before.ends_with(|c: char| c.is_ascii_graphic() && c != ',');
    let mut text = text;
    if let Some((_, rest)) = text
        .trim_start()
        .strip_prefix("/*")
        .and_then(|rest| rest.split_once("*/"))
    {
        text = rest;
    }
    let comment = ["/* ", "// "]
        .iter()
        .filter_map(|sign| text.find(sign))
        .min();
    comment
        .map(|at| &text[..at])
        .filter(|before| is_code(before))
        .unwrap_or(text)
}
