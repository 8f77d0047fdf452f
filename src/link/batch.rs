//! Frames waiting to be sent, back to back in one buffer that is used again and again.

use std::collections::VecDeque;
use std::ops::Range;

/// A queue of frames. It stops allocating once it has grown to its working size.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    frames: VecDeque<Range<usize>>,
}

impl Batch {
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the frame that `build` appends to the buffer, which already holds the earlier frames.
    /// If it appends nothing, no frame is added.
    pub fn push_with<T>(&mut self, build: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.bytes.len();
        let result = build(&mut self.bytes);
        assert!(self.bytes.len() >= start, "earlier frames were cut");
        if self.bytes.len() > start {
            self.frames.push_back(start..self.bytes.len());
        }
        result
    }

    /// Adds a frame of `len` zeros, to be filled in.
    pub fn push_zeroed(&mut self, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.push_with(|bytes| bytes.resize(start + len, 0));
        &mut self.bytes[start..]
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(frame));
    }

    pub fn last_mut(&mut self) -> Option<&mut [u8]> {
        self.frames
            .back()
            .map(|range| &mut self.bytes[range.clone()])
    }

    /// Takes back the newest frame.
    pub fn pop(&mut self) {
        if let Some(range) = self.frames.pop_back() {
            self.bytes.truncate(range.start);
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.frames.iter().map(|range| &self.bytes[range.clone()])
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Removes the first `count` frames: those that a link has sent.
    pub fn consume(&mut self, count: usize) {
        self.frames.drain(..count.min(self.frames.len()));
        let dead = self.frames.front().map_or(self.bytes.len(), |f| f.start);
        // Moving the rest down only when it is the smaller half keeps the cost per frame constant.
        if dead >= self.bytes.len() - dead {
            self.bytes.drain(..dead);
            for frame in &mut self.frames {
                *frame = frame.start - dead..frame.end - dead;
            }
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.frames.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_come_out_as_they_were_built() {
        let mut batch = Batch::new();
        batch.push(b"one");
        batch.push_with(|_| ());
        batch.push_zeroed(3)[1] = 7;
        assert!(batch.iter().eq([b"one", &[0, 7, 0]]));
    }

    #[test]
    fn a_batch_that_never_empties_does_not_grow() {
        let mut batch = Batch::new();
        batch.push(&[0; 100]);
        batch.push(&[0; 100]);
        for round in 1..=200 {
            batch.push(&[round; 100]);
            batch.consume(1);
            assert_eq!(batch.iter().last().unwrap(), [round; 100]);
        }
        assert_eq!(batch.len(), 2);
        assert!(batch.bytes.capacity() <= 1000);
    }
}
