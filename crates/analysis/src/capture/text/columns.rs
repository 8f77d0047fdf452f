//! Finds a bus in columns that have no names, by the values in them.

use std::ops::Range;

use super::syntax::commonest;
use super::table::{Cells, Sample, Table, level, numbers};
use super::tokens::{is_unknown, split_radix, tokens};
use crate::capture::bus::{Bus, Field, KeepField, KeepKind, MAX_LANES, Protocol, Segment};
use crate::capture::packets::Keep;

/// Valid, ready, last and one more; every further flag doubles the readings to try.
const MAX_FLAGS: usize = 4;
const MAX_COLUMNS: usize = 160;

type Rows<'a> = [Vec<&'a str>];

fn cells<'a>(column: usize, rows: &'a Rows<'a>) -> impl Iterator<Item = &'a str> {
    rows.iter()
        .map(move |row| row[column])
        .filter(|cell| !cell.is_empty())
}

/// Allows for a few damaged lines.
fn nearly_all(mut verdicts: impl Iterator<Item = bool>) -> bool {
    let (mut good, mut all) = (0, 0);
    verdicts
        .by_ref()
        .for_each(|verdict| (good, all) = (good + usize::from(verdict), all + 1));
    good * 10 >= all * 9 && good > 0
}

/// The width of a data column, and its radix unless that is stated.
pub fn data_field(column: usize, rows: &Rows<'_>, radix: Option<u32>) -> Field {
    let digits = || cells(column, rows).map(|cell| split_radix(cell).0);
    let width = |digits: &str| digits.bytes().filter(|&byte| byte != b'_').count();
    let usual = commonest(digits().map(|digits| (width(digits), 1))).unwrap_or(0);
    // Without leading zeros the usual word is not the widest, but one long word is only a slip.
    let is_padded = nearly_all(digits().map(|digits| width(digits) == usual));
    let width = if is_padded {
        usual
    } else {
        digits().map(width).max().unwrap_or(0)
    };
    let is_bit = |c: char| matches!(c, '0' | '1' | '_') || is_unknown(c);
    let is_binary = width >= 8
        && digits().all(|digits| digits.chars().all(is_bit))
        && digits().any(|digits| digits.contains('1'));
    let radix = radix.unwrap_or(if is_binary { 2 } else { 16 });
    Field {
        column,
        radix,
        len: width.div_ceil(if radix == 2 { 8 } else { 2 }),
    }
}

fn read_keep(field: KeepField, cell: &str, lanes: usize) -> Option<Keep> {
    let sample = Sample {
        cells: &[cell],
        is_labelled: false,
    };
    KeepField { column: 0, ..field }.read(&sample, lanes)
}

/// XGMII's control column: its set bits mark the lanes that hold a control character.
fn control_field(data: &[Field], column: usize, rows: &Rows<'_>) -> Option<KeepField> {
    let &[data] = data else { return None };
    let field = KeepField {
        column,
        radix: 16,
        kind: KeepKind::Control,
    };
    let fits = |cells: &Vec<&str>| {
        field.marks_characters(
            data,
            &Sample {
                cells,
                is_labelled: false,
            },
        )
    };
    (data.len.is_multiple_of(4) && nearly_all(rows.iter().filter_map(fits))).then_some(field)
}

/// How a column says which of `lanes` bytes are valid, if it does.
pub fn keep_field(column: usize, rows: &Rows<'_>, lanes: usize) -> Option<KeepField> {
    use KeepKind::{Count, Mask};
    let known = || cells(column, rows).filter(|cell| !split_radix(cell).0.contains(is_unknown));
    let fields = [(Mask, 16), (Mask, 2), (Mask, 10), (Count, 10), (Count, 16)];
    fields
        .into_iter()
        .map(|(kind, radix)| KeepField {
            column,
            radix,
            kind,
        })
        .find(|field| {
            let kept = || {
                known().map(|cell| match read_keep(*field, cell, lanes)? {
                    Keep::Count(count) => Some(count),
                    Keep::Mask(bits) => {
                        let is_solid =
                            bits.windows(2).filter(|pair| pair[0] != pair[1]).count() <= 1;
                        is_solid.then(|| bits.iter().filter(|&&bit| bit).count())
                    }
                })
            };
            let enough = if field.kind == Count {
                lanes
            } else {
                lanes / 4 + 1
            };
            nearly_all(kept().map(|count| count.is_some()))
                && kept().flatten().any(|count| count >= enough)
        })
}

