//! The device without its handles, for the C library, whose objects have C's lifetimes.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub use super::driver::{Driver, Notice, Watcher};
use super::error::Result;
use super::{Device, Error};
use crate::transport::CqId;

/// How long after a one-sided request the device's thread stays on watch beside a caller that polls.
const VIGIL: Duration = Duration::from_millis(100);

/// A device whose driver can be reached.
#[derive(Debug)]
pub struct RawDevice {
    device: Device,
    /// The peer uses our memory unasked, so a caller that polls may next spin on that memory.
    is_target: AtomicBool,
    /// How many one-sided requests had come at the last poll, and when that number last grew.
    served: crate::sync::Mutex<(u64, Duration)>,
}

impl RawDevice {
    pub fn new(device: Device) -> RawDevice {
        RawDevice {
            device,
            is_target: AtomicBool::new(false),
            served: crate::sync::Mutex::default(),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs `call` under the device's lock, and then sends what it has made due.
    pub fn with<T>(&self, call: impl FnOnce(&mut Driver) -> T) -> T {
        self.device.0.with(call)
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
        let will_spin = !may_sleep && !self.is_target.load(Relaxed);
        let is_empty = |driver: &Driver| !driver.endpoint.engine.cq_holds(cq, |_| true);
        self.device.0.poll_cq(is_empty, will_spin, |driver| {
            self.note_requests(driver);
            call(driver)
        })
    }

    /// Waits until `look` finds something. It looks again whenever there is news.
    pub fn wait_for<T>(
        &self,
        timeout: Duration,
        look: impl FnMut(&mut Driver) -> Option<T>,
    ) -> Option<T> {
        self.device.0.wait_for(timeout, look)
    }

    /// Whether the device's lock can be had within this time.
    pub fn is_free(&self, patience: Duration) -> bool {
        self.device.0.is_free(patience)
    }

    fn note_requests(&self, driver: &Driver) {
        let counters = driver.endpoint.engine.counters();
        let count =
            counters.rx_write_requests + counters.rx_read_requests + counters.rx_atomic_requests;
        let mut served = self.served.lock();
        if count != served.0 {
            *served = (count, driver.now());
            self.is_target.store(true, Relaxed);
        } else if self.is_target.load(Relaxed) && driver.now() > served.1 + VIGIL {
            self.is_target.store(false, Relaxed);
        }
    }

    /// The caller is about to sleep: the device's thread takes over at once.
    pub fn hand_over(&self) {
        self.device.0.hand_over();
    }

    /// Waits until the next hop to `peer` is known, or the search for it is over.
    pub fn find_way(&self, peer: IpAddr) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_secs(30);
        self.with(|driver| driver.look_for(peer));
        let outcome = (self.device.0).wait_for(TIMEOUT, |driver| driver.reach(peer));
        outcome.unwrap_or_else(|| Err(Error::timed_out("no way to the peer was found", TIMEOUT)))
    }
}
