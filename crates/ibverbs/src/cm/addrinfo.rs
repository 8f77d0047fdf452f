//! `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::{mem, ptr};

use libc::sockaddr_storage;

use super::socket_address;
use crate::abi::*;
use crate::failure::{call, invalid};

#[repr(C)]
pub struct Info {
    c: rdma_addrinfo,
    /// The source and the destination.
    addresses: [sockaddr_storage; 2],
}

/// Fails with getaddrinfo's code.
fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<Option<SocketAddr>, c_int> {
    let flag = |ours: u32, theirs| {
        if hints.ai_flags & ours == 0 {
            0
        } else {
            theirs
        }
    };
    // SAFETY: the strings are the program's, and the list is freed once it has been read.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: if is_datagram(hints) {
                libc::SOCK_DGRAM
            } else {
                libc::SOCK_STREAM
            },
            ..mem::zeroed()
        };
        let mut list = ptr::null_mut();
        match libc::getaddrinfo(node, service, &wanted, &mut list) {
            0 => {}
            code => return Err(code),
        }
        let first = socket_address::read((*list).ai_addr);
        libc::freeaddrinfo(list);
        first.or(Err(libc::EAI_FAMILY))
    }
}

fn is_datagram(hints: &rdma_addrinfo) -> bool {
    hints.ai_qp_type == IBV_QPT_UD || [RDMA_PS_UDP, RDMA_PS_IPOIB].contains(&hints.ai_port_space)
}

pub unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    out: &mut MaybeUninit<Box<Info>>,
) -> c_int {
    let get = || {
        let (usual, is_named) = (
            rdma_addrinfo::default(),
            !node.is_null() || !service.is_null(),
        );
        if !is_named && hints.is_none() {
            return invalid("node, service and hints are all NULL");
        }
        let hints = hints.unwrap_or(&usual);
        let hinted =
            |address, len| socket_address::read(if len == 0 { ptr::null() } else { address });
        let mut ends = [
            hinted(hints.ai_src_addr, hints.ai_src_len)?,
            hinted(hints.ai_dst_addr, hints.ai_dst_len)?,
        ];
        if is_named {
            match look_up(node, service, hints) {
                Ok(found) => ends[usize::from(hints.ai_flags & RAI_PASSIVE == 0)] = found,
                Err(code) => return Ok(code),
            }
        }
        // SAFETY: it is plain data.
        let stored =
            ends.map(|end| end.map_or((unsafe { mem::zeroed() }, 0), socket_address::store));
        let or = |given, usual| if given == 0 { usual } else { given };
        let (qp_type, space) = if is_datagram(hints) {
            (IBV_QPT_UD, RDMA_PS_UDP)
        } else if [IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV].contains(&hints.ai_qp_type) {
            (hints.ai_qp_type, RDMA_PS_IB)
        } else {
            (IBV_QPT_RC, RDMA_PS_TCP)
        };
        let c = rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: stored[usize::from(ends[1].is_some())].0.ss_family.into(),
            ai_qp_type: or(hints.ai_qp_type, qp_type),
            ai_port_space: or(hints.ai_port_space, space),
            ai_src_len: stored[0].1,
            ai_dst_len: stored[1].1,
            ..Default::default()
        };
        let info = out.write(Box::new(Info {
            c,
            addresses: stored.map(|(address, _)| address),
        }));
        let at = |index: usize| {
            ends[index].map_or(ptr::null(), |_| (&raw const info.addresses[index]).cast())
        };
        (info.c.ai_src_addr, info.c.ai_dst_addr) = (at(0), at(1));
        Ok(0)
    };
    call("rdma_getaddrinfo", get).unwrap_or(-1)
}

pub unsafe extern "C" fn rdma_freeaddrinfo(_info: Option<Box<Info>>) {}
