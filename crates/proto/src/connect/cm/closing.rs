//! Rejecting, disconnecting and time-wait.

use std::time::Duration;

use super::table::{Connection, Key};
use super::*;
use crate::wire::cm::{Drep, Dreq, Private, Rej, SidrStatus};

impl Manager {
    /// Refuses a request, a REP or a lookup. Applications give [`RejectReason::APPLICATION`].
    pub fn reject(
        &mut self,
        now: Duration,
        id: CommId,
        reason: RejectReason,
        private: &[u8],
    ) -> Result<(), Error> {
        let allowed = [
            State::ReqReceived,
            State::RepReceived,
            State::LookupReceived,
        ];
        let connection = self.called(id, "reject", &allowed)?;
        let mut farewell = self.farewell(&connection, reason);
        match &mut farewell {
            Some(Message::Rej(rej)) => rej.private = Private::new(private)?,
            Some(Message::SidrRep(reply)) => reply.private = Private::new(private)?,
            _ => {}
        }
        self.end(now, connection, farewell, Ending::Withdrawn);
        Ok(())
    }

    /// Ends a connection in whatever state it is. [`Event::Ended`] follows, unless it has come.
    pub fn disconnect(&mut self, now: Duration, id: CommId) -> Result<(), Error> {
        let connection = self
            .table
            .get(id)
            .ok_or(Error::UnknownConnection(id))?
            .clone();
        match connection.state() {
            State::DreqSent | State::TimeWait => {}
            State::Established => {
                let mad = Mad::new(self.rng.u64(..), connection.dreq());
                self.send_with_retries(now, connection, State::DreqSent, mad);
            }
            // Only this reason lets the peer find a connection whose ID we do not know.
            State::ReqSent => {
                self.abandon(now, connection, RejectReason::TIMEOUT, Ending::Withdrawn)
            }
            _ => self.abandon(
                now,
                connection,
                RejectReason::APPLICATION,
                Ending::Withdrawn,
            ),
        }
        Ok(())
    }

    pub(super) fn on_rej(&mut self, arrival: &Arrival, rej: &Rej) -> Result<(), Refusal> {
        let key = rej
            .sender_guid()
            .map(|guid| Key::Id(arrival.source, guid, rej.local_id));
        let connection = match key.and_then(|key| self.table.find(key)) {
            Some(connection) => connection.clone(),
            // Every process of an address gets such a REJ, and at most one has had the REQ.
            None if rej.remote_id == CommId(0) => {
                return Err(Refusal::NothingToWithdraw(rej.local_id));
            }
            None => self.addressed(arrival, true)?,
        };
        if connection.state() == State::ReqSent
            && rej.reason == RejectReason::BAD_SERVICE_ID
            && self.wait_for_listener(arrival.now, &connection)
        {
            return Ok(());
        }
        let ending = match connection.state() {
            State::TimeWait | State::LookupSent | State::LookupReceived => {
                return Err(arrival.untimely(&connection));
            }
            State::DreqSent => Ending::Disconnected,
            _ => Ending::Rejected {
                reason: rej.reason,
                private: rej.private.to_vec(),
            },
        };
        self.end(arrival.now, connection, None, ending);
        Ok(())
    }

    /// Sets the timer to repeat a request that found no listener, unless its time is up.
    pub(super) fn wait_for_listener(&mut self, now: Duration, request: &Connection) -> bool {
        let waited = request.time_in_state(now);
        if waited >= self.pace.scale(self.config.listener_timeout) {
            return false;
        }
        let mut again = request.clone();
        again.times_sent = 0;
        let pause = waited.max(self.pace.scale(Duration::from_millis(10)));
        self.table.store(now, again, request.state(), Some(pause));
        true
    }

    /// The DREQ or REJ that would end a connection, for another process to send if this one is
    /// killed. `None` for a lookup, and once the connection is over.
    pub fn last_message_of(&self, id: CommId) -> Option<Transmit> {
        let connection = self.table.get(id)?;
        let rej = |reason| {
            Some(Mad::new(
                connection.transaction,
                self.farewell(connection, reason)?,
            ))
        };
        let mad = match connection.state() {
            State::ReqSent => rej(RejectReason::TIMEOUT)?,
            State::ReqReceived => rej(RejectReason::APPLICATION)?,
            State::RepSent | State::RepReceived | State::Established | State::DreqSent => {
                Mad::new(!connection.transaction, connection.dreq())
            }
            State::LookupSent | State::LookupReceived | State::TimeWait => return None,
        };
        Some(Transmit {
            source: connection.local,
            destination: connection.peer,
            mad,
        })
    }

