use std::path::Path;
use std::time::Duration;

use super::*;
use crate::wire::Start;

pub fn form(name: &str) -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("fixtures/forms")
            .join(name),
    )
    .unwrap()
}

#[test]
fn what_is_written_is_read_back() {
    let bytes = form("plain.pcap");
    let starts = [Start::Ethernet, Start::Ip, Start::Bth];
    let records = [0, 1, 2].map(|index| Record {
        number: index as u64 + 1,
        time: Some(Duration::new(1_700_000_000, 123_456_789)),
        original_len: 100,
        offset: [0, 0, link_layer::BTH_TAGS.len()][index],
        interface: index as u32,
        direction: Some(Direction::Outbound),
        comment: Some("dropped: bad ICRC"),
        dropped_before: 2,
        ..Record::new(starts[index], &bytes[40 + [0, 14, 42][index]..130])
    });
    let mut writer = Writer::new(Vec::new(), &["a section"]).unwrap();
    records
        .iter()
        .for_each(|record| writer.write(record).unwrap());
    let file = writer.finish().unwrap();

    let mut reader = Reader::open(&file[..], &Options::default()).unwrap();
    assert_eq!(reader.section_comments(), ["a section"]);
    for record in records {
        assert_eq!(reader.next_record(), Ok(Some(record)));
    }
    assert_eq!(reader.next_record(), Ok(None));
    assert_eq!(reader.dropped(), 6);
}
