//! Protection domains, regions and windows.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::foreign::Foreign;
use softroce::verbs::{Access, WindowKind};
use softroce_proto::sync::Mutex;
use softroce_proto::transport::{DomainId, Region};

use super::Context;
use crate::abi::*;
use crate::failure::{Result, given, invalid, minus_one, object, refuse, status, unsupported};
use crate::object::{Ref, Users, slice};

#[repr(C)]
pub struct Pd {
    c: ibv_pd,
    pub context: Ref<Context>,
    pub id: DomainId,
    pub users: Users,
    /// Of a parent domain: its protection domain and its thread domain.
    _of_parts: [Option<Users>; 2],
}

impl Pd {
    pub fn create(context: Ref<Context>) -> Result<Ref<Pd>> {
        let handle = context.adapter()?.next_handle();
        let c = ibv_pd {
            context: Some(context),
            handle,
        };
        Ok(Ref::new(Pd {
            c,
            context,
            id: DomainId(handle),
            users: Users::default(),
            _of_parts: [None, None],
        }))
    }

    /// Another handle, which reaches the same regions.
    pub fn parent_domain(&self, of_parts: [Option<Users>; 2]) -> Ref<Pd> {
        Ref::new(Pd {
            c: ibv_pd { ..self.c },
            users: Users::default(),
            _of_parts: of_parts,
            ..*self
        })
    }
}

pub unsafe extern "C" fn ibv_alloc_pd(context: Ref<Context>) -> Option<Ref<Pd>> {
    crate::job::note(crate::job::Sign::Allocated);
    object("ibv_alloc_pd", || Pd::create(context))
}

pub unsafe extern "C" fn ibv_dealloc_pd(pd: Ref<Pd>) -> c_int {
    status("ibv_dealloc_pd", || {
        if pd.context.adapter().is_ok() {
            pd.users
                .check_none("QPs, regions, windows, SRQs or address handles")?;
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { pd.free() };
        }
        Ok(())
    })
}

#[repr(C)]
pub struct Mr {
    pub c: ibv_mr,
    pub context: Ref<Context>,
    terms: Mutex<(Terms, Users)>,
}

/// What the program has registered.
#[derive(Clone)]
struct Terms {
    pd: Ref<Pd>,
    memory: Arc<Foreign>,
    iova: u64,
    flags: u32,
}

fn memory_at(start: *mut c_void, len: usize, flags: u32) -> Result<Arc<Foreign>> {
    let is_written = flags & Access::LOCAL_WRITE.bits() != 0;
    let right = if is_written { "writable" } else { "readable" };
    // SAFETY: they are the program's bytes.
    let memory = unsafe {
        match flags & IBV_ACCESS_ON_DEMAND {
            0 => Foreign::pinned(start.cast(), len, is_written).or_else(|_| {
                let why = format!("the {len} bytes at {start:p} are not all mapped and {right}");
                refuse(libc::EFAULT, why)
            }),
            _ => Foreign::on_demand(start.cast(), len).or_else(|_| {
                invalid(format!(
                    "{len} bytes at {start:p} pass the end of the address space"
                ))
            }),
        }
    };
    memory.map(Arc::new)
}

impl Terms {
    fn region(&self) -> Result<Region> {
        let flags = self.flags;
        let options = IBV_ACCESS_OPTIONAL_RANGE
            | IBV_ACCESS_HUGETLB
            | IBV_ACCESS_ZERO_BASED
            | IBV_ACCESS_ON_DEMAND;
        let Some(access) = Access::from_bits(flags & !options) else {
            return invalid(format!("the access flags {flags:#x} hold an unknown one"));
        };
        Ok(Region {
            domain: self.pd.id,
            start: if flags & IBV_ACCESS_ZERO_BASED == 0 {
                self.iova
            } else {
                0
            },
            len: self.memory.len as u64,
            access,
            memory: self.memory.clone(),
            invalidatable: false,
        })
    }
}

