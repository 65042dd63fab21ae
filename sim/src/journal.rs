//! What happened in a run: its trace hash, its timeline, the rare paths it reached, and what went wrong.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use quorate_log::proto::raft::Membership;
use quorate_log::proto::raft::entry::Payload;
use quorate_rt::Event;
use tokio::sync::oneshot;

use crate::check::Violation;
use crate::check::consensus::Consensus;
use crate::check::state_hash::Sample;
use crate::env::Host;
use crate::env::runtime::elapsed;
use crate::faults::kinds::{Kind, RareEvent};

/// How often each field or error was used, by name.
pub type Usage = std::collections::BTreeMap<&'static str, u64>;

macro_rules! paths {
    ($($path:ident $name:literal,)*) => {
        /// The rare code paths, which only faults or tiny limits lead to. A sweep that misses one has not tested it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Path { $($path,)* }

        impl Path {
            pub const ALL: &[Path] = &[$(Path::$path,)*];

            pub fn name(self) -> &'static str {
                match self { $(Path::$path => $name,)* }
            }
        }
    };
}

paths! {
    SnapshotInstall "snapshot install",
    SnapshotTaken "snapshot taken",
    LogTruncation "log truncation",
    SegmentDeleted "segment deleted",
    Spilled "history spilled to a file",
    TornTail "torn tail",
    RepairBegun "repair begun",
    RepairFinished "repair finished",
    EveryVoterDamaged "every voter damaged at once",
    ReturnedWithoutQuorum "cluster came back with no sound quorum",
    EntriesFetched "damaged entries fetched from a peer",
    SnapshotsCombined "snapshot combined from several members",
    FilesRebuilt "files rebuilt",
    AimedFault "fault just after a rare event",
    OldLeaderRead "read sent to a cut-off leader",
    BackupSaved "backup saved",
    StaleBackupSaved "stale backup saved",
    BackupRestored "a run's backup restored",
    DnsAnswered "DNS listed instances",
    DnsFailed "DNS refused a stale answer",
    StaleCopyAnswered "outdated copy of a linked cluster answered",
    LinkedCopyExpired "copy of a linked cluster expired",
    WatchLostRights "watch cancelled for lost rights",
    OutsiderRefused "call refused for lack of a role or a live token",
    LockGranted "lock granted",
    LockHolderObserved "election observed",
    DamageWhileRunning "damage found while running",
    ForwardedRetry "forwarded retry",
    DuplicateProposal "duplicate proposal dropped",
    StepDown "leader stepped down",
    FastElection "election on seeing the leader go",
    CrashInRecovery "crash during recovery",
    DiskFailureStop "stop on a disk error",
    WipedRefused "wiped member refused",
    OlderCopyNoticed "older copy of a folder noticed",
    Upgraded "member upgraded",
    Downgraded "member put back on the older release",
    UnknownOutcomeApplied "write of unknown outcome applied",
    WatchResumed "watch resumed",
    WatchCompacted "watch told of compaction",
    WatchFragment "watch fragment",
    LeaseExpired "lease expired",
    Overloaded "write refused as overload",
    RefusedUnderAlarm "write refused under an alarm",
    MemberAdded "member added",
    PromotedByLeader "member promoted by a leader",
    PromotedOnRequest "learner promoted on request",
    MemberMoved "member moved",
    RemovedMemberStopped "removed member stopped",
    LeaderMoved "leadership moved on request",
    RegisteredAgain "registration put back",
    DeposedInDoubt "leader stopped its job in doubt",
    DetectorLostWatch "detector lost its watch",
    FellBack "resolver fell back to another datacenter",
    ClientWriteInDoubt "client left a write in doubt",
    WatchesShared "proxy shared a watch",
    WatchParked "proxy parked a slow watch",
    InstanceFound "agent found a survivor",
    RunnerKilled "instance outlived its runner",
    CallMovedOn "call went on to the next instance",
    FoundersAgreed "founders found each other",
    InstanceKilledAtDeadline "only instance killed at its deadline",
    VersionReverted "version reverted",
    RevertedOnProbation "version reverted on probation",
    WaitSucceeded "wait found its version running",
    WaitFailed "wait failed on a revert",
    CloneRefused "agent gave way to a copy of its folder",
    HostChanged "host changed its address or datacenter",
    PortBlocked "stranger held a fixed port",
    GroupLeft "process left its group",
    ServicesConverged "services converged",
    ProgramsConverged "resolvers and detectors converged",
    SessionMoved "session moved to a new connection",
    SessionExpired "client told that its session has expired",
    WriteOutOfOrder "session's write refused as out of order",
    MissedEventReplayed "setWatches replayed a missed event",
    ZnodeReaped "container or TTL znode deleted",
    MasterDetected "master detected",
    ConsulSessionExpired "Consul session expired",
    LockDelayEnded "lock delay ended",
    CheckExpired "check's TTL expired",
    SilentNodeFailed "silent node failed",
    BlockedQueryWoken "blocked query woken",
    TokenRefused "request refused for its token's rights",
    StatusesConverged "nodes' statuses converged",
    CalledInNamespace "call made through a proxy's namespace",
    FileLost "file deleted or cut short",
    StatusWithoutQuorum "status reported no quorum",
    DifferingMemberRepaired "member whose data differed was repaired",
    LeaderReplacedInTime "lost leader replaced in time",
    SmallDiskRefilled "small disk filled twice",
    ImportCompared "imported znodes compared",
    QuorumAloneServed "served by a bare quorum",
}

/// How often each rare path was reached.
pub type Coverage = BTreeMap<Path, u64>;

/// A member's state, as the timeline shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Down,
    Paused,
    Starting,
    Repairing,
    Leaderless,
    Follower,
    Leader,
}

