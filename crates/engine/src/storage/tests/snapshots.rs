use quorate_host::runtime::Tokio;
use quorate_log::LogIndex;
use quorate_log::proto::raft::{LogId, SnapshotMeta};
use quorate_log::storage::snapshot::path;
use quorate_log::storage::space::MIN_FREE_BYTES;
use quorate_rt::Volume::{Data, Log};

use super::*;
use crate::raft::tests::Stateless;
use crate::storage::{INCOMING, OWN_SNAPSHOT_TMP, Snapshots, Staged};

async fn stage(snapshots: &Snapshots, index: u64) -> Option<Staged> {
    let meta = SnapshotMeta { last: Some(LogId { term: 1, index }), ..SnapshotMeta::default() };
    let pace = crate::Pace::begin::<Tokio>(&Default::default(), Default::default());
    snapshots.write::<Tokio, _>(Stateless, meta, 4096, pace).await.unwrap().map(|(_, staged)| staged)
}

#[tokio::test]
async fn snapshots_leave_twice_the_least_free_space() {
    let disk = SmallDisk::new(false);
    let snapshots = Snapshots::open(&disk.folder()).await.unwrap();
    disk.set_space(Data, 2 * MIN_FREE_BYTES, 100);
    assert!(snapshots.has_space_for(Data, 100).await.unwrap());
    assert!(!snapshots.has_space_for(Log, 101).await.unwrap());
    assert!(snapshots.claim_space(Data, 101).await.unwrap().is_none());
    assert!(snapshots.claim_space(Data, 100).await.unwrap().is_some());
}

#[tokio::test]
async fn the_log_and_a_snapshot_compete_for_space_only_on_one_disk() {
    for has_wal_volume in [false, true] {
        let disk = SmallDisk::new(has_wal_volume);
        let snapshots = Snapshots::open(&disk.folder()).await.unwrap();
        [Data, Log].into_iter().for_each(|volume| disk.set_space(volume, 2 * MIN_FREE_BYTES, 100));
        let _entries = snapshots.log_claims.claim(60, 100).unwrap();
        assert!(snapshots.claim_space(Log, 41).await.unwrap().is_none());
        assert_eq!(snapshots.claim_space(Data, 41).await.unwrap().is_some(), has_wal_volume);
    }
}

#[tokio::test]
async fn a_snapshot_that_does_not_fit_is_removed_and_reported_once() {
    let disk = SmallDisk::new(false);
    let snapshots = Snapshots::open(&disk.folder()).await.unwrap();
    disk.set_space(Data, 2 * MIN_FREE_BYTES, 0);
    assert!(stage(&snapshots, 1).await.is_none());
    assert!(!disk.has(OWN_SNAPSHOT_TMP));
    assert_eq!([snapshots.take_abandoned(), snapshots.take_abandoned()], [true, false]);
}

#[tokio::test]
async fn only_a_later_snapshot_replaces_the_current_one() {
    let disk = SmallDisk::new(false);
    let (snapshots, switches) = (Snapshots::open(&disk.folder()).await.unwrap(), Arc::new(AtomicUsize::new(0)));
    for (index, current, switched) in [(5, 5, 1), (5, 5, 1), (4, 5, 1), (6, 6, 2)] {
        let (staged, counter) = (stage(&snapshots, index).await.unwrap(), switches.clone());
        snapshots.adopt::<Tokio, _>(staged, move |_| counter.fetch_add(1, Relaxed)).await.unwrap();
        let names = disk.folder().list("snap").await.unwrap();
        assert_eq!(Vec::from_iter(names.iter().map(|name| format!("snap/{name}"))), [path(LogIndex(current))]);
        assert_eq!(switches.load(Relaxed), switched);
    }
}

#[tokio::test]
async fn tidying_keeps_the_current_snapshot_and_files_that_are_not_ours() {
    let disk = SmallDisk::new(false);
    let snapshots = Snapshots::open(&disk.folder()).await.unwrap();
    snapshots.adopt::<Tokio, _>(stage(&snapshots, 5).await.unwrap(), drop).await.unwrap();
    let others = [&path(LogIndex(4)), OWN_SNAPSHOT_TMP, INCOMING, "snap/notes"];
    others.iter().for_each(|path| disk.put_file(path, 10));
    snapshots.discard_incoming().await.unwrap();
    snapshots.discard_incoming().await.unwrap();
    assert_eq!(others.map(|path| disk.has(path)), [true, true, false, true]);
    disk.put_file(INCOMING, 10);
    snapshots.tidy::<Tokio>().await.unwrap();
    assert_eq!(others.map(|path| disk.has(path)), [false, false, false, true]);
    assert!(disk.has(&path(LogIndex(5))));
}