impl Mr {
    pub fn register(
        pd: Ref<Pd>,
        start: *mut c_void,
        len: usize,
        iova: u64,
        flags: u32,
    ) -> Result<Ref<Mr>> {
        let (adapter, context) = (pd.context.adapter()?, pd.context);
        let terms = Terms {
            pd,
            memory: memory_at(start, len, flags)?,
            iova,
            flags,
        };
        let region = terms.region()?;
        let key = adapter.with(|driver| driver.register(None, region))?;
        terms.memory.key.store(key, Relaxed);
        let c = ibv_mr {
            context: Some(context),
            pd: Cell::new(Some(pd)),
            addr: Cell::new(start),
            length: Cell::new(len),
            handle: adapter.next_handle(),
            lkey: key,
            rkey: key,
        };
        let mr = Ref::new(Mr {
            c,
            context,
            terms: Mutex::new((terms, pd.users.clone())),
        });
        adapter.registry().regions.insert(key, mr);
        Ok(mr)
    }
}

pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Ref<Pd>,
    start: *mut c_void,
    len: usize,
    iova: u64,
    flags: u32,
) -> Option<Ref<Mr>> {
    object("ibv_reg_mr", || Mr::register(pd, start, len, iova, flags))
}

pub use ibv_reg_mr_iova2 as ibv_reg_mr_iova;

pub unsafe extern "C" fn ibv_reg_mr(
    pd: Ref<Pd>,
    start: *mut c_void,
    len: usize,
    flags: u32,
) -> Option<Ref<Mr>> {
    // SAFETY: its contract is the same as ours.
    unsafe { ibv_reg_mr_iova2(pd, start, len, start.addr() as u64, flags) }
}

