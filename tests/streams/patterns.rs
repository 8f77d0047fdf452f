//! Patterns that follow a ring, run on across messages and skip metadata; and several keys.

use softroce::offline::Capture;
use softroce_proto::wire::Transport::{self, Rc, Uc, Ud};

use crate::{Bench, Sender, counter};

/// Twelve messages of 1 KiB, with `data` for each. WRITEs go to a ring of four.
fn messages(transport: Transport, is_write: bool, data: impl Fn(usize) -> Vec<u8>) -> Vec<Vec<u8>> {
    let mut sender = Sender::on(transport);
    let va = |index: usize| is_write.then_some(0x10000 + index as u64 % 4 * 1024);
    (0..12)
        .flat_map(|index| sender.message(va(index), &data(index), None))
        .collect()
}

fn running(index: usize) -> Vec<u8> {
    counter(1024 * index, 1024)
}

#[test]
fn a_counter_may_run_on_or_begin_again() {
    let all_right = "12288 right, 0 misplaced, 0 corrupt";
    for (transport, is_write) in [
        (Rc, true),
        (Uc, true),
        (Rc, false),
        (Uc, false),
        (Ud, false),
    ] {
        let runs_on = messages(transport, is_write, running);
        let repeats = messages(transport, is_write, |it| {
            running(if is_write { it % 4 } else { 0 })
        });
        let run = |from: &str, frames: &[_]| {
            Bench::run(&format!("--pattern counter{from}"), frames.to_vec())
        };
        run("", &runs_on)
            .has_errors(&[])
            .says(all_right)
            .says("the pattern runs on");
        run("", &repeats).has_errors(&[]).says(all_right);
        run(",from=stream", &runs_on).has_errors(&[]);
        run(",from=stream", &repeats).has_errors(&["data.misplaced"]);
        run(",from=region", &runs_on).has_errors(&["data.misplaced"]);
    }
}

#[test]
fn a_counter_that_runs_on_still_shows_every_slip() {
    for is_write in [true, false] {
        for at in 1..12 {
            let skips = |index| counter(1024 * index + if index < at { 0 } else { 8 }, 1024);
            let flips = |index| {
                let mut data = running(index);
                data[1] ^= u8::from(index == at) << 7;
                data
            };
            let run = |frames| Bench::run("--pattern counter", frames);
            run(messages(Rc, is_write, skips)).has_errors(&["data.misplaced"]);
            run(messages(Rc, is_write, flips))
                .has_errors(&["data.corrupt"])
                .says(" 1 corrupt");
        }
    }
}

#[test]
fn stale_data_in_a_later_turn_of_the_ring_is_misplaced() {
    let stale = |index| running(if index == 9 { 5 } else { index });
    let ended = Bench::run("--pattern counter", messages(Rc, true, stale));
    ended
        .has_errors(&["data.misplaced"])
        .says("belongs -4096 bytes away");
}

#[test]
fn a_lost_message_does_not_spoil_the_data_after_it() {
    for (transport, is_write) in [(Uc, true), (Uc, false), (Ud, false)] {
        for lost in 1..11 {
            let mut frames = messages(transport, is_write, running);
            frames.remove(lost);
            Bench::run("--pattern counter", frames).says("11264 right, 0 misplaced, 0 corrupt");
        }
    }
}

#[test]
fn headers_and_metadata_are_skipped() {
    let mut sender = Sender::on(Rc);
    let frames = Vec::from_iter((0..6).flat_map(|index| {
        let data = [&[0xee; 16][..], &counter(2000 * index, 2000), &[0xdd; 8]].concat();
        sender.message(None, &data, Some(1))
    }));
    let ended = Bench::run("--pattern counter,header=16,metadata=8", frames.clone());
    ended.has_errors(&[]).says("12000 right");
    assert!(
        Bench::run("--pattern counter", frames)
            .errors
            .contains(&"data.corrupt")
    );
}

#[test]
fn a_counter_may_begin_again_in_each_frame() {
    let mut sender = Sender::on(Uc);
    let frames = Vec::from_iter((0..12).flat_map(|index| {
        let immediate = (index % 3 == 2).then_some(0);
        sender.message(Some(1024 * index as u64), &running(index % 3), immediate)
    }));
    let ended = Bench::run("--pattern counter,from=frame", frames);
    ended.has_errors(&[]).says("12288 right");
}

#[test]
fn an_adopted_sender_may_use_several_keys() {
    let (mut bench, mut sender) = (Bench::new(""), Sender::on(Rc));
    for (index, rkey) in [7, 8, 7, 9].into_iter().enumerate() {
        sender.rkey = rkey;
        bench.receive(&sender.message(Some(4 * index as u64), &[rkey as u8; 4], None)[0]);
    }
    let mut held = [0; 12];
    bench.responder.read_memory(7, 0, &mut held).unwrap();
    assert_eq!(held, [7, 7, 7, 7, 0, 0, 0, 0, 7, 7, 7, 7]);
    let ended = bench.finish();
    ended.has_errors(&[]).says("0x00000009");
    let report = Capture::bytes(&ended.file("recording")).replay().unwrap();
    assert!(report.passed(), "{report}");
}
