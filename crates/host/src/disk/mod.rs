//! The data folder on a real file system.

pub mod staging;
mod unreadable;

use std::fs::{self, DirBuilder, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;
use quorate_log::storage::{snapshot, wal};
use quorate_rt::{Disk, Durability, File, Io, Runtime, Space, Volume};
use rustix::fs::FallocateFlags;
use tracing::warn;

use self::unreadable::Watched;
pub use self::unreadable::restart_on_unreadable_sector;
use crate::runtime::Tokio;

/// The name of the file that reserves disk space. It holds no data.
const RESERVE: &str = "reserve";

/// A member's data folder, locked against other processes.
pub struct DataFolder {
    root: Locked,
    /// The folder of `--wal-dir`, which replaces the WAL's subfolder.
    wal: Option<Locked>,
    has_separate_wal_volume: bool,
    log_mappings: Mappings,
    snapshot_mappings: Mappings,
    watched: Watched,
}

type Mappings = Arc<Mutex<Vec<Weak<MmapRaw>>>>;

struct Locked {
    path: PathBuf,
    /// The folder itself is locked, so taking the lock leaves no trace in a folder that turns out not to be ours.
    lock: fs::File,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("another process is using it; stop that one, or give this member its own {0}")]
    Locked(&'static str),
    #[error("cannot open it: {1}; give {0} a folder that this user can write")]
    Io(&'static str, io::Error),
}

impl Locked {
    fn take(path: &Path, flag: &'static str) -> Result<Self, OpenError> {
        let open = || {
            let path = std::path::absolute(path)?;
            let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            path.ancestors().skip(1).take(missing).try_for_each(|parent| fs::File::open(parent)?.sync_all())?;
            Ok((fs::File::open(&path)?, path))
        };
        let (lock, path) = open().map_err(|error| OpenError::Io(flag, error))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, lock }),
            Err(TryLockError::WouldBlock) => Err(OpenError::Locked(flag)),
            Err(TryLockError::Error(error)) => Err(OpenError::Io(flag, error)),
        }
    }
}

fn are_on_different_devices(one: &Path, other: &Path) -> bool {
    matches!((one.metadata(), other.metadata()), (Ok(one), Ok(other)) if one.dev() != other.dev())
}

fn release_pages(mappings: &Mappings) {
    let live: Vec<_> = mappings.lock().iter().filter_map(Weak::upgrade).collect();
    for mapping in live {
        // SAFETY: the mapping is shared and read-only, so the next read finds the same bytes in the file.
        unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) }.ok();
    }
}

impl DataFolder {
    pub fn open(root: &Path) -> Result<Self, OpenError> {
        let root = Locked::take(root, "--data-dir")?;
        let has_separate_wal_volume = are_on_different_devices(&root.path, &root.path.join(wal::FOLDER));
        let watched = Watched::new(&root.path).map_err(|error| OpenError::Io("--data-dir", error))?;
        let (log_mappings, snapshot_mappings) = Default::default();
        Ok(Self { root, wal: None, has_separate_wal_volume, log_mappings, snapshot_mappings, watched })
    }

    pub fn with_wal_in(self, folder: &Path) -> Result<Self, OpenError> {
        let is_root = folder.canonicalize().ok() == self.root.path.canonicalize().ok();
        // If `--wal-dir` is the data folder itself, use the usual subfolder, which keeps the WAL
        // apart from other files.
        let wal = (!is_root).then(|| Locked::take(folder, "--wal-dir")).transpose()?;
        let has_separate_wal_volume = wal
            .as_ref()
            .map_or(self.has_separate_wal_volume, |wal| are_on_different_devices(&self.root.path, &wal.path));
        Ok(Self { wal, has_separate_wal_volume, ..self })
    }

    /// Releases the folder locks explicitly, since handles to a stopped member may live on, and so may a forked copy of
    /// a lock. Nothing may be written after this.
    pub fn unlock(&self) {
        self.wal.iter().chain([&self.root]).for_each(|folder| drop(folder.lock.unlock()));
    }

    fn locate(&self, path: &str) -> PathBuf {
        match (&self.wal, Path::new(path).strip_prefix(wal::FOLDER)) {
            (Some(wal), Ok(inside)) => wal.path.join(inside),
            _ => self.root.path.join(path),
        }
    }

    fn reserve_path(volume: Volume) -> String {
        if volume == Volume::Log { format!("{}/{RESERVE}", wal::FOLDER) } else { RESERVE.to_owned() }
    }

    fn mappings_for(&self, path: &str) -> Option<Mappings> {
        let folders = [(wal::FOLDER, &self.log_mappings), (snapshot::FOLDER, &self.snapshot_mappings)];
        folders.into_iter().find(|(folder, _)| Path::new(path).starts_with(folder)).map(|(_, all)| all.clone())
    }

    fn at<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Io<'_, T> {
        let path = self.locate(path);
        Box::pin(Tokio::blocking(move || work(&path)))
    }
}

