//! Files and folders that get their final names only when complete, and leave nothing behind after a failure.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use quorate_log::storage::member_record::COPIES;
use quorate_log::storage::snapshot;

/// The folder, inside the target, in which a restore builds its files.
/// Until there is a member record beside it, it marks the target as unfinished.
const UNFINISHED: &str = "restore.tmp";
/// A newly made file system has this folder, so a target that holds only it counts as empty.
const LOST_AND_FOUND: &str = "lost+found";

/// Maps a whole file into memory. Nobody may be writing to the file.
pub fn map(path: &Path) -> io::Result<Bytes> {
    // Check before opening the file, since opening a named pipe would block for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // SAFETY: this is unsound if another process changes the file meanwhile. Backups and snapshots are written once
    // and then only renamed or unlinked, and the docs ask for etcd to be stopped before its own database is read.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(&File::open(path)?) }?))
}

fn has_record(folder: &Path) -> bool {
    COPIES.iter().any(|name| folder.join(name).exists())
}

/// The path that an unfinished restore of `folder` has left, if any. Format 1 built a restore beside a new folder.
pub fn unfinished_restore(folder: &Path) -> Option<PathBuf> {
    let mut places = [folder.join(UNFINISHED)].into_iter().chain(with_suffix(folder, UNFINISHED));
    places.find(|place| place.exists()).filter(|_| !has_record(folder))
}

/// Whether `folder` holds a member record or an unfinished restore.
pub fn is_in_use(folder: &Path) -> bool {
    has_record(folder) || unfinished_restore(folder).is_some()
}

/// Fails unless `folder` is empty. It counts as empty if it does not exist, or holds only an unfinished restore.
pub fn check_empty(folder: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    let is_marked = folder.join(UNFINISHED).exists();
    for entry in entries {
        let name = entry?.file_name();
        if name != LOST_AND_FOUND && name != UNFINISHED && !(is_marked && name == snapshot::FOLDER) {
            return Err(io::Error::other(format!("it is not empty: it holds {name:?}; move it away, or name another")));
        }
    }
    Ok(())
}

fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn with_suffix(path: &Path, suffix: &str) -> io::Result<PathBuf> {
    let mut name = path.file_name().ok_or_else(|| io::Error::other("the path ends with no name"))?.to_owned();
    name.push(format!(".{suffix}"));
    Ok(path.with_file_name(name))
}

/// A file that is written under a temporary name, and renamed by `commit`. Otherwise it is removed when dropped.
pub struct StagedFile {
    file: File,
    temporary: PathBuf,
    target: PathBuf,
}

impl StagedFile {
    pub fn create(target: &Path) -> io::Result<Self> {
        // The rename would replace a device or a pipe.
        if fs::metadata(target).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it exists, and is not a regular file"));
        }
        let target = std::path::absolute(target)?;
        let temporary = with_suffix(&target, &format!("{:08x}.part", rand::random::<u32>()))?;
        Ok(Self { file: create_private(&temporary)?, temporary, target })
    }

    pub fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.file.write_all(piece)
    }

    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.temporary, &self.target)?;
        self.target.parent().map_or(Ok(()), sync_folder)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        fs::remove_file(&self.temporary).ok();
    }
}

/// A data folder that a restore is building. The target may be a mount point, which no rename can replace, so the files
/// are built in a subfolder and then moved up.
pub struct StagedFolder {
    target: PathBuf,
    staging: PathBuf,
    /// The top-level files and folders, in the order in which they were created.
    entries: Vec<PathBuf>,
    /// The target and its ancestors, as far as this restore created them, innermost first.
    new_folders: Vec<PathBuf>,
    /// The paths to remove after a failure. The staging folder of an earlier restore is not among them.
    unfinished: Vec<PathBuf>,
    lock: Option<File>,
}

impl StagedFolder {
    /// Locks `target` and creates the staging folder, which marks it as unfinished. That mark is synced on return.
    pub fn create(target: &Path) -> io::Result<Self> {
        let target: PathBuf = std::path::absolute(target)?.components().collect();
        let new_folders = target.ancestors().take_while(|folder| !folder.exists()).map(Into::into).collect();
        let (staging, (entries, unfinished)) = (target.join(UNFINISHED), Default::default());
        let mut folder = Self { target, staging, entries, new_folders, unfinished, lock: None };
        folder.claim().map(|()| folder)
    }

    /// Takes the same lock as a member does, so that no member or other restore can use the target, and prepares it.
    fn claim(&mut self) -> io::Result<()> {
        let make = |folder| DirBuilder::new().recursive(true).mode(0o700).create(folder);
        make(&self.target)?;
        self.lock.insert(File::open(&self.target)?).try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another process is using it"),
            TryLockError::Error(error) => error,
        })?;
        check_empty(&self.target)?;
        self.unfinished.extend((!self.staging.exists()).then(|| self.staging.clone()));
        make(&self.staging)?;
        self.target.ancestors().take(self.new_folders.len() + 1).try_for_each(sync_folder)?;
        // A restore that was killed may have left files.
        remove(&self.target.join(snapshot::FOLDER))?;
        fs::read_dir(&self.staging)?.try_for_each(|entry| remove(&entry?.path()))
    }

    /// Creates a file in the staging folder. `path` may name one folder before the file. The caller syncs the file.
    pub fn create_file(&mut self, path: &str) -> io::Result<File> {
        let folder = path.split_once('/').map(|(folder, _)| folder);
        if let Some(folder) = folder {
            DirBuilder::new().mode(0o700).create(self.staging.join(folder))?;
        }
        self.entries.push(folder.unwrap_or(path).into());
        self.unfinished.push(self.staging.join(folder.unwrap_or(path)));
        create_private(&self.staging.join(path))
    }

    /// Moves the files and folders into the target, durably and in the order in which they were created.
    pub fn commit(mut self) -> io::Result<()> {
        let folders = self.entries.iter().map(|entry| self.staging.join(entry)).filter(|path| path.is_dir());
        folders.chain([self.staging.clone()]).try_for_each(|folder| sync_folder(&folder))?;
        for entry in &self.entries {
            fs::rename(self.staging.join(entry), self.target.join(entry))?;
            self.unfinished.push(self.target.join(entry));
            sync_folder(&self.target)?;
        }
        fs::remove_dir(&self.staging)?;
        (self.unfinished, self.new_folders) = Default::default();
        Ok(())
    }
}

impl Drop for StagedFolder {
    fn drop(&mut self) {
        self.unfinished.iter().rev().for_each(|path| _ = remove(path));
        self.new_folders.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}

fn remove(path: &Path) -> io::Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
