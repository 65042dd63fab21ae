//! Tests of the data folder's exact rules, over real files on a disk whose free space the test sets.

mod record;
mod reserve;
mod snapshots;
mod wal;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use parking_lot::Mutex;
use quorate_host::disk::DataFolder;
use quorate_rt::{Disk, Durability, File, Io, Space, Volume};
use tempfile::TempDir;

use super::Folder;
use super::folder::DATA_FOLDERS;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Real files, whose writes take none of the free space.
struct SmallDisk {
    files: DataFolder,
    root: TempDir,
    has_wal_volume: bool,
    spaces: Mutex<[Space; 2]>,
    /// The error with which creating a file fails.
    refusal: Mutex<Option<ErrorKind>>,
    page_releases: AtomicUsize,
}

impl SmallDisk {
    fn new(has_wal_volume: bool) -> Arc<Self> {
        let root = TempDir::new().unwrap();
        let files = DataFolder::open(root.path()).unwrap();
        DATA_FOLDERS.iter().for_each(|name| std::fs::create_dir_all(root.path().join(name)).unwrap());
        let (spaces, (refusal, page_releases)) = (Mutex::new([Space::PLENTY; 2]), Default::default());
        Arc::new(Self { files, root, has_wal_volume, spaces, refusal, page_releases })
    }

    fn set_space(&self, volume: Volume, free_bytes: u64, reserved_bytes: u64) {
        self.spaces.lock()[volume as usize] = Space { free_bytes, reserved_bytes };
    }

    fn reserved(&self, volume: Volume) -> u64 {
        self.spaces.lock()[volume as usize].reserved_bytes
    }

    fn folder(self: &Arc<Self>) -> Folder {
        Folder(self.clone())
    }

    fn put_file(&self, path: &str, length: usize) {
        let path = self.root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, vec![0; length]).unwrap();
    }

    fn length_of(&self, path: &str) -> Option<u64> {
        self.root.path().join(path).metadata().ok().map(|metadata| metadata.len())
    }

    fn has(&self, path: &str) -> bool {
        self.length_of(path).is_some()
    }
}

impl Disk for SmallDisk {
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>> {
        self.files.list(folder)
    }

    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.files.create_folder(folder)
    }

    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()> {
        self.files.sync_folder(folder)
    }

    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>> {
        match *self.refusal.lock() {
            Some(kind) => std::future::ready(Err(kind.into())).boxed(),
            None => self.files.create(path),
        }
    }

    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)> {
        self.files.open(path)
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        self.files.rename(from, to)
    }

    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()> {
        self.files.remove(path)
    }

    fn release_log_pages(&self) {
        self.page_releases.fetch_add(1, Relaxed);
    }

    fn has_separate_wal_volume(&self) -> bool {
        self.has_wal_volume
    }

    /// It is never ready at the first poll, so that a test can hold a write under way.
    fn space(&self, volume: Volume) -> Io<'_, Space> {
        tokio::task::yield_now().map(move |()| Ok(self.spaces.lock()[volume as usize])).boxed()
    }

    fn reserve(&self, volume: Volume, bytes: u64) -> Io<'_, ()> {
        let space = &mut self.spaces.lock()[volume as usize];
        let free = (space.free_bytes + space.reserved_bytes).checked_sub(bytes);
        let resized = free.map(|free_bytes| *space = Space { free_bytes, reserved_bytes: bytes });
        std::future::ready(resized.ok_or(io::Error::from(ErrorKind::StorageFull))).boxed()
    }
}

async fn write_zeros(file: &dyn File, offset: u64, length: u64) {
    file.write(offset as usize, vec![0; length as usize].into(), Durability::Synced).await.unwrap();
}
