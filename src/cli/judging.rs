//! What `check` and `replay` share: their input, their options and their reports.

use std::net::IpAddr;
use std::path::PathBuf;

use super::declared::DeclaredArgs;
use super::exit::{Failure, Outcome, print};
use super::input::{InputArgs, input_name, is_standard_input};
use super::output::{Output, Outputs};
use super::policy::{PolicyArgs, exit_for};
use crate::capture::{self, Reader, Rereadable, Rotation};
use crate::connect::spec::{Declared, SenderSpec, parse_port};
use crate::diagnose::Options;
use crate::offline::links::Links;
use crate::replay::{Counts, Replayed, Sink};
use crate::report::annotated::Annotator;
use crate::report::findings::{Input, Policy, cases, json, terminal};
use crate::report::html::{self, Timeline};
use crate::wire::ROCE_PORT;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A capture, a text dump or a waveform, or - for standard input. Several files are one rotated capture
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Also write the findings as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Also write one page with the findings, a ladder diagram and PSN over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Also write the capture as pcapng, with the findings as comments for Wireshark
    #[arg(long, value_name = "FILE")]
    annotated: Option<PathBuf>,

    /// The UDP destination port that counts as RoCE v2
    #[arg(long, value_name = "PORT", default_value_t = ROCE_PORT, value_parser = parse_port)]
    udp_port: u16,

    /// How the sender is set up, to judge its recovery by: retry=7,rnr-retry=7,timeout=14,patience=5s
    ///
    /// Without it, the settings that a recording notes are used.
    #[arg(long, value_name = "SPEC")]
    sender: Option<SenderSpec>,

    #[command(flatten)]
    declared: DeclaredArgs,

    #[command(flatten)]
    policy: PolicyArgs,

    #[command(flatten)]
    input: InputArgs,
}

/// A capture that has been read once.
#[derive(Debug)]
pub struct Judged {
    pub links: Links,
    input: Input,
    policy: Policy,
    source: Source,
    prints_json: bool,
    junit: Option<Output>,
    html: Option<Output>,
    annotated: Option<Output>,
}

#[derive(Debug)]
enum Source {
    Single {
        path: PathBuf,
        arguments: InputArgs,
        kept: Option<Rereadable>,
    },
    Rotated(Rotation),
}

impl Source {
    fn new(
        mut paths: Vec<PathBuf>,
        arguments: InputArgs,
        will_reread: bool,
    ) -> Result<Source, Failure> {
        if paths.len() == 1 {
            let path = paths.remove(0);
            let kept = will_reread.then(|| InputArgs::keep(&path)).transpose();
            let kept = kept.map_err(|error| escaped(format!("{}: {error}", input_name(&path))))?;
            return Ok(Source::Single {
                path,
                arguments,
                kept,
            });
        }
        if paths.iter().any(|path| is_standard_input(path)) {
            return Err("standard input (-) cannot be one of several files".into());
        }
        let rotation = Rotation::of(&paths, &arguments.options());
        rotation.map(Source::Rotated).map_err(escaped)
    }

    fn name(&self) -> String {
        match self {
            Source::Single { path, .. } => input_name(path),
            Source::Rotated(rotation) => rotation.name(),
        }
    }

    fn open(&self) -> Result<Reader<'static>, Failure> {
        let reader = match self {
            Source::Single {
                kept: Some(kept),
                arguments,
                ..
            } => kept.rewound().and_then(|file| arguments.read(file)),
            Source::Single {
                path, arguments, ..
            } => arguments.open(path),
            Source::Rotated(rotation) => Ok(InputArgs::read_rotation(rotation)),
        };
        reader.map_err(|error| self.unreadable(&error))
    }

    fn unreadable(&self, error: &capture::Error) -> Failure {
        match self {
            Source::Single { .. } => escaped(format!("{}: {error}", self.name())),
            Source::Rotated(_) => escaped(error),
        }
    }
}

fn escaped(message: impl ToString) -> Failure {
    terminal::escaped(&message.to_string()).into()
}

impl Args {
    /// The declared numbers, and a guard for the command's files that spares its inputs.
    pub fn prepare(&mut self) -> Result<(Declared, Outputs), Failure> {
        let mut outputs = Outputs::default();
        let files = self.files.iter().map(PathBuf::as_path);
        (files.chain(self.declared.config())).try_for_each(|path| outputs.spare(path))?;
        let mut declared = std::mem::take(&mut self.declared).load()?;
        declared.bench.sender = self.sender.or(declared.bench.sender);
        Ok((declared, outputs))
    }

    pub fn judge(
        self,
        declared: Declared,
        mut outputs: Outputs,
        will_reread: bool,
    ) -> Result<Judged, Failure> {
        let options = Options {
            declared,
            udp_port: self.udp_port,
        };
        let junit = outputs.open("--junit", self.junit.as_deref())?;
        let html = outputs.open("--html", self.html.as_deref())?;
        let annotated = outputs.open("--annotated", self.annotated.as_deref())?;
        let will_reread = will_reread || html.is_some() || annotated.is_some();
        let source = Source::new(self.files, self.input, will_reread)?;
        let mut reader = source.open()?;
        let links = Links::analyse(&mut reader, &options);
        Ok(Judged {
            links: links.map_err(|error| source.unreadable(&error))?,
            input: Input::of(reader, source.name()),
            policy: self.policy.policy(),
            source,
            prints_json: self.json,
            junit,
            html,
            annotated,
        })
    }
}

impl Judged {
    /// What came of each link that was replayed.
    pub fn replay(
        &mut self,
        only: Option<IpAddr>,
        sink: &mut dyn Sink,
    ) -> Result<Vec<(usize, Replayed)>, Failure> {
        Ok(self.links.replay(|| self.source.open(), only, sink)??)
    }

    pub fn report(mut self, command: &str, replay: Option<Counts>) -> Outcome {
        self.input.replay = replay;
        let report = self.links.report(&mut self.input);
        let report = &report.map_err(|error| self.source.unreadable(&error))?;
        let (links, input, policy) = (&self.links, &self.input, &self.policy);
        let reader = |link| links.reader(link, || self.source.open());
        print(|out| match self.prints_json {
            true => json::write(out, &json::Document::new(report, input, policy)),
            false => terminal::write_report(out, report, input, policy),
        })?;
        if let Some(file) = self.junit {
            file.write(|out| cases::suite(command, report, input, policy).write(out))?;
        }
        if let Some(file) = self.annotated {
            let readers = (0..links.analyses.len()).map(reader);
            let mut readers = readers.collect::<Result<Vec<_>, _>>()?;
            file.write(|out| {
                let mut annotator = Annotator::new(out, report, input, policy)?;
                for (analysis, reader) in links.analyses.iter().zip(&mut readers) {
                    analysis.revisit(reader, |visit| annotator.write(visit))?;
                }
                annotator.finish(readers[0].listened_until())
            })?;
        }
        if let Some(file) = self.html {
            let mut timelines = Vec::from_iter(links.analyses.iter().map(Timeline::new));
            for (link, timeline) in timelines.iter_mut().enumerate() {
                links.analyses[link].revisit(&mut reader(link)?, |visit| {
                    timeline.take(visit);
                    Ok::<(), Failure>(())
                })?;
            }
            file.write(|out| html::write(out, report, input, policy, &timelines))?;
        }
        Ok(exit_for(report, policy))
    }
}
