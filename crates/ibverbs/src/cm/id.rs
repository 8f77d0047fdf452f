//! Communication identifiers.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use softroce::verbs::raw::Driver;
use softroce_io::link::Claim;
use softroce_proto::connect::cm::Listen;
use softroce_proto::sync::{Mutex, MutexGuard};
use softroce_proto::wire::cm::{CommId, Ece, PortSpace, QpAttributes, ServiceId};
use softroce_proto::wire::{Psn, Qpn};

use super::channel::EventChannel;
use super::multicast::Membership;
use super::socket_address;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Result, at_most, invalid, minus_one, object, unsupported};
use crate::object::{Ref, slice};
use crate::queue::Unacknowledged;
use crate::verbs::address::gid_of;
use crate::verbs::{Context, Pd};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    New,
    Bound,
    Listening,
    Resolving,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The peer has accepted, and the program is yet to call `rdma_establish`.
    Responded,
    Requested,
    Accepted,
    Established,
    Disconnected,
    Failed,
}

#[derive(Default)]
pub struct State {
    pub phase: Phase,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub claim: Option<Claim>,
    pub exchange: Option<CommId>,
    /// By the device's clock.
    pub began: Duration,
    pub receive_psn: Psn,
    /// As far as the exchange has come.
    pub agreed: Option<QpAttributes>,
    /// What the program has set for a QP of its own.
    pub ece: Ece,
    pub traffic_class: u8,
    pub ack_timeout: Option<u8>,
    pub is_one_family: bool,
    pub groups: Vec<Membership>,
    /// What the requests of an endpoint that listens get their queue pairs from.
    pub template: Option<ibv_qp_init_attr>,
    pub path: ibv_sa_path_rec,
}

#[repr(C)]
pub struct Id {
    pub c: rdma_cm_id,
    pub domain: Ref<Pd>,
    /// That of the queue pair in the C part.
    pub qpn: Cell<Option<Qpn>>,
    pub owed: Unacknowledged,
    is_synchronous: AtomicBool,
    state: Mutex<State>,
}

/// Like its context, it is never destroyed.
pub fn default_domain(adapter: &'static Adapter) -> Result<Ref<Pd>> {
    if let Some(domain) = adapter.registry().cm.domain {
        return Ok(domain);
    }
    let domain = Pd::create(Context::open(adapter)?)?;
    Ok(*adapter.registry().cm.domain.get_or_insert(domain))
}

impl Id {
    /// Without a channel it is synchronous.
    pub fn create(
        domain: Ref<Pd>,
        channel: Option<Ref<EventChannel>>,
        context: *mut c_void,
        space: u32,
    ) -> Result<Ref<Id>> {
        crate::job::note(crate::job::Sign::Allocated);
        let qp_type = match space {
            RDMA_PS_TCP | RDMA_PS_IB => IBV_QPT_RC,
            RDMA_PS_UDP => IBV_QPT_UD,
            RDMA_PS_IPOIB => return unsupported("port space RDMA_PS_IPOIB"),
            _ => return invalid(format!("there is no port space {space:#x}")),
        };
        let c = rdma_cm_id {
            channel: Cell::new(Some(
                channel.map_or_else(|| EventChannel::create(domain.context), Ok)?,
            )),
            context: Cell::new(context),
            ps: space,
            qp_type: Cell::new(qp_type),
            ..Default::default()
        };
        let state = State {
            // Not from the driver, whose lock is held already if a request has made this ID.
            receive_psn: domain.context.adapter.launch.pick_psn(),
            ..State::default()
        };
        Ok(Ref::new(Id {
            c,
            domain,
            qpn: Cell::default(),
            owed: Unacknowledged::default(),
            is_synchronous: channel.is_none().into(),
            state: Mutex::new(state),
        }))
    }

