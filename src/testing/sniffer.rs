//! Recordings, and what sniffers and filters do to them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;

use crate::capture::{self, Reader, Record, Writer};
use crate::wire::{Frame, ROCE_PORT, Start};

#[derive(Clone)]
pub struct Recorded {
    pub time: Option<Duration>,
    pub start: Start,
    pub bytes: Vec<u8>,
    pub wire_len: usize,
}

pub fn read(path: &Path) -> Vec<Recorded> {
    let mut reader = Reader::open(File::open(path).unwrap(), &capture::Options::default()).unwrap();
    let mut frames = Vec::new();
    while let Some(record) = reader.next_record().unwrap() {
        frames.push(Recorded {
            time: record.time,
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
pub fn spoil(frames: &mut Vec<Recorded>, rng: &mut Rng) -> String {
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

/// But for the one that has an error.
pub fn captures_in(folder: &Path, faulty: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path());
    let is_clean =
        |path: &PathBuf| path.extension().is_some_and(|e| e == "pcap") && !path.ends_with(faulty);
    let mut paths: Vec<_> = paths.filter(is_clean).collect();
    paths.sort();
    paths
}

pub fn write(frames: &[Recorded]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), &[]).unwrap();
    for frame in frames {
        let record = Record {
            time: frame.time,
            original_len: frame.wire_len,
            ..Record::new(frame.start, &frame.bytes)
        };
        writer.write(&record).unwrap();
    }
    writer.finish().unwrap()
}
