//! Tells from what the client does which part we must take, and begins it.

use std::time::Duration;

use super::sending::Sending;
use super::{Cue, SILENCE, Stage, TestRun, Work, Writer};
use crate::connect::handshake::{Method, Test, Verb};
use crate::endpoint::events::Notice;
use crate::responder::host::Host;
use crate::responder::roles::{Role, Roles};
use crate::wire::Transport;

/// perftest takes longer than this to measure its clock, which it does before a latency test and
/// before a report. Nothing else makes it pause.
const CLOCK_PAUSE: Duration = Duration::from_millis(150);
/// A bandwidth test's second message follows its first sooner than this.
const MESSAGE_GAP: Duration = Duration::from_millis(300);
/// An `ib_write_lat --reversed` client has begun by then. The usual one has not yet begun to
/// measure, unless its `-D` is shorter than [`SHORTEST_WITH_MARGIN`].
const WRITE_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_WITH_MARGIN: u32 = 4;
/// For how many seconds we send to a client that waits for an unknown number of messages.
const LONGEST_UNCOUNTED: u32 = 600;

impl TestRun {
    /// Whether it is a latency test, if that is known.
    fn is_latency(&self) -> Option<bool> {
        let is_bandwidth = self.lanes.len() > 1 || self.sent_early;
        (self.expectation.test.map(|test| test.latency)).or(is_bandwidth.then_some(false))
    }

    /// Only READ and atomic tests ask for more than one READ at once.
    fn seems_to_read(&self) -> bool {
        let by_record = self.lanes[0].peer.out_reads > 1;
        (self.expectation.test).map_or(by_record, |test| test.verb.is_read_or_atomic())
    }

    /// What the client has sent, or else what we were told, with perftest's defaults for the rest.
    fn assumed_test(&self, verb: Verb, bandwidth: bool) -> Test {
        let told = self.expectation;
        let usual = Test::new(told.test.map_or(verb, |test| test.verb), bandwidth);
        told.negotiated.unwrap_or(Test {
            size: told.size.unwrap_or(usual.size),
            ..usual
        })
    }

    pub(super) fn recognise(&mut self, now: Duration, host: &mut Host, roles: &mut Roles) {
        let requests = self.requests(roles);
        let Some(work) = requests.last.filter(|_| requests.count > self.carried_over) else {
            return self.begin_if_awaited(now, host, roles);
        };
        let is_latency = self.is_latency();
        let waits_for_answer = is_latency
            .unwrap_or_else(|| requests.count == 1 && self.silence(now, roles) >= MESSAGE_GAP);
        if waits_for_answer && !work.verb.is_read_or_atomic() {
            self.answer_each(work, now, host, roles);
        } else if self.is_bidirectional(work, now, roles) {
            self.mirror(work, host, roles);
        } else if work.verb.takes_receives() && self.awaits_our_half(now, roles) {
            let message = format!(
                "{} has sent its messages and waits, so we take it for -b and send ours; the two directions did not run at once",
                self.peer
            );
            let fix =
                "Give us --bidirectional: nothing in a SEND test shows -b before the client waits.";
            host.say(Notice::note(message).with_fix(fix));
            self.mirror(work, host, roles);
        }
    }

    fn is_bidirectional(&self, work: Work, now: Duration, roles: &Roles) -> bool {
        let (requests, is_latency) = (self.requests(roles), self.is_latency());
        let is_prompt = requests.first_at < self.barrier_at + CLOCK_PAUSE;
        let streams = is_latency == Some(false) || requests.count > 1;
        if is_latency == Some(true) || self.barriers > Some(1) && !self.expectation.bidirectional {
            false
        } else if work.verb.takes_receives() {
            self.expectation.bidirectional && streams
        } else if self.sent_early && !self.expectation.bidirectional {
            // These are the last of a timed test if the report follows, and else it has warmed up.
            now >= self.barrier_at + CLOCK_PAUSE
        } else {
            is_latency == Some(false) || is_prompt || work.verb == Verb::Write && streams
        }
    }

    fn awaits_our_half(&self, now: Duration, roles: &Roles) -> bool {
        let is_done = self
            .expectation
            .iterations()
            .is_none_or(|all| self.requests(roles).count >= all);
        let is_ours = self.expectation.reads_back;
        is_done
            && !is_ours
            && self.barriers == Some(1)
            && self.silence(now, roles)
                >= report_time(self.requests(roles).count * self.lanes.len() as u64)
    }