/// Its -1 says that the old registration stands.
pub unsafe extern "C" fn ibv_rereg_mr(
    mr: Ref<Mr>,
    changes: u32,
    pd: Option<Ref<Pd>>,
    start: *mut c_void,
    len: usize,
    flags: u32,
) -> c_int {
    minus_one("ibv_rereg_mr", || {
        let adapter = mr.context.adapter()?;
        let known =
            IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
        if changes == 0 || changes & !known != 0 {
            return invalid(format!(
                "the flags {changes:#x} name no change, or an unknown one"
            ));
        }
        let mut terms = mr.terms.lock().0.clone();
        let (mut place, old_flags) = ((mr.c.addr.get(), mr.c.length.get()), terms.flags);
        let is_moved = changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0;
        if is_moved {
            (place, terms.iova) = ((start, len), start.addr() as u64);
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            terms.pd = given(pd, "pd")?;
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            terms.flags = flags;
        }
        // Otherwise the region keeps its pages, even those that the program has given up.
        let pinning = Access::LOCAL_WRITE.bits() | IBV_ACCESS_ON_DEMAND;
        if is_moved || (terms.flags ^ old_flags) & pinning != 0 {
            terms.memory = memory_at(place.0, place.1, terms.flags)?;
        }
        let (region, key) = (terms.region()?, mr.c.lkey);
        terms.memory.key.store(key, Relaxed);
        adapter.with(|driver| driver.reregister(key, region))?;
        mr.c.pd.set(Some(terms.pd));
        mr.c.addr.set(place.0);
        mr.c.length.set(place.1);
        let users = terms.pd.users.clone();
        *mr.terms.lock() = (terms, users);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_dereg_mr(mr: Ref<Mr>) -> c_int {
    status("ibv_dereg_mr", || {
        if let Ok(adapter) = mr.context.adapter() {
            adapter.with(|driver| driver.deregister(mr.c.lkey))?;
            adapter.registry().regions.remove(&mr.c.lkey);
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { mr.free() };
        }
        Ok(())
    })
}

/// Prefetching is always finished when the call returns.
pub unsafe extern "C" fn advise_mr(
    pd: Ref<Pd>,
    advice: u32,
    flags: u32,
    list: *const ibv_sge,
    count: u32,
) -> c_int {
    status("ibv_advise_mr", || {
        if advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
            return unsupported(format!("advice {advice} for a region"));
        }
        if flags & !IBV_ADVISE_MR_FLAG_FLUSH != 0 {
            return invalid(format!("the flags {flags:#x} hold an unknown one"));
        }
        // SAFETY: it has `count` elements.
        match unsafe { slice(list, count as usize) } {
            [] => invalid("sg_list is empty"),
            list => (list.iter()).try_for_each(|part| prefetch(pd, part, advice, flags)),
        }
    })
}

fn prefetch(pd: Ref<Pd>, part: &ibv_sge, advice: u32, flags: u32) -> Result<()> {
    let ibv_sge { addr, length, lkey } = *part;
    let registry = pd.context.adapter()?.registry();
    let terms = (registry.regions.get(&lkey)).map(|mr| mr.terms.lock().0.clone());
    drop(registry);
    let fail = |errno, why: &str| refuse(errno, format!("region {lkey:#010x} {why}"));
    let Some(terms) = terms else {
        return fail(libc::ENOENT, "does not exist");
    };
    let (region, writes) = (
        terms.region()?,
        advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
    );
    if terms.flags & IBV_ACCESS_ON_DEMAND == 0 {
        return fail(libc::EINVAL, "lacks IBV_ACCESS_ON_DEMAND");
    }
    if region.domain != pd.id {
        return fail(libc::EPERM, "is in another PD");
    }
    if writes && !region.access.contains(Access::LOCAL_WRITE) {
        return fail(libc::EPERM, "lacks IBV_ACCESS_LOCAL_WRITE");
    }
    let outcome = match region.offset_of(addr, length.into()) {
        None => Err("does not have"),
        Some(_) if advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Ok(()),
        Some(offset) => {
            (terms.memory.page_in(offset, length as usize, writes)).map_err(|_| "cannot page in")
        }
    };
    match outcome {
        // A NIC does the work later unless it is told to flush, and then has nobody to tell.
        Err(what) if flags != 0 => fail(
            libc::EFAULT,
            &format!("{what} the {length} bytes at {addr:#x}"),
        ),
        _ => Ok(()),
    }
}

#[repr(C)]
pub struct Mw {
    pub c: ibv_mw,
    context: Ref<Context>,
    /// The program may change the one in the C part.
    pub first_key: u32,
    _of_domain: Users,
}

pub unsafe extern "C" fn alloc_mw(pd: Ref<Pd>, kind: u32) -> Option<Ref<Mw>> {
    object("ibv_alloc_mw", || {
        let (adapter, context) = (pd.context.adapter()?, pd.context);
        let window_kind = match kind {
            IBV_MW_TYPE_1 => WindowKind::Type1,
            IBV_MW_TYPE_2 => WindowKind::Type2,
            _ => return invalid(format!("the type is {kind}, and must be 1 or 2")),
        };
        let key = adapter.with(|driver| driver.allocate_window(pd.id, window_kind))?;
        adapter.registry().windows.insert(key, context);
        let c = ibv_mw {
            context: Some(context),
            pd: Some(pd),
            rkey: Cell::new(key),
            handle: adapter.next_handle(),
            kind,
        };
        Ok(Ref::new(Mw {
            c,
            context,
            first_key: key,
            _of_domain: pd.users.clone(),
        }))
    })
}

pub unsafe extern "C" fn dealloc_mw(mw: Ref<Mw>) -> c_int {
    status("ibv_dealloc_mw", || {
        if let Ok(adapter) = mw.context.adapter() {
            adapter.with(|driver| driver.endpoint.engine.free_window(mw.first_key))?;
            adapter.registry().windows.remove(&mw.first_key);
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { mw.free() };
        }
        Ok(())
    })
}
