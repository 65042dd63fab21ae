//! The snapshot and the WAL that a repair has rebuilt, and how they replace the member's files at its next start.

use bytes::Bytes;
use prost::Message;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogEnd, LogId, MemberRecord, Rebuilt, Repair, SegmentStart, Vote};
use quorate_log::storage::wal::{Position, Write};
use quorate_log::storage::{snapshot, wal};
use quorate_rt::{Durability, Event, Runtime};
use tracing::info;

use super::folder::DATA_FOLDERS;
use super::set_aside::UNKNOWN_WAL_END;
use super::{Folder, Identity, OpenFile};
use crate::fault::Fault;

pub const SNAPSHOT: &str = "snap/rebuilt.tmp";
pub const SEGMENT: &str = "wal/rebuilt.tmp";
const SEGMENT_NUMBER: u64 = 1;
/// The capacity in writes that are made before the length is known. It makes the file count as cut short.
const UNKNOWN_CAPACITY: usize = usize::MAX;

/// Writes a whole WAL as one segment, which grows with each write.
pub struct RebuiltLog {
    file: OpenFile,
    position: Position,
    covered: Option<LogId>,
    end: LogEnd,
}

impl RebuiltLog {
    /// Begins a log that continues from the snapshot whose last entry is `covered`.
    pub async fn create(folder: &Folder, folder_id: u64, covered: Option<LogId>) -> Result<Self, Fault> {
        let position = Position { folder_id, segment: SEGMENT_NUMBER, offset: 0 };
        let mut log = Self { file: folder.create(SEGMENT).await?, position, covered, end: LogEnd { last: covered } };
        log.write(log.first_write(UNKNOWN_CAPACITY)).await?;
        Ok(log)
    }

    /// Appends the entries in one write.
    pub async fn append(&mut self, entries: &[Entry]) -> Result<(), Fault> {
        let before = Record::End(self.end);
        self.end.last = entries.last().map(Entry::id).or(self.end.last);
        let records = entries.iter().map(|entry| Record::Entry(Bytes::from(entry.encode_to_vec())));
        self.write(Write::new([before].into_iter().chain(records), self.end)).await
    }

    /// Adds an empty write, which proves that the one before it was synced. Then puts the length in the first write, or
    /// a file that was cut short later would pass for a shorter log.
    pub async fn finish(mut self) -> Result<(), Fault> {
        self.append(&[]).await?;
        let length = self.position.offset;
        let bytes = self.first_write(length).encode(Position { offset: 0, ..self.position }, length);
        self.file.write(0, bytes, Durability::Synced).await
    }

    /// It takes one sector, whatever the capacity.
    fn first_write(&self, capacity: usize) -> Write {
        let start = Record::Start(SegmentStart { capacity: capacity as u64, ..SegmentStart::default() });
        let end = LogEnd { last: self.covered };
        Write::new([start].into_iter().chain(self.covered.map(Record::Purge)).chain([Record::End(end)]), end)
    }

    async fn write(&mut self, write: Write) -> Result<(), Fault> {
        self.file
            .write(self.position.offset, write.encode(self.position, UNKNOWN_CAPACITY), Durability::Synced)
            .await?;
        self.position.offset += write.length();
        Ok(())
    }
}

/// Commits the member to the rebuilt files, whose log ends with `last`. Raft must have stopped.
pub async fn commit<R: Runtime>(
    folder: &Folder,
    identity: &Identity,
    snapshot: Option<LogId>,
    last: Option<LogId>,
) -> Result<(), Fault> {
    for name in DATA_FOLDERS {
        folder.sync(name).await?;
    }
    let commit = |record: &mut MemberRecord| {
        record.begin_run(R::random(), UNKNOWN_WAL_END);
        (record.rebuilt, record.set_aside) = (Some(Rebuilt { snapshot }), None);
        record.set_repair(Repair::Discard);
        // Raft allows no entry from a later term than the member's vote. This vote is for nobody.
        if let Some(last) = last.filter(|last| last.term() > record.vote.unwrap_or_default().term()) {
            record.vote = Some(Vote { term: last.term, ..Vote::default() });
        }
    };
    identity.update(commit).await
}

/// Replaces the member's files with the rebuilt ones, if it is committed to them, and so ends the repair. Otherwise it
/// deletes what an unfinished attempt has left. Each step can be repeated after a crash.
pub(super) async fn put_in_place<R: Runtime>(folder: &Folder, identity: &Identity) -> Result<(), Fault> {
    let Some(Rebuilt { snapshot }) = identity.record().rebuilt else { return discard(folder).await };
    if identity.record().repair() == Repair::Discard {
        for place in DATA_FOLDERS {
            let is_replaced =
                |name: &&String| wal::segment_number(name).is_some() || snapshot::last_index(name).is_some();
            for name in folder.list(place).await?.iter().filter(is_replaced) {
                folder.remove(&format!("{place}/{name}")).await?;
            }
            folder.sync(place).await?;
        }
        identity.update(|record| record.set_repair(Repair::Replace)).await?;
    }
    let snapshot = snapshot.map(|last| (SNAPSHOT, snapshot::path(last.index())));
    for (temporary, path) in snapshot.into_iter().chain([(SEGMENT, wal::segment_path(SEGMENT_NUMBER))]) {
        if folder.has(temporary).await? {
            folder.rename(temporary, &path).await?;
        }
    }
    // The attempt may have tried a snapshot, and then rebuilt a log that needs none.
    discard(folder).await?;
    for place in DATA_FOLDERS {
        folder.sync(place).await?;
    }
    let finish = |record: &mut MemberRecord| {
        (record.rebuilt, record.newest_segment) = (None, SEGMENT_NUMBER);
        record.set_repair(Repair::None);
    };
    R::observe(Event::RepairEnding);
    identity.update(finish).await?;
    info!("repair finished: this member votes again");
    R::observe(Event::RepairFinished);
    Ok(())
}

/// Deletes rebuilt files that will not be used.
pub async fn discard(folder: &Folder) -> Result<(), Fault> {
    for path in [SNAPSHOT, SEGMENT] {
        if folder.has(path).await? {
            folder.remove(path).await?;
        }
    }
    Ok(())
}
