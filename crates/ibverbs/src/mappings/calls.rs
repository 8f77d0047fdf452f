//! The calls that change mappings. Each has the contract of the C library's, which it goes on to call.

use std::ffi::{c_int, c_long, c_void};
use std::ops::Range;

use super::index::Index;
use super::{DISCARDED, MOVED, NO_READ, NO_WRITE, REPLACED, UNMAPPED, losing, mark, next};

type Address = *mut c_void;

/// The kernel acts on whole pages, and refuses an address inside one.
fn pages(start: usize, len: usize) -> Range<usize> {
    // SAFETY: it has no preconditions, and does not allocate.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let end = start.checked_add(len);
    match end.and_then(|end| end.checked_next_multiple_of(page)) {
        Some(end) if start.is_multiple_of(page) => start..end,
        _ => 0..0,
    }
}

fn succeeded(result: &c_long) -> bool {
    *result != -1
}

/// Runs a system call, which returns -1 if it fails, and marks the pages that it takes away.
fn track(number: c_long, arguments: &[usize], call: impl FnOnce() -> c_long) -> c_long {
    if Index::get().is_none() {
        return call();
    }
    match (number, arguments) {
        (libc::SYS_munmap, &[start, len, ..]) => {
            losing(pages(start, len), UNMAPPED, call, succeeded)
        }
        (libc::SYS_mmap, &[start, len, _, flags, ..]) if flags as c_int & libc::MAP_FIXED != 0 => {
            losing(pages(start, len), REPLACED, call, succeeded)
        }
        (libc::SYS_mremap, &[start, len, new_len, flags, target, ..]) => {
            remap(pages(start, len), new_len, flags as c_int, target, call)
        }
        (libc::SYS_mprotect | libc::SYS_pkey_mprotect, &[start, len, allowed, ..]) => {
            protect(pages(start, len), allowed as c_int, call)
        }
        (libc::SYS_madvise, &[start, len, advice, ..]) => match advice as c_int {
            libc::MADV_REMOVE => losing(pages(start, len), DISCARDED, call, succeeded),
            libc::MADV_DONTNEED => discard(pages(start, len), call),
            _ => call(),
        },
        (libc::SYS_shmdt, &[start, ..]) => {
            let segment = segment_at(start).unwrap_or_default();
            losing(segment, UNMAPPED, call, succeeded)
        }
        _ => call(),
    }
}

fn remap(
    old: Range<usize>,
    new_len: usize,
    flags: c_int,
    target: usize,
    call: impl FnOnce() -> c_long,
) -> c_long {
    let kept = pages(old.start, new_len.min(old.len()));
    let may_move =
        flags & libc::MREMAP_MAYMOVE != 0 && (flags != libc::MREMAP_MAYMOVE || new_len > old.len());
    let replaced = match flags & libc::MREMAP_FIXED {
        0 => 0..0,
        _ => pages(target, new_len),
    };
    let has_moved = |result: &c_long| succeeded(result) && *result as usize != old.start;
    let replacing = || losing(replaced, REPLACED, call, succeeded);
    let shrinking = || losing(kept.end..old.end, MOVED, replacing, succeeded);
    let moved = if may_move { kept.clone() } else { 0..0 };
    losing(moved, MOVED, shrinking, has_moved)
}

fn protect(bytes: Range<usize>, allowed: c_int, call: impl FnOnce() -> c_long) -> c_long {
    let denied = match (allowed & libc::PROT_WRITE, allowed & libc::PROT_READ) {
        (0, 0) => NO_READ | NO_WRITE,
        (0, _) => NO_WRITE,
        _ => 0,
    };
    let result = losing(bytes.clone(), denied, call, succeeded);
    if succeeded(&result) {
        mark(&bytes, |marks| marks & !(NO_READ | NO_WRITE) | denied);
    }
    result
}

/// A shared mapping keeps its pages, and the kernel then still reports them as resident.
fn discard(bytes: Range<usize>, call: impl FnOnce() -> c_long) -> c_long {
    let result = call();
    if succeeded(&result) && mark(&bytes, |marks| marks) {
        // SAFETY: it asks for one page, and has room for one answer.
        let is_resident = |address: usize| unsafe {
            let mut answer = 0;
            libc::mincore(address as Address, 1, &mut answer) == 0 && answer & 1 == 1
        };
        let mut page = pages(bytes.start, 1);
        while page.start < bytes.end {
            if !is_resident(page.start) {
                mark(&page, |marks| marks | DISCARDED);
            }
            page = page.end..page.end + page.len();
        }
    }
    result
}

/// The System V segment that is attached there. Allocators do not detach any, so this may allocate.
fn segment_at(start: usize) -> Option<Range<usize>> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let hex = |text| usize::from_str_radix(text, 16).ok();
    let parts = maps.lines().filter_map(|line| {
        let mut fields = line.split([' ', '-']);
        let range = hex(fields.next()?)?..hex(fields.next()?)?;
        let offset = hex(line.split(' ').nth(2)?)?;
        (line.contains("/SYSV") && range.start.wrapping_sub(offset) == start).then_some(range.end)
    });
    Some(start..parts.max()?)
}

/// Each function passes its arguments on as they are, and gives them to `track` as the kernel would get them.
macro_rules! tracked {
    ($($(#[$export:meta])? $number:ident fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $(#[$export])?
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: that is the function's type, and its contract is the caller's.
            let call = || unsafe {
                next!($name: unsafe extern "C" fn($($type),*) -> $result)($($argument),*) as c_long
            };
            track(libc::$number, &[$($argument as usize),*], call) as $result
        }
    )*};
}

// `mremap` and `syscall` are variadic. On Linux their integers are passed as fixed ones are.
tracked! {
    SYS_munmap fn munmap(start: Address, len: usize) -> c_int;
    SYS_mmap fn mmap(start: Address, len: usize, allowed: c_int, flags: c_int, fd: c_int, offset: i64) -> Address;
    SYS_mmap fn mmap64(start: Address, len: usize, allowed: c_int, flags: c_int, fd: c_int, offset: i64) -> Address;
    SYS_mremap fn mremap(start: Address, len: usize, new_len: usize, flags: c_int, target: Address) -> Address;
    SYS_mprotect fn mprotect(start: Address, len: usize, allowed: c_int) -> c_int;
    #[unsafe(no_mangle)] // It is younger than the C library's first version.
    SYS_pkey_mprotect fn pkey_mprotect(start: Address, len: usize, allowed: c_int, key: c_int) -> c_int;
    SYS_madvise fn madvise(start: Address, len: usize, advice: c_int) -> c_int;
    SYS_shmdt fn shmdt(start: Address) -> c_int;
}

/// UCX, libfabric and Open MPI patch the C library's own `munmap` to go through this. So it also
/// sees what the C library does inside itself, in the programs that have a registration cache.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    // SAFETY: that is the function's type, and its contract is the caller's.
    let call = || unsafe {
        next!(syscall: unsafe extern "C-unwind" fn(c_long, ...) -> c_long)(number, a, b, c, d, e, f)
    };
    track(number, &[a, b, c, d, e, f], call)
}
