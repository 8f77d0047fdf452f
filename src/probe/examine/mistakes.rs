//! Names the mistake behind a departure from a script.

use super::exchange::{Drawn, Model, psn_of};
use crate::probe::{Answer, Fit, Quirk, Script, Step};
use crate::rules::Rule;
use crate::wire::{Nak, Syndrome};

/// The first thing that was not as the script says.
#[derive(Clone, Debug)]
pub struct Departure {
    pub mistake: Rule,
    pub words: String,
}

/// For a request that had to be dropped or refused.
pub fn of_accepting(script: &Script) -> Rule {
    let mut quirks = script.steps.iter().flat_map(|step| &step.request.quirks);
    match quirks.any(|quirk| *quirk == Quirk::BadIcrc) {
        true => Rule::ResponderIcrcUnchecked,
        false => Rule::ResponderAcceptsInvalid,
    }
}

/// For a step that drew `came` where `due` was due, from a responder in state `before`.
pub fn of_response(
    (script, step): (&Script, &Step),
    before: &Model,
    drawn: &Drawn,
    (came, due): (Option<Answer>, Option<Answer>),
) -> Rule {
    const GAP: Option<Syndrome> = Some(Syndrome::Nak(Nak::Sequence));
    let is_duplicate = psn_of(step) < before.expected;
    let wants_ack = is_duplicate && due.as_ref().is_some_and(Answer::is_plain_ack);
    let Some(came) = came else {
        // An ACK of an older PSN may have come in its place.
        let is_misnumbered = !drawn.unasked.is_empty() && due.is_some_and(|it| it.is_plain_ack());
        return match (is_misnumbered, is_duplicate) {
            (true, true) => Rule::ResponderDuplicateAck,
            (true, false) => Rule::ResponderWrongResponse,
            (false, _) => Rule::ResponderSilent,
        };
    };
    let is_valid = before.after(step).expected > before.expected;
    let due_refusal = due.as_ref().and_then(Answer::refusal);
    match (came.refusal(), due) {
        _ if before.fatal.is_some() => Rule::ResponderAfterFatal,
        _ if step.request.quirks.contains(&Quirk::BadIcrc) => Rule::ResponderIcrcUnchecked,
        (GAP, Some(due)) if due_refusal == GAP && due.psn != came.psn => Rule::ResponderNakPsn,
        (GAP, None) if psn_of(step) > before.expected => Rule::ResponderNakRepeated,
        // It counted the request before, which it had to drop.
        (None, Some(due)) if step.is_closing && came.psn > due.psn => of_accepting(script),
        (Some(_), _) if is_valid || is_duplicate => Rule::ResponderRefusesValid,
        (Some(_), _) => Rule::ResponderNakCode,
        (None, _) if !is_valid && !is_duplicate => of_accepting(script),
        (None, Some(due)) if (came.opcode, came.psn) == (due.opcode, due.psn) => {
            of_contents((script, step), &came, &due, is_duplicate)
        }
        (None, _) if wants_ack && came.is_plain_ack() => Rule::ResponderDuplicateAck,
        (None, _) => Rule::ResponderWrongResponse,
    }
}

fn of_contents(
    (script, step): (&Script, &Step),
    came: &Answer,
    due: &Answer,
    is_duplicate: bool,
) -> Rule {
    if came.data.0.len() != due.data.0.len() {
        Rule::ResponderWrongResponse
    } else if came.data != due.data {
        let start = step.request.headers.target().map_or(0, |read| read.va);
        let skipped = (came.psn - psn_of(step)) as u64 * u64::from(script.setup.mtu.bytes());
        of_memory(script, start + skipped, &came.data.0, &due.data.0)
    } else if came.original == due.original {
        Rule::ResponderMsn
    } else if is_duplicate {
        Rule::ResponderDuplicateExecuted
    } else {
        Rule::ResponderData
    }
}

/// For bytes from offset `start` on that are not the `expected` ones.
pub fn of_memory(script: &Script, start: u64, held: &[u8], expected: &[u8]) -> Rule {
    let wrong = (start..).zip(held.iter().zip(expected));
    let wrong = Vec::from_iter(wrong.filter_map(|(at, (held, due))| (held != due).then_some(at)));
    let (mut model, mut stored) = (Model::default(), Vec::new());
    for step in &script.steps {
        let (request, after) = (&step.request, model.after(step));
        let is_valid = after.expected > model.expected;
        if let Some(reth) = request.headers.reth.filter(|_| !request.payload.is_empty()) {
            let place = (reth.va.checked_sub(start)).and_then(|at| held.get(at as usize..));
            let is_there = place.is_some_and(|place| place.starts_with(&request.payload));
            let is_meant = (script.changes.iter()).any(|(at, data)| {
                let place = (reth.va.checked_sub(*at)).and_then(|at| data.get(at as usize..));
                place.is_some_and(|place| place.starts_with(&request.payload))
            });
            if is_there && !is_meant && !is_valid && wrong.contains(&reth.va) {
                return match psn_of(step) < model.expected && request.quirks.is_empty() {
                    true if script.setup.transport.is_reliable() => {
                        Rule::ResponderDuplicateExecuted
                    }
                    _ => of_accepting(script),
                };
            }
            // Each packet of a WRITE may damage the one before it.
            let (end, mtu) = (
                reth.va.saturating_add(reth.len.into()),
                script.setup.mtu.bytes(),
            );
            let starts = (reth.va..end)
                .step_by(mtu as usize)
                .take(script.steps.len());
            stored.extend(starts.map(|start| start..end.min(start.saturating_add(mtu.into()))));
        }
        model = after;
    }
    let word = |at: u64| at / Fit::WIDEST_WORD as u64;
    let is_beside_a_write = |at: &u64| {
        stored.iter().any(|range| {
            let edges = [range.start, range.end.saturating_sub(1)];
            !range.contains(at) && edges.map(word).contains(&word(*at))
        })
    };
    match wrong.iter().all(is_beside_a_write) {
        true => Rule::ResponderWriteSpills,
        false => Rule::ResponderData,
    }
}

/// Compares what the start of the region holds after a case with what the script says.
pub fn in_memory(script: &Script, held: &[u8]) -> Option<Departure> {
    let expected = script.memory();
    let error = crate::probe::same_bytes("afterwards the region", held, &expected).err()?;
    Some(Departure {
        mistake: of_memory(script, 0, held, &expected),
        words: error.to_string(),
    })
}