#[derive(Clone, Debug)]
pub enum TimelineEvent {
    Role(Role),
    Fault { kind: Kind, lasts: Duration },
    Note(String),
}

/// One entry in a run's timeline.
#[derive(Clone, Debug)]
pub struct Moment {
    pub at: Duration,
    /// The host that the event concerns, or `None` for the whole cluster.
    pub host: Option<Host>,
    pub event: TimelineEvent,
}

/// Everything that is recorded while a simulation runs.
#[derive(Default)]
pub struct Journal {
    pub trace: DefaultHasher,
    pub timeline: Vec<Moment>,
    pub coverage: Coverage,
    pub usage: Usage,
    pub samples: Vec<Sample>,
    /// Set once every voter has been damaged with a copy of everything left: the members then, and how many
    /// memberships there had been.
    pub copies_left_among: Option<(Membership, usize)>,
    /// The faults that wait for a rare event.
    aimed: Vec<(RareEvent, oneshot::Sender<Host>)>,
    pub forbidden_calls: Vec<crate::auth::check::ForbiddenCall>,
    pub backups: Vec<crate::backup::saved::Saved>,
    pub dns: Vec<crate::discovery::dns::lookup::Lookup>,
    pub status_reports: Vec<crate::status::check::Report>,
    pub locks: crate::locks::check::Record,
    pub violations: Vec<Violation>,
    pub consensus: Consensus,
    pub consul: crate::consul::record::Record,
    pub discovery: crate::discovery::check::Record,
    pub services: crate::services::check::Record,
    pub znodes: crate::zookeeper::check::Record,
}

thread_local! {
    static JOURNAL: RefCell<Journal> = RefCell::default();
}

pub fn with<T>(action: impl FnOnce(&mut Journal) -> T) -> T {
    JOURNAL.with_borrow_mut(action)
}

/// Adds an event and the current time to the trace hash.
pub fn trace(what: impl Hash) {
    let at = elapsed();
    with(|journal| (at, what).hash(&mut journal.trace));
}

pub fn record(host: Option<Host>, event: TimelineEvent) {
    trace((host, format!("{event:?}")));
    tracing::info!(?host, "{event:?}");
    let at = elapsed();
    with(|journal| journal.timeline.push(Moment { at, host, event }));
}

pub fn note(host: Option<Host>, text: impl Into<String>) {
    record(host, TimelineEvent::Note(text.into()));
}

pub fn reach(path: Path) {
    with(|journal| *journal.coverage.entry(path).or_default() += 1);
}

pub fn reached(path: Path) -> u64 {
    with(|journal| journal.coverage.get(&path).copied().unwrap_or(0))
}

pub fn violate(checker: &'static str, message: String) {
    let violation = Violation { checker, message, at: elapsed(), operations: Vec::new() };
    with(|journal| journal.violations.push(violation));
}

pub fn consensus<T>(check: impl FnOnce(&mut Consensus) -> Result<T, (&'static str, String)>) {
    if let Err((checker, message)) = with(|journal| check(&mut journal.consensus)) {
        violate(checker, message);
    }
}

/// Resolves to the next host that reports `event`.
pub async fn next_host_with(event: RareEvent) -> Host {
    let (sender, host) = oneshot::channel();
    with(|journal| journal.aimed.push((event, sender)));
    let Ok(host) = host.await else { return std::future::pending().await };
    reach(Path::AimedFault);
    host
}

fn release_aimed_faults(host: Host, event: Event) {
    let rare = match event {
        Event::RepairBegun => RareEvent::RepairBegun,
        Event::RepairFinished => RareEvent::RepairFinished,
        Event::SnapshotInstalled(_) => RareEvent::SnapshotInstalled,
        Event::SnapshotTaken(_) => RareEvent::SnapshotTaken,
        Event::Applied(entry) if matches!(entry.payload, Some(Payload::Membership(_))) => RareEvent::MembersChanged,
        Event::Leading(_) => RareEvent::Elected,
        Event::LogTruncated => RareEvent::LogTruncated,
        Event::SegmentDeleted => RareEvent::SegmentDeleted,
        _ => return,
    };
    with(|journal| {
        journal.aimed.extract_if(.., |(awaited, _)| *awaited == rare).for_each(|(_, fault)| _ = fault.send(host))
    });
}

pub(crate) fn observe(host: Host, event: Event) {
    release_aimed_faults(host, event);
    let now = elapsed();
    consensus(|consensus| consensus.observe(host, event, now));
    let path = match event {
        Event::Applied(entry) => return trace((host, entry.term(), entry.index())),
        Event::Leading(term) => return note(Some(host), format!("leads term {term}")),
        Event::SnapshotTaken(_) => return reach(Path::SnapshotTaken),
        Event::SegmentDeleted => return reach(Path::SegmentDeleted),
        Event::DuplicateProposalDropped => return reach(Path::DuplicateProposal),
        Event::ProposalRetried => return reach(Path::ForwardedRetry),
        Event::EntriesFetched => return reach(Path::EntriesFetched),
        Event::Spilled => return reach(Path::Spilled),
        Event::RepairEnding => return,
        Event::SnapshotsCombined => Path::SnapshotsCombined,
        Event::SteppedDown => Path::StepDown,
        Event::FastElection => Path::FastElection,
        Event::LogTruncated => Path::LogTruncation,
        Event::TornTailCut => Path::TornTail,
        Event::SnapshotInstalled(_) => Path::SnapshotInstall,
        Event::RepairBegun => Path::RepairBegun,
        Event::RepairFinished => Path::RepairFinished,
    };
    reach(path);
    note(Some(host), path.name());
}

impl Journal {
    pub fn trace_hash(&self) -> u64 {
        self.trace.finish()
    }
}
