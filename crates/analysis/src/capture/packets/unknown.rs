//! Where the bytes of a stream are X or Z.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
struct Spot {
    at: usize,
    line: u64,
    /// Lanes at the end of a word were left out before this byte, as not driven.
    is_left_out: bool,
}

/// Where each run of them begins, in order.
#[derive(Debug, Default)]
pub struct UnknownSpots(Vec<Spot>);

impl UnknownSpots {
    pub fn add(&mut self, at: usize, line: u64, is_left_out: bool) {
        if (self.0.last()).is_none_or(|last| (last.at, last.is_left_out) != (at, is_left_out)) {
            self.0.push(Spot {
                at,
                line,
                is_left_out,
            });
        }
    }

    /// The offset and the line of the first in a packet. If the packet `is_short` of its own
    /// length, the lanes that were left out were its bytes too.
    pub fn first_in(&self, packet: Range<usize>, is_short: bool) -> Option<(usize, u64)> {
        let spots = &self.0[self.0.partition_point(|it| it.at < packet.start)..];
        let mut spots = spots.iter().take_while(|it| it.at <= packet.end);
        let first = spots.find(|it| match it.is_left_out {
            true => is_short && it.at > packet.start,
            false => it.at < packet.end,
        })?;
        Some((first.at - packet.start, first.line))
    }

    /// Only these bytes remain, and they count from 0.
    pub fn keep(&mut self, bytes: Range<usize>) {
        self.0
            .retain(|it| bytes.contains(&it.at) || it.is_left_out && it.at == bytes.end);
        self.0.iter_mut().for_each(|it| it.at -= bytes.start);
    }
}
