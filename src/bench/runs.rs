//! The timed loops of the bandwidth and latency tests.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use softroce_io::Runtime;

use super::{Bench, Mismatch, completion_timeout, same_data};
use crate::connect::handshake::{Report, Verb};
use crate::verbs::{
    Access, Completion, CompletionQueue, Destination, Device, Domain, GRH_LEN, QpOptions,
    QueuePair, ReceiveRequest, Region, Remote, SendRequest, Transport, WorkKind,
};

/// What the READs that are in flight may take up, when each is kept to be checked.
const MOST_CHECKED_BYTES: usize = 64 << 20;
/// On each queue pair in a bidirectional test, as in perftest.
const RECEIVE_DEPTH: usize = 512;

/// The result for one message size.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Figures {
    pub size: u64,
    pub messages: u64,
    pub seconds: f64,
    pub gigabits_per_second: f64,
    pub messages_per_second: f64,
    pub latency_us: Option<Latency>,
    pub checked: bool,
    /// The other direction of a bidirectional test, as the server measured it.
    pub server: Option<ServerFigures>,
}

/// What the server reports of its own direction.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ServerFigures {
    pub messages: u64,
    pub gigabits_per_second: f64,
    pub messages_per_second: f64,
}

impl Figures {
    /// From the message rate, whose unit does not depend on the server's options.
    pub(super) fn with_server(self, report: &Report) -> Figures {
        let rate = report.message_rate * 1e6;
        let server = Some(ServerFigures {
            messages: report.iterations,
            gigabits_per_second: Report::new(report.size, 0, rate, true).mean_bandwidth,
            messages_per_second: rate,
        });
        Figures { server, ..self }
    }
}

/// The spread of a latency test's times.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latency {
    pub min: f64,
    pub median: f64,
    pub p99: f64,
    pub max: f64,
}

impl Latency {
    pub fn of(mut times: Vec<Duration>) -> Option<Latency> {
        times.sort_unstable();
        let last = times.len().checked_sub(1)?;
        let at = |share: usize| times[last * share / 100].as_secs_f64() * 1e6;
        Some(Latency {
            min: at(0),
            median: at(50),
            p99: at(99),
            max: at(100),
        })
    }
}

#[derive(Debug)]
pub struct Lane {
    pub qp: QueuePair,
    pub remote: Remote,
    pub destination: Option<Destination>,
}

#[derive(Debug)]
pub struct Rig<'a> {
    /// First, so that a server is told of the end before anything else goes.
    pub lanes: Vec<Lane>,
    pub domain: Domain,
    bench: &'a Bench,
    runtime: Runtime,
    cq: CompletionQueue,
    /// What we send, and where answers and the server's own messages go.
    outbox: Region,
    inboxes: Region,
    slot_len: usize,
    slots_each: usize,
    /// The first of the slots, one for each lane, that the server's own messages use.
    first_inbox: usize,
    receive_depth: usize,
    depth: usize,
    done: Vec<Completion>,
}

