//! Everything behind a device's one lock. The public types are handles to what is here.

mod connections;
mod data_path;
mod drops;
mod keys;
mod objects;
mod paths;
mod reasons;
mod stalls;
mod watcher;
mod xrc;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;
use softroce_io::{Attachment, Port, Runtime};

pub use connections::Exchange;
pub use watcher::{Notice, Watcher};

use super::error::Result;
use super::{Error, ErrorKind, Event};
use crate::connect::cm;
use crate::connect::spec::BenchSpec;
use crate::endpoint::Endpoint;
use crate::endpoint::events::Reader;
use crate::endpoint::faults::Faults;
use crate::endpoint::framer::Marking;
use crate::report::live::Recorder;
use crate::transport::{self, CqId, Settings, SrqId};
use crate::wire::cm::{CommId, ServiceId};
use crate::wire::{Mtu, Psn, Qpn, Transport};
use drops::Drops;
use objects::{CqRecord, QpRecord};

const MAX_EVENTS: usize = 4096;
/// For unmodified programs, which cannot try again themselves.
const LISTENER_TIMEOUT: Duration = Duration::from_secs(1);

/// A device's endpoint, with what is kept of its objects.
#[derive(Debug)]
pub struct Driver {
    pub endpoint: Endpoint,
    pub port: Port,
    pub drops: Drops,
    /// A queue pair has become ready to receive.
    pub has_connected: bool,
    /// A packet for a queue pair of the program's has been executed.
    pub has_executed: bool,
    pub recorder: Option<Recorder>,
    /// For numbers that must be hard to guess, and the same in each run of a simulation.
    pub random: fastrand::Rng,
    pub events: VecDeque<Event>,
    /// Those that somebody still asks after.
    pub exchanges: FxHashMap<CommId, Exchange>,
    listeners: FxHashMap<ServiceId, VecDeque<(cm::Request, Transport)>>,
    qps: FxHashMap<Qpn, QpRecord>,
    cqs: FxHashMap<CqId, CqRecord>,
    srqs: FxHashMap<SrqId, u64>,
    /// Those whose completions get timestamps.
    stamped_cqs: Vec<CqId>,
    /// The keys of dropped regions that work or a window still needs.
    retired: Vec<u32>,
    mtu: Mtu,
    mtu_limit: Mtu,
    ids_given: u64,
    events_lost: u64,
    /// When the chores that activity leaves behind are due. An idle device has none.
    tidy_at: Option<Duration>,
    reread_at: Duration,
    /// Something has happened that a sleeping caller may be waiting for.
    has_news: bool,
    /// A packet has come or gone since the last poll of a completion queue.
    pub has_moved: bool,
    /// A packet of this turn has ended a queue pair.
    has_failed: bool,
    shows_frames: bool,
    /// How many RNR NAKs had come, and how many frames we had lost, when we last looked.
    rnr_naks: u64,
    lost: u64,
    /// How many requests had failed when the recording was last told.
    failed_requests: u64,
    watcher: Option<&'static dyn Watcher>,
    /// The peers whose next hops the watcher waits for.
    sought: Vec<IpAddr>,
}

impl Driver {
    pub fn new(
        link: Attachment,
        runtime: &Runtime,
        (udp_port, marking): (u16, Marking),
    ) -> Result<Driver> {
        link.check_marking(marking).map_err(Error::invalid)?;
        let mtu = (link.path_mtu()).map_err(|why| Error::new(ErrorKind::System, why))?;
        let (mut random, usual) = (
            fastrand::Rng::with_seed(runtime.seed()),
            Settings::default(),
        );
        let settings = Settings {
            link_mtu: mtu,
            window: link.window.unwrap_or(usual.window),
            max_in_flight: link.max_in_flight.unwrap_or(usual.max_in_flight),
            adapts_to_loss: true,
            ..usual
        };
        let cm = cm::Config {
            mtu,
            id_prefix: link.slot,
            has_xrc: true,
            listener_timeout: link.slot.map_or(Duration::ZERO, |_| LISTENER_TIMEOUT),
            ..cm::Config::new(random.u64(..))
        };
        let mut endpoint = Endpoint::new(settings, cm, udp_port);
        endpoint.network.framer.marking = marking;
        endpoint.management.traffic_class = marking.traffic_class;
        Ok(Driver {
            port: link.attach(&mut endpoint, runtime),
            endpoint,
            drops: Drops::default(),
            has_connected: false,
            has_executed: false,
            recorder: None,
            random,
            events: VecDeque::new(),
            exchanges: FxHashMap::default(),
            listeners: FxHashMap::default(),
            qps: FxHashMap::default(),
            cqs: FxHashMap::default(),
            srqs: FxHashMap::default(),
            stamped_cqs: Vec::new(),
            retired: Vec::new(),
            mtu,
            mtu_limit: Mtu::Mtu4096,
            ids_given: 0,
            events_lost: 0,
            tidy_at: None,
            reread_at: Duration::ZERO,
            has_news: false,
            has_moved: false,
            has_failed: false,
            shows_frames: false,
            rnr_naks: 0,
            lost: 0,
            failed_requests: 0,
            watcher: None,
            sought: Vec::new(),
        })
    }

