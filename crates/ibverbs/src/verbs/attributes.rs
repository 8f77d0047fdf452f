//! Changing a queue pair's attributes, and asking for them.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use softroce::verbs::raw::Driver;
use softroce::verbs::{Access, Mtu, QpState};
use softroce_proto::transport::{Address, QpChange};
use softroce_proto::wire::{Psn, Qpn, RnrTimer};

use super::{Qp, address, limits, xrc};
use crate::abi::*;
use crate::failure::{Result, at_most, invalid, status, unsupported};

fn state_of(number: u32) -> Result<QpState> {
    use QpState::*;
    let states = [
        Reset,
        Init,
        ReadyToReceive,
        ReadyToSend,
        SendDrained,
        SendError,
        Error,
    ];
    (states.get(number as usize).copied())
        .map_or_else(|| invalid(format!("there is no QP state {number}")), Ok)
}

fn mtu_of(code: u32) -> Result<Mtu> {
    let why = || {
        invalid(format!(
            "path_mtu is {code}, and must be one of IBV_MTU_256 (1) to IBV_MTU_4096 (5)"
        ))
    };
    u8::try_from(code)
        .ok()
        .and_then(Mtu::from_code)
        .map_or_else(why, Ok)
}

/// All of it but the address.
fn change_of(wanted: &ibv_qp_attr, mask: u32) -> Result<QpChange> {
    let has = |flag| mask & flag != 0;
    if has(IBV_QP_ALT_PATH)
        || (has(IBV_QP_PATH_MIG_STATE) && wanted.path_mig_state != IBV_MIG_MIGRATED)
    {
        return unsupported("alternate paths");
    } else if has(IBV_QP_CAP) {
        return unsupported("resizing of QPs");
    } else if has(IBV_QP_RATE_LIMIT) {
        return unsupported("rate limits");
    } else if mask >= IBV_QP_DEST_QPN << 1 {
        return invalid(format!("attr_mask {mask:#x} holds an unknown flag"));
    }
    let depth = |flag, name, value| {
        has(flag)
            .then(|| at_most(name, value, limits::READ_DEPTH))
            .transpose()
    };
    let rnr_timer = || at_most("min_rnr_timer", wanted.min_rnr_timer, 31).map(RnrTimer::new);
    let peer_qpn = || at_most("dest_qp_num", wanted.dest_qp_num, Qpn::MAX).map(Qpn::new);
    Ok(QpChange {
        state: has(IBV_QP_STATE)
            .then(|| state_of(wanted.qp_state))
            .transpose()?,
        current_state: has(IBV_QP_CUR_STATE)
            .then(|| state_of(wanted.cur_qp_state))
            .transpose()?,
        notify_drained: has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(wanted.en_sqd_async_notify != 0),
        access: has(IBV_QP_ACCESS_FLAGS)
            .then(|| Access::from_bits_truncate(wanted.qp_access_flags)),
        pkey_index: has(IBV_QP_PKEY_INDEX).then_some(wanted.pkey_index),
        port: has(IBV_QP_PORT).then_some(wanted.port_num),
        qkey: has(IBV_QP_QKEY).then_some(wanted.qkey),
        address: None,
        mtu: has(IBV_QP_PATH_MTU)
            .then(|| mtu_of(wanted.path_mtu))
            .transpose()?,
        timeout: has(IBV_QP_TIMEOUT).then_some(wanted.timeout),
        retry_count: has(IBV_QP_RETRY_CNT).then_some(wanted.retry_cnt),
        rnr_retry: has(IBV_QP_RNR_RETRY).then_some(wanted.rnr_retry),
        receive_psn: has(IBV_QP_RQ_PSN).then(|| Psn::new(wanted.rq_psn)),
        initiator_depth: depth(
            IBV_QP_MAX_QP_RD_ATOMIC,
            "max_rd_atomic",
            wanted.max_rd_atomic,
        )?,
        rnr_timer: has(IBV_QP_MIN_RNR_TIMER).then(rnr_timer).transpose()?,
        send_psn: has(IBV_QP_SQ_PSN).then(|| Psn::new(wanted.sq_psn)),
        responder_depth: depth(
            IBV_QP_MAX_DEST_RD_ATOMIC,
            "max_dest_rd_atomic",
            wanted.max_dest_rd_atomic,
        )?,
        peer_qpn: has(IBV_QP_DEST_QPN).then(peer_qpn).transpose()?,
    })
}

