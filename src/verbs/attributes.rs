//! What a queue pair is set to.

use std::net::IpAddr;

use super::driver::Driver;
use super::error::{Explain, Result, within_24_bits};
use super::{Access, Error, Mtu, QpState};
use crate::transport::{self, QpChange, VerbError};
use crate::wire::{Psn, Qpn, RnrTimer};

/// The way to a peer: its GID, as an IP address, and what goes into the IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub(super) peer: IpAddr,
    pub(super) source: Option<IpAddr>,
    pub(super) traffic_class: Option<u8>,
    hop_limit: Option<u8>,
    flow_label: Option<u32>,
}

impl From<IpAddr> for Address {
    fn from(peer: IpAddr) -> Address {
        Address::new(peer)
    }
}

impl Address {
    /// An IPv4 address may also be given as its GID, `::ffff:a.b.c.d`.
    pub fn new(peer: IpAddr) -> Address {
        Address {
            peer: peer.to_canonical(),
            source: None,
            traffic_class: None,
            hop_limit: None,
            flow_label: None,
        }
    }

    setters! {
        /// Which of the device's addresses sends. By default, the one most like the peer's.
        source: IpAddr;
        /// The DSCP, in the top six bits. The ECN bits are the device's to set.
        traffic_class: u8;
        /// The TTL or hop limit, 64 by default.
        hop_limit: u8;
        /// The 20-bit flow label, from which the UDP source port also comes.
        flow_label: u32;
    }

    pub(super) fn resolve(&self, driver: &mut Driver) -> Result<transport::Address> {
        if self.peer.is_unspecified() {
            return Err(VerbError::ZeroGid.explain());
        }
        let usual = transport::Address::new(driver.source_for(self.peer, self.source)?, self.peer);
        usual.validate().map_err(Explain::explain)?;
        match (self.hop_limit, self.flow_label) {
            (Some(0), _) => Err(Error::invalid(
                "the hop limit is 0, so no receiver takes the packet",
            )),
            (_, Some(label @ 0x10_0000..)) => Err(Error::invalid(format!(
                "the flow label is {label:#x}, and has only 20 bits"
            ))),
            _ => Ok(transport::Address {
                traffic_class: self.traffic_class.unwrap_or(usual.traffic_class),
                hop_limit: self.hop_limit.unwrap_or(usual.hop_limit),
                flow_label: self.flow_label.unwrap_or(usual.flow_label),
                ..usual
            }),
        }
    }
}

/// Attributes to give a queue pair. Errors call them by their `IBV_QP_*` names, given here in brackets.
///
/// The defaults are those of [`QueuePair::activate`](super::QueuePair::activate).
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    access: Option<Access>,
    qkey: Option<u32>,
    address: Option<Address>,
    mtu: Option<Mtu>,
    peer_qpn: Option<u32>,
    receive_psn: Option<u32>,
    send_psn: Option<u32>,
    responder_depth: Option<u8>,
    initiator_depth: Option<u8>,
    rnr_timer: Option<u8>,
    ack_timeout: Option<u8>,
    retry_count: Option<u8>,
    rnr_retry: Option<u8>,
    notify_drained: Option<bool>,
}

