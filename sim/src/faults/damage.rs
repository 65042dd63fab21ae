//! Damage to members' files: to one member's, or to every member's while a copy of everything is left.

use quorate_log::proto::raft::Membership;
use quorate_log::versions::REBUILDS_SINCE;

use super::kinds::HARMS;
use crate::cluster::{self, member_hosts};
use crate::env::Host;
use crate::env::disk::{FileKind, Harm, Pieces};
use crate::env::runtime::dice;
use crate::journal::{self, Path};

/// How many places are tried on each member, until one is found whose loss leaves a copy of everything.
const TRIES: usize = 6;
const FORMAT_1_PREAMBLE: &[u8] = b"QRTSNAPS\x01\0\0\0";

pub fn corrupt(host: Host, file: FileKind, harm: Harm) {
    if let Some(place) = cluster::disk(host).corrupt(file, harm) {
        note(host, file, &place);
        if file != FileKind::MemberRecord && !quorum_survives_damage_to(host) {
            journal::with(|journal| journal.copies_left_among = None);
        }
    }
}

pub fn lose_file(host: Host, file: FileKind) {
    if let Some(loss) = cluster::disk(host).lose_file(file) {
        note(host, file, &loss);
        journal::with(|journal| journal.consensus.lacking_files.insert(host));
        journal::reach(Path::FileLost);
    }
}

fn note(host: Host, file: FileKind, place: &str) {
    journal::with(|journal| journal.consensus.corrupted.extend((file != FileKind::MemberRecord).then_some(host)));
    journal::note(Some(host), place);
}

/// Whether a quorum stays undamaged if this host is damaged too.
pub fn quorum_survives_damage_to(host: Host) -> bool {
    let voters = member_hosts::voters();
    voters.iter().filter(|&&other| other != host && !cluster::is_damaged(other)).count() > voters.len() / 2
}

/// Damages every voter, each in another place. It does nothing unless all are sound and know the same members.
pub fn corrupt_every_voter(files: &[FileKind]) {
    let (voters, membership) = (member_hosts::voters(), member_hosts::membership());
    let is_ready = |&host: &Host| {
        let record = cluster::disk(host).stored_record().unwrap_or_default();
        !cluster::is_damaged(host)
            && record.cluster_version >= REBUILDS_SINCE
            && record.membership.as_ref() == Some(&membership)
    };
    if voters.len() < 2 || voters.len() < membership.members.len() || !voters.iter().all(is_ready) {
        return;
    }
    for (&host, &file) in voters.iter().flat_map(|host| files.iter().map(move |file| (host, file))) {
        let strike =
            || cluster::disk(host).corrupt_if(file, dice(|dice| dice.pick(&HARMS)), || all_has_a_copy(&voters));
        (0..TRIES).find_map(|_| strike()).inspect(|place| note(host, file, place));
    }
    if voters.iter().all(|&host| cluster::is_damaged(host)) {
        journal::reach(Path::EveryVoterDamaged);
    }
    journal::with(|journal| journal.copies_left_among = Some((membership, journal.consensus.members.past.len())));
}

/// Whether the cluster has to come back from the last [`corrupt_every_voter`]: no other damage has come since, and no
/// change of members, which could take a copy away.
pub fn copies_are_left() -> bool {
    let is_in_force = |(membership, changes): &(Membership, usize)| {
        journal::with(|journal| {
            (&journal.consensus.members.current, journal.consensus.members.past.len()) == (membership, *changes)
        })
    };
    journal::with(|journal| journal.copies_left_among.clone()).as_ref().is_some_and(is_in_force)
}

/// Whether each damaged entry and snapshot block is intact on some voter, or covered by a snapshot that can be had whole.
fn all_has_a_copy(voters: &[Host]) -> bool {
    let all = Vec::from_iter(voters.iter().map(|&host| cluster::disk(host).pieces()));
    let snapshots = || all.iter().flat_map(|pieces| &pieces.snapshot);
    let whole = snapshots().filter(|(_, bytes, damaged)| {
        let has_copy = |block| snapshots().any(|(_, twin, its_damaged)| twin == bytes && !its_damaged.contains(block));
        // Format 1 has no digest to show that blocks belong together.
        damaged.is_empty() || (!bytes.starts_with(FORMAT_1_PREAMBLE) && damaged.iter().all(has_copy))
    });
    let covered = whole.map(|(index, ..)| *index).max();
    let has_copies = |pieces: &Pieces| {
        let is_intact = |id| all.iter().any(|other| other.intact_entries.contains(id));
        pieces.snapshot.as_ref().map(|(index, ..)| *index) <= covered
            && pieces.damaged_entries.iter().all(|id| Some(id.index()) <= covered || is_intact(id))
    };
    // If half of the voters do not know where their logs ended, nobody can tell whether they held a committed entry.
    all.iter().all(has_copies) && all.iter().filter(|pieces| pieces.has_lost_its_end).count() < voters.len().div_ceil(2)
}
