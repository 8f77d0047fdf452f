//! The buffer and registration calls of rdma-core 59 and later.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use super::{Mr, Pd};
use crate::failure::{Result, given, invalid, object, unsupported, void};
use crate::object::{Ref, Users};

const MASK_IOVA: u64 = 1;
const MASK_ADDR: u64 = 1 << 1;
const MASK_FD: u64 = 1 << 2;
const MASK_FD_OFFSET: u64 = 1 << 3;
const MASK_DMAH: u64 = 1 << 4;
const MASK_BUF: u64 = 1 << 5;

/// `struct ibv_mr_init_attr`. A field may be read only if `comp_mask` names it: older programs
/// have a shorter structure.
#[repr(C)]
pub struct MrInitAttr {
    length: usize,
    access: c_int,
    comp_mask: u64,
    iova: u64,
    addr: *mut c_void,
    _fd: c_int,
    _fd_offset: u64,
    _dmah: *mut c_void,
    buf: Option<Ref<Buffer>>,
}

/// A mapping of its own, so that a region which outlives it is noticed.
pub struct Buffer {
    pd: Ref<Pd>,
    start: *mut c_void,
    len: usize,
    _of_domain: Users,
}

impl Buffer {
    fn check_holds(&self, pd: Ref<Pd>, start: *mut c_void, len: usize) -> Result<()> {
        let offset = start.addr().checked_sub(self.start.addr());
        let end = offset.and_then(|offset| offset.checked_add(len));
        match end.filter(|end| *end <= self.len) {
            _ if pd != self.pd => invalid("the buffer was allocated in another PD"),
            Some(_) => Ok(()),
            None => invalid(format!(
                "the {len} bytes at {start:p} are not within the buffer's {} bytes at {:p}",
                self.len, self.start
            )),
        }
    }
}

pub unsafe extern "C" fn ibv_alloc_buf(
    pd: Ref<Pd>,
    len: usize,
    out: Option<&mut MaybeUninit<Ref<Buffer>>>,
) -> Option<NonNull<c_void>> {
    object("ibv_alloc_buf", || {
        let out = given(out, "buf")?;
        if len == 0 {
            return invalid("the size is 0");
        }
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: the kernel picks the address. Registration caches watch the C library's call.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error().into());
        }
        out.write(Ref::new(Buffer {
            pd,
            start,
            len,
            _of_domain: pd.users.clone(),
        }));
        given(NonNull::new(start), "the mapping")
    })
}

pub unsafe extern "C" fn ibv_free_buf(buffer: Ref<Buffer>) {
    // SAFETY: the program may use neither the bytes nor the handle again.
    void("ibv_free_buf", || unsafe {
        libc::munmap(buffer.start, buffer.len);
        buffer.free();
    });
}

pub unsafe extern "C" fn ibv_reg_buf_mr(
    pd: Ref<Pd>,
    buffer: Option<Ref<Buffer>>,
    start: *mut c_void,
    len: usize,
    flags: u32,
) -> Option<Ref<Mr>> {
    object("ibv_reg_buf_mr", || {
        given(buffer, "buf")?.check_holds(pd, start, len)?;
        Mr::register(pd, start, len, start.addr() as u64, flags)
    })
}

pub unsafe extern "C" fn ibv_reg_mr_ex(pd: Ref<Pd>, asked: *const MrInitAttr) -> Option<Ref<Mr>> {
    // SAFETY: the structure has its first fields, and those that its mask names.
    object("ibv_reg_mr_ex", || unsafe {
        let (mask, len) = ((*asked).comp_mask, (*asked).length);
        let has = |bits: u64| mask & bits != 0;
        if mask >= MASK_BUF << 1 {
            return unsupported(format!("comp_mask {mask:#x} for a region"));
        }
        if has(MASK_ADDR) == has(MASK_FD | MASK_FD_OFFSET) {
            return invalid("comp_mask must name either addr, or fd with fd_offset");
        }
        if has(MASK_FD | MASK_FD_OFFSET | MASK_DMAH) {
            return unsupported("DMA-BUF regions or DMA handles");
        }
        let start = (*asked).addr;
        if has(MASK_BUF) {
            given((*asked).buf, "buf")?.check_holds(pd, start, len)?;
        }
        let iova = match has(MASK_IOVA) {
            true => (*asked).iova,
            false => start.addr() as u64,
        };
        Mr::register(pd, start, len, iova, (*asked).access as u32)
    })
}
