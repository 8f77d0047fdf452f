//! Arithmetic on the reflected CRC-32 register, which is a polynomial with x^0 in its top bit.

const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// The register after `bytes`, with no inversion at either end.
pub fn feed(register: u32, bytes: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new_with_initial(!register);
    crc.update(bytes);
    !crc.finalize()
}

/// The register after one zero bit.
pub(super) const fn step(register: u32) -> u32 {
    (register >> 1) ^ ((register & 1) * POLYNOMIAL)
}

const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= (left >> 31) * right;
        left <<= 1;
        right = step(right);
    }
    product
}

/// Runs the register backwards over a fixed number of zero bytes.
#[derive(Clone, Copy, Debug)]
pub struct Rewind(u32);

impl Rewind {
    /// Entry n undoes 2^n bits.
    const POWERS: [u32; 32] = {
        let mut powers = [(ONE ^ POLYNOMIAL) << 1 | 1; 32];
        let mut n = 1;
        while n < powers.len() {
            powers[n] = multiply(powers[n - 1], powers[n - 1]);
            n += 1;
        }
        powers
    };

    pub fn over(bytes: usize) -> Rewind {
        let (mut bits, mut factor) = (bytes as u32 * 8, ONE);
        while bits != 0 {
            factor = multiply(factor, Self::POWERS[bits.trailing_zeros() as usize]);
            bits &= bits - 1;
        }
        Rewind(factor)
    }

    pub fn apply(self, register: u32) -> u32 {
        multiply(self.0, register)
    }
}
