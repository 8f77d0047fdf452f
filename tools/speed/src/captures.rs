//! The traffic that `check` is timed on.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use softroce_analysis::capture::{PcapWriter, Record};
use softroce_proto::wire::{
    Aeth, Credits, Envelope, Headers, Opcode, Position, Psn, Qpn, Reth, Run, Start, Syndrome,
};

const CLIENT: [u8; 4] = [198, 18, 0, 2];
const SERVER: [u8; 4] = [198, 18, 0, 1];
const MTU: usize = 1024;
/// The packets of each WRITE in [`joined_writes`].
pub const JOINED_PACKETS: u32 = 63;

pub fn write_pcap(out: impl Write, frames: impl Iterator<Item = Vec<u8>>) -> io::Result<()> {
    let mut writer = PcapWriter::new(BufWriter::new(out))?;
    for (index, frame) in (0..).zip(frames) {
        writer.write(&Record {
            time: Some(Duration::from_micros(index)),
            ..Record::new(Start::Ethernet, &frame)
        })?;
    }
    writer.finish().map(drop)
}

/// Packet `step` of a WRITE that has `packets` of this length, from the BTH to the pad.
fn write(qp: u32, psn: u32, (step, packets): (u32, u32), payload: &[u8]) -> Vec<u8> {
    let position = Position::new(step == 0, step + 1 == packets);
    let opcode = match position {
        Position::First => Opcode::WRITE_FIRST,
        Position::Middle => Opcode::WRITE_MIDDLE,
        Position::Last => Opcode::WRITE_LAST,
        Position::Only => Opcode::WRITE_ONLY,
    };
    let mut headers = Headers::new(opcode, Qpn::new(0x100 + qp), Psn::new(psn));
    headers.bth.ack_req = position.ends();
    headers.reth = Some(Reth {
        va: 0x7f00_0000_0000,
        rkey: 0x1234,
        len: packets * payload.len() as u32,
    });
    headers.with_payload(payload)
}

fn to_server() -> Envelope {
    Envelope::between(CLIENT.into(), SERVER.into())
}

fn ack(qp: u32, psn: u32, msn: u32) -> Vec<u8> {
    let mut headers = Headers::new(Opcode::ACKNOWLEDGE, Qpn::new(0x80_0000 + qp), Psn::new(psn));
    let syndrome = Syndrome::Ack(Credits::NOT_GIVEN);
    headers.aeth = Some(Aeth { syndrome, msn });
    Envelope::between(SERVER.into(), CLIENT.into()).frame(&headers.with_payload(&[]))
}

/// WRITEs of three packets and their ACKs, on 16 QPs. Random payloads matter to text and to
/// compression, and take time to make.
pub fn writes(packets: u32, is_random: bool) -> impl Iterator<Item = Vec<u8>> {
    const QPS: u32 = 16;
    let mut rng = fastrand::Rng::with_seed(1);
    (0..packets).map(move |index| {
        let (exchange, step) = (index / 4, index % 4);
        let (qp, message) = (exchange % QPS, exchange / QPS);
        let psn = (qp << 20) + 3 * message + step.min(2);
        let mut payload = [index as u8; MTU];
        rng.fill(&mut payload[..if is_random { MTU / 2 } else { 0 }]);
        match step {
            3 => ack(qp, psn, message + 1),
            _ => to_server().frame(&write(qp, psn, (step, 3), &payload)),
        }
    })
}

/// Long WRITEs whose middle packets segmentation offload has joined, each with its ACK.
pub fn joined_writes(messages: u32) -> impl Iterator<Item = Vec<u8>> {
    (0..messages).flat_map(|message| {
        let (first, last) = (message * JOINED_PACKETS, JOINED_PACKETS - 1);
        let frame = |step: u32| {
            let mut envelope = to_server();
            envelope.ip_id = step as u16;
            envelope.frame(&write(
                0,
                first + step,
                (step, JOINED_PACKETS),
                &[step as u8; MTU],
            ))
        };
        let mut joined = frame(1);
        let run = Run::beginning_with(&joined)
            .expect("its headers are plain")
            .headers;
        (2..last).for_each(|step| joined.extend(&frame(step)[run.headers_len()..]));
        run.write_joined_headers(&frame(1), joined.len(), &mut joined[..run.headers_len()]);
        [
            frame(0),
            joined,
            frame(last),
            ack(0, first + last, message + 1),
        ]
    })
}

/// Two WRITEs with their ACKs on each QP. All begin at PSN 0, so only their order pairs them.
pub fn short_connections(qps: u32) -> impl Iterator<Item = Vec<u8>> {
    (0..2 * qps).flat_map(move |index| {
        let (qp, psn) = (index % qps, index / qps);
        [
            to_server().frame(&write(qp, psn, (0, 1), &[0; 64])),
            ack(qp, psn, psn + 1),
        ]
    })
}

/// WRITEs whose ICRCs no mistake explains.
pub fn random_icrcs(packets: u32, qps: u32) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..packets).map(move |index| {
        let mut frame = to_server().frame(&write(index % qps, index / qps, (0, 1), &[0; 64]));
        rng.fill(frame.last_chunk_mut::<4>().expect("it has an ICRC"));
        frame
    })
}
