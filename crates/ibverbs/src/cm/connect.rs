//! Making and ending connections.

use std::ffi::c_int;

use softroce::verbs::Mtu;
use softroce_proto::connect::cm::{Offer, Route};
use softroce_proto::wire::cm::{DATAGRAM_QKEY, RejectReason};
use softroce_proto::wire::{Qpn, Transport};

use super::Id;
use super::id::{Phase, State};
use crate::abi::*;
use crate::failure::{Result, at_most, given, invalid, minus_one};
use crate::object::{Ref, slice};
use crate::verbs::limits;

/// `RDMA_MAX_RESP_RES` and `RDMA_MAX_INIT_DEPTH`.
const AS_MANY_AS_POSSIBLE: u8 = 0xff;
const MOST_RETRIES: u8 = 7;

fn private_of(param: Option<&rdma_conn_param>) -> &[u8] {
    // SAFETY: the program's bytes last for the call.
    param.map_or(&[], |param| unsafe {
        slice(param.private_data, param.private_data_len.into())
    })
}

impl Id {
    fn offer<'a>(&self, state: &State, param: Option<&'a rdma_conn_param>) -> Result<Offer<'a>> {
        let qp = self.live_qp();
        let qpn = qp
            .map(|qp| qp.qpn)
            .or_else(|| Some(Qpn::new(param?.qp_num)));
        let Some(qpn) = qpn.filter(|qpn| qpn.is_ordinary()) else {
            return invalid("the ID has no QP: call rdma_create_qp, or give conn_param.qp_num");
        };
        let usual = Offer {
            srq: qp.is_some_and(|qp| qp.c.qp_base.srq.is_some()),
            ece: state.ece,
            ..Offer::new(qpn, state.receive_psn)
        };
        let Some(given) = param.filter(|_| !self.is_datagram()) else {
            return Ok(Offer {
                private: private_of(param),
                ..usual
            });
        };
        let depth = |name, value| {
            if value == AS_MANY_AS_POSSIBLE {
                Ok(value)
            } else {
                at_most(name, value, limits::READ_DEPTH)
            }
        };
        Ok(Offer {
            responder_resources: depth("responder_resources", given.responder_resources)?,
            initiator_depth: depth("initiator_depth", given.initiator_depth)?,
            rnr_retry: given.rnr_retry_count.min(MOST_RETRIES),
            flow_control: given.flow_control != 0,
            srq: usual.srq || (qp.is_none() && given.srq != 0),
            private: private_of(param),
            ..usual
        })
    }
}

pub unsafe extern "C" fn rdma_connect(id: Ref<Id>, param: Option<&rdma_conn_param>) -> c_int {
    minus_one("rdma_connect", || {
        let adapter = id.adapter()?;
        adapter.with(|driver| {
            let mut state = id.state_in(
                &[Phase::RouteResolved],
                "the event RDMA_CM_EVENT_ROUTE_RESOLVED",
            )?;
            let ((source, peer), now) = (
                given(state.local.zip(state.peer), "the route")?,
                driver.now(),
            );
            let usual = Route::new(
                source.ip(),
                peer,
                Mtu::from_code(state.path.mtu).unwrap_or(driver.mtu()),
            );
            let route = Route {
                source,
                space: id.space(),
                transport: match id.c.qp_type.get() {
                    IBV_QPT_XRC_SEND => Transport::Xrc,
                    _ => Transport::Rc,
                },
                traffic_class: state.traffic_class,
                retry_count: param
                    .map_or(MOST_RETRIES, |param| param.retry_count.min(MOST_RETRIES)),
                ack_timeout: (state.ack_timeout)
                    .unwrap_or(driver.endpoint.pace().scale_code(usual.ack_timeout)),
                ..usual
            };
            let manager = &mut driver.endpoint.management.manager;
            let exchange = match id.is_datagram() {
                true => manager.look_up(now, source, peer, private_of(param))?,
                false => manager.connect(now, route, id.offer(&state, param)?)?,
            };
            (state.phase, state.exchange, state.began) = (Phase::Connecting, Some(exchange), now);
            drop(state);
            adapter.registry().cm.exchanges.insert(exchange, id);
            super::wills::update(adapter, driver, exchange);
            Result::Ok(())
        })?;
        id.complete()
    })
}

