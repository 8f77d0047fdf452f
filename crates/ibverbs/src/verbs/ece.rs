//! Enhanced connection establishment. The device has no options to negotiate, and says so.

use std::ffi::c_int;

use softroce_proto::wire::cm::Ece;

use super::Qp;
use super::query::VENDOR;
use crate::abi::*;
use crate::failure::{Result, invalid, status};

impl ibv_ece {
    pub fn read(&self) -> Result<Ece> {
        match self.comp_mask {
            0 => Ok(Ece {
                vendor: self.vendor_id & 0xff_ffff,
                options: self.options,
            }),
            mask => invalid(format!("comp_mask is {mask:#x}, and must be 0")),
        }
    }
}

pub unsafe extern "C" fn ibv_query_ece(_: &Qp, out: &mut ibv_ece) -> c_int {
    (out.vendor_id, out.options, out.comp_mask) = (VENDOR, 0, 0);
    0
}

/// It leaves the options that were accepted: none, whoever the peer's vendor is.
pub unsafe extern "C" fn ibv_set_ece(_: &Qp, wanted: &mut ibv_ece) -> c_int {
    status("ibv_set_ece", || wanted.read().map(|_| wanted.options = 0))
}
