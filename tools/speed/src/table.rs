//! The results, as a Markdown table and as JSON.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Spread {
    median: f64,
    least: f64,
    greatest: f64,
}

impl FromIterator<f64> for Spread {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Spread {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Spread {
            median: values[values.len() / 2],
            least: values[0],
            greatest: values[values.len() - 1],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Spread {
            median,
            least,
            greatest,
        } = self;
        let places = (2.0 - median.max(0.1).log10().floor().max(0.0)).max(0.0) as usize;
        write!(
            f,
            "{median:.places$} ({least:.places$}–{greatest:.places$})"
        )
    }
}

#[derive(Debug, Serialize)]
struct Row {
    work: String,
    unit: &'static str,
    ours: Spread,
    beside: &'static str,
    theirs: Spread,
    ratio: Spread,
    target: Target,
    met: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct Table {
    rounds: u32,
    rows: Vec<Row>,
    /// Figures that are no ratio.
    sizes: Vec<(String, u64)>,
}

impl Table {
    pub fn new(rounds: u32) -> Table {
        println!(
            "| Work | Unit | softroce | Beside | Its figure | Ratio | Target |\n|---|---|---|---|---|---|---|"
        );
        Table {
            rounds,
            rows: Vec::new(),
            sizes: Vec::new(),
        }
    }

    /// Runs `round`, which measures every side once, and gives a series for each of its figures.
    pub fn repeat<const N: usize>(
        &self,
        mut round: impl FnMut() -> Result<[f64; N]>,
    ) -> Result<[Vec<f64>; N]> {
        let rounds = (0..self.rounds)
            .map(|_| round())
            .collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|figure| {
            rounds.iter().map(|round| round[figure]).collect()
        }))
    }

    /// The ratio is taken round by round, so that a change in the machine's load hits both sides.
    pub fn add(
        &mut self,
        work: &str,
        unit: &'static str,
        ours: &[f64],
        (beside, theirs): (&'static str, &[f64]),
        target: Target,
    ) {
        let ratio: Spread = ours
            .iter()
            .zip(theirs)
            .map(|(ours, theirs)| ours / theirs)
            .collect();
        let (met, goal) = match target {
            Target::AtLeast(least) => (Some(ratio.median >= least), format!("≥ {least}")),
            Target::AtMost(most) => (Some(ratio.median <= most), format!("≤ {most}")),
            Target::None => (None, String::new()),
        };
        let [ours, theirs] = [ours, theirs].map(|series| series.iter().copied().collect());
        let missed = if met == Some(false) {
            ", **missed**"
        } else {
            ""
        };
        println!("| {work} | {unit} | {ours} | {beside} | {theirs} | {ratio} | {goal}{missed} |");
        self.rows.push(Row {
            work: work.to_owned(),
            unit,
            ours,
            beside,
            theirs,
            ratio,
            target,
            met,
        });
    }

    pub fn add_size(&mut self, what: &str, bytes: u64) {
        println!("| {what} | bytes | {bytes} | | | | |");
        self.sizes.push((what.to_owned(), bytes));
    }

    pub fn write_json(&self, path: &Path) -> Result<()> {
        Ok(std::fs::write(path, serde_json::to_vec_pretty(self)?)?)
    }
}
