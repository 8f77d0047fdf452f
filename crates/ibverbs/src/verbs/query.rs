//! What the device and its port are like.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use softroce::verbs::Mtu;
use softroce_proto::wire::MAX_MESSAGE;

use super::address::gid_of;
use super::device::{guid, interface, is_up};
use super::{Context, Gids, limits};
use crate::abi::*;
use crate::failure::{Result, at_most, call, invalid, minus_one, quietly, status};
use crate::object::text;

/// No vendor has this OUI. Programs take 0 for a broken device.
pub const VENDOR: u32 = 0x00ff_ffff;
const PKEY: u16 = 0xffff;
/// The private call numbers the types as sysfs does.
const SYSFS_ROCE_V2: u32 = 1;

/// On-demand paging works for each operation that a transport has. In `struct ibv_device_attr_ex`.
const ODP_CAPS: [(usize, u32); 5] = {
    let datagram = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let unreliable = datagram | IBV_ODP_SUPPORT_WRITE;
    let reliable = unreliable | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC;
    [
        (ODP_CAPS_OFFSET, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT),
        (ODP_CAPS_OFFSET + 8, reliable),
        (ODP_CAPS_OFFSET + 12, unreliable),
        (ODP_CAPS_OFFSET + 16, datagram),
        (XRC_ODP_CAPS_OFFSET, reliable & !IBV_ODP_SUPPORT_RECV),
    ]
};

pub fn check_port(port: u32) -> Result<()> {
    match port {
        1 => Ok(()),
        _ => invalid(format!("there is only port 1, not port {port}")),
    }
}

fn device_attributes(context: &Context) -> Result<ibv_device_attr> {
    let guid = guid(interface(context.adapter()?.launch.interface.as_deref())?.as_ref());
    let read_depth = u32::from(limits::READ_DEPTH);
    Ok(ibv_device_attr {
        fw_ver: text(env!("CARGO_PKG_VERSION")),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: 0xffff_f000,
        vendor_id: VENDOR,
        max_qp: limits::QPS,
        max_qp_wr: limits::WORK_REQUESTS,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_XRC
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: limits::SEGMENTS,
        max_sge_rd: limits::SEGMENTS,
        max_cq: limits::OBJECTS,
        max_cqe: limits::COMPLETIONS,
        max_mr: limits::OBJECTS,
        max_pd: limits::OBJECTS,
        max_qp_rd_atom: read_depth,
        max_res_rd_atom: read_depth * limits::QPS,
        max_qp_init_rd_atom: read_depth,
        atomic_cap: IBV_ATOMIC_HCA,
        max_mw: limits::OBJECTS,
        max_mcast_grp: 512,
        max_mcast_qp_attach: limits::QPS,
        max_total_mcast_qp_attach: limits::OBJECTS,
        max_ah: limits::OBJECTS,
        max_srq: limits::OBJECTS,
        max_srq_wr: limits::WORK_REQUESTS,
        max_srq_sge: limits::SEGMENTS,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    })
}

pub unsafe extern "C" fn ibv_query_device(
    context: &Context,
    out: &mut MaybeUninit<ibv_device_attr>,
) -> c_int {
    status("ibv_query_device", || {
        out.write(device_attributes(context)?);
        Ok(())
    })
}

