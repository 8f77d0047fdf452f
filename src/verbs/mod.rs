//! Safe verbs: RDMA over RoCEv2 with no kernel module and no `unsafe`.
//!
//! The objects are those of libibverbs. Each keeps what it depends on alive, so they can be dropped
//! in any order, and all can be shared between threads. Every [`Error`] says why.
//!
//! ```
//! use softroce::verbs::{Access, Attributes, Device, QpOptions, SendRequest, Transport};
//! use std::time::Duration;
//!
//! let (near, far) = Device::pair()?;
//! let (near_cq, far_cq) = (near.create_cq(16)?, far.create_cq(16)?);
//! let (near_domain, far_domain) = (near.create_domain(), far.create_domain());
//! let writer = near_domain.create_qp(&QpOptions::new(Transport::Rc, &near_cq))?;
//! let target = far_domain.create_qp(&QpOptions::new(Transport::Rc, &far_cq))?;
//!
//! let to = |device: &Device, qpn| Attributes::new().address(device.addresses()[0]).peer_qpn(qpn);
//! writer.activate(&to(&far, target.qpn()))?;
//! target.activate(&to(&near, writer.qpn()).access(Access::REMOTE_WRITE))?;
//!
//! let region = far_domain.register(4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
//! writer.post_send(&[SendRequest::write_inline(b"hello", region.remote(0))])?;
//! near_cq.wait(Duration::from_secs(10))?.into_result()?;
//! assert_eq!(region.to_vec(0, 5)?, b"hello");
//! # Ok::<(), softroce::verbs::Error>(())
//! ```
#![warn(missing_docs)]

/// Declares setters of optional fields.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        #[must_use = "the change is in the value that is returned"]
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = Some($name.into());
            self
        }
    )*};
}

/// Declares getters of `Copy` fields.
macro_rules! getters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> $type {
            self.$name
        }
    )*};
}

mod advice;
mod attributes;
mod awake;
mod backoff;
mod cm;
mod completion;
mod device;
#[allow(missing_docs)]
mod driver;
mod error;
mod event;
mod memory;
mod options;
mod qp;
mod queues;
#[allow(missing_docs)]
#[doc(hidden)]
pub mod raw;
mod runner;
mod vigil;
mod work;
mod xrc;

pub use attributes::{Address, Attributes, QpStatus};
pub use cm::{CmOptions, Listener, Request};
pub use completion::Completion;
pub use device::{Device, Domain};
pub use error::{Error, ErrorKind};
pub use event::Event;
pub use memory::{Buffer, Region, Remote, Window};
pub use options::DeviceOptions;
pub use qp::{QpOptions, QueuePair};
pub use queues::{CompletionQueue, SharedReceiveQueue};
pub use work::{Destination, ReceiveRequest, SendRequest};
pub use xrc::XrcDomain;

pub use crate::rules::{Access, QpState, Status};
pub use crate::transport::{WindowKind, WorkKind};
pub use crate::wire::{GRH_LEN, Mtu, Transport};
