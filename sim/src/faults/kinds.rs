//! The types that describe a fault: its kind, its time and its victims.

use std::time::Duration;

use crate::env::Host;
use crate::env::disk::{FileKind, Harm};
use crate::env::network::LinkFaults;

/// The hosts that a fault strikes. The leader is looked up at the moment when the fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victims {
    /// Host `n` is struck if bit `n` is set.
    Hosts(u8),
    /// The host `n` places after the leader, wrapping around, is struck if bit `n` is set. Bit 0 is the leader.
    FromLeader(u8),
    /// The fault waits for a member to report this event, and then strikes at once. Host `n` places after that member is
    /// struck if bit `n` is set.
    After(RareEvent, u8),
}

/// An event after which a cluster is briefly in a state that faults at random times seldom hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RareEvent {
    RepairBegun,
    RepairFinished,
    SnapshotInstalled,
    SnapshotTaken,
    MembersChanged,
    Elected,
    LogTruncated,
    SegmentDeleted,
}

/// The shape of a network partition: which links it blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The victims and the other hosts cannot reach each other, in either direction.
    Both,
    /// The victims can send to the other hosts, but receive nothing from them.
    InboundBlocked,
    /// The victims can receive from the other hosts, but not send to them.
    OutboundBlocked,
    /// The victims are cut off in both directions, except from one other host that still reaches everybody.
    Bridged,
    /// What each victim sends to the next host vanishes, as on a half-open connection.
    HalfOpen,
    /// The victims and the clients cannot reach each other.
    Clients,
    /// Clients' requests reach the victims, but the responses are lost.
    Answers,
}

/// What a fault does to its victims.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The member is killed or loses power: at once, or after `at_disk_step` disk operations. With `again_in_recovery`,
    /// it crashes again after that many disk operations of its next start.
    Crash {
        death: CrashKind,
        at_disk_step: Option<u32>,
        again_in_recovery: Option<u32>,
    },
    /// Power is lost in the middle of the next multi-sector write, which tears it.
    TornWrite,
    Stop,
    Pause,
    Partition(Cut),
    Flap {
        cut: Cut,
        period: Duration,
    },
    LinkFaults(LinkFaults),
    /// Every member is told that its connections to the victims have broken, though the victims are healthy.
    Reset,
    /// A non-member sends the victims forged frames in members' names.
    Forge,
    ClockJump(Duration),
    /// The wall clock is set back. The monotonic clock goes on.
    WallClockBack(Duration),
    DiskStall,
    DiskError {
        at_disk_step: u32,
    },
    /// Writes that grow a file fail without warning, as under a per-user disk quota.
    DiskFull,
    /// Another program takes all free disk space. The member can see that none is left.
    DiskFilledByOthers,
    /// A stored file is damaged. Unless `loses_data` is set, the data of a quorum is left undamaged.
    Corrupt {
        file: FileKind,
        harm: Harm,
        loses_data: bool,
    },
    /// These files are damaged on every voter, so that a copy of everything is left. The victims are then killed.
    CorruptEverywhere(&'static [FileKind]),
    /// The power is cut, and a WAL segment or a snapshot is then deleted or cut short, as by `fsck` or an operator.
    LoseFile(FileKind),
    Wipe,
    /// The data folder is copied as it is stored on disk, while the member runs.
    Copy,
    /// The data folder is replaced by the last copy that was taken of it.
    PutBack,
    OtherRelease,
}

impl Kind {
    pub const fn crash(death: CrashKind) -> Self {
        Self::Crash { death, at_disk_step: None, again_in_recovery: None }
    }
}

/// One planned fault: when it strikes, for how long, which hosts, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub at: Duration,
    pub lasts: Duration,
    pub victims: Victims,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashKind {
    /// The process is killed. The page cache survives, and peers see their connections close.
    Killed,
    PowerCut,
}

impl Victims {
    pub const LEADER: Self = Self::FromLeader(1);
    pub const ALL: Self = Self::Hosts(u8::MAX);

    pub fn host(host: Host) -> Self {
        Self::Hosts(1 << host)
    }
}

pub const HARMS: [Harm; 6] = [
    Harm::FlippedBit,
    Harm::FlippedBit,
    Harm::FlippedBit,
    Harm::UnreadableSector,
    Harm::LostWrite,
    Harm::MisdirectedWrite,
];
