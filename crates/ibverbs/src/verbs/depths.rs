//! The depths that a ConnectX grants for those asked, which programs come to rely on unknowingly.

use softroce::verbs::Transport;

use super::limits;
use crate::abi::*;

/// The bytes of one buffer's description in a work queue entry.
const SEGMENT: u32 = 16;
/// A send queue's entries are made of such blocks, and no receive queue is smaller than one.
const BLOCK: u32 = 64;

/// As many of the largest request as fit a buffer whose size is a power of two. `operations` are
/// those of an extended QP.
pub fn of_send_queue(cap: &ibv_qp_cap, transport: Transport, operations: Option<u64>) -> u32 {
    if cap.max_send_wr == 0 {
        return 0;
    }
    let has = |flags: u32| operations.is_none_or(|all| all & u64::from(flags) != 0);
    let headers = match transport {
        Transport::Ud => 64,
        _ if has(IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV) => 192,
        _ if has(IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD) => 48,
        _ if has(!(IBV_QP_EX_WITH_SEND
            | IBV_QP_EX_WITH_SEND_WITH_IMM
            | IBV_QP_EX_WITH_SEND_WITH_INV)) =>
        {
            32
        }
        _ => 16,
    } + if transport == Transport::Xrc {
        SEGMENT
    } else {
        0
    };
    let inline = match cap.max_inline_data {
        0 => 0,
        bytes => bytes + 4,
    };
    let entry = (headers + inline.max(cap.max_send_sge * SEGMENT)).next_multiple_of(BLOCK);
    let buffer = (u64::from(cap.max_send_wr) * u64::from(entry)).next_power_of_two();
    ((buffer / u64::from(entry)) as u32).min(limits::WORK_REQUESTS)
}

pub fn of_receive_queue(cap: &ibv_qp_cap) -> u32 {
    let entry = (cap.max_recv_sge.max(1) * SEGMENT).next_power_of_two();
    match cap.max_recv_wr {
        0 => 0,
        depth => depth.next_power_of_two().max(BLOCK / entry),
    }
}

/// Of a CQ or an SRQ: a ring of a power of two, with one entry kept free.
pub fn of_ring(asked: u32) -> u32 {
    (asked + 1).next_power_of_two() - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cap(depth: u32, segments: u32, max_inline_data: u32) -> ibv_qp_cap {
        ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: segments,
            max_recv_sge: segments,
            max_inline_data,
        }
    }

    #[test]
    fn depths_are_rounded_up_as_by_the_mlx5_provider() {
        let send = |cap, transport| of_send_queue(&cap, transport, None);
        assert_eq!(send(cap(0, 1, 0), Transport::Rc), 0);
        assert_eq!(send(cap(16, 1, 0), Transport::Rc), 16);
        assert_eq!(send(cap(100, 1, 0), Transport::Rc), 128);
        assert_eq!(send(cap(16, 5, 0), Transport::Rc), 25);
        assert_eq!(send(cap(128, 1, 220), Transport::Uc), 146);
        assert_eq!(send(cap(16, 5, 0), Transport::Ud), 21);
        let sends_only = Some(IBV_QP_EX_WITH_SEND.into());
        assert_eq!(of_send_queue(&cap(16, 5, 0), Transport::Rc, sends_only), 16);
        let receive =
            [(0, 1), (1, 1), (1, 3), (500, 1)].map(|(wr, sge)| of_receive_queue(&cap(wr, sge, 0)));
        assert_eq!(receive, [0, 4, 1, 512]);
        assert_eq!([1, 15, 16].map(of_ring), [1, 15, 31]);
    }
}
