//! Which queue pairs have something to send, and which wait for a time.

use std::collections::VecDeque;
use std::time::Duration;

use super::timers::Timers;
use crate::wire::Qpn;

/// A queue pair's own record of where it stands in the [`Schedule`].
#[derive(Debug, Default)]
pub(super) struct ScheduleEntry {
    pub is_ready: bool,
    pub wake: Option<Duration>,
}

#[derive(Debug, Default)]
pub(super) struct Schedule {
    /// Served round robin.
    pub ready: VecDeque<Qpn>,
    wakes: Timers,
}

impl Schedule {
    pub fn mark_ready(&mut self, qpn: Qpn, entry: &mut ScheduleEntry) {
        if !std::mem::replace(&mut entry.is_ready, true) {
            self.ready.push_back(qpn);
        }
    }

    pub fn resume_first(&mut self, qpn: Qpn, entry: &mut ScheduleEntry) {
        entry.is_ready = true;
        self.ready.push_front(qpn);
    }

    /// An earlier wake is left standing, because an ACK timer moves on with every ACK and
    /// waking in vain is cheaper than following it.
    pub fn wake_by(&mut self, time: Duration, qpn: Qpn, entry: &mut ScheduleEntry) {
        if entry.wake.is_none_or(|scheduled| time < scheduled) {
            if let Some(scheduled) = entry.wake.replace(time) {
                self.wakes.cancel((scheduled, qpn));
            }
            self.wakes.set((time, qpn));
        }
    }

    pub fn cancel(&mut self, qpn: Qpn, entry: &ScheduleEntry) {
        if entry.is_ready {
            self.ready.retain(|waiting| *waiting != qpn);
        }
        if let Some(scheduled) = entry.wake {
            self.wakes.cancel((scheduled, qpn));
        }
    }

    pub fn next_wake(&self) -> Option<Duration> {
        self.wakes.first().map(|(time, _)| time)
    }

    pub fn pop_due(&mut self, now: Duration) -> Option<Qpn> {
        let (_, qpn) = self.wakes.first().filter(|(time, _)| *time <= now)?;
        self.wakes.pop();
        Some(qpn)
    }
}
