//! Two links joined in memory. They need no privileges and lose nothing.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Batch, Link, Packets, Received, check_fits, link_down, send_each};
use crate::Flag;
use crate::endpoint::PacketOutbox;
use crate::sync::Mutex;
use crate::transport::{Outbox, Parts, Path, Route};
use crate::wire::Mac;

/// One end. It carries frames, and with [`Self::with_packets`] bare packets too.
#[derive(Debug)]
pub struct MemoryLink {
    mac: Mac,
    mtu: usize,
    time: SystemTime,
    inbox: Arc<Inbox>,
    peer: Weak<Inbox>,
    /// Taken out of the inbox, so that the peer can send while these are delivered.
    taken: Queue,
    /// The packets that are being built, and the peer's addresses.
    building: Queue,
    reaches: Vec<IpAddr>,
}

#[derive(Debug)]
struct Inbox {
    /// With how many are sent and not yet delivered, taken or not.
    queue: Mutex<(Queue, usize)>,
    capacity: usize,
    /// Raised while there are any.
    ready: Flag,
}

#[derive(Debug, Default)]
struct Queue {
    frames: Batch,
    packets: Batch,
    paths: VecDeque<Path>,
}

impl MemoryLink {
    /// Two ends, each of which holds at most `capacity` frames that it has not yet received.
    pub fn pair(macs: [Mac; 2], mtu: usize, capacity: usize) -> io::Result<(Self, Self)> {
        let inbox = || {
            let (queue, ready) = (Mutex::default(), Flag::new()?);
            io::Result::Ok(Arc::new(Inbox {
                queue,
                capacity,
                ready,
            }))
        };
        let inboxes = [inbox()?, inbox()?];
        let end = |side: usize| Self {
            mac: macs[side],
            mtu,
            time: UNIX_EPOCH,
            inbox: Arc::clone(&inboxes[side]),
            peer: Arc::downgrade(&inboxes[1 - side]),
            taken: Queue::default(),
            building: Queue::default(),
            reaches: Vec::new(),
        };
        Ok((end(0), end(1)))
    }

    /// Sends bare packets to these addresses.
    pub fn with_packets(self, reaches: Vec<IpAddr>) -> Self {
        Self { reaches, ..self }
    }

    fn note_delivered(&self, count: usize) -> usize {
        if count > 0 {
            let (_, waiting) = &mut *self.inbox.queue.lock();
            *waiting -= count;
            if *waiting == 0 {
                self.inbox.ready.set(false);
            }
        }
        count
    }
}

impl Inbox {
    fn note_sent(&self, waiting: &mut usize, count: usize) {
        if *waiting == 0 && count > 0 {
            self.ready.set(true);
        }
        *waiting += count;
    }
}

impl Link for MemoryLink {
    fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let taken = &mut self.taken.frames;
        if taken.is_empty() {
            std::mem::swap(taken, &mut self.inbox.queue.lock().0.frames);
        }
        let count = budget.min(taken.len());
        (taken.iter().take(count)).for_each(|frame| deliver(Received::whole(frame, self.time)));
        taken.consume(count);
        Ok(self.note_delivered(count))
    }

    fn send(&mut self, batch: &Batch) -> io::Result<usize> {
        let peer = self.peer.upgrade().ok_or_else(link_down)?;
        let (queue, waiting) = &mut *peer.queue.lock();
        send_each(batch, |frame| {
            check_fits(frame, self.mtu)?;
            if *waiting >= peer.capacity {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            queue.frames.push(frame);
            peer.note_sent(waiting, 1);
            Ok(())
        })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.inbox.ready.as_fd())
    }

    fn set_time(&mut self, now: SystemTime) {
        self.time = now;
    }

    fn packets(&mut self) -> Option<&mut dyn Packets> {
        Some(self)
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.mtu
    }
}

impl Packets for MemoryLink {
    fn receive_packets(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(&Path, Parts<'_>),
    ) -> usize {
        let Queue { packets, paths, .. } = &mut self.taken;
        if packets.is_empty() {
            let (queue, _) = &mut *self.inbox.queue.lock();
            std::mem::swap(packets, &mut queue.packets);
            std::mem::swap(paths, &mut queue.paths);
        }
        let count = budget.min(packets.len());
        (paths.drain(..count).zip(packets.iter()))
            .for_each(|(path, packet)| deliver(&path, Parts::whole(packet)));
        packets.consume(count);
        self.note_delivered(count)
    }

    fn send_packets(&mut self) -> usize {
        let (built, count) = (&mut self.building.packets, self.building.paths.len());
        if let Some(peer) = self.peer.upgrade().filter(|_| count > 0) {
            let (queue, waiting) = &mut *peer.queue.lock();
            match queue.packets.is_empty() {
                true => std::mem::swap(&mut queue.packets, built),
                false => built.iter().for_each(|packet| queue.packets.push(packet)),
            }
            queue.paths.append(&mut self.building.paths);
            peer.note_sent(waiting, count);
        }
        built.clear();
        self.building.paths.clear();
        count
    }
}

impl PacketOutbox for MemoryLink {
    fn reaches(&self, destination: IpAddr, _: bool) -> bool {
        self.reaches.contains(&destination)
    }
}

impl Outbox for MemoryLink {
    fn has_room(&self) -> bool {
        const BATCH: usize = 64;
        match self.building.paths.len() {
            0 => (self.peer.upgrade()).is_none_or(|peer| peer.queue.lock().1 < peer.capacity),
            built => built < BATCH,
        }
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        self.building.paths.push_back(Path::along(route));
        self.building.packets.push_blank(len)
    }

    fn commit(&mut self) {}

    fn cancel(&mut self) {
        self.building.paths.pop_back();
        self.building.packets.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::testbed::{batch_of, is_readable};

    fn pair(capacity: usize) -> (MemoryLink, MemoryLink) {
        MemoryLink::pair([Mac([2; 6]), Mac([6; 6])], 1500, capacity).unwrap()
    }

    fn numbered(count: u8) -> Batch {
        batch_of((0..count).map(|number| [number; 60]))
    }

    #[test]
    fn it_is_readable_until_the_last_frame_is_taken() {
        let (mut near, mut far) = pair(8);
        assert!(!is_readable(far.fd().unwrap()));
        assert_eq!(near.send(&numbered(3)).unwrap(), 3);
        let mut seen = Vec::new();
        for expected in [2, 1] {
            assert!(is_readable(far.fd().unwrap()));
            let count = far.receive(2, &mut |got| seen.push(got.frame[0]));
            assert_eq!(count.unwrap(), expected);
        }
        assert!(!is_readable(far.fd().unwrap()));
        assert_eq!(seen, [0, 1, 2]);
    }

    #[test]
    fn the_sender_learns_why_a_frame_did_not_go() {
        let (mut near, far) = pair(2);
        let mut oversize = Batch::new();
        oversize.push_zeroed(1600);
        assert_eq!(near.send(&numbered(3)).unwrap(), 2);
        let mut refusal = |batch| near.send(batch).unwrap_err().kind();
        let one = numbered(1);
        assert_eq!(refusal(&one), io::ErrorKind::WouldBlock);
        assert_eq!(refusal(&oversize), io::ErrorKind::InvalidInput);
        drop(far);
        assert_eq!(refusal(&one), io::ErrorKind::NetworkDown);
    }
}
