//! `softroce check`: every mistake in a capture, in one pass.

use std::path::PathBuf;

use super::declared::DeclaredArgs;
use super::exit::{Outcome, print};
use super::input::{InputArgs, input_name};
use super::output::Outputs;
use super::policy::{PolicyArgs, exit_for};
use crate::capture;
use crate::device::replay::observe;
use crate::diagnose::{Analyser, Options};
use crate::report::findings::{Input, cases, json, terminal};
use crate::wire::ROCE_PORT;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A capture or a text dump, or - for standard input
    file: PathBuf,

    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Also write the findings as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// The UDP destination port that counts as RoCE v2
    #[arg(long, value_name = "PORT", default_value_t = ROCE_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    udp_port: u16,

    #[command(flatten)]
    declared: DeclaredArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: Args) -> Outcome {
    let policy = args.policy.policy();
    let mut analyser = Analyser::new(Options {
        declared: args.declared.load()?,
        udp_port: args.udp_port,
    });
    let mut outputs = Outputs::default().sparing(&args.file);
    let junit = outputs.open("--junit", args.junit.as_deref())?;
    let name = input_name(&args.file);
    let unreadable = |error: capture::Error| terminal::escaped(&format!("{name}: {error}"));
    let mut reader = args.input.open(&args.file).map_err(unreadable)?;
    while let Some(record) = reader.next_record().map_err(unreadable)? {
        observe(&mut analyser, &record);
    }
    let (report, input) = (analyser.finish(), Input::of(reader, name));
    print(|out| match args.json {
        true => json::write(out, &json::Document::new(&report, &input, &policy)),
        false => terminal::write_report(out, &report, &input, &policy),
    })?;
    if let Some(file) = junit {
        file.write(|out| cases::suite("check", &report, &input, &policy).write(out))?;
    }
    Ok(exit_for(&report, &policy))
}
