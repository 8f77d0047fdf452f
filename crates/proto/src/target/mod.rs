//! The engine as a target for other people's requests, with no I/O.
//!
//! It is a function of its [`Setup`] steps and of the frames that it is given, so a recording of
//! both replays to the same verdicts.

mod cursors;
mod first_packet;
mod regions;
mod shard;
mod striped;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use crate::endpoint::setup::{Identity, Origin, Policy, QpPlan, RegionPlan, Sending, Setup};
pub use cursors::Cursors;
pub use regions::ServedRegion;
use rustc_hash::{FxHashMap, FxHashSet};
use shard::Common;
pub use shard::Shard;

use crate::connect::cm;
use crate::connect::spec::{Declared, QpSpec};
use crate::endpoint::management::destination_qpn;
use crate::endpoint::{Application, Endpoint, Judged};
use crate::rules::{Access, Violation};
use crate::transport::memory::{Allowance, Discard, Memory, Sparse};
use crate::transport::{
    Address, Completion, CqId, DomainId, Outcome, Path, QpAttributes, QpConfig, ReceiveRequest,
    ReceiveSource, Region, Segment, Settings, VerbError,
};
use crate::wire::{Bth, Icrc, MAX_MESSAGE, Mtu, Packet, Psn, Qpn, Transport};

/// What the target has decided for itself.
#[derive(Clone, Debug)]
pub enum News {
    AdoptedQp(QpPlan),
    AdoptedKey {
        qpn: Qpn,
        rkey: u32,
    },
    TooManyToAdopt {
        limit: usize,
    },
    TooManyKeys {
        limit: usize,
    },
    /// The first packet told what the plan left open.
    Settled {
        qpn: Qpn,
        peer: Option<IpAddr>,
        transport: Option<Transport>,
    },
    MtuLearned {
        qpn: Qpn,
        mtu: Mtu,
    },
    /// The sender began afresh after the link dropped.
    Restarted(QpPlan),
    Resynchronised {
        qpn: Qpn,
        skipped: u32,
        psn: Psn,
    },
    RegionClosed(ServedRegion),
    /// A CM message from this address moved nothing forward.
    CmRefused(IpAddr, cm::Refusal),
}

#[derive(Debug)]
struct Served {
    plan: QpPlan,
    /// It exists in the engine. Until then, the first packet may fill in its plan.
    open: bool,
    mtu_settled: bool,
    adopts_key: bool,
    /// The key of its last request, which needs no second look.
    last_key: Option<u32>,
    /// Where its SENDs go, and that memory's key.
    inbox: (Arc<dyn Memory>, u32),
    /// The target's counts of the same name when this queue pair was last in sequence.
    losses: u64,
    link_drops: u64,
}

/// An endpoint that serves the queue pairs and regions which it is told of, or adopts.
#[derive(Debug)]
pub struct Target {
    pub endpoint: Endpoint,
    policy: Policy,
    qps: FxHashMap<Qpn, Served>,
    regions: BTreeMap<u32, ServedRegion>,
    /// Never adopted, or their mistakes would be hidden.
    introduced: FxHashSet<IpAddr>,
    shard: Shard,
    common: Arc<Common>,
    allowance: Arc<Allowance>,
    /// A declared region up to this size is not sparse.
    largest_block: u64,
    cq: CqId,
    losses: u64,
    link_drops: u64,
    news: VecDeque<News>,
}

impl Target {
    /// How many peers' addresses are remembered.
    const MAX_PEERS: usize = 1 << 16;

    pub fn new(policy: Policy) -> Target {
        let settings = Settings {
            read_retry_restarts: policy.read_retry_restarts,
            ..Settings::default()
        };
        let mut endpoint = Endpoint::new(settings, cm::Config::new(0), policy.udp_port);
        endpoint.network.is_responder = true;
        Target {
            cq: endpoint.engine.create_cq(usize::MAX),
            endpoint,
            policy,
            qps: FxHashMap::default(),
            regions: BTreeMap::new(),
            introduced: FxHashSet::default(),
            shard: Shard::ALL,
            common: Arc::default(),
            allowance: Allowance::new(policy.max_memory),
            largest_block: 256 << 20,
            losses: 0,
            link_drops: 0,
            news: VecDeque::new(),
        }
    }

