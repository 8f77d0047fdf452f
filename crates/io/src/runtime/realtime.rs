//! The wall clock: a caller that polls drives the node, and otherwise a thread of its own does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Condvar};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Flag;
use super::nap::{self, Naps};
use super::spin::Spin;
use super::wakeup::{Alarm, Wakeup};
use crate::Node;
use crate::sync::{Mutex, MutexGuard, unpoisoned};

const FAILING_LINK_PAUSE: Duration = Duration::from_secs(1);
/// How long one round of searches for neighbours waits for answers.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(50);

struct Locked<N> {
    node: N,
    alarm: Alarm,
    /// Its handle is being dropped, or one of its threads has panicked.
    is_stopping: bool,
    /// How many callers wait for news. Telling nobody would still cost a system call.
    sleepers: usize,
}

struct Shared<N> {
    locked: Mutex<Locked<N>>,
    news: Condvar,
    searches: Condvar,
    wakeup: Wakeup,
    /// How many callers wait for the lock, which the thread would otherwise take back at once.
    entering: AtomicUsize,
    /// The caller that polled last only stands in for the thread.
    is_stand_in: AtomicBool,
}

/// The node stops when this is dropped.
pub struct Realtime<N: Node> {
    shared: Arc<Shared<N>>,
    threads: Vec<JoinHandle<()>>,
}

impl<N: Node> Realtime<N> {
    pub fn start(mut node: N) -> io::Result<Realtime<N>> {
        let duplicate =
            |fd: Option<BorrowedFd<'_>>| fd.map(|fd| fd.try_clone_to_owned()).transpose();
        let fds = [
            node.port().with_link(|link| duplicate(link.fd()))?,
            duplicate(node.second_fd())?,
        ];
        let needs_searches = node.endpoint().network.needs_searches();
        let mut runner = Realtime {
            shared: Arc::new(Shared {
                locked: Mutex::new(Locked {
                    node,
                    alarm: Alarm::AWAKE,
                    is_stopping: false,
                    sleepers: 0,
                }),
                news: Condvar::new(),
                searches: Condvar::new(),
                wakeup: Wakeup::new(Flag::new()?),
                entering: AtomicUsize::new(0),
                is_stand_in: AtomicBool::new(false),
            }),
            threads: Vec::new(),
        };
        runner.spawn("softroce", move |shared| shared.serve(&fds))?;
        if needs_searches {
            runner.spawn("softroce-routes", Shared::search)?;
        }
        Ok(runner)
    }

    fn spawn(
        &mut self,
        name: &str,
        body: impl FnOnce(&Shared<N>) + Send + 'static,
    ) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            if panic::catch_unwind(AssertUnwindSafe(|| body(&shared))).is_err() {
                shared.enter().is_stopping = true;
                shared.news.notify_all();
            }
        });
        self.threads.push(thread?);
        Ok(())
    }

    #[inline]
    pub fn lock<T>(&self, call: impl FnOnce(&mut N) -> T) -> T {
        let mut locked = self.shared.enter();
        let result = call(&mut locked.node);
        self.shared.signal(&mut locked);
        result
    }

    #[inline]
    pub fn poll<T>(
        &self,
        is_needed: impl FnOnce(&N) -> bool,
        will_spin: bool,
        call: impl FnOnce(&mut N) -> T,
    ) -> T {
        if will_spin {
            self.shared.note_poll(false);
        }
        self.lock(|node| {
            if is_needed(node) {
                node.turn(will_spin);
            }
            call(node)
        })
    }

    pub fn stand_in(&self) {
        self.shared.note_poll(true);
    }

    pub fn is_free(&self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.shared.locked.try_lock().is_none() && start.elapsed() < timeout {
            thread::yield_now();
        }
        start.elapsed() < timeout
    }

    pub fn hand_over(&self) {
        self.shared.wakeup.hand_over();
    }

    pub fn wait_for<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut N) -> Option<T>,
    ) -> Option<T> {
        let (shared, deadline) = (&self.shared, Instant::now().checked_add(timeout));
        let mut locked = shared.enter();
        locked.node.turn(false);
        shared.signal(&mut locked);
        loop {
            let found = look(&mut locked.node);
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if found.is_some() || is_late || locked.is_stopping {
                return found;
            }
            self.hand_over();
            let left = deadline.map_or(Duration::MAX, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            locked.sleepers += 1;
            locked = unpoisoned(shared.news.wait_timeout(locked, left)).0;
            locked.sleepers -= 1;
        }
    }
}

impl<N: Node> Drop for Realtime<N> {
    fn drop(&mut self) {
        self.shared.enter().is_stopping = true;
        self.shared.wakeup.wake();
        self.shared.searches.notify_all();
        for thread in self.threads.drain(..) {
            // A panic has been printed already.
            _ = thread.join();
        }
    }
}

