//! The responder on a link: its turns, its chores and its end.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, UNIX_EPOCH};

use softroce_io::{Attachment, Node, Port, Runtime};

use super::threads::{Counts, is_misplaced};
use super::{Responder, notice_of};
use crate::diagnose::counted;
use crate::endpoint::events::{Notice, Reader, since_1970};
use crate::endpoint::{Application, Endpoint, Judged, Received, Traffic};
use crate::link::{ErrorCounters, Filter, Interface, KernelTcp, LinkEvent, check_mtu};
use crate::report::live::Totals;
use crate::rules::Violation;
use crate::target::{Identity, Setup};
use crate::transport::Path;
use crate::wire::{Frame, Mtu};

/// How many frames are taken before any answer is sent.
const BUDGET: usize = 64;
/// While frames wait, a turn takes that many for each answer of the last, up to this many. An ACK
/// costs as much as ten frames, and each queue pair draws one in a turn.
const MOST_BUDGETS: usize = 4;
/// So many frames of a turn are each answered on their own, unless the last turn left frames waiting. Only
/// a sender that is further ahead of us gets one ACK for several packets.
const ANSWERED_SINGLY: usize = 8;
/// How long a busy link may keep TCP and link events waiting.
const CHORES: Duration = Duration::from_millis(2);
/// How long a thread keeps its events, for which the reports of the others wait.
const MERGE_DELAY: Duration = Duration::from_millis(5);
const TICK: Duration = Duration::from_millis(50);
/// How long a sender that goes on is still served after the stop.
const LINGER: Duration = Duration::from_millis(500);
/// How often the interface's addresses and error counters are read.
const SURVEY: Duration = Duration::from_secs(1);
/// How long nothing but other traffic must come before we say so.
const CENSUS_INTERVAL: Duration = Duration::from_secs(5);

/// Where perftest and pingpong clients connect, besides an address of our own.
pub type Handshakes = Option<KernelTcp>;

/// What stops the responder.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub packets: Option<u64>,
    pub duration: Option<Duration>,
    /// Holds the time of a signal, once one has come.
    pub signalled: Arc<OnceLock<Instant>>,
}

/// A responder that a runtime drives.
#[derive(Debug)]
pub struct Server {
    pub responder: Responder,
    pub limits: Limits,
    pub(super) port: Port,
    pub(super) handshakes: Handshakes,
    /// The further threads, until we run.
    pub(super) unstarted: Vec<(Server, Reader)>,
    /// What they know of our tally.
    pub(super) told: Counts,
    /// The last turn left frames waiting.
    is_behind: bool,
    /// How many frames the next turn takes.
    budget: usize,
    error_counters: Option<ErrorCounters>,
    /// Our addresses, as the event stream knows them.
    announced: Option<Identity>,
    /// The time of its first turn.
    started: Option<Duration>,
    next_chores: Duration,
    next_tick: Duration,
    next_merge: Duration,
    next_survey: Duration,
    /// When we last said what came instead of RoCE, and how many kinds we then named.
    next_census: (Duration, Option<usize>),
    hears_everything: bool,
    send_error: Option<ErrorKind>,
    /// Set when it has stopped.
    pub(super) totals: Option<Totals>,
    pub(super) failure: Option<io::Error>,
}

impl Server {
    pub fn new(
        mut responder: Responder,
        link: Attachment,
        handshakes: Handshakes,
        runtime: &Runtime,
    ) -> io::Result<Server> {
        let port = link.attach(responder.endpoint(), runtime);
        port.with_link(|link| link.set_filter(Filter::Everything))?;
        let has_own_stack = responder.endpoint().network.stack().is_some();
        if let Some((cores, interface)) = responder.cores.as_mut().zip(port.interface.as_ref())
            && !has_own_stack
        {
            (cores.open_socket(interface)).map_err(|it| io::Error::other(it.to_string()))?;
        }
        let mut server = Server {
            responder,
            limits: Limits::default(),
            error_counters: (port.interface.as_ref()).and_then(|it| ErrorCounters::new(it).ok()),
            port,
            handshakes,
            unstarted: Vec::new(),
            told: Counts::default(),
            is_behind: false,
            budget: BUDGET,
            announced: None,
            started: None,
            next_chores: Duration::ZERO,
            next_tick: Duration::ZERO,
            next_merge: Duration::ZERO,
            next_survey: Duration::ZERO,
            next_census: (Duration::ZERO, None),
            hears_everything: true,
            send_error: None,
            totals: None,
            failure: None,
        };
        server.analyse();
        Ok(server)
    }

