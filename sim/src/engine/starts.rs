//! Starts a member on copies of its folder with drawn mistakes. It names the cause of a refusal, and changes nothing.

use quorate_engine::config::{Bootstrap, Config};
use quorate_engine::fault::Fault;
use quorate_log::peers::keys::file::COPIES as KEY_COPIES;
use quorate_log::proto::raft::{MemberRecord, Repair, RepairCause};
use quorate_log::storage::member_record::COPIES as RECORD_COPIES;
use quorate_log::storage::wal;
use quorate_log::versions::PROTOCOL;
use quorate_rt::Runtime;

use super::control::{self, ms};
use super::lone_member::{LoneMember, config_of, edit_record};
use super::{Report, Verdict, ensure_in, run_on};
use crate::check::expect::{require, same};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::runtime::{Sim, pause_for};
use crate::faults::kinds::CrashKind;
use crate::run::plan::Setup;
use crate::{cluster, journal};

const HOST: Host = 0;
const ETCD_SEGMENT: &str = "wal/0000000000000000-0000000000000000.wal";

/// The name of the fault that has to refuse the start, if any.
type Refusal = Option<&'static str>;

pub fn run(dice: &mut Dice) -> Report {
    let mut setup = Setup::plain(dice.pick(&[1, 2, 3]));
    setup.limits.first_segment_bytes = 8 << 10;
    run_on(setup, dice, "refused starts", async |dice| {
        pause_for(ms(200)).await;
        cluster::hosts().for_each(|host| control::take_down(host, CrashKind::PowerCut));
        journal::with(|journal| journal.consensus.corrupted.insert(HOST));
        for _ in 0..16 {
            start_once(dice).await?;
        }
        Ok(())
    })
}

async fn start_once(dice: &mut Dice) -> Verdict {
    let (disk, mut config) = (cluster::disk(HOST).copy(), config_of(HOST));
    config.force_new_cluster = dice.percent(35);
    let expected = match dice.below(10) {
        0..3 => make_harmless_changes(&disk, &mut config, dice),
        3..5 => empty_the_folder(&disk, &mut config, dice),
        5..7 => change_the_record(&disk, config.force_new_cluster, dice),
        _ => change_the_files(&disk, config.force_new_cluster, dice),
    };
    let (files, before) = (disk.files(), disk.stored_record());
    let outcome = LoneMember::start(HOST, config.clone(), &disk).await;
    let fault = outcome.as_ref().err().map(|fault| format!("{fault:?}"));
    let name = fault.as_ref().and_then(|fault| fault.split(|letter: char| !letter.is_alphabetic()).next());
    same(format!("a start on {:?}, forced: {}", files.keys(), config.force_new_cluster), name, expected)?;
    match (outcome, before) {
        (Ok(member), Some(before)) => {
            member.stop().await;
            check_identity(&disk, &config, &before).await
        }
        (Ok(member), None) => {
            member.stop().await;
            Ok(())
        }
        // These are found only after the record has been written again.
        (Err(Fault::DamagedAlone(_) | Fault::DamagedWhenForced(_) | Fault::IdentityLost(_)), Some(_)) => {
            same("the repair after a refusal", disk.stored_record().map(|record| record.repair()), Some(Repair::None))
        }
        (Err(fault), _) => {
            same(format!("whether the files are untouched after {fault:?}"), disk.files() == files, true)
        }
    }
}

/// A member may change its name or its URL, and lose one copy of its record and of its key.
fn make_harmless_changes(disk: &SimDisk, config: &mut Config, dice: &mut Dice) -> Refusal {
    // A restore leaves a record that names no segment, and is often made without the member's flags.
    let [is_restored, has_met_nobody, is_ahead] = [40, 30, 30].map(|chance| dice.percent(chance));
    edit_record(disk, |record| {
        record.newest_segment *= u64::from(!is_restored);
        record.peer_folders.retain(|_, _| !has_met_nobody);
        record.vote.iter_mut().filter(|_| is_ahead).for_each(|vote| vote.term += 1 << 50);
    });
    for copies in [RECORD_COPIES, KEY_COPIES] {
        match dice.below(3) {
            0 => disk.delete_file(dice.pick(&copies)),
            1 => disk.put_file(dice.pick(&copies), b"garbage"),
            _ => {}
        }
    }
    disk.put_file(dice.pick(&["wal/lost+found", "snap/notes", "member/snap"]), b"");
    let (is_renamed, is_moved) = (dice.percent(60), dice.percent(60));
    config.name.extend(is_renamed.then_some('2'));
    config.peer_urls[0].extend(is_moved.then_some('2'));
    let starts_afresh = config.force_new_cluster || (is_restored && cluster::hosts().len() == 1);
    (is_renamed && is_moved && !starts_afresh).then_some("OtherMember")
}

