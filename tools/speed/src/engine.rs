//! The receiving side with no link: parsing, the ICRC, every rule, the copy, and the ACKs' frames.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use softroce::verbs::{Access, Mtu, Transport};
use softroce_io::link::Batch;
use softroce_proto::endpoint::framer::{Framer, unwrap};
use softroce_proto::prefetch::{Upcoming, prefetch_frame};
use softroce_proto::rules::framing::Arrival;
use softroce_proto::transport::Outcome;
use softroce_proto::transport::memory::{Dense, Memory};
use softroce_proto::transport::{
    Address, DomainId, Engine, QpAttributes, QpConfig, ReceiveSource, Region,
};
use softroce_proto::wire::{
    Envelope, Frame, Headers, Opcode, Psn, Qpn, ROCE_PORT, Reth, Start, register,
};

use crate::network::{FAR, NEAR};
use crate::table::{Table, Target};

const SPAN: Duration = Duration::from_millis(400);
const KEY: u32 = 0x1234;
const BATCH: usize = 64;
const MANY: u32 = 10_000;

fn qpn(index: u32) -> Qpn {
    Qpn::new(0x100 + index)
}

fn open_qps(engine: &mut Engine, count: u32) -> Result<()> {
    let config = QpConfig {
        transport: Transport::Rc,
        domain: DomainId(0),
        send_cq: None,
        receive_cq: None,
        send_depth: 128,
        receives: ReceiveSource::Own { depth: 128 },
    };
    let attributes = QpAttributes {
        access: Access::REMOTE_WRITE,
        address: Address::new(NEAR, FAR),
        mtu: Mtu::Mtu4096,
        peer_qpn: qpn(0),
        ..QpAttributes::default()
    };
    Ok((0..count).try_for_each(|index| engine.open_qp(qpn(index), config, attributes))?)
}

/// One pass of WRITE Onlys, which all ask for an ACK, and go round the queue pairs.
struct Work {
    frames: Batch,
    /// What the region holds after it.
    data: Vec<u8>,
    qps: u32,
    len: usize,
}

impl Work {
    fn new(packets: u32, qps: u32, len: usize) -> Work {
        let (data, mut frames) = (
            Vec::from_iter((0..BATCH * len).map(|_| fastrand::u8(..))),
            Batch::new(),
        );
        for index in 0..packets {
            let offset = index as usize % BATCH * len;
            let mut headers =
                Headers::new(Opcode::WRITE_ONLY, qpn(index % qps), Psn::new(index / qps));
            (headers.reth, headers.bth.ack_req) = (
                Some(Reth {
                    va: offset as u64,
                    rkey: KEY,
                    len: len as u32,
                }),
                true,
            );
            frames.push(
                &Envelope::between(FAR, NEAR).frame(&headers.with_payload(&data[offset..][..len])),
            );
        }
        Work {
            frames,
            data,
            qps,
            len,
        }
    }

    /// Millions of packets a second. `pass` gives the time that it took.
    fn rate(&self, mut pass: impl FnMut() -> Result<Duration>) -> Result<f64> {
        let (mut packets, mut spent) = (0, Duration::ZERO);
        while spent < SPAN {
            (packets, spent) = (packets + self.frames.len(), spent + pass()?);
        }
        Ok(packets as f64 / spent.as_secs_f64() / 1e6)
    }

    fn through_engine(&self) -> Result<f64> {
        let (mut engine, mut framer) = (Engine::default(), Framer::new(ROCE_PORT));
        let memory = Arc::new(Dense::from(vec![0; self.data.len()]));
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        engine.register(
            KEY,
            Region {
                domain: DomainId(0),
                start: 0,
                len: self.data.len() as u64,
                access,
                memory: memory.clone(),
                invalidatable: false,
            },
        )?;
        open_qps(&mut engine, self.qps)?;
        let rate = self.rate(|| {
            (0..self.qps).try_for_each(|index| engine.resynchronise(qpn(index), Psn::new(0)))?;
            let start = Instant::now();
            let mut frames = self.frames.iter().enumerate().peekable();
            while let Some((index, bytes)) = frames.next() {
                // In two parts, as on the packet ring.
                let upcoming =
                    (frames.peek()).and_then(|(_, next)| prefetch_frame(next.as_ptr(), next.len()));
                let frame = Frame::parse(bytes, Start::Ethernet, ROCE_PORT);
                let arrival = Arrival {
                    own_mac: None,
                    wire_len: bytes.len(),
                };
                let (path, packet) = unwrap(&frame, frame.roce().context("no RoCE")?, &arrival)
                    .ok()
                    .context("a bad frame")?;
                upcoming.into_iter().for_each(Upcoming::fetch);
                ensure!(
                    engine.handle_packet(Duration::ZERO, &path, packet).outcome
                        == Outcome::Executed,
                    "a packet was refused"
                );
                if index % BATCH == BATCH - 1 {
                    engine.poll_transmit(Duration::ZERO, &mut framer);
                    framer.frames.clear();
                }
            }
            Ok(start.elapsed())
        })?;
        let mut held = vec![0; self.data.len()];
        memory.read(0, &mut held);
        ensure!(held == self.data, "the region holds other data");
        Ok(rate)
    }

    fn crc_and_copy(&self) -> Result<f64> {
        let mut memory = vec![0; self.data.len()];
        self.rate(|| {
            let start = Instant::now();
            for (index, frame) in self.frames.iter().enumerate() {
                let payload = &frame[frame.len() - 4 - self.len..][..self.len];
                black_box(register::feed(0, payload));
                black_box(&mut memory)[index % BATCH * self.len..][..self.len]
                    .copy_from_slice(payload);
            }
            Ok(start.elapsed())
        })
    }
}

pub fn measure(table: &mut Table) -> Result<()> {
    // As many frames as a device's ring holds, so that they come from memory, as they do there.
    for (work, packets) in [
        ("The engine, 4096-byte WRITEs", 7680),
        ("The same from the cache", 64),
    ] {
        let long = Work::new(packets, 1, 4096);
        let [ours, theirs] = table.repeat(|| Ok([long.through_engine()?, long.crc_and_copy()?]))?;
        table.add(
            work,
            "Mpps",
            &ours,
            ("CRC and copy", &theirs),
            Target::AtLeast(0.8),
        );
    }
    let [many, one] = [MANY, 1].map(|qps| Work::new(16 * MANY, qps, 64));
    let [many, one] = table.repeat(|| Ok([many.through_engine()?, one.through_engine()?]))?;
    table.add(
        "The engine, 64-byte WRITEs, 10,000 QPs",
        "Mpps",
        &many,
        ("1 QP", &one),
        Target::AtLeast(0.5),
    );
    let (mut engine, mut outcome) = (Engine::default(), Ok(()));
    let held = allocation_counter::measure(|| outcome = open_qps(&mut engine, MANY)).bytes_current;
    table.add_size(
        "An idle QP (target: under 4,096)",
        held as u64 / u64::from(MANY),
    );
    outcome
}
