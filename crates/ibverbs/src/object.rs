//! What the program holds pointers to.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::time::Timespec;

use crate::failure::{Result, refuse};

/// A pointer to something that lives until the program destroys it.
#[repr(transparent)]
pub struct Ref<T>(NonNull<T>);

// SAFETY: verbs objects may be used from any thread. What changes in them is behind a lock, or is a
// C field that the manual pages leave to one call at a time.
unsafe impl<T> Send for Ref<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ref<T> {}

impl<T> Ref<T> {
    /// It lives until [`Ref::free`].
    pub fn new(value: T) -> Ref<T> {
        Ref(NonNull::from(Box::leak(Box::new(value))))
    }

    pub fn address(self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// # Safety
    ///
    /// A `U` must lie so many bytes from here, in the same allocation.
    pub unsafe fn moved<U>(self, bytes: isize) -> Ref<U> {
        // SAFETY: the caller's.
        Ref(unsafe { self.0.byte_offset(bytes) }.cast())
    }

    /// # Safety
    ///
    /// It must come from [`Ref::new`], and no copy of it may be used again. So take it out of the
    /// registry and the event queues first.
    pub unsafe fn free(self) {
        // SAFETY: the caller's.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T> Deref for Ref<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: it lives until `free`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Clone for Ref<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ref<T> {}

impl<T> PartialEq for Ref<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// Counts what depends on an object: each dependant keeps a clone.
#[derive(Clone, Default)]
pub struct Users(Arc<()>);

impl Users {
    pub fn check_none(&self, kinds: &str) -> Result<()> {
        match Arc::strong_count(&self.0) - 1 {
            0 => Ok(()),
            count => refuse(
                libc::EBUSY,
                format!("it is still used by {count} {kinds}; destroy those first"),
            ),
        }
    }
}

/// The program's array, which may be null if it is empty.
///
/// # Safety
///
/// `start` must lead to `len` values that outlive the result.
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller's.
        false => unsafe { std::slice::from_raw_parts(start, len) },
    }
}

/// A C string in an array.
pub fn text<const N: usize>(text: &str) -> [u8; N] {
    let mut array = [0; N];
    array
        .iter_mut()
        .take(N - 1)
        .zip(text.bytes())
        .for_each(|(place, byte)| *place = byte);
    array
}

/// A lock that one call may take and another free. To free it costs no atomic exchange.
#[derive(Debug)]
pub struct SpinLock(AtomicBool);

impl SpinLock {
    pub const fn new() -> SpinLock {
        SpinLock(AtomicBool::new(false))
    }

    pub fn lock(&self) {
        if self.0.swap(true, Ordering::Acquire) {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        const YIELDS: u64 = 100;
        const PAUSE: Timespec = Timespec {
            tv_sec: 0,
            tv_nsec: 50_000,
        };
        for turn in (0..).take_while(|_| self.0.swap(true, Ordering::Acquire)) {
            match turn < YIELDS {
                true => std::thread::yield_now(),
                // A yield lets no thread of a lower priority run, and one may hold the lock.
                // The C library's sleep could cancel the thread.
                false => _ = rustix::thread::nanosleep(&PAUSE),
            }
        }
    }

    /// Runs `body` under the lock.
    #[inline]
    pub fn around<T>(&self, body: impl FnOnce() -> T) -> T {
        struct Held<'a>(&'a SpinLock);
        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.unlock();
            }
        }
        self.lock();
        let _held = Held(self);
        body()
    }

    pub fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}
