//! The calls that open a file, or ask about one.
//!
//! `open` is variadic. On Linux its mode is passed as a fixed argument is.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use libc::{AT_FDCWD, FILE};

use super::interpose;
use super::paths::Place;
use crate::failure::set_errno;

type Text = *const c_char;
type Stat = *mut libc::stat;

/// Makes the call for the stand-in, if the path is one of ours.
unsafe fn redirect<T>(folder: c_int, path: Text, call: impl FnOnce(Text) -> T) -> T {
    // SAFETY: it is the program's path.
    match unsafe { Place::of(folder, path) } {
        Some(place) => call(place.stand_in().as_ptr()),
        None => call(path),
    }
}

unsafe fn opening(
    folder: c_int,
    path: Text,
    flags: c_int,
    call: impl FnOnce(Text) -> c_int,
) -> c_int {
    // SAFETY: it is the program's path.
    let Some(place) = (unsafe { Place::of(folder, path) }) else {
        return call(path);
    };
    match place.open(flags) {
        Some(outcome) => outcome.map_err(set_errno).unwrap_or(-1),
        None => call(place.stand_in().as_ptr()),
    }
}

unsafe fn stream(path: Text, mode: Text, call: impl FnOnce(Text) -> *mut FILE) -> *mut FILE {
    // SAFETY: both are the program's strings.
    unsafe {
        let Some(place) = Place::of(AT_FDCWD, path) else {
            return call(path);
        };
        let writes = (CStr::from_ptr(mode).to_bytes().iter()).any(|it| b"wa+".contains(it));
        match place.open(libc::O_CLOEXEC | if writes { libc::O_RDWR } else { 0 }) {
            Some(outcome) => {
                (outcome.map_err(set_errno)).map_or(null_mut(), |it| libc::fdopen(it, mode))
            }
            None => call(place.stand_in().as_ptr()),
        }
    }
}

/// `call` fills a structure that has its inode number at `inode`.
unsafe fn describe(place: &Place, inode: *mut u64, call: impl FnOnce(Text) -> c_int) -> c_int {
    let result = call(place.stand_in().as_ptr());
    if let Some(number) = place.inode().filter(|_| result == 0) {
        // SAFETY: the call has just written there.
        unsafe { inode.write(number) };
    }
    result
}

fn inode_in(out: Stat) -> *mut u64 {
    out.wrapping_byte_add(std::mem::offset_of!(libc::stat, st_ino))
        .cast()
}

unsafe fn by_path(
    folder: c_int,
    path: Text,
    inode: *mut u64,
    call: impl FnOnce(Text) -> c_int,
) -> c_int {
    // SAFETY: they are the program's path and structure.
    unsafe {
        match Place::of(folder, path) {
            Some(place) => describe(&place, inode, call),
            None => call(path),
        }
    }
}

unsafe fn by_descriptor(file: c_int, out: Stat, call: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: it is the program's structure.
    unsafe {
        let result = call();
        // Ours have no links, which spares most others the search.
        let is_unlinked = result == 0 && (*out).st_nlink == 0;
        match is_unlinked.then(|| Place::of(file, c"".as_ptr())).flatten() {
            Some(place) => describe(&place, inode_in(out), |path| libc::stat(path, out)),
            None => result,
        }
    }
}

unsafe fn resolve(
    path: Text,
    out: *mut c_char,
    call: impl FnOnce(Text) -> *mut c_char,
) -> *mut c_char {
    // SAFETY: it is the program's path, and `out` has room for any path.
    unsafe {
        match Place::of(AT_FDCWD, path) {
            None => call(path),
            Some(place) if place.node.is_none() => call(place.stand_in().as_ptr()),
            Some(place) if out.is_null() => libc::strdup(place.c_path().as_ptr()),
            Some(place) => libc::strcpy(out, place.c_path().as_ptr()),
        }
    }
}

interpose! {
    [open open64] (path: Text, flags: c_int, mode: c_uint) -> c_int =
        |real| opening(AT_FDCWD, path, flags, |path| real(path, flags, mode));
    [__open_2 __open64_2] (path: Text, flags: c_int) -> c_int =
        |real| opening(AT_FDCWD, path, flags, |path| real(path, flags));
    [openat openat64] (at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int =
        |real| opening(at, path, flags, |path| real(at, path, flags, mode));
    [__openat_2 __openat64_2] (at: c_int, path: Text, flags: c_int) -> c_int =
        |real| opening(at, path, flags, |path| real(at, path, flags));
    [fopen fopen64] (path: Text, mode: Text) -> *mut FILE =
        |real| stream(path, mode, |path| real(path, mode));

    [stat stat64 lstat lstat64] (path: Text, out: Stat) -> c_int =
        |real| by_path(AT_FDCWD, path, inode_in(out), |path| real(path, out));
    [fstatat fstatat64] (at: c_int, path: Text, out: Stat, flags: c_int) -> c_int =
        |real| by_path(at, path, inode_in(out), |path| real(at, path, out, flags));
    [fstat fstat64] (file: c_int, out: Stat) -> c_int =
        |real| by_descriptor(file, out, || real(file, out));
    [statx] (at: c_int, path: Text, flags: c_int, mask: c_uint, out: *mut libc::statx) -> c_int = |real| {
        let inode = out.wrapping_byte_add(std::mem::offset_of!(libc::statx, stx_ino)).cast();
        by_path(at, path, inode, |path| real(at, path, flags, mask, out))
    };
    // Programs built for glibc before 2.33, as wheels and conda's are, call these.
    [__xstat __xstat64 __lxstat __lxstat64] (layout: c_int, path: Text, out: Stat) -> c_int =
        |real| by_path(AT_FDCWD, path, inode_in(out), |path| real(layout, path, out));
    [__fxstatat __fxstatat64] (layout: c_int, at: c_int, path: Text, out: Stat, flags: c_int) -> c_int =
        |real| by_path(at, path, inode_in(out), |path| real(layout, at, path, out, flags));
    [__fxstat __fxstat64] (layout: c_int, file: c_int, out: Stat) -> c_int =
        |real| by_descriptor(file, out, || real(layout, file, out));

    [access eaccess euidaccess] (path: Text, mode: c_int) -> c_int =
        |real| redirect(AT_FDCWD, path, |path| real(path, mode));
    [faccessat] (at: c_int, path: Text, mode: c_int, flags: c_int) -> c_int =
        |real| redirect(at, path, |path| real(at, path, mode, flags));
    [readlink listxattr llistxattr] (path: Text, out: *mut c_char, len: usize) -> isize =
        |real| redirect(AT_FDCWD, path, |path| real(path, out, len));
    [readlinkat] (at: c_int, path: Text, out: *mut c_char, len: usize) -> isize =
        |real| redirect(at, path, |path| real(at, path, out, len));
    [getxattr lgetxattr] (path: Text, name: Text, out: *mut c_void, len: usize) -> isize =
        |real| redirect(AT_FDCWD, path, |path| real(path, name, out, len));

    [realpath] (path: Text, out: *mut c_char) -> *mut c_char = |real| match out.is_null() {
        // Before glibc 2.36, `real` is the oldest version, which does not allocate its result.
        true => canonicalize_file_name(path),
        false => resolve(path, out, |path| real(path, out)),
    };
    [__realpath_chk] (path: Text, out: *mut c_char, len: usize) -> *mut c_char =
        |real| resolve(path, out, |path| real(path, out, len));
    [canonicalize_file_name] (path: Text) -> *mut c_char =
        |real| resolve(path, null_mut(), |path| real(path));
}
