//! Regions and windows by key: the only way from a packet or a work request to memory.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::memory::Memory;
use super::{Segment, VerbError};
use crate::rules::{Access, Key, Violation};
use crate::wire::{Qpn, Reth};

/// A protection domain. A queue pair reaches only the regions and windows of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DomainId(pub u32);

/// One key serves as both L_Key and R_Key.
#[derive(Clone, Debug)]
pub struct Region {
    pub domain: DomainId,
    /// The address of the memory's first byte.
    pub start: u64,
    pub len: u64,
    pub access: Access,
    pub memory: Arc<dyn Memory>,
    /// A SEND with invalidate ends the region, as it does a kernel's fast registration.
    pub invalidatable: bool,
}

/// The two types of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WindowKind {
    /// Serves the whole domain, and is unbound by binding it to no bytes.
    Type1,
    /// Serves the queue pair that bound it, and is unbound by invalidation.
    Type2,
}

/// Opens a window on a part of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window's key from now on. Its top 24 bits name the window.
    pub key: u32,
    pub region: u32,
    pub start: u64,
    pub len: u64,
    pub access: Access,
    /// The peer gives offsets into the window, not addresses.
    pub zero_based: bool,
}

#[derive(Debug)]
struct Window {
    domain: DomainId,
    kind: WindowKind,
    bound: Option<(Bind, Qpn)>,
}

/// On whose behalf memory is accessed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Accessor {
    pub domain: DomainId,
    pub qpn: Qpn,
}

/// What an R_Key leads to.
pub(super) struct Grant<'a> {
    pub key: Key,
    /// The memory, and what to subtract from an address to get an offset into it.
    memory: Option<(&'a dyn Memory, u64)>,
}

#[derive(Debug, Default)]
pub(super) struct Keys {
    regions: FxHashMap<u32, Region>,
    windows: FxHashMap<u32, Window>,
}

const fn window_index(key: u32) -> u32 {
    key >> 8
}

impl Keys {
    pub fn is_taken(&self, key: u32) -> bool {
        self.regions.contains_key(&key) || self.windows.contains_key(&window_index(key))
    }

    pub fn register(&mut self, key: u32, region: Region) -> Result<(), VerbError> {
        if self.is_taken(key) {
            return Err(VerbError::KeyTaken(key));
        }
        let writable = Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        if region.access.intersects(writable) && !region.access.contains(Access::LOCAL_WRITE) {
            return Err(VerbError::NeedsLocalWrite);
        }
        self.regions.insert(key, region);
        Ok(())
    }

    pub fn deregister(&mut self, key: u32) -> Result<Region, VerbError> {
        if self
            .windows
            .values()
            .any(|window| window.bound.is_some_and(|(bind, _)| bind.region == key))
        {
            return Err(VerbError::InUse("a window is bound to the region"));
        }
        self.regions.remove(&key).ok_or(VerbError::NoSuchKey(key))
    }

    pub fn restrict(&mut self, key: u32, to: Access) {
        if let Some(region) = self.regions.get_mut(&key) {
            region.access &= to;
        }
    }

    pub fn allocate_window(
        &mut self,
        key: u32,
        domain: DomainId,
        kind: WindowKind,
    ) -> Result<(), VerbError> {
        if (0..=0xff).any(|low| self.is_taken(key & !0xff | low)) {
            return Err(VerbError::KeyTaken(key));
        }
        self.windows.insert(
            window_index(key),
            Window {
                domain,
                kind,
                bound: None,
            },
        );
        Ok(())
    }

    pub fn free_window(&mut self, key: u32) -> Result<(), VerbError> {
        self.windows
            .remove(&window_index(key))
            .map(drop)
            .ok_or(VerbError::NoSuchKey(key))
    }

    /// A type 2 window must not pass to a later queue pair of the same number.
    pub fn unbind_windows_of(&mut self, qpn: Qpn) {
        for window in self
            .windows
            .values_mut()
            .filter(|window| window.kind == WindowKind::Type2)
        {
            window.bound.take_if(|(_, owner)| *owner == qpn);
        }
    }

