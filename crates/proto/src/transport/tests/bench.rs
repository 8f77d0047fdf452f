//! One engine with one queue pair and one region, and a script in place of its peer.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::packets::{Brief, Wire};
use crate::rules::{Access, QpState, Rule, Status};
use crate::transport::memory::{Dense, Memory};
use crate::transport::*;
use crate::wire::{Aeth, Mtu, Packet, Psn, Qpn, Transport};

pub const OWN: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const QPN: Qpn = Qpn::new(0x11);
pub const PEER_QPN: Qpn = Qpn::new(0x22);
pub const QKEY: u32 = 0x1111_1111;
pub const KEY: u32 = 0x1234;
pub const VA: u64 = 0x7f00_0001_0000;
pub const LEN: u64 = 0x1_0000;
pub const MTU: u32 = 256;

pub const THERE: Remote = Remote {
    va: 0x5000,
    rkey: 0x77,
};
pub const WRITE: Action = Action::Write(THERE);
pub const READ: Action = Action::Read(THERE);
pub const ADD: Action = Action::FetchAdd { at: THERE, add: 5 };
/// 4.096 us times 2 to the 14th.
pub const ACK_TIMEOUT: Duration = Duration::from_nanos(67_108_864);
pub const RNR_WAIT: Duration = Duration::from_micros(640);
pub const INSTANT: Duration = Duration::from_nanos(1);

/// What the region holds at first.
pub fn pattern(range: Range<u32>) -> Vec<u8> {
    range.map(|offset| (offset % 251) as u8).collect()
}

pub fn segment(offset: u32, len: u32) -> Segment {
    Segment {
        address: VA + u64::from(offset),
        len,
        lkey: KEY,
    }
}

pub fn datagram_to(peer: IpAddr, qpn: Qpn, qkey: u32, len: u32) -> SendRequest {
    let address = Address::new(OWN, peer);
    SendRequest {
        destination: Some(Box::new(Destination { address, qpn, qkey })),
        ..SendRequest::new(1, Action::Send, segment(0, len))
    }
}

/// Takes packets up to a limit.
#[derive(Debug)]
pub struct Tray {
    room: usize,
    packets: Vec<(Route, Vec<u8>)>,
    series: Option<(Route, Series, Vec<u8>)>,
}

impl Tray {
    pub fn collect(engine: &mut Engine, now: Duration, room: usize) -> Vec<(Route, Vec<u8>)> {
        let mut tray = Tray {
            room,
            packets: Vec::new(),
            series: None,
        };
        engine.poll_transmit(now, &mut tray);
        tray.packets
    }
}

impl Outbox for Tray {
    fn has_room(&self) -> bool {
        self.packets.len() < self.room
    }

    fn reserve(&mut self, route: &Route, len: usize) -> &mut [u8] {
        &mut self.packets.push_mut((*route, vec![0xaa; len])).1
    }

    /// By the first PSN, so that every test has both ways and series that are cut short.
    fn reserve_series(&mut self, route: &Route, series: Series, mtu: usize) -> Option<&mut [u8]> {
        let most = (series.bth.psn.value() % 7).min((self.room - self.packets.len()) as u32);
        let series = (most > 0).then(|| series.up_to(most))?;
        let payloads = vec![0xaa; series.count as usize * mtu];
        Some(&mut self.series.insert((*route, series, payloads)).2)
    }

    fn commit(&mut self) {
        if let Some((route, series, payloads)) = self.series.take() {
            for (index, payload) in
                (0..).zip(payloads.chunks(payloads.len() / series.count as usize))
            {
                self.packets
                    .push((route, [&series.bth_at(index).to_bytes(), payload].concat()));
            }
        }
    }

    fn cancel(&mut self) {
        if self.series.take().is_none() {
            self.packets.pop();
        }
    }
}

#[derive(Debug)]
pub struct Bench {
    pub engine: Engine,
    pub now: Duration,
    pub cq: CqId,
    pub config: QpConfig,
    pub attributes: QpAttributes,
    memory: Arc<Dense>,
}

impl Bench {
    /// Expects PSN 100 and sends from 500. Both queues complete into `cq`.
    pub fn new(transport: Transport, change: impl FnOnce(&mut Bench)) -> Bench {
        let mut engine = Engine::default();
        let cq = engine.create_cq(1024);
        let mut bench = Bench {
            engine,
            now: Duration::from_secs(1),
            cq,
            config: QpConfig {
                transport,
                domain: DomainId(0),
                send_cq: Some(cq),
                receive_cq: Some(cq),
                send_depth: 16,
                receives: ReceiveSource::Own { depth: 16 },
            },
            attributes: QpAttributes {
                access: Access::all(),
                qkey: QKEY,
                address: Address::new(OWN, PEER),
                mtu: Mtu::Mtu256,
                receive_psn: Psn::new(100),
                send_psn: Psn::new(500),
                initiator_depth: 2,
                responder_depth: 2,
                peer_qpn: PEER_QPN,
                ..QpAttributes::default()
            },
            memory: Arc::new(pattern(0..LEN as u32).into()),
        };
        bench.register(KEY, |_| ());
        change(&mut bench);
        bench.open(QPN);
        bench
    }

    pub fn rc() -> Bench {
        Bench::rc_with(|_| ())
    }

