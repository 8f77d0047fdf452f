use super::*;
use crate::transport::Verdict;

fn judged(outcome: Outcome) -> Judged<'static> {
    let verdict = Verdict {
        outcome,
        violation: None,
        reply: None,
        fatal: false,
    };
    Judged {
        source: [0; 4].into(),
        destination: [0; 4].into(),
        bytes: &[],
        is_sound: true,
        judgement: verdict.into(),
        refusal: None,
        mark: None,
    }
}

#[test]
fn a_duplicate_is_kept_whole_and_of_an_executed_packet_the_start_and_the_icrc() {
    let mut events = Events::default();
    let reader = events.listen(false);
    let frame = Received::whole(&[0; 1100], UNIX_EPOCH);
    for outcome in [Outcome::Executed, Outcome::Duplicate] {
        events.judged(&frame, Some(7), &judged(outcome), false);
    }
    drop(events);
    let kept = |(_, entry)| match entry {
        Entry::Frame { bytes, icrc, .. } => Some((bytes.len(), icrc?)),
        _ => None,
    };
    let entries = reader.written.iter().flat_map(|page| page.entries);
    assert_eq!(
        Vec::from_iter(entries.filter_map(kept)),
        [(HEAD, 7), (1100, 7)]
    );
}

#[test]
fn the_pages_of_a_burst_are_kept_for_the_next_and_then_freed() {
    let percent_held_after = |span: Duration| {
        let mut events = Events::default();
        let reader = events.listen(false);
        let frame = Received::whole(&[0; 60], UNIX_EPOCH);
        let held = allocation_counter::measure(|| {
            (0..PAGES * PAGE_ENTRIES).for_each(|_| events.received(&frame, Seen::Other, None));
            let times = (0..).map(|tick| tick * BETWEEN_FREES);
            for time in times.take_while(|time| *time < span) {
                events.set_time(time);
                events.publish();
                (reader.written.try_iter()).for_each(|page| reader.recycle(page));
            }
        });
        100 * held.bytes_current / held.bytes_max as i64
    };
    assert!(percent_held_after(BEFORE_FREES) > 95);
    assert!(percent_held_after(BEFORE_FREES + PAGES as u32 * BETWEEN_FREES) < 10);
}

#[test]
fn a_reader_that_never_reads_costs_only_ordinary_entries() {
    let mut events = Events::default();
    let reader = events.listen(false);
    let frame = Received::whole(&[0; 60], UNIX_EPOCH);
    let room = (PAGES + 1) * PAGE_ENTRIES;
    (0..room + 7).for_each(|_| events.received(&frame, Seen::Other, None));
    events.judged(&frame, None, &judged(Outcome::Dropped), true);
    events.received(&frame, Seen::Other, None);
    assert_eq!(events.unlogged(), 8);
    drop(events);

    let entries: Vec<_> = reader
        .written
        .iter()
        .flat_map(|page| page.entries)
        .map(|(_, entry)| entry)
        .collect();
    let tail = &entries[room..];
    assert!(
        matches!(
            tail,
            [
                Entry::Gap { unlogged: 7, .. },
                Entry::Frame { .. },
                Entry::Gap { unlogged: 1, .. }
            ]
        ),
        "{tail:?}"
    );
}