impl<'a> Rig<'a> {
    pub fn new(device: &Device, bench: &'a Bench, qps: usize, page: usize) -> Result<Rig<'a>> {
        let test = &bench.test;
        let slot_len = (test.size as usize).max(page).next_multiple_of(8) + GRH_LEN;
        let mut depth = if test.bandwidth { bench.depth } else { 2 };
        let keeps_answers = bench.checks && test.verb.is_read_or_atomic();
        if keeps_answers {
            depth = depth.min(MOST_CHECKED_BYTES / slot_len / qps).max(1);
        }
        let (domain, slots_each) = (
            device.create_domain(),
            if keeps_answers { depth } else { 1 },
        );
        let access = Access::LOCAL_WRITE | bench.remote_access();
        let first_inbox = if test.bidirectional {
            qps * slots_each
        } else {
            0
        };
        let receives = test.bidirectional && test.verb.takes_receives();
        let receive_depth = if receives {
            RECEIVE_DEPTH.min(test.iterations as usize)
        } else {
            1
        };
        Ok(Rig {
            lanes: Vec::new(),
            cq: device.create_cq(qps * (2 * (depth + 1) + receive_depth))?,
            outbox: domain.register(slot_len + 1, Access::empty())?,
            inboxes: domain
                .register((qps * slots_each).max(first_inbox + qps) * slot_len, access)?,
            domain,
            bench,
            runtime: device.runtime(),
            slot_len,
            slots_each,
            first_inbox,
            receive_depth,
            depth,
            done: Vec::new(),
        })
    }

    pub fn qp_options(&self) -> QpOptions {
        let transport = self.bench.test.transport.unwrap_or(Transport::Rc);
        QpOptions::new(transport, &self.cq)
            .send_depth(self.depth + 1)
            .receive_depth(self.receive_depth)
    }

    pub fn create_qp(&self) -> Result<QueuePair> {
        Ok(self.domain.create_qp(&self.qp_options())?)
    }

    fn slot(&self, lane: usize, message: u64) -> usize {
        (lane * self.slots_each + message as usize % self.slots_each) * self.slot_len
    }

    pub fn inbox(&self, lane: usize) -> Remote {
        self.inboxes
            .remote((self.first_inbox + lane) * self.slot_len)
    }

    pub fn post_receives(&self) -> Result<()> {
        for lane in 0..self.lanes.len() {
            (0..self.receive_depth).try_for_each(|_| self.post_receive(lane))?;
        }
        Ok(())
    }

    fn post_receive(&self, lane: usize) -> Result<()> {
        let inbox = self
            .inboxes
            .slice((self.first_inbox + lane) * self.slot_len, self.slot_len);
        Ok(self.lanes[lane]
            .qp
            .post_receive(&[ReceiveRequest::new(inbox).id(lane as u64)])?)
    }

    /// Without `server_plays`, nobody answers a message with one of its own.
    pub fn run(&mut self, size: usize, server_plays: bool) -> Result<Figures> {
        let test = self.bench.test;
        let mut random = fastrand::Rng::with_seed(size as u64);
        // One more byte, so that the last message can differ from all before it.
        let data: Vec<u8> = (0..=size).map(|_| random.u8(..)).collect();
        self.outbox.write(0, &data)?;
        let is_ping_pong = server_plays && !test.bandwidth && !test.verb.is_read_or_atomic();
        let mut checker = Checker::new(self.lanes.len());
        let start = self.runtime.now();
        let times = match (test.bandwidth, is_ping_pong) {
            (true, _) => self.stream(size, &mut checker).map(|()| Vec::new()),
            (false, false) => self.one_by_one(size, &mut checker),
            (false, true) => self.ping_pong(&data[..size]),
        }?;
        let seconds = (self.runtime.now() - start).as_secs_f64();
        if test.bidirectional && test.verb.takes_receives() {
            self.await_server(size, &mut checker)?;
        }
        let is_read_back = self.bench.checks && test.verb == Verb::Write && !is_ping_pong;
        if is_read_back {
            self.read_back(&data[1..])?;
        }
        let messages = test.iterations * self.lanes.len() as u64;
        let is_echoed = is_ping_pong && test.verb == Verb::Send;
        Ok(Figures {
            size: size as u64,
            messages,
            seconds,
            gigabits_per_second: (messages * size as u64) as f64 * 8e-9 / seconds,
            messages_per_second: messages as f64 / seconds,
            latency_us: Latency::of(times),
            server: None,
            checked: self.bench.checks
                && (is_read_back || is_echoed || test.verb.is_read_or_atomic()),
        })
    }

    fn request(&self, lane: usize, message: u64, size: usize) -> SendRequest<'_> {
        let (test, to) = (&self.bench.test, &self.lanes[lane]);
        let shift = usize::from(message + 1 == test.iterations && test.verb == Verb::Write);
        let data = self.outbox.slice(shift, size);
        let answer = self.inboxes.slice(self.slot(lane, message), size);
        let request = match test.verb {
            Verb::Read => SendRequest::read(answer, to.remote),
            Verb::Atomic if test.fetch_add => SendRequest::fetch_add(answer, to.remote, 1),
            Verb::Atomic => SendRequest::compare_swap(answer, to.remote, 0, 0),
            Verb::Write | Verb::WriteWithImmediate => SendRequest::write(data, to.remote),
            Verb::Send | Verb::SendWithImmediate => SendRequest::send(data),
        };
        (to.destination.into_iter()).fold(request.id(lane as u64), SendRequest::to)
    }

