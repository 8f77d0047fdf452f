//! The one stream of events, which feeds every recording and report.
//!
//! Pages of entries go to the reader and come back empty, so nothing is allocated per packet and
//! the data path never waits. When all pages wait to be read, ordinary entries are counted and left out.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crossbeam_channel::{Receiver, Sender, bounded};

use super::faults::Mark;
pub use super::notice::{Grade, Notice, Score};
use super::setup::Setup;
use super::{Judged, Judgement, Received};
use crate::connect::spec::SenderSpec;
use crate::prefetch::prefetch_spare;
use crate::target::News;
use crate::transport::Outcome;

const PAGES: usize = 64;
/// Empty pages beyond these are freed one by one, so that a burst does not keep its memory for ever.
const SPARE_PAGES: usize = 2;
/// That begins so long after a page was last full, so that the next burst does not pay for fresh memory.
const BEFORE_FREES: Duration = Duration::from_secs(1);
const BETWEEN_FREES: Duration = Duration::from_millis(50);
const PAGE_ENTRIES: usize = 1024;
const PAGE_BYTES: usize = 1 << 20;
/// How far a page grows for entries that must not be lost.
const MOST_ENTRIES: usize = 1 << 16;
/// A frame up to this long is kept whole: a CM message is, and so is a handshake's SEND.
const SHORT_FRAME: usize = 384;
/// Of a longer one that is of no further interest, the headers and 32 bytes of payload or more.
const HEAD: usize = 160;

/// Something other than a frame.
#[derive(Clone, Debug)]
pub enum Event {
    Setup(Setup),
    News(News),
    Notice(Notice),
    Score(Score),
    /// From here on, recovery from faults is judged by these settings.
    Sender {
        spec: SenderSpec,
        is_suite: bool,
    },
}

/// What became of a frame.
#[derive(Clone, Copy, Debug)]
pub enum Seen {
    Roce(Judgement),
    /// A datagram for us on another port, a pause frame, or one for our own IP stack.
    Other,
    /// A fault of ours kept it from the engine.
    Withheld,
    Sent,
}

/// One item of the stream.
#[derive(Clone, Debug)]
pub enum Entry {
    Frame {
        seen: Seen,
        mark: Option<Mark>,
        bytes: Range<usize>,
        wire_len: usize,
        /// Kept apart, since `bytes` may be only the start of the frame.
        icrc: Option<u32>,
        checksum_offloaded: bool,
    },
    Event(Box<Event>),
    /// Frames that were never taken, and entries that the log had no room for.
    Gap {
        lost: u64,
        unlogged: u64,
    },
    /// With several threads, each enters where this set-up step took effect.
    Barrier(u64),
}

/// A place in the one order of several threads' entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The number of the last [`Entry::Barrier`].
    pub step: u64,
    /// Since 1970.
    pub time: Duration,
}

impl Entry {
    fn arrived(
        received: &Received<'_>,
        seen: Seen,
        mark: Option<Mark>,
        bytes: Range<usize>,
        icrc: Option<u32>,
    ) -> Entry {
        Entry::Frame {
            seen,
            mark,
            bytes,
            wire_len: received.cut_from.unwrap_or(received.frame.len()),
            icrc,
            checksum_offloaded: received.checksum_offloaded,
        }
    }
}

/// A run of entries, with the bytes of their frames.
#[derive(Debug, Default)]
pub struct Page {
    /// Each with its time since 1970.
    pub entries: Vec<(Duration, Entry)>,
    pub bytes: Vec<u8>,
    /// Every frame that arrived before this time has been entered.
    pub complete_until: Option<Duration>,
    /// With several threads: no frame of a later page lies before it.
    pub reached: Position,
}

impl Page {
    fn is_full(&self) -> bool {
        self.entries.len() >= PAGE_ENTRIES || self.bytes.len() >= PAGE_BYTES
    }
}

/// The data path's end. It keeps nothing until somebody listens.
#[derive(Debug, Default)]
pub struct Events {
    queue: Option<Box<Queue>>,
    /// The time since 1970 at which the endpoint's clock was zero.
    pub epoch: Duration,
    /// The endpoint's clock.
    clock: Duration,
    /// A link's time stamps may be a little ahead of that clock.
    latest_arrival: Duration,
}

