//! A queue of records from one process to another, in memory that the two share.
//!
//! Neither trusts the other. Each keeps its own position to itself, and checks the other's. The
//! reader works on its own copy of a record, but for the payloads of a series, which it only copies.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::fs::{self, MemfdFlags, SealFlags};
use softroce_proto::prefetch::{prefetch, prefetch_to_write};

use super::record::{Kind, SERIES_HEAD_LEN};
use crate::link::sys::SocketMapping;

const CAPACITY: usize = 1 << 20;
pub const LONGEST_RECORD: usize = u16::MAX as usize;
/// A record's length and kind.
const HEADER_LEN: usize = 4;
const LINE: u64 = 64;
/// Two cache lines, since processors fetch them in pairs.
const WORD_STRIDE: usize = 128;
const DATA_START: usize = 4096;
/// A record that starts near the end runs on past it, and so is never split.
const FILE_LEN: usize = DATA_START + CAPACITY + span(LONGEST_RECORD);
/// Each side tells the other of its progress after so many bytes, so that both work at once.
const STRIDE: u64 = 32 << 10;
/// A packet of the largest path MTU. More would push the one in hand out of the cache.
const LONGEST_PREFETCH: usize = span(SERIES_HEAD_LEN + 4096);

/// How much of the ring a record takes.
const fn span(len: usize) -> usize {
    (HEADER_LEN + len).next_multiple_of(LINE as usize)
}

#[derive(Clone, Copy)]
enum Word {
    Written,
    Read,
    /// The reader may be asleep, and wants to be woken.
    Alarm,
}

#[derive(Debug)]
struct Shared(SocketMapping);

impl Shared {
    fn word(&self, word: Word) -> &AtomicU64 {
        let at = self.0.start().wrapping_add(word as usize * WORD_STRIDE);
        // SAFETY: the word is aligned and in the mapping, and only atomics reach it.
        unsafe { AtomicU64::from_ptr(at.cast()) }
    }

    /// The longest record fits behind it.
    fn at(&self, position: u64) -> *mut u8 {
        (self.0.start()).wrapping_add(DATA_START + position as usize % CAPACITY)
    }
}

/// The sending end.
#[derive(Debug)]
pub struct Writer {
    shared: Shared,
    written: u64,
    /// The span of the record that is being built.
    reserved: u64,
    published: u64,
    /// When we last looked whether the reader must be woken.
    announced: u64,
    /// As we last saw it.
    read: u64,
}

impl Writer {
    /// With the file from which the other process makes its [`Reader`].
    pub fn new() -> io::Result<(Writer, OwnedFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("softroce-ring", flags)?;
        fs::ftruncate(&file, FILE_LEN as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let writer = Writer {
            shared: Shared(SocketMapping::new(&file, FILE_LEN)?),
            written: 0,
            reserved: 0,
            published: 0,
            announced: 0,
            read: 0,
        };
        Ok((writer, file))
    }

    /// Whether any record would fit.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        const MOST_USED: u64 = (CAPACITY - span(LONGEST_RECORD)) as u64;
        if self.written.wrapping_sub(self.read) > MOST_USED {
            self.read = self.shared.word(Word::Read).load(Ordering::Acquire);
        }
        self.written.wrapping_sub(self.read) <= MOST_USED
    }

    /// The place of the next record, unless it is too long or finds no room. It is only to be
    /// written, since the other process can change it.
    #[inline]
    pub fn reserve(&mut self, kind: Kind, len: usize) -> Option<&mut [u8]> {
        self.reserved = 0;
        if len > LONGEST_RECORD || !self.has_room() {
            return None;
        }
        let (at, header) = (self.shared.at(self.written), (kind as u32) << 16);
        self.reserved = span(len) as u64;
        // SAFETY: it fits behind `at`, and no other reference leads into the mapping.
        unsafe {
            at.cast::<u32>().write(header | len as u32);
            Some(std::slice::from_raw_parts_mut(at.add(HEADER_LEN), len))
        }
    }

