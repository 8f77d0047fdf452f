//! Shared receive queues.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use softroce_proto::transport::SrqId;
use softroce_proto::wire::SrqNumber;

use super::{Context, Cq, Pd, Xrcd, depths, limits};
use crate::abi::*;
use crate::failure::{Result, at_most, given, invalid, object, status, unsupported};
use crate::object::{Ref, Users};
use crate::queue::Unacknowledged;

#[repr(C)]
pub struct Srq {
    c: ibv_srq,
    pub context: Ref<Context>,
    pub id: SrqId,
    depth: AtomicU32,
    pub segments: u32,
    pub limit: AtomicU32,
    pub events: Unacknowledged,
    /// For XRC, with its hold on the XRC domain.
    number: Option<(SrqNumber, Users)>,
    _of_domain: Users,
}

fn checked_depth(depth: u32) -> Result<u32> {
    match depth {
        0 => invalid("max_wr is 0, and must be at least 1"),
        _ => at_most("max_wr", depth, limits::WORK_REQUESTS),
    }
}

impl Srq {
    pub fn create(
        pd: Ref<Pd>,
        srq_context: *mut c_void,
        wanted: &mut ibv_srq_attr,
        xrc: Option<(Ref<Xrcd>, Ref<Cq>)>,
    ) -> Result<Ref<Srq>> {
        let (adapter, context, depth) = (
            pd.context.adapter()?,
            pd.context,
            depths::of_ring(checked_depth(wanted.max_wr)?).min(limits::WORK_REQUESTS),
        );
        wanted.max_sge = at_most("max_sge", wanted.max_sge, limits::SEGMENTS)?.max(1);
        wanted.max_wr = depth;
        if xrc.is_some_and(|(xrcd, cq)| xrcd.context != context || cq.context != context) {
            return invalid("the PD, the XRC domain and the CQ belong to different contexts");
        }
        let ids = xrc.map(|(xrcd, cq)| (xrcd.id, cq.id));
        let (id, number) = adapter.with(|driver| driver.create_srq(pd.id, depth as usize, ids))?;
        let srq = Ref::new(Srq {
            c: ibv_srq {
                context: Some(context),
                srq_context: Cell::new(srq_context),
                pd: Some(pd),
                handle: adapter.next_handle(),
                ..Default::default()
            },
            context,
            id,
            number: number.zip(xrc.map(|(xrcd, _)| xrcd.users.clone())),
            depth: depth.into(),
            segments: wanted.max_sge,
            limit: 0.into(),
            events: Unacknowledged::default(),
            _of_domain: pd.users.clone(),
        });
        adapter.registry().srqs.insert(srq.id, srq);
        Ok(srq)
    }

    pub fn create_extended(wanted: &mut ibv_srq_init_attr_ex) -> Result<Ref<Srq>> {
        let has = |flag| wanted.comp_mask & flag != 0;
        let kind = if has(IBV_SRQ_INIT_ATTR_TYPE) {
            wanted.srq_type
        } else {
            IBV_SRQT_BASIC
        };
        if wanted.comp_mask >= IBV_SRQ_INIT_ATTR_CQ << 1 || kind > IBV_SRQT_XRC {
            return unsupported("tag matching");
        }
        let pd = given(wanted.pd.filter(|_| has(IBV_SRQ_INIT_ATTR_PD)), "pd")?;
        let xrc = match kind {
            IBV_SRQT_XRC => Some((
                given(wanted.xrcd.filter(|_| has(IBV_SRQ_INIT_ATTR_XRCD)), "xrcd")?,
                given(wanted.cq.filter(|_| has(IBV_SRQ_INIT_ATTR_CQ)), "cq")?,
            )),
            _ => None,
        };
        Srq::create(pd, wanted.srq_context, &mut wanted.attr, xrc)
    }

    pub fn is_xrc(&self) -> bool {
        self.number.is_some()
    }
}

pub unsafe extern "C" fn ibv_create_srq(
    pd: Ref<Pd>,
    wanted: &mut ibv_srq_init_attr,
) -> Option<Ref<Srq>> {
    object("ibv_create_srq", || {
        Srq::create(pd, wanted.srq_context, &mut wanted.attr, None)
    })
}

pub unsafe extern "C" fn create_srq_ex(
    _: &Context,
    wanted: &mut ibv_srq_init_attr_ex,
) -> Option<Ref<Srq>> {
    object("ibv_create_srq_ex", || Srq::create_extended(wanted))
}

pub unsafe extern "C" fn get_srq_num(srq: &Srq, out: &mut MaybeUninit<u32>) -> c_int {
    status("ibv_get_srq_num", || match &srq.number {
        Some((number, _)) => {
            out.write(number.value());
            Ok(())
        }
        None => unsupported("numbers for SRQs that are not of type IBV_SRQT_XRC"),
    })
}

pub unsafe extern "C" fn ibv_modify_srq(srq: &Srq, wanted: &ibv_srq_attr, mask: u32) -> c_int {
    status("ibv_modify_srq", || {
        srq.context.adapter()?.with(|driver| {
            let resizes = mask & IBV_SRQ_MAX_WR != 0;
            let depth = if resizes {
                checked_depth(wanted.max_wr)?
            } else {
                srq.depth.load(Relaxed)
            };
            let limit = if mask & IBV_SRQ_LIMIT == 0 {
                srq.limit.load(Relaxed)
            } else {
                wanted.srq_limit
            };
            at_most("srq_limit", limit, depth)?;
            driver.endpoint.engine.resize_srq(srq.id, depth as usize)?;
            driver.endpoint.engine.arm_srq(srq.id, limit)?;
            srq.depth.store(depth, Relaxed);
            srq.limit.store(limit, Relaxed);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn ibv_query_srq(srq: &Srq, out: &mut MaybeUninit<ibv_srq_attr>) -> c_int {
    out.write(ibv_srq_attr {
        max_wr: srq.depth.load(Relaxed),
        max_sge: srq.segments,
        srq_limit: srq.limit.load(Relaxed),
    });
    0
}

pub unsafe extern "C" fn ibv_destroy_srq(srq: Ref<Srq>) -> c_int {
    status("ibv_destroy_srq", || {
        if let Ok(adapter) = srq.context.adapter() {
            adapter.with(|driver| driver.endpoint.engine.destroy_srq(srq.id))?;
            adapter.registry().srqs.remove(&srq.id);
            srq.context
                .settle_events(srq, &srq.events, "ibv_destroy_srq");
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { srq.free() };
        }
        Ok(())
    })
}
