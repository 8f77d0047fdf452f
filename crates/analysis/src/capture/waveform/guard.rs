//! Keeps damaged files from leading the parser astray.
//!
//! In VCD it takes half a line for a whole one, as when a simulator was killed. Where time runs
//! backwards, as in two files that were joined, it skips changes and prints to standard output. On
//! damaged FST and GHW files it panics.

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once, OnceLock};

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
    let digits = text.split(u8::is_ascii_whitespace).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Why the file was ended early.
pub type Damage = Arc<OnceLock<&'static str>>;

/// Gives whole lines, while their times rise.
#[derive(Debug)]
pub struct Guard<R> {
    input: R,
    /// `None` for a file that is not VCD, and is passed on as it is.
    damage: Option<Damage>,
    time: u64,
    is_in_line: bool,
    has_ended: bool,
}

impl<R> Guard<R> {
    pub fn new(input: R, damage: Option<Damage>) -> Self {
        Guard {
            input,
            damage,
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
        let Some(damage) = self.damage.clone() else {
            return self.input.read(buffer);
        };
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
