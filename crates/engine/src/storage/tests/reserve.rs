use quorate_rt::Volume::{Data, Log};

use super::*;
use crate::storage::segments::SPARE;
use crate::storage::{INCOMING, OWN_SNAPSHOT_TMP, ReservingDisk, rebuilt};

/// What every write leaves free.
const SLACK: u64 = 64 * KIB;

fn reserving(has_wal_volume: bool) -> (Arc<SmallDisk>, ReservingDisk) {
    let small = SmallDisk::new(has_wal_volume);
    (small.clone(), ReservingDisk::new(small))
}

async fn create_with(disk: &ReservingDisk, path: &str, length: u64) {
    write_zeros(&*disk.create(path).await.unwrap(), 0, length).await;
}

#[tokio::test]
async fn lengths_follow_writes_renames_and_removals() {
    let (small, disk) = reserving(false);
    small.put_file("wal/1.wal", 700);
    disk.open("wal/1.wal").await.unwrap();
    for (path, length) in [("wal/2.wal", 30), ("snap/9.wal", 5000), (SPARE, 400)] {
        create_with(&disk, path, length).await;
    }
    assert_eq!(disk.closed_segment_bytes(), 700);
    disk.rename(SPARE, "wal/3.wal").await.unwrap();
    assert_eq!((disk.closed_segment_bytes(), disk.length_of(SPARE), disk.length_of("wal/3.wal")), (730, 0, 400));

    disk.remove("wal/1.wal").await.unwrap();
    disk.remove("snap/9.wal").await.unwrap();
    assert_eq!([disk.take_removed_bytes(), disk.take_removed_bytes(), disk.closed_segment_bytes()], [5700, 0, 30]);
    disk.release_log_pages();
    assert_eq!(small.page_releases.load(Relaxed), 1);
}

#[tokio::test]
async fn a_rebuilt_log_counts_as_incoming_only_on_the_data_folders_disk() {
    for (has_wal_volume, incoming) in [(false, 735), (true, 730)] {
        let (_, disk) = reserving(has_wal_volume);
        for (path, length) in [(INCOMING, 700), (rebuilt::SNAPSHOT, 30), (rebuilt::SEGMENT, 5)] {
            create_with(&disk, path, length).await;
        }
        assert_eq!(disk.incoming_bytes(), incoming);
    }
}

#[tokio::test]
async fn the_reserve_grows_in_steps_leaves_slack_and_ignores_small_changes() {
    let (small, disk) = reserving(false);
    for (free, reserved, wanted, expected) in [
        (500 * MIB, MIB, 300 * MIB, 65 * MIB),
        (MIB, MIB, 300 * MIB, 2 * MIB - 2 * SLACK),
        (0, MIB, 300 * MIB, MIB),
        (MIB, 3200, 3300, 3200),
        (MIB, 3200, 3301, 3301),
        (MIB, 3200, 3100, 3200),
        (MIB, 3200, 3099, 3099),
    ] {
        small.set_space(Data, free, reserved);
        disk.keep_reserve(Data, wanted).await.unwrap();
        assert_eq!(small.reserved(Data), expected, "{free} free, {reserved} reserved, {wanted} wanted");
    }
}

#[tokio::test]
async fn the_reserve_leaves_room_for_a_write_until_that_is_cancelled() {
    let (small, disk) = reserving(false);
    let file = disk.create("snap/a").await.unwrap();
    let mut write = write_zeros(&*file, 0, 100_000).boxed();
    assert!((&mut write).now_or_never().is_none());
    small.set_space(Data, MIB, 0);
    disk.keep_reserve(Data, MIB).await.unwrap();
    assert_eq!(small.reserved(Data), MIB - 2 * SLACK - 100_000);
    drop(write);
    disk.keep_reserve(Data, MIB).await.unwrap();
    assert_eq!(small.reserved(Data), MIB - 2 * SLACK);
}

