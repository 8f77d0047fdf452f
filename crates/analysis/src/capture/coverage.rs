//! How much of an input reached the judge, and what did not.

use rangemap::RangeSet;

/// A reason why something that may be RoCE was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortfall {
    /// Counts files that end inside a record, or are damaged.
    CutFile,
    /// Counts the packets that the capturing side says it lost.
    Drops,
    /// Counts lines, or the beats of a waveform.
    UnusedLines,
    /// Counts frames with a link type or a tunnel that is not read.
    Unreadable,
    /// Counts frames that are delivered, and go on behind their datagram with a RoCE packet.
    Joined,
}

/// How often a shortfall occurred, and between which frames. Frame 0 stands for no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub count: u64,
    pub first_frame: u64,
    pub last_frame: u64,
    pub first_line: Option<u64>,
}

/// The lines of a text dump. In a bus dump each is one beat. The last three add up to the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct LineCounts {
    pub total: u64,
    /// Their bytes are in a frame.
    pub used: u64,
    /// Titles, comments, blank lines and idle beats.
    pub other: u64,
    /// They look like data, and some of it is in no frame.
    pub unused: u64,
}

/// Counts each line once, although it may hold several buses or packets.
#[derive(Debug, Default)]
pub struct LineLedger {
    total: u64,
    with_data: u64,
    unused: u64,
    /// The newest of the unused lines, by their number in the current file.
    recent: RangeSet<u64>,
}

impl LineLedger {
    /// More than the lines of the longest packet can make.
    const MAX_RANGES: usize = 1 << 18;

    pub fn count(&mut self, has_data: bool) {
        self.total += 1;
        self.with_data += u64::from(has_data);
    }

    /// Says whether the line was not yet known to be unused.
    pub fn mark_unused(&mut self, line: u64) -> bool {
        if self.recent.contains(&line) {
            return false;
        }
        if self.recent.len() == Self::MAX_RANGES
            && let Some(oldest) = self.recent.first().cloned()
        {
            self.recent.remove(oldest);
        }
        self.recent.insert(line..line + 1);
        self.unused += 1;
        true
    }

    /// For lines whose numbers are no longer known.
    pub fn add_unused(&mut self, count: u64) {
        self.unused += count;
    }

    /// The newest of the unused lines, and how many others there are.
    pub fn unused(&self) -> (impl Iterator<Item = u64>, u64) {
        let known = || self.recent.iter().cloned().flatten();
        (known(), self.unused - known().count() as u64)
    }

    pub fn begin_file(&mut self) {
        self.recent.clear();
    }

    /// `None` if no text was read.
    pub fn counts(&self) -> Option<LineCounts> {
        (self.total > 0).then(|| LineCounts {
            total: self.total,
            used: self.with_data.saturating_sub(self.unused),
            other: self.total - self.with_data,
            unused: self.unused.min(self.with_data),
        })
    }
}
