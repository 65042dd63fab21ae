//! Generates snapshots of a store: valid ones, and forgeries with valid checksums.

use bytes::Bytes;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};
use quorate_state::Store;
use quorate_state::proto::store::{Change, IndexBlock};
use quorate_state::store::ImageWriter;

use crate::input::Input;

pub const NAME: &str = "snap/fuzzed.snap";

pub fn write_out(image: &mut ImageWriter) -> Result<SnapshotFile, Damage> {
    let mut out = SnapshotWriter::default();
    while image.write_more(&mut out)? {}
    out.finish(SnapshotMeta::default());
    SnapshotFile::open(NAME, out.take())
}

impl Input<'_> {
    pub fn true_snapshot(&mut self) -> SnapshotFile {
        let mut store = Store::default();
        for command in self.list(20, Self::command) {
            store.apply(&command, false).ok();
        }
        write_out(&mut store.freeze()).unwrap()
    }

    /// Decodes a valid snapshot, changes some fields, and encodes it again.
    pub fn forged_snapshot(&mut self, meta: SnapshotMeta) -> Bytes {
        let (file, mut index) = (self.true_snapshot(), IndexBlock::default());
        let gathered = file.read_index(|block: IndexBlock| {
            index.changes.extend(block.changes);
            index.keys.extend(block.keys);
            index.leases.extend(block.leases);
            index.summary = block.summary;
        });
        gathered.unwrap();
        let mut changes: Vec<Change> = index.changes.iter().map(|row| file.data_block(row.offset).unwrap()).collect();
        for _ in 0..self.below(3) {
            self.forge_change(&mut changes);
        }
        let mut out = SnapshotWriter::default();
        index.changes.iter_mut().zip(&changes).for_each(|(row, change)| row.offset = out.data_block(change));
        for _ in 0..self.below(5) {
            self.forge_index(&mut index);
        }
        out.index_block(&index);
        out.finish(meta);
        out.take()
    }

    fn forge_change(&mut self, changes: &mut [Change]) -> Option<()> {
        let change = self.one_of(changes)?;
        let kv = change.kv.as_mut()?;
        match self.below(4) {
            0 => *change = self.message(),
            1 => change.obsolete_bytes = self.number(),
            2 => kv.key = self.key(),
            _ => self
                .forge(&mut [], &mut [&mut kv.create_revision, &mut kv.mod_revision, &mut kv.version, &mut kv.lease]),
        }
        Some(())
    }

    fn forge_index(&mut self, index: &mut IndexBlock) -> Option<()> {
        match self.below(9) {
            0 => {
                let row = self.one_of(&mut index.changes)?;
                self.forge(&mut [&mut row.number, &mut row.previous, &mut row.offset], &mut [&mut row.revision]);
            }
            1 => {
                let row = self.one_of(&mut index.keys)?;
                let signed = &mut [&mut row.create_revision, &mut row.mod_revision, &mut row.version, &mut row.lease];
                self.forge(&mut [&mut row.number], signed);
            }
            2 => {
                let row = self.one_of(&mut index.keys)?;
                (row.key, row.value_bytes) = (self.key(), self.number() as u32);
            }
            3 => {
                let row = self.one_of(&mut index.leases)?;
                self.forge(&mut [&mut row.deadline_ms, &mut row.renewal], &mut [&mut row.id, &mut row.ttl_seconds]);
            }
            4 => {
                let summary = index.summary.as_mut()?;
                let unsigned = &mut [
                    &mut summary.last_change,
                    &mut summary.written_bytes,
                    &mut summary.obsolete_bytes,
                    &mut summary.freed_bytes,
                    &mut summary.lease_clock_ms,
                    &mut summary.renewals,
                ];
                self.forge(unsigned, &mut [&mut summary.revision, &mut summary.compacted]);
            }
            5 => index.changes.retain(|_| self.flag()),
            6 => index.keys.retain(|_| self.flag()),
            7 => index.leases.retain(|_| self.flag()),
            _ => prost::Message::merge(index, self.bytes(255)).ok()?,
        }
        Some(())
    }

    /// Overwrites one of the given fields with a number that the fuzzer chooses.
    fn forge(&mut self, unsigned: &mut [&mut u64], signed: &mut [&mut i64]) {
        let at = self.below(unsigned.len() + signed.len());
        match unsigned.get_mut(at) {
            Some(field) => **field = self.number(),
            None => *signed[at - unsigned.len()] = self.signed(),
        }
    }
}
