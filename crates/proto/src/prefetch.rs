//! Asks for cache lines ahead of their use, so that the wait overlaps with other work.
//!
//! Any address will do, since a prefetch changes nothing and never faults.

const LINE: usize = 64;
/// The cache that is nearest to the core.
const NEAREST: i32 = 0;

/// Starts to fetch these bytes.
#[inline]
pub fn prefetch(start: *const u8, len: usize) {
    for offset in (0..len).step_by(LINE) {
        branches::prefetch_read_data::<_, NEAREST>(start.wrapping_add(offset));
    }
}

/// The same for one line, which is taken from the other cores.
#[inline]
pub fn prefetch_to_write(line: *const u8) {
    branches::prefetch_write_data::<_, NEAREST>(line);
}

/// The same for where `count` items will be added to a list, but not those that are next.
#[inline]
pub fn prefetch_spare<T>(list: &[T], count: usize) {
    let (end, len) = (list.as_ptr_range().end.cast::<u8>(), count * size_of::<T>());
    for offset in (2 * len..3 * len).step_by(LINE) {
        prefetch_to_write(end.wrapping_add(offset));
    }
}

/// The same for the next frame, whose second half waits if it is long.
#[inline]
pub fn prefetch_frame(start: *const u8, len: usize) -> Option<Upcoming> {
    const AT_ONCE: usize = 2176;
    prefetch(start, len.min(AT_ONCE));
    (len > AT_ONCE).then(|| Upcoming {
        start: start.wrapping_add(AT_ONCE),
        // More would push the frame in hand out of the cache.
        len: AT_ONCE.min(len - AT_ONCE),
    })
}

/// The part of the next frame that is fetched into the cache once this one's ICRC is computed.
///
/// A processor has only so many cache lines under way, and stands still if it is asked for more.
#[derive(Clone, Copy, Debug)]
pub struct Upcoming {
    start: *const u8,
    len: usize,
}

impl Upcoming {
    #[inline]
    pub fn fetch(self) {
        prefetch(self.start, self.len);
    }
}
