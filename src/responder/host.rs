//! The target with its events: what every way of connecting works through.

use std::net::IpAddr;
use std::sync::Arc;

use softroce_io::Handle;

use super::Server;
use super::numbers::Numbers;
use super::threads::Threads;
use crate::connect::spec::Declared;
use crate::endpoint::events::{Event, Notice};
use crate::target::{QpPlan, Setup, Target};
use crate::transport::{QpStatus, SendRequest, VerbError};
use crate::wire::{Gid, Mtu, Psn, Qpn};

/// A target whose set-up is recorded, and that picks its own numbers.
#[derive(Debug)]
pub struct Host {
    pub target: Target,
    pub peers: super::Peers,
    /// The largest path MTU that the link carries.
    pub link_mtu: Mtu,
    /// In place of the PSNs that we would pick.
    pub first_psn: Option<Psn>,
    /// Only with several threads.
    pub(super) threads: Option<Arc<Threads>>,
    /// The first thread has all the others, once they run.
    pub(super) others: Vec<Arc<Handle<Server>>>,
    /// How many steps they have been given.
    steps: u64,
    picked: u32,
    domains: u32,
    has_declared_regions: bool,
}

impl Host {
    pub fn new(target: Target, link_mtu: Mtu) -> Host {
        Host {
            target,
            peers: super::Peers::default(),
            link_mtu,
            first_psn: None,
            threads: None,
            others: Vec::new(),
            steps: 0,
            picked: 0,
            domains: 0,
            has_declared_regions: false,
        }
    }

    /// It has the sessions, and speaks for all threads.
    #[inline]
    pub(super) fn is_first_thread(&self) -> bool {
        self.target.shard().index == 0
    }

    /// The thread that serves a queue pair, if that is another.
    fn other_with(&self, qpn: Qpn) -> Option<&Arc<Handle<Server>>> {
        let index = self.target.shard().owner_of(qpn).checked_sub(1)?;
        self.others.get(index as usize)
    }

    /// Looks at the target that has a queue pair, on whichever thread.
    pub(super) fn look_at<T>(&self, qpn: Qpn, look: impl FnOnce(&Target) -> T) -> T {
        match self.other_with(qpn) {
            Some(other) => other.lock(|server| look(&server.responder.host.target)),
            None => look(&self.target),
        }
    }

    /// Applies a step and writes it down, so that a recording holds all that the target was told.
    pub fn set_up(&mut self, step: Setup) -> Result<(), VerbError> {
        self.target.apply(&step)?;
        self.pass_on(&step)?;
        self.target.endpoint.events.push(Event::Setup(step));
        self.pass_news();
        Ok(())
    }

    /// Has the other threads take a step too, and marks its place among the events of each.
    fn pass_on(&mut self, step: &Setup) -> Result<(), VerbError> {
        if self.others.is_empty() {
            return Ok(());
        }
        self.steps += 1;
        self.target.endpoint.events.barrier(self.steps);
        let take = |server: &mut Server| {
            let target = &mut server.responder.host.target;
            target.endpoint.events.barrier(self.steps);
            match step {
                // The table of keys is common to all.
                Setup::Region(_) | Setup::CloseRegion(_) => Ok(()),
                _ => target.apply(step),
            }
        };
        // Each gets its barrier, even after a failure.
        let outcomes = Vec::from_iter(self.others.iter().map(|other| other.lock(take)));
        outcomes.into_iter().collect()
    }

    /// Sets up what the user has declared, and loads the regions' files.
    pub fn declare(&mut self, declared: &Declared) -> Result<(), String> {
        self.has_declared_regions = !declared.regions.is_empty();
        let mut steps = Target::steps_for(declared);
        (steps.try_for_each(|step| self.set_up(step))).map_err(|error| error.to_string())?;
        let loaded = (self.target.regions()).try_for_each(crate::region_files::load_its_file);
        loaded.map_err(|error| error.to_string())
    }

    /// For a step that only a fault of our own could make fail.
    pub(super) fn set_up_or_warn(&mut self, step: Setup) {
        if let Err(error) = self.set_up(step) {
            self.say(Notice::warning(format!("cannot serve a client: {error}")));
        }
    }

    #[inline]
    pub(super) fn pass_news(&mut self) {
        while let Some(news) = self.target.poll_news() {
            self.target.endpoint.events.push(Event::News(news));
        }
    }

    #[inline]
    pub fn admits(&mut self, source: IpAddr) -> bool {
        self.peers.admit(source, &mut self.target.endpoint.events)
    }

    pub fn say(&mut self, notice: Notice) {
        self.target.endpoint.events.notice(notice);
    }

