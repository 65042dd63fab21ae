//! Errors that stop a member, or keep it from starting.

use std::any::Any;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use quorate_log::FORMAT_VERSION;
use quorate_log::proto::raft::LogId;
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::versions::PROTOCOL;

/// Why a member stopped, or would not start. The messages say what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// A disk operation failed. It is never retried: after a failed sync the kernel may have dropped the pages, and a
    /// second sync would succeed.
    #[error("cannot {action} {path:?}: {error}; {}", remedy(.error))]
    Io { action: &'static str, path: String, error: Arc<io::Error> },
    #[error("{0}")]
    Damaged(Damage),
    #[error(
        "member {0:x} has known this member in a later state, so its folder is an older copy; \
         it will not vote until it has caught up with a leader that a quorum of the others follows"
    )]
    OlderCopy(u64),
    #[error("this member's {0} differs from the cluster's; it will set its data aside and fetch the leader's")]
    Diverged(&'static str),
    /// Not an error: the member starts again on files that a repair has rebuilt. `snapshot` is the last entry in their
    /// snapshot, and `last` the last of all.
    #[error("this member has rebuilt its damaged files")]
    Rebuilt { snapshot: Option<LogId>, last: Option<LogId> },
    #[error("{0}; no other member has the data, so the files are left as they are: use `quorate snapshot restore`")]
    DamagedAlone(Damage),
    #[error(
        "{0}; no cluster was forced: start it without --force-new-cluster beside its peers, which may repair it, \
         or force another member, or use `quorate snapshot restore`"
    )]
    DamagedWhenForced(Damage),
    #[error("{0}, and so is its other copy; this member's identity and vote are lost, so replace it with a new member")]
    IdentityLost(Damage),
    #[error("it is etcd's folder, and is left untouched; give Quorate an empty one with --data-dir")]
    EtcdFolder,
    #[error(
        "it has format {0} and this build reads formats up to {FORMAT_VERSION}; run the Quorate that wrote it, or a later one"
    )]
    OtherFormat(u32),
    #[error(
        "{file} has format {format} and this build reads formats up to {FORMAT_VERSION}; run the Quorate that wrote it"
    )]
    LaterSnapshot { file: String, format: u32 },
    #[error("it belongs to the member {0:?}; start that member on it, or give this one its own --data-dir")]
    OtherMember(String),
    #[error("it, or the cluster that calls, belongs to another program's state machine; nothing is changed")]
    OtherMachine,
    #[error("the state machine cannot restore its snapshot: {0}; the files are left as they are")]
    Unrestorable(String),
    #[error("it is empty, and {0}")]
    CannotFound(String),
    #[error(
        "member {0:x} knows this member with another data folder, so its votes and log are lost; \
         start it on its own folder, or replace it with a new member"
    )]
    Wiped(u64),
    #[error(
        "it was empty and began a new cluster, but cluster {0:x} has data at these peer URLs; empty the folder, and \
         add this member to that cluster, after --force-new-cluster on a survivor if that has no quorum; \
         to found a new cluster all the same, stop the old members first"
    )]
    Displaced(u64),
    #[error(
        "a restore into it was never finished; run `quorate snapshot restore` again, or delete {0:?} to start empty"
    )]
    UnfinishedRestore(String),
    #[error(
        "it is empty, and no leader of a cluster with a member from --initial-cluster has called at {0}; \
         run `etcdctl member add` with that URL first, or point --data-dir at this member's data"
    )]
    NotInvited(String),
    #[error(
        "this member has been removed from its cluster; to join again, empty the folder and add it as a new member"
    )]
    Removed,
    #[error("this member has not caught up, so --force-new-cluster would lose data; use another member, or a backup")]
    NothingToForce,
    #[error("the folder for its log holds another member's, or etcd's; give this member its own --wal-dir")]
    OtherWal,
    #[error(
        "its log is not where it is looked for: check --wal-dir; \
         if the log is lost, create an empty file {0} in that folder, or in wal/ without that flag, \
         and the member will fetch the data from its peers"
    )]
    WalElsewhere(String),
    #[error(
        "its cluster has moved on to version {0} of the protocol, and this release knows {PROTOCOL}; run a later one"
    )]
    Outdated(u32),
    #[error("its log holds a command that this release does not know; run the release of the other members")]
    UnknownCommand,
    #[error("it has panicked: {0}")]
    Panicked(String),
    #[error("consensus stopped: {0}")]
    Raft(String),
}

impl Fault {
    /// Turns a panic into a fault. The binary exits at any panic, but an embedding program goes on and must be told.
    pub fn of_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Self::Panicked(text.unwrap_or_default().to_owned())
    }

    pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(work)).map_err(Self::of_panic)
    }
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "free some space and start the member again"
        }
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => "make the folder writable by this user",
        io::ErrorKind::OutOfMemory => "raise `ulimit -v` or give it more memory, and start the member again",
        _ => "check the disk and start the member again",
    }
}

impl From<Damage> for Fault {
    fn from(damage: Damage) -> Self {
        match damage.problem {
            Problem::LaterFormat(format) => Self::LaterSnapshot { file: damage.file, format },
            _ => Self::Damaged(damage),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_disk_operation_names_a_remedy_for_its_cause() {
        for (kind, remedy) in [
            (io::ErrorKind::QuotaExceeded, "free some space"),
            (io::ErrorKind::ReadOnlyFilesystem, "make the folder writable"),
            (io::ErrorKind::OutOfMemory, "more memory"),
            (io::ErrorKind::Other, "check the disk"),
        ] {
            let message =
                Fault::Io { action: "write", path: "wal".to_owned(), error: Arc::new(kind.into()) }.to_string();
            assert!(message.contains(remedy), "{message}");
        }
    }
}
