//! A requester on a simulator's bus: one RC or UC queue pair, whose calls never wait.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crossbeam_channel::{Receiver, unbounded};
use rustc_hash::FxHashMap;
use softroce_io::{Attachment, Runtime};
use softroce_proto::pace::PaceMeter;

use super::{End, Start};
use crate::connect::cm::{Offer, Route};
use crate::connect::spec::{BenchSpec, QpSpec, RegionSpec};
use crate::endpoint::LowerHeaders;
use crate::link::{BusEnd, BusLink, own_mac};
use crate::verbs::raw::{Driver, RawDevice};
use crate::verbs::{
    Access, Attributes, CompletionQueue, DeviceOptions, Domain, Error, QpOptions, QueuePair,
    ReceiveRequest, Region, Remote, SendRequest, Status, Transport, WorkKind,
};
use crate::wire::cm::CommId;
use crate::wire::{MAX_MESSAGE, Mac, Mtu, Qpn, Vlans};

/// How many requests the queue pair has at once. Further ones wait for their turn.
const SEND_DEPTH: usize = 128;
/// Receives are posted again at once, so that the design never meets an RNR NAK.
const RECEIVES: usize = 4;
/// The longest SEND that the design may send.
const RECEIVE_LEN: usize = 1 << 20;
/// The id of the first receive. Those of requests stay below it.
const FIRST_RECEIVE: u64 = 1 << 63;
const USUAL_ACK_TIMEOUT: u8 = 14;

/// The design, and how the requester reaches it.
#[derive(Clone, Debug)]
pub struct Peer {
    pub start: Start,
    /// The design's address, with its port for CM.
    pub address: SocketAddr,
    pub own_address: IpAddr,
    /// Without it, the design is asked by ARP.
    pub mac: Option<Mac>,
    pub udp_port: u16,
    /// The design's queue pair. Without it, we connect by CM.
    pub qp: Option<QpSpec>,
    /// The path MTU that CM asks for.
    pub mtu: Mtu,
    /// Without it, one that suits the bus.
    pub ack_timeout: Option<u8>,
    /// Memory of ours that the design may use.
    pub regions: Vec<RegionSpec>,
    pub faults: BenchSpec,
    pub pcap: Option<PathBuf>,
}

/// Work for the design.
#[derive(Clone, Debug)]
pub enum Request {
    Write(Remote, Vec<u8>, Option<u32>),
    Send(Vec<u8>, Option<u32>),
    Read(Remote, usize),
    FetchAdd(Remote, u64),
    /// The expected value, and the new one.
    CompareSwap(Remote, u64, u64),
}

/// How a request ended, or what the design sent.
#[derive(Clone, Debug)]
pub struct Completion {
    /// As [`Requester::post`] returned it; 0 for a message from the design.
    pub id: u64,
    pub status: Status,
    /// Why it failed.
    pub error: Option<String>,
    /// What a READ or a SEND brought. For an atomic, the value before it, in the host's byte order.
    pub data: Vec<u8>,
    /// The bytes moved.
    pub len: usize,
    pub immediate: Option<u32>,
}

#[derive(Debug)]
enum Phase {
    /// The design's MAC is looked for.
    Resolving,
    Connecting(QueuePair, CommId),
    Ready(QueuePair),
    Failed(String),
}

/// A requester on a simulator's bus.
#[derive(Debug)]
pub struct Requester {
    peer: Peer,
    phase: Phase,
    device: RawDevice,
    runtime: Runtime,
    domain: Domain,
    cq: CompletionQueue,
    regions: Vec<Region>,
    inboxes: Region,
    bus: BusEnd,
    frames: Receiver<Vec<u8>>,
    meter: PaceMeter,
    wake: Option<Duration>,
    waiting: VecDeque<(u64, Request)>,
    /// The memory of each request that the queue pair has.
    posted: FxHashMap<u64, Region>,
    last_id: u64,
    done: VecDeque<Completion>,
    /// The rules of the failures so far, or the kinds of those that have none.
    errors: BTreeSet<String>,
    log: String,
}

