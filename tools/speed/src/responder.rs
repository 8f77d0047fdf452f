//! The real `softroce-responder`, with its verdicts and its usual output, at the far end.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use softroce_io::link::{Batch, Link};
use softroce_proto::wire::{Envelope, Frame, Headers, Opcode, Psn, Qpn, ROCE_PORT, Reth, Start};

use crate::bare;
use crate::network::{FAR, FAR_MAC, Network};
use crate::process::{Running, command, output, program};
use crate::table::{Table, Target};

const BATCH: u32 = 32;
const SPAN: Duration = Duration::from_secs(2);
/// Well within the responder's ring.
const WINDOW: u32 = 8192;

/// Makes WRITE Onlys at the cost of a copy, so that the sender is no slower than it must be.
pub struct Frames {
    pub payload: Vec<u8>,
    first: Vec<u8>,
    psn_offset: usize,
    /// The CRC is linear: each value of a byte of the PSN flips the same bits of every ICRC.
    flips: [[u32; 256]; 3],
}

impl Frames {
    fn new(len: usize) -> Frames {
        // Over IPv6, where frames need no rising ID to be joined.
        let ends = [1, 2].map(|end| IpAddr::from([0xfd18, 0, 0, 0, 0, 0, 0, end]));
        Frames::to(ends, 0x11, 0, len)
    }

    /// They write at this offset of the region.
    pub fn to([from, to]: [IpAddr; 2], qpn: u32, offset: usize, len: usize) -> Frames {
        let envelope = Envelope {
            destination_mac: FAR_MAC,
            ..Envelope::between(from, to)
        };
        let payload = Vec::from_iter((0..len).map(|_| fastrand::u8(..)));
        let frame = |psn| {
            let mut headers = Headers::new(Opcode::WRITE_ONLY, Qpn::new(qpn), Psn::new(psn));
            (headers.reth, headers.bth.ack_req) = (
                Some(Reth {
                    va: 0x10000 + offset as u64,
                    rkey: 0x1234,
                    len: len as u32,
                }),
                true,
            );
            envelope.frame(&headers.with_payload(&payload))
        };
        let icrc = |psn| {
            frame(psn)
                .last_chunk()
                .copied()
                .map_or(0, u32::from_le_bytes)
        };
        let flips = [16, 8, 0]
            .map(|shift| std::array::from_fn(|byte| icrc((byte as u32) << shift) ^ icrc(0)));
        Frames {
            first: frame(0),
            psn_offset: envelope.bth_offset() + 9,
            flips,
            payload,
        }
    }

    pub fn push(&self, psn: u32, batch: &mut Batch) {
        let [_, psn @ ..] = psn.to_be_bytes();
        let flips = (self.flips.iter().zip(psn))
            .fold(0, |all, (flips, byte)| all ^ flips[usize::from(byte)]);
        let frame = batch.push_blank(self.first.len());
        frame.copy_from_slice(&self.first);
        frame[self.psn_offset..][..3].copy_from_slice(&psn);
        (frame.iter_mut().rev().zip(flips.to_be_bytes())).for_each(|(byte, flips)| *byte ^= flips);
    }
}

#[derive(Clone, Copy)]
enum Pace {
    Window,
    /// So many packets a second, whatever is unanswered, and back to the PSN of each NAK.
    Blind(f64),
}

/// The packets a second that were executed, and that were offered.
fn stream(frames: &Frames, pace: Pace) -> Result<[f64; 2]> {
    let mut link = bare::open("near", frames.payload.len() < 1024)?;
    let (mut batch, mut next, mut offered, mut acked, mut executed) =
        (Batch::new(), 0_u32, 0_u32, 0_u32, 0_u32);
    let (start, mut heard) = (Instant::now(), Instant::now());
    while start.elapsed() < SPAN {
        let may_send = match pace {
            Pace::Window => next - acked < WINDOW,
            Pace::Blind(rate) => f64::from(offered) < rate * start.elapsed().as_secs_f64(),
        };
        if batch.is_empty() && may_send {
            (next..next + 4 * BATCH).for_each(|psn| frames.push(psn, &mut batch));
            (next, offered) = (next + 4 * BATCH, offered + 4 * BATCH);
        }
        let sent = bare::send(&mut link, &batch)?;
        batch.consume(sent);
        link.receive(256, &mut |received| {
            let frame = Frame::parse(received.frame, Start::Ethernet, ROCE_PORT);
            let answer = frame.roce().and_then(|roce| roce.packet().ok());
            if let Some((psn, aeth)) =
                answer.and_then(|answer| Some((answer.psn(), answer.headers.aeth?)))
            {
                // Every packet is a message, and the count has 24 bits.
                executed += Psn::new(aeth.msn).since(Psn::new(executed));
                acked += (psn + u32::from(aeth.syndrome.is_ack())).since(Psn::new(acked));
                heard = Instant::now();
                if !aeth.syndrome.is_ack() {
                    next = acked;
                    batch.clear();
                }
            }
        })?;
        // Its ACK timer.
        if heard.elapsed() > Duration::from_millis(67) {
            (next, heard) = (acked, Instant::now());
        }
    }
    Ok([executed, offered].map(|packets| f64::from(packets) / start.elapsed().as_secs_f64()))
}

