//! CRC-32 for the length of a packet, which is too short for crc32fast to use AVX-512. It takes
//! half the time for 1 KiB, and crc-fast and zlib-rs are slower than either.
//!
//! A lane of 16 bytes keeps its effect on the CRC if it is multiplied by a power of x and added to
//! a later lane. Two vectors of lanes move along the bytes so, and end as one lane.

use std::arch::x86_64::*;

use fearless_simd::{Level, kernel, prelude::*, u8x64, u64x8};

use super::{ONE, Polynomial};

const CRC32: Polynomial = Polynomial::Ethernet;
const WORD: usize = 4;
const LANE: usize = 16;
const VECTOR: usize = 64;
const STRIDE: usize = 2 * VECTOR;

/// The factors for the two halves of a lane that moves on by so many bytes.
const fn factors(bytes: usize) -> [u64; 2] {
    /// Shifted, as a carry-less product of reflected numbers is a bit short.
    const fn power(bytes: usize) -> u64 {
        let (mut register, mut bits) = (ONE, 0);
        while bits < 8 * bytes {
            (register, bits) = (CRC32.step(register), bits + 1);
        }
        (register as u64) << 1
    }
    [power(bytes + WORD), power(bytes - WORD)]
}

/// Entry n moves a lane on by n + 1 words.
static ONWARD: [[u64; 2]; STRIDE / WORD] = {
    let (mut all, mut index) = ([[0; 2]; _], 0);
    while index < all.len() {
        all[index] = factors((index + 1) * WORD);
        index += 1;
    }
    all
};

/// Moves each lane of a stride half a lane beyond the last. Their sum then has only 96 bits.
static TO_THE_END: [[u64; 2]; STRIDE / LANE] = {
    let (mut all, mut index) = ([[0; 2]; _], 0);
    while index < all.len() {
        all[index] = factors(STRIDE - index * LANE - LANE / 2);
        index += 1;
    }
    all
};

/// x^95 over the polynomial, for Barrett's reduction.
const RECIPROCAL: u64 = {
    let (mut register, mut quotient, mut bit) = (1, 0, 0);
    while bit < u64::BITS {
        quotient |= (register as u64 & 1) << bit;
        (register, bit) = (CRC32.step(register), bit + 1);
    }
    quotient
};

/// `None` unless the processor has the instructions, and `bytes` are a stride or more of whole words.
#[inline]
pub fn feed(register: u32, bytes: &[u8]) -> Option<u32> {
    bytes.len().is_multiple_of(WORD).then_some(())?;
    let ((first, rest), last) = (bytes.split_first_chunk()?, bytes.last_chunk()?);
    Some(fold(Level::new().as_avx512()?, register, first, rest, last))
}

kernel!(
    fn fold(
        simd: Avx512,
        register: u32,
        first: &[u8; STRIDE],
        rest: &[u8],
        last: &[u8; STRIDE],
    ) -> u32 {
        let load = |stride: &[u8; STRIDE], half: usize| -> __m512i {
            u8x64::from_slice(simd, &stride[half * VECTOR..][..VECTOR]).into()
        };
        let by_words = |words: usize| {
            let [early, late] = ONWARD[words - 1].map(u64::cast_signed);
            _mm512_broadcast_i32x4(_mm_set_epi64x(late, early))
        };
        let carry = |lanes, factors, onto| {
            let early = _mm512_clmulepi64_epi128::<0x00>(lanes, factors);
            let late = _mm512_clmulepi64_epi128::<0x11>(lanes, factors);
            _mm512_xor_si512(_mm512_xor_si512(onto, early), late)
        };

        let register = _mm512_zextsi128_si512(_mm_cvtsi32_si128(register.cast_signed()));
        let (mut front, mut back) = (_mm512_xor_si512(load(first, 0), register), load(first, 1));
        let (strides, tail) = rest.as_chunks();
        let by_stride = by_words(STRIDE / WORD);
        for stride in strides {
            front = carry(front, by_stride, load(stride, 0));
            back = carry(back, by_stride, load(stride, 1));
        }
        if let words @ 1.. = tail.len() / WORD {
            // The last stride overlaps the one before it.
            let (unseen, by_tail) = (!(u32::MAX >> words), by_words(words));
            let new =
                |half| _mm512_maskz_mov_epi32((unseen >> (16 * half)) as u16, load(last, half));
            (front, back) = (carry(front, by_tail, new(0)), carry(back, by_tail, new(1)));
        }

        let to_the_end = |half: usize| {
            u64x8::from_slice(simd, &TO_THE_END.as_flattened()[8 * half..][..8]).into()
        };
        let lanes = carry(
            front,
            to_the_end(0),
            carry(back, to_the_end(1), _mm512_setzero_si512()),
        );
        let pair = _mm256_xor_si256(
            _mm512_castsi512_si256(lanes),
            _mm512_extracti64x4_epi64::<1>(lanes),
        );
        let sum = _mm_xor_si128(
            _mm256_castsi256_si128(pair),
            _mm256_extracti128_si256::<1>(pair),
        );
        let barrett = _mm_set_epi64x(i64::from(CRC32.reflected()) << 1, RECIPROCAL.cast_signed());
        let quotient = _mm_clmulepi64_si128::<0x00>(sum, barrett);
        let remainder = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x10>(quotient, barrett));
        _mm_extract_epi32::<2>(remainder).cast_unsigned()
    }
);
