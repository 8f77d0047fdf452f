//! The responder program: a target, the ways to connect to it, and its account of every packet.
//!
//! [`Responder`] does no I/O. A [`Server`] puts it on a link, and a simulator feeds it by hand.

mod census;
mod config;
mod connections;
mod cores;
mod expectation;
mod handshake;
mod harness;
mod host;
mod numbers;
mod peers;
mod perftest;
mod roles;
mod run;
mod server;
mod sessions;
mod streams;
#[cfg(test)]
mod tests;
mod threads;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

pub use census::Census;
pub use config::Config;
pub use cores::Cores;
pub use expectation::{Expectation, TestName};
pub use harness::{Harness, Scenario};
pub use host::Host;
pub use peers::Peers;
pub use server::{Handshakes, Limits, Server};
pub use sessions::Sessions;
pub use streams::{Consumer, Delivery, Streams};

use crate::endpoint::events::Notice;
use crate::endpoint::stack::TcpServer;
use crate::endpoint::{Application, Endpoint, Judged, Traffic};
use crate::link::Problem;
use crate::report::live::Totals;
use crate::rules::Violation;
use crate::transport::Path;
use crate::wire::Frame;

/// The responder's application on its endpoint.
#[derive(Debug)]
pub struct Responder {
    pub host: Host,
    pub sessions: Sessions,
    pub census: Census,
    pub harness: Option<Box<Harness>>,
    pub cores: Option<Box<Cores>>,
    pub streams: Streams,
    /// A TCP segment waits in our own stack.
    has_segment: bool,
}

/// With the advice that suits the responder's options.
pub fn notice_of(problem: &Problem) -> Notice {
    Notice {
        fix: problem.fix_with(&["--ip", "--udp-port"]),
        ..Notice::warning(problem.to_string())
    }
}

impl Responder {
    /// Builds the frames that are due.
    pub fn transmit(&mut self, now: Duration) {
        self.poll_transmit(now, None);
        // UC and UD sends complete as they are built.
        self.sessions.after_engine(now, &mut self.host);
    }

    pub fn poll_timeout(&self) -> Option<Duration> {
        let of_harness = self.harness.as_ref().and_then(|it| it.poll_timeout());
        let of_endpoint = self.host.target.endpoint.poll_timeout();
        let of_cores = self
            .cores
            .as_ref()
            .and_then(|it| it.poll_timeout(&self.host));
        [of_harness, of_endpoint, of_cores]
            .into_iter()
            .flatten()
            .min()
    }

    /// Runs the timers that have ended.
    pub fn run_timers(&mut self, now: Duration) {
        self.endpoint().events.set_time(now);
        if self.poll_timeout().is_some_and(|time| time <= now) {
            self.handle_timeout(now);
            if let Some(cores) = &mut self.cores {
                cores.handle_timeout(now, &mut self.host, &mut self.streams);
            }
            self.sessions.after_engine(now, &mut self.host);
        }
    }

    /// Whether [`Self::serve_own_stack`] has something new.
    pub fn has_segment(&self) -> bool {
        self.has_segment
    }

    /// Serves the handshakes that come to an address of our own.
    pub fn serve_own_stack(&mut self, now: Duration) {
        self.has_segment = false;
        let network = &mut self.endpoint().network;
        if let Some(mut tcp) = network.lend_stack() {
            // Our own stack refuses no client.
            self.serve_tcp(now, &mut *tcp).ok();
            self.endpoint().network.take_back_stack(now, tcp);
        }
    }

    /// Accepts, reads and answers TCP clients, as far as that is possible without waiting.
    pub fn serve_tcp(&mut self, now: Duration, tcp: &mut dyn TcpServer) -> io::Result<()> {
        match self.cores.as_mut().filter(|cores| cores.spec.kind.is_tcp) {
            Some(cores) => cores.serve_tcp(now, (&mut self.host, &mut self.streams), tcp),
            None => self.sessions.serve_tcp(now, &mut self.host, tcp),
        }
    }

    /// Tells the cores of `--handshake` to stop sending.
    pub fn stop_cores(&mut self, now: Duration) {
        if let Some(cores) = &mut self.cores {
            cores.stop(now, &mut self.host, &mut self.streams);
        }
    }

    /// Whether `--suite` has run its last scenario.
    pub fn is_suite_finished(&self) -> bool {
        self.harness.as_ref().is_some_and(|it| it.is_finished())
    }

    /// Ends the event stream.
    pub fn finish(&mut self) -> Totals {
        self.stop_cores(self.host.target.endpoint.events.clock());
        let is_first_thread = self.host.is_first_thread();
        let endpoint = &mut self.host.target.endpoint;
        let of_harness = self.harness.as_mut().map(|it| it.finish(endpoint));
        if is_first_thread {
            self.host.peers.finish(&mut endpoint.events);
        }
        let totals = Totals {
            instead: match endpoint.tally.packets() {
                0 => self.census.lines(),
                _ => Vec::new(),
            },
            of_harness: of_harness.unwrap_or_default(),
            stream: self.streams.finish(&mut endpoint.events),
            ..Totals::of(endpoint)
        };
        endpoint.events.close();
        totals
    }
}

impl Application for Responder {
    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint {
        &mut self.host.target.endpoint
    }

    #[inline]
    fn admits(&mut self, source: IpAddr) -> bool {
        self.host.admits(source)
    }

    #[inline]
    fn prepare(&mut self, now: Duration, path: &Path, bytes: &[u8]) -> Result<(), Violation> {
        self.host.target.prepare(now, path, bytes)
    }

    #[inline]
    fn assess(&mut self, now: Duration, judged: &mut Judged<'_>) {
        self.host.target.assess(now, judged);
        if let Some(harness) = &mut self.harness {
            harness.assess(now, judged, &mut self.host.target, &self.streams);
        }
        self.host.pass_news();
    }

    #[inline]
    fn react(&mut self, now: Duration, judged: &Judged<'_>) {
        self.streams.assess(judged, &mut self.host.target);
        (self.cores.iter_mut()).for_each(|cores| cores.note_packet(judged));
        self.sessions.after_packet(now, &mut self.host, judged);
    }

    fn note_loss(&mut self) {
        self.host.target.note_loss();
        self.streams.note_loss();
        self.harness.iter_mut().for_each(|it| it.lost_frames());
    }

    fn note_other(&mut self, frame: &Frame<'_>, is_for_own_stack: bool) {
        self.has_segment |=
            is_for_own_stack && matches!(frame.content, crate::wire::Content::Tcp(_));
        let is_set_up = (self.cores.as_mut())
            .is_some_and(|cores| cores.take_frame(frame, &mut self.host, &mut self.streams));
        if !is_set_up && self.endpoint().tally.packets() == 0 {
            self.census.count(frame, self.host.target.identity());
        }
    }

    fn watch(&mut self, now: Duration, traffic: Traffic<'_>) {
        if matches!(traffic, Traffic::Struck(_)) {
            self.streams.note_injected_loss();
        }
        if let Some(harness) = &mut self.harness {
            harness.watch(now, traffic, &mut self.host.target.endpoint);
        }
    }
}
