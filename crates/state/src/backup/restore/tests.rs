//! Tests of reading and restoring backups.

use quorate_log::storage::snapshot::SnapshotFile;

use super::*;
use crate::backup::etcd_file::tests::Database;
use crate::backup::seal::{BackupTrailer, DIGEST_BYTES, SECTOR_BYTES};
use crate::keys::REVISION_MAX;
use crate::proto::etcd::alarm_request::AlarmAction;
use crate::proto::etcd::{AlarmRequest, AlarmType};
use crate::proto::store::command::Action;
use crate::testing::{command, put, write_out};
use crate::{Revision, Store};

fn store_with(value: Vec<u8>) -> Store {
    let mut store = Store::default();
    let alarm = AlarmRequest { action: AlarmAction::Activate.into(), member_id: 1, alarm: AlarmType::Corrupt.into() };
    for command in [put("a", "old"), put("a", value), command(Action::Alarm(alarm))] {
        store.apply(&command, false).unwrap();
    }
    store
}

fn bare(value: Vec<u8>) -> Bytes {
    write_out(&mut store_with(value).freeze()).bytes().clone()
}

fn sealed(snapshot: &[u8]) -> Bytes {
    let mut seal = BackupTrailer::default();
    seal.update(snapshot);
    [snapshot, &seal.finish()].concat().into()
}

fn etcd_s() -> Bytes {
    let database = Database::sample().bytes();
    [&database[..], &Sha256::digest(&database)].concat().into()
}

fn plan(name: &str, token: &str, revision_bump: impl Into<Option<u64>>) -> Plan {
    let cluster = InitialCluster::new(token, ["a", "b"].map(|name| (name.to_owned(), format!("http://{name}:1"))));
    let cluster = cluster.unwrap();
    Plan {
        member_id: cluster.member(name).unwrap().id(),
        cluster,
        name: name.to_owned(),
        revision_bump: revision_bump.into(),
        wall_clock_ms: 5,
    }
}

fn restore(file: &Bytes, plan: Plan) -> Result<(MemberRecord, SnapshotFile), Unusable> {
    let mut files = Files::new(Backup::read(file.clone(), false, drop)?, plan, 7)?;
    let snapshot: Vec<u8> = std::iter::from_fn(|| files.next_snapshot_piece().unwrap()).flatten().collect();
    let [(_, first), (_, second)] = files.records();
    let record = member_record::recover([Some(&first), Some(&second)]).unwrap().unwrap();
    Ok((record, SnapshotFile::open("restored", snapshot.into())?))
}

#[test]
fn members_restored_apart_get_one_cluster_and_one_state() {
    for file in [sealed(&bare(vec![1; 2 * PIECE_BYTES])), etcd_s()] {
        let [(a, of_a), (b, of_b)] = ["a", "b"].map(|name| restore(&file, plan(name, "token", 0)).unwrap());
        assert_eq!((a.cluster_id, &a.membership), (b.cluster_id, &of_b.meta().membership));
        assert!(of_a.bytes() == of_b.bytes() && a.member_id() != b.member_id());
        let (store, status) = (Store::load(&of_a).unwrap(), Backup::read(file, false, drop).unwrap().status().unwrap());
        assert_eq!(
            (store.view().hash(Revision(0)).unwrap().hash, store.view().revision()),
            (status.hash, status.revision)
        );
        assert_eq!(store.alarms().list(AlarmType::None), []);
    }
}

#[test]
fn another_file_token_or_bump_makes_another_cluster() {
    let (one, other) = (sealed(&bare(vec![1])), sealed(&bare(vec![2])));
    let restored = [
        (&one, "token", None),
        (&other, "token", None),
        (&one, "other", None),
        (&one, "token", Some(0)),
        (&one, "token", Some(1)),
    ];
    let ids = restored.map(|(file, token, bump)| restore(file, plan("a", token, bump)).unwrap().0.cluster_id);
    let founded = plan("a", "token", 0).cluster.cluster_id();
    assert_eq!(ids.into_iter().chain([founded]).collect::<std::collections::BTreeSet<_>>().len(), 6);
}

#[test]
fn a_bump_compacts_all_history_and_stays_in_range() {
    let file = sealed(&bare(vec![1]));
    let store = Store::load(&restore(&file, plan("a", "token", 1000)).unwrap().1).unwrap();
    assert_eq!((store.view().revision().0, store.view().compacted().0), (1003, 1003));
    assert!(store.size_bytes() < store_with(vec![1]).size_bytes());
    for bump in [REVISION_MAX.0 as u64, u64::MAX] {
        assert!(matches!(restore(&file, plan("a", "token", bump)), Err(Unusable::BumpTooLarge(Revision(3)))));
    }
}

#[test]
fn a_bare_snapshot_of_any_length_is_read_only_when_asked() {
    let snapshots: Vec<_> = (200..200 + SECTOR_BYTES).map(|length| bare(vec![1; length])).collect();
    assert!(snapshots.iter().any(|snapshot| snapshot.len() % SECTOR_BYTES == DIGEST_BYTES));
    for snapshot in snapshots {
        assert!(matches!(Backup::read(snapshot.clone(), false, drop), Err(Unusable::NoDigest)));
        assert_eq!(Backup::read(snapshot, true, drop).unwrap().status().unwrap().keys, 1);
    }
}

#[test]
fn every_cut_and_every_damaged_byte_is_refused() {
    let snapshot = bare(vec![1; 600]);
    for (file, skip_hash_check, stride) in [(sealed(&snapshot), false, 1), (snapshot, true, 1), (etcd_s(), false, 16)] {
        assert!(Backup::read(file.clone(), skip_hash_check, drop).is_ok());
        for offset in (0..file.len()).step_by(stride) {
            let mut damaged = file.to_vec();
            damaged[offset] ^= 0x10;
            assert!(Backup::read(damaged.into(), skip_hash_check, drop).is_err(), "damage at {offset}");
            assert!(Backup::read(file.slice(..offset), skip_hash_check, drop).is_err(), "cut at {offset}");
        }
    }
}
