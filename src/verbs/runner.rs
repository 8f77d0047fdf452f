//! A driver on its runtime.

use std::ops::Deref;
use std::thread::{self, ThreadId};
use std::time::Duration;

use softroce_io::Handle;

use super::driver::Driver;
use super::error::Result;
use super::{Error, ErrorKind, awake, backoff};
use crate::sync::Mutex;

const LINGER: Duration = Duration::from_secs(1);

/// The device stops when this is dropped.
#[derive(Debug)]
pub struct Runner {
    handle: Handle<Driver>,
    is_realtime: bool,
    last_waiter: Mutex<Option<ThreadId>>,
}

impl Runner {
    pub fn start(driver: Driver) -> Result<Runner> {
        let runtime = driver.port.runtime.clone();
        Ok(Runner {
            handle: (runtime.spawn(driver)).map_err(Error::system("start the device"))?,
            is_realtime: runtime.is_realtime(),
            last_waiter: Mutex::default(),
        })
    }

    /// Like [`Handle::poll`], for a `call` that returns how many completions it took. It gives up
    /// the core when polls keep finding nothing.
    #[inline]
    pub fn poll_cq(
        &self,
        is_needed: impl FnOnce(&Driver) -> bool,
        will_spin: bool,
        call: impl FnOnce(&mut Driver) -> usize,
    ) -> usize {
        let (count, has_moved) = self.poll(is_needed, will_spin, |driver| {
            (call(driver), std::mem::take(&mut driver.has_moved))
        });
        backoff::after_poll(count == 0 && !has_moved);
        count
    }

    /// Drives the device until `look` finds something, but only for a moment and if that pays.
    pub fn wait_awake<T>(&self, mut look: impl FnMut(&mut Driver) -> Option<T>) -> Option<T> {
        let poll = || {
            let mut found = None;
            self.stand_in();
            // As one that will not spin, so that no ACK is held back: the caller may be about to exit.
            self.poll_cq(
                |_| true,
                false,
                |driver| {
                    found = look(driver);
                    found.is_some().into()
                },
            );
            found
        };
        let caller = thread::current().id();
        let last = self.last_waiter.lock().replace(caller);
        if last.is_some_and(|last| last != caller) {
            awake::note_other_waiter();
        }
        self.is_realtime.then(|| awake::wait(poll)).flatten()
    }

    /// Like [`Handle::wait_for`], for what a peer may send at once.
    pub fn wait_for_peer<T>(
        &self,
        timeout: Duration,
        mut look: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Option<T> {
        let early = (timeout >= awake::MOMENT).then(|| self.wait_awake(&mut look));
        early.flatten().or_else(|| self.wait_for(timeout, look))
    }

    /// Runs `call`, which posts receives. It sends nothing, so that an ACK which is held back can
    /// still leave with the reply.
    #[inline]
    pub fn post_receives<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> T {
        self.lock(|driver| {
            let result = call(driver);
            driver.take_events();
            result
        })
    }

    pub fn flush(&self, timeout: Duration) -> Result<()> {
        // Draining is no news, so look again now and then.
        const PAUSE: Duration = Duration::from_millis(1);
        let (start, timeout) = self.lock(|it| (it.now(), it.port.runtime.scaled(timeout)));
        let look = |driver: &mut Driver| match driver.endpoint.is_drained() {
            true => Some(Ok(())),
            false if driver.now() - start < timeout => None,
            false => {
                let error = Error::timed_out("not all packets left", timeout);
                Some(Err(error.because(driver.why_silent(None, start))))
            }
        };
        std::iter::repeat_with(|| self.wait_for(PAUSE, look))
            .flatten()
            .next()
            .transpose()?;
        let failure = self.with(|driver| Some(driver.recorder.as_ref()?.failure()?.to_owned()));
        failure.map_or(Ok(()), |why| Err(Error::new(ErrorKind::System, why)))
    }
}

impl Deref for Runner {
    type Target = Handle<Driver>;

    fn deref(&self) -> &Handle<Driver> {
        &self.handle
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if let Err(error) = self.flush(LINGER) {
            tracing::warn!("closing the device: {error}");
        }
        self.lock(Driver::finish_recording);
    }
}
