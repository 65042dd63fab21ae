//! Tests of snapshots that are damaged, or that have valid checksums but inconsistent contents.

use bytes::Bytes;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::damage::{Damage, Problem};
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};

use super::{Fingerprint, everything_at};
use crate::Store;
use crate::error::StoreError;
use crate::proto::etcd::{LeaseGrantRequest, PutRequest};
use crate::proto::mvcc::KeyValue;
use crate::proto::store::command::Action;
use crate::proto::store::{Change, ChangeRow, ClockStep, Command, IndexBlock, KeyRow, LeaseRow, Summary};
use crate::testing::{SNAPSHOT_NAME, command, compact, delete, put, reloaded, write_out};

/// A store whose snapshot has blocks of every kind, and more than one of most.
fn varied_store() -> Store {
    let mut store = Store::default();
    let grants = (1..=4).map(|id| command(Action::LeaseGrant(LeaseGrantRequest { id, ttl: 5 })));
    let puts = ["a", "b", "c", "d", "a", "e", "b"].map(|key| put(key, key.repeat(9)));
    let leased = command(Action::Put(PutRequest { key: "f".into(), lease: 2, ..PutRequest::default() }));
    for command in grants.chain(puts).chain([delete("c", ""), leased, compact(7)]) {
        store.apply(&command, false).unwrap();
    }
    store
}

/// Where each part of the file begins: the preamble, every block, and the trailer.
fn part_offsets(file: &SnapshotFile) -> Vec<u64> {
    let blocks = std::iter::successors(Some(12), |&offset| file.scrub(offset, 1).unwrap());
    [0].into_iter().chain(blocks).chain([file.bytes().len() - 8]).map(|offset| offset as u64).collect()
}

fn read_all(bytes: &Bytes) -> Result<Fingerprint, StoreError> {
    Fingerprint::of(&Store::load(&SnapshotFile::open(SNAPSHOT_NAME, bytes.clone())?)?)
}

/// A flipped bit in the trailer must be blamed on the trailer, and not on the intact bytes that it then points to.
#[test]
fn every_flipped_bit_is_reported_where_it_lies() {
    let file = write_out(&mut varied_store().freeze());
    assert_eq!(read_all(file.bytes()), Fingerprint::of(&varied_store()));
    let parts = part_offsets(&file);
    for (at, bit) in (0..file.bytes().len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
        let mut bytes = file.bytes().to_vec();
        bytes[at] ^= 1 << bit;
        let bytes = Bytes::from(bytes);
        let Err(StoreError::Damaged(read)) = read_all(&bytes) else { panic!("bit {bit} of byte {at} went unnoticed") };
        let scrubbed = SnapshotFile::open(SNAPSHOT_NAME, bytes).and_then(|file| file.scrub(0, usize::MAX));
        assert_eq!(scrubbed, Err(read.clone()));
        assert_eq!(read.file, SNAPSHOT_NAME);
        assert_eq!(Some(&read.offset), parts.iter().rfind(|&&start| start <= at as u64), "bit {bit} of byte {at}");
    }
}

#[test]
fn a_file_of_any_other_length_does_not_open() {
    let file = write_out(&mut varied_store().freeze());
    let padded = Bytes::from([&file.bytes()[..], &[0; 16]].concat());
    for length in (0..=padded.len()).filter(|&length| length != file.bytes().len()) {
        let damage = SnapshotFile::open(SNAPSHOT_NAME, padded.slice(..length)).err().expect("it opened");
        assert_eq!(damage.file, SNAPSHOT_NAME);
        assert!(damage.offset <= length as u64);
    }
}

#[test]
fn damage_to_one_value_spares_the_others_and_is_not_copied_to_the_next_snapshot() {
    let mut bytes = write_out(&mut varied_store().freeze()).bytes().to_vec();
    let at = bytes.windows(9).position(|window| window == b"ddddddddd").unwrap();
    bytes[at] = b'x';
    let store = Store::load(&SnapshotFile::open(SNAPSHOT_NAME, bytes.into()).unwrap()).unwrap();
    let get = |key: &'static str| {
        let request = crate::proto::etcd::RangeRequest { key: key.into(), ..Default::default() };
        store.view().range(&request).map(|response| response.kvs[0].value.clone())
    };
    assert_eq!(get("e").unwrap(), "eeeeeeeee");
    let Err(StoreError::Damaged(damage)) = get("d") else { panic!("a damaged value was served") };

    let (mut image, mut out) = (store.freeze(), SnapshotWriter::default());
    let ending = std::iter::repeat_with(|| image.write_more(&mut out)).find(|more| *more != Ok(true));
    assert_eq!(ending, Some(Err(damage)));
}

