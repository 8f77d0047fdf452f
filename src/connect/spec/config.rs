//! The configuration file: `[[qp]]` and `[[mr]]` tables with the fields of `--qp` and `--mr`.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::fields::Fields;
use super::{QpSpec, RegionSpec};

const FORMAT_VERSION: &str = "1";

/// All that the user has stated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    pub qps: Vec<QpSpec>,
    pub regions: Vec<RegionSpec>,
}

type Value<'a> = Spanned<DeValue<'a>>;

/// A byte offset in the text, and what is wrong there.
type Fault = (usize, String);

impl Declared {
    /// Adds the tables of a configuration file. An error begins with its line.
    pub fn read_toml(&mut self, text: &str) -> Result<(), String> {
        self.read_tables(text).map_err(|(offset, why)| {
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|byte| *byte == b'\n')
                .count();
            format!("line {line}: {why}")
        })
    }

    fn read_tables(&mut self, text: &str) -> Result<(), Fault> {
        let document = DeTable::parse(text).map_err(|error| {
            (
                error.span().map_or(0, |span| span.start),
                error.message().to_owned(),
            )
        })?;
        for (name, value) in document.get_ref() {
            match name.get_ref().to_lowercase().as_str() {
                "qp" => self
                    .qps
                    .extend(read_all(value, QpSpec::KEYS, QpSpec::from_fields)?),
                "mr" => {
                    self.regions
                        .extend(read_all(value, RegionSpec::KEYS, RegionSpec::from_fields)?)
                }
                "version" if as_text(value)? == FORMAT_VERSION => {}
                "version" => {
                    return Err((
                        name.span().start,
                        format!("this release reads version {FORMAT_VERSION}"),
                    ));
                }
                other => {
                    return Err((
                        name.span().start,
                        format!("unknown name '{other}'; the tables are [[qp]] and [[mr]]"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Refuses a QPN or a key that stands twice.
    pub fn validate(&self) -> Result<(), String> {
        if let Some(qpn) = repeated(self.qps.iter().map(|qp| qp.qpn)) {
            return Err(format!("--qp: qpn={qpn} is declared twice"));
        }
        match repeated(self.regions.iter().map(|region| region.rkey)) {
            Some(rkey) => Err(format!("--mr: rkey={rkey:#x} is declared twice")),
            None => Ok(()),
        }
    }
}

fn repeated<T: Copy + Eq + std::hash::Hash>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = std::collections::HashSet::new();
    items.find(|item| !seen.insert(*item))
}

/// Reads `[[name]]` tables, or a single `[name]`.
fn read_all<T>(
    value: &Value<'_>,
    keys: &[&'static str],
    read: fn(&Fields) -> Result<T, String>,
) -> Result<Vec<T>, Fault> {
    let tables = match value.get_ref() {
        DeValue::Array(tables) => tables.iter().collect(),
        _ => vec![value],
    };
    let read_one = |value: &Value<'_>| {
        let here = |why: String| (value.span().start, why);
        let table = value
            .get_ref()
            .as_table()
            .ok_or_else(|| here("expected a table, such as [[qp]]".to_owned()))?;
        let pairs = table
            .iter()
            .map(|(name, value)| Ok((name.get_ref().as_ref(), as_text(value)?)));
        read(&Fields::new(pairs.collect::<Result<Vec<_>, Fault>>()?, keys).map_err(here)?)
            .map_err(here)
    };
    tables.into_iter().map(read_one).collect()
}

/// Integers are read from their digits, since addresses need all 64 bits and TOML's have 63.
fn as_text(value: &Value<'_>) -> Result<String, Fault> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        other => Err((
            value.span().start,
            format!(
                "expected an integer or a string, not a {}",
                other.type_str()
            ),
        )),
    }
}
