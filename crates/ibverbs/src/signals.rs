//! The program's signals, which must interrupt its calls as if the kernel had the device.

use std::{mem, ptr};

use libc::sigset_t;

use crate::failure::{Result, quietly};

/// Blocks every signal during `body`, which is given the mask from before.
fn blocked<T>(body: impl FnOnce(&sigset_t) -> T) -> T {
    // SAFETY: the sets are plain data, and the calls change only this thread's mask.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = body(&before);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

/// Threads inherit the mask, and a signal must interrupt one of the program's.
pub fn without_signals<T>(start_threads: impl FnOnce() -> T) -> T {
    blocked(|_| start_threads())
}

/// Runs `wait`, which does not sleep. If that gives nothing, a signal that came meanwhile ends it
/// as it would a `read`.
pub fn interruptibly<T>(wait: impl FnOnce() -> Option<T>) -> Option<Result<T>> {
    blocked(|mask| (wait().map(Ok)).or_else(|| will_interrupt(mask).then(|| quietly(libc::EINTR))))
}

/// Whether a signal is pending that this mask lets through to a handler without `SA_RESTART`.
fn will_interrupt(mask: &sigset_t) -> bool {
    // SAFETY: the set and the action are plain data, and the calls change nothing else.
    unsafe {
        let (mut pending, mut action) = (mem::zeroed(), mem::zeroed::<libc::sigaction>());
        libc::sigpending(&mut pending);
        (1..=libc::SIGRTMAX()).any(|signal| {
            libc::sigismember(&pending, signal) == 1
                && libc::sigismember(mask, signal) == 0
                && libc::sigaction(signal, ptr::null(), &mut action) == 0
                && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
                && action.sa_flags & libc::SA_RESTART == 0
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_handler_without_restart_ends_a_wait_that_has_found_nothing() {
        extern "C" fn nothing() {}
        let handler = nothing as *const () as usize;
        let errno = |sa_sigaction, sa_flags, found: Option<()>| {
            // SAFETY: the action is plain data, and its handler does nothing.
            let wait = || unsafe {
                let action = libc::sigaction {
                    sa_sigaction,
                    sa_flags,
                    ..mem::zeroed()
                };
                libc::sigaction(libc::SIGUSR2, &action, ptr::null_mut());
                libc::raise(libc::SIGUSR2);
                found
            };
            interruptibly(wait).map(|outcome| outcome.map_or_else(|it| it.errno, |()| 0))
        };
        assert_eq!(errno(handler, 0, None), Some(libc::EINTR));
        assert_eq!(errno(handler, 0, Some(())), Some(0));
        assert_eq!(errno(handler, libc::SA_RESTART, None), None);
        assert_eq!(errno(libc::SIG_IGN, 0, None), None);
        assert_eq!(without_signals(|| errno(handler, 0, None)), None);
    }
}
