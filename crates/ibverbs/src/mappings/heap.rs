//! `free` and `realloc`. glibc gives memory back to the kernel without a call that we could see.
//! Other allocators call `munmap` or `madvise`, and need nothing here.
//!
//! A small block stays mapped when it is freed, and a registration cache rightly uses its region
//! again once `malloc` has reused the block. So such a block is kept from `malloc` for a while:
//! during that time any access to it is a mistake.

use std::collections::VecDeque;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};

use softroce_proto::sync::Mutex;

use super::index::Index;
use super::{FREED, PARTLY_FREED, mark, next, overlap};

const MAX_BLOCKS: usize = 256;
const MAX_BYTES: usize = 16 << 20;
/// In the size word before each of glibc's blocks: the block is a mapping of its own.
const IS_MAPPING: usize = 2;
const FLAGS: usize = 7;

/// The freed blocks that were registered, oldest first.
pub struct Quarantine(Mutex<VecDeque<Range<usize>>>);

impl Quarantine {
    /// `None` unless the blocks that reach our `free` are glibc's.
    pub fn for_this_allocator() -> Option<Quarantine> {
        // SAFETY: the name is a string, and `dladdr` fills the structure if it succeeds.
        let library_of = |name: &CStr| unsafe {
            let mut found = MaybeUninit::uninit();
            let function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
            (libc::dladdr(function, found.as_mut_ptr()) != 0).then(|| found.assume_init().dli_fbase)
        };
        let is_glibc = library_of(c"free")? == library_of(c"gnu_get_libc_version")?;
        is_glibc.then(|| Quarantine(Mutex::new(VecDeque::with_capacity(MAX_BLOCKS + 1))))
    }

    /// # Safety
    ///
    /// The program must have given the block up.
    unsafe fn admit(&self, block: Range<usize>) {
        let mut blocks = self.0.lock();
        let mut due = match blocks.iter().position(|other| *other == block) {
            // It is freed twice, which glibc must see.
            Some(place) => [blocks.remove(place), Some(block.clone())],
            None => {
                blocks.push_back(block.clone());
                [Self::take_excess(&mut blocks), None]
            }
        };
        drop(blocks);
        mark(&block, |marks| marks | PARTLY_FREED);
        while due[0].is_some() {
            for old in due.into_iter().flatten() {
                // SAFETY: the program has freed it.
                unsafe { release(ptr::with_exposed_provenance_mut(old.start)) };
            }
            due = [Self::take_excess(&mut self.0.lock()), None];
        }
    }

    /// The newest block stays, however large it is.
    fn take_excess(blocks: &mut VecDeque<Range<usize>>) -> Option<Range<usize>> {
        let bytes: usize = blocks.iter().map(Range::len).sum();
        let is_full = blocks.len() > MAX_BLOCKS || (bytes > MAX_BYTES && blocks.len() > 1);
        blocks.pop_front_if(|_| is_full)
    }
}

/// One of these addresses that is in quarantine.
pub fn first_freed(bytes: &Range<usize>) -> Option<usize> {
    let blocks = Index::get()?.quarantine.as_ref()?.0.lock();
    let shared = blocks.iter().map(|block| overlap(block, bytes));
    shared.filter_map(|mut shared| shared.next()).min()
}

/// A block of glibc's that has registered bytes.
struct Registered {
    bytes: Range<usize>,
    is_mapping: bool,
    quarantine: &'static Quarantine,
}

/// # Safety
///
/// `block` must be null or come from `malloc`.
#[inline]
unsafe fn registered(block: *mut c_void) -> Option<Registered> {
    let quarantine = Index::get()?.quarantine.as_ref()?;
    // SAFETY: the word before a block of glibc's is its size, with flags.
    let word = unsafe { ptr::NonNull::new(block)?.cast::<usize>().sub(1).read() };
    let (start, is_mapping) = (block.expose_provenance(), word & IS_MAPPING != 0);
    let overhead = size_of::<usize>() * (1 + usize::from(is_mapping));
    let bytes = start..start.saturating_add((word & !FLAGS).saturating_sub(overhead));
    let mut is_registered = false;
    Index::visit(&bytes, |_| is_registered = true);
    is_registered.then_some(Registered {
        bytes,
        is_mapping,
        quarantine,
    })
}

/// The real `free`. Looking it up may call ours, and that block is then not freed.
unsafe fn release(block: *mut c_void) {
    static FREE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    static IS_SOUGHT: AtomicBool = AtomicBool::new(false);
    // SAFETY: that is the function's type, and its contract is the caller's.
    unsafe {
        if FREE.load(Relaxed).is_null() && !IS_SOUGHT.swap(true, Relaxed) {
            FREE.store(libc::dlsym(libc::RTLD_NEXT, c"free".as_ptr()), Relaxed);
        }
        let free: Option<unsafe extern "C" fn(*mut c_void)> =
            std::mem::transmute(FREE.load(Relaxed));
        free.inspect(|free| shrinking_heap(|| free(block)));
    }
}

/// Runs a call that may give the top of the heap back to the kernel, with blocks that have left the quarantine.
#[inline]
fn shrinking_heap<T>(call: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        /// What `sbrk(0)` returns. Registration caches patch that function.
        safe static __curbrk: AtomicUsize;
    }
    let before = __curbrk.load(Relaxed);
    let result = call();
    // A page that had no freed block belongs to a region that another thread has only just registered.
    mark(&(__curbrk.load(Relaxed)..before), |marks| {
        match marks & PARTLY_FREED {
            0 => marks,
            _ => marks | FREED,
        }
    });
    result
}

unsafe extern "C" fn tracked_free(block: *mut c_void) {
    // SAFETY: it comes from `malloc`, and the program gives it up.
    unsafe {
        match registered(block) {
            None => release(block),
            Some(it) if it.is_mapping => {
                mark(&it.bytes, |marks| marks | FREED);
                release(block);
            }
            Some(it) => it.quarantine.admit(it.bytes),
        }
    }
}

unsafe extern "C" fn tracked_realloc(block: *mut c_void, len: usize) -> *mut c_void {
    type Realloc = unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void;
    // SAFETY: it comes from `malloc`, and the new block is the larger one.
    unsafe {
        let realloc = next!(realloc: Realloc);
        match registered(block) {
            None => shrinking_heap(|| realloc(block, len)),
            Some(_) if len == 0 => {
                tracked_free(block);
                ptr::null_mut()
            }
            Some(it) if len <= it.bytes.len() => block,
            Some(it) => {
                let larger = realloc(ptr::null_mut(), len);
                if !larger.is_null() {
                    larger.copy_from_nonoverlapping(block, it.bytes.len());
                    tracked_free(block);
                }
                larger
            }
        }
    }
}

/// The compiler must not bind our own `free` to these: our `malloc` may be the program's.
macro_rules! opaque {
    ($($name:ident => $function:ident;)*) => {$(
        #[cfg(not(test))]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            cfg_select! {
                target_arch = "x86_64" => { std::arch::naked_asm!("jmp {}", sym $function) }
                target_arch = "aarch64" => { std::arch::naked_asm!("b {}", sym $function) }
                target_arch = "riscv64" => { std::arch::naked_asm!("tail {}", sym $function) }
            }
        }
    )*};
}

opaque! {
    free => tracked_free;
    realloc => tracked_realloc;
}
