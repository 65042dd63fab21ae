//! A disk that tracks the sizes of the member's files, and draws on reserved space for a write that would not fit.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use quorate_log::storage::wal;
use quorate_rt::{Disk, Durability, File, Io, Space, Volume};
use tokio::sync::Notify;

use super::folder::{DAMAGED_PREFIX, DAMAGED_SUFFIX, suffix_in_place};
use super::rebuilt;
use super::segments::SPARE;
use super::snapshots::{INCOMING, OWN_SNAPSHOT_TMP, SPILL};

/// The space that is left free beyond every write, for the file system's own blocks.
const SLACK_BYTES: u64 = 64 << 10;
/// The most that the reserve grows in one step, since writes on a nearly full disk wait meanwhile.
const GROWTH_BYTES_MAX: u64 = 64 << 20;

#[derive(Clone)]
pub struct ReservingDisk(Arc<Inner>);

struct Inner {
    disk: Arc<dyn Disk>,
    lengths: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
    /// By how much the writes under way will grow their files.
    pending_write_bytes: AtomicU64,
    removed_bytes: AtomicU64,
    /// The size of the spill files, which have no name and take space for as long as they are mapped.
    spilled_bytes: AtomicU64,
    /// The unfinished files that an earlier run may have left.
    leftovers: Mutex<Vec<&'static str>>,
    resizing: tokio::sync::Mutex<()>,
    space_changed: Notify,
}

impl ReservingDisk {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        let (lengths, pending_write_bytes, removed_bytes, spilled_bytes, resizing, space_changed) = Default::default();
        let leftovers = Mutex::new(vec![SPARE, OWN_SNAPSHOT_TMP, INCOMING, SPILL]);
        Self(Arc::new(Inner {
            disk,
            lengths,
            pending_write_bytes,
            removed_bytes,
            spilled_bytes,
            leftovers,
            resizing,
            space_changed,
        }))
    }

    /// Notified when the disk space should be measured again.
    pub fn space_changed(&self) -> &Notify {
        &self.0.space_changed
    }

    pub fn length_of(&self, path: &str) -> u64 {
        self.0.lengths.lock().get(path).map_or(0, |length| length.load(Relaxed))
    }

    /// The total size of all WAL segments but the newest.
    pub fn closed_segment_bytes(&self) -> u64 {
        let lengths = self.0.lengths.lock();
        let segments = lengths.iter().filter(|(path, _)| path.starts_with(wal::FOLDER) && path.ends_with(".wal"));
        segments.rev().skip(1).map(|(_, length)| length.load(Relaxed)).sum()
    }

    /// What the leader's snapshot, the files that a repair rebuilds and the spill files take of the data folder's disk.
    pub fn incoming_bytes(&self) -> u64 {
        let rebuilt_log = if self.has_separate_wal_volume() { 0 } else { self.length_of(rebuilt::SEGMENT) };
        self.length_of(INCOMING) + self.length_of(rebuilt::SNAPSHOT) + rebuilt_log + self.0.spilled_bytes.load(Relaxed)
    }

    /// Counts the file that `view` covers as a spill file, until the last part of the result is dropped.
    pub fn count_while_mapped(&self, view: Bytes) -> Bytes {
        self.0.spilled_bytes.fetch_add(view.len() as u64, Relaxed);
        Bytes::from_owner(SpillFile { view, disk: Arc::downgrade(&self.0) })
    }

    /// The size of the files removed since the last call.
    pub fn take_removed_bytes(&self) -> u64 {
        self.0.removed_bytes.swap(0, Relaxed)
    }

    /// Moves the size of the reserve towards `wanted`, as far as the free disk space allows.
    pub async fn keep_reserve(&self, volume: Volume, wanted: u64) -> io::Result<()> {
        let _turn = self.0.resizing.lock().await;
        let Space { free_bytes, reserved_bytes } = self.space(volume).await?;
        let spare = free_bytes.saturating_sub(self.0.pending_write_bytes.load(Relaxed) + 2 * SLACK_BYTES);
        let bytes = wanted.min(reserved_bytes + spare.min(GROWTH_BYTES_MAX));
        if bytes.abs_diff(reserved_bytes) > reserved_bytes / 32 { self.reserve(volume, bytes).await } else { Ok(()) }
    }

    /// The paths and sizes of the damaged files that repairs have moved aside. Each folder is listed after its files.
    pub async fn damaged_files(&self) -> io::Result<Vec<(String, u64)>> {
        let mut paths = Vec::new();
        for folder in self.list("").await?.into_iter().filter(|name| name.starts_with(DAMAGED_PREFIX)) {
            for name in self.list(&folder).await? {
                let path = format!("{folder}/{name}");
                let length = self.0.disk.open(&path).await?.1;
                paths.push((path, length as u64));
            }
            paths.push((folder, 0));
        }
        if self.has_separate_wal_volume() {
            let names = self.list(wal::FOLDER).await?.into_iter().filter(|name| name.ends_with(DAMAGED_SUFFIX));
            // These count as zero bytes, since they are not on the data folder's disk.
            paths.extend(names.map(|name| (format!("{}/{name}", wal::FOLDER), 0)));
        }
        Ok(paths)
    }

    fn volume_of(&self, path: &str) -> Volume {
        if self.has_separate_wal_volume() && path.starts_with(wal::FOLDER) { Volume::Log } else { Volume::Data }
    }

    /// Runs `work`, which needs `bytes` of disk space, after taking that from the reserve if necessary.
    async fn with_disk_space<T>(
        &self,
        volume: Volume,
        bytes: u64,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let _promise = PendingWrite::of(&self.0.pending_write_bytes, bytes);
        self.free_space_for_writes(volume).await?;
        let outcome = work.await;
        // A user's disk quota does not show in the free space, so this error is the only sign that
        // the next start needs the reserved space.
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::QuotaExceeded) {
            self.reserve(volume, 0).await.ok();
        }
        outcome
    }

    /// Frees disk space for the writes under way.
    /// It releases no more of the reserve than they need, or whatever is filling the disk would take the rest.
    async fn free_space_for_writes(&self, volume: Volume) -> io::Result<()> {
        let needed = || self.0.pending_write_bytes.load(Relaxed) + SLACK_BYTES;
        if self.space(volume).await?.free_bytes >= needed() + GROWTH_BYTES_MAX {
            return Ok(());
        }
        let _turn = self.0.resizing.lock().await;
        let Space { free_bytes, reserved_bytes } = self.space(volume).await?;
        let lacking = needed().saturating_sub(free_bytes);
        if lacking > 0 && reserved_bytes > 0 {
            self.reserve(volume, reserved_bytes.saturating_sub(lacking)).await?;
            self.0.space_changed.notify_one();
        }
        if lacking > reserved_bytes {
            let leftovers = std::mem::take(&mut *self.0.leftovers.lock());
            for path in leftovers {
                self.0.disk.remove(path).await.ok();
            }
        }
        Ok(())
    }

    fn track(&self, path: &str, file: Arc<dyn File>, length: usize) -> Arc<dyn File> {
        let length = Arc::new(AtomicU64::new(length as u64));
        self.0.lengths.lock().insert(path.to_owned(), length.clone());
        Arc::new(ReservingFile { disk: self.clone(), volume: self.volume_of(path), file, length })
    }
}

