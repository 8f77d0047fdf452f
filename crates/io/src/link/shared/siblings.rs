//! The ways to the processes of an interface, this one included: a ring to each, and its socket.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::descriptors;
use super::record::{Kind, Record};
use super::ring::Writer;
use super::share::{PICKED_BY_REST, REST, SLOTS, Share, used_slots};

/// A process that reads nothing for so long is stopped, and no longer holds up records for others.
const STOPPED_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Sibling {
    socket: OwnedFd,
    /// Made with the first record.
    ring: Option<Writer>,
    /// It has yet to be told of us, and perhaps given the ring's file.
    introduction: Option<Option<OwnedFd>>,
    /// Its socket had no room for that, and is watched until it has.
    is_blocked: bool,
    full_since: Option<Instant>,
    /// Where it stood in the ring when we last looked, if it had records to read.
    unread_from: Option<u64>,
}

#[derive(Debug)]
pub struct Siblings {
    share: Arc<Share>,
    known: BTreeMap<u8, Sibling>,
    /// An epoll.
    pub ready: OwnedFd,
    pub has_changed: bool,
    /// These have a bit for each slot: whose process has ended, which has something to flush, and
    /// whose ring holds us up.
    ended: u64,
    unflushed: u64,
    full: u64,
}

fn slots_in(mut bits: u64) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let slot = (bits != 0).then(|| bits.trailing_zeros() as u8);
        bits &= bits.wrapping_sub(1);
        slot
    })
}

impl Siblings {
    /// Finds those that are there, and tells them of us.
    pub fn greet(share: Arc<Share>, ready: OwnedFd) -> Siblings {
        let mut siblings = Siblings {
            share,
            known: BTreeMap::new(),
            ready,
            has_changed: false,
            ended: 0,
            unflushed: 0,
            full: 0,
        };
        siblings.look_for_new();
        for (slot, sibling) in &mut siblings.known {
            sibling.introduction = (*slot != siblings.share.slot()).then_some(None);
            siblings.unflushed |= 1 << slot;
        }
        siblings.flush();
        siblings
    }

    pub fn look_for_new(&mut self) {
        let used = used_slots(&self.share.place);
        for slot in slots_in(self.known.keys().fold(used, |bits, slot| bits | 1 << slot)) {
            self.renew(slot);
        }
    }

    /// Whether a process has that slot, or had it when we last looked.
    #[inline]
    pub fn find(&mut self, slot: u8) -> bool {
        // Asking costs system calls, which a responder's own packets must not.
        let is_responder_s = self.share.slot() == REST || PICKED_BY_REST.contains(&slot);
        self.has(slot) || (!(is_responder_s && self.has(REST)) && self.renew(slot))
    }

    /// Whether a process has that slot now.
    pub fn renew(&mut self, slot: u8) -> bool {
        if self.known.get(&slot).is_some_and(Sibling::wake) {
            return true;
        }
        self.remove(slot);
        let socket = SLOTS.contains(&slot).then(|| self.share.reach(slot));
        let Some(socket) = socket.flatten() else {
            return false;
        };
        let sibling = Sibling {
            socket,
            ring: None,
            introduction: None,
            is_blocked: false,
            full_since: None,
            unread_from: None,
        };
        self.known.insert(slot, sibling);
        self.has_changed = true;
        true
    }

    fn remove(&mut self, slot: u8) {
        if let Some(old) = self.known.remove(&slot) {
            // A forked child may hold the socket open, and so in the epoll.
            // It is there only if it was blocked.
            let _ = epoll::delete(&self.ready, &old.socket);
            self.has_changed = true;
            self.ended |= 1 << slot;
            self.full &= !(1 << slot);
        }
    }

    #[inline]
    pub fn has(&self, slot: u8) -> bool {
        self.known.contains_key(&slot)
    }

    pub fn has_ever_had(&self, slot: u8) -> bool {
        SLOTS.contains(&slot) && self.ended >> slot & 1 == 1
    }

    /// The other processes' slots.
    pub fn others(&self) -> impl Iterator<Item = u8> {
        let own = self.share.slot();
        self.known.keys().copied().filter(move |slot| *slot != own)
    }

    /// A bit for each slot whose QPNs are another's.
    pub fn foreign_slots(&self) -> u64 {
        let of_rest = PICKED_BY_REST.filter(|slot| self.has(REST) && *slot != self.share.slot());
        (self.others().chain(of_rest)).fold(0, |bits, slot| bits | 1 << slot)
    }

    /// Whether no other process is here, or has been.
    pub fn are_we_alone(&self) -> bool {
        self.known.len() <= 1 && self.ended == 0
    }

    /// The process in the lowest slot answers for what nobody owns.
    pub fn are_we_first(&mut self) -> bool {
        !(*SLOTS.start()..self.share.slot()).any(|slot| self.has(slot) && self.renew(slot))
    }

