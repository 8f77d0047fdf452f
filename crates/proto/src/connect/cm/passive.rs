//! The side that listens.

use std::net::SocketAddr;
use std::time::Duration;

use super::table::{Connection, Key};
use super::*;
use crate::wire::cm::{
    IpHeader, PortSpace, Private, QpAttributes, Rej, Rep, Req, ServiceId, UnusableReq,
    qp_attributes,
};
use crate::wire::{DEFAULT_PKEY, Mtu, Psn, Qpn, Transport};

const FULL_MEMBER: u16 = 0x8000;
const FAILOVER_UNSUPPORTED: u8 = 1;

impl Manager {
    pub fn listen(&mut self, on: Listen) -> Result<(), Error> {
        self.listeners
            .insert(on)
            .then_some(())
            .ok_or(Error::AlreadyListening)
    }

    /// Connections that have already been requested go on.
    pub fn stop_listening(&mut self, on: Listen) {
        self.listeners.remove(&on);
    }

    /// Queues the REP. Apply the attributes before sending it: data may overtake the RTU.
    pub fn accept(
        &mut self,
        now: Duration,
        id: CommId,
        offer: Offer,
    ) -> Result<QpAttributes, Error> {
        let mut connection = self.called(id, "accept", &[State::ReqReceived])?;
        let rep = Rep {
            rnr_retry: offer.checked_rnr_retry()?,
            private: Private::new(offer.private)?,
            ..self.rep(id, &connection.req, &offer)
        };
        let pair = qp_attributes(&connection.req, &rep).map_err(Objection::from)?;
        connection.qpn = offer.qpn;
        let mad = Mad {
            ece_options: offer.ece.options,
            ..Mad::new(connection.transaction, rep)
        };
        self.send_with_retries(now, connection, State::RepSent, mad);
        Ok(pair.passive)
    }

    /// Data has arrived on an accepted connection's queue pair, which is as good as the RTU.
    /// In any other state this does nothing.
    pub fn notify_established(&mut self, now: Duration, id: CommId) {
        if let Ok(mut connection) = self.called(id, "notify", &[State::RepSent]) {
            connection.last_sent = None;
            self.become_established(now, connection);
        }
    }

    fn rep(&self, id: CommId, req: &Req, offer: &Offer) -> Rep {
        let depth = self.config.read_depth;
        let has_alternate = !req.alternate_path.starts_with(&[0, 0]);
        Rep {
            local_id: id,
            remote_id: req.local_id,
            // A client with a QP of rdma_cm's fails on any vendor but its own, or none.
            ece_vendor: match offer.ece.vendor {
                0 => 0,
                _ => req.ece_vendor,
            },
            starting_psn: offer.receive_psn,
            // The peer issues this many unchecked, so more than it asked for can fail its device.
            responder_resources: offer
                .responder_resources
                .min(depth)
                .min(req.initiator_depth),
            initiator_depth: offer
                .initiator_depth
                .min(depth)
                .min(req.responder_resources),
            target_ack_delay: self.pace.scale_code(ACK_DELAY),
            failover: if has_alternate {
                FAILOVER_UNSUPPORTED
            } else {
                0
            },
            flow_control: offer.flow_control,
            rnr_retry: offer.rnr_retry,
            srq: offer.srq,
            guid: self.guid,
            ..Rep::default()
        }
        .with_qpn_for(req, offer.qpn)
    }

    pub(super) fn on_req(&mut self, arrival: &Arrival, req: &Req) -> Result<(), Refusal> {
        let key = Key::Id(arrival.source, req.guid, req.local_id);
        let known = self.table.find(key).cloned();
        let admitted = match known {
            Some(known) if known.is_repeated_by(req, arrival.now, self.pace) => {
                return Err(self.repeat(arrival, known.reply_to_duplicate()));
            }
            Some(old) if old.state() != State::TimeWait => {
                self.end_stale(arrival.now, old);
                self.table.forget(key);
                Err(Objection::Stale(req.qpn))
            }
            _ => self.admit(arrival, req, key),
        };
        admitted.map_err(|objection| {
            self.reply(arrival, rej_of_req(req, objection));
            arrival.rejected(objection)
        })
    }

