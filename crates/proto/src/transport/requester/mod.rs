//! The requester: the send queue, from posting to completion.
//!
//! Packets are counted from 0 in 64 bits, so that nothing here wraps. A packet's PSN is the
//! first PSN plus that count.

mod adaptive;
mod credits;
mod recovery;
mod reserve;
mod transmit;
mod work;

use std::collections::VecDeque;
use std::time::Duration;

use adaptive::AdaptiveRetransmission;
use credits::CreditGate;
use reserve::Flight;
use work::Work;

use super::group::Group;
use super::qp::Core;
use super::{Action, Completion, Event, QpErrorKind, SendRequest, Settings, VerbError};
use crate::rules::{QpState, Status, Violation};
use crate::wire::Psn;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Idle,
    AwaitingAck(AckWait),
    /// Nothing is sent until then.
    RnrWait(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct AckWait {
    began: Duration,
    /// The ACK timer's end. It moves on while the requests are seen to wait in a queue.
    end: Option<Duration>,
    /// When the packets stop counting as in flight, if that is before `end`.
    write_off: Option<Duration>,
}

impl AckWait {
    fn new(qp: &Core, began: Duration, counted_from: Duration) -> AckWait {
        let timeout = qp.attributes.ack_timeout();
        let is_long = timeout.is_none_or(|timeout| timeout > Requester::WRITE_OFF_AFTER);
        AckWait {
            began,
            end: timeout.map(|timeout| counted_from + timeout),
            write_off: is_long.then(|| counted_from + Requester::WRITE_OFF_AFTER),
        }
    }
}

/// In this order, since a queue pair that only responds reads no more than the first fields.
#[derive(Debug, Default)]
#[repr(C)]
pub(super) struct Requester {
    queue: VecDeque<Work>,
    /// The place in the queue of the request that `next` belongs to.
    cursor: usize,
    /// The oldest packet that is not acknowledged.
    acked: u64,
    /// The packet to send next. It is below `sent` while going back.
    next: u64,
    /// Just past the newest packet that asked for a response, since last going back.
    asked: u64,
    timer: Timer,
    /// The first packet that was never sent.
    sent: u64,
    /// The first packet that no posted request has.
    assigned: u64,
    /// The READs and atomics before the cursor.
    reads_in_flight: u32,
    retries_used: u8,
    rnr_retries_used: u8,
    /// A gap at `acked` has been acted on, so further signs of it are ignored.
    recovering: bool,
    peer_answered: bool,
    credits: CreditGate,
    /// Only after a loss. It is kept apart, since small queue pairs are faster when there are many.
    adaptive: Option<Box<AdaptiveRetransmission>>,
    flight: Flight,
    slots: HeldSlots,
}

/// The slots that completed requests keep, where only polling frees them.
#[derive(Debug, Default)]
struct HeldSlots {
    all: usize,
    /// Those that no completion stands for yet.
    unsignaled: u32,
}

impl HeldSlots {
    fn hold(&mut self, group: &Group) {
        if group.settings.polling_frees_slots {
            self.all += 1;
            self.unsignaled += 1;
        }
    }

    /// Makes this the completion that frees them.
    fn hand_to(&mut self, completion: Completion) -> Completion {
        Completion {
            slots: std::mem::take(&mut self.unsignaled),
            ..completion
        }
    }
}

impl Requester {
    fn post(
        &mut self,
        qp: &Core,
        settings: &Settings,
        request: SendRequest,
    ) -> Result<(), VerbError> {
        if matches!(
            qp.state,
            QpState::Reset | QpState::Init | QpState::ReadyToReceive
        ) {
            return Err(VerbError::CannotPost {
                what: "a send",
                state: qp.state,
                needed: QpState::ReadyToSend,
            });
        }
        if self.queue.len() + self.slots.all >= qp.config.send_depth {
            return Err(self.why_full(qp, settings));
        }
        let mut work = Work::new(qp, request, self.assigned)?;
        work.receives_before = self.credits.count_posted(work.takes_receive());
        self.assigned = work.end;
        self.queue.push_back(work);
        Ok(())
    }

    #[cold]
    fn why_full(&self, qp: &Core, settings: &Settings) -> VerbError {
        if qp.config.xrc_domain().is_some() {
            return VerbError::XrcTargetSends;
        }
        let (queue, depth) = ("send", qp.config.send_depth);
        let will_free =
            self.slots.all > self.slots.unsignaled as usize || self.posted().any(|r| r.signaled);
        match (settings.polling_frees_slots, will_free) {
            (false, _) => VerbError::QueueFull { queue, depth },
            (true, true) => VerbError::Unpolled { queue, depth },
            (true, false) => VerbError::NoneSignaled { depth },
        }
    }

    pub fn free_slots(&mut self, count: usize) {
        self.slots.all = self.slots.all.saturating_sub(count);
    }

    /// Posts all of them, or none.
    pub fn post_all(
        &mut self,
        qp: &Core,
        settings: &Settings,
        mut requests: impl Iterator<Item = SendRequest>,
    ) -> Result<(), VerbError> {
        let (len, assigned, credits) = (self.queue.len(), self.assigned, self.credits);
        let posted = requests.try_for_each(|request| self.post(qp, settings, request));
        if posted.is_err() {
            self.queue.truncate(len);
            (self.assigned, self.credits) = (assigned, credits);
        }
        posted
    }

    pub fn pending(&self) -> usize {
        self.queue.len()
    }

    pub fn posted(&self) -> impl Iterator<Item = &SendRequest> {
        self.queue.iter().map(|work| &work.request)
    }

    pub fn has_unsent(&self) -> bool {
        self.cursor < self.queue.len()
    }

    /// Whether every request that was begun has completed.
    pub fn is_drained(&self) -> bool {
        self.queue.front().is_none_or(|work| !work.begun)
    }

    pub fn next_psn(&self, qp: &Core) -> Psn {
        psn_of(qp, self.sent)
    }

    pub fn oldest_psn(&self, qp: &Core) -> Psn {
        psn_of(qp, self.acked)
    }

    pub fn deadline(&self) -> Option<Duration> {
        match self.timer {
            Timer::Idle => None,
            Timer::RnrWait(end) => Some(end),
            Timer::AwaitingAck(wait) => {
                let next = wait.write_off.or(wait.end)?;
                let adaptive = self.adaptive.as_ref().filter(|_| wait.end.is_some());
                Some(adaptive.map_or(next, |adaptive| adaptive.retry_time().min(next)))
            }
        }
    }

    #[inline]
    pub fn can_retire(&self) -> bool {
        (self.queue.front()).is_some_and(|work| work.is_over(self.acked))
    }

    /// Completes the requests that are done, in order, up to one that has failed.
    pub fn retire(&mut self, qp: &Core, group: &mut Group) -> Result<(), Violation> {
        let acked = self.acked;
        while let Some(work) = self.queue.pop_front_if(|work| work.is_over(acked)) {
            if self.cursor > 0 {
                self.cursor -= 1;
                self.reads_in_flight -= u32::from(work.needs_own_response());
            }
            let (id, kind) = (work.request.id, work.request.action.kind());
            self.slots.hold(group);
            if let Some((status, violation)) = work.failure {
                let mut failure = Completion::failure(id, qp.qpn, kind, status, Some(violation));
                failure.was_empty_write =
                    work.len == 0 && matches!(work.request.action, Action::Write(_));
                group.complete_failed(qp.config.send_cq, self.slots.hand_to(failure));
                return Err(violation);
            }
            if work.request.signaled {
                let success = Completion::success(id, qp.qpn, kind, work.len);
                group
                    .complete(qp.config.send_cq, self.slots.hand_to(success))
                    .inspect_err(|violation| {
                        group.events.push_back(Event::QpError {
                            qpn: qp.qpn,
                            kind: QpErrorKind::Fatal,
                            violation: *violation,
                        });
                    })?;
            }
            group.spares.keep_send(work.request);
        }
        Ok(())
    }

    /// Fails every request that is left.
    pub fn flush(&mut self, qp: &Core, group: &mut Group) {
        for work in self.queue.drain(..) {
            // One that was sent and refused keeps the peer's reason.
            let status = work
                .failure
                .filter(|(_, why)| matches!(why, Violation::Naked { .. }))
                .map_or(Status::Flushed, |(status, _)| status);
            let flushed = Completion::failure(
                work.request.id,
                qp.qpn,
                work.request.action.kind(),
                status,
                qp.fault(),
            );
            self.slots.hold(group);
            group.complete_failed(qp.config.send_cq, self.slots.hand_to(flushed));
        }
        (self.cursor, self.reads_in_flight, self.timer) = (0, 0, Timer::Idle);
        (self.acked, self.next, self.assigned) = (self.sent, self.sent, self.sent);
        self.release_all(group);
    }
}

fn psn_of(qp: &Core, packet: u64) -> Psn {
    qp.attributes.send_psn + packet as u32
}
