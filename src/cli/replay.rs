//! `softroce replay`: the recorded requests to our engine, and its answers beside the recorded ones.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::exit::{Failure, Outcome};
use super::judging;
use super::output::Output;
use crate::capture::{Record, Writer};
use crate::connect::spec::parse_address;
use crate::offline::links;
use crate::replay::Sink;
use crate::target::ServedRegion;
use crate::wire::Start;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Stand in only for the host with this address [default: for every host]
    #[arg(long = "as", value_name = "ADDRESS", value_parser = parse_address)]
    only: Option<IpAddr>,

    /// Write our answers as pcapng
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    /// Write what the requests leave in each host's regions into this directory
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,

    #[command(flatten)]
    common: judging::Args,
}

struct Files<'a> {
    answers: Option<Writer<&'a mut dyn Write>>,
    dump: Option<&'a Path>,
    /// How often each host has had a region with this key and address.
    dumped: HashMap<(IpAddr, u32, u64), u32>,
}

impl Sink for Files<'_> {
    fn answer(&mut self, time: Duration, frame: &[u8]) -> io::Result<()> {
        let record = Record {
            time: Some(time),
            ..Record::new(Start::Ethernet, frame)
        };
        (self.answers.iter_mut()).try_for_each(|writer| writer.write(&record))
    }

    fn region(&mut self, host: IpAddr, region: &ServedRegion) -> io::Result<()> {
        let Some(all) = self.dump else {
            return Ok(());
        };
        let spec = &region.plan.spec;
        let times = self.dumped.entry((host, spec.rkey, spec.va)).or_default();
        *times += 1;
        let directory = match times {
            1 => all.join(host.to_string()),
            _ => all.join(format!("{host}-{times}")),
        };
        (std::fs::create_dir_all(&directory)
            .and_then(|()| crate::region_files::dump_parts(region, &directory)))
        .map(drop)
        .map_err(|error| io::Error::other(format!("--dump {}: {error}", directory.display())))
    }
}

pub fn run(mut args: Args) -> Outcome {
    let (declared, mut outputs) = args.common.prepare()?;
    let dumps = outputs.regions(&declared)?;
    let pcap = outputs.open("--pcap", args.pcap.as_deref())?;
    (args.dump.iter()).try_for_each(|directory| outputs.dump_directory(directory))?;
    let mut judged = args.common.judge(declared, outputs, true)?;
    if judged.links.analyses.len() > 1 && !dumps.is_empty() {
        return Err("--mr dump= takes the writes of one link, and the input has several; choose one with --bus".into());
    }
    let mut play = |out: Option<&mut dyn Write>| -> Result<_, Failure> {
        let mut files = Files {
            answers: out.map(|out| Writer::new(out as _, &[])).transpose()?,
            dump: args.dump.as_deref(),
            dumped: HashMap::new(),
        };
        judged.replay(args.only, &mut files)
    };
    let replays = match pcap {
        Some(file) => file.write(|out| Ok(play(Some(out))))??,
        None => play(None)?,
    };
    for (link, replayed) in &replays {
        for region in &replayed.declared_regions {
            if let Some(path) = &region.plan.spec.dump {
                (crate::region_files::dump(region, path))
                    .map_err(|error| format!("--mr dump={}: {error}", path.display()))?;
            }
        }
        if args.dump.is_some() || !dumps.is_empty() {
            let specs = || replayed.declared_regions.iter().map(|it| &it.plan.spec);
            let is_dumped = |rkey| {
                args.dump.is_some() || specs().any(|it| it.rkey == rkey && it.dump.is_some())
            };
            judged.links.analyses[*link].add_findings(replayed.incomplete_dump(is_dumped));
        }
    }
    dumps.into_iter().for_each(Output::keep);
    judged.report("replay", Some(links::total(&replays)))
}
