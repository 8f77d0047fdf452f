//! Keeps track of what a program does to memory that it has registered.
//!
//! We cannot pin pages, so the library takes the place of the C library's calls that give memory up
//! (`calls`, `heap`). They mark the pages in each region before they act, and the device looks at
//! those marks before each copy.
//!
//! Allocators make these calls while they hold their own locks. So nothing here allocates or frees
//! inside such a call, or while it holds a lock that such a call takes.

pub mod calls;
mod heap;
mod index;

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use softroce_proto::rules::Loss;

use crate::object::SpinLock;
use index::Index;

/// No system has smaller pages.
const PAGE_BITS: u32 = 12;

/// What has happened to a page since it was registered. Zero is nothing.
type Marks = u16;

const UNMAPPED: Marks = 1;
const REPLACED: Marks = 1 << 1;
const MOVED: Marks = 1 << 2;
const DISCARDED: Marks = 1 << 3;
const FREED: Marks = 1 << 4;
const NO_READ: Marks = 1 << 5;
const NO_WRITE: Marks = 1 << 6;
/// A part of the page may be in the heap's quarantine.
const PARTLY_FREED: Marks = 1 << 7;
/// The marks of a call that is under way, and may yet fail, are this much further up.
const PENDING_SHIFT: u32 = 8;

const LOSSES: [(Marks, Loss); 6] = [
    (FREED, Loss::Freed),
    (MOVED, Loss::Moved),
    (UNMAPPED, Loss::Unmapped),
    (REPLACED, Loss::Replaced),
    (DISCARDED, Loss::Discarded),
    (NO_READ | NO_WRITE, Loss::Protected),
];

/// The registered bytes, and the marks of their pages.
#[derive(Debug)]
struct Pages {
    bytes: Range<usize>,
    /// In its list in the index, under that list's lock. One buffer may be registered many times.
    place: AtomicUsize,
    /// Held during a copy, so a call that has marked a page knows that no copy still uses it.
    /// Unlocking a mutex would wait until the copy has reached the other core.
    lock: SpinLock,
    marks: UnsafeCell<Box<[Marks]>>,
}

// SAFETY: the marks are reached only under the lock.
unsafe impl Sync for Pages {}

impl Pages {
    /// Lends the marks of the pages that have any of these addresses.
    #[inline]
    fn with_marks<T>(&self, bytes: &Range<usize>, body: impl FnOnce(&mut [Marks]) -> T) -> T {
        self.lock.around(|| {
            // SAFETY: we hold the lock.
            let marks = unsafe { &mut *self.marks.get() };
            body(&mut marks[self.among(bytes)])
        })
    }

    /// The indexes of the pages that have any of these addresses.
    fn among(&self, bytes: &Range<usize>) -> Range<usize> {
        let shared = overlap(&self.bytes, bytes);
        let index = |address: usize| (address >> PAGE_BITS) - (self.bytes.start >> PAGE_BITS);
        match shared.is_empty() {
            true => 0..0,
            false => index(shared.start)..index(shared.end - 1) + 1,
        }
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// A range of the program's addresses that is tracked until this is dropped.
#[derive(Debug)]
pub struct Tracked(Arc<Pages>);

impl Tracked {
    pub fn new(bytes: Range<usize>) -> Tracked {
        let count = bytes.end.div_ceil(1 << PAGE_BITS) - (bytes.start >> PAGE_BITS);
        let pages = Arc::new(Pages {
            bytes,
            place: AtomicUsize::new(0),
            lock: SpinLock::new(),
            marks: UnsafeCell::new(vec![0; count].into()),
        });
        Index::get_or_create().insert(Arc::clone(&pages));
        Tracked(pages)
    }

    /// Runs `copy` if these bytes are still the ones that were registered. Otherwise gives the
    /// first that is not, and why.
    #[inline]
    pub fn access<T>(
        &self,
        bytes: Range<usize>,
        writes: bool,
        copy: impl FnOnce() -> T,
    ) -> Result<T, (usize, Loss)> {
        self.0.with_marks(&bytes, |marks| {
            if marks.iter().any(|marks| *marks != 0) {
                check(marks, bytes.clone(), writes)?;
            }
            Ok(copy())
        })
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        Index::get().inspect(|index| index.remove(&self.0));
    }
}

#[cold]
fn check(marks: &mut [Marks], bytes: Range<usize>, writes: bool) -> Result<(), (usize, Loss)> {
    let harmless = if writes { 0 } else { NO_WRITE };
    for (marks, number) in marks.iter_mut().zip(bytes.start >> PAGE_BITS..) {
        let page = number << PAGE_BITS..(number + 1) << PAGE_BITS;
        let used = overlap(&page, &bytes);
        let present = (*marks | *marks >> PENDING_SHIFT) & !harmless;
        if let Some((_, loss)) = LOSSES.iter().find(|(mark, _)| present & mark != 0) {
            return Err((used.start, *loss));
        }
        if *marks & PARTLY_FREED != 0 {
            if heap::first_freed(&page).is_none() {
                *marks &= !PARTLY_FREED;
            } else if let Some(address) = heap::first_freed(&used) {
                return Err((address, Loss::Freed));
            }
        }
    }
    Ok(())
}

/// Changes the marks of each registered page among these addresses, and says whether there is one.
fn mark(bytes: &Range<usize>, change: impl Fn(Marks) -> Marks) -> bool {
    let mut is_registered = false;
    Index::visit(bytes, |pages| {
        is_registered = true;
        pages.with_marks(bytes, |marks| {
            marks.iter_mut().for_each(|marks| *marks = change(*marks));
        });
    });
    is_registered
}

/// Runs a call that takes these pages away, if `took_effect` says so of its result.
///
/// Another thread may map and register the same addresses as soon as the call has acted. Those
/// pages have no pending mark, and so stay as they are.
fn losing<T>(
    bytes: Range<usize>,
    loss: Marks,
    call: impl FnOnce() -> T,
    took_effect: impl FnOnce(&T) -> bool,
) -> T {
    let pending = loss << PENDING_SHIFT;
    let is_registered = loss != 0 && mark(&bytes, |marks| marks | pending);
    let result = call();
    if is_registered {
        let lasting = if took_effect(&result) { loss } else { 0 };
        mark(&bytes, |marks| {
            marks & !pending | marks >> PENDING_SHIFT & lasting
        });
    }
    result
}

/// The definition of a function that the program would call without us.
macro_rules! next {
    ($name:ident: $type:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static ADDRESS: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        extern "C" fn look_up() {
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            // SAFETY: it is a string.
            ADDRESS.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name) }, Relaxed);
        }
        // At loading, since `dlsym` clears the program's `dlerror`, and is not safe in a signal handler.
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOADING: extern "C" fn() = look_up;
        if ADDRESS.load(Relaxed).is_null() {
            look_up();
        }
        std::mem::transmute::<*mut std::ffi::c_void, $type>(ADDRESS.load(Relaxed))
    }};
}
pub(crate) use next;
