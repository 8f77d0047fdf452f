//! Connections and lookups by RDMA-CM.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::driver::{Driver, Exchange};
use super::error::{Explain, Result};
use super::{Address, Destination, Device, Error, Mtu, QueuePair, Transport};
use crate::connect::cm::{self, Offer, Route};
use crate::rules::Rule;
use crate::wire::Psn;
use crate::wire::cm::{CommId, PortSpace, RejectReason, ServiceId};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

/// What one side brings to a connection or a lookup. The defaults are Linux's.
#[derive(Clone, Debug, Default)]
pub struct CmOptions {
    private_data: Vec<u8>,
    timeout: Option<Duration>,
    responder_depth: Option<u8>,
    initiator_depth: Option<u8>,
    rnr_retry: Option<u8>,
    source: Option<IpAddr>,
    mtu: Option<Mtu>,
    traffic_class: Option<u8>,
    retry_count: Option<u8>,
    ack_timeout: Option<u8>,
}

impl CmOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// For the peer's program: up to 56 bytes to connect, 196 to accept, 180 to look up and 136 to
    /// answer a lookup.
    #[must_use]
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.private_data = bytes.to_vec();
        self
    }

    setters! {
        /// How long the call waits for the peer; by default 30 seconds.
        timeout: Duration;
        /// How many of the peer's READs and atomics we take at once; at most and by default 16.
        responder_depth: u8;
        /// How many we issue at once; at most and by default 16.
        initiator_depth: u8;
        /// How often the *peer* sends again after our RNR NAK; 7, the default, means without limit.
        rnr_retry: u8;
        /// For the side that asks: which of the device's addresses it uses.
        source: IpAddr;
        /// For the side that connects: the path MTU; by default the device's.
        mtu: Mtu;
        /// For the side that connects: the DSCP of both, in the top six bits.
        traffic_class: u8;
        /// For the side that connects: how often both send a request again; at most and by default 7.
        retry_count: u8;
        /// For the side that connects: both await an ACK for 4.096 µs times 2 to this power; by default 17.
        ack_timeout: u8;
    }

    fn offer(&self, qp: &QueuePair, psn: Psn) -> Offer<'_> {
        let usual = Offer::new(qp.qpn, psn);
        Offer {
            responder_resources: self.responder_depth.unwrap_or(usual.responder_resources),
            initiator_depth: self.initiator_depth.unwrap_or(usual.initiator_depth),
            rnr_retry: self.rnr_retry.unwrap_or(usual.rnr_retry),
            srq: qp.uses_srq(),
            private: &self.private_data,
            ..usual
        }
    }

    fn route(&self, driver: &mut Driver, to: SocketAddr) -> Result<Route> {
        let mut address = Address::new(to.ip());
        address.source = self.source;
        if address.peer.is_multicast() {
            return Err(Error::invalid(
                "it is a multicast group, which a UD QP joins instead",
            ));
        }
        let source = address.resolve(driver)?.local;
        let usual = Route::new(source, to, self.mtu.unwrap_or(driver.mtu()));
        Ok(Route {
            traffic_class: self.traffic_class.unwrap_or(usual.traffic_class),
            retry_count: self.retry_count.unwrap_or(usual.retry_count),
            ack_timeout: (self.ack_timeout)
                .unwrap_or(driver.endpoint.pace().scale_code(usual.ack_timeout)),
            ..usual
        })
    }
}

impl Device {
    /// Listens for RC and UC connections on a port of RDMA-CM, which is not a TCP port. With 0, one is picked.
    pub fn listen(&self, port: u16) -> Result<Listener> {
        self.listen_in(PortSpace::Tcp, port)
    }

    /// Listens for [lookups](Self::look_up) on a port of RDMA-CM, which is not a UDP port. With 0, one is picked.
    pub fn listen_for_lookups(&self, port: u16) -> Result<Listener> {
        self.listen_in(PortSpace::Udp, port)
    }

