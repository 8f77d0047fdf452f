//! Counts kept on the data path, so that they are never lost.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Judgement;
use crate::rules::Rule;
use crate::transport::Outcome;

/// Frames taken in a span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    pub packets: u64,
    pub bytes: u64,
    pub span: Duration,
}

impl Rate {
    pub fn packets_per_second(&self) -> f64 {
        self.packets as f64 / self.span.as_secs_f64()
    }

    pub fn bits_per_second(&self) -> f64 {
        8.0 * self.bytes as f64 / self.span.as_secs_f64()
    }
}

/// What an endpoint has received and sent.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    outcomes: [u64; Outcome::ALL.len()],
    /// How often each rule was broken through no fault of ours.
    pub rules: BTreeMap<Rule, u64>,
    pub bytes: u64,
    pub sent: u64,
    pub sent_bytes: u64,
    /// 802.3x and PFC.
    pub pause_frames: u64,
    /// Frames that arrived and that we had no room for.
    pub lost: u64,
    /// Packets that were out of sequence because of those.
    pub after_loss: u64,
    /// The fastest that packets were taken, and the fastest while none was lost.
    pub peak: Option<Rate>,
    pub peak_without_loss: Option<Rate>,
    window: Rate,
    window_start: Duration,
    window_end: Duration,
    lost_before_window: u64,
}

impl Tally {
    const WINDOW: Duration = Duration::from_millis(100);

    pub fn packets(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    pub fn of(&self, outcome: Outcome) -> u64 {
        self.outcomes[outcome as usize]
    }

    /// Says whether this is the first packet to break its rule.
    #[inline]
    pub fn count_packet(&mut self, now: Duration, judgement: &Judgement, wire_len: usize) -> bool {
        self.count_traffic(now, 1, wire_len as u64);
        self.bytes += wire_len as u64;
        self.outcomes[judgement.verdict.outcome as usize] += 1;
        self.after_loss += u64::from(judgement.our_loss);
        judgement
            .verdict
            .violation
            .filter(|_| !judgement.our_loss && !judgement.is_ours)
            .is_some_and(|violation| {
                let count = self.rules.entry(violation.rule()).or_default();
                *count += 1;
                *count == 1
            })
    }

    /// Counts toward the rates only.
    #[inline]
    pub fn count_traffic(&mut self, now: Duration, packets: u64, bytes: u64) {
        // The packets of a turn have the same time.
        if now > self.window_end || self.window.packets == 0 {
            if now >= self.window_start + Self::WINDOW {
                self.close_window();
            }
            if self.window.packets == 0 {
                self.window_start = now;
            }
            (self.window.span, self.window_end) = (now.saturating_sub(self.window_start), now);
        }
        self.window.packets += packets;
        self.window.bytes += bytes;
    }

    /// Adds the counts of another thread. Peaks cannot be added.
    pub fn add(&mut self, other: &Tally) {
        (self.outcomes.iter_mut().zip(other.outcomes)).for_each(|(own, other)| *own += other);
        for (rule, count) in &other.rules {
            *self.rules.entry(*rule).or_default() += count;
        }
        self.bytes += other.bytes;
        self.sent += other.sent;
        self.sent_bytes += other.sent_bytes;
        self.pause_frames += other.pause_frames;
        self.lost += other.lost;
        self.after_loss += other.after_loss;
    }

    /// A few packets in a short span say nothing of a rate, so they count as the whole window's.
    pub fn close_window(&mut self) {
        const ENOUGH: u64 = 1000;
        let mut window = std::mem::take(&mut self.window);
        if window.packets < ENOUGH || window.span.is_zero() {
            window.span = Self::WINDOW;
        }
        let lossless = std::mem::replace(&mut self.lost_before_window, self.lost) == self.lost;
        let peaks = [
            Some(&mut self.peak),
            lossless.then_some(&mut self.peak_without_loss),
        ];
        for peak in peaks.into_iter().flatten().filter(|_| window.packets > 0) {
            if peak.is_none_or(|peak| window.bits_per_second() > peak.bits_per_second()) {
                *peak = Some(window);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::Violation;
    use crate::transport::Verdict;

    #[test]
    fn the_rate_kept_up_with_leaves_out_the_time_of_loss() {
        let judgement = Verdict::dropped(Violation::IpTtl).into();
        let mut tally = Tally::default();
        for packet in 0..2000 {
            assert_eq!(
                tally.count_packet(Duration::from_micros(50 * packet), &judgement, 1000),
                packet == 0
            );
        }
        for packet in 0..10_000 {
            tally.count_packet(
                Duration::from_micros(1_000_000 + 10 * packet),
                &judgement,
                1000,
            );
        }
        tally.lost += 5;
        tally.close_window();
        let thousands = |rate: Option<Rate>| (rate.unwrap().packets_per_second() / 1000.0).round();
        assert_eq!(
            (thousands(tally.peak_without_loss), thousands(tally.peak)),
            (20.0, 100.0)
        );
    }
}
