//! Puts the events of several threads into one order.
//!
//! Each thread's own order is kept. Between threads, a frame follows all that arrived before it,
//! so no request comes before what caused it; and a set-up step stands where it took effect.

use std::time::Duration;

use crossbeam_channel::RecvTimeoutError;

use crate::endpoint::events::{Entry, Event, Page, Position, Reader, Seen};

/// What comes next.
#[derive(Debug)]
pub(super) enum Next<'a> {
    /// With its time, and the bytes of its page.
    Entry(Duration, &'a Entry, &'a [u8]),
    /// A page is over, or none has come. With it, the time until which every frame has been given.
    Pause(Option<Duration>),
}

struct Source<'a> {
    reader: &'a Reader,
    page: Option<Page>,
    /// The index of its next entry.
    next: usize,
    /// No frame of the page arrived later, whatever a clock that was set meanwhile has stamped.
    taken_at: Duration,
    /// Nothing that is yet to come lies before it.
    reached: Position,
    complete_until: Option<Duration>,
}

impl Source<'_> {
    fn position(&self) -> Position {
        let at_once = |step| Position {
            step,
            time: Duration::ZERO,
        };
        // News stands with the frame that follows it, which has caused it.
        let is_news =
            |entry: &Entry| matches!(entry, Entry::Event(it) if matches!(**it, Event::News(_)));
        let ahead = self.page.as_ref().map(|page| &page.entries[self.next..]);
        match ahead.map(|entries| entries.iter().find(|(_, entry)| !is_news(entry))) {
            None => self.reached,
            Some(Some((_, Entry::Barrier(step)))) => at_once(*step),
            Some(Some((time, Entry::Frame { seen, .. }))) if !matches!(seen, Seen::Sent) => {
                Position {
                    time: self.taken_at.min(*time),
                    ..self.reached
                }
            }
            // Its time is when we got round to it, and older frames may follow it.
            Some(_) => at_once(self.reached.step),
        }
    }

    fn end_page(&mut self) {
        if let Some(page) = self.page.take() {
            self.reached = page.reached;
            self.complete_until = page.complete_until.or(self.complete_until);
            self.reader.recycle(page);
        }
    }
}

/// Gives `take` every entry until all streams are closed, and a pause at least once in `timeout`.
/// `clock` is that of the entries.
pub(super) fn merge(
    readers: &[Reader],
    timeout: Duration,
    clock: impl Fn() -> Duration,
    mut take: impl FnMut(Next<'_>),
) {
    let mut sources = Vec::from_iter(readers.iter().map(|reader| Source {
        reader,
        page: None,
        next: 0,
        taken_at: Duration::ZERO,
        reached: Position::default(),
        complete_until: None,
    }));
    // Of equals the first, which records the set-up steps.
    while let Some(index) = (0..sources.len()).min_by_key(|index| sources[*index].position()) {
        let source = &mut sources[index];
        let Some(page) = &source.page else {
            match source.reader.written.recv_timeout(timeout) {
                Ok(page) => (source.page, source.next, source.taken_at) = (Some(page), 0, clock()),
                Err(RecvTimeoutError::Timeout) => take(Next::Pause(None)),
                Err(RecvTimeoutError::Disconnected) => drop(sources.remove(index)),
            }
            continue;
        };
        if let Some((time, entry)) = page.entries.get(source.next) {
            source.next += 1;
            match entry {
                Entry::Barrier(step) => source.reached.step = *step,
                _ => take(Next::Entry(*time, entry, &page.bytes)),
            }
        } else {
            let has_news = page.complete_until.is_some();
            source.end_page();
            let earliest = sources.iter().map(|source| source.complete_until).min();
            take(Next::Pause(earliest.flatten().filter(|_| has_news)));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;
    use crate::connect::spec::Declared;
    use crate::endpoint::events::Notice;
    use crate::endpoint::{Application, Received};
    use crate::target::{Policy, Target};
    use crate::wire::{Envelope, Headers, Opcode, Psn, Qpn};

    fn arrive(target: &mut Target, seconds: u64) {
        let packet = Headers::new(Opcode::SEND_ONLY, Qpn::new(0), Psn::new(0)).with_payload(&[]);
        let frame =
            Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into()).frame(&packet);
        let time = UNIX_EPOCH + Duration::from_secs(seconds);
        target.handle_frame(Duration::ZERO, &Received::whole(&frame, time));
    }

    #[test]
    fn frames_go_by_their_arrival_but_never_past_a_step() {
        let mut targets = [(); 2].map(|()| Target::new(Policy::around(&Declared::default())));
        let readers = targets
            .each_mut()
            .map(|it| it.endpoint.events.listen(false));
        for (target, times) in targets.iter_mut().zip([[1, 4], [2, 6]]) {
            times.into_iter().for_each(|time| arrive(target, time));
            target.endpoint.events.barrier(1);
        }
        targets[0].endpoint.events.notice(Notice::note("the step"));
        arrive(&mut targets[0], 7);
        arrive(&mut targets[1], 3);
        drop(targets);
        let mut order = Vec::new();
        let take = |next: Next<'_>| match next {
            Next::Entry(time, Entry::Frame { .. }, _) => order.push(time.as_secs().to_string()),
            Next::Entry(_, Entry::Event(event), _) if let Event::Notice(notice) = &**event => {
                order.push(notice.message.clone());
            }
            _ => {}
        };
        merge(&readers, Duration::MAX, || Duration::MAX, take);
        assert_eq!(order, ["1", "2", "4", "6", "the step", "3", "7"]);
    }
}
