//! Helpers that this crate's tests share.

pub mod model;
pub mod requests;

use bytes::Bytes;
use proptest::test_runner::{Config, RngSeed};
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};

use crate::Store;
use crate::proto::etcd::{CompactionRequest, DeleteRangeRequest, PutRequest};
use crate::proto::store::Command;
use crate::proto::store::command::Action;
use crate::store::ImageWriter;

pub const SNAPSHOT_NAME: &str = "snap/test.snap";

/// A proptest configuration that runs the same cases every time, and leaves no files behind.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn command(action: Action) -> Command {
    Command { action: Some(action), quota_bytes: u64::MAX, proposer: 1, ..Command::default() }
}

pub fn put(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Command {
    command(Action::Put(PutRequest { key: key.into(), value: value.into(), ..PutRequest::default() }))
}

pub fn delete(key: &'static str, range_end: &'static str) -> Command {
    command(Action::DeleteRange(DeleteRangeRequest { key: key.into(), range_end: range_end.into(), prev_kv: false }))
}

pub fn compact(revision: i64) -> Command {
    command(Action::Compact(CompactionRequest { revision, physical: false }))
}

/// Writes a whole snapshot. It drains the writer after every block, since offsets must not depend on where pieces end.
pub fn write_out(image: &mut ImageWriter) -> SnapshotFile {
    let (mut writer, mut bytes) = (SnapshotWriter::default(), Vec::new());
    while image.write_more(&mut writer).unwrap() {
        bytes.extend(writer.take());
    }
    writer.finish(SnapshotMeta::default());
    bytes.extend(writer.take());
    SnapshotFile::open(SNAPSHOT_NAME, bytes.into()).unwrap()
}

pub fn reloaded(store: &Store) -> Store {
    Store::load(&write_out(&mut store.freeze())).unwrap()
}

pub fn rebase(store: &mut Store, mut image: ImageWriter) -> SnapshotFile {
    let file = write_out(&mut image);
    store.rebase(image, file.clone());
    file
}
