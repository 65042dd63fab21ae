use std::collections::BTreeMap;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogEnd, LogId, MemberRecord};
use quorate_log::storage::wal::{self, SECTOR_BYTES, segment_path};
use tokio::sync::mpsc;

use super::*;
use crate::config::Limits;
use crate::storage::file_tasks::run_file_tasks;
use crate::storage::segments::{FileTask, SPARE, Segments};
use crate::storage::{Identity, Wal};

const SECTOR: u64 = SECTOR_BYTES as u64;
const FOLDER_ID: u64 = 5;

/// A WAL whose writes and file tasks run only when the test says so.
struct Writer {
    disk: Arc<SmallDisk>,
    identity: Identity,
    wal: Wal,
    segments: Segments,
    tasks: mpsc::UnboundedReceiver<FileTask>,
}

impl Writer {
    async fn begin(disk: Arc<SmallDisk>, first_segment_bytes: u64, segment_bytes: u64) -> Self {
        let (first_segment_bytes, segment_bytes) = (first_segment_bytes as usize, segment_bytes as usize);
        let limits = Limits { first_segment_bytes, segment_bytes, ..Limits::default() };
        let identity = Identity::new(disk.folder(), MemberRecord { folder_id: FOLDER_ID, ..MemberRecord::default() });
        let (segments, tasks) =
            Segments::begin(&disk.folder(), &identity, limits, BTreeMap::new(), (0, LogEnd::default())).await.unwrap();
        Self { disk, identity, wal: Wal::default(), segments, tasks }
    }

    /// Writes what is pending, and does the file tasks that this leads to. Returns whether anything was written.
    async fn write(&mut self) -> bool {
        let mut write = self.wal.write_once(&mut self.segments).boxed();
        let mut written = None;
        while written.is_none() || !self.tasks.is_empty() {
            tokio::select! {
                outcome = &mut write, if written.is_none() => written = Some(outcome.unwrap()),
                Some(task) = self.tasks.recv() => {
                    let (sender, queue) = mpsc::unbounded_channel();
                    sender.send(task).unwrap();
                    drop(sender);
                    run_file_tasks::<Tokio>(self.disk.folder(), self.identity.clone(), Wal::default(), Default::default(), queue).await.unwrap();
                }
            }
        }
        written == Some(true)
    }

    /// Writes the next entry, in this many sectors.
    async fn write_entry(&mut self, sectors: u64) {
        let index = self.wal.log().last().map_or(0, |last| last.index + 1);
        let payload = Payload::Batch(vec![1; ((sectors - 1) * SECTOR + 100) as usize].into());
        self.wal.append([Entry { term: 1, index, payload: Some(payload) }], drop);
        assert!(self.write().await);
    }

    async fn committed_on_disk(&self) -> Option<LogId> {
        let views = BTreeMap::from([(1, self.disk.folder().open(&segment_path(1)).await.unwrap().1)]);
        wal::recover(FOLDER_ID, &views).unwrap().log.committed()
    }
}

fn id(index: u64) -> LogId {
    LogId { term: 1, index }
}

#[tokio::test]
async fn a_segment_takes_a_32nd_of_a_small_disk_in_whole_blocks() {
    for (available, length) in
        [(100 * MIB, 5 * MIB / 2), (32 * 12 * KIB, 12 * KIB), (32 * 12 * KIB - 1, 8 * KIB), (0, 4096)]
    {
        let disk = SmallDisk::new(true);
        disk.set_space(Volume::Log, available - available / 4, available / 4);
        let writer = Writer::begin(disk, 5 * MIB / 2, 16 * MIB).await;
        assert_eq!(writer.disk.length_of(&segment_path(1)), Some(length));
    }
}

#[tokio::test]
async fn the_next_segment_is_prepared_past_the_half_and_begun_once_a_write_does_not_fit() {
    let mut writer = Writer::begin(SmallDisk::new(false), 8 * SECTOR, 64 * SECTOR).await;
    for (sectors, end, spare) in
        [(3, (1, 4), None), (1, (1, 5), Some(16)), (3, (1, 8), Some(16)), (1, (2, 2), None), (20, (3, 21), Some(64))]
    {
        writer.write_entry(sectors).await;
        assert_eq!(writer.wal.durable_end(), (end.0, end.1 * SECTOR));
        assert_eq!(writer.disk.length_of(SPARE), spare.map(|sectors| sectors * SECTOR), "at {end:?}");
    }
    assert_eq!(writer.disk.length_of(&segment_path(3)), Some(40 * SECTOR));
    assert_eq!(writer.identity.record().newest_segment, 3);
}

#[tokio::test]
async fn a_purge_deletes_the_closed_segments_that_it_covers() {
    let mut writer = Writer::begin(SmallDisk::new(false), 8 * SECTOR, 8 * SECTOR).await;
    for _ in 0..5 {
        writer.write_entry(3).await;
    }
    for (through, kept) in [(0, [true; 3]), (1, [false, true, true]), (4, [false, false, true])] {
        writer.wal.purge(id(through));
        writer.write().await;
        assert_eq!([1, 2, 3].map(|number| writer.disk.has(&segment_path(number))), kept);
    }
}

#[tokio::test]
async fn an_idle_wal_gets_one_empty_write() {
    let mut writer = Writer::begin(SmallDisk::new(false), 64 * SECTOR, 64 * SECTOR).await;
    writer.write_entry(1).await;
    for (now, is_written) in [(10, false), (12, false), (13, true), (14, false), (100, false)] {
        writer.wal.seal_if_idle(Duration::from_secs(now), Duration::from_secs(3));
        assert_eq!(writer.write().await, is_written, "at {now} s");
    }
}

#[tokio::test]
async fn the_commit_index_goes_out_with_the_next_write() {
    let mut writer = Writer::begin(SmallDisk::new(false), 64 * SECTOR, 64 * SECTOR).await;
    writer.write_entry(1).await;
    for index in 0..2 {
        writer.wal.note_committed(id(index));
        assert!(!writer.write().await);
        writer.write_entry(1).await;
        assert_eq!(writer.committed_on_disk().await, Some(id(index)));
    }
}

#[test]
fn an_append_returns_all_the_bytes_that_wait() {
    let (wal, payload) = (Wal::default(), Some(Payload::Batch(vec![1; 1000].into())));
    let waiting = [0, 1].map(|index| wal.append([Entry { term: 1, index, payload: payload.clone() }], drop));
    assert_eq!(waiting.map(|bytes| bytes / 100), [10, 20]);
}
