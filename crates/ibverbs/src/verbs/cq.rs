//! Completion queues, with both ways of polling.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::net::IpAddr;

use softroce::verbs::raw::Driver;
use softroce::verbs::{Status, WorkKind};
use softroce_proto::transport::{Completion, CqId, Notify};

use super::arming::Arming;
use super::{CompChannel, Context, depths, limits};
use crate::abi::*;
use crate::failure::{
    Result, at_most, call, explain, given, hold, invalid, object, status, unsupported,
};
use crate::object::{Ref, SpinLock, Users};
use crate::queue::Unacknowledged;

#[repr(C)]
pub struct Cq {
    pub c: ibv_cq_ex,
    pub context: Ref<Context>,
    pub id: CqId,
    pub notifications: Unacknowledged,
    pub events: Unacknowledged,
    /// `None` without a channel.
    arming: Option<Arming>,
    /// Held from the start of an extended poll to its end, and guards `current`.
    polling: SpinLock,
    current: Cell<ibv_wc>,
    timestamp: Cell<u64>,
    _of_channel: Option<Users>,
    of_parent_domain: Cell<Option<Users>>,
}

fn checked_size(entries: u32) -> Result<usize> {
    match entries {
        0 => invalid("cqe is 0, and must be at least 1"),
        _ => Ok(depths::of_ring(at_most("cqe", entries, limits::COMPLETIONS)?) as usize),
    }
}

impl Cq {
    pub fn create(
        context: Ref<Context>,
        entries: u32,
        cq_context: *mut c_void,
        channel: Option<Ref<CompChannel>>,
        vector: u32,
    ) -> Result<Ref<Cq>> {
        let (adapter, size) = (context.adapter()?, checked_size(entries)?);
        at_most("comp_vector", vector, 0)?;
        let operations = slots!(ibv_cq_ex {
            start_poll: start_poll,
            next_poll: next_poll,
            end_poll: end_poll,
            read_opcode: read_opcode,
            read_vendor_err: read_vendor_err,
            read_byte_len: read_byte_len,
            read_imm_data: read_imm_data,
            read_qp_num: read_qp_num,
            read_src_qp: read_src_qp,
            read_wc_flags: read_wc_flags,
            read_slid: read_slid,
            read_sl: read_sl,
            read_completion_ts: read_timestamp,
            read_completion_wallclock_ns: read_timestamp,
            read_dlid_path_bits: read_dlid_path_bits,
        });
        let cq = Ref::new(Cq {
            c: ibv_cq_ex {
                context: Some(context),
                channel,
                cq_context: Cell::new(cq_context),
                handle: adapter.next_handle(),
                cqe: Cell::new(size as u32),
                ..operations
            },
            context,
            id: adapter.with(|driver| driver.endpoint.engine.create_cq(size)),
            notifications: Unacknowledged::default(),
            events: Unacknowledged::default(),
            arming: channel.map(|channel| Arming::new(&channel.armed)),
            polling: SpinLock::new(),
            current: Cell::default(),
            timestamp: Cell::default(),
            of_parent_domain: Cell::default(),
            _of_channel: channel.map(|channel| channel.users.clone()),
        });
        adapter.registry().cqs.insert(cq.id, cq);
        Ok(cq)
    }

    pub fn notify(cq: Ref<Cq>) {
        cq.arming.iter().for_each(Arming::disarm);
        cq.c.channel
            .into_iter()
            .for_each(|channel| channel.queue.push(cq));
    }

    /// Gives at most `max` completions to `take`, with their places, and returns how many.
    fn poll(&self, max: usize, mut take: impl FnMut(usize, &Completion)) -> Result<usize> {
        let drain = |driver: &mut Driver| {
            let mut count = 0;
            while count < max
                && let Some(completion) = driver.endpoint.engine.poll_cq(self.id)
            {
                // A flush follows from something that was explained, or that the program did.
                if completion.status != Status::Flushed {
                    // UCX ends with such a WRITE, which may find the peer gone.
                    let is_probe =
                        completion.was_empty_write && completion.status == Status::RetryExceeded;
                    let tell = if is_probe { hold } else { explain };
                    driver.failure_line(&completion).into_iter().for_each(tell);
                }
                take(count, &completion);
                count += 1;
            }
            self.arming.iter().for_each(|it| it.note_poll(count));
            count
        };
        let may_sleep = self.arming.as_ref().is_some_and(Arming::may_sleep);
        Ok(self
            .context
            .adapter()?
            .launched
            .device
            .poll(may_sleep, self.id, drain))
    }
}