impl Requester {
    /// It connects as the simulation runs. Requests can be posted at once.
    pub fn new(peer: Peer) -> anyhow::Result<Requester> {
        let (own, seed) = (peer.own_address, peer.faults.seed.unwrap_or(0));
        let (runtime, meter) = (Runtime::simulated(seed), PaceMeter::default());
        runtime.set_clock(Duration::ZERO, meter.pace());
        let headers = LowerHeaders::new(peer.start, Some(own), peer.udp_port);
        let (peer_mac, (sender, frames)) = (headers.made_up_mac().or(peer.mac), unbounded());
        let (link, bus) = BusLink::new(headers, own_mac(own), move |frame| {
            _ = sender.send(frame.to_vec());
        });
        let link = Attachment::of_own_stack(Box::new(link), (&[own], Vlans::NONE), seed)?;
        let options = DeviceOptions::new().udp_port(peer.udp_port);
        let options = peer.pcap.iter().fold(options, DeviceOptions::record);
        let device = options.start(Attachment { peer_mac, ..link }, &runtime)?;
        device.source_for(peer.address.ip(), None)?;
        let domain = device.create_domain();
        let register = |spec: &RegionSpec| {
            let (start, access) = (Remote::new(spec.va, spec.rkey), spec.access);
            domain.register_at(spec.len as usize, access | Access::LOCAL_WRITE, start)
        };
        let mut requester = Requester {
            regions: peer
                .regions
                .iter()
                .map(register)
                .collect::<Result<_, _>>()?,
            inboxes: domain.register(RECEIVES * RECEIVE_LEN, Access::LOCAL_WRITE)?,
            cq: device.create_cq(SEND_DEPTH + RECEIVES)?,
            device: RawDevice::new(device),
            phase: Phase::Resolving,
            peer,
            runtime,
            domain,
            bus,
            frames,
            meter,
            wake: None,
            waiting: VecDeque::new(),
            posted: FxHashMap::default(),
            last_id: 0,
            done: VecDeque::new(),
            errors: BTreeSet::new(),
            log: String::new(),
        };
        requester.device.with(|driver| {
            driver.inject(&requester.peer.faults);
            driver.look_for(requester.peer.address.ip());
        });
        requester.run(Duration::ZERO);
        Ok(requester)
    }

    /// Returns the id of its completion. It is sent at the next call of [`End::transmit`].
    pub fn post(&mut self, request: Request) -> Result<u64, String> {
        let (len, is_for_rc) = match &request {
            Request::Write(_, data, _) | Request::Send(data, _) => (data.len(), false),
            Request::Read(_, len) => (*len, true),
            Request::FetchAdd(..) | Request::CompareSwap(..) => (8, true),
        };
        if len as u64 > MAX_MESSAGE {
            return Err(format!(
                "a message has at most {MAX_MESSAGE} bytes, and this one {len}"
            ));
        } else if is_for_rc && self.transport() != Transport::Rc {
            return Err("READs and atomics need an RC queue pair".to_owned());
        }
        self.last_id += 1;
        self.waiting.push_back((self.last_id, request));
        self.wake = Some(self.runtime.now());
        Ok(self.last_id)
    }

    /// The oldest completion.
    pub fn poll(&mut self) -> Option<Completion> {
        self.done.pop_front()
    }

    /// How many requests have not completed.
    pub fn outstanding(&self) -> usize {
        self.waiting.len() + self.posted.len()
    }

    /// The region of `--mr` that has this key, and the offset of this address in it.
    pub fn locate(&self, rkey: u32, va: u64) -> Result<(&Region, usize), String> {
        let region = (self.regions.iter()).find(|region| region.remote(0).key() == rkey);
        let region = region.ok_or_else(|| format!("no region has the key {rkey:#x}"))?;
        let offset = va.checked_sub(region.remote(0).address());
        Ok((
            region,
            offset.ok_or(format!("{va:#x} is before that region"))? as usize,
        ))
    }

