//! XRC receive QPs. One lives in the process that made it, while any process has a handle to it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_void;

use softroce::verbs::raw::Driver;
use softroce_proto::transport::{QpChange, QpConfig, QpStatus};
use softroce_proto::wire::Qpn;

use super::messages::{self, Call, Message, Reply};
use super::{Registry, Xrcd};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Result, at_most, given, hold, invalid, object};
use crate::object::Ref;
use crate::verbs::qp::check_count;
use crate::verbs::{Context, Qp};

/// Who has a QP open.
#[derive(Default)]
pub struct Holders {
    handles: Vec<Ref<Qp>>,
    /// For a QP of ours: a slot for each handle in another process.
    others: Vec<u8>,
}

impl Holders {
    pub fn remove_one_of(&mut self, slot: u8) {
        if let Some(index) = self.others.iter().position(|other| *other == slot) {
            self.others.swap_remove(index);
        }
    }
}

impl Registry {
    pub fn count_targets(&self) -> usize {
        self.targets.len()
    }

    /// Whether this handle, which may have been freed, is open.
    pub fn has_handle(&self, qpn: Qpn, qp: Ref<Qp>) -> bool {
        (self.targets.get(&qpn)).is_some_and(|holders| holders.handles.contains(&qp))
    }

    /// Every handle gets the event.
    pub fn raise(&self, qpn: Qpn, event_type: u32) {
        let Some(holders) = self.targets.get(&qpn) else {
            return;
        };
        for qp in &holders.handles {
            qp.context.raise(qp.address(), event_type);
        }
        for slot in BTreeSet::from_iter(&holders.others) {
            self.send(*slot, &Message::Event(qpn, event_type));
        }
    }
}

fn is_ours(adapter: &Adapter, qpn: Qpn) -> bool {
    qpn.slot() == adapter.launched.share.slot()
}

/// Whether it is a handle to a QP that another process made.
pub fn is_foreign(qp: &Qp) -> bool {
    qp.c.qp_base.qp_type == IBV_QPT_XRC_RECV && !is_ours(qp.context.adapter, qp.qpn)
}

/// Has the process that made the QP apply the change, if there is one.
pub fn call_owner(qp: &Qp, change: Option<QpChange>) -> Result<QpStatus> {
    messages::call(
        qp.context.adapter()?,
        qp.qpn,
        change.map_or(Call::Query, Call::Modify),
    )
}

fn add_handle(xrcd: &Xrcd, qpn: Qpn, status: QpStatus, qp_context: *mut c_void) -> Ref<Qp> {
    let base = ibv_qp {
        qp_context: Cell::new(qp_context),
        state: Cell::new(status.state as u32),
        qp_type: IBV_QPT_XRC_RECV,
        ..Default::default()
    };
    let qp = Ref::new(Qp::new(xrcd.context, qpn, base, &xrcd.users));
    let mut registry = xrcd.context.adapter.registry();
    registry
        .xrc
        .targets
        .entry(qpn)
        .or_default()
        .handles
        .push(qp);
    qp
}

pub fn create_target(xrcd: Ref<Xrcd>, qp_context: *mut c_void) -> Result<Ref<Qp>> {
    let adapter = xrcd.context.adapter()?;
    check_count(adapter)?;
    adapter.with(|driver| {
        let qpn = driver.create_qp(None, QpConfig::xrc_target(xrcd.id))?;
        Ok(add_handle(&xrcd, qpn, driver.qp_status(qpn), qp_context))
    })
}

fn not_in_domain(qpn: Qpn) -> String {
    format!("the XRC domain has no receive QP {qpn}")
}

