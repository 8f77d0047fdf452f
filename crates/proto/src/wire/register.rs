//! Arithmetic on a reflected CRC register, which is a polynomial with x^0 in its top bit.

#[cfg(target_arch = "x86_64")]
mod avx512;

const ONE: u32 = 1 << 31;

/// A CRC polynomial: that of the ICRC, or that of CRC-32C, which senders use by mistake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Polynomial {
    #[default]
    Ethernet,
    Castagnoli,
}

impl Polynomial {
    /// The register after one zero bit.
    pub const fn step(self, register: u32) -> u32 {
        (register >> 1) ^ ((register & 1) * self.reflected())
    }

    pub fn feed(self, register: u32, bytes: &[u8]) -> u32 {
        static CASTAGNOLI: [u32; 256] = Polynomial::Castagnoli.byte_table();
        match self {
            Self::Ethernet => feed(register, bytes),
            Self::Castagnoli => bytes.iter().fold(register, |register, &byte| {
                (register >> 8) ^ CASTAGNOLI[usize::from(register as u8 ^ byte)]
            }),
        }
    }

    pub fn rewind(self, bytes: usize) -> Rewind {
        static POWERS: [[u32; 32]; 2] = [
            Polynomial::Ethernet.inverse_powers(),
            Polynomial::Castagnoli.inverse_powers(),
        ];
        let (mut bits, mut factor) = (bytes as u32 * 8, ONE);
        while bits != 0 {
            factor = self.multiply(
                factor,
                POWERS[self as usize][bits.trailing_zeros() as usize],
            );
            bits &= bits - 1;
        }
        Rewind {
            polynomial: self,
            factor,
        }
    }

    const fn reflected(self) -> u32 {
        match self {
            Self::Ethernet => 0xedb8_8320,
            Self::Castagnoli => 0x82f6_3b78,
        }
    }

    const fn multiply(self, mut left: u32, mut right: u32) -> u32 {
        let (mut product, polynomial) = (0, self.reflected());
        while left != 0 {
            product ^= (left >> 31) * right;
            left <<= 1;
            right = (right >> 1) ^ ((right & 1) * polynomial);
        }
        product
    }

    const fn byte_table(self) -> [u32; 256] {
        let (mut table, mut byte) = ([0; 256], 0);
        while byte < table.len() {
            table[byte] = self.multiply(ONE >> 8, byte as u32);
            byte += 1;
        }
        table
    }

    /// Entry n undoes 2^n bits.
    const fn inverse_powers(self) -> [u32; 32] {
        let mut powers = [(ONE ^ self.reflected()) << 1 | 1; 32];
        let mut n = 1;
        while n < powers.len() {
            powers[n] = self.multiply(powers[n - 1], powers[n - 1]);
            n += 1;
        }
        powers
    }
}

/// The CRC-32 register after `bytes`, with no inversion at either end.
#[inline(always)]
pub fn feed(register: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(register) = avx512::feed(register, bytes) {
        return register;
    }
    let mut crc = crc32fast::Hasher::new_with_initial(!register);
    crc.update(bytes);
    !crc.finalize()
}

/// Runs the register backwards over a fixed number of zero bytes.
#[derive(Clone, Copy, Debug)]
pub struct Rewind {
    polynomial: Polynomial,
    factor: u32,
}

impl Rewind {
    /// For CRC-32.
    pub fn over(bytes: usize) -> Rewind {
        Polynomial::Ethernet.rewind(bytes)
    }

    pub fn apply(self, register: u32) -> u32 {
        self.polynomial.multiply(self.factor, register)
    }
}
