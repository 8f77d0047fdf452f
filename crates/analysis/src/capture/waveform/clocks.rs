//! How well each bus follows each of the clocks that it may have.

use super::file::Step;
use super::signals::Design;
use crate::capture::Error;
use crate::capture::bus::{ClockFit, Edges, Level};
use crate::capture::remarks::Remarks;

/// Measures, step by step.
#[derive(Debug)]
pub struct Fits<'a> {
    design: &'a Design,
    /// For each bus.
    clocks: &'a [Vec<usize>],
    fits: Vec<Vec<ClockFit>>,
    /// For each probe: the buses that it belongs to, and which of their signals it is.
    signals: Vec<Vec<(usize, usize)>>,
    /// For each probe that may be a clock: its column and its edges.
    edges: Vec<Option<(usize, Edges)>>,
    /// The buses that have several clocks, and have not yet shown which is theirs.
    undecided: usize,
}

impl<'a> Fits<'a> {
    pub fn new(design: &'a Design, clocks: &'a [Vec<usize>]) -> Self {
        let mut signals = vec![Vec::new(); design.probes.len()];
        let (mut edges, mut fits) = (vec![None; signals.len()], Vec::new());
        for (index, (bus, clocks)) in design.buses.iter().zip(clocks).enumerate() {
            let columns = bus.columns();
            for (signal, &column) in columns.iter().enumerate() {
                // One bit of a vector does not change whenever the vector does.
                if design.is_whole(column) {
                    signals[design.probe(column)].push((index, signal));
                }
            }
            for &column in clocks {
                edges[design.probe(column)] = Some((column, Edges::default()));
            }
            fits.push(vec![ClockFit::new(columns.len()); clocks.len()]);
        }
        let undecided = clocks.iter().filter(|clocks| clocks.len() > 1).count();
        Fits {
            design,
            clocks,
            fits,
            signals,
            edges,
            undecided,
        }
    }

    pub fn take(&mut self, step: &Step<'_>) {
        for &probe in step.changed {
            if let Some((column, edges)) = &mut self.edges[probe]
                && self.design.edge(*column, step) == [Level::Low, Level::High]
            {
                edges.rise(step.time);
            }
        }
        // Leaving the unknown state is no change that a clock has made.
        let changed = step.changed.iter().filter(|&&probe| {
            let words = [&step.before[probe], &step.now[probe]];
            words
                .iter()
                .all(|word| word.unknown.len() < word.bytes.len())
        });
        for &(bus, signal) in changed.flat_map(|&probe| &self.signals[probe]) {
            let fits = &mut self.fits[bus];
            if !fits[0].has_enough() {
                for (fit, &clock) in fits.iter_mut().zip(&self.clocks[bus]) {
                    let (_, edges) = self.edges[self.design.probe(clock)].unwrap_or_default();
                    fit.change(signal, step.time, edges);
                }
                self.undecided -= usize::from(fits.len() > 1 && fits[0].has_enough());
            }
        }
    }

    pub fn can_choose(&self) -> bool {
        self.undecided == 0
    }

    /// Leaves one clock for each bus.
    pub fn best(&self) -> Vec<Vec<usize>> {
        let buses = self.clocks.iter().zip(&self.fits);
        buses
            .map(|(clocks, fits)| vec![clocks[ClockFit::best(fits)]])
            .collect()
    }

    pub fn period(&self, bus: usize) -> Option<u64> {
        self.fits[bus][0].period()
    }

    /// A bus that is sampled with another clock than its own gives wrong packets, or none.
    ///
    /// Only the buses as far out as those with packets count: inner ones may glitch.
    pub fn check(&self, has_packets: &[bool], remarks: &mut Remarks) -> Result<(), Error> {
        let buses = || self.design.buses.iter().enumerate();
        let levels = buses()
            .filter(|it| has_packets[it.0])
            .map(|(_, bus)| (bus.is_register, bus.depth));
        let outermost = levels.min();
        for (index, bus) in buses().filter(|it| !self.fits[it.0][0].fits()) {
            let clock = &self.design.signals[self.clocks[index][0]].name;
            let why = format!(
                "no clock was found for {}, which changes more often than {clock} rises; dump its clock too, or name that with --clock",
                bus.name
            );
            let is_outer = outermost.is_none_or(|level| (bus.is_register, bus.depth) <= level);
            if is_outer && (has_packets[index] || outermost.is_none()) {
                return Err(Error::new(why));
            } else if is_outer {
                remarks.note("not read", why);
                remarks.unused_lines(0, 1);
            }
        }
        Ok(())
    }
}
