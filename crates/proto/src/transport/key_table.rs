//! The one table of keys that all the groups of a device use.

use std::ops::Deref;
use std::sync::Arc;

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard};

use super::keys::Keys;
use crate::sync::unpoisoned;

/// Every packet looks up a key, so a device of one group takes no lock for it, and the
/// threads of several do not share a cache line for theirs.
#[derive(Debug)]
pub(super) enum KeyTable {
    Exclusive(Keys),
    Shared(Arc<ShardedLock<Keys>>),
}

/// No key is withdrawn while this is held, so memory is touched only through it.
pub(super) enum KeysGuard<'a> {
    Exclusive(&'a Keys),
    Shared(ShardedLockReadGuard<'a, Keys>),
}

impl Default for KeyTable {
    fn default() -> KeyTable {
        KeyTable::Exclusive(Keys::default())
    }
}

impl KeyTable {
    /// The same table, for another group.
    pub fn share(&mut self) -> KeyTable {
        let shared = match std::mem::take(self) {
            KeyTable::Exclusive(keys) => Arc::new(ShardedLock::new(keys)),
            KeyTable::Shared(shared) => shared,
        };
        *self = KeyTable::Shared(shared.clone());
        KeyTable::Shared(shared)
    }

    #[inline]
    pub fn read(&self) -> KeysGuard<'_> {
        match self {
            KeyTable::Exclusive(keys) => KeysGuard::Exclusive(keys),
            KeyTable::Shared(shared) => KeysGuard::Shared(unpoisoned(shared.read())),
        }
    }

    pub fn change<T>(&mut self, change: impl FnOnce(&mut Keys) -> T) -> T {
        match self {
            KeyTable::Exclusive(keys) => change(keys),
            KeyTable::Shared(shared) => {
                let mut keys = unpoisoned(shared.write());
                change(&mut keys)
            }
        }
    }
}

impl Deref for KeysGuard<'_> {
    type Target = Keys;

    fn deref(&self) -> &Keys {
        match self {
            KeysGuard::Exclusive(keys) => keys,
            KeysGuard::Shared(guard) => guard,
        }
    }
}
