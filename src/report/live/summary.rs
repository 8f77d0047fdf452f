//! The responder's last words.

use super::{StreamTotals, Totals};
use crate::diagnose::{Report, counted};
use crate::endpoint::{Rate, Tally};
use crate::rules::{Rule, Severity};
use crate::transport::Outcome;

/// Below this many packets in a window, a rate is not worth stating.
const FEWEST_FOR_RATE: u64 = 20;

pub(super) fn lines(totals: &Totals, report: &Report) -> Vec<String> {
    let tally = &totals.tally;
    let not_checked = match totals.not_checked() {
        0 => String::new(),
        count => format!("; {} not checked", counted(count, "frame")),
    };
    let mut lines = vec![format!("summary: {}{not_checked}", packets(tally))];
    lines.extend(
        totals
            .instead
            .iter()
            .map(|line| format!("  instead, {line}")),
    );
    lines.extend(
        tally
            .rules
            .iter()
            .map(|(rule, count)| format!("  {rule}: {count}")),
    );
    for finding in report
        .findings
        .iter()
        .filter(|finding| finding.severity > Severity::Note && !finding.causes.is_empty())
    {
        let causes: Vec<_> = finding
            .causes
            .iter()
            .map(|reason| reason.cause.id())
            .collect();
        lines.push(format!(
            "  cause of {} {}: {}",
            finding.rule,
            finding.subject,
            causes.join(", ")
        ));
    }
    if tally.pause_frames > 0 {
        let count = counted(tally.pause_frames, "pause frame");
        lines.push(format!("  {count} (802.3x or PFC) arrived"));
    }
    lines.extend(pace(totals).map(|line| format!("  {line}")));
    lines.push("counters, by the names of mlx5:".to_owned());
    // A responder's own are shown even at zero, since that is an answer too.
    let is_shown = |(name, count): &(&str, u64)| {
        *count > 0
            || ["rx_", "out_of", "duplicate"]
                .iter()
                .any(|start| name.starts_with(start))
    };
    lines.extend(
        totals
            .counters
            .named()
            .filter(is_shown)
            .map(|(name, count)| format!("  {name:<28}{count:>12}")),
    );
    lines.extend(totals.stream.iter().flat_map(stream));
    lines.extend(totals.of_harness.iter().cloned());
    lines
}

fn stream(totals: &StreamTotals) -> impl Iterator<Item = String> {
    let StreamTotals {
        whole,
        damaged,
        lost,
        ..
    } = *totals;
    let details = [
        (totals.partial, "frame", "cut short by our start or stop"),
        (totals.packets_lost, "packet", "lost"),
        (totals.packets_late, "packet", "late or repeated"),
        (
            totals.packets_outside,
            "packet",
            "outside the ring, and in no frame",
        ),
        (
            totals.by_our_loss,
            "frame",
            "damaged or lost by our ring or an injected fault, not by the sender",
        ),
        (
            totals.undelivered,
            "frame",
            "not delivered: our loss, not the sender's",
        ),
    ];
    let details = details.into_iter().filter(|(count, ..)| *count > 0);
    let whole = counted(whole, "frame");
    [format!(
        "stream: {whole} whole, {damaged} damaged, {lost} lost"
    )]
    .into_iter()
    .chain(details.map(|(count, noun, what)| format!("  {} {what}", counted(count, noun))))
}

fn packets(tally: &Tally) -> String {
    if tally.packets() == 0 {
        return "no RoCE packet arrived".to_owned();
    }
    let outcomes = Outcome::ALL.map(|outcome| format!("{} {outcome}", tally.of(outcome)));
    format!(
        "{} in ({}), {} out",
        counted(tally.packets(), "RoCE packet"),
        outcomes.join(", "),
        tally.sent
    )
}

fn rate(rate: Rate) -> String {
    format!(
        "{:.0} packets/s ({:.3} Gb/s)",
        rate.packets_per_second(),
        rate.bits_per_second() / 1e9
    )
}

/// What we kept up with, and what we did not.
fn pace(totals: &Totals) -> impl Iterator<Item = String> {
    let tally = &totals.tally;
    let worth_stating = |peak: Option<Rate>| {
        peak.filter(|peak| peak.packets >= FEWEST_FOR_RATE)
            .map(rate)
    };
    let kept_up = worth_stating(tally.peak_without_loss)
        .map(|rate| format!("kept up with {rate} without losing a frame"));
    let lost = (tally.lost > 0).then(|| {
        let peak = worth_stating(tally.peak).map(|rate| format!(", taking at most {rate}")).unwrap_or_default();
        format!(
            "we lost {} in our receive ring{peak}; that put {} out of sequence, through no fault of the sender. \
             Slow it down, raise --ring, or go on past a loss with --resync",
            counted(tally.lost, "frame"),
            counted(tally.after_loss, "packet"),
        )
    });
    let unlogged = (totals.unlogged > 0).then(|| {
        format!(
            "{} came too fast to log; the counts include their verdicts",
            counted(totals.unlogged, "frame")
        )
    });
    let incomplete = (totals.not_checked() > 0).then(|| {
        format!(
            "warning[{}]: those frames were not checked by the analysis of flows and causes, so a fault may hide there",
            Rule::CheckIncomplete
        )
    });
    [kept_up, lost, unlogged, incomplete].into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::Analyser;

    #[test]
    fn frames_that_were_lost_or_not_logged_are_called_not_checked() {
        let report = Analyser::new(Default::default()).finish();
        for (lost, unlogged, ending) in [
            (0, 0, "arrived"),
            (2, 0, "; 2 frames not checked"),
            (2, 3, "; 5 frames not checked"),
        ] {
            let mut totals = Totals {
                tally: Tally::default(),
                counters: Default::default(),
                instead: Vec::new(),
                unlogged,
                of_harness: Vec::new(),
                stream: None,
            };
            totals.tally.lost += lost;
            let lines = lines(&totals, &report);
            let warns = lines
                .iter()
                .any(|line| line.contains("warning[check.incomplete]"));
            assert!(
                lines[0].ends_with(ending) && warns == (lost > 0),
                "{lines:?}"
            );
        }
    }
}
