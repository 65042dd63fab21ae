//! Injects faults into the simulated cluster, and ends them.

pub mod damage;
pub mod kinds;
pub mod operator;
pub mod outsider;
pub mod schedule;

use std::time::Duration;

use self::damage::quorum_survives_damage_to;
use self::kinds::{CrashKind, Cut, Fault, Kind, Victims};
use crate::cluster;
use crate::cluster::{copies, member_hosts, releases};
use crate::env::Host;
use crate::env::disk::{FileKind, StepFault};
use crate::env::network::{End, LinkFaults};
use crate::env::runtime::{dice, jump_clock, pause_for, set_wall_clock_back};
use crate::journal::{self, TimelineEvent};

impl Victims {
    async fn resolve(self) -> Vec<Host> {
        let (bits, origin) = match self {
            Self::Hosts(bits) => (bits, 0),
            Self::FromLeader(bits) => (bits, cluster::leader().unwrap_or(0)),
            Self::After(event, bits) => (bits, journal::next_host_with(event).await),
        };
        cluster::hosts()
            .filter(|step| bits >> step & 1 == 1)
            .map(|step| (origin + step) % cluster::hosts().len())
            .collect()
    }
}

impl Fault {
    /// Injects the fault, and resolves when it is over. If the future is dropped, the fault stays in force.
    pub async fn inject(self) {
        let (victims, lasts) = (self.victims.resolve().await, self.lasts);
        let announce = |host| journal::record(host, TimelineEvent::Fault { kind: self.kind, lasts });
        match self.kind {
            Kind::LinkFaults(_) => announce(None),
            _ => victims.iter().for_each(|&host| announce(Some(host))),
        }
        match self.kind {
            Kind::Partition(cut) => partition(cut, &victims, lasts).await,
            Kind::Flap { cut, period } => {
                for _ in 0..lasts.as_millis().div_ceil(2 * period.as_millis()) {
                    partition(cut, &victims, period).await;
                    pause_for(period).await;
                }
            }
            Kind::LinkFaults(link_faults) => {
                cluster::with(|cluster| cluster.network.link_faults = link_faults);
                pause_for(lasts).await;
                cluster::with(|cluster| cluster.network.link_faults = LinkFaults::default());
            }
            Kind::CorruptEverywhere(files) => {
                damage::corrupt_every_voter(files);
                victims
                    .iter()
                    .for_each(|&host| cluster::kill(host, CrashKind::Killed, dice(|dice| dice.around(lasts))));
            }
            _ => {
                victims.iter().for_each(|&host| self.begin(host));
                pause_for(lasts).await;
                victims.iter().for_each(|&host| self.end(host));
            }
        }
    }

    fn begin(&self, host: Host) {
        let disk = cluster::disk(host);
        match self.kind {
            Kind::Crash { death, at_disk_step, again_in_recovery } => {
                cluster::machine(host, |machine| {
                    machine.crash_in_recovery = again_in_recovery.map(|steps| (steps, death))
                });
                match at_disk_step {
                    Some(steps) => cluster::crash_at_disk_step(host, steps, death, self.lasts),
                    None => cluster::kill(host, death, self.lasts),
                }
            }
            Kind::TornWrite => {
                cluster::crash_at_disk_step(host, 0, CrashKind::PowerCut, self.lasts);
                disk.condition(|condition| condition.step_fault_awaits_large_write = true);
            }
            Kind::Stop => cluster::stop(host, self.lasts),
            Kind::Reset => cluster::reset_connections(host),
            Kind::Forge => outsider::forge_frames_for(host),
            Kind::Pause => cluster::pause(host),
            Kind::ClockJump(by) => jump_clock(host, by),
            Kind::WallClockBack(by) => set_wall_clock_back(host, by),
            Kind::DiskStall => disk.condition(|condition| condition.stalled += 1),
            Kind::DiskFull => disk.condition(|condition| condition.full += 1),
            Kind::DiskFilledByOthers => disk.fill_up(),
            Kind::DiskError { at_disk_step } => {
                disk.condition(|condition| condition.arm(at_disk_step, StepFault::Error));
            }
            Kind::Corrupt { file, harm, loses_data }
                if loses_data || file == FileKind::MemberRecord || quorum_survives_damage_to(host) =>
            {
                damage::corrupt(host, file, harm)
            }
            Kind::LoseFile(file) if quorum_survives_damage_to(host) => {
                cluster::kill(host, CrashKind::PowerCut, self.lasts);
                damage::lose_file(host, file);
            }
            Kind::Copy => copies::take(host),
            Kind::PutBack if quorum_survives_damage_to(host) => _ = copies::put_back(host, self.lasts),
            Kind::OtherRelease => releases::switch(host, self.lasts),
            Kind::Wipe if quorum_survives_damage_to(host) && is_known_to_all(host) => {
                cluster::kill(host, CrashKind::PowerCut, self.lasts);
                disk.wipe();
                cluster::machine(host, |machine| machine.wiped = true);
                member_hosts::drop_bootstrap_flags_if_quorum_wiped(host);
                journal::note(Some(host), "its folder is wiped");
            }
            _ => {}
        }
    }

    fn end(&self, host: Host) {
        let lift = |faults: &mut u32| *faults = faults.saturating_sub(1);
        match self.kind {
            Kind::Pause => cluster::resume(host),
            Kind::DiskStall => cluster::disk(host).condition(|condition| lift(&mut condition.stalled)),
            Kind::DiskFull => cluster::disk(host).condition(|condition| lift(&mut condition.full)),
            Kind::DiskFilledByOthers => cluster::disk(host).make_unlimited(),
            _ => {}
        }
    }
}

/// Whether every other member has recorded the host's folder id. A member that has not could not detect a wipe, which
/// is therefore outside the fault model.
fn is_known_to_all(host: Host) -> bool {
    let id = cluster::machine(host, |machine| machine.member_id);
    let knows =
        |other| cluster::disk(other).stored_record().is_some_and(|record| record.peer_folders.contains_key(&id.0));
    let is_vacant = |host| cluster::machine(host, |machine| machine.vacant);
    !is_vacant(host) && cluster::hosts().all(|other| other == host || is_vacant(other) || knows(other))
}

async fn partition(cut: Cut, victims: &[Host], lasts: Duration) {
    let links = links(cut, victims);
    cluster::with(|cluster| links.iter().for_each(|&(from, to)| cluster.network.block(from, to)));
    pause_for(lasts).await;
    cluster::with(|cluster| links.iter().for_each(|&(from, to)| cluster.network.unblock(from, to)));
}

fn links(cut: Cut, victims: &[Host]) -> Vec<(End, End)> {
    let others = cluster::hosts().filter(|host| !victims.contains(host)).skip(usize::from(cut == Cut::Bridged));
    let others: Vec<End> = others.map(End::Member).collect();
    let mut links = Vec::new();
    for &host in victims {
        let (victim, next) = (End::Member(host), End::Member((host + 1) % cluster::hosts().len()));
        match cut {
            Cut::Both | Cut::Bridged => {
                links.extend(others.iter().flat_map(|&other| [(victim, other), (other, victim)]))
            }
            Cut::InboundBlocked => links.extend(others.iter().map(|&other| (other, victim))),
            Cut::OutboundBlocked => links.extend(others.iter().map(|&other| (victim, other))),
            Cut::HalfOpen => links.push((victim, next)),
            Cut::Clients => links.extend([(victim, End::Clients), (End::Clients, victim)]),
            Cut::Answers => links.push((victim, End::Clients)),
        }
    }
    links
}
