//! The faults, as data.

use std::time::Duration;

use crate::env::Host;
use crate::env::disk::FileKind;
use crate::env::network::LinkFaults;

/// Whom a fault strikes. Roles are looked up when it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Victims {
    /// Host `n` is struck if bit `n` is set.
    Hosts(u8),
    /// The same, counting round from the leader, which is bit 0.
    FromLeader(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Between the victims and the rest, both ways.
    Both,
    /// The victims can send but not hear.
    Deaf,
    /// The victims can hear but not send.
    Mute,
    /// Both ways, but one other host still reaches everybody.
    Bridged,
    /// What each victim sends to the next host vanishes, as on a connection whose far end has forgotten it.
    HalfOpen,
    /// Between the victims and the clients.
    Clients,
    /// Clients reach the victims, but get no answers.
    Answers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// With a number, it waits for that many steps of the disk, or of the next recovery.
    Crash {
        death: CrashKind,
        at_disk_step: Option<u32>,
        again_in_recovery: Option<u32>,
    },
    /// The power goes in the middle of the next write of several sectors.
    Tear,
    Stop,
    Pause,
    Partition(Cut),
    Flap {
        cut: Cut,
        period: Duration,
    },
    LinkFaults(LinkFaults),
    /// Everyone is told that their connections to the victims have broken, though these are well.
    Reset,
    /// An outsider sends the victims frames in members' names.
    Forge,
    ClockJump(Duration),
    DiskStall,
    DiskError {
        at_disk_step: u32,
    },
    /// Writes fail with no warning, as under a user's quota.
    DiskFull,
    /// Another program takes all free space, which the member can see.
    DiskCrowded,
    /// Unless it is `reckless`, it spares the disks of a quorum.
    Rot {
        file: FileKind,
        loses_data: bool,
    },
    Wipe,
    /// The folder is copied as it lies on the disk, while the member runs.
    Copy,
    /// The last copy takes the folder's place.
    PutBack,
    OtherRelease,
}

impl Kind {
    pub const fn crash(death: CrashKind) -> Self {
        Self::Crash { death, at_disk_step: None, again_in_recovery: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub at: Duration,
    pub lasts: Duration,
    pub victims: Victims,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashKind {
    /// The page cache survives, and peers see their connections close.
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
