//! What the threads of `--threads` share.
//!
//! Each is a [`Server`] with a socket and queue pairs of its own. The first also has
//! the handshakes and the connection manager. It takes another's lock to set up or post there; the
//! others take none, and send it [`Mail`].

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use softroce_io::Flag;

use super::{Host, Responder, Server};
use crate::endpoint::management::destination_qpn;
use crate::endpoint::{Received, Tally};
use crate::sync::Mutex;
use crate::target::{Shard, Target};
use crate::transport::Completion;
use crate::wire::{Frame, Headers, Start};

/// What the sessions must know of a queue pair on another thread.
#[derive(Clone, Copy, Debug)]
pub(super) enum Mail {
    /// With no headers if it is malformed.
    Packet {
        headers: Option<Headers>,
        is_executed: bool,
    },
    Completion(Completion),
}

/// Whether a frame is for another thread. The kernel steers joined frames by the first of them.
#[inline]
pub(super) fn is_misplaced(received: &Received<'_>, target: &Target) -> bool {
    received.checksum_offloaded && target.shard() != Shard::ALL && {
        let frame = Frame::parse(received.frame, Start::Ethernet, target.policy().udp_port);
        let qpn = (frame.roce()).and_then(|roce| destination_qpn(roce.transport()));
        qpn.is_some_and(|qpn| !target.shard().owns(qpn))
    }
}

/// Packets, their bytes, and lost frames.
pub(super) type Counts = [u64; 3];

#[derive(Debug)]
pub(super) struct Threads {
    /// One for all, so that mail which follows from other mail is read after it.
    mailbox: Mutex<Vec<Mail>>,
    has_mail: AtomicBool,
    bell: Flag,
    /// Readable when there is mail, or a handshake.
    ready: OwnedFd,
    /// Only its rates are used.
    traffic: Mutex<Tally>,
    packets: AtomicU64,
    /// How many threads have frames waiting.
    behind: AtomicU32,
    /// Whether a core is left for the reporter.
    has_spare_core: bool,
    is_stopping: AtomicBool,
    /// How many threads beside the first have yet to stop.
    running: AtomicU32,
}

impl Threads {
    pub fn new(count: u32, handshakes: Option<BorrowedFd<'_>>) -> io::Result<Threads> {
        let (bell, ready) = (Flag::new()?, epoll::create(epoll::CreateFlags::CLOEXEC)?);
        for fd in handshakes.into_iter().chain([bell.as_fd()]) {
            epoll::add(&ready, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Threads {
            mailbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            bell,
            ready,
            traffic: Mutex::default(),
            packets: AtomicU64::new(0),
            behind: AtomicU32::new(0),
            has_spare_core: thread::available_parallelism()
                .is_ok_and(|it| it.get() > count as usize),
            is_stopping: AtomicBool::new(false),
            running: AtomicU32::new(count - 1),
        })
    }

    /// Empties `mail` into the mailbox.
    pub fn send(&self, mail: &mut Vec<Mail>) {
        if !mail.is_empty() {
            let mut mailbox = self.mailbox.lock();
            mailbox.append(mail);
            if !self.has_mail.swap(true, SeqCst) {
                self.bell.set(true);
            }
        }
    }

    /// Empties the mailbox into `mail`.
    #[inline]
    pub fn fetch(&self, mail: &mut Vec<Mail>) {
        if self.has_mail.load(SeqCst) {
            let mut mailbox = self.mailbox.lock();
            mail.append(&mut mailbox);
            self.has_mail.store(false, SeqCst);
            self.bell.set(false);
        }
    }

    /// Adds what a thread has counted since it had `told` us.
    pub fn count(&self, now: Duration, tally: &Tally, told: &mut Counts) {
        let counts = [tally.packets(), tally.bytes, tally.lost];
        if counts != *told {
            let [packets, bytes, lost] = std::array::from_fn(|it| counts[it] - told[it]);
            *told = counts;
            self.packets.fetch_add(packets, SeqCst);
            let mut traffic = self.traffic.lock();
            traffic.lost += lost;
            traffic.count_traffic(now, packets, bytes);
        }
    }

    /// Of all threads.
    pub fn packets(&self) -> u64 {
        self.packets.load(SeqCst)
    }

    /// The peaks are those of all threads at the same time.
    pub fn set_peaks(&self, tally: &mut Tally) {
        let mut traffic = self.traffic.lock();
        traffic.close_window();
        (tally.peak, tally.peak_without_loss) = (traffic.peak, traffic.peak_without_loss);
    }

    /// A thread has fallen behind, or has caught up.
    pub fn note_backlog(&self, is_behind: bool) {
        match is_behind {
            true => self.behind.fetch_add(1, SeqCst),
            false => self.behind.fetch_sub(1, SeqCst),
        };
    }

    /// For the reporter, between pages: it does not take the core of a thread whose ring is filling.
    /// The wait is bounded, so that faults are still shown under a lasting load.
    pub fn give_way(&self) {
        const MOST_NAPS: usize = 50;
        let must_wait =
            |_: &usize| !self.has_spare_core && self.behind.load(SeqCst) > 0 && !self.is_stopping();
        (0..MOST_NAPS)
            .take_while(must_wait)
            .for_each(|_| thread::sleep(Duration::from_millis(1)));
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    /// A thread other than the first has stopped, for whatever reason. So all do.
    pub fn note_stopped(&self) {
        self.stop();
        self.running.fetch_sub(1, SeqCst);
    }

    pub fn have_others_stopped(&self) -> bool {
        self.running.load(SeqCst) == 0
    }
}

impl Server {
    /// Of all threads.
    pub(super) fn packets(&self) -> u64 {
        let Host {
            threads, target, ..
        } = &self.responder.host;
        (threads.as_ref()).map_or_else(|| target.endpoint.tally.packets(), |it| it.packets())
    }

    /// Tells the other threads to stop too. The first ends last, since it speaks for all.
    pub(super) fn may_stop(&self) -> bool {
        self.responder.host.threads.as_ref().is_none_or(|threads| {
            threads.stop();
            !self.responder.host.is_first_thread() || threads.have_others_stopped()
        })
    }

    /// Comes before our answers leave, so that it is known before anything that they cause.
    pub(super) fn tell_threads(&mut self, now: Duration) {
        let Responder { host, sessions, .. } = &mut self.responder;
        if let Some(threads) = &host.threads {
            threads.count(now, &host.target.endpoint.tally, &mut self.told);
            threads.send(&mut sessions.mail);
        }
    }
}

impl AsFd for Threads {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;
    use crate::connect::spec::Declared;
    use crate::target::Policy;
    use crate::wire::{Envelope, Opcode, Psn, Qpn};

    #[test]
    fn a_segment_for_another_thread_is_noticed() {
        let mut first = Target::new(Policy::around(&Declared::default()));
        let envelope = Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into());
        let misplaced = |target: &Target| {
            [1, 4, 5].map(|qpn| {
                let headers = Headers::new(Opcode::SEND_ONLY, Qpn::new(qpn), Psn::new(0));
                let frame = envelope.frame(&headers.with_payload(&[]));
                let segment = Received {
                    checksum_offloaded: true,
                    ..Received::whole(&frame, UNIX_EPOCH)
                };
                is_misplaced(&segment, target)
            })
        };
        assert_eq!(misplaced(&first), [false; 3]);
        assert_eq!(misplaced(&first.split(2)[0]), [true, true, false]);
        assert_eq!(misplaced(&first), [false, false, true]);
    }
}