    /// Adds the record that was reserved last, if it got a place.
    #[inline]
    pub fn commit(&mut self) {
        let span = std::mem::take(&mut self.reserved);
        self.written += span;
        // The lock on a payload waits for its header's line, and only then are the others asked for.
        // So that line is taken early, for a record of the same length or of a RETH more or less.
        for distance in [span.saturating_sub(LINE), span, span + LINE] {
            prefetch_to_write(self.shared.at(self.written + distance));
        }
        if self.written - self.published >= STRIDE {
            self.publish();
        }
    }

    fn publish(&mut self) {
        self.published = self.written;
        (self.shared.word(Word::Written)).store(self.written, Ordering::Release);
    }

    /// Gives the reader all that was pushed, and says whether it must now be woken.
    pub fn flush(&mut self) -> bool {
        if std::mem::replace(&mut self.announced, self.written) == self.written {
            return false;
        }
        self.publish();
        // Either we see the alarm, or `Reader::set_alarm` sees the records.
        fence(Ordering::SeqCst);
        let alarm = self.shared.word(Word::Alarm);
        alarm.load(Ordering::Relaxed) != 0 && alarm.swap(0, Ordering::Relaxed) != 0
    }

    /// The reader's position, if records wait for it.
    pub fn unread_from(&self) -> Option<u64> {
        let read = self.shared.word(Word::Read).load(Ordering::Relaxed);
        (read != self.published).then_some(read)
    }
}

/// The receiving end.
#[derive(Debug)]
pub struct Reader {
    shared: Shared,
    read: u64,
    released: u64,
    /// As we last saw it.
    written: u64,
    has_set_alarm: bool,
}

impl Reader {
    /// Refuses a file that could shrink or lose its pages, which would kill us with SIGBUS.
    pub fn new(file: &OwnedFd) -> io::Result<Reader> {
        let is_sound = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC
            && fs::fstat(file)?.st_size == FILE_LEN as i64;
        if !is_sound {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Reader {
            shared: Shared(SocketMapping::new(file, FILE_LEN)?),
            read: 0,
            released: 0,
            written: 0,
            has_set_alarm: false,
        })
    }

    #[inline]
    pub fn is_empty(&mut self) -> bool {
        if self.read == self.written {
            self.written = self.shared.word(Word::Written).load(Ordering::Acquire);
        }
        self.read == self.written
    }

