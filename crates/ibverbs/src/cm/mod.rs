//! librdmacm.

pub mod addrinfo;
pub mod channel;
pub mod connect;
pub mod endpoint;
pub mod id;
pub mod multicast;
mod notices;
pub mod qp;
pub mod resolve;
pub mod socket_address;
mod wills;

use rustc_hash::FxHashMap;
use softroce_proto::wire::cm::{CommId, ServiceId};

pub use channel::EventChannel;
pub use id::Id;
pub use notices::{close_all, end_resolving, hear};

use crate::object::Ref;
use crate::verbs::{Pd, Xrcd};

#[derive(Default)]
pub struct Registry {
    exchanges: FxHashMap<CommId, Ref<Id>>,
    listeners: FxHashMap<ServiceId, Ref<Id>>,
    resolving: Vec<Ref<Id>>,
    wills: wills::Wills,
    /// The default domain, in the context that all IDs have.
    domain: Option<Ref<Pd>>,
    xrc_domain: Option<Ref<Xrcd>>,
    pub rsockets: Option<&'static crate::rsockets::Host>,
}
