//! Takes the changes of other signals out of a VCD file, before the parser spends time on them.
//!
//! The parser does not tell which code a signal has. So codes are chosen by the words in the
//! signals' names, and in doubt a change stays.

use std::io::{self, BufRead};

use rustc_hash::FxHashSet;

/// The last word of the name of each signal that is needed.
#[derive(Clone, Debug)]
pub struct Needed(FxHashSet<Vec<u8>>);

impl Needed {
    pub fn of<'a>(names: impl Iterator<Item = &'a str>) -> Needed {
        let last_words = names.filter_map(|name| words(name.as_bytes()).last());
        Needed(last_words.map(<[u8]>::to_vec).collect())
    }

    fn may_be(&self, name: &[u8]) -> bool {
        words(name).next().is_none() || words(name).any(|word| self.0.contains(word))
    }
}

/// Without indices and bit ranges.
fn words(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    name.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_')
        .filter(|word| !word.iter().all(u8::is_ascii_digit))
}

/// `None` for a code that is too long, or is none.
#[inline]
fn packed(code: &[u8]) -> Option<u64> {
    let fits = (1..=8).contains(&code.len()) && code != b"$end";
    fits.then(|| (code.iter()).fold(0, |packed, &byte| packed << 8 | u64::from(byte)))
}

#[derive(Debug)]
pub struct Sieve {
    needless: FxHashSet<u64>,
    /// The line before had a value, and its code may be on the next.
    awaits_code: bool,
}

impl Sieve {
    /// `file` is at its start. A declaration counts if it has a line of its own.
    pub fn of_header(file: impl BufRead, needed: &Needed) -> io::Result<Sieve> {
        let (mut needless, mut others) = (FxHashSet::default(), FxHashSet::default());
        for line in file.split(b'\n') {
            let line = line?;
            let tokens = line.split(u8::is_ascii_whitespace);
            let tokens = Vec::from_iter(tokens.filter(|token| !token.is_empty()));
            match &tokens[..] {
                [b"$var", _, _, code, name @ .., b"$end"] if !name.contains(&&b"$end"[..]) => {
                    match needed.may_be(&name.join(&b' ')) {
                        true => others.extend(packed(code)),
                        false => needless.extend(packed(code)),
                    }
                }
                // Any code may have another name there.
                tokens if tokens.contains(&&b"$var"[..]) => {
                    needless.clear();
                    break;
                }
                tokens if tokens.contains(&&b"$enddefinitions"[..]) => break,
                _ => {}
            }
        }
        needless.retain(|code| !others.contains(code));
        Ok(Sieve {
            needless,
            awaits_code: false,
        })
    }

    #[inline]
    fn keeps(&mut self, line: &[u8]) -> bool {
        let line = line.trim_ascii_end();
        let awaited = std::mem::take(&mut self.awaits_code);
        let code = match line {
            [b'0' | b'1' | b'x' | b'X' | b'z' | b'Z', code @ ..] => Some(code),
            [b'b' | b'B' | b'r' | b'R' | b's' | b'S', ..] => {
                let space = memchr::memchr(b' ', line);
                self.awaits_code = space.is_none();
                space.map(|at| &line[at + 1..])
            }
            _ => None,
        };
        awaited || (code.and_then(packed)).is_none_or(|code| !self.needless.contains(&code))
    }

    /// Moves what stays of these lines to their beginning, and returns its length.
    /// `is_in_line` says that the first of them began earlier.
    pub fn sift(&mut self, lines: &mut [u8], is_in_line: bool) -> usize {
        if self.needless.is_empty() {
            return lines.len();
        }
        // The lines from `run` to `at` stay, and are moved together.
        let (mut kept, mut run, mut at) = (0, 0, 0);
        while let Some(len) = memchr::memchr(b'\n', &lines[at..]) {
            let end = at + len + 1;
            if !(self.keeps(&lines[at..end]) || is_in_line && at == 0) {
                if run < at {
                    lines.copy_within(run..at, kept);
                }
                (kept, run) = (kept + at - run, end);
            }
            at = end;
        }
        lines.copy_within(run.., kept);
        kept + lines.len() - run
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "$var wire 8 d tdata [7:0] $end\n$var wire 8 n count [7:0] $end\n\
        $var wire 1 a busy $end\n$var wire 1 a tvalid $end\n$var wire 1 i idle $end\n";

    fn sifted(header: &str, body: &str) -> String {
        let needed = Needed::of(["tb.tdata[1]", "tb.tvalid"].into_iter());
        let (header, mut body) = (format!("{header}$enddefinitions $end\n"), Vec::from(body));
        let mut sieve = Sieve::of_header(header.as_bytes(), &needed).unwrap();
        let len = sieve.sift(&mut body, false);
        String::from_utf8_lossy(&body[..len]).into_owned()
    }

    #[test]
    fn only_changes_of_signals_with_no_needed_name_go() {
        let body = "#1\nb1 n\nb10 d\n1i\r\n1a\nb11 n\n#2\n0q\n";
        assert_eq!(sifted(HEADER, body), "#1\nb10 d\n1a\n#2\n0q\n");
    }

    #[test]
    fn unusual_lines_stay() {
        let body = "b1 d b1 n\nb1 n b1 d\n0i 1a\nb1\n1i\nb1 n";
        assert_eq!(sifted(HEADER, body), body);
        let wrapped = format!("{HEADER}$var wire 1\ni tvalid $end\n");
        assert_eq!(sifted(&wrapped, "1i\n"), "1i\n");
    }
}
