//! The calls that list a folder, or enter one.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_long, c_void};
use std::ptr::null_mut;

use libc::{AT_FDCWD, DIR, dirent};

use super::interpose;
use super::paths::{Place, has_word, inode_of};
use crate::failure::set_errno;
use crate::sysfs::{self, Node};

type Text = *const c_char;
type Filter = Option<unsafe extern "C" fn(*const dirent) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// Our kind of `DIR`.
#[repr(C)]
struct Listing {
    /// The C library's kind begins with a descriptor, which is never negative.
    mark: c_int,
    descriptor: c_int,
    entries: Vec<dirent>,
    next: Cell<usize>,
}

const MARK: c_int = -0x5352;

fn entries_of(folder: &str) -> Vec<dirent> {
    let dots = [".", ".."].map(|name| (name.to_owned(), Node::Folder));
    let entry = |(name, node): (String, Node)| dirent {
        d_ino: inode_of(&format!("{folder}/{name}")),
        d_off: 0,
        d_reclen: size_of::<dirent>() as u16,
        d_type: match node {
            Node::Folder => libc::DT_DIR,
            Node::CharacterDevice => libc::DT_CHR,
            Node::File(_) => libc::DT_REG,
        },
        d_name: crate::object::text(&name).map(|byte| byte as c_char),
    };
    Vec::from_iter(dots.into_iter().chain(sysfs::list(folder)).map(entry))
}

impl Listing {
    fn open(folder: &str, descriptor: c_int) -> *mut DIR {
        let listing = Listing {
            mark: MARK,
            descriptor,
            entries: entries_of(folder),
            next: Cell::new(0),
        };
        Box::into_raw(Box::new(listing)).cast()
    }

    /// # Safety
    ///
    /// It must be null, or an open `DIR` of either kind.
    unsafe fn of<'a>(folder: *mut DIR) -> Option<&'a Listing> {
        // SAFETY: the caller's.
        unsafe { (*folder.cast::<c_int>().as_ref()? == MARK).then(|| &*folder.cast()) }
    }

    fn read(&self) -> Option<&dirent> {
        let entry = self.entries.get(self.next.get());
        entry.inspect(|_| self.next.update(|next| next + 1))
    }
}

fn is_folder(place: &Place) -> bool {
    matches!(place.node, Some(Node::Folder))
}

/// The program frees the list and each entry.
unsafe fn scan(folder: &str, out: *mut *mut *mut dirent, filter: Filter, order: Order) -> c_int {
    // SAFETY: the functions are the program's, and each block has room for what is put in it.
    unsafe {
        let mut entries = entries_of(folder);
        entries.retain(|entry| filter.is_none_or(|filter| filter(entry) != 0));
        let list: *mut *mut dirent = libc::calloc(entries.len() + 1, size_of::<usize>()).cast();
        for (index, entry) in entries.iter().enumerate() {
            let copy: *mut dirent = libc::malloc(size_of::<dirent>()).cast();
            assert!(!list.is_null() && !copy.is_null(), "out of memory");
            copy.write(*entry);
            list.add(index).write(copy);
        }
        if order.is_some() {
            libc::qsort(list.cast(), entries.len(), size_of::<usize>(), order);
        }
        out.write(list);
        entries.len() as c_int
    }
}

/// `glob_t`, whose functions `glob` calls in place of its own if it is told to.
#[repr(C)]
struct Glob {
    found: [usize; 3],
    flags: c_int,
    functions: [*const c_void; 5],
}

fn enter(place: Place) -> c_int {
    let outcome = rustix::process::chdir(place.stand_in());
    let outcome = outcome.map_err(|error| set_errno(error.raw_os_error()));
    outcome.map(|()| place.note_entered()).map_or(-1, |()| 0)
}

interpose! {
    [opendir] (path: Text) -> *mut DIR = |real| match Place::of(AT_FDCWD, path) {
        None => real(path),
        Some(place) => match is_folder(&place).then(|| place.open(libc::O_CLOEXEC)).flatten() {
            Some(opened) => (opened.map_err(set_errno)).map_or(null_mut(), |it| Listing::open(&place.path, it)),
            None => real(place.stand_in().as_ptr()),
        },
    };
    [fdopendir] (file: c_int) -> *mut DIR = |real| match Place::of(file, c"".as_ptr()).filter(is_folder) {
        Some(place) => Listing::open(&place.path, file),
        None => real(file),
    };
    [closedir] (folder: *mut DIR) -> c_int = |real| match Listing::of(folder) {
        Some(_) => libc::close(Box::from_raw(folder.cast::<Listing>()).descriptor),
        None => real(folder),
    };
    [readdir readdir64] (folder: *mut DIR) -> Option<&'static dirent> =
        |real| Listing::of(folder).map_or_else(|| real(folder), Listing::read);
    [readdir_r readdir64_r] (folder: *mut DIR, room: *mut dirent, out: *mut *mut dirent) -> c_int =
        |real| Listing::of(folder).map_or_else(|| real(folder, room, out), |listing| {
            out.write(listing.read().map(|entry| room.write(*entry)).map_or(null_mut(), |()| room));
            0
        });
    [dirfd] (folder: *mut DIR) -> c_int =
        |real| Listing::of(folder).map_or_else(|| real(folder), |listing| listing.descriptor);
    [rewinddir] (folder: *mut DIR) -> () =
        |real| Listing::of(folder).map_or_else(|| real(folder), |listing| listing.next.set(0));
    [telldir] (folder: *mut DIR) -> c_long =
        |real| Listing::of(folder).map_or_else(|| real(folder), |listing| listing.next.get() as c_long);
    [seekdir] (folder: *mut DIR, place: c_long) -> () =
        |real| Listing::of(folder).map_or_else(|| real(folder, place), |listing| listing.next.set(place as usize));

    [scandir scandir64] (path: Text, out: *mut *mut *mut dirent, filter: Filter, order: Order) -> c_int =
        |real| match Place::of(AT_FDCWD, path) {
            Some(place) if is_folder(&place) => scan(&place.path, out, filter, order),
            Some(place) => real(place.stand_in().as_ptr(), out, filter, order),
            None => real(path, out, filter, order),
        };
    [glob glob64] (pattern: Text, flags: c_int, on_error: *const c_void, out: *mut Glob) -> c_int = |real| {
        if flags & libc::GLOB_ALTDIRFUNC != 0 || !has_word(pattern) {
            return real(pattern, flags, on_error, out);
        }
        let (stat, lstat) = (libc::stat as *const c_void, libc::lstat as *const c_void);
        (*out).functions = [closedir as _, readdir as _, opendir as _, lstat, stat];
        real(pattern, flags | libc::GLOB_ALTDIRFUNC, on_error, out)
    };

    [chdir] (path: Text) -> c_int = |real| Place::of(AT_FDCWD, path).map_or_else(|| real(path), enter);
    [fchdir] (file: c_int) -> c_int = |real| Place::of(file, c"".as_ptr()).map_or_else(|| real(file), enter);
    [getcwd] (out: *mut c_char, len: usize) -> *mut c_char = |real| {
        let Some(path) = Place::of(AT_FDCWD, c".".as_ptr()).map(|place| place.c_path()) else {
            return real(out, len);
        };
        let needed = path.count_bytes() + 1;
        if len < needed && !(out.is_null() && len == 0) {
            set_errno(libc::ERANGE);
            return null_mut();
        }
        let out = if out.is_null() { libc::malloc(len.max(needed)).cast() } else { out };
        if out.is_null() { out } else { libc::strcpy(out, path.as_ptr()) }
    };
}
