//! The connections, with their indexes and timers.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::pace::Pace;
use crate::wire::Qpn;
use crate::wire::cm::{CommId, Mad, Req, ServiceId};

/// The CM state of a connection or a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    ReqSent,
    ReqReceived,
    RepSent,
    RepReceived,
    Established,
    DreqSent,
    LookupSent,
    LookupReceived,
    TimeWait,
}

impl State {
    fn is_half_open(self) -> bool {
        matches!(
            self,
            State::ReqReceived | State::RepSent | State::LookupReceived
        )
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            State::ReqSent => "waiting for a REP",
            State::ReqReceived => "waiting to be accepted",
            State::RepSent => "waiting for an RTU",
            State::RepReceived => "waiting to be established",
            State::Established => "established",
            State::DreqSent => "waiting for a DREP",
            State::LookupSent => "a lookup waiting for a SIDR_REP",
            State::LookupReceived => "a lookup waiting to be answered",
            State::TimeWait => "over",
        })
    }
}

/// What a peer calls a connection. The address is part of it because home-made peers share GUIDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Id(IpAddr, u64, CommId),
    Qp(IpAddr, u64, Qpn),
    Lookup(IpAddr, CommId),
}

/// A connection, or a SIDR exchange.
#[derive(Clone, Debug)]
pub struct Connection {
    pub id: CommId,
    /// Zero until the REP.
    pub remote_id: CommId,
    pub transaction: u64,
    pub local: IpAddr,
    pub peer: IpAddr,
    pub service: ServiceId,
    /// All zeros for a lookup.
    pub req: Req,
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    /// What a timeout, or a repeat of the peer's last message, makes us send again.
    pub last_sent: Option<Mad>,
    pub times_sent: u8,
    pub max_retries: u8,
    pub retransmit_after: Duration,
    /// Whether an MRA has already postponed the next retransmission.
    pub extended: bool,
    state: State,
    since: Duration,
    deadline: Option<Duration>,
    keys: Vec<Key>,
}

impl Connection {
    pub fn new(
        id: CommId,
        local: IpAddr,
        peer: IpAddr,
        service: ServiceId,
        pace: Pace,
    ) -> Connection {
        Connection {
            id,
            remote_id: CommId(0),
            transaction: 0,
            local,
            peer,
            service,
            req: Req::default(),
            qpn: Qpn::default(),
            peer_qpn: Qpn::default(),
            last_sent: None,
            times_sent: 0,
            max_retries: super::MAX_RETRIES,
            retransmit_after: super::timeout_of(pace.scale_code(super::RESPONSE_TIMEOUT)),
            extended: false,
            state: State::TimeWait,
            since: Duration::ZERO,
            deadline: None,
            keys: Vec::new(),
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn time_in_state(&self, now: Duration) -> Duration {
        now.saturating_sub(self.since)
    }
}

/// A manager's connections, indexed by ID, by peer and by deadline.
#[derive(Debug, Default)]
pub struct Table {
    connections: HashMap<CommId, Connection>,
    by_key: HashMap<Key, CommId>,
    deadlines: BTreeSet<(Duration, CommId)>,
    half_open: usize,
}

impl Table {
    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn half_open(&self) -> usize {
        self.half_open
    }

    pub fn get(&self, id: CommId) -> Option<&Connection> {
        self.connections.get(&id)
    }

    pub fn find(&self, key: Key) -> Option<&Connection> {
        self.get(*self.by_key.get(&key)?)
    }

    pub fn earliest(&self) -> Option<(Duration, CommId)> {
        self.deadlines.first().copied()
    }

    /// Stores a new connection or a changed copy, in `state` and with a timer if `wait` is given.
    pub fn store(
        &mut self,
        now: Duration,
        mut connection: Connection,
        state: State,
        wait: Option<Duration>,
    ) {
        let id = connection.id;
        self.remove(id);
        if connection.state != state {
            (connection.state, connection.since) = (state, now);
        }
        if state == State::TimeWait {
            connection.keys.retain(|key| !matches!(key, Key::Qp(..)));
        }
        connection.deadline = wait.map(|wait| now.saturating_add(wait));
        self.deadlines
            .extend(connection.deadline.map(|at| (at, id)));
        self.by_key
            .extend(connection.keys.iter().map(|&key| (key, id)));
        self.half_open += usize::from(state.is_half_open());
        self.connections.insert(id, connection);
    }

    /// Gives a key to a connection that is about to be stored, and takes it from any other.
    pub fn assign(&mut self, key: Key, connection: &mut Connection) {
        self.forget(key);
        connection.keys.push(key);
    }

    pub fn forget(&mut self, key: Key) {
        let holder = self.by_key.remove(&key);
        if let Some(holder) = holder.and_then(|id| self.connections.get_mut(&id)) {
            holder.keys.retain(|&held| held != key);
        }
    }

    pub fn remove(&mut self, id: CommId) {
        let Some(old) = self.connections.remove(&id) else {
            return;
        };
        if let Some(at) = old.deadline {
            self.deadlines.remove(&(at, id));
        }
        for key in &old.keys {
            self.by_key.remove(key);
        }
        self.half_open -= usize::from(old.state.is_half_open());
    }
}
