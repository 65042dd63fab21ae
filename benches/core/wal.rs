use std::collections::BTreeMap;

use bytes::Bytes;
use criterion::{Criterion, Throughput};
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::wal_record::Record;
use quorate_log::proto::raft::{Entry, LogEnd, SegmentStart};
use quorate_log::storage::raft_log::Log;
use quorate_log::storage::wal;
use quorate_log::storage::wal::{Position, Write};

const ENTRY_BYTES: usize = 320;

fn write_of(log: &mut Log, entries: u64) -> Write {
    let first = log.last().map_or(0, |last| last.index + 1);
    let payload = Some(Payload::Batch(Bytes::from_static(&[7; ENTRY_BYTES])));
    Write::new(
        (first..first + entries).map(|index| log.append(&Entry { term: 1, index, payload: payload.clone() })),
        LogEnd::default(),
    )
}

fn at(offset: usize) -> Position {
    Position { folder_id: 1, segment: 1, offset }
}

pub fn append(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("wal/append");
    for entries in [1, 256] {
        let mut log = Log::default();
        group.throughput(Throughput::Elements(entries)).bench_function(format!("{entries} a write"), |bencher| {
            bencher.iter(|| {
                let bytes = write_of(&mut log, entries).encode(at(0), 0);
                log.purge(log.last().unwrap());
                bytes
            });
        });
    }
}

pub fn replay(criterion: &mut Criterion) {
    let mut segment = Write::new([Record::Start(SegmentStart::default())], LogEnd::default()).encode(at(0), 0).to_vec();
    let mut log = Log::default();
    while segment.len() < 16 << 20 {
        segment.extend_from_slice(&write_of(&mut log, 64).encode(at(segment.len()), 0));
    }
    let (last, throughput) = (log.last(), Throughput::Bytes(segment.len() as u64));
    let segments = BTreeMap::from([(1, Bytes::from(segment))]);
    criterion.benchmark_group("wal/replay").throughput(throughput).bench_function("a full segment", |bencher| {
        bencher.iter(|| assert_eq!(wal::recover(1, &segments).unwrap().log.last(), last));
    });
}
