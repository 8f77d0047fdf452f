//! PSN over time, for one requester.

use maud::{Markup, html};

use super::timeline::{Kind, Point, Series};

const SIZE: [f64; 2] = [960.0, 250.0];
const LEFT: f64 = 90.0;
const RIGHT: f64 = 900.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = 220.0;
const TICKS: u32 = 4;
const LEGEND: [(&str, &str); 4] = [
    ("request", "request"),
    ("answer", "answer"),
    ("warning", "NAK"),
    ("error", "faulty"),
];

fn class(point: &Point) -> &'static str {
    match point.kind {
        Kind::Nak => "warning",
        _ if point.is_faulty => "error",
        Kind::Request => "request",
        Kind::Answer => "answer",
    }
}

/// The least value, and the distance to the greatest, which is never 0.
fn span(values: impl Iterator<Item = f64> + Clone) -> (f64, f64) {
    let least = values.clone().fold(f64::INFINITY, f64::min);
    let distance = values.fold(least, f64::max) - least;
    (least, if distance > 0.0 { distance } else { 1.0 })
}

pub fn draw(series: &Series) -> Markup {
    let (start, duration) = span(series.points.iter().map(|point| point.when));
    let (lowest, range) = span(series.points.iter().map(|point| point.psn as f64));
    // Whole PSNs at every tick.
    let range = (range / f64::from(TICKS)).ceil() * f64::from(TICKS);
    let x = |share: f64| format!("{:.1}", LEFT + share * (RIGHT - LEFT));
    let y = |share: f64| format!("{:.1}", BOTTOM - share * (BOTTOM - TOP));
    let when = |share: f64| match (series.has_times, start + share * duration) {
        (true, seconds) => format!("{seconds:.6} s"),
        (false, frame) => format!("frame {frame:.0}"),
    };
    let psn = |share: f64| series.first_psn + (lowest + share * range) as i64 as u32;
    html! {
        svg.plot viewBox={ "0 0 " (SIZE[0]) " " (SIZE[1]) } role="img" aria-label="PSN over time" {
            @for tick in 0..=TICKS {
                @let share = f64::from(tick) / f64::from(TICKS);
                line.rail x1=(LEFT) x2=(RIGHT) y1=(y(share)) y2=(y(share)) {}
                text.quiet x=(LEFT - 10.0) y=(y(share)) dy="4" text-anchor="end" { (psn(share)) }
                text.quiet x=(x(share)) y=(BOTTOM + 22.0) text-anchor="middle" { (when(share)) }
            }
            @for ((class, name), place) in LEGEND.into_iter().zip([0.0, 0.12, 0.24, 0.34]) {
                g class=(class) {
                    circle cx=(x(place)) cy="10" r="3" {}
                    text x=(x(place + 0.01)) y="14" { (name) }
                }
            }
            @if series.thinned > 0 {
                text.quiet x=(RIGHT) y="14" text-anchor="end" { "1 in " (1_u64 << series.thinned.min(63)) " is drawn" }
            }
            @for point in &series.points {
                circle class=(class(point)) r=(if point.kind == Kind::Nak { 4 } else { 2 })
                    cx=(x((point.when - start) / duration)) cy=(y((point.psn as f64 - lowest) / range)) {}
            }
        }
    }
}
