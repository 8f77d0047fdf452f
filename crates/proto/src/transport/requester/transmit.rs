//! Turns the request at the cursor into its next packets.

use super::work::Work;
use super::{Requester, Timer, psn_of};
use crate::rules::{Access, QpState, Status, Violation};
use crate::transport::qp::{Context, Sent};
use crate::transport::{Action, Data, Outbox};
use crate::wire::{Operation, Position, Psn};

impl Requester {
    /// Sends one packet or up to `most` Middle packets, after any work before it that stays on this side.
    pub(in crate::transport) fn send_next(
        &mut self,
        context: &mut Context<'_>,
        most: u32,
        outbox: &mut dyn Outbox,
    ) -> Sent {
        while self.can_proceed(context) {
            if !self.may_use_link(context) {
                return Sent::Nothing;
            }
            let work = &mut self.queue[self.cursor];
            if !std::mem::replace(&mut work.begun, true) {
                work.failure = begin(context, work).err();
            }
            if work.failure.is_some() {
                break;
            }
            if work.operation().is_none() {
                self.cursor += 1;
                continue;
            }
            match self.send_packets(context, most, outbox) {
                Ok(count) => return Sent::Data(count),
                Err(violation) => {
                    self.queue[self.cursor].failure = Some((Status::LocalProtection, violation))
                }
            }
        }
        self.release_unused(context.group);
        Sent::Nothing
    }

    /// Whether the queue pair's own state lets the request at the cursor go on.
    #[inline(always)]
    pub(super) fn can_proceed(&self, context: &Context<'_>) -> bool {
        let Some(work) = self.queue.get(self.cursor) else {
            return false;
        };
        let attributes = &context.qp.attributes;
        let is_read = work.needs_own_response();
        let draining = context.qp.state == QpState::SendDrained && !work.begun;
        let fenced = work.request.fence && self.reads_in_flight > 0;
        // What was posted before the depth was lowered to zero must still finish.
        let too_deep = is_read && self.reads_in_flight >= attributes.initiator_depth.max(1).into();
        let window_full = (self.asked > self.acked && self.fills_window(context, self.next))
            || (is_read && work.end - self.acked > Psn::WINDOW.into());
        let waiting = matches!(self.timer, Timer::RnrWait(_)) || self.credits.is_closed();
        work.failure.is_none() && !(draining || fenced || too_deep || window_full || waiting)
    }

    pub(super) fn window(&self, context: &Context<'_>) -> u32 {
        let wide = (context.group.in_flight).wide_window(&self.flight.reservation, context.now);
        let full = wide.unwrap_or(context.group.settings.window);
        (self.adaptive.as_ref()).map_or(full, |adaptive| adaptive.window().min(full))
    }

    /// Several ACKs per window keep it open.
    pub(super) fn ack_interval(&self, context: &Context<'_>) -> u64 {
        u64::from(self.window(context) / 4).max(1)
    }

    fn fills_window(&self, context: &Context<'_>, next: u64) -> bool {
        next - self.acked >= self.window(context).into()
    }

    /// Just past the next packet that asks for an ACK whatever its position.
    fn next_ack_request(&self, context: &Context<'_>) -> u64 {
        let regular = (self.next + 1).next_multiple_of(self.ack_interval(context));
        let window_end = self.acked + u64::from(self.window(context));
        regular
            .min(self.flight.end)
            .min(window_end.max(self.next + 1))
    }

    /// Returns how many left.
    fn send_packets(
        &mut self,
        context: &Context<'_>,
        most: u32,
        outbox: &mut dyn Outbox,
    ) -> Result<u32, Violation> {
        let (qp, work) = (context.qp, &self.queue[self.cursor]);
        let mtu = qp.attributes.mtu.bytes();
        let offset = (self.next - work.first) as u32 * mtu;
        let mut after = if work.needs_own_response() {
            work.end
        } else {
            self.next + 1
        };
        let position = Position::new(offset == 0, after == work.end);
        let mut count = 1;
        if position == Position::Middle {
            after = (self.next + u64::from(most)).min(work.end - 1);
            if qp.is_reliable() {
                after = after.min(self.next_ack_request(context));
            }
            count = (after - self.next) as u32;
        }
        let payload_len = if work.stores_result() {
            0
        } else {
            (work.len - offset).min(mtu)
        };

        let mut headers = work.headers(qp, psn_of(qp, self.next), position, offset);
        if qp.is_reliable() {
            let begins_send = position.starts() && work.operation() == Some(Operation::Send);
            let probes = begins_send && self.credits.begin_send(work.receives_before, self.next);
            headers.bth.ack_req = position.ends()
                || probes
                || after == self.flight.end
                || after.is_multiple_of(self.ack_interval(context))
                || (self.asked <= self.acked && self.fills_window(context, after));
        }
        let route = match &work.request.destination {
            Some(to) if !qp.is_connected() => &qp.route_to(&to.address, to.qpn),
            _ => &qp.route,
        };
        let sent = outbox.send(
            route,
            (headers, count),
            payload_len as usize,
            |skipped, payload| fill(context, work, offset + skipped, payload),
        )?;
        after -= u64::from(count - sent);

        if position.ends() {
            self.cursor += 1;
            self.reads_in_flight += u32::from(work.needs_own_response());
        }
        self.next = after;
        self.sent = self.sent.max(after);
        if headers.bth.ack_req && sent == count {
            self.asked = after;
        }
        if !qp.is_reliable() {
            self.acked = after;
        } else if self.timer == Timer::Idle {
            self.restart_timer(context);
        }
        Ok(sent)
    }
}

/// What happens once, before a request's first packet.
fn begin(context: &mut Context<'_>, work: &Work) -> Result<(), (Status, Violation)> {
    let (keys, accessor) = (&mut context.group.keys, context.qp.accessor());
    let needed = if work.stores_result() {
        Access::LOCAL_WRITE
    } else {
        Access::empty()
    };
    match work.request.action {
        Action::Bind(bind) => keys
            .change(|keys| keys.bind(accessor, bind))
            .map_err(|why| (Status::WindowBind, why)),
        Action::Invalidate(key) => keys
            .change(|keys| keys.invalidate(accessor, key))
            .map_err(|why| (Status::LocalQpOperation, why)),
        _ => keys
            .read()
            .check_local(accessor.domain, work.request.data.segments(), needed)
            .map_err(|why| (Status::LocalProtection, why)),
    }
}

#[inline]
fn fill(
    context: &Context<'_>,
    work: &Work,
    offset: u32,
    payload: &mut [u8],
) -> Result<(), Violation> {
    match (&work.request.action, &work.request.data) {
        (Action::AtomicWrite { bytes, .. }, _) => payload.copy_from_slice(bytes),
        (_, Data::Inline(bytes)) => {
            payload.copy_from_slice(&bytes[offset as usize..][..payload.len()])
        }
        (_, Data::Segments(segments)) => {
            context
                .group
                .keys
                .read()
                .gather(context.qp.config.domain, segments, offset, payload)?
        }
    }
    Ok(())
}
