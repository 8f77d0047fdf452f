//! Queue pair 1: joins the connection manager to the engine. It does no I/O.
//!
//! Each method stands in for the engine's of the same name, and serves both. Messages to queue
//! pair 1 pass the engine's rules but need no receive, so they take none of the caller's keys.

use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::connect::cm::{self, Manager, Offer};
use crate::rules::delivery::DELIVERY_CHECKS;
use crate::rules::{self, Access, Facts, QpState, Violation};
use crate::transport::{
    Address, Engine, Outbox, Outcome, Parts, Path, QpAttributes, QpChange, Route, VerbError,
    Verdict,
};
use crate::wire::cm::{self as messages, CommId, MANAGEMENT_QKEY, Mad, Message, RejectReason};
use crate::wire::{self, DEFAULT_PKEY, Icrc, Opcode, Packet, Psn, Qpn, Transport};

/// Why a queue pair could not be connected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Manager(#[from] cm::Error),
    #[error(transparent)]
    Engine(#[from] VerbError),
}

/// The connection manager, tied to the engine's queue pairs.
#[derive(Debug)]
pub struct Management {
    /// For what touches no queue pair: listening, rejecting and lookups.
    pub manager: Manager,
    /// The queue pair of each connection that has not ended.
    qps: FxHashMap<CommId, Qpn>,
    /// Accepted connections, which the first data establishes if the RTU is lost.
    awaiting_rtu: FxHashMap<Qpn, CommId>,
    psn: Psn,
    /// What a REQ asks the peer to use, in place of its route's.
    pub traffic_class: Option<u8>,
    /// How the last message came from each peer's communication ID, for our next to follow.
    arrivals: FxHashMap<(IpAddr, CommId), Path>,
    /// The REQs of accepted queue pairs that the engine does not have yet.
    unopened: FxHashMap<Qpn, Path>,
}

/// The destination QPN of a packet that is long enough to have one.
pub fn destination_qpn(packet: &[u8]) -> Option<Qpn> {
    let word = packet.get(4..)?.first_chunk()?;
    Some(Qpn::new(u32::from_be_bytes(*word)))
}

impl Management {
    pub fn new(config: cm::Config) -> Management {
        Management {
            manager: Manager::new(config),
            qps: FxHashMap::default(),
            awaiting_rtu: FxHashMap::default(),
            psn: Psn::default(),
            traffic_class: None,
            arrivals: FxHashMap::default(),
            unopened: FxHashMap::default(),
        }
    }

    /// Takes any packet. A message that reached the manager counts as executed, and comes with
    /// the manager's refusal if it moved nothing forward.
    #[inline]
    pub fn handle_packet(
        &mut self,
        engine: &mut Engine,
        now: Duration,
        path: &Path,
        parts: Parts<'_>,
    ) -> (Verdict, Option<cm::Refusal>) {
        let qpn = destination_qpn(parts.head);
        if qpn == Some(Qpn::MANAGEMENT) && !matches!(path.icrc, Icrc::Bad { .. }) {
            return self.handle_message(now, path, &parts.joined());
        }
        let verdict = engine.handle_parts(now, path, parts);
        if !self.awaiting_rtu.is_empty()
            && verdict.outcome != Outcome::Dropped
            && let Some(id) = qpn.and_then(|qpn| self.awaiting_rtu.remove(&qpn))
        {
            self.manager.notify_established(now, id);
        }
        (verdict, None)
    }

    fn handle_message(
        &mut self,
        now: Duration,
        path: &Path,
        bytes: &[u8],
    ) -> (Verdict, Option<cm::Refusal>) {
        let mad = match message_in(path, bytes) {
            Ok(mad) => mad,
            Err(violation) => return (Verdict::dropped(violation), None),
        };
        let executed = Verdict {
            outcome: Outcome::Executed,
            violation: None,
            reply: None,
            fatal: false,
        };
        if let Ok(mad) = Mad::parse(mad) {
            self.note_arrival(mad.message.ids().0, path);
        }
        let handled = (self.manager).handle_message(now, path.source, path.destination, mad);
        (executed, handled.err())
    }

    fn note_arrival(&mut self, id: CommId, path: &Path) {
        // A reply leaves at once, so forgetting costs at most the class of a late DREQ.
        const MAX_ARRIVALS: usize = 1 << 14;
        if self.arrivals.len() >= MAX_ARRIVALS {
            self.arrivals.clear();
            self.unopened.clear();
        }
        self.arrivals.insert((path.source, id), *path);
    }

    /// For a queue pair that the engine got only after its REP had left.
    pub fn note_opened(&mut self, engine: &mut Engine, qpn: Qpn) {
        if let Some(request) = self.unopened.remove(&qpn) {
            engine.follow(qpn, &request);
        }
    }