impl<N: Node> Shared<N> {
    /// Takes the lock for a caller.
    fn enter(&self) -> MutexGuard<'_, Locked<N>> {
        self.locked.try_lock().unwrap_or_else(|| {
            self.entering.fetch_add(1, SeqCst);
            let locked = self.locked.lock();
            self.entering.fetch_sub(1, SeqCst);
            locked
        })
    }

    #[inline]
    fn note_poll(&self, is_stand_in: bool) {
        self.is_stand_in.store(is_stand_in, Relaxed);
        self.wakeup.note_poll();
    }

    fn let_callers_in(&self) {
        const MOST_YIELDS: usize = 256;
        for _ in (0..MOST_YIELDS).take_while(|_| self.entering.load(SeqCst) > 0) {
            thread::yield_now();
        }
    }

    /// Wakes whoever now has something to do.
    fn signal(&self, locked: &mut Locked<N>) {
        if locked.node.take_news() && locked.sleepers > 0 {
            self.news.notify_all();
        }
        if locked.node.endpoint().network.take_new_searches() {
            self.searches.notify_all();
        }
        locked
            .alarm
            .advance(&self.wakeup, || locked.node.next_wake());
    }

    /// `fds` are the link's and the node's second.
    fn serve(&self, fds: &[Option<OwnedFd>; 2]) {
        let (mut link_was_readable, mut spin) = (false, Spin::default());
        let mut locked = self.locked.lock();
        loop {
            locked.node.port().with_link(|link| link.set_watched(false));
            if self.wakeup.is_polled() {
                drop(locked);
                let mut naps = Naps::begin();
                self.wakeup.nap_while_polled(|| {
                    let nap = match self.is_stand_in.load(Relaxed) {
                        true => nap::BRIEF,
                        false => naps.next(),
                    };
                    self.sleep([None; 2], Some(nap));
                });
                locked = self.locked.lock();
            }
            if locked.is_stopping {
                return;
            }
            locked.alarm = Alarm::AWAKE;
            let node = &mut locked.node;
            let (now, moved) = (node.port().now(), node.port().moved);
            if !node.turn(false) && std::mem::take(&mut link_was_readable) {
                node.take_link_events();
            }
            let has_moved = node.port().moved != moved;
            if spin.goes_on(node.port().now(), has_moved, N::SPIN) {
                self.signal(&mut locked);
                drop(locked);
                self.let_callers_in();
                locked = self.locked.lock();
                continue;
            }
            node.note_idle(now);
            self.signal(&mut locked);
            let wake = locked.node.next_wake();
            let port = locked.node.port();
            port.with_link(|link| link.set_watched(true));
            let mut pause = wake.map(|wake| wake.saturating_sub(port.now()));
            let mut watched = fds.each_ref().map(|fd| fd.as_ref().map(OwnedFd::as_fd));
            // A link that fails stays readable, and would keep us spinning.
            if port.read_error.is_some() {
                watched[0] = None;
                pause = Some(pause.map_or(FAILING_LINK_PAUSE, |it| it.min(FAILING_LINK_PAUSE)));
            }
            locked.alarm = Alarm::at(wake);
            drop(locked);
            self.let_callers_in();
            link_was_readable = self.sleep(watched, pause);
            locked = self.locked.lock();
        }
    }

    /// Says whether the link is readable.
    fn sleep(&self, [link, second]: [Option<BorrowedFd<'_>>; 2], pause: Option<Duration>) -> bool {
        let mut is_readable = false;
        self.wakeup.sleep(|flag| {
            let wake = flag.as_fd();
            let watch = |fd: Option<_>| PollFd::from_borrowed_fd(fd.unwrap_or(wake), PollFlags::IN);
            let mut fds = [None, link, second].map(watch);
            let pause = pause.and_then(|pause| Timespec::try_from(pause).ok());
            // A signal only ends it early.
            _ = poll(
                &mut fds[..2 + usize::from(second.is_some())],
                pause.as_ref(),
            );
            is_readable = link.is_some() && !fds[1].revents().is_empty();
            !fds[0].revents().is_empty()
        });
        is_readable
    }

    /// Asks the kernel for next hops, without the lock.
    fn search(&self) {
        let mut locked = self.locked.lock();
        while !locked.is_stopping {
            let now = locked.node.port().now();
            let network = &mut locked.node.endpoint().network;
            let (due, has_own_address) = (network.begin_searches(now), network.stack().is_some());
            locked.node.transmit();
            self.signal(&mut locked);
            let timeout = SEARCH_TIMEOUT / due.len().max(1) as u32;
            for wanted in due {
                let search = locked.node.port().search(has_own_address, wanted);
                drop(locked);
                let found = search(timeout);
                locked = self.enter();
                let now = locked.node.port().now();
                (locked.node.endpoint().network).end_search(now, wanted.0, found);
                locked.node.transmit();
                self.signal(&mut locked);
                self.news.notify_all();
            }
            let now = locked.node.port().now();
            let pause = (locked.node.endpoint().network.next_search())
                .map_or(Duration::MAX, |at| at.saturating_sub(now));
            if !locked.is_stopping {
                locked = unpoisoned(self.searches.wait_timeout(locked, pause)).0;
            }
        }
    }
}