#[derive(Debug)]
struct Queue {
    page: Page,
    written: Sender<Page>,
    free: Receiver<Page>,
    /// Since 1970.
    next_free: Duration,
    /// What the last page that was passed on had reached.
    published: Position,
    whole_frames: bool,
    /// What the next gap entry will say.
    lost: u64,
    left_out: u64,
    unlogged: u64,
}

/// The reader's end.
#[derive(Debug)]
pub struct Reader {
    pub written: Receiver<Page>,
    free: Sender<Page>,
}

impl Reader {
    pub fn recycle(&self, mut page: Page) {
        page.entries.clear();
        page.bytes.clear();
        page.complete_until = None;
        // There may be enough spare pages, or the writer may have finished.
        self.free.try_send(page).ok();
    }
}

/// Zero for an earlier time.
#[inline]
pub fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(super) fn wall_time(since_1970: Duration) -> SystemTime {
    UNIX_EPOCH + since_1970
}

impl Events {
    /// Without `whole_frames`, only faulty, duplicate and short frames are kept whole.
    pub fn listen(&mut self, whole_frames: bool) -> Reader {
        let ((written, to_read), (recycle, free)) = (bounded(PAGES + 1), bounded(PAGES));
        self.queue = Some(Box::new(Queue {
            page: Page::default(),
            written,
            free,
            next_free: Duration::ZERO,
            published: Position::default(),
            whole_frames,
            lost: 0,
            left_out: 0,
            unlogged: 0,
        }));
        Reader {
            written: to_read,
            free: recycle,
        }
    }

    /// Passes on the last page, and ends the stream.
    pub fn close(&mut self) {
        if let Some(mut queue) = self.queue.take() {
            queue.mark_gap(self.now());
            // This fails only if the reader is gone.
            queue.written.try_send(queue.page).ok();
        }
    }

    /// Whether anybody listens.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.queue.is_some()
    }

    /// The time of what is entered next, by the endpoint's clock.
    #[inline]
    pub fn set_time(&mut self, now: Duration) {
        self.clock = now;
    }

    /// What it was last set to.
    pub fn clock(&self) -> Duration {
        self.clock
    }

    /// Since 1970.
    pub fn now(&self) -> Duration {
        (self.epoch + self.clock).max(self.latest_arrival)
    }

    /// No further frame has arrived until this time of the endpoint's clock, which is evidence too.
    pub fn complete_until(&mut self, time: Duration) {
        if let Some(queue) = &mut self.queue {
            queue.page.complete_until = Some(self.epoch + time);
        }
    }

    /// All frames that are yet to be entered arrived after this time since 1970, or were lost.
    pub fn reach(&mut self, time: Duration) {
        if let Some(queue) = &mut self.queue {
            queue.page.reached.time = time;
        }
    }

    /// Enters an [`Entry::Barrier`]. If there is no room, the end of the page stands for it.
    pub fn barrier(&mut self, step: u64) {
        let time = self.now();
        if let Some(queue) = &mut self.queue {
            if queue.make_room(time, true) {
                queue.page.entries.push((time, Entry::Barrier(step)));
            }
            queue.page.reached.step = step;
        }
    }

    /// How many entries found no room.
    pub fn unlogged(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.unlogged)
    }

    pub(super) fn lost(&mut self, count: u64) {
        if let Some(queue) = &mut self.queue {
            queue.lost += count;
        }
    }

    /// A `vital` entry is kept even when the queue is full.
    #[inline]
    pub(super) fn judged(
        &mut self,
        received: &Received<'_>,
        icrc: Option<u32>,
        judged: &Judged<'_>,
        vital: bool,
    ) {
        let (verdict, seen) = (judged.judgement.verdict, Seen::Roce(judged.judgement));
        // A duplicate may differ from its original anywhere in the payload.
        let may_cut = verdict.violation.is_none() && verdict.outcome != Outcome::Duplicate;
        let entry = |bytes| Entry::arrived(received, seen, judged.mark, bytes, icrc);
        self.latest_arrival = since_1970(received.time);
        if let Some(queue) = &mut self.queue {
            queue.frame(self.latest_arrival, received.frame, vital, entry, may_cut);
        }
    }

    /// A frame with no verdict.
    pub(super) fn received(&mut self, received: &Received<'_>, seen: Seen, mark: Option<Mark>) {
        let entry = |bytes| Entry::arrived(received, seen, mark, bytes, None);
        if let Some(queue) = &mut self.queue {
            queue.frame(
                since_1970(received.time),
                received.frame,
                false,
                entry,
                false,
            );
        }
    }

    pub(super) fn sent(&mut self, frame: &[u8], mark: Option<Mark>) {
        let entry = |bytes| Entry::Frame {
            seen: Seen::Sent,
            mark,
            bytes,
            wire_len: frame.len(),
            icrc: frame.last_chunk().copied().map(u32::from_le_bytes),
            checksum_offloaded: false,
        };
        let time = self.now();
        if let Some(queue) = &mut self.queue {
            queue.frame(time, frame, false, entry, true);
        }
    }

    /// Adds an event. It is kept even when frames are being left out.
    pub fn push(&mut self, event: Event) {
        let time = self.now();
        if let Some(queue) = &mut self.queue
            && queue.make_room(time, true)
        {
            (queue.page.entries).push((time, Entry::Event(Box::new(event))));
        }
    }

    /// Tells the user something.
    pub fn notice(&mut self, notice: Notice) {
        self.push(Event::Notice(notice));
    }

    /// Passes on what has been written, unless the reader is still busy.
    pub fn publish(&mut self) {
        let time = self.now();
        if let Some(queue) = self.queue.as_mut().filter(|queue| queue.written.is_empty()) {
            queue.mark_gap(time);
            let page = &queue.page;
            if !page.entries.is_empty()
                || page.complete_until.is_some()
                || page.reached != queue.published
            {
                queue.turn_page();
            }
            if queue.free.len() > SPARE_PAGES && time >= queue.next_free {
                queue.next_free = time + BETWEEN_FREES;
                drop(queue.free.try_recv());
            }
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.close();
    }
}

