//! Where reports go. An output that fails says so once and is dropped; the others go on.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Totals;
use super::json::JsonLines;
use super::{Arrived, Terminal, wording};
use crate::capture::{Record, Writer};
use crate::diagnose::{Finding, Report};
use crate::endpoint::Judgement;
use crate::endpoint::events::{Event, Notice};
use crate::endpoint::faults::Mark;
use crate::notes::Note;
use crate::target::ServedRegion;

/// Where an output's bytes go.
pub type Sink = Box<dyn Write + Send>;

/// An output and the option that asked for it.
struct Named<T> {
    option: String,
    output: T,
}

/// The terminal, and the files that were asked for.
pub struct Outputs {
    terminal: Terminal,
    json: Option<Named<JsonLines>>,
    recording: Option<Named<Writer<Sink>>>,
    dump_directory: Option<PathBuf>,
    /// For the comment of the next frame that is recorded.
    notes: String,
    /// Why the first file to fail did so.
    pub(super) failure: Option<String>,
}

impl std::fmt::Debug for Outputs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Outputs").finish_non_exhaustive()
    }
}

impl<T> Named<T> {
    fn new(
        option: String,
        sink: Sink,
        open: impl FnOnce(Sink) -> io::Result<T>,
    ) -> Result<Named<T>, String> {
        match open(Box::new(BufWriter::with_capacity(1 << 18, sink))) {
            Ok(output) => Ok(Named { option, output }),
            Err(error) => Err(format!("{option}: {error}")),
        }
    }
}

/// Runs `write` on an output, and gives the output up if that fails.
fn attempt<T>(
    slot: &mut Option<Named<T>>,
    write: impl FnOnce(&mut T) -> io::Result<()>,
) -> Option<Notice> {
    let error = write(&mut slot.as_mut()?.output).err()?;
    Some(Notice::warning(format!(
        "{}: {error}; nothing more is written there",
        slot.take()?.option
    )))
}

impl Outputs {
    pub fn new(terminal: Terminal) -> Outputs {
        Outputs {
            terminal,
            json: None,
            recording: None,
            dump_directory: None,
            notes: String::new(),
            failure: None,
        }
    }

    /// `path` names the sink in messages.
    pub fn write_json_to(&mut self, path: &Path, sink: Sink) -> Result<(), String> {
        let option = format!("--json {}", path.display());
        self.json = Some(Named::new(option, sink, |sink| Ok(JsonLines::new(sink)))?);
        Ok(())
    }

    pub fn record_to(&mut self, path: &Path, sink: Sink) -> Result<(), String> {
        self.record_as(format!("--pcap {}", path.display()), sink, &[])
    }

    /// Messages about the sink start with `option`.
    pub(super) fn record_as(
        &mut self,
        option: String,
        sink: Sink,
        comments: &[&str],
    ) -> Result<(), String> {
        self.recording = Some(Named::new(option, sink, |sink| {
            Writer::new(sink, comments)
        })?);
        Ok(())
    }

    pub fn dump_to(&mut self, directory: PathBuf) {
        self.dump_directory = Some(directory);
    }

    fn complain(&mut self, failure: Option<Notice>) {
        if let Some(notice) = failure {
            self.terminal.notice(&notice);
            self.failure.get_or_insert(notice.message);
        }
    }

    fn with_json(&mut self, write: impl FnOnce(&mut JsonLines) -> io::Result<()>) {
        let failure = attempt(&mut self.json, write);
        self.complain(failure);
    }

    fn with_recording(&mut self, write: impl FnOnce(&mut Writer<Sink>) -> io::Result<()>) {
        let failure = attempt(&mut self.recording, write);
        self.complain(failure);
    }

    pub(super) fn note(&mut self, note: &Note) {
        if self.recording.is_some() {
            self.notes += "\n";
            self.notes += &note.line();
        }
    }

    /// Gives the notes an empty frame of their own, before they outgrow a comment. Says if it did.
    pub(super) fn spill_notes(&mut self, time: Duration, is_urgent: bool) -> bool {
        const MOST: usize = 1 << 15;
        let are_many = self.notes.len() > if is_urgent { 0 } else { MOST };
        if are_many {
            self.record_gap(time, 0, "");
        }
        are_many
    }

    pub(super) fn record(&mut self, record: &Record<'_>) {
        let notes = std::mem::take(&mut self.notes);
        self.with_recording(|writer| {
            let comment = format!("{}{notes}", record.comment.unwrap_or_default());
            writer.write(&Record {
                comment: Some(comment.trim_start()),
                ..*record
            })
        });
    }

    fn record_gap(&mut self, time: Duration, dropped: u64, comment: &str) {
        self.record(&Record::gap(time, dropped, comment));
    }

    /// Says whether the terminal has a line for it.
    pub(super) fn count_packet(
        &mut self,
        judgement: Option<&Judgement>,
        mark: Option<Mark>,
    ) -> bool {
        self.terminal
            .count_packet(judgement.map(|it| &it.verdict), mark)
    }

    /// Whether any output takes every packet.
    pub(super) fn has_files(&self) -> bool {
        self.json.is_some() || self.recording.is_some()
    }

    pub(super) fn packet(&mut self, arrived: &Arrived<'_>, record: &Record<'_>, is_shown: bool) {
        if is_shown {
            self.terminal.packet(arrived);
        }
        self.with_json(|json| json.packet(arrived));
        if self.recording.is_some() {
            self.record(&Record {
                comment: Some(&wording::verdict(arrived)),
                ..*record
            });
        }
    }

    pub(super) fn gap(&mut self, time: Duration, lost: u64, unlogged: u64) {
        self.terminal.gap(lost, unlogged);
        self.with_json(|json| json.gap(time, lost, unlogged));
        for (count, note) in [(lost, Note::Lost), (unlogged, Note::Unlogged)] {
            if count > 0 {
                self.note(&note);
            }
        }
        self.record_gap(time, lost + unlogged, &wording::gap(lost, unlogged));
    }

    pub(super) fn event(&mut self, time: Duration, event: &Event) {
        let notice = wording::event(event);
        if let Some(notice) = &notice {
            self.terminal.notice(notice);
        }
        self.with_json(|json| json.event(time, event, notice.as_ref()));
    }

    pub(super) fn finding(&mut self, time: Duration, finding: &Finding) {
        self.terminal.finding(finding);
        self.with_json(|json| json.finding(time, finding));
    }

    pub(super) fn dump(&mut self, region: &ServedRegion) {
        let dumped = match (&region.plan.spec.dump, &self.dump_directory) {
            (Some(path), _) => {
                crate::region_files::dump(region, path).map_err(|error| (path, error))
            }
            (None, Some(directory)) => crate::region_files::dump_parts(region, directory)
                .map(drop)
                .map_err(|error| (directory, error)),
            (None, None) => Ok(()),
        };
        let failure = dumped.err().map(|(path, error)| {
            Notice::warning(format!("cannot dump to {}: {error}", path.display()))
        });
        self.complain(failure);
    }

    pub(super) fn listened_until(&mut self, time: Duration) {
        self.with_recording(|writer| writer.listened_until(time));
    }

    pub(super) fn summary(&mut self, time: Duration, totals: &Totals, report: &Report) {
        self.terminal.summary(totals, report);
        self.with_json(|json| json.summary(time, totals, report));
    }

    pub(super) fn flush(&mut self) {
        self.with_json(JsonLines::flush);
        self.with_recording(Writer::flush);
        self.terminal.flush();
    }

    /// Says whether a file could not be written in full.
    pub(super) fn finish(mut self) -> bool {
        self.flush();
        self.failure.is_some()
    }
}