impl Attributes {
    /// With nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// What the peer may do through this queue pair; by default, only SEND (`ACCESS_FLAGS`).
        access: Access;
        /// The Q_Key that datagrams must carry; by default RDMA-CM's, 0x01234567 (`QKEY`).
        qkey: u32;
        /// The peer (`AV`).
        address: impl Into<Address>;
        /// The path MTU, on which both ends must agree; by default the device's (`PATH_MTU`).
        mtu: Mtu;
        /// The peer's QPN (`DEST_QPN`).
        peer_qpn: u32;
        /// The first PSN expected from the peer; by default 0 (`RQ_PSN`).
        receive_psn: u32;
        /// The first PSN sent; by default 0 (`SQ_PSN`).
        send_psn: u32;
        /// How many of the peer's READs and atomics may be outstanding; by default 16 (`MAX_DEST_RD_ATOMIC`).
        responder_depth: u8;
        /// How many of ours may be; by default 1, which every peer takes (`MAX_QP_RD_ATOMIC`).
        initiator_depth: u8;
        /// The code of the wait that our RNR NAKs ask for; by default 12, or 0.64 ms (`MIN_RNR_TIMER`).
        rnr_timer: u8;
        /// An ACK is awaited for 4.096 µs times 2 to this power, or with 0 for ever; by default 14 (`TIMEOUT`).
        ack_timeout: u8;
        /// How often a request is sent again, at most and by default 7 (`RETRY_CNT`).
        retry_count: u8;
        /// The same after an RNR NAK, where 7, the default, means without limit (`RNR_RETRY`).
        rnr_retry: u8;
        /// On the way to SQD: raise an event once the send queue has drained (`EN_SQD_ASYNC_NOTIFY`).
        notify_drained: bool;
    }

    /// As the engine takes them, with no change of state.
    pub(super) fn lower(&self, driver: &mut Driver) -> Result<QpChange> {
        let checked =
            |name, value: Option<u32>| value.map(|value| within_24_bits(name, value)).transpose();
        if let Some(code @ 32..) = self.rnr_timer {
            return Err(Error::invalid(format!(
                "the RNR timer is {code}, and can be at most 31"
            )));
        }
        if let Some(asked) = self.mtu.filter(|asked| *asked > driver.mtu()) {
            let link = driver.mtu();
            return Err(VerbError::MtuTooLarge { asked, link }.explain());
        }
        let peer_qpn = checked("the peer's QPN", self.peer_qpn)?.map(Qpn::new);
        Ok(QpChange {
            access: self.access,
            qkey: self.qkey,
            address: self
                .address
                .map(|address| address.resolve(driver))
                .transpose()?,
            mtu: self.mtu,
            peer_qpn,
            receive_psn: checked("the receive PSN", self.receive_psn)?.map(Psn::new),
            send_psn: checked("the send PSN", self.send_psn)?.map(Psn::new),
            responder_depth: self.responder_depth,
            initiator_depth: self.initiator_depth,
            rnr_timer: self.rnr_timer.map(RnrTimer::new),
            timeout: self.ack_timeout,
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
            notify_drained: self.notify_drained,
            ..QpChange::default()
        })
    }
}

/// A queue pair at one moment.
#[derive(Clone, Debug)]
pub struct QpStatus {
    pub(super) inner: transport::QpStatus,
    pub(super) error: Option<Error>,
}

impl QpStatus {
    /// Its state.
    pub fn state(&self) -> QpState {
        self.inner.state
    }

    /// What put it in the error state, unless the program did.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The address and QPN that it is connected to.
    pub fn peer(&self) -> Option<(IpAddr, u32)> {
        let attributes = &self.inner.attributes;
        let peer = attributes.address.peer;
        (!peer.is_unspecified()).then_some((peer, attributes.peer_qpn.value()))
    }

    /// The path MTU.
    pub fn mtu(&self) -> Mtu {
        self.inner.attributes.mtu
    }

    /// What the peer may do.
    pub fn access(&self) -> Access {
        self.inner.attributes.access
    }

    /// The Q_Key.
    pub fn qkey(&self) -> u32 {
        self.inner.attributes.qkey
    }

    /// How many of our READs and atomics may be outstanding.
    pub fn initiator_depth(&self) -> u8 {
        self.inner.attributes.initiator_depth
    }

    /// How many of the peer's may be.
    pub fn responder_depth(&self) -> u8 {
        self.inner.attributes.responder_depth
    }

    /// The PSN of the next new packet.
    pub fn send_psn(&self) -> u32 {
        self.inner.next_psn.value()
    }

    /// The PSN that is expected next.
    pub fn receive_psn(&self) -> u32 {
        self.inner.expected_psn.value()
    }

    /// How many posted sends have not completed.
    pub fn sends_pending(&self) -> usize {
        self.inner.sends_pending
    }
}
