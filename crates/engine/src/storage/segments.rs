//! The WAL's segment files. The task that writes them leaves slow file work to [another](super::file_tasks).

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_log::LogIndex;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{LogEnd, SegmentStart};
use quorate_log::storage::raft_log::Location;
use quorate_log::storage::wal;
use quorate_log::storage::wal::{Position, Write};
use quorate_rt::{Durability, Volume};
use tokio::sync::{mpsc, oneshot};

use super::folder::{Folder, OpenFile};
use super::identity::Identity;
use crate::config::Limits;
use crate::fault::Fault;

pub(super) const SPARE: &str = "wal/spare.tmp";
/// On a small disk a segment takes at most `1 / DISK_PARTS` of the available space, in whole blocks.
const DISK_PARTS: u64 = 32;
const BLOCK_BYTES: u64 = 4096;
static ZEROS: [u8; 1 << 20] = [0; 1 << 20];

/// A segment's file, zeroed ahead of time: a sync is much quicker when it changes no metadata.
pub struct SpareSegment {
    file: OpenFile,
    capacity: usize,
    zeroed_bytes: usize,
}

/// Slow file work that the WAL's writer leaves to a background task.
pub enum FileTask {
    Prepare { capacity: usize, ready: oneshot::Sender<SpareSegment> },
    Note { newest: u64 },
    Delete { number: u64 },
}

pub struct Segments {
    folder: Folder,
    folder_id: u64,
    limits: Limits,
    /// Each segment, with the highest index ever written to it.
    highest: BTreeMap<u64, Option<LogIndex>>,
    file: OpenFile,
    number: u64,
    length: usize,
    capacity: usize,
    spare: Option<oneshot::Receiver<SpareSegment>>,
    /// The queue to the background task. It needs no bound, since at most two tasks are queued for each segment.
    file_tasks: mpsc::UnboundedSender<FileTask>,
}

impl Segments {
    /// Begins a new segment after the recovered ones, so that sectors of a torn write cannot reappear among new writes.
    /// `previous` is the valid length of the last recovered segment, and where the log ends in it.
    pub async fn begin(
        folder: &Folder,
        identity: &Identity,
        limits: Limits,
        mut highest: BTreeMap<u64, Option<LogIndex>>,
        previous: (usize, LogEnd),
    ) -> Result<(Self, mpsc::UnboundedReceiver<FileTask>), Fault> {
        let folder_id = identity.record().folder_id;
        let mut first = SpareSegment::create(folder, limits.first_segment_bytes).await?;
        while first.zero_more(usize::MAX).await? {}
        let SpareSegment { file, capacity, .. } = first;
        let (number, file, length) = start(folder, folder_id, &mut highest, file, capacity, previous).await?;
        let (file_tasks, queue) = mpsc::unbounded_channel();
        let (folder, spare) = (folder.clone(), None);
        Ok((Self { folder, folder_id, limits, highest, file, number, length, capacity, spare, file_tasks }, queue))
    }

    pub fn newest(&self) -> u64 {
        self.number
    }

    /// Writes and syncs. Returns the write's location, and a view of the written bytes.
    pub async fn write(
        &mut self,
        write: &Write,
        end_before: LogEnd,
        highest: Option<LogIndex>,
    ) -> Result<(Location, Bytes), Fault> {
        // A write larger than a whole segment simply extends the new one.
        if self.length + write.length() > self.capacity {
            self.roll(write.length(), end_before).await?;
        }
        let offset = self.length;
        let bytes = write.encode(Position { folder_id: self.folder_id, segment: self.number, offset }, self.capacity);
        self.length += bytes.len();
        self.file.write(offset, bytes, Durability::Synced).await?;
        self.highest.entry(self.number).and_modify(|so_far| *so_far = highest.max(*so_far));
        if self.length > self.capacity / 2 {
            self.order_spare(0);
        }
        Ok((Location { segment: self.number, offset }, self.file.view(offset..self.length)?))
    }

