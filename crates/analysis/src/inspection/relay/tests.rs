use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;
use crate::capture::{PcapWriter, Rotation, Shortfall, Writer};
use crate::wire::{Envelope, Frame, Headers, Icrc, Opcode, Psn, Qpn, ROCE_PORT, Roce, Start};

/// Enough for several turns of each thread.
const RECORDS: usize = FIRST_BATCH.records + 4 * BATCH.records + 7;

/// A record without its bytes, those, its comment and its ICRC.
type Taken = (Record<'static>, Vec<u8>, Option<String>, Option<Icrc>);

#[derive(Default)]
struct Seen(Vec<Taken>);

impl Seen {
    fn add(&mut self, record: &Record<'_>, icrc: Option<Icrc>) {
        let bare = Record {
            bytes: &[],
            comment: None,
            ..*record
        };
        self.0.push((
            bare,
            record.bytes.to_vec(),
            record.comment.map(str::to_owned),
            icrc,
        ));
    }
}

impl Consumer for Seen {
    fn take(&mut self, record: &Record<'_>, frame: Ahead<'_>, icrc: Option<Icrc>) {
        match frame {
            Ahead::Dissected(frame) => assert_eq!(frame.frame().bytes, record.bytes),
            Ahead::Vetted(_) => assert_eq!(icrc, Some(Icrc::Good)),
        }
        self.add(record, icrc);
    }
}

/// Plain frames, and frames that differ from those in one way, as pcap and as pcapng.
fn captures() -> [Vec<u8>; 2] {
    let (mut rng, mut files) = (softroce_testing::seeded(), [Vec::new(), Vec::new()]);
    let [pcap, pcapng] = &mut files;
    let (mut pcap, mut pcapng) = (
        PcapWriter::new(pcap).unwrap(),
        Writer::new(pcapng, &[]).unwrap(),
    );
    let envelopes = [
        Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into()),
        Envelope::between([0xfd; 16].into(), [0xfc; 16].into()),
    ];
    for index in 0..RECORDS as u32 {
        let headers = Headers::new(Opcode::WRITE_MIDDLE, Qpn::new(0x11), Psn::new(index));
        let mut frame = envelopes[rng.usize(..2)]
            .frame(&headers.with_payload(&[7; 256][..rng.usize(248..=256)]));
        if rng.bool() {
            frame.splice(12..12, [0x81, 0, 0, 5]);
        }
        let mut original_len = frame.len();
        match rng.u8(..8) {
            0 => frame[rng.usize(..64)] ^= 1 << rng.u8(..8),
            1 => frame.truncate(rng.usize(1..original_len)),
            2 => frame.extend(&[0; 64][..rng.usize(..64)]),
            3 => original_len += 4,
            // Too long for what is left of a batch's buffer.
            _ if index % 5000 > 4980 => frame.resize(250_000, 0),
            _ => {}
        }
        let record = Record {
            time: Some(Duration::from_micros(u64::from(index) * 700)),
            comment: (rng.u8(..8) == 0).then_some("a comment"),
            original_len: original_len.max(frame.len()),
            ..Record::new(Start::Ethernet, &frame)
        };
        pcap.write(&record).and(pcapng.write(&record)).unwrap();
    }
    pcap.finish().and(pcapng.finish()).unwrap();
    files
}

#[test]
fn it_gives_what_the_reader_gives_one_by_one() {
    for file in captures() {
        for file in [&file[..], &file[..file.len() - 9], &file[..file.len() / 2]] {
            let open = || Reader::open(file, &Default::default()).unwrap();
            let (mut single, mut expected) = (open(), Seen::default());
            while let Some(record) = single.next_record().unwrap() {
                let frame = Frame::parse(record.bytes, record.start, ROCE_PORT);
                expected.add(&record, frame.roce().map(Roce::icrc));
            }
            let on_disk = Reader::open_file(stored(file), &Default::default(), |file| file);
            for mut reader in [open(), on_disk.unwrap()] {
                let mut seen = Seen::default();
                relay(&mut reader, ROCE_PORT, &mut seen).unwrap();
                assert!(seen.0.len() > RECORDS / 3 && seen.0.len() == expected.0.len());
                assert_eq!(seen.0.iter().zip(&expected.0).find(|(a, b)| a != b), None);
                assert_eq!(reader.notes(), single.notes());
            }
        }
    }
}

