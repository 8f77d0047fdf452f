//! The `ibv_wr_*` calls. They gather classic work requests, which are posted all or none.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ops::Range;

use softroce::verbs::Transport;
use softroce_proto::transport::SendRequest;

use super::{Ah, Mw, Qp};
use crate::abi::*;
use crate::failure::{Result, at_most, given, invalid, status, unsupported, without_panic};
use crate::object::{Ref, SpinLock, slice};

pub struct Builder {
    /// Held from `ibv_wr_start` on, and guards the batch.
    building: SpinLock,
    batch: RefCell<Batch>,
}

#[derive(Default)]
struct Batch {
    drafts: Vec<(ibv_send_wr, Payload)>,
    segments: Vec<ibv_sge>,
    bytes: Vec<u8>,
    requests: Vec<SendRequest>,
    /// The first mistake, which only the last call can report.
    mistake: Option<crate::failure::Failure>,
}

enum Payload {
    Segments(Range<usize>),
    Inline(Range<usize>),
}

impl Builder {
    pub fn new(transport: Transport, operations: u64) -> Result<Builder> {
        let datagram = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let connected = datagram
            | IBV_QP_EX_WITH_RDMA_WRITE
            | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            | IBV_QP_EX_WITH_LOCAL_INV
            | IBV_QP_EX_WITH_BIND_MW;
        let possible = match transport {
            Transport::Ud => datagram,
            Transport::Uc => connected,
            _ => {
                connected
                    | IBV_QP_EX_WITH_RDMA_READ
                    | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
                    | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
                    | IBV_QP_EX_WITH_SEND_WITH_INV
                    | IBV_QP_EX_WITH_ATOMIC_WRITE
            }
        };
        match operations & !u64::from(possible) {
            0 => Ok(Builder {
                building: SpinLock::new(),
                batch: RefCell::default(),
            }),
            lacking => unsupported(format!(
                "operations {lacking:#x} of send_ops_flags on a {transport} QP"
            )),
        }
    }
}

pub fn operations() -> ibv_qp_ex {
    slots!(ibv_qp_ex {
        wr_atomic_cmp_swp: compare_swap,
        wr_atomic_fetch_add: fetch_add,
        wr_atomic_write: atomic_write,
        wr_bind_mw: bind,
        wr_local_inv: invalidate,
        wr_rdma_read: read,
        wr_rdma_write: write,
        wr_rdma_write_imm: write_with_immediate,
        wr_send: send,
        wr_send_imm: send_with_immediate,
        wr_send_inv: send_with_invalidate,
        wr_set_ud_addr: set_destination,
        wr_set_xrc_srqn: set_srq_number,
        wr_set_inline_data: set_bytes,
        wr_set_inline_data_list: set_byte_list,
        wr_set_sge: set_segment,
        wr_set_sge_list: set_segment_list,
        wr_start: start,
        wr_complete: complete,
        wr_abort: abort,
    })
}

fn edit(qp: &Qp, change: impl FnOnce(&mut Batch) -> Result<()>) {
    if let Some(mut batch) = qp
        .builder
        .as_ref()
        .and_then(|builder| builder.batch.try_borrow_mut().ok())
        && let Err(mistake) = without_panic(|| change(&mut batch))
    {
        batch.mistake.get_or_insert(mistake);
    }
}

impl Batch {
    fn latest(&mut self) -> Result<&mut (ibv_send_wr, Payload)> {
        (self.drafts.last_mut()).map_or_else(
            || invalid("an ibv_wr_set call came before its operation"),
            Ok,
        )
    }
}

fn begin(qp: &Qp, opcode: u32, fill: impl FnOnce(&mut ibv_send_wr)) {
    // The data says whether it is inline.
    let send_flags = qp.c.wr_flags.get() & !IBV_SEND_INLINE;
    let mut wr = ibv_send_wr {
        wr_id: qp.c.wr_id.get(),
        send_flags,
        opcode,
        ..Default::default()
    };
    fill(&mut wr);
    edit(qp, |batch| {
        batch.drafts.push((wr, Payload::Segments(0..0)));
        Ok(())
    });
}

