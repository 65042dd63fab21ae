//! All that a member or a client needs from the world, as traits: time, tasks, randomness, a disk and a network.
//! `quorate-host` implements them in production, and the simulator in tests.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod connection;
pub mod reservation;
pub mod signal;
pub mod task;

use std::fmt::Debug;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use quorate_log::proto::raft::{Entry, MemberInfo};
use quorate_log::url::Url;
use quorate_log::{LogIndex, Term};
use tokio::io::{AsyncRead, AsyncWrite};

/// Tasks, time and randomness. A marker type: openraft reaches its runtime without a value to hold.
pub trait Runtime: Copy + Debug + Default + Ord + Send + Sync + Unpin + 'static {
    type Sleep: Future<Output = ()> + Send + 'static;

    /// Never goes back, and starts at least a day above zero so that timeouts can be subtracted from it.
    fn now() -> Duration;
    /// The time since 1970. It can jump either way, so it serves only for timestamps and credentials.
    fn wall_clock() -> Duration;
    fn sleep_until(deadline: Duration) -> Self::Sleep;
    fn spawn(task: impl Future<Output = ()> + Send + 'static);
    /// Runs work that would hold up other tasks.
    fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send;
    fn random() -> u64;

    /// A way to the calling thread, if that is not the engine's own.
    fn thread_spawner() -> Option<ThreadSpawner> {
        None
    }

    fn observe(_event: Event) {}

    fn sleep(duration: Duration) -> Self::Sleep {
        Self::sleep_until(Self::now().saturating_add(duration))
    }
}

/// Has a closure run on one particular thread.
pub type ThreadSpawner = Arc<dyn Fn(Box<dyn FnOnce() + Send>) + Send + Sync>;

/// What a member has just done. The simulator checks and counts these.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Applied(&'a Entry),
    Leading(Term),
    SteppedDown,
    FastElection,
    /// A batch was lost with its term, and goes to the next leader.
    ProposalRetried,
    DuplicateProposalDropped,
    LogTruncated,
    SegmentDeleted,
    TornTailCut,
    SnapshotTaken,
    SnapshotInstalled(LogIndex),
    RepairBegun,
    RepairFinished,
}

pub type Io<'a, T> = BoxFuture<'a, io::Result<T>>;

/// A member's data folder. Paths are relative to it, and `""` is the folder itself.
///
/// A new name, a rename or a removal survives a power cut only once its folder is synced.
pub trait Disk: Send + Sync {
    /// The names in a folder, or none if it does not exist.
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>>;
    /// Succeeds if the folder exists.
    fn create_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()>;
    fn sync_folder<'a>(&'a self, folder: &'a str) -> Io<'a, ()>;
    /// Makes a new, empty file. One of the same name is unlinked, never emptied, since it may be mapped.
    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>>;
    /// Also returns the file's length.
    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)>;
    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()>;
    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()>;
    /// The log's pages were only passed through, and need not count as this process's memory. Views stay valid.
    fn release_log_pages(&self) {}

    /// Whether the log is on another file system than the rest. Only then is there a [`Volume::Log`].
    fn is_log_apart(&self) -> bool {
        false
    }
    fn space(&self, _volume: Volume) -> Io<'_, Space> {
        Box::pin(std::future::ready(Ok(Space::PLENTY)))
    }
    /// Keeps just that much from other programs, across restarts too.
    fn reserve(&self, _volume: Volume, _bytes: u64) -> Io<'_, ()> {
        Box::pin(std::future::ready(Ok(())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volume {
    Data,
    Log,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// No more than [`PLENTY`](Self::PLENTY) has, so sums cannot overflow.
    pub free_bytes: u64,
    pub reserved_bytes: u64,
}

impl Space {
    pub const PLENTY: Self = Self { free_bytes: 1 << 60, reserved_bytes: 0 };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Cached,
    /// This write and all before it are on the disk when it returns.
    Synced,
}

pub trait File: Send + Sync {
    fn write(&self, offset: usize, data: Bytes, durability: Durability) -> Io<'_, ()>;
    /// Borrows a written range without copying it. The caller never changes those bytes again.
    fn view(&self, range: Range<usize>) -> io::Result<Bytes>;
}

/// Frames in one lane do not hold up those in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Heartbeats, votes and replies.
    Control,
    Entries,
    Snapshot,
}

/// Carries frames to peers, who pass them to `Engine::receive`.
/// It may lose, repeat and reorder them.
pub trait Transport: Send + Sync {
    /// Never waits. Returns false if the frame is known not to have left.
    fn send(&self, to: &MemberInfo, lane: Lane, frame: Bytes) -> bool;
}

/// Bytes in both directions, as on a TCP connection.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Duplex for S {}

pub type Socket = Box<dyn Duplex>;

/// Opens connections to servers.
pub trait Dial: Send + Sync {
    fn dial(self: Arc<Self>, server: Url) -> Io<'static, Socket>;
}
