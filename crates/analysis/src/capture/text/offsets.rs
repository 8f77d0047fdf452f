//! Dumps whose lines begin with an offset or an address: tcpdump, Wireshark, xxd, hexdump, od,
//! debuggers and kernel logs.

use std::time::Duration;

use super::run::Run;
use super::syntax::other_line;
use super::tokens::{Token, split_radix, timestamp, tokens};
use crate::capture::packets::MAX_ROWS_PACKET_LEN;
use crate::capture::packets::{Event, Row};

/// Fewer bytes after a number are prose, such as `Frame 60: 96 bytes`.
const MIN_FIRST_ROW: usize = 4;

#[derive(Clone, Debug)]
pub struct OffsetDump {
    /// The radixes that agree with every offset so far; od's is 8.
    radixes: Vec<u32>,
    /// The offset of the current packet's first line, as printed.
    base: Option<String>,
    len: usize,
    last_row: Row,
    /// A `*` stands for repeats of the last row.
    repeating: bool,
    paused: bool,
    time: Option<Duration>,
}

impl Default for OffsetDump {
    fn default() -> Self {
        Self {
            radixes: vec![16, 8, 10],
            base: None,
            len: 0,
            last_row: Row::default(),
            repeating: false,
            paused: false,
            time: None,
        }
    }
}

/// A number that may be the line's offset, and the data behind it.
struct Candidate<'a> {
    offset: &'a str,
    run: Run,
}

impl Candidate<'_> {
    fn is_zero(&self) -> bool {
        is_zero(self.offset)
    }
}

fn is_zero(offset: &str) -> bool {
    offset.bytes().all(|digit| digit == b'0')
}

/// Timestamps and other prefixes hold numbers too, so a line may have several.
fn candidates<'a>(text: &str, tokens: &[Token<'a>]) -> Vec<Candidate<'a>> {
    let mut found = Vec::new();
    for (index, token) in tokens.iter().enumerate().take(16) {
        let is_data_word =
            |next: &Token<'_>| next.digits == token.digits && next.at - token.end() < 2;
        let may_be_offset = token.is_label
            || (token.digits >= 3 && !tokens.get(index + 1).is_some_and(is_data_word));
        if !(1..=16).contains(&token.digits) || !may_be_offset {
            continue;
        }
        // gdb puts `<symbol+8>:` between the address and the data.
        let has_symbol = text[token.end()..].starts_with(" <");
        let run = undo_octal(Run::at(
            text,
            tokens,
            index + 1 + usize::from(has_symbol),
            None,
        ));
        let stands_alone = run.bytes.is_empty() && index + 1 == tokens.len();
        let rest = tokens[..run.tokens.end.min(tokens.len())]
            .last()
            .map_or("", |last| &text[last.end()..]);
        let is_prose = !run.has_ascii && rest.trim().len() > run.bytes.len() + 2;
        let is_row = run.bytes.len() >= MIN_FIRST_ROW;
        if stands_alone || is_row || (!run.bytes.is_empty() && !is_prose) {
            found.push(Candidate {
                offset: split_radix(token.text).0,
                run,
            });
        }
        if is_row {
            break;
        }
    }
    found
}

/// Without options, od prints 16-bit words as six octal digits.
fn undo_octal(run: Run) -> Run {
    if run.group != 3 {
        return run;
    }
    let word = |digits: &[u8]| {
        u16::from_str_radix(&hex::encode(digits), 8)
            .ok()
            .map(u16::to_be_bytes)
    };
    match run.bytes.chunks(3).map(word).collect::<Option<Vec<_>>>() {
        Some(words) => Run {
            bytes: words.concat().into(),
            group: 2,
            ..run
        },
        None => run,
    }
}