pub unsafe extern "C" fn rdma_accept(id: &Id, param: Option<&rdma_conn_param>) -> c_int {
    minus_one("rdma_accept", || {
        id.adapter()?.with(|driver| {
            let mut state = id.state_in(
                &[Phase::Requested],
                "the event RDMA_CM_EVENT_CONNECT_REQUEST",
            )?;
            let (exchange, now) = (given(state.exchange, "the request")?, driver.now());
            let (offer, manager) = (
                id.offer(&state, param)?,
                &mut driver.endpoint.management.manager,
            );
            if id.is_datagram() {
                manager.answer_lookup(now, exchange, offer.qpn, DATAGRAM_QKEY, offer.private)?;
                state.phase = Phase::Bound;
                return Ok(());
            }
            state.agreed = Some(manager.accept(now, exchange, offer)?);
            super::wills::update(id.adapter()?, driver, exchange);
            let ready = id.step(driver, &state, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
            (state.phase, state.began) = (
                if ready.is_ok() {
                    Phase::Accepted
                } else {
                    Phase::Failed
                },
                now,
            );
            ready.inspect_err(|_| driver.close_exchange(exchange))
        })?;
        if id.is_datagram() {
            id.release_event();
            return Ok(());
        }
        id.complete()
    })
}

pub unsafe extern "C" fn rdma_set_local_ece(id: &Id, ece: &ibv_ece) -> c_int {
    minus_one("rdma_set_local_ece", || match id.c.qp.get() {
        None => ece.read().map(|ece| id.state().ece = ece),
        Some(_) => invalid("the ID has a QP of its own"),
    })
}

pub unsafe extern "C" fn rdma_get_remote_ece(id: &Id, out: &mut ibv_ece) -> c_int {
    let ece = id.state().agreed.map(|it| it.peer_ece).unwrap_or_default();
    (out.vendor_id, out.options, out.comp_mask) = (ece.vendor, ece.options, 0);
    0
}

pub unsafe extern "C" fn rdma_reject(id: &Id, private: *const u8, len: u8) -> c_int {
    // SAFETY: the program's bytes last for the call.
    reject(id, RejectReason::APPLICATION, unsafe {
        slice(private, len.into())
    })
}

pub unsafe extern "C" fn rdma_reject_ece(id: &Id, private: *const u8, len: u8) -> c_int {
    // SAFETY: the program's bytes last for the call.
    reject(id, RejectReason::VENDOR_OPTION, unsafe {
        slice(private, len.into())
    })
}

fn reject(id: &Id, reason: RejectReason, private: &[u8]) -> c_int {
    minus_one("rdma_reject", || {
        id.adapter()?.with(|driver| {
            let mut state = id.state_in(
                &[Phase::Requested, Phase::Responded],
                "a request or a response",
            )?;
            let now = driver.now();
            let exchange = given(state.exchange, "the request")?;
            driver
                .endpoint
                .management
                .manager
                .reject(now, exchange, reason, private)?;
            state.phase = Phase::Failed;
            Ok(())
        })
    })
}

pub unsafe extern "C" fn rdma_establish(id: &Id) -> c_int {
    minus_one("rdma_establish", || {
        id.adapter()?.with(|driver| {
            let mut state = id.state_in(
                &[Phase::Responded],
                "the event RDMA_CM_EVENT_CONNECT_RESPONSE",
            )?;
            let now = driver.now();
            driver
                .endpoint
                .management
                .manager
                .establish(now, given(state.exchange, "the response")?)?;
            state.phase = Phase::Established;
            Ok(())
        })
    })
}

pub unsafe extern "C" fn rdma_notify(id: &Id, event: u32) -> c_int {
    minus_one("rdma_notify", || {
        if event != IBV_EVENT_COMM_EST {
            return invalid("the event must be IBV_EVENT_COMM_EST");
        }
        id.adapter()?.with(|driver| {
            if id.state().phase == Phase::Established {
                return crate::failure::quietly(libc::EISCONN);
            }
            let (exchange, now) = (
                id.state_in(&[Phase::Accepted], "rdma_accept")?.exchange,
                driver.now(),
            );
            driver
                .endpoint
                .management
                .manager
                .notify_established(now, given(exchange, "the request")?);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn rdma_disconnect(id: &Id) -> c_int {
    minus_one("rdma_disconnect", || {
        let has_outcome = id.adapter()?.with(|driver| {
            id.fail_qp(driver);
            let state = id.state();
            match (state.phase, state.exchange) {
                (Phase::Established | Phase::Accepted, Some(exchange)) => {
                    driver.close_exchange(exchange);
                    Ok(true)
                }
                (Phase::Disconnected, _) => {
                    Ok(id.channel().queue.change(|events| !events.is_empty()))
                }
                // Programs call it on their way out, whatever has happened.
                _ => crate::failure::quietly(libc::EINVAL),
            }
        })?;
        if has_outcome { id.complete() } else { Ok(()) }
    })
}
