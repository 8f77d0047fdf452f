//! The responder on a simulator's bus.

use std::io::{self, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use softroce_proto::pace::PaceMeter;

use super::{Config, End, Start};
use crate::connect::handshake::cores::{HandshakeSpec, tcp_port};
use crate::endpoint::events::Reader;
use crate::endpoint::stack::{OwnStack, own_mac};
use crate::endpoint::{Application, LowerHeaders, Medium, Received};
use crate::report::live::{Ending, Outputs, Reporter, Terminal};
use crate::responder::Responder;
use crate::sync::Mutex;
use crate::target::{Identity, ServedRegion, Setup};
use crate::wire::{Mtu, Vlans};

#[derive(Clone, Debug, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a simulator's frames look like.
#[derive(Clone, Debug)]
pub struct Bus {
    /// Frames that start at the BTH have no ICRC.
    pub start: Start,
    /// The responder's. Without any it answers to all, and serves neither ARP nor TCP.
    pub addresses: Vec<IpAddr>,
}

/// A responder on a simulator's bus.
#[derive(Debug)]
pub struct Simulator {
    responder: Responder,
    headers: LowerHeaders,
    events: Reader,
    /// `None` once it has finished.
    reporter: Option<Reporter>,
    log: Log,
    now: Duration,
    meter: PaceMeter,
}

impl Simulator {
    /// `outputs` may add files to the log, and is called only if all else is in order.
    pub fn new(
        config: &Config,
        Bus { start, addresses }: Bus,
        is_quiet: bool,
        outputs: impl FnOnce(Terminal) -> Result<Outputs, String>,
    ) -> Result<Simulator, String> {
        if let Some(HandshakeSpec { kind, .. }) = config.handshake {
            if start == Start::Bth || kind.is_tcp && start != Start::Ethernet {
                let layers = if kind.is_tcp {
                    "ethernet"
                } else {
                    "ethernet or ip"
                };
                return Err(format!(
                    "--handshake {} needs frames that start at {layers}",
                    kind.name
                ));
            } else if !addresses.iter().any(IpAddr::is_ipv4) {
                return Err("--handshake needs an IPv4 address for us: give --ip".to_owned());
            }
        }
        let seed = config.declared.bench.seed.unwrap_or(0);
        let (mut responder, events) = config.build(Mtu::Mtu4096, seed, None);
        let mac = (addresses.first().copied().map(own_mac)).filter(|_| start == Start::Ethernet);
        if let Some(mac) = mac {
            let link_mtu = Mtu::Mtu4096.link_mtu_needed() as usize;
            let stack = OwnStack::new(mac, &addresses, link_mtu, 0);
            let problem = |bad| crate::link::Problem::from(bad).to_string();
            let (mut stack, vlans) = (Box::new(stack.map_err(problem)?), Vlans::NONE);
            if config.declared.qps.is_empty() {
                stack.listen(tcp_port(config.handshake.as_ref()));
            }
            (responder.endpoint().network).set_medium(Medium::Own { stack, vlans });
        }
        let headers = LowerHeaders::new(start, addresses.first().copied(), config.policy.udp_port);
        let identity = Setup::Identity(Identity { mac, addresses });
        (responder.host.set_up(identity)).map_err(|error| error.to_string())?;
        responder.host.declare(&config.declared)?;
        let log = Log::default();
        let outputs = outputs(Terminal::new(log.clone(), is_quiet).unfolded())?;
        Ok(Simulator {
            reporter: Some(Reporter::new(outputs, config.policy)),
            responder,
            headers,
            events,
            log,
            now: Duration::ZERO,
            meter: PaceMeter::default(),
        })
    }

    /// Time never goes back.
    fn advance(&mut self, time: Duration) {
        self.now = self.now.max(time);
        self.responder.endpoint().set_pace(self.meter.pace());
        self.responder.run_timers(self.now);
    }

    fn report(&mut self) {
        self.responder.endpoint().events.publish();
        (self.reporter.iter_mut()).for_each(|reporter| reporter.catch_up(&self.events));
    }

    fn locate(&self, rkey: u32, va: u64, len: usize) -> Result<(&ServedRegion, u64), String> {
        let region = self.responder.host.target.region(rkey);
        let region = region.ok_or_else(|| format!("no region has the key {rkey:#x}"))?;
        let offset = region.offset_of(va, len as u64);
        offset
            .map(|offset| (region, offset))
            .ok_or_else(|| format!("{len} bytes at {va:#x} are not all in that region"))
    }

    /// Reads the region that has this key, as no packet would.
    pub fn read_memory(&self, rkey: u32, va: u64, out: &mut [u8]) -> Result<(), String> {
        let (region, offset) = self.locate(rkey, va, out.len())?;
        region.memory.read(offset, out);
        Ok(())
    }

    /// Writes it likewise.
    pub fn write_memory(&self, rkey: u32, va: u64, data: &[u8]) -> Result<(), String> {
        let (region, offset) = self.locate(rkey, va, data.len())?;
        region
            .memory
            .write(offset, data)
            .map_err(|full| full.to_string())
    }

    /// The frames of streams that have ended since the last call, as `--deliver` writes them.
    /// It needs a [`Config::delivery`] that has no consumer.
    pub fn take_frames(&self) -> Result<Vec<u8>, String> {
        let why = "frames are kept only with --stream or --handshake, and without --deliver";
        (self.responder.streams.take_records()).ok_or_else(|| why.to_owned())
    }

    /// Whether `--suite` has run its last scenario.
    pub fn is_suite_finished(&self) -> bool {
        self.responder.is_suite_finished()
    }

    /// Judges what is open, logs the root causes and the summary, and completes the files.
    /// Returns the rules and causes of the errors. Memory can still be read afterwards.
    pub fn finish(&mut self, time: Duration) -> Result<Vec<&'static str>, String> {
        self.advance(time);
        self.responder.endpoint().events.complete_until(self.now);
        let totals = self.responder.finish();
        self.report();
        let reporter = self
            .reporter
            .take()
            .ok_or("the simulation has finished already")?;
        let regions: Vec<_> = self.responder.host.target.regions().cloned().collect();
        let is_empty = totals.tally.packets() == 0;
        match reporter.finish(self.now, totals, &regions) {
            Ending {
                output_failed: true,
                ..
            } => Err("a file could not be written; the log says which".to_owned()),
            _ if is_empty => Err("no RoCE packet arrived; the log says what did".to_owned()),
            Ending {
                errors,
                found_errors,
                ..
            } if found_errors && errors.is_empty() => {
                Err("the suite did not run to its end".to_owned())
            }
            Ending { errors, .. } => Ok(errors.into_iter().collect()),
        }
    }
}

