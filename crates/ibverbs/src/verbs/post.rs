//! Posting work requests.
//!
//! Programs leave the fields that an opcode does not use uninitialised, so those are never read.

use std::ffi::c_int;
use std::{iter, ptr};

use softroce::verbs::Access;
use softroce_proto::transport::{
    Action, Bind, Data, Destination, ReceiveRequest, Remote, Segment, Segments, SendRequest,
    Spares, VerbError,
};
use softroce_proto::wire::{Qpn, SrqNumber};

use super::{Mw, Qp, Srq, limits, ucx};
use crate::abi::*;
use crate::failure::{Failure, Result, at_most, given, invalid, status, unsupported};
use crate::object::{Ref, slice};

fn list_of<'a>(start: *const ibv_sge, count: i32, most: u32) -> Result<&'a [ibv_sge]> {
    let count = at_most("num_sge", count as u32, most)?;
    // SAFETY: the program's list lasts for the call.
    Ok(unsafe { slice(start, count as usize) })
}

fn segments_of(list: &[ibv_sge], spares: &mut Spares) -> Segments {
    spares.segments(list.iter().map(|sge| Segment {
        address: sge.addr,
        len: sge.length,
        lkey: sge.lkey,
    }))
}

fn copy_of(list: &[ibv_sge], most: u32, spares: &mut Spares) -> Result<Vec<u8>> {
    let len: u64 = list.iter().map(|sge| u64::from(sge.length)).sum();
    at_most("the length of the inline data", len, most.into())?;
    let mut bytes = spares.bytes();
    for sge in list {
        // SAFETY: inline data is the program's to read, for the call.
        bytes.extend(unsafe {
            slice::<u8>(
                ptr::with_exposed_provenance(sge.addr as usize),
                sge.length as usize,
            )
        });
    }
    crate::valgrind::mark_defined(&mut bytes);
    Ok(bytes)
}

fn bind_of(wr: &ibv_send_wr) -> Result<Bind> {
    let (mw, info) = (given(wr.mw, "bind_mw.mw")?, wr.bind_info);
    let mr = if info.length == 0 {
        None
    } else {
        Some(given(info.mr, "bind_info.mr")?)
    };
    Ok(Bind {
        key: mw.first_key & !0xff | wr.mw_rkey & 0xff,
        region: mr.map_or(0, |mr| mr.c.lkey),
        start: info.addr,
        len: info.length,
        access: Access::from_bits_truncate(info.mw_access_flags),
        zero_based: info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0,
    })
}

fn action_of(wr: &ibv_send_wr, list: &[ibv_sge], spares: &mut Spares) -> Result<Action> {
    // SAFETY: the opcode says which member of the union is set.
    let (remote, atomic) = (
        || unsafe {
            Remote {
                va: wr.wr.rdma.remote_addr,
                rkey: wr.wr.rdma.rkey,
            }
        },
        || unsafe { wr.wr.atomic },
    );
    let word = || Remote {
        va: atomic().remote_addr,
        rkey: atomic().rkey,
    };
    Ok(match wr.opcode {
        IBV_WR_SEND => Action::Send,
        IBV_WR_SEND_WITH_IMM => Action::SendWithImmediate(u32::from_be(wr.imm_data)),
        IBV_WR_SEND_WITH_INV => Action::SendWithInvalidate(wr.imm_data),
        IBV_WR_RDMA_WRITE => Action::Write(remote()),
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Action::WriteWithImmediate(remote(), u32::from_be(wr.imm_data))
        }
        IBV_WR_RDMA_READ => Action::Read(remote()),
        IBV_WR_ATOMIC_CMP_AND_SWP => Action::CompareSwap {
            at: word(),
            compare: atomic().compare_add,
            swap: atomic().swap,
        },
        IBV_WR_ATOMIC_FETCH_AND_ADD => Action::FetchAdd {
            at: word(),
            add: atomic().compare_add,
        },
        IBV_WR_ATOMIC_WRITE => match copy_of(list, 8, spares)?.try_into() {
            Ok(bytes) => Action::AtomicWrite {
                at: remote(),
                bytes,
            },
            Err(_) => return invalid("an atomic write needs 8 bytes"),
        },
        IBV_WR_LOCAL_INV => Action::Invalidate(wr.imm_data),
        IBV_WR_BIND_MW => Action::Bind(bind_of(wr)?),
        opcode => return unsupported(format!("operation with opcode {opcode}")),
    })
}

