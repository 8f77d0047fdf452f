//! Parts of a capture file that a thread reads while another one has the reader.
//!
//! The kernel's copy is a third of the work on a large capture, so it must not be done in turns.

use std::fs::{File, Metadata};
use std::io::{Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

pub trait Seekable: Read + Seek + Send {}

impl<T: Read + Seek + Send> Seekable for T {}

/// The bytes of a file that the turn after the next is likely to take.
#[derive(Debug)]
pub struct Share {
    file: Arc<File>,
    bytes: Range<u64>,
}

impl Share {
    /// Reads as much as it can to the start of `buffer`. The reader meets any error again.
    pub fn read_into(&mut self, buffer: &mut [u8]) {
        let len = buffer.len().min(self.len());
        let len = self.file.read_at(&mut buffer[..len], self.bytes.start);
        self.bytes.end = self.bytes.start + len.unwrap_or(0) as u64;
    }

    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// Deals out the shares of one regular file.
pub struct Shares {
    file: Arc<File>,
    /// When it was opened.
    len: u64,
    newest: Range<u64>,
}

impl Shares {
    /// `None` for a pipe, a device, or a file that gives no length, as those of /proc do.
    pub fn of(file: &File) -> Option<Shares> {
        let len = file.metadata().ok().filter(Metadata::is_file)?.len();
        let mut file = file.try_clone().ok()?;
        // The reader counts its bytes from where it began.
        (len > 0 && file.stream_position().ok()? == 0).then(|| Shares {
            file: Arc::new(file),
            len,
            newest: u64::MAX..u64::MAX,
        })
    }

    /// Whether the file, whose end seems to be at `end`, has been emptied or shortened.
    pub fn has_shrunk(&self, end: u64) -> bool {
        (self.file.metadata()).is_ok_and(|now| now.len() < self.len.max(end))
    }

    /// For the thread whose turn has ended at `position`.
    pub fn deal(&mut self, position: u64, len: u64) -> Share {
        let start = match self.newest.contains(&position) {
            true => self.newest.end,
            false => position + len,
        };
        self.newest = start..start + len;
        Share {
            file: self.file.clone(),
            bytes: self.newest.clone(),
        }
    }

    /// Where the turn ends that comes before the newest share.
    pub fn stop(&self) -> u64 {
        self.newest.start
    }

    /// What a share that was read holds from `position` on, as a range of its buffer.
    pub fn rest_of(&self, share: &Share, position: u64) -> Option<Range<usize>> {
        let holds = Arc::ptr_eq(&self.file, &share.file) && share.bytes.contains(&position);
        holds.then(|| (position - share.bytes.start) as usize..share.len())
    }
}