    fn route_of(&self, transmit: &cm::Transmit) -> Route {
        let mut address = Address::new(transmit.source, transmit.destination);
        if let Message::Req(request) = &transmit.mad.message {
            address.traffic_class = request.traffic_class;
        }
        let source_port = wire::source_port(0, Qpn::MANAGEMENT, Qpn::MANAGEMENT);
        let (route, (_, peer_id)) = (
            Route::new(&address, Qpn::MANAGEMENT, source_port),
            transmit.mad.message.ids(),
        );
        let arrival = self.arrivals.get(&(address.peer, peer_id));
        // Our first message has no ID of the peer's, and follows nothing.
        (arrival.filter(|_| peer_id != CommId(0))).map_or(route, |path| route.following(path))
    }

    /// Messages go first, so that no load delays them and an RTU precedes its data. Drain
    /// [`Self::poll_event`] before this, and call it until it leaves room in the outbox.
    pub fn poll_transmit(&mut self, engine: &mut Engine, now: Duration, outbox: &mut dyn Outbox) {
        while outbox.has_room()
            && let Some(transmit) = self.manager.poll_transmit()
        {
            let packet = transmit.packet(self.psn);
            self.psn += 1;
            let route = self.route_of(&transmit);
            // The passive side may be the first to send.
            if let Message::Rep(reply) = &transmit.mad.message
                && let Some(request) = self.arrivals.get(&(route.destination, reply.remote_id))
                && !engine.follow(reply.qpn, request)
            {
                self.unopened.insert(reply.qpn, *request);
            }
            (outbox.reserve(&route, packet.len())).copy_from_slice(&packet);
            outbox.commit();
        }
        engine.poll_transmit(now, outbox);
    }

    pub fn poll_timeout(&self, engine: &Engine) -> Option<Duration> {
        let times = [self.manager.poll_timeout(), engine.poll_timeout()];
        times.into_iter().flatten().min()
    }

    pub fn handle_timeout(&mut self, engine: &mut Engine, now: Duration) {
        self.manager.handle_timeout(now);
        engine.handle_timeout(now);
    }

    /// The manager's next event, already acted on: after `Accepted` the queue pair is in RTS and
    /// the RTU is queued (or else the REP is rejected), and after `Ended` it is in the error state.
    pub fn poll_event(&mut self, engine: &mut Engine, now: Duration) -> Option<cm::Event> {
        let event = self.manager.poll_event()?;
        match &event {
            cm::Event::Accepted { id, attributes, .. } if self.qps.contains_key(id) => {
                let answered = match apply(engine, attributes) {
                    Ok(()) => self.manager.establish(now, *id),
                    Err(error) => {
                        tracing::warn!("QP {} cannot take its REP: {error}", attributes.qpn);
                        self.manager.reject(now, *id, RejectReason::NO_QP, &[])
                    }
                };
                // A REJ or a DREQ came in the same batch as the REP, and its event follows.
                answered.unwrap_or_else(|error| tracing::debug!("{error}"));
            }
            cm::Event::Established(id) => {
                if let Some(qpn) = self.qps.get(id) {
                    self.awaiting_rtu.remove(qpn);
                }
            }
            cm::Event::Ended(id, _) => self.release(engine, *id),
            _ => {}
        }
        Some(event)
    }

    /// Sends a REQ for the offer's queue pair, which is in RESET or INIT.
    pub fn connect(
        &mut self,
        now: Duration,
        mut route: cm::Route,
        offer: Offer,
    ) -> Result<CommId, cm::Error> {
        route.traffic_class = self.traffic_class.unwrap_or(route.traffic_class);
        let id = self.manager.connect(now, route, offer)?;
        self.qps.insert(id, offer.qpn);
        Ok(id)
    }

    /// Takes the offer's queue pair from RESET or INIT to RTS, and queues the REP. The queue pair
    /// must be of the transport that was requested.
    pub fn accept(
        &mut self,
        engine: &mut Engine,
        now: Duration,
        id: CommId,
        offer: Offer,
    ) -> Result<messages::QpAttributes, Error> {
        check_unconnected(engine, offer.qpn)?;
        let attributes = self.manager.accept(now, id, offer)?;
        if let Err(error) = apply(engine, &attributes) {
            self.manager.disconnect(now, id)?;
            return Err(error.into());
        }
        self.qps.insert(id, offer.qpn);
        self.awaiting_rtu.insert(offer.qpn, id);
        Ok(attributes)
    }

    /// Ends a connection in any state. Its queue pair goes to the error state at once and is not
    /// touched again, so it may be reset or destroyed.
    pub fn disconnect(&mut self, engine: &mut Engine, now: Duration, id: CommId) {
        self.release(engine, id);
        self.abandon(now, id);
    }

