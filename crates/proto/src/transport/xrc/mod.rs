//! XRC: domains, and the shared receive queues that requests name by number.

mod loans;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use loans::Loans;
pub use loans::Relay;

use super::responder::Scope;
use super::{CqId, DomainId, Engine, SrqId, VerbError};
use crate::wire::{Qpn, SrqNumber};

/// An XRC domain. A target queue pair reaches only the shared receive queues of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct XrcDomainId(u64);

impl XrcDomainId {
    const SHARED: u64 = 1 << 63;

    /// One that only this engine has.
    pub const fn private(number: u64) -> XrcDomainId {
        XrcDomainId(number & !Self::SHARED)
    }

    /// One that the other processes of the device know by the same number. See [`Relay`].
    pub const fn shared(number: u64) -> XrcDomainId {
        XrcDomainId(number | Self::SHARED)
    }

    /// Whether other processes may have it too.
    pub const fn is_shared(self) -> bool {
        self.0 & Self::SHARED != 0
    }
}

#[derive(Debug)]
pub(super) struct XrcSrq {
    pub domain: XrcDomainId,
    pub scope: Scope,
}

/// What a group keeps for XRC.
#[derive(Debug, Default)]
pub(super) struct Xrc {
    pub srqs: FxHashMap<SrqNumber, XrcSrq>,
    loans: Loans,
}

impl Engine {
    /// Makes a shared receive queue that the targets of `xrc_domain` reach by `number`. Its
    /// receives complete into `cq`, and requests that name it use the regions of `domain`.
    pub fn create_xrc_srq(
        &mut self,
        (xrc_domain, number): (XrcDomainId, SrqNumber),
        domain: DomainId,
        cq: CqId,
        depth: usize,
    ) -> Result<SrqId, VerbError> {
        if self.has_srq_number(number) {
            return Err(VerbError::SrqNumberTaken(number));
        }
        self.cq_mut(cq)?.users += 1;
        let id = self.create_srq(domain, depth);
        self.srq_mut(id)?.number = Some(number);
        let entry = XrcSrq {
            domain: xrc_domain,
            scope: Scope {
                domain,
                srq: Some(id),
                cq: Some(cq),
            },
        };
        self.group.xrc.srqs.insert(number, entry);
        Ok(id)
    }

    pub fn has_srq_number(&self, number: SrqNumber) -> bool {
        self.group.xrc.srqs.contains_key(&number)
    }

    /// `None` unless it is an XRC target.
    pub fn xrc_domain_of(&self, qpn: Qpn) -> Option<XrcDomainId> {
        self.qps.get(&qpn)?.core.config.xrc_domain()
    }

    /// As on mlx5, the completions that still hold its slots go with it.
    pub(super) fn forget_xrc_srq(&mut self, number: SrqNumber) {
        if let Some(XrcSrq { scope, .. }) = self.group.xrc.srqs.remove(&number)
            && let Some(cq) = scope.cq.and_then(|cq| self.group.cqs.get_mut(&cq))
        {
            cq.users -= 1;
            cq.queue.remove(|completion| completion.srq == scope.srq);
        }
    }
}
