//! Tells an analyser what a target knows at first hand, so that it need not infer it.

use rustc_hash::FxHashMap;

use super::target::{Origin, QpPlan, RegionPlan, Setup};
use crate::connect::handshake::Tool;
use crate::diagnose::{self, Analyser, Connection, ConnectionId, Region};
use crate::notes::Note;
use crate::wire::{Qpn, Transport};

/// Which end of a connection is the sender's, and which is ours.
const THEIRS: usize = 0;
const OURS: usize = 1;

/// A recorder's queue pairs and regions, as the analyser has been told of them.
#[derive(Debug, Default)]
pub struct KnownSetup {
    connections: FxHashMap<Qpn, ConnectionId>,
    /// Those that every declared or adopted queue pair reaches.
    declared_regions: Vec<Region>,
    /// A handshake's region follows its queue pair. A client may also use the first for all.
    newest: Option<(u32, Qpn)>,
    first_region: Option<(u32, Region)>,
}

impl KnownSetup {
    /// Takes each note at its place among the frames.
    pub fn take(&mut self, analyser: &mut Analyser, note: &Note) {
        match *note {
            Note::Setup(ref step) => self.set_up(analyser, step),
            Note::Adopted(ref plan) => self.open(analyser, plan),
            Note::AdoptedKey { qpn, rkey } => self.amend(analyser, qpn, |connection| {
                connection.ends[OURS].regions.push(Region {
                    len: Some(u64::MAX),
                    ..Region::at(rkey, 0)
                });
            }),
            Note::Resynchronised => analyser.gap(),
            Note::Sender { spec, .. } => analyser.assume_sender(spec),
            _ => {}
        }
    }

    fn set_up(&mut self, analyser: &mut Analyser, step: &Setup) {
        match step {
            Setup::Identity(_) => analyser.observe_as_receiver(),
            Setup::Qp(plan) if plan.origin == Origin::Verbs => self.take_verbs_qp(analyser, plan),
            Setup::Qp(plan) => self.open(analyser, plan),
            Setup::Region(plan) => self.add_region(analyser, plan),
            Setup::CloseQp(qpn) => self.close(analyser, *qpn),
            _ => {}
        }
    }

    /// A program's queue pair: first when it can receive, and again when it can send.
    ///
    /// Its regions and receives change all the time, so only the recorded verdicts tell of them.
    fn take_verbs_qp(&mut self, analyser: &mut Analyser, plan: &QpPlan) {
        let spec = &plan.spec;
        analyser.observe_as_receiver();
        // Both ends may be on this device.
        let known = [spec.qpn, spec.peer_qpn].into_iter().find_map(|qpn| {
            let id = *self.connections.get(&qpn)?;
            let connection = analyser.connection(id)?;
            let is_between = |own: usize| {
                let [own, peer] = [own, 1 - own].map(|end| &connection.ends[end]);
                (own.qpn, own.address, peer.qpn, peer.address)
                    == (Some(spec.qpn), plan.local, Some(spec.peer_qpn), spec.peer)
            };
            let own = [OURS, THEIRS].into_iter().find(|own| is_between(*own))?;
            connection
                .until_frame
                .is_none()
                .then_some((id, own, connection))
        });
        let Some((id, own, mut connection)) = known else {
            self.close(analyser, spec.qpn);
            let mut connection = Connection::from(spec);
            connection.origin = diagnose::Origin::Verbs;
            // The program may change these later.
            let ours = &mut connection.ends[OURS];
            (ours.address, ours.access, ours.read_depth) = (plan.local, None, None);
            self.connections
                .insert(spec.qpn, analyser.assume(connection));
            return;
        };
        connection.ends[1 - own].first_psn = Some(spec.psn);
        let first_psn = &mut connection.ends[own].first_psn;
        *first_psn = first_psn.or(spec.send_psn);
        analyser.amend(id, connection);
    }

    fn open(&mut self, analyser: &mut Analyser, plan: &QpPlan) {
        let qpn = plan.spec.qpn;
        self.close(analyser, qpn);
        self.newest = Some((plan.domain, qpn));
        let mut connection = Connection::from(&plan.spec);
        connection.origin = match plan.origin {
            Origin::Declared => diagnose::Origin::Declared,
            Origin::Adopted => diagnose::Origin::Adopted,
            Origin::Perftest => diagnose::Origin::Handshake(Tool::Perftest),
            Origin::Pingpong => diagnose::Origin::Handshake(Tool::Pingpong),
            Origin::Core(kind) => diagnose::Origin::Handshake(Tool::Core(kind)),
            // The analyser sees the CM messages itself.
            Origin::Cm if plan.spec.transport != Transport::Ud => return,
            Origin::Cm => diagnose::Origin::Cm,
            Origin::Verbs => diagnose::Origin::Verbs,
        };
        connection.transport.take_if(|_| !plan.transport_known);
        connection.ends[OURS].address = plan.local;
        (connection.ends[THEIRS].first_psn).take_if(|_| !plan.has_first_psn());
        connection.ends[THEIRS]
            .regions
            .extend(plan.peer_memory.map(|(va, rkey)| Region::at(rkey, va)));
        if plan.domain == 0 {
            connection.ends[OURS]
                .regions
                .clone_from(&self.declared_regions);
        }
        self.connections.insert(qpn, analyser.learn(connection));
    }

    fn add_region(&mut self, analyser: &mut Analyser, plan: &RegionPlan) {
        let mut region = Region::from(&plan.spec);
        region.len.take_if(|_| !plan.len_known);
        if plan.domain == 0 {
            return self.declared_regions.push(region);
        }
        let first = self
            .first_region
            .filter(|(domain, _)| *domain == plan.domain)
            .map(|(_, first)| first);
        self.first_region = Some((plan.domain, first.unwrap_or(region)));
        if let Some((_, qpn)) = self.newest.filter(|(domain, _)| *domain == plan.domain) {
            self.amend(analyser, qpn, |connection| {
                connection.ends[OURS]
                    .regions
                    .extend([region].into_iter().chain(first))
            });
        }
    }

    fn amend(&self, analyser: &mut Analyser, qpn: Qpn, change: impl FnOnce(&mut Connection)) {
        let known = self
            .connections
            .get(&qpn)
            .and_then(|id| Some((*id, analyser.connection(*id)?)));
        if let Some((id, mut connection)) = known {
            change(&mut connection);
            analyser.amend(id, connection);
        }
    }

    fn close(&mut self, analyser: &mut Analyser, qpn: Qpn) {
        if let Some(id) = self.connections.remove(&qpn) {
            analyser.close(id);
        }
    }
}
