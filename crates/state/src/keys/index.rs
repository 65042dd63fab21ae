//! The keys in order, each with its latest change. Deleted keys stay until compaction passes their deletion.

use crate::btree::{self, BTree, KeyCount, Packer, Unpacker, Value};
use crate::{LeaseId, Revision};

pub type Index = BTree<Version>;
pub type Entry<'a> = btree::Entry<'a, Version>;

/// The most memory that a key takes beside its own bytes.
const KEY_OVERHEAD_BYTES: usize = 72;

/// One change of a key, without its value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// The change's number in the history.
    pub change: u64,
    pub create_revision: Revision,
    pub mod_revision: Revision,
    /// etcd's `version`: the number of puts since the key was created, or zero for a deletion.
    pub count: i64,
    pub lease: LeaseId,
    pub value_bytes: u32,
}

impl Version {
    pub fn is_alive(&self) -> bool {
        self.count > 0
    }
}

impl Value for Version {
    fn pack(&self, out: &mut Packer) {
        let Self { change, create_revision, mod_revision, count, lease, value_bytes } = *self;
        let age = mod_revision.0.wrapping_sub(create_revision.0);
        [mod_revision.0, age, count, lease.0].into_iter().for_each(|number| out.put(number as u64));
        [change, value_bytes.into()].into_iter().for_each(|number| out.put(number));
    }

    #[inline]
    fn unpack(numbers: &mut Unpacker) -> Self {
        let mod_revision = numbers.take() as i64;
        Self {
            mod_revision: Revision(mod_revision),
            create_revision: Revision(mod_revision.wrapping_sub(numbers.take() as i64)),
            count: numbers.take() as i64,
            lease: LeaseId(numbers.take() as i64),
            change: numbers.take(),
            value_bytes: numbers.take() as u32,
        }
    }

    fn key_count(&self) -> KeyCount {
        let stable_since = if self.is_alive() { self.create_revision } else { self.mod_revision };
        KeyCount { alive: self.is_alive().into(), stable_since }
    }
}

/// The most memory that the keys take. Each counts twice, since its lease or the list of deletions may hold a copy.
pub fn memory_bytes(index: &Index) -> usize {
    2 * index.key_bytes() + index.key_count() * KEY_OVERHEAD_BYTES
}