    /// Sends another manager's messages, once.
    pub fn relay(&mut self, transmits: Vec<Transmit>) {
        self.transmits.extend(transmits);
    }

    pub(super) fn on_dreq(&mut self, arrival: &Arrival, dreq: &Dreq) -> Result<(), Refusal> {
        let drep = Drep {
            local_id: dreq.remote_id,
            remote_id: dreq.local_id,
            ..Drep::default()
        };
        let found = self.table.get(dreq.remote_id);
        let Some(connection) = found.filter(|c| c.remote_id == dreq.local_id).cloned() else {
            self.reply(arrival, drep);
            return Err(Refusal::NothingToDisconnect(dreq.remote_id));
        };
        let ending = match connection.state() {
            State::TimeWait => return Err(self.repeat(arrival, Some(drep.into()))),
            State::RepSent | State::RepReceived | State::Established => Ending::PeerDisconnected,
            State::DreqSent => Ending::Disconnected,
            _ => return Err(arrival.untimely(&connection)),
        };
        if dreq.remote_qpn != connection.qpn {
            return Err(Refusal::WrongQpn {
                expected: connection.qpn,
                actual: dreq.remote_qpn,
            });
        }
        self.reply(arrival, drep);
        self.end(arrival.now, connection, None, ending);
        Ok(())
    }

    pub(super) fn on_drep(&mut self, arrival: &Arrival) -> Result<(), Refusal> {
        let connection = self.addressed(arrival, true)?;
        if connection.state() != State::DreqSent {
            return Err(arrival.untimely(&connection));
        }
        self.end(arrival.now, connection, None, Ending::Disconnected);
        Ok(())
    }

    /// One DREQ is enough for a peer that has most likely forgotten the connection.
    pub(super) fn end_stale(&mut self, now: Duration, old: Connection) {
        match old.state() {
            State::DreqSent => self.end(now, old, None, Ending::Disconnected),
            State::Established => {
                let mad = Mad::new(self.rng.u64(..), old.dreq());
                self.send(&old, mad);
                self.end(now, old, None, Ending::Stale);
            }
            _ => self.abandon(now, old, RejectReason::STALE_CONNECTION, Ending::Stale),
        }
    }

    pub(super) fn abandon(
        &mut self,
        now: Duration,
        connection: Connection,
        reason: RejectReason,
        ending: Ending,
    ) {
        let farewell = self.farewell(&connection, reason);
        self.end(now, connection, farewell, ending);
    }

    /// What tells the peer that an exchange will not be finished.
    fn farewell(&self, connection: &Connection, reason: RejectReason) -> Option<Message> {
        let subject = match connection.state() {
            State::ReqReceived => Subject::Req,
            State::RepReceived => Subject::Rep,
            State::ReqSent | State::RepSent => Subject::Other,
            State::LookupReceived => {
                return Some(connection.sidr_rep(SidrStatus::of(reason)).into());
            }
            _ => return None,
        };
        Some(self.rej(connection, subject, reason).into())
    }

    pub(super) fn rej(
        &self,
        connection: &Connection,
        subject: Subject,
        reason: RejectReason,
    ) -> Rej {
        let rej = Rej {
            local_id: connection.id,
            remote_id: connection.remote_id,
            subject,
            reason,
            ..Rej::default()
        };
        match reason {
            RejectReason::TIMEOUT => rej.with_info(self.guid.to_be_bytes()),
            _ => rej,
        }
    }

    /// Enters time-wait. Our last message may be lost, so it is kept for the peer's retransmission.
    pub(super) fn end(
        &mut self,
        now: Duration,
        mut connection: Connection,
        last_word: Option<Message>,
        ending: Ending,
    ) {
        connection.last_sent = last_word.map(|message| Mad::new(connection.transaction, message));
        let mut wait = self.bounded_time(connection.req.ack_timeout);
        if let Some(mad) = connection.last_sent {
            self.send(&connection, mad);
            wait += 2 * connection.retransmit_after;
        }
        self.events.push_back(Event::Ended(connection.id, ending));
        self.table
            .store(now, connection, State::TimeWait, Some(wait));
    }
}

impl Connection {
    fn dreq(&self) -> Dreq {
        Dreq {
            local_id: self.id,
            remote_id: self.remote_id,
            remote_qpn: self.peer_qpn,
            ..Dreq::default()
        }
    }
}
