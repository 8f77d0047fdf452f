//! The connection manager: RDMA-CM's exchanges on queue pair 1, active and passive.
//!
//! The caller owns the queue pairs and the clock. After each call it drains `poll_event` and then
//! `poll_transmit`, and it calls `handle_timeout` at the time that `poll_timeout` gives.

mod active;
mod api;
mod closing;
mod lookup;
mod passive;
mod reasons;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

pub use api::{Config, Event, Listen, Offer, Request, Route, Transmit};
pub use reasons::{Ending, Error, Objection, Refusal};
pub use table::State;

use crate::pace::Pace;
use crate::wire::cm::{CommId, Mad, Message, Mra, RejectReason, Subject};
use crate::wire::{Mtu, timeout_of};
use table::{Connection, Table};

// Linux's values. The times are codes.
const MAX_RETRIES: u8 = 15;
const RESPONSE_TIMEOUT: u8 = 20;
const PACKET_LIFETIME: u8 = 16;
const ACK_DELAY: u8 = 15;
const MRA_TIMEOUT: u8 = 24;

/// How long the caller has to accept or reject. It does not follow the pace, since a program is
/// no faster for a fast bus.
const APPLICATION_TIMEOUT: Duration = timeout_of(MRA_TIMEOUT + 1);

/// A message that has arrived, without its body.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    now: Duration,
    source: IpAddr,
    destination: IpAddr,
    transaction: u64,
    ece_options: u32,
    name: &'static str,
    sender_id: CommId,
    recipient_id: CommId,
}

impl Arrival {
    fn untimely(&self, connection: &Connection) -> Refusal {
        Refusal::Untimely {
            message: self.name,
            state: connection.state(),
        }
    }

    fn rejected(&self, objection: Objection) -> Refusal {
        let message = self.name;
        Refusal::Rejected { message, objection }
    }
}

/// The connection manager (CM) of one endpoint. It takes datagrams and the time, and gives
/// [`Event`]s and datagrams to send.
#[derive(Debug)]
pub struct Manager {
    config: Config,
    /// Scales the timeouts that we choose.
    pub pace: Pace,
    /// The response timeout of our REQs, and the packet lifetime.
    timeouts: [u8; 2],
    rng: fastrand::Rng,
    guid: u64,
    listeners: HashSet<Listen>,
    table: Table,
    events: VecDeque<Event>,
    transmits: VecDeque<Transmit>,
}

impl Manager {
    pub fn new(config: Config) -> Manager {
        let mut rng = fastrand::Rng::with_seed(config.seed);
        Manager {
            config,
            timeouts: [RESPONSE_TIMEOUT, PACKET_LIFETIME],
            pace: Pace::default(),
            // A locally administered EUI-64, which no vendor's device has.
            guid: 0x02 << 56 | rng.u64(..1 << 56),
            rng,
            listeners: HashSet::new(),
            table: Table::default(),
            events: VecDeque::new(),
            transmits: VecDeque::new(),
        }
    }

    pub fn guid(&self) -> u64 {
        self.guid
    }