impl OffsetDump {
    pub fn read(&mut self, line: u64, text: &str, events: &mut Vec<Event>) {
        let tokens = tokens(text);
        if text.trim() == "*" && self.base.is_some() {
            self.repeating = true;
            return;
        }
        let mut candidates = candidates(text, &tokens);
        candidates.retain(|candidate| !candidate.run.bytes.is_empty() || tokens.len() == 1);
        if candidates
            .last()
            .is_some_and(|candidate| candidate.run.is_broken(&tokens))
        {
            events.push(Event::unused(line, "a word in it is not hex"));
        } else if let Some(next) = candidates.iter().find(|candidate| self.follows(candidate)) {
            self.go_on(line, next, events);
        } else if let Some(row) = candidates
            .last()
            .filter(|last| last.run.bytes.len() >= MIN_FIRST_ROW)
        {
            self.time = timestamp(&tokens[..row.run.tokens.start]).or(self.time);
            self.jump(line, row, events);
        } else {
            self.time = timestamp(&tokens).or(self.time);
            self.paused = true;
            let is_row =
                self.base.is_some() && candidates.iter().any(|candidate| candidate.run.has_ascii);
            events.push(if is_row {
                Event::unused(line, "its offset does not follow")
            } else {
                other_line(line, &tokens)
            });
        }
    }

    /// How far an offset is into the current packet.
    fn distance(&self, offset: &str, radix: u32) -> Option<usize> {
        let value = |digits: &str| u64::from_str_radix(digits, radix).ok();
        let distance = value(offset)?.checked_sub(value(self.base.as_ref()?)?)?;
        usize::try_from(distance)
            .ok()
            .filter(|&distance| distance <= MAX_ROWS_PACKET_LEN)
    }

    fn follows_in(&self, next: &Candidate<'_>, radix: u32) -> bool {
        self.distance(next.offset, radix).is_some_and(|distance| {
            // The offset that closes a dump of words tells how much of the last one is data.
            let slack = if next.run.bytes.is_empty() {
                self.last_row.group.saturating_sub(1)
            } else {
                0
            };
            (distance..=distance + slack).contains(&self.len)
                || (self.repeating && distance > self.len)
        })
    }

    fn follows(&self, next: &Candidate<'_>) -> bool {
        self.radixes
            .iter()
            .any(|&radix| self.follows_in(next, radix))
    }

    fn go_on(&mut self, line: u64, next: &Candidate<'_>, events: &mut Vec<Event>) {
        if self.radixes.len() > 1 {
            let radixes = self.radixes.iter().copied();
            self.radixes = radixes
                .filter(|&radix| self.follows_in(next, radix))
                .collect();
        }
        let distance = self
            .distance(next.offset, self.radixes[0])
            .unwrap_or(self.len);
        while self.len < distance {
            self.len += self.last_row.bytes.len();
            events.push(Event::Row(Row {
                first: false,
                ..self.last_row.clone()
            }));
        }
        if self.len > distance {
            events.push(Event::Trim(self.len - distance));
            self.len = distance;
        }
        self.repeating = false;
        if !next.run.bytes.is_empty() {
            self.push(line, &next.run, false, events);
        }
    }

    /// An offset that does not follow begins a packet, or shows that lines are missing.
    fn jump(&mut self, line: u64, row: &Candidate<'_>, events: &mut Vec<Event>) {
        let begins = self.base.as_deref().is_none_or(|base| {
            row.is_zero() || row.offset == base || (self.paused && !is_zero(base))
        });
        let ahead = self
            .distance(row.offset, self.radixes[0])
            .filter(|&distance| distance > self.len);
        if begins {
            (self.base, self.len) = (Some(row.offset.to_owned()), 0);
        } else if let Some(distance) = ahead {
            let why = format!(
                "the offsets skip {} bytes before this line",
                distance - self.len
            );
            events.push(Event::Loss { line, why });
            self.len = distance;
        } else {
            return events.push(Event::unused(
                line,
                format_args!("its offset {} does not follow", row.offset),
            ));
        }
        self.push(line, &row.run, begins, events);
    }

    fn push(&mut self, line: u64, run: &Run, first: bool, events: &mut Vec<Event>) {
        let time = if first { self.time.take() } else { None };
        self.last_row = Row {
            line,
            time,
            bytes: run.bytes[..].into(),
            group: run.group,
            first,
            ..Row::default()
        };
        self.len += run.bytes.len();
        (self.paused, self.repeating) = (false, false);
        events.push(Event::Row(self.last_row.clone()));
    }
}
