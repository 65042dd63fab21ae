use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput};
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};
use quorate_state::Store;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::proto::etcd::compare::{CompareTarget, TargetUnion};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{Compare, PutRequest, RangeRequest, RequestOp, TxnRequest};
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;

pub const PREFIX: &str = "/registry/pods/";
const KEYS: u64 = 100_000;
const COMMANDS: u64 = 1000;

/// The key for `number`. Consecutive numbers give keys that sort far apart.
pub fn key(number: u64) -> Bytes {
    format!("{PREFIX}{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15)).into()
}

fn put_request(number: u64) -> PutRequest {
    PutRequest { key: key(number), value: Bytes::from_static(&[7; 256]), ..PutRequest::default() }
}

fn command(action: Action) -> Command {
    Command { action: Some(action), quota_bytes: u64::MAX, proposer: 1, ..Command::default() }
}

pub fn put(number: u64) -> Command {
    command(Action::Put(put_request(number)))
}

/// A transaction that updates a key written by [`filled`] if its revision is unchanged, as Kubernetes does.
fn guarded_put(number: u64) -> Command {
    let (target, target_union) = (CompareTarget::Mod.into(), Some(TargetUnion::ModRevision(number as i64 + 2)));
    let compare = vec![Compare { key: key(number), target, target_union, ..Compare::default() }];
    let success = vec![RequestOp { request: Some(Request::RequestPut(put_request(number))) }];
    command(Action::Txn(TxnRequest { compare, success, failure: Vec::new() }))
}

pub fn apply_all(store: &mut Store, commands: &[Command]) {
    commands.iter().for_each(|command| drop(std::hint::black_box(store.apply(command, true).unwrap())));
}

fn filled() -> Store {
    let mut store = Store::default();
    apply_all(&mut store, &Vec::from_iter((0..KEYS).map(put)));
    store
}

fn write_out(store: &Store) -> SnapshotFile {
    let (mut image, mut out) = (store.freeze(), SnapshotWriter::default());
    while image.write_more(&mut out).unwrap() {}
    out.finish(SnapshotMeta::default());
    SnapshotFile::open("snapshot", out.take()).unwrap()
}

pub fn apply(criterion: &mut Criterion) {
    let file = write_out(&filled());
    let mut group = criterion.benchmark_group("apply");
    group.throughput(Throughput::Elements(COMMANDS)).sample_size(20);
    for (name, commands) in [
        ("put a new key", Vec::from_iter((KEYS..KEYS + COMMANDS).map(put))),
        ("put again", Vec::from_iter((0..COMMANDS).map(put))),
        ("compare and put", Vec::from_iter((0..COMMANDS).map(guarded_put))),
    ] {
        group.bench_function(name, |bencher| {
            let run = |store: &mut Store| {
                apply_all(store, &commands);
                assert_eq!(store.view().revision().0 as u64, 1 + KEYS + COMMANDS);
            };
            bencher.iter_batched_ref(|| Store::load(&file).unwrap(), run, BatchSize::PerIteration);
        });
    }
}

pub fn range(criterion: &mut Criterion) {
    let recent = filled();
    let archived = Store::load(&write_out(&recent)).unwrap();
    let all =
        RangeRequest { key: PREFIX.into(), range_end: prefix_end(PREFIX.as_bytes()).into(), ..Default::default() };
    let page = RangeRequest { limit: 500, ..all.clone() };
    let mut group = criterion.benchmark_group("range");
    for (name, request, count) in [
        ("one key", RangeRequest { key: key(KEYS / 2), ..Default::default() }, 1),
        ("count", RangeRequest { count_only: true, ..all }, KEYS),
        ("page of 500", page.clone(), KEYS),
        ("page of 500, 100 revisions ago", RangeRequest { revision: KEYS as i64 - 99, ..page }, KEYS - 100),
    ] {
        for (source, store) in [("recent", &recent), ("snapshot", &archived)] {
            group.bench_function(format!("{name}/{source}"), |bencher| {
                bencher.iter(|| assert_eq!(store.view().range(&request).unwrap().count as u64, count));
            });
        }
    }
}

pub fn snapshot(criterion: &mut Criterion) {
    let store = filled();
    let file = write_out(&store);
    let mut group = criterion.benchmark_group("snapshot");
    group.throughput(Throughput::Elements(KEYS)).sample_size(10);
    group.bench_function("write", |bencher| bencher.iter(|| write_out(&store)));
    group.bench_function("load", |bencher| bencher.iter_with_large_drop(|| Store::load(&file).unwrap()));
}
