//! Tests the history's encodings against protobuf's, and what it does when its files change or are damaged.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use prost::Message;
use quorate_log::LogIndex;

use super::{History, StoredChange};
use crate::Revision;
use crate::log_entry::LogEntry;
use crate::proto::mvcc::KeyValue;
use crate::proto::store::Change;
use crate::testing::cases;

const CHANGES: u64 = 14;

fn number() -> impl Strategy<Value = i64> {
    prop_oneof![Just(0), 0..300i64, any::<i64>()]
}

fn bytes() -> impl Strategy<Value = Bytes> {
    prop_oneof![Just(Bytes::new()), vec(any::<u8>(), 0..200).prop_map(Bytes::from)]
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn a_change_is_kept_encoded_and_decoded_as_protobuf_would(
        (key, value) in (bytes(), bytes()),
        [create_revision, mod_revision, version, lease, obsolete] in [number(), number(), number(), number(), number()],
    ) {
        let kv = KeyValue { key, create_revision, mod_revision, version, value, lease };
        let (mut history, mut encoded) = (History::default(), Vec::new());
        history.push(kv.clone(), 0, obsolete as u64, None);
        history.get(1).unwrap().encode(&mut encoded);
        assert_eq!(encoded, Change { kv: Some(kv.clone()), obsolete_bytes: obsolete as u64 }.encode_to_vec());
        let decoded = StoredChange::decode(&encoded).unwrap();
        assert_eq!((decoded.to_key_value(), decoded.obsolete_bytes), (kv, obsolete as u64));
    }
}

/// Entries of two changes each.
fn entries() -> Vec<LogEntry> {
    (1..=CHANGES / 2).map(|index| (LogIndex(index), format!("key{index}one{index}two{index}").into())).collect()
}

fn change(entries: &[LogEntry], number: u64) -> KeyValue {
    let (entry, value) = (&entries[(number as usize - 1) / 2].1, if number % 2 == 1 { 4..8 } else { 8..12 });
    KeyValue { key: entry.slice(..4), value: entry.slice(value), mod_revision: number as i64, ..KeyValue::default() }
}

fn history_of(entries: &[LogEntry]) -> History {
    let mut history = History::default();
    for number in 1..=CHANGES {
        history.push(change(entries, number), number - 1, 0, entries.get((number as usize - 1) / 2));
    }
    history
}

fn assert_whole(history: &History) {
    (1..=CHANGES).for_each(|number| assert_eq!(history.kv(number), Ok(change(&entries(), number))));
}

#[test]
fn relocated_entries_are_released_and_no_others() {
    for range in (0..=7).flat_map(|start| (start..=7).map(move |end| start..end)) {
        let on_heap = entries();
        let mut history = history_of(&on_heap);
        history.relocate(&entries()[range.clone()]);
        assert_whole(&history);
        let released = (0..7).filter(|&at| on_heap[at].1.is_unique());
        assert_eq!(Vec::from_iter(released), Vec::from_iter(range));
    }
}

#[test]
fn records_leave_memory_once_there_are_enough() {
    let mut history = history_of(&entries());
    let first_bytes = history.spillable(1)[0].len();
    assert_eq!([first_bytes, first_bytes + 1, 1 << 20].map(|bytes| history.spillable(bytes).len()), [1, 2, 0]);
    let pieces = history.spillable(first_bytes + 1);
    for _ in 0..2 {
        history.spill(&pieces, &pieces.concat().into());
        assert!(pieces.iter().all(Bytes::is_unique));
        assert_eq!([1, first_bytes + 1].map(|bytes| history.spillable(bytes).len()), [1, 0]);
        assert_whole(&history);
    }
}

#[test]
fn every_flipped_bit_in_spilled_records_is_reported() {
    let (entries, whole) = (entries(), history_of(&entries()));
    let pieces = whole.spillable(1);
    for (at, bit) in (0..pieces[0].len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
        let (mut history, mut file) = (whole.clone(), pieces.concat());
        file[at] ^= 1 << bit;
        history.spill(&pieces, &file.into());
        let intact = (1..=CHANGES).filter_map(|number| Some((number, history.kv(number).ok()?)));
        let intact = intact.inspect(|(number, kv)| assert_eq!(*kv, change(&entries, *number))).count();
        assert!((12..14).contains(&intact), "bit {bit} of byte {at}");
        assert!((1..=4).any(|number| history.link(number).is_err()));
    }
}

#[test]
fn a_search_by_revision_finds_each_first_change() {
    let history = history_of(&entries());
    for revision in 0..=CHANGES + 2 {
        assert_eq!(history.since(Revision(revision as i64)), Ok(revision.clamp(1, CHANGES + 1)..CHANGES + 1));
    }
}
