//! The core's hot paths, with no disk or network beneath them.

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
