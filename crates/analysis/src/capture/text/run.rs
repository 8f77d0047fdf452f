//! The runs of hex among the words of a line.

use std::ops::Range;

use smallvec::SmallVec;

use super::tokens::{DATA_DIGITS, Token, hex_value, split_radix};
use crate::capture::packets::PerByte;

/// No dump has an ASCII column on longer rows.
const MAX_ASCII_COLUMN: usize = 64;

/// Neighbouring hex words of one width, and their bytes as printed.
#[derive(Debug, Default)]
pub struct Run {
    pub tokens: Range<usize>,
    pub bytes: PerByte<u8>,
    /// Bytes in each word but the last.
    pub group: usize,
    /// The rest of the line shows the same bytes as characters.
    pub has_ascii: bool,
}

impl Run {
    /// The run that begins at `first`. With `padded_to`, shorter words have lost leading zeros.
    pub fn at(line: &str, tokens: &[Token<'_>], first: usize, padded_to: Option<usize>) -> Self {
        let digits = padded_to
            .or(tokens.get(first).map(|token| token.digits))
            .unwrap_or(0);
        let mut run = Self {
            tokens: first..first,
            group: digits / 2,
            ..Self::default()
        };
        let mut rest = Rest {
            line,
            counted: None,
        };
        for token in tokens.iter().skip(first) {
            let width = padded_to.unwrap_or(token.digits);
            let is_short = width < digits;
            let is_stray_number = is_short && digits > DATA_DIGITS && run.tokens.len() == 1;
            if !token.is_data() || token.digits > digits || width % 2 == 1 || is_stray_number {
                break;
            }
            if run.is_followed_by_ascii(&mut rest, tokens) {
                run.has_ascii = true;
                return run;
            }
            run.append(token, width);
            run.tokens.end += 1;
            if is_short {
                break;
            }
        }
        run.has_ascii = run.is_followed_by_ascii(&mut rest, tokens);
        run
    }

    /// `width` counts the leading zeros that are not printed.
    #[inline]
    fn append(&mut self, token: &Token<'_>, width: usize) {
        let number = match token.digits == token.text.len() {
            true => token.text.as_bytes(),
            false => split_radix(token.text).0.as_bytes(),
        };
        let byte = |high, low| hex_value(high) << 4 | hex_value(low);
        match *number {
            [high, low] if (token.digits, width) == (2, 2) => self.bytes.push(byte(high, low)),
            _ if (token.digits, width) == (number.len(), number.len()) => {
                let pairs = number.as_chunks().0.iter();
                self.bytes.extend(pairs.map(|&[high, low]| byte(high, low)));
            }
            _ => {
                let zeros = std::iter::repeat_n(b'0', width - token.digits);
                let mut digits = zeros.chain(number.iter().copied().filter(|&it| it != b'_'));
                self.bytes.extend(std::iter::from_fn(|| {
                    Some(byte(digits.next()?, digits.next()?))
                }));
            }
        }
    }

    /// The run with the most bytes.
    pub fn longest(line: &str, tokens: &[Token<'_>], padded_to: Option<usize>) -> Self {
        let (mut best, mut first) = (Self::default(), 0);
        while first < tokens.len() && !best.has_ascii {
            let run = Self::at(line, tokens, first, padded_to);
            // A word that is the short end of one run may be the beginning of the next.
            first += run.tokens.len().saturating_sub(1).max(1);
            if run.bytes.len() > best.bytes.len()
                || (run.has_ascii && run.bytes.len() == best.bytes.len())
            {
                best = run;
            }
        }
        best
    }

    /// Only letters and digits are compared, in any order and case: tools differ in how they show
    /// other bytes and frame the column, and some swap the bytes of each word.
    #[inline]
    fn is_followed_by_ascii(&self, rest: &mut Rest<'_>, tokens: &[Token<'_>]) -> bool {
        let bytes = &self.bytes[..];
        if bytes.is_empty() || bytes.len() > MAX_ASCII_COLUMN {
            return false;
        }
        let at = tokens[self.tokens.end - 1].end();
        if rest.line.len() - at > 8 * MAX_ASCII_COLUMN {
            return false;
        }
        let (shown, rest) = (rest.shown_from(at), rest.line);
        let blanks = || bytes.iter().filter(|&&byte| byte == b' ').count();
        shown <= bytes.len() + 6
            && shown + blanks() >= bytes.len()
            && (shown >= 4
                || !rest[at..]
                    .chars()
                    .nth(1)
                    .is_some_and(|c| c.is_ascii_hexdigit()))
            && have_the_same_letters(&rest.as_bytes()[at..], bytes)
    }

    /// Whether a mistyped word splits the data, so that the run is only a part of it.
    pub fn is_broken(&self, tokens: &[Token<'_>]) -> bool {
        let digits = 2 * self.group;
        let is_data = |index: usize| {
            tokens
                .get(index)
                .is_some_and(|token| token.is_data() && token.digits == digits)
        };
        let is_slip = |index: usize| {
            tokens.get(index).is_some_and(|token| {
                let number = split_radix(token.text).0;
                !token.is_label
                    && (digits.saturating_sub(1)..=2 * digits + 1).contains(&number.len())
                    && number.bytes().filter(u8::is_ascii_hexdigit).count() * 2 >= number.len()
            })
        };
        let Range { start, end } = self.tokens;
        let before = start >= 2 && is_slip(start - 1) && is_data(start - 2);
        let after = !self.has_ascii
            && end > start
            && is_slip(end)
            && (is_data(end + 1)
                || (self.tokens.len() > 1 && tokens[end].at - tokens[end - 1].end() == 1));
        before || after
    }
}

/// The end of a line, which is looked at again after every word of a run.
struct Rest<'a> {
    line: &'a str,
    /// A place in it, and how many characters that are not blank follow.
    counted: Option<(usize, usize)>,
}

impl Rest<'_> {
    /// `at` never goes back.
    #[inline]
    fn shown_from(&mut self, at: usize) -> usize {
        let is_shown = |byte: &&u8| !matches!(byte, b' ' | b'\t' | 0x80..0xc0);
        let count = |bytes: &[u8]| bytes.iter().filter(is_shown).count();
        let bytes = self.line.as_bytes();
        let shown = match self.counted {
            Some((before, shown)) => shown - count(&bytes[before..at]),
            None => count(&bytes[at..]),
        };
        self.counted = Some((at, shown));
        shown
    }
}

fn have_the_same_letters(one: &[u8], other: &[u8]) -> bool {
    fn letters(bytes: &[u8]) -> impl Iterator<Item = u8> {
        bytes
            .iter()
            .filter(|byte| byte.is_ascii_alphanumeric())
            .map(u8::to_ascii_lowercase)
    }
    let sorted = |bytes| {
        let mut letters = SmallVec::<[u8; MAX_ASCII_COLUMN]>::from_iter(letters(bytes));
        letters.sort_unstable();
        letters
    };
    let sum = |bytes| letters(bytes).map(usize::from).sum::<usize>();
    letters(one).eq(letters(other)) || sum(one) == sum(other) && sorted(one) == sorted(other)
}
