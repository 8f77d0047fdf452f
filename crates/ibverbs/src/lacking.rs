//! How the calls in `symbols/lacking.txt` fail. Each returns a whole register, which suits every C type.

use crate::failure::{status, unsupported};

pub fn errno(name: &str, lacked: &str) -> isize {
    status(name, || unsupported(lacked)) as isize
}

pub fn null(name: &str, lacked: &str) -> isize {
    errno(name, lacked);
    0
}

pub fn minus_one(name: &str, lacked: &str) -> isize {
    errno(name, lacked);
    -1
}

/// For a vendor's library that announces itself, and for undoing what cannot have been done.
pub extern "C" fn ignore() {}
