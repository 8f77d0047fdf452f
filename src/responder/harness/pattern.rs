//! The bytes of a test pattern at any offset, and whether bytes are a piece of it.

use crate::connect::spec::{PatternKind, Word};

/// How far from its place a piece of a PRBS is looked for.
const PRBS_REACH: u64 = 1 << 16;

/// A pattern that begins at address `base`.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub kind: PatternKind,
    pub base: u64,
}

impl Pattern {
    pub fn bytes(self, offset: u64, len: usize) -> Vec<u8> {
        let (word, first, step) = match self.kind {
            PatternKind::Counter { word, start } => (word, start, 1),
            PatternKind::Address(word) => (word, self.base, word.width.into()),
            PatternKind::Prbs { order, tap, seed } => {
                let mut register = Prbs {
                    order,
                    tap,
                    state: seed,
                }
                .skipped(offset.wrapping_mul(8));
                return (0..len).map(|_| register.byte()).collect();
            }
        };
        let width = u64::from(word.width);
        let byte = |at: u64| {
            let value = first.wrapping_add((at / width).wrapping_mul(step));
            let lane = if word.big_endian {
                width - 1 - at % width
            } else {
                at % width
            };
            (value >> (8 * lane)) as u8
        };
        (0..len as u64)
            .map(|index| byte(offset.wrapping_add(index)))
            .collect()
    }

    /// Whether these bytes belong somewhere in the pattern.
    pub fn has(self, piece: &[u8], near: u64) -> bool {
        match self.kind {
            PatternKind::Prbs { order, tap, .. } => {
                let Some((head, rest)) = piece.split_first_chunk::<4>() else {
                    return false;
                };
                let state = u32::from_be_bytes(*head) >> (32 - order);
                let mut register = Prbs { order, tap, state };
                state != 0 && !rest.is_empty() && piece.iter().all(|byte| *byte == register.byte())
            }
            _ => self.find(piece, near).is_some(),
        }
    }

    /// The pattern as it goes on from these bytes, and their offset in it.
    pub fn resume(self, piece: &[u8], near: u64) -> Option<(Pattern, u64)> {
        let PatternKind::Prbs { order, tap, .. } = self.kind else {
            return Some((self, self.find(piece, near)?));
        };
        let seed = u32::from_be_bytes(*piece.first_chunk()?) >> (32 - order);
        let kind = PatternKind::Prbs { order, tap, seed };
        self.has(piece, near)
            .then_some((Pattern { kind, ..self }, 0))
    }

    /// The offset at which they belong, the one nearest to `near` if the pattern repeats.
    pub fn find(self, piece: &[u8], near: u64) -> Option<u64> {
        let (word, first, step): (Word, u64, u64) = match self.kind {
            PatternKind::Counter { word, start } => (word, start, 1),
            PatternKind::Address(word) => (word, self.base, word.width.into()),
            PatternKind::Prbs { .. } => {
                let from = near.saturating_sub(PRBS_REACH);
                let around = self.bytes(from, 2 * PRBS_REACH as usize);
                let places = (from..).zip(around.windows(piece.len().max(1)));
                let places = places
                    .filter(|(_, bytes)| *bytes == piece)
                    .map(|(at, _)| at);
                return places.min_by_key(|at| at.abs_diff(near));
            }
        };
        let (width, unused_bits) = (usize::from(word.width), 64 - 8 * u32::from(word.width));
        let due = first.wrapping_add((near / width as u64).wrapping_mul(step));
        (0..width).find_map(|skew| {
            let lanes = piece.get(skew..skew + width)?.iter();
            let join = |value: u64, byte: &u8| value << 8 | u64::from(*byte);
            let value = if word.big_endian {
                lanes.fold(0, join)
            } else {
                lanes.rev().fold(0, join)
            };
            let distance = (value.wrapping_sub(due) << unused_bits).cast_signed() >> unused_bits;
            let index = (near / width as u64).checked_add_signed(distance / step as i64)?;
            let at = index.checked_mul(width as u64)?.checked_sub(skew as u64)?;
            (piece.len() >= 2 * width && self.bytes(at, piece.len()) == piece).then_some(at)
        })
    }
}

/// The next `order` bits of the sequence, the first of them on top.
#[derive(Clone, Copy)]
struct Prbs {
    order: u8,
    tap: u8,
    state: u32,
}

impl Prbs {
    fn bit(&mut self) -> u8 {
        let top = self.state >> (self.order - 1) & 1;
        let next = top ^ (self.state >> (self.tap - 1) & 1);
        self.state = (self.state << 1 | next) & (u32::MAX >> (32 - self.order));
        top as u8
    }

    fn byte(&mut self) -> u8 {
        (0..8).fold(0, |byte, _| byte << 1 | self.bit())
    }

    /// The register is linear, so `count` steps are x^count modulo its polynomial.
    fn skipped(self, count: u64) -> Prbs {
        let modulus = 1 << self.order | 1 << (self.order - self.tap) | 1_u64;
        let times_x = |value: u64| (value << 1) ^ (modulus * (value >> (self.order - 1)));
        let product = |one: u64, other: u64| {
            (0..self.order)
                .rev()
                .fold(0, |sum, bit| times_x(sum) ^ (one * (other >> bit & 1)))
        };
        let power = (0..u64::BITS - count.leading_zeros())
            .rev()
            .fold(1, |power, bit| {
                let square = product(power, power);
                if count >> bit & 1 == 1 {
                    times_x(square)
                } else {
                    square
                }
            });
        let (mut stepping, mut state) = (self, 0);
        for bit in 0..self.order {
            state ^= stepping.state * (power >> bit & 1) as u32;
            stepping.bit();
        }
        Prbs { state, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::connect::spec::PatternSpec;

    fn pattern(text: &str) -> Pattern {
        let kind = text.parse::<PatternSpec>().unwrap().kind;
        Pattern {
            kind,
            base: 0x1_0000,
        }
    }

    #[test]
    fn the_patterns_are_the_usual_ones() {
        assert_eq!(
            pattern("counter,width=2,endian=big,start=255").bytes(1, 3),
            [255, 1, 0]
        );
        assert_eq!(pattern("address,width=4").bytes(4, 4), [4, 0, 1, 0]);
        assert_eq!(
            pattern("prbs,order=7").bytes(0, 4),
            [0xfe, 0x04, 0x18, 0x51]
        );
    }

    #[test]
    fn any_piece_is_made_alone_and_found_again() {
        for text in [
            "counter",
            "counter,width=8,endian=big",
            "address",
            "prbs",
            "prbs,order=23,seed=5",
        ] {
            let pattern = pattern(text);
            let whole = pattern.bytes(0, 3000);
            let mut piece = pattern.bytes(2001, 32);
            assert_eq!(piece, whole[2001..2033], "{text}");
            assert!(
                pattern.has(&piece, 64) && pattern.find(&piece, 64) == Some(2001),
                "{text}"
            );
            piece[20] ^= 4;
            assert!(
                !pattern.has(&piece, 64) && !pattern.has(&[0; 32], 64),
                "{text}"
            );
        }
    }
}
