//! The rings that lead to this process, and the socket by which it gets them and is woken.
//!
//! An empty datagram only wakes it. One with a byte tells the sender's slot, and may bring a ring.

use std::io;
use std::sync::Arc;

use super::descriptors;
use super::record::Kind;
use super::ring::{LONGEST_RECORD, Reader};
use super::share::Share;

/// With those of processes that have ended, whose last records are still to be read.
const MOST_RINGS: usize = 128;
const MOST_DATAGRAMS_AT_ONCE: usize = 256;
/// Of packets, so that an ACK leaves while the sender still has some of its window left.
const MOST_BYTES_AT_ONCE: usize = 96 << 10;

#[derive(Debug)]
struct Source {
    slot: u8,
    ring: Reader,
    /// Another process has its slot now.
    has_ended: bool,
}

/// Aligned so that a payload in it is, as it is in a ring.
#[derive(Debug)]
#[repr(C, align(64))]
struct Room([u8; 4], [u8; LONGEST_RECORD]);

#[derive(Debug)]
pub struct Inbox {
    share: Arc<Share>,
    sources: Vec<Source>,
    /// The one that is read first, so that none starves.
    first: usize,
    room: Box<Room>,
}

impl Inbox {
    pub fn new(share: Arc<Share>) -> Inbox {
        Inbox {
            share,
            sources: Vec::new(),
            first: 0,
            room: Box::new(Room([0; 4], [0; LONGEST_RECORD])),
        }
    }

    /// Takes the new rings, and calls `meet` with the slot of each process that has told us of itself.
    pub fn read_socket(&mut self, mut meet: impl FnMut(u8)) {
        for _ in 0..MOST_DATAGRAMS_AT_ONCE {
            let (slot, ring) = match descriptors::receive(&self.share.inbox) {
                Ok(Some(introduction)) => introduction,
                Ok(None) => continue,
                Err(_) => break,
            };
            match ring.map(|file| Reader::new(&file.map_err(io::Error::from)?)) {
                Some(Ok(ring)) => self.add(slot, ring),
                Some(Err(error)) => {
                    tracing::warn!("cannot take packets from another process: {error}");
                }
                None => {}
            }
            meet(slot);
        }
        (self.sources).retain_mut(|source| !source.has_ended || !source.ring.is_empty());
    }

    fn add(&mut self, slot: u8, ring: Reader) {
        (self.sources.iter_mut()).for_each(|old| old.has_ended |= old.slot == slot);
        if self.sources.len() < MOST_RINGS {
            self.sources.push(Source {
                slot,
                ring,
                has_ended: false,
            });
        }
    }

    /// Hands over records of one kind, as [`Reader::pop`] gives them, until they have used up
    /// `budget`. `deliver` says what each counts for, and this returns the sum.
    #[inline]
    pub fn take(
        &mut self,
        kind: Kind,
        budget: usize,
        mut deliver: impl FnMut([&[u8]; 2]) -> usize,
    ) -> usize {
        let (mut count, first) = (0, self.first.min(self.sources.len()));
        let mut bytes = 0;
        for index in (first..self.sources.len()).chain(0..first) {
            let ring = &mut self.sources[index].ring;
            while count < budget
                && (kind == Kind::Frame || bytes < MOST_BYTES_AT_ONCE)
                && let Some(record) = ring.pop(kind, &mut self.room.1)
            {
                bytes += record[0].len() + record[1].len();
                count += deliver(record);
                self.first = index + 1;
            }
            ring.release();
        }
        count
    }

    /// Asks every writer to wake us, unless a record has come already. Says whether one has.
    pub fn set_alarms(&mut self) -> bool {
        self.sources.iter_mut().any(|it| it.ring.set_alarm())
    }

    pub fn clear_alarms(&mut self) {
        (self.sources.iter_mut()).for_each(|it| it.ring.clear_alarm());
    }
}