fn begin_at(qp: &Qp, opcode: u32, rkey: u32, remote_addr: u64, immediate: u32) {
    begin(qp, opcode, |wr| {
        (wr.wr.rdma, wr.imm_data) = (ibv_send_rdma { remote_addr, rkey }, immediate)
    });
}

unsafe extern "C" fn compare_swap(
    qp: &Qp,
    rkey: u32,
    remote_addr: u64,
    compare_add: u64,
    swap: u64,
) {
    begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP, |wr| {
        wr.wr.atomic = ibv_send_atomic {
            remote_addr,
            compare_add,
            swap,
            rkey,
        }
    });
}

unsafe extern "C" fn fetch_add(qp: &Qp, rkey: u32, remote_addr: u64, compare_add: u64) {
    begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, |wr| {
        wr.wr.atomic = ibv_send_atomic {
            remote_addr,
            compare_add,
            swap: 0,
            rkey,
        }
    });
}

unsafe extern "C" fn atomic_write(qp: &Qp, rkey: u32, va: u64, bytes: *const u8) {
    begin_at(qp, IBV_WR_ATOMIC_WRITE, rkey, va, 0);
    // SAFETY: its contract is the same as ours.
    unsafe { set_bytes(qp, bytes, 8) };
}

unsafe extern "C" fn bind(qp: &Qp, mw: Option<Ref<Mw>>, rkey: u32, info: &ibv_mw_bind_info) {
    begin(qp, IBV_WR_BIND_MW, |wr| {
        (wr.mw, wr.mw_rkey, wr.bind_info) = (mw, rkey, *info)
    });
}

unsafe extern "C" fn invalidate(qp: &Qp, key: u32) {
    begin(qp, IBV_WR_LOCAL_INV, |wr| wr.imm_data = key);
}

unsafe extern "C" fn read(qp: &Qp, rkey: u32, va: u64) {
    begin_at(qp, IBV_WR_RDMA_READ, rkey, va, 0);
}

unsafe extern "C" fn write(qp: &Qp, rkey: u32, va: u64) {
    begin_at(qp, IBV_WR_RDMA_WRITE, rkey, va, 0);
}

unsafe extern "C" fn write_with_immediate(qp: &Qp, rkey: u32, va: u64, immediate: u32) {
    begin_at(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, va, immediate);
}

unsafe extern "C" fn send(qp: &Qp) {
    begin(qp, IBV_WR_SEND, |_| ());
}

unsafe extern "C" fn send_with_immediate(qp: &Qp, immediate: u32) {
    begin(qp, IBV_WR_SEND_WITH_IMM, |wr| wr.imm_data = immediate);
}

unsafe extern "C" fn send_with_invalidate(qp: &Qp, key: u32) {
    begin(qp, IBV_WR_SEND_WITH_INV, |wr| wr.imm_data = key);
}

unsafe extern "C" fn set_destination(
    qp: &Qp,
    ah: Option<Ref<Ah>>,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    edit(qp, |batch| {
        batch.latest()?.0.wr.ud = ibv_send_ud {
            ah,
            remote_qpn,
            remote_qkey,
        };
        Ok(())
    });
}

unsafe extern "C" fn set_srq_number(qp: &Qp, number: u32) {
    edit(qp, |batch| {
        batch.latest().map(|(wr, _)| wr.remote_srqn = number)
    });
}

unsafe extern "C" fn set_bytes(qp: &Qp, addr: *const u8, length: usize) {
    // SAFETY: its contract is the same as ours.
    unsafe { set_byte_list(qp, 1, &ibv_data_buf { addr, length }) };
}