    pub fn adapter(&self) -> Result<&'static Adapter> {
        self.domain.context.adapter()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// `before` is the call that must have come first.
    pub fn state_in(&self, phases: &[Phase], before: &str) -> Result<MutexGuard<'_, State>> {
        let state = self.state();
        match phases.contains(&state.phase) {
            true => Ok(state),
            false => invalid(format!(
                "the ID is in state {:?}, and this call follows {before}",
                state.phase
            ))
            // The peer may end a connection at any time, and the program learns that later.
            .map_err(|it| it.held_if(matches!(state.phase, Phase::Failed | Phase::Disconnected))),
        }
    }

    pub fn channel(&self) -> Ref<EventChannel> {
        self.c.channel.get().expect("an ID has a channel")
    }

    pub fn is_synchronous(&self) -> bool {
        self.is_synchronous.load(Relaxed)
    }

    pub fn move_to(&self, channel: Ref<EventChannel>, is_its_own: bool) {
        self.c.channel.set(Some(channel));
        self.is_synchronous.store(is_its_own, Relaxed);
    }

    pub fn is_datagram(&self) -> bool {
        self.c.ps == RDMA_PS_UDP
    }

    pub fn space(&self) -> PortSpace {
        match self.c.ps {
            RDMA_PS_UDP => PortSpace::Udp,
            RDMA_PS_IB => PortSpace::Ib,
            _ => PortSpace::Tcp,
        }
    }

    pub fn service(&self, port: u16) -> ServiceId {
        ServiceId::new(self.space(), port)
    }

    /// Shows the program its addresses, and the device once it has one of the device's.
    pub fn publish(&self, state: &State) {
        let route = &self.c.route;
        state
            .local
            .into_iter()
            .for_each(|local| route.source.set(socket_address::store(local).0));
        state
            .peer
            .into_iter()
            .for_each(|peer| route.destination.set(socket_address::store(peer).0));
        if let Some(local) = state.local.filter(|local| !local.ip().is_unspecified()) {
            let dgid = state.peer.map(|peer| gid_of(peer.ip())).unwrap_or_default();
            route.gids.set(rdma_ib_addr {
                sgid: gid_of(local.ip()),
                dgid,
                pkey: 0xffff,
            });
            self.c.verbs.set(Some(self.domain.context));
            self.c.pd.set(self.c.pd.get().or(Some(self.domain)));
            self.c.port_num.set(1);
        }
    }

    /// Ends its exchange, and gives up its port.
    pub fn withdraw(id: Ref<Id>, adapter: &Adapter, driver: &mut Driver) {
        let state = std::mem::take(&mut *id.state());
        let mut registry = adapter.registry();
        registry.cm.resolving.retain(|other| *other != id);
        if let Some(service) = state
            .claim
            .as_ref()
            .map(Claim::service)
            .filter(|_| state.phase == Phase::Listening)
        {
            registry.cm.listeners.remove(&service);
            driver
                .endpoint
                .management
                .manager
                .stop_listening(Listen::Service(service));
        }
        if let Some(exchange) = state.exchange {
            registry.cm.exchanges.remove(&exchange);
            driver.close_exchange(exchange);
        }
    }

    /// # Safety
    ///
    /// The ID may not be used again.
    pub unsafe fn destroy(id: Ref<Id>) {
        let Ok(adapter) = id.adapter() else { return };
        adapter.with(|driver| Id::withdraw(id, adapter, driver));
        id.release_event();
        for event in id.channel().take_those_of(id) {
            // SAFETY: the program has seen neither the event nor the ID that it made.
            unsafe {
                event
                    .newcomer()
                    .into_iter()
                    .for_each(|new| Id::destroy(new));
                event.free();
            }
        }
        id.owed.wait("rdma_destroy_id", "rdma_ack_cm_event");
        if id.is_synchronous() {
            // SAFETY: the channel belonged to this ID alone.
            unsafe { id.channel().free() };
        }
        // SAFETY: the caller's.
        unsafe { id.free() };
    }
}

pub unsafe extern "C" fn rdma_create_id(
    channel: Option<Ref<EventChannel>>,
    out: &mut MaybeUninit<Ref<Id>>,
    context: *mut c_void,
    space: u32,
) -> c_int {
    minus_one("rdma_create_id", || {
        let adapter = channel.map_or_else(Adapter::get, |channel| channel.context.adapter())?;
        out.write(Id::create(
            default_domain(adapter)?,
            channel,
            context,
            space,
        )?);
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_destroy_id(id: Ref<Id>) -> c_int {
    minus_one("rdma_destroy_id", || {
        // SAFETY: the program may not use it again.
        unsafe { Id::destroy(id) };
        Ok(())
    })
}

type List = [Option<Ref<Context>>; 2];

pub unsafe extern "C" fn rdma_get_devices(count: Option<&mut c_int>) -> Option<Box<List>> {
    let list = object("rdma_get_devices", || {
        Ok(Box::new([
            Some(default_domain(Adapter::get()?)?.context),
            None,
        ]))
    });
    count
        .into_iter()
        .for_each(|count| *count = list.is_some().into());
    list
}

pub unsafe extern "C" fn rdma_free_devices(_list: Option<Box<List>>) {}

pub unsafe extern "C" fn rdma_get_src_port(id: &Id) -> u16 {
    id.state().local.map_or(0, |local| local.port().to_be())
}

pub unsafe extern "C" fn rdma_get_dst_port(id: &Id) -> u16 {
    id.state().peer.map_or(0, |peer| peer.port().to_be())
}

pub unsafe extern "C" fn rdma_set_option(
    id: &Id,
    level: u32,
    name: u32,
    value: *const u8,
    len: usize,
) -> c_int {
    minus_one("rdma_set_option", || {
        // SAFETY: it has `len` bytes.
        let (value, mut state) = (unsafe { slice(value, len) }, id.state());
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[class]) => state.traffic_class = class,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) => {
                state.ack_timeout = Some(at_most("the timeout", code, 31)?)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _]) => {
                state.is_one_family = value != [0; 4]
            }
            // A port is free again as soon as its ID is destroyed.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => {}
            (RDMA_OPTION_ID, ..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return invalid(format!("option {name} does not take {len} bytes"));
            }
            _ => return unsupported(format!("option {name} at level {level}")),
        }
        Ok(())
    })
}
