//! Damages stored files, and tells which log entries and snapshot blocks on a disk are still intact.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use prost::Message;
use quorate_log::LogIndex;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogId};
use quorate_log::storage::{member_record, snapshot, wal};

use super::SimDisk;
use super::contents::{DiskContents, Inode, InodeId, Name, SECTOR_BYTES, parent};
use crate::env::runtime::dice;

/// The documented layout of a snapshot: the bytes before its first block, and those before a block's payload.
const PREAMBLE_BYTES: usize = 12;
const BLOCK_HEADER_BYTES: usize = 8;

/// The kinds of file that a corruption fault can target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Wal,
    Snapshot,
    MemberRecord,
}

/// What goes wrong with stored bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    FlippedBit,
    /// A sector cannot be read. A member sees the filler that `quorate-host` maps in its place.
    UnreadableSector,
    /// The disk acknowledged a write and never made it, which shows once the page cache has dropped it.
    LostWrite,
    /// The disk made a write in another place, where it has replaced a sector.
    MisdirectedWrite,
}

/// What is intact on one disk, and what is not.
#[derive(Default)]
pub struct Pieces {
    pub intact_entries: BTreeSet<LogId>,
    pub damaged_entries: BTreeSet<LogId>,
    /// Whether damage has taken both copies of the trailer of the last WAL write, or may have.
    pub has_lost_its_end: bool,
    /// The snapshot's last index, its bytes as they were written, and the offsets of its damaged blocks.
    pub snapshot: Option<(LogIndex, Vec<u8>, BTreeSet<usize>)>,
}

impl DiskContents {
    /// The stored files of one kind, in order of their names.
    fn files_of(&self, kind: FileKind) -> Vec<(String, InodeId)> {
        let is_kind = |path: &str| match kind {
            FileKind::Wal => parent(path) == wal::FOLDER && path.ends_with(".wal"),
            FileKind::Snapshot => parent(path) == snapshot::FOLDER && path.ends_with(".snap"),
            FileKind::MemberRecord => member_record::COPIES.contains(&path),
        };
        let file =
            |(path, name): (&String, &Name)| if let Name::File(id) = name { Some((path.clone(), *id)) } else { None };
        self.stored_names.iter().filter(|(path, _)| is_kind(path)).filter_map(file).collect()
    }
}

impl SimDisk {
    /// Damages a file of this kind, and returns where. It spares what is outside the fault model: the only intact copy
    /// of the member record, and the very last WAL write from being lost, which no member could notice.
    pub fn corrupt(&self, kind: FileKind, harm: Harm) -> Option<String> {
        self.corrupt_if(kind, harm, || true)
    }

    /// Damages a file as [`corrupt`](Self::corrupt) does, and takes that back unless `is_allowed` then holds.
    pub fn corrupt_if(&self, kind: FileKind, harm: Harm, is_allowed: impl FnOnce() -> bool) -> Option<String> {
        let (id, pieces_of_damage, place) = self.strike(kind, harm)?;
        if is_allowed() {
            return Some(place);
        }
        (0..pieces_of_damage).for_each(|_| self.state.lock().contents.inodes[id].undo_corruption());
        None
    }

    /// Damages the first stored occurrence of `marker` in a file of this kind: its first byte, or its whole sector.
    pub fn corrupt_at(&self, kind: FileKind, marker: &[u8], sector_filler: Option<u8>) -> Option<()> {
        let contents = &mut self.state.lock().contents;
        contents.files_of(kind).into_iter().find_map(|(_, id)| {
            let inode = &mut contents.inodes[id];
            let offset = inode.stored.windows(marker.len()).position(|window| window == marker)?;
            match sector_filler.map(|filler| (sector_of(inode, offset), filler)) {
                Some((sector, filler)) => inode.corrupt(sector.start, &vec![filler; sector.len()]),
                None => inode.corrupt(offset, &[marker[0] ^ 1]),
            }
            Some(())
        })
    }

    /// Deletes a file of this kind or cuts it short, and says which. No member may be running. It spares a segment that
    /// the member record does not name yet, whose loss no member could notice.
    pub fn lose_file(&self, kind: FileKind) -> Option<String> {
        let newest_segment = wal::segment_path(self.stored_record()?.newest_segment);
        let contents = &mut self.state.lock().contents;
        let mut files = contents.files_of(kind);
        files.retain(|(path, id)| {
            !contents.inodes[*id].is_corrupt() && (kind != FileKind::Wal || *path <= newest_segment)
        });
        let (path, id) = files.get(dice(|dice| dice.below(files.len().max(1))))?;
        if dice(|dice| dice.percent(50)) {
            contents.stored_names.remove(path);
            contents.names.remove(path);
            return Some(format!("{path} is deleted"));
        }
        let inode = &mut contents.inodes[*id];
        let length = dice(|dice| dice.below(inode.stored.len().max(1)));
        inode.stored.truncate(length);
        inode.cached.truncate(length);
        inode.synced_writes.retain(|write| write.end <= length);
        Some(format!("{path} is cut short at {length}"))
    }