    /// One of several whose memory is all sparse, and within one allowance.
    pub fn sharing(policy: Policy, allowance: &Arc<Allowance>) -> Target {
        Target {
            allowance: allowance.clone(),
            largest_block: 0,
            ..Target::new(policy)
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn identity(&self) -> &Identity {
        &self.endpoint.network.identity
    }

    pub fn apply(&mut self, setup: &Setup) -> Result<(), VerbError> {
        match setup {
            Setup::Identity(identity) => self.endpoint.network.identity = identity.clone(),
            Setup::Qp(plan) if !self.shard.owns(plan.spec.qpn) => {}
            Setup::Qp(plan) => self.plan_qp(plan.clone())?,
            Setup::Region(plan) => self.register(plan.clone())?,
            Setup::CloseQp(qpn) => self.close_qp(*qpn),
            Setup::CloseRegion(rkey) => self.close_region(*rkey),
            Setup::Introduced(peer) => self.introduce(*peer),
            Setup::LinkDropped => self.link_drops += 1,
        }
        Ok(())
    }

    /// The steps that set up what the user has declared.
    pub fn steps_for(declared: &Declared) -> impl Iterator<Item = Setup> {
        let regions = declared
            .regions
            .iter()
            .map(|spec| Setup::Region(RegionPlan::declared(spec.clone())));
        regions.chain(
            declared
                .qps
                .iter()
                .map(|spec| Setup::Qp(QpPlan::new(spec.clone(), Origin::Declared))),
        )
    }

    pub fn has_qp(&self, qpn: Qpn) -> bool {
        self.qps.contains_key(&qpn) || self.endpoint.engine.has_qp(qpn)
    }

    #[cfg(test)]
    pub fn qp_count(&self) -> usize {
        self.qps.len()
    }

    #[inline]
    pub fn plan(&self, qpn: Qpn) -> Option<&QpPlan> {
        self.qps.get(&qpn).map(|served| &served.plan)
    }

    /// The memory that holds the queue pair's latest SEND, and its key. It starts at address 0.
    pub fn inbox(&self, qpn: Qpn) -> Option<(&dyn Memory, u32)> {
        self.qps
            .get(&qpn)
            .map(|served| (&*served.inbox.0, served.inbox.1))
    }

    /// Changes when a queue pair of this number is made anew.
    pub fn incarnation(&self, qpn: Qpn) -> Option<u32> {
        self.inbox(qpn).map(|(_, key)| key)
    }

    /// It is open, its path MTU is known, and nothing was lost since its last packet.
    #[inline]
    fn is_settled(&self, served: &Served) -> bool {
        served.open
            && served.mtu_settled
            && (served.losses, served.link_drops) == (self.losses, self.link_drops)
    }

    fn plan_qp(&mut self, plan: QpPlan) -> Result<(), VerbError> {
        let qpn = plan.spec.qpn;
        if self.has_qp(qpn) {
            return Err(VerbError::QpnTaken(qpn));
        }
        let served = Served {
            open: false,
            mtu_settled: plan.spec.mtu.is_some(),
            adopts_key: plan.origin == Origin::Adopted && self.policy.adopts_keys,
            last_key: None,
            inbox: self.make_inbox(&plan)?,
            losses: self.losses,
            link_drops: self.link_drops,
            plan,
        };
        (self.common.adopted)
            .fetch_add(usize::from(served.plan.origin == Origin::Adopted), Relaxed);
        self.qps.insert(qpn, served);
        Ok(())
    }

    fn make_inbox(&mut self, plan: &QpPlan) -> Result<(Arc<dyn Memory>, u32), VerbError> {
        // No peer is likely to pick a key from here, and none could use it.
        const FIRST_KEY: u32 = 0xe5c7_0001;
        let memory: Arc<dyn Memory> = if plan.sending.is_some() {
            Arc::new(Sparse::new(&self.allowance))
        } else {
            Arc::new(Discard)
        };
        let key = loop {
            let key = FIRST_KEY.wrapping_add(self.common.inboxes_made.fetch_add(1, Relaxed));
            if !self.endpoint.engine.has_key(key) {
                break key;
            }
        };
        let (domain, access) = (DomainId(plan.domain), Access::LOCAL_WRITE);
        self.endpoint.engine.register(
            key,
            Region {
                domain,
                start: 0,
                len: MAX_MESSAGE,
                access,
                memory: memory.clone(),
                invalidatable: false,
            },
        )?;
        Ok((memory, key))
    }

    /// Opens a queue pair whose plan is complete without waiting for its first packet, so that
    /// it can send first.
    pub fn open(&mut self, qpn: Qpn) -> Result<(), VerbError> {
        let served = self.qps.get_mut(&qpn).ok_or(VerbError::NoSuchQp(qpn))?;
        if served.open {
            return Ok(());
        }
        let QpPlan {
            spec,
            local,
            domain,
            sending,
            ..
        } = &served.plan;
        let (defaults, cq) = (QpAttributes::default(), sending.map(|_| self.cq));
        let sending = sending.unwrap_or_default();
        let config = QpConfig {
            transport: spec.transport,
            domain: DomainId(*domain),
            send_cq: cq,
            receive_cq: cq,
            send_depth: Sending::DEPTH,
            receives: ReceiveSource::Own { depth: 1 },
        };
        let attributes = QpAttributes {
            access: spec.access,
            qkey: spec.qkey,
            address: Address::new(
                local.unwrap_or(defaults.address.local),
                spec.peer.unwrap_or(defaults.address.peer),
            ),
            mtu: spec.mtu.unwrap_or(if spec.transport == Transport::Ud {
                Mtu::Mtu4096
            } else {
                QpSpec::DEFAULT_MTU
            }),
            timeout: sending.timeout,
            retry_count: sending.retry_count,
            rnr_retry: sending.rnr_retry,
            initiator_depth: sending.read_depth,
            receive_psn: spec.psn,
            rnr_timer: spec.rnr_timer,
            send_psn: spec.send_psn.unwrap_or_default(),
            responder_depth: spec.read_depth,
            peer_qpn: spec.peer_qpn,
            ..defaults
        };
        self.endpoint.engine.open_qp(qpn, config, attributes)?;
        (self.endpoint.management).note_opened(&mut self.endpoint.engine, qpn);
        served.open = true;
        let buffer = Segment {
            address: 0,
            len: spec.receive_len.unwrap_or(MAX_MESSAGE as u32),
            lkey: served.inbox.1,
        };
        self.endpoint.engine.post_receives(
            qpn,
            ReceiveRequest::new(0, buffer),
            spec.receives.unwrap_or(u64::MAX),
        )
    }

    fn close_qp(&mut self, qpn: Qpn) {
        let Some(served) = self.qps.remove(&qpn) else {
            return;
        };
        (self.common.adopted)
            .fetch_sub(usize::from(served.plan.origin == Origin::Adopted), Relaxed);
        // Neither is there to remove if the queue pair was never opened.
        self.endpoint.engine.destroy_qp(qpn).ok();
        self.endpoint.engine.deregister(served.inbox.1).ok();
    }

    fn introduce(&mut self, peer: IpAddr) {
        if self.introduced.len() < Self::MAX_PEERS && self.introduced.insert(peer) {
            let is_theirs = |served: &&Served| {
                served.plan.origin == Origin::Adopted && served.plan.spec.peer == Some(peer)
            };
            let adopted: Vec<Qpn> = self
                .qps
                .values()
                .filter(is_theirs)
                .map(|served| served.plan.spec.qpn)
                .collect();
            adopted.into_iter().for_each(|qpn| self.close_qp(qpn));
        }
    }

    /// Those of the queue pairs that are planned with [`Sending`].
    #[inline]
    pub fn poll_completion(&mut self) -> Option<Completion> {
        self.endpoint.engine.poll_cq(self.cq)
    }

    #[inline]
    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }
}

impl Application for Target {
    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }

