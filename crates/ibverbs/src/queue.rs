//! Events that wait behind a descriptor, and their acknowledgements.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::Condvar;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use softroce_proto::sync::{Mutex, unpoisoned};

use crate::failure::{Result, explain};

unsafe extern "C-unwind" {
    /// A cancelled thread unwinds out of it.
    #[link_name = "recv"]
    fn cancellable_recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
}

struct Contents<T> {
    items: VecDeque<T>,
    /// How many callers are awake, and will each take an item the moment it comes.
    takers: usize,
}

/// Its socket holds one datagram while it holds an item that no such caller is about to take.
/// Unlike an eventfd, a socket can be waited for without being drained, with a read's behaviour
/// towards signals and `O_NONBLOCK`.
pub struct Queue<T> {
    contents: Mutex<Contents<T>>,
    /// The end that is read, and the one that is written.
    ends: Mutex<Option<[OwnedFd; 2]>>,
    fd: c_int,
}

impl<T> Queue<T> {
    pub fn new() -> Result<Queue<T>> {
        let (reader, writer) = UnixDatagram::pair()?;
        Ok(Queue {
            contents: Mutex::new(Contents {
                items: VecDeque::new(),
                takers: 0,
            }),
            fd: reader.as_raw_fd(),
            ends: Mutex::new(Some([reader.into(), writer.into()])),
        })
    }

    pub fn fd(&self) -> c_int {
        self.fd
    }

    pub fn close(&self) {
        self.ends.lock().take();
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        self.change_contents(|contents| change(&mut contents.items))
    }

    /// Runs `take`, which waits for an item without sleeping, unless the descriptor is non-blocking.
    /// That item costs no system calls.
    pub fn expect<R>(&self, take: impl FnOnce() -> Option<R>) -> Option<R> {
        let flags = fcntl_getfl(&self.ends.lock().as_ref()?[0]).ok()?;
        if flags.contains(OFlags::NONBLOCK) {
            return None;
        }
        self.change_contents(|contents| contents.takers += 1);
        let taken = take();
        self.change_contents(|contents| contents.takers -= 1);
        taken
    }

    fn change_contents<R>(&self, change: impl FnOnce(&mut Contents<T>) -> R) -> R {
        let is_empty = |contents: &Contents<T>| contents.items.len() <= contents.takers;
        let mut contents = self.contents.lock();
        let was_empty = is_empty(&contents);
        let result = change(&mut contents);
        if was_empty != is_empty(&contents)
            && let Some([reader, writer]) = &*self.ends.lock()
        {
            // This fails only if the program has closed the descriptor.
            let _ = match was_empty {
                true => send(writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
                false => recv(reader, &mut [0], RecvFlags::DONTWAIT).map(|(len, _)| len),
            };
        }
        result
    }

    pub fn push(&self, item: T) {
        self.change(|items| items.push_back(item));
    }

    /// `note` runs before anyone can learn that the item has left the queue.
    pub fn pop(&self, note: impl FnOnce(&T)) -> Option<T> {
        self.change(|items| items.pop_front().inspect(note))
    }

    /// Waits until there may be an item. If not, errno says why. The thread may be cancelled here,
    /// so its callers must hold nothing that needs dropping.
    pub fn wait(&self) -> bool {
        let mut byte = 0_u8;
        // SAFETY: the buffer has one byte.
        unsafe { cancellable_recv(self.fd(), (&raw mut byte).cast(), 1, libc::MSG_PEEK) >= 0 }
    }
}

/// The events of an object that the program has taken and not yet acknowledged.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u64>,
    settled: Condvar,
    /// It is set before the lock is taken to wait.
    is_awaited: AtomicBool,
}

impl Unacknowledged {
    pub fn add(&self) {
        *self.count.lock() += 1;
    }

    pub fn acknowledge(&self, events: u64) {
        let mut count = self.count.lock();
        *count = count.saturating_sub(events);
        // Telling nobody would still cost a system call.
        if *count == 0 && self.is_awaited.load(Relaxed) {
            self.settled.notify_all();
        }
    }

    /// As on a real device this lasts for ever if an event is forgotten, but we say so.
    pub fn wait(&self, destroyer: &str, acknowledger: &str) {
        self.is_awaited.store(true, Relaxed);
        let warn_after = Duration::from_secs(2);
        let (count, _) = unpoisoned(self.settled.wait_timeout_while(
            self.count.lock(),
            warn_after,
            |count| *count > 0,
        ));
        if *count > 0 {
            explain(format_args!(
                "{destroyer} waits until {acknowledger} is called for {} more of its events",
                *count
            ));
        }
        drop(self.settled.wait_while(count, |count| *count > 0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_descriptor_is_readable_exactly_while_items_wait() {
        let queue = Queue::new().unwrap();
        rustix::io::ioctl_fionbio(&queue.ends.lock().as_ref().unwrap()[0], true).unwrap();
        assert!(!queue.wait());
        (1..=3).for_each(|item| queue.push(item));
        assert!(queue.wait() && queue.pop(|_| ()) == Some(1) && queue.wait());
        queue.change(VecDeque::clear);
        assert!(!queue.wait());
        assert_eq!(queue.expect(|| Some("it would not block")), None);
    }

    #[test]
    fn an_item_that_is_expected_and_then_left_makes_it_readable() {
        let queue = Queue::new().unwrap();
        let is_readable =
            || rustix::io::ioctl_fionread(&queue.ends.lock().as_ref().unwrap()[0]) == Ok(1);
        let meanwhile = queue.expect(|| {
            queue.push(1);
            Some(is_readable())
        });
        assert_eq!((meanwhile, is_readable()), (Some(false), true));
    }
}
