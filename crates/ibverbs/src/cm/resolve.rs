//! Giving an ID its addresses.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use libc::sockaddr;
use softroce::verbs::Mtu;
use softroce_proto::connect::cm::Listen;
use softroce_proto::wire::cm::flow_label;

use super::channel::Event;
use super::id::{Phase, State};
use super::{Id, socket_address};
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Failure, Result, given, minus_one, refuse};
use crate::object::Ref;

const PICKED_PORTS: Range<u16> = 32768..61000;

/// The loopback's addresses stand for the device's, as they do for the host's.
fn on_device(adapter: &Adapter, address: IpAddr) -> Result<IpAddr> {
    adapter.with(|driver| {
        let own = driver.current_addresses().to_vec();
        adapter.note_addresses(&own);
        match (address.is_loopback() || address.is_unspecified()) && !own.contains(&address) {
            true => Ok(driver.source_for(address, None)?),
            false => Ok(address),
        }
    })
}

impl Id {
    pub fn bind(&self, mut local: SocketAddr) -> Result<()> {
        let adapter = self.adapter()?;
        if !local.ip().is_unspecified() {
            local.set_ip(on_device(adapter, local.ip())?);
            let known = adapter.with(|driver| driver.source_for(local.ip(), Some(local.ip())));
            // libfabric binds to each address of the host, to see which are a device's.
            (known.or_else(|why| refuse(libc::EADDRNOTAVAIL, why))).map_err(Failure::held)?;
        }
        let mut state = self.state_in(&[Phase::New], "rdma_create_id")?;
        let picked = || {
            if local.port() == 0 {
                fastrand::u16(PICKED_PORTS)
            } else {
                local.port()
            }
        };
        let mut claims = (0..if local.port() == 0 { 1000 } else { 1 })
            .map(|_| adapter.launched.share.claim(self.service(picked())));
        let Some(claim) = claims.find_map(std::io::Result::transpose).transpose()? else {
            return refuse(
                libc::EADDRINUSE,
                format!(
                    "{} is taken, by this program or another",
                    self.service(local.port())
                ),
            );
        };
        local.set_port(claim.service().port());
        (state.phase, state.local, state.claim) = (Phase::Bound, Some(local), Some(claim));
        self.publish(&state);
        Ok(())
    }

    pub fn resolve_address(
        id: Ref<Id>,
        source: Option<SocketAddr>,
        mut peer: SocketAddr,
    ) -> Result<()> {
        let adapter = id.adapter()?;
        peer.set_ip(on_device(adapter, peer.ip())?);
        let is_new = id.state().phase == Phase::New;
        // Without a port of its choice it claims none, since that would cost a descriptor.
        if let Some(source) = source.filter(|source| is_new && source.port() != 0) {
            id.bind(source)?;
        }
        let bound = id.state().local.or(source);
        let wanted = bound
            .map(|bound| bound.ip())
            .filter(|address| !address.is_unspecified());
        let wanted = wanted
            .map(|address| on_device(adapter, address))
            .transpose()?;
        let port = bound.map(|bound| bound.port()).filter(|port| *port != 0);
        adapter.with(|driver| {
            let local = driver
                .source_for(peer.ip(), wanted)
                .or_else(|why| refuse(libc::EADDRNOTAVAIL, why))?;
            let mut state = id.state_in(
                &[Phase::New, Phase::Bound],
                "rdma_create_id or rdma_bind_addr",
            )?;
            state.local = Some(SocketAddr::new(
                local,
                port.unwrap_or_else(|| fastrand::u16(PICKED_PORTS)),
            ));
            (state.phase, state.peer) = (Phase::Resolving, Some(peer));
            drop(state);
            adapter.registry().cm.resolving.push(id);
            driver.seek(peer.ip());
            Result::Ok(())
        })?;
        id.complete()
    }

    pub fn resolve_route(id: Ref<Id>) -> Result<()> {
        id.adapter()?.with(|driver| {
            let mut state = id.state_in(
                &[Phase::AddressResolved],
                "the event RDMA_CM_EVENT_ADDR_RESOLVED",
            )?;
            state.phase = Phase::RouteResolved;
            id.publish_path(&mut state, driver.mtu());
            Event::new(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0).post();
            Result::Ok(())
        })?;
        id.complete()
    }

    pub fn publish_path(&self, state: &mut State, mtu: Mtu) {
        const EXACTLY: u8 = 2;
        let (gids, port) = (self.c.route.gids.get(), |end: Option<SocketAddr>| {
            end.map_or(0, |end| end.port())
        });
        state.path = ibv_sa_path_rec {
            dgid: gids.dgid,
            sgid: gids.sgid,
            flow_label: flow_label(port(state.local), port(state.peer)).to_be(),
            hop_limit: 64,
            traffic_class: state.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: gids.pkey,
            mtu_selector: EXACTLY,
            mtu: mtu.code(),
            ..Default::default()
        };
        self.c.route.path_rec.set(&raw mut state.path);
        self.c.route.num_paths.set(1);
    }
}

pub unsafe extern "C" fn rdma_bind_addr(id: &Id, address: *const sockaddr) -> c_int {
    minus_one("rdma_bind_addr", || {
        id.bind(given(socket_address::read(address)?, "the address")?)
    })
}

/// The manager's limit on half-open connections stands in for the backlog.
pub unsafe extern "C" fn rdma_listen(id: Ref<Id>, _backlog: c_int) -> c_int {
    minus_one("rdma_listen", || {
        let adapter = id.adapter()?;
        if id.state().phase == Phase::New {
            id.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        adapter.with(|driver| {
            let mut state = id.state_in(&[Phase::Bound], "rdma_bind_addr")?;
            let service = given(state.claim.as_ref(), "the port")?.service();
            driver
                .endpoint
                .management
                .manager
                .listen(Listen::Service(service))?;
            state.phase = Phase::Listening;
            drop(state);
            adapter.registry().cm.listeners.insert(service, id);
            Ok(())
        })
    })
}

pub unsafe extern "C" fn rdma_resolve_addr(
    id: Ref<Id>,
    source: *const sockaddr,
    peer: *const sockaddr,
    _timeout: c_int,
) -> c_int {
    minus_one("rdma_resolve_addr", || {
        Id::resolve_address(
            id,
            socket_address::read(source)?,
            given(socket_address::read(peer)?, "the destination")?,
        )
    })
}

pub unsafe extern "C" fn rdma_resolve_route(id: Ref<Id>, _timeout: c_int) -> c_int {
    minus_one("rdma_resolve_route", || Id::resolve_route(id))
}
