//! Our part in a perftest test, once its queue pairs are set up.
//!
//! No version says `-b` or `--reversed`, and those before 6.28 say no option at all, so the test
//! is told from what the client does after each barrier:
//!
//! | After the barrier, the client | It runs | We |
//! |---|---|---|
//! | Sends its report | WRITEs, READs or atomics, one way | Only answer |
//! | Sends its report, and has sent no packet | The same with `--reversed` | Run the test first |
//! | Streams WRITEs, READs or atomics | `-b` | Mirror each message |
//! | Streams SENDs, and then stays silent | `-b` | Mirror them then |
//! | Sends one message and waits | A latency test | Answer each message |
//! | Sends nothing | `ib_write_lat`, or SENDs with `--reversed` | Begin |

mod recognise;
mod sending;
mod traffic;
mod writer;

use std::net::IpAddr;
use std::time::Duration;

use sending::{Measured, Sending};
use traffic::Lane;
pub(super) use traffic::{Requests, Stream, Work};
pub(super) use writer::Writer;

use super::expectation::Expectation;
use super::host::Host;
use super::roles::{Failure, Part, Role, Roles, pending_sends};
use crate::connect::handshake::{Method, QpRecord, Report, Verb};
use crate::endpoint::events::Notice;
use crate::rules::{Rule, Status};
use crate::target::Setup;
use crate::wire::Qpn;

/// A client that has something to send or to say has done so by then.
const SILENCE: Duration = Duration::from_secs(2);
/// A `-R` client that is silent for so long, where its test can end, has finished.
const END_SILENCE: Duration = Duration::from_secs(3);

/// A message of the client's whose answer waits until our own messages are done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cue {
    /// With the count of all records so far.
    Barrier {
        exchanges: u64,
    },
    Report,
}

#[derive(Debug)]
enum Stage {
    /// We only answer, until the next barrier.
    Passive,
    /// What the client does next decides our part.
    Watching,
    /// The first queue pair has a role in a latency test.
    PingPong,
    Sending(Sending),
    Stopped,
}

#[derive(Debug)]
pub(super) struct TestRun {
    peer: IpAddr,
    expectation: Expectation,
    page_size: u32,
    /// `--reversed` works only with a TCP handshake, and our own client does not have it.
    can_reverse: bool,
    lanes: Vec<Lane>,
    stage: Stage,
    cue: Option<Cue>,
    /// How many barriers have followed the set-up, and when the latest was answered.
    barriers: Option<u64>,
    barrier_at: Duration,
    /// The client sent before the first barrier: its whole test, or its warm-up.
    sent_early: bool,
    /// How many requests came before the second barrier, which only `-a` puts before a report.
    carried_over: u64,
    /// The count of the same name in [`Roles`], at set-up.
    not_executed: u64,
    /// We have run the client's test for it, so its own report means nothing.
    reversed: bool,
    /// The client has not confirmed that it runs the test for which we send.
    guessed: bool,
    measured: Option<Measured>,
    /// Whether the client reports in Gb/s, once that is known.
    gigabits: Option<bool>,
}

impl TestRun {
    pub fn new(
        peer: IpAddr,
        expectation: Expectation,
        page_size: u32,
        can_reverse: bool,
    ) -> TestRun {
        let knows_unit = expectation.gigabits || expectation.negotiated.is_some();
        TestRun {
            peer,
            expectation,
            page_size,
            can_reverse,
            lanes: Vec::new(),
            stage: Stage::Passive,
            cue: None,
            barriers: None,
            barrier_at: Duration::ZERO,
            sent_early: false,
            carried_over: 0,
            not_executed: 0,
            reversed: false,
            guessed: false,
            measured: None,
            gigabits: knows_unit.then_some(expectation.gigabits),
        }
    }

    pub fn add_qp(&mut self, qpn: Qpn, peer: QpRecord, roles: &mut Roles) {
        roles.observe(qpn, self.lanes.is_empty());
        self.not_executed = roles.not_executed;
        self.lanes.push(Lane { qpn, peer });
    }

    pub fn is_set_up(&self) -> bool {
        self.barriers.is_some()
    }

    pub fn holds_answer(&self) -> bool {
        self.cue.is_some()
    }

    /// From now on we send nothing, and hold back no answer.
    pub fn stop(&mut self, roles: &mut Roles) {
        self.dismiss(roles);
        (self.stage, self.cue) = (Stage::Stopped, None);
    }

    fn dismiss(&self, roles: &mut Roles) {
        self.lanes.iter().for_each(|lane| roles.dismiss(lane.qpn));
    }

    fn parts<'a>(&'a self, roles: &'a Roles) -> impl Iterator<Item = &'a Part> {
        self.lanes.iter().filter_map(|lane| roles.part(lane.qpn))
    }

    /// Those of the first queue pair.
    fn requests(&self, roles: &Roles) -> Requests {
        let part = roles.part(self.lanes[0].qpn);
        part.and_then(|part| part.requests).unwrap_or_default()
    }

    /// When the client last sent a request packet.
    fn last_heard(&self, roles: &Roles) -> Option<Duration> {
        self.parts(roles).filter_map(|part| part.heard).max()
    }

