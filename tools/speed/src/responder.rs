//! 4096-byte WRITEs over a veth pair, taken by the real responder and by a bare receiver.

use std::io::{BufRead, BufReader, ErrorKind};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use softroce::unstable::link::{Batch, Link, PacketLink, PacketOptions};
use softroce::unstable::wire::{
    Envelope, Frame, Headers, Mac, Opcode, Psn, Qpn, ROCE_PORT, Reth, Start,
};

use crate::comparison::compare;

const PACKETS: u32 = 1 << 19;
const PAYLOAD: usize = 4096;
const BATCH: u32 = 64;
/// How far the sender may be ahead of the ACKs: well within the responder's ring.
const WINDOW: u32 = 8192;
const PATIENCE: Duration = Duration::from_secs(60);
/// Names the namespace that we were started in, which is never the one to send in.
const OUTER_NAMESPACE: &str = "SOFTROCE_SPEED_OUTER_NAMESPACE";
const OWN_NAMESPACE: &str = "/proc/self/ns/net";

pub fn is_isolated() -> bool {
    env::var_os(OUTER_NAMESPACE)
        .zip(fs::read_link(OWN_NAMESPACE).ok())
        .is_some_and(|(outer, own)| own != outer)
}

/// Runs this program again in a network namespace of its own.
pub fn run_isolated() -> Result<()> {
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--net"])
        .arg(crate::program("softroce-speed")?)
        .args(env::args_os().skip(1));
    ensure!(
        command
            .env(OUTER_NAMESPACE, fs::read_link(OWN_NAMESPACE)?)
            .status()?
            .success(),
        "the benchmark failed"
    );
    Ok(())
}

pub fn measure(rounds: u32) -> Result<()> {
    for command in [
        "link add near mtu 4200 address 02:00:00:00:00:01 type veth peer name far mtu 4200",
        "link set near addrgenmode none up",
        "link set far addrgenmode none up",
    ] {
        ensure!(
            Command::new("ip")
                .args(command.split(' '))
                .status()?
                .success(),
            "ip {command} failed"
        );
    }
    let frames = Frames::new();
    compare(
        "4096-byte WRITEs over veth",
        rounds,
        ("softroce-responder", &mut || through_responder(&frames)),
        ("bare frames", &mut || bare(&frames)),
    )
}

/// Makes frames at the cost of a copy, so that the sender is no slower than it must be.
struct Frames {
    first: Vec<u8>,
    psn_offset: usize,
    /// The CRC is linear: each bit of the PSN flips the same bits of the ICRC in every frame.
    flips: Vec<u32>,
}

fn payload() -> Vec<u8> {
    (0..PAYLOAD).map(|index| (index % 251) as u8).collect()
}

impl Frames {
    fn new() -> Frames {
        let between = Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into());
        let envelope = Envelope {
            destination_mac: Mac([2, 0, 0, 0, 0, 1]),
            ..between
        };
        let frame = |psn| {
            let reth = Some(Reth {
                va: 0x10000,
                rkey: 0x1234,
                len: PAYLOAD as u32,
            });
            let mut headers = Headers {
                reth,
                ..Headers::new(Opcode::WRITE_ONLY, Qpn::new(0x11), Psn::new(psn))
            };
            headers.bth.ack_req = true;
            envelope.frame(&headers.with_payload(&payload()))
        };
        let icrc = |psn| {
            frame(psn)
                .last_chunk()
                .copied()
                .map_or(0, u32::from_le_bytes)
        };
        Frames {
            first: frame(0),
            psn_offset: envelope.bth_offset() + 9,
            flips: (0..24).map(|bit| icrc(1 << bit) ^ icrc(0)).collect(),
        }
    }

    fn push(&self, psn: u32, batch: &mut Batch) {
        let flips = self
            .flips
            .iter()
            .enumerate()
            .filter(|(bit, _)| psn >> bit & 1 == 1)
            .fold(0, |all, (_, flips)| all ^ flips);
        batch.push_with(|bytes| {
            let start = bytes.len();
            bytes.extend_from_slice(&self.first);
            bytes[start + self.psn_offset..][..3].copy_from_slice(&psn.to_be_bytes()[1..]);
            bytes
                .iter_mut()
                .rev()
                .zip(flips.to_be_bytes())
                .for_each(|(byte, flips)| *byte ^= flips);
        });
    }
}

