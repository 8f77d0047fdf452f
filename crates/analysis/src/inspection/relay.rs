//! Two threads take turns to read a batch of records and to analyse it.
//!
//! A batch stays on the core that read it. Only the reader and the analyser change sides, which
//! costs much less than handing over every packet. Between its two turns a thread computes the
//! ICRCs and checks the frames, which needs neither. After them it reads ahead in a file.

mod batch;

use std::thread;

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};

use crate::capture::{Error, Reader, Record};
use crate::diagnose::Ahead;
use crate::wire::Icrc;
use batch::{Batch, Size};

/// A capture that fits needs no second thread.
const FIRST_BATCH: Size = Size {
    bytes: 256 << 10,
    records: 1024,
};
/// Enough to pay for moving the analyser to the other core.
const BATCH: Size = Size {
    bytes: 1536 << 10,
    records: 3072,
};
/// A batch has between so many parts of that.
const FEWEST_PARTS: usize = 12;
const PARTS: usize = 24;
/// A turn usually comes sooner than a thread wakes up. Threads that sleep also end up on one core.
const YIELDS: usize = 512;

/// Takes records in their order.
pub trait Consumer: Send {
    fn take(&mut self, record: &Record<'_>, frame: Ahead<'_>, icrc: Option<Icrc>);
}

/// One thread's ends of the way on which something goes to the other thread and back.
struct Turns<T> {
    own: Receiver<T>,
    other: Sender<T>,
}

impl<T> Turns<T> {
    /// The first of the two has the first turn.
    fn pair(shared: T) -> [Turns<T>; 2] {
        let [(to_first, first), (to_second, second)] = [bounded(1), bounded(1)];
        to_first.send(shared).ok();
        [(first, to_second), (second, to_first)].map(|(own, other)| Turns { own, other })
    }

    /// `None` if the other thread has ended. It notes whether the turn had yet to come.
    fn wait(&self, has_waited: &mut bool) -> Option<T> {
        *has_waited |= self.own.is_empty();
        for _ in 0..YIELDS {
            match self.own.try_recv() {
                Err(TryRecvError::Empty) => thread::yield_now(),
                turn => return turn.ok(),
            }
        }
        self.own.recv().ok()
    }
}

/// Ends with the input, or when the other thread has ended.
fn work<C: Consumer>(
    readers: Turns<&mut Reader<'_>>,
    consumers: Turns<&mut C>,
    udp_port: u16,
) -> Result<(), Error> {
    let (mut batch, mut parts, mut has_waited) = (Batch::default(), PARTS, false);
    while let Some(reader) = readers.wait(&mut has_waited) {
        // One core is often slower, so the thread that waits for the other takes on more.
        parts = match std::mem::take(&mut has_waited) {
            true => (parts + 1).min(PARTS),
            false => (parts - 1).max(FEWEST_PARTS),
        };
        let size = Size {
            bytes: BATCH.bytes / PARTS * parts,
            records: BATCH.records / PARTS * parts,
        };
        let has_more = batch.fill_in_place(reader, size)?;
        if has_more {
            readers.other.send(reader).ok();
        }
        let parsed = batch.parse(udp_port);
        let Some(consumer) = consumers.wait(&mut has_waited) else {
            break;
        };
        batch.give(&parsed, consumer);
        if !has_more {
            break;
        }
        consumers.other.send(consumer).ok();
        drop(parsed);
        batch.read_ahead();
    }
    Ok(())
}

/// Gives every record to `consumer`, in order, with its ICRC if it is RoCE.
pub fn relay(
    reader: &mut Reader<'_>,
    udp_port: u16,
    consumer: &mut impl Consumer,
) -> Result<(), Error> {
    let mut batch = Batch::default();
    let has_more = batch.fill(reader, FIRST_BATCH)?;
    batch.give(&batch.parse(udp_port), consumer);
    if !has_more {
        return Ok(());
    }
    drop(batch);
    let [own_readers, other_readers] = Turns::pair(reader);
    let [own_consumers, other_consumers] = Turns::pair(consumer);
    thread::scope(|scope| {
        let other = scope.spawn(move || work(other_readers, other_consumers, udp_port));
        let own = work(own_readers, own_consumers, udp_port);
        own.and((other.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[cfg(test)]
mod tests;