fn empty_the_folder(disk: &SimDisk, config: &mut Config, dice: &mut Dice) -> Refusal {
    disk.wipe();
    let (path, refusal) = dice.pick(&[
        ("member/snap", Some("EtcdFolder")),
        ("wal/0000000000000001.owner", Some("OtherWal")),
        ("snap/0000000000000001.snap", Some("IdentityLost")),
        ("member/notes", None),
        ("wal/lost+found", None),
        ("notes", None),
    ]);
    disk.put_file(path, b"");
    config.bootstrap = match dice.below(3) {
        0 => Bootstrap::Impossible(String::new()),
        1 if config.force_new_cluster => Bootstrap::Join { others: Vec::new(), join_listener: Default::default() },
        _ => return refusal,
    };
    refusal.or(Some("CannotFound"))
}

fn change_the_record(disk: &SimDisk, is_forced: bool, dice: &mut Dice) -> Refusal {
    let (edit, refusal): (fn(&mut MemberRecord), _) = match dice.below(7) {
        0 => (|record| record.machine.clear(), Some("OtherMachine")),
        1 => (|record| record.removed.push(record.member_id), Some("Removed")),
        2 => (|record| record.refused_by = 1, Some("Wiped")),
        3 => (|record| record.displaced_by = 1, (!is_forced).then_some("Displaced")),
        4 => (|record| record.cluster_version = PROTOCOL + 1, Some("Outdated")),
        5 => (|record| record.set_repair(Repair::Refetch), is_forced.then_some("NothingToForce")),
        _ => (
            |record| (record.repair, record.repair_cause) = (Repair::Refetch.into(), RepairCause::OlderCopy.into()),
            None,
        ),
    };
    edit_record(disk, edit);
    refusal
}

fn change_the_files(disk: &SimDisk, is_forced: bool, dice: &mut Dice) -> Refusal {
    let folder_id = disk.stored_record().unwrap_or_default().folder_id;
    let mark = |folder_id| format!("{}/{}", wal::FOLDER, wal::owner_mark(folder_id));
    let change = dice.below(7);
    match change {
        0 => RECORD_COPIES.into_iter().for_each(|path| disk.delete_file(path)),
        1 => RECORD_COPIES.into_iter().for_each(|path| disk.put_file(path, b"garbage")),
        2 => KEY_COPIES.into_iter().for_each(|path| disk.put_file(path, b"garbage")),
        3 => disk.put_file(&mark(!folder_id), b""),
        4 => disk.put_file(ETCD_SEGMENT, b""),
        5 => disk.delete_file(&mark(folder_id)),
        _ => disk.remove_segments(),
    }
    match change {
        0..=2 => Some("IdentityLost"),
        3 | 4 => Some("OtherWal"),
        5 => Some("WalElsewhere"),
        _ if is_forced => Some("DamagedWhenForced"),
        _ => (cluster::hosts().len() == 1).then_some("DamagedAlone"),
    }
}

/// Checks that a start has kept the member's identity in both copies, and that a forced one has acted only once.
async fn check_identity(disk: &SimDisk, config: &Config, before: &MemberRecord) -> Verdict {
    let (files, after) = (disk.files(), disk.stored_record().unwrap_or_default());
    let [record, record_copy] = RECORD_COPIES.map(|path| files.get(path));
    let key = cluster::disk(HOST).files().remove(KEY_COPIES[0]);
    require!(record == record_copy && KEY_COPIES.iter().all(|&path| files.get(path) == key.as_ref()), "a copy differs");
    same("the folder id and name", (after.folder_id, &after.name), (before.folder_id, &config.name))?;
    let has_new_id = config.force_new_cluster && cluster::hosts().len() > 1;
    same("whether the cluster has a new id", after.cluster_id != before.cluster_id, has_new_id)?;
    if !config.force_new_cluster {
        return Ok(());
    }
    let voters = Vec::from_iter(after.membership.iter().flat_map(|membership| membership.voters()));
    let left = (voters, after.peer_folders.len(), after.peer_keys.len(), after.repair());
    same("what a forced start leaves", left, (vec![after.member_id()], 0, 0, Repair::None))?;
    // The lost members may have reached later terms, so the new one is the time, or beyond the member's last vote.
    let (now_ms, next_term) = (Sim::wall_clock().as_millis() as u64, before.vote.unwrap_or_default().term + 1);
    let least_term = next_term.max(now_ms - 1000);
    ensure_in("the forced term", after.vote.unwrap_or_default().term, least_term..next_term.max(now_ms) + 10)?;
    let again = Config { force_new_cluster: true, ..config.clone() };
    let member = LoneMember::start(HOST, again, disk).await.map_err(|fault| format!("a second start gave {fault}"))?;
    let last = member.engine.stored().2.unwrap_or_default();
    member.stop().await;
    same("the last entry after a second forced start", last.index, after.membership_index)?;
    ensure_in("its term", last.term, least_term..after.vote.unwrap_or_default().term)
}
