use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput};
use quorate_state::Store;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCreateRequest, WatchRequest};
use quorate_state::watch::{Limits, Polled, StreamId, Watches};

use crate::store::{PREFIX, apply_all, key, put};

const CHANGES: u64 = 100;

/// Polls the stream until it has nothing more to send. Returns the number of events.
fn drain(watches: &mut Watches, stream: StreamId, store: &Store) -> u64 {
    let mut events = 0;
    loop {
        match watches.poll(stream, store.view()).unwrap() {
            Polled::Response(response) => events += response.events.len() as u64,
            Polled::Busy => {}
            Polled::Idle | Polled::Broken => return events,
        }
    }
}

/// Measures how fast applied changes become watch responses, with one watch on each prefix.
pub fn publish(criterion: &mut Criterion) {
    let (before, mut after) = (Store::default(), Store::default());
    apply_all(&mut after, &Vec::from_iter((0..CHANGES).map(put)));
    let mut group = criterion.benchmark_group("watch");
    for (name, prefixes, events) in [
        ("one of 10,000 matches", Vec::from_iter((0..10_000).map(key)), CHANGES),
        ("all of 1,000 match", vec![Bytes::from(PREFIX); 1000], 1000 * CHANGES),
    ] {
        let watching = || {
            let mut watches = Watches::new(Limits { outbox_bytes: usize::MAX, ..Limits::default() }, before.view());
            let stream = watches.open();
            for prefix in &prefixes {
                let (key, range_end) = (prefix.clone(), prefix_end(prefix).into());
                let create = RequestUnion::CreateRequest(WatchCreateRequest { key, range_end, ..Default::default() });
                watches.handle_request(stream, WatchRequest { request_union: Some(create) }, before.view());
            }
            drain(&mut watches, stream, &before);
            (watches, stream)
        };
        let deliver = |(watches, stream): &mut (Watches, StreamId)| {
            watches.publish(after.view()).unwrap();
            assert_eq!(drain(watches, *stream, &after), events);
        };
        group.throughput(Throughput::Elements(events)).sample_size(20).bench_function(name, |bencher| {
            bencher.iter_batched_ref(watching, deliver, BatchSize::PerIteration);
        });
    }
}