    /// Injects the faults of `spec` from now on.
    pub fn inject(&mut self, spec: &BenchSpec) {
        let udp_port = self.endpoint.network.udp_port();
        self.endpoint.faults = (!spec.faults.is_empty()).then(|| Faults::new(spec, udp_port));
    }

    pub fn now(&self) -> Duration {
        self.port.now()
    }

    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// Acts as if the link carried no more than this path MTU.
    pub fn limit_mtu(&mut self, limit: Mtu) {
        self.mtu_limit = limit;
        self.set_mtu(self.mtu);
    }

    fn set_mtu(&mut self, mtu: Mtu) {
        self.mtu = mtu.min(self.mtu_limit);
        self.endpoint.engine.settings_mut().link_mtu = self.mtu;
        self.endpoint.management.manager.set_mtu(self.mtu);
    }

    pub fn next_id(&mut self) -> u64 {
        self.ids_given += 1;
        self.ids_given
    }

    /// The first PSN that a peer of the connection manager is told to send.
    pub fn pick_psn(&mut self) -> Psn {
        Psn::new(self.random.u32(..))
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let of_port = [
            ("rx_packets", self.endpoint.tally.packets()),
            ("tx_packets", self.endpoint.tally.sent),
            ("rx_lost", self.port.with_link(|link| link.lost())),
            ("tx_discarded", self.port.discarded),
        ];
        let of_engine = self.endpoint.engine.counters().named();
        (of_port.into_iter().chain(of_engine))
            .chain([("events_lost", self.events_lost)])
            .collect()
    }

    /// For a probe, which sends frames of its own: each frame that arrives is news, and none is
    /// logged as refused.
    pub fn show_frames(&mut self) -> Reader {
        self.shows_frames = true;
        self.endpoint.events.listen(true)
    }

    /// Completes the reports. The device goes on without them.
    pub fn finish_recording(&mut self) {
        if (self.recorder.take()).is_some_and(|recorder| !recorder.finish(&mut self.endpoint)) {
            tracing::error!("a recording or a report could not be written in full");
        }
    }

    fn raise(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
            self.events_lost += 1;
        }
        self.events.push_back(event);
        self.has_news = true;
    }

    fn take_engine_events(&mut self) {
        use transport::Event::*;
        while let Some(event) = self.endpoint.engine.poll_event() {
            let event = match event {
                Completion(cq) => {
                    self.has_news |= self.is_cq_ready(cq);
                    None
                }
                CqOverrun(cq) => self.note_overrun(cq),
                QpError { qpn, violation, .. } => Some(Event::QpFailed {
                    qpn: qpn.value(),
                    error: self.explain(qpn, violation),
                }),
                Established(qpn) => Some(Event::Established { qpn: qpn.value() }),
                SendDrained(qpn) => Some(Event::SendDrained { qpn: qpn.value() }),
                LastReceive(qpn) => Some(Event::LastReceive { qpn: qpn.value() }),
                SrqLimit(srq) => self.srqs.get(&srq).map(|&srq| Event::SrqLimit { srq }),
            };
            event.into_iter().for_each(|event| self.raise(event));
        }
    }
}