impl Disk for DataFolder {
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>> {
        self.at(folder, |folder| match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
        })
    }

    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.at(folder, |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))
    }

    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.at(folder, |folder| fs::File::open(folder)?.sync_all())
    }

    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>> {
        let noted_in = self.mappings_for(path);
        self.at(path, |path| {
            fs::remove_file(path)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
            let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path)?;
            Ok(DiskFile::shared(file, noted_in, Vec::new()))
        })
    }

    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)> {
        let (noted_in, probes) = (self.mappings_for(path), self.watched.was_marked);
        self.at(path, move |path| {
            let file = OpenOptions::new().read(true).write(true).open(path)?;
            let length = file.metadata()?.len() as usize;
            let read = |buffer: &mut [u8], offset| file.read_exact_at(buffer, offset);
            let unreadable_pages = if probes { unreadable::find_pages(length, read) } else { Vec::new() };
            if let Some(first) = unreadable_pages.first() {
                warn!("{} cannot be read at offset {first}; the disk may be failing", path.display());
            }
            // Releasing a mapping's pages would turn the filler into zeros.
            let noted_in = noted_in.filter(|_| unreadable_pages.is_empty());
            Ok((DiskFile::shared(file, noted_in, unreadable_pages), length))
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        let to = self.locate(to);
        self.at(from, move |from| match fs::rename(from, &to) {
            // Only damaged files leave the WAL's folder, and nothing relies on that move being atomic.
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                fs::copy(from, &to)?;
                // The copy and its name must both be durable before the original goes.
                to.ancestors().take(2).try_for_each(|path| fs::File::open(path)?.sync_all())?;
                fs::remove_file(from)
            }
            renamed => renamed,
        })
    }

    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()> {
        self.at(path, |path| if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) })
    }

    fn release_log_pages(&self) {
        release_pages(&self.log_mappings);
    }

    fn release_snapshot_pages(&self) {
        release_pages(&self.snapshot_mappings);
    }

    fn has_separate_wal_volume(&self) -> bool {
        self.has_separate_wal_volume
    }

    fn space(&self, volume: Volume) -> Io<'_, Space> {
        self.at(&Self::reserve_path(volume), |reserve| {
            let disk = rustix::fs::statvfs(reserve.parent().unwrap_or(reserve))?;
            // A file system without a size limit reports zero blocks.
            let free_bytes = if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) };
            // Count the allocated blocks, since copying the folder may have made the reserve file sparse.
            let reserved_bytes = reserve.metadata().map_or(0, |file| file.len().min(file.blocks() * 512));
            Ok(Space { free_bytes: free_bytes.min(Space::PLENTY.free_bytes), reserved_bytes })
        })
    }

    fn reserve(&self, volume: Volume, bytes: u64) -> Io<'_, ()> {
        self.at(&Self::reserve_path(volume), move |path| {
            let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            let before = file.metadata()?;
            let held = before.len().min(before.blocks() * 512);
            file.set_len(held.min(bytes))?;
            if bytes > held {
                // A failed `fallocate` can keep part of the space and leave the disk full, so shrink the file back.
                rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)
                    .inspect_err(|_| drop(file.set_len(held)))?;
            }
            Ok(())
        })
    }
}

struct DiskFile {
    file: Arc<fs::File>,
    /// The latest mapping, which covers the whole file at the length that it had then.
    mapping: Mutex<Option<Arc<MmapRaw>>>,
    noted_in: Option<Mappings>,
    unreadable_pages: Vec<usize>,
}

impl DiskFile {
    fn shared(file: fs::File, noted_in: Option<Mappings>, unreadable_pages: Vec<usize>) -> Arc<dyn File> {
        Arc::new(Self { file: Arc::new(file), mapping: Mutex::new(None), noted_in, unreadable_pages })
    }

    fn map(&self) -> io::Result<Arc<MmapRaw>> {
        let mut mapping = MmapOptions::new().map_raw_read_only(&*self.file)?;
        unreadable::fill_pages(&mut mapping, &self.unreadable_pages)?;
        let mapping = Arc::new(mapping);
        if let Some(mut all) = self.noted_in.as_ref().map(|all| all.lock()) {
            all.retain(|other| other.strong_count() > 0);
            all.push(Arc::downgrade(&mapping));
        }
        Ok(mapping)
    }
}

impl File for DiskFile {
    fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Io<'_, ()> {
        let file = self.file.clone();
        Box::pin(Tokio::blocking(move || {
            file.write_all_at(&data, offset as u64)?;
            if durability == Durability::Synced { file.sync_data() } else { Ok(()) }
        }))
    }

    fn view(&self, range: Range<usize>) -> io::Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let mut latest = self.mapping.lock();
        let mapping = match latest.take().filter(|mapping| mapping.len() >= range.end) {
            Some(mapping) => mapping,
            None => self.map()?,
        };
        if mapping.len() < range.end {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(Bytes::from_owner(Mapped { mapping: latest.insert(mapping).clone(), range }))
    }
}

struct Mapped {
    mapping: Arc<MmapRaw>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `view` checked that the range lies inside the mapping, which `self` keeps alive. The bytes do not
        // change: `File::view` is only for ranges that are never written differently again, files are unlinked rather
        // than shrunk, and the folder's lock keeps other members out.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().add(self.range.start), self.range.len()) }
    }
}
