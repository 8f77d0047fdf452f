//! A window on the input that grows to hold one record, and undoes compression.

use std::io::{self, Cursor, ErrorKind, Read};

use super::compression::Compression;
use super::{Error, Place};

const CHUNK: usize = 128 << 10;

pub struct Source<'r> {
    input: Box<dyn Read + Send + 'r>,
    buffer: Vec<u8>,
    begin: usize,
    end: usize,
    position: u64,
    exhausted: bool,
    pub compression: Option<Compression>,
    /// The compressed data stopped before its trailer.
    pub cut_short: bool,
    /// A read or a checksum failed, so that earlier bytes may be wrong too.
    pub failed: bool,
}

impl<'r> Source<'r> {
    pub fn new(input: impl Read + Send + 'r) -> Self {
        Self {
            input: Box::new(input),
            buffer: vec![0; CHUNK],
            begin: 0,
            end: 0,
            position: 0,
            exhausted: false,
            compression: None,
            failed: false,
            cut_short: false,
        }
    }

    /// Reads everything not yet taken through a decoder, and counts bytes anew.
    pub fn decode<R: Read + Send + 'r>(
        &mut self,
        decoder: impl FnOnce(Box<dyn Read + Send + 'r>) -> R,
    ) {
        let seen = Cursor::new(self.buffer[self.begin..self.end].to_vec());
        let rest = std::mem::replace(&mut self.input, Box::new(io::empty()));
        self.input = Box::new(decoder(match self.exhausted {
            true => Box::new(seen),
            false => Box::new(seen.chain(rest)),
        }));
        (self.begin, self.end, self.position, self.exhausted) = (0, 0, 0, false);
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next `len` bytes, or all that are left. A pipe is not waited on for more than that.
    #[inline]
    pub fn peek(&mut self, len: usize) -> Result<&[u8], Error> {
        if self.end - self.begin < len {
            self.refill(len)?;
        }
        Ok(&self.buffer[self.begin..self.end.min(self.begin + len)])
    }

    /// The next bytes, as far as they have been read.
    #[inline]
    pub fn window(&self) -> &[u8] {
        &self.buffer[self.begin..self.end]
    }

    /// Moves past up to `len` bytes that were peeked at, and lends them.
    #[inline]
    pub fn take(&mut self, len: usize) -> &mut [u8] {
        let begin = self.begin;
        self.begin = self.end.min(begin + len);
        self.position += (self.begin - begin) as u64;
        &mut self.buffer[begin..self.begin]
    }

    #[cold]
    fn refill(&mut self, len: usize) -> Result<(), Error> {
        if self.exhausted {
            return Ok(());
        }
        self.buffer.copy_within(self.begin..self.end, 0);
        (self.begin, self.end) = (0, self.end - self.begin);
        if self.buffer.len() < len {
            self.buffer.resize(len, 0);
        }
        while self.end < len && !self.exhausted {
            match self.input.read(&mut self.buffer[self.end..]) {
                Ok(0) => self.exhausted = true,
                Ok(count) => self.end += count,
                Err(error) => self.recover(&error)?,
            }
        }
        Ok(())
    }

    fn recover(&mut self, error: &io::Error) -> Result<(), Error> {
        let place = Place::Byte(self.position + self.end as u64);
        let cause = match (error.kind(), self.compression) {
            (ErrorKind::Interrupted, _) => return Ok(()),
            (ErrorKind::UnexpectedEof, Some(_)) => {
                (self.exhausted, self.cut_short) = (true, true);
                return Ok(());
            }
            (_, Some(compression)) if error.raw_os_error().is_none() => format!(
                "the {} data is damaged, or needs too much memory: {error}",
                compression.name()
            ),
            _ => format!("cannot read: {error}"),
        };
        self.failed = true;
        Err(place.error(cause))
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.peek(buffer.len().min(CHUNK))?.len();
        buffer[..len].copy_from_slice(self.take(len));
        Ok(len)
    }
}

/// The byte order of a capture file. Bytes past the end read as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endian {
    Little,
    Big,
}

impl Endian {
    #[inline]
    fn field<const N: usize>(self, bytes: &[u8], at: usize) -> [u8; N] {
        let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
        let mut field = field.copied().unwrap_or([0; N]);
        if self == Self::Big {
            field.reverse();
        }
        field
    }

    #[inline]
    pub fn u16(self, bytes: &[u8], at: usize) -> u16 {
        u16::from_le_bytes(self.field(bytes, at))
    }

    #[inline]
    pub fn u32(self, bytes: &[u8], at: usize) -> u32 {
        u32::from_le_bytes(self.field(bytes, at))
    }

    pub fn u64(self, bytes: &[u8], at: usize) -> u64 {
        u64::from_le_bytes(self.field(bytes, at))
    }
}