    /// Takes what had arrived when we were told to stop, and lets the last answers leave.
    fn stop(&mut self, budget: usize) {
        let stopped = self.port.now();
        self.responder.stop_cores(stopped);
        self.responder.streams.signalled = self.limits.signalled.clone();
        let stopped_at = UNIX_EPOCH + self.port.runtime.epoch() + stopped;
        while self.exchange_frames(self.port.now(), budget) > 0 {
            // However long a full ring takes, since an error may wait at its end.
            let has_backlog = (self.port.last_arrival.take()).is_some_and(|time| time < stopped_at);
            if !has_backlog && self.port.now() >= stopped + self.port.runtime.scaled(LINGER) {
                break;
            }
        }
        if let lost @ 1.. = self.unreported_loss() {
            self.lost_frames(lost);
        }
        self.tell_threads(self.port.now());
        let packets = self.packets();
        if let Some(count) = self.limits.packets.filter(|count| packets < *count)
            && !self.responder.is_suite_finished()
            && self.responder.host.is_first_thread()
        {
            self.responder.host.say(Notice::error(format!(
                "stopped after {}, and --count is {count}",
                counted(packets, "RoCE packet")
            )));
        }
        self.totals = Some(self.responder.finish());
    }

    fn unreported_loss(&mut self) -> u64 {
        let lost = self.port.with_link(|link| link.lost());
        lost.saturating_sub(self.endpoint().tally.lost)
    }

    /// Returns how many frames came or went.
    fn exchange_frames(&mut self, now: Duration, budget: usize) -> usize {
        let mut taken = 0;
        self.receive(now, budget, |server| {
            taken += 1;
            if taken <= ANSWERED_SINGLY && !server.is_behind {
                server.responder.transmit(now);
            }
        });
        let was_behind = std::mem::replace(&mut self.is_behind, taken >= BUDGET);
        let Responder { host, sessions, .. } = &mut self.responder;
        if let Some(threads) = &host.threads {
            if self.is_behind != was_behind {
                threads.note_backlog(self.is_behind);
            }
            let events = &mut host.target.endpoint.events;
            let arrival = self.port.last_arrival.filter(|_| taken >= budget);
            events.reach(arrival.map_or(events.epoch + now, since_1970));
            sessions.read_mail(now, host);
        }
        self.responder.run_timers(now);
        let sent = self.answer(now);
        self.budget = BUDGET
            * if self.is_behind {
                sent.clamp(1, MOST_BUDGETS)
            } else {
                1
            };
        taken + sent
    }

    fn answer(&mut self, now: Duration) -> usize {
        self.tell_threads(now);
        let sent = self.send(now);
        let Responder { host, sessions, .. } = &mut self.responder;
        sessions.after_engine(now, host);
        if let Some((_, error)) = self.port.send_error.take()
            && self.send_error.replace(error.kind()) != Some(error.kind())
        {
            host.say(Notice::warning(format!("answers are being lost: {error}")));
        }
        self.tell_threads(now);
        sent
    }

    fn do_chores(&mut self, now: Duration) {
        self.next_chores = now + self.port.runtime.scaled(CHORES);
        self.take_link_events();
        self.responder.serve_own_stack(now);
        let served = (self.handshakes.as_mut()).map(|tcp| self.responder.serve_tcp(now, tcp));
        let Responder {
            host,
            sessions,
            cores,
            streams,
            ..
        } = &mut self.responder;
        (cores.iter_mut()).for_each(|cores| cores.serve_socket(now, host, streams));
        if now >= self.next_tick {
            self.next_tick = now + self.port.runtime.scaled(TICK);
            if let Some(Err(error)) = served {
                let message = format!("a client was not accepted: {error}");
                host.say(Notice::warning(message));
            }
            sessions.tick(now, host);
            self.watch_for_roce(now);
            if now >= self.next_survey {
                self.next_survey = now + self.port.runtime.scaled(SURVEY);
                self.analyse();
            }
            self.endpoint().events.publish();
        }
        if self.responder.host.threads.is_some() && now >= self.next_merge {
            self.next_merge = now + MERGE_DELAY;
            self.endpoint().events.publish();
        }
        self.answer(now);
    }