/// Sends every frame, and returns when it began. With `awaits_acks`, it returns only once the
/// last is acknowledged.
fn stream(frames: &Frames, awaits_acks: bool) -> Result<Instant> {
    let mut link = PacketLink::open("far", PacketOptions::default())?;
    let (mut batch, mut built, mut acked, mut naks) = (Batch::new(), 0, 0, 0);
    let start = Instant::now();
    while built < PACKETS || !batch.is_empty() || (awaits_acks && acked < PACKETS) {
        ensure!(
            start.elapsed() < PATIENCE && naks == 0,
            "stuck at PSN {acked}, with {naks} NAKs"
        );
        if batch.is_empty() && built < PACKETS && (!awaits_acks || built - acked < WINDOW) {
            (built..built + BATCH).for_each(|psn| frames.push(psn, &mut batch));
            built += BATCH;
        }
        match link.send(&batch) {
            Ok(sent) => batch.consume(sent),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NetworkDown) =>
            {
                while link.poll_event()?.is_some() {}
            }
            Err(error) => bail!(error),
        }
        link.receive(2 * BATCH as usize, &mut |received| {
            let answer = Frame::parse(received.frame, Start::Ethernet, ROCE_PORT)
                .roce()
                .and_then(|roce| roce.packet().ok());
            match answer.and_then(|answer| Some((answer.psn(), answer.headers.aeth?))) {
                Some((psn, aeth)) if aeth.syndrome.is_ack() => acked = psn.value() + 1,
                Some(_) => naks += 1,
                None => {}
            }
        })?;
    }
    Ok(start)
}

/// A receiver that spins on the same kind of ring, and does nothing with a frame.
fn bare(frames: &Frames) -> Result<f64> {
    let mut link = PacketLink::open("near", PacketOptions::default())?;
    thread::scope(|scope| {
        let sender = scope.spawn(|| stream(frames, false));
        let (mut taken, mut last) = (0, Instant::now());
        loop {
            let was_finished = sender.is_finished();
            match link.receive(BATCH as usize, &mut |_| {})? {
                0 if was_finished => break,
                0 => {}
                count => (taken, last) = (taken + count, Instant::now()),
            }
        }
        let start = sender.join().ok().context("the sender panicked")??;
        Ok(taken as f64 / (last - start).as_secs_f64())
    })
}

/// With its usual output, every ICRC checked, and an ACK asked for by every packet.
fn through_responder(frames: &Frames) -> Result<f64> {
    let directory = tempfile::tempdir()?;
    let options = format!(
        "--iface near --qp qpn=0x11,peer-qpn=0x22,psn=0,mtu=4096 --mr va=0x10000,len=4K,rkey=0x1234,dump=region --count {PACKETS} --duration 70"
    );
    let mut command = Command::new(crate::program("softroce-responder")?);
    let mut responder = command
        .args(options.split(' '))
        .current_dir(&directory)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut banner = BufReader::new(responder.stderr.take().context("no standard error")?).lines();
    ensure!(
        banner.any(|line| line.is_ok_and(|line| line.starts_with("ready"))),
        "the responder did not start"
    );
    let rate = stream(frames, true).map(|start| f64::from(PACKETS) / start.elapsed().as_secs_f64());
    ensure!(
        responder.wait()?.success(),
        "the responder did not take every packet: {rate:?}"
    );
    ensure!(
        fs::read(directory.path().join("region"))? == payload(),
        "the region holds other data"
    );
    rate
}