    pub fn bind(&mut self, accessor: Accessor, bind: Bind) -> Result<(), Violation> {
        let require = |holds: bool, why| {
            if holds {
                Ok(())
            } else {
                Err(Violation::CannotBind { why })
            }
        };
        let window = self
            .windows
            .get_mut(&window_index(bind.key))
            .filter(|window| window.domain == accessor.domain);
        let window = window.ok_or(Violation::CannotBind {
            why: "no window of the QP's domain",
        })?;
        if window.kind == WindowKind::Type1 && bind.len == 0 {
            window.bound = None;
            return Ok(());
        }
        let region = self
            .regions
            .get(&bind.region)
            .filter(|region| region.domain == accessor.domain);
        let region = region.ok_or(Violation::CannotBind {
            why: "no region of the QP's domain",
        })?;
        let writes = bind
            .access
            .intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require(
            window.kind == WindowKind::Type1 || window.bound.is_none(),
            "a type 2 window that is still bound",
        )?;
        require(
            window.kind == WindowKind::Type2 || !bind.zero_based,
            "a zero-based type 1 window",
        )?;
        require(bind.len > 0, "a type 2 window of no bytes")?;
        require(
            region.access.contains(Access::BIND_WINDOW),
            "a region that does not allow binding",
        )?;
        require(
            !writes || region.access.contains(Access::LOCAL_WRITE),
            "a region without local write",
        )?;
        require(
            region.offset_of(bind.start, bind.len).is_some(),
            "a range outside the region",
        )?;
        window.bound = Some((bind, accessor.qpn));
        Ok(())
    }