unsafe extern "C" fn set_byte_list(qp: &Qp, count: usize, list: *const ibv_data_buf) {
    edit(qp, |batch| {
        // SAFETY: the list and its buffers last for the call.
        let (list, start) = (unsafe { slice(list, count) }, batch.bytes.len());
        let len = list
            .iter()
            .fold(0, |len: usize, buffer| len.saturating_add(buffer.length));
        at_most(
            "the length of the inline data",
            len,
            qp.cap.max_inline_data as usize,
        )?;
        for buffer in list {
            // SAFETY: as above.
            batch
                .bytes
                .extend(unsafe { slice(buffer.addr, buffer.length) });
        }
        batch.latest()?.1 = Payload::Inline(start..start + len);
        Ok(())
    });
}

unsafe extern "C" fn set_segment(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    // SAFETY: its contract is the same as ours.
    unsafe { set_segment_list(qp, 1, &ibv_sge { addr, length, lkey }) };
}

unsafe extern "C" fn set_segment_list(qp: &Qp, count: usize, list: *const ibv_sge) {
    edit(qp, |batch| {
        let (start, count) = (
            batch.segments.len(),
            at_most("num_sge", count, qp.cap.max_send_sge as usize)?,
        );
        // SAFETY: the list lasts for the call.
        batch.segments.extend(unsafe { slice(list, count) });
        batch.latest()?.1 = Payload::Segments(start..start + count);
        Ok(())
    });
}

unsafe extern "C" fn start(qp: &Qp) {
    qp.builder
        .iter()
        .for_each(|builder| builder.building.lock());
}

unsafe extern "C" fn complete(qp: &Qp) -> c_int {
    let errno = status("ibv_wr_complete", || {
        let mut batch = given(qp.builder.as_ref(), "the extended QP")?
            .batch
            .borrow_mut();
        let Batch {
            drafts,
            segments,
            bytes,
            requests,
            mistake,
        } = &mut *batch;
        mistake.take().map_or(Ok(()), Err)?;
        qp.context.adapter()?.with(|driver| {
            for (mut wr, payload) in drafts.drain(..) {
                let inline;
                let list = match payload {
                    Payload::Segments(range) => &segments[range],
                    Payload::Inline(range) => {
                        wr.send_flags |= IBV_SEND_INLINE;
                        let bytes = &bytes[range];
                        inline = [ibv_sge {
                            addr: bytes.as_ptr().expose_provenance() as u64,
                            length: bytes.len() as u32,
                            lkey: 0,
                        }];
                        &inline
                    }
                };
                (wr.sg_list, wr.num_sge) = (list.as_ptr(), list.len() as i32);
                requests.push(qp.request_of(&wr, driver.endpoint.engine.spares())?);
            }
            Ok(driver
                .endpoint
                .engine
                .post_sends(qp.qpn, requests.drain(..))?)
        })
    });
    // SAFETY: its contract is the same as ours.
    unsafe { abort(qp) };
    errno
}

unsafe extern "C" fn abort(qp: &Qp) {
    edit(qp, |batch| {
        batch.drafts.clear();
        batch.segments.clear();
        batch.bytes.clear();
        batch.requests.clear();
        batch.mistake = None;
        Ok(())
    });
    qp.builder
        .iter()
        .for_each(|builder| builder.building.unlock());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::device::{ibv_get_device_list, ibv_open_device};
    use crate::verbs::{cq::ibv_create_cq, memory::ibv_alloc_pd, qp};

    #[test]
    fn a_panic_in_a_call_with_no_result_is_reported_by_the_next_that_has_one() {
        // SAFETY: these are the calls of a correct program.
        unsafe {
            let context = ibv_open_device(ibv_get_device_list(None).unwrap()[0].unwrap()).unwrap();
            let cq = ibv_create_cq(context, 1, std::ptr::null_mut(), None, 0);
            let mut wanted = ibv_qp_init_attr_ex {
                send_cq: cq,
                recv_cq: cq,
                qp_type: IBV_QPT_RC,
                comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                pd: ibv_alloc_pd(context),
                ..Default::default()
            };
            let qp = qp::create_qp_ex(&context, &mut wanted).unwrap();
            start(&qp);
            edit(&qp, |_| panic!("on purpose"));
            assert_eq!(complete(&qp), libc::EIO);
            start(&qp);
            assert_ne!(complete(&qp), libc::EIO);
        }
    }
}
