//! Which paths and descriptors are among the device's files.
//!
//! No folder has them. An open one is a file in memory that is named after its path. The kernel answers questions
//! about one for a stand-in of the same type. In one of our folders, the working directory is that stand-in.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::hash::BuildHasher;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxBuildHasher;
use rustix::fs::{MemfdFlags, memfd_create};
use softroce_proto::sync::Mutex;

use crate::job::{self, Sign};
use crate::sysfs::{self, Node};

const FOLDER: &CStr = c"/proc/sys";
/// Each of our paths has this word.
const WORD: &CStr = c"infiniband";

static HAS_OPENED: AtomicBool = AtomicBool::new(false);
/// The last of our folders that was entered.
static ENTERED: Mutex<Option<String>> = Mutex::new(None);
static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_OFF: Cell<bool> = const { Cell::new(false) };
}

/// For our own look at the host's devices.
pub fn with_real_files<T>(body: impl FnOnce() -> T) -> T {
    let before = IS_OFF.replace(true);
    let result = body();
    IS_OFF.set(before);
    result
}

/// Where a path through our folders leads.
pub struct Place {
    pub path: String,
    /// `None` if there is no such file, or the path has left our folders again.
    pub node: Option<Node>,
}

impl Place {
    /// As `openat` takes them. `None` for a path that is none of our business.
    ///
    /// # Safety
    ///
    /// `path` must be a string or null.
    #[inline]
    pub unsafe fn of(folder: c_int, path: *const c_char) -> Option<Place> {
        // SAFETY: the caller's.
        let (first, has_word) = unsafe { (*path.as_ref()? as u8, has_word(path)) };
        let may_start_in_ours = first != b'/'
            && match folder {
                libc::AT_FDCWD => first != 0 && may_have_entered(),
                _ => HAS_OPENED.load(Relaxed),
            };
        if !(has_word || may_start_in_ours) || IS_OFF.get() {
            return None;
        }
        // SAFETY: the caller's.
        let path = unsafe { CStr::from_ptr(path) }.to_str().ok()?;
        with_real_files(|| Place::follow(folder, path))
    }

    fn follow(folder: c_int, path: &str) -> Option<Place> {
        let mut whole = match folder {
            _ if path.starts_with('/') => String::new(),
            libc::AT_FDCWD => working_directory()?,
            _ => path_of(folder)?,
        };
        whole.truncate(whole.trim_end_matches('/').len());
        let mut was_ours = sysfs::is_ours(&whole);
        for part in path.split('/') {
            match part {
                "" | "." => {}
                ".." => whole.truncate(whole.rfind('/').unwrap_or(0)),
                _ => whole.extend(["/", part]),
            }
            was_ours |= sysfs::is_ours(&whole);
        }
        was_ours.then(|| {
            job::note(Sign::Listed);
            Place {
                node: sysfs::is_ours(&whole)
                    .then(|| sysfs::find(&whole))
                    .flatten(),
                path: if whole.is_empty() { "/".into() } else { whole },
            }
        })
    }

    /// The path that the kernel is asked about.
    pub fn stand_in(&self) -> CString {
        match self.node {
            Some(Node::Folder) => FOLDER.into(),
            Some(Node::CharacterDevice) => c"/dev/null".into(),
            Some(Node::File(_)) => c"/proc/version".into(),
            None if sysfs::is_ours(&self.path) => c"/proc/0/none".into(),
            None => self.c_path(),
        }
    }

    pub fn c_path(&self) -> CString {
        CString::new(self.path.as_str()).unwrap_or_default()
    }

    /// Programs that walk a tree take folders with one number for a loop.
    pub fn inode(&self) -> Option<u64> {
        self.node.map(|_| inode_of(&self.path))
    }

    /// `None` if the stand-in is to be opened. The error is an errno.
    pub fn open(&self, flags: c_int) -> Option<Result<c_int, c_int>> {
        let writes = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let text = match self.node? {
            Node::CharacterDevice => return None,
            Node::Folder if writes => Err(libc::EISDIR),
            Node::Folder => Ok(String::new()),
            Node::File(_) if writes => Err(libc::EACCES),
            Node::File(_) if flags & libc::O_DIRECTORY != 0 => Err(libc::ENOTDIR),
            Node::File(content) => with_real_files(|| content.read()),
        };
        let mut options = MemfdFlags::empty();
        options.set(MemfdFlags::CLOEXEC, flags & libc::O_CLOEXEC != 0);
        let create = |text: String| {
            let file = memfd_create(self.path.as_str(), options)?;
            rustix::io::pwrite(&file, text.as_bytes(), 0)?;
            HAS_OPENED.store(true, Relaxed);
            Ok(file.into_raw_fd())
        };
        let errno = |error: rustix::io::Errno| error.raw_os_error();
        Some(text.and_then(|text| create(text).map_err(errno)))
    }

    /// Follows a change of the working directory to the stand-in.
    pub fn note_entered(self) {
        if self.node.is_some() {
            *ENTERED.lock() = Some(self.path);
            HAS_ENTERED.store(true, Relaxed);
        }
    }
}

pub fn inode_of(path: &str) -> u64 {
    FxBuildHasher.hash_one(path) >> 32 | 1 << 32
}

/// # Safety
///
/// It must be a string or null.
pub unsafe fn has_word(text: *const c_char) -> bool {
    // SAFETY: the caller's.
    let bytes = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes());
    let word = WORD.to_bytes();
    bytes.is_some_and(|bytes| bytes.windows(word.len()).any(|part| part == word))
}

/// A shell that has entered one of our folders tells its children in `PWD`.
fn may_have_entered() -> bool {
    static HAS_LOOKED: AtomicBool = AtomicBool::new(false);
    if !HAS_LOOKED.load(Relaxed) {
        HAS_LOOKED.store(true, Relaxed);
        // SAFETY: it returns a string or null.
        if unsafe { has_word(libc::getenv(c"PWD".as_ptr())) }
            && let Some(path) = std::env::var("PWD").ok().filter(|it| sysfs::is_ours(it))
        {
            let node = Some(Node::Folder);
            Place { path, node }.note_entered();
        }
    }
    HAS_ENTERED.load(Relaxed)
}

fn working_directory() -> Option<String> {
    let real = rustix::process::getcwd(Vec::new()).ok()?;
    let entered = (*real == *FOLDER && may_have_entered()).then(|| ENTERED.lock().clone());
    entered.flatten().or(real.into_string().ok())
}

fn path_of(descriptor: c_int) -> Option<String> {
    let link = rustix::fs::readlink(format!("/proc/self/fd/{descriptor}"), Vec::new());
    let link = link.ok()?.into_string().ok()?;
    let ours = (link.strip_prefix("/memfd:")).and_then(|it| it.strip_suffix(" (deleted)"));
    Some(ours.unwrap_or(&link).to_owned())
}
