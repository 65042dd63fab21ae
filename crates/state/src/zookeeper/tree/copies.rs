//! A small tree's data, held in memory. In the log it is strewn among overwritten data, and a read maps many pages
//! around it, so a few MiB of busy znodes would keep tens of MiB resident.

use std::num::NonZeroU32;
use std::sync::Arc;

const CHUNK_SLOTS: usize = 64;

/// The place of a copy, counted from 1. It may since have gone to other data, which has another address.
pub type SlotId = NonZeroU32;

#[derive(Clone)]
enum Slot {
    Used { address: u64, data: Arc<[u8]> },
    Free { next: Option<SlotId> },
}

/// Each copy is some znode's present data, and was made while the tree was small, which bounds them all.
#[derive(Clone, Default)]
pub struct Copies {
    /// A clone of the tree shares the chunks, and a write copies only the one that it changes.
    chunks: Arc<Vec<Arc<[Slot; CHUNK_SLOTS]>>>,
    slot_count: usize,
    first_free: Option<SlotId>,
    /// The last copy that was removed. Data is often replaced by as much, which then needs no allocation.
    spare: Option<Arc<[u8]>>,
    /// A larger tree gets no more copies, since few of its reads would find one.
    pub tree_bytes_max: u64,
}

fn index_of(id: SlotId) -> usize {
    id.get() as usize - 1
}

impl Copies {
    pub fn get(&self, id: SlotId, wanted: u64) -> Option<&[u8]> {
        match &self.chunks.get(index_of(id) / CHUNK_SLOTS)?[index_of(id) % CHUNK_SLOTS] {
            Slot::Used { address, data } if *address == wanted => Some(data),
            _ => None,
        }
    }

    /// Keeps a copy of `data` if a tree of `tree_bytes` is still small with it.
    pub fn offer(&mut self, address: u64, data: &[u8], tree_bytes: u64) -> Option<SlotId> {
        if tree_bytes + data.len() as u64 > self.tree_bytes_max {
            return None;
        }
        let used = Slot::Used { address, data: self.copy_of(data) };
        let id = self.first_free.unwrap_or_else(|| self.new_slot());
        if let Slot::Free { next } = self.replace(id, used) {
            self.first_free = next;
        }
        Some(id)
    }

    pub fn remove(&mut self, id: SlotId, address: u64) {
        if self.get(id, address).is_some()
            && let Slot::Used { data, .. } = self.replace(id, Slot::Free { next: self.first_free })
        {
            (self.first_free, self.spare) = (Some(id), Some(data));
        }
    }

    /// Drops all copies if the tree has outgrown them, and a snapshot holds them all: the addresses before `end`.
    pub fn drop_if_outgrown(&mut self, end: u64, tree_bytes: u64) {
        let is_later = |slot: &Slot| matches!(slot, Slot::Used { address, .. } if *address >= end);
        if tree_bytes > self.tree_bytes_max && !self.chunks.iter().flat_map(|chunk| chunk.iter()).any(is_later) {
            *self = Self { tree_bytes_max: self.tree_bytes_max, ..Self::default() };
        }
    }

    fn new_slot(&mut self) -> SlotId {
        if self.slot_count.is_multiple_of(CHUNK_SLOTS) {
            Arc::make_mut(&mut self.chunks).push(Arc::new([const { Slot::Free { next: None } }; CHUNK_SLOTS]));
        }
        let id = SlotId::MIN.saturating_add(self.slot_count as u32);
        self.slot_count += 1;
        id
    }

    fn replace(&mut self, id: SlotId, slot: Slot) -> Slot {
        let chunk = Arc::make_mut(&mut Arc::make_mut(&mut self.chunks)[index_of(id) / CHUNK_SLOTS]);
        std::mem::replace(&mut chunk[index_of(id) % CHUNK_SLOTS], slot)
    }

    fn copy_of(&mut self, data: &[u8]) -> Arc<[u8]> {
        if let Some(mut spare) = self.spare.take().filter(|spare| spare.len() == data.len())
            && let Some(unshared) = Arc::get_mut(&mut spare)
        {
            unshared.copy_from_slice(data);
            return spare;
        }
        data.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies() -> Copies {
        Copies { tree_bytes_max: 10, ..Copies::default() }
    }

    #[test]
    fn a_reused_slot_changes_no_clone_and_answers_only_to_its_new_address() {
        let mut copies = copies();
        let id = copies.offer(0, b"one", 0).unwrap();
        let frozen = copies.clone();
        for (address, data) in [(3, b"two"), (6, b"six")] {
            copies.remove(id, address - 3);
            assert_eq!(copies.offer(address, data, 0), Some(id));
        }
        copies.remove(id, 0);
        assert_eq!([0, 3, 6].map(|address| copies.get(id, address)), [None, None, Some(&b"six"[..])]);
        assert_eq!(frozen.get(id, 0), Some(&b"one"[..]));
        assert_ne!(copies.offer(9, b"ten", 0), Some(id));
    }

    #[test]
    fn a_large_tree_gets_no_copies_and_keeps_its_old_ones_until_a_snapshot_has_them() {
        let mut copies = copies();
        let id = copies.offer(5, b"one", 7).unwrap();
        assert_eq!(copies.offer(8, b"two", 8), None);
        for (end, tree_bytes, is_kept) in [(8, 10, true), (5, 11, true), (8, 11, false)] {
            copies.drop_if_outgrown(end, tree_bytes);
            assert_eq!(copies.get(id, 5).is_some(), is_kept);
        }
    }
}
