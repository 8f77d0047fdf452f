//! Queue pairs.

use std::net::IpAddr;

use super::error::{Explain, Result, within_24_bits};
use super::work::post_each;
use super::{
    Access, Attributes, CompletionQueue, Device, Domain, Error, QpState, QpStatus, ReceiveRequest,
    SendRequest, SharedReceiveQueue, Transport,
};
use crate::endpoint::management;
use crate::transport::{QpAttributes, QpChange, QpConfig, ReceiveSource};
use crate::wire::Qpn;
use crate::wire::cm::DATAGRAM_QKEY;

const USUAL_DEPTH: usize = 128;
const USUAL_RESPONDER_DEPTH: u8 = 16;

/// What is fixed when a queue pair is made.
#[derive(Clone, Debug)]
pub struct QpOptions {
    transport: Transport,
    send_cq: CompletionQueue,
    receive_cq: CompletionQueue,
    srq: Option<SharedReceiveQueue>,
    send_depth: Option<usize>,
    receive_depth: Option<usize>,
    qpn: Option<u32>,
}

impl QpOptions {
    /// Sends and receives both complete into `cq`.
    pub fn new(transport: Transport, cq: &CompletionQueue) -> QpOptions {
        QpOptions {
            transport,
            send_cq: cq.clone(),
            receive_cq: cq.clone(),
            srq: None,
            send_depth: None,
            receive_depth: None,
            qpn: None,
        }
    }

    /// Receives complete into this queue instead.
    #[must_use]
    pub fn receive_cq(mut self, cq: &CompletionQueue) -> Self {
        self.receive_cq = cq.clone();
        self
    }

    /// Receives come from this queue, and none can be posted to the queue pair.
    #[must_use]
    pub fn srq(mut self, srq: &SharedReceiveQueue) -> Self {
        self.srq = Some(srq.clone());
        self
    }

    setters! {
        /// How many sends can be outstanding; by default 128.
        send_depth: usize;
        /// How many receives can be posted; by default 128.
        receive_depth: usize;
        /// The QPN that a peer has built in; by default it is random.
        qpn: u32;
    }

    fn config(&self, domain: &Domain) -> Result<QpConfig> {
        for cq in [&self.send_cq, &self.receive_cq] {
            domain.device.check_owns(cq.device(), "completion queue")?;
        }
        let receives = match &self.srq {
            Some(srq) if srq.number().is_some() || self.transport == Transport::Xrc => {
                return Err(Error::invalid(
                    "with XRC, requests name their shared receive queue, and no QP has one",
                ));
            }
            Some(srq) => {
                domain
                    .device
                    .check_owns(srq.device(), "shared receive queue")?;
                ReceiveSource::Shared(srq.engine_id())
            }
            None => ReceiveSource::Own {
                depth: self.receive_depth.unwrap_or(USUAL_DEPTH),
            },
        };
        Ok(QpConfig {
            transport: self.transport,
            domain: domain.id,
            send_cq: Some(self.send_cq.engine_id()),
            receive_cq: Some(self.receive_cq.engine_id()),
            send_depth: self.send_depth.unwrap_or(USUAL_DEPTH),
            receives,
        })
    }

    fn fixed_qpn(&self) -> Result<Option<Qpn>> {
        let Some(qpn) = self.qpn else {
            return Ok(None);
        };
        match Qpn::new(within_24_bits("the QPN", qpn)?) {
            qpn if qpn.is_ordinary() => Ok(Some(qpn)),
            qpn => Err(Error::invalid(format!(
                "QPN {qpn} is reserved: 0 and 1 are for management, and 0xffffff for multicast"
            ))),
        }
    }
}

/// A queue pair. Dropping it ends its connection and forgets its work, with no completions.
#[derive(Debug)]
pub struct QueuePair {
    pub(super) device: Device,
    pub(super) qpn: Qpn,
    /// It keeps the queues alive. An XRC target has none.
    options: Option<QpOptions>,
}

impl Domain {
    /// Makes a queue pair. It starts in INIT, so receives can be posted at once.
    pub fn create_qp(&self, options: &QpOptions) -> Result<QueuePair> {
        QueuePair::create(&self.device, options.config(self)?, Some(options))
    }
}

