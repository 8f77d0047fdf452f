//! One connection as a ladder diagram.

use maud::{Markup, html};

use super::timeline::{Kind, Row, Track};
use crate::diagnose::counted;

const WIDTH: usize = 960;
const RAILS: [usize; 2] = [220, 680];
const TOP: usize = 34;
const STEP: usize = 26;

enum Line<'a> {
    Packet(&'a Row<'a>),
    LeftOut(u64),
}

pub fn draw(track: &Track<'_>) -> Markup {
    let (mut lines, mut shown) = (Vec::new(), 0);
    let left_out = |count| (count > 0).then_some(Line::LeftOut(count));
    for row in &track.rows {
        lines.extend(left_out(row.index - shown - 1));
        lines.push(Line::Packet(row));
        shown = row.index;
    }
    lines.extend(left_out(track.packets - shown));
    let height = TOP + STEP * (lines.len() + 1);
    html! {
        svg.ladder viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label="Ladder diagram" {
            @for (name, x) in track.ends.iter().zip(RAILS) {
                text.name x=(x) y="16" text-anchor="middle" { (name) }
                line.rail x1=(x) x2=(x) y1="24" y2=(height) {}
            }
            @for (index, line) in lines.iter().enumerate() {
                @let y = TOP + STEP * index + STEP / 2;
                @match line {
                    Line::Packet(row) => (arrow(row, y)),
                    Line::LeftOut(count) => text.quiet x=(middle()) y=(y) text-anchor="middle" {
                        "… " (counted(*count, "packet")) " …"
                    },
                }
            }
        }
    }
}

fn middle() -> usize {
    RAILS[0].midpoint(RAILS[1])
}

fn arrow(row: &Row<'_>, y: usize) -> Markup {
    let (from, to) = (RAILS[row.sender], RAILS[1 - row.sender]);
    let barb = if to > from { to - 8 } else { to + 8 };
    let class = match (row.finding, row.kind) {
        (Some(finding), _) => finding.severity.to_string(),
        (None, Kind::Request) => "request".to_owned(),
        (None, Kind::Answer) => "answer".to_owned(),
        (None, Kind::Nak) => "warning".to_owned(),
    };
    let time = (row.time).map(|time| format!(" at {:.6} s", time.as_secs_f64()));
    html! {
        text.quiet x=(RAILS[0] - 14) y=(y + 4) text-anchor="end" { "#" (row.frame) (time.unwrap_or_default()) }
        g class=(class) {
            line x1=(from) x2=(to) y1=(y) y2=(y) {}
            path d=(format!("M{to} {y}L{barb} {}V{}z", y - 4, y + 4)) {}
            text x=(middle()) y=(y - 5) text-anchor="middle" { (row.label) }
            @if let Some(finding) = row.finding {
                a href={ "#finding-" (finding.key.0) } { text x=(RAILS[1] + 14) y=(y + 4) { (finding.rule) } }
            }
        }
    }
}
