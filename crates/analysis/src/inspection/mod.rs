//! A capture's records, given to the analyser: once to judge them, and again to act on the result.

mod reactions;
mod refusals;
mod relay;
mod shortfalls;

use rustc_hash::FxHashMap;

use super::known_setup::KnownSetup;
use super::notes::Note;
use crate::capture::{self, Direction, FileSpan, Reader, Record};
use crate::diagnose::{
    Ahead, Analyser, Annotation, Connection, ConnectionId, Dissected, EndId, Finding, FindingKey,
    Observation, Options, Place, Report, Vetted, counted,
};
use crate::endpoint::faults::Mark;
use crate::rules::Severity;
use crate::wire::{Icrc, Roce};
use reactions::Reactions;
use refusals::Refusals;
use relay::Consumer;

#[derive(Debug)]
struct Inspection {
    analyser: Analyser,
    /// Without it, the user's options count and the recording's notes do not.
    known_setup: Option<KnownSetup>,
    unreadable_notes: u64,
    injected: u64,
    /// Frames that an injected fault took from the traffic, or added to it.
    hidden: u64,
    refusals: Refusals,
    reactions: Reactions,
}

impl Inspection {
    fn new(options: Options) -> Inspection {
        Inspection {
            known_setup: options.declared.is_empty().then(KnownSetup::default),
            reactions: Reactions::new(&options),
            analyser: Analyser::new(options),
            unreadable_notes: 0,
            injected: 0,
            hidden: 0,
            refusals: Refusals::default(),
        }
    }

    /// `None` for a record that is not to be judged.
    #[inline(always)]
    fn observe(
        &mut self,
        record: &Record<'_>,
        frame: Ahead<'_>,
        icrc: Option<Icrc>,
    ) -> Option<Annotation<'_>> {
        if record.dropped_before > 0 {
            self.analyser.gap();
        }
        if let Some(time) = record.time.filter(|_| record.is_gap() || record.unreadable) {
            self.analyser.pass_time(time);
        }
        if let Some(comment) = record.comment {
            self.take_notes(comment, place_of(record));
        }
        self.reactions.take(record);
        if let Some(comment) = record.comment {
            let mark = Mark::in_comment(comment);
            self.injected +=
                u64::from(mark.is_some_and(|mark| !matches!(mark, Mark::Aftermath | Mark::Held)));
            if mark.is_none() && self.known_setup.is_some() {
                self.refusals.take(comment, place_of(record));
            }
            if mark.is_some_and(Mark::excuses_sender) {
                self.analyser.gap();
            }
            if mark.is_some_and(Mark::hides_frame) {
                self.hidden += u64::from(!record.is_gap() && !record.unreadable);
                return None;
            }
        }
        if record.unreadable {
            self.analyser.observe_unknown(&observation_of(record, icrc));
            return None;
        }
        if record.is_gap() {
            return None;
        }
        Some(self.analyser.observe_parsed(
            frame,
            #[inline(always)]
            || observation_of(record, icrc),
        ))
    }

    fn take_notes(&mut self, comment: &str, place: Place) {
        for note in Note::all_in(comment) {
            match (&note, &mut self.known_setup) {
                (Some(note), Some(known_setup)) => known_setup.take(&mut self.analyser, note),
                (Some(Note::Sender { spec, .. }), _) => self.analyser.assume_sender(*spec),
                (None, Some(_)) => self.unreadable_notes += 1,
                _ => {}
            }
            note.into_iter()
                .for_each(|note| self.reactions.take_note(note, place));
        }
    }
}

impl Consumer for Inspection {
    #[inline(always)]
    fn take(&mut self, record: &Record<'_>, frame: Ahead<'_>, icrc: Option<Icrc>) {
        self.observe(record, frame, icrc);
    }
}

#[inline(always)]
fn observation_of<'a>(record: &Record<'a>, icrc: Option<Icrc>) -> Observation<'a> {
    Observation {
        place: place_of(record),
        wire_len: record.original_len,
        offset: record.offset,
        made_up_macs: record.made_up_macs,
        has_no_icrc: record.has_no_icrc,
        is_from_bus: record.is_from_bus,
        unknown: record.unknown,
        icrc: record.unknown.map(|_| Icrc::Unchecked).or(icrc),
        outbound: record.direction == Some(Direction::Outbound),
        ..Observation::new(record.number, record.start, record.bytes)
    }
}

#[inline(always)]
pub fn place_of(record: &Record<'_>) -> Place {
    Place {
        frame: record.number,
        line: record.line,
        time: record.time,
    }
}

/// All that one pass has found.
#[derive(Debug)]
pub struct Analysis {
    pub report: Report,
    pub options: Options,
    /// Empty unless the capture has several.
    pub files: Vec<FileSpan>,
    analyser: Analyser,
}