    /// For how long the client has neither passed a barrier nor sent a request.
    fn silence(&self, now: Duration, roles: &Roles) -> Duration {
        now.saturating_sub(
            self.last_heard(roles)
                .unwrap_or_default()
                .max(self.barrier_at),
        )
    }

    pub fn reach(&mut self, cue: Cue, now: Duration, host: &mut Host, roles: &mut Roles) {
        let set_up = 2 * self.lanes.len() as u64 + 1;
        if matches!(self.stage, Stage::Stopped)
            || matches!(cue, Cue::Barrier { exchanges } if exchanges < set_up)
        {
            return;
        }
        self.cue = Some(cue);
        if let Stage::Watching = self.stage {
            self.recognise_at(cue, now, host, roles);
        } else if let Stage::Sending(sending) = &mut self.stage {
            sending.wind_down(now, &self.lanes, roles);
        }
    }

    /// An error ends the handshake.
    pub fn advance(
        &mut self,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) -> Result<(), Notice> {
        match self.stage {
            Stage::Passive | Stage::Stopped => {}
            Stage::Watching if self.cue.is_some() => {}
            Stage::Watching => self.recognise(now, host, roles),
            Stage::PingPong | Stage::Sending(_) => self.take_part(now, host, roles)?,
        }
        if !matches!(self.stage, Stage::Sending(_)) {
            match self.cue.take() {
                Some(Cue::Barrier { .. }) => self.pass_barrier(now, host, roles),
                Some(Cue::Report) => self.stage = Stage::Passive,
                None => {}
            }
        }
        Ok(())
    }

    fn take_part(
        &mut self,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) -> Result<(), Notice> {
        let is_confirmed = self.parts(roles).any(|part| part.confirmed);
        self.guessed &= !is_confirmed;
        let failure = self.parts(roles).find_map(|part| part.failure);
        if let Some(failure) = failure {
            return self.fail(&failure, host, roles);
        }
        let (qpn, received) = (self.lanes[0].qpn, self.requests(roles).count);
        match (
            &mut self.stage,
            roles.part_mut(qpn).and_then(|part| part.role.as_mut()),
        ) {
            (Stage::Sending(sending), _) => {
                if let Some(measured) =
                    sending.advance(now, self.cue.is_some(), &self.lanes, host, roles)
                {
                    if measured.messages > 0 {
                        host.say(Notice::note(format!("with {}, {measured}", self.peer)));
                        self.expectation.bidirectional |= !self.reversed;
                        self.measured = Some(measured);
                    } else {
                        // The client wants none, and would refuse our first for ever.
                        self.lanes.iter().for_each(|lane| reopen(host, lane.qpn));
                    }
                    self.dismiss(roles);
                    self.stage = Stage::Passive;
                }
            }
            (_, Some(Role::Writer(writer))) => {
                writer.handle_timeout(qpn, now, host);
                if self.can_reverse && !self.reversed {
                    writer.change_sides_if_stuck(qpn, now, host);
                }
            }
            // A client that goes on without taking our answer was not waiting for one. Its
            // next message may overtake its ACK, so two answers can be outstanding.
            _ if self.guessed && received > 1 && pending_sends(host, qpn) > 2 => {
                self.dismiss(roles);
                self.stage = Stage::Passive;
            }
            _ => {}
        }
        Ok(())
    }

    fn fail(
        &mut self,
        failure: &Failure,
        host: &mut Host,
        roles: &mut Roles,
    ) -> Result<(), Notice> {
        let peer = self.peer;
        let was_refused = failure.status != Status::RetryExceeded;
        let was_ping_pong = matches!(self.stage, Stage::PingPong);
        self.dismiss(roles);
        self.stage = Stage::Passive;
        for lane in &self.lanes {
            if roles
                .part_mut(lane.qpn)
                .and_then(|part| part.failure.take())
                .is_some()
                && self.guessed
            {
                reopen(host, lane.qpn);
            }
        }
        let is_silent = self.last_heard(roles).is_none();
        if self.guessed
            && self.can_reverse
            && was_refused
            && is_silent
            && self.expectation.negotiated.is_none()
        {
            let message = format!(
                "{peer} waits for us to send, as with --reversed, but its perftest does not say which test it runs, \
                 and it refused our guess: {}",
                failure.notice().message
            );
            let fix = "Give us the client's test and -s with --test and --size, or use perftest 6.28 or later.";
            return Err(Notice::broken(Rule::HandshakeUnsupported, message).with_fix(fix));
        } else if self.guessed && self.cue.is_none() {
            host.say(Notice::note(format!(
                "{peer} did not take our message on QP {}, so it runs a test in which only it sends",
                failure.qpn
            )));
            return Ok(());
        }
        Err(match was_ping_pong && is_silent {
            true => failure.notice().with_fix(
                "Give us the client's -s with --size: we may have written past its buffer.",
            ),
            false => failure.notice(),
        })
    }

