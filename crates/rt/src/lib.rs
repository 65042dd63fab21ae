//! All that a member or a client needs from the world, as traits: time, tasks, randomness, a disk and a network.
//! `quorate-host` implements them in production, and the simulator in tests.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod connection;
pub mod reservation;
pub mod signal;
pub mod task;
pub mod uploads;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use quorate_log::proto::raft::{Entry, MemberInfo};
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::url::Url;
use quorate_log::{LogIndex, Term};
use tokio::io::{AsyncRead, AsyncWrite};

/// The source of tasks, time and randomness.
/// It is a marker type because openraft calls its runtime without holding a value.
pub trait Runtime: Copy + Debug + Default + Ord + Send + Sync + Unpin + 'static {
    type Sleep: Future<Output = ()> + Send + 'static;

    /// The monotonic time. It starts at least a day above zero, so that timeouts can be subtracted from it.
    fn now() -> Duration;
    /// The time since 1970. It can jump either way, so it serves only for timestamps and credentials.
    fn wall_clock() -> Duration;
    fn sleep_until(deadline: Duration) -> Self::Sleep;
    fn spawn(task: impl Future<Output = ()> + Send + 'static);
    /// Runs blocking or slow work where it does not hold up other tasks.
    fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send;
    fn random() -> u64;

    /// A handle that runs closures on the calling thread, or `None` if that is the engine's own thread.
    fn thread_spawner() -> Option<ThreadSpawner> {
        None
    }

    fn observe(_event: Event) {}

    fn sleep(duration: Duration) -> Self::Sleep {
        Self::sleep_until(Self::now().saturating_add(duration))
    }
}

/// Runs a closure on one particular thread.
pub type ThreadSpawner = Arc<dyn Fn(Box<dyn FnOnce() + Send>) + Send + Sync>;

/// Something that a member has just done. The simulator checks and counts these events.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Applied(&'a Entry),
    Leading(Term),
    SteppedDown,
    FastElection,
    /// A batch of proposals was lost when its term ended, and will be sent to the next leader.
    ProposalRetried,
    DuplicateProposalDropped,
    LogTruncated,
    SegmentDeleted,
    TornTailCut,
    SnapshotTaken(&'a SnapshotFile),
    SnapshotInstalled(LogIndex),
    /// The state machine has moved some of its memory to a file.
    Spilled,
    RepairBegun,
    /// A member in repair has got entries from a peer, to fill a gap in its log.
    EntriesFetched,
    /// A member in repair has made a snapshot from the blocks of several members.
    SnapshotsCombined,
    /// A member in repair holds all that it may have acknowledged. It may stop at any point while it records that.
    RepairEnding,
    RepairFinished,
}

/// The future of an I/O operation.
pub type Io<'a, T> = BoxFuture<'a, io::Result<T>>;

/// A member's data folder. Paths are relative to it, and `""` is the folder itself.
///
/// A new name, a rename or a removal survives a power cut only once its folder is synced.
pub trait Disk: Send + Sync {
    /// Lists the names in a folder. The list is empty if the folder does not exist.
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>>;
    /// Creates a folder. It is no error if the folder exists already.
    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()>;
    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()>;
    /// Creates an empty file. An existing file of that name is unlinked, never truncated, since it may be mapped.
    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>>;
    /// Opens an existing file, and returns it with its length.
    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)>;
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()>;
    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()>;
    /// Drops the WAL's mapped pages, so that they no longer count as this process's memory. Views stay valid.
    fn release_log_pages(&self) {}
    /// Does the same for the snapshots and the other files in their folder.
    fn release_snapshot_pages(&self) {}

    /// Whether the WAL is on a different file system from the data folder. Only then is there a [`Volume::Log`].
    fn has_separate_wal_volume(&self) -> bool {
        false
    }
    fn space(&self, _volume: Volume) -> Io<'_, Space> {
        Box::pin(std::future::ready(Ok(Space::PLENTY)))
    }
    /// Sets the disk space that is kept from other programs to exactly that many bytes. It persists across restarts.
    fn reserve(&self, _volume: Volume, _bytes: u64) -> Io<'_, ()> {
        Box::pin(std::future::ready(Ok(())))
    }
}

/// One of a member's file systems: the data folder's, or the WAL's if that is a separate one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volume {
    Data,
    Log,
}

/// The free and the reserved disk space on a volume.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// The free disk space. It never exceeds that of [`PLENTY`](Self::PLENTY), so sums cannot overflow.
    pub free_bytes: u64,
    pub reserved_bytes: u64,
}

impl Space {
    pub const PLENTY: Self = Self { free_bytes: 1 << 60, reserved_bytes: 0 };
}

/// Whether a write is synced to the disk, or may stay in the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Cached,
    /// This write and all earlier ones are on the disk when the call returns.
    Synced,
}

/// An open file in the data folder.
pub trait File: Send + Sync {
    fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Io<'_, ()>;
    /// Returns a view of a written range without copying it. The caller must never change those bytes again.
    fn view(&self, range: Range<usize>) -> io::Result<Bytes>;
}

/// One of the independent channels to a peer. Frames in one lane do not hold up those in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Heartbeats, votes and replies.
    Control,
    Entries,
    Snapshot,
}

/// Carries frames (the messages between members) to peers, who pass them to `Engine::receive`.
/// It may lose, repeat and reorder them.
pub trait Transport: Send + Sync {
    /// Sends a frame without waiting. Returns false if the frame is known not to have been sent.
    fn send(&self, to: &MemberInfo, lane: Lane, frame: Bytes) -> bool;
}

/// A byte stream in both directions, such as a TCP connection.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Duplex for S {}

pub type Socket = Box<dyn Duplex>;

/// Opens connections to servers.
pub trait Dial: Send + Sync {
    fn dial(self: Arc<Self>, server: Url) -> Io<'static, Socket>;
}