pub unsafe extern "C" fn query_device_ex(
    context: &Context,
    input: Option<&u32>,
    out: *mut u8,
    size: usize,
) -> c_int {
    status("ibv_query_device_ex", || {
        if input.is_some_and(|mask| *mask != 0) || size < size_of::<ibv_device_attr>() {
            return invalid("input.comp_mask must be 0");
        }
        let attributes = device_attributes(context)?;
        // SAFETY: it has `size` bytes, which are fewer in a program built with older headers.
        unsafe {
            out.write_bytes(0, size);
            if size >= PHYS_PORT_CNT_EX_OFFSET + size_of::<u32>() {
                out.add(DEVICE_CAP_FLAGS_EX_OFFSET)
                    .cast::<u64>()
                    .write(attributes.device_cap_flags.into());
                // The clock counts nanoseconds, and its frequency is in kHz.
                out.add(TIMESTAMP_MASK_OFFSET)
                    .cast::<u64>()
                    .write(u64::MAX >> 1);
                out.add(CORE_CLOCK_OFFSET).cast::<u64>().write(1_000_000);
                out.add(PHYS_PORT_CNT_EX_OFFSET).cast::<u32>().write(1);
            }
            for (offset, caps) in ODP_CAPS
                .into_iter()
                .filter(|(offset, _)| offset + 4 <= size)
            {
                out.add(offset).cast::<u32>().write(caps);
            }
            out.cast::<ibv_device_attr>().write(attributes);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_query_port(
    context: &Context,
    port: u8,
    out: &mut MaybeUninit<ibv_port_attr>,
) -> c_int {
    const PHYSICALLY_DISABLED: u8 = 3;
    const PHYSICALLY_UP: u8 = 5;
    status("ibv_query_port", || {
        check_port(port.into())?;
        let adapter = context.adapter()?;
        let is_up = is_up(&adapter.launch);
        out.write(ibv_port_attr {
            state: if is_up {
                IBV_PORT_ACTIVE
            } else {
                IBV_PORT_DOWN
            },
            max_mtu: Mtu::Mtu4096.code().into(),
            active_mtu: adapter.with(|driver| driver.mtu()).code().into(),
            gid_tbl_len: Gids::LEN as u32,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: MAX_MESSAGE as u32,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            // One lane of 10 Gb/s: there is no code for "unknown".
            active_width: 1,
            active_speed: 4,
            phys_state: if is_up {
                PHYSICALLY_UP
            } else {
                PHYSICALLY_DISABLED
            },
            link_layer: IBV_LINK_LAYER_ETHERNET as u8,
            flags: IBV_QPF_GRH_REQUIRED as u8,
            ..Default::default()
        });
        Ok(())
    })
}

pub unsafe extern "C" fn query_port_ex(
    context: &Context,
    port: u8,
    out: *mut MaybeUninit<ibv_port_attr>,
    size: usize,
) -> c_int {
    // SAFETY: it has `size` bytes, no fewer than the oldest form's.
    let out = unsafe {
        out.cast::<u8>().write_bytes(0, size);
        &mut *out
    };
    // SAFETY: its contract is the same as ours.
    unsafe { ibv_query_port(context, port, out) }
}

/// The table's used entries.
fn gid_entries(context: &Context) -> Result<Vec<ibv_gid_entry>> {
    let adapter = context.adapter()?;
    let interface = interface(Some(adapter.launch.interface.as_deref().unwrap_or("lo")))?;
    let entry = |(index, address)| ibv_gid_entry {
        gid: gid_of(address),
        gid_index: index as u32,
        port_num: 1,
        gid_type: IBV_GID_TYPE_ROCE_V2,
        ndev_ifindex: interface.as_ref().map_or(0, |interface| interface.index),
    };
    Ok(adapter.read_gids().entries().map(entry).collect())
}

fn check_gid_index(port: u32, index: u32) -> Result<()> {
    check_port(port)?;
    at_most("the GID index", index, Gids::LEN as u32 - 1).map(drop)
}

/// Cheaper than [`gid_entry`], which looks the interface up. Programs ask once for each QP.
fn gid_at(context: &Context, port: u8, index: u32) -> Result<Option<ibv_gid>> {
    check_gid_index(port.into(), index)?;
    let gids = context.adapter()?.read_gids();
    let entry = gids.entries().find(|entry| entry.0 == index as usize);
    Ok(entry.map(|(_, address)| gid_of(address)))
}

fn gid_entry(context: &Context, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
    check_gid_index(port, index)?;
    Ok(gid_entries(context)?
        .into_iter()
        .find(|entry| entry.gid_index == index))
}

pub unsafe extern "C" fn ibv_query_gid(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<ibv_gid>,
) -> c_int {
    minus_one("ibv_query_gid", || {
        out.write(gid_at(context, port, index)?.unwrap_or_default());
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_query_gid_type(
    context: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u32>,
) -> c_int {
    minus_one("ibv_query_gid_type", || {
        out.write(gid_at(context, port, index)?.map_or(0, |_| SYSFS_ROCE_V2));
        Ok(())
    })
}

fn check_entry_form(flags: u32, size: usize) -> Result<()> {
    match flags == 0 && size >= size_of::<ibv_gid_entry>() {
        true => Ok(()),
        false => invalid("the flags must be 0"),
    }
}

pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    out: &mut MaybeUninit<ibv_gid_entry>,
    flags: u32,
    size: usize,
) -> c_int {
    status("ibv_query_gid_ex", || {
        check_entry_form(flags, size)?;
        out.write(gid_entry(context, port, index)?.map_or(quietly(libc::ENODATA), Ok)?);
        Ok(())
    })
}

pub unsafe extern "C" fn _ibv_query_gid_table(
    context: &Context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let query = || {
        check_entry_form(flags, size)?;
        let entries = gid_entries(context)?;
        let count = at_most("the number of GIDs", entries.len(), room)?;
        for (index, entry) in entries.into_iter().enumerate() {
            // SAFETY: it has `room` entries of `size` bytes.
            unsafe { out.byte_add(index * size).write(entry) };
        }
        Ok(count as isize)
    };
    call("ibv_query_gid_table", query).unwrap_or_else(|errno| -errno as isize)
}

pub unsafe extern "C" fn ibv_query_pkey(
    _: &Context,
    port: u8,
    index: u32,
    out: &mut MaybeUninit<u16>,
) -> c_int {
    minus_one("ibv_query_pkey", || {
        check_port(port.into())?;
        at_most("the P_Key index", index, 0)?;
        out.write(PKEY);
        Ok(())
    })
}

pub unsafe extern "C" fn ibv_get_pkey_index(_: &Context, port: u8, pkey: u16) -> c_int {
    minus_one("ibv_get_pkey_index", || {
        check_port(port.into())?;
        (pkey == PKEY)
            .then_some(())
            .map_or(quietly(libc::ENOENT), Ok)
    })
}
