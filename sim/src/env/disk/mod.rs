//! A simulated disk, with latency, stalls, errors, corruption and power cuts. madsim's own disk never loses data.

mod contents;
mod copy;
mod damage;
mod files;
mod space;

use std::future::ready;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use quorate_log::peers::keys::{SecretKey, file as key_file};
use quorate_log::proto::raft::MemberRecord;
use quorate_log::storage::{member_record, snapshot, wal};
use quorate_rt::{Disk, Durability, File, Io, Space, Volume};

use self::contents::{DiskContents, InodeId, Name, SECTOR_BYTES, parent};
pub use self::damage::{FileKind, Harm, Pieces};
use super::runtime::{dice, pause_for};

const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// A fault that strikes at a chosen disk operation, or step. A write and its sync are two steps.
pub enum StepFault {
    Error,
    /// The closure kills the process, and the operation never happens.
    Crash(Box<dyn FnOnce() + Send>),
}

/// The faults and limits that currently apply to a disk.
#[derive(Default)]
pub struct Condition {
    /// How many stall faults are in force. `full` counts the disk-full faults in the same way.
    pub stalled: u32,
    pub full: u32,
    /// The disk space for the member's files and its reserve, in bytes. `None` means unlimited.
    pub capacity: Option<u64>,
    /// Whether the WAL is on a volume of its own, whose size is `log_capacity`. Set it before the first start.
    pub has_log_volume: bool,
    pub log_capacity: Option<u64>,
    /// A pending fault, with the number of disk operations that pass before it strikes.
    pub step_fault: Option<(u32, StepFault)>,
    /// If set, `step_fault` waits for the sync of a multi-sector write, so that a power cut there can tear the write.
    pub step_fault_awaits_large_write: bool,
    /// Whether the running process has been given a disk error, which is a valid reason for it to stop.
    pub failed: bool,
}

impl Condition {
    /// Plans a fault after `steps` disk operations of any size, in place of one that has not happened yet.
    pub fn arm(&mut self, steps: u32, fault: StepFault) {
        (self.step_fault, self.step_fault_awaits_large_write) = (Some((steps, fault)), false);
    }
}

#[derive(Default)]
struct State {
    contents: DiskContents,
    condition: Condition,
    /// Counts the times that another program has taken all free space.
    times_filled: u64,
    /// Counts the processes that have been killed at a disk operation.
    crashes: u64,
    page_releases: usize,
}

#[derive(Clone)]
pub struct SimDisk {
    state: Arc<Mutex<State>>,
    sync_latency: Duration,
}

impl SimDisk {
    pub fn new(sync_latency: Duration) -> Self {
        Self { state: Arc::default(), sync_latency }
    }

    pub fn condition<T>(&self, change: impl FnOnce(&mut Condition) -> T) -> T {
        change(&mut self.state.lock().condition)
    }

    pub fn cut_power(&self) {
        let state = &mut *self.state.lock();
        // A file system gives a removed file's space to others only once the removal is durable.
        if state.free_bytes(Volume::Data).min(state.free_bytes(Volume::Log)) < state.contents.bytes_being_removed() {
            state.contents.sync_all_names();
        }
        dice(|dice| state.contents.cut_power(dice));
    }

    pub fn wipe(&self) {
        self.state.lock().contents = DiskContents::default();
    }

    /// The member record as a power cut would leave it.
    pub fn stored_record(&self) -> Option<MemberRecord> {
        let state = self.state.lock();
        let copies = member_record::COPIES.map(|path| state.contents.stored_file(path).map(|inode| &inode.stored[..]));
        member_record::recover(copies).ok().flatten()
    }

    pub fn stored_key(&self) -> Option<SecretKey> {
        let state = self.state.lock();
        key_file::COPIES.into_iter().find_map(|path| key_file::decode(&state.contents.stored_file(path)?.stored))
    }

    /// Whether the member may still find corruption in its WAL or snapshots.
    pub fn holds_corrupt_data(&self) -> bool {
        let contents = &self.state.lock().contents;
        let in_use = |id: InodeId| {
            let mut names = contents.names.iter().chain(&contents.stored_names);
            names.any(|(path, name)| *name == Name::File(id) && [wal::FOLDER, snapshot::FOLDER].contains(&parent(path)))
        };
        contents.inodes.iter().enumerate().any(|(id, inode)| inode.is_corrupt() && (inode.is_mapped() || in_use(id)))
    }

    async fn step(&self, latency: Duration) -> io::Result<()> {
        self.step_syncing(latency, 0).await
    }

    async fn step_syncing(&self, latency: Duration, data_bytes: usize) -> io::Result<()> {
        let crashes = self.state.lock().crashes;
        pause_for(dice(|dice| dice.around(latency))).await;
        while self.condition(|condition| condition.stalled > 0) {
            pause_for(STALL_CHECK_INTERVAL).await;
        }
        // A task that is killed at one operation is still being polled, and may have others under way.
        if self.state.lock().crashes != crashes {
            return std::future::pending().await;
        }
        let tripped = self.condition(|condition| {
            if condition.step_fault_awaits_large_write && data_bytes <= SECTOR_BYTES {
                return None;
            }
            condition.step_fault_awaits_large_write = false;
            let tripped = condition.step_fault.take_if(|(steps, _)| *steps == 0);
            condition.step_fault.iter_mut().for_each(|(steps, _)| *steps -= 1);
            tripped
        });
        match tripped {
            None => Ok(()),
            Some((_, StepFault::Error)) => Err(self.fail(io::Error::other("Input/output error"))),
            Some((_, StepFault::Crash(crash))) => {
                self.state.lock().crashes += 1;
                crash();
                std::future::pending().await
            }
        }
    }