    #[inline]
    fn prepare(&mut self, _: Duration, path: &Path, bytes: &[u8]) -> Result<(), Violation> {
        // Most packets leave nothing to decide, and need no parsing for that.
        let served = destination_qpn(bytes).and_then(|qpn| self.qps.get(&qpn));
        if served.is_some_and(|served| self.is_settled(served) && !served.adopts_key) {
            return Ok(());
        }
        match Packet::parse(bytes) {
            Ok(packet) if !matches!(path.icrc, Icrc::Bad { .. }) => self.prepare_qp(path, &packet),
            _ => Ok(()),
        }
    }

    #[inline]
    fn assess(&mut self, _: Duration, judged: &mut Judged<'_>) {
        if let Some(refusal) = judged.refusal {
            self.news.push_back(News::CmRefused(judged.source, refusal));
        }
        // Verdicts and completions say all that the engine's events do.
        while self.endpoint.engine.poll_event().is_some() {}
        if self.losses == 0 && self.link_drops == 0 {
            return;
        }
        let is_request = |bth: &Bth| judged.is_sound && !bth.opcode.operation().is_response();
        let request = Bth::parse(judged.bytes).filter(is_request);
        if let Some(served) = request.and_then(|bth| self.qps.get_mut(&bth.dest_qpn)) {
            let verdict = &judged.judgement.verdict;
            judged.judgement.our_loss = served.losses != self.losses
                && matches!(verdict.violation, Some(Violation::PsnAhead { .. }));
            if verdict.outcome == Outcome::Executed {
                (served.losses, served.link_drops) = (self.losses, self.link_drops);
            }
        }
    }

    fn note_loss(&mut self) {
        self.losses += 1;
    }
}
