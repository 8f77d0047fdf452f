//! How a call fails: an errno for the program, and a line for its user.

use std::ffi::c_int;
use std::fmt::Display;
use std::hash::BuildHasher;
use std::io::Write;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxBuildHasher;
use softroce::launch::Launch;
use softroce::launch::job::Job;
use softroce::verbs::{Error, ErrorKind};
use softroce_proto::connect::cm;
use softroce_proto::sync::catch_panic;
use softroce_proto::transport::VerbError;

use crate::job::{self, Sign};

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub errno: c_int,
    /// `None` for an answer that programs expect, such as "nothing yet".
    pub why: Option<String>,
    /// Correct programs draw it too, when they probe what the device can do.
    is_held: bool,
}

pub fn refuse<T>(errno: c_int, why: impl Display) -> Result<T> {
    Err(Failure::of(errno, why))
}

pub fn invalid<T>(why: impl Display) -> Result<T> {
    refuse(libc::EINVAL, why)
}

pub fn unsupported<T>(what: impl Display) -> Result<T> {
    refuse(libc::EOPNOTSUPP, format!("softroce has no {what}")).map_err(Failure::held)
}

pub fn quietly<T>(errno: c_int) -> Result<T> {
    Err(Failure {
        errno,
        why: None,
        is_held: false,
    })
}

pub fn given<T>(value: Option<T>, name: &str) -> Result<T> {
    value.map_or_else(|| invalid(format!("{name} is NULL")), Ok)
}

pub fn at_most<T: PartialOrd + Display>(name: &str, value: T, most: T) -> Result<T> {
    match value <= most {
        true => Ok(value),
        false => invalid(format!("{name} is {value}, and can be at most {most}")),
    }
}

impl Failure {
    fn of(errno: c_int, why: impl Display) -> Failure {
        Failure {
            errno,
            why: Some(why.to_string()),
            is_held: false,
        }
    }

    /// Its line is shown only if the job fails.
    pub fn held(self) -> Failure {
        self.held_if(true)
    }

    pub fn held_if(self, is_held: bool) -> Failure {
        Failure { is_held, ..self }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let errno = match error.kind() {
            ErrorKind::InvalidInput => libc::EINVAL,
            ErrorKind::QueueFull | ErrorKind::InUse => libc::ENOMEM,
            ErrorKind::PermissionDenied => libc::EPERM,
            ErrorKind::Unreachable if error.rule().is_none() => libc::ENETUNREACH,
            ErrorKind::Unreachable | ErrorKind::TimedOut => libc::ETIMEDOUT,
            _ => libc::EIO,
        };
        Failure::of(errno, error)
    }
}

impl From<VerbError> for Failure {
    fn from(error: VerbError) -> Failure {
        let errno = match error {
            VerbError::InUse(_) => libc::EBUSY,
            VerbError::QueueFull { .. }
            | VerbError::Unpolled { .. }
            | VerbError::NoneSignaled { .. } => libc::ENOMEM,
            _ => libc::EINVAL,
        };
        Failure::of(errno, error)
    }
}

impl From<cm::Error> for Failure {
    fn from(error: cm::Error) -> Failure {
        let is_taken = error == cm::Error::AlreadyListening;
        Failure::of(
            if is_taken {
                libc::EADDRINUSE
            } else {
                libc::EINVAL
            },
            error,
        )
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        Failure::of(error.raw_os_error().unwrap_or(libc::EIO), error)
    }
}

/// Prints a line. The lines that were held back then follow at the job's end.
pub fn explain(line: impl Display) {
    job::note(Sign::Failed);
    warn(line);
}

/// Prints a line about something that has not failed.
pub fn warn(line: impl Display) {
    unless_frequent(line).inspect(|line| print(line));
}

/// For a line that a correct program may draw: `softroce run` shows it only if the job fails.
pub fn hold(line: impl Display) {
    unless_frequent(line)
        .filter(|line| !Job::hold(line))
        .inspect(|line| print(line));
}

fn print(line: &str) {
    // There is nowhere to report that this failed.
    let _ = std::io::stderr().write_all(format!("softroce: {line}").as_bytes());
}

/// A line that is repeated is given ever more rarely.
fn unless_frequent(line: impl Display) -> Option<String> {
    static IS_QUIET: LazyLock<bool> =
        LazyLock::new(|| Launch::from_environment().is_ok_and(|launch| launch.quiet));
    // The upper half of a line's hash, and its count. With no lock, a fork cannot leave one held.
    static RECENT: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];
    if *IS_QUIET {
        return None;
    }
    let line = line.to_string();
    let hash = FxBuildHasher.hash_one(&line);
    let next = |known: u64| {
        if known >> 32 == hash >> 32 {
            known + 1
        } else {
            hash >> 32 << 32 | 1
        }
    };
    match next(RECENT[hash as usize % RECENT.len()].update(Relaxed, Relaxed, next)) as u32 {
        1 => Some(line + "\n"),
        count => count
            .is_power_of_two()
            .then(|| format!("{line} ({count} so far)\n")),
    }
}

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

pub fn set_errno(errno: c_int) {
    // SAFETY: each thread has one.
    unsafe { *libc::__errno_location() = errno };
}

/// Turns a panic into a failure.
pub fn without_panic<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(body).unwrap_or_else(|panicked| refuse(libc::EIO, panicked))
}

/// Runs the body of a call, so that neither a panic nor a thread's cancellation unwinds through it.
/// A failure is explained, and left in errno.
pub fn call<T>(name: &str, body: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    const CANCEL_DISABLE: c_int = 1;
    let mut before = 0;
    pthread_setcancelstate(CANCEL_DISABLE, &mut before);
    let outcome = without_panic(body).map_err(|failure| {
        match failure.why {
            Some(why) if failure.is_held => hold(format_args!("{name}: {why}")),
            Some(why) => explain(format_args!("{name}: {why}")),
            None => {}
        }
        failure.errno
    });
    pthread_setcancelstate(before, &mut 0);
    outcome.inspect_err(|errno| set_errno(*errno))
}

/// For a call that returns 0 or the errno.
pub fn status(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    call(name, body).err().unwrap_or(0)
}

/// For one that returns 0 or -1.
pub fn minus_one(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    call(name, body).map_or(-1, |()| 0)
}

/// For one that has no way to report a failure.
pub fn void(name: &str, body: impl FnOnce()) {
    status(name, || {
        body();
        Ok(())
    });
}

/// For one that returns an object or NULL.
pub fn object<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Option<T> {
    call(name, body).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_errno() {
        assert_eq!(status("a call", || panic!("on purpose")), libc::EIO);
        assert_eq!(
            std::io::Error::last_os_error().raw_os_error(),
            Some(libc::EIO)
        );
    }
}