fn stored(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// Counts the bytes that are read in turns.
struct Counted(File, Arc<AtomicUsize>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        self.1.fetch_add(len, Ordering::Relaxed);
        Ok(len)
    }
}

impl Seek for Counted {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

#[test]
fn most_of_a_file_is_read_ahead_though_its_records_change_in_length() {
    let envelope = Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into());
    let runs = [(1024, 9000), (0, 30_000), (4096, 2000), (60_000, 100)];
    let lens = Vec::from_iter(runs.into_iter().flat_map(|(len, count)| vec![len; count]));
    let (mut bytes, mut expected) = (Vec::new(), Vec::new());
    let mut pcap = PcapWriter::new(&mut bytes).unwrap();
    for (psn, len) in (0..).zip(lens) {
        let headers = Headers::new(Opcode::SEND_ONLY, Qpn::new(0x11), Psn::new(psn));
        let frame = envelope.frame(&headers.with_payload(&vec![7; len]));
        pcap.write(&Record::new(Start::Ethernet, &frame)).unwrap();
        expected.push((frame, Some(Icrc::Good)));
    }
    pcap.finish().unwrap();
    let (in_turns, mut seen) = (Arc::default(), Seen::default());
    let watch = |file| Counted(file, Arc::clone(&in_turns));
    let mut reader = Reader::open_file(stored(&bytes), &Default::default(), watch).unwrap();
    relay(&mut reader, ROCE_PORT, &mut seen).unwrap();
    let frames = seen.0.into_iter().map(|(_, bytes, _, icrc)| (bytes, icrc));
    assert!(frames.eq(expected));
    assert!(in_turns.load(Ordering::Relaxed) < bytes.len() / 4);
}

#[test]
fn a_batch_goes_on_into_the_next_file() {
    let (directory, [file, _]) = (tempfile::tempdir().unwrap(), captures());
    let (mut single, mut expected) = (
        Reader::open(&file[..], &Default::default()).unwrap(),
        Seen::default(),
    );
    let paths = [0, 1, 2].map(|index| directory.path().join(format!("{index}.pcap")));
    let mut parts =
        (paths.each_ref()).map(|path| PcapWriter::new(Vec::new()).map(|it| (path, it)).unwrap());
    while let Some(record) = single.next_record().unwrap() {
        parts[3 * expected.0.len() / RECORDS]
            .1
            .write(&record)
            .unwrap();
        let frame = Frame::parse(record.bytes, record.start, ROCE_PORT);
        expected.add(&record, frame.roce().map(Roce::icrc));
    }
    for (path, part) in parts {
        std::fs::write(path, part.finish().unwrap()).unwrap();
    }
    let (rotation, mut seen) = (
        Rotation::of(&paths, &Default::default()).unwrap(),
        Seen::default(),
    );
    relay(&mut rotation.reader(|file| file), ROCE_PORT, &mut seen).unwrap();
    assert_eq!(seen.0.len(), RECORDS);
    assert_eq!(seen.0.iter().zip(&expected.0).find(|(a, b)| a != b), None);
}

#[test]
fn a_failed_read_on_either_thread_is_an_error() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the disk has gone"))
        }
    }
    let [file, _] = captures();
    for fifths in 1..5 {
        let input = file[..file.len() * fifths / 5].chain(Broken);
        let mut reader = Reader::open(input, &Default::default()).unwrap();
        let error = relay(&mut reader, ROCE_PORT, &mut Seen::default()).unwrap_err();
        assert!(error.to_string().contains("the disk has gone"), "{error}");
    }
}

#[test]
fn a_file_that_is_shortened_while_it_is_read_is_incomplete() {
    let (mut bytes, frame) = (Vec::new(), [0; 1000]);
    let mut pcap = PcapWriter::new(&mut bytes).unwrap();
    (0..5000).for_each(|_| pcap.write(&Record::new(Start::Ethernet, &frame)).unwrap());
    pcap.finish().unwrap();
    let file = stored(&bytes);
    let open = Reader::open_file(file.try_clone().unwrap(), &Default::default(), |file| file);
    let (mut reader, mut seen) = (open.unwrap(), Seen::default());
    file.set_len((bytes.len() - 1000 * (16 + frame.len())) as u64)
        .unwrap();
    relay(&mut reader, ROCE_PORT, &mut seen).unwrap();
    assert_eq!(seen.0.len(), 4000);
    assert!(reader.shortfalls().contains_key(&Shortfall::CutFile));
    assert!(reader.notes()[0].contains("became shorter while it was read"));
}
