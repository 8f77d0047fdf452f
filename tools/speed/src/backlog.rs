//! The responder's cost for each received frame. Its ring is filled while it is stopped, so the
//! sender is not what is measured.

use std::collections::HashMap;
use std::fs;
use std::hint::black_box;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use softroce_io::link::{Batch, Link, PacketLink, PacketOptions};
use softroce_proto::wire::{Frame, Psn, Qpn, ROCE_PORT, Start, register};

use crate::bare;
use crate::network::{FAR, NEAR, Network};
use crate::responder::{Frames, beside};
use crate::table::{Table, Target};

/// They fit the default ring.
const BACKLOG: u32 = 28_672;
/// So many frames of one QP come in a row.
const BURST: u32 = 16;
/// One more comes first, and is not measured.
const FILLS: usize = 4;
const FIRST_QPN: u32 = 0x10;
/// Between the addresses to which the QPs write.
const STRIDE: usize = 1 << 20;
const PAUSE: Duration = Duration::from_millis(10);
/// Longer than a ring takes to drain. Looking for ACKs meanwhile would take a core from one of two threads.
const ACK_PAUSE: Duration = Duration::from_millis(40);

/// A sender with one or more QPs, and the PSN that each has reached.
struct Sender {
    link: PacketLink,
    qps: Vec<Frames>,
    next: u32,
}

impl Sender {
    fn new(len: usize, qps: u32) -> Result<Sender> {
        let frames = |qp| Frames::to([NEAR, FAR], FIRST_QPN + qp, qp as usize * STRIDE, len);
        Ok(Sender {
            link: bare::open("near", false)?,
            qps: (0..qps).map(frames).collect(),
            next: 0,
        })
    }

    fn fill(&mut self) -> Result<()> {
        let mut batch = Batch::new();
        for _ in 0..BACKLOG / BURST / self.qps.len() as u32 {
            for frames in &self.qps {
                (self.next..self.next + BURST).for_each(|psn| frames.push(psn, &mut batch));
            }
            self.next += BURST;
            while !batch.is_empty() {
                let sent = bare::send(&mut self.link, &batch)?;
                batch.consume(sent);
            }
        }
        Ok(())
    }

    /// Those of the last fill, until every frame has one. It sleeps meanwhile.
    fn await_acks(&mut self, start: SystemTime) -> Result<Vec<Ack>> {
        let each = BACKLOG / self.qps.len() as u32;
        let (before, mut acks) = (Psn::new(self.next - each) - 1, Vec::<Ack>::new());
        while acks.iter().filter(|ack| ack.frames == each).count() < self.qps.len() {
            ensure!(
                start.elapsed()? < Duration::from_secs(10),
                "an ACK is missing"
            );
            sleep(ACK_PAUSE);
            self.link.receive(usize::MAX, &mut |received| {
                let frame = Frame::parse(received.frame, Start::Ethernet, ROCE_PORT);
                let answer = frame.roce().and_then(|roce| roce.packet().ok());
                let ack =
                    answer.filter(|it| it.headers.aeth.is_some_and(|it| it.syndrome.is_ack()));
                acks.extend(ack.map(|ack| Ack {
                    time: received.time.duration_since(start).unwrap_or_default(),
                    qpn: ack.headers.bth.dest_qpn,
                    frames: ack.psn().since(before),
                }));
            })?;
        }
        Ok(acks)
    }
}

#[derive(Clone, Copy, Debug)]
struct Ack {
    /// Since the responder was continued, by the kernel's time stamp.
    time: Duration,
    qpn: Qpn,
    /// How many of that QP's frames it covers.
    frames: u32,
}

/// How long the first and the last QP took to finish, each with the frames of all that were then
/// acknowledged. Only until the first is every thread at work.
fn finishes(acks: &[Ack]) -> Option<[(Duration, u32); 2]> {
    let each = acks.iter().map(|ack| ack.frames).max()?;
    let ends = (acks.iter().filter(|ack| ack.frames == each)).map(|ack| ack.time);
    Some([ends.clone().min()?, ends.max()?].map(|end| {
        let until = acks.iter().filter(|ack| ack.time <= end);
        let latest = HashMap::<_, _>::from_iter(until.map(|ack| (ack.qpn, ack.frames)));
        (end, latest.values().sum())
    }))
}

/// Of all threads of a process.
fn cpu_time(process: Pid) -> Result<Duration> {
    let of_thread = |thread: std::io::Result<fs::DirEntry>| {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        let nanoseconds = figures.split(' ').next().unwrap_or_default().parse()?;
        Ok(Duration::from_nanos(nanoseconds))
    };
    fs::read_dir(format!("/proc/{process}/task"))?
        .map(of_thread)
        .sum()
}

/// Gives each thread of the data path a core, and the others the last one. The scheduler would
/// often put a single one beside the reporter, and so flatter two. Each `turn` begins with the next
/// core, since one may be slower than another for minutes.
fn pin(process: Pid, turn: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)));
    let first = turn % cores.len();
    cores.rotate_left(first);
    let mut free = cores.iter();
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let (thread, mut set) = (thread?, CpuSet::new());
        let is_data_path = fs::read_to_string(thread.path().join("comm"))? == "softroce\n";
        let own = is_data_path.then(|| free.next()).flatten();
        set.set(*own.or(cores.last()).context("there is no core")?);
        sched_setaffinity(
            Pid::from_raw(thread.file_name().to_string_lossy().parse()?),
            &set,
        )?;
    }
    Ok(())
}

