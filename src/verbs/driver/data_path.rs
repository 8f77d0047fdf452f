//! The device's say in the data path, and its turns.

use std::time::Duration;

use softroce_io::{Node, Port};

use super::drops::Dropped;
use super::{Driver, Notice, reasons};
use crate::connect::cm::Refusal;
use crate::endpoint::management::destination_qpn;
use crate::endpoint::{Application, Endpoint, Judged};
use crate::link::LinkEvent;
use crate::rules::Violation;
use crate::transport::{Outcome, Path};
use crate::verbs::Event;
use crate::verbs::error::Explain;
use crate::wire::cm::{Mad, RejectReason};

/// Frames taken in one turn.
const BUDGET: usize = 128;
/// Batches sent before the link is read again.
const SEND_ROUNDS: usize = 4;
const TIDY_INTERVAL: Duration = Duration::from_millis(100);
/// A packet for an unknown address makes us read the kernel's again, at most this often.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);

impl Application for Driver {
    const READS_PAYLOADS: bool = false;

    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    #[inline]
    fn prepare(&mut self, now: Duration, path: &Path, _: &[u8]) -> Result<(), Violation> {
        let actual = path.destination;
        if self.endpoint.network.is_own(actual) || actual.is_multicast() {
            return Ok(());
        }
        if now >= self.reread_at {
            self.reread_at = now + REREAD_INTERVAL;
            self.port.read_addresses(&mut self.endpoint.network);
        }
        match self.endpoint.network.is_own(actual) {
            true => Ok(()),
            false => Err(Violation::NotOurAddress { actual }),
        }
    }

    #[inline]
    fn react(&mut self, now: Duration, judged: &Judged<'_>) {
        self.has_news |= self.shows_frames;
        if self.shows_frames && judged.refusal.is_none() {
            return;
        }
        let (verdict, engine) = (judged.judgement.verdict, &self.endpoint.engine);
        self.has_failed |= verdict.fatal;
        let rnr_naks = engine.counters().rnr_nak_retry_err;
        let is_rnr_nak = std::mem::replace(&mut self.rnr_naks, rnr_naks) != rnr_naks;
        // A NAK is executed too, and shows that nothing has moved.
        if !self.has_executed
            && verdict.outcome == Outcome::Executed
            && !verdict.fatal
            && !is_rnr_nak
        {
            self.has_executed = destination_qpn(judged.bytes).is_some_and(|qpn| qpn.value() > 1);
        }
        if judged.is_sound && (verdict.violation.is_some() || is_rnr_nak) {
            reasons::look_for_stall(&mut self.qps, engine, now, (judged.bytes, verdict));
            // These draw no line of their own, but show that RDMA was tried.
            self.drops.has_refused |=
                is_rnr_nak || matches!(verdict.outcome, Outcome::Naked | Outcome::Duplicate);
        }
        if let Some(mut dropped) = Dropped::of(now, judged) {
            let is_own = self.endpoint.network.is_own(judged.source);
            dropped.is_routine |= judged.destination.is_multicast() && is_own;
            // A server may be about to listen. Its client tries again, and itself says if that fails.
            dropped.is_routine |= is_own && is_early_request(judged, self.endpoint.network.slot);
            self.drops.note(dropped);
        }
    }
}

/// Whether it is another process's REQ, and found no listener.
fn is_early_request(judged: &Judged<'_>, own_slot: Option<u8>) -> bool {
    let Some(Refusal::Rejected { objection, .. }) = judged.refusal else {
        return false;
    };
    let mad = judged.packet().and_then(|it| Mad::parse(it.payload).ok());
    let slot = mad.map(|mad| mad.message.ids().0.0.to_be_bytes()[0]);
    objection.reason() == RejectReason::BAD_SERVICE_ID && own_slot.is_some() && slot != own_slot
}

impl Node for Driver {
    fn port(&mut self) -> &mut Port {
        &mut self.port
    }