impl QueuePair {
    pub(super) fn create(
        device: &Device,
        config: QpConfig,
        options: Option<&QpOptions>,
    ) -> Result<QueuePair> {
        let fixed = options.map_or(Ok(None), QpOptions::fixed_qpn)?;
        let qp = QueuePair {
            qpn: device.0.with(|driver| driver.create_qp(fixed, config))?,
            device: device.clone(),
            options: options.cloned(),
        };
        let initial = match config.transport {
            Transport::Ud => Attributes::new().qkey(DATAGRAM_QKEY),
            _ => Attributes::new().access(Access::empty()),
        };
        qp.modify(QpState::Init, &initial).map(|()| qp)
    }

    /// Its number.
    pub fn qpn(&self) -> u32 {
        self.qpn.value()
    }

    /// RC, UC, UD or XRC.
    pub fn transport(&self) -> Transport {
        self.options
            .as_ref()
            .map_or(Transport::Xrc, |it| it.transport)
    }

    /// Its state and attributes now.
    pub fn status(&self) -> QpStatus {
        self.device.0.with(|driver| QpStatus {
            inner: driver.qp_status(self.qpn),
            error: driver.why_qp_failed(self.qpn),
        })
    }

    /// One step of the state machine, with the attributes that verbs requires and allows for it.
    /// The port and the P_Key index are implied.
    pub fn modify(&self, state: QpState, attributes: &Attributes) -> Result<()> {
        self.device.0.with(|driver| {
            let is_init = state == QpState::Init;
            let change = QpChange {
                state: Some(state),
                port: is_init.then_some(1),
                pkey_index: is_init.then_some(0),
                ..attributes.lower(driver)?
            };
            driver.modify_qp(self.qpn, &change)
        })
    }

    /// Goes from INIT to RTS in one call, with defaults for what is not set. All but UD need
    /// [`Attributes::address`] and [`Attributes::peer_qpn`]; UD needs nothing. Attributes that the
    /// transport does not have are ignored.
    pub fn activate(&self, attributes: &Attributes) -> Result<()> {
        self.device.0.with(|driver| {
            let change = attributes.lower(driver)?;
            if self.transport() != Transport::Ud {
                let missing = |name| {
                    Error::invalid(format!("activating a {} QP needs {name}", self.transport()))
                };
                change
                    .address
                    .ok_or_else(|| missing("the peer's address (AV)"))?;
                change
                    .peer_qpn
                    .ok_or_else(|| missing("the peer's QPN (DEST_QPN)"))?;
            }
            let all = change.applied_to(&QpAttributes {
                responder_depth: USUAL_RESPONDER_DEPTH,
                mtu: driver.mtu(),
                ..driver.unconnected(self.qpn)?
            });
            // Beforehand, so that a bad value does not leave it half way.
            (all.validate(self.transport(), QpState::ReadyToSend))
                .and_then(|()| {
                    management::bring_up(
                        &mut driver.endpoint.engine,
                        self.qpn,
                        self.transport(),
                        &all,
                    )
                })
                .map_err(Explain::explain)?;
            driver.prepare_path(self.qpn);
            Ok(())
        })
    }

    /// Posts sends, in order, and starts sending them. If one is refused, those before it stay
    /// posted: see [`Error::posted`].
    pub fn post_send(&self, requests: &[SendRequest<'_>]) -> Result<()> {
        self.device.0.with(|driver| {
            post_each(requests, |request| {
                let request = request.lower(driver, self.transport())?;
                driver
                    .endpoint
                    .engine
                    .post_send(self.qpn, request)
                    .map_err(Explain::explain)
            })
        })
    }

    /// Posts receives, in order. If one is refused, those before it stay posted: see [`Error::posted`].
    pub fn post_receive(&self, requests: &[ReceiveRequest<'_>]) -> Result<()> {
        self.device.0.post_receives(|driver| {
            post_each(requests, |request| {
                driver
                    .endpoint
                    .engine
                    .post_receive(self.qpn, request.lower())
                    .map_err(Explain::explain)
            })
        })
    }

    /// For UD: receive what is sent to an IPv4 or IPv6 multicast group, our own sends included.
    /// The host tells the switches by IGMP or MLD.
    pub fn join(&self, group: IpAddr) -> Result<()> {
        self.device
            .0
            .with(|driver| driver.join(self.qpn, group.to_canonical()))
    }

    /// Undoes [`Self::join`].
    pub fn leave(&self, group: IpAddr) -> Result<()> {
        self.device
            .0
            .with(|driver| driver.leave(self.qpn, group.to_canonical()))
    }

    pub(super) fn uses_srq(&self) -> bool {
        self.options.as_ref().is_none_or(|it| it.srq.is_some())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.device.0.with(|driver| driver.destroy_qp(self.qpn));
    }
}
