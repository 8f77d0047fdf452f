//! Making and destroying queue pairs, and their multicast groups.

use std::cell::Cell;
use std::ffi::c_int;
use std::net::IpAddr;

use softroce::verbs::Transport;
use softroce::verbs::raw::Driver;
use softroce_proto::sync::Mutex;
use softroce_proto::transport::{QpConfig, ReceiveSource};
use softroce_proto::wire::Qpn;

use super::address::address_of;
use super::builder::{self, Builder};
use super::{Context, Pd, Xrcd, depths, limits, xrc};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Result, at_most, given, invalid, object, refuse, status, unsupported};
use crate::object::{Ref, Users};
use crate::queue::Unacknowledged;

#[repr(C)]
pub struct Qp {
    pub c: ibv_qp_ex,
    pub context: Ref<Context>,
    pub qpn: Qpn,
    pub cap: ibv_qp_cap,
    pub signals_all: bool,
    /// As the program gave it.
    pub path: Mutex<ibv_ah_attr>,
    groups: Mutex<Vec<IpAddr>>,
    pub(super) builder: Option<Builder>,
    pub events: Unacknowledged,
    /// The protection domain, or for an XRC receive QP the XRC domain.
    _of_domain: Users,
}

fn transport_of(qp_type: u32) -> Result<Transport> {
    const OTHER_TYPES: [u32; 2] = [8, 0xff];
    match qp_type {
        IBV_QPT_RC => Ok(Transport::Rc),
        IBV_QPT_UC => Ok(Transport::Uc),
        IBV_QPT_UD => Ok(Transport::Ud),
        IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV => Ok(Transport::Xrc),
        _ if OTHER_TYPES.contains(&qp_type) => unsupported("raw packet or vendor QPs"),
        _ => invalid(format!(
            "qp_type is {qp_type}, and RC is 2, UC 3, UD 4, and XRC 9 and 10"
        )),
    }
}

fn granted(
    wanted: ibv_qp_cap,
    has_receive_queue: bool,
    transport: Transport,
    operations: Option<u64>,
) -> Result<ibv_qp_cap> {
    /// Programs count on a little, as NICs give it unasked.
    const LEAST_INLINE: u32 = 64;
    let own = |value| if has_receive_queue { value } else { 0 };
    let checked = ibv_qp_cap {
        max_send_wr: at_most("cap.max_send_wr", wanted.max_send_wr, limits::WORK_REQUESTS)?,
        max_recv_wr: at_most(
            "cap.max_recv_wr",
            own(wanted.max_recv_wr),
            limits::WORK_REQUESTS,
        )?,
        max_send_sge: at_most("cap.max_send_sge", wanted.max_send_sge, limits::SEGMENTS)?.max(1),
        max_recv_sge: at_most(
            "cap.max_recv_sge",
            own(wanted.max_recv_sge.max(1)),
            limits::SEGMENTS,
        )?,
        max_inline_data: at_most(
            "cap.max_inline_data",
            wanted.max_inline_data,
            limits::INLINE_BYTES,
        )
        // No call gives this limit, so programs find it by trying.
        .map_err(crate::failure::Failure::held)?,
    };
    Ok(ibv_qp_cap {
        max_send_wr: depths::of_send_queue(&checked, transport, operations),
        max_recv_wr: depths::of_receive_queue(&checked),
        max_inline_data: checked.max_inline_data.max(LEAST_INLINE),
        ..checked
    })
}

impl ibv_qp_init_attr_ex {
    /// The older form is its first part.
    pub fn base(&mut self) -> &mut ibv_qp_init_attr {
        // SAFETY: the layout test shows that their fields lie alike.
        unsafe { &mut *std::ptr::from_mut(self).cast() }
    }

    pub fn domain(&self) -> Option<Ref<Pd>> {
        self.pd
            .filter(|_| self.comp_mask & IBV_QP_INIT_ATTR_PD != 0)
    }

