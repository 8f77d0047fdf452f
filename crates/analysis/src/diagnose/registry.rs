//! The connections that are known, and which flows belong to each.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;

use super::connection::compatible;
use super::flows::{FlowId, MAX_FLOWS};
use super::{Connection, ConnectionId, EndId, Origin, Path};
use crate::wire::{Mtu, Psn, Qpn, Transport};

/// Half of them have no flow, and can make room.
pub const MAX_CONNECTIONS: usize = 2 * MAX_FLOWS;
/// Closed connections are kept for the sake of senders that go on with their numbers.
const MAX_CLOSED: usize = 256;
/// How many of the newest connections a wrong number is held against.
const RECENT: usize = 256;

/// What the traffic showed of a connection. No packet is held against it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shown {
    pub transport: Option<Transport>,
    pub mtu: Option<Mtu>,
    pub first_psn: [Option<Psn>; 2],
    /// Where each end's PSNs stood when its flow was last put away.
    pub next_psn: [Option<Psn>; 2],
    /// The responses that it was given may be those of another with much the same PSNs.
    pub is_ambiguous: bool,
}

#[derive(Debug, Default)]
pub struct Entry {
    pub connection: Connection,
    /// The user or the responder itself gave the numbers, so no response can disprove them.
    pub stated: bool,
    pub shown: Shown,
    /// The rightly addressed flow that each end sends.
    pub flows: [Option<FlowId>; 2],
    /// Flows that are meant for this connection and wrongly addressed.
    pub strays: Vec<FlowId>,
    /// A later connection has one of its queue pairs.
    pub superseded: bool,
    /// It proved to be the other half of a connection, in which its first end is this one.
    pub merged: Option<EndId>,
}

impl Entry {
    pub fn is_announced(&self) -> bool {
        self.connection.origin != Origin::Inferred
    }

    pub fn is_closed(&self) -> bool {
        self.connection.until_frame.is_some()
    }

    pub fn all_flows(&self) -> Vec<FlowId> {
        let right = self.flows.iter().flatten();
        right.chain(&self.strays).copied().collect()
    }

    /// The addresses that the packets of this end should have.
    pub fn path_from(&self, end: usize) -> Path {
        Path {
            source: self.connection.ends[end].address,
            destination: self.connection.ends[1 - end].address,
        }
    }

    pub fn carries(&self, end: usize, path: Path) -> bool {
        let own = self.path_from(end);
        compatible(own.source, path.source) && compatible(own.destination, path.destination)
    }

    /// With what the traffic showed in place of what nobody said.
    pub fn view(&self) -> Connection {
        let mut connection = self.connection.clone();
        connection.transport = connection.transport.or(self.shown.transport);
        connection.mtu = connection.mtu.or(self.shown.mtu);
        for (end, shown) in connection.ends.iter_mut().zip(self.shown.first_psn) {
            end.start_is_inferred = end.first_psn.is_none();
            end.first_psn = end.first_psn.or(shown);
        }
        connection
    }
}

#[derive(Debug, Default)]
pub struct Registry {
    entries: BTreeMap<ConnectionId, Entry>,
    /// The announced queue pairs with each number, oldest first.
    by_qpn: FxHashMap<Qpn, Vec<EndId>>,
    recent: VecDeque<ConnectionId>,
    closed: VecDeque<ConnectionId>,
    next_id: u64,
    /// Rises whenever something is learned or inferred.
    pub revision: u64,
}

impl Registry {
    pub fn add(&mut self, connection: Connection, stated: bool) -> ConnectionId {
        let id = ConnectionId(self.next_id);
        self.next_id += 1;
        if connection.origin != Origin::Inferred {
            self.recent.push_front(id);
            self.recent.truncate(RECENT);
        }
        let entry = Entry {
            stated,
            ..Entry::default()
        };
        self.entries.insert(id, entry);
        self.replace(id, connection);
        id
    }

    pub fn replace(&mut self, id: ConnectionId, connection: Connection) {
        self.unlist(id);
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        entry.connection = connection;
        self.revision += 1;
        if entry.is_announced() && !entry.superseded {
            for (end, qp) in entry.connection.ends.iter().enumerate() {
                let end_id = EndId {
                    connection: id,
                    end,
                };
                if let Some(qpn) = qp.qpn {
                    self.by_qpn.entry(qpn).or_default().push(end_id);
                }
            }
        }
    }

    fn unlist(&mut self, id: ConnectionId) {
        let ends = self.entries.get(&id).map(|entry| &entry.connection.ends);
        for qpn in ends.into_iter().flatten().filter_map(|end| end.qpn) {
            if let Some(end_ids) = self.by_qpn.get_mut(&qpn) {
                end_ids.retain(|end_id| end_id.connection != id);
                if end_ids.is_empty() {
                    self.by_qpn.remove(&qpn);
                }
            }
        }
    }

    pub fn get(&self, id: ConnectionId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Entry> {
        self.entries.get_mut(&id)
    }

    /// Records something that the traffic showed.
    pub fn show(&mut self, id: ConnectionId, change: impl FnOnce(&mut Shown)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            change(&mut entry.shown);
            self.revision += 1;
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (ConnectionId, &Entry)> {
        self.entries.iter().map(|(id, entry)| (*id, entry))
    }

    /// The announced queue pairs with this number, newest first.
    pub fn with_qpn(&self, qpn: Qpn) -> impl Iterator<Item = (EndId, &Entry)> {
        let end_ids = self.by_qpn.get(&qpn).into_iter().flatten();
        let end_ids = end_ids.rev().take(RECENT);
        end_ids.filter_map(|end_id| Some((*end_id, self.get(end_id.connection)?)))
    }

    /// Both ends of the newest announced connections, newest first.
    pub fn recent(&self) -> impl Iterator<Item = (EndId, &Entry)> {
        let entries = self
            .recent
            .iter()
            .filter_map(|id| Some((*id, self.get(*id)?)));
        entries.flat_map(|(connection, entry)| [0, 1].map(|end| (EndId { connection, end }, entry)))
    }

    /// Returns a connection that was closed long enough ago to be forgotten.
    pub fn close(&mut self, id: ConnectionId, frame: u64) -> Option<ConnectionId> {
        let entry = self.entries.get_mut(&id).filter(|e| !e.is_closed())?;
        entry.connection.until_frame = Some(frame);
        self.revision += 1;
        self.closed.push_front(id);
        (self.closed.len() > MAX_CLOSED).then(|| self.closed.pop_back())?
    }

    pub fn supersede(&mut self, id: ConnectionId) {
        self.unlist(id);
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.superseded = true;
        }
    }

    /// Keeps the entry, but no new flow finds it.
    pub fn shelve(&mut self, id: ConnectionId) {
        self.supersede(id);
        self.recent.retain(|other| *other != id);
    }

    pub fn remove(&mut self, id: ConnectionId) {
        self.unlist(id);
        self.entries.remove(&id);
    }

    /// When there is no room, forgets the oldest that no flow uses, and says so.
    pub fn make_room(&mut self) -> bool {
        if self.entries.len() < MAX_CONNECTIONS {
            return false;
        }
        let is_idle = |entry: &Entry| {
            entry.all_flows().is_empty() && entry.connection.origin != Origin::Declared
        };
        let idle = self.iter().filter(|(_, entry)| is_idle(entry));
        let oldest: Vec<_> = idle.map(|(id, _)| id).take(MAX_CONNECTIONS / 4).collect();
        oldest.into_iter().for_each(|id| self.remove(id));
        true
    }
}
