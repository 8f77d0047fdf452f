//! Memory that a C program owns.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::{io, ptr};

use softroce_proto::rules::{Loss, Violation};
use softroce_proto::transport::memory::{Atomic, Memory};

use crate::mappings::Tracked;

/// A range of this process's addresses, which the program reads and writes as it likes. It is
/// reached only through raw pointers, as a device would reach it.
#[derive(Debug)]
pub struct Foreign {
    start: usize,
    pub len: usize,
    /// To name the region with.
    pub key: AtomicU32,
    /// `None` with on-demand paging: the region is then whatever is mapped at its addresses.
    pages: Option<Tracked>,
}

impl Foreign {
    /// The pages that are there now. Fails unless each is mapped with the right that is asked for.
    ///
    /// # Safety
    ///
    /// The range must hold no Rust value, and be given up only by the calls that we track.
    pub unsafe fn pinned(start: *mut u8, len: usize, writable: bool) -> io::Result<Foreign> {
        // SAFETY: the caller's.
        let mut memory = unsafe { Foreign::on_demand(start, len) }?;
        fault_in(memory.start, len, writable)?;
        memory.pages = Some(Tracked::new(memory.start..memory.start + len));
        Ok(memory)
    }

    /// # Safety
    ///
    /// No request may name a Rust value in the range.
    pub unsafe fn on_demand(start: *mut u8, len: usize) -> io::Result<Foreign> {
        let start = start.expose_provenance();
        start.checked_add(len).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Foreign {
            start,
            len,
            key: AtomicU32::new(0),
            pages: None,
        })
    }

    pub fn page_in(&self, offset: u64, len: usize, writable: bool) -> io::Result<()> {
        fault_in(self.at(offset, len).start, len, writable)
    }

    fn at(&self, offset: u64, len: usize) -> Range<usize> {
        assert!(offset as usize + len <= self.len, "the range was checked");
        let start = self.start + offset as usize;
        start..start + len
    }

    #[cold]
    fn lost(&self, (address, loss): (usize, Loss)) -> Violation {
        Violation::MemoryLost {
            key: self.key.load(Ordering::Relaxed),
            start: self.start as u64,
            region_len: self.len as u64,
            address: address as u64,
            loss,
            is_local: false,
        }
    }
}

