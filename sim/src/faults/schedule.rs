//! Draws the faults of a run.

use std::time::Duration;

use super::kinds::{CrashKind, Cut, Fault, HARMS, Kind, RareEvent, Victims};
use crate::dice::Dice;
use crate::env::disk::FileKind;
use crate::env::network::LinkFaults;

/// Draws the faults for that many hosts over `duration`, in order of time. `mixes_releases` adds upgrades and rollbacks.
pub fn draw(dice: &mut Dice, members: usize, mixes_releases: bool, duration: Duration) -> Vec<Fault> {
    // Each seed enables only some kinds of fault, so that those strike often enough to reach rare states.
    let mut kinds: Vec<Draw> = DRAWS.into_iter().filter(|_| dice.percent(40)).collect();
    kinds.push(dice.pick(&DRAWS));
    if mixes_releases {
        kinds.extend([(|d| d.other_release()) as Draw; 2]);
    }
    let mut schedule = Schedule { members, loses_data: dice.percent(8), at: Duration::ZERO, faults: Vec::new(), dice };
    let gap_ms = schedule.dice.pick(&[1500, 4000, 8000]);
    loop {
        // Faults come in bursts, so that one strikes while the cluster is still handling another.
        schedule.at +=
            if schedule.dice.percent(35) { schedule.dice.millis(0..300) } else { schedule.dice.millis(0..gap_ms) };
        if schedule.at >= duration {
            break;
        }
        schedule.dice.pick(&kinds)(&mut schedule);
    }
    // A member that is short of space deletes the files that it has set aside, and with them perhaps the last copy.
    let damages_all = schedule.faults.iter().any(|fault| matches!(fault.kind, Kind::CorruptEverywhere(_)));
    if !damages_all && schedule.dice.percent(25) {
        schedule.at = schedule.dice.millis(0..duration.as_millis() as u64);
        schedule.inject(|_| Kind::DiskFilledByOthers);
    }
    schedule.faults.retain(|fault| fault.at < duration);
    schedule.faults.sort_by_key(|fault| fault.at);
    schedule.faults
}

struct Schedule<'a> {
    dice: &'a mut Dice,
    members: usize,
    /// Whether corruption may damage a quorum, after which only safety is checked.
    loses_data: bool,
    at: Duration,
    faults: Vec<Fault>,
}

type Draw = fn(&mut Schedule);

const DRAWS: [Draw; 21] = [
    |d| d.inject(|d| d.crash()),
    |d| d.add(Victims::ALL, Schedule::crash),
    |d| d.inject(|_| Kind::Stop),
    |d| d.inject(|_| Kind::Pause),
    |d| d.inject(|d| Kind::Partition(d.cut())),
    |d| d.inject(|d| Kind::Flap { cut: d.cut(), period: d.dice.millis(100..1200) }),
    |d| d.inject(|d| Kind::Partition(d.dice.pick(&[Cut::Clients, Cut::Answers]))),
    |d| d.inject(Schedule::link_faults),
    |d| d.inject(|d| d.dice.pick(&[Kind::Reset, Kind::Reset, Kind::Forge])),
    |d| d.inject(Schedule::clock_change),
    |d| d.inject(|d| d.dice.pick(&[Kind::DiskStall, Kind::DiskStall, Kind::DiskFull])),
    |d| d.disk_error(),
    |d| d.corrupt(),
    |d| d.inject(|d| if d.dice.percent(25) { Kind::Wipe } else { Kind::Partition(Cut::Both) }),
    |d| d.add(Victims::LEADER, |d| Kind::Partition(d.dice.pick(&[Cut::Both, Cut::InboundBlocked]))),
    |d| d.lose_only_follower_with_entry(),
    |d| d.older_copy(),
    |d| d.corrupt_everywhere(),
    |d| d.aim(),
    |d| d.aim(),
    |d| d.leave_leader_a_minority(),
];

