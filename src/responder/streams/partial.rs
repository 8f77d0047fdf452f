//! The frame that a stream is filling.

use std::ops::Range;

use smallvec::SmallVec;

use super::frame::Cause;

/// Bytes in further ranges count as missing.
const MAX_RANGES: usize = 1 << 14;

/// A frame that has begun.
#[derive(Debug, Default)]
pub struct Open {
    /// The address of its first byte.
    pub va: Option<u64>,
    pub slot: Option<u64>,
    /// How many PSNs it has taken, the lost ones too.
    pub packets: u64,
    /// Its length and its packets, where a RETH gives them.
    pub announced: Option<(u64, u64)>,
    /// The end of its last packet, as an offset and as an address.
    pub cursor: u64,
    pub next_va: Option<u64>,
    pub cause: Option<Cause>,
    /// Packets that came after a loss in their message.
    pub discarded: u64,
    /// It may have begun before we listened.
    pub is_first: bool,
    /// It is not kept once this is `None`.
    pub data: Option<Vec<u8>>,
    /// In order, and apart from each other.
    stored: SmallVec<[Range<u64>; 2]>,
}

impl Open {
    pub fn new(data: Option<Vec<u8>>, is_first: bool) -> Open {
        Open {
            data,
            is_first,
            ..Open::default()
        }
    }

    /// One loss that is not ours is enough to blame the sender.
    pub fn blame(&mut self, cause: Cause) {
        if self.cause.is_none() || cause == Cause::NotReceived {
            self.cause = Some(cause);
        }
    }

    /// A NIC would have stored nothing of this packet.
    pub fn refuse(&mut self, starts_message: bool, gap_cause: Cause) {
        let has_loss = self.cause.is_some_and(|it| it != Cause::Refused);
        self.discarded += u64::from(has_loss && !starts_message);
        self.blame(if gap_cause.is_ours() {
            gap_cause
        } else {
            Cause::Refused
        });
    }

    pub fn has_any_of(&self, range: &Range<u64>) -> bool {
        let index = self.stored.partition_point(|it| it.end <= range.start);
        !range.is_empty()
            && self
                .stored
                .get(index)
                .is_some_and(|it| it.start < range.end)
    }

    pub fn has_all_up_to(&self, len: u64) -> bool {
        self.stored.first() == Some(&(0..len))
    }

    /// None of these bytes is there yet. Data beyond `most` bytes is not kept.
    pub fn store(&mut self, offset: u64, bytes: &[u8], most: u64) {
        let range = offset..offset + bytes.len() as u64;
        if range.is_empty() {
            return;
        }
        let index = self.stored.partition_point(|it| it.end < range.start);
        let is_full = self.stored.len() >= MAX_RANGES;
        match self
            .stored
            .get_mut(index)
            .filter(|it| it.start <= range.end)
        {
            Some(near) => {
                *near = near.start.min(range.start)..near.end.max(range.end);
                if (self.stored.get(index + 1)).is_some_and(|next| next.start == range.end) {
                    self.stored[index].end = self.stored.remove(index + 1).end;
                }
            }
            None if is_full => return,
            None => self.stored.insert(index, range.clone()),
        }
        self.data.take_if(|_| range.end > most);
        match &mut self.data {
            Some(data) if data.len() as u64 == offset => data.extend_from_slice(bytes),
            Some(data) => {
                data.resize(data.len().max(range.end as usize), 0);
                data[offset as usize..range.end as usize].copy_from_slice(bytes);
            }
            None => {}
        }
    }

    /// What is not there of the first `len` bytes.
    pub fn missing(&self, len: u64) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(self.stored.iter().map(|it| it.end));
        let ends = self.stored.iter().map(|it| it.start.min(len)).chain([len]);
        let gaps = starts.zip(ends).map(|(start, end)| start..end);
        gaps.filter(|gap| !gap.is_empty()).collect()
    }
}
