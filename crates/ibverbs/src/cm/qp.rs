//! An ID's queue pair and shared receive queue, and the attributes that its connection gives them.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use softroce::verbs::Access;
use softroce::verbs::raw::Driver;
use softroce_proto::transport::Address;
use softroce_proto::wire::RnrTimer;
use softroce_proto::wire::cm::DATAGRAM_QKEY;

use super::Id;
use super::id::State;
use crate::abi::*;
use crate::failure::{Result, invalid, minus_one, void};
use crate::object::Ref;
use crate::verbs::address::{attributes_of, path_of};
use crate::verbs::cq::ibv_destroy_cq;
use crate::verbs::events::{ibv_create_comp_channel, ibv_destroy_comp_channel};
use crate::verbs::qp::ibv_destroy_qp;
use crate::verbs::srq::ibv_destroy_srq;
use crate::verbs::{CompChannel, Cq, Pd, Qp, Srq, Xrcd, xrc};

impl Id {
    /// What takes a queue pair to the state `to`, and the mask of it.
    fn attributes_for(&self, state: &State, to: u32) -> Result<(ibv_qp_attr, u32)> {
        let mut out = ibv_qp_attr {
            qp_state: to,
            port_num: 1,
            ..Default::default()
        };
        let mask = match (to, state.agreed) {
            (IBV_QPS_INIT, _) if self.is_datagram() => {
                out.qkey = DATAGRAM_QKEY;
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
            }
            (IBV_QPS_RTR, _) if self.is_datagram() => 0,
            (IBV_QPS_RTS, _) if self.is_datagram() => IBV_QP_SQ_PSN,
            (IBV_QPS_INIT, agreed) => {
                let reads = agreed.is_some_and(|agreed| agreed.remote_read_and_atomic);
                out.qp_access_flags = if reads {
                    Access::REMOTE | Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT
                } else {
                    Access::REMOTE_WRITE
                }
                .bits();
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RTR, Some(agreed)) => {
                let address = Address {
                    traffic_class: agreed.traffic_class,
                    flow_label: agreed.flow_label,
                    ..Address::new(agreed.gid.ip(), agreed.peer_gid.ip())
                };
                out.ah_attr = attributes_of(self.adapter()?.gids(), address)?;
                (out.path_mtu, out.dest_qp_num) =
                    (agreed.mtu.code().into(), agreed.peer_qpn.value());
                (out.rq_psn, out.max_dest_rd_atomic) =
                    (state.receive_psn.value(), agreed.max_dest_rd_atomic);
                // The kernel's 0 would stall a sender for 655 ms.
                let pace = self.adapter()?.launched.runtime.pace();
                out.min_rnr_timer = pace.scale_rnr_timer(RnrTimer::USUAL).code();
                IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER
            }
            (IBV_QPS_RTS, Some(agreed)) => {
                (out.sq_psn, out.max_rd_atomic) = (agreed.send_psn.value(), agreed.max_rd_atomic);
                (out.retry_cnt, out.rnr_retry) = (agreed.retry_count, agreed.rnr_retry);
                out.timeout = state.ack_timeout.unwrap_or(agreed.timeout);
                IBV_QP_SQ_PSN
                    | IBV_QP_MAX_QP_RD_ATOMIC
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_TIMEOUT
            }
            (IBV_QPS_RTR | IBV_QPS_RTS, None) => {
                return invalid("RTR and RTS need the peer's request or response");
            }
            _ => return invalid(format!("qp_state is {to}, and must be INIT, RTR or RTS")),
        };
        Ok((out, mask | IBV_QP_STATE))
    }

    /// Takes its queue pair, if it has one, through these states.
    pub fn step(&self, driver: &mut Driver, state: &State, states: &[u32]) -> Result<()> {
        let Some(qp) = self.live_qp() else {
            return Ok(());
        };
        states.iter().try_for_each(|&to| {
            let (wanted, mask) = self.attributes_for(state, to)?;
            let address =
                (mask & IBV_QP_AV != 0).then(|| path_of(self.adapter()?.gids(), &wanted.ah_attr));
            qp.modify(driver, &wanted, mask, address.transpose()?)
        })
    }

    pub fn fail_qp(&self, driver: &mut Driver) {
        if let Some(qp) = self.live_qp() {
            let wanted = ibv_qp_attr {
                qp_state: IBV_QPS_ERR,
                ..Default::default()
            };
            // The QP may be in RESET.
            let _ = qp.modify(driver, &wanted, IBV_QP_STATE, None);
        }
    }