    /// Queues a record, unless the ring is full.
    #[inline]
    pub fn add(&mut self, slot: u8, Record { kind, bytes }: Record<'_>) {
        if let Some(place) = self.reserve(slot, kind, bytes.len()) {
            place.copy_from_slice(bytes);
        }
        self.commit(slot);
    }

    /// The place for a record in the ring, unless that is full. [`Self::commit`] queues it.
    #[inline]
    pub fn reserve(&mut self, slot: u8, kind: Kind, len: usize) -> Option<&mut [u8]> {
        let sibling = self.known.get_mut(&slot)?;
        if sibling.ring.is_none() {
            sibling.make_ring();
        }
        sibling.ring.as_mut()?.reserve(kind, len)
    }

    #[inline]
    pub fn commit(&mut self, slot: u8) {
        if let Some(sibling) = self.known.get_mut(&slot)
            && let Some(ring) = &mut sibling.ring
        {
            ring.commit();
            self.unflushed |= 1 << slot;
            self.full |= u64::from(sibling.holds_us_up()) << slot;
        }
    }

    pub fn add_for_others(&mut self, record: Record<'_>) {
        let others = self.others().fold(0, |bits, slot| bits | 1 << slot);
        slots_in(others).for_each(|slot| self.add(slot, record));
    }

    /// Whether all who read can take another record, as far as we last saw.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.full == 0
    }

    /// The same, after another look at the rings that were full.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        for slot in slots_in(self.full) {
            if !self.known.get_mut(&slot).is_some_and(Sibling::holds_us_up) {
                self.full &= !(1 << slot);
            }
        }
        self.has_room()
    }

    /// Hands over what was queued.
    #[inline]
    pub fn flush(&mut self) {
        for slot in slots_in(std::mem::take(&mut self.unflushed)) {
            let Some(sibling) = self.known.get_mut(&slot) else {
                continue;
            };
            let is_there = sibling.flush(self.share.slot(), &self.ready);
            self.unflushed |= u64::from(sibling.introduction.is_some()) << slot;
            if !is_there {
                self.remove(slot);
                self.renew(slot);
            }
        }
    }

    /// Notices the end of a process that was awake, and so was sent no datagram since.
    pub fn look_for_ended(&mut self) {
        let mut stalled = 0;
        for (slot, sibling) in &mut self.known {
            let now = sibling.ring.as_ref().and_then(Writer::unread_from);
            let before = std::mem::replace(&mut sibling.unread_from, now);
            stalled |= u64::from(now.is_some() && now == before) << slot;
        }
        slots_in(stalled).for_each(|slot| _ = self.renew(slot));
    }
}

/// Whether a send that ended so has found the other process.
fn is_there(outcome: rustix::io::Result<()>) -> bool {
    !matches!(
        outcome,
        Err(Errno::CONNREFUSED | Errno::NOTCONN | Errno::PERM)
    )
}

impl Sibling {
    #[cold]
    fn make_ring(&mut self) {
        match Writer::new() {
            Ok((ring, file)) => (self.ring, self.introduction) = (Some(ring), Some(Some(file))),
            Err(error) => tracing::warn!("cannot send a packet to another process: {error}"),
        }
    }

    #[inline]
    fn holds_us_up(&mut self) -> bool {
        if self.ring.as_mut().is_none_or(Writer::has_room) {
            self.full_since = None;
            return false;
        }
        self.full_since.get_or_insert_with(Instant::now).elapsed() < STOPPED_AFTER
    }

    /// Says whether its process is still there. A socket that is full is readable already.
    fn wake(&self) -> bool {
        is_there(net::send(&self.socket, &[], SendFlags::NOSIGNAL).map(drop))
    }

    /// Says whether its process is still there.
    fn flush(&mut self, own_slot: u8, ready: &OwnedFd) -> bool {
        let is_asleep = self.ring.as_mut().is_some_and(Writer::flush);
        let Some(ring) = &self.introduction else {
            return !is_asleep || self.wake();
        };
        let outcome = descriptors::send(&self.socket, own_slot, ring.as_ref().map(AsFd::as_fd));
        if outcome.is_ok() {
            self.introduction = None;
        }
        let is_blocked = outcome == Err(Errno::AGAIN);
        // If this fails, the next flush tries the socket anyway.
        let _ = match (
            std::mem::replace(&mut self.is_blocked, is_blocked),
            is_blocked,
        ) {
            (false, true) => {
                epoll::add(ready, &self.socket, EventData::new_u64(0), EventFlags::OUT)
            }
            (true, false) => epoll::delete(ready, &self.socket),
            _ => Ok(()),
        };
        is_there(outcome)
    }
}
