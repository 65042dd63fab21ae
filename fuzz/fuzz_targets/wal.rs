//! Fuzzes WAL recovery: any segments are either reported as damaged or give a log that Raft can continue.

#![no_main]

use quorate_log::LogIndex;
use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;
use quorate_fuzz::input::Input;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogEnd, LogId, SegmentStart, WalRecord};
use quorate_log::storage::raft_log::Log;
use quorate_log::storage::wal;
use quorate_log::storage::wal::{Position, SECTOR_BYTES, Write};

const FOLDER_ID: u64 = 1;

/// Writes WAL records with valid checksums. By default they form a valid log, so that the fuzzer reaches deep code.
#[derive(Default)]
struct Writer {
    next: LogId,
    previous_length: u64,
}

impl Writer {
    fn record(&mut self, input: &mut Input) -> Option<Record> {
        Some(match input.below(10) {
            0..4 => {
                let entry = input.entry(self.next);
                self.next.index = self.next.index.wrapping_add(1);
                Record::Entry(entry.encode_to_vec().into())
            }
            4 => {
                self.next = input.log_id();
                Record::Truncate(self.next.index)
            }
            5 => Record::Purge(input.log_id()),
            6 => Record::Entry(input.bytes(255)),
            7 => {
                self.next = input.log_id();
                return None;
            }
            _ => input.message::<WalRecord>().record?,
        })
    }

    fn segment(&mut self, segment: u64, input: &mut Input) -> Vec<u8> {
        let capacity = input.below(6) * SECTOR_BYTES;
        let start = match input.below(8) {
            7 => [input.number(), input.number(), input.number()],
            _ => [self.previous_length, capacity as u64, 0],
        };
        let start = SegmentStart { previous_length: start[0], capacity: start[1], earlier_entries_end: start[2] };
        let writes = input.list(4, |input| {
            Write::new(input.list(4, |input| self.record(input)).into_iter().flatten(), LogEnd::default())
        });
        let first = (input.byte() != 0xff).then(|| Write::new([Record::Start(start)], LogEnd::default()));
        let mut bytes = Vec::new();
        for write in first.into_iter().chain(writes) {
            bytes.extend(write.encode(Position { folder_id: FOLDER_ID, segment, offset: bytes.len() }, 0));
        }
        self.previous_length = bytes.len() as u64;
        bytes.resize(bytes.len().max(capacity), 0);
        bytes
    }
}

fn segments(input: &mut Input) -> BTreeMap<u64, Bytes> {
    let (mut writer, mut number) = (Writer::default(), input.number());
    let segments = input.list(4, |input| {
        number = number.wrapping_add(1 + u64::from(input.byte() == 0xff));
        let mut bytes = writer.segment(number, input);
        match input.below(8) {
            6 => input.damage(&mut bytes),
            7 => bytes = input.bytes(2000).into(),
            _ => {}
        }
        (number, bytes.into())
    });
    segments.into_iter().collect()
}

fn assert_usable(mut log: Log, snapshot: Option<LogId>) {
    let mut last = log.purged();
    let mut meets_snapshot = last == snapshot || snapshot.is_none();
    for stored in log.entries_in(LogIndex(0)..LogIndex::MAX, u64::MAX) {
        let entry = stored.entry().unwrap();
        assert!(entry.is_well_formed());
        assert_eq!(entry.index, last.map_or(0, |last| last.index + 1));
        assert!(last.is_none_or(|last| last.term <= entry.term));
        last = Some(entry.id());
        meets_snapshot |= last == snapshot;
    }
    assert!(meets_snapshot);
    assert_eq!(log.last(), last);
    log.append(&Entry { index: last.map_or(0, |last| last.index + 1), ..Entry::default() });
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let snapshot = input.maybe(Input::log_id).filter(LogId::is_plausible);
    let segments = segments(input);
    let salvage = wal::scan(FOLDER_ID, &segments, (0, 0));
    assert!(salvage.end.and_then(|end| end.last).is_none_or(|last| last.is_plausible()));
    match wal::recover(FOLDER_ID, &segments) {
        Err(damage) => assert!(damage.file.starts_with(wal::FOLDER)),
        Ok(mut recovered) => {
            assert!(recovered.segments.keys().eq(segments.keys()));
            // After recovery the member rewrites this range and creates the next segment, so both must be possible.
            if let Some(tail) = recovered.tail {
                assert!(wal::records_of(&segments[&tail.segment].slice(tail.last_write)).is_some());
                assert!(tail.segment < u64::MAX);
            }
            if recovered.log.align_with(snapshot).is_ok() {
                assert_usable(recovered.log, snapshot);
            }
        }
    }
});
