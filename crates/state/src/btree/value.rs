//! What a B-tree needs of its values.

use prost::encoding::decode_varint;

use crate::Revision;

/// A value that a tree stores as a few varints, since most of its numbers are small.
pub trait Value: Copy {
    fn pack(&self, out: &mut Packer);
    fn unpack(numbers: &mut Unpacker) -> Self;
    /// How the value's key counts in a range.
    fn key_count(&self) -> KeyCount;
}

/// A count of live keys. `alive` is correct at every revision from `stable_since` on.
#[derive(Clone, Copy, Default)]
pub struct KeyCount {
    pub alive: u64,
    pub stable_since: Revision,
}

impl KeyCount {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { alive: self.alive + other.alive, stable_since: self.stable_since.max(other.stable_since) }
    }
}

const NUMBERS_MAX: usize = 16;
const VARINT_BYTES_MAX: usize = 10;

/// Takes up to 16 numbers. It never allocates, since every write packs a value.
pub struct Packer {
    bytes: [u8; NUMBERS_MAX * VARINT_BYTES_MAX],
    len: usize,
}

impl Packer {
    pub(super) fn of(value: &impl Value) -> Self {
        let mut packer = Self { bytes: [0; _], len: 0 };
        value.pack(&mut packer);
        packer
    }

    pub fn put(&mut self, mut number: u64) {
        while number >= 0x80 {
            (self.bytes[self.len], self.len, number) = (number as u8 | 0x80, self.len + 1, number >> 7);
        }
        (self.bytes[self.len], self.len) = (number as u8, self.len + 1);
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Gives back a value's numbers in the order in which they were put.
pub struct Unpacker<'a>(&'a [u8]);

impl Unpacker<'_> {
    #[inline]
    pub fn take(&mut self) -> u64 {
        decode_varint(&mut self.0).expect("a value takes the numbers that it has put")
    }
}

pub(super) fn unpack<V: Value>(packed: &[u8]) -> V {
    V::unpack(&mut Unpacker(packed))
}
