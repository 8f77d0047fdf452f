//! libibverbs.

pub mod address;
mod arming;
pub mod attributes;
pub mod buffer;
mod builder;
pub mod cq;
mod depths;
pub mod device;
pub mod domains;
pub mod ece;
pub mod events;
mod foreign;
pub mod memory;
pub mod names;
mod post;
pub mod qp;
pub mod query;
pub mod srq;
mod ucx;
pub mod xrc;

pub use address::{Ah, Gids};
pub use cq::Cq;
pub use device::Context;
pub use domains::Td;
pub use events::{CompChannel, raise, raise_for_port};
pub use memory::{Mr, Mw, Pd};
pub use qp::Qp;
pub use srq::Srq;
pub use xrc::Xrcd;

/// What `ibv_query_device` promises.
pub mod limits {
    /// A process has 65,536 QPNs, which are picked at random.
    pub const QPS: u32 = 60_000;
    pub const WORK_REQUESTS: u32 = 1 << 20;
    pub const SEGMENTS: u32 = 32;
    pub const INLINE_BYTES: u32 = 1024;
    pub const COMPLETIONS: u32 = (1 << 22) - 1;
    pub const READ_DEPTH: u8 = 128;
    /// Of the kinds that only memory limits.
    pub const OBJECTS: u32 = 1 << 20;
}
