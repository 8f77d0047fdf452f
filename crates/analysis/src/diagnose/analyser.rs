//! The one entry point: frames in, findings out.

use std::time::Duration;

use super::coverage::{Coverage, Lack};
use super::findings::Findings;
use super::judge::Judge;
use super::watch::{Taken, Watch};
use super::{
    Ahead, Annotation, Connection, ConnectionId, Dissected, EndId, Observation, Options, Path,
    Place, Report, Subject, Vetted, integrity, summary,
};
use crate::connect::spec::SenderSpec;

/// Judges frames in the order of their capture, in bounded memory.
///
/// Call [`Self::observe`] for each frame, and [`Self::finish`] at the end.
#[derive(Debug)]
pub struct Analyser {
    findings: Findings,
    watch: Watch,
    last: Place,
    /// When the flows were last searched for silences.
    searched_at: Duration,
}

impl Analyser {
    pub fn new(options: Options) -> Analyser {
        Analyser {
            findings: Findings::default(),
            watch: Watch::new(&options),
            last: Place::default(),
            searched_at: Duration::ZERO,
        }
    }

    pub fn observe(&mut self, observation: &Observation<'_>) -> Annotation<'_> {
        match Vetted::of(observation, self.watch.udp_port) {
            Some(vetted) => self.observe_parsed(Ahead::Vetted(&vetted), || *observation),
            None => self.observe_in_full(observation, None),
        }
    }

    /// As [`Self::observe`], for a caller that has parsed the frame ahead. Most frames then need no
    /// observation.
    #[inline(always)]
    pub(crate) fn observe_parsed<'a>(
        &mut self,
        frame: Ahead<'_>,
        observation: impl FnOnce() -> Observation<'a>,
    ) -> Annotation<'_> {
        let dissected = match frame {
            Ahead::Dissected(dissected) => Some(dissected),
            Ahead::Vetted(vetted) => {
                self.findings.touched.clear();
                self.last = vetted.place;
                if let Some(sender) = (self.watch).take_routine(vetted, &mut self.findings) {
                    return self.annotate(Taken {
                        sender: Some(sender),
                        ..Coverage::Judged.into()
                    });
                }
                None
            }
        };
        self.observe_in_full(&observation(), dissected)
    }

    #[inline(never)]
    fn observe_in_full(
        &mut self,
        observation: &Observation<'_>,
        frame: Option<&Dissected<'_>>,
    ) -> Annotation<'_> {
        let parsed;
        let frame = match frame {
            Some(frame) => frame,
            None => {
                parsed = Dissected::new(observation.bytes, observation.start, self.watch.udp_port);
                &parsed
            }
        };
        self.findings.touched.clear();
        self.last = observation.place;
        let taken = (self.watch).take_frame(observation, frame, &mut self.findings);
        self.annotate(taken)
    }

    #[inline(always)]
    fn annotate(&mut self, taken: Taken) -> Annotation<'_> {
        (taken.coverage).count(&mut self.watch.packets, &mut self.findings, &self.last);
        Annotation {
            sender: taken.sender,
            uncut_len: taken.uncut_len,
            findings: &self.findings.touched,
        }
    }

    /// Counts a frame that may hold RoCE, and that the caller could not open.
    pub fn observe_unreadable(&mut self, place: Place) {
        self.last = place;
        Coverage::Unchecked(Lack::Wrapped).count(
            &mut self.watch.packets,
            &mut self.findings,
            &place,
        );
    }

    /// Takes a frame of which nothing can be judged but its bytes that are X or Z.
    pub fn observe_unknown(&mut self, observation: &Observation<'_>) {
        let judge = &mut Judge::new(&mut self.findings, Subject::default(), observation.place);
        integrity::blame_unknown(observation.unknown, judge);
    }

    /// Takes a connection whose numbers the caller knows at first hand.
    pub fn learn(&mut self, connection: Connection) -> ConnectionId {
        self.add(connection, true)
    }

    /// Takes a connection as if from a handshake: other traffic may run beside it.
    pub fn assume(&mut self, connection: Connection) -> ConnectionId {
        self.add(connection, false)
    }

    fn add(&mut self, mut connection: Connection, stated: bool) -> ConnectionId {
        if connection.from_frame == 0 {
            connection.from_frame = self.last.frame + 1;
        }
        let (watch, mut judge) = self.between_frames();
        watch.tracker.learn(connection, stated, &mut judge)
    }

    /// More has become known of a connection, or it has changed.
    pub fn amend(&mut self, id: ConnectionId, mut connection: Connection) {
        if let Some(known) = self.connection(id).filter(|_| connection.from_frame == 0) {
            connection.from_frame = known.from_frame;
        }
        let (watch, mut judge) = self.between_frames();
        watch.tracker.amend(id, connection, &mut judge);
    }

    /// The connection is over, and what it left open is judged. Its numbers are remembered for a
    /// while, as stale ones.
    pub fn close(&mut self, id: ConnectionId) {
        let (watch, mut judge) = self.between_frames();
        watch.tracker.retire_all_of(id, &mut judge);
        watch.tracker.close(id, &mut judge);
    }

    /// Frames were lost on the observing side here. No sender is blamed for what follows from it.
    pub fn gap(&mut self) {
        self.watch.tracker.last_gap = Some(self.last.frame);
    }

    /// The observer was listening until this time, and saw no more frames.
    pub fn pass_time(&mut self, now: Duration) {
        /// Each search goes through all the flows.
        const BETWEEN_SEARCHES: Duration = Duration::from_millis(500);
        self.last.time = self.last.time.max(Some(now));
        if now.saturating_sub(self.searched_at) >= BETWEEN_SEARCHES {
            self.searched_at = now;
            let (watch, mut judge) = self.between_frames();
            watch.tracker.judge_silences(&mut judge);
        }
    }

    /// The frames are the receiver's own account: none is missing unless [`Self::gap`] says so.
    pub fn observe_as_receiver(&mut self) {
        self.watch.tracker.is_first_hand = true;
    }

    /// The senders' settings, unless the options state them.
    pub fn assume_sender(&mut self, sender: SenderSpec) {
        self.watch.tracker.sender.get_or_insert(sender);
    }

    /// The findings so far. What only the end of the traffic can tell is not among them.
    pub fn report(&mut self) -> Report {
        let Watch {
            tracker,
            packets,
            surroundings,
            ..
        } = &mut self.watch;
        let lacking = tracker.refresh(&mut self.findings);
        Report {
            packets: *packets,
            findings: self.findings.to_vec(),
            learned: summary::learned(&tracker.registry),
            unchecked: lacking.sentences().collect(),
            other_traffic: surroundings.other_traffic(),
        }
    }

    /// The input has ended: judges what was still open, and reports.
    pub fn finish(&mut self) -> Report {
        let (watch, mut judge) = self.between_frames();
        let tracker = &watch.tracker;
        let is_quiet = watch.packets.roce == 0;
        let matters = |path: Path| {
            let is_announced = tracker.registry.recent().any(|(end_id, entry)| {
                entry.carries(end_id.end, path) && entry.path_from(end_id.end).destination.is_some()
            });
            let is_heard = tracker.flows.has_any_along(path.reversed());
            !tracker.flows.has_any_along(path) && (is_announced || is_heard)
        };
        watch
            .surroundings
            .settle(|path| is_quiet || matters(path), &mut judge);
        watch.cm.settle(&mut judge);
        watch.tracker.settle_all(&mut judge);
        self.report()
    }

    #[inline]
    fn between_frames(&mut self) -> (&mut Watch, Judge<'_>) {
        let judge = Judge::new(&mut self.findings, Subject::default(), self.last);
        (&mut self.watch, judge)
    }

    /// Changes whenever a finding is new, so that a caller knows when to ask for a report.
    pub fn findings_revision(&self) -> u64 {
        self.findings.revision
    }

    /// In the order in which they became known.
    #[cfg(test)]
    pub fn connections(&self) -> impl Iterator<Item = (ConnectionId, Connection)> {
        let all = self.watch.tracker.registry.iter();
        let whole = all.filter(|(_, entry)| entry.merged.is_none());
        whole.map(|(id, entry)| (id, entry.view()))
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Connection> {
        self.watch
            .tracker
            .registry
            .get(id)
            .map(|entry| entry.view())
    }

    /// Whether a connection that has ended may have been given another's responses.
    pub fn is_ambiguous(&self, id: ConnectionId) -> bool {
        (self.watch.tracker.registry.get(id)).is_some_and(|entry| entry.shown.is_ambiguous)
    }

    /// Where an end of an earlier annotation is now, as inferred halves are joined.
    pub fn settled_end_id(&self, end_id: EndId) -> EndId {
        let entry = self.watch.tracker.registry.get(end_id.connection);
        match entry.and_then(|entry| entry.merged) {
            Some(first) if end_id.end == 0 => first,
            Some(first) => first.opposite(),
            None => end_id,
        }
    }
}
