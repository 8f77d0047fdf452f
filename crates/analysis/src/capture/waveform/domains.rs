//! Reads each bus at the rising edges of its clock.
//!
//! A design has hundreds of streams, and most are idle most of the time. So a bus whose valid is
//! low is not read again until that changes.

use super::file::Step;
use super::signals::{Design, Snapshot};
use crate::capture::Error;
use crate::capture::bus::{Collector, Level, Moment};
use crate::capture::packets::Event;

/// The buses of a design, by their clocks.
#[derive(Debug)]
pub struct Domains<'a> {
    design: &'a Design,
    domains: Vec<Domain>,
    /// For each probe: the buses whose valid it is, each with its domain.
    gated: Vec<Vec<(usize, usize)>>,
    is_awake: Vec<bool>,
}

#[derive(Debug)]
struct Domain {
    clock: usize,
    buses: Vec<usize>,
    awake: Vec<usize>,
}

impl<'a> Domains<'a> {
    /// `clocks` has the clock of each bus.
    pub fn new(design: &'a Design, clocks: &[usize]) -> Self {
        let mut domains = Vec::<Domain>::new();
        let mut gated = vec![Vec::new(); design.probes.len()];
        for (bus, &clock) in clocks.iter().enumerate() {
            let is_own = |it: &Domain| design.probe(it.clock) == design.probe(clock);
            let domain = domains.iter().position(is_own).unwrap_or(domains.len());
            if domain == domains.len() {
                let (buses, awake) = Default::default();
                domains.push(Domain {
                    clock,
                    buses,
                    awake,
                });
            }
            domains[domain].buses.push(bus);
            domains[domain].awake.push(bus);
            for valid in design.buses[bus].valids().flatten() {
                gated[design.probe(valid)].push((bus, domain));
            }
        }
        Domains {
            design,
            domains,
            gated,
            is_awake: vec![true; clocks.len()],
        }
    }

    pub fn take(
        &mut self,
        step: &Step<'_>,
        moment: Moment,
        collector: &mut Collector<'_>,
    ) -> Result<(), Error> {
        let design = self.design;
        for &(bus, domain) in step.changed.iter().flat_map(|&probe| &self.gated[probe]) {
            if !std::mem::replace(&mut self.is_awake[bus], true) {
                self.domains[domain].awake.push(bus);
            }
        }
        let stays_low = |valid| design.edge(valid, step) == [Level::Low; 2];
        for domain in &mut self.domains {
            match design.edge(domain.clock, step) {
                [Level::Low, Level::High] => {
                    for &bus in &domain.awake {
                        collector.read(bus, &Snapshot { design, step }, moment)?;
                        let mut valids = design.buses[bus].valids();
                        self.is_awake[bus] = !valids.all(|valid| valid.is_some_and(stays_low));
                    }
                    domain.awake.retain(|&bus| self.is_awake[bus]);
                }
                // $dumpoff makes every signal unknown.
                [Level::Low | Level::High, Level::Unknown] => (domain.buses.iter())
                    .try_for_each(|&bus| collector.tell(bus, &Event::Interruption))?,
                _ => {}
            }
        }
        Ok(())
    }
}
