//! Tries every reading of a dump's first lines, and keeps the best.

use super::bare::BareHex;
use super::lines::{Line, Lines};
use super::offsets::OffsetDump;
use super::syntax::{Syntax, content};
use super::tokens::{looks_like_data, tokens};
use super::{columns, decimal, signals};
use crate::capture::packets::{Event, Layout, Row, Shape, Trial, best_layout, rows};
use crate::capture::source::Source;
use crate::capture::{Error, Format, Options};

/// The sample begins at this many bytes of text and grows until it shows some packets: a boot log
/// or an idle bus may come first.
const FIRST_SAMPLE_LEN: usize = 64 << 10;
const MAX_SAMPLE_LEN: usize = 64 << 20;
/// Readings of columns without names are many, so they get a shorter sample.
const MAX_UNNAMED_SAMPLE_LEN: usize = 4 << 20;
/// What a line costs in memory beyond its text.
const LINE_OVERHEAD: usize = 16;
const ENOUGH_PACKETS: usize = 2;
/// How many bytes of data each reading is judged by.
const TRIAL_LEN: usize = 64 << 10;

#[derive(Debug)]
pub struct Reading {
    pub syntax: Syntax,
    pub layout: Layout,
    pub hash_is_prefix: bool,
    pub trial: Trial,
    pub shape: Shape,
}

pub fn read_sample(
    lines: &mut Lines,
    source: &mut Source<'_>,
    options: &Options,
) -> Result<(Vec<Line>, Option<Reading>), Error> {
    let (mut sample, mut len, mut limit) = (Vec::new(), 0, FIRST_SAMPLE_LEN);
    loop {
        while len < limit
            && let Some(line) = lines.next(source)?
        {
            len += line.text.len() + LINE_OVERHEAD;
            sample.push(line);
        }
        let reading = best_reading(&sample, options)?;
        let is_named = reading
            .as_ref()
            .is_some_and(|reading| reading.syntax.has_header() && reading.trial.rows == 0);
        let is_all = len < limit
            || limit
                >= if is_named {
                    MAX_SAMPLE_LEN
                } else {
                    MAX_UNNAMED_SAMPLE_LEN
                };
        let packets = reading.as_ref().map_or(0, |reading| reading.trial.packets);
        if packets >= ENOUGH_PACKETS || is_all {
            return Ok((sample, reading));
        }
        limit *= 4;
    }
}

fn best_reading(sample: &[Line], options: &Options) -> Result<Option<Reading>, Error> {
    let hash_is_prefix = hash_is_prefix(sample);
    let mut best: Option<Reading> = None;
    for syntax in syntaxes(sample, hash_is_prefix, options)? {
        let events = events(syntax.clone(), sample, hash_is_prefix);
        if matches!(syntax, Syntax::Offsets(_)) && !offsets_follow(&events) {
            continue;
        }
        let shape = syntax.shape(&events);
        let (layout, trial) = best_layout(&events, shape, options);
        if (best.as_ref()).is_none_or(|best| trial.rank() > best.trial.rank()) {
            best = Some(Reading {
                syntax,
                layout,
                hash_is_prefix,
                trial,
                shape,
            });
        }
    }
    Ok(best)
}

/// Whether most data lines begin with `#`, or, where words are too short to tell, most lines.
fn hash_is_prefix(sample: &[Line]) -> bool {
    let vote = |line: &Line| {
        if line.text.trim_start().starts_with('#') {
            1
        } else {
            -1
        }
    };
    let lines = || sample.iter().filter(|line| !line.text.trim().is_empty());
    match lines()
        .filter(|line| looks_like_data(&tokens(&line.text)))
        .take(256)
        .map(vote)
        .sum::<i32>()
    {
        0 => lines().map(vote).sum::<i32>() > 0,
        data => data > 0,
    }
}

/// In the order in which they win a tie.
fn syntaxes(
    sample: &[Line],
    hash_is_prefix: bool,
    options: &Options,
) -> Result<Vec<Syntax>, Error> {
    let lines: Vec<_> = sample
        .iter()
        .filter_map(|line| content(line, hash_is_prefix))
        .collect();
    let allows = |format| options.format.is_none_or(|given| given == format);
    if options.format == Some(Format::Decimal) {
        return Ok(vec![Syntax::Decimal]);
    }
    let lanes = options.bus_bytes;
    let mut syntaxes = Vec::new();
    if options.format != Some(Format::Hex)
        && let Some(table) = signals::under_header(sample, &lines, options)?
    {
        // Any other reading would take the samples of an idle bus for data.
        let is_sure = table.buses.iter().any(|bus| bus.has_handshake())
            && 2 * lines
                .iter()
                .filter(|line| table.cells.of(line).is_some())
                .count()
                > lines
                    .iter()
                    .filter(|line| looks_like_data(&tokens(line)))
                    .take(64)
                    .count();
        syntaxes.push(Syntax::Table(table));
        if is_sure || !options.buses.is_empty() {
            return Ok(syntaxes);
        }
    }
    if allows(Format::Hex) {
        syntaxes.push(Syntax::Offsets(OffsetDump::default()));
    }
    if options.format != Some(Format::Hex) {
        syntaxes.extend(signals::labelled(&lines, options)?.map(Syntax::Table));
        if !options.buses.is_empty() {
            return Ok(syntaxes);
        }
        let mut tables = columns::candidates(&lines, lanes);
        if allows(Format::Hex) {
            tables.retain(|table| {
                table.buses[0].has_handshake() || table.buses[0].segments[0].keep.is_some()
            });
        }
        syntaxes.extend(tables.into_iter().map(Syntax::Table));
    }
    if allows(Format::Hex) {
        syntaxes.extend(BareHex::candidates(&lines).into_iter().map(Syntax::Bare));
    }
    if options.format.is_none() && decimal::fits(&lines) {
        syntaxes.push(Syntax::Decimal);
    }
    Ok(syntaxes)
}

pub fn events(mut syntax: Syntax, sample: &[Line], hash_is_prefix: bool) -> Vec<Event> {
    let (mut events, mut len) = (Vec::new(), 0);
    for line in sample {
        let before = events.len();
        syntax.read(line, hash_is_prefix, &mut events);
        len += rows(&events[before..])
            .map(|row| row.bytes.len())
            .sum::<usize>();
        if len >= TRIAL_LEN {
            break;
        }
    }
    events
}

/// Tells offsets from line numbers and times.
fn offsets_follow(events: &[Event]) -> bool {
    let follow = events.windows(2).filter(|pair| {
        matches!(
            pair,
            [
                Event::Row(_) | Event::Pause,
                Event::Row(Row { first: false, .. })
            ]
        )
    });
    let losses = events
        .iter()
        .filter(|event| matches!(event, Event::Loss { .. }))
        .count();
    losses == 0 || 4 * follow.count() > rows(events).count()
}