    /// Copies the next record into `room`, if it is of this kind; a series counts as a packet. Its
    /// payloads stay in the ring, and come second. If the positions make no sense, all that waits is
    /// skipped.
    #[inline]
    pub fn pop<'a>(
        &'a mut self,
        kind: Kind,
        room: &'a mut [u8; LONGEST_RECORD],
    ) -> Option<[&'a [u8]; 2]> {
        if self.read.wrapping_sub(self.released) >= STRIDE {
            self.release();
        }
        if self.is_empty() {
            return None;
        }
        let (at, waiting) = (
            self.shared.at(self.read),
            self.written.wrapping_sub(self.read),
        );
        // SAFETY: it is in the mapping. A volatile read is never repeated.
        let header = u32::from_ne_bytes(unsafe { at.cast::<[u8; 4]>().read_volatile() });
        let len = usize::from(header as u16);
        if !(span(len) as u64..=CAPACITY as u64).contains(&waiting) {
            self.read = self.written;
            return None;
        } else if (header >> 16 == Kind::Frame as u32) != (kind == Kind::Frame) {
            return None;
        }
        let is_series = header >> 16 == Kind::Series as u32;
        let copied = if is_series {
            len.min(SERIES_HEAD_LEN)
        } else {
            len
        };
        // SAFETY: the longest record fits both behind `at` and in `room`. The writer gets this place
        // back only after the loan has ended. One that cheats changes only the data that it sends.
        let payloads = unsafe {
            (room.as_mut_ptr()).copy_from_nonoverlapping(at.add(HEADER_LEN), copied);
            std::slice::from_raw_parts(at.add(HEADER_LEN + copied), len - copied)
        };
        self.read = self.read.wrapping_add(span(len) as u64);
        let waiting = self.written.wrapping_sub(self.read) as usize;
        prefetch(
            self.shared.at(self.read),
            waiting.min(span(len)).min(LONGEST_PREFETCH),
        );
        Some([&room[..copied], payloads])
    }

    /// Gives the writer the room of what has been read.
    pub fn release(&mut self) {
        if std::mem::replace(&mut self.released, self.read) != self.read {
            (self.shared.word(Word::Read)).store(self.read, Ordering::Release);
        }
    }

    /// Asks to be woken by the next record. Says whether one has come already.
    pub fn set_alarm(&mut self) -> bool {
        self.has_set_alarm = true;
        self.shared.word(Word::Alarm).store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        !self.is_empty()
    }

    pub fn clear_alarm(&mut self) {
        if std::mem::take(&mut self.has_set_alarm) {
            self.shared.word(Word::Alarm).store(0, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(writer: &mut Writer, frame: &[u8]) {
        if let Some(place) = writer.reserve(Kind::Frame, frame.len()) {
            place.copy_from_slice(frame);
        }
        writer.commit();
    }

    fn pair() -> (Writer, Reader) {
        let (writer, file) = Writer::new().unwrap();
        (writer, Reader::new(&file).unwrap())
    }

    #[test]
    fn records_of_any_length_come_whole_and_in_order() {
        let ((mut writer, mut reader), mut room) = (pair(), [0; LONGEST_RECORD]);
        let record = |number: usize| vec![number as u8; number * 7919 % (LONGEST_RECORD + 1)];
        let (mut pushed, mut popped) = (0, 0);
        while popped < 500 {
            while writer.has_room() {
                push(&mut writer, &record(pushed));
                pushed += 1;
            }
            writer.flush();
            assert_eq!(reader.pop(Kind::Packet, &mut room), None);
            for _ in 0..7 {
                assert_eq!(
                    reader.pop(Kind::Frame, &mut room),
                    Some([&record(popped)[..], &[]])
                );
                popped += 1;
            }
        }
    }

    #[test]
    fn a_reader_is_woken_once_and_only_if_it_asked() {
        let (mut writer, mut reader) = pair();
        assert!(!reader.set_alarm());
        let mut send = || {
            push(&mut writer, b"x");
            writer.flush()
        };
        assert_eq!([send(), send()], [true, false]);
        assert!(reader.set_alarm());
        reader.clear_alarm();
        assert!(!send());
    }

    #[test]
    fn neither_end_is_harmed_by_what_the_other_scribbles() {
        let ((mut writer, mut reader), mut room) = (pair(), [0; LONGEST_RECORD]);
        let (mut random, mut popped) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..5000 {
            let near = reader.read.wrapping_add(random.u64(..2 * CAPACITY as u64));
            let position = [near, random.u64(..), u64::MAX][random.usize(..3)];
            for word in [Word::Written, Word::Read] {
                writer.shared.word(word).store(position, Ordering::Relaxed);
            }
            let header = writer.shared.at(reader.read).cast::<u32>();
            // SAFETY: it is in the mapping.
            unsafe { header.write_unaligned(random.u32(..1 << 18)) };
            let kind = [Kind::Frame, Kind::Packet][random.usize(..2)];
            let records = std::iter::from_fn(|| reader.pop(kind, &mut room).map(|it| it.concat()));
            let count = records.count();
            assert!(count <= CAPACITY / span(0));
            popped += count;
            push(&mut writer, &room);
        }
        assert!(popped > 0);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, FILE_LEN as u64).unwrap();
        assert!(Reader::new(&file).is_err());
    }
}
