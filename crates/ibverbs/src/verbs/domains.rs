//! Thread domains and parent domains.
//!
//! A thread domain allows a provider to drop its locks, and a parent domain's allocators are for
//! the buffers that it shares with the hardware. We keep our lock, and have no such buffers.

use std::ffi::c_int;

use super::{Context, Pd};
use crate::abi::*;
use crate::failure::{given, invalid, object, status};
use crate::object::{Ref, Users};

#[repr(C)]
pub struct Td {
    c: ibv_td,
    users: Users,
}

pub unsafe extern "C" fn alloc_td(context: Ref<Context>, comp_mask: &u32) -> Option<Ref<Td>> {
    object("ibv_alloc_td", || match comp_mask {
        0 => Ok(Ref::new(Td {
            c: ibv_td {
                context: Some(context),
            },
            users: Users::default(),
        })),
        _ => invalid(format!("comp_mask is {comp_mask:#x}, and must be 0")),
    })
}

pub unsafe extern "C" fn dealloc_td(td: Ref<Td>) -> c_int {
    status("ibv_dealloc_td", || {
        td.users.check_none("parent domains")?;
        // SAFETY: nothing of ours refers to it now, and the program may not use it again.
        unsafe { td.free() };
        Ok(())
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: Ref<Context>,
    wanted: &ibv_parent_domain_init_attr,
) -> Option<Ref<Pd>> {
    object("ibv_alloc_parent_domain", || {
        let known = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT;
        let pd = given(wanted.pd, "pd")?;
        if wanted.comp_mask & !known != 0 {
            return invalid(format!(
                "comp_mask {:#x} holds an unknown flag",
                wanted.comp_mask
            ));
        } else if pd.context != context {
            return invalid("the PD belongs to another context");
        }
        let parts = [Some(pd.users.clone()), wanted.td.map(|td| td.users.clone())];
        Ok(pd.parent_domain(parts))
    })
}
