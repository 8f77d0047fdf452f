//! What a REQ and its REP mean for the two queue pairs.

use super::{Rep, Req};
use crate::wire::{Gid, Mtu, Psn, Qpn, Transport};

/// What one queue pair must be set to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAttributes {
    pub transport: Transport,
    pub qpn: Qpn,
    pub gid: Gid,
    pub peer_qpn: Qpn,
    pub peer_gid: Gid,
    /// The first PSN that it sends.
    pub send_psn: Psn,
    /// The first PSN that it expects.
    pub receive_psn: Psn,
    pub mtu: Mtu,
    pub pkey: u16,
    /// How many READs and atomics it may have outstanding.
    pub max_rd_atomic: u8,
    /// How many of the peer's it must take.
    pub max_dest_rd_atomic: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    /// The ACK timeout, as a time code.
    pub timeout: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    /// Whether the peer may READ and use atomics. It may always WRITE.
    pub remote_read_and_atomic: bool,
    /// The options are in the header of the peer's datagram, so [`qp_attributes`] leaves them 0.
    pub peer_ece: Ece,
}

/// Enhanced connection establishment: options whose meaning a vendor defines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ece {
    /// An OUI, or 0 for none.
    pub vendor: u32,
    pub options: u32,
}

/// The attributes of both queue pairs of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpPair {
    /// The sender of the REQ.
    pub active: QpAttributes,
    pub passive: QpAttributes,
}

/// Why no queue pair can be set up from a REQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnusableReq {
    #[error("the REQ's path MTU code is {0}; the codes are 1 (256 bytes) to 5 (4096)")]
    Mtu(u8),
    #[error("the REQ's transport type is {0}; only 0 (RC) and 1 (UC) are supported")]
    Transport(u8),
}

impl Req {
    pub fn transport_and_mtu(&self) -> Result<(Transport, Mtu), UnusableReq> {
        let transport = self.transport();
        Ok((
            transport.ok_or(UnusableReq::Transport(self.transport_code))?,
            self.mtu().ok_or(UnusableReq::Mtu(self.mtu_code))?,
        ))
    }
}

pub fn qp_attributes(req: &Req, rep: &Rep) -> Result<QpPair, UnusableReq> {
    let (transport, mtu) = req.transport_and_mtu()?;
    let ece_of = |vendor| Ece { vendor, options: 0 };
    let active = QpAttributes {
        peer_ece: ece_of(rep.ece_vendor),
        transport,
        qpn: req.qpn,
        gid: req.local_gid,
        peer_qpn: rep.qpn_for(req),
        peer_gid: req.remote_gid,
        send_psn: rep.starting_psn,
        receive_psn: req.starting_psn,
        mtu,
        pkey: req.pkey,
        max_rd_atomic: rep.responder_resources,
        max_dest_rd_atomic: rep.initiator_depth,
        retry_count: req.retry_count,
        rnr_retry: rep.rnr_retry,
        timeout: sum_of_time_codes(rep.target_ack_delay, req.ack_timeout),
        flow_label: req.flow_label,
        traffic_class: req.traffic_class,
        remote_read_and_atomic: rep.initiator_depth > 0,
    };
    let passive = QpAttributes {
        peer_ece: ece_of(req.ece_vendor),
        qpn: rep.qpn_for(req),
        gid: req.remote_gid,
        peer_qpn: req.qpn,
        peer_gid: req.local_gid,
        send_psn: req.starting_psn,
        receive_psn: rep.starting_psn,
        max_rd_atomic: rep.initiator_depth,
        max_dest_rd_atomic: rep.responder_resources,
        rnr_retry: req.rnr_retry,
        timeout: req.ack_timeout.max(1),
        remote_read_and_atomic: req.initiator_depth > 0,
        ..active
    };
    Ok(QpPair { active, passive })
}

/// The code nearest to the sum of two times, each of which is a power of two.
fn sum_of_time_codes(a: u8, b: u8) -> u8 {
    a.max(b)
        .saturating_add(u8::from(a.abs_diff(b) <= 1))
        .min(31)
}
