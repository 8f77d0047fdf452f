//! Finds buses by the names of their signals, in a header row or on every line.

use rustc_hash::FxHashMap;

use super::columns::{data_field, keep_field};
use super::lines::Line;
use super::table::{Cells, Table, level, split};
use super::tokens::{Token, tokens};
use crate::capture::bus::{
    self, Bus, ClockFit, Edges, Field, Fields, KeepField, KeepKind, Role, Signal, Source,
    split_range,
};
use crate::capture::{Error, Options};

const MAX_COLUMNS: usize = 4096;
const MAX_LABELS: usize = 128;
const MAX_REMEMBERED_LEN: usize = 256;

fn radix(cell: &str) -> Option<u32> {
    const NAMES: [(&str, u32); 8] = [
        ("hex", 16),
        ("hexadecimal", 16),
        ("binary", 2),
        ("bin", 2),
        ("octal", 8),
        ("unsigned", 10),
        ("signed", 10),
        ("decimal", 10),
    ];
    let word = cell.trim_end_matches('.').rsplit([' ', '-']).next()?;
    let found = NAMES
        .iter()
        .find(|(name, _)| word.eq_ignore_ascii_case(name));
    found.map(|&(_, radix)| radix)
}

/// Vivado's second row, which says how each column is printed.
pub fn is_radix_row(cells: &[&str]) -> bool {
    let is_word = |cell: &&&str| !cell.starts_with(|c: char| c.is_ascii_digit());
    let words = || cells.iter().filter(is_word);
    2 * words().count() > cells.len()
        && 2 * words().filter_map(|cell| radix(cell)).count() > cells.len()
}

/// The table under the first row of names that includes a bus.
pub fn under_header(
    sample: &[Line],
    lines: &[&str],
    options: &Options,
) -> Result<Option<Table>, Error> {
    let headers = sample.iter().enumerate().filter_map(|(index, line)| {
        let text = line.commented().unwrap_or(&line.text);
        let separator = [',', ';', '\t', '|']
            .into_iter()
            .filter(|&c| text.contains(c))
            .max_by_key(|&c| text.matches(c).count());
        let header = split(text, separator);
        let is_header = (2..=MAX_COLUMNS).contains(&header.len())
            && !header
                .iter()
                .any(|cell| cell.starts_with(|c: char| c.is_ascii_digit()) || cell.contains('='))
            && header.iter().any(|name| is_data(name, options));
        is_header.then_some((index, separator, header))
    });
    for (index, separator, names) in headers.take(8) {
        let below = sample[index + 1..].iter().take(4);
        let mut below = below.map(|line| split(&line.text, separator));
        let radixes = below.find(|cells| is_radix_row(cells)).unwrap_or_default();
        let cells = Cells::Separated {
            separator,
            header: names.iter().map(|&name| name.to_owned()).collect(),
            header_line: sample[index].number,
        };
        if let Some(table) = table(cells, &names, &radixes, lines, options)? {
            return Ok(Some(table));
        }
    }
    Ok(None)
}

fn is_data(name: &str, options: &Options) -> bool {
    Role::of(name) == Some(Role::Data) || options.buses.iter().any(|choice| choice.wires(name))
}

/// The roles of recent words, since a log has the same on every line.
#[derive(Clone, Debug, Default)]
pub struct Roles(FxHashMap<Box<str>, Option<Role>>);

impl Roles {
    fn of(&mut self, word: &str) -> Option<Role> {
        if let Some(&role) = self.0.get(word) {
            return role;
        }
        if self.0.len() == MAX_COLUMNS {
            self.0.clear();
        }
        let role = Role::of(word);
        self.0
            .extend((word.len() <= MAX_REMEMBERED_LEN).then(|| (word.into(), role)));
        role
    }
}

/// The signals named on a line such as `tdata=0x12 tkeep: ff tlast`, with their values.
pub fn labelled_values<'a>(
    text: &str,
    tokens: &[Token<'a>],
    roles: &mut Roles,
) -> Vec<(&'a str, &'a str)> {
    let labels = tokens
        .iter()
        .enumerate()
        .filter(|(_, token)| token.digits == 0);
    let pairs = labels.filter_map(|(index, token)| {
        let role = roles.of(token.text)?;
        let range_words = if text[token.end()..].starts_with('[') {
            2
        } else {
            0
        };
        let value = tokens
            .get(index + 1 + range_words)
            .filter(|value| value.digits > 0 || roles.of(value.text).is_none())
            .map(|value| value.text);
        Some((token.text, value.or((role != Role::Data).then_some("1"))?))
    });
    pairs.collect()
}

