//! Sparse memory with many locks, so that threads copy into one region at the same time.

use std::ops::Range;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use crate::rules::Violation;
use crate::transport::memory::{Allowance, Atomic, Memory, Sparse};

/// So many bytes in a row are under one lock, which then stays in one core's cache for a while.
const STRIPE: u64 = 64 << 10;
const LOCK_BITS: u32 = 6;

#[derive(Debug)]
pub struct Striped {
    parts: Box<[CachePadded<Sparse>]>,
    /// Stripes begin at aligned addresses, so that no atomic's word is in two.
    skew: u64,
}

impl Striped {
    /// For a region that begins at address `va`.
    pub fn new(va: u64, allowance: &Arc<Allowance>) -> Striped {
        let part = |_| CachePadded::new(Sparse::new(allowance));
        Striped {
            parts: (0..1 << LOCK_BITS).map(part).collect(),
            skew: va % 8,
        }
    }

    /// By a hash, since buffers are often a power of two apart.
    fn part(&self, offset: u64) -> &Sparse {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        let stripe = offset.wrapping_add(self.skew) / STRIPE;
        &self.parts[(stripe.wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - LOCK_BITS)) as usize]
    }

    /// Cuts a range where stripes end: each piece's offset, and its range within the whole.
    fn pieces(&self, offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = offset.wrapping_add(done as u64);
            let room = STRIPE - at.wrapping_add(self.skew) % STRIPE;
            let count = (room as usize).min(len - done);
            done += count;
            (count > 0).then_some((at, done - count..done))
        })
    }

    /// As [`Sparse::extents`].
    pub fn extents(&self) -> Vec<(u64, u64)> {
        let mut extents = Vec::from_iter(self.parts.iter().flat_map(|part| part.extents()));
        extents.sort_unstable();
        extents.dedup_by(|(next, next_len), (start, len)| {
            let touches = *next - *start <= *len;
            if touches {
                *len = (*len).max(*next - *start + *next_len);
            }
            touches
        });
        extents
    }
}

impl Memory for Striped {
    fn read(&self, offset: u64, out: &mut [u8]) {
        (self.pieces(offset, out.len()))
            .for_each(|(at, own)| self.part(at).read(at, &mut out[own]));
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Violation> {
        (self.pieces(offset, data.len()))
            .try_for_each(|(at, own)| self.part(at).write(at, &data[own]))
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Violation> {
        self.part(offset).atomic(offset, operation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_what_one_sparse_memory_would_even_if_its_region_is_not_aligned() {
        let (allowance, va) = (Allowance::new(u64::MAX), 0x1003);
        let (striped, plain) = (Striped::new(va, &allowance), Sparse::new(&allowance));
        let data = Vec::from_iter((0..=250).cycle().take(3 * STRIPE as usize));
        let outcome = |memory: &dyn Memory| {
            memory.write(STRIPE - 100, &data).unwrap();
            memory.write(9 * STRIPE, &data[..5]).unwrap();
            let words = (2 * STRIPE - 19..2 * STRIPE + 19).step_by(8);
            let add = |offset| memory.atomic(offset, Atomic::FetchAdd(u64::MAX / 3));
            let (originals, mut all) = (Vec::from_iter(words.map(add)), vec![9; 10 << 16]);
            memory.read(0, &mut all);
            (originals, all)
        };
        assert!(outcome(&striped) == outcome(&plain));
        assert_eq!(striped.extents(), plain.extents());
    }
}
