//! Memory is reached by copying in, copying out and 64-bit atomics, never by lent slices, so
//! that regions of every kind share one interface.

mod sparse;

use std::fmt;
use std::sync::Arc;

use crate::sync::Mutex;
pub use sparse::{Allowance, Sparse};

use crate::rules::Violation;

/// The bytes behind a region. The engine has checked every range before it calls.
pub trait Memory: Send + Sync + fmt::Debug {
    fn read(&self, offset: u64, out: &mut [u8]);

    /// What the engine calls: memory that a program owns may be gone.
    fn try_read(&self, offset: u64, out: &mut [u8]) -> Result<(), Violation> {
        self.read(offset, out);
        Ok(())
    }

    /// The last byte becomes visible last: programs spin on it.
    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Violation>;

    /// Changes the host-endian word at `offset` in one step, and returns what it held.
    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Violation>;
}

/// An operation on one 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    CompareSwap { compare: u64, swap: u64 },
    FetchAdd(u64),
    Store(u64),
}

impl Atomic {
    /// What the word holds afterwards.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Atomic::CompareSwap { compare, swap } if original == compare => swap,
            Atomic::CompareSwap { .. } => original,
            Atomic::FetchAdd(addend) => original.wrapping_add(addend),
            Atomic::Store(value) => value,
        }
    }
}

/// `len` zero bytes: in one block if that is small, and otherwise taken from `allowance` as
/// they are written.
pub fn zeroed(len: u64, allowance: &Arc<Allowance>) -> Arc<dyn Memory> {
    const LARGEST_BLOCK: u64 = 64 << 20;
    if len <= LARGEST_BLOCK {
        Arc::new(Dense::from(vec![0; len as usize]))
    } else {
        Arc::new(Sparse::new(allowance))
    }
}

/// One block of bytes.
pub struct Dense(Mutex<Box<[u8]>>);

impl From<Vec<u8>> for Dense {
    fn from(bytes: Vec<u8>) -> Dense {
        Dense(Mutex::new(bytes.into()))
    }
}

impl fmt::Debug for Dense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dense").finish_non_exhaustive()
    }
}

impl Memory for Dense {
    fn read(&self, offset: u64, out: &mut [u8]) {
        out.copy_from_slice(&self.0.lock()[offset as usize..][..out.len()]);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), Violation> {
        self.0.lock()[offset as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Violation> {
        let mut bytes = self.0.lock();
        let word = bytes[offset as usize..]
            .first_chunk_mut()
            .expect("the range was checked");
        let original = u64::from_ne_bytes(*word);
        *word = operation.apply(original).to_ne_bytes();
        Ok(original)
    }
}

/// Takes any bytes and keeps none: for messages that nobody will read.
#[derive(Debug)]
pub struct Discard;

impl Memory for Discard {
    fn read(&self, _: u64, out: &mut [u8]) {
        out.fill(0);
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), Violation> {
        Ok(())
    }

    fn atomic(&self, _: u64, _: Atomic) -> Result<u64, Violation> {
        Ok(0)
    }
}
