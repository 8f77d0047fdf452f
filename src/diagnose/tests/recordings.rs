//! Real traffic without an error has none when a sniffer sees only a part of it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::assert_for_seeds;
use crate::capture::{self, Reader};
use crate::diagnose::{Analyser, Observation, Options, Place};
use crate::rules::Severity;
use crate::testing::shared;
use crate::wire::{Frame, ROCE_PORT, Start};

#[derive(Clone)]
struct Recorded {
    place: Place,
    start: Start,
    bytes: Vec<u8>,
    wire_len: usize,
}

fn read(path: &Path) -> Vec<Recorded> {
    let mut reader = Reader::open(File::open(path).unwrap(), &capture::Options::default()).unwrap();
    let mut frames = Vec::new();
    while let Some(record) = reader.next_record().unwrap() {
        frames.push(Recorded {
            place: Place {
                time: record.time,
                ..Place::default()
            },
            start: record.start,
            bytes: record.bytes.to_vec(),
            wire_len: record.original_len,
        });
    }
    frames
}

fn sender(frame: &Recorded) -> Option<std::net::IpAddr> {
    let ip = Frame::parse(&frame.bytes, frame.start, ROCE_PORT).ip;
    ip.map(|ip| ip.source)
}

/// Does one thing that sniffers and filters do, and says which.
fn spoil(frames: &mut Vec<Recorded>, rng: &mut Rng) -> String {
    if frames.is_empty() {
        return String::new();
    }
    let (index, rate) = (rng.usize(..frames.len()), rng.f32() / 3.0);
    match rng.u8(..8) {
        0 => {
            let kept = sender(&frames[index]);
            frames.retain(|frame| sender(frame) == kept);
            format!("only from {kept:?}")
        }
        1 => format!("without the first {}", frames.drain(..index).count()),
        2 => format!("without the last {}", frames.drain(index + 1..).count()),
        3 => {
            let snap = [54, 64, 68, 96, 128, 256, rng.usize(14..400)][rng.usize(..7)];
            frames.iter_mut().for_each(|f| f.bytes.truncate(snap));
            format!("snap length {snap}")
        }
        4 => {
            frames.retain(|_| rng.f32() >= rate);
            format!("losing {rate:.2}")
        }
        5 => {
            let end = frames.len().min(index + rng.usize(1..12));
            frames.drain(index..end);
            format!("without {index}..{end}")
        }
        6 => {
            for index in 0..frames.len().saturating_sub(3) {
                if rng.f32() < rate {
                    frames.swap(index, index + rng.usize(1..4));
                }
            }
            format!("swapping {rate:.2}")
        }
        _ => {
            let copies = rng.usize(2..4);
            let each = frames.drain(..).flat_map(|frame| vec![frame; copies]);
            *frames = each.collect();
            format!("{copies} copies")
        }
    }
}

fn assert_no_error_in_parts(paths: &[PathBuf], seeds_each: usize) {
    let files: Vec<_> = paths.iter().map(|path| read(path)).collect();
    assert_for_seeds(seeds_each * files.len(), |seed, rng| {
        let index = seed % files.len();
        let mut frames = files[index].clone();
        let harms: Vec<_> = (0..rng.u8(1..4)).map(|_| spoil(&mut frames, rng)).collect();
        let mut analyser = Analyser::new(Options::default());
        for (frame, each) in (1..).zip(&frames) {
            analyser.observe(&Observation {
                place: Place {
                    frame,
                    ..each.place
                },
                wire_len: each.wire_len,
                ..Observation::new(frame, each.start, &each.bytes)
            });
        }
        let mut findings = analyser.finish().findings.into_iter();
        let Some(error) = findings.find(|f| f.severity == Severity::Error) else {
            return Ok(());
        };
        let (name, ids) = (
            paths[index].file_name().unwrap(),
            Vec::from_iter(error.ids()),
        );
        let (place, message) = (error.first, error.message());
        Err(format!("{name:?} {harms:?}: {ids:?} at {place}: {message}"))
    });
}

/// But for the one that has an error.
fn captures_in(folder: &Path, faulty: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path());
    let is_clean =
        |path: &PathBuf| path.extension().is_some_and(|e| e == "pcap") && !path.ends_with(faulty);
    let mut paths: Vec<_> = paths.filter(is_clean).collect();
    paths.sort();
    paths
}

#[test]
fn of_rxe() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/rxe");
    assert_no_error_in_parts(&captures_in(&folder, "rping_no_listener.pcap"), 100);
}

#[test]
fn of_real_nics() {
    if let Some(folder) = shared("captures/hardware") {
        assert_no_error_in_parts(&captures_in(&folder, "rc-small.pcap"), 60);
    }
}