impl End for Simulator {
    fn receive(&mut self, time: Duration, bytes: &[u8]) {
        self.advance(time);
        let (now, whole) = (self.now, self.headers.add(bytes));
        let responder = &mut self.responder;
        responder.handle_frame(now, &Received::whole(&whole, UNIX_EPOCH + now));
        if responder.has_segment() {
            responder.serve_own_stack(now);
            responder.sessions.tick(now, &mut responder.host);
        }
        responder.transmit(now);
        self.report();
    }

    fn transmit(&mut self, time: Duration) -> Option<Vec<u8>> {
        self.advance(time);
        self.responder.transmit(self.now);
        let whole = self.responder.endpoint().flush(self.now, |frames, went| {
            let first = frames.iter().next()?.to_vec();
            went(&first);
            frames.consume(1);
            Some(first)
        });
        self.report();
        let frame = whole.and_then(|whole| self.headers.remove(&whole).map(Vec::from));
        (self.meter).note_free(self.now, frame.as_ref().map(Vec::len));
        frame
    }

    fn next_wake(&mut self) -> Option<Duration> {
        let endpoint = self.responder.endpoint();
        let is_due = endpoint.has_frames() || endpoint.wants_to_transmit() || self.meter.is_busy();
        let wake = is_due.then_some(self.now).or(self.responder.poll_timeout());
        wake.map(|time| time.max(self.now))
    }

    fn take_log(&mut self) -> String {
        let bytes = std::mem::take(&mut *self.log.0.lock());
        if bytes.is_empty() {
            return String::new();
        }
        anstream::adapter::strip_str(&String::from_utf8_lossy(&bytes)).to_string()
    }
}
