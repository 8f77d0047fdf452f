//! A report as a compiler would print it: the first fault first, repeats folded, what to change.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use rustc_hash::FxHashMap;

use super::policy::is_shortfall;
use super::{Input, Policy};
use crate::diagnose::{Finding, Report, counted};
use crate::replay::Counts;
use crate::rules::{Cause, Rule, Severity};

const BOLD: Style = Style::new().bold();
/// So many flows with the same finding are shown one by one.
const MAX_ALIKE: usize = 3;
const MAX_FILES: usize = 10;
const MAX_KINDS_OF_TRAFFIC: usize = 8;

/// Text from outside, made unable to move the cursor, recolour or reorder a line.
pub fn escaped(text: &str) -> String {
    let is_bidi = |c: char| matches!(c, '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        // XML has no way to hold the last two.
        match c.is_control() || is_bidi(c) || matches!(c, '\u{fffe}' | '\u{ffff}') {
            true => safe.extend(c.escape_default()),
            false => safe.push(c),
        }
    }
    safe
}

pub fn style(severity: Severity) -> Style {
    let colour = match severity {
        Severity::Error => AnsiColor::Red,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Note => AnsiColor::Cyan,
    };
    colour.on_default().bold()
}

pub fn write_report(
    out: &mut dyn Write,
    report: &Report,
    input: &Input,
    policy: &Policy,
) -> io::Result<()> {
    let opening = opening(report, input);
    write_each(out, "", &opening)?;
    if !opening.is_empty() {
        writeln!(out)?;
    }
    write_findings(out, &report.findings, policy)?;
    write_each(out, "not checked: ", &report.unchecked)?;
    for id in policy.missing(report) {
        let red = style(Severity::Error);
        writeln!(out, "{red}missing{red:#}: {id} was expected and not found")?;
    }
    if let Some(counts) = &input.replay {
        writeln!(out, "{}", replay_summary(counts))?;
    }
    writeln!(out, "{BOLD}{}{BOLD:#}", summary(report, policy))
}

/// "3 executed, 1 dropped", without the counts that are zero.
fn tally<const N: usize>(counts: [(u64, &str); N]) -> String {
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    let words: Vec<_> = counts
        .map(|(count, kind)| format!("{count} {kind}"))
        .collect();
    words.join(", ")
}

pub fn replay_summary(counts: &Counts) -> String {
    let outcomes = tally([
        (counts.executed, "executed"),
        (counts.duplicate, "duplicate"),
        (counts.dropped, "dropped"),
        (counts.naked, "NAKed"),
    ]);
    let requests = match counts.requests {
        0 => "no request".to_owned(),
        requests => format!("{} ({outcomes})", counted(requests, "request")),
    };
    let verdicts = match counts.verdicts_compared {
        0 => String::new(),
        verdicts => format!(" and {}", counted(verdicts, "verdict")),
    };
    format!(
        "replayed {requests}; compared {} of {}{verdicts}: {}",
        counts.answers_compared,
        counted(counts.answers_recorded, "recorded response"),
        counted(counts.differences, "difference"),
    )
}

/// What was guessed, noted and learned, before the findings.
pub fn opening(report: &Report, input: &Input) -> Vec<String> {
    let spans = input.files.iter().map(|file| match file.frames {
        0 => format!("{} has no frame", file.name),
        frames => {
            let (first, last) = (file.first_frame, file.first_frame + frames - 1);
            format!("{} has frames {first} to {last}", file.name)
        }
    });
    let mut files: Vec<_> = spans.take(MAX_FILES).collect();
    if input.files.len() > MAX_FILES {
        let more = counted((input.files.len() - MAX_FILES) as u64, "more file");
        files.push(format!("and {more}; --json lists them"));
    }
    let links = input.links.iter().filter(|_| input.has_several_buses());
    let links = Vec::from_iter(links.map(|link| {
        let (name, first) = (link.name(), link.first_frame);
        let last = first + link.packets.frames - 1;
        let roce = counted(link.packets.roce, "RoCE packet");
        format!("frames {first} to {last}, with {roce}, are on {name}")
    }));
    let parts = [
        ("input: ", &files),
        ("guessed: ", &input.guesses),
        ("input: ", &links),
        ("input: ", &input.notes),
        ("learned ", &report.learned),
    ];
    let lines = parts.into_iter().flat_map(|(label, sentences)| {
        sentences
            .iter()
            .map(move |sentence| format!("{label}{sentence}"))
    });
    lines.collect()
}