    fn strike(&self, kind: FileKind, harm: Harm) -> Option<(InodeId, usize, String)> {
        let contents = &mut self.state.lock().contents;
        let files = contents.files_of(kind);
        let sound_files = files.iter().filter(|(_, id)| !contents.inodes[*id].is_corrupt()).count();
        if files.is_empty() || (kind == FileKind::MemberRecord && sound_files < 2) {
            return None;
        }
        let (path, id) = dice(|dice| dice.pick(&files));
        let (is_last_segment, inode) = (kind == FileKind::Wal && files.last()?.1 == id, &mut contents.inodes[id]);
        let is_lost = matches!(harm, Harm::LostWrite | Harm::MisdirectedWrite);
        let writes =
            &inode.synced_writes[..inode.synced_writes.len().saturating_sub(usize::from(is_last_segment && is_lost))];
        // The last write is where recovery has the most to decide, so it is hit more often.
        let pick = || {
            dice(|dice| {
                if dice.percent(15) {
                    writes.last().cloned()
                } else {
                    writes.get(dice.below(writes.len().max(1))).cloned()
                }
            })
        };
        let (write, other) = (pick()?, pick()?);
        // Prefer a nonzero byte: most of a WAL sector is padding, where corruption would test nothing.
        let offsets = Vec::from_iter((0..12).map(|_| write.start + dice(|dice| dice.below(write.len()))));
        let offset = *offsets.iter().find(|&&at| inode.stored[at] != 0).unwrap_or(&offsets[0]);
        let (sector, before) = (sector_of(inode, offset), inode.damage.len());
        match harm {
            Harm::FlippedBit => inode.corrupt(offset, &[inode.stored[offset] ^ 1 << dice(|dice| dice.below(8))]),
            Harm::UnreadableSector => inode.corrupt(sector.start, &wal::UNREADABLE_SECTOR[..sector.len()]),
            Harm::LostWrite => inode.corrupt(write.start, &vec![0; write.len()]),
            Harm::MisdirectedWrite => {
                let stray = inode.stored[other.start..].iter().copied().chain(std::iter::repeat(0)).take(sector.len());
                let stray = Vec::from_iter(stray);
                inode.corrupt(other.start, &vec![0; other.len()]);
                inode.corrupt(sector.start, &stray);
            }
        }
        Some((id, inode.damage.len() - before, format!("{harm:?} in {path} at {offset}")))
    }

    pub fn pieces(&self) -> Pieces {
        let (contents, mut pieces) = (&self.state.lock().contents, Pieces::default());
        for (_, id) in contents.files_of(FileKind::Wal) {
            let (inode, undamaged) = (&contents.inodes[id], Bytes::from(contents.inodes[id].undamaged()));
            for write in &inode.synced_writes {
                let entries = wal::records_of(&undamaged.slice(write.clone())).into_iter().flatten();
                let id_of = |record| if let Record::Entry(entry) = record { Entry::decode(entry).ok() } else { None };
                let changed_bytes = write.clone().filter(|&at| inode.stored[at] != undamaged[at]).count();
                let kept = if changed_bytes == 0 { &mut pieces.intact_entries } else { &mut pieces.damaged_entries };
                kept.extend(entries.filter_map(id_of).map(|entry| entry.id()));
                pieces.has_lost_its_end = changed_bytes > 1;
            }
        }
        pieces.snapshot = contents.files_of(FileKind::Snapshot).last().and_then(|(path, id)| {
            let (stored, undamaged) = (&contents.inodes[*id].stored, contents.inodes[*id].undamaged());
            let damaged = blocks_of(&undamaged).filter(|block| stored[block.clone()] != undamaged[block.clone()]);
            let damaged = damaged.map(|block| block.start).collect();
            Some((snapshot::last_index(path.rsplit('/').next()?)?, undamaged, damaged))
        });
        pieces
    }
}

fn sector_of(inode: &Inode, offset: usize) -> Range<usize> {
    let start = offset - offset % SECTOR_BYTES;
    start..inode.stored.len().min(start + SECTOR_BYTES)
}

fn blocks_of(snapshot: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let block_at = |start: usize| {
        let length =
            quorate_log::u32_at(snapshot, start + 4).filter(|_| start + BLOCK_HEADER_BYTES < snapshot.len())?;
        Some(start..start + BLOCK_HEADER_BYTES + length as usize)
    };
    std::iter::successors(block_at(PREAMBLE_BYTES), move |block| block_at(block.end))
}
