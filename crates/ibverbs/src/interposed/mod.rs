//! The calls of the C library that we take the place of, so that programs find the library and the device.
//!
//! `softroce run` preloads us into every process of a job. So each call first makes a quick test, which does not
//! allocate, and gives all that is not about us to the C library. Their contracts are the C library's.
//!
//! Many are cancellation points, through which a thread may unwind.

mod files;
mod folders;
mod loading;
mod paths;

use std::ffi::c_int;

use crate::job::{self, Sign};

pub use paths::with_real_files;

/// Defines a function under each of its names. In the body, `$real` is the C library's of that name.
macro_rules! interpose {
    ($([$($name:ident)+] $arguments:tt -> $result:ty = |$real:ident| $body:expr;)*) => {$($(
        $crate::interposed::interpose!(@ $name $arguments $result, $real $body);
    )+)*};
    (@ $name:ident ($($argument:ident: $type:ty),*) $result:ty, $real:ident $body:expr) => {
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: that is the function's type, and its contract is the caller's.
            unsafe {
                let $real = $crate::mappings::next!($name: unsafe extern "C-unwind" fn($($type),*) -> $result);
                $body
            }
        }
    };
}
use interpose;

fn note_if_tcp(socket: c_int) {
    let (mut protocol, mut len) = (0, size_of::<c_int>() as u32);
    let place = (&raw mut protocol).cast();
    // SAFETY: it has room for the answer.
    let mut ask = || unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PROTOCOL, place, &mut len)
    };
    if !job::is_noted(Sign::UsedTcp) && ask() == 0 && protocol == libc::IPPROTO_TCP {
        job::note(Sign::UsedTcp);
    }
}

interpose! {
    [connect] (socket: c_int, address: *const libc::sockaddr, len: u32) -> c_int = |real| {
        note_if_tcp(socket);
        real(socket, address, len)
    };
    [listen] (socket: c_int, backlog: c_int) -> c_int = |real| {
        note_if_tcp(socket);
        real(socket, backlog)
    };
}