/// The table of a dump that names its signals on every line.
pub fn labelled(lines: &[&str], options: &Options) -> Result<Option<Table>, Error> {
    let mut names: Vec<&str> = Vec::new();
    let mut roles = Roles::default();
    for values in lines
        .iter()
        .map(|line| labelled_values(line, &tokens(line), &mut roles))
    {
        let is_beat = values.iter().any(|(name, value)| {
            is_data(name, options) && value.contains(|c: char| c.is_ascii_digit())
        });
        for (name, _) in values.into_iter().filter(|_| is_beat) {
            if names.len() < MAX_LABELS
                && !names.iter().any(|known| known.eq_ignore_ascii_case(name))
            {
                names.push(name);
            }
        }
    }
    if names.len() < 2 {
        return Ok(None);
    }
    let cells = Cells::Labelled(names.iter().map(|&name| name.to_owned()).collect());
    table(cells, &names, &[], lines, options)
}

/// What the first rows show of each column.
struct Columns<'a> {
    signals: &'a [Signal],
    radixes: &'a [&'a str],
    rows: &'a [Vec<&'a str>],
    /// The width that the user gave.
    lanes: Option<usize>,
}

impl Columns<'_> {
    fn radix(&self, column: usize) -> Option<u32> {
        self.radixes.get(column).and_then(|cell| radix(cell))
    }
}

impl Fields for Columns<'_> {
    fn data(&self, column: usize, is_whole: bool) -> Option<Field> {
        let (signal, seen) = (
            &self.signals[column],
            data_field(column, self.rows, self.radix(column)),
        );
        let stated = (self.lanes.filter(|_| is_whole)).or(signal.width.map(|bits| bits / 8));
        // SignalTap also lists each bit of a bus.
        let is_bit = stated.is_none() && signal.name.ends_with(']') && seen.len == 1;
        (!is_bit).then_some(Field {
            len: stated.unwrap_or(seen.len),
            ..seen
        })
    }

    fn keep(&self, column: usize, kind: KeepKind, lanes: usize) -> Option<KeepField> {
        let radix = self.radix(column);
        let is_open = radix.is_none() && kind == KeepKind::Mask;
        let seen = is_open.then(|| keep_field(column, self.rows, lanes));
        let is_binary = |row: &Vec<&str>| lanes > 2 && row[column].len() == lanes;
        let radix = radix.unwrap_or(if self.rows.iter().any(is_binary) {
            2
        } else {
            16
        });
        seen.flatten().or(Some(KeepField {
            column,
            radix,
            kind,
        }))
    }
}

fn table(
    cells: Cells,
    names: &[&str],
    radixes: &[&str],
    lines: &[&str],
    options: &Options,
) -> Result<Option<Table>, Error> {
    let mut rows: Vec<_> = lines.iter().filter_map(|line| cells.of(line)).collect();
    rows.retain(|row| row != names && !is_radix_row(row));
    let signal = |&label: &&str| {
        let (name, range) = split_range(label);
        Signal {
            name: name.to_owned(),
            label: format!("{:.120}", label.rsplit('/').next().unwrap_or_default()),
            width: range.map(|(_, width)| width),
            low_bit: range.map_or(0, |(low, _)| low),
            ..Signal::default()
        }
    };
    let signals: Vec<_> = names.iter().map(signal).collect();
    let columns = Columns {
        signals: &signals,
        radixes,
        rows: &rows,
        lanes: options.bus_bytes,
    };
    let buses = bus::find(&signals, &columns, Source::Table, &options.buses)?;
    let Some(first) = buses.first() else {
        return Ok(None);
    };
    let clock = match &options.clock {
        Some(name) => Some(bus::signal_named(&signals, name)?),
        None => (0..names.len()).find(|&column| {
            bus::is_clock(&signals[column]) && has_several_rows_a_cycle(column, first, &rows)
        }),
    };
    let is_window = |name: &&str| name.eq_ignore_ascii_case("sample in window");
    Ok(Some(Table {
        cells,
        buses,
        window: names.iter().position(is_window),
        clock: clock.map(|column| (column, false)),
        roles: Roles::default(),
    }))
}

/// Whether the bus follows the clock in this column. An analyser may also probe a slower one.
fn has_several_rows_a_cycle(clock: usize, bus: &Bus, rows: &[Vec<&str>]) -> bool {
    let columns = bus.columns();
    let (mut fit, mut edges) = (ClockFit::new(columns.len()), Edges::default());
    for (time, [before, now]) in (0..).zip(rows.array_windows()) {
        if [level(before[clock]), level(now[clock])] == [Some(false), Some(true)] {
            edges.rise(time);
        }
        for (index, &column) in columns.iter().enumerate() {
            if before[column] != now[column] {
                fit.change(index, time, edges);
            }
        }
    }
    fit.period().is_some() && fit.fits()
}