struct SpillFile {
    view: Bytes,
    disk: Weak<Inner>,
}

impl AsRef<[u8]> for SpillFile {
    fn as_ref(&self) -> &[u8] {
        &self.view
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        if let Some(disk) = self.disk.upgrade() {
            disk.removed_bytes.fetch_add(self.view.len() as u64, Relaxed);
            disk.spilled_bytes.fetch_sub(self.view.len() as u64, Relaxed);
        }
    }
}

/// A guard that counts a write's bytes as pending until the write finishes or is cancelled.
struct PendingWrite<'a>(&'a AtomicU64, u64);

impl<'a> PendingWrite<'a> {
    fn of(total: &'a AtomicU64, bytes: u64) -> Self {
        total.fetch_add(bytes, Relaxed);
        Self(total, bytes)
    }
}

impl Drop for PendingWrite<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Disk for ReservingDisk {
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>> {
        self.0.disk.list(folder)
    }

    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.with_disk_space(Volume::Data, 0, async { self.0.disk.create_folder(folder).await }).boxed()
    }

    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.0.disk.sync_folder(folder)
    }

    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>> {
        let create = async move {
            self.0.leftovers.lock().retain(|&leftover| leftover != path);
            Ok(self.track(path, self.0.disk.create(path).await?, 0))
        };
        self.with_disk_space(self.volume_of(path), 0, create).boxed()
    }

    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)> {
        async move { self.0.disk.open(path).await.map(|(file, length)| (self.track(path, file, length), length)) }
            .boxed()
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        async move {
            if self.volume_of(from) == self.volume_of(to) {
                self.0.disk.rename(from, to).await?;
            } else {
                // Only damaged segments leave the WAL's disk.
                // They have to be copied, and stay there if they do not fit or cannot be read.
                let length = self.0.disk.open(from).await?.1 as u64;
                let fits = self.space(Volume::Data).await?.free_bytes >= length + 2 * SLACK_BYTES;
                if !fits || self.0.disk.rename(from, to).await.is_err() {
                    let folder = to.split('/').next().unwrap_or(to);
                    self.0.disk.rename(from, &format!("{from}{}", suffix_in_place(folder))).await?;
                }
            }
            let mut lengths = self.0.lengths.lock();
            if let Some(length) = lengths.remove(from) {
                lengths.insert(to.to_owned(), length);
            }
            Ok(())
        }
        .boxed()
    }

    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()> {
        let length = self.0.lengths.lock().remove(path);
        self.0.removed_bytes.fetch_add(length.map_or(0, |length| length.load(Relaxed)), Relaxed);
        self.0.disk.remove(path)
    }

    fn release_log_pages(&self) {
        self.0.disk.release_log_pages();
    }

    fn release_snapshot_pages(&self) {
        self.0.disk.release_snapshot_pages();
    }

    fn has_separate_wal_volume(&self) -> bool {
        self.0.disk.has_separate_wal_volume()
    }

    fn space(&self, volume: Volume) -> Io<'_, Space> {
        self.0.disk.space(volume)
    }

    fn reserve(&self, volume: Volume, bytes: u64) -> Io<'_, ()> {
        self.0.disk.reserve(volume, bytes)
    }
}

struct ReservingFile {
    disk: ReservingDisk,
    volume: Volume,
    file: Arc<dyn File>,
    length: Arc<AtomicU64>,
}

impl File for ReservingFile {
    fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Io<'_, ()> {
        let end = (offset + data.len()) as u64;
        match end.saturating_sub(self.length.fetch_max(end, Relaxed)) {
            0 => self.file.write(offset, data, durability),
            growth => {
                let write = async move { self.file.write(offset, data, durability).await };
                self.disk.with_disk_space(self.volume, growth, write).boxed()
            }
        }
    }

    fn view(&self, range: Range<usize>) -> io::Result<Bytes> {
        self.file.view(range)
    }
}