/// A record, with what the whole capture says of it.
#[derive(Debug)]
pub struct Visit<'a, 's> {
    pub record: &'a Record<'a>,
    pub frame: &'a Dissected<'a>,
    /// `None` unless it is RoCE.
    pub icrc: Option<Icrc>,
    /// More than the record says, if a mirror has cut the frame.
    pub wire_len: usize,
    pub sender: Option<EndId>,
    pub findings: &'a [&'s Finding],
}

impl<'s> Visit<'_, 's> {
    /// A note may be about every packet, so it is marked only at its first.
    pub fn worth_marking(&self) -> impl Iterator<Item = &'s Finding> {
        let findings = self.findings.iter().copied();
        findings.filter(|f| f.severity > Severity::Note || f.first.frame == self.record.number)
    }
}

impl Analysis {
    pub fn of(reader: &mut Reader<'_>, options: Options) -> Result<Analysis, capture::Error> {
        let mut inspection = Inspection::new(options.clone());
        reader.set_roce_port(options.udp_port);
        relay::relay(reader, options.udp_port, &mut inspection)?;
        if let Some(time) = reader.listened_until() {
            inspection.analyser.pass_time(time);
            inspection.reactions.pass_time(time);
        }
        let mut report = inspection.analyser.finish();
        if inspection.hidden > 0 {
            report.packets.frames += inspection.hidden;
            report.packets.other += inspection.hidden;
            let frames = counted(inspection.hidden, "frame");
            report
                .other_traffic
                .push(format!("{frames} with an injected fault"));
        }
        let refused = inspection.refusals.missing_from(&report);
        shortfalls::extend(&mut report, refused);
        inspection.reactions.add_to(&mut report);
        shortfalls::add_to(&mut report, reader);
        for finding in &mut report.findings {
            shortfalls::name_files(finding, reader.files());
        }
        if inspection.injected > 0 {
            report.learned.push(format!(
                "from the recording: softroce injected faults into {}, which are not the sender's doing",
                counted(inspection.injected, "frame")
            ));
        }
        if inspection.unreadable_notes > 0 {
            report.unchecked.push(format!(
                "{} on the responder's set-up: damaged, or from a later release",
                counted(inspection.unreadable_notes, "note")
            ));
        }
        Ok(Analysis {
            report,
            options,
            files: reader.files().to_vec(),
            analyser: inspection.analyser,
        })
    }

    /// Adds what a later pass has found.
    pub fn add_findings(&mut self, findings: impl IntoIterator<Item = Finding>) {
        let findings = findings.into_iter().map(|mut finding| {
            shortfalls::name_files(&mut finding, &self.files);
            finding
        });
        shortfalls::extend(&mut self.report, findings);
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Connection> {
        self.analyser.connection(id)
    }

    pub fn is_ambiguous(&self, id: ConnectionId) -> bool {
        self.analyser.is_ambiguous(id)
    }

    /// Reads the same capture again. The analyser is deterministic, so it names the same things.
    pub fn revisit<'s, E: From<capture::Error>>(
        &'s self,
        reader: &mut Reader<'_>,
        mut visit: impl FnMut(&Visit<'_, 's>) -> Result<(), E>,
    ) -> Result<(), E> {
        let all = self.report.findings.iter();
        let standing: FxHashMap<FindingKey, &Finding> = all.map(|f| (f.key, f)).collect();
        // Some findings are raised only later, about a frame that is long past.
        let mut by_first_frame = FxHashMap::<u64, Vec<&Finding>>::default();
        for finding in &self.report.findings {
            let same = by_first_frame.entry(finding.first.frame).or_default();
            same.push(finding);
        }
        let mut inspection = Inspection::new(self.options.clone());
        let mut findings = Vec::new();
        reader.set_roce_port(self.options.udp_port);
        while let Some(record) = reader.next_record()? {
            let frame = Dissected::new(record.bytes, record.start, self.options.udp_port);
            let icrc = frame.frame().roce().map(Roce::icrc);
            let vetted = Vetted::of(&observation_of(&record, icrc), self.options.udp_port);
            let ahead = vetted
                .as_ref()
                .map_or(Ahead::Dissected(&frame), Ahead::Vetted);
            let annotation = inspection.observe(&record, ahead, icrc);
            let keys = annotation.iter().flat_map(|annotation| annotation.findings);
            findings.clear();
            findings.extend(keys.filter_map(|key| standing.get(key).copied()));
            findings.extend(by_first_frame.get(&record.number).into_iter().flatten());
            findings.sort_by_key(|finding| finding.key);
            findings.dedup_by_key(|finding| finding.key);
            let uncut_len = annotation.and_then(|annotation| annotation.uncut_len);
            let sender = annotation.and_then(|annotation| annotation.sender);
            visit(&Visit {
                record: &record,
                frame: &frame,
                icrc,
                wire_len: uncut_len.unwrap_or(record.original_len),
                sender: sender.map(|end_id| self.analyser.settled_end_id(end_id)),
                findings: &findings,
            })?;
        }
        Ok(())
    }
}
