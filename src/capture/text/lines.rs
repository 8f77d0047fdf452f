//! From bytes to lines, whatever editor or terminal saved them.

use crate::capture::source::Source;
use crate::capture::{Error, Place};

/// In bytes: room for the longest packet with a prefix and a comma on every byte.
pub const MAX_LINE_LEN: usize = 2 << 20;
const SNIFF_LEN: usize = 4096;

#[derive(Clone, Debug)]
pub struct Line {
    pub number: u64,
    pub text: String,
}

impl Line {
    /// The text behind a comment sign, if the line begins with one.
    pub fn commented(&self) -> Option<&str> {
        let text = self.text.trim_start();
        ["#", "//", "-- "]
            .iter()
            .find_map(|sign| text.strip_prefix(sign))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Encoding {
    /// Bytes in a code unit: 1, 2 or 4.
    unit: usize,
    big_endian: bool,
}

impl Encoding {
    const fn new(unit: usize, big_endian: bool) -> Self {
        Self { unit, big_endian }
    }

    /// Wide text begins with a byte order mark or, being nearly all ASCII, is mostly zeros.
    fn of(head: &[u8]) -> Self {
        [
            Self::new(4, false),
            Self::new(4, true),
            Self::new(2, false),
            Self::new(2, true),
        ]
        .into_iter()
        .find(|encoding| {
            let ascii = encoding
                .units(head)
                .filter(|unit| (1..0x80).contains(unit))
                .count();
            encoding.units(head).next() == Some(0xfeff)
                || ascii * encoding.unit * 4 > head.len() * 3
        })
        .unwrap_or(Self::new(1, false))
    }

    fn units(self, bytes: &[u8]) -> impl Iterator<Item = u32> {
        let append = |unit: u32, &byte: &u8| unit << 8 | u32::from(byte);
        bytes.chunks_exact(self.unit).map(move |unit| {
            if self.big_endian {
                unit.iter().fold(0, append)
            } else {
                unit.iter().rev().fold(0, append)
            }
        })
    }

    /// Bytes that are not UTF-8 are taken as Latin-1, which is near enough to what Windows saves.
    fn decode(self, bytes: &[u8]) -> String {
        const UNKNOWN: char = char::REPLACEMENT_CHARACTER;
        match self.unit {
            1 => str::from_utf8(bytes).map_or_else(
                |_| bytes.iter().copied().map(char::from).collect(),
                str::to_owned,
            ),
            2 => char::decode_utf16(self.units(bytes).map(|unit| unit as u16))
                .map(|c| c.unwrap_or(UNKNOWN))
                .collect(),
            _ => self
                .units(bytes)
                .map(|unit| char::from_u32(unit).unwrap_or(UNKNOWN))
                .collect(),
        }
    }

    /// A serial console leaves a few control characters; a binary file is full of them.
    fn is_text(self, head: &[u8]) -> bool {
        let controls = self
            .units(head)
            .filter(|unit| matches!(unit, 0..7 | 14..26 | 28..32))
            .count();
        controls * self.unit * 16 <= head.len()
    }
}

/// A text file's content with `\n` line ends and no byte order mark, from UTF-8, UTF-16, UTF-32
/// or Latin-1.
pub fn decode_text(bytes: &[u8]) -> String {
    let text = Encoding::of(&bytes[..bytes.len().min(SNIFF_LEN)]).decode(bytes);
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
    text.replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

#[derive(Debug)]
pub struct Lines {
    encoding: Encoding,
    count: u64,
}

impl Lines {
    pub fn open(source: &mut Source<'_>) -> Result<Self, Error> {
        let head = source.peek(SNIFF_LEN)?;
        let encoding = Encoding::of(head);
        if !encoding.is_text(head) {
            let first = hex::encode(&head[..head.len().min(8)]);
            return Err(Place::Byte(0).error(format!(
                "the input is not pcap, pcapng or text (it begins with {first}); if it is a raw frame, pipe it through `xxd`"
            )));
        }
        Ok(Self { encoding, count: 0 })
    }

    pub fn next(&mut self, source: &mut Source<'_>) -> Result<Option<Line>, Error> {
        const CR: u32 = 13;
        const LF: u32 = 10;
        let (encoding, number) = (self.encoding, self.count + 1);
        let mut window = 256;
        let len = loop {
            let bytes = source.peek(window)?;
            match encoding
                .units(bytes)
                .position(|unit| unit == CR || unit == LF)
            {
                Some(units) => break units * encoding.unit,
                None if bytes.is_empty() => return Ok(None),
                None if bytes.len() < window => break bytes.len(),
                None if window < MAX_LINE_LEN => window *= 2,
                None => {
                    let cause =
                        format!("the line is longer than the limit of {MAX_LINE_LEN} bytes");
                    return Err(Place::Line(number).error(cause));
                }
            }
        };
        let text = clean(encoding.decode(source.take(len)));
        let mut end = encoding.units(source.peek(3 * encoding.unit)?);
        let end_len = match [end.next(), end.next(), end.next()] {
            [Some(CR), Some(CR), Some(LF)] => 3,
            [Some(CR), Some(LF), _] => 2,
            [Some(LF), Some(CR), next] if next != Some(LF) => 2,
            _ => 1,
        };
        drop(end);
        source.take(end_len * encoding.unit);
        self.count = number;
        Ok(Some(Line { number, text }))
    }
}

/// Drops colour codes and invisible characters, and makes odd spaces and digits plain.
fn clean(text: String) -> String {
    if text
        .bytes()
        .all(|byte| byte == b'\t' || (b' '..=b'~').contains(&byte))
    {
        return text;
    }
    let plain = |c: char| match c {
        '\t' => Some(c),
        '\u{feff}' | '\u{200b}'..='\u{200f}' => None,
        '\u{ff01}'..='\u{ff5e}' => char::from_u32(u32::from(c) - 0xfee0),
        '\u{201c}' | '\u{201d}' => Some('"'),
        _ if c.is_whitespace() => Some(' '),
        _ => Some(c).filter(|c| !c.is_control()),
    };
    anstream::adapter::strip_str(&text)
        .flat_map(str::chars)
        .filter_map(plain)
        .collect()
}
