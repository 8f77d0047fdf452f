//! Runs the rows and prints the table.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::lab::Lab;
use crate::trial::Trial;
use crate::wait;

type Body = dyn Fn(&Trial<'_>) -> Result<()> + Sync;

pub struct Row {
    pub name: String,
    /// Part of `--quick`.
    pub quick: bool,
    body: Box<Body>,
}

impl Row {
    /// `name` is `subject/detail`.
    pub fn new(
        name: impl Into<String>,
        body: impl Fn(&Trial<'_>) -> Result<()> + Sync + 'static,
    ) -> Row {
        Row {
            name: name.into(),
            quick: false,
            body: Box::new(body),
        }
    }

    pub fn quick(self) -> Row {
        self.quick_if(true)
    }

    pub fn quick_if(self, quick: bool) -> Row {
        Row { quick, ..self }
    }
}

/// The error with which a row says why it cannot run on this machine.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    Passed,
    Failed,
    Skipped,
}

/// The row's mark and what there is to say. The calling thread stays in the lab's namespace.
fn attempt(lab: &Lab, row: &Row) -> Result<(Mark, String)> {
    lab.enter()?;
    let trial = Trial::new(lab, &row.name)?;
    let result = catch_unwind(AssertUnwindSafe(|| (row.body)(&trial)))
        .unwrap_or_else(|_| Err(anyhow!("the row panicked")));
    Ok(match result {
        Ok(()) => (Mark::Passed, trial.notes()),
        Err(skip) if skip.is::<Skip>() => (Mark::Skipped, skip.to_string()),
        Err(error) => (Mark::Failed, format!("{error:#}\n{}", trial.log_tails())),
    })
}

/// Whether no row failed.
pub fn run(lab: &Lab, rows: &[Row]) -> Result<bool> {
    let width = rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
    let mut marks = Vec::new();
    for row in rows {
        anyhow::ensure!(!wait::is_interrupted(), "interrupted");
        let start = Instant::now();
        let (mark, words) = thread::scope(|scope| scope.spawn(|| attempt(lab, row)).join())
            .map_err(|_| anyhow!("the runner panicked"))??;
        let label = ["ok", "FAILED", "skipped"][mark as usize];
        let seconds = start.elapsed().as_secs_f32();
        println!("{:width$}  {label:7} {seconds:5.1} s  {words}", row.name);
        marks.push(mark);
        lab.mend()?;
    }
    for (row, _) in (rows.iter().zip(&marks)).filter(|(_, mark)| **mark == Mark::Failed) {
        println!("failed: {}", row.name);
    }
    println!("{}", closing_line(&marks));
    Ok(!marks.contains(&Mark::Failed))
}

fn closing_line(marks: &[Mark]) -> String {
    let count = |wanted| marks.iter().filter(|mark| **mark == wanted).count();
    let line = format!(
        "{} passed, {} failed",
        count(Mark::Passed),
        count(Mark::Failed)
    );
    match count(Mark::Skipped) {
        0 => line,
        skipped => format!("{line}, {skipped} skipped"),
    }
}
