//! Turns what the device hears into the events of IDs. All of it runs under the device's lock.

use std::net::{IpAddr, SocketAddr};

use softroce::verbs::raw::Driver;
use softroce_proto::connect::cm;
use softroce_proto::connect::cm::{Ending, Request};
use softroce_proto::transport::Address;
use softroce_proto::wire::Transport;
use softroce_proto::wire::cm::{CommId, QpAttributes, RejectReason};

use super::Id;
use super::channel::Event;
use super::id::Phase;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Failure, Result, explain, given, hold, invalid, quietly};
use crate::object::Ref;
use crate::verbs::address::attributes_of;

fn with_terms(mut event: Event, agreed: &QpAttributes) -> Event {
    event.c.param.conn = rdma_conn_param {
        responder_resources: agreed.max_dest_rd_atomic,
        initiator_depth: agreed.max_rd_atomic,
        retry_count: agreed.retry_count,
        rnr_retry_count: agreed.rnr_retry,
        qp_num: agreed.peer_qpn.value(),
        ..Default::default()
    };
    event
}

fn report(id: Ref<Id>, event: u32, what: impl std::fmt::Display, failure: Failure) {
    failure
        .why
        .into_iter()
        .for_each(|why| explain(format_args!("{what}: {why}")));
    Event::new(id, event, -failure.errno).post();
}

pub fn end_resolving(adapter: &Adapter, peer: IpAddr, outcome: Result<()>) {
    let waiting = std::mem::take(&mut adapter.registry().cm.resolving);
    let (done, others): (Vec<_>, _) = waiting
        .into_iter()
        .partition(|id| id.state().peer.is_some_and(|own| own.ip() == peer));
    adapter.registry().cm.resolving = others;
    for id in done {
        let mut state = id.state();
        match outcome.clone() {
            Ok(()) => {
                state.phase = Phase::AddressResolved;
                id.publish(&state);
                Event::new(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0).post();
            }
            Err(failure) => {
                state.phase = if state.claim.is_some() {
                    Phase::Bound
                } else {
                    Phase::New
                };
                report(id, RDMA_CM_EVENT_ADDR_ERROR, "rdma_resolve_addr", failure);
            }
        }
    }
}

pub fn hear(adapter: &Adapter, driver: &mut Driver, event: cm::Event) {
    let id_of = |exchange: CommId| adapter.registry().cm.exchanges.get(&exchange).copied();
    if let cm::Event::Requested(Request { id, .. }, _)
    | cm::Event::Accepted { id, .. }
    | cm::Event::Ended(id, _) = event
    {
        super::wills::update(adapter, driver, id);
    }
    match event {
        cm::Event::Requested(request, agreed) => {
            take_request(adapter, driver, request, Some(agreed))
        }
        cm::Event::LookupRequested(request) => take_request(adapter, driver, request, None),
        cm::Event::Accepted {
            id: exchange,
            attributes,
            private,
        } if let Some(id) = id_of(exchange) => {
            take_response(id, driver, exchange, attributes, private);
        }
        cm::Event::Established(exchange) if let Some(id) = id_of(exchange) => {
            let mut state = id.state();
            if state.phase == Phase::Accepted {
                state.phase = Phase::Established;
                Event::new(id, RDMA_CM_EVENT_ESTABLISHED, 0).post();
            }
        }
        cm::Event::Found {
            id: exchange,
            qpn,
            qkey,
            private,
        } if let Some(id) = id_of(exchange) => {
            let mut state = id.state();
            state.phase = Phase::RouteResolved;
            let path = given(state.local.zip(state.peer), "the route").and_then(|(local, peer)| {
                attributes_of(
                    adapter.gids(),
                    Address {
                        traffic_class: state.traffic_class,
                        ..Address::new(local.ip(), peer.ip())
                    },
                )
            });
            match path {
                Ok(ah_attr) => {
                    let mut event = Event::new(id, RDMA_CM_EVENT_ESTABLISHED, 0);
                    event.c.param.ud = rdma_ud_param {
                        ah_attr,
                        qp_num: qpn.value(),
                        qkey,
                        ..Default::default()
                    };
                    event.with_private(private).post();
                }
                Err(failure) => report(id, RDMA_CM_EVENT_ADDR_ERROR, "rdma_connect", failure),
            }
        }
        cm::Event::Ended(exchange, ending) if let Some(id) = id_of(exchange) => {
            take_ending(id, driver, ending)
        }
        cm::Event::Released(exchange) if let Some(id) = id_of(exchange) => {
            adapter.registry().cm.exchanges.remove(&exchange);
            let mut state = id.state();
            state.exchange.take_if(|own| *own == exchange);
            if state.phase == Phase::Disconnected && !id.is_synchronous() {
                Event::new(id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0).post();
            }
        }
        _ => {}
    }
}

fn take_request(
    adapter: &Adapter,
    driver: &mut Driver,
    request: Request,
    agreed: Option<QpAttributes>,
) {
    let (exchange, now) = (request.id, driver.now());
    if let Err(failure) = admit(adapter, driver, request, agreed) {
        let reason = if failure.errno == libc::ECONNREFUSED {
            RejectReason::BAD_SERVICE_ID
        } else {
            RejectReason::APPLICATION
        };
        failure
            .why
            .into_iter()
            .for_each(|why| explain(format_args!("rejected a request: {why}")));
        // It may have ended already.
        let _ = driver
            .endpoint
            .management
            .manager
            .reject(now, exchange, reason, &[]);
    }
}