    fn listen_in(&self, space: PortSpace, port: u16) -> Result<Listener> {
        let service = self.0.with(|driver| driver.listen(space, port));
        Ok(Listener {
            service: service
                .map_err(|error| error.during(format_args!("cannot listen on port {port}")))?,
            device: self.clone(),
        })
    }

    /// Asks which UD queue pair serves a port (SIDR). The peer's private data comes with it.
    pub fn look_up(&self, at: SocketAddr, options: &CmOptions) -> Result<(Destination, Vec<u8>)> {
        let look_up = || {
            let (id, source) = self.0.with(|driver| {
                let source = options.route(driver, at)?.source;
                Ok((
                    driver.look_up(source, at, &options.private_data)?,
                    source.ip(),
                ))
            })?;
            let found = self.await_answer(id, at.ip(), options, |exchange| {
                let (qpn, qkey) = exchange.found?;
                let destination =
                    Destination::new(Address::new(at.ip()).source(source), qpn.value());
                Some((destination.qkey(qkey), exchange.private.clone()))
            });
            self.0.with(|driver| driver.close_exchange(id));
            found
        };
        look_up().map_err(|error: Error| error.during(format_args!("cannot look up {at}")))
    }

    /// Waits until `answer` finds one, the exchange ends or the peer proves to be out of reach.
    fn await_answer<T>(
        &self,
        id: CommId,
        peer: IpAddr,
        options: &CmOptions,
        answer: impl Fn(&Exchange) -> Option<T>,
    ) -> Result<T> {
        let (peer, timeout) = (
            peer.to_canonical(),
            options.timeout.unwrap_or(USUAL_TIMEOUT),
        );
        let since = self.0.with(|driver| driver.now());
        let outcome = self.0.wait_for_peer(timeout, |driver| {
            let Some(exchange) = driver.exchanges.get(&id) else {
                return Some(Err(Error::invalid("the QP was reset meanwhile")));
            };
            let ending = || exchange.ending.as_ref().map(Error::of_ending);
            let failure = || ending().or_else(|| driver.given_up(peer));
            answer(exchange).map(Ok).or_else(|| failure().map(Err))
        });
        let unanswered = || Error::timed_out("no answer", timeout).with_rule(Rule::CmUnanswered);
        outcome
            .unwrap_or_else(|| Err(unanswered()))
            .map_err(|error| {
                if error.rule() != Some(Rule::CmUnanswered.id()) {
                    return error;
                }
                error.because(self.0.with(|driver| driver.why_silent(Some(peer), since)))
            })
    }
}

impl QueuePair {
    /// Connects an RC, UC or sending XRC queue pair in INIT to a listener, and returns the peer's private data,
    /// padded with zeros. If the peer refuses, the queue pair stays in INIT for another attempt.
    ///
    /// As with RDMA-CM, the queue pair lets the peer write, read and use atomics; regions decide.
    pub fn connect(&self, to: SocketAddr, options: &CmOptions) -> Result<Vec<u8>> {
        let connect = || {
            if self.transport() == Transport::Ud {
                return Err(Error::invalid(
                    "a UD QP has no connection; look its peer up instead",
                ));
            }
            let id = self.device.0.with(|driver| {
                let route = Route {
                    transport: self.transport(),
                    ..options.route(driver, to)?
                };
                let offer = options.offer(self, driver.pick_psn());
                driver.connect(route, offer)
            })?;
            self.await_establishment(id, to.ip(), options)
        };
        connect().map_err(|error| error.during(format_args!("cannot connect to {to}")))
    }

    fn await_establishment(
        &self,
        id: CommId,
        peer: IpAddr,
        options: &CmOptions,
    ) -> Result<Vec<u8>> {
        let established =
            |exchange: &Exchange| exchange.established.then(|| exchange.private.clone());
        (self.device.await_answer(id, peer, options, established))
            .inspect_err(|_| self.device.0.with(|driver| driver.withdraw(self.qpn, id)))
    }

    /// Tells the peer that the connection is over, if it is not already, and flushes the work that
    /// is left. It does not wait.
    pub fn disconnect(&self) -> Result<()> {
        self.device.0.with(|driver| driver.disconnect(self.qpn))
    }

