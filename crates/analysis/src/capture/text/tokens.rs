//! The words of a line, and what they look like.

use std::ops::Range;
use std::time::Duration;

/// A line with this many hex digits in a row is data to whoever printed it.
pub const DATA_DIGITS: usize = 16;
/// Ethernet, IPv4 and UDP headers take this many characters of base64.
const BASE64_LEN: usize = 56;

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub text: &'a str,
    pub at: usize,
    /// How many hex digits it has; zero unless it is a hex number.
    pub digits: usize,
    /// A colon follows it, or it stands in brackets: an offset, an index or a length, not data.
    pub is_label: bool,
}

impl<'a> Token<'a> {
    #[inline]
    fn new(text: &'a str, at: usize, is_label: bool) -> Self {
        let (number, radix) = split_radix(text);
        let is_hex = radix.is_none_or(|radix| radix == 16)
            && !number.starts_with('_')
            && number
                .bytes()
                .all(|byte| byte.is_ascii_hexdigit() || byte == b'_');
        let digits = if is_hex {
            number.bytes().filter(|&byte| byte != b'_').count()
        } else {
            0
        };
        Self {
            text,
            at,
            digits,
            is_label,
        }
    }

    pub fn end(&self) -> usize {
        self.at + self.text.len()
    }

    pub fn is_data(&self) -> bool {
        self.digits > 0 && !self.is_label
    }

    /// A number of a simulator, which may have unknown digits.
    pub fn is_value(&self) -> bool {
        let is_digit = |c: char| c.is_ascii_hexdigit() || c == '_' || is_unknown(c);
        let number = || Some(split_radix(self.text).0).filter(|number| !number.is_empty());
        self.digits > 0 || number().is_some_and(|number| number.chars().all(is_digit))
    }

    /// Whether it is hex, if the letters that look like digits are taken for them.
    pub fn is_retyped_hex(&self) -> bool {
        self.text
            .chars()
            .all(|c| c.is_ascii_hexdigit() || "OolI".contains(c))
    }

    /// Whether it is hex but for a slip.
    pub fn is_nearly_hex(&self) -> bool {
        let number = split_radix(self.text).0;
        number.bytes().filter(u8::is_ascii_hexdigit).count() * 8 >= number.len() * 7
            && clock(number).is_none()
    }
}

/// The value of a hex digit.
#[inline]
pub fn hex_value(digit: u8) -> u8 {
    (digit & 0xf) + 9 * (digit >> 6)
}

pub fn is_unknown(digit: char) -> bool {
    matches!(digit, 'x' | 'X' | 'z' | 'Z' | 'U')
}

/// The digits of a C, Verilog or assembler number, and the radix that it states.
#[inline]
pub fn split_radix(text: &str) -> (&str, Option<u32>) {
    match text.as_bytes() {
        [b'0' | b'\\', b'x' | b'X', _, ..] if !text[2..].starts_with(is_unknown) => {
            return (&text[2..], Some(16));
        }
        [high, low, b'h' | b'H'] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
            return (&text[..2], Some(16));
        }
        _ => {}
    }
    let size_len = text.bytes().take_while(u8::is_ascii_digit).count();
    let Some(rest) = text[size_len..].strip_prefix('\'') else {
        return (text, None);
    };
    let radix = match rest.as_bytes().first().map(u8::to_ascii_lowercase) {
        Some(b'h') => 16,
        Some(b'd') => 10,
        Some(b'b') => 2,
        _ => return (text, None),
    };
    (&rest[1..], Some(radix))
}

/// What a byte is to the words of a line. A hex digit is none of these.
mod kind {
    pub const SEPARATOR: u8 = 1;
    /// It begins a word.
    pub const BACKSLASH: u8 = 2;
    /// A word that has one may be trimmed or split.
    pub const SIGN: u8 = 4;
    pub const OTHER: u8 = 8;

    pub static OF: [u8; 256] = {
        let (mut kinds, mut byte) = ([0; 256], 0);
        while byte < kinds.len() {
            kinds[byte] = match byte as u8 {
                b' ' | b'\t' | b',' | b';' | b'"' | b'|' | b'=' | b'#' => SEPARATOR,
                b'(' | b')' | b'[' | b']' | b'{' | b'}' | b'<' | b'>' => SEPARATOR,
                b'\\' => BACKSLASH,
                b'\'' | b':' | b'-' => SIGN,
                byte if byte.is_ascii_hexdigit() => 0,
                _ => OTHER,
            };
            byte += 1;
        }
        kinds
    };
}

pub fn tokens(line: &str) -> Vec<Token<'_>> {
    first_tokens(line, usize::MAX)
}

/// At least `count` of them, if the line has so many.
pub fn first_tokens(line: &str, count: usize) -> Vec<Token<'_>> {
    let (bytes, mut at) = (line.as_bytes(), 0);
    let kind_at =
        |at: usize| (bytes.get(at)).map_or(kind::SEPARATOR, |&byte| kind::OF[usize::from(byte)]);
    // Enough for a row of 16 bytes, with its offset and its characters.
    let mut found = Vec::with_capacity(24);
    while at < bytes.len() && found.len() < count {
        let (mut kinds, mut end) = (kind_at(at), at + 1);
        if kinds == kind::SEPARATOR {
            at += 1;
            continue;
        }
        while kind_at(end) & (kind::SEPARATOR | kind::BACKSLASH) == 0 {
            (kinds, end) = (kinds | kind_at(end), end + 1);
        }
        let word = &line[at..end];
        let is_label = is_bracketed(line, at..end)
            || follows_length_word(&found)
            || bytes[end..].starts_with(b" :");
        if kinds & (kind::SIGN | kind::BACKSLASH) == 0 && (kinds == 0 || word.len() > 1) {
            let is_label = is_label && word.len() <= DATA_DIGITS;
            found.push(match kinds {
                0 => Token {
                    text: word,
                    at,
                    digits: word.len(),
                    is_label,
                },
                _ => Token::new(word, at, is_label),
            });
            at = end;
            continue;
        }
        let is_verilog = split_radix(word).1.is_some() && !word.ends_with('\'');
        let word = if is_verilog {
            word
        } else {
            word.trim_start_matches('\'')
        };
        let word_at = end - word.len();
        let word = word.trim_end_matches('\'');
        let is_vhdl_prefix = word.eq_ignore_ascii_case("x") && line[end..].starts_with('"');
        if !matches!(word, "" | "-" | ":" | "\\") && !is_vhdl_prefix {
            split_word(line, word_at..word_at + word.len(), is_label, &mut found);
        }
        at = end;
    }
    found
}

