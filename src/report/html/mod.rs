//! A report as one page that needs no script and no network. `maud` escapes every text in it.

mod ladder;
mod plot;
mod timeline;

use std::io::{self, Write};

use maud::{DOCTYPE, Markup, PreEscaped, html};
pub use timeline::Timeline;

use super::findings::terminal::{self, escaped};
use super::findings::{Input, Policy, Verdict};
use crate::diagnose::{Excerpt, Finding, Report, counted};
use timeline::Track;

const BYTES_PER_LINE: usize = 16;
/// Of a long frame, the headers and the lines around the marked bytes are shown.
const HEADER_LINES: usize = 7;

pub fn write(
    out: &mut dyn Write,
    report: &Report,
    input: &Input,
    policy: &Policy,
    timelines: &[Timeline<'_>],
) -> io::Result<()> {
    let name = escaped(&input.name);
    let left_out = timelines.iter().map(|timeline| timeline.left_out).sum();
    let passes = policy.verdict(report) == Verdict::Passed;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "softroce: " (name) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (name) }
                p.verdict.error[!passes].good[passes] { (terminal::summary(report, policy)) }
                @if let Some(counts) = &input.replay { p { (terminal::replay_summary(counts)) } }
                @for id in policy.missing(report) { p.verdict.error { (id) " was expected and not found" } }
                (sentences(&terminal::opening(report, input)))
                @if !report.findings.is_empty() { h2 { "Findings" } }
                @for finding in &report.findings { (card(finding, policy)) }
                @if !report.unchecked.is_empty() { h2 { "Not checked" } }
                (sentences(&report.unchecked))
                @for track in timelines.iter().flat_map(Timeline::tracks) { (connection(track)) }
                @if left_out > 0 {
                    p.quiet { (counted(left_out, "packet")) " of further connections are not drawn." }
                }
            }
        }
    };
    out.write_all(page.into_string().as_bytes())
}

fn sentences(lines: &[String]) -> Markup {
    html! { @if !lines.is_empty() { ul.quiet { @for line in lines { li { (escaped(line)) } } } } }
}

fn card(finding: &Finding, policy: &Policy) -> Markup {
    let text = terminal::plain(finding, policy);
    let (title, body) = text.split_once('\n').unwrap_or((&text, ""));
    html! {
        section class={ "finding " (finding.severity) } id={ "finding-" (finding.key.0) } {
            h3 { (title) }
            @for line in body.lines() { p { (line.trim_start()) } }
            @if let Some(excerpt) = &finding.excerpt { (bytes(excerpt)) }
        }
    }
}

fn bytes(excerpt: &Excerpt) -> Markup {
    let marked = excerpt.marked.clone().unwrap_or_default();
    let lines = excerpt.bytes.len().div_ceil(BYTES_PER_LINE);
    let edges = [marked.start, marked.end.saturating_sub(1)].map(|at| at / BYTES_PER_LINE);
    let is_shown = |line: usize| {
        line < HEADER_LINES || line + 1 == lines || edges.iter().any(|at| at.abs_diff(line) <= 1)
    };
    html! {
        pre {
            @for (line, chunk) in excerpt.bytes.chunks(BYTES_PER_LINE).enumerate() {
                @let start = line * BYTES_PER_LINE;
                @if is_shown(line) {
                    span.quiet { (format!("{:5} ", excerpt.offset + start)) }
                    @for (at, byte) in (start..).zip(chunk) {
                        " "
                        @if marked.contains(&at) { mark { (format!("{byte:02x}")) } }
                        @else { (format!("{byte:02x}")) }
                    }
                    "\n"
                } @else if is_shown(line - 1) { span.quiet { "    …\n" } }
            }
        }
    }
}

fn connection(track: &Track<'_>) -> Markup {
    html! {
        h2 { (track.title) ": " (track.ends[0]) " and " (track.ends[1]) }
        p.quiet { (counted(track.packets, "packet")) }
        @for (end, series) in track.series.iter().enumerate() {
            @if series.points.len() > 1 {
                h3 { "PSN over time, for the requests of " (track.ends[end]) }
                (plot::draw(series))
            }
        }
        (ladder::draw(track))
    }
}
