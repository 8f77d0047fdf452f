//! The queue between the data path and whoever takes the frames. The data path never waits for it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::{Arc, Condvar};
use std::time::{Duration, Instant};

use super::frame::{Frame, State};
use crate::report::live::Spool;
use crate::sync::{Mutex, unpoisoned};

/// What a frame costs in the queue, besides its data.
const OVERHEAD: u64 = 256;
/// Progress shows after each write of this many bytes.
const CHUNK: usize = 1 << 16;

/// Where frames are written, and how.
#[derive(Debug)]
pub enum Consumer {
    /// A line of JSON for each frame, and then its data.
    Records(File),
    /// Only the data.
    Raw(File),
    /// A file for each frame, and the lines in an index.
    Directory { path: PathBuf, index: File },
}

/// A frame, and how many were left out just before it.
type Entry = (Frame, u64);

#[derive(Debug, Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: u64,
    skipped: u64,
    /// The frames that are queued, or being written.
    pending: u64,
    undelivered: u64,
    /// When the consumer last took something. `None` while the writer sleeps.
    progress: Option<Instant>,
    failure: Option<String>,
    is_closed: bool,
}

/// A clone is the same queue.
#[derive(Clone, Debug)]
pub struct Delivery {
    shared: Arc<(Mutex<Queue>, Condvar)>,
    /// How many bytes may wait.
    pub capacity: u64,
    /// Without a [`Consumer`], frames wait for [`Self::take_records`].
    pub has_consumer: bool,
}

fn cost(frame: &Frame) -> u64 {
    OVERHEAD + frame.len + (frame.metadata.len() + 16 * frame.missing.len()) as u64
}

fn write_line(
    out: &mut impl Write,
    (frame, skipped): &Entry,
    file: Option<&str>,
) -> io::Result<()> {
    let mut fields = frame.describe();
    if *skipped > 0 {
        fields["skipped"] = (*skipped).into();
    }
    if let Some(file) = file {
        fields["file"] = file.into();
    }
    serde_json::to_writer(&mut *out, &fields)?;
    out.write_all(b"\n")
}

impl Delivery {
    pub fn new(capacity: u64, has_consumer: bool) -> Delivery {
        Delivery {
            shared: Arc::default(),
            capacity,
            has_consumer,
        }
    }

    /// Writes on a thread that is never joined, since the consumer may block it for ever.
    /// Messages about it start with `name`.
    pub fn start(&self, consumer: Consumer, name: String) -> io::Result<()> {
        let (delivery, thread) = (self.clone(), std::thread::Builder::new());
        thread.name("softroce-deliver".into()).spawn(move || {
            let mut oldest = None;
            if let Err(error) = delivery.write_to(consumer, &mut oldest) {
                let from = oldest.map(|it| format!("; delivery is incomplete from frame {it} on"));
                let failure = format!("{name}: {error}{}", from.unwrap_or_default());
                delivery.shared.0.lock().failure = Some(failure);
                delivery.shared.1.notify_all();
            }
        })?;
        Ok(())
    }

    /// Says whether there was room.
    pub(super) fn push(&self, frame: Frame) -> bool {
        let mut queue = self.shared.0.lock();
        let has_room = queue.bytes == 0 || queue.bytes + cost(&frame) <= self.capacity;
        let count = u64::from(frame.state != State::Lost);
        if frame.data.is_none() || !has_room || queue.failure.is_some() {
            queue.skipped += frame.count;
            queue.undelivered += count;
            return false;
        }
        (queue.bytes, queue.pending) = (queue.bytes + cost(&frame), queue.pending + count);
        let skipped = std::mem::take(&mut queue.skipped);
        queue.entries.push_back((frame, skipped));
        if queue.progress.is_none() {
            queue.progress = Some(Instant::now());
            self.shared.1.notify_all();
        }
        true
    }

    /// The waiting frames, as [`Consumer::Records`] gets them.
    pub fn take_records(&self) -> Vec<u8> {
        let (mut queue, mut records) = (self.shared.0.lock(), Vec::new());
        (queue.bytes, queue.pending) = (0, 0);
        for entry in queue.entries.drain(..) {
            write_line(&mut records, &entry, None).expect("memory takes every write");
            records.extend(entry.0.data.unwrap_or_default());
        }
        records
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.shared.0.lock().failure.clone()
    }

    /// Waits for the consumer: for any time until `signalled` has a time, and then only while it
    /// reads. Returns how many frames it did not get.
    pub(super) fn finish(&self, signalled: impl Fn() -> Option<Instant>) -> u64 {
        const POLL_INTERVAL: Duration = Duration::from_millis(20);
        let mut queue = self.shared.0.lock();
        queue.is_closed = true;
        self.shared.1.notify_all();
        while let Some(progress) = queue.progress.filter(|_| self.has_consumer) {
            let idle = signalled().map(|since| since.max(progress).elapsed());
            if queue.failure.is_some() || idle.is_some_and(|idle| idle >= Spool::STALL_TIMEOUT) {
                return queue.undelivered + queue.pending;
            }
            queue = unpoisoned(self.shared.1.wait_timeout(queue, POLL_INTERVAL)).0;
        }
        queue.undelivered
    }

    /// `oldest` is the first frame that is not yet known to be written.
    fn write_to(&self, consumer: Consumer, oldest: &mut Option<u64>) -> io::Result<()> {
        let (file, directory, is_raw) = match consumer {
            Consumer::Records(file) => (file, None, false),
            Consumer::Raw(file) => (file, None, true),
            Consumer::Directory { path, index } => (index, Some(path), false),
        };
        let (queue, changed) = &*self.shared;
        let mut out = BufWriter::with_capacity(CHUNK, file);
        let (mut number, mut buffered) = (0, 0);
        loop {
            let next = queue.lock().entries.pop_front();
            let Some(entry) = next else {
                out.flush()?;
                *oldest = None;
                let mut queue = queue.lock();
                queue.pending -= std::mem::take(&mut buffered);
                if queue.entries.is_empty() {
                    queue.progress = None;
                    changed.notify_all();
                    let is_idle = |queue: &mut Queue| queue.entries.is_empty() && !queue.is_closed;
                    if unpoisoned(changed.wait_while(queue, is_idle))
                        .entries
                        .is_empty()
                    {
                        return Ok(());
                    }
                }
                continue;
            };
            let (frame, data) = (&entry.0, entry.0.data.as_deref().unwrap_or_default());
            number += entry.1;
            oldest.get_or_insert(frame.number);
            if let Some(directory) = &directory {
                let name = (frame.state != State::Lost).then(|| format!("{number:06}.bin"));
                if let Some(name) = &name {
                    File::create_new(directory.join(name))?.write_all(data)?;
                }
                write_line(&mut out, &entry, name.as_deref())?;
                out.flush()?;
                *oldest = None;
                queue.lock().pending -= u64::from(name.is_some());
            } else {
                if out.buffer().len() + data.len() + 4 * OVERHEAD as usize > CHUNK {
                    out.flush()?;
                    *oldest = Some(frame.number);
                    queue.lock().pending -= std::mem::take(&mut buffered);
                }
                if !is_raw {
                    write_line(&mut out, &entry, None)?;
                }
                for chunk in data.chunks(CHUNK) {
                    out.write_all(chunk)?;
                    queue.lock().progress = Some(Instant::now());
                }
            }
            number += frame.count;
            buffered += u64::from(directory.is_none() && frame.state != State::Lost);
            let mut queue = queue.lock();
            (queue.bytes, queue.progress) = (queue.bytes - cost(frame), Some(Instant::now()));
        }
    }
}
