//! One client of perftest or a pingpong program, from its first message to its last.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::expectation::Expectation;
use super::host::Host;
use super::journal::Notice;
use super::roles::{Role, Roles, first_guess};
use super::sessions::Offer;
use crate::connect::handshake::{
    self, Abilities, Carrier, QpRecord, QpRequest, Server, ServerStep, Tool, Verb, Version,
};
use crate::connect::spec::{QpSpec, RegionSpec};
use crate::device::target::{Origin, QpPlan, RegionPlan, Sending, Setup};
use crate::rules::Rule;
use crate::transport::Remote;
use crate::wire::{Gid, MAX_MESSAGE, Qpn, Transport};

/// How long a client may owe us a message before we say so. perftest itself pauses for 1 s.
const STALL: Duration = Duration::from_secs(5);
/// After this many records with one queue pair, a latency test or a SEND test begins.
const LATENCY_BARRIER: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Talking,
    /// The handshake is over or broken off, and packets may go on until the client starts another.
    Streaming,
    /// A real server would have exited at this time.
    Finished(Duration),
}

#[derive(Debug)]
pub(super) struct Handshake {
    pub server: Server,
    /// The two ends of the control connection.
    pub peer: IpAddr,
    local: IpAddr,
    pub domain: u32,
    pub phase: Phase,
    /// Messages for the client, each to be written in one piece.
    pub outgoing: VecDeque<Vec<u8>>,
    /// The queue pairs that are ours to close.
    pub qps: Vec<Qpn>,
    /// Under `-R`, the queue pairs that CM has made, once it is expected to.
    cm_qps: Option<Vec<Qpn>>,
    pub tool: Option<Tool>,
    pub heard: Duration,
    /// The link dropped, so the client may be gone without a word.
    pub suspect: bool,
    expectation: Expectation,
    contents: Option<Arc<[u8]>>,
    keys: Vec<u32>,
    first: Option<(Qpn, QpRequest)>,
    owes_message: bool,
}

impl Handshake {
    pub fn new(
        carrier: Carrier,
        ends: (IpAddr, IpAddr),
        domain: u32,
        offer: &Offer,
        host: &Host,
        now: Duration,
    ) -> Handshake {
        let abilities = Abilities {
            mtu: host.offered_mtu(),
            read_depth: QpSpec::DEFAULT_READ_DEPTH,
        };
        Handshake {
            server: Server::new(carrier, abilities),
            peer: ends.0,
            local: ends.1,
            domain,
            phase: Phase::Talking,
            outgoing: VecDeque::new(),
            qps: Vec::new(),
            cm_qps: None,
            tool: None,
            heard: now,
            suspect: false,
            expectation: offer.expectation,
            contents: offer.contents.clone(),
            keys: Vec::new(),
            first: None,
            owes_message: true,
        }
    }

    /// Whether the next CM connection from the client is one of its queue pairs.
    pub fn awaits_connections(&self) -> bool {
        self.phase == Phase::Talking && self.cm_qps.is_some() && self.first.is_none()
    }

    pub fn add_cm_qp(&mut self, qpn: Qpn) {
        self.cm_qps.get_or_insert_default().push(qpn);
    }

    pub fn first_qp(&self) -> Option<Qpn> {
        self.first.map(|(qpn, _)| qpn)
    }

    /// Acts on all that the client has said.
    pub fn advance(&mut self, now: Duration, host: &mut Host, roles: &mut Roles) {
        self.heard = now;
        while self.phase == Phase::Talking {
            let outcome = match self.server.poll() {
                Ok(Some(step)) => self.take(step, now, host, roles),
                Ok(None) => return,
                // A script that waits for the port to open has done nothing wrong.
                Err(handshake::Error::Closed { .. }) if self.tool.is_none() => Err(Notice::note(
                    format!("{} connected and left without a handshake", self.peer),
                )),
                Err(error) => Err(self.failure(error)),
            };
            if let Err(notice) = outcome {
                host.say(notice);
                self.phase = Phase::Finished(now);
            }
        }
    }

    fn failure(&self, why: impl std::fmt::Display) -> Notice {
        Notice::broken(
            Rule::HandshakeFailed,
            format!("the handshake with {} failed: {why}", self.peer),
        )
    }

