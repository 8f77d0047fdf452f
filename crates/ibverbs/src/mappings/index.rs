//! Finds the regions that have an address. Each `free` asks, so it takes no lock to find none.
//!
//! Regions are sorted into levels by size. Each level cuts the address space into blocks that are
//! at least as large as its regions, and a hash table lists the regions that start in each block.

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Once};
use std::{io, mem, ptr};

use softroce_proto::sync::Mutex;

use super::heap::Quarantine;
use super::{PAGE_BITS, Pages, overlap};
use crate::failure::set_errno;

const BUCKETS: usize = 1 << 13;
/// Each level's blocks are 16 times as large as those of the one before.
const LEVEL_STEP: u32 = 4;

static CURRENT: AtomicPtr<Index> = AtomicPtr::new(ptr::null_mut());

#[derive(Default)]
struct Bucket {
    /// No region has an address outside these bounds, which grow until the list is empty.
    start: AtomicUsize,
    end: AtomicUsize,
    regions: Mutex<Vec<Arc<Pages>>>,
}

pub struct Index {
    /// Bit N is set if a level with blocks of 2^N bytes has had a region.
    levels: AtomicU64,
    buckets: Box<[Bucket]>,
    pub quarantine: Option<Quarantine>,
}

impl Index {
    /// `None` until the process registers memory.
    #[inline]
    pub fn get() -> Option<&'static Index> {
        // SAFETY: it is never freed.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    pub fn get_or_create() -> &'static Index {
        /// The child has none of the regions, and another thread may have held a lock.
        extern "C" fn reset_after_fork() {
            CURRENT.store(ptr::null_mut(), Release);
        }
        static HOOK: Once = Once::new();
        loop {
            if let Some(index) = Index::get() {
                return index;
            }
            // SAFETY: the library is never unloaded.
            HOOK.call_once(|| unsafe {
                libc::pthread_atfork(None, None, Some(reset_after_fork));
            });
            let new = Box::into_raw(Box::new(Index {
                levels: AtomicU64::new(0),
                buckets: (0..BUCKETS).map(|_| Bucket::default()).collect(),
                quarantine: Quarantine::for_this_allocator(),
            }));
            if (CURRENT.compare_exchange(ptr::null_mut(), new, Release, Relaxed)).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn bucket(&self, level: u32, block: usize) -> &Bucket {
        // The levels start at different places in the table.
        &self.buckets[block.wrapping_add(level as usize * 613) % BUCKETS]
    }

    fn place_of(&self, pages: &Pages) -> (u32, &Bucket) {
        let bits = pages.bytes.len().next_power_of_two().ilog2();
        let level = bits.max(PAGE_BITS).next_multiple_of(LEVEL_STEP);
        (level, self.bucket(level, pages.bytes.start >> level))
    }

    pub fn insert(&self, pages: Arc<Pages>) {
        let (level, bucket) = self.place_of(&pages);
        self.levels.fetch_or(1 << level, Release);
        // The list grows into this, which is allocated and freed outside the lock.
        let mut larger = Vec::new();
        loop {
            let mut regions = bucket.regions.lock();
            let len = regions.len();
            if len < larger.capacity() {
                larger.append(&mut regions);
                mem::swap(&mut *regions, &mut larger);
            }
            if len < regions.capacity() {
                let Range { start, end } = pages.bytes;
                let lowest = match len {
                    0 => start,
                    _ => start.min(bucket.start.load(Relaxed)),
                };
                bucket.start.store(lowest, Release);
                bucket.end.fetch_max(end, Release);
                pages.place.store(len, Relaxed);
                return regions.push(pages);
            }
            drop(regions);
            larger = Vec::with_capacity(2 * len + 1);
        }
    }

    /// The caller's reference keeps the pages from being freed under the lock.
    pub fn remove(&self, pages: &Arc<Pages>) {
        let (_, bucket) = self.place_of(pages);
        let mut regions = bucket.regions.lock();
        let place = pages.place.load(Relaxed);
        // It is not there if it was registered before a fork.
        if regions.get(place).is_some_and(|it| Arc::ptr_eq(it, pages)) {
            regions.swap_remove(place);
            (regions.get(place)).inspect(|moved| moved.place.store(place, Relaxed));
        }
        if regions.is_empty() {
            bucket.end.store(0, Release);
        }
    }

    /// Calls `visit` at least once for each region that has any of these addresses.
    #[inline]
    pub fn visit(bytes: &Range<usize>, mut visit: impl FnMut(&Pages)) {
        let Some(index) = Index::get().filter(|_| !bytes.is_empty()) else {
            return;
        };
        let mut levels = index.levels.load(Acquire);
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            // A region may reach in from the block before.
            let blocks = (bytes.start >> level).saturating_sub(1)..((bytes.end - 1) >> level) + 1;
            for block in blocks.take(BUCKETS) {
                let bucket = index.bucket(level, block);
                if bytes.start < bucket.end.load(Acquire) && bucket.start.load(Acquire) < bytes.end
                {
                    bucket.visit(bytes, &mut visit);
                }
            }
        }
    }
}

impl Bucket {
    fn visit(&self, bytes: &Range<usize>, visit: &mut dyn FnMut(&Pages)) {
        // Waiting for a lock can change errno, which holds the outcome of the program's call.
        let errno = io::Error::last_os_error().raw_os_error();
        for pages in self.regions.lock().iter() {
            if !overlap(&pages.bytes, bytes).is_empty() {
                visit(pages);
            }
        }
        set_errno(errno.unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::super::Tracked;
    use super::*;

    #[test]
    fn it_finds_exactly_the_regions_that_overlap() {
        // No process has memory up here.
        const BASE: usize = 1 << 62;
        let mut random = fastrand::Rng::with_seed(1);
        let mut range = || {
            let (start, bits) = (BASE + random.usize(..1 << 27), random.u32(1..27));
            start..start + random.usize(1..1 << bits)
        };
        let mut regions = Vec::from_iter((0..400).map(|_| Tracked::new(range())));
        regions.retain(|it| it.0.bytes.start % 4 > 0);
        for _ in 0..500 {
            let (asked, mut found) = (range(), Vec::with_capacity(1 << 12));
            Index::visit(&asked, |pages| found.push(ptr::from_ref(pages)));
            let overlaps = |it: &&Tracked| !overlap(&it.0.bytes, &asked).is_empty();
            let expected = regions.iter().filter(overlaps);
            let mut expected = Vec::from_iter(expected.map(|it| Arc::as_ptr(&it.0)));
            expected.sort();
            found.sort();
            found.dedup();
            assert_eq!(found, expected, "{asked:x?}");
        }
    }
}
