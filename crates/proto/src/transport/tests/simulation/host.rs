//! One end: an engine, the program that posts to it, and its link.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::super::bench::Tray;
use super::journal::Journal;
use super::network::Network;
use super::pick;
use super::plan::{self, Plan};
use crate::rules::framing::{self, Arrival};
use crate::rules::{Access, QpState};
use crate::transport::memory::{Dense, Memory};
use crate::transport::*;
use crate::wire::{
    Frame, Mtu, Operation, Packet, Psn, Qpn, ROCE_PORT, RnrTimer, Start, Syndrome, Transport,
};

const QPNS: [Qpn; 2] = [Qpn::new(0x11), Qpn::new(0x22)];
const TIME_PER_FRAME: Duration = Duration::from_micros(1);

/// What the wire saw of one request PSN.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts {
    pub count: u64,
    /// How many mishaps the network had had before the first.
    pub earlier_mishaps: u64,
}

#[derive(Debug)]
pub struct Host {
    index: usize,
    pub engine: Engine,
    pub config: QpConfig,
    pub attributes: QpAttributes,
    /// What this end asks of its peer.
    pub plan: Rc<Plan>,
    /// What the peer stored here, and what our READs and atomics brought back.
    pub target: Arc<Journal>,
    pub results: Arc<Journal>,
    /// Not yet posted, each with its earliest time.
    sends: VecDeque<(Duration, SendRequest)>,
    receives: VecDeque<(Duration, ReceiveRequest)>,
    pub short_of_receives: bool,
    pub sends_done: Vec<Completion>,
    pub receives_done: Vec<Completion>,
    pub attempts: HashMap<Psn, Attempts>,
    pub rnr_naks: u32,
    pub failed_at: Option<Duration>,
    burst: usize,
    link_free: Duration,
}

/// Spreads items over time, with pauses of up to `longest` microseconds.
fn timetable<T: Clone>(rng: &mut Rng, items: &[T], longest: u64) -> VecDeque<(Duration, T)> {
    let mut time = Duration::ZERO;
    let place = |item: &T| {
        if rng.u8(..3) == 0 {
            time += Duration::from_micros(rng.u64(..=longest));
        }
        (time, item.clone())
    };
    items.iter().map(place).collect()
}