    /// Under the device's lock. Programs destroy it with `ibv_destroy_qp` too, which leaves the field.
    pub fn live_qp(&self) -> Option<Ref<Qp>> {
        let (qp, qpn) = self.c.qp.get().zip(self.qpn.get())?;
        let registry = self.adapter().ok()?.registry();
        (registry.qps.get(&qpn) == Some(&qp) || registry.xrc.has_handle(qpn, qp)).then_some(qp)
    }

    fn domain_for(&self, pd: Option<Ref<Pd>>) -> Result<Ref<Pd>> {
        match (self.c.verbs.get(), pd.or(self.c.pd.get())) {
            (Some(context), Some(pd)) if pd.context == context => Ok(pd),
            (Some(_), _) => invalid("the PD is not of the ID's context, id->verbs"),
            (None, _) => invalid(
                "the ID has no device yet; this call follows rdma_resolve_addr or a request",
            ),
        }
    }

    /// The one that the program gave, or else one that all IDs share and that is never closed.
    fn xrc_domain_for(&self, given: Option<Ref<Xrcd>>) -> Result<Ref<Xrcd>> {
        let adapter = self.adapter()?;
        if let Some(xrcd) = given.or(adapter.registry().cm.xrc_domain) {
            return Ok(xrcd);
        }
        let xrcd = Xrcd::open(self.domain.context, -1, libc::O_CREAT)?;
        Ok(*adapter.registry().cm.xrc_domain.get_or_insert(xrcd))
    }

    /// Makes the queue that the program has left to us.
    fn own_cq(
        id: Ref<Id>,
        cq: &Cell<Option<Ref<Cq>>>,
        channel: &Cell<Option<Ref<CompChannel>>>,
        entries: u32,
    ) -> Result<Ref<Cq>> {
        if let Some(cq) = cq.get() {
            return Ok(cq);
        }
        // SAFETY: an ID's context is never closed.
        channel.set(unsafe { ibv_create_comp_channel(id.domain.context) });
        let its_channel = channel.get().ok_or_else(std::io::Error::last_os_error)?;
        let made = Cq::create(
            id.domain.context,
            entries.max(1),
            ptr::with_exposed_provenance_mut(id.address()),
            Some(its_channel),
            0,
        )?;
        cq.set(Some(made));
        Ok(made)
    }

    fn destroy_own_cqs(&self) {
        let c = &self.c;
        let receiving = c
            .srq
            .get()
            .is_none()
            .then_some((&c.recv_cq, &c.recv_cq_channel));
        for (cq, channel) in receiving
            .into_iter()
            .chain([(&c.send_cq, &c.send_cq_channel)])
        {
            // SAFETY: the ID made both, and no longer points to them.
            unsafe {
                cq.take().map(|cq| ibv_destroy_cq(cq));
                channel
                    .take()
                    .map(|channel| ibv_destroy_comp_channel(channel));
            }
        }
    }

    pub fn create_qp(
        id: Ref<Id>,
        pd: Option<Ref<Pd>>,
        wanted: &mut ibv_qp_init_attr,
        (operations, xrcd): (Option<u64>, Option<Ref<Xrcd>>),
    ) -> Result<()> {
        let (c, pd, adapter) = (&id.c, id.domain_for(pd)?, id.adapter()?);
        if c.qp.get().is_some() {
            return invalid("the ID has a QP already");
        }
        // libfabric puts XRC QPs on IDs of RC.
        let is_xrc = [IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV].contains(&wanted.qp_type);
        if wanted.qp_type != c.qp_type.get() && (!is_xrc || id.is_datagram()) {
            return invalid(format!(
                "qp_type is {}, and the ID's port space needs {}",
                wanted.qp_type,
                c.qp_type.get()
            ));
        }
        let mut attempt = || {
            if wanted.qp_type == IBV_QPT_XRC_RECV {
                return xrc::create_target(id.xrc_domain_for(xrcd)?, wanted.qp_context);
            }
            let (sends, receives) = (wanted.cap.max_send_wr, wanted.cap.max_recv_wr);
            wanted.send_cq = Some(
                wanted
                    .send_cq
                    .map_or_else(|| Id::own_cq(id, &c.send_cq, &c.send_cq_channel, sends), Ok)?,
            );
            if wanted.recv_cq.is_none() && !is_xrc {
                wanted.recv_cq = Some(Id::own_cq(id, &c.recv_cq, &c.recv_cq_channel, receives)?);
            }
            wanted.srq = wanted.srq.or(c.srq.get());
            Qp::create(pd, wanted, operations)
        };
        let qp = attempt().inspect_err(|_| id.destroy_own_cqs())?;
        adapter.with(|driver| {
            c.pd.set(Some(pd));
            c.qp.set(Some(qp));
            id.qpn.set(Some(qp.qpn));
            let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
            id.step(
                driver,
                &id.state(),
                &states[..if id.is_datagram() { 3 } else { 1 }],
            )
        })
    }
}

