//! Lines for people: one per packet while that can be read, and counts when it cannot.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use anstyle::Style;

use super::Totals;
use super::outputs::Sink;
use super::{Arrived, summary, wording};
use crate::diagnose::{Finding, Report, counted};
use crate::endpoint::events::Notice;
use crate::endpoint::faults::Mark;
use crate::report::findings::Policy;
use crate::report::findings::terminal::{escaped, style, write_finding};
use crate::rules::{Rule, Severity};
use crate::transport::{Outcome, Verdict};

const PERIOD: Duration = Duration::from_secs(1);
/// How many lines a period may have: of good packets, of each rule, and of notices.
const GOOD_LINES: u64 = 40;
const FAULT_LINES: u64 = 8;
const NOTICE_LINES: u64 = 200;

/// What one period held.
#[derive(Debug, Default)]
struct Period {
    packets: BTreeMap<(Outcome, Option<Rule>), u64>,
    /// By the kind of our own fault.
    marked: BTreeMap<&'static str, u64>,
    folded: u64,
    notices: u64,
    lost: u64,
    unlogged: u64,
}

/// The lines for people.
pub struct Terminal {
    out: Sink,
    /// No line for a packet that breaks no rule.
    quiet: bool,
    period: Period,
    period_start: Instant,
    /// The last period had too many good packets to show.
    is_busy: bool,
    folds: bool,
}

impl std::fmt::Debug for Terminal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Terminal").finish_non_exhaustive()
    }
}

impl Terminal {
    /// `out` gets colour codes, for an `anstream` stream to keep or strip.
    pub fn new(out: impl Write + Send + 'static, quiet: bool) -> Terminal {
        Terminal {
            out: Box::new(out),
            quiet,
            period: Period::default(),
            period_start: Instant::now(),
            is_busy: false,
            folds: true,
        }
    }

    /// With a line for everything, whatever the clock says.
    pub fn unfolded(self) -> Terminal {
        Terminal {
            folds: false,
            ..self
        }
    }

    pub fn line(&mut self, text: impl Display) {
        self.out.write_all(format!("{text}\n").as_bytes()).ok();
    }

    /// Says whether it gets a line.
    pub(super) fn count_packet(&mut self, verdict: Option<&Verdict>, mark: Option<Mark>) -> bool {
        let rule = verdict.and_then(|verdict| Some(verdict.violation?.rule()));
        let count = match (mark, verdict) {
            (None, Some(verdict)) => self
                .period
                .packets
                .entry((verdict.outcome, rule))
                .or_default(),
            (mark, _) => self
                .period
                .marked
                .entry(mark.map_or("", Mark::name))
                .or_default(),
        };
        let rule = rule.filter(|_| mark.is_none());
        *count += 1;
        let allowed = match rule {
            Some(_) => FAULT_LINES,
            None if mark.is_some() => FAULT_LINES,
            None if self.quiet => return false,
            None if self.is_busy => 0,
            None => GOOD_LINES,
        };
        let is_folded = self.folds && *count > allowed;
        self.period.folded += u64::from(is_folded);
        !is_folded
    }

    pub(super) fn packet(&mut self, arrived: &Arrived<'_>) {
        let judgement = arrived.judgement.filter(|_| arrived.mark.is_none());
        let rule = judgement.and_then(|it| Some(it.verdict.violation?.rule()));
        let source = arrived
            .frame
            .ip
            .map(|ip| format!(" {}", ip.source))
            .unwrap_or_default();
        let what = match arrived.packet {
            Some(packet) if packet.payload_len > 0 => {
                format!("{} payload={}", packet.headers, packet.payload_len)
            }
            Some(packet) => packet.headers.to_string(),
            None => format!("a frame of {} bytes", arrived.frame.bytes.len()),
        };
        let style = rule.map_or(Style::new(), |rule| style(rule.entry().severity));
        self.line(format_args!(
            "#{}{source} {what}: {style}{}{style:#}",
            arrived.number,
            wording::verdict(arrived)
        ));
    }

    pub(super) fn gap(&mut self, lost: u64, unlogged: u64) {
        self.period.lost += lost;
        self.period.unlogged += unlogged;
    }

    pub fn notice(&mut self, notice: &Notice) {
        self.period.notices += u64::from(self.folds);
        if self.period.notices > NOTICE_LINES {
            return;
        }
        let (style, rule) = (
            style(notice.severity),
            notice
                .rule
                .map(|rule| format!("[{rule}]"))
                .unwrap_or_default(),
        );
        self.line(format_args!(
            "{style}{}{rule}{style:#}: {}",
            notice.severity,
            escaped(&notice.message)
        ));
        if let Some(fix) = &notice.fix {
            self.line(format_args!("  fix: {}", fix.replace('\n', "\n    ")));
        }
    }

    /// Notes are left to the summary: the packets' own lines have said as much.
    pub(super) fn finding(&mut self, finding: &Finding) {
        if finding.severity > Severity::Note {
            write_finding(&mut self.out, finding, &Policy::default()).ok();
        }
    }

    fn close_period(&mut self) {
        let period = std::mem::take(&mut self.period);
        let seconds = std::mem::replace(&mut self.period_start, Instant::now())
            .elapsed()
            .as_secs_f64();
        self.is_busy = period
            .packets
            .get(&(Outcome::Executed, None))
            .is_some_and(|count| *count > GOOD_LINES);
        if period.folded > 0 {
            let counts = period
                .packets
                .iter()
                .map(|((outcome, rule), count)| match rule {
                    Some(rule) => format!("{count} {outcome} [{rule}]"),
                    None => format!("{count} {outcome}"),
                });
            let marked = period.marked.iter();
            let counts =
                counts.chain(marked.map(|(kind, count)| format!("{count} injected ({kind})")));
            self.line(format_args!(
                "in {seconds:.1} s: {}",
                counts.collect::<Vec<_>>().join(", ")
            ));
        }
        if period.lost + period.unlogged > 0 {
            self.line(wording::gap(period.lost, period.unlogged));
        }
        if let Some(more @ 1..) = period.notices.checked_sub(NOTICE_LINES) {
            self.line(format_args!(
                "and {}, which --json holds",
                counted(more, "more notice")
            ));
        }
    }

    pub(super) fn flush(&mut self) {
        if self.period_start.elapsed() >= PERIOD {
            self.close_period();
        }
        self.out.flush().ok();
    }

    pub(super) fn summary(&mut self, totals: &Totals, report: &Report) {
        self.close_period();
        self.line("");
        summary::lines(totals, report)
            .into_iter()
            .for_each(|line| self.line(line));
    }
}