    /// Runs the device until there are completions in `done`, or `is_over` holds.
    fn spin(&mut self, is_over: impl Fn(&Self) -> bool) -> Result<()> {
        const BATCH: usize = 64;
        self.done.clear();
        let end = self.runtime.now() + completion_timeout(&self.runtime, self.bench.ack_timeout);
        while self.cq.poll(&mut self.done, BATCH)? == 0 && !is_over(self) {
            if self.runtime.now() > end {
                self.done.push(
                    self.cq
                        .wait(Duration::ZERO)
                        .context("the server is silent")?,
                );
                break;
            }
        }
        match self.done.iter().find_map(Completion::error) {
            Some(error) => Err(error.clone().into()),
            None => Ok(()),
        }
    }

    fn stream(&mut self, size: usize, checker: &mut Checker) -> Result<()> {
        let iterations = self.bench.test.iterations;
        let mut posted = vec![0; self.lanes.len()];
        // Those that may have room for more.
        let mut lanes = Vec::from_iter(0..self.lanes.len());
        while checker.total < iterations * self.lanes.len() as u64 {
            for lane in lanes.drain(..) {
                let end = iterations.min(checker.completed[lane] + self.depth as u64);
                let due = std::mem::replace(&mut posted[lane], end)..end;
                if !due.is_empty() {
                    let requests = due.map(|message| self.request(lane, message, size));
                    let requests: smallvec::SmallVec<[_; 16]> = requests.collect();
                    self.lanes[lane].qp.post_send(&requests)?;
                }
            }
            self.spin(|_| false)?;
            checker.take(self, size)?;
            lanes.extend(self.done.iter().map(|done| done.id() as usize));
        }
        Ok(())
    }

    /// Takes the rest of the server's messages in a bidirectional test.
    fn await_server(&mut self, size: usize, checker: &mut Checker) -> Result<()> {
        while checker
            .received
            .iter()
            .any(|count| *count < self.bench.test.iterations)
        {
            self.spin(|_| false).context(
                "the server's messages did not all come; does it run with -b and our -n?",
            )?;
            checker.take(self, size)?;
        }
        Ok(())
    }

    fn one_by_one(&mut self, size: usize, checker: &mut Checker) -> Result<Vec<Duration>> {
        let iterations = self.bench.test.iterations;
        let round = |message| {
            let start = self.runtime.now();
            self.lanes[0]
                .qp
                .post_send(&[self.request(0, message, size)])?;
            self.spin(|_| false)?;
            let time = self.runtime.now() - start;
            checker.take(self, size).map(|()| time)
        };
        (0..iterations).map(round).collect()
    }

    /// Half of each round trip. In a WRITE test the server begins, and the last byte counts rounds.
    fn ping_pong(&mut self, data: &[u8]) -> Result<Vec<Duration>> {
        let (test, last) = (self.bench.test, data.len() - 1);
        let is_write = test.verb == Verb::Write;
        let (mut times, mut unacknowledged) = (Vec::new(), 0);
        if is_write {
            self.await_round(last, Some(1), &mut unacknowledged)?;
        }
        for round in 1..=test.iterations {
            while unacknowledged >= self.depth {
                self.spin(|_| false)?;
                unacknowledged -= self.done.len();
            }
            self.outbox.write(last, &[round as u8])?;
            let start = self.runtime.now();
            self.lanes[0]
                .qp
                .post_send(&[self.request(0, u64::MAX - 1, data.len())])?;
            unacknowledged += 1;
            if is_write && round == test.iterations {
                break;
            }
            self.await_round(
                last,
                is_write.then_some((round + 1) as u8),
                &mut unacknowledged,
            )?;
            times.push((self.runtime.now() - start) / 2);
            if !is_write {
                self.check_echo(data.len())?;
                if round < test.iterations {
                    self.post_receives()?;
                }
            }
        }
        // A stock server leaves as soon as it has the last WRITE, and its ACK may be lost.
        while unacknowledged > 0 && self.spin(|_| false).is_ok() {
            unacknowledged -= self.done.len();
        }
        Ok(times)
    }