    fn pass_barrier(&mut self, now: Duration, host: &mut Host, roles: &mut Roles) {
        let barriers = *self
            .barriers
            .insert(self.barriers.map_or(0, |count| count + 1));
        let requests = self.requests(roles);
        self.barrier_at = now;
        self.sent_early |= barriers == 1 && self.last_heard(roles).is_some();
        let is_one_sided = requests
            .last
            .is_some_and(|work| !work.verb.takes_receives());
        if barriers == 2 && is_one_sided && matches!(self.stage, Stage::Watching) {
            self.carried_over = requests.count;
        } else {
            for lane in &self.lanes {
                let requests = roles
                    .part_mut(lane.qpn)
                    .and_then(|part| part.requests.as_mut());
                requests.into_iter().for_each(|requests| requests.count = 0);
            }
        }
        // With no count to stop at, our last answer of one size begins the next.
        let goes_on = matches!(self.stage, Stage::PingPong)
            && self.expectation.iterations().is_none()
            && requests.last.is_some();
        if !goes_on {
            self.dismiss(roles);
            // Only with --run_infinitely does a bidirectional test begin without a barrier.
            let watches = barriers > 0 || self.expectation.bidirectional;
            self.stage = if watches {
                Stage::Watching
            } else {
                Stage::Passive
            };
            self.advance(now, host, roles).ok();
        }
    }

    /// What we measured in our half of the test.
    pub fn report(&self) -> Report {
        let gigabits = self.gigabits.unwrap_or(false);
        self.measured
            .map_or_else(Report::default, |measured| measured.report(gigabits))
    }

    pub fn take_report_piece(
        &mut self,
        index: usize,
        value: u64,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) {
        let bandwidth = f64::from_bits(value);
        match index {
            0 => self.reach(Cue::Report, now, host, roles),
            // Ours is due in the same unit, before the message rate that would tell it for certain.
            Report::PEAK_PIECE | Report::MEAN_PIECE if bandwidth > 0.0 && !self.reversed => {
                let guess = |measured: Measured| measured.is_in_gigabits(bandwidth);
                self.gigabits = self.gigabits.or(self.measured.map(guess));
            }
            _ => {}
        }
    }

    pub fn take_report(&mut self, report: &Report, host: &mut Host) {
        if self.reversed {
            return;
        }
        let (peer, gigabits) = (self.peer, report.is_in_gigabits());
        host.say(Notice::note(format!(
            "{peer} reports {} messages of {} bytes",
            report.iterations, report.size
        )));
        if self.measured.is_some() && self.gigabits.replace(gigabits) == Some(!gigabits) {
            let message = format!(
                "we sent {peer} our bandwidth in the wrong unit, so the sum that it prints is wrong"
            );
            host.say(
                Notice::warning(message)
                    .with_fix("Give us --report-gbits exactly if the client has --report_gbits."),
            );
        }
    }

    /// Whether the client has nothing left to send or to say.
    pub fn is_over(&self, now: Duration, roles: &Roles) -> bool {
        let (requests, negotiated) = (self.requests(roles), self.expectation.negotiated);
        let Some(last) = requests.last.filter(|_| self.cue.is_none()) else {
            return false;
        };
        // In the middle of -a, only a client that has died is finished.
        let has_sizes_left = match negotiated {
            Some(test) => u64::from(last.size) < test.size,
            None => self.barriers > Some(2) && (4..1 << 23).contains(&last.size),
        };
        let is_silent =
            || self.silence(now, roles) >= END_SILENCE * if has_sizes_left { 20 } else { 1 };
        let is_write = matches!(last.verb, Verb::Write | Verb::WriteWithImmediate);
        if is_write && matches!(self.stage, Stage::PingPong) {
            // ib_write_lat has no closing record.
            let role = roles
                .part(self.lanes[0].qpn)
                .and_then(|part| part.role.as_ref());
            return match self.expectation.iterations().zip(negotiated) {
                Some((iterations, test)) => {
                    let sizes = if last.verb == Verb::Write {
                        test.sizes().count() as u64
                    } else {
                        1
                    };
                    u64::from(last.size) == test.size
                        && requests.count >= iterations.saturating_mul(sizes)
                }
                None => {
                    is_silent()
                        && !matches!(role, Some(Role::Writer(writer)) if writer.will_retry())
                }
            };
        }
        // Only -a has more than two barriers. It sends 2 bytes before the second, and 4 after it.
        let has_one_size = negotiated.map_or(!matches!(last.size, 2 | 4), |test| {
            test.method == Method::OneSize
        });
        match self.barriers {
            Some(2) if has_one_size => true,
            Some(2..) => requests.last_at <= self.barrier_at && is_silent(),
            _ => false,
        }
    }
}

/// Undoes what a wrong guess of ours has led to: the error state, or a message that is never taken.
fn reopen(host: &mut Host, qpn: Qpn) {
    if let Some((mut plan, status)) = host.plan(qpn).zip(host.query_qp(qpn)) {
        plan.spec.psn = status.expected_psn;
        host.set_up_or_warn(Setup::CloseQp(qpn));
        host.set_up_or_warn(Setup::Qp(plan));
    }
}
