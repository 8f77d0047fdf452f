//! A target's regions.

use std::sync::Arc;

use super::striped::Striped;
use super::{News, Origin, RegionPlan, Shard, Target};
use crate::rules::Access;
use crate::transport::memory::{Allowance, Dense, Memory, Sparse};
use crate::transport::{DomainId, Region, VerbError};

/// A region with its memory.
#[derive(Clone, Debug)]
pub struct ServedRegion {
    pub plan: RegionPlan,
    pub memory: Arc<dyn Memory>,
    written: Written,
}

/// What knows which parts of a region may hold something other than zeros.
#[derive(Clone, Debug)]
enum Written {
    All,
    Sparse(Arc<Sparse>),
    Striped(Arc<Striped>),
}

impl Target {
    pub(super) fn register(&mut self, plan: RegionPlan) -> Result<(), VerbError> {
        let spec = &plan.spec;
        let is_one_block = plan.origin == Origin::Declared && spec.len <= self.largest_block;
        let (memory, written): (Arc<dyn Memory>, _) = match (self.shard, is_one_block) {
            (Shard::ALL, true) => (
                Arc::new(Dense::from(vec![0; spec.len as usize])),
                Written::All,
            ),
            (Shard::ALL, false) => {
                let sparse = Arc::new(Sparse::new(&self.allowance));
                (sparse.clone(), Written::Sparse(sparse))
            }
            (_, true) => (
                Arc::new(Striped::new(spec.va, &Allowance::new(u64::MAX))),
                Written::All,
            ),
            (_, false) => {
                let striped = Arc::new(Striped::new(spec.va, &self.allowance));
                (striped.clone(), Written::Striped(striped))
            }
        };
        self.share_region(ServedRegion {
            plan,
            memory,
            written,
        })
    }

    /// Serves memory that another target may serve too.
    pub fn share_region(&mut self, served: ServedRegion) -> Result<(), VerbError> {
        let (plan, spec) = (&served.plan, &served.plan.spec);
        let region = Region {
            domain: DomainId(plan.domain),
            start: spec.va,
            len: spec.len,
            access: spec.access | Access::LOCAL_WRITE,
            memory: served.memory.clone(),
            invalidatable: plan.origin == Origin::Adopted,
        };
        self.endpoint.engine.register(spec.rkey, region)?;
        self.regions.insert(spec.rkey, served);
        Ok(())
    }

    pub(super) fn close_region(&mut self, rkey: u32) {
        if let Some(region) = self.regions.remove(&rkey) {
            // The peer may have invalidated it already.
            self.endpoint.engine.deregister(rkey).ok();
            self.news.push_back(News::RegionClosed(region));
        }
    }

    pub fn region(&self, rkey: u32) -> Option<&ServedRegion> {
        self.regions.get(&rkey)
    }

    pub fn regions(&self) -> impl Iterator<Item = &ServedRegion> {
        self.regions.values()
    }
}

impl ServedRegion {
    /// `None` unless all of these bytes are in it.
    pub fn offset_of(&self, va: u64, len: u64) -> Option<u64> {
        let offset = va.checked_sub(self.plan.spec.va)?;
        (offset.checked_add(len)? <= self.plan.spec.len).then_some(offset)
    }

    /// The offset and length of each part that may hold something other than zeros.
    pub fn extents(&self) -> Vec<(u64, u64)> {
        let len = self.plan.spec.len;
        let extents = match &self.written {
            Written::All => vec![(0, len)],
            Written::Sparse(sparse) => sparse.extents(),
            Written::Striped(striped) => striped.extents(),
        };
        extents
            .into_iter()
            .map(|(offset, extent)| (offset, extent.min(len - offset)))
            .collect()
    }
}