    fn admit(&mut self, arrival: &Arrival, req: &Req, key: Key) -> Result<(), Objection> {
        self.check_peer_qp(arrival.now, arrival.source, req.guid, req.qpn)?;
        self.check_listener(req.service, PortSpace::Tcp)?;
        check_path(arrival, req)?;
        let (transport, mtu) = req.transport_and_mtu()?;
        if transport == Transport::Xrc && !self.config.has_xrc {
            return Err(UnusableReq::Transport(req.transport_code).into());
        }
        self.check_mtu(mtu)?;
        let (mut connection, request) = self.incoming(arrival, req.service, &req.private)?;
        let any_offer = Offer::new(Qpn::default(), Psn::default());
        let mut attributes = qp_attributes(req, &self.rep(request.id, req, &any_offer))?.passive;
        attributes.peer_ece.options = arrival.ece_options;
        connection.req = *req;
        connection.peer_qpn = req.qpn;
        connection.max_retries = req.max_retries;
        connection.retransmit_after = self.bounded_time(req.local_response_timeout);
        self.table.assign(key, &mut connection);
        self.table
            .assign(Key::Qp(arrival.source, req.guid, req.qpn), &mut connection);
        self.table.store(
            arrival.now,
            connection,
            State::ReqReceived,
            Some(APPLICATION_TIMEOUT),
        );
        self.events.push_back(Event::Requested(request, attributes));
        Ok(())
    }

    pub(super) fn check_listener(
        &self,
        service: ServiceId,
        space: PortSpace,
    ) -> Result<(), Objection> {
        let listens = |on| self.listeners.contains(&on);
        let heard = match service.space() {
            None => listens(Listen::Service(service)),
            Some(asked) => {
                [space, PortSpace::Ib].contains(&asked)
                    && (listens(Listen::Service(service)) || listens(Listen::AnyPort))
            }
        };
        heard.then_some(()).ok_or(Objection::NoListener(service))
    }

    pub(super) fn check_mtu(&self, asked: Mtu) -> Result<(), Objection> {
        let most = self.config.mtu;
        (asked <= most)
            .then_some(())
            .ok_or(Objection::Mtu { asked, most })
    }

    /// What a REQ and a SIDR_REQ have in common.
    pub(super) fn incoming<const N: usize>(
        &mut self,
        arrival: &Arrival,
        service: ServiceId,
        private: &Private<N>,
    ) -> Result<(Connection, Request), Objection> {
        let (local, peer) = (arrival.destination, arrival.source);
        let (port, private) = match service.space() {
            None => (0, &private[..]),
            Some(_) => match IpHeader::parse(private)? {
                (header, rest) if header.destination.to_canonical() == local => {
                    (header.source.port(), rest)
                }
                (header, _) => {
                    return Err(Objection::Destination {
                        named: header.destination,
                        packet: local,
                    });
                }
            },
        };
        if self.table.half_open() >= self.config.max_half_open {
            return Err(Objection::TooManyHalfOpen(self.config.max_half_open));
        }
        let id = self.fresh_id()?;
        let mut connection = Connection::new(id, local, peer, service, self.pace);
        connection.remote_id = arrival.sender_id;
        connection.transaction = arrival.transaction;
        let peer = SocketAddr::new(peer, port);
        Ok((
            connection,
            Request {
                id,
                service,
                local,
                peer,
                private: private.to_vec(),
            },
        ))
    }

    pub(super) fn on_rtu(&mut self, arrival: &Arrival) -> Result<(), Refusal> {
        let connection = self.addressed(arrival, true)?;
        match connection.state() {
            State::RepSent => self.notify_established(arrival.now, connection.id),
            State::Established => return Err(self.repeat(arrival, None)),
            _ => return Err(arrival.untimely(&connection)),
        }
        Ok(())
    }
}

impl Connection {
    /// Hardware that restarts often sends an identical REQ, but no retransmitted copy is in flight this long.
    fn is_repeated_by(&self, req: &Req, now: Duration, pace: Pace) -> bool {
        let in_flight = timeout_of(pace.scale_code(RESPONSE_TIMEOUT));
        let long_established =
            self.state() == State::Established && self.time_in_state(now) > in_flight;
        self.req == *req && !long_established
    }
}

pub(super) fn check_pkey(pkey: u16) -> Result<(), Objection> {
    (pkey | FULL_MEMBER == DEFAULT_PKEY)
        .then_some(())
        .ok_or(Objection::Pkey(pkey))
}

/// Data goes to the REQ's GID, so one that is not the sender's would aim us at a third party.
fn check_path(arrival: &Arrival, req: &Req) -> Result<(), Objection> {
    check_pkey(req.pkey)?;
    let ends = [
        ("local", req.local_gid, arrival.source),
        ("remote", req.remote_gid, arrival.destination),
    ];
    match ends
        .into_iter()
        .find(|&(_, gid, packet)| gid.ip() != packet)
    {
        Some((which, gid, packet)) => Err(Objection::Gid { which, gid, packet }),
        None => Ok(()),
    }
}

fn rej_of_req(req: &Req, objection: Objection) -> Rej {
    let rej = Rej {
        remote_id: req.local_id,
        reason: objection.reason(),
        ..Rej::default()
    };
    match objection {
        Objection::Mtu { most, .. } => rej.with_info([most.code() << 4]),
        _ => rej,
    }
}
