//! Keeps damaged files from leading the parser astray.
//!
//! In VCD it takes half a line for a whole one, as when a simulator was killed. Where time runs
//! backwards, as in two files that were joined, it skips changes and prints to standard output. On
//! damaged FST and GHW files it panics.

use std::cell::Cell;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once, OnceLock};

use super::sieve::{Needed, Sieve};

/// Returns the message of a panic, and does not print it.
pub fn catch_quietly<T>(parse: impl FnOnce() -> T) -> Result<T, String> {
    thread_local!(static IS_PARSING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_PARSING.get() {
                usual(info);
            }
        }));
    });
    IS_PARSING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_PARSING.set(false);
    result.map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        text.unwrap_or("it cannot be parsed").to_owned()
    })
}

/// The number that follows a `#`.
fn time_in(text: &[u8]) -> Option<u64> {
    let mut digits = text.iter().take_while(|byte| !byte.is_ascii_whitespace());
    let digit = |byte: &u8| char::from(*byte).to_digit(10).map(u64::from);
    let first = digit(digits.next()?)?;
    digits.try_fold(first, |time, byte| {
        time.checked_mul(10)?.checked_add(digit(byte)?)
    })
}

/// What a guard and its owner tell each other, while the parser has the guard.
#[derive(Debug, Default)]
pub struct Shared {
    /// Why the file was ended early.
    pub damage: OnceLock<&'static str>,
    /// Once it is set, other signals may be left out.
    pub needed: OnceLock<Needed>,
}

/// Gives whole lines, while their times rise.
#[derive(Debug)]
pub struct Guard<R> {
    input: R,
    /// `None` for a file that is not VCD, and is passed on as it is.
    shared: Option<Arc<Shared>>,
    sieve: Option<Sieve>,
    time: u64,
    is_in_line: bool,
    has_ended: bool,
}

impl<R> Guard<R> {
    pub fn new(input: R, shared: Option<Arc<Shared>>) -> Self {
        Guard {
            input,
            shared,
            sieve: None,
            time: 0,
            is_in_line: false,
            has_ended: false,
        }
    }

    /// How many of these bytes come before a time that is earlier than the last.
    fn forward_len(&mut self, lines: &[u8]) -> usize {
        let starts = memchr::memmem::find_iter(lines, b"\n#").map(|at| at + 1);
        let first = (!self.is_in_line && lines.starts_with(b"#")).then_some(0);
        for at in first.into_iter().chain(starts) {
            match time_in(&lines[at + 1..]) {
                Some(time) if time < self.time => return at,
                time => self.time = time.unwrap_or(self.time),
            }
        }
        lines.len()
    }
}

impl<R: Read + Seek> Read for Guard<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(shared) = self.shared.clone() else {
            return self.input.read(buffer);
        };
        if let Some(needed) = shared.needed.get().filter(|_| self.sieve.is_none()) {
            let position = self.input.stream_position()?;
            self.input.rewind()?;
            self.sieve = Some(Sieve::of_header(BufReader::new(&mut self.input), needed)?);
            self.input.seek(SeekFrom::Start(position))?;
        }
        loop {
            let was_in_line = self.is_in_line;
            let len = self.read_lines(buffer, &shared.damage)?;
            let sieve = self.sieve.as_mut();
            let kept = sieve.map_or(len, |sieve| sieve.sift(&mut buffer[..len], was_in_line));
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}

impl<R: Read + Seek> Guard<R> {
    fn read_lines(&mut self, buffer: &mut [u8], damage: &OnceLock<&str>) -> io::Result<usize> {
        let len = if self.has_ended {
            0
        } else {
            self.input.read(buffer)?
        };
        let whole = match memchr::memrchr(b'\n', &buffer[..len]) {
            Some(at) => at + 1,
            // A line may be longer than the buffer.
            None if len == buffer.len() => len,
            None => {
                // An editor may have taken away the last line end. Half a time is an earlier one.
                let rest = buffer[..len].trim_ascii();
                let time = rest.strip_prefix(b"#").and_then(time_in);
                if !rest.is_empty() && time < Some(self.time) && !rest.ends_with(b"$end") {
                    damage.set("the VCD file ends in the middle of a line").ok();
                }
                return Ok(0);
            }
        };
        let forward = self.forward_len(&buffer[..whole]);
        self.input.seek_relative(forward as i64 - len as i64)?;
        if forward < whole {
            damage.set("the time runs backwards").ok();
            self.has_ended = true;
        }
        self.is_in_line = !buffer[..whole].ends_with(b"\n");
        Ok(forward)
    }
}

impl<R: Seek> Seek for Guard<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (self.time, self.is_in_line, self.has_ended) = (0, false, false);
        self.input.seek(to)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        self.input.stream_position()
    }
}
