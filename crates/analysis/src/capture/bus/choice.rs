//! The buses that the user names.

use std::str::FromStr;

use super::names::{Role, Signal, split_range};
use crate::capture::Error;

/// How many names a message lists.
const MAX_LISTED: usize = 8;

/// One `--bus` option: a bus, or the buses of one link joined with `+`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BusChoice {
    pub(super) text: String,
    pub(super) parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// The buses whose data signal has this in its name.
    Named(String),
    /// A bus signal by signal: `data=probe4,valid=probe0`.
    Wired(Vec<(Role, String)>),
}

impl FromStr for BusChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split('+').map(|part| Part::parse(part.trim()));
        Ok(BusChoice {
            text: text.to_owned(),
            parts: parts.collect::<Result<_, _>>()?,
        })
    }
}

impl Part {
    fn parse(text: &str) -> Result<Part, String> {
        if text.is_empty() {
            return Err("a name is missing".to_owned());
        }
        if !text.contains('=') {
            return Ok(Part::Named(split_range(text).0.to_ascii_lowercase()));
        }
        let mut wires: Vec<(Role, String)> = Vec::new();
        for wire in text.split(',') {
            let (key, name) = wire
                .split_once('=')
                .ok_or(format!("`{wire}` is not ROLE=SIGNAL"))?;
            let role = Role::of(key).ok_or(format!(
                "`{key}` is not one of data, keep, last_be, empty, control, first, last, valid, ready, enable and error"
            ))?;
            if wires.iter().any(|(known, _)| *known == role) {
                return Err(format!("`{key}` is given twice"));
            }
            wires.push((role, name.trim().to_owned()));
        }
        match wires.iter().any(|(role, _)| *role == Role::Data) {
            true => Ok(Part::Wired(wires)),
            false => Err("data=SIGNAL is missing".to_owned()),
        }
    }
}

impl BusChoice {
    /// Whether it names this signal as a part of a bus.
    pub(crate) fn wires(&self, label: &str) -> bool {
        self.parts.iter().any(|part| match part {
            Part::Wired(wires) => {
                (wires.iter()).any(|(_, wanted)| is_called(split_range(label).0, wanted))
            }
            Part::Named(_) => false,
        })
    }
}

/// The user may leave out the first scopes of a name, and its range.
pub fn is_called(name: &str, wanted: &str) -> bool {
    let wanted = split_range(wanted).0;
    let scopes = name
        .len()
        .checked_sub(wanted.len())
        .and_then(|len| name.split_at_checked(len));
    scopes.is_some_and(|(scopes, rest)| {
        rest.eq_ignore_ascii_case(wanted)
            && (scopes.is_empty() || scopes.ends_with(['.', '/', '|']))
    })
}

/// The outermost signal with this name.
pub fn signal_named(signals: &[Signal], wanted: &str) -> Result<usize, Error> {
    let mut found: Vec<_> = (0..signals.len())
        .filter(|&at| is_called(&signals[at].name, wanted))
        .collect();
    let depth = found.iter().map(|&at| signals[at].depth).min();
    found.retain(|&at| Some(signals[at].depth) == depth);
    match found[..] {
        [] => Err(Error::new(format!("no signal is named `{wanted}`"))),
        [only] => Ok(only),
        _ => Err(Error::new(format!(
            "several signals are named `{wanted}`: {}; give more of its path",
            listed(found.iter().map(|&at| &*signals[at].name))
        ))),
    }
}

/// The first names, and how many more there are.
pub fn listed<'a>(mut names: impl Iterator<Item = &'a str>) -> String {
    let first = Vec::from_iter(names.by_ref().take(MAX_LISTED)).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
