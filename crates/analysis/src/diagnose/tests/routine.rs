//! The short way for routine packets leaves the analyser just as the full way does.

use std::time::Duration;

use fastrand::Rng;

use super::{Analyser, Observation, Options};
use crate::wire::{
    Aeth, Deth, Envelope, Frame, Headers, Mac, Opcode, Position, Psn, Qpn, ROCE_PORT, Reth, Roce,
    Start, Syndrome, Transport,
};

const MTU: usize = 256;

/// Each with its payload's length.
fn exchange(qp: u32, psn: &mut u32, rng: &mut Rng) -> Vec<(Headers, usize)> {
    let transport = [Transport::Rc, Transport::Rc, Transport::Uc, Transport::Ud][qp as usize];
    let (first, len) = (*psn, [0, 8, 255, MTU, 300, 3 * MTU][rng.usize(..6)]);
    let len = if transport == Transport::Ud {
        len.min(MTU)
    } else {
        len
    };
    let packet = |opcode: Opcode, step: usize| {
        let opcode = opcode.on(transport);
        let qpn = Qpn::new(
            qp + if opcode.operation().is_response() {
                0x200
            } else {
                0x100
            },
        );
        let mut headers = Headers::new(opcode, qpn, Psn::new(first + step as u32));
        (headers.bth.ack_req, headers.bth.mig_req) = (opcode.position().ends(), qp != 1);
        headers.reth = Some(Reth {
            va: 0x1000,
            rkey: 7,
            len: len as u32,
        });
        headers.aeth = Some(Aeth {
            syndrome: Syndrome::from_byte(0x1f),
            msn: first,
        });
        headers.deth = Some(Deth::default());
        headers
    };
    let count = len.div_ceil(MTU).max(1);
    *psn += count as u32;
    // First, Middle, Last and Only of a SEND, a WRITE and a READ response.
    let kind = rng.usize(..[3, 3, 2, 1][qp as usize]);
    let opcodes = [[0, 1, 2, 4], [6, 7, 8, 10], [13, 14, 15, 16]][kind];
    let mut all = Vec::from_iter((0..count).map(|step| {
        let opcode = opcodes[Position::new(step == 0, step + 1 == count) as usize];
        (packet(Opcode(opcode), step), MTU.min(len - step * MTU))
    }));
    match kind {
        2 => all.insert(0, (packet(Opcode::READ_REQUEST, 0), 0)),
        _ if transport.is_reliable() => all.push((packet(Opcode::ACKNOWLEDGE, count - 1), 0)),
        _ => {}
    }
    all
}

/// Mostly healthy, with a fault now and then.
fn traffic(rng: &mut Rng) -> Vec<Vec<u8>> {
    let hosts = match rng.bool() {
        true => [[198, 18, 0, 2].into(), [198, 18, 0, 1].into()],
        false => [[0xfd; 16].into(), [0xfc; 16].into()],
    };
    let (mut psns, rarity) = ([0, 1, 2, 3].map(|qp| qp << 20), rng.u32(40..800));
    let mut frames: Vec<Vec<u8>> = Vec::new();
    while frames.len() < 500 {
        let qp = rng.usize(..4);
        for (mut headers, mut len) in exchange(qp as u32, &mut psns[qp], rng) {
            let from = usize::from(headers.bth.opcode.operation().is_response());
            let mut envelope = Envelope::between(hosts[from], hosts[1 - from]);
            envelope.ip_id = frames.len() as u16;
            let (fault, bth) = (rng.u32(..rarity), &mut headers.bth);
            match fault {
                0 => continue,
                1 => bth.opcode = Opcode(rng.u8(..) & 0x3f),
                2 => bth.psn = Psn::new(bth.psn.value().wrapping_add_signed(rng.i32(-4..4))),
                3 => (bth.pkey, bth.version) = ([0xffff, 0x7fff, 1][rng.usize(..3)], rng.u8(..2)),
                4 => len += rng.usize(..9),
                5 => headers
                    .aeth
                    .iter_mut()
                    .for_each(|it| it.syndrome = Syndrome::from_byte(rng.u8(..0x64))),
                6 => headers.reth.iter_mut().for_each(|it| it.va += 0x1000),
                7 => frames.extend_from_within(frames.len().saturating_sub(rng.usize(..9))..),
                _ => {}
            }
            let mut frame = envelope.frame(&headers.with_payload(&vec![rng.u8(..2); len]));
            match fault {
                8 => frame[..6].copy_from_slice(&Mac::ZERO.0),
                9 => frame[rng.usize(..58)] ^= 1,
                _ => {}
            }
            frames.push(frame);
        }
    }
    frames
}

#[test]
fn both_ways_end_in_the_same_state() {
    let (mut rng, mut runs_with_routine) = (softroce_testing::seeded(), 0);
    for _ in 0..60 {
        let mut options = Options::default();
        if rng.bool() {
            options.declared.regions = vec!["va=0x1000,len=1K,rkey=7".parse().unwrap()];
        }
        let [mut short, mut full] = [0, 1].map(|_| Analyser::new(options.clone()));
        for (number, bytes) in (1..).zip(&traffic(&mut rng)) {
            let mut observation = Observation::new(number, Start::Ethernet, bytes);
            observation.place.time = Some(Duration::from_micros(300 * number));
            // Only a frame that comes with its ICRC's result can take the short way.
            let expected = format!("{:?}", full.observe(&observation));
            observation.icrc = Frame::parse(bytes, Start::Ethernet, ROCE_PORT)
                .roce()
                .map(Roce::icrc);
            assert_eq!(
                format!("{:?}", short.observe(&observation)),
                expected,
                "frame {number}"
            );
        }
        runs_with_routine += usize::from(format!("{short:?}").contains("Some(Precedent"));
        // A report drops the precedents, which only one of the two has, like the flow found last.
        let [short, full] = [short, full].map(|mut it| {
            let report = it.report();
            let state = format!("{report:?} {it:?}");
            let (before, rest) = state.split_once("found_last: ").unwrap();
            [before, rest.split_once("by_path: ").unwrap().1].concat()
        });
        let mut pairs = short.split(", ").zip(full.split(", "));
        assert_eq!(pairs.find(|(ours, theirs)| ours != theirs), None);
    }
    assert!(runs_with_routine > 10, "{runs_with_routine}");
}
