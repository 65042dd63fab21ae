//! Benchmarks of the store, the WAL and watches, without a disk or a network.

mod store;
mod wal;
mod watch;

criterion::criterion_group!(
    benches,
    wal::append,
    wal::replay,
    store::apply,
    store::range,
    store::snapshot,
    watch::publish
);
criterion::criterion_main!(benches);
