//! Traffic through the analyser. The expected reports of the recordings are in tests/check.
//!
//! `SOFTROCE_SEEDS=0..100000` sets the seeds of the random tests.

mod blame;
mod catalogue;
mod exchanges;
mod innocent;
mod limits;
mod mistakes;
mod pauses;
mod reactions;
mod recordings;
mod responders;
mod routine;
mod scene;
mod script;
mod unfinished;

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Analyser, Observation, Options, Report};
use crate::rules::Severity;
use crate::wire::Start;
use softroce_testing::assert_for_seeds;

/// Frames, ten microseconds apart.
fn feed(analyser: &mut Analyser, frames: &[Vec<u8>]) {
    for (number, bytes) in (1..).zip(frames) {
        let mut observation = Observation::new(number, Start::Ethernet, bytes);
        observation.place.time = Some(Duration::from_micros(10 * number));
        analyser.observe(&observation);
    }
}

fn check(options: Options, frames: &[Vec<u8>]) -> Report {
    let mut analyser = Analyser::new(options);
    feed(&mut analyser, frames);
    analyser.finish()
}

/// The causes of each finding that is at least so severe, or its rule if it has none.
fn named(report: &Report, least: Severity) -> BTreeSet<&'static str> {
    let findings = report.findings.iter().filter(|f| f.severity >= least);
    let names = findings.flat_map(|finding| {
        let causes = finding.causes.iter().map(|reason| reason.cause.id());
        causes.chain(finding.causes.is_empty().then(|| finding.rule.id()))
    });
    names.collect()
}
