//! All that describes a responder, but for its link and its reports.

use std::net::IpAddr;
use std::sync::Arc;

use super::{
    Census, Cores, Delivery, Expectation, Harness, Host, Peers, Responder, Scenario, Sessions,
    Streams,
};
use crate::connect::cm::{self, Listen};
use crate::connect::handshake::cores::HandshakeSpec;
use crate::connect::spec::{Declared, StreamSpec};
use crate::endpoint::events::Reader;
use crate::endpoint::faults::Faults;
use crate::endpoint::framer::Marking;
use crate::endpoint::management::Management;
use crate::target::{Policy, Target};
use crate::wire::Mtu;

/// What a responder serves, and how.
#[derive(Clone, Debug)]
pub struct Config {
    /// Queue pairs, regions and faults. Without a queue pair, clients are served and senders adopted.
    pub declared: Declared,
    pub policy: Policy,
    pub marking: Marking,
    /// Who is answered. Without any, everyone is.
    pub peers: Vec<IpAddr>,
    pub suite: Option<Vec<Scenario>>,
    pub expectation: Expectation,
    /// The first bytes of each perftest region.
    pub contents: Option<Arc<[u8]>>,
    /// Every frame is kept whole, as a recording needs it.
    pub whole_frames: bool,
    /// The core whose host we are.
    pub handshake: Option<HandshakeSpec>,
    pub stream: Option<StreamSpec>,
    pub delivery: Option<Delivery>,
}

impl Config {
    pub fn new(declared: Declared) -> Config {
        Config {
            policy: Policy::around(&declared),
            declared,
            marking: Marking::default(),
            peers: Vec::new(),
            suite: None,
            expectation: Expectation::default(),
            contents: None,
            whole_frames: false,
            handshake: None,
            stream: None,
            delivery: None,
        }
    }

    /// The responder, and its events. [`Host::declare`] follows once it has its addresses.
    /// `slot` is its own on a link that other processes use too.
    pub fn build(&self, link_mtu: Mtu, seed: u64, slot: Option<u8>) -> (Responder, Reader) {
        let (bench, mut target) = (&self.declared.bench, Target::new(self.policy));
        let endpoint = &mut target.endpoint;
        let reader = endpoint.events.listen(self.whole_frames);
        endpoint.network.framer.marking = self.marking;
        if self.declared.qps.is_empty() {
            endpoint.management = Management::new(cm::Config {
                mtu: self.policy.mtu.unwrap_or(link_mtu),
                id_prefix: slot,
                ..cm::Config::new(seed)
            });
            // A fresh manager has no listener that could be in the way.
            endpoint.management.manager.listen(Listen::AnyPort).ok();
        }
        let harness = Harness::new(bench, self.suite.clone()).map(Box::new);
        endpoint.faults = (harness.is_some()).then(|| Faults::new(bench, self.policy.udp_port));
        let mut host = Host::new(target, link_mtu);
        (host.peers, host.first_psn) = (Peers::only(self.peers.clone()), bench.first_psn());
        let responder = Responder {
            host,
            sessions: Sessions::new(self.expectation, self.contents.clone()),
            census: Census::default(),
            harness,
            cores: self.handshake.clone().map(Cores::new).map(Box::new),
            streams: Streams::new(self.stream, self.delivery.clone()),
            has_segment: false,
        };
        (responder, reader)
    }

    /// Why it has to be served by one thread, if it has to.
    pub fn needs_one_thread(&self) -> Option<&'static str> {
        if !self.declared.bench.is_empty() || self.suite.is_some() {
            Some("faults, profiles, the suite and payload checks follow all packets in one order")
        } else if self.stream.is_some() || self.delivery.is_some() {
            Some("--stream and --deliver put all frames into one order")
        } else {
            (self.handshake.is_some()).then_some("--handshake serves its cores from one thread")
        }
    }

    /// The responder of a further thread, around a shard of the first one's target.
    pub(super) fn build_beside(
        &self,
        first: &Responder,
        mut target: Target,
    ) -> (Responder, Reader) {
        let reader = target.endpoint.events.listen(self.whole_frames);
        target.endpoint.network.framer.marking = self.marking;
        let mut host = Host::new(target, first.host.link_mtu);
        (host.peers, host.threads) = (first.host.peers.clone(), first.host.threads.clone());
        let responder = Responder {
            host,
            sessions: Sessions::default(),
            census: first.census.clone(),
            harness: None,
            cores: None,
            streams: Streams::new(None, None),
            has_segment: false,
        };
        (responder, reader)
    }
}