    /// The client has spoken while we were still watching.
    pub(super) fn recognise_at(
        &mut self,
        cue: Cue,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) {
        let requests = self.requests(roles);
        let is_unheard =
            self.last_heard(roles).is_none() && roles.not_executed == self.not_executed;
        let is_reversed = is_unheard && self.can_reverse && self.barriers == Some(1);
        match (
            cue,
            requests
                .last
                .filter(|work| requests.count > 0 && !work.verb.takes_receives()),
        ) {
            (Cue::Report, Some(work))
                if !self.sent_early || self.is_bidirectional(work, now, roles) =>
            {
                self.mirror(work, host, roles);
                if let Stage::Sending(sending) = &mut self.stage {
                    sending.wind_down(now, &self.lanes, roles);
                }
            }
            (Cue::Report, _) if is_reversed => {
                let verb = if self.seems_to_read() {
                    Verb::Read
                } else {
                    Verb::Write
                };
                self.run_for_client(self.assumed_test(verb, true), now, host, roles);
            }
            (Cue::Barrier { .. }, _) if is_reversed && self.seems_to_read() => {
                self.run_for_client(self.assumed_test(Verb::Read, false), now, host, roles);
            }
            _ => {}
        }
    }

    /// The size that the client runs after the latest barrier, if a run of this test follows it.
    fn size_due(&self, test: &Test) -> Option<u64> {
        let barriers = self.barriers?;
        let index = match (test.verb, test.bandwidth) {
            (Verb::Write, _) => (barriers == 1).then_some(0)?,
            (Verb::WriteWithImmediate, false) => barriers.checked_sub(2)?,
            (_, false) => barriers.checked_sub(1)?,
            (_, true) => (barriers % 2 == 1).then_some(barriers / 2)?,
        };
        test.sizes().nth(index as usize)
    }

    /// The client has sent no request since the barrier.
    fn begin_if_awaited(&mut self, now: Duration, host: &mut Host, roles: &mut Roles) {
        let is_fresh = self.last_heard(roles).is_none();
        let has_begun =
            self.requests(roles).last.is_some() && self.expectation.negotiated.is_some();
        if self.seems_to_read() || !(is_fresh || has_begun) {
            return;
        }
        let is_latency = self.is_latency().unwrap_or(true);
        let mut test = self.assumed_test(
            if is_latency { Verb::Write } else { Verb::Send },
            !is_latency,
        );
        if (test.verb, is_latency, self.barriers) == (Verb::Write, true, Some(2)) {
            test.verb = Verb::WriteWithImmediate;
        }
        let is_write_lat = !test.has_end();
        let is_short = test
            .duration
            .is_some_and(|seconds| seconds < SHORTEST_WITH_MARGIN);
        let is_sure = self.expectation.test.is_some() || test.verb == Verb::WriteWithImmediate;
        let pause = match is_write_lat {
            true if !is_sure => SILENCE,
            true if self.reversed => return,
            true if self.can_reverse && is_fresh && !is_short => WRITE_PAUSE,
            true => Duration::ZERO,
            false if !test.verb.takes_receives() => return,
            false if self.reversed => Duration::ZERO,
            false if self.can_reverse && is_fresh => SILENCE,
            false => return,
        };
        let Some(size) = self
            .size_due(&test)
            .filter(|_| now >= self.barrier_at + pause)
        else {
            return;
        };
        if test.bandwidth {
            return self.send_for_client(
                Test {
                    size,
                    method: one_size(test.method),
                    ..test
                },
                now,
                host,
                roles,
            );
        }
        if !is_sure {
            host.say(self.guess_notice("has sent nothing and waits", &test));
        }
        let (lane, rounds) = (
            self.lanes[0],
            self.expectation.iterations().unwrap_or(u64::MAX),
        );
        self.find_hop(host);
        let role = if test.verb == Verb::Write {
            let mut writer = Writer::following(lane.target(), rounds);
            writer.lead(lane.qpn, now, host, self.expectation.size, self.page_size);
            Role::Writer(writer)
        } else {
            lane.post(host, Work::new(test.verb, size));
            Role::Echo {
                remaining: rounds.saturating_sub(1),
                target: lane.target(),
            }
        };
        roles.assign(lane.qpn, role);
        (self.stage, self.guessed, self.reversed) =
            (Stage::PingPong, !is_sure || !is_write_lat, !is_write_lat);
    }