fn write_each(out: &mut dyn Write, label: &str, sentences: &[String]) -> io::Result<()> {
    sentences
        .iter()
        .try_for_each(|sentence| writeln!(out, "{label}{}", escaped(sentence)))
}

/// Each is followed by an empty line. Many flows with the same finding are folded.
pub fn write_findings(
    out: &mut dyn Write,
    findings: &[Finding],
    policy: &Policy,
) -> io::Result<()> {
    let kind = |f: &Finding| {
        (
            f.severity,
            f.rule,
            f.causes.iter().map(|r| r.cause).collect::<Vec<_>>(),
        )
    };
    let mut alike = FxHashMap::<_, (usize, usize)>::default();
    for finding in findings {
        alike.entry(kind(finding)).or_default().0 += 1;
    }
    for finding in findings {
        let (total, shown) = alike.entry(kind(finding)).or_default();
        *shown += 1;
        if *shown > MAX_ALIKE {
            continue;
        }
        write_finding(out, finding, policy)?;
        if *shown == MAX_ALIKE && *total > MAX_ALIKE {
            let more = counted((*total - MAX_ALIKE) as u64, "more flow");
            writeln!(out, "  and the same in {more}; --json lists them")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

pub fn write_finding(out: &mut dyn Write, finding: &Finding, policy: &Policy) -> io::Result<()> {
    let (colour, severity, rule) = (style(finding.severity), finding.severity, finding.rule);
    let allowed = if policy.excuses(finding) {
        " (allowed)"
    } else {
        ""
    };
    let behind = if finding.behind.is_some() {
        "once that is fixed, "
    } else {
        ""
    };
    let headline = escaped(&finding.headline);
    let place = first_place(finding);
    writeln!(
        out,
        "{colour}{severity}[{rule}]{colour:#}{allowed}: {BOLD}{behind}{headline}{BOLD:#}{place}"
    )?;
    body(finding)
        .iter()
        .try_for_each(|line| writeln!(out, "  {}", escaped(line)))
}

/// A finding as it is printed, without colour.
pub fn plain(finding: &Finding, policy: &Policy) -> String {
    let mut text = Vec::new();
    write_finding(&mut text, finding, policy).expect("a Vec takes every write");
    let text = String::from_utf8_lossy(&text);
    anstream::adapter::strip_str(text.trim_end()).to_string()
}

fn first_place(finding: &Finding) -> String {
    let first = if finding.count > 1 { "first " } else { "" };
    let bytes = match finding
        .excerpt
        .as_ref()
        .and_then(|excerpt| excerpt.marked_in_frame())
    {
        Some((first, last)) if first == last => format!(", byte {first}"),
        Some((first, last)) => format!(", bytes {first}-{last}"),
        None => String::new(),
    };
    match (finding.first.frame, finding.first.line) {
        (0, None) => String::new(),
        (0, Some(line)) => format!("; {first}at line {line}"),
        _ => format!("; {first}at {}{bytes}", finding.first),
    }
}

fn body(finding: &Finding) -> Vec<String> {
    let mut lines: Vec<_> = Some(finding.subject.to_string())
        .filter(|s| !s.is_empty())
        .into_iter()
        .collect();
    match &finding.evidence {
        Some(icrc) if finding.rule == Rule::IcrcMismatch => {
            lines.push(format!("on the wire  {}", icrc.actual));
            lines.push(format!("correct      {}", icrc.expected));
        }
        Some(e) => lines.push(format!(
            "{}: expected {}, got {}",
            e.subject, e.expected, e.actual
        )),
        None => {}
    }
    let label = if finding.possible {
        "possible cause"
    } else {
        "cause"
    };
    for reason in &finding.causes {
        let (detail, cause) = (&reason.detail, reason.cause);
        lines.push(format!(
            "{label}: {detail} ({cause}). {}",
            cause.entry().fix
        ));
    }
    lines.extend(finding.remarks.iter().cloned());
    lines.extend(finding.refused.map(|refused| refused.to_string()));
    for follow_on in &finding.follow_ons {
        let (headline, rule, first) = (&follow_on.headline, follow_on.rule, follow_on.first);
        lines.push(format!("{headline} ({rule}), from {first}"));
    }
    if finding.causes.is_empty() && finding.severity != Severity::Note {
        lines.push(format!("fix: {}", finding.advice));
    }
    lines
}

pub fn summary(report: &Report, policy: &Policy) -> String {
    let packets = report.packets;
    let seen = match packets.roce {
        0 if packets.frames == 0 => "no packets at all".to_owned(),
        0 if packets.unchecked > 0 => {
            format!(
                "no RoCE packet found in {}",
                counted(packets.frames, "frame")
            )
        }
        0 => {
            let kinds = &report.other_traffic;
            let more = if kinds.len() > MAX_KINDS_OF_TRAFFIC {
                ", and more"
            } else {
                ""
            };
            let kinds = kinds[..kinds.len().min(MAX_KINDS_OF_TRAFFIC)].join(", ");
            format!(
                "no RoCE packet in {} ({kinds}{more})",
                counted(packets.frames, "frame")
            )
        }
        roce => {
            let icrcs = tally([
                (packets.icrc_good, "good"),
                (packets.icrc_bad, "bad"),
                (packets.icrc_unchecked, "unchecked"),
            ]);
            format!("{} (ICRC: {icrcs})", counted(roce, "RoCE packet"))
        }
    };
    let count = |severity: Severity| match report.count(severity) {
        0 if severity == Severity::Error => Some("no errors".to_owned()),
        0 => None,
        count => Some(counted(count as u64, &severity.to_string())),
    };
    let mut counts: Vec<_> = [Severity::Error, Severity::Warning, Severity::Note]
        .into_iter()
        .filter_map(count)
        .collect();
    match report
        .findings
        .iter()
        .filter(|finding| policy.excuses(finding))
        .count()
    {
        0 if packets.roce == 0 && report.findings.is_empty() => return seen,
        0 => {}
        allowed => counts.push(format!("{allowed} of them allowed")),
    }
    format!("{seen}: {}{}", counts.join(", "), not_checked(report))
}

/// The end of the last line, so that "no errors" never stands alone when something was left out.
fn not_checked(report: &Report) -> String {
    let shortfalls = || report.findings.iter().filter(|f| is_shortfall(f));
    let with =
        |cause: Cause| shortfalls().filter(move |f| f.causes.iter().any(|it| it.cause == cause));
    let has_lines = with(Cause::CaptureUnusedLines).any(|f| f.first.line.is_some());
    let count = |cause: Cause, noun: &str| {
        let count = with(cause).map(|f| f.count).reduce(u64::saturating_add)?;
        Some(counted(count, noun))
    };
    let has = |rule: Rule| shortfalls().any(|f| f.rule == rule);
    let frames = report.packets.unchecked;
    let parts = [
        (frames > 0).then(|| format!("{frames} of {}", counted(report.packets.frames, "frame"))),
        count(
            Cause::CaptureUnusedLines,
            if has_lines {
                "unused line"
            } else {
                "unused beat"
            },
        ),
        count(Cause::CaptureDrops, "dropped packet"),
        count(Cause::CaptureCutFile, "cut or damaged file"),
        has(Rule::CheckLimit).then(|| "what lies past a limit of softroce".to_owned()),
    ];
    let parts = Vec::from_iter(parts.into_iter().flatten()).join(", ");
    let checked = match (parts.is_empty(), report.packets.has_judged()) {
        (true, _) => String::new(),
        (false, true) => format!("; not checked in full: {parts}"),
        (false, false) => format!("; nothing could be checked: {parts}"),
    };
    let dump = has(Rule::ReplayDumpIncomplete).then_some("; the dump is incomplete");
    checked + dump.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_steer_the_terminal() {
        assert_eq!(
            escaped("a\x1b[2J\r\n\u{9b}\u{202e}é"),
            r"a\u{1b}[2J\r\n\u{9b}\u{202e}é"
        );
    }
}
