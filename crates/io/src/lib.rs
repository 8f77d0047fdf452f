//! Links, and the runtimes that drive an endpoint on one.
//!
//! - A [`link::Link`] carries Ethernet frames or bare packets: a packet socket, a TAP, UDP sockets,
//!   other processes of this host, or memory. None of its calls blocks.
//! - [`LinkOptions::open`] picks the link for every command.
//! - An [`Attachment`] is an opened link with its addresses. It becomes the [`Port`] of an endpoint.
//! - A [`Node`] is an application with its endpoint and its port.
//! - A [`Runtime`] owns the clock and all waiting. [`Runtime::realtime`] gives each node a thread.
//!   [`Runtime::simulated`] has none, and its clock advances only while somebody waits.
//! - A [`Cable`] is a test bench's socket. A link to it comes with a runtime on the simulator's clock.

mod cable;
pub mod link;
mod node;
mod open;
mod port;
mod runtime;

pub use cable::Cable;
pub use node::Node;
pub use open::{LinkOptions, Opened, Place, Sharing, local_addresses};
pub use port::{Attachment, Port};
pub use runtime::{Flag, Handle, Runtime};
#[cfg(test)]
use softroce_proto::connect;
use softroce_proto::{endpoint, sync, transport, wire};
