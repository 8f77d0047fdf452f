//! Runs a server, its further threads and its reporter to their end.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use softroce_io::{Attachment, Handle};

use super::threads::Threads;
use super::{Config, Server};
use crate::endpoint::events::Reader;
use crate::report::live::{Ending, Outputs, Reporter, Totals};
use crate::target::{ServedRegion, Setup, Target};

/// What a thread leaves.
struct Ended {
    totals: Totals,
    regions: Vec<ServedRegion>,
    failure: Option<io::Error>,
}

impl Server {
    /// Adds a thread for each link, which must bring the frames of the shards from 1 on.
    /// It comes before anything is declared.
    pub fn spread(&mut self, config: &Config, links: Vec<Attachment>) -> io::Result<()> {
        if links.is_empty() {
            return Ok(());
        }
        let count = links.len() as u32 + 1;
        let handshakes = self.handshakes.as_ref().map(AsFd::as_fd);
        self.responder.host.threads = Some(Arc::new(Threads::new(count, handshakes)?));
        for (target, link) in self
            .responder
            .host
            .target
            .split(count)
            .into_iter()
            .zip(links)
        {
            let (mut responder, events) = config.build_beside(&self.responder, target);
            let steps = Target::steps_for(&config.declared);
            for step in steps.filter(|step| matches!(step, Setup::Qp(_))) {
                (responder.host.target.apply(&step)).map_err(io::Error::other)?;
            }
            let server = Server::new(responder, link, None, &self.port.runtime)?;
            self.unstarted.push((server, events));
        }
        Ok(())
    }

    /// Serves beside a reporter until a limit is reached, and completes the reports whatever stops
    /// it. Meanwhile it calls `beside`. Also returns how many RoCE packets came.
    pub fn run(
        mut self,
        (events, outputs): (Reader, Outputs),
        beside: impl FnOnce(),
    ) -> io::Result<(Ending, u64)> {
        let mut reporter = Reporter::new(outputs, *self.responder.host.target.policy());
        let (runtime, threads) = (
            self.port.runtime.clone(),
            self.responder.host.threads.clone(),
        );
        let mut readers = vec![events];
        for (mut server, events) in std::mem::take(&mut self.unstarted) {
            server.limits = self.limits.clone();
            (self.responder.host.others).push(Arc::new(runtime.spawn(server)?));
            readers.push(events);
        }
        let (others, clock) = (self.responder.host.others.clone(), || {
            runtime.epoch() + runtime.now()
        });
        let ended = std::thread::scope(|scope| {
            scope.spawn(|| {
                reporter.follow(&readers, clock, || {
                    threads.iter().for_each(|it| it.give_way())
                })
            });
            let (first, threads) = (runtime.spawn(self)?, threads.as_deref());
            let others = Vec::from_iter(others.into_iter().map(|server| {
                scope.spawn(move || {
                    let ended = wait_for_end(&server);
                    threads.inspect(|threads| threads.note_stopped());
                    ended
                })
            }));
            beside();
            let first = wait_for_end(&first);
            threads.inspect(|threads| threads.stop());
            let others = others.into_iter().map(|it| it.join().ok().flatten());
            let all = others.fold(first, |all, other| Some(all?.with(other?)));
            all.ok_or_else(|| io::Error::other("the data path has ended by an internal error"))
        });
        let Ended {
            mut totals,
            regions,
            failure,
        } = ended?;
        threads.inspect(|threads| threads.set_peaks(&mut totals.tally));
        let packets = totals.tally.packets();
        let ending = reporter.finish(clock(), totals, &regions);
        failure.map_or(Ok((ending, packets)), Err)
    }
}

/// `None` if its thread has panicked.
fn wait_for_end(server: &Handle<Server>) -> Option<Ended> {
    server.wait_for(Duration::MAX, |server| {
        Some(Ended {
            totals: server.totals.clone()?,
            regions: Vec::from_iter(server.responder.host.target.regions().cloned()),
            failure: server.failure.take(),
        })
    })
}

impl Ended {
    fn with(mut self, other: Ended) -> Ended {
        self.totals.add(other.totals);
        self.regions.extend(other.regions);
        self.failure = self.failure.or(other.failure);
        self
    }
}