#[inline]
fn is_bracketed(line: &str, word: Range<usize>) -> bool {
    matches!(line.as_bytes().get(word.end), Some(b']' | b')'))
        && word.len() <= 12
        && line[..word.start].trim_end().ends_with(['[', '('])
}

#[inline]
fn follows_length_word(before: &[Token<'_>]) -> bool {
    before.last().is_some_and(|last| {
        last.digits == 0
            && (["len", "length", "size"].iter()).any(|word| last.text.eq_ignore_ascii_case(word))
    })
}

/// Splits `TX:02:18:00`, `0010:4500` and `07-08`, and leaves times and MAC addresses whole.
fn split_word<'a>(line: &'a str, word: Range<usize>, is_label: bool, found: &mut Vec<Token<'a>>) {
    let (mut text, mut at) = (&line[word.clone()], word.start);
    let is_pair = |part: &str| part.len() == 2 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    // Bounded, since each round looks at the whole word.
    for _ in 0..4 {
        if !text.contains([':', '-']) {
            break;
        }
        let chain = text.trim_end_matches([':', '-']);
        let count = chain.split([':', '-']).count();
        if count > 1 && chain.split([':', '-']).all(is_pair) {
            if matches!(count, 3 | 6) && line.trim() != text {
                break;
            }
            found.extend(
                (0..count).map(|index| Token::new(&chain[3 * index..][..2], at + 3 * index, false)),
            );
            return;
        }
        let Some((label, rest)) = text.split_once(':').filter(|_| clock(text).is_none()) else {
            break;
        };
        found.push(Token::new(label, at, true));
        (text, at) = (rest, at + label.len() + 1);
    }
    if !text.is_empty() {
        // A long word is data, whatever stands around it.
        found.push(Token::new(text, at, is_label && text.len() <= DATA_DIGITS));
    }
}

/// `12:34:56.789`, `12:34:56` or `1700000000.123456`.
fn clock(word: &str) -> Option<Duration> {
    word.bytes().find(|byte| matches!(byte, b':' | b'.'))?;
    let word = word.trim_end_matches(':');
    let (whole, fraction) = word.split_once('.').unwrap_or((word, ""));
    let is_decimal = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let parts = whole.split(':').count();
    if !(parts == 3 || (parts == 1 && fraction.len() >= 3)) || !is_decimal(fraction) {
        return None;
    }
    let seconds = whole.split(':').try_fold(0u64, |sum, part| {
        sum.checked_mul(60)?.checked_add(part.parse().ok()?)
    })?;
    Some(Duration::new(
        seconds,
        format!("{fraction:0<9.9}").parse().ok()?,
    ))
}

/// So many words may come before a line's timestamp, itself included.
pub const TIMESTAMP_REACH: usize = 4;

/// The timestamp near the beginning of a line.
pub fn timestamp(tokens: &[Token<'_>]) -> Option<Duration> {
    tokens
        .iter()
        .take(TIMESTAMP_REACH)
        .filter(|token| token.digits == 0)
        .find_map(|token| clock(token.text))
}

/// Whether a line that is not used deserves a note.
pub fn looks_like_data(tokens: &[Token<'_>]) -> bool {
    let digits = |run: &[Token<'_>]| run.iter().map(|token| token.text.len()).sum::<usize>();
    let has_digit = |token: &Token<'_>| token.text.bytes().any(|byte| byte.is_ascii_digit());
    let is_base64 = |token: &Token<'_>| {
        let count = |test: fn(&u8) -> bool| token.text.bytes().filter(test).count();
        let (len, signs) = (token.text.len(), count(|byte| b"+/".contains(byte)));
        len >= BASE64_LEN
            && signs * 6 < len
            && count(u8::is_ascii_alphanumeric) + signs == len
            && count(u8::is_ascii_uppercase) * 4 > len
    };
    let mut misspelt = tokens.split(|token| !token.is_retyped_hex());
    if tokens.iter().any(is_base64)
        || misspelt.any(|run| digits(run) >= DATA_DIGITS && run.iter().any(has_digit))
    {
        return !is_ruler(tokens);
    }
    !is_ruler(tokens)
        && tokens.split(|token| !token.is_nearly_hex()).any(|run| {
            let enough = if run.len() == tokens.len() {
                4
            } else {
                DATA_DIGITS
            };
            digits(run) >= enough && run.iter().any(has_digit)
        })
}

/// The column numbers that some tools print above a dump.
pub fn is_ruler(tokens: &[Token<'_>]) -> bool {
    let numbers = || tokens.iter().filter(|token| token.digits > 0);
    numbers().count() >= 8
        && numbers()
            .zip(0..)
            .all(|(token, index)| u32::from_str_radix(token.text, 16) == Ok(index))
}