pub unsafe extern "C" fn rdma_create_qp(
    id: Ref<Id>,
    pd: Option<Ref<Pd>>,
    wanted: &mut ibv_qp_init_attr,
) -> c_int {
    minus_one("rdma_create_qp", || {
        Id::create_qp(id, pd, wanted, (None, None))
    })
}

pub unsafe extern "C" fn rdma_create_qp_ex(id: Ref<Id>, wanted: &mut ibv_qp_init_attr_ex) -> c_int {
    minus_one("rdma_create_qp_ex", || {
        let more = (wanted.operations()?, wanted.xrc_domain());
        Id::create_qp(id, wanted.domain(), wanted.base(), more)
    })
}

pub unsafe extern "C" fn rdma_destroy_qp(id: &Id) {
    minus_one("rdma_destroy_qp", || {
        let Ok(adapter) = id.adapter() else {
            return Ok(());
        };
        let qp = adapter.with(|driver| {
            let qp = id.live_qp()?;
            for group in id.state().groups.iter().filter(|group| group.receives) {
                // The QP may have been created after the join.
                let _ = qp.leave(driver, group.address);
            }
            Some(qp)
        });
        // SAFETY: the program may not use it again.
        qp.map(|qp| unsafe { ibv_destroy_qp(qp) });
        id.c.qp.set(None);
        id.destroy_own_cqs();
        Ok(())
    });
}

pub unsafe extern "C" fn rdma_init_qp_attr(
    id: &Id,
    wanted: &mut ibv_qp_attr,
    mask: &mut MaybeUninit<u32>,
) -> c_int {
    minus_one("rdma_init_qp_attr", || {
        let (attributes, set) = id.attributes_for(&id.state(), wanted.qp_state)?;
        *wanted = attributes;
        mask.write(set);
        Ok(())
    })
}

/// Fills in what the program has left to us.
fn create_srq(id: Ref<Id>, wanted: &mut ibv_srq_init_attr_ex) -> Result<()> {
    let (c, mask) = (&id.c, wanted.comp_mask);
    let has = |flag| mask & flag != 0;
    if c.srq.get().is_some() {
        return invalid("the ID has an SRQ already");
    }
    let pd = id.domain_for(wanted.pd.filter(|_| has(IBV_SRQ_INIT_ATTR_PD)))?;
    (wanted.pd, wanted.comp_mask) = (Some(pd), mask | IBV_SRQ_INIT_ATTR_PD);
    if has(IBV_SRQ_INIT_ATTR_TYPE) && wanted.srq_type == IBV_SRQT_XRC {
        wanted.xrcd = Some(id.xrc_domain_for(wanted.xrcd.filter(|_| has(IBV_SRQ_INIT_ATTR_XRCD)))?);
        if !has(IBV_SRQ_INIT_ATTR_CQ) || wanted.cq.is_none() {
            wanted.cq = Some(Id::own_cq(
                id,
                &c.recv_cq,
                &c.recv_cq_channel,
                wanted.attr.max_wr,
            )?);
        }
        wanted.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    }
    c.srq.set(Some(Srq::create_extended(wanted)?));
    c.pd.set(Some(pd));
    Ok(())
}

pub unsafe extern "C" fn rdma_create_srq(
    id: Ref<Id>,
    pd: Option<Ref<Pd>>,
    wanted: &mut ibv_srq_init_attr,
) -> c_int {
    let mut extended = ibv_srq_init_attr_ex {
        srq_context: wanted.srq_context,
        attr: wanted.attr,
        comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
        srq_type: match id.c.qp_type.get() {
            IBV_QPT_XRC_RECV => IBV_SRQT_XRC,
            _ => IBV_SRQT_BASIC,
        },
        pd,
        ..Default::default()
    };
    minus_one("rdma_create_srq", || {
        create_srq(id, &mut extended).map(|()| wanted.attr = extended.attr)
    })
}

pub unsafe extern "C" fn rdma_create_srq_ex(
    id: Ref<Id>,
    wanted: &mut ibv_srq_init_attr_ex,
) -> c_int {
    minus_one("rdma_create_srq_ex", || create_srq(id, wanted))
}

pub unsafe extern "C" fn rdma_destroy_srq(id: &Id) {
    void("rdma_destroy_srq", || {
        // SAFETY: the program may not use it again.
        id.c.srq.take().map(|srq| unsafe { ibv_destroy_srq(srq) });
        if id.c.qp.get().is_none() {
            id.destroy_own_cqs();
        }
    });
}