/// Runs `work` while a responder does, and then lets that finish its files.
pub fn beside<T>(
    network: &Network,
    directory: &Path,
    options: &str,
    work: impl FnOnce(Pid) -> Result<T>,
) -> Result<T> {
    let mut command = network.far(&format!(
        "{} --iface far {options}",
        program("softroce-responder")?.display()
    ));
    let mut responder = Running(
        command
            .current_dir(directory)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?,
    );
    let mut banner =
        BufReader::new(responder.0.stderr.take().context("no standard error")?).lines();
    ensure!(
        banner.any(|line| line.is_ok_and(|line| line.starts_with("ready"))),
        "the responder did not start"
    );
    let process = Pid::from_child(&responder.0);
    let outcome = work(process)?;
    kill_process(process, Signal::TERM)?;
    ensure!(responder.0.wait()?.success(), "the responder failed");
    Ok(outcome)
}

fn take(network: &Network, frames: &Frames, pace: Pace, options: &str) -> Result<[f64; 2]> {
    let (directory, len) = (tempfile::tempdir()?, frames.payload.len());
    let numbers = format!(
        "--qp qpn=0x11,peer-qpn=0x22,psn=0,mtu=4096 --mr va=0x10000,len={len},rkey=0x1234,dump=region {options}"
    );
    let rates = beside(network, directory.path(), &numbers, |_| {
        stream(frames, pace)
    })?;
    ensure!(
        fs::read(directory.path().join("region"))? == frames.payload,
        "the region holds other data"
    );
    Ok(rates)
}

/// In Gb/s, of `softroce bench`, which checks the data.
fn goodput(network: &Network, options: &str) -> Result<f64> {
    let line = format!(
        "{} bench write_bw {FAR} --iface near -m 4096 -n 10000 --check --json",
        program("softroce")?.display()
    );
    let report = beside(network, Path::new("."), options, |_| {
        output(&mut command(&line))
    })?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    report["results"][0]["gigabits_per_second"]
        .as_f64()
        .context("bench gave no rate")
}

pub fn measure(network: &Network, table: &mut Table) -> Result<()> {
    output(&mut network.far("ip address replace fd18::2/64 dev far nodad"))?;
    let long = Frames::new(4096);
    let [ours, bare] = table.repeat(|| {
        Ok([
            take(network, &long, Pace::Window, "")?[0],
            bare::rate(network, 4096)?,
        ]
        .map(|rate| rate / 1e3))
    })?;
    table.add(
        "The responder, 4096-byte WRITEs",
        "kpps",
        &ours,
        ("bare frames", &bare),
        Target::AtLeast(0.8),
    );

    // Only with short packets, which the kernel joins, is a sender on this link faster than we are.
    let short = Frames::new(64);
    let [calm, going_back, offered, resynchronised] = table.repeat(|| {
        let [calm, _] = take(network, &short, Pace::Window, "")?;
        let [going_back, offered] = take(network, &short, Pace::Blind(2.0 * calm), "")?;
        let [resynchronised, _] = take(network, &short, Pace::Blind(2.0 * calm), "--resync")?;
        Ok([calm, going_back, offered, resynchronised].map(|rate| rate / 1e6))
    })?;
    let beside = ("with a window", &calm[..]);
    table.add(
        "Overload, 64-byte WRITEs: offered",
        "Mpps",
        &offered,
        beside,
        Target::None,
    );
    table.add(
        "Of those executed, with go-back-N",
        "Mpps",
        &going_back,
        beside,
        Target::AtLeast(0.8),
    );
    table.add(
        "Of those executed, with `--resync`",
        "Mpps",
        &resynchronised,
        beside,
        Target::AtLeast(0.8),
    );

    // After a loss the window is narrow, and so little is left for offload to join.
    for (work, option, target) in [
        (
            "64 KiB WRITE, 1% loss each way, `--no-offload`",
            "--no-offload",
            Target::AtLeast(0.5),
        ),
        ("The same by default", "", Target::None),
    ] {
        let [lossy, clean] = table.repeat(|| {
            Ok([
                goodput(network, &format!("{option} --fault drop,dir=both,rate=1%"))?,
                goodput(network, option)?,
            ])
        })?;
        table.add(work, "Gb/s", &lossy, ("no loss", &clean), target);
    }
    Ok(())
}
