//! The calls of a cable.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::time::Duration;

use softroce::sim::{Cable, parse_start};

use crate::{Handle, call, new_handle};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_listen(
    path: *const c_char,
    starts_at: *const c_char,
) -> *mut Handle {
    let open =
        |path: &str, start: &str| Ok(Cable::listen(Path::new(path), parse_start(start)?)?.into());
    // SAFETY: both are C strings.
    unsafe { new_handle((path, starts_at), open) }
}

/// -1 unless the handle is a cable's.
unsafe fn on_cable(handle: *mut Handle, body: impl FnOnce(&mut Cable) -> c_int) -> c_int {
    // SAFETY: the caller gives an open handle or null.
    unsafe { call(handle, |session| session.end.cable().map(body)) }.unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_wait_for_command(handle: *mut Handle, seconds: c_int) -> c_int {
    let timeout = Duration::from_secs(seconds.max(0) as u64);
    // SAFETY: the handle is open or null.
    unsafe { on_cable(handle, |cable| cable.wait_for_command(timeout).into()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_attached(handle: *mut Handle) -> c_int {
    // SAFETY: the handle is open or null.
    unsafe { on_cable(handle, |cable| cable.attached() as c_int) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_detached(handle: *mut Handle) -> c_int {
    // SAFETY: the handle is open or null.
    unsafe { on_cable(handle, |cable| cable.detached() as c_int) }
}