    /// Completes the recording. Returns the rules by which requests failed or the design's packets
    /// were refused, and fails if a request has not completed.
    pub fn finish(&mut self) -> Result<Vec<String>, String> {
        for (latest, count) in self.device.device().drops() {
            self.log += &format!("we dropped or refused {count}, the latest because: {latest}\n");
            self.errors.extend(latest.rule().map(str::to_owned));
        }
        self.bus.end("the simulation has finished".to_owned());
        self.device.with(Driver::finish_recording);
        match (self.outstanding(), self.last_id) {
            (0, 0) => Err("no request was posted".to_owned()),
            (1.., _) if self.errors.is_empty() => Err(format!(
                "{} of {} requests have not completed",
                self.outstanding(),
                self.last_id
            )),
            _ => Ok(self.errors.iter().cloned().collect()),
        }
    }

    fn transport(&self) -> Transport {
        (self.peer.qp.as_ref()).map_or(Transport::Rc, |qp| qp.transport)
    }

    /// Does all that is due at this time.
    fn run(&mut self, time: Duration) {
        self.runtime.set_clock(time, self.meter.pace());
        self.runtime.run_due();
        if let Err(error) = self.connect().and_then(|()| self.take_completions()) {
            self.note(&error);
            self.phase = Phase::Failed(error.to_string());
        }
        self.post_waiting();
        self.wake = self.runtime.run_due();
    }

    fn note(&mut self, error: &Error) {
        self.log += &format!("{:?}: {error}\n", self.runtime.now());
        let kind = || format!("{:?}", error.kind());
        self.errors
            .insert(error.rule().map_or_else(kind, str::to_owned));
    }

    fn connect(&mut self) -> Result<(), Error> {
        let address = self.peer.address.ip();
        self.phase = match std::mem::replace(&mut self.phase, Phase::Resolving) {
            Phase::Resolving => match self.device.with(|driver| driver.reach(address)) {
                Some(found) => found.and_then(|()| self.create_qp())?,
                None => Phase::Resolving,
            },
            Phase::Connecting(qp, id) => {
                let is_established = |driver: &mut Driver| {
                    (driver.check_open(id)).map(|()| driver.exchanges[&id].established)
                };
                match self.device.with(is_established)? {
                    true => Phase::Ready(qp),
                    false => Phase::Connecting(qp, id),
                }
            }
            other => other,
        };
        Ok(())
    }

    fn create_qp(&self) -> Result<Phase, Error> {
        let Peer {
            address,
            own_address,
            mtu,
            ..
        } = self.peer;
        let usual = self.runtime.pace().scale_code(USUAL_ACK_TIMEOUT);
        let ack_timeout = self.peer.ack_timeout.unwrap_or(usual);
        let options = QpOptions::new(self.transport(), &self.cq).send_depth(SEND_DEPTH);
        let qp = match &self.peer.qp {
            Some(spec) => {
                let attributes = Attributes::new()
                    .address(address.ip())
                    .ack_timeout(ack_timeout);
                crate::bench::fixed_qp(&self.domain, options, spec, attributes)?
            }
            None => self.domain.create_qp(&options)?,
        };
        (0..RECEIVES).try_for_each(|slot| self.post_receive(&qp, slot))?;
        if self.peer.qp.is_some() {
            return Ok(Phase::Ready(qp));
        }
        let route = Route {
            ack_timeout,
            ..Route::new(own_address, address, mtu)
        };
        let id = self.device.with(|driver| {
            let offer = Offer::new(Qpn::new(qp.qpn()), driver.pick_psn());
            driver.connect(route, offer)
        })?;
        Ok(Phase::Connecting(qp, id))
    }

    fn post_receive(&self, qp: &QueuePair, slot: usize) -> Result<(), Error> {
        let inbox = self.inboxes.slice(slot * RECEIVE_LEN, RECEIVE_LEN);
        qp.post_receive(&[ReceiveRequest::new(inbox).id(FIRST_RECEIVE + slot as u64)])
    }

