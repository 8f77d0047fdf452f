//! The side that sends the REQ.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use super::table::{Connection, Key};
use super::*;
use crate::wire::cm::{IpHeader, PortSpace, Rep, Req, Rtu, ServiceId, flow_label, qp_attributes};
use crate::wire::{DEFAULT_PKEY, Qpn};

const SOURCE_PORTS: Range<u16> = 32768..61000;
/// The LID of a path that is routed by GID.
const PERMISSIVE_LID: u16 = 0xffff;
const HOP_LIMIT: u8 = 64;

impl Manager {
    /// For one that connects many times to a simulated design. Hardware responds at once, and may
    /// ignore REQs after each connection for as long as our REQ's timeout.
    pub fn use_short_timeouts(&mut self) {
        self.timeouts = [6, 2];
    }

    /// Sends a REQ. [`Event::Accepted`] or [`Event::Ended`] follows.
    pub fn connect(&mut self, now: Duration, route: Route, offer: Offer) -> Result<CommId, Error> {
        let (mut connection, header) = self.open(route.source, route.destination, route.space)?;
        self.check_mtu(route.mtu)?;
        connection.qpn = offer.qpn;
        let [response_timeout, lifetime] = self.timeouts.map(|code| self.pace.scale_code(code));
        connection.retransmit_after = timeout_of(response_timeout) + 2 * timeout_of(lifetime);
        connection.req = Req {
            local_id: connection.id,
            service: connection.service,
            guid: self.guid,
            qpn: offer.qpn,
            responder_resources: offer.responder_resources.min(self.config.read_depth),
            initiator_depth: offer.initiator_depth.min(self.config.read_depth),
            remote_response_timeout: response_timeout,
            ece_vendor: offer.ece.vendor,
            flow_control: offer.flow_control,
            starting_psn: offer.receive_psn,
            local_response_timeout: response_timeout,
            retry_count: Error::unless_within("retry count", route.retry_count, 7)?,
            pkey: DEFAULT_PKEY,
            mtu_code: route.mtu.code(),
            rnr_retry: offer.checked_rnr_retry()?,
            max_retries: MAX_RETRIES,
            srq: offer.srq,
            local_lid: PERMISSIVE_LID,
            remote_lid: PERMISSIVE_LID,
            local_gid: connection.local.into(),
            remote_gid: connection.peer.into(),
            flow_label: flow_label(header.source.port(), route.destination.port()),
            traffic_class: route.traffic_class,
            hop_limit: HOP_LIMIT,
            ack_timeout: Error::unless_within("ACK timeout", route.ack_timeout, 31)?,
            private: header.with(offer.private)?,
            ..Req::default().with_transport(route.transport)
        };
        let (id, mad) = (
            connection.id,
            Mad {
                ece_options: offer.ece.options,
                ..Mad::new(connection.transaction, connection.req)
            },
        );
        self.send_with_retries(now, connection, State::ReqSent, mad);
        Ok(id)
    }

    /// Sends the RTU, once the queue pair has the attributes of [`Event::Accepted`].
    pub fn establish(&mut self, now: Duration, id: CommId) -> Result<(), Error> {
        let mut connection = self.called(id, "establish", &[State::RepReceived])?;
        let rtu = Rtu {
            local_id: id,
            remote_id: connection.remote_id,
            ..Rtu::default()
        };
        let mad = Mad::new(connection.transaction, rtu);
        connection.last_sent = Some(mad);
        self.send(&connection, mad);
        self.become_established(now, connection);
        Ok(())
    }

    pub(super) fn open(
        &mut self,
        source: SocketAddr,
        destination: SocketAddr,
        space: PortSpace,
    ) -> Result<(Connection, IpHeader), Error> {
        let (from, to) = (source.ip().to_canonical(), destination.ip().to_canonical());
        if from.is_ipv4() != to.is_ipv4() {
            return Err(Error::MixedFamilies { from, to });
        }
        let port = match source.port() {
            0 => self.rng.u16(SOURCE_PORTS),
            port => port,
        };
        let service = ServiceId::new(space, destination.port());
        let mut connection = Connection::new(self.fresh_id()?, from, to, service, self.pace);
        connection.transaction = self.rng.u64(..);
        let header = IpHeader {
            source: SocketAddr::new(from, port),
            destination: to,
        };
        Ok((connection, header))
    }

    pub(super) fn on_rep(&mut self, arrival: &Arrival, rep: &Rep) -> Result<(), Refusal> {
        let mut connection = self.addressed(arrival, true)?;
        match connection.state() {
            State::ReqSent => {}
            State::RepReceived | State::Established | State::TimeWait
                if connection.req.guid == self.guid =>
            {
                return Err(self.repeat(arrival, connection.reply_to_duplicate()));
            }
            _ => return Err(arrival.untimely(&connection)),
        }
        connection.remote_id = rep.local_id;
        connection.peer_qpn = rep.qpn_for(&connection.req);
        connection.last_sent = None;
        match self.check_rep(arrival, &connection, rep) {
            Ok(accepted) => {
                let key = Key::Qp(connection.peer, rep.guid, connection.peer_qpn);
                self.table.assign(key, &mut connection);
                self.table.assign(
                    Key::Id(connection.peer, rep.guid, rep.local_id),
                    &mut connection,
                );
                self.table.store(
                    arrival.now,
                    connection,
                    State::RepReceived,
                    Some(APPLICATION_TIMEOUT),
                );
                self.events.push_back(accepted);
                Ok(())
            }
            Err(objection) => {
                let rej = self.rej(&connection, Subject::Rep, objection.reason());
                self.end(
                    arrival.now,
                    connection,
                    Some(rej.into()),
                    Ending::BadReply(objection),
                );
                Err(arrival.rejected(objection))
            }
        }
    }

    fn check_rep(
        &mut self,
        arrival: &Arrival,
        connection: &Connection,
        rep: &Rep,
    ) -> Result<Event, Objection> {
        self.check_peer_qp(arrival.now, connection.peer, rep.guid, connection.peer_qpn)?;
        // The ACK timeout includes this, and the usual 134 ms are too long to simulate.
        let target_ack_delay = rep
            .target_ack_delay
            .min(self.pace.scale_code(rep.target_ack_delay));
        let rep = &Rep {
            target_ack_delay,
            ..*rep
        };
        // Its depth is accepted even if it is more than we offered, as a stock perftest server's is.
        let mut attributes = qp_attributes(&connection.req, rep)?.active;
        attributes.max_rd_atomic = attributes.max_rd_atomic.min(self.config.read_depth);
        attributes.peer_ece.options = arrival.ece_options;
        Ok(Event::Accepted {
            id: connection.id,
            attributes,
            private: rep.private.to_vec(),
        })
    }

    /// A peer that offers a queue pair to which we are connected has forgotten that connection.
    pub(super) fn check_peer_qp(
        &mut self,
        now: Duration,
        peer: IpAddr,
        guid: u64,
        qpn: Qpn,
    ) -> Result<(), Objection> {
        if !qpn.is_ordinary() {
            return Err(Objection::Qpn(qpn));
        }
        let Some(old) = self.table.find(Key::Qp(peer, guid, qpn)).cloned() else {
            return Ok(());
        };
        // If we were closing it anyway, only the DREP is missing.
        let closing = old.state() == State::DreqSent;
        self.end_stale(now, old);
        if closing {
            Ok(())
        } else {
            Err(Objection::Stale(qpn))
        }
    }
}

impl Offer<'_> {
    pub(super) fn checked_rnr_retry(&self) -> Result<u8, Error> {
        Error::unless_within("RNR retry count", self.rnr_retry, 7)
    }
}
