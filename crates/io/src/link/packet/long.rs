//! A second ring, for long joined frames.
//!
//! On a veth, a frame that is too long for its slot is freed on our core, and so the sender's kernel
//! must clear cold pages for the next. The kernel takes some 20 ms to make a ring and as long to
//! end it, so this one is made in a thread, and only for a link that will have a peer.

use std::sync::mpsc::{self, TryRecvError};
use std::task::Poll;
use std::{io, thread};

use super::receiver::{Receiver, packet_socket};
use super::ring::SLOT_OVERHEAD;

/// Longer frames go there.
pub const LONGEST_OTHER: u32 = 24 << 10;
/// It holds all the long frames that a device has in flight to one peer.
const RING_BYTES: usize = 16 << 20;
const FRAME_LEN: usize = (64 << 10) - SLOT_OVERHEAD;

#[derive(Debug)]
pub struct Builder {
    order: mpsc::SyncSender<()>,
    built: mpsc::Receiver<Receiver>,
}

impl Builder {
    /// The thread starts now, since it takes over our namespace and our signal mask.
    pub fn new() -> io::Result<Builder> {
        let ((order, ordered), (deliver, built)) = (mpsc::sync_channel(1), mpsc::channel());
        let build = move || {
            ordered.recv().ok()?;
            let lens = LONGEST_OTHER + 1..=u32::MAX;
            let receiver = Receiver::new(packet_socket().ok()?, lens, (RING_BYTES, FRAME_LEN));
            deliver.send(receiver.ok()?).ok()
        };
        (thread::Builder::new().name("softroce-ring".into())).spawn(build)?;
        Ok(Builder { order, built })
    }

    pub fn start(&self) {
        // It may have been started before.
        _ = self.order.try_send(());
    }

    /// `None` if the ring cannot be made. The link works without it.
    pub fn poll(&self) -> Poll<Option<Receiver>> {
        self.start();
        match self.built.try_recv() {
            Err(TryRecvError::Empty) => Poll::Pending,
            outcome => Poll::Ready(outcome.ok()),
        }
    }
}
