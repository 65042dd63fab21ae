//! The state that a member's tasks share. Locks are taken in the order in which they are declared.

use std::collections::BTreeMap;
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proposals::{Accepted, Proposals};
use quorate_log::proto::peer::{reply, request};
use quorate_log::proto::raft::{Entry, MemberInfo, Repair};
use quorate_log::reads::Reads;
use quorate_log::repair::RestartCaution;
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::versions::{PROOFS_SINCE, PROTOCOL_MIN};
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_rt::{Lane, Runtime, Transport};
use tokio::sync::Notify;

use crate::Status;
use crate::config::Config;
use crate::fault::Fault;
use crate::halt::Halt;
use crate::machine::StateMachine;
use crate::machine::lock::MachineLock;
use crate::machine::progress::Progress;
use crate::machine::snapshot_point::SnapshotPoint;
use crate::meters::Meters;
use crate::peers::keyring::Keyring;
use crate::peers::queries::PeerQueries;
use crate::peers::{NoReply, Peers};
use crate::raft::internals::commit_watermark::CommitWatermark;
use crate::repair::older_copy::CopyCheck;
use crate::repair::rebuild::Rebuild;
use crate::requests::reply_sender::ReplySender;
use crate::storage::Storage;

pub struct Shared<R: Runtime, M: StateMachine> {
    pub config: Config,
    pub id: MemberId,
    pub cluster_id: u64,
    /// This member is a founding member, and had cast no vote when it started.
    is_new_founder: bool,
    pub halt: Halt,
    pub storage: Storage,
    pub peers: Peers,
    pub machine: MachineLock<M>,
    pub progress: Mutex<Progress>,
    /// The waiting proposals. This and `reads` are `None` once the member has stopped.
    pub proposals: Mutex<Option<Proposals<ReplySender<M::Outcome>>>>,
    pub reads: Mutex<Option<Reads<ReplySender<()>>>>,
    pub proposals_due: Notify,
    pub reads_due: Notify,
    pub link_lost: Notify,
    pub accepted: Arc<Mutex<Accepted>>,
    pub status: Signal<Status>,
    /// When this member last heard from a leader or, as the leader, from a quorum.
    /// At first it is the time of the start.
    pub last_contact: Mutex<Duration>,
    /// When this member last began or finished saving a vote.
    /// Its election timer restarts from then, so that an election under way can finish.
    pub last_vote: Mutex<Duration>,
    /// When this member last became the leader.
    pub leading_since: Mutex<Duration>,
    /// The term in which this member began a leadership transfer, and when.
    pub transfer_began: Mutex<Option<(Term, Duration)>>,
    /// For each member that is receiving a snapshot: the index after which it needs the log, and
    /// until when to keep that.
    pub log_holds: Mutex<BTreeMap<MemberId, (LogIndex, Duration)>>,
    /// Where the log ends on a follower that has just said that it has no space for more.
    pub full_follower_end: Mutex<Option<LogIndex>>,
    pub commit_watermark: CommitWatermark,
    /// The voters that answered the last round of reads.
    pub quickest: Mutex<Vec<MemberId>>,
    pub peer_queries: PeerQueries,
    pub copy_check: CopyCheck,
    pub rebuild: Rebuild,
    /// Set from a restart until the member has caught up.
    pub restart_caution: Mutex<Option<RestartCaution>>,
    pub snapshot_point: SnapshotPoint<M>,
    pub new_run_known: Notify,
    /// The voters whose last hello message named an entry that contradicts this member's log.
    pub differing_logs: Mutex<Vec<MemberId>>,
    pub meters: Arc<Meters>,
    runtime: PhantomData<R>,
}

