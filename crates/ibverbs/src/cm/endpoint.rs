//! The synchronous calls that do several steps at once.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use super::id::{Phase, default_domain};
use super::qp::{rdma_destroy_qp, rdma_destroy_srq};
use super::{Id, socket_address};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Result, given, invalid, minus_one, unsupported};
use crate::object::Ref;
use crate::verbs::Pd;

fn set_up(
    id: Ref<Id>,
    info: &rdma_addrinfo,
    pd: Option<Ref<Pd>>,
    mut wanted: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let source = socket_address::read(info.ai_src_addr)?;
    match info.ai_qp_type {
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV if !id.is_datagram() => {
            id.c.qp_type.set(info.ai_qp_type)
        }
        IBV_QPT_UD if info.ai_port_space == RDMA_PS_IB => {
            return unsupported("UD in the port space RDMA_PS_IB");
        }
        _ => {}
    }
    wanted
        .iter_mut()
        .for_each(|wanted| wanted.qp_type = info.ai_qp_type);
    if info.ai_flags & RAI_PASSIVE != 0 {
        id.c.pd.set(pd);
        id.state().template = wanted.copied();
        return id.bind(given(source, "ai_src_addr")?);
    }
    Id::resolve_address(
        id,
        source,
        given(socket_address::read(info.ai_dst_addr)?, "ai_dst_addr")?,
    )?;
    Id::resolve_route(id)?;
    wanted.map_or(Ok(()), |wanted| Id::create_qp(id, pd, wanted, (None, None)))
}

pub unsafe extern "C" fn rdma_create_ep(
    out: &mut MaybeUninit<Ref<Id>>,
    info: &rdma_addrinfo,
    pd: Option<Ref<Pd>>,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    minus_one("rdma_create_ep", || {
        let id = Id::create(
            default_domain(Adapter::get()?)?,
            None,
            ptr::null_mut(),
            info.ai_port_space,
        )?;
        // SAFETY: the program has not seen the ID.
        set_up(id, info, pd, wanted).inspect_err(|_| unsafe { Id::destroy(id) })?;
        out.write(id);
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_destroy_ep(id: Ref<Id>) {
    // SAFETY: its contract is the same as ours.
    unsafe {
        rdma_destroy_qp(&id);
        rdma_destroy_srq(&id);
        super::id::rdma_destroy_id(id);
    }
}

pub unsafe extern "C-unwind" fn rdma_get_request(
    listener: &Id,
    out: &mut MaybeUninit<Ref<Id>>,
) -> c_int {
    const NAME: &str = "rdma_get_request";
    let check = || {
        drop(listener.state_in(&[Phase::Listening], "rdma_listen")?);
        listener.release_event();
        match listener.is_synchronous() {
            true => Ok(()),
            false => invalid("the listener has an event channel; use rdma_get_cm_event"),
        }
    };
    let Some(event) = (minus_one(NAME, check) == 0)
        .then(|| listener.channel().next(NAME))
        .flatten()
    else {
        return -1;
    };
    minus_one(NAME, || {
        let id = given(event.newcomer(), "the request")?;
        id.c.event.set(Some(event));
        let template = listener.state().template;
        let made = template.map_or(Ok(()), |mut wanted| {
            Id::create_qp(id, listener.c.pd.get(), &mut wanted, (None, None))
        });
        // SAFETY: the program has not seen the ID.
        made.inspect_err(|_| unsafe { Id::destroy(id) })?;
        out.write(id);
        Ok(())
    })
}
