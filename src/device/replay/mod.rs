//! Recorded traffic, given to the analyser and the engine.

use crate::capture::{Direction, Record};
use crate::diagnose::{Analyser, Annotation, Observation, Place};

/// `None` for a record that only marks a place.
pub fn observe<'a>(analyser: &'a mut Analyser, record: &Record<'_>) -> Option<Annotation<'a>> {
    if record.dropped_before > 0 {
        analyser.gap();
    }
    let observation = Observation {
        place: Place {
            frame: record.number,
            line: record.line,
            time: record.time,
        },
        wire_len: record.original_len,
        offset: record.offset,
        outbound: record.direction == Some(Direction::Outbound),
        ..Observation::new(record.number, record.start, record.bytes)
    };
    (!record.is_gap()).then(|| analyser.observe(&observation))
}