impl Queue {
    fn frame(
        &mut self,
        time: Duration,
        frame: &[u8],
        vital: bool,
        entry: impl FnOnce(Range<usize>) -> Entry,
        may_cut: bool,
    ) {
        if self.make_room(time, vital) {
            let is_cut = may_cut && !self.whole_frames && frame.len() > SHORT_FRAME;
            let start = self.page.bytes.len();
            self.page
                .bytes
                .extend_from_slice(if is_cut { &frame[..HEAD] } else { frame });
            self.page
                .entries
                .push((time, entry(start..self.page.bytes.len())));
            // The reader's core has these lines, and the next lock would wait for them.
            prefetch_spare(&self.page.bytes, HEAD);
            prefetch_spare(&self.page.entries, 1);
        }
    }

    /// Says whether an entry may be added, and then first marks any gap.
    #[inline]
    fn make_room(&mut self, time: Duration, vital: bool) -> bool {
        let has_room = !self.page.is_full() || {
            self.next_free = time + BEFORE_FREES;
            self.turn_page() || (vital && self.page.entries.len() < MOST_ENTRIES)
        };
        if has_room {
            self.mark_gap(time);
        } else {
            self.left_out += 1;
            self.unlogged += 1;
        }
        has_room
    }

    #[inline]
    fn mark_gap(&mut self, time: Duration) {
        if self.lost > 0 || self.left_out > 0 {
            let gap = Entry::Gap {
                lost: std::mem::take(&mut self.lost),
                unlogged: std::mem::take(&mut self.left_out),
            };
            self.page.entries.push((time, gap));
        }
    }

    fn turn_page(&mut self) -> bool {
        if self.written.len() >= PAGES {
            return false;
        }
        self.published = self.page.reached;
        let fresh = Page {
            reached: self.published,
            ..self.free.try_recv().unwrap_or_default()
        };
        // There is a place for every page, so this fails only if the reader is gone.
        self.written
            .try_send(std::mem::replace(&mut self.page, fresh))
            .ok();
        true
    }
}
