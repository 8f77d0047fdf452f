//! Says why a text holds no packets.

use super::guess::{Reading, events};
use super::lines::Line;
use super::tokens::{looks_like_data, tokens};
use crate::capture::packets::{Event, rows};
use crate::capture::{Error, Options, Place};

/// The reading, if it found packets or the user has said where they begin.
pub fn accept(
    reading: Option<Reading>,
    sample: &[Line],
    options: &Options,
) -> Result<Reading, Error> {
    let reading = match reading {
        Some(reading) if reading.trial.rows > 0 => reading,
        _ => return Err(no_data(sample)),
    };
    let events = events(reading.syntax.clone(), sample, reading.hash_is_prefix);
    let place = Place::Line(rows(&events).next().map_or(0, |row| row.line));
    let bytes = rows(&events).flat_map(|row| row.bytes.iter().copied());
    let first_bytes: Vec<_> = bytes.take(16).collect();
    if matches!(
        first_bytes[..],
        [0xd4, 0xc3, 0xb2, 0xa1, ..]
            | [0x4d, 0x3c, 0xb2, 0xa1, ..]
            | [0xa1, 0xb2, 0xc3, 0xd4, ..]
            | [0x0a, 0x0d, 0x0d, 0x0a, ..]
    ) {
        return Err(place.error("this is a dump of a capture file, not of packets; give the file itself, or undo the dump with `xxd -r`"));
    }
    if reading.trial.score > 0 || options.start.is_some() {
        return Ok(reading);
    }
    if let Some(error) = first_loss(&reading, sample) {
        return Err(error);
    }
    Err(place.error(format!(
        "the hex from here on ({}...) holds no Ethernet, IP or BTH header in any byte order; if it is packets, give --starts-at",
        hex::encode(first_bytes)
    )))
}

/// The first line that could not be used, if more were lost than read.
fn first_loss(reading: &Reading, sample: &[Line]) -> Option<Error> {
    let events = events(reading.syntax.clone(), sample, reading.hash_is_prefix);
    let mut losses = events.iter().filter_map(|event| match event {
        Event::Loss { line, why } => {
            Some(Place::Line(*line).error(format!("{why}; no packet was found")))
        }
        _ => None,
    });
    losses
        .next()
        .filter(|_| losses.count() + 1 >= reading.trial.rows)
}

fn no_data(sample: &[Line]) -> Error {
    match sample.iter().find(|line| looks_like_data(&tokens(&line.text))) {
        Some(line) => Place::Line(line.number).error("this looks like data but cannot be read: a digit is missing or not hex, or the options do not fit"),
        None => Error::new(format!(
            "the input is text with no packet bytes in its first {} lines; tcpdump prints them with -xx and tshark with -x",
            sample.len()
        )),
    }
}