    fn post_waiting(&mut self) {
        while self.posted.len() < SEND_DEPTH
            && matches!(self.phase, Phase::Ready(_) | Phase::Failed(_))
            && let Some((id, request)) = self.waiting.pop_front()
        {
            let outcome = match &self.phase {
                Phase::Ready(qp) => {
                    post(qp, &self.domain, id, request).map_err(|it| it.to_string())
                }
                Phase::Failed(why) => Err(why.clone()),
                _ => return,
            };
            match outcome {
                Ok(memory) => drop(self.posted.insert(id, memory)),
                Err(why) => self.done.push_back(Completion {
                    id,
                    status: Status::General,
                    error: Some(why),
                    data: Vec::new(),
                    len: 0,
                    immediate: None,
                }),
            }
        }
    }

    fn take_completions(&mut self) -> Result<(), Error> {
        // Unlike a poll, this leaves the clock alone.
        while let Ok(done) = self.cq.wait(Duration::ZERO) {
            let (id, len, error) = (done.id(), done.byte_len(), done.error());
            let (memory, slot) = (self.posted.remove(&id), id.checked_sub(FIRST_RECEIVE));
            if let Some(error) = error.filter(|_| done.status() != Status::Flushed) {
                self.note(error);
            } else if error.is_some() && slot.is_some() {
                continue;
            }
            let data = match (done.kind(), memory, slot) {
                _ if error.is_some() => Vec::new(),
                (WorkKind::Receive, _, Some(slot)) => {
                    self.inboxes.to_vec(slot as usize * RECEIVE_LEN, len)?
                }
                (WorkKind::Read | WorkKind::FetchAdd | WorkKind::CompareSwap, Some(memory), _) => {
                    memory.to_vec(0, memory.len())?
                }
                _ => Vec::new(),
            };
            if let (Some(slot), Phase::Ready(qp), None) = (slot, &self.phase, error) {
                self.post_receive(qp, slot as usize)?;
            }
            self.done.push_back(Completion {
                id: slot.map_or(id, |_| 0),
                status: done.status(),
                error: error.map(Error::to_string),
                data,
                len,
                immediate: done.immediate(),
            });
        }
        Ok(())
    }
}

/// Returns the memory that the request uses.
fn post(qp: &QueuePair, domain: &Domain, id: u64, request: Request) -> Result<Region, Error> {
    let (data, len, immediate) = match &request {
        Request::Write(_, data, immediate) | Request::Send(data, immediate) => {
            (&data[..], data.len(), *immediate)
        }
        Request::Read(_, len) => (&[][..], *len, None),
        Request::FetchAdd(..) | Request::CompareSwap(..) => (&[][..], 8, None),
    };
    let memory = domain.register(len, Access::LOCAL_WRITE)?;
    memory.write(0, data)?;
    let work = match request {
        Request::Write(to, ..) => SendRequest::write(&memory, to),
        Request::Send(..) => SendRequest::send(&memory),
        Request::Read(from, _) => SendRequest::read(&memory, from),
        Request::FetchAdd(at, add) => SendRequest::fetch_add(&memory, at, add),
        Request::CompareSwap(at, old, new) => SendRequest::compare_swap(&memory, at, old, new),
    };
    qp.post_send(&[immediate
        .into_iter()
        .fold(work.id(id), SendRequest::immediate)])?;
    Ok(memory)
}

impl End for Requester {
    fn receive(&mut self, time: Duration, frame: &[u8]) {
        self.bus.deliver(frame);
        self.run(time);
    }

    fn transmit(&mut self, time: Duration) -> Option<Vec<u8>> {
        self.meter.note_free(time, None);
        if self.wake.is_some_and(|wake| wake <= time) {
            self.run(time);
        }
        let frame = self.frames.try_recv().ok()?;
        self.meter.note_free(time, Some(frame.len()));
        self.bus.free();
        self.wake = Some(time);
        Some(frame)
    }

    fn next_wake(&mut self) -> Option<Duration> {
        let is_due = !self.frames.is_empty();
        is_due.then(|| self.runtime.now()).or(self.wake)
    }

    fn take_log(&mut self) -> String {
        std::mem::take(&mut self.log)
    }
}