    /// `None` once the ID is released.
    pub fn state(&self, id: CommId) -> Option<State> {
        self.table.get(id).map(Connection::state)
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// For a link whose MTU has changed. Connections keep theirs.
    pub fn set_mtu(&mut self, mtu: Mtu) {
        self.config.mtu = mtu;
    }

    /// Whether [`Self::poll_event`] has one.
    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn wants_to_transmit(&self) -> bool {
        !self.transmits.is_empty()
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        self.table.earliest().map(|(at, _)| at)
    }

    /// Takes the payload of a UD SEND to queue pair 1. A refusal may still have queued a reply.
    pub fn handle_message(
        &mut self,
        now: Duration,
        source: IpAddr,
        destination: IpAddr,
        mad: &[u8],
    ) -> Result<(), Refusal> {
        let Mad {
            transaction,
            ece_options,
            message,
        } = Mad::parse(mad).map_err(|bad| match mad {
            [1, class, ..] if *class != 0x07 => Refusal::OtherClass(*class),
            _ => bad.into(),
        })?;
        let (sender_id, recipient_id) = message.ids();
        let name = message.name();
        let arrival = &Arrival {
            now,
            source,
            destination,
            transaction,
            ece_options,
            name,
            sender_id,
            recipient_id,
        };
        match &message {
            Message::Req(req) => self.on_req(arrival, req),
            Message::Rep(rep) => self.on_rep(arrival, rep),
            Message::Rtu(_) => self.on_rtu(arrival),
            Message::Mra(mra) => self.on_mra(arrival, mra),
            Message::Rej(rej) => self.on_rej(arrival, rej),
            Message::Dreq(dreq) => self.on_dreq(arrival, dreq),
            Message::Drep(_) => self.on_drep(arrival),
            Message::SidrReq(request) => self.on_sidr_req(arrival, request),
            Message::SidrRep(reply) => self.on_sidr_rep(arrival, reply),
        }
    }

    pub fn handle_timeout(&mut self, now: Duration) {
        while let Some((_, id)) = self.table.earliest().filter(|&(at, _)| at <= now)
            && let Some(connection) = self.table.get(id).cloned()
        {
            match (connection.state(), connection.last_sent) {
                (State::TimeWait, _) => {
                    self.table.remove(id);
                    self.events.push_back(Event::Released(id));
                }
                (state, Some(mad)) if connection.times_sent <= connection.max_retries => {
                    self.send_with_retries(now, connection, state, mad);
                }
                (_, Some(mad)) => {
                    let ending = Ending::Unanswered {
                        peer: connection.peer,
                        message: mad.message.name(),
                        times: connection.times_sent,
                    };
                    self.abandon(now, connection, RejectReason::TIMEOUT, ending);
                }
                (_, None) => {
                    self.abandon(now, connection, RejectReason::TIMEOUT, Ending::Neglected)
                }
            }
        }
    }

    fn on_mra(&mut self, arrival: &Arrival, mra: &Mra) -> Result<(), Refusal> {
        let mut connection = self.addressed(arrival, mra.subject != Subject::Req)?;
        let state = connection.state();
        let awaited = matches!(
            (state, mra.subject),
            (State::ReqSent, Subject::Req) | (State::RepSent, Subject::Rep)
        );
        if !awaited {
            return Err(arrival.untimely(&connection));
        }
        if std::mem::replace(&mut connection.extended, true) {
            return Err(self.repeat(arrival, None));
        }
        let asked = timeout_of(mra.service_timeout.min(MRA_TIMEOUT));
        let wait = asked.max(self.bounded_time(0)) + self.bounded_time(connection.req.ack_timeout);
        self.table.store(arrival.now, connection, state, Some(wait));
        Ok(())
    }

    /// A peer's timeout, clamped so that we neither flood it nor keep its state for hours.
    fn bounded_time(&self, code: u8) -> Duration {
        let [least, most] = [PACKET_LIFETIME, MRA_TIMEOUT].map(|it| self.pace.scale_code(it));
        timeout_of(code.clamp(least, most))
    }

    /// A copy of the connection that a message is for, to be changed and stored.
    fn addressed(&self, arrival: &Arrival, check_sender: bool) -> Result<Connection, Refusal> {
        let (message, id, actual) = (arrival.name, arrival.recipient_id, arrival.sender_id);
        let connection = self
            .table
            .get(id)
            .ok_or(Refusal::UnknownConnection { message, id })?;
        let expected = connection.remote_id;
        // Before the REP, the peer's ID is not known.
        if check_sender && expected != actual && expected != CommId(0) {
            return Err(Refusal::WrongSender {
                message,
                expected,
                actual,
            });
        }
        Ok(connection.clone())
    }

    /// A copy of a connection that the caller names, if its state allows the action.
    fn called(
        &self,
        id: CommId,
        action: &'static str,
        allowed: &[State],
    ) -> Result<Connection, Error> {
        let connection = self.table.get(id).ok_or(Error::UnknownConnection(id))?;
        let state = connection.state();
        if !allowed.contains(&state) {
            return Err(Error::Untimely { action, state });
        }
        Ok(connection.clone())
    }

    fn fresh_id(&mut self) -> Result<CommId, Objection> {
        if self.table.len() >= self.config.max_connections {
            return Err(Objection::TooManyConnections(self.config.max_connections));
        }
        loop {
            let id = CommId(match self.config.id_prefix {
                Some(prefix) => u32::from(prefix) << 24 | self.rng.u32(1..1 << 24),
                None => self.rng.u32(1..),
            });
            if self.table.get(id).is_none() {
                return Ok(id);
            }
        }
    }

    fn send(&mut self, connection: &Connection, mad: Mad) {
        let (source, destination) = (connection.local, connection.peer);
        self.transmits.push_back(Transmit {
            source,
            destination,
            mad,
        });
    }

    /// Replies to the sender of a message, whether or not it has a connection.
    fn reply(&mut self, arrival: &Arrival, message: impl Into<Message>) {
        self.transmits.push_back(Transmit {
            source: arrival.destination,
            destination: arrival.source,
            mad: Mad::new(arrival.transaction, message),
        });
    }

    fn repeat(&mut self, arrival: &Arrival, answer: Option<Message>) -> Refusal {
        if let Some(answer) = answer {
            self.reply(arrival, answer);
        }
        Refusal::Repeated {
            message: arrival.name,
            answer: answer.as_ref().map(Message::name),
        }
    }

    fn send_with_retries(
        &mut self,
        now: Duration,
        mut connection: Connection,
        state: State,
        mad: Mad,
    ) {
        let again = connection.state() == state;
        connection.times_sent = if again { connection.times_sent + 1 } else { 1 };
        connection.last_sent = Some(mad);
        connection.extended = false;
        self.send(&connection, mad);
        let wait = connection.retransmit_after;
        self.table.store(now, connection, state, Some(wait));
    }

    fn become_established(&mut self, now: Duration, connection: Connection) {
        self.events.push_back(Event::Established(connection.id));
        self.table.store(now, connection, State::Established, None);
    }
}

impl Connection {
    /// What a repeated REQ, REP or SIDR_REQ gets.
    fn reply_to_duplicate(&self) -> Option<Message> {
        let subject = match self.state() {
            State::ReqReceived => Subject::Req,
            State::RepReceived => Subject::Rep,
            State::DreqSent => return None,
            _ => return self.last_sent.map(|mad| mad.message),
        };
        Some(Message::Mra(Mra {
            local_id: self.id,
            remote_id: self.remote_id,
            subject,
            service_timeout: MRA_TIMEOUT,
            ..Mra::default()
        }))
    }
}
