//! The device list and contexts.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use softroce::launch::Launch;
use softroce_io::link::{Interface, LinkState};

use super::events::AsyncEvent;
use super::{cq, domains, memory, post, qp, query, srq, xrc};
use crate::abi::*;
use crate::adapter::{Adapter, launch};
use crate::failure::{Result, call, minus_one, object, quietly, refuse};
use crate::object::{Ref, text};
use crate::queue::Queue;
use crate::{job, sysfs};

const NAME: &str = "softroce0";

/// A vendor's library looks behind a device to see whether it is one of its own.
#[repr(C)]
struct PaddedDevice(ibv_device, [usize; 32]);

static DEVICE: LazyLock<PaddedDevice> = LazyLock::new(|| {
    let device = ibv_device {
        node_type: IBV_NODE_CA as i32,
        name: text(NAME),
        dev_name: text("uverbs0"),
        dev_path: text(sysfs::VERBS_DEVICE),
        ibdev_path: text(sysfs::DEVICE),
        ..Default::default()
    };
    PaddedDevice(device, [0; 32])
});

#[repr(C)]
pub struct Context {
    pub c: ibv_context,
    pub adapter: &'static Adapter,
    pub events: Queue<AsyncEvent>,
    /// Programs duplicate `cmd_fd`, and learn only from the import that they cannot share it.
    _commands: File,
}

/// The headers find the newer operations before the context.
#[repr(C)]
struct Extended(verbs_context, Context);

const CONTEXT_OFFSET: isize = offset_of!(Extended, 1) as isize;

impl Context {
    pub fn open(adapter: &'static Adapter) -> Result<Ref<Context>> {
        let (events, commands) = (Queue::new()?, File::open("/dev/null")?);
        let newer = slots!(verbs_context {
            query_port: query::query_port_ex,
            advise_mr: memory::advise_mr,
            query_device_ex: query::query_device_ex,
            create_cq_ex: cq::create_cq_ex,
            create_qp_ex: qp::create_qp_ex,
            create_srq_ex: srq::create_srq_ex,
            get_srq_num: srq::get_srq_num,
            open_xrcd: xrc::open_xrcd,
            close_xrcd: xrc::close_xrcd,
            open_qp: xrc::open_qp,
            query_rt_values: cq::query_rt_values,
            alloc_td: domains::alloc_td,
            dealloc_td: domains::dealloc_td,
            alloc_parent_domain: domains::alloc_parent_domain,
        });
        let c = ibv_context {
            device: &DEVICE.0,
            ops: slots!(ibv_context_ops {
                _compat_query_device: query::ibv_query_device,
                _compat_query_port: query::ibv_query_port,
                alloc_mw: memory::alloc_mw,
                bind_mw: post::bind_mw,
                dealloc_mw: memory::dealloc_mw,
                poll_cq: cq::poll_cq,
                req_notify_cq: cq::req_notify_cq,
                post_srq_recv: post::post_srq_recv,
                post_send: post::post_send,
                post_recv: post::post_recv,
            }),
            cmd_fd: commands.as_raw_fd(),
            async_fd: events.fd(),
            num_comp_vectors: 1,
            abi_compat: usize::MAX,
            ..Default::default()
        };
        let sz = size_of::<verbs_context>() + size_of::<ibv_context>();
        let whole = Ref::new(Extended(
            verbs_context { sz, ..newer },
            Context {
                c,
                adapter,
                events,
                _commands: commands,
            },
        ));
        // SAFETY: that is its field.
        let context = unsafe { whole.moved(CONTEXT_OFFSET) };
        adapter.registry().contexts.push(context);
        Ok(context)
    }

    pub fn adapter(&self) -> Result<&'static Adapter> {
        self.adapter.check_own()
    }
}

/// `None` for the device that reaches only this host.
pub fn interface(name: Option<&str>) -> Result<Option<Interface>> {
    (name.map(Interface::find).transpose()).or_else(|problem| refuse(libc::ENODEV, problem))
}

pub fn is_up(launch: &Launch) -> bool {
    let interface = interface(launch.interface.as_deref());
    interface.is_ok_and(|found| found.is_none_or(|found| found.state == LinkState::Up))
}