    pub fn rc_with(change: impl FnOnce(&mut QpAttributes)) -> Bench {
        Bench::new(Transport::Rc, |bench| change(&mut bench.attributes))
    }

    pub fn open(&mut self, qpn: Qpn) {
        self.engine
            .open_qp(qpn, self.config, self.attributes)
            .unwrap();
    }

    /// Another key to the same memory.
    pub fn register(&mut self, key: u32, change: impl FnOnce(&mut Region)) {
        let mut region = Region {
            domain: DomainId(0),
            start: VA,
            len: LEN,
            access: Access::all(),
            memory: self.memory.clone(),
            invalidatable: false,
        };
        change(&mut region);
        self.engine.register(key, region).unwrap();
    }

    /// Receive `id` lies `id` KiB into the region.
    pub fn post_receive(&mut self, id: u32, len: u32) {
        let request = ReceiveRequest::new(id.into(), segment(id * 1024, len));
        self.engine.post_receive(QPN, request).unwrap();
    }

    pub fn post(&mut self, id: u64, action: Action, len: u32) -> Step {
        self.post_request(SendRequest::new(id, action, segment(0, len)))
    }

    pub fn post_request(&mut self, request: SendRequest) -> Step {
        self.engine.post_send(QPN, request).unwrap();
        self.transmit()
    }

    pub fn wait(&mut self, time: Duration) -> Step {
        self.now += time;
        if self
            .engine
            .poll_timeout()
            .is_some_and(|due| due <= self.now)
        {
            self.engine.handle_timeout(self.now);
        }
        self.transmit()
    }

    pub fn go_to(&mut self, state: QpState) {
        self.engine.modify_qp(QPN, &QpChange::to(state)).unwrap();
    }

    /// Hands a packet over, and lets nothing leave.
    pub fn take(&mut self, wire: Wire) -> Verdict {
        self.engine
            .handle_packet(self.now, &wire.path, &wire.bytes())
    }

    pub fn receive(&mut self, wire: Wire) -> Step {
        let verdict = Some(self.take(wire));
        Step {
            verdict,
            ..self.transmit()
        }
    }

    pub fn transmit(&mut self) -> Step {
        self.transmit_up_to(4096)
    }

    pub fn transmit_up_to(&mut self, room: usize) -> Step {
        let packets = Tray::collect(&mut self.engine, self.now, room);
        let parse = |(route, bytes): &(Route, Vec<u8>)| {
            let packet = Packet::parse(bytes).unwrap();
            Wire {
                path: Path::along(route),
                headers: packet.headers,
                payload: packet.payload.to_vec(),
            }
        };
        Step {
            verdict: None,
            sent: packets.iter().map(parse).collect(),
        }
    }

    pub fn memory(&self, range: Range<u32>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.memory.read(range.start.into(), &mut bytes);
        bytes
    }

    pub fn is_untouched(&self) -> bool {
        self.memory(0..LEN as u32) == pattern(0..LEN as u32)
    }

    pub fn status(&self) -> QpStatus {
        self.engine.query_qp(QPN).unwrap()
    }

    pub fn state(&self) -> QpState {
        self.status().state
    }

    pub fn completions(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.engine.poll_cq(self.cq)).collect()
    }

    /// The identifier and status of each new completion.
    pub fn completed(&mut self) -> Vec<(u64, Status)> {
        self.completions()
            .iter()
            .map(|done| (done.id, done.status))
            .collect()
    }

    pub fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.engine.poll_event()).collect()
    }
}

/// What one line of a script brought about.
#[derive(Debug)]
pub struct Step {
    pub verdict: Option<Verdict>,
    pub sent: Vec<Wire>,
}

impl Step {
    #[track_caller]
    pub fn sends(self, expected: impl IntoIterator<Item = impl Into<Brief>>) -> Step {
        let sent: Vec<Brief> = self.sent.iter().cloned().map(Brief::from).collect();
        let expected: Vec<Brief> = expected.into_iter().map(Into::into).collect();
        assert_eq!(sent, expected, "{:?}", self.verdict);
        self
    }

    #[track_caller]
    pub fn answers(self, expected: impl Into<Brief>) -> Step {
        self.sends([expected])
    }

    #[track_caller]
    pub fn stays_silent(self) -> Step {
        self.sends(None::<Brief>)
    }

    #[track_caller]
    pub fn is(self, outcome: Outcome) -> Step {
        assert_eq!(self.verdict.unwrap().outcome, outcome, "{:?}", self.verdict);
        self
    }

    #[track_caller]
    pub fn breaks(self, rule: Rule) -> Step {
        let violation = self.verdict.unwrap().violation;
        assert_eq!(
            violation.map(|violation| violation.rule()),
            Some(rule),
            "{violation:?}"
        );
        self
    }

    #[track_caller]
    pub fn drops_for(self, rule: Rule) -> Step {
        self.breaks(rule).is(Outcome::Dropped).stays_silent()
    }

    pub fn psns(&self) -> Vec<u32> {
        self.sent
            .iter()
            .map(|wire| wire.headers.bth.psn.value())
            .collect()
    }

    /// Of the last packet sent.
    pub fn aeth(&self) -> Aeth {
        self.sent.last().unwrap().headers.aeth.unwrap()
    }

    pub fn payload(&self) -> Vec<u8> {
        self.sent
            .iter()
            .flat_map(|wire| wire.payload.clone())
            .collect()
    }
}