impl Qp {
    /// `address` is that of `wanted.ah_attr`, if the mask names it.
    pub fn modify(
        &self,
        driver: &mut Driver,
        wanted: &ibv_qp_attr,
        mask: u32,
        address: Option<Address>,
    ) -> Result<()> {
        let change = QpChange {
            address,
            ..change_of(wanted, mask)?
        };
        driver.modify_qp(self.qpn, &change)?;
        // As NICs' libraries do, so that a fresh start finds no old flushes.
        if change.state == Some(QpState::Reset) {
            driver.endpoint.engine.forget_completions(self.qpn);
        }
        self.note(&change, wanted);
        Ok(())
    }

    fn note(&self, change: &QpChange, wanted: &ibv_qp_attr) {
        if change.address.is_some() {
            *self.path.lock() = wanted.ah_attr;
        }
        change
            .state
            .into_iter()
            .for_each(|state| self.c.qp_base.state.set(state as u32));
    }
}

pub unsafe extern "C" fn ibv_modify_qp(qp: &Qp, wanted: &ibv_qp_attr, mask: u32) -> c_int {
    status("ibv_modify_qp", || {
        let adapter = qp.context.adapter()?;
        let address = (mask & IBV_QP_AV != 0)
            .then(|| address::resolve(adapter, &wanted.ah_attr))
            .transpose()?;
        if !xrc::is_foreign(qp) {
            return adapter.with(|driver| qp.modify(driver, wanted, mask, address));
        }
        let change = QpChange {
            address,
            ..change_of(wanted, mask)?
        };
        xrc::call_owner(qp, Some(change)).map(|_| qp.note(&change, wanted))
    })
}

pub unsafe extern "C" fn ibv_query_qp(
    qp: &Qp,
    out: &mut MaybeUninit<ibv_qp_attr>,
    _mask: u32,
    made_with: &mut MaybeUninit<ibv_qp_init_attr>,
) -> c_int {
    status("ibv_query_qp", || {
        let adapter = qp.context.adapter()?;
        let status = match xrc::is_foreign(qp) {
            true => xrc::call_owner(qp, None)?,
            false => adapter.with(|driver| driver.qp_status(qp.qpn)),
        };
        let (attributes, base) = (status.attributes, &qp.c.qp_base);
        // Another handle may have set its path.
        if base.qp_type == IBV_QPT_XRC_RECV {
            *qp.path.lock() =
                address::attributes_of(adapter.gids(), attributes.address).unwrap_or_default();
        }
        base.state.set(status.state as u32);
        out.write(ibv_qp_attr {
            qp_state: status.state as u32,
            cur_qp_state: status.state as u32,
            path_mtu: attributes.mtu.code().into(),
            qkey: attributes.qkey,
            rq_psn: status.expected_psn.value(),
            sq_psn: status.next_psn.value(),
            dest_qp_num: attributes.peer_qpn.value(),
            qp_access_flags: attributes.access.bits(),
            cap: qp.cap,
            ah_attr: *qp.path.lock(),
            pkey_index: attributes.pkey_index,
            en_sqd_async_notify: attributes.notify_drained.into(),
            sq_draining: status.is_draining.into(),
            max_rd_atomic: attributes.initiator_depth,
            max_dest_rd_atomic: attributes.responder_depth,
            min_rnr_timer: attributes.rnr_timer.code(),
            port_num: attributes.port,
            timeout: attributes.timeout,
            retry_cnt: attributes.retry_count,
            rnr_retry: attributes.rnr_retry,
            ..Default::default()
        });
        made_with.write(ibv_qp_init_attr {
            qp_context: base.qp_context.get(),
            send_cq: base.send_cq,
            recv_cq: base.recv_cq,
            srq: base.srq,
            cap: qp.cap,
            qp_type: base.qp_type,
            sq_sig_all: qp.signals_all.into(),
        });
        Ok(())
    })
}
