//! A device's reports.
//!
//! They are written on the thread that drives the device, so that a packet is in the files before
//! the program can see its completion. No way of ending the program then loses it.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Outputs, Reporter, Spool, Terminal, Totals, parts};
use crate::endpoint::Endpoint;
use crate::endpoint::events::{Events, Reader};

/// How long the program waits for a pipe whose reader takes nothing.
const PIPE_TIMEOUT: Duration = Duration::from_millis(100);

/// A reporter that runs in step with a device.
#[derive(Debug)]
pub struct Recorder {
    reader: Reader,
    reporter: Reporter,
    pipes: Vec<Spool>,
    /// Locked, so that other processes take names of their own.
    _files: Vec<File>,
}

/// The first process to open the device gets the file, and a later one FILE.PID.
fn claim(path: &Path, files: &mut Vec<File>) -> PathBuf {
    let file = File::options().append(true).create(true).open(path);
    let is_unused = |file: &File| {
        file.try_lock().is_ok() && file.metadata().is_ok_and(|about| about.len() == 0)
    };
    match file.ok().filter(is_unused) {
        Some(file) => {
            files.push(file);
            path.to_owned()
        }
        None => path.with_added_extension(std::process::id().to_string()),
    }
}

fn silent_outputs() -> Outputs {
    Outputs::new(Terminal::new(io::sink(), true))
}

impl Recorder {
    /// Records to this pcapng file.
    pub fn create(endpoint: &mut Endpoint, path: &Path) -> io::Result<Recorder> {
        let (mut outputs, file) = (silent_outputs(), Box::new(File::create(path)?));
        let option = format!("cannot record to {}", path.display());
        outputs
            .record_as(option, file, &[])
            .map_err(io::Error::other)?;
        Ok(Recorder::new(endpoint, outputs, Vec::new(), Vec::new()))
    }

    /// For `--json` and `--pcap` of a program that may have several processes.
    pub fn claim(
        endpoint: &mut Endpoint,
        json: Option<&Path>,
        pcap: Option<&Path>,
    ) -> Result<Recorder, String> {
        let (mut outputs, mut files, mut pipes) = (silent_outputs(), Vec::new(), Vec::new());
        let mut create = |path| {
            let path = claim(path, &mut files);
            let opened = File::create(&path).and_then(Spool::unless_regular);
            let (sink, spool) = opened.map_err(|error| format!("{}: {error}", path.display()))?;
            pipes.extend(spool);
            Ok::<_, String>((path, sink))
        };
        let process = std::process::id();
        if let Some((path, mut sink)) = json.map(&mut create).transpose()? {
            if json != Some(&path) {
                let line = parts::first_line(endpoint.events.now(), process);
                let written = sink.write_all(line.as_bytes());
                written.map_err(|error| format!("{}: {error}", path.display()))?;
            }
            outputs.write_json_to(&path, sink)?;
        }
        if let Some((path, sink)) = pcap.map(&mut create).transpose()? {
            let comment = (pcap != Some(&path)).then(|| parts::comment(process));
            let option = format!("--pcap {}", path.display());
            outputs.record_as(option, sink, comment.as_deref().as_slice())?;
        }
        Ok(Recorder::new(endpoint, outputs, pipes, files))
    }

    fn new(endpoint: &mut Endpoint, outputs: Outputs, pipes: Vec<Spool>, files: Vec<File>) -> Self {
        Recorder {
            reader: endpoint.events.listen(true),
            reporter: Reporter::of_device(outputs, endpoint.network.udp_port()),
            pipes,
            _files: files,
        }
    }

    /// Puts all that has happened into the files.
    pub fn write_out(&mut self, events: &mut Events) {
        // A full page that waits would keep the last one from being published.
        self.reporter.catch_up(&self.reader);
        events.publish();
        self.reporter.catch_up(&self.reader);
        self.reporter.flush();
        for pipe in &self.pipes {
            pipe.drain_while_read(PIPE_TIMEOUT).ok();
        }
    }

    /// Whether a finding waits for a later [`Self::write_out`].
    pub fn is_unsettled(&self) -> bool {
        self.reporter.unsettled_since.is_some()
    }

    /// Why a file is no longer written.
    pub fn failure(&self) -> Option<&str> {
        self.reporter.outputs.failure.as_deref()
    }

    /// Completes the files, and says whether they are whole.
    pub fn finish(mut self, endpoint: &mut Endpoint) -> bool {
        let (totals, time) = (Totals::of(endpoint), endpoint.events.now());
        endpoint.events.close();
        self.reporter.catch_up(&self.reader);
        let ending = self.reporter.finish(time, totals, &[]);
        let now = Instant::now();
        let is_cut_short = |pipe: &&Spool| pipe.drain(Spool::STALL_TIMEOUT, || Some(now)).is_err();
        self.pipes.iter().filter(is_cut_short).count() == 0 && !ending.output_failed
    }
}