    fn fail(&self, error: io::Error) -> io::Error {
        self.condition(|condition| condition.failed = true);
        error
    }

    fn metadata_operation<'a, T>(
        &'a self,
        work: impl FnOnce(&mut DiskContents) -> io::Result<T> + Send + 'a,
    ) -> Io<'a, T> {
        async move { self.step(self.sync_latency / 16).await.and_then(|()| work(&mut self.state.lock().contents)) }
            .boxed()
    }

    fn file(&self, inode: InodeId) -> Arc<dyn File> {
        Arc::new(SimFile { disk: self.clone(), inode })
    }
}

fn find(contents: &DiskContents, path: &str) -> io::Result<Name> {
    if path.is_empty() { Ok(Name::Folder) } else { contents.names.get(path).copied().ok_or(ErrorKind::NotFound.into()) }
}

impl Disk for SimDisk {
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>> {
        self.metadata_operation(move |contents| {
            let paths = contents.names.keys().filter(|path| parent(path) == folder);
            Ok(paths.map(|path| path[folder.len()..].trim_start_matches('/').to_owned()).collect())
        })
    }

    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.metadata_operation(move |contents| {
            if find(contents, folder).is_err() {
                contents.change_name(None, Some(folder), Name::Folder);
            }
            Ok(())
        })
    }

    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        async move { self.step(self.sync_latency).await.map(|()| self.state.lock().contents.sync_folder(folder)) }
            .boxed()
    }

    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>> {
        let is_on_log_volume = self.volume_of(path) == Volume::Log;
        self.metadata_operation(move |contents| {
            find(contents, parent(path))?;
            Ok(self.file(contents.create(path, is_on_log_volume)))
        })
    }

    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)> {
        self.metadata_operation(move |contents| match find(contents, path)? {
            Name::File(inode) => Ok((self.file(inode), contents.inodes[inode].cached.len())),
            Name::Folder => Err(ErrorKind::IsADirectory.into()),
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        let leaves_log_volume = self.volume_of(from) != self.volume_of(to);
        self.metadata_operation(move |contents| {
            find(contents, parent(to))?;
            let name = find(contents, from)?;
            if let (Name::File(inode), true) = (name, leaves_log_volume) {
                contents.inodes[inode].is_on_log_volume = false;
            }
            contents.change_name(Some(from), Some(to), name);
            Ok(())
        })
    }

    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()> {
        self.metadata_operation(move |contents| {
            find(contents, path).map(|name| contents.change_name(Some(path), None, name))
        })
    }

    fn release_log_pages(&self) {
        self.state.lock().page_releases += 1;
    }

    fn has_separate_wal_volume(&self) -> bool {
        self.condition(|condition| condition.has_log_volume)
    }

    fn space(&self, volume: Volume) -> Io<'_, Space> {
        ready(Ok(self.space_on(volume))).boxed()
    }

    fn reserve(&self, volume: Volume, bytes: u64) -> Io<'_, ()> {
        ready(self.resize_reserve(volume, bytes)).boxed()
    }
}

struct SimFile {
    disk: SimDisk,
    inode: InodeId,
}

impl SimFile {
    fn inode<T>(&self, action: impl FnOnce(&mut contents::Inode) -> T) -> T {
        action(&mut self.disk.state.lock().contents.inodes[self.inode])
    }
}

impl File for SimFile {
    fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Io<'_, ()> {
        async move {
            let grows = self.inode(|inode| offset + data.len() > inode.cached.len());
            let times_filled = self.disk.state.lock().times_filled;
            let mut written = self.disk.step(self.disk.sync_latency / 16).await;
            written = written.and_then(|()| self.disk.check_space(self.inode, offset + data.len(), times_filled));
            if grows && self.disk.condition(|condition| condition.full > 0) {
                written = Err(self.disk.fail(ErrorKind::QuotaExceeded.into()));
            }
            if written.is_err() {
                let whole_sectors = dice(|dice| dice.below(data.len() / SECTOR_BYTES + 1));
                self.inode(|inode| inode.write(offset, &data[..whole_sectors * SECTOR_BYTES]));
                return written;
            }
            self.inode(|inode| inode.write(offset, &data));
            if durability == Durability::Synced {
                let data_bytes = data.iter().rposition(|&byte| byte != 0).unwrap_or(0);
                let synced = self.disk.step_syncing(self.disk.sync_latency, data_bytes).await;
                self.inode(|inode| match synced {
                    Ok(()) => inode.sync(),
                    Err(_) => inode.write_back(|| dice(|dice| dice.percent(30))),
                });
                return synced;
            }
            Ok(())
        }
        .boxed()
    }

    fn view(&self, range: Range<usize>) -> io::Result<Bytes> {
        self.inode(|inode| inode.map(range)).ok_or(ErrorKind::UnexpectedEof.into())
    }
}