pub unsafe extern "C" fn open_qp(_: &Context, wanted: &ibv_qp_open_attr) -> Option<Ref<Qp>> {
    object("ibv_open_qp", || {
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        if wanted.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT != needed {
            return invalid(
                "comp_mask must have IBV_QP_OPEN_ATTR_NUM, _XRCD and _TYPE, and may have _CONTEXT",
            );
        } else if wanted.qp_type != IBV_QPT_XRC_RECV {
            return invalid("qp_type must be IBV_QPT_XRC_RECV");
        }
        let (xrcd, qpn) = (
            given(wanted.xrcd, "xrcd")?,
            Qpn::new(at_most("qp_num", wanted.qp_num, Qpn::MAX)?),
        );
        let qp_context = match wanted.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT {
            0 => std::ptr::null_mut(),
            _ => wanted.qp_context,
        };
        let adapter = xrcd.context.adapter()?;
        if xrcd.id.is_shared() && !is_ours(adapter, qpn) {
            let status = messages::call(adapter, qpn, Call::Open(xrcd.id))?;
            return Ok(add_handle(&xrcd, qpn, status, qp_context));
        }
        adapter.with(
            |driver| match driver.endpoint.engine.xrc_domain_of(qpn) == Some(xrcd.id) {
                true => Ok(add_handle(&xrcd, qpn, driver.qp_status(qpn), qp_context)),
                false => invalid(not_in_domain(qpn)),
            },
        )
    })
}

/// Answers the call of the process in `slot`.
pub fn serve(adapter: &Adapter, driver: &mut Driver, (slot, qpn): (u8, Qpn), call: Call) -> Reply {
    let domain = driver.endpoint.engine.xrc_domain_of(qpn);
    match call {
        Call::Open(wanted) if domain == Some(wanted) => {
            adapter
                .registry()
                .xrc
                .targets
                .entry(qpn)
                .or_default()
                .others
                .push(slot);
        }
        Call::Modify(change) if domain.is_some() => {
            driver
                .modify_qp(qpn, &change)
                .map_err(|why| why.to_string())?;
        }
        Call::Query if domain.is_some() => {}
        _ => return Err(not_in_domain(qpn)),
    }
    Ok(driver.qp_status(qpn))
}

/// Takes holders away. A QP of ours goes with its last.
pub fn release(
    adapter: &Adapter,
    driver: &mut Driver,
    qpn: Qpn,
    remove: impl FnOnce(&mut Holders),
) {
    let mut registry = adapter.registry();
    let Some(holders) = registry.xrc.targets.get_mut(&qpn) else {
        return;
    };
    remove(holders);
    if holders.handles.is_empty() && holders.others.is_empty() {
        registry.xrc.targets.remove(&qpn);
        drop(registry);
        if is_ours(adapter, qpn) {
            driver.destroy_qp(qpn);
        }
    }
}

/// The handle gets no more events.
pub fn close(qp: Ref<Qp>, driver: &mut Driver) {
    let adapter = qp.context.adapter;
    if is_foreign(&qp) {
        adapter
            .registry()
            .xrc
            .send(qp.qpn.slot(), &Message::Close(qp.qpn));
    }
    release(adapter, driver, qp.qpn, |holders| {
        holders.handles.retain(|other| *other != qp)
    });
}

/// For a context that is being closed.
pub fn close_all_of(context: Ref<Context>, driver: &mut Driver) {
    let registry = context.adapter.registry();
    let handles = registry
        .xrc
        .targets
        .values()
        .flat_map(|holders| &holders.handles);
    let handles = Vec::from_iter(handles.filter(|qp| qp.context == context).copied());
    drop(registry);
    handles.into_iter().for_each(|qp| close(qp, driver));
}

/// The process in `slot` has ended, and with it its handles and its QPs.
pub fn forget_process(adapter: &Adapter, driver: &mut Driver, slot: u8) {
    let all = Vec::from_iter(adapter.registry().xrc.targets.keys().copied());
    for qpn in all {
        if qpn.slot() == slot {
            let mut registry = adapter.registry();
            registry.xrc.raise(qpn, IBV_EVENT_QP_FATAL);
            registry.xrc.targets.remove(&qpn);
            hold(format_args!(
                "the XRC receive QP {qpn} has ended with the process that made it"
            ));
        }
        release(adapter, driver, qpn, |holders| {
            holders.others.retain(|other| *other != slot)
        });
    }
}