    /// The largest path MTU that a client is offered.
    pub(super) fn offered_mtu(&self) -> Mtu {
        self.target.policy().mtu.unwrap_or(self.link_mtu)
    }

    /// The next numbers that are not in use, by us or by the peer.
    pub(super) fn pick(&mut self, peer_qpn: Qpn) -> Numbers {
        loop {
            let numbers = Numbers::nth(self.picked);
            self.picked = self.picked.wrapping_add(1);
            if numbers.qpn != peer_qpn
                && !self.look_at(numbers.qpn, |target| target.has_qp(numbers.qpn))
                && !self.target.endpoint.engine.has_key(numbers.rkey)
            {
                let psn = self.first_psn.unwrap_or(numbers.psn);
                return Numbers { psn, ..numbers };
            }
        }
    }

    /// A protection domain for one client. Domain 0 is that of declared and adopted regions.
    pub(super) fn new_domain(&mut self) -> u32 {
        self.domains = self.domains.checked_add(1).unwrap_or(1);
        self.domains
    }

    /// For a client that connects by CM and is announced no region: it may use the declared ones.
    pub(super) fn domain_for_cm(&mut self) -> u32 {
        match self.has_declared_regions {
            true => 0,
            false => self.new_domain(),
        }
    }

    /// Our address for a peer: of its family and scope, and the one that it used if that will do.
    pub(super) fn address_for(&self, peer: IpAddr, used: IpAddr) -> Option<IpAddr> {
        let identity = self.target.identity();
        let scope = |address: IpAddr| (address.is_ipv4(), Gid::from(address).is_link_local());
        let common_bits = |own: &IpAddr| {
            (u128::from_be_bytes(Gid::from(*own).0) ^ u128::from_be_bytes(Gid::from(peer).0))
                .leading_zeros()
        };
        if scope(used) == scope(peer) && identity.answers_to(used) {
            return Some(used);
        }
        identity
            .addresses
            .iter()
            .copied()
            .filter(|own| scope(*own) == scope(peer))
            .max_by_key(common_bits)
    }

    /// Makes sure that frames for `peer` have somewhere to go, if need be the way of `also_known_as`.
    pub(super) fn find_hop(&mut self, peer: IpAddr, also_known_as: IpAddr) {
        let endpoint = &mut self.target.endpoint;
        let (now, network) = (endpoint.events.clock(), &mut endpoint.network);
        let mut known = [peer, also_known_as].into_iter();
        match known.find_map(|address| network.framer.hop(address)) {
            Some(hop) => network.learn(now, peer, hop),
            None => network.prepare(now, peer),
        }
    }

    pub(super) fn post(&mut self, qpn: Qpn, request: SendRequest) {
        if let Some(other) = self.other_with(qpn).cloned() {
            return other.lock(|server| {
                self.prepare_to_send(qpn, &mut server.responder.host.target);
                server.responder.host.post(qpn, request);
            });
        }
        if let Err(error) = self
            .target
            .open(qpn)
            .and_then(|()| self.target.endpoint.engine.post_send(qpn, request))
        {
            self.say(Notice::warning(format!("QP {qpn} cannot send: {error}")));
        }
    }

    /// A queue pair of another thread may send first, and only we have heard from its peer.
    fn prepare_to_send(&mut self, qpn: Qpn, other: &mut Target) {
        let (own, peer) = (
            &mut self.target.endpoint,
            other.plan(qpn).and_then(|plan| plan.spec.peer),
        );
        let network = &mut other.endpoint.network;
        if let Some(peer) = peer.filter(|peer| network.framer.hop(*peer).is_none())
            && let Some(hop) = own.network.framer.hop(peer)
        {
            network.learn(own.events.clock(), peer, hop);
        }
        if other.open(qpn).is_ok() {
            own.management.note_opened(&mut other.endpoint.engine, qpn);
        }
    }

    /// `len` bytes of the queue pair's inbox.
    pub(super) fn read_inbox(&self, qpn: Qpn, offset: u64, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.look_at(qpn, |target| {
            if let Some((memory, _)) = target.inbox(qpn) {
                memory.read(offset, &mut bytes);
            }
        });
        bytes
    }

    pub(super) fn plan(&self, qpn: Qpn) -> Option<QpPlan> {
        self.look_at(qpn, |target| target.plan(qpn).cloned())
    }

    pub(super) fn query_qp(&self, qpn: Qpn) -> Option<QpStatus> {
        self.look_at(qpn, |target| target.endpoint.engine.query_qp(qpn))
    }
}