/// Its CPU time once its reports are written.
fn await_rest(process: Pid) -> Result<Duration> {
    let mut used = cpu_time(process)?;
    loop {
        sleep(PAUSE);
        let before = std::mem::replace(&mut used, cpu_time(process)?);
        if used - before < PAUSE / 10 {
            return Ok(used);
        }
    }
}

/// In nanoseconds, of spans with their frames.
fn per_frame(fills: impl Iterator<Item = (Duration, u32)>) -> f64 {
    let (spans, frames): (Vec<_>, Vec<_>) = fills.unzip();
    spans.iter().sum::<Duration>().as_secs_f64() * 1e9 / f64::from(frames.iter().sum::<u32>())
}

/// For each frame, in nanoseconds: the time until the first QP has finished, that until the last
/// has, and the CPU time of all threads.
fn drain(network: &Network, len: usize, qps: u32, threads: u32) -> Result<[f64; 3]> {
    let (directory, mut sender) = (tempfile::tempdir()?, Sender::new(len, qps)?);
    let region = qps as usize * STRIDE;
    let mut options =
        format!("--threads {threads} --mr va=0x10000,len={region},rkey=0x1234,dump=region");
    for qpn in (FIRST_QPN..FIRST_QPN + qps).map(Qpn::new) {
        options += &format!(" --qp qpn={qpn},peer-qpn={qpn},psn=0,mtu=4096");
    }
    let spans = beside(network, directory.path(), &options, |process| {
        // Its threads start after its banner.
        await_rest(process)?;
        let mut once = || -> Result<[(Duration, u32); 3]> {
            kill_process(process, Signal::STOP)?;
            waitpid(Some(process), WaitOptions::UNTRACED)?;
            sender.fill()?;
            let (used, start) = (cpu_time(process)?, SystemTime::now());
            kill_process(process, Signal::CONT)?;
            let [first, last] = finishes(&sender.await_acks(start)?).context("there is no QP")?;
            Ok([first, last, (await_rest(process)? - used, BACKLOG)])
        };
        once()?;
        (0..FILLS)
            .map(|turn| pin(process, turn).and_then(|()| once()))
            .collect::<Result<Vec<_>>>()
    })?;
    let region = fs::read(directory.path().join("region"))?;
    let is_stored = |(part, frames): (&[u8], &Frames)| part.starts_with(&frames.payload);
    ensure!(
        region.chunks(STRIDE).zip(&sender.qps).all(is_stored),
        "the region holds other data"
    );
    Ok([0, 1, 2].map(|figure| per_frame(spans.iter().map(|it| it[figure]))))
}

/// The same ring, with only a CRC and a copy for each frame.
fn drain_bare(network: &Network, len: usize) -> Result<f64> {
    let mut far = network.at_far(|| Ok(PacketLink::open("far", PacketOptions::default())?))?;
    let (mut sender, mut region) = (Sender::new(len, 1)?, vec![0; len]);
    let mut once = || -> Result<Duration> {
        sender.fill()?;
        let start = Instant::now();
        let count = far.receive(usize::MAX, &mut |received| {
            let (_ethernet, datagram) = received.frame.split_at(14);
            black_box(register::feed(0, datagram));
            if let Some(start) = received.frame.len().checked_sub(len) {
                black_box(&mut region).copy_from_slice(&received.frame[start..]);
            }
        })?;
        ensure!(count >= BACKLOG as usize, "the ring has lost frames");
        Ok(start.elapsed())
    };
    once()?;
    let spans = (0..FILLS).map(|_| once()).collect::<Result<Vec<_>>>()?;
    Ok(per_frame(spans.into_iter().map(|span| (span, BACKLOG))))
}

pub fn measure(network: &Network, table: &mut Table) -> Result<()> {
    for len in [64, 1024, 4096] {
        let [ours, cpu, bare] = table.repeat(|| {
            let [_, ours, cpu] = drain(network, len, 1, 1)?;
            Ok([ours, cpu, drain_bare(network, len)?])
        })?;
        let (work, beside) = (
            format!("The responder from a full ring, {len}-byte WRITEs"),
            ("CRC and copy", &bare[..]),
        );
        table.add(&work, "ns a frame", &ours, beside, Target::None);
        table.add(
            "Its CPU time, with the reporting thread",
            "ns a frame",
            &cpu,
            beside,
            Target::None,
        );
    }
    for (len, target) in [(1024, Target::None), (4096, Target::AtLeast(1.7))] {
        let [two, one, two_to_the_end, one_to_the_end] = table.repeat(|| {
            let (two, one) = (drain(network, len, 4, 2)?, drain(network, len, 4, 1)?);
            Ok([two[0], one[0], two[1], one[1]].map(|span| 1e3 / span))
        })?;
        let work = format!("Two threads, each with its own QPs, {len}-byte WRITEs");
        table.add(&work, "Mpps", &two, ("one thread", &one), target);
        let (work, beside) = (
            "The same until the slower has finished",
            ("one thread", &*one_to_the_end),
        );
        table.add(work, "Mpps", &two_to_the_end, beside, Target::None);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_finish_counts_only_what_the_slower_qp_has_had_acknowledged() {
        let acks = [(1, 2, 40), (2, 3, 30), (3, 2, 100), (4, 3, 70), (5, 3, 100)];
        let acks = acks.map(|(seconds, qpn, frames)| Ack {
            time: Duration::from_secs(seconds),
            qpn: Qpn::new(qpn),
            frames,
        });
        let finishes = finishes(&acks).unwrap();
        assert_eq!(
            finishes.map(|(time, frames)| (time.as_secs(), frames)),
            [(3, 130), (5, 200)]
        );
    }
}