    fn follow_link(&mut self, event: LinkEvent) {
        let Responder {
            host,
            sessions,
            cores,
            ..
        } = &mut self.responder;
        self.send_error = None;
        let notice = match event {
            _ if !host.is_first_thread() => return,
            LinkEvent::Down if self.port.runtime.is_simulator() => return,
            LinkEvent::Down => Notice::note("the link is down; waiting for it"),
            LinkEvent::Up => Notice::note("the link is up"),
            LinkEvent::Removed => {
                Notice::warning("the interface is gone; waiting for another of its name")
            }
            LinkEvent::Recreated => Notice::note("the interface is back"),
            LinkEvent::MtuChanged(mtu) => Notice::note(format!("the link's MTU is now {mtu}")),
            LinkEvent::MacChanged(mac) => Notice::note(format!("the interface's MAC is now {mac}")),
        };
        host.say(notice);
        if matches!(event, LinkEvent::Down | LinkEvent::Removed) {
            host.set_up_or_warn(Setup::LinkDropped);
            sessions.link_dropped();
            (cores.iter_mut()).for_each(|cores| cores.start_again(self.port.now()));
        }
        if let (LinkEvent::Recreated, Some(tcp)) = (event, &mut self.handshakes) {
            tcp.rebind().unwrap_or_else(|error| {
                host.say(Notice::warning(format!(
                    "handshakes are no longer served: {error}"
                )))
            });
        }
        if let (LinkEvent::Recreated, Some(cores), Some(interface)) =
            (event, cores, &self.port.interface)
            && cores.socket.is_some()
            && let Err(problem) = cores.open_socket(interface)
        {
            host.say(notice_of(&problem));
        }
        self.analyse();
    }

    /// Takes over what the host now says of the interface.
    fn analyse(&mut self) {
        let host = &mut self.responder.host;
        let network = &mut host.target.endpoint.network;
        self.port.read_addresses(network);
        network.tidy(self.port.now());
        for (problem, count) in network.take_unsent() {
            let message = format!("gave up {}: {}", counted(count, "packet"), problem.message);
            let fix = problem.fix;
            host.say(Notice {
                fix,
                ..Notice::warning(message)
            });
        }
        if !host.is_first_thread() {
            return;
        }
        let identity = host.target.identity().clone();
        if self.announced.replace(identity.clone()).as_ref() != Some(&identity) {
            host.set_up_or_warn(Setup::Identity(identity));
        }
        let mtu = self.port.path_mtu().unwrap_or(Mtu::ALL[0]);
        let before = std::mem::replace(&mut host.link_mtu, mtu);
        let Some(Ok(interface)) =
            (self.port.interface.as_ref()).map(|it| Interface::find(&it.name))
        else {
            return;
        };
        let discards = (self.error_counters.as_mut()).and_then(|it| it.changes(&interface).ok());
        let shrunk = check_mtu(&interface, before).filter(|_| mtu < before);
        (discards.iter().flatten().chain(&shrunk)).for_each(|problem| host.say(notice_of(problem)));
    }

    /// Until RoCE comes, says from time to time what does.
    fn watch_for_roce(&mut self, now: Duration) {
        if self.packets() > 0 {
            // A core's set-up may go on, and the filter keeps its datagrams out.
            let needs_all = (self.responder.cores.as_ref()).is_some_and(|it| it.socket.is_none());
            if std::mem::take(&mut self.hears_everything) && !needs_all {
                // Without the filter there is only more to read.
                (self.port.with_link(|link| link.set_filter(Filter::Related))).ok();
            }
            return;
        }
        let Responder { host, census, .. } = &mut self.responder;
        let (time, named) = self.next_census;
        let time =
            time.max(self.started.unwrap_or(now)) + self.port.runtime.scaled(CENSUS_INTERVAL);
        if now >= time && host.is_first_thread() && named != Some(census.variety()) {
            self.next_census = (now, Some(census.variety()));
            host.say(Notice::note(match census.lines() {
                lines if lines.is_empty() => {
                    "no RoCE has arrived yet, and nothing else either".to_owned()
                }
                lines => format!("no RoCE has arrived yet; what has: {}", lines.join("; ")),
            }));
        }
    }
}

impl Node for Server {
    /// Waking a sleeper costs the sender more than a frame does.
    const SPIN: Duration = Duration::from_micros(100);