impl<R: Runtime, M: StateMachine> Shared<R, M> {
    pub fn new(
        config: Config,
        storage: Storage,
        secret: SecretKey,
        transport: Arc<dyn Transport>,
        machine: M,
        halt: Halt,
    ) -> Self {
        let record = storage.identity.record().clone();
        let term = record.vote.map_or(Term(0), |vote| vote.term());
        let plain_learner = record.member().is_some_and(MemberInfo::is_plain_learner);
        Self {
            id: record.member_id(),
            cluster_id: record.cluster_id,
            is_new_founder: record.vote.is_none() && record.membership_index() == 0,
            halt,
            rebuild: Rebuild::new(&storage),
            restart_caution: Mutex::new(storage.is_restart.then(|| RestartCaution::new(R::now(), &config.timing))),
            snapshot_point: SnapshotPoint::default(),
            storage,
            peers: Peers::new(
                transport,
                &record,
                config.protocol,
                Keyring::new(secret, R::random(), &record),
                R::random(),
            ),
            machine: MachineLock::new(machine),
            progress: Mutex::default(),
            proposals: Mutex::new(Some(Proposals::new(R::random(), config.limits.proposals))),
            reads: Mutex::new(Some(Reads::new(config.limits.waiting_reads))),
            proposals_due: Notify::new(),
            reads_due: Notify::new(),
            link_lost: Notify::new(),
            accepted: Arc::default(),
            status: Signal::new(Status { term, plain_learner, ..Status::default() }),
            last_contact: Mutex::new(R::now()),
            last_vote: Mutex::default(),
            leading_since: Mutex::default(),
            transfer_began: Mutex::default(),
            log_holds: Mutex::default(),
            full_follower_end: Mutex::default(),
            commit_watermark: CommitWatermark::default(),
            quickest: Mutex::default(),
            peer_queries: PeerQueries::default(),
            copy_check: CopyCheck::new(&record),
            new_run_known: Notify::new(),
            differing_logs: Mutex::default(),
            meters: Arc::default(),
            config,
            runtime: PhantomData,
        }
    }

    /// Halts the member, and returns the error to give openraft.
    pub fn fail(&self, fault: impl Into<Fault>) -> io::Error {
        let fault = match fault.into() {
            Fault::Damaged(damage) if damage.problem == Problem::RecentValue => {
                let stored_entries = self.storage.wal.log().entries_in(LogIndex(0)..LogIndex::MAX, u64::MAX);
                Fault::Damaged(stored_entries.iter().find_map(|stored| stored.entry().err()).unwrap_or(damage))
            }
            fault => fault,
        };
        let error = io::Error::other(fault.to_string());
        self.halt.request(Err(fault));
        error
    }

    /// Verifies the entries' checksums again. Entries borrow from mapped files, which can become corrupt after a read.
    pub fn check_entries(&self, entries: &[Entry]) -> Result<(), Damage> {
        let (Some(first), Some(last)) = (entries.first(), entries.last()) else { return Ok(()) };
        let stored_entries = self.storage.wal.log().entries_in(first.index()..last.index() + 1, u64::MAX);
        stored_entries.iter().try_for_each(|stored| stored.entry().map(drop))
    }

    /// Waits until the WAL is synced, and fails if the member halts first.
    pub async fn flush(&self) -> io::Result<()> {
        let flushed = unless(self.halt.requested(), self.storage.wal.flush()).await;
        flushed.ok_or_else(|| io::Error::other("the member is stopping"))
    }

    pub async fn ask(&self, peer: MemberId, lane: Lane, request: request::Kind) -> Result<reply::Kind, NoReply> {
        within::<R, _>(self.config.timing.reply(), self.peers.call(peer, lane, request)).await.unwrap_or(Err(NoReply))
    }

    /// Wakes `task` after the caller's thread has run its ready tasks, so that their requests form one batch.
    pub fn wake_after_ready_tasks(self: &Arc<Self>, task: fn(&Self) -> &Notify) {
        let shared = self.clone();
        R::spawn(async move { task(&shared).notify_one() });
    }

    pub fn cluster_version(&self) -> u32 {
        let applied = self.progress.lock().meta.cluster_version;
        applied.max(self.storage.identity.record().cluster_version).max(PROTOCOL_MIN)
    }

    /// Whether this member's protocol version has peer keys. It is false only for a simulated earlier release.
    pub fn supports_peer_keys(&self) -> bool {
        self.config.protocol >= PROOFS_SINCE
    }

    /// Whether this member is a new founder that has applied no command.
    /// Having applied none is not enough, since that is also true just after a restart, whatever the log holds.
    pub fn holds_no_data(&self) -> bool {
        self.is_new_founder && !self.progress.lock().has_applied_commands
    }

    pub fn is_repairing(&self) -> bool {
        self.storage.identity.record().repair() != Repair::None
    }

    pub fn note_contact(&self, at: Duration) {
        let mut last_contact = self.last_contact.lock();
        *last_contact = at.max(*last_contact);
    }
}
