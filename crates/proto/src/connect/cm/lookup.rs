//! SIDR: finding the UD queue pair behind a port.

use std::net::SocketAddr;
use std::time::Duration;

use super::passive::check_pkey;
use super::table::{Connection, Key};
use super::*;
use crate::wire::cm::{PortSpace, Private, SidrRep, SidrReq, SidrStatus};
use crate::wire::{DEFAULT_PKEY, Qpn};

impl Manager {
    /// Sends a SIDR_REQ. [`Event::Found`] follows if it succeeds, and [`Event::Ended`] always.
    pub fn look_up(
        &mut self,
        now: Duration,
        source: SocketAddr,
        destination: SocketAddr,
        private: &[u8],
    ) -> Result<CommId, Error> {
        let (lookup, header) = self.open(source, destination, PortSpace::Udp)?;
        let request = SidrReq {
            request_id: lookup.id,
            pkey: DEFAULT_PKEY,
            service: lookup.service,
            private: header.with(private)?,
        };
        let mad = Mad::new(lookup.transaction, request);
        self.send_with_retries(now, lookup, State::LookupSent, mad);
        Ok(request.request_id)
    }

    /// A Linux peer wants the Q_Key to be [`DATAGRAM_QKEY`](crate::wire::cm::DATAGRAM_QKEY).
    pub fn answer_lookup(
        &mut self,
        now: Duration,
        id: CommId,
        qpn: Qpn,
        qkey: u32,
        private: &[u8],
    ) -> Result<(), Error> {
        let lookup = self.called(id, "answer a lookup", &[State::LookupReceived])?;
        let private = Private::new(private)?;
        let reply = SidrRep {
            qpn,
            qkey,
            private,
            ..lookup.sidr_rep(SidrStatus::SUCCESS)
        };
        self.end(now, lookup, Some(reply.into()), Ending::Answered);
        Ok(())
    }

    pub(super) fn on_sidr_req(
        &mut self,
        arrival: &Arrival,
        request: &SidrReq,
    ) -> Result<(), Refusal> {
        let key = Key::Lookup(arrival.source, request.request_id);
        if let Some(known) = self
            .table
            .find(key)
            .filter(|known| known.service == request.service)
        {
            return Err(self.repeat(arrival, known.reply_to_duplicate()));
        }
        self.admit_lookup(arrival, request, key)
            .map_err(|objection| {
                let reply = SidrRep {
                    request_id: request.request_id,
                    status: SidrStatus::of(objection.reason()),
                    service: request.service,
                    ..SidrRep::default()
                };
                self.reply(arrival, reply);
                arrival.rejected(objection)
            })
    }

    fn admit_lookup(
        &mut self,
        arrival: &Arrival,
        request: &SidrReq,
        key: Key,
    ) -> Result<(), Objection> {
        self.check_listener(request.service, PortSpace::Udp)?;
        check_pkey(request.pkey)?;
        let (mut lookup, request) = self.incoming(arrival, request.service, &request.private)?;
        self.table.assign(key, &mut lookup);
        self.table.store(
            arrival.now,
            lookup,
            State::LookupReceived,
            Some(APPLICATION_TIMEOUT),
        );
        self.events.push_back(Event::LookupRequested(request));
        Ok(())
    }

    pub(super) fn on_sidr_rep(
        &mut self,
        arrival: &Arrival,
        reply: &SidrRep,
    ) -> Result<(), Refusal> {
        let lookup = self.addressed(arrival, false)?;
        if lookup.state() != State::LookupSent {
            return Err(arrival.untimely(&lookup));
        }
        if reply.status == SidrStatus::NO_SERVICE && self.wait_for_listener(arrival.now, &lookup) {
            return Ok(());
        }
        let (id, private) = (lookup.id, reply.private.to_vec());
        let ending = match reply.status {
            SidrStatus::SUCCESS => {
                let SidrRep { qpn, qkey, .. } = *reply;
                self.events.push_back(Event::Found {
                    id,
                    qpn,
                    qkey,
                    private,
                });
                Ending::Answered
            }
            status => Ending::LookupFailed { status, private },
        };
        self.end(arrival.now, lookup, None, ending);
        Ok(())
    }
}

impl Connection {
    pub(super) fn sidr_rep(&self, status: SidrStatus) -> SidrRep {
        SidrRep {
            request_id: self.remote_id,
            status,
            service: self.service,
            ..SidrRep::default()
        }
    }
}