fn work_completion(completion: &Completion) -> ibv_wc {
    let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: match completion.kind {
            WorkKind::Write => IBV_WC_RDMA_WRITE,
            WorkKind::Read => IBV_WC_RDMA_READ,
            WorkKind::CompareSwap => IBV_WC_COMP_SWAP,
            WorkKind::FetchAdd => IBV_WC_FETCH_ADD,
            WorkKind::AtomicWrite => IBV_WC_ATOMIC_WRITE,
            WorkKind::Bind => IBV_WC_BIND_MW,
            WorkKind::Invalidate => IBV_WC_LOCAL_INV,
            WorkKind::Receive => IBV_WC_RECV,
            WorkKind::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,
            _ => IBV_WC_SEND,
        },
        byte_len: completion.len,
        imm_data: (completion
            .immediate
            .map(u32::to_be)
            .or(completion.invalidated))
        .unwrap_or(0),
        qp_num: completion.qpn.value(),
        src_qp: completion.sender.map_or(0, |sender| sender.qpn.value()),
        wc_flags: flag(completion.sender.is_some(), IBV_WC_GRH)
            | flag(completion.immediate.is_some(), IBV_WC_WITH_IMM)
            | flag(completion.invalidated.is_some(), IBV_WC_WITH_INV),
        // As mlx5 does on RoCE. UCX before 1.19 finds the sender's address in the GRH by it.
        sl: completion.sender.map_or(0, |sender| match sender.source {
            IpAddr::V6(_) => 1,
            IpAddr::V4(_) => 2,
        }),
        ..Default::default()
    }
}

pub unsafe extern "C" fn ibv_create_cq(
    context: Ref<Context>,
    entries: u32,
    cq_context: *mut c_void,
    channel: Option<Ref<CompChannel>>,
    vector: u32,
) -> Option<Ref<Cq>> {
    object("ibv_create_cq", || {
        Cq::create(context, entries, cq_context, channel, vector)
    })
}

pub unsafe extern "C" fn create_cq_ex(
    context: Ref<Context>,
    wanted: &ibv_cq_init_attr_ex,
) -> Option<Ref<Cq>> {
    object("ibv_create_cq_ex", || {
        let has_flags = wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0;
        let timestamps = u64::from(
            IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
        );
        if wanted.wc_flags & !(u64::from(IBV_WC_STANDARD_FLAGS) | timestamps) != 0 {
            return unsupported(format!(
                "completion fields beyond the standard ones and timestamps, and wc_flags is {:#x}",
                wanted.wc_flags
            ));
        } else if wanted.comp_mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) != 0
        {
            return invalid(format!(
                "comp_mask {:#x} holds an unknown flag",
                wanted.comp_mask
            ));
        } else if has_flags && wanted.flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0 {
            return unsupported("CQs that ignore an overrun");
        }
        let has_parent = wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
        let parent = has_parent
            .then(|| given(wanted.parent_domain, "parent_domain"))
            .transpose()?;
        let cq = Cq::create(
            context,
            wanted.cqe,
            wanted.cq_context,
            wanted.channel,
            wanted.comp_vector,
        )?;
        cq.of_parent_domain
            .set(parent.map(|parent| parent.users.clone()));
        if wanted.wc_flags & timestamps != 0 {
            context.adapter.with(|driver| driver.stamp_cq(cq.id));
        }
        Ok(cq)
    })
}

