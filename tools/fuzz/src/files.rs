//! Captures and text dumps.
//!
//! Two searches take far longer than all the rest: for the layout of a dump, and for the cause of a
//! wrong ICRC, which almost every mutation of a packet sets off. So each layer has its own target.

use softroce::offline::Capture;
use softroce_analysis::capture::{Format, LaneOrder, Options, Reader, Record, Writer};
use softroce_proto::wire::{Frame, Icrc, ROCE_PORT, Start};

/// With these, little time goes into an input that is no longer a capture file.
const NO_GUESSING: Options = Options {
    format: Some(Format::Decimal),
    start: Some(Start::Ip),
    lane_order: Some(LaneOrder::FirstByteLeft),
    bus_bytes: None,
    buses: Vec::new(),
    clock: None,
};

/// Gives each record of a file to `visit`, up to the first error.
fn for_each_record(data: &[u8], options: &Options, mut visit: impl FnMut(&Record<'_>, &Frame<'_>)) {
    let read = Reader::open(data, options).and_then(|mut reader| {
        while let Some(record) = reader.next_record()? {
            visit(
                &record,
                &Frame::parse(record.bytes, record.start, ROCE_PORT),
            );
        }
        Ok(reader.notes())
    });
    // Writing the message is part of what is tested.
    drop(read.map_err(|error| error.to_string()));
}

/// Returns how many RoCE packets it has parsed.
fn parse(data: &[u8], options: &Options) -> usize {
    let mut count = 0;
    for_each_record(data, options, |_, frame| {
        let parsed = frame.roce().map(|roce| (roce.icrc(), roce.packet()));
        count += usize::from(std::hint::black_box(parsed).is_some());
    });
    count
}

/// The readers of capture files, and the parser of packets.
pub fn capture(data: &[u8]) -> usize {
    parse(data, &NO_GUESSING)
}

/// The readers of dumps. The first byte picks the options that state the layout.
pub fn text(data: &[u8]) -> usize {
    let Some((choice, data)) = data.split_first() else {
        return 0;
    };
    let bits = |shift: u8, count: u8| usize::from(choice >> shift) % (1 << count);
    let options = Options {
        format: Some([Format::Hex, Format::Decimal, Format::Axis, Format::Ila][bits(0, 2)]),
        start: Some([Start::Ethernet, Start::Ip, Start::Grh, Start::Bth][bits(2, 2)]),
        lane_order: Some([LaneOrder::FirstByteLeft, LaneOrder::FirstByteRight][bits(4, 1)]),
        bus_bytes: Some(1 << bits(5, 3)),
        ..Options::default()
    };
    parse(data, &options)
}

/// The search for the layout of a dump.
pub fn guess(data: &[u8]) -> usize {
    parse(data, &Options::default())
}

/// The rules, replay and the reports, on a copy of a capture file in which every ICRC is right.
pub fn analyse(data: &[u8]) {
    let mut copy = Writer::new(Vec::new(), &[]).unwrap();
    for_each_record(data, &NO_GUESSING, |record, frame| {
        let mut bytes = record.bytes.to_vec();
        if let Some(roce) = frame.roce()
            && let Icrc::Bad { correct, .. } = roce.icrc()
        {
            bytes[roce.icrc_offset()..][..4].copy_from_slice(&correct.to_le_bytes());
        }
        // The writer refuses a time or a length that its format cannot hold.
        copy.write(&Record {
            bytes: &bytes,
            ..*record
        })
        .ok();
    });
    judge(&copy.finish().unwrap());
}

/// All of `check` and `replay`.
pub fn judge(data: &[u8]) {
    let reports = [Capture::bytes(data).check(), Capture::bytes(data).replay()];
    for report in reports.into_iter().flatten() {
        let text = report.to_string();
        let is_control = |letter: char| letter.is_control() && letter != '\n';
        assert!(!text.contains(is_control), "{text:?}");
        assert!(report.to_json().starts_with('{'));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_of_a_target_let_it_reach_the_packets() {
        let dump = include_bytes!("../../../fixtures/forms/tcpdump-xx.txt");
        assert_eq!(
            capture(include_bytes!("../../../fixtures/forms/plain.pcap")),
            3
        );
        assert_eq!((text(&[&[0], &dump[..]].concat()), guess(dump)), (3, 3));
    }
}
