//! Reads the fuzzer's bytes as a sequence of choices. Once the bytes run out, every choice is zero.

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogId, MemberInfo, Membership};

pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() & 1 == 1
    }

    pub fn below(&mut self, bound: usize) -> usize {
        let low = usize::from(self.byte());
        (if bound > 256 { low | usize::from(self.byte()) << 8 } else { low }) % bound
    }

    /// A number that is usually small, so that values collide, and otherwise at the edge of a type or a limit.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ 0..224 => u64::from(small % 16),
            224..232 => u64::from(self.byte()) * 8,
            232..240 => u64::from_le_bytes([(); 8].map(|()| self.byte())),
            edge => {
                [0, 1 << 32, LogId::COUNT_MAX, 1 << 63][usize::from(edge % 4)].wrapping_sub(u64::from(edge / 4 % 4))
            }
        }
    }

    pub fn signed(&mut self) -> i64 {
        self.number() as i64
    }

    pub fn bytes(&mut self, length_max: usize) -> Bytes {
        let length = self.below(length_max + 1).min(self.0.len());
        Bytes::copy_from_slice(self.0.split_off(..length).unwrap_or_default())
    }

    pub fn rest(&mut self) -> Bytes {
        Bytes::copy_from_slice(std::mem::take(&mut self.0))
    }

    /// Decodes a message from the fuzzer's raw bytes, to reach cases that the generators here do not produce.
    pub fn message<M: Message + Default>(&mut self) -> M {
        M::decode(self.bytes(255)).unwrap_or_default()
    }

    pub fn list<T>(&mut self, length_max: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(length_max + 1)).map(|_| item(self)).collect()
    }

    pub fn maybe<T>(&mut self, item: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.flag().then(|| item(self))
    }

    pub fn one_of<'a, T>(&mut self, items: &'a mut [T]) -> Option<&'a mut T> {
        items.get_mut(self.below(items.len().max(1)))
    }

    /// Corrupts a few of `bytes`, and sometimes changes their length.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..self.below(4) {
            if let Some(byte) = self.one_of(bytes) {
                *byte ^= self.byte();
            }
        }
        if self.flag() {
            bytes.resize(self.below(bytes.len() + 600), 0);
        }
    }

    pub fn log_id(&mut self) -> LogId {
        LogId { term: self.number(), index: self.number() }
    }

    pub fn membership(&mut self) -> Membership {
        Membership {
            members: self.list(4, |input| MemberInfo {
                id: input.number(),
                learner: input.flag(),
                ..MemberInfo::default()
            }),
        }
    }

    pub fn entry(&mut self, id: LogId) -> Entry {
        let payload = match self.below(3) {
            0 => None,
            1 => Some(Payload::Batch(self.bytes(600))),
            _ => Some(Payload::Membership(self.membership())),
        };
        Entry { term: id.term, index: id.index, payload }
    }
}