#[tokio::test]
async fn a_write_takes_from_the_reserve_just_what_it_lacks() {
    let (small, disk) = reserving(false);
    let file = disk.create("wal/1.wal").await.unwrap();
    for (offset, length, free, reserved, left) in [
        (0, 1000, SLACK + 1000, MIB, MIB),
        (1000, 1000, SLACK + 999, MIB, MIB - 1),
        (1500, 800, SLACK, MIB, MIB - 300),
        (0, 2300, 0, MIB, MIB),
        (2300, 1000, 0, 5000, 0),
        (3300, 1000, 0, 0, 0),
    ] {
        small.set_space(Data, free, reserved);
        write_zeros(&*file, offset, length).await;
        let is_noted = disk.space_changed().notified().now_or_never().is_some();
        assert_eq!((small.reserved(Data), is_noted), (left, left < reserved), "the write at {offset}");
    }
}

#[tokio::test]
async fn a_write_takes_from_the_reserve_of_its_own_disk() {
    for (path, left) in [("wal/1.wal", [MIB, MIB - 10]), ("snap/1.snap", [MIB - 10, MIB])] {
        let (small, disk) = reserving(true);
        [Data, Log].into_iter().for_each(|volume| small.set_space(volume, SLACK, MIB));
        create_with(&disk, path, 10).await;
        assert_eq!([Data, Log].map(|volume| small.reserved(volume)), left);
    }
}

#[tokio::test]
async fn files_left_by_an_earlier_run_go_only_once_the_reserve_is_too_small() {
    let (small, disk) = reserving(false);
    let leftovers = [SPARE, OWN_SNAPSHOT_TMP, INCOMING];
    leftovers.iter().for_each(|path| small.put_file(path, 10));
    disk.create(INCOMING).await.unwrap();
    for (reserved, kept) in [(SLACK + 1, [true; 3]), (SLACK, [true; 3]), (SLACK - 1, [false, false, true])] {
        small.set_space(Data, 0, reserved);
        disk.create_folder("damaged-1").await.unwrap();
        assert_eq!(leftovers.map(|path| small.has(path)), kept);
    }
}

#[tokio::test]
async fn only_an_exceeded_quota_gives_up_the_reserve() {
    let (small, disk) = reserving(false);
    small.set_space(Data, MIB, MIB);
    for (kind, left) in [(ErrorKind::PermissionDenied, MIB), (ErrorKind::QuotaExceeded, 0)] {
        *small.refusal.lock() = Some(kind);
        assert_eq!(disk.create("snap/a").await.err().map(|error| error.kind()), Some(kind));
        assert_eq!(small.reserved(Data), left);
    }
}

#[tokio::test]
async fn a_damaged_segment_stays_on_the_wals_disk_if_it_cannot_be_moved() {
    let (from, to, in_place) = ("wal/1.wal", "damaged-7/1.wal", "wal/1.wal.damaged-7.damaged");
    for (has_wal_volume, free, has_folder, ends_at) in [
        (false, 0, true, to),
        (true, 2 * SLACK + 900, true, to),
        (true, 2 * SLACK + 899, true, in_place),
        (true, MIB, false, in_place),
    ] {
        let (small, disk) = reserving(has_wal_volume);
        small.put_file(from, 900);
        if has_folder {
            disk.create_folder("damaged-7").await.unwrap();
        }
        small.set_space(Data, free, 0);
        disk.rename(from, to).await.unwrap();
        assert_eq!([from, to, in_place].map(|path| small.has(path)), [from, to, in_place].map(|path| path == ends_at));
    }
}

#[tokio::test]
async fn damaged_files_are_listed_before_their_folder() {
    let (small, disk) = reserving(true);
    for path in ["damaged-7/1.snap", "diverged-8/1.snap", "wal/1.wal.damaged-7.damaged", "wal/1.wal"] {
        small.put_file(path, 900);
    }
    let expected = [("damaged-7/1.snap", 900), ("damaged-7", 0), ("wal/1.wal.damaged-7.damaged", 0)];
    assert_eq!(disk.damaged_files().await.unwrap(), expected.map(|(path, bytes)| (path.to_owned(), bytes)));
}
