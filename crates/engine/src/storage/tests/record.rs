use quorate_host::runtime::Tokio;
use quorate_log::proto::raft::{LogId, MemberInfo, MemberRecord, Membership, Repair, RepairCause, Vote};
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::member_record::COPIES;
use quorate_log::versions::{PROTOCOL, REBUILDS_SINCE};

use super::*;
use crate::fault::Fault;
use crate::storage::set_aside::set_aside;
use crate::storage::{Identity, check_may_start, mark_for_repair, rebuilt};

fn one_of_two() -> MemberRecord {
    let members = [1, 2].map(|id| MemberInfo { id, ..MemberInfo::default() }).into();
    let membership = Some(Membership { members });
    MemberRecord { member_id: 1, membership, cluster_version: REBUILDS_SINCE, ..MemberRecord::default() }
}

#[tokio::test]
async fn a_write_after_a_failed_one_leaves_its_temporary_files_alone() {
    let disk = SmallDisk::new(false);
    let (identity, [temporary, next]) =
        (Identity::new(disk.folder(), one_of_two()), ["tmp", "next.tmp"].map(|end| format!("{}.{end}", COPIES[0])));
    *disk.refusal.lock() = Some(ErrorKind::Other);
    let failed = identity.rewrite().await.unwrap_err();
    assert!(matches!(&failed, Fault::Io { path, .. } if *path == temporary), "{failed}");
    *disk.refusal.lock() = None;
    for kept in [[true, false], [false, true]] {
        [&temporary, &next].iter().for_each(|path| disk.put_file(path, 10));
        identity.rewrite().await.unwrap();
        assert_eq!([disk.has(&temporary), disk.has(&next)], kept);
    }
}

#[tokio::test]
async fn an_update_that_changes_nothing_writes_nothing() {
    let disk = SmallDisk::new(false);
    Identity::new(disk.folder(), one_of_two()).update(|_| {}).await.unwrap();
    assert!(!disk.has(COPIES[0]));
}

#[tokio::test]
async fn files_are_rebuilt_only_if_they_are_from_before_a_repair_and_the_peers_can_serve_pieces() {
    for (repair, cluster_version, is_rebuilt) in [
        (Repair::None, REBUILDS_SINCE, true),
        (Repair::None, REBUILDS_SINCE - 1, false),
        (Repair::Refetch, REBUILDS_SINCE, false),
    ] {
        let mut record = MemberRecord { cluster_version, ..one_of_two() };
        record.set_repair(repair);
        let identity = Identity::new(SmallDisk::new(false).folder(), record);
        mark_for_repair(&identity, Damage::new("wal", 0, Problem::Checksum), (0, 0)).await.unwrap();
        assert_eq!((identity.record().repair(), identity.record().set_aside.is_some()), (Repair::SetAside, is_rebuilt));
    }
}

#[tokio::test]
async fn only_the_members_own_files_are_set_aside_in_a_folder_that_names_the_cause() {
    for (cause, aside) in [(RepairCause::Damage, "damaged-7"), (RepairCause::Divergence, "diverged-7")] {
        let (disk, mut record) = (SmallDisk::new(false), MemberRecord { generation: 7, ..one_of_two() });
        record.set_repair_cause(cause);
        ["wal/1.wal", "wal/notes", "snap/1.snap"].iter().for_each(|path| disk.put_file(path, 10));
        set_aside::<Tokio>(&disk.folder(), &Identity::new(disk.folder(), record)).await.unwrap();
        assert_eq!(disk.folder().list(aside).await.unwrap(), ["1.snap", "1.wal"]);
    }
}

#[tokio::test]
async fn a_rebuilt_log_replaces_the_vote_only_if_it_ends_in_a_later_term() {
    let voted = Vote { term: 5, member: 2, won: true };
    for (term, vote) in [(4, voted), (5, voted), (6, Vote { term: 6, ..Vote::default() })] {
        let folder = SmallDisk::new(false).folder();
        let identity = Identity::new(folder.clone(), MemberRecord { vote: Some(voted), ..one_of_two() });
        rebuilt::commit::<Tokio>(&folder, &identity, None, Some(LogId { term, index: 9 })).await.unwrap();
        assert_eq!(identity.record().vote, Some(vote));
    }
}

#[test]
fn a_member_that_is_refused_displaced_removed_or_outdated_does_not_start() {
    let fault = |record| check_may_start(&record).err();
    assert!(fault(MemberRecord { cluster_version: PROTOCOL, removed: vec![2], ..one_of_two() }).is_none());
    assert!(matches!(fault(MemberRecord { refused_by: 2, ..one_of_two() }), Some(Fault::Wiped(2))));
    assert!(matches!(fault(MemberRecord { displaced_by: 3, ..one_of_two() }), Some(Fault::Displaced(3))));
    assert!(matches!(fault(MemberRecord { removed: vec![1], ..one_of_two() }), Some(Fault::Removed)));
    assert!(matches!(fault(MemberRecord { cluster_version: PROTOCOL + 1, ..one_of_two() }), Some(Fault::Outdated(_))));
}