/// The clock of timestamps. As on mlx5, all its ticks are in `tv_nsec`.
pub unsafe extern "C" fn query_rt_values(context: &Context, values: &mut ibv_values_ex) -> c_int {
    status("ibv_query_rt_values_ex", || {
        if values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
            return invalid(format!(
                "comp_mask {:#x} holds an unknown flag",
                values.comp_mask
            ));
        }
        let clock = context.adapter()?.with(|driver| driver.clock());
        (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, clock as _);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_resize_cq(cq: &Cq, entries: u32) -> c_int {
    status("ibv_resize_cq", || {
        let size = checked_size(entries)?;
        cq.context
            .adapter()?
            .with(|driver| driver.endpoint.engine.resize_cq(cq.id, size))?;
        cq.c.cqe.set(size as u32);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_destroy_cq(cq: Ref<Cq>) -> c_int {
    status("ibv_destroy_cq", || {
        let Ok(adapter) = cq.context.adapter() else {
            return Ok(());
        };
        adapter.with(|driver| driver.endpoint.engine.destroy_cq(cq.id))?;
        adapter.registry().cqs.remove(&cq.id);
        if let Some(channel) = cq.c.channel {
            channel
                .queue
                .change(|waiting| waiting.retain(|other| *other != cq));
        }
        cq.notifications.wait("ibv_destroy_cq", "ibv_ack_cq_events");
        cq.context.settle_events(cq, &cq.events, "ibv_destroy_cq");
        // SAFETY: nothing of ours refers to it now, and the program may not use it again.
        unsafe { cq.free() };
        Ok(())
    })
}

pub unsafe extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    let notify = if solicited_only == 0 {
        Notify::Any
    } else {
        Notify::Solicited
    };
    status("ibv_req_notify_cq", || {
        let adapter = cq.context.adapter()?;
        adapter.with(|driver| {
            cq.arming.iter().for_each(Arming::arm);
            driver.endpoint.engine.arm_cq(cq.id, notify)
        })?;
        // It may sleep in a `poll` of its own, which we do not see.
        if cq.arming.is_some() {
            adapter.launched.device.hand_over_unless_awake();
        }
        Ok(())
    })
}

pub unsafe extern "C" fn poll_cq(cq: &Cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: it has `room` entries.
    let store = |index, completion: &Completion| unsafe {
        out.add(index).write(work_completion(completion))
    };
    call("ibv_poll_cq", || cq.poll(room.max(0) as usize, store))
        .map_or_else(|errno| -errno, |count| count as c_int)
}

unsafe extern "C" fn start_poll(cq: &Cq, _attributes: *const c_void) -> c_int {
    cq.polling.lock();
    // SAFETY: its contract is the same as ours.
    let errno = unsafe { next_poll(cq) };
    if errno != 0 {
        cq.polling.unlock();
    }
    errno
}

unsafe extern "C" fn next_poll(cq: &Cq) -> c_int {
    let store = |_, completion: &Completion| {
        let wc = work_completion(completion);
        cq.timestamp.set(completion.timestamp);
        cq.c.wr_id.set(wc.wr_id);
        cq.c.status.set(wc.status);
        cq.current.set(wc);
    };
    match call("ibv_next_poll", || cq.poll(1, store)) {
        Ok(0) => libc::ENOENT,
        outcome => outcome.err().unwrap_or(0),
    }
}

unsafe extern "C" fn end_poll(cq: &Cq) {
    cq.polling.unlock();
}

/// The device's clock is the wall clock, in nanoseconds.
unsafe extern "C" fn read_timestamp(cq: &Cq) -> u64 {
    cq.timestamp.get()
}

macro_rules! readers {
    ($($name:ident: $field:ident -> $type:ty,)*) => {$(
        unsafe extern "C" fn $name(cq: &Cq) -> $type {
            cq.current.get().$field.into()
        }
    )*};
}

readers! {
    read_opcode: opcode -> u32,
    read_vendor_err: vendor_err -> u32,
    read_byte_len: byte_len -> u32,
    read_imm_data: imm_data -> u32,
    read_qp_num: qp_num -> u32,
    read_src_qp: src_qp -> u32,
    read_wc_flags: wc_flags -> u32,
    read_slid: slid -> u32,
    read_sl: sl -> u8,
    read_dlid_path_bits: dlid_path_bits -> u8,
}