    /// In a latency test whose first message is the client's.
    fn answer_each(&mut self, work: Work, now: Duration, host: &mut Host, roles: &mut Roles) {
        let (lane, rounds) = (
            self.lanes[0],
            self.expectation.iterations().unwrap_or(u64::MAX),
        );
        if work.verb == Verb::Write {
            let mut writer = Writer::following(lane.target(), rounds);
            writer.answer(lane.qpn, now, host, work);
            roles.assign(lane.qpn, Role::Writer(writer));
        } else {
            lane.echo(host, work);
            roles.assign(
                lane.qpn,
                Role::Echo {
                    remaining: rounds.saturating_sub(1),
                    target: lane.target(),
                },
            );
        }
        self.guessed = self.is_latency().is_none();
        if self.guessed {
            host.say(self.guess_notice(
                "has sent one message and waits",
                &Test::new(work.verb, false),
            ));
        }
        self.reversed = matches!(work.verb, Verb::Write | Verb::WriteWithImmediate);
        self.stage = Stage::PingPong;
    }

    fn mirror(&mut self, work: Work, host: &mut Host, roles: &mut Roles) {
        let times = (self.requests(roles).first_at, self.barrier_at);
        self.stage = Stage::Sending(Sending::mirror(work, times, &self.lanes, host, roles));
        (self.guessed, self.carried_over) = (true, 0);
    }

    /// The client counts our messages, and says when it has enough.
    fn send_for_client(
        &mut self,
        mut test: Test,
        now: Duration,
        host: &mut Host,
        roles: &mut Roles,
    ) {
        let may_be_lost = self
            .expectation
            .transport
            .is_some_and(|transport| transport != Transport::Rc);
        if self.expectation.iterations().is_none() {
            test.duration = Some(test.duration.unwrap_or(0).saturating_add(LONGEST_UNCOUNTED));
        } else if may_be_lost
            && self
                .expectation
                .negotiated
                .is_some_and(|all| all.method == Method::OneSize)
        {
            test.iterations = test.iterations.saturating_mul(2);
        }
        self.run_for_client(test, now, host, roles);
    }

    fn run_for_client(&mut self, test: Test, now: Duration, host: &mut Host, roles: &mut Roles) {
        let peer = self.peer;
        if self.expectation.negotiated.is_none() {
            let unit = if self.expectation.gigabits {
                "Gb/s"
            } else {
                "MiB/s"
            };
            let message = format!(
                "{peer} waits for us to send, as with --reversed, and does not say its options; we run {test} -s {} and report in {unit}",
                test.size
            );
            host.say(
                Notice::note(message)
                    .with_fix("For another test, give us --test, --size or --report-gbits."),
            );
        } else if !self.reversed {
            host.say(Notice::note(format!(
                "{peer} waits for us to send, as with --reversed, so we run {test}"
            )));
        }
        self.find_hop(host);
        let size = test.sizes().next().unwrap_or(test.size);
        self.stage = Stage::Sending(Sending::run(test, size, now, &self.lanes, host, roles));
        (self.reversed, self.guessed) = (true, true);
    }

    fn find_hop(&self, host: &mut Host) {
        if let Some(peer) = host.plan(self.lanes[0].qpn).and_then(|plan| plan.spec.peer) {
            host.find_hop(peer, self.peer);
        }
    }

    fn guess_notice(&self, sign: &str, test: &Test) -> Notice {
        Notice::note(format!(
            "the client of QP {} {sign}, so we take it for {test}; --test {}_lat would shorten the pause",
            self.lanes[0].qpn,
            test.verb.name()
        ))
    }
}

/// A one-way client has spoken again by then. To find its peak, it compares each pair of its
/// messages, up to a number from which it measures no peak.
fn report_time(messages: u64) -> Duration {
    const MOST_WITH_PEAK: u64 = 20_000;
    2 * SILENCE + Duration::from_nanos(10 * messages.min(MOST_WITH_PEAK).pow(2))
}

fn one_size(method: Method) -> Method {
    match method {
        Method::AllSizes => Method::OneSize,
        other => other,
    }
}
