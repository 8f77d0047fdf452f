//! The link to a simulator's bus, which takes our frames one at a time.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, io};

use super::{Batch, Link, LinkEvent, Received, check_fits};
use crate::endpoint::LowerHeaders;
use crate::sync::Mutex;
use crate::wire::{Mac, Mtu};

/// Where a frame for the design goes.
type Outbox = Box<dyn FnMut(&[u8]) + Send>;

struct State {
    headers: LowerHeaders,
    arrived: VecDeque<Vec<u8>>,
    /// A frame waits for the bus. The next stays with the endpoint, so that its time stamp is true.
    is_busy: bool,
    /// Why the simulation is over.
    ended: Option<String>,
    event: Option<LinkEvent>,
}

/// Our side of a simulator's bus.
pub struct BusLink {
    state: Arc<Mutex<State>>,
    outbox: Outbox,
    mac: Mac,
    time: SystemTime,
}

/// The simulator's side of a [`BusLink`].
#[derive(Clone)]
pub struct BusEnd(Arc<Mutex<State>>);

impl BusLink {
    /// `outbox` gets each frame for the design, and no other until [`BusEnd::free`] is called.
    pub fn new(
        headers: LowerHeaders,
        mac: Mac,
        outbox: impl FnMut(&[u8]) + Send + 'static,
    ) -> (BusLink, BusEnd) {
        let state = Arc::new(Mutex::new(State {
            headers: headers.to_mac(mac),
            arrived: VecDeque::new(),
            is_busy: false,
            ended: None,
            event: None,
        }));
        let link = BusLink {
            state: Arc::clone(&state),
            outbox: Box::new(outbox),
            mac,
            time: UNIX_EPOCH,
        };
        (link, BusEnd(state))
    }
}

impl BusEnd {
    /// A frame from the design.
    pub fn deliver(&self, bytes: &[u8]) {
        let state = &mut *self.0.lock();
        state.arrived.push_back(state.headers.add(bytes));
    }

    /// The bus has taken our last frame.
    pub fn free(&self) {
        self.0.lock().is_busy = false;
    }

    /// Takes no frame until [`Self::free`]. Says whether one was waiting for the bus already.
    pub fn hold(&self) -> bool {
        std::mem::replace(&mut self.0.lock().is_busy, true)
    }

    /// The simulation is over. Reading then fails with `UnexpectedEof` and this reason.
    pub fn end(&self, why: String) {
        let state = &mut *self.0.lock();
        (state.ended, state.event) = (Some(why), Some(LinkEvent::Down));
    }

    /// Whether the link has been dropped.
    pub fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Link for BusLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let mut state = self.state.lock();
        if let (Some(why), true) = (&state.ended, state.arrived.is_empty()) {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, why.clone()));
        }
        let count = budget.min(state.arrived.len());
        for frame in state.arrived.drain(..count) {
            deliver(Received::whole(&frame, self.time));
        }
        Ok(count)
    }

    fn send(&mut self, batch: &Batch) -> io::Result<usize> {
        let mtu = self.mtu();
        let state = &mut *self.state.lock();
        if let Some(why) = &state.ended {
            return Err(io::Error::new(io::ErrorKind::NetworkDown, why.clone()));
        } else if state.is_busy {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let Some(frame) = batch.iter().next() else {
            return Ok(0);
        };
        check_fits(frame, mtu)?;
        if let Some(bytes) = state.headers.remove(frame) {
            state.is_busy = true;
            (self.outbox)(&bytes);
        }
        Ok(1)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn set_time(&mut self, now: SystemTime) {
        self.time = now;
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        Mtu::Mtu4096.link_mtu_needed() as usize
    }

    fn poll_event(&mut self) -> io::Result<Option<LinkEvent>> {
        Ok(self.state.lock().event.take())
    }
}

impl fmt::Debug for BusLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BusLink").field(&self.mac).finish()
    }
}

impl fmt::Debug for BusEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BusEnd")
    }
}
