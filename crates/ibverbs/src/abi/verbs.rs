//! The data of `<infiniband/verbs.h>`.

use std::cell::Cell;
use std::ffi::c_void;

use libc::{pthread_cond_t, pthread_mutex_t};

use crate::object::Ref;
use crate::verbs::{Ah, CompChannel, Context, Cq, Mr, Mw, Pd, Srq, Td, Xrcd};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

#[derive(Clone, Copy)]
#[repr(C)]
pub union ibv_send_target {
    pub rdma: ibv_send_rdma,
    pub atomic: ibv_send_atomic,
    pub ud: ibv_send_ud,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_send_rdma {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_send_atomic {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ibv_send_ud {
    pub ah: Option<Ref<Ah>>,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

structures! {
    ibv_device {
        _ops: [usize; 2],
        node_type: i32,
        transport_type: i32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    ibv_port_attr before "port_cap_flags2" {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }

    ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    #[derive(Clone, Copy)]
    ibv_async_event {
        element: usize,
        event_type: u32,
    }

    ibv_pd {
        context: Option<Ref<Context>>,
        handle: u32,
    }

    ibv_mr {
        context: Option<Ref<Context>>,
        pd: Cell<Option<Ref<Pd>>>,
        addr: Cell<*mut c_void>,
        length: Cell<usize>,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    ibv_mw {
        context: Option<Ref<Context>>,
        pd: Option<Ref<Pd>>,
        rkey: Cell<u32>,
        handle: u32,
        kind as "type": u32,
    }

    #[derive(Clone, Copy)]
    ibv_mw_bind_info {
        mr: Option<Ref<Mr>>,
        addr: u64,
        length: u64,
        mw_access_flags: u32,
    }

    ibv_mw_bind {
        wr_id: u64,
        send_flags: u32,
        bind_info: ibv_mw_bind_info,
    }

    #[derive(Clone, Copy)]
    ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    #[derive(Clone, Copy)]
    ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    ibv_ah {
        context: Option<Ref<Context>>,
        pd: Option<Ref<Pd>>,
        handle: u32,
    }

    ibv_comp_channel {
        context: Option<Ref<Context>>,
        fd: i32,
        refcnt: i32,
    }

    ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: Option<Ref<CompChannel>>,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: Option<Ref<Pd>>,
    }

    #[derive(Clone, Copy)]
    ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    ibv_srq {
        context: Option<Ref<Context>>,
        srq_context: Cell<*mut c_void>,
        pd: Option<Ref<Pd>>,
        handle: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    #[derive(Clone, Copy)]
    ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    ibv_srq_init_attr_ex before "tm_cap" {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: Option<Ref<Pd>>,
        xrcd: Option<Ref<Xrcd>>,
        cq: Option<Ref<Cq>>,
    }

    ibv_xrcd {
        context: Option<Ref<Context>>,
    }

    ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: i32,
        oflags: i32,
    }

    ibv_qp_open_attr {
        comp_mask: u32,
        qp_num: u32,
        xrcd: Option<Ref<Xrcd>>,
        qp_context: *mut c_void,
        qp_type: u32,
    }

    ibv_ece {
        vendor_id: u32,
        options: u32,
        comp_mask: u32,
    }

    ibv_values_ex {
        comp_mask: u32,
        raw_clock: libc::timespec,
    }

    ibv_td {
        context: Option<Ref<Context>>,
    }

    ibv_parent_domain_init_attr before "alloc" {
        pd: Option<Ref<Pd>>,
        td: Option<Ref<Td>>,
        comp_mask: u32,
    }

    ibv_qp {
        context: Option<Ref<Context>>,
        qp_context: Cell<*mut c_void>,
        pd: Option<Ref<Pd>>,
        send_cq: Option<Ref<Cq>>,
        recv_cq: Option<Ref<Cq>>,
        srq: Option<Ref<Srq>>,
        handle: u32,
        qp_num: u32,
        state: Cell<u32>,
        qp_type: u32,
        mutex: pthread_mutex_t,
        cond: pthread_cond_t,
        events_completed: u32,
    }

    #[derive(Clone, Copy)]
    ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    #[derive(Clone, Copy)]
    ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: Option<Ref<Cq>>,
        recv_cq: Option<Ref<Cq>>,
        srq: Option<Ref<Srq>>,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: i32,
    }

    ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: Option<Ref<Cq>>,
        recv_cq: Option<Ref<Cq>>,
        srq: Option<Ref<Srq>>,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: i32,
        comp_mask: u32,
        pd: Option<Ref<Pd>>,
        xrcd: Option<Ref<Xrcd>>,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: usize,
        rx_hash_conf: [u64; 3],
        source_qpn: u32,
        send_ops_flags: u64,
    }

    ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    #[derive(Clone, Copy)]
    ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    ibv_data_buf {
        addr: *const u8,
        length: usize,
    }

    ibv_send_wr {
        wr_id: u64,
        next: Option<Ref<ibv_send_wr>>,
        sg_list: *const ibv_sge,
        num_sge: i32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: ibv_send_target,
        remote_srqn as "qp_type.xrc.remote_srqn": u32,
        mw as "bind_mw.mw": Option<Ref<Mw>>,
        mw_rkey as "bind_mw.rkey": u32,
        bind_info as "bind_mw.bind_info": ibv_mw_bind_info,
    }

    ibv_recv_wr {
        wr_id: u64,
        next: Option<Ref<ibv_recv_wr>>,
        sg_list: *const ibv_sge,
        num_sge: i32,
    }
}
