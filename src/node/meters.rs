//! The figures that a member reports about its clients' calls and its data.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::Node;
use crate::core::Revision;
use crate::core::error::ApiError;
use crate::core::proto::etcd::RangeRequest;
use crate::engine::env::Runtime;
use crate::engine::meters::{Counter, Histogram};

/// gRPC's status codes run from 0 to 16.
pub const STATUS_CODES: usize = 17;

/// The calls of one method.
#[derive(Default)]
pub struct CallMeter {
    pub started: Counter,
    /// By status code.
    pub handled: [Counter; STATUS_CODES],
    pub handling_times: Histogram,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
}

/// They live here because several members may share a process.
pub(super) type Calls = OnceLock<Box<[Arc<CallMeter>]>>;

pub struct Census {
    pub keys: i64,
    pub leases: usize,
    pub size_bytes: u64,
    pub revision: Revision,
    pub compacted: Revision,
    pub puts: u64,
    pub deletes: u64,
    pub watch_streams: usize,
    pub watches: usize,
    pub watches_behind: usize,
}

impl<R: Runtime> Node<R> {
    /// One for each of the server's `methods`, whose number never changes.
    pub fn call_meters(&self, methods: usize) -> &[Arc<CallMeter>] {
        self.0.calls.get_or_init(|| (0..methods).map(|_| Arc::default()).collect())
    }

    /// Of the local state as it is, so it needs no quorum.
    pub async fn census(&self) -> Result<Census, ApiError> {
        let everything = Bytes::from_static(&[0]);
        let count =
            RangeRequest { key: everything.clone(), range_end: everything, count_only: true, ..Default::default() };
        let census = self.engine().read(|keyspace| {
            let (store, view) = (keyspace.store(), keyspace.store().view());
            let streams: Vec<_> = keyspace.watching().watches.census().collect();
            view.range(&count).map(|counted| Census {
                keys: counted.count,
                leases: store.leases().len(),
                size_bytes: store.size_bytes(),
                revision: view.revision(),
                compacted: view.compacted(),
                puts: store.puts_applied,
                deletes: store.deletes_applied,
                watch_streams: streams.len(),
                watches: streams.iter().map(|(watches, _)| watches).sum(),
                watches_behind: streams.iter().map(|(_, behind)| behind).sum(),
            })
        });
        self.verdict(census.await?)
    }
}