    /// Deletes the segments that hold no entry after `purged`. The purge record must be durable already.
    /// It is in the current segment, which is never deleted.
    pub fn release(&mut self, purged: LogIndex) {
        while let Some(oldest) = self.highest.first_entry()
            && *oldest.key() < self.number
            && *oldest.get() <= Some(purged)
        {
            self.file_tasks.send(FileTask::Delete { number: oldest.remove_entry().0 }).ok();
        }
    }

    fn order_spare(&mut self, at_least: usize) -> &mut oneshot::Receiver<SpareSegment> {
        self.spare.get_or_insert_with(|| {
            let (ready, spare) = oneshot::channel();
            let capacity = (2 * self.capacity.max(at_least)).min(self.limits.segment_bytes);
            self.file_tasks.send(FileTask::Prepare { capacity, ready }).ok();
            spare
        })
    }

    async fn roll(&mut self, at_least: usize, end: LogEnd) -> Result<(), Fault> {
        let Ok(SpareSegment { file, capacity, .. }) = self.order_spare(at_least).await else {
            // The background task has failed, and is halting the member with the cause.
            return std::future::pending().await;
        };
        (self.number, self.file, self.length) =
            start(&self.folder, self.folder_id, &mut self.highest, file, capacity, (self.length, end)).await?;
        (self.spare, self.capacity) = (None, capacity);
        self.file_tasks.send(FileTask::Note { newest: self.number }).ok();
        Ok(())
    }
}

impl SpareSegment {
    pub async fn create(folder: &Folder, capacity: usize) -> Result<Self, Fault> {
        let file = folder.create(SPARE).await?;
        let blocks = (folder.available_bytes(Volume::Log).await? / DISK_PARTS / BLOCK_BYTES).max(1);
        Ok(Self { file, capacity: (capacity as u64).min(blocks * BLOCK_BYTES) as usize, zeroed_bytes: 0 })
    }

    /// Writes up to `bytes_max` more zeros, and returns whether any are left to write. Each MiB is synced, since one
    /// large sync would stall the WAL's.
    pub async fn zero_more(&mut self, bytes_max: usize) -> Result<bool, Fault> {
        let offset = self.zeroed_bytes;
        let zeros = &ZEROS[..bytes_max.min(ZEROS.len() - offset % ZEROS.len()).min(self.capacity - offset)];
        self.zeroed_bytes += zeros.len();
        let has_more = self.zeroed_bytes < self.capacity;
        let is_synced = !has_more || self.zeroed_bytes.is_multiple_of(ZEROS.len());
        let durability = if is_synced { Durability::Synced } else { Durability::Cached };
        self.file.write(offset, Bytes::from_static(zeros), durability).await.map(|()| has_more)
    }
}

/// Starts the next segment in `file`. It gets its final name only once its first write is durable, so a broken first
/// write is always damage, and never a torn write.
async fn start(
    folder: &Folder,
    folder_id: u64,
    highest: &mut BTreeMap<u64, Option<LogIndex>>,
    mut file: OpenFile,
    capacity: usize,
    (previous_length, end): (usize, LogEnd),
) -> Result<(u64, OpenFile, usize), Fault> {
    let number = highest.keys().next_back().map_or(1, |newest| newest + 1);
    let earlier_entries_end = highest.values().flatten().max().map_or(0, |index| index.0 + 1);
    let start =
        SegmentStart { previous_length: previous_length as u64, capacity: capacity as u64, earlier_entries_end };
    let position = Position { folder_id, segment: number, offset: 0 };
    let bytes = Write::new([Record::Start(start), Record::End(end)], end).encode(position, capacity);
    let length = bytes.len();
    file.write(0, bytes, Durability::Synced).await?;
    file.path = wal::segment_path(number);
    folder.rename(SPARE, &file.path).await?;
    folder.sync(wal::FOLDER).await?;
    highest.insert(number, None);
    Ok((number, file, length))
}
