//! Tests of the bbolt reader, on files that a small writer here lays out. The interop suite reads those of real etcd.

use proptest::prelude::*;

use super::pages::{BRANCH, ELEMENT_BYTES, HEADER_BYTES, IS_BUCKET, LEAF, MAGIC, VERSION, meta_checksum};
use super::*;
use crate::error::{ApiError, StoreError};
use crate::proto::etcd::RangeRequest;
use crate::testing::{cases, compact, put, reloaded};
use crate::{LeaseId, Revision};

const PAGE_BYTES: usize = 512;
const RECORDS_PER_LEAF: usize = 2;
const BUCKETS: [&str; 6] = ["auth", "authRoles", "authUsers", "key", "lease", "meta"];

type Record = (Vec<u8>, Vec<u8>);

/// The buckets of an etcd database, which can be written out as a bbolt file.
#[derive(Default)]
pub struct Database(BTreeMap<&'static str, BTreeMap<Vec<u8>, Vec<u8>>>);

fn change_id(revision: Revision) -> Vec<u8> {
    [&revision.0.to_be_bytes()[..], b"_", &[0; 8]].concat()
}

fn header(number: usize, kind: u16, count: usize) -> Vec<u8> {
    [&(number as u64).to_le_bytes()[..], &kind.to_le_bytes(), &(count as u16).to_le_bytes(), &[0; 4]].concat()
}

fn leaf(records: &[Record], flags: u32) -> Vec<u8> {
    let (mut page, mut data) = (header(0, LEAF, records.len()), Vec::<u8>::new());
    for (position, (key, value)) in records.iter().enumerate() {
        let distance = (records.len() - position) * ELEMENT_BYTES + data.len();
        page.extend([flags, distance as u32, key.len() as u32, value.len() as u32].map(u32::to_le_bytes).concat());
        data.extend(key.iter().chain(value));
    }
    [page, data].concat()
}

/// Appends a page to the file, and returns the page's number.
fn append(file: &mut Vec<u8>, mut page: Vec<u8>) -> u64 {
    let (number, count) = ((file.len() / PAGE_BYTES) as u64, page.len().div_ceil(PAGE_BYTES));
    page[..8].copy_from_slice(&number.to_le_bytes());
    page[12..HEADER_BYTES].copy_from_slice(&(count as u32 - 1).to_le_bytes());
    page.resize(count * PAGE_BYTES, 0);
    file.extend(page);
    number
}

fn write_meta(file: &mut [u8], number: usize, root: u64, transaction: u64) {
    let mut meta = [MAGIC, VERSION, PAGE_BYTES as u32, 0].map(u32::to_le_bytes).concat();
    meta.extend([root, 0, u64::MAX, (file.len() / PAGE_BYTES) as u64, transaction].map(u64::to_le_bytes).concat());
    meta.extend(meta_checksum(&meta).to_le_bytes());
    file[number * PAGE_BYTES + HEADER_BYTES..][..meta.len()].copy_from_slice(&meta);
}

impl Database {
    fn with(mut self, bucket: &'static str, key: impl Into<Vec<u8>>, value: Vec<u8>) -> Self {
        self.0.entry(bucket).or_default().insert(key.into(), value);
        self
    }

    fn put(self, key: &'static str, [create_revision, mod_revision, version]: [i64; 3], lease: i64) -> Self {
        // Every third value overflows its page.
        let value = vec![mod_revision as u8; if mod_revision % 3 == 0 { PAGE_BYTES } else { 3 }].into();
        let kv = KeyValue { key: key.into(), create_revision, mod_revision, version, value, lease };
        self.with("key", change_id(Revision(mod_revision)), kv.encode_to_vec())
    }

    fn delete(self, key: &'static str, revision: Revision) -> Self {
        let kv = KeyValue { key: key.into(), ..KeyValue::default() };
        self.with("key", [change_id(revision), vec![TOMBSTONE]].concat(), kv.encode_to_vec())
    }

    fn lease(self, id: i64, ttl_seconds: i64, remaining_seconds: i64) -> Self {
        self.with("lease", id.to_be_bytes(), StoredLease { id, ttl_seconds, remaining_seconds }.encode_to_vec())
    }

    /// A database in which a compaction at 7 is under way, and has not yet removed the version from revision 4.
    pub fn sample() -> Self {
        let keys = Self::default().put("a", [2, 4, 3], 0).put("b", [5, 5, 1], 0).put("a", [2, 6, 4], 0);
        let keys =
            keys.put("c", [7, 7, 1], 99).delete("b", Revision(8)).put("c", [7, 9, 2], -1).put("d", [10, 10, 1], 5);
        let compacted = keys.with("meta", "finishedCompactRev", change_id(Revision(4)));
        compacted.with("meta", "scheduledCompactRev", change_id(Revision(7))).lease(5, 60, 0).lease(-1, 600, 40)
    }

    /// The database as a bbolt file. The root page comes last, after the branch of the last large bucket.
    pub fn bytes(&self) -> Vec<u8> {
        let (mut file, mut buckets) = (vec![0; 2 * PAGE_BYTES], Vec::new());
        for name in BUCKETS {
            let records: Vec<Record> = self.0.get(name).cloned().unwrap_or_default().into_iter().collect();
            let value = if records.len() <= RECORDS_PER_LEAF {
                [vec![0; 16], leaf(&records, 0)].concat()
            } else {
                let mut branch = header(0, BRANCH, records.len().div_ceil(RECORDS_PER_LEAF));
                for records in records.chunks(RECORDS_PER_LEAF) {
                    branch.extend([0, append(&mut file, leaf(records, 0))].map(u64::to_le_bytes).concat());
                }
                [append(&mut file, branch), 0].map(u64::to_le_bytes).concat()
            };
            buckets.push((name.into(), value));
        }
        let root = append(&mut file, leaf(&buckets, IS_BUCKET));
        write_meta(&mut file, 0, root, 8);
        write_meta(&mut file, 1, root, 7);
        file
    }
}

fn import(file: Vec<u8>) -> Result<Store, Unreadable> {
    read(file.into(), drop)
}

/// The keys at `revision`, each with its create revision, mod revision, version and lease.
fn keys_at(store: &Store, revision: Revision) -> Result<Vec<(u8, [i64; 4])>, StoreError> {
    let all = store.view().range(&RangeRequest {
        range_end: vec![0].into(),
        revision: revision.0,
        ..RangeRequest::default()
    })?;
    assert_eq!(all.count, all.kvs.len() as i64);
    Ok(all.kvs.iter().map(|kv| (kv.key[0], [kv.create_revision, kv.mod_revision, kv.version, kv.lease])).collect())
}

#[test]
fn history_leases_and_a_scheduled_compaction_are_kept() {
    let imported = import(Database::sample().bytes()).unwrap();
    for store in [reloaded(&imported), imported] {
        let a = (b'a', [2, 6, 4, 0]);
        assert!(matches!(keys_at(&store, Revision(6)), Err(StoreError::Refused(ApiError::Compacted))));
        assert_eq!(keys_at(&store, Revision(7)).unwrap(), [a, (b'b', [5, 5, 1, 0]), (b'c', [7, 7, 1, 99])]);
        assert_eq!(keys_at(&store, Revision(0)).unwrap(), [a, (b'c', [7, 9, 2, -1]), (b'd', [10, 10, 1, 5])]);
        let lease =
            |id| store.leases().get(id).map(|lease| (store.leases().remaining_seconds(lease), lease.keys.len()));
        assert_eq!([lease(LeaseId(5)), lease(LeaseId(-1)), lease(LeaseId(99))], [Some((59, 1)), Some((39, 1)), None]);
    }
}

#[test]
fn the_size_is_that_of_a_store_that_made_the_same_changes() {
    let database = Database::default().put("a", [2, 2, 1], 0).put("a", [2, 3, 2], 0).put("b", [4, 4, 1], 0);
    let (mut imported, mut native) = (import(database.delete("b", Revision(5)).bytes()).unwrap(), Store::default());
    let delete = crate::testing::delete("b", "");
    for command in [put("a", vec![2; 3]), put("a", vec![3; PAGE_BYTES]), put("b", vec![4; 3]), delete] {
        native.apply(&command, false).unwrap();
    }
    for revision in 1..=5 {
        let after_compaction = |store: &mut Store| {
            store.apply(&compact(revision), false).unwrap();
            (store.size_bytes(), store.view().hash(Revision(0)).unwrap())
        };
        assert_eq!(after_compaction(&mut imported), after_compaction(&mut native));
    }
}

#[test]
fn the_revision_does_not_go_back_when_the_last_changes_are_compacted_away() {
    for point in ["scheduledCompactRev", "finishedCompactRev"] {
        let store =
            import(Database::default().put("a", [2, 2, 1], 0).with("meta", point, change_id(Revision(9))).bytes());
        let store = reloaded(&store.unwrap());
        assert_eq!((store.view().revision().0, store.view().compacted().0), (9, 9));
        assert_eq!(keys_at(&store, Revision(9)).unwrap(), [(b'a', [2, 2, 1, 0])]);
    }
}

#[test]
fn a_key_whose_lease_is_gone_stays_without_one() {
    let store = import(Database::default().put("a", [2, 2, 1], 7).put("a", [2, 3, 2], 7).bytes()).unwrap();
    assert_eq!(keys_at(&store, Revision(2)).unwrap(), [(b'a', [2, 2, 1, 7])]);
    assert_eq!(keys_at(&store, Revision(3)).unwrap(), [(b'a', [2, 3, 2, 0])]);
}

#[test]
fn the_newest_sound_meta_page_counts() {
    for (newer, older) in [(0, 1), (1, 0)] {
        let mut file = Database::sample().bytes();
        let empty_root = append(&mut file, leaf(&[], IS_BUCKET));
        write_meta(&mut file, newer, empty_root, 9);
        assert_eq!(import(file.clone()).err(), Some(Unreadable::NoBucket("lease")));
        file[newer * PAGE_BYTES + 40] ^= 1;
        assert_eq!(import(file.clone()).unwrap().view().revision(), 10);
        file[older * PAGE_BYTES + 40] ^= 1;
        assert_eq!(import(file).err(), Some(Unreadable::NoMeta));
    }
}

#[test]
fn a_branch_that_leads_to_itself_is_refused() {
    let mut file = Database::sample().bytes();
    let number = file.chunks(PAGE_BYTES).position(|page| page[8..12] == [BRANCH as u8, 0, 4, 0]).unwrap();
    file[number * PAGE_BYTES + HEADER_BYTES + 8] = number as u8;
    let twice = Unreadable::Page { number: number as u64, problem: "it is in the tree twice" };
    assert_eq!(import(file).err(), Some(twice));
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let file = Database::sample().bytes();
    for length in 0..file.len() {
        let refusal = import(file[..length].to_vec()).err();
        assert!(matches!(refusal, Some(Unreadable::CutShort { .. } | Unreadable::NoMeta)), "{length}");
    }
}

/// bbolt's data pages have no checksums, so some damage passes. A member must still be able to start from the result.
fn assert_refused_or_usable(file: Vec<u8>) {
    if let Ok(imported) = import(file) {
        let mut store = reloaded(&imported);
        assert_eq!(store.view().hash(Revision(0)).unwrap(), imported.view().hash(Revision(0)).unwrap());
        assert_eq!(keys_at(&store, Revision(0)).unwrap(), keys_at(&imported, Revision(0)).unwrap());
        store.apply(&put("a", "next"), true).unwrap();
        store.apply(&compact(store.view().revision().0), true).unwrap();
    }
}

#[test]
fn no_damaged_byte_panics_the_importer() {
    let sound = Database::sample().bytes();
    for (offset, mask) in (0..sound.len()).flat_map(|offset| [(offset, 1), (offset, 0xff)]) {
        let mut file = sound.clone();
        file[offset] ^= mask;
        assert_refused_or_usable(file);
    }
}

proptest! {
    #![proptest_config(cases(2000))]

    /// Damages the starts of pages, since those hold the structure.
    #[test]
    fn no_scattered_damage_panics_the_importer(
        edits in prop::collection::vec((any::<usize>(), 0..160_usize, prop_oneof![0..20_u8, any::<u8>()]), 1..6),
    ) {
        let mut file = Database::sample().bytes();
        for (page, offset, byte) in edits {
            let page = page % (file.len() / PAGE_BYTES);
            file[page * PAGE_BYTES + offset] = byte;
        }
        assert_refused_or_usable(file);
    }

    #[test]
    fn no_numbers_in_sound_pages_panic_the_importer(
        [revision, created, version, lease, ttl, remaining, compacted] in
            prop::array::uniform7(prop_oneof![6 => -1..14_i64, 1 => Just(i64::MAX), 1 => any::<i64>()]),
    ) {
        let database = Database::sample().put("a", [created, revision, version], lease).lease(lease, ttl, remaining);
        assert_refused_or_usable(database.with("meta", "scheduledCompactRev", change_id(Revision(compacted))).bytes());
    }
}
