//! Frames waiting to be sent, back to back in one buffer that is used again and again.

use std::collections::VecDeque;
use std::ops::Range;

/// A queue of frames. It stops allocating once it has grown to its working size.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Beyond the newest frame it holds old bytes, which need no clearing to be used again.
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
        let start = self.end();
        self.bytes.truncate(start);
        let result = build(&mut self.bytes);
        assert!(self.bytes.len() >= start, "earlier frames were cut");
        if self.bytes.len() > start {
            self.frames.push_back(start..self.bytes.len());
        }
        result
    }

    fn end(&self) -> usize {
        self.frames.back().map_or(0, |frame| frame.end)
    }

    /// Adds a frame of `len` bytes of earlier frames, all of which must be overwritten.
    #[inline]
    pub fn push_blank(&mut self, len: usize) -> &mut [u8] {
        let range = self.end()..self.end() + len;
        if self.bytes.len() < range.end {
            self.bytes.resize(range.end, 0);
        }
        self.frames.push_back(range.clone());
        if cfg!(debug_assertions) {
            // So that a test notices a byte that is left as it was.
            self.bytes[range.clone()].fill(0xa5);
        }
        &mut self.bytes[range]
    }

    pub fn push_zeroed(&mut self, len: usize) -> &mut [u8] {
        let frame = self.push_blank(len);
        frame.fill(0);
        frame
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.push_with(|bytes| bytes.extend_from_slice(frame));
    }

    #[inline]
    pub fn last_mut(&mut self) -> Option<&mut [u8]> {
        self.frames
            .back()
            .map(|range| &mut self.bytes[range.clone()])
    }

    #[inline]
    pub fn change_newest(&mut self, count: usize, mut change: impl FnMut(&mut [u8])) {
        for index in self.frames.len() - count..self.frames.len() {
            change(&mut self.bytes[self.frames[index].clone()]);
        }
    }

    /// Takes back the newest frame.
    pub fn pop(&mut self) {
        self.frames.pop_back();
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
        let (dead, end) = (self.frames.front().map_or(0, |f| f.start), self.end());
        // Moving the rest down only when it is the smaller half keeps the cost per frame constant.
        if dead >= end - dead {
            self.bytes.copy_within(dead..end, 0);
            for frame in &mut self.frames {
                *frame = frame.start - dead..frame.end - dead;
            }
        }
    }

    pub fn clear(&mut self) {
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
        batch.push(b"taken back");
        batch.pop();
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