impl Host {
    pub fn pair(rng: &mut Rng, mtu: Mtu) -> [Host; 2] {
        let v4 = [1, 2].map(|last| IpAddr::from([192, 0, 2, last]));
        let v6 = [1, 2].map(|last| IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, last]));
        let ips = pick(rng, &[v4, v6]);
        let plans = [(); 2].map(|()| Rc::new(Plan::random(rng, mtu.bytes())));
        let psns = [(); 2].map(|()| {
            let reach = pick(rng, &[1, 30, 100, Psn::MAX]);
            Psn::new(Psn::MAX - rng.u32(..reach))
        });
        let depths = [(); 2].map(|()| pick(rng, &[1, 2, 3, 4, 16]));
        [(0, 1), (1, 0)].map(|(own, peer)| {
            let attributes = QpAttributes {
                access: Access::all(),
                address: Address::new(ips[own], ips[peer]),
                mtu,
                timeout: rng.u8(10..15),
                retry_count: pick(rng, &[0, 1, 2, 4, 6, 7, 7, 7, 7, 7, 7, 7]),
                rnr_retry: pick(rng, &[0, 1, 6, 7, 7, 7]),
                rnr_timer: RnrTimer::new(rng.u8(8..16)),
                send_psn: psns[own],
                receive_psn: psns[peer],
                initiator_depth: depths[own],
                responder_depth: depths[peer],
                peer_qpn: QPNS[peer],
                ..QpAttributes::default()
            };
            Host::new(rng, own, attributes, &plans[own], &plans[peer])
        })
    }

    fn new(
        rng: &mut Rng,
        index: usize,
        attributes: QpAttributes,
        plan: &Rc<Plan>,
        served: &Plan,
    ) -> Host {
        let mut engine = Engine::new(Settings {
            window: pick(rng, &[1, 2, 7, 16, 128, 128]),
            read_retry_restarts: rng.bool(),
            adapts_to_loss: rng.bool(),
            ..Settings::default()
        });
        let shared = ReceiveSource::Shared(engine.create_srq(DomainId(0), 64));
        let own = ReceiveSource::Own { depth: 64 };
        let config = QpConfig {
            transport: Transport::Rc,
            domain: DomainId(0),
            send_cq: Some(engine.create_cq(64)),
            receive_cq: Some(engine.create_cq(64)),
            send_depth: pick(rng, &[1, 3, 8, 64, 64]),
            receives: pick(rng, &[own, own, shared]),
        };
        engine.open_qp(QPNS[index], config, attributes).unwrap();
        let mut target = served.arena.clone();
        target.resize(served.target_len as usize, 0);
        let (send_pause, receive_pause) =
            (pick(rng, &[0, 0, 20, 500]), pick(rng, &[0, 0, 300, 3000]));
        let mut host = Host {
            index,
            engine,
            config,
            attributes,
            plan: plan.clone(),
            target: Arc::new(Journal::new(target)),
            results: Arc::new(Journal::new(vec![0; plan.results_len as usize])),
            sends: timetable(rng, &plan.requests, send_pause),
            receives: timetable(rng, &served.receives, receive_pause),
            short_of_receives: receive_pause > 0,
            sends_done: Vec::new(),
            receives_done: Vec::new(),
            attempts: HashMap::new(),
            rnr_naks: 0,
            failed_at: None,
            burst: pick(rng, &[1, 4, 64]),
            link_free: Duration::ZERO,
        };
        host.register(served);
        host
    }

    fn register(&mut self, served: &Plan) {
        let source: Arc<dyn Memory> = Arc::new(Dense::from(self.plan.source.clone()));
        let (target, results): (Arc<dyn Memory>, Arc<dyn Memory>) =
            (self.target.clone(), self.results.clone());
        let (arena_len, local) = (served.arena.len() as u64, Access::LOCAL_WRITE);
        let lasting = [
            (
                plan::SOURCE,
                &source,
                self.plan.source.len() as u64,
                Access::BIND_WINDOW,
            ),
            (plan::RESULTS, &results, self.plan.results_len, local),
            (plan::ARENA, &target, arena_len, Access::all()),
            (plan::ARENA_WITHOUT_RIGHTS, &target, arena_len, local),
            (plan::INBOX, &target, served.target_len, local),
        ];
        let passing = self.plan.own_keys.iter().chain(&served.peer_keys);
        for (key, memory, len, access) in lasting
            .into_iter()
            .chain(passing.map(|key| (*key, &source, 8, local)))
        {
            let region = Region {
                domain: DomainId(0),
                start: plan::BASE,
                len,
                access,
                memory: memory.clone(),
                invalidatable: true,
            };
            self.engine.register(key, region).unwrap();
        }
        self.engine
            .allocate_window(plan::WINDOW, DomainId(0), WindowKind::Type1)
            .unwrap();
    }

    pub fn receive(&mut self, now: Duration, bytes: &[u8]) {
        let frame = Frame::parse(bytes, Start::Ethernet, ROCE_PORT);
        let is_whole = |roce: &_| framing::apply(&frame, roce, &Arrival::default()).is_ok();
        let Some((roce, ip)) = frame.roce().copied().filter(is_whole).zip(frame.ip) else {
            return;
        };
        self.engine
            .handle_packet(now, &Path::new(&ip, roce.icrc()), roce.transport());
        let aeth = roce.packet().ok().and_then(|packet| packet.headers.aeth);
        self.rnr_naks +=
            u32::from(aeth.is_some_and(|aeth| matches!(aeth.syndrome, Syndrome::Rnr(_))));
    }

    fn status(&self) -> QpStatus {
        self.engine.query_qp(QPNS[self.index]).unwrap()
    }

    fn can_post(&self) -> bool {
        self.status().sends_pending < self.config.send_depth
    }

    fn post(&mut self, now: Duration) {
        let qpn = QPNS[self.index];
        while let Some((_, request)) = self.receives.pop_front_if(|(time, _)| *time <= now) {
            match self.config.receives {
                ReceiveSource::Shared(srq) => {
                    self.engine.post_shared_receive(srq, request).unwrap()
                }
                _ => self.engine.post_receive(qpn, request).unwrap(),
            }
        }
        while self.can_post()
            && let Some((_, request)) = self.sends.pop_front_if(|(time, _)| *time <= now)
        {
            self.engine.post_send(qpn, request).unwrap();
        }
    }

    pub fn act(&mut self, now: Duration, network: &mut Network) {
        self.post(now);
        self.engine.handle_timeout(now);
        if now >= self.link_free {
            let packets = Tray::collect(&mut self.engine, now, self.burst);
            self.link_free = now + TIME_PER_FRAME * packets.len() as u32;
            for (route, packet) in packets {
                self.count_attempt(&packet, network.mishaps);
                network.carry(now, 1 - self.index, &route, &packet);
            }
        }
        for (cq, done) in [
            (self.config.send_cq, &mut self.sends_done),
            (self.config.receive_cq, &mut self.receives_done),
        ] {
            done.extend(std::iter::from_fn(|| self.engine.poll_cq(cq?)));
        }
        if self.status().state == QpState::Error {
            self.failed_at.get_or_insert(now);
        }
    }

    fn count_attempt(&mut self, packet: &[u8], earlier_mishaps: u64) {
        let packet = Packet::parse(packet).unwrap();
        let operation = packet.opcode().operation();
        if !operation.is_response() && operation != Operation::Cnp {
            let first = Attempts {
                count: 0,
                earlier_mishaps,
            };
            self.attempts.entry(packet.psn()).or_insert(first).count += 1;
        }
    }

    pub fn next_time(&self) -> Option<Duration> {
        let times = [
            self.engine.poll_timeout(),
            self.engine.wants_to_transmit().then_some(self.link_free),
            self.sends
                .front()
                .filter(|_| self.can_post())
                .map(|(time, _)| *time),
            self.receives.front().map(|(time, _)| *time),
        ];
        times.into_iter().flatten().min()
    }
}
