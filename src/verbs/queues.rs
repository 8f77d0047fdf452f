//! Completion queues and shared receive queues.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Once};
use std::time::Duration;

use softroce_io::Flag;

use super::driver::Driver;
use super::error::{Explain, Result};
use super::work::post_each;
use super::{Completion, Device, Domain, Error, ReceiveRequest};
use crate::transport::{CqId, SrqId, XrcDomainId};
use crate::wire::SrqNumber;

/// A completion queue. A clone is another handle to the same one.
///
/// Its descriptor ([`AsFd`]) is readable for as long as [`Self::wait`] would return at once. It
/// needs no arming, and is not to be read.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Cq>);

#[derive(Debug)]
struct Cq {
    device: Device,
    id: u64,
    engine_id: CqId,
    flag: Arc<Flag>,
    watched: Once,
}

impl Device {
    /// Makes a queue with room for `capacity` completions. One more is lost, and fails its queue pair.
    pub fn create_cq(&self, capacity: usize) -> Result<CompletionQueue> {
        if capacity == 0 {
            return Err(Error::invalid(
                "a completion queue needs a capacity of at least 1",
            ));
        }
        let flag = Arc::new(Flag::new().map_err(Error::system("make an eventfd"))?);
        let (id, engine_id) = self
            .0
            .with(|driver| driver.create_cq(capacity, Arc::clone(&flag)));
        Ok(CompletionQueue(Arc::new(Cq {
            device: self.clone(),
            id,
            engine_id,
            flag,
            watched: Once::new(),
        })))
    }
}

impl CompletionQueue {
    /// What events call it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Runs the device for a moment on this thread, appends up to `max` completions to `into`,
    /// and returns how many. It fails once a queue that has overrun is empty.
    pub fn poll(&self, into: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let before = into.len();
        // Whoever has asked for the descriptor is likely to sleep on it next.
        let will_spin = !self.0.watched.is_completed();
        let mut outcome = Ok(());
        let take = |driver: &mut Driver| {
            outcome =
                driver.take_completions(self.engine_id(), max, |completion| into.push(completion));
            into.len() - before
        };
        let count = self.device().0.poll_cq(|_| true, will_spin, take);
        outcome.map(|()| count)
    }

    /// Takes the oldest completion, waiting up to `timeout` until there is one. A completion that
    /// failed is returned like any other: see [`Completion::into_result`].
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let (runner, cq) = (&self.device().0, self.engine_id());
        let taken = runner.wait_for_peer(timeout, |driver| {
            let mut oldest = None;
            if driver.is_cq_ready(cq) {
                let taken = driver.take_completions(cq, 1, |completion| oldest = Some(completion));
                return taken.map(|()| oldest).transpose();
            }
            None
        });
        taken.unwrap_or_else(|| {
            let cause = runner.with(|driver| {
                let since = driver.end_quiet(cq);
                driver.why_no_completion(cq, since)
            });
            Err(Error::timed_out("no completion", timeout).because(cause))
        })
    }

    /// Whether [`Self::wait`] and the descriptor sleep on until the queue holds a solicited receive
    /// or a failure. [`Self::poll`] takes every completion all the same.
    pub fn set_solicited_only(&self, solicited_only: bool) {
        (self.device().0)
            .with(|driver| driver.set_solicited_only(self.engine_id(), solicited_only));
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn engine_id(&self) -> CqId {
        self.0.engine_id
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let watch = || {
            self.device()
                .0
                .with(|driver| driver.watch_cq(self.engine_id()))
        };
        self.0.watched.call_once(watch);
        self.0.flag.as_fd()
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.device
            .0
            .with(|driver| driver.destroy_cq(self.engine_id));
    }
}

/// Receives for several queue pairs. A clone is another handle to the same queue.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(Arc<Srq>);

#[derive(Debug)]
struct Srq {
    device: Device,
    id: u64,
    engine_id: SrqId,
    number: Option<SrqNumber>,
    _cq: Option<CompletionQueue>,
}

impl Domain {
    /// Makes a shared receive queue with room for `depth` receives.
    pub fn create_srq(&self, depth: usize) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::create(self, depth, None)
    }
}

impl SharedReceiveQueue {
    pub(super) fn create(
        domain: &Domain,
        depth: usize,
        xrc: Option<(XrcDomainId, &CompletionQueue)>,
    ) -> Result<SharedReceiveQueue> {
        if depth == 0 {
            return Err(Error::invalid(
                "a shared receive queue needs a depth of at least 1",
            ));
        }
        let (id, (engine_id, number)) = domain.device.0.with(|driver| {
            let made =
                driver.create_srq(domain.id, depth, xrc.map(|(id, cq)| (id, cq.engine_id())))?;
            Result::Ok((driver.name_srq(made.0), made))
        })?;
        Ok(SharedReceiveQueue(Arc::new(Srq {
            device: domain.device.clone(),
            id,
            engine_id,
            number,
            _cq: xrc.map(|(_, cq)| cq.clone()),
        })))
    }

    /// For one of an [`XrcDomain`](super::XrcDomain): the number by which requests name it.
    pub fn number(&self) -> Option<u32> {
        self.0.number.map(SrqNumber::value)
    }

    /// What events call it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Posts receives, in order. If one is refused, those before it stay posted: see [`Error::posted`].
    pub fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<()> {
        self.device().0.post_receives(|driver| {
            post_each(requests, |request| {
                (driver
                    .endpoint
                    .engine
                    .post_shared_receive(self.engine_id(), request.lower()))
                .map_err(Explain::explain)
            })
        })
    }

    /// Asks for one [`Event::SrqLimit`](super::Event::SrqLimit) when fewer than `limit` receives are left.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        (self.device().0).with(|driver| {
            driver
                .endpoint
                .engine
                .arm_srq(self.engine_id(), limit)
                .map_err(Explain::explain)
        })
    }

    pub(super) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn engine_id(&self) -> SrqId {
        self.0.engine_id
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        self.device
            .0
            .with(|driver| driver.destroy_srq(self.engine_id));
    }
}