#[test]
fn compaction_leaves_nothing_of_deleted_keys() {
    let mut store = Store::default();
    for number in 0..600 {
        store.apply(&put(format!("key-{number}"), "value"), false).unwrap();
    }
    for command in [delete("key-", "key."), put("last", ""), compact(603), put("a", ""), put("b", ""), put("c", "")] {
        store.apply(&command, false).unwrap();
    }
    assert!((0..600).all(|number| !store.view().is_indexed(format!("key-{number}").as_bytes())));
    assert!(!write_out(&mut store.freeze()).bytes().windows(4).any(|window| window == b"key-"));
    assert_eq!(Fingerprint::of(&reloaded(&store)), Fingerprint::of(&store));
}

/// The parts of a snapshot that holds one key, put at revision 2 under lease 7.
struct Parts {
    change: Change,
    row: ChangeRow,
    key: KeyRow,
    lease: LeaseRow,
    summary: Summary,
}

fn read_forged(forge: impl FnOnce(&mut Parts)) -> Result<Vec<KeyValue>, StoreError> {
    let (key, create_revision, mod_revision, version, lease) = (Bytes::from("k"), 2, 2, 1, 7);
    let kv = KeyValue { key: key.clone(), create_revision, mod_revision, version, lease, value: "v".into() };
    let mut parts = Parts {
        change: Change { kv: Some(kv), obsolete_bytes: 0 },
        row: ChangeRow { number: 1, revision: 2, previous: 0, offset: 12 },
        key: KeyRow { key, number: 1, create_revision, mod_revision, version, lease, value_bytes: 1 },
        lease: LeaseRow { id: 7, ttl_seconds: 5, deadline_ms: 0, renewal: 1 },
        summary: Summary { revision: 2, compacted: -1, last_change: 1, renewals: 1, ..Summary::default() },
    };
    forge(&mut parts);
    let Parts { change, row, key, lease, summary } = parts;
    let mut out = SnapshotWriter::default();
    out.data_block(&change);
    out.index_block(&IndexBlock {
        changes: vec![row],
        keys: vec![key],
        leases: vec![lease],
        summary: Some(summary),
        ..IndexBlock::default()
    });
    out.finish(SnapshotMeta::default());
    let store = Store::load(&SnapshotFile::open(SNAPSHOT_NAME, out.take())?)?;
    Ok(store.view().range(&everything_at(0))?.kvs)
}

fn assert_inconsistent(forgeries: &[fn(&mut Parts)]) {
    assert_eq!(read_forged(|_| {}).unwrap().len(), 1);
    for (at, forge) in forgeries.iter().enumerate() {
        let read = read_forged(forge);
        let refused = matches!(read, Err(StoreError::Damaged(Damage { problem: Problem::Inconsistent, .. })));
        assert!(refused, "forgery {at} gave {read:?}");
    }
}

#[test]
fn an_index_that_describes_no_store_is_refused() {
    assert_inconsistent(&[
        |parts| parts.summary.revision = i64::MAX,
        |parts| parts.summary.compacted = 3,
        |parts| parts.summary.last_change = u64::MAX,
        |parts| parts.summary.lease_clock_ms = u64::MAX,
        |parts| parts.row.previous = 1,
        |parts| parts.row.revision = 3,
        |parts| parts.key.number = 2,
        |parts| parts.key.version = i64::MAX,
        |parts| parts.lease.ttl_seconds = i64::MAX,
    ]);
}

/// A watch that is catching up goes on from the revision of the change that it read. So a data block that claimed an
/// earlier revision than its row would send the watch round the same changes for ever.
#[test]
fn a_change_that_contradicts_its_row_is_refused() {
    assert_inconsistent(&[|parts| parts.change.kv.as_mut().unwrap().mod_revision = 1, |parts| parts.change.kv = None]);
}

/// A repair combines the intact blocks of several members' snapshots, which works only if those are equal.
#[test]
fn a_restart_before_the_first_use_of_znodes_leaves_later_snapshots_equal() {
    let mut running = Store::default();
    running.apply(&command(Action::ClockStep(ClockStep { elapsed_ms: 100, ..ClockStep::default() })), false).unwrap();
    let [restarted, running] = [reloaded(&running), running].map(|mut store| {
        store.apply(&Command::skip(1), false).unwrap();
        write_out(&mut store.freeze()).bytes().clone()
    });
    assert_eq!(restarted, running);
}
