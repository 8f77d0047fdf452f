//! What `check` and `replay` share: their input, their options and their reports.

use std::path::{Path, PathBuf};

use super::declared::DeclaredArgs;
use super::exit::{Failure, Outcome, print};
use super::input::{InputArgs, input_name};
use super::output::{Output, Outputs};
use super::policy::{PolicyArgs, exit_for};
use crate::capture::{self, Reader, Rereadable};
use crate::connect::spec::parse_port;
use crate::device::inspection::Survey;
use crate::device::replay::Counts;
use crate::diagnose::Options;
use crate::report::annotated::Annotator;
use crate::report::findings::{Input, Policy, cases, json, terminal};
use crate::report::html::{self, Timeline};
use crate::wire::ROCE_PORT;

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// A capture or a text dump, or - for standard input
    file: PathBuf,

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
    pub survey: Survey,
    input: Input,
    policy: Policy,
    source: Source,
    prints_json: bool,
    junit: Option<Output>,
    html: Option<Output>,
    annotated: Option<Output>,
}

#[derive(Debug)]
struct Source {
    path: PathBuf,
    arguments: InputArgs,
    kept: Option<Rereadable>,
}

impl Source {
    fn open(&self) -> Result<Reader<'static>, Failure> {
        let reader = match &self.kept {
            Some(kept) => kept.rewound().and_then(|file| self.arguments.read(file)),
            None => self.arguments.open(&self.path),
        };
        reader.map_err(|error| unreadable(&self.path, &error))
    }
}

fn unreadable(path: &Path, error: &capture::Error) -> Failure {
    terminal::escaped(&format!("{}: {error}", input_name(path))).into()
}

impl Args {
    /// For a command's own files, which must not be the input either.
    pub fn outputs(&self) -> Outputs {
        let inputs = [self.file.as_path()]
            .into_iter()
            .chain(self.declared.config());
        inputs.fold(Outputs::default(), Outputs::sparing)
    }

    pub fn judge(self, mut outputs: Outputs, will_reread: bool) -> Result<Judged, Failure> {
        let options = Options {
            declared: self.declared.load()?,
            udp_port: self.udp_port,
        };
        let junit = outputs.open("--junit", self.junit.as_deref())?;
        let html = outputs.open("--html", self.html.as_deref())?;
        let annotated = outputs.open("--annotated", self.annotated.as_deref())?;
        let kept = (will_reread || html.is_some() || annotated.is_some())
            .then(|| InputArgs::keep(&self.file))
            .transpose()
            .map_err(|error| unreadable(&self.file, &error))?;
        let source = Source {
            path: self.file,
            arguments: self.input,
            kept,
        };
        let mut reader = source.open()?;
        let survey = Survey::of(&mut reader, options);
        Ok(Judged {
            survey: survey.map_err(|error| unreadable(&source.path, &error))?,
            input: Input::of(reader, input_name(&source.path)),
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
    pub fn reread(&self) -> Result<Reader<'static>, Failure> {
        self.source.open()
    }

    pub fn report(mut self, command: &str, replay: Option<Counts>) -> Outcome {
        self.input.replay = replay;
        let (survey, input, policy) = (&self.survey, &self.input, &self.policy);
        let report = &survey.report;
        print(|out| match self.prints_json {
            true => json::write(out, &json::Document::new(report, input, policy)),
            false => terminal::write_report(out, report, input, policy),
        })?;
        if let Some(file) = self.junit {
            file.write(|out| cases::suite(command, report, input, policy).write(out))?;
        }
        if let Some(file) = self.annotated {
            let mut reader = self.source.open()?;
            file.write(|out| {
                let mut annotator = Annotator::new(out, report, input, policy)?;
                survey.revisit(&mut reader, |visit| annotator.write(visit))
            })?;
        }
        if let Some(file) = self.html {
            let mut timeline = Timeline::new(survey);
            survey.revisit(&mut self.source.open()?, |visit| {
                timeline.take(visit);
                Ok::<(), Failure>(())
            })?;
            file.write(|out| html::write(out, survey, input, policy, &timeline))?;
        }
        Ok(exit_for(report, policy))
    }
}