/// Does what pinning does, short of holding the pages.
fn fault_in(start: usize, len: usize, writable: bool) -> io::Result<()> {
    let end = start.checked_add(len).ok_or(io::ErrorKind::InvalidInput)?;
    let first_page = start & !(rustix::param::page_size() - 1);
    let pages = ptr::without_provenance_mut(first_page);
    let advice = if writable {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    // SAFETY: neither call changes what the memory holds, and both check their arguments.
    let result = unsafe {
        // Before Linux 5.14 we can learn only that the pages are mapped.
        match libc::madvise(ptr::null_mut(), 0, advice) {
            _ if len == 0 => 0,
            0 => libc::madvise(pages, end - first_page, advice),
            _ => libc::msync(pages, end - first_page, libc::MS_ASYNC),
        }
    };
    (result == 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}

/// Copies through the kernel, which fails where a plain copy would crash. The last byte goes last.
/// The error is the number of bytes that were copied.
///
/// # Safety
///
/// `to` must hold no Rust value that is in use.
unsafe fn copy_checked(from: usize, to: usize, len: usize) -> Result<(), usize> {
    let part = |start: usize, iov_len| libc::iovec {
        iov_base: ptr::with_exposed_provenance_mut::<c_void>(start),
        iov_len,
    };
    let most = len.saturating_sub(1);
    let (source, target) = (
        part(from, len),
        [part(to, most), part(to + most, len - most)],
    );
    // SAFETY: the kernel checks the addresses.
    let copied =
        unsafe { libc::process_vm_readv(libc::gettid(), target.as_ptr(), 2, &source, 1, 0) };
    match usize::try_from(copied).unwrap_or(0) {
        copied if copied == len => Ok(()),
        copied => Err(copied),
    }
}

impl Memory for Foreign {
    fn read(&self, offset: u64, out: &mut [u8]) {
        if self.try_read(offset, out).is_err() {
            out.fill(0);
        }
    }

    fn try_read(&self, offset: u64, out: &mut [u8]) -> Result<(), Violation> {
        let (bytes, to) = (self.at(offset, out.len()), out.as_mut_ptr());
        let (from, len) = (bytes.start, out.len());
        let outcome = match &self.pages {
            // SAFETY: `access` has found the bytes mapped, and `out` is not among them.
            Some(pages) => pages.access(bytes, false, || unsafe {
                to.copy_from_nonoverlapping(ptr::with_exposed_provenance(from), len)
            }),
            // SAFETY: `out` is ours to fill.
            None => unsafe { copy_checked(from, to.expose_provenance(), len) }
                .map_err(|copied| (from + copied, Loss::Absent)),
        };
        crate::valgrind::mark_defined(out);
        outcome.map_err(|loss| self.lost(loss))
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Violation> {
        let Some((last, rest)) = data.split_last() else {
            return Ok(());
        };
        let bytes = self.at(offset, data.len());
        let start = bytes.start;
        let outcome = match &self.pages {
            // SAFETY: as in `try_read`; the engine writes only to regions that allow local writes.
            Some(pages) => pages.access(bytes, true, || unsafe {
                let to: *mut u8 = ptr::with_exposed_provenance_mut(start);
                to.copy_from_nonoverlapping(rest.as_ptr(), rest.len());
                AtomicU8::from_ptr(to.add(rest.len())).store(*last, Ordering::Release);
            }),
            // SAFETY: by the contract of `on_demand`.
            None => unsafe { copy_checked(data.as_ptr().expose_provenance(), start, data.len()) }
                .map_err(|copied| (start + copied, Loss::Absent)),
        };
        outcome.map_err(|loss| self.lost(loss))
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Violation> {
        let bytes = self.at(offset, 8);
        let start = bytes.start;
        // A zero-based region or window can put an aligned address on an unaligned word.
        if !start.is_multiple_of(8) {
            let mut word = [0; 8];
            self.try_read(offset, &mut word)?;
            let original = u64::from_ne_bytes(word);
            self.write(offset, &operation.apply(original).to_ne_bytes())?;
            return Ok(original);
        }
        let update = || {
            // SAFETY: as in `write`, and the word is aligned.
            let word = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(start)) };
            word.update(Ordering::SeqCst, Ordering::SeqCst, |original| {
                operation.apply(original)
            })
        };
        let outcome = match &self.pages {
            Some(pages) => pages.access(bytes, true, update),
            // The kernel has no call for this, so the word's page is tracked for the moment.
            None => {
                let page = Tracked::new(bytes.clone());
                match fault_in(start, 8, true) {
                    Ok(()) => page.access(bytes, true, update),
                    Err(_) => Err((start, Loss::Absent)),
                }
            }
        };
        outcome.map_err(|loss| self.lost(loss))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_and_words_are_reached_at_any_alignment() {
        for is_pinned in [true, false] {
            let mut words = [0u64; 4];
            // SAFETY: the array outlives it and is not touched meanwhile.
            let memory = unsafe {
                match is_pinned {
                    true => Foreign::pinned(words.as_mut_ptr().cast(), 32, true),
                    false => Foreign::on_demand(words.as_mut_ptr().cast(), 32),
                }
            };
            let memory = memory.unwrap();
            memory.write(8, &7u64.to_ne_bytes()).unwrap();
            assert_eq!(memory.atomic(8, Atomic::FetchAdd(2)), Ok(7));
            assert_eq!(memory.atomic(17, Atomic::Store(5)), Ok(0));
            let mut bytes = [0; 8];
            memory.read(17, &mut bytes);
            assert_eq!(u64::from_ne_bytes(bytes), 5);
            assert_eq!(words[1], 9);
        }
    }

    #[test]
    fn unmapped_memory_is_refused() {
        for len in [8, usize::MAX] {
            // SAFETY: no result comes of it.
            let outcome = unsafe { Foreign::pinned(ptr::without_provenance_mut(16), len, false) };
            assert!(outcome.is_err());
        }
    }
}
