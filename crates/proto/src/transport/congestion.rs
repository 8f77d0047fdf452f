//! ECN: a marked packet draws a CNP, and a CNP slows the queue pair down for a while.

use std::time::Duration;

use super::Route;

#[derive(Debug, Default)]
pub(super) struct Congestion {
    pub notifier: Notifier,
    pub pacer: Pacer,
}

/// Decides when a CNP is due.
#[derive(Debug, Default)]
pub(super) struct Notifier {
    quiet_until: Duration,
    pub due: Option<Route>,
}

impl Notifier {
    const INTERVAL: Duration = Duration::from_micros(50);
    /// DSCP 48 and ECT(0), as a ConnectX sends them.
    const TRAFFIC_CLASS: u8 = 0xc2;

    pub fn saw_mark(&mut self, now: Duration, back: Route) {
        if now >= self.quiet_until {
            self.quiet_until = now + Self::INTERVAL;
            self.due = Some(Route {
                traffic_class: Self::TRAFFIC_CLASS,
                source_port: 0,
                is_cnp: true,
                ..back
            });
        }
    }
}

/// Keeps a gap between data packets. A CNP doubles it, and each quiet period halves it.
#[derive(Debug, Default)]
pub(super) struct Pacer {
    gap: Duration,
    changed: Duration,
    next_send: Duration,
}

impl Pacer {
    const SMALLEST_GAP: Duration = Duration::from_micros(16);
    const LARGEST_GAP: Duration = Duration::from_millis(1);
    /// CNPs closer together than this are about the same congestion.
    const REACTION: Duration = Duration::from_micros(200);
    const QUIET_PERIOD: Duration = Duration::from_millis(4);
    /// A thread that wakes late may catch up by this much.
    const SLACK: Duration = Duration::from_micros(100);

    pub fn slow_down(&mut self, now: Duration) {
        self.recover(now);
        if self.gap.is_zero() || now >= self.changed + Self::REACTION {
            self.gap = (2 * self.gap).clamp(Self::SMALLEST_GAP, Self::LARGEST_GAP);
            self.changed = now;
            self.next_send = self.next_send.max(now);
        }
    }

    fn recover(&mut self, now: Duration) {
        while !self.gap.is_zero() && now >= self.changed + Self::QUIET_PERIOD {
            self.changed += Self::QUIET_PERIOD;
            self.gap = if self.gap > Self::SMALLEST_GAP {
                self.gap / 2
            } else {
                Duration::ZERO
            };
        }
    }

    pub fn is_slowed(&self) -> bool {
        !self.gap.is_zero()
    }

    /// When the next data packet may leave, if that is not now.
    pub fn holds_until(&self, now: Duration) -> Option<Duration> {
        (now < self.next_send).then_some(self.next_send)
    }

    pub fn sent(&mut self, now: Duration) {
        self.recover(now);
        if !self.gap.is_zero() {
            self.next_send = self.next_send.max(now.saturating_sub(Self::SLACK)) + self.gap;
        }
    }
}