    pub fn xrc_domain(&self) -> Option<Ref<Xrcd>> {
        self.xrcd
            .filter(|_| self.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0)
    }

    /// The operations that it wants to post the newer way.
    pub fn operations(&self) -> Result<Option<u64>> {
        let known = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        transport_of(self.qp_type)?;
        if self.comp_mask & !known != 0 {
            return unsupported(format!(
                "TSO or RSS, and comp_mask is {:#x}",
                self.comp_mask
            ));
        } else if self.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && self.create_flags != 0 {
            return unsupported(format!(
                "QP creation flags, and create_flags is {:#x}",
                self.create_flags
            ));
        }
        Ok((self.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then_some(self.send_ops_flags))
    }
}

pub(super) fn check_count(adapter: &Adapter) -> Result<()> {
    let registry = adapter.registry();
    match registry.qps.len() + registry.xrc.count_targets() < limits::QPS as usize {
        true => Ok(()),
        false => refuse(
            libc::ENOMEM,
            format!("a process can have at most {} QPs", limits::QPS),
        ),
    }
}

impl Qp {
    /// One with no queues of its own.
    pub(super) fn new(context: Ref<Context>, qpn: Qpn, base: ibv_qp, of_domain: &Users) -> Qp {
        let qp_base = ibv_qp {
            context: Some(context),
            handle: context.adapter.next_handle(),
            qp_num: qpn.value(),
            ..base
        };
        Qp {
            c: ibv_qp_ex {
                qp_base,
                ..builder::operations()
            },
            context,
            qpn,
            cap: ibv_qp_cap::default(),
            signals_all: false,
            path: Mutex::default(),
            groups: Mutex::default(),
            builder: None,
            events: Unacknowledged::default(),
            _of_domain: of_domain.clone(),
        }
    }

    pub fn create(
        pd: Ref<Pd>,
        wanted: &mut ibv_qp_init_attr,
        operations: Option<u64>,
    ) -> Result<Ref<Qp>> {
        let (adapter, context, transport) = (
            pd.context.adapter()?,
            pd.context,
            transport_of(wanted.qp_type)?,
        );
        if wanted.qp_type == IBV_QPT_XRC_RECV {
            return invalid("an XRC receive QP needs ibv_create_qp_ex, with an XRC domain");
        }
        // An XRC send QP ignores what is given for receiving.
        let receives = transport != Transport::Xrc;
        let (send_cq, receive_cq, srq) = (
            given(wanted.send_cq, "send_cq")?,
            receives
                .then(|| given(wanted.recv_cq, "recv_cq"))
                .transpose()?,
            wanted.srq.filter(|_| receives),
        );
        if send_cq.context != context || receive_cq.is_some_and(|cq| cq.context != context) {
            return invalid("the PD and the CQs belong to different contexts");
        }
        if transport == Transport::Uc && srq.is_some() {
            return invalid("a UC QP cannot have an SRQ");
        } else if srq.is_some_and(|srq| srq.is_xrc()) {
            return invalid("an XRC SRQ serves only the XRC receive QPs of its domain");
        }
        let cap = granted(wanted.cap, receives && srq.is_none(), transport, operations)?;
        let builder = operations
            .map(|operations| Builder::new(transport, operations))
            .transpose()?;
        check_count(adapter)?;
        let own = ReceiveSource::Own {
            depth: cap.max_recv_wr as usize,
        };
        let config = QpConfig {
            transport,
            domain: pd.id,
            send_cq: Some(send_cq.id),
            receive_cq: receive_cq.map(|cq| cq.id),
            send_depth: cap.max_send_wr as usize,
            receives: srq.map_or(own, |srq| ReceiveSource::Shared(srq.id)),
        };
        let qpn = adapter.with(|driver| driver.create_qp(None, config))?;
        let qp_base = ibv_qp {
            qp_context: Cell::new(wanted.qp_context),
            pd: Some(pd),
            send_cq: Some(send_cq),
            recv_cq: receive_cq,
            srq,
            qp_type: wanted.qp_type,
            ..Default::default()
        };
        let qp = Ref::new(Qp {
            cap,
            signals_all: wanted.sq_sig_all != 0,
            builder,
            ..Qp::new(context, qpn, qp_base, &pd.users)
        });
        adapter.registry().qps.insert(qpn, qp);
        wanted.cap = cap;
        Ok(qp)
    }

