//! From bytes to lines, whatever editor or terminal saved them.

use std::io::Read;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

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
    #[inline]
    pub fn commented(&self) -> Option<&str> {
        let text = self.text.trim_start();
        ["#", "//", "-- "]
            .iter()
            .find_map(|sign| text.strip_prefix(sign))
    }
}

/// UTF-8, or what a byte order mark says.
pub fn as_utf8<R: Read>(input: R) -> DecodeReaderBytes<R, Vec<u8>> {
    DecodeReaderBytesBuilder::new().strip_bom(true).build(input)
}

/// A text file's content with `\n` line ends.
pub fn decode_text(bytes: &[u8]) -> String {
    let mut text = Vec::new();
    as_utf8(bytes)
        .read_to_end(&mut text)
        .expect("a slice can be read");
    let text = String::from_utf8_lossy(&text);
    let text = text.trim_end_matches('\x1a');
    text.replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}

#[derive(Debug)]
pub struct Lines {
    count: u64,
}

impl Lines {
    pub fn open(source: &mut Source<'_>) -> Result<Self, Error> {
        let first = hex::encode(source.peek(8)?);
        source.decode(as_utf8);
        // A serial console leaves a few control characters; a binary file is full of them.
        let head = source.peek(SNIFF_LEN)?;
        let controls = head
            .iter()
            .filter(|byte| matches!(byte, 0..7 | 14..26 | 28..32));
        if controls.count() * 16 > head.len() {
            return Err(Place::Byte(0).error(format!(
                "the input is not pcap, pcapng, a waveform or text (it begins with {first}); if it is a raw frame, pipe it through `xxd`; if it is text, save it as UTF-8"
            )));
        }
        Ok(Self { count: 0 })
    }

    pub fn next(&mut self, source: &mut Source<'_>) -> Result<Option<Line>, Error> {
        let number = self.count + 1;
        let mut window = 256;
        let len = loop {
            let bytes = source.peek(window)?;
            match memchr::memchr2(b'\r', b'\n', bytes) {
                Some(len) => break len,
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
        let text = clean(source.take(len));
        let end_len = match source.peek(3)? {
            b"\r\r\n" => 3,
            b"\n\r\n" => 1,
            [b'\r', b'\n', ..] | [b'\n', b'\r', ..] => 2,
            _ => 1,
        };
        source.take(end_len);
        self.count = number;
        Ok(Some(Line { number, text }))
    }
}

/// Drops colour codes and invisible characters, and makes odd spaces and digits plain.
fn clean(bytes: &[u8]) -> String {
    // With no early exit, this takes many bytes at a time.
    let is_plain = |all, byte: &u8| all & ((*byte == b'\t') | (b' '..=b'~').contains(byte));
    if bytes.iter().fold(true, is_plain)
        && let Ok(text) = str::from_utf8(bytes)
    {
        return text.to_owned();
    }
    let text = String::from_utf8_lossy(bytes);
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
