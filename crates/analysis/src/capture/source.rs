//! A window on the input that grows to hold one record, and undoes compression.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read, SeekFrom};
use std::ops::Range;

use super::ahead::{Seekable, Share, Shares};
use super::compression::Compression;
use super::{Error, Place};

const CHUNK: usize = 128 << 10;

pub enum Input<'r> {
    Stream(Box<dyn Read + Send + 'r>),
    File(Box<dyn Seekable>, Shares),
}

impl<'r> Input<'r> {
    pub fn of_stream(stream: impl Read + Send + 'r) -> Self {
        Input::Stream(Box::new(stream))
    }

    pub fn of_file<R: Seekable + 'static>(file: File, watch: impl FnOnce(File) -> R) -> Self {
        match Shares::of(&file) {
            Some(shares) => Input::File(Box::new(watch(file)), shares),
            None => Input::of_stream(watch(file)),
        }
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Input::Stream(stream) => stream.read(buffer),
            Input::File(file, _) => file.read(buffer),
        }
    }
}

pub struct Source<'r> {
    input: Input<'r>,
    buffer: Vec<u8>,
    /// The buffer is a caller's, and no byte in it may be moved.
    is_lent: bool,
    /// The one of the two buffers that is not in use.
    parked: Vec<u8>,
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
    pub fn new(input: Input<'r>) -> Self {
        Self {
            input,
            buffer: vec![0; CHUNK],
            is_lent: false,
            parked: Vec::new(),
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
        self.leave_lent();
        let seen = Cursor::new(self.buffer[self.begin..self.end].to_vec());
        let rest = std::mem::replace(&mut self.input, Input::of_stream(io::empty()));
        self.input = Input::of_stream(decoder(match self.exhausted {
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

    /// Reads into this buffer for as long as it has room. What is taken from there stays in place.
    /// `share` has been read to its start.
    pub fn lend(&mut self, buffer: Vec<u8>, share: Option<&Share>) {
        self.parked = buffer;
        if let Some(rest) = share.and_then(|share| self.skip(share)) {
            (self.begin, self.end, self.is_lent) = (rest.start, rest.end, true);
            std::mem::swap(&mut self.buffer, &mut self.parked);
        } else if self.window().len() <= self.parked.len() {
            self.swap_buffers();
        }
    }

    /// If the share has the next bytes: moves the input past it, and says where they lie.
    fn skip(&mut self, share: &Share) -> Option<Range<usize>> {
        let Input::File(file, shares) = &mut self.input else {
            return None;
        };
        let rest = (shares.rest_of(share, self.position)).filter(|_| !self.exhausted)?;
        let end = self.position + rest.len() as u64;
        file.seek(SeekFrom::Start(end)).ok().map(|_| rest)
    }

    /// A share of about this length, if the input is a regular file.
    pub fn deal(&mut self, len: usize) -> Option<Share> {
        match &mut self.input {
            Input::File(_, shares) => Some(shares.deal(self.position, len as u64)),
            Input::Stream(_) => None,
        }
    }

    /// How many bytes are left before the share of another thread.
    pub fn until_share(&self) -> u64 {
        match &self.input {
            Input::File(_, shares) => shares.stop().saturating_sub(self.position),
            Input::Stream(_) => u64::MAX,
        }
    }

    /// Gives back the buffer that was lent.
    pub fn reclaim(&mut self) -> Vec<u8> {
        self.leave_lent();
        std::mem::take(&mut self.parked)
    }

    fn leave_lent(&mut self) {
        if self.is_lent {
            let len = self.parked.len().max(self.window().len());
            self.parked.resize(len, 0);
            self.swap_buffers();
        }
    }

    fn swap_buffers(&mut self) {
        let window = &self.buffer[self.begin..self.end];
        self.parked[..window.len()].copy_from_slice(window);
        (self.begin, self.end, self.is_lent) = (0, window.len(), !self.is_lent);
        std::mem::swap(&mut self.buffer, &mut self.parked);
    }

    #[cold]
    fn refill(&mut self, len: usize) -> Result<(), Error> {
        if self.exhausted {
            return Ok(());
        }
        if self.buffer.len() - self.begin < len {
            self.leave_lent();
        }
        if !self.is_lent {
            self.buffer.copy_within(self.begin..self.end, 0);
            (self.begin, self.end) = (0, self.end - self.begin);
            self.buffer.resize(self.buffer.len().max(len), 0);
        }
        let chunk = self.until_share().min(CHUNK as u64) as usize;
        let limit = self.buffer.len().min(self.begin + len.max(chunk));
        while self.end - self.begin < len && !self.exhausted {
            match self.input.read(&mut self.buffer[self.end..limit]) {
                Ok(0) => self.meet_end()?,
                Ok(count) => self.end += count,
                Err(error) => self.recover(&error)?,
            }
        }
        Ok(())
    }

    /// The offset behind the last byte that was read.
    fn reached(&self) -> u64 {
        self.position + self.window().len() as u64
    }

    /// A sniffer that starts afresh empties its file, which may then seem to end behind a record.
    fn meet_end(&mut self) -> Result<(), Error> {
        self.exhausted = true;
        match &self.input {
            Input::File(_, shares) if shares.has_shrunk(self.reached()) => {
                Err(Place::Byte(self.reached()).error("the file became shorter while it was read"))
            }
            _ => Ok(()),
        }
    }

    fn recover(&mut self, error: &io::Error) -> Result<(), Error> {
        let place = Place::Byte(self.reached());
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
    #[inline(always)]
    fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
        let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
        field.copied().unwrap_or([0; N])
    }

    #[inline]
    pub fn u16(self, bytes: &[u8], at: usize) -> u16 {
        match self {
            Self::Little => u16::from_le_bytes(Self::field(bytes, at)),
            Self::Big => u16::from_be_bytes(Self::field(bytes, at)),
        }
    }

    #[inline(always)]
    pub fn u32(self, bytes: &[u8], at: usize) -> u32 {
        let value = u32::from_le_bytes(Self::field(bytes, at));
        match self {
            Self::Little => value,
            Self::Big => value.swap_bytes(),
        }
    }

    pub fn u64(self, bytes: &[u8], at: usize) -> u64 {
        match self {
            Self::Little => u64::from_le_bytes(Self::field(bytes, at)),
            Self::Big => u64::from_be_bytes(Self::field(bytes, at)),
        }
    }
}
