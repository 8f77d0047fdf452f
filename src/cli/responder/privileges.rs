//! Gives up the rights that were needed only to open the link and the files.

use std::io;

use rustix::io::Errno;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

const NOBODY: u32 = 65_534;

/// Call it before any thread is started, since it changes only this one. If it `writes_later`, it
/// keeps its user and that user's access to files.
pub fn drop_all(writes_later: bool) -> io::Result<()> {
    thread::set_no_new_privs(true)?;
    if geteuid().is_root() && !writes_later {
        let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        let become_nobody = || {
            thread::set_thread_groups(&[])?;
            thread::set_thread_res_gid(group, group, group)?;
            thread::set_thread_res_uid(user, user, user)
        };
        match become_nobody() {
            // A container or a user namespace may have no other user.
            Ok(()) | Err(Errno::PERM | Errno::INVAL) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let wanted = if writes_later {
        CapabilitySet::DAC_OVERRIDE
    } else {
        CapabilitySet::empty()
    };
    let kept = thread::capabilities(None)?.effective & wanted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}