impl Schedule<'_> {
    fn victims(&mut self) -> Victims {
        match self.dice.below(4) {
            0 => Victims::LEADER,
            1 | 2 => Victims::host(self.dice.below(self.members)),
            _ => Victims::FromLeader(self.dice.within(1..1 << self.members) as u8),
        }
    }

    fn inject(&mut self, kind: fn(&mut Self) -> Kind) {
        let victims = self.victims();
        self.add(victims, kind);
    }

    fn add(&mut self, victims: Victims, kind: impl FnOnce(&mut Self) -> Kind) {
        let longest_ms = self.dice.pick(&[200, 1500, 3000, 7000]);
        let fault = Fault { at: self.at, lasts: self.dice.millis(1..longest_ms), victims, kind: kind(self) };
        self.faults.push(fault);
    }

    fn crash(&mut self) -> Kind {
        if self.dice.percent(15) {
            return Kind::TornWrite;
        }
        Kind::Crash {
            death: self.dice.pick(&[CrashKind::Killed, CrashKind::PowerCut, CrashKind::PowerCut]),
            at_disk_step: self.dice.percent(50).then(|| self.dice.within(0..25) as u32),
            again_in_recovery: self.dice.percent(25).then(|| self.dice.within(0..45) as u32),
        }
    }

    fn clock_change(&mut self) -> Kind {
        let by = Duration::from_millis(self.dice.pick(&[200, 2000, 3_600_000]));
        if self.dice.percent(70) { Kind::ClockJump(by) } else { Kind::WallClockBack(by) }
    }

    fn cut(&mut self) -> Cut {
        self.dice.pick(&[Cut::Both, Cut::Both, Cut::InboundBlocked, Cut::OutboundBlocked, Cut::Bridged, Cut::HalfOpen])
    }

    fn link_faults(&mut self) -> Kind {
        if self.dice.percent(30) {
            return Kind::LinkFaults(LinkFaults { lag: Duration::from_millis(150), ..LinkFaults::default() });
        }
        let (loss_percent, duplicate_percent) = (self.dice.pick(&[0, 5, 30]), self.dice.pick(&[0, 5, 30]));
        let jitter = Duration::from_millis(self.dice.pick(&[0, 30, 800]));
        Kind::LinkFaults(LinkFaults { loss_percent, duplicate_percent, jitter, lag: Duration::ZERO })
    }

    /// Adds a disk error, and often a later power cut, which reveals what a failed sync left only in the page cache.
    fn disk_error(&mut self) {
        let victim = Victims::host(self.dice.below(self.members));
        self.add(victim, |d| Kind::DiskError { at_disk_step: d.dice.within(0..12) as u32 });
        if self.dice.percent(50) {
            self.at += self.dice.millis(1000..3000);
            self.add(victim, |_| Kind::crash(CrashKind::PowerCut));
        }
    }

    fn other_release(&mut self) {
        let victim = Victims::host(self.dice.below(self.members));
        self.add(victim, |_| Kind::OtherRelease);
    }

    /// Copies a host's data folder, and later puts the copy back. Often that host is the only follower with the last
    /// writes, and the leader is paused or cut off just as the copy is put back.
    fn older_copy(&mut self) {
        let host = self.dice.below(self.members);
        self.add(Victims::host(host), |_| Kind::Copy);
        if self.dice.percent(40) {
            self.faults.push(Fault {
                at: self.at,
                lasts: Duration::ZERO,
                victims: Victims::host(host),
                kind: Kind::Stop,
            });
        }
        self.at += self.dice.millis(1500..4000);
        let is_only_witness = self.dice.percent(60);
        if is_only_witness {
            let (lasts, victims) = (self.dice.millis(300..1200), Victims::host((host + 1) % self.members));
            self.faults.push(Fault { at: self.at, lasts, victims, kind: Kind::Partition(Cut::Both) });
            self.at += lasts;
            self.add(Victims::LEADER, |d| d.dice.pick(&[Kind::Pause, Kind::Partition(Cut::Both)]));
        }
        let lasts = self.dice.millis(0..500);
        self.faults.push(Fault { at: self.at, lasts, victims: Victims::host(host), kind: Kind::PutBack });
    }

    /// Adds damage, and often a crash after it, since much corruption is found only at a restart.
    fn corrupt(&mut self) {
        let victims = self.victims();
        let file = self.dice.pick(&[FileKind::Wal, FileKind::Wal, FileKind::Snapshot, FileKind::MemberRecord]);
        if file != FileKind::MemberRecord && self.dice.percent(25) {
            return self.add(victims, |_| Kind::LoseFile(file));
        }
        self.add(victims, |d| Kind::Corrupt { file, harm: d.dice.pick(&HARMS), loses_data: d.loses_data });
        if self.dice.percent(60) {
            self.at += self.dice.millis(1..100);
            self.add(victims, Self::crash);
        }
    }

    /// Damages every voter. All are restarted and find that at once, or some go on running until they read it.
    fn corrupt_everywhere(&mut self) {
        use FileKind::{Snapshot, Wal};
        let files = self.dice.pick(&[&[Wal][..], &[Wal, Wal], &[Snapshot], &[Snapshot, Wal]]);
        let restarted = if self.dice.percent(60) { Victims::ALL } else { self.victims() };
        self.add(restarted, |_| Kind::CorruptEverywhere(files));
    }

    /// Adds a fault that waits for a rare event, and usually another that brings the event about.
    fn aim(&mut self) {
        use RareEvent::*;
        let event = self.dice.pick(&[
            RepairBegun,
            RepairFinished,
            RepairFinished,
            SnapshotInstalled,
            SnapshotInstalled,
            SnapshotTaken,
            MembersChanged,
            MembersChanged,
            Elected,
            LogTruncated,
            SegmentDeleted,
        ]);
        let others = u8::MAX - 1;
        let victims = Victims::After(event, self.dice.pick(&[1, 1, 1, others, u8::MAX]));
        self.add(victims, |d| match d.dice.below(4) {
            0 => Kind::Partition(d.cut()),
            1 => d.crash(),
            _ => Kind::crash(CrashKind::PowerCut),
        });
        match event {
            RepairBegun | RepairFinished => self.corrupt(),
            SnapshotInstalled => self.add(Victims::FromLeader(0b10), |_| Kind::Partition(Cut::Both)),
            Elected | LogTruncated => self.add(Victims::LEADER, |_| Kind::Partition(Cut::Both)),
            SnapshotTaken | MembersChanged | SegmentDeleted => {}
        }
    }

    /// Cuts the leader off together with as many followers as leave it short of a quorum. The others then see their
    /// connections to it break, so they elect a successor while it still leads.
    fn leave_leader_a_minority(&mut self) {
        let minority = Victims::FromLeader((1 << ((self.members - 1) / 2).max(1)) - 1);
        let lasts = self.dice.millis(2000..4000);
        self.faults.push(Fault { at: self.at, lasts, victims: Victims::LEADER, kind: Kind::Reset });
        self.faults.push(Fault { at: self.at, lasts, victims: minority, kind: Kind::Partition(Cut::Both) });
    }

    /// Lets writes reach only a minimal quorum. Then the leader is cut off, and a follower with the writes loses data.
    fn lose_only_follower_with_entry(&mut self) {
        let (lagging, witness) =
            (Victims::FromLeader(if self.members == 5 { 0b11000 } else { 0b100 }), Victims::FromLeader(0b10));
        let lasts = self.dice.millis(500..2500);
        self.faults.push(Fault { at: self.at, lasts, victims: lagging, kind: Kind::Partition(Cut::Both) });
        self.at += lasts - Duration::from_millis(5);
        self.add(witness, |d| {
            if d.dice.percent(85) {
                Kind::Corrupt { file: FileKind::Wal, harm: d.dice.pick(&HARMS), loses_data: false }
            } else {
                Kind::Wipe
            }
        });
        self.at += Duration::from_millis(1);
        self.faults.push(Fault {
            at: self.at,
            lasts: Duration::ZERO,
            victims: witness,
            kind: Kind::crash(CrashKind::Killed),
        });
        self.at += Duration::from_millis(1);
        let lasts = self.dice.millis(2000..5000);
        self.faults.push(Fault { at: self.at, lasts, victims: Victims::LEADER, kind: Kind::Partition(Cut::Both) });
    }
}