    /// Sending a frame takes longer than a spinning caller's reply to a lone message, so that
    /// message's ACK waits for the next call, and then leaves behind the reply. In shared memory it
    /// costs little, and the peer takes it while the reply is made.
    fn turn(&mut self, will_spin: bool) -> bool {
        let (now, was_owing) = (self.now(), self.endpoint.wants_to_transmit());
        // The timers come after the frames, one of which may be the ACK that they wait for.
        let frames = self.receive(now, BUDGET, |_| ()) + self.handle_timeout(now);
        if self.tidy_at.take_if(|at| *at <= now).is_some() {
            self.tidy(now);
        }
        if frames > 0 {
            self.note_activity(now);
        }
        // A program that sees its queue pair fail may abort at once, so that NAK is never held.
        let has_failed = std::mem::take(&mut self.has_failed);
        let is_lone_frame = self.port.last_arrival.take().is_some() && (1..=2).contains(&frames);
        if will_spin && !has_failed && !was_owing && is_lone_frame {
            self.endpoint.engine.settings_mut().posts_go_first = true;
            self.take_cm_events(now);
            self.take_events();
        } else {
            // The clock is read again only if this turn has taken time.
            self.transmit_at(if frames > 0 { self.now() } else { now });
        }
        frames > 0
    }

    fn transmit(&mut self) {
        self.transmit_at(self.now());
    }

    fn next_wake(&mut self) -> Option<Duration> {
        self.endpoint_wake().into_iter().chain(self.tidy_at).min()
    }

    fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    fn take_link_events(&mut self) {
        while let Some(event) = self.port.poll_event(&mut self.endpoint.network) {
            match event {
                LinkEvent::Down | LinkEvent::Up if let Some(watcher) = self.watcher => {
                    let is_up = event == LinkEvent::Up;
                    watcher.notice(self, Notice::Link { is_up });
                }
                LinkEvent::Down => self.raise(Event::LinkDown),
                LinkEvent::Up => self.raise(Event::LinkUp),
                LinkEvent::MtuChanged(_) => match self.port.path_mtu() {
                    Ok(mtu) => {
                        self.set_mtu(mtu);
                    }
                    Err(error) => tracing::warn!("{error}"),
                },
                _ => {}
            }
        }
    }
}

impl Driver {
    fn transmit_at(&mut self, now: Duration) {
        let discarded = self.port.discarded;
        self.endpoint.engine.settings_mut().posts_go_first = false;
        self.take_cm_events(now);
        for _ in 0..SEND_ROUNDS {
            if self.send(now) > 0 {
                self.note_activity(now);
            }
            if self.port.is_busy() || !self.endpoint.wants_to_transmit() {
                break;
            }
        }
        if self.port.discarded.checked_ilog2() != discarded.checked_ilog2()
            && !self.port.has_ended()
            && let Some(error) = self.why_refused()
        {
            tracing::warn!(count = self.port.discarded, "discarded a frame: {error}");
        }
        self.take_events();
    }

    /// The recording comes before the program can see what the frames did, since it may crash at once.
    pub(in crate::verbs) fn take_events(&mut self) {
        if self.endpoint.engine.has_loans() {
            self.send_relays();
        }
        if !self.stamped_cqs.is_empty() {
            self.stamp_completions();
        }
        if self.recorder.is_some() {
            self.record_failures();
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.write_out(&mut self.endpoint.events);
            if recorder.is_unsettled() {
                self.note_activity(self.now());
            }
        }
        for (problem, packets) in self.endpoint.network.take_unsent() {
            self.drops.note_unsent(problem.explain(), packets);
        }
        match self.watcher {
            Some(watcher) => self.tell_watcher(watcher),
            None => self.take_engine_events(),
        }
    }

    pub(super) fn note_activity(&mut self, now: Duration) {
        self.has_moved = true;
        self.tidy_at.get_or_insert(now + TIDY_INTERVAL);
    }

    fn tidy(&mut self, now: Duration) {
        self.release_regions();
        self.take_link_events();
        self.endpoint.network.tidy(now);
        let lost = self.endpoint.tally.lost;
        if std::mem::replace(&mut self.lost, lost).checked_ilog2() != lost.checked_ilog2() {
            tracing::warn!("had no room for {lost} arriving frames");
        }
    }
}