    pub fn join(&self, driver: &mut Driver, group: IpAddr) -> Result<()> {
        driver.join(self.qpn, group)?;
        let mut groups = self.groups.lock();
        groups.retain(|other| *other != group);
        groups.push(group);
        Ok(())
    }

    pub fn leave(&self, driver: &mut Driver, group: IpAddr) -> Result<()> {
        driver.leave(self.qpn, group)?;
        self.groups.lock().retain(|other| *other != group);
        Ok(())
    }

    /// # Safety
    ///
    /// The QP may not be used again if this succeeds.
    pub unsafe fn destroy(qp: Ref<Qp>) -> Result<()> {
        let Ok(adapter) = qp.context.adapter() else {
            return Ok(());
        };
        if let Some(group) = qp.groups.lock().first() {
            return refuse(
                libc::EBUSY,
                format!("the QP is still attached to the multicast group {group}"),
            );
        }
        adapter.with(|driver| {
            if qp.c.qp_base.qp_type == IBV_QPT_XRC_RECV {
                return xrc::close(qp, driver);
            }
            adapter.registry().qps.remove(&qp.qpn);
            driver.endpoint.engine.forget_completions(qp.qpn);
            driver.destroy_qp(qp.qpn);
        });
        qp.context.settle_events(qp, &qp.events, "ibv_destroy_qp");
        // SAFETY: nothing of ours refers to it now, and the program may not use it again.
        unsafe { qp.free() };
        Ok(())
    }
}

pub unsafe extern "C" fn ibv_create_qp(
    pd: Ref<Pd>,
    wanted: &mut ibv_qp_init_attr,
) -> Option<Ref<Qp>> {
    object("ibv_create_qp", || Qp::create(pd, wanted, None))
}

pub unsafe extern "C" fn create_qp_ex(
    _: &Context,
    wanted: &mut ibv_qp_init_attr_ex,
) -> Option<Ref<Qp>> {
    object("ibv_create_qp_ex", || {
        let operations = wanted.operations()?;
        if wanted.qp_type == IBV_QPT_XRC_RECV {
            return xrc::create_target(given(wanted.xrc_domain(), "xrcd")?, wanted.qp_context);
        }
        Qp::create(given(wanted.domain(), "pd")?, wanted.base(), operations)
    })
}

pub unsafe extern "C" fn ibv_destroy_qp(qp: Ref<Qp>) -> c_int {
    // SAFETY: the program may not use it again.
    status("ibv_destroy_qp", || unsafe { Qp::destroy(qp) })
}

pub unsafe extern "C" fn ibv_qp_to_qp_ex(qp: Ref<Qp>) -> Option<Ref<Qp>> {
    qp.builder.is_some().then_some(qp)
}

/// A message's last byte is stored last, but the others in no promised order.
pub unsafe extern "C" fn ibv_query_qp_data_in_order(_: &Qp, _opcode: u32, _flags: u32) -> c_int {
    0
}

pub unsafe extern "C" fn ibv_attach_mcast(qp: &Qp, group: &ibv_gid, _lid: u16) -> c_int {
    status("ibv_attach_mcast", || {
        qp.context
            .adapter()?
            .with(|driver| qp.join(driver, address_of(*group)))
    })
}

pub unsafe extern "C" fn ibv_detach_mcast(qp: &Qp, group: &ibv_gid, _lid: u16) -> c_int {
    status("ibv_detach_mcast", || {
        qp.context
            .adapter()?
            .with(|driver| qp.leave(driver, address_of(*group)))
    })
}
