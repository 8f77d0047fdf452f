//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use softroce_proto::transport::{Event, QpErrorKind};

use super::arming::ArmedCount;
use super::{Context, Cq, Qp, Srq};
use crate::abi::*;
use crate::adapter::Registry;
use crate::failure::{call, explain, object, status, void};
use crate::object::{Ref, Users};
use crate::queue::{Queue, Unacknowledged};
use crate::signals::interruptibly;

unsafe extern "C-unwind" {
    safe fn pthread_testcancel();
}

#[repr(C)]
pub struct CompChannel {
    c: ibv_comp_channel,
    context: Ref<Context>,
    pub queue: Queue<Ref<Cq>>,
    pub users: Users,
    pub armed: ArmedCount,
}

pub unsafe extern "C" fn ibv_create_comp_channel(
    context: Ref<Context>,
) -> Option<Ref<CompChannel>> {
    object("ibv_create_comp_channel", || {
        let queue = Queue::new()?;
        let c = ibv_comp_channel {
            context: Some(context),
            fd: queue.fd(),
            refcnt: 0,
        };
        Ok(Ref::new(CompChannel {
            c,
            context,
            queue,
            users: Users::default(),
            armed: ArmedCount::default(),
        }))
    })
}

pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: Ref<CompChannel>) -> c_int {
    status("ibv_destroy_comp_channel", || {
        if channel.context.adapter().is_ok() {
            channel.users.check_none("completion queues")?;
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { channel.free() };
        }
        Ok(())
    })
}

/// Waits until `take` gives something. A thread may be cancelled in it.
pub fn await_event<T, R>(
    name: &str,
    context: &Context,
    queue: &Queue<T>,
    mut take: impl FnMut() -> Option<R>,
) -> Option<R> {
    // A read is a cancellation point also when it need not sleep.
    pthread_testcancel();
    loop {
        let attempt = || {
            let device = &context.adapter()?.launched.device;
            if let Some(taken) = take() {
                return Ok(Some(taken));
            }
            let awake = queue.expect(|| interruptibly(|| device.wait_awake(&mut take)));
            if !matches!(awake, Some(Ok(_))) {
                device.hand_over();
            }
            awake.transpose()
        };
        if let Some(taken) = call(name, attempt).ok()? {
            return Some(taken);
        }
        queue.wait().then_some(())?;
    }
}

pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: &CompChannel,
    cq: &mut MaybeUninit<Ref<Cq>>,
    cq_context: &mut MaybeUninit<*mut c_void>,
) -> c_int {
    let take = || channel.queue.pop(|cq| cq.notifications.add());
    await_event("ibv_get_cq_event", &channel.context, &channel.queue, take).map_or(-1, |taken| {
        cq_context.write(cq.write(taken).c.cq_context.get());
        0
    })
}

pub unsafe extern "C" fn ibv_ack_cq_events(cq: &Cq, count: u32) {
    void("ibv_ack_cq_events", || {
        cq.notifications.acknowledge(count.into());
    });
}

#[derive(Clone, Copy)]
pub struct AsyncEvent(ibv_async_event);

impl AsyncEvent {
    fn owed(&self) -> Option<&Unacknowledged> {
        let element = self.0.element;
        // SAFETY: an object's destruction takes its events from the queue, and waits for the others.
        unsafe {
            match self.0.event_type {
                IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR => None,
                IBV_EVENT_CQ_ERR => Some(&(*ptr::with_exposed_provenance::<Cq>(element)).events),
                IBV_EVENT_SRQ_LIMIT_REACHED => {
                    Some(&(*ptr::with_exposed_provenance::<Srq>(element)).events)
                }
                _ => Some(&(*ptr::with_exposed_provenance::<Qp>(element)).events),
            }
        }
    }
}

impl Context {
    pub(super) fn raise(&self, element: usize, event_type: u32) {
        /// A program need not read them, and those of the port belong to nothing that it destroys.
        const MOST: usize = 1 << 18;
        self.events.change(|events| {
            events.drain(..events.len().saturating_sub(MOST));
            events.push_back(AsyncEvent(ibv_async_event {
                element,
                event_type,
            }));
        });
    }

    /// For an object that is being destroyed, and has left the registry.
    pub fn settle_events<T>(&self, object: Ref<T>, owed: &Unacknowledged, destroyer: &str) {
        self.events
            .change(|events| events.retain(|event| event.0.element != object.address()));
        owed.wait(destroyer, "ibv_ack_async_event");
    }
}

pub fn raise(registry: &Registry, event: Event) {
    let (qpn, event_type) = match event {
        Event::Completion(id) => {
            return registry
                .cqs
                .get(&id)
                .into_iter()
                .for_each(|cq| Cq::notify(*cq));
        }
        Event::CqOverrun(id) => {
            if let Some(cq) = registry.cqs.get(&id) {
                let entries = cq.c.cqe.get();
                explain(format_args!(
                    "a CQ of {entries} entries has overrun, and completions are lost [cq.overrun]. Fix: Call ibv_poll_cq sooner, or give ibv_create_cq a larger cqe."
                ));
                cq.context.raise(cq.address(), IBV_EVENT_CQ_ERR);
            }
            return;
        }
        Event::SrqLimit(id) => {
            if let Some(srq) = registry.srqs.get(&id) {
                srq.limit.store(0, Relaxed);
                srq.context
                    .raise(srq.address(), IBV_EVENT_SRQ_LIMIT_REACHED);
            }
            return;
        }
        Event::QpError {
            qpn,
            kind: QpErrorKind::Fatal,
            ..
        } => (qpn, IBV_EVENT_QP_FATAL),
        Event::QpError {
            qpn,
            kind: QpErrorKind::InvalidRequest,
            ..
        } => (qpn, IBV_EVENT_QP_REQ_ERR),
        Event::QpError {
            qpn,
            kind: QpErrorKind::Access,
            ..
        } => (qpn, IBV_EVENT_QP_ACCESS_ERR),
        Event::Established(qpn) => (qpn, IBV_EVENT_COMM_EST),
        Event::SendDrained(qpn) => (qpn, IBV_EVENT_SQ_DRAINED),
        Event::LastReceive(qpn) => (qpn, IBV_EVENT_QP_LAST_WQE_REACHED),
    };
    if let Some(qp) = registry.qps.get(&qpn) {
        qp.context.raise(qp.address(), event_type);
    }
    registry.xrc.raise(qpn, event_type);
}

pub fn raise_for_port(registry: &Registry, is_up: bool) {
    let event_type = if is_up {
        IBV_EVENT_PORT_ACTIVE
    } else {
        IBV_EVENT_PORT_ERR
    };
    // The port's number is an int at the start of the union.
    let mut element = [0; size_of::<usize>()];
    element[..4].copy_from_slice(&1_i32.to_ne_bytes());
    (registry.contexts.iter())
        .for_each(|context| context.raise(usize::from_ne_bytes(element), event_type));
}

pub unsafe extern "C-unwind" fn ibv_get_async_event(
    context: &Context,
    out: &mut MaybeUninit<ibv_async_event>,
) -> c_int {
    let take = || {
        context
            .events
            .pop(|event| event.owed().into_iter().for_each(Unacknowledged::add))
    };
    await_event("ibv_get_async_event", context, &context.events, take).map_or(-1, |event| {
        out.write(event.0);
        0
    })
}

pub unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    void("ibv_ack_async_event", || {
        AsyncEvent(*event)
            .owed()
            .into_iter()
            .for_each(|owed| owed.acknowledge(1));
    });
}
