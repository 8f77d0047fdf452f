//! What the reader could not deliver, as findings; and which file a finding's frames are in.

use crate::capture::{Extent, FileSpan, Reader, Shortfall};
use crate::diagnose::{Finding, FindingKey, Place, Report, Subject, counted};
use crate::rules::{Cause, Rule};

/// Clear of the analyser's keys and of the replay's.
const FIRST_KEY: u64 = 1 << 47;

pub fn add_to(report: &mut Report, reader: &Reader<'_>) {
    if let Some(unreadable) = reader.shortfalls().get(&Shortfall::Unreadable) {
        report.packets.frames += unreadable.count;
        report.packets.unchecked += unreadable.count;
    }
    let shortfalls = reader.shortfalls().iter();
    extend(
        report,
        shortfalls.map(|(&kind, extent)| finding(kind, extent)),
    );
}

/// Adds findings, and keeps the report's order.
pub fn extend(report: &mut Report, findings: impl IntoIterator<Item = Finding>) {
    let before = report.findings.len();
    report.findings.extend(findings);
    if report.findings.len() > before {
        (report.findings).sort_by_key(|f| (std::cmp::Reverse(f.severity), f.first.frame));
    }
}

fn finding(kind: Shortfall, extent: &Extent) -> Finding {
    let (cause, noun, text) = match kind {
        Shortfall::CutFile => (
            Cause::CaptureCutFile,
            "file",
            "could not be read to the end",
        ),
        Shortfall::Drops => (Cause::CaptureDrops, "packet", "never reached the capture"),
        Shortfall::UnusedLines => (
            Cause::CaptureUnusedLines,
            if extent.first_line.is_some() {
                "line"
            } else {
                "beat"
            },
            "looked like data and could not be used",
        ),
        Shortfall::Unreadable => (
            Cause::CaptureUnreadable,
            "frame",
            "may hold RoCE and could not be read",
        ),
        Shortfall::Joined => (
            Cause::CaptureUnreadable,
            "frame",
            "ran on into another RoCE packet, which was not judged",
        ),
    };
    let place = |frame, line| Place {
        frame,
        line,
        time: None,
    };
    let (key, first) = (
        FindingKey(FIRST_KEY + kind as u64),
        place(extent.first_frame, extent.first_line),
    );
    Finding {
        headline: format!("{} {text}", counted(extent.count, noun)),
        causes: vec![cause.into()],
        remarks: Vec::from_iter((kind == Shortfall::Joined).then(|| {
            "a receiver ignores what follows a datagram; on a bus, look for a missing tlast"
                .to_owned()
        })),
        count: extent.count,
        last: place(extent.last_frame, None),
        ..Finding::new(key, Rule::CheckIncomplete, Subject::default(), first)
    }
}

/// Frames are numbered through all files, so this says where to find those that a finding names.
pub fn name_files(finding: &mut Finding, files: &[FileSpan]) {
    let frames = finding.frames();
    finding
        .remarks
        .extend(frames.into_iter().filter_map(|frame| {
            let (name, number) = FileSpan::locate(files, frame)?;
            Some(format!("frame {frame} is frame {number} of {name}"))
        }));
}
