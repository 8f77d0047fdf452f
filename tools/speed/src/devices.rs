//! Two devices of the Rust API, each polled by one thread.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use softroce::verbs::{
    Access, Attributes, Completion, CompletionQueue, DeviceOptions, Mtu, QpOptions, QueuePair,
    ReceiveRequest, Region, Remote, SendRequest, Transport, WorkKind,
};

use crate::bare::{self, SPAN};
use crate::network::{FAR, NEAR, Network, together};
use crate::table::{Table, Target};
use crate::tcp;

const MESSAGE: usize = 64 << 10;
/// The messages in flight, each of which has its own place in the regions.
const DEPTH: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Write,
    Read,
    Send,
}

fn works() -> impl Iterator<Item = (Operation, Mtu, String)> {
    [Mtu::Mtu1024, Mtu::Mtu4096].into_iter().flat_map(|mtu| {
        [
            (Operation::Write, "WRITE"),
            (Operation::Read, "READ"),
            (Operation::Send, "SEND"),
        ]
        .map(|(operation, name)| {
            (
                operation,
                mtu,
                format!("64 KiB {name}, MTU {}", mtu.bytes()),
            )
        })
    })
}

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    region: Region,
    done: Vec<Completion>,
}

impl End {
    fn open(interface: &str, offload: bool) -> Result<End> {
        let device = match offload {
            true => DeviceOptions::new(),
            false => DeviceOptions::new().segmentation_offload(false),
        };
        let device = device.open(interface)?;
        let (domain, cq) = (device.create_domain(), device.create_cq(1024)?);
        Ok(End {
            qp: domain.create_qp(
                &QpOptions::new(Transport::Rc, &cq)
                    .send_depth(256_usize)
                    .receive_depth(256_usize),
            )?,
            region: domain.register(DEPTH * MESSAGE, Access::LOCAL_WRITE | Access::REMOTE)?,
            cq,
            done: Vec::new(),
        })
    }

    fn pair(network: &Network, mtu: Mtu, offload: bool) -> Result<[End; 2]> {
        let ends = [
            End::open("near", offload)?,
            network.at_far(|| End::open("far", offload))?,
        ];
        let connect = |own: &End, other: &End, peer: IpAddr| {
            let attributes = Attributes::new()
                .address(peer)
                .peer_qpn(other.qp.qpn())
                .mtu(mtu)
                .access(Access::REMOTE);
            own.qp.activate(
                &attributes
                    .send_psn(0_u32)
                    .receive_psn(0_u32)
                    .initiator_depth(16)
                    .responder_depth(16),
            )
        };
        connect(&ends[0], &ends[1], FAR)?;
        connect(&ends[1], &ends[0], NEAR)?;
        Ok(ends)
    }

    /// Says how many requests have completed.
    fn poll(&mut self) -> Result<usize> {
        self.done.clear();
        self.cq.poll(&mut self.done, 64)?;
        self.done
            .iter()
            .try_for_each(|done| done.clone().into_result().map(drop))?;
        Ok(self.done.len())
    }

    fn receive(&self, message: usize) -> Result<()> {
        Ok(self.qp.post_receive(&[ReceiveRequest::new(
            self.region.slice(message % DEPTH * MESSAGE, MESSAGE),
        )])?)
    }

    /// Returns how many messages have completed.
    fn stream(
        &mut self,
        operation: Operation,
        theirs: Remote,
        mut goes_on: impl FnMut(usize) -> bool,
        first: usize,
    ) -> Result<usize> {
        let (mut posted, mut completed, start) = (first, first, Instant::now());
        loop {
            while posted - completed < DEPTH && goes_on(posted) {
                let offset = posted % DEPTH * MESSAGE;
                let (own, theirs) = (self.region.slice(offset, MESSAGE), theirs.offset(offset));
                self.qp.post_send(&[match operation {
                    Operation::Write => SendRequest::write(own, theirs),
                    Operation::Read => SendRequest::read(own, theirs),
                    Operation::Send => SendRequest::send(own),
                }])?;
                posted += 1;
            }
            if completed == posted {
                return Ok(completed);
            }
            completed += self.poll()?;
            ensure!(
                start.elapsed() < TIMEOUT,
                "stuck after {completed} messages"
            );
        }
    }
}

/// In Gb/s of payload. A last round of fresh data, after the timed ones, must arrive intact too.
fn bandwidth(network: &Network, operation: Operation, mtu: Mtu, offload: bool) -> Result<f64> {
    let [mut near, mut far] = End::pair(network, mtu, offload)?;
    let (theirs, mut messages, mut rate) = (far.region.remote(0), 0, 0.0);
    let mut receives = 4 * DEPTH;
    (0..receives).try_for_each(|message| far.receive(message))?;
    for is_timed in [true, false] {
        let data = Vec::from_iter((0..DEPTH * MESSAGE).map(|_| fastrand::u8(..)));
        if operation == Operation::Read {
            &far
        } else {
            &near
        }
        .region
        .write(0, &data)?;
        let serve = |is_over: &AtomicBool| {
            while !is_over.load(Relaxed) {
                for _ in 0..far.poll()? {
                    far.receive(receives)?;
                    receives += 1;
                }
            }
            Ok(())
        };
        let (start, least) = (Instant::now(), messages + DEPTH);
        let goes_on = |posted| posted < least || (is_timed && start.elapsed() < SPAN);
        messages = together(network, serve, || {
            near.stream(operation, theirs, goes_on, messages)
        })?
        .1;
        if is_timed {
            rate = (8 * messages * MESSAGE) as f64 / start.elapsed().as_secs_f64() / 1e9;
        }
        for end in [&near, &far] {
            ensure!(
                end.region.to_vec(0, data.len())? == data,
                "{operation:?} has left other data"
            );
        }
    }
    Ok(rate)
}