    fn port(&mut self) -> &mut Port {
        &mut self.port
    }

    fn turn(&mut self, _: bool) -> bool {
        if self.totals.is_some() {
            return false;
        }
        let (now, limits) = (self.port.now(), &self.limits);
        let running = now - *self.started.get_or_insert(now);
        let wanted =
            (limits.packets).map_or(u64::MAX, |count| count.saturating_sub(self.packets()));
        let has_ended = self.port.has_ended();
        if self.failure.is_none() {
            self.failure = self.port.read_error.take_if(|_| !has_ended);
        }
        let budget = match has_ended || self.failure.is_some() {
            true => 0,
            false => wanted.min(self.budget as u64) as usize,
        };
        let is_over = budget == 0
            || limits.duration.is_some_and(|duration| running >= duration)
            || limits.signalled.get().is_some()
            || self.responder.is_suite_finished()
            || (self.responder.host.threads.as_ref()).is_some_and(|it| it.is_stopping());
        if is_over && self.may_stop() {
            self.stop(if budget == 0 { 0 } else { BUDGET });
            return false;
        }
        let moved = self.exchange_frames(now, budget);
        if now >= self.next_chores || self.responder.has_segment {
            self.do_chores(now);
        }
        moved > 0
    }

    fn transmit(&mut self) {
        if self.totals.is_none() {
            self.answer(self.port.now());
        }
    }

    fn next_wake(&mut self) -> Option<Duration> {
        let merge = self
            .responder
            .host
            .threads
            .as_ref()
            .map(|_| self.next_merge);
        let times = [self.endpoint_wake(), self.responder.poll_timeout(), merge];
        let wake = (times.into_iter().flatten()).fold(self.next_tick, Duration::min);
        self.totals.is_none().then_some(wake)
    }

    fn take_news(&mut self) -> bool {
        self.totals.is_some()
    }

    fn take_link_events(&mut self) {
        while let Some(event) = self.port.poll_event(&mut self.responder.endpoint().network) {
            self.follow_link(event);
        }
    }

    /// That shows no silence while a loss is yet to be entered.
    fn note_idle(&mut self, now: Duration) {
        // What ends the sleep may be a handshake.
        self.next_chores = Duration::ZERO;
        if self.unreported_loss() == 0 {
            self.endpoint().events.complete_until(now);
        }
    }

    fn second_fd(&self) -> Option<BorrowedFd<'_>> {
        let host = &self.responder.host;
        if let Some(threads) = host.threads.as_ref().filter(|_| host.is_first_thread()) {
            return Some(threads.as_fd());
        }
        let of_cores = self
            .responder
            .cores
            .as_ref()
            .and_then(|it| it.socket.as_ref());
        (of_cores.map(|it| it.0.as_fd())).or(self.handshakes.as_ref().map(AsFd::as_fd))
    }
}

impl Application for Server {
    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint {
        self.responder.endpoint()
    }

    #[inline]
    fn handle_frame(&mut self, now: Duration, received: &Received<'_>) {
        if is_misplaced(received, &self.responder.host.target) {
            self.failure = Some(io::Error::other(
                "the kernel has joined frames for QPs of different threads, which would reorder them; \
                leave out --threads, or give each QP a UDP source port of its own",
            ));
        }
        if self.failure.is_none() {
            self.responder.handle_frame(now, received);
        }
    }

    #[inline]
    fn admits(&mut self, source: IpAddr) -> bool {
        self.responder.admits(source)
    }

    #[inline]
    fn prepare(&mut self, now: Duration, path: &Path, bytes: &[u8]) -> Result<(), Violation> {
        self.responder.prepare(now, path, bytes)
    }

    #[inline]
    fn assess(&mut self, now: Duration, judged: &mut Judged<'_>) {
        self.responder.assess(now, judged);
    }

    #[inline]
    fn react(&mut self, now: Duration, judged: &Judged<'_>) {
        self.responder.react(now, judged);
    }

    fn note_loss(&mut self) {
        self.responder.note_loss();
    }

    fn note_other(&mut self, frame: &Frame<'_>, is_for_own_stack: bool) {
        self.responder.note_other(frame, is_for_own_stack);
    }

    fn watch(&mut self, now: Duration, traffic: Traffic<'_>) {
        self.responder.watch(now, traffic);
    }
}
