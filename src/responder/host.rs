//! The target with its events: what every way of connecting works through.

use std::net::IpAddr;

use super::numbers::Numbers;
use crate::connect::spec::Declared;
use crate::endpoint::events::{Event, Notice};
use crate::target::{Setup, Target};
use crate::transport::{SendRequest, VerbError};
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
            picked: 0,
            domains: 0,
            has_declared_regions: false,
        }
    }

    /// Applies a step and writes it down, so that a recording holds all that the target was told.
    pub fn set_up(&mut self, step: Setup) -> Result<(), VerbError> {
        self.target.apply(&step)?;
        self.target.endpoint.events.push(Event::Setup(step));
        self.pass_news();
        Ok(())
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

    pub(super) fn pass_news(&mut self) {
        while let Some(news) = self.target.poll_news() {
            self.target.endpoint.events.push(Event::News(news));
        }
    }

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
                && !self.target.has_qp(numbers.qpn)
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
        if let Err(error) = self
            .target
            .open(qpn)
            .and_then(|()| self.target.endpoint.engine.post_send(qpn, request))
        {
            self.say(Notice::warning(format!("QP {qpn} cannot send: {error}")));
        }
    }

    /// `len` bytes of the queue pair's inbox.
    pub(super) fn read_inbox(&self, qpn: Qpn, offset: u64, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        if let Some((memory, _)) = self.target.inbox(qpn) {
            memory.read(offset, &mut bytes);
        }
        bytes
    }
}