    /// Like [`Self::disconnect`], but leaves the queue pair as it is, and its work unflushed.
    pub fn abandon(&mut self, now: Duration, id: CommId) {
        self.forget(id);
        let _it_may_be_long_over = self.manager.disconnect(now, id);
    }

    fn forget(&mut self, id: CommId) -> Option<Qpn> {
        let qpn = self.qps.remove(&id)?;
        self.awaiting_rtu.remove(&qpn);
        Some(qpn)
    }

    /// A queue pair that never left INIT stays there, with its receives, for another attempt.
    fn release(&mut self, engine: &mut Engine, id: CommId) {
        if let Some(qpn) = self.forget(id)
            && check_unconnected(engine, qpn).is_err()
        {
            let _it_may_be_destroyed = engine.modify_qp(qpn, &QpChange::to(QpState::Error));
        }
    }
}

/// The MAD of a packet to queue pair 1.
fn message_in<'a>(path: &Path, bytes: &'a [u8]) -> Result<&'a [u8], Violation> {
    let packet = Packet::parse(bytes)?;
    let facts = Facts {
        transport: Some(Transport::Ud),
        pkey: Some(DEFAULT_PKEY),
        qkey: Some(MANAGEMENT_QKEY),
        ..Facts::default()
    };
    rules::apply(&DELIVERY_CHECKS, &packet, &facts)?;
    match packet.opcode() {
        _ if path.destination.is_multicast() => Err(Violation::NotOurAddress {
            actual: path.destination,
        }),
        Opcode::UD_SEND_ONLY => Ok(packet.payload),
        opcode => Err(Violation::OpcodeReserved { opcode }),
    }
}

/// The queue pair's attributes, if it is in RESET or INIT.
pub fn check_unconnected(engine: &Engine, qpn: Qpn) -> Result<QpAttributes, VerbError> {
    let status = engine.query_qp(qpn).ok_or(VerbError::NoSuchQp(qpn))?;
    match status.state {
        QpState::Reset | QpState::Init => Ok(status.attributes),
        actual => Err(VerbError::NotInState {
            assumed: QpState::Init,
            actual,
        }),
    }
}

/// Gives a queue pair what the REQ and the REP agreed on. Its RNR timer stays.
fn apply(engine: &mut Engine, agreed: &messages::QpAttributes) -> Result<(), VerbError> {
    let access = if agreed.remote_read_and_atomic {
        Access::REMOTE | Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT
    } else {
        Access::REMOTE_WRITE
    };
    let attributes = QpAttributes {
        access,
        address: Address {
            traffic_class: agreed.traffic_class,
            flow_label: agreed.flow_label,
            ..Address::new(agreed.gid.ip(), agreed.peer_gid.ip())
        },
        mtu: agreed.mtu,
        timeout: agreed.timeout,
        retry_count: agreed.retry_count,
        rnr_retry: agreed.rnr_retry,
        receive_psn: agreed.receive_psn,
        send_psn: agreed.send_psn,
        initiator_depth: agreed.max_rd_atomic,
        responder_depth: agreed.max_dest_rd_atomic,
        peer_qpn: agreed.peer_qpn,
        ..check_unconnected(engine, agreed.qpn)?
    };
    bring_up(engine, agreed.qpn, agreed.transport, &attributes)
}

/// Takes a queue pair from RESET or INIT to RTS. Receives that were posted stay.
pub fn bring_up(
    engine: &mut Engine,
    qpn: Qpn,
    transport: Transport,
    to: &QpAttributes,
) -> Result<(), VerbError> {
    let (connected, reliable) = (transport.is_connected(), transport.is_reliable());
    let steps = [
        QpChange {
            port: Some(to.port),
            pkey_index: Some(to.pkey_index),
            access: connected.then_some(to.access),
            qkey: (!connected).then_some(to.qkey),
            ..QpChange::to(QpState::Init)
        },
        QpChange {
            address: connected.then_some(to.address),
            mtu: connected.then_some(to.mtu),
            peer_qpn: connected.then_some(to.peer_qpn),
            receive_psn: connected.then_some(to.receive_psn),
            responder_depth: reliable.then_some(to.responder_depth),
            rnr_timer: reliable.then_some(to.rnr_timer),
            ..QpChange::to(QpState::ReadyToReceive)
        },
        QpChange {
            send_psn: Some(to.send_psn),
            timeout: reliable.then_some(to.timeout),
            retry_count: reliable.then_some(to.retry_count),
            rnr_retry: reliable.then_some(to.rnr_retry),
            initiator_depth: reliable.then_some(to.initiator_depth),
            ..QpChange::to(QpState::ReadyToSend)
        },
    ];
    (steps.iter()).try_for_each(|step| engine.modify_qp(qpn, step))
}