fn admit(
    adapter: &Adapter,
    driver: &mut Driver,
    request: Request,
    agreed: Option<QpAttributes>,
) -> Result<()> {
    let listener = adapter
        .registry()
        .cm
        .listeners
        .get(&request.service)
        .copied();
    let listener = listener.map_or(quietly(libc::ECONNREFUSED), Ok)?;
    let listening = listener.state();
    let (bound, local) = (
        given(listening.local, "the listener's address")?.ip(),
        request.local,
    );
    let takes_any = bound.is_unspecified()
        && (bound.is_ipv4() == local.is_ipv4() || (bound.is_ipv6() && !listening.is_one_family));
    if bound != local && !takes_any {
        let why = format!(
            "it is for {local}, and the listener on {} is bound to {bound}",
            request.service
        );
        return crate::failure::refuse(libc::ECONNREFUSED, why);
    }
    let is_xrc = agreed.is_some_and(|agreed| agreed.transport == Transport::Xrc);
    if is_xrc != (listener.c.qp_type.get() == IBV_QPT_XRC_RECV) {
        return invalid("of the request and the listener, only one is for XRC");
    }
    if adapter.gids().index_of(local).is_none() {
        adapter.note_addresses(driver.current_addresses());
    }
    let channel = Some(listener.channel()).filter(|_| !listener.is_synchronous());
    let id = Id::create(
        listener.domain,
        channel,
        std::ptr::null_mut(),
        listener.c.ps,
    )?;
    id.c.qp_type.set(listener.c.qp_type.get());
    let mut state = id.state();
    (state.phase, state.exchange, state.agreed, state.began) =
        (Phase::Requested, Some(request.id), agreed, driver.now());
    (state.local, state.peer) = (
        Some(SocketAddr::new(local, request.service.port())),
        Some(request.peer),
    );
    (state.traffic_class, state.ack_timeout) = (listening.traffic_class, listening.ack_timeout);
    id.publish(&state);
    id.publish_path(&mut state, agreed.map_or(driver.mtu(), |agreed| agreed.mtu));
    drop((state, listening));
    adapter.registry().cm.exchanges.insert(request.id, id);
    let mut event = Event::new(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    (event.c.listen_id, event.owner) = (Some(listener), listener);
    agreed
        .iter()
        .fold(event, with_terms)
        .with_private(request.private)
        .post();
    Ok(())
}

fn take_response(
    id: Ref<Id>,
    driver: &mut Driver,
    exchange: CommId,
    agreed: QpAttributes,
    private: Vec<u8>,
) {
    let (mut state, now) = (id.state(), driver.now());
    state.agreed = Some(agreed);
    let (phase, event) = match id.live_qp() {
        None => (Phase::Responded, RDMA_CM_EVENT_CONNECT_RESPONSE),
        Some(_) => {
            if let Err(failure) = id.step(driver, &state, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])
            {
                state.phase = Phase::Failed;
                driver.close_exchange(exchange);
                return report(id, RDMA_CM_EVENT_CONNECT_ERROR, "rdma_connect", failure);
            }
            // If this fails, an event tells that the connection ended.
            let _ = driver.endpoint.management.manager.establish(now, exchange);
            (Phase::Established, RDMA_CM_EVENT_ESTABLISHED)
        }
    };
    state.phase = phase;
    with_terms(Event::new(id, event, 0), &agreed)
        .with_private(private)
        .post();
}

fn take_ending(id: Ref<Id>, driver: &mut Driver, ending: Ending) {
    use Phase::*;
    let mut state = id.state();
    let (Some(peer), Connecting | Responded | Requested | Accepted | Established) =
        (state.peer, state.phase)
    else {
        return;
    };
    let why = driver.why_exchange_ended(&ending, peer.ip(), state.began);
    // The peer's program chose this, as libfabric does when both sides connect at once.
    let is_chosen = matches!(
        (&ending, state.phase),
        (
            Ending::Rejected {
                reason: RejectReason::APPLICATION,
                ..
            },
            _
        ) | (
            Ending::Rejected {
                reason: RejectReason::TIMEOUT,
                ..
            },
            Requested | Accepted
        )
    );
    let event = match (ending, state.phase) {
        (Ending::Rejected { reason, private }, _) => {
            id.fail_qp(driver);
            Event::new(id, RDMA_CM_EVENT_REJECTED, reason.0.into()).with_private(private)
        }
        (Ending::LookupFailed { status, private }, _) => {
            Event::new(id, RDMA_CM_EVENT_UNREACHABLE, status.0.into()).with_private(private)
        }
        (_, Established) | (Ending::PeerDisconnected | Ending::Withdrawn, Accepted) => {
            state.phase = Disconnected;
            return Event::new(id, RDMA_CM_EVENT_DISCONNECTED, 0).post();
        }
        (Ending::Unanswered { .. }, _) => {
            Event::new(id, RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT)
        }
        _ => Event::new(id, RDMA_CM_EVENT_CONNECT_ERROR, -libc::ECONNABORTED),
    };
    let tell = if is_chosen { hold } else { explain };
    tell(format!("the connection with {peer} failed: {why}"));
    state.phase = Failed;
    event.post();
}

/// Tells every peer that the program is ending.
pub fn close_all(adapter: &Adapter, driver: &mut Driver) {
    let exchanges = std::mem::take(&mut adapter.registry().cm.exchanges);
    exchanges
        .into_keys()
        .for_each(|exchange| driver.close_exchange(exchange));
    adapter.registry().cm.wills.revoke();
}
