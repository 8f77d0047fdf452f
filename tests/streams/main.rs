//! The cores' handshakes, the receiver for streams and the patterns, in simulator time.
//! `tests/responder/streams.rs` has them on a link.

mod frames;
mod handshakes;
mod patterns;
mod recorded;

use std::fs;
use std::time::Duration;

use serde_json::Value;
use softroce::sim::{End, Simulator};
use softroce_proto::endpoint::stack::own_mac;
use softroce_proto::wire::{Deth, Envelope, Headers, Opcode, Psn, Qpn, Reth, Transport};
use tempfile::TempDir;

const HOST: [u8; 4] = [198, 18, 0, 1];
const CORE: [u8; 4] = [198, 18, 0, 10];

fn words(options: &str) -> Vec<String> {
    options.split_whitespace().map(str::to_owned).collect()
}

fn envelope() -> Envelope {
    Envelope {
        destination_mac: own_mac(HOST.into()),
        ..Envelope::between(CORE.into(), HOST.into())
    }
}

/// A simulator's responder, with its files in a folder that `@` names in the options.
struct Bench {
    responder: Simulator,
    folder: TempDir,
    now: Duration,
}

/// What a run came to.
struct Ended {
    errors: Vec<&'static str>,
    log: String,
    summary: Value,
    folder: TempDir,
}

impl Bench {
    fn new(options: &str) -> Bench {
        let folder = TempDir::new().unwrap();
        let options = format!("--quiet --json @/events --pcap @/recording {options}");
        let options = options.replace('@', folder.path().to_str().unwrap());
        Bench {
            responder: softroce::cli::simulator(&words(&options), "ethernet").unwrap(),
            folder,
            now: Duration::ZERO,
        }
    }

    /// Returns the frames that are then due.
    fn receive(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.now += Duration::from_micros(1);
        self.responder.receive(self.now, frame);
        self.due()
    }

    fn due(&mut self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.responder.transmit(self.now)).collect()
    }

    fn finish(mut self) -> Ended {
        let errors = self.responder.finish(self.now);
        let log = self.responder.take_log();
        let events = fs::read_to_string(self.folder.path().join("events")).unwrap();
        Ended {
            errors: errors.unwrap_or_else(|why| panic!("{why}: {log}")),
            summary: serde_json::from_str(events.lines().last().unwrap()).unwrap(),
            log,
            folder: self.folder,
        }
    }

    fn run(options: &str, frames: impl IntoIterator<Item = Vec<u8>>) -> Ended {
        let mut bench = Bench::new(options);
        for frame in frames {
            bench.receive(&frame);
        }
        bench.finish()
    }
}

impl Ended {
    #[track_caller]
    fn has_errors(&self, expected: &[&str]) -> &Ended {
        assert_eq!(self.errors, expected, "{}", self.log);
        self
    }

    #[track_caller]
    fn says(&self, text: &str) -> &Ended {
        assert!(self.log.contains(text), "{}", self.log);
        self
    }

    fn file(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    /// What `--deliver @/frames` wrote.
    fn frames(&self) -> Vec<(Value, Vec<u8>)> {
        let (whole, mut frames) = (self.file("frames"), Vec::new());
        let mut rest = &whole[..];
        while let Some(end) = rest.iter().position(|byte| *byte == b'\n') {
            let fields: Value = serde_json::from_slice(&rest[..end]).unwrap();
            let data;
            (data, rest) = rest[end + 1..].split_at(fields["len"].as_u64().unwrap() as usize);
            frames.push((fields, data.to_vec()));
        }
        assert!(rest.is_empty());
        frames
    }
}

/// Makes the frames of one queue pair's requests.
#[derive(Clone, Copy)]
struct Sender {
    transport: Transport,
    qpn: u32,
    psn: u32,
    rkey: u32,
}

impl Sender {
    const MTU: usize = 1024;

    fn on(transport: Transport) -> Sender {
        Sender {
            transport,
            qpn: 0x11,
            psn: 0,
            rkey: 7,
        }
    }

    /// A WRITE to `va`, or without one a SEND.
    fn message(&mut self, va: Option<u64>, data: &[u8], immediate: Option<u32>) -> Vec<Vec<u8>> {
        let last = data.len().div_ceil(Self::MTU) - 1;
        let packet = |(index, payload): (usize, &[u8])| {
            let immediate = immediate.filter(|_| index == last);
            let place = match (index == 0, index == last) {
                (true, false) => 0,
                (false, false) => 1,
                (false, true) => 2,
                (true, true) => 4,
            };
            let opcode = Opcode(place + u8::from(immediate.is_some()) + va.map_or(0, |_| 6));
            let (qpn, psn) = (Qpn::new(self.qpn), Psn::new(self.psn));
            let mut headers = Headers::new(opcode.on(self.transport), qpn, psn);
            let (rkey, len) = (self.rkey, data.len() as u32);
            headers.reth = va.filter(|_| index == 0).map(|va| Reth { va, rkey, len });
            headers.deth = (self.transport == Transport::Ud).then_some(Deth {
                qkey: 0x1111_1111,
                source_qpn: Qpn::new(0x22),
            });
            (headers.immediate, headers.bth.ack_req) = (immediate, self.transport.is_reliable());
            self.psn = (self.psn + 1) & 0xff_ffff;
            envelope().frame(&headers.with_payload(payload))
        };
        data.chunks(Self::MTU).enumerate().map(packet).collect()
    }
}

/// These bytes of a 32-bit little-endian counter.
fn counter(offset: usize, len: usize) -> Vec<u8> {
    let words = offset as u32 / 4..(offset + len) as u32 / 4;
    words.flat_map(u32::to_le_bytes).collect()
}