    fn take(
        &mut self,
        step: ServerStep,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) -> Result<(), Notice> {
        let peer = self.peer;
        match step {
            ServerStep::Send(message) => self.outgoing.push_back(message),
            ServerStep::Greeted(tool, version) => {
                self.tool = Some(tool);
                self.expectation.reads_back = version == Some(Version::OURS);
                if tool == Tool::Pingpong {
                    self.expectation = Expectation { transport: self.expectation.transport, ..Expectation::default() };
                }
                host.set_up_or_warn(Setup::Introduced(peer));
                let version = version.map(|version| format!(" {version}")).unwrap_or_default();
                host.say(Notice::note(format!("{peer} is a {tool}{version} client")));
            }
            ServerStep::Test(test) => self.expectation = Expectation { reads_back: self.expectation.reads_back, ..test.into() },
            ServerStep::ExpectConnections => self.cm_qps = Some(Vec::new()),
            ServerStep::NeedQp(request) => {
                let record = self.make_qp(&request, host, roles)?;
                self.first.get_or_insert((record.qpn, request));
                self.server.provide(record);
            }
            ServerStep::Barrier { exchanges } => self.pass_barrier(exchanges, now, host, roles),
            ServerStep::Contradiction { first, now } => host.say(Notice::warning(format!(
                "{peer} first announced QP {} and PSN {}, and now QP {} and PSN {}, or another key or address; the first stands",
                first.qpn, first.psn, now.qpn, now.psn
            ))),
            ServerStep::Report(report) => {
                host.say(Notice::note(format!("{peer} reports {} messages of {} bytes", report.iterations, report.size)));
            }
            ServerStep::PingpongStarts => self.phase = Phase::Streaming,
            ServerStep::End { early: true } => {
                let message = format!("{peer} closed the handshake early; a real server would exit now, but its QPs stay open here");
                host.say(Notice::warning(message));
                self.phase = Phase::Streaming;
            }
            ServerStep::End { early: false } => {
                host.say(Notice::note(format!("{peer} has finished")));
                self.first.iter().for_each(|(qpn, _)| roles.dismiss(*qpn));
                self.phase = Phase::Finished(now);
            }
        }
        Ok(())
    }

    fn make_qp(
        &mut self,
        request: &QpRequest,
        host: &mut Host,
        roles: &mut Roles,
    ) -> Result<QpRecord, Notice> {
        let numbers = host.pick(request.peer.qpn);
        let mut record = QpRecord {
            qpn: numbers.qpn,
            psn: numbers.psn,
            gid: self.local.into(),
            ..QpRecord::default()
        };
        let origin = if self.tool == Some(Tool::Pingpong) {
            Origin::Pingpong
        } else {
            Origin::Perftest
        };
        if request.connected_by_cm {
            let made = self.cm_qps.iter().flatten().nth(request.index);
            record.qpn =
                *made.ok_or_else(|| self.failure("it describes more QPs than it has connected"))?;
            roles.dismiss(record.qpn);
        } else {
            let (peer, local) = self.addresses(request.peer.gid, host)?;
            record.gid = local.into();
            host.set_up_or_warn(Setup::Introduced(peer));
            host.find_hop(peer, self.peer);
            host.set_up_or_warn(Setup::Qp(self.plan(request, &record, peer, origin, host)));
            self.qps.push(record.qpn);
        }
        if origin == Origin::Pingpong {
            // Already now, since its first message may overtake the end of its handshake.
            roles.assign(record.qpn, Role::Echo);
        } else {
            (record.va, record.rkey) = (numbers.va, numbers.rkey);
            self.make_region(&record, request.page_size, host);
            let unknowns = self.expectation.unknowns();
            if request.index == 0 && !unknowns.is_empty() {
                host.say(Notice::note(format!(
                    "this handshake does not say, so we cannot judge: {}",
                    unknowns.join("; ")
                )));
            }
        }
        Ok(record)
    }

    /// The peer's address and ours, for RoCE.
    fn addresses(&self, gid: Gid, host: &mut Host) -> Result<(IpAddr, IpAddr), Notice> {
        let peer = if gid.is_zero() { self.peer } else { gid.ip() };
        if self.first.is_none() && gid.is_zero() {
            host.say(Notice::broken(Rule::GidZero, format!("{peer} announced a zero GID; a real server would fail, but we go on with its TCP address")));
        }
        let local = host.address_for(peer, self.local).ok_or_else(|| {
            let why = format!(
                "it announced the GID {gid}, and this interface has no address of that kind"
            );
            self.failure(why).with_fix(
                "Choose another GID index in the client, or give us an address with --ip.",
            )
        })?;
        Ok((peer, local))
    }

