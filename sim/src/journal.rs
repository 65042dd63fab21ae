//! What happened in a run: its trace hash, its timeline, the rare paths it reached, and what went wrong.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use quorate_rt::Event;

use crate::check::Violation;
use crate::check::consensus::Consensus;
use crate::env::Host;
use crate::env::runtime::elapsed;
use crate::faults::kinds::Kind;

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
    TornTail "torn tail",
    RepairBegun "repair begun",
    RepairFinished "repair finished",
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
    pub violations: Vec<Violation>,
    pub consensus: Consensus,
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

pub(crate) fn observe(host: Host, event: Event) {
    let now = elapsed();
    consensus(|consensus| consensus.observe(host, event, now));
    let path = match event {
        Event::Applied(entry) => return trace((host, entry.term(), entry.index())),
        Event::Leading(term) => return note(Some(host), format!("leads term {term}")),
        Event::SnapshotTaken => return reach(Path::SnapshotTaken),
        Event::SegmentDeleted => return reach(Path::SegmentDeleted),
        Event::DuplicateProposalDropped => return reach(Path::DuplicateProposal),
        Event::ProposalRetried => return reach(Path::ForwardedRetry),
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
