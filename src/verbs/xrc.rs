//! XRC domains.

use super::driver::Driver;
use super::error::Result;
use super::{CompletionQueue, Device, Domain, QueuePair, SharedReceiveQueue};
use crate::transport::{QpConfig, XrcDomainId};

/// The receiving side of XRC: each of its queue pairs reaches all of its shared receive queues.
/// A clone is another handle to the same one.
///
/// The sending side is a queue pair of [`Transport::Xrc`](super::Transport::Xrc), whose requests
/// each name a queue with [`SendRequest::srq_number`](super::SendRequest::srq_number).
#[derive(Clone, Debug)]
pub struct XrcDomain {
    device: Device,
    id: XrcDomainId,
}

impl Device {
    /// Makes an XRC domain.
    pub fn create_xrc_domain(&self) -> XrcDomain {
        XrcDomain {
            device: self.clone(),
            id: XrcDomainId::private(self.0.with(Driver::next_id)),
        }
    }
}

impl XrcDomain {
    /// Makes a queue pair that only responds. It starts in INIT.
    pub fn create_qp(&self) -> Result<QueuePair> {
        QueuePair::create(&self.device, QpConfig::xrc_target(self.id), None)
    }

    /// Makes a queue with room for `depth` receives, which complete into `cq`. The requests that
    /// name it, READs and WRITEs too, reach the regions of `domain`.
    pub fn create_srq(
        &self,
        domain: &Domain,
        cq: &CompletionQueue,
        depth: usize,
    ) -> Result<SharedReceiveQueue> {
        self.device
            .check_owns(&domain.device, "protection domain")?;
        self.device.check_owns(cq.device(), "completion queue")?;
        SharedReceiveQueue::create(domain, depth, Some((self.id, cq)))
    }
}