/// In network order: the EUI-64 of the MAC, as on other RoCE devices.
pub fn guid(interface: Option<&Interface>) -> u64 {
    let [a, b, c, d, e, f] = interface.map_or([0; 6], |interface| interface.mac.0);
    u64::from_ne_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

type List = [Option<&'static ibv_device>; 2];

pub unsafe extern "C" fn ibv_get_device_list(count: Option<&mut c_int>) -> Option<Box<List>> {
    let list = object("ibv_get_device_list", || {
        job::note(job::Sign::Listed);
        interface(launch()?.interface.as_deref())?;
        Ok(Box::new([Some(&DEVICE.0), None]))
    });
    count
        .into_iter()
        .for_each(|count| *count = list.is_some().into());
    list
}

pub unsafe extern "C" fn ibv_free_device_list(_list: Option<Box<List>>) {}

pub unsafe extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const u8 {
    device.name.as_ptr()
}

pub unsafe extern "C" fn ibv_get_device_guid(_: &ibv_device) -> u64 {
    call("ibv_get_device_guid", || {
        Ok(guid(interface(launch()?.interface.as_deref())?.as_ref()))
    })
    .unwrap_or(0)
}

/// In units of 100 Mb/s: what `ibv_query_port` gives as a width and a speed.
pub unsafe extern "C" fn ibv_query_port_speed(_: &Context, port: u32, speed: &mut u64) -> c_int {
    crate::failure::status("ibv_query_port_speed", || {
        query::check_port(port).map(|()| *speed = 100)
    })
}

/// The kernel has no index for it.
pub unsafe extern "C" fn ibv_get_device_index(_: &ibv_device) -> c_int {
    -1
}

pub unsafe extern "C" fn ibv_open_device(_: &ibv_device) -> Option<Ref<Context>> {
    object("ibv_open_device", || Context::open(Adapter::get()?))
}

/// What the program has left behind stops using its memory, and is not freed.
pub unsafe extern "C" fn ibv_close_device(context: Ref<Context>) -> c_int {
    minus_one("ibv_close_device", || {
        let Ok(adapter) = context.adapter() else {
            return Ok(());
        };
        adapter.with(|driver| xrc::close_all_of(context, driver));
        let mut registry = adapter.registry();
        registry.contexts.retain(|other| *other != context);
        registry.cqs.retain(|_, cq| cq.context != context);
        registry.srqs.retain(|_, srq| srq.context != context);
        let qps = Vec::from_iter(registry.qps.extract_if(|_, qp| qp.context == context));
        let windows = Vec::from_iter(registry.windows.extract_if(|_, owner| *owner == context));
        let regions = Vec::from_iter(registry.regions.extract_if(|_, mr| mr.context == context));
        drop(registry);
        adapter.with(|driver| {
            qps.into_iter().for_each(|(qpn, _)| driver.destroy_qp(qpn));
            windows
                .into_iter()
                .try_for_each(|(key, _)| driver.endpoint.engine.free_window(key))?;
            regions
                .into_iter()
                .try_for_each(|(key, _)| driver.endpoint.engine.deregister(key).map(drop))
        })?;
        // SAFETY: `open` put it there, and the program may not use it again.
        unsafe { context.moved::<Extended>(-CONTEXT_OFFSET).free() };
        Ok(())
    })
}

/// Regions are reached by their addresses, so a fork cannot take their pages away.
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

pub use {ibv_fork_init as ibv_dofork_range, ibv_fork_init as ibv_dontfork_range};

pub extern "C" fn ibv_is_fork_initialized() -> u32 {
    IBV_FORK_UNNEEDED
}

pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

pub unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    out: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: both are strings.
    let [folder, file] =
        [folder, file].map(|part| OsStr::from_bytes(unsafe { CStr::from_ptr(part) }.to_bytes()));
    let read = || {
        let bytes = std::fs::read(Path::new(folder).join(file));
        let mut bytes =
            bytes.or_else(|error| quietly(error.raw_os_error().unwrap_or(libc::EIO)))?;
        bytes.pop_if(|last| *last == b'\n');
        bytes.push(0);
        if bytes.len() > size {
            return quietly(libc::EOVERFLOW);
        }
        // SAFETY: it has room for `size` bytes.
        unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(bytes.len() as c_int - 1)
    };
    call("ibv_read_sysfs_file", read).unwrap_or(-1)
}