    /// Waits up to `timeout` until the connection has been ended by either side. It fails if
    /// something else ends it.
    pub fn wait_for_disconnect(&self, timeout: Duration) -> Result<()> {
        let ended = self.device.0.wait_for(timeout, |driver| {
            let ending = match driver.connection_of(self.qpn) {
                Ok(id) => driver.exchanges.get(&id)?.ending.as_ref()?,
                Err(error) => return Some(Err(error)),
            };
            Some(if ending.is_failure() {
                Err(Error::of_ending(ending))
            } else {
                Ok(())
            })
        });
        ended.unwrap_or_else(|| Err(Error::timed_out("no disconnect", timeout)))
    }
}

/// A port on which requests arrive, at all of the device's addresses. Dropping it rejects those that wait.
#[derive(Debug)]
pub struct Listener {
    device: Device,
    service: ServiceId,
}

impl Listener {
    /// Its port.
    pub fn port(&self) -> u16 {
        self.service.port()
    }

    /// Takes the oldest request, sleeping up to `timeout` until there is one.
    pub fn next_request(&self, timeout: Duration) -> Result<Request> {
        let runner = &self.device.0;
        match runner.wait_for_peer(timeout, |driver| driver.next_request(self.service)) {
            Some((inner, transport)) => Ok(Request {
                device: self.device.clone(),
                inner,
                transport,
                is_connected: false,
            }),
            None => {
                let cause = runner
                    .with(|driver| driver.why_silent(None, driver.now().saturating_sub(timeout)));
                Err(Error::timed_out("no request", timeout).because(cause))
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.device
            .0
            .with(|driver| driver.stop_listening(self.service));
    }
}

/// A peer's request for a connection, or its lookup. Dropping it rejects it.
#[derive(Debug)]
pub struct Request {
    device: Device,
    inner: cm::Request,
    transport: Transport,
    /// A queue pair has taken the connection over.
    is_connected: bool,
}

impl Request {
    getters! {
        /// The kind of queue pair that can accept it: UD for a lookup.
        transport: Transport;
    }

    /// Who asks.
    pub fn peer(&self) -> SocketAddr {
        self.inner.peer
    }

    /// Which of our addresses was asked.
    pub fn local(&self) -> IpAddr {
        self.inner.local
    }

    /// What the peer sent with it, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.inner.private
    }

    /// Connects a queue pair in INIT and waits until the peer has confirmed, as
    /// [`QueuePair::connect`] does. A lookup is answered with the queue pair's QPN and Q_Key.
    pub fn accept(mut self, qp: &QueuePair, options: &CmOptions) -> Result<()> {
        let (id, peer) = (self.inner.id, self.peer());
        let mut accept = || {
            self.device.check_owns(&qp.device, "QP")?;
            if qp.transport() != self.transport {
                let why = format!(
                    "it asks for {}, and the QP is {}",
                    self.transport,
                    qp.transport()
                );
                return Err(Error::invalid(why));
            }
            self.device.0.with(|driver| {
                let offer = options.offer(qp, driver.pick_psn());
                driver.accept(id, self.transport, offer)
            })?;
            if self.transport == Transport::Ud {
                return Ok(());
            }
            self.is_connected = true;
            qp.await_establishment(id, peer.ip(), options).map(drop)
        };
        accept().map_err(|error| error.during(format_args!("cannot accept {peer}")))
    }

    /// Refuses it, with up to 148 bytes for the peer's program, or 136 for a lookup.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.device.0.with(|driver| {
            driver.check_open(self.inner.id)?;
            let (now, reason) = (driver.now(), RejectReason::APPLICATION);
            (driver
                .endpoint
                .management
                .manager
                .reject(now, self.inner.id, reason, private_data))
            .map_err(Explain::explain)
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.is_connected {
            self.device
                .0
                .with(|driver| driver.close_exchange(self.inner.id));
        }
    }
}
