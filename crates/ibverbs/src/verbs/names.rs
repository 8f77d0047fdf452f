//! The words for numbers. Programs print them and scripts look for them, so they are the usual ones.

use std::ffi::{CStr, c_char, c_int};

fn name(names: &[&'static CStr], number: c_int, otherwise: &'static CStr) -> *const c_char {
    let found = usize::try_from(number)
        .ok()
        .and_then(|index| names.get(index));
    found.copied().unwrap_or(otherwise).as_ptr()
}

macro_rules! names {
    ($($function:ident, $otherwise:literal: $($name:literal)*;)*) => {$(
        pub extern "C" fn $function(number: c_int) -> *const c_char {
            name(&[$($name),*], number, $otherwise)
        }
    )*};
}

names! {
    ibv_node_type_str, c"unknown":
        c"unknown" c"InfiniBand channel adapter" c"InfiniBand switch" c"InfiniBand router" c"iWARP NIC" c"usNIC"
        c"usNIC UDP" c"unspecified";
    ibv_port_state_str, c"unknown":
        c"no state change (NOP)" c"down" c"init" c"armed" c"active" c"active defer";
    ibv_event_type_str, c"unknown":
        c"CQ error" c"local work queue catastrophic error" c"invalid request local work queue error"
        c"local access violation work queue error" c"communication established" c"send queue drained"
        c"path migrated" c"path migration request error" c"local catastrophic error" c"port active" c"port error"
        c"LID change" c"P_Key change" c"SM change" c"SRQ catastrophic error" c"SRQ limit reached"
        c"last WQE reached" c"client reregistration" c"GID table change" c"WQ fatal";
    ibv_wc_status_str, c"unknown":
        c"success" c"local length error" c"local QP operation error" c"local EE context operation error"
        c"local protection error" c"Work Request Flushed Error" c"memory management operation error"
        c"bad response error" c"local access error" c"remote invalid request error" c"remote access error"
        c"remote operation error" c"transport retry counter exceeded" c"RNR retry counter exceeded"
        c"local RDD violation error" c"remote invalid RD request" c"aborted error" c"invalid EE context number"
        c"invalid EE context state" c"fatal error" c"response timeout error" c"general error" c"TM error"
        c"TM software rendezvous";
    ibv_wr_opcode_str, c"unknown":
        c"rdma-write" c"rdma-write-with-imm" c"send" c"send-with-imm" c"rdma-read" c"atomic-cmp-and-swp"
        c"atomic-fetch-and-add" c"local-inv" c"bind-mw" c"send-with-inv" c"tso" c"driver1" c"unknown" c"unknown"
        c"flush" c"atomic-write";
    rdma_event_str, c"UNKNOWN EVENT":
        c"RDMA_CM_EVENT_ADDR_RESOLVED" c"RDMA_CM_EVENT_ADDR_ERROR" c"RDMA_CM_EVENT_ROUTE_RESOLVED"
        c"RDMA_CM_EVENT_ROUTE_ERROR" c"RDMA_CM_EVENT_CONNECT_REQUEST" c"RDMA_CM_EVENT_CONNECT_RESPONSE"
        c"RDMA_CM_EVENT_CONNECT_ERROR" c"RDMA_CM_EVENT_UNREACHABLE" c"RDMA_CM_EVENT_REJECTED"
        c"RDMA_CM_EVENT_ESTABLISHED" c"RDMA_CM_EVENT_DISCONNECTED" c"RDMA_CM_EVENT_DEVICE_REMOVAL"
        c"RDMA_CM_EVENT_MULTICAST_JOIN" c"RDMA_CM_EVENT_MULTICAST_ERROR" c"RDMA_CM_EVENT_ADDR_CHANGE"
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT";
}

/// From code 2 on: the multiple of 2.5 Gb/s, if the rate has one, and the rate in Mb/s.
#[rustfmt::skip]
const RATES: [(c_int, c_int); 23] = [
    (1, 2500), (4, 10_000), (12, 30_000), (2, 5000), (8, 20_000), (16, 40_000), (24, 60_000), (32, 80_000),
    (48, 120_000), (-1, 14_062), (-1, 56_250), (-1, 112_500), (-1, 168_750), (-1, 25_781), (-1, 103_125),
    (-1, 206_250), (-1, 309_375), (11, 28_125), (20, 53_125), (160, 425_000), (240, 637_500), (320, 850_000),
    (480, 1_275_000),
];

fn rate(code: c_int) -> (c_int, c_int) {
    let found = (2..).zip(RATES).find(|(known, _)| *known == code);
    found.map_or((-1, -1), |(_, rate)| rate)
}

fn code(is_it: impl Fn((c_int, c_int)) -> bool) -> c_int {
    (2..)
        .zip(RATES)
        .find(|(_, rate)| is_it(*rate))
        .map_or(0, |(code, _)| code)
}

pub extern "C" fn ibv_rate_to_mult(code: c_int) -> c_int {
    rate(code).0
}

pub extern "C" fn ibv_rate_to_mbps(code: c_int) -> c_int {
    rate(code).1
}

pub extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    code(|rate| rate.0 == multiple && multiple > 0)
}

pub extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    code(|rate| rate.1 == mbps)
}
