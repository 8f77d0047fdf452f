//! XRC domains. The processes that open one by the same file share it.

mod messages;
mod targets;

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use softroce_io::link::{Mesh, Tag};
use softroce_proto::sync::Mutex;
use softroce_proto::transport::XrcDomainId;
use softroce_proto::wire::Qpn;

pub use targets::{call_owner, close, close_all_of, create_target, is_foreign, open_qp};

use super::Context;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Failure, Result, invalid, object, refuse, status};
use crate::object::{Ref, Users};

/// What a process keeps for XRC.
#[derive(Default)]
pub struct Registry {
    /// From the first domain that is opened by a file.
    mesh: Option<&'static Mesh>,
    /// It has a lock of its own, since opening a domain may wait for another process.
    files: Arc<Mutex<FxHashMap<XrcDomainId, Weak<OpenFile>>>>,
    targets: FxHashMap<Qpn, targets::Holders>,
    calls: messages::Calls,
}

/// This process's hold on a shared domain.
struct OpenFile {
    _tag: Tag,
    /// No other file gets its inode's number meanwhile.
    _inode: OwnedFd,
}

#[repr(C)]
pub struct Xrcd {
    c: ibv_xrcd,
    pub context: Ref<Context>,
    pub id: XrcDomainId,
    pub users: Users,
    _file: Option<Arc<OpenFile>>,
}

/// With the errors of Linux.
fn check_flags(flags: c_int, exists: bool) -> Result<()> {
    match exists {
        true if flags & libc::O_EXCL != 0 => {
            invalid("the file has an XRC domain already, and oflags has O_EXCL")
        }
        false if flags & libc::O_CREAT == 0 => refuse(
            libc::EAGAIN,
            "the file has no XRC domain, and oflags lacks O_CREAT",
        ),
        _ => Ok(()),
    }
    .map_err(Failure::held)
}

fn open_file(
    adapter: &'static Adapter,
    fd: c_int,
    flags: c_int,
) -> Result<(XrcDomainId, Arc<OpenFile>)> {
    if fd < 0 {
        return refuse(
            libc::EBADF,
            format!("fd is {fd}, and must be a file's or -1"),
        );
    }
    // SAFETY: it is only duplicated, which fails if it is not open.
    let inode = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?;
    let (stat, mut hasher) = (
        rustix::fs::fstat(&inode).map_err(std::io::Error::from)?,
        DefaultHasher::new(),
    );
    (stat.st_dev, stat.st_ino).hash(&mut hasher);
    let (number, mesh) = (hasher.finish(), messages::mesh(adapter)?);
    let (id, files) = (
        XrcDomainId::shared(number),
        Arc::clone(&adapter.registry().xrc.files),
    );
    let mut files = files.lock();
    files.retain(|_, file| file.strong_count() > 0);
    if let Some(file) = files.get(&id).and_then(Weak::upgrade) {
        return check_flags(flags, true).map(|()| (id, file));
    }
    let file = Arc::new(OpenFile {
        _tag: mesh.tag(number, |exists| check_flags(flags, exists))?,
        _inode: inode,
    });
    files.insert(id, Arc::downgrade(&file));
    Ok((id, file))
}

impl Xrcd {
    /// With `fd` -1, nothing else can open it.
    pub fn open(context: Ref<Context>, fd: c_int, flags: c_int) -> Result<Ref<Xrcd>> {
        let adapter = context.adapter()?;
        let (id, file) = match fd {
            -1 => (XrcDomainId::private(adapter.next_handle().into()), None),
            _ => open_file(adapter, fd, flags).map(|(id, file)| (id, Some(file)))?,
        };
        Ok(Ref::new(Xrcd {
            c: ibv_xrcd {
                context: Some(context),
            },
            context,
            id,
            users: Users::default(),
            _file: file,
        }))
    }
}

pub unsafe extern "C" fn open_xrcd(
    context: Ref<Context>,
    wanted: &ibv_xrcd_init_attr,
) -> Option<Ref<Xrcd>> {
    object("ibv_open_xrcd", || {
        if wanted.comp_mask != IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS {
            return invalid("comp_mask must be IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS");
        }
        Xrcd::open(context, wanted.fd, wanted.oflags)
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: Ref<Xrcd>) -> c_int {
    status("ibv_close_xrcd", || {
        if let Ok(adapter) = xrcd.context.adapter() {
            xrcd.users.check_none("QPs or SRQs")?;
            let files = Arc::clone(&adapter.registry().xrc.files);
            // So that no thread opens the file while its tag is half gone.
            let _files = files.lock();
            // SAFETY: nothing of ours refers to it now, and the program may not use it again.
            unsafe { xrcd.free() };
        }
        Ok(())
    })
}