    fn plan(
        &self,
        request: &QpRequest,
        ours: &QpRecord,
        peer: IpAddr,
        origin: Origin,
        host: &Host,
    ) -> QpPlan {
        let spec = QpSpec {
            peer: Some(peer),
            transport: self.expectation.transport.unwrap_or(Transport::Rc),
            mtu: request.mtu.or(host.target.policy().mtu),
            receive_len: self.expectation.receive_len(),
            access: if origin == Origin::Pingpong {
                Default::default()
            } else {
                self.expectation.access()
            },
            send_psn: Some(ours.psn),
            ..QpSpec::new(ours.qpn, request.peer.qpn, request.peer.psn)
        };
        QpPlan {
            local: Some(ours.gid.ip()),
            transport_known: self.expectation.transport.is_some(),
            domain: self.domain,
            sending: Some(Sending::default()),
            peer_memory: (origin == Origin::Perftest)
                .then_some((request.peer.va, request.peer.rkey)),
            ..QpPlan::new(spec, origin)
        }
    }

    fn make_region(&mut self, ours: &QpRecord, page_size: u32, host: &mut Host) {
        let len = self
            .expectation
            .size
            .map(|size| size.max(page_size.into()).max(1));
        let spec = RegionSpec {
            access: self.expectation.access(),
            ..RegionSpec::new(ours.va, len.unwrap_or(MAX_MESSAGE), ours.rkey)
        };
        host.set_up_or_warn(Setup::Region(RegionPlan {
            spec,
            origin: Origin::Perftest,
            domain: self.domain,
            len_known: len.is_some(),
        }));
        self.keys.push(ours.rkey);
        let region = host.target.region(ours.rkey).zip(self.contents.as_deref());
        if let Some(Err(error)) = region.map(|(region, contents)| region.load(contents)) {
            host.say(Notice::warning(format!(
                "--load: the region is not filled: {error}"
            )));
        }
    }

    /// In a latency test of WRITEs or SENDs, the server sends too.
    fn pass_barrier(&mut self, exchanges: u64, now: Duration, host: &mut Host, roles: &mut Roles) {
        let Some((qpn, request)) = self.first else {
            return;
        };
        self.owes_message = exchanges < 2 * self.keys.len() as u64 + 1;
        let target = Remote {
            va: request.peer.va,
            rkey: request.peer.rkey,
        };
        let guess = first_guess(target, request.page_size);
        let write_len = self.expectation.size.map_or(guess, |size| size as u32);
        match self.expectation.test {
            _ if exchanges != LATENCY_BARRIER || self.keys.len() != 1 => roles.stop_guessing(qpn),
            None if roles.has_heard(qpn) => {}
            None => roles.guess(qpn, now, target, write_len),
            Some(test) if test.latency && test.verb == Verb::Write => {
                host.target
                    .plan(qpn)
                    .and_then(|plan| plan.spec.peer)
                    .into_iter()
                    .for_each(|peer| host.find_hop(peer, self.peer));
                roles.start_writing(qpn, now, host, target, write_len);
            }
            Some(test) if test.latency && test.verb.takes_receives() => {
                roles.assign(qpn, Role::Echo)
            }
            Some(_) => {}
        }
    }

    /// Says once that the client has stopped in the middle of setting up.
    pub fn check_stall(&mut self, now: Duration, host: &mut Host) {
        if self.phase == Phase::Talking && self.owes_message && now >= self.heard + STALL {
            self.owes_message = false;
            let awaited = self.server.awaited();
            host.say(Notice::warning(format!(
                "{} has been silent for {STALL:?} in its handshake; we wait for {awaited}",
                self.peer
            )));
        }
    }

    pub fn close(&mut self, host: &mut Host, roles: &mut Roles) {
        self.first = None;
        for qpn in self.qps.drain(..) {
            roles.forget(qpn);
            host.set_up_or_warn(Setup::CloseQp(qpn));
        }
        self.keys
            .drain(..)
            .for_each(|rkey| host.set_up_or_warn(Setup::CloseRegion(rkey)));
    }
}