/// Every way to see a bus with control signals in these lines, the likelier first.
pub fn candidates(lines: &[&str], lanes: Option<usize>) -> Vec<Table> {
    let mut rows: Vec<_> = lines.iter().map(|line| numbers(&tokens(line))).collect();
    let weight = |row: &[&str]| row.iter().map(|cell| cell.len()).sum::<usize>() - 1;
    let count = commonest(rows.iter().map(|row| (row.len(), weight(row)))).unwrap_or(0);
    if count > MAX_COLUMNS {
        return Vec::new();
    }
    rows.retain(|row| row.len() == count);
    let is_flag = |column: usize| {
        nearly_all(
            cells(column, &rows)
                .map(|cell| split_radix(cell).0.len() == 1 && level(cell).is_some()),
        )
    };
    let (flags, words): (Vec<_>, Vec<_>) = (0..count).partition(|&column| is_flag(column));
    let fields: Vec<_> = words
        .iter()
        .map(|&column| data_field(column, &rows, None))
        .collect();
    let controls = controls(&flags, &rows);
    let mut tables = Vec::new();
    for span in data_spans(&fields) {
        let mut segment = Segment {
            data: fields[span.clone()].to_vec(),
            ..Segment::default()
        };
        if let ([field], Some(lanes)) = (&mut segment.data[..], lanes) {
            field.len = lanes;
        }
        let width = segment.lanes();
        if !(1..=MAX_LANES).contains(&width) || lanes.is_some_and(|lanes| lanes != width) {
            continue;
        }
        let mut add = |protocol, segment: Segment| {
            let description = describe(&segment, count);
            tables.push(Table {
                cells: Cells::Numbers { count },
                buses: vec![Bus::unnamed(protocol, segment, description)],
                window: None,
                clock: None,
                roles: Default::default(),
            });
        };
        let others = fields[span.end..]
            .iter()
            .chain(fields[..span.start].iter().rev());
        let mut others = others.map(|field| field.column);
        let mut small = others.clone().chain(flags.iter().copied());
        segment.keep = small.find_map(|column| control_field(&segment.data, column, &rows));
        if segment.keep.is_some() {
            add(Protocol::Xgmii, segment);
            continue;
        }
        segment.keep = others.find_map(|column| keep_field(column, &rows, width));
        for (last, gates) in controls.iter().cloned() {
            add(
                Protocol::Stream,
                Segment {
                    last,
                    gates,
                    ..segment.clone()
                },
            );
        }
    }
    tables
}

/// Neighbouring columns of one width, the widest first. A time or tkeep may have that width too,
/// so each span also comes without its ends.
fn data_spans(fields: &[Field]) -> Vec<Range<usize>> {
    let (mut spans, mut start) = (Vec::new(), 0);
    for run in fields.chunk_by(|a, b| a.len == b.len && a.column + 1 == b.column) {
        let end = start + run.len();
        spans.extend([
            start..end,
            start..end - 1,
            start + 1..end,
            start + 1..end - 1,
        ]);
        start = end;
    }
    spans.retain(|span| !span.is_empty());
    let lanes = |span: &Range<usize>| span.len() * fields[span.start].len;
    spans.sort_by_key(|span| {
        (
            !lanes(span).is_power_of_two(),
            std::cmp::Reverse(lanes(span)),
        )
    });
    spans.truncate(6);
    spans
}

/// Every choice of tlast, and of valid and ready, among the flags that are ever high.
fn controls(flags: &[usize], rows: &Rows<'_>) -> Vec<(Option<usize>, Vec<usize>)> {
    let highs = |column: usize| {
        cells(column, rows)
            .filter(|cell| level(cell) == Some(true))
            .count()
    };
    let mut flags: Vec<_> = flags
        .iter()
        .copied()
        .filter(|&column| highs(column) > 0)
        .collect();
    flags.sort_by_key(|&column| highs(column));
    let flags = &flags[flags.len().saturating_sub(MAX_FLAGS)..];
    let mut choices = Vec::new();
    for last in flags.iter().copied().map(Some).chain([None]) {
        let rest: Vec<_> = flags
            .iter()
            .copied()
            .filter(|&column| Some(column) != last)
            .collect();
        for subset in (0..1 << rest.len()).rev() {
            let is_gate = |index: usize| subset >> index & 1 == 1;
            // A flag that is always high may as well be a gate. The word `last` is none.
            let is_word = |column: usize| column + 1 == rows[0].len();
            let fits = |(index, &column): (usize, &usize)| match is_word(column) {
                true => !is_gate(index),
                false => is_gate(index) || highs(column) < rows.len(),
            };
            if rest.iter().enumerate().all(fits) {
                choices.push((
                    last,
                    (0..rest.len())
                        .filter(|&index| is_gate(index))
                        .map(|index| rest[index])
                        .collect(),
                ));
            }
        }
    }
    choices
}

fn describe(bus: &Segment, count: usize) -> String {
    let (first, last) = (
        bus.data[0].column + 1,
        bus.data[bus.data.len() - 1].column + 1,
    );
    let mut parts = vec![if first == last {
        format!("tdata in column {first}")
    } else {
        format!("tdata in columns {first}-{last}")
    }];
    let mut add = |name: &str, column: usize| {
        parts.push(if column + 1 == count {
            format!("{name} as a word")
        } else {
            format!("{name} in column {}", column + 1)
        });
    };
    if let Some(keep) = bus.keep {
        let is_control = keep.kind == KeepKind::Control;
        add(if is_control { "control" } else { "tkeep" }, keep.column);
    }
    bus.last.iter().for_each(|&column| add("tlast", column));
    bus.gates
        .iter()
        .for_each(|&column| add("tvalid or tready", column));
    parts.join(", ")
}
