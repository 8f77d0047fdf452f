//! VCD, FST and GHW waveforms, which the `wellen` crate parses.
//!
//! The buses are found by their names. Where a bus may belong to several clocks, a first pass
//! chooses one. The second samples each bus at the rising edges of its clock.

mod clocks;
mod domains;
mod file;
mod guard;
mod sieve;
mod signals;

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::{ControlFlow, RangeInclusive};

use clocks::Fits;
use domains::Domains;
pub use file::Kind;
use file::Waveform;
use sieve::Needed;
use signals::Design;

use super::bus::{Buses, Collector, Moment};
use super::remarks::Remarks;
use super::{Error, Options, Place, Rereadable, SimTime};

/// The periods that a real packet bus has. A testbench without a timescale has one of seconds.
const REAL_PERIODS: RangeInclusive<SimTime> =
    SimTime::from_picoseconds(200)..=SimTime::from_picoseconds(1_000_000);

/// Reads the whole file, through `watch`.
pub fn read<R: Read + Seek + Send + Sync + 'static>(
    file: &Rereadable,
    kind: Kind,
    watch: impl Fn(File) -> R,
    options: &Options,
    remarks: &mut Remarks,
) -> Result<Buses, Error> {
    let open = || Waveform::open(watch(file.rewound()?), kind);
    let mut waveform = open()?;
    let timescale = waveform.timescale();
    remarks.timescale = Some(timescale);
    let design = Design::of(waveform.hierarchy(), options)?;
    let needed = Needed::of(design.probed_names());
    let mut clocks = design.clocks.clone();
    if clocks.iter().any(|clocks| clocks.len() > 1) {
        let mut fits = Fits::new(&design, &clocks);
        waveform.steps(&design.probes, &needed, |step| {
            fits.take(step);
            Ok(if fits.can_choose() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            })
        })?;
        clocks = fits.best();
        waveform = waveform.rewound(open)?;
    }

    let mut buses = design.buses.clone();
    for (bus, clocks) in buses.iter_mut().zip(&clocks) {
        let clock = &design.signals[clocks[0]].name;
        bus.description += &format!("; on the rising edge of {clock}");
    }
    let mut collector = Collector::new(buses, Some(timescale), options);
    let mut fits = Fits::new(&design, &clocks);
    let mut domains = Domains::new(&design, &clocks.concat());
    let cut = waveform.steps(&design.probes, &needed, |step| {
        fits.take(step);
        let moment = Moment {
            line: step.time,
            time: Some(timescale.time(step.time).duration()),
            stream: 0,
        };
        domains.take(step, moment, &mut collector)?;
        Ok(ControlFlow::Continue(()))
    })?;
    collector.drain()?;

    let has_packets = Vec::from_iter((0..clocks.len()).map(|bus| collector.has_packets(bus)));
    if options.clock.is_none() {
        fits.check(&has_packets, remarks)?;
    }
    if let Some((time, why)) = cut {
        let place = Place::Time(timescale.time(time));
        if !has_packets.contains(&true) {
            return Err(place.error(format!("{why}; no packet comes before that")));
        }
        remarks.cut_file(place, format_args!("{why}, and the rest is not read"));
    }
    let mut buses = collector.finish(remarks)?;
    let periods = (0..clocks.len())
        .filter(|&bus| has_packets[bus])
        .filter_map(|bus| fits.period(bus));
    if let Some(period) = periods
        .map(|it| timescale.time(it))
        .find(|it| !REAL_PERIODS.contains(it))
    {
        remarks.guess(format!(
            "a clock period of {period} is not that of a real link, so no timeout or wait is judged"
        ));
        buses.has_real_times = false;
    }
    Ok(buses)
}
