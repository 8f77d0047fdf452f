//! A responder's mistakes, each beside the traffic of a right one that looks most like it.

use super::named;
use super::scene::ACK;
use super::script::Script;
use crate::rules::Severity::{Error, Note, Warning};
use crate::wire::{Nak, Operation, Syndrome};

const GAP: Syndrome = Syndrome::Nak(Nak::Sequence);

/// One message has been acknowledged.
fn begun() -> Script {
    let mut script = Script::after_handshake();
    script.writes([0]).answer(ACK, 0);
    script
}

fn answer(script: &mut Script, syndrome: Syndrome, index: u32, msn: u32) -> &mut Script {
    let psn = script.scene.client.psn + index;
    script.push(&script.scene.answer(syndrome, psn, msn))
}

#[test]
fn a_nak_with_the_psn_that_came_is_the_responder_s_mistake() {
    let mut script = begun();
    answer(script.writes([3]), GAP, 3, 1);
    script.gives_as(Warning, &["responder.nak-psn"]);
    script
        .writes(1..2)
        .answer(ACK, 1)
        .writes(2..4)
        .answer(ACK, 3);
    let report = script.gives_as(Error, &["responder.nak-psn"]);
    let finding = &report.findings[0];
    assert_eq!(
        finding.subject.path.source,
        Some(script.scene.server.address)
    );
    assert!(!format!("{report:?}").contains("went back as it should"));
}

#[test]
fn a_right_nak_behind_a_gap_in_the_capture_is_no_mistake() {
    let mut script = begun();
    answer(script.writes(3..5), GAP, 3, 3).gives(&[]);
    script.writes(3..5).answer(ACK, 4).gives(&[]);
}

#[test]
fn a_duplicate_s_own_psn_in_its_ack_is_told_from_a_copy_of_an_old_ack() {
    for (index, msn, names) in [
        (0, 2, &["responder.duplicate-ack"][..]),
        (0, 1, &[]),
        (1, 2, &[]),
    ] {
        let mut script = begun();
        script.writes([1]).answer(ACK, 1).writes([0]);
        answer(&mut script, ACK, index, msn).gives(names);
    }
}

#[test]
fn serving_on_after_a_fatal_nak_is_named() {
    let mut script = begun();
    script.writes([1]).nak(Nak::RemoteAccess, 1).writes([2]);
    assert!(!named(&script.report(), Note).contains("responder.after-fatal"));
    assert!(named(&script.answer(ACK, 2).report(), Error).contains("responder.after-fatal"));
}

#[test]
fn a_write_that_changes_its_neighbours_is_named() {
    for (damaged, names) in [
        (&[][..], &[][..]),
        (&[8, 15], &["responder.write-spills"]),
        // The responder's program has been at work.
        (&[8, 100], &[]),
    ] {
        let mut script = Script::after_handshake();
        let mut memory = vec![0x55; 128];
        let read = |script: &mut Script, index: u32, memory: &[u8]| {
            script.send(Operation::Read, 128, index, |_| ());
            let psn = script.scene.client.psn + index;
            let mut responses = script.scene.read_responses(128, psn, &mut script.rng);
            responses[0].payload = memory.to_vec();
            script.push(&responses[0]);
        };
        read(&mut script, 0, &memory);
        script.send(Operation::Write, 4, 1, |write| write.payload.fill(7));
        memory[..4].fill(7);
        damaged.iter().for_each(|at| memory[*at] = 0);
        read(script.answer(ACK, 1), 2, &memory);
        script.gives(names);
    }
}