impl Qp {
    pub(super) fn request_of(&self, wr: &ibv_send_wr, spares: &mut Spares) -> Result<SendRequest> {
        let has = |flag| wr.send_flags & flag != 0;
        if has(IBV_SEND_IP_CSUM) {
            return unsupported("checksum offload");
        }
        let list = match wr.opcode {
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW => &[],
            _ => list_of(wr.sg_list, wr.num_sge, self.cap.max_send_sge)?,
        };
        let action = action_of(wr, list, spares)?;
        if matches!(self.c.qp_base.qp_type, IBV_QPT_UC | IBV_QPT_UD) {
            self.context.adapter.publisher.note_unreliable();
        }
        let data = match action {
            Action::AtomicWrite { .. } | Action::Invalidate(_) | Action::Bind(_) => Data::none(),
            Action::Read(at) if ucx::is_fence_without_key(at, list) => Data::none(),
            // NICs ignore the flag where there is nothing to send.
            Action::Read(_) | Action::CompareSwap { .. } | Action::FetchAdd { .. } => {
                Data::Segments(segments_of(list, spares))
            }
            _ if has(IBV_SEND_INLINE) => {
                Data::Inline(copy_of(list, self.cap.max_inline_data, spares)?)
            }
            _ => Data::Segments(segments_of(list, spares)),
        };
        let is_datagram = self.c.qp_base.qp_type == IBV_QPT_UD
            && matches!(action, Action::Send | Action::SendWithImmediate(_));
        // SAFETY: a datagram's target is this member.
        let target = is_datagram.then_some(wr).map(|wr| unsafe { wr.wr.ud });
        let destination = target.and_then(|target| {
            Some(Destination {
                address: target.ah?.address,
                qpn: Qpn::new(target.remote_qpn),
                qkey: target.remote_qkey,
            })
        });
        Ok(SendRequest {
            id: wr.wr_id,
            action,
            data,
            signaled: self.signals_all || has(IBV_SEND_SIGNALED),
            fence: has(IBV_SEND_FENCE),
            solicited: has(IBV_SEND_SOLICITED),
            srq_number: match self.c.qp_base.qp_type {
                IBV_QPT_XRC_SEND => SrqNumber::new(wr.remote_srqn),
                _ => SrqNumber::default(),
            },
            destination: destination.map(|destination| spares.destination(destination)),
        })
    }
}

/// Posts a list up to its first failure, which `bad` is then set to.
fn post_each<W>(
    first: Option<Ref<W>>,
    next: impl Fn(&W) -> Option<Ref<W>>,
    bad: *mut Ref<W>,
    mut post: impl FnMut(&W) -> Result<()>,
) -> Result<()> {
    iter::successors(first, |wr| next(wr)).try_for_each(|wr| {
        post(&wr).inspect_err(|_| {
            if !bad.is_null() {
                // SAFETY: it is the program's variable.
                unsafe { bad.write(wr) };
            }
        })
    })
}

pub unsafe extern "C" fn post_send(
    qp: &Qp,
    first: Option<Ref<ibv_send_wr>>,
    bad: *mut Ref<ibv_send_wr>,
) -> c_int {
    status("ibv_post_send", || {
        qp.context.adapter()?.with(|driver| {
            post_each(
                first,
                |wr| wr.next,
                bad,
                |wr| {
                    let request = qp.request_of(wr, driver.endpoint.engine.spares())?;
                    Ok(driver.endpoint.engine.post_send(qp.qpn, request)?)
                },
            )
        })
    })
}

fn receive_of(wr: &ibv_recv_wr, most: u32, spares: &mut Spares) -> Result<ReceiveRequest> {
    Ok(ReceiveRequest {
        id: wr.wr_id,
        segments: segments_of(list_of(wr.sg_list, wr.num_sge, most)?, spares),
    })
}

/// Correct programs, such as libfabric's rxm, post receives until the queue is full.
fn receive_failure(error: VerbError) -> Failure {
    let failure = Failure::from(error);
    let is_full = failure.errno == libc::ENOMEM;
    failure.held_if(is_full)
}

pub unsafe extern "C" fn post_recv(
    qp: &Qp,
    first: Option<Ref<ibv_recv_wr>>,
    bad: *mut Ref<ibv_recv_wr>,
) -> c_int {
    // Without a receive queue the engine has the better reason.
    let most = match qp.cap.max_recv_sge {
        0 => limits::SEGMENTS,
        most => most,
    };
    status("ibv_post_recv", || {
        (qp.context.adapter()?.launched.device).post_receives(|driver| {
            post_each(
                first,
                |wr| wr.next,
                bad,
                |wr| {
                    let request = receive_of(wr, most, driver.endpoint.engine.spares())?;
                    let outcome = driver.endpoint.engine.post_receive(qp.qpn, request);
                    outcome.map_err(receive_failure)
                },
            )
        })
    })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: &Srq,
    first: Option<Ref<ibv_recv_wr>>,
    bad: *mut Ref<ibv_recv_wr>,
) -> c_int {
    status("ibv_post_srq_recv", || {
        (srq.context.adapter()?.launched.device).post_receives(|driver| {
            post_each(
                first,
                |wr| wr.next,
                bad,
                |wr| {
                    let request = receive_of(wr, srq.segments, driver.endpoint.engine.spares())?;
                    let outcome = driver.endpoint.engine.post_shared_receive(srq.id, request);
                    outcome.map_err(receive_failure)
                },
            )
        })
    })
}

/// Of a type 1 window, which gets the next key.
pub unsafe extern "C" fn bind_mw(qp: &Qp, mw: Ref<Mw>, bind: &ibv_mw_bind) -> c_int {
    status("ibv_bind_mw", || {
        let key = mw.c.rkey.get();
        let wr = ibv_send_wr {
            wr_id: bind.wr_id,
            opcode: IBV_WR_BIND_MW,
            send_flags: bind.send_flags,
            mw: Some(mw),
            mw_rkey: key & !0xff | key.wrapping_add(1) & 0xff,
            bind_info: bind.bind_info,
            ..Default::default()
        };
        qp.context.adapter()?.with(|driver| {
            let request = qp.request_of(&wr, driver.endpoint.engine.spares())?;
            driver.endpoint.engine.post_send(qp.qpn, request)?;
            mw.c.rkey.set(wr.mw_rkey);
            Ok(())
        })
    })
}