    /// Waits for this last byte, or without one for a message.
    fn await_round(
        &mut self,
        last: usize,
        byte: Option<u8>,
        unacknowledged: &mut usize,
    ) -> Result<()> {
        let is_written = |rig: &Self| {
            let mut held = [0];
            rig.inboxes.read(last, &mut held).is_ok() && Some(held[0]) == byte
        };
        loop {
            self.spin(is_written)?;
            let sends = self
                .done
                .iter()
                .filter(|done| done.kind() != WorkKind::Receive);
            let sends = sends.count();
            *unacknowledged -= sends;
            if sends < self.done.len() || is_written(self) {
                return Ok(());
            }
        }
    }

    fn check_echo(&self, size: usize) -> Result<()> {
        if !self.bench.checks {
            return Ok(());
        }
        let offset = self.lanes[0].destination.map_or(0, |_| GRH_LEN);
        let (answer, sent) = (
            self.inboxes.to_vec(offset, size)?,
            self.outbox.to_vec(0, size)?,
        );
        same_data("the answer", &answer, &sent)
            .context("softroce-responder echoes each SEND, and a stock server does not")
    }

    fn read_back(&mut self, written: &[u8]) -> Result<()> {
        for lane in 0..self.lanes.len() {
            let (slot, to) = (self.slot(lane, 0), &self.lanes[lane]);
            let read = SendRequest::read(self.inboxes.slice(slot, written.len()), to.remote);
            (to.qp.post_send(&[read]).map_err(Into::into))
                .and_then(|()| self.spin(|_| false))
                .context(
                    "--check cannot read back what was written; a stock server allows no READ",
                )?;
            same_data(
                "the region",
                &self.inboxes.to_vec(slot, written.len())?,
                written,
            )?;
        }
        Ok(())
    }
}

/// Counts completions, and holds each answer against the first of its queue pair.
struct Checker {
    completed: Vec<u64>,
    /// Their sum.
    total: u64,
    received: Vec<u64>,
    first: Vec<Vec<u8>>,
    answer: Vec<u8>,
}

impl Checker {
    fn new(lanes: usize) -> Checker {
        Checker {
            completed: vec![0; lanes],
            total: 0,
            received: vec![0; lanes],
            first: vec![Vec::new(); lanes],
            answer: Vec::new(),
        }
    }

    fn take(&mut self, rig: &Rig<'_>, size: usize) -> Result<()> {
        let test = &rig.bench.test;
        for done in &rig.done {
            let lane = done.id() as usize;
            if done.kind() == WorkKind::Receive {
                self.received[lane] += 1;
                if self.received[lane] + rig.receive_depth as u64 <= test.iterations {
                    rig.post_receive(lane)?;
                }
                continue;
            }
            let message = self.completed[lane];
            self.completed[lane] += 1;
            self.total += 1;
            if !rig.bench.checks || !test.verb.is_read_or_atomic() {
                continue;
            }
            self.answer.resize(size, 0);
            rig.inboxes
                .read(rig.slot(lane, message), &mut self.answer)?;
            let first = &mut self.first[lane];
            if message == 0 {
                first.clone_from(&self.answer);
            } else if let Some((first, now)) = first.first_chunk().zip(self.answer.first_chunk())
                && test.verb == Verb::Atomic
            {
                let added = u64::from_ne_bytes(*now).wrapping_sub(u64::from_ne_bytes(*first));
                let due = if test.fetch_add { message } else { 0 };
                ensure!(
                    added == due,
                    anyhow::Error::new(Mismatch)
                        .context(format!("{message} atomics added {added}, not {due}"))
                );
            } else if self.answer != *first {
                same_data(
                    &format!("READ {message}, unlike the first,"),
                    &self.answer,
                    first,
                )?;
            }
        }
        Ok(())
    }
}
