//! The device without its handles, for the C library, whose objects have C's lifetimes.

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub use super::driver::{Driver, Notice, Watcher};
use super::error::Result;
use super::vigil::{Served, Vigil};
use super::{Device, Error, awake};
use crate::sync::Mutex;
use crate::transport::CqId;

/// How long a poll waits for the peer's next WRITE of a ping-pong.
const LONGEST_REPLY: Duration = Duration::from_micros(100);

/// A device whose driver can be reached.
#[derive(Debug)]
pub struct RawDevice {
    device: Device,
    vigil: Mutex<Vigil>,
    /// As [`Vigil::needs_thread`], for use before the device is locked.
    needs_thread: AtomicBool,
}

impl RawDevice {
    pub fn new(device: Device) -> RawDevice {
        RawDevice {
            device,
            vigil: Mutex::default(),
            needs_thread: AtomicBool::new(false),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs `call` under the device's lock, and then sends what it has made due.
    pub fn with<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> T {
        self.device.0.with(|driver| {
            self.vigil.lock().note_post(served(driver).writes);
            call(driver)
        })
    }

    /// Gives the data path a turn before `call`, which must make nothing due, unless `cq` has
    /// completions already. Unless the caller `may_sleep` next, the device's thread leaves the link to it.
    /// `call` returns how many completions it took.
    pub fn poll(
        &self,
        may_sleep: bool,
        cq: CqId,
        call: impl FnOnce(&mut Driver) -> usize,
    ) -> usize {
        let will_spin = !may_sleep && !self.needs_thread.load(Relaxed);
        let before = Cell::default();
        let is_empty = |driver: &Driver| {
            before.set(served(driver));
            !driver.endpoint.engine.cq_holds(cq, |_| true)
        };
        let mut awaits_write = None;
        let count = self.device.0.poll_cq(is_empty, will_spin, |driver| {
            let (count, served, mut vigil) = (call(driver), served(driver), self.vigil.lock());
            vigil.note_poll(|| driver.now(), [before.get(), served], count);
            self.needs_thread.store(vigil.needs_thread(), Relaxed);
            if count > 0 && !may_sleep && vigil.awaits_write(served.writes) {
                awaits_write = Some((served.writes, driver.now() + LONGEST_REPLY));
            }
            count
        });
        if let Some((writes, end)) = awaits_write {
            self.wait_for_write(writes, end);
        }
        count
    }

    /// Drives the device until it has served more than so many WRITEs, or until `end`.
    fn wait_for_write(&self, writes: u64, end: Duration) {
        let (mut has_come, mut is_late) = (false, false);
        while !has_come && !is_late {
            let look = |driver: &mut Driver| {
                has_come = served(driver).writes != writes;
                is_late = !has_come && (driver.now() > end || driver.port.runtime.is_simulator());
                0
            };
            self.device.0.poll_cq(|_| true, true, look);
        }
        if is_late {
            self.vigil.lock().end_ping_pong();
            self.needs_thread.store(true, Relaxed);
            self.hand_over();
        }
    }

    /// Waits until `look` finds something. It looks again whenever there is news.
    pub fn wait_for<T>(
        &self,
        timeout: Duration,
        look: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Option<T> {
        self.device.0.wait_for(timeout, look)
    }

    /// Drives the device until `take` gives something, but only for a moment and if that pays.
    pub fn wait_awake<T>(&self, mut take: impl FnMut() -> Option<T>) -> Option<T> {
        self.device.0.wait_awake(|_| take())
    }

    /// Runs `call`, which posts receives, under the device's lock.
    pub fn post_receives<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> T {
        self.device.0.post_receives(call)
    }

    /// Whether the device's lock can be had within this time.
    pub fn is_free(&self, patience: Duration) -> bool {
        self.device.0.is_free(patience)
    }

    /// The caller is about to sleep: the device's thread takes over at once.
    pub fn hand_over(&self) {
        self.device.0.hand_over();
    }

    /// The same, unless the caller is likely to wait in [`Self::wait_awake`] instead.
    pub fn hand_over_unless_awake(&self) {
        if !awake::is_between_waits() {
            self.hand_over();
        }
    }

    /// Waits until the next hop to `peer` is known, or the search for it is over.
    pub fn find_way(&self, peer: IpAddr) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_secs(30);
        self.with(|driver| driver.look_for(peer));
        let outcome = (self.device.0).wait_for(TIMEOUT, |driver| driver.reach(peer));
        outcome.unwrap_or_else(|| Err(Error::timed_out("no way to the peer was found", TIMEOUT)))
    }
}

fn served(driver: &Driver) -> Served {
    let counters = driver.endpoint.engine.counters();
    Served {
        writes: counters.rx_write_requests,
        others: counters.rx_read_requests + counters.rx_atomic_requests,
    }
}
