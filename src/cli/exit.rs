//! Exit codes, and how a command that cannot go on says so.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use crate::link::Problem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Clean = 0,
    /// Errors or differences were found.
    Faults = 1,
    /// Bad usage, or input that cannot be read.
    Unusable = 2,
    /// No RoCE packet, and nothing else to report.
    NoRoce = 3,
    /// As a shell has them.
    CannotExecute = 126,
    NoSuchProgram = 127,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> ExitCode {
        ExitCode::from(exit as u8)
    }
}

/// Why a command could not do its job. Anything printable becomes one through `?`.
#[derive(Debug)]
pub struct Failure(String);

impl<E: Display> From<E> for Failure {
    fn from(error: E) -> Failure {
        Failure(error.to_string())
    }
}

impl Failure {
    pub fn into_message(self) -> String {
        self.0
    }

    /// On one line, unless the fix has several.
    pub fn with_fix(problem: Problem) -> Failure {
        let fix = problem.fix();
        Failure(fix.map_or_else(|| problem.to_string(), |fix| format!("{problem}; {fix}")))
    }
}

pub type Outcome = Result<Exit, Failure>;

/// Parses the arguments and runs the command. Bad usage gets one line.
pub fn run<Arguments: clap::Parser>(
    words: impl IntoIterator<Item = std::ffi::OsString>,
    command: impl FnOnce(Arguments) -> Outcome,
) -> Exit {
    if std::env::var_os("RUST_LOG").is_some() {
        crate::report::log::to_stderr();
    }
    let outcome = match Arguments::try_parse_from(words) {
        Ok(arguments) => command(arguments),
        Err(error) if is_help(&error) => error.exit(),
        Err(error) => Err(one_line(&error)),
    };
    outcome.unwrap_or_else(|Failure(message)| {
        anstream::eprintln!("error: {message}");
        Exit::Unusable
    })
}

/// Writes to standard output. A reader that stops early, as `head` does, is no failure.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::new(anstream::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

fn is_help(error: &clap::Error) -> bool {
    use clap::error::ErrorKind::*;
    matches!(
        error.kind(),
        DisplayHelp | DisplayVersion | DisplayHelpOnMissingArgumentOrSubcommand
    )
}

pub fn one_line(error: &clap::Error) -> Failure {
    let text = error.to_string();
    let lines = text
        .trim_start_matches("error: ")
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let lines: Vec<_> = lines
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .collect();
    Failure(lines.join(" ").replace(" tip: ", "; "))
}