pub fn beside_bare_frames(network: &Network, table: &mut Table) -> Result<()> {
    for (operation, mtu, work) in works() {
        let bare = || {
            anyhow::Ok(
                bare::rate(network, mtu.bytes() as usize)? * f64::from(8 * mtu.bytes()) / 1e9,
            )
        };
        let [ours, theirs] =
            table.repeat(|| Ok([bandwidth(network, operation, mtu, false)?, bare()?]))?;
        table.add(
            &work,
            "Gb/s",
            &ours,
            ("bare frames", &theirs),
            Target::AtLeast(0.9),
        );
    }
    Ok(())
}

pub fn beside_tcp(network: &Network, table: &mut Table) -> Result<()> {
    let works = Vec::from_iter(works());
    let [iperf, ucx, ours @ ..] = table.repeat::<8>(|| {
        let mut figures = vec![
            tcp::iperf(network)?,
            tcp::ucx_bandwidth(network, tcp::Route::Veth, 64 << 10, 20_000)?,
        ];
        for (operation, mtu, _) in &works {
            figures.push(bandwidth(network, *operation, *mtu, true)?);
        }
        Ok(figures[..].try_into()?)
    })?;
    for ((_, _, work), ours) in works.iter().zip(&ours) {
        for yardstick in [("iperf3", &iperf[..]), ("UCX over TCP", &ucx)] {
            table.add(
                &format!("{work}, by default"),
                "Gb/s",
                ours,
                yardstick,
                Target::AtLeast(1.0),
            );
        }
    }
    Ok(())
}

/// Each side WRITEs the round's number, and polls until the other's has come.
fn ping_pong(network: &Network) -> Result<[f64; 2]> {
    let [mut near, mut far] = End::pair(network, Mtu::Mtu1024, true)?;
    let (to_far, to_near, start) = (far.region.remote(0), near.region.remote(0), Instant::now());
    let has_come = |end: &mut End, round: u64| {
        let mut word = [0; 8];
        end.poll()?;
        end.region.read(0, &mut word)?;
        anyhow::Ok(word == round.to_le_bytes())
    };
    // As perftest's bandwidth tests do, it asks for a completion only now and then.
    let write = |end: &End, round: u64, to| {
        end.qp
            .post_send(&[SendRequest::write_inline(&round.to_le_bytes(), to)
                .signaled(round.is_multiple_of(32))])
    };
    let echo = |is_over: &AtomicBool| {
        let mut round = 1;
        while !is_over.load(Relaxed) {
            if has_come(&mut far, round)? {
                write(&far, round, to_near)?;
                round += 1;
            }
        }
        Ok(())
    };
    let round_trip = |round| {
        write(&near, round, to_far)?;
        while !has_come(&mut near, round)? {
            ensure!(start.elapsed() < TIMEOUT, "round {round} did not come back");
        }
        Ok(())
    };
    Ok(together(network, echo, || bare::percentiles(round_trip))?.1)
}

/// The same with SENDs, for which both ends call `wait`.
fn ping_pong_by_waits(network: &Network) -> Result<[f64; 2]> {
    let [near, far] = End::pair(network, Mtu::Mtu1024, true)?;
    (0..DEPTH).try_for_each(|message| near.receive(message).and(far.receive(message)))?;
    let send = |end: &End, round: u64| {
        let bytes = round.to_le_bytes();
        (end.qp).post_send(&[SendRequest::send_inline(&bytes).signaled(round.is_multiple_of(32))])
    };
    let take = |end: &End, round: u64| {
        while end.cq.wait(TIMEOUT)?.into_result()?.kind() != WorkKind::Receive {}
        end.receive(round as usize)
    };
    let echo = |_: &AtomicBool| {
        (1..=bare::ROUND_TRIPS as u64).try_for_each(|round| {
            take(&far, round)?;
            Ok(send(&far, round)?)
        })
    };
    let round_trip = |round| {
        send(&near, round)?;
        take(&near, round)
    };
    Ok(together(network, echo, || bare::percentiles(round_trip))?.1)
}

pub fn latency(network: &Network, table: &mut Table) -> Result<()> {
    let [median, tail, bare_median, bare_tail] = table
        .repeat(|| Ok([ping_pong(network)?, bare::latency(network)?].concat()[..].try_into()?))?;
    table.add(
        "8-byte WRITE, median latency",
        "µs",
        &median,
        ("bare frames", &bare_median),
        Target::AtMost(1.3),
    );
    table.add(
        "8-byte WRITE, 99th percentile",
        "µs",
        &tail,
        ("bare frames", &bare_tail),
        Target::None,
    );
    let [ours, tcp] = table.repeat(|| {
        let theirs = || tcp::ucx_latency(network, tcp::Route::Veth, 10_000, "sleep");
        Ok([ping_pong_by_waits(network)?[0], theirs()?])
    })?;
    let (work, beside) = (
        "8-byte SEND with `wait`, median latency",
        ("UCX on TCP, asleep", &tcp[..]),
    );
    table.add(work, "µs", &ours, beside, Target::AtMost(0.5));
    Ok(())
}
