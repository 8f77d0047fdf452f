//! The bound on what all the RC queue pairs of an engine have in flight together.
//!
//! A requester reserves packets before it sends them, and they are free again once they are
//! acknowledged. A peer may reserve only while it holds less than is still free, so one that has
//! died leaves room for the others. Peers that wait are served in turn, and so are the queue pairs
//! of each.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::wire::Qpn;

/// Whose share a queue pair draws on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Account {
    Peer(IpAddr),
    /// One share for all that get no response, since a live host may have dead queue pairs.
    Unresponsive,
}

/// A queue pair's own record of its part in [`InFlight`].
#[derive(Debug, Default)]
pub(super) struct Reservation {
    share: Option<usize>,
    packets: u32,
    is_waiting: bool,
}

impl Reservation {
    pub fn has_account(&self) -> bool {
        self.share.is_some()
    }
}

/// A response that acknowledged something new.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub arrived: Duration,
    /// Its request left at this time or later.
    pub requested: Duration,
}

#[derive(Debug)]
struct Share {
    account: Account,
    qps: usize,
    packets: u32,
    waiting: VecDeque<Qpn>,
    progress: Progress,
    wide: WideWindow,
}

/// A window in place of the usual one, and when it ends.
type WideWindow = (u32, Duration);

#[derive(Debug, Default)]
pub(super) struct InFlight {
    packets: u32,
    shares: Vec<Share>,
    by_account: FxHashMap<Account, usize>,
    unused_shares: Vec<usize>,
    /// The shares in which a queue pair waits, the next to be served first.
    waiting: VecDeque<usize>,
    progress: Progress,
    /// When a READ response last came for the second time.
    pub last_duplicate: Duration,
}

impl InFlight {
    /// Opens the reservation on this account. It must have none.
    pub fn join(&mut self, reservation: &mut Reservation, account: Account) {
        let index = *self.by_account.entry(account).or_insert_with(|| {
            if let Some(index) = self.unused_shares.pop() {
                (self.shares[index].account, self.shares[index].wide) =
                    (account, (0, Duration::ZERO));
                return index;
            }
            self.shares.push(Share {
                account,
                qps: 0,
                packets: 0,
                waiting: VecDeque::new(),
                progress: Progress::default(),
                wide: (0, Duration::ZERO),
            });
            self.shares.len() - 1
        });
        self.shares[index].qps += 1;
        reservation.share = Some(index);
    }

    /// Gives back the packets, the place among those that wait, and the account.
    pub fn leave(&mut self, reservation: &mut Reservation, qpn: Qpn) {
        self.resize(reservation, 0);
        let Some(index) = reservation.share.take() else {
            return;
        };
        let share = &mut self.shares[index];
        if std::mem::take(&mut reservation.is_waiting) {
            share.waiting.retain(|waiting| *waiting != qpn);
            if share.waiting.is_empty() {
                self.waiting.retain(|waiting| *waiting != index);
            }
        }
        share.qps -= 1;
        if share.qps == 0 {
            self.by_account.remove(&share.account);
            self.unused_shares.push(index);
        }
    }

    pub fn resize(&mut self, reservation: &mut Reservation, packets: u32) {
        if let Some(index) = reservation.share {
            let before = std::mem::replace(&mut reservation.packets, packets);
            let share = &mut self.shares[index];
            share.packets = share.packets - before + packets;
            self.packets = self.packets - before + packets;
        }
    }

    /// For the queue pairs that send to `peer` now.
    pub fn widen(&mut self, peer: IpAddr, wide: WideWindow) {
        if let Some(index) = self.by_account.get(&Account::Peer(peer)) {
            self.shares[*index].wide = wide;
        }
    }

    #[inline]
    pub fn wide_window(&self, reservation: &Reservation, now: Duration) -> Option<u32> {
        let (window, end) = self.shares[reservation.share?].wide;
        (now < end).then_some(window)
    }

    fn has_room(&self, share: usize, limit: u32) -> bool {
        self.shares[share].packets < limit.saturating_sub(self.packets)
    }

    /// Says whether the queue pair may reserve more now. If not, it waits for [`Self::admit`].
    pub fn request(&mut self, reservation: &mut Reservation, qpn: Qpn, limit: u32) -> bool {
        let Some(index) = reservation.share.filter(|_| !reservation.is_waiting) else {
            return false;
        };
        if self.shares[index].waiting.is_empty() {
            if self.has_room(index, limit) {
                return true;
            }
            self.waiting.push_back(index);
        }
        self.shares[index].waiting.push_back(qpn);
        reservation.is_waiting = true;
        false
    }

    /// The place, among the shares that wait, of the first with room.
    fn next_place(&self, limit: u32) -> Option<usize> {
        if self.packets >= limit {
            return None;
        }
        (self.waiting.iter()).position(|share| self.has_room(*share, limit))
    }

    pub fn is_contended(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn can_admit(&self, limit: u32) -> bool {
        self.next_place(limit).is_some()
    }

    /// The next queue pair whose wait is over. It must call [`Self::end_wait`].
    pub fn admit(&mut self, limit: u32) -> Option<Qpn> {
        let index = self.waiting.remove(self.next_place(limit)?)?;
        let waiting = &mut self.shares[index].waiting;
        if waiting.len() > 1 {
            self.waiting.push_back(index);
        }
        waiting.pop_front()
    }

    pub fn end_wait(reservation: &mut Reservation) {
        reservation.is_waiting = false;
    }

    pub fn record(&mut self, reservation: &Reservation, progress: Progress) {
        self.progress = progress;
        if let Some(index) = reservation.share {
            self.shares[index].progress = progress;
        }
    }

    /// When the latest response came, from this peer or any, if its request is no newer than
    /// `time`. What was sent at `time` was then still in a queue behind it.
    pub fn queued_until(&self, reservation: &Reservation, time: Duration) -> Option<Duration> {
        let own = reservation.share.map(|index| self.shares[index].progress);
        let latest = own.into_iter().chain([self.progress]);
        let ahead = latest.filter(|progress| progress.requested <= time);
        ahead.map(|progress| progress.arrived).max()
    }
}