    pub fn invalidate(&mut self, accessor: Accessor, key: u32) -> Result<(), Violation> {
        let is_own = matches!(self.grant(accessor, key).key, Key::Grants { .. });
        let window = self
            .windows
            .get_mut(&window_index(key))
            .filter(|window| window.kind == WindowKind::Type2);
        match window {
            Some(window) if is_own => window.bound = None,
            None if is_own
                && self
                    .regions
                    .get(&key)
                    .is_some_and(|region| region.invalidatable) =>
            {
                self.regions.remove(&key);
            }
            _ => return Err(Violation::CannotInvalidate { key }),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn grant(&self, accessor: Accessor, rkey: u32) -> Grant<'_> {
        let refused = |key| Grant { key, memory: None };
        let grants = |start, len, access| Key::Grants {
            start: Some(start),
            len: Some(len),
            access: Some(access),
        };
        if let Some(region) = self.regions.get(&rkey) {
            if region.domain != accessor.domain {
                return refused(Key::Foreign);
            }
            let memory = Some((&*region.memory, region.start));
            return Grant {
                key: grants(region.start, region.len, region.access),
                memory,
            };
        }
        let bound = self.windows.get(&window_index(rkey)).and_then(|window| {
            let (bind, owner) = window.bound.filter(|(bind, _)| bind.key == rkey)?;
            Some((window, bind, owner, self.regions.get(&bind.region)?))
        });
        let Some((window, bind, owner, region)) = bound else {
            return refused(Key::Unregistered);
        };
        if window.domain != accessor.domain
            || (window.kind == WindowKind::Type2 && owner != accessor.qpn)
        {
            return refused(Key::Foreign);
        }
        let start = if bind.zero_based { 0 } else { bind.start };
        let base = start.wrapping_sub(bind.start - region.start);
        Grant {
            key: grants(start, bind.len, bind.access),
            memory: Some((&*region.memory, base)),
        }
    }

    /// The memory and the offset of `target`. Asked again for each packet, since a key can be
    /// withdrawn in the middle of a message.
    #[inline(always)]
    pub fn remote(
        &self,
        accessor: Accessor,
        target: Reth,
        needed: Access,
    ) -> Result<(&dyn Memory, u64), Violation> {
        let Grant { key, memory } = self.grant(accessor, target.rkey);
        key.is_registered(target.rkey).into_result()?;
        key.allows(target.rkey, needed).into_result()?;
        key.covers(target.va, target.len).into_result()?;
        let (memory, base) = memory.ok_or(Violation::RkeyUnknown { rkey: target.rkey })?;
        Ok((memory, target.va.wrapping_sub(base)))
    }

    fn local(
        &self,
        domain: DomainId,
        segment: Segment,
        needed: Access,
    ) -> Result<(&dyn Memory, u64), Violation> {
        let Segment { address, len, lkey } = segment;
        let region = self
            .regions
            .get(&lkey)
            .filter(|region| region.domain == domain);
        let region = region.ok_or(Violation::LocalKeyUnknown { lkey })?;
        if !region.access.contains(needed) {
            return Err(Violation::LocalAccess {
                lkey,
                granted: region.access,
            });
        }
        let outside = Violation::LocalOutOfRange {
            address,
            len,
            start: region.start,
            region_len: region.len,
        };
        Ok((
            &*region.memory,
            region.offset_of(address, len.into()).ok_or(outside)?,
        ))
    }

    pub fn check_local(
        &self,
        domain: DomainId,
        segments: &[Segment],
        needed: Access,
    ) -> Result<(), Violation> {
        let mut used = segments.iter().filter(|segment| segment.len > 0);
        used.try_for_each(|segment| self.local(domain, *segment, needed).map(drop))
    }

    /// Copies out of a list of segments, from `offset` bytes into it.
    pub fn gather(
        &self,
        domain: DomainId,
        segments: &[Segment],
        offset: u32,
        out: &mut [u8],
    ) -> Result<(), Violation> {
        for (segment, skip, part) in overlaps(segments, offset, out.len()) {
            let (memory, start) = self.local(domain, segment, Access::empty())?;
            (memory.try_read(start + skip, &mut out[part])).map_err(as_local)?;
        }
        Ok(())
    }

    /// Copies into a list of segments, from `offset` bytes into it. As on rxe, only the bytes that
    /// are written must lie in the region: perftest posts receives that reach past its end.
    pub fn scatter(
        &self,
        domain: DomainId,
        segments: &[Segment],
        offset: u32,
        data: &[u8],
    ) -> Result<(), Violation> {
        for (segment, skip, part) in overlaps(segments, offset, data.len()) {
            let written = Segment {
                address: segment.address.wrapping_add(skip),
                len: part.len() as u32,
                ..segment
            };
            let (memory, start) = self.local(domain, written, Access::LOCAL_WRITE)?;
            memory.write(start, &data[part]).map_err(as_local)?;
        }
        Ok(())
    }
}

impl Region {
    /// How far into the region these bytes start, if it has them all.
    pub fn offset_of(&self, address: u64, len: u64) -> Option<u64> {
        let offset = address.checked_sub(self.start)?;
        (offset.checked_add(len)? <= self.len).then_some(offset)
    }
}

/// Memory does not know by which kind of key it was reached.
#[cold]
fn as_local(mut violation: Violation) -> Violation {
    if let Violation::MemoryLost { is_local, .. } = &mut violation {
        *is_local = true;
    }
    violation
}

/// The segments that `len` bytes at `offset` fall in: each with how far into it they start,
/// and which of the bytes are its.
fn overlaps(
    segments: &[Segment],
    offset: u32,
    len: usize,
) -> impl Iterator<Item = (Segment, u64, Range<usize>)> {
    let (mut skip, mut done) = (offset, 0);
    segments.iter().filter_map(move |segment| {
        let skipped = skip.min(segment.len);
        let count = ((segment.len - skipped) as usize).min(len - done);
        skip -= skipped;
        done += count;
        (count > 0).then_some((*segment, skipped.into(), done - count..done))
    })
}
