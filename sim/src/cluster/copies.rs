//! Copies members' data folders, and decides when an older copy may be put back.

use std::time::Duration;

use quorate_log::proto::raft::{FolderState, MemberRecord};

use super::{disk, hosts, is_damaged, kill, machine, member_hosts};
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::faults::kinds::CrashKind;
use crate::journal;

pub fn take(host: Host) {
    let copy = (!is_damaged(host)).then(|| disk(host).copy());
    machine(host, |machine| machine.copy = copy);
}

/// Replaces the host's data folder with its last copy, and returns whether it did. It does not if some member could not
/// tell that the copy is older, since that is outside the fault model.
pub fn put_back(host: Host, down_for: Duration) -> bool {
    let Some(copy) = machine(host, |machine| machine.copy.take()).filter(|copy| all_know_a_later_state(host, copy))
    else {
        return false;
    };
    kill(host, CrashKind::PowerCut, down_for);
    disk(host).put_back(&copy);
    journal::with(|journal| journal.consensus.older_copies.insert(host));
    journal::note(Some(host), "an older copy of its folder is put back");
    true
}

fn all_know_a_later_state(host: Host, copy: &SimDisk) -> bool {
    let (Some(record), Some(wal_end)) = (copy.stored_record(), copy.wal_end()) else { return false };
    let Some(run) = record.runs.last() else { return false };
    let is_later = |known: &FolderState| {
        let is_further = known.run_id == run.run_id && (known.segment, known.offset) > wal_end;
        (known.run > run.run || is_further) && known.applied() >= record.caught_up_at()
    };
    let knows = |other: MemberRecord| other.peer_states.get(&record.member_id).is_some_and(is_later);
    let is_excused = |other| other == host || machine(other, |machine| machine.vacant);
    let is_same_member = disk(host).stored_record().is_some_and(|now| now.folder_id == record.folder_id);
    // Protocol 1 records nothing of peers' progress. From cluster version 2 on, no member goes back to it.
    (is_same_member && record.cluster_version >= 2 && record.membership == Some(member_hosts::membership()))
        && hosts().all(|other| is_excused(other) || disk(other).stored_record().is_some_and(knows))
}
