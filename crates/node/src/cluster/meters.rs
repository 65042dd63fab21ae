//! The metrics that a member keeps on its clients' calls and its data.

use std::sync::Arc;
use std::time::Duration;

use quorate_engine::meters::{Counter, Histogram};
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use quorate_state::{Revision, methods};

use crate::member::Member;

/// gRPC's status codes run from 0 to 16.
pub const STATUS_CODES: usize = 17;
/// How many API versions (3.0, 3.1 and so on) get their own counter. It is bounded, since clients can claim any.
pub const API_VERSIONS: usize = 16;

/// The metrics of one gRPC method.
#[derive(Default)]
pub struct CallMeter {
    /// Whether the method is unary and never waits for another client, as Lock does.
    pub is_non_blocking_unary: bool,
    pub started: Counter,
    /// Finished calls, indexed by status code.
    pub handled: [Counter; STATUS_CODES],
    pub handling_times: Histogram,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    /// Calls, indexed by the minor number of the client's API version. The last counter is for all other versions.
    pub by_api_version: [Counter; API_VERSIONS + 1],
}

impl CallMeter {
    pub fn count_api_version(&self, version: Option<(usize, usize)>) {
        let minor = version.filter(|&(major, _)| major == 3).map_or(API_VERSIONS, |(_, minor)| minor);
        self.by_api_version[minor.min(API_VERSIONS)].add(1);
    }
}

/// One meter for each gRPC method. They are not global, because several members may share a process.
#[derive(Clone)]
pub(crate) struct Calls(Vec<Arc<CallMeter>>);

impl Default for Calls {
    fn default() -> Self {
        let waiting = [
            methods::LOCK.path,
            methods::CAMPAIGN.path,
            methods::WAIT.path,
            methods::OVERVIEW.path,
            methods::ADD_LINK.path,
            methods::REMOVE_LINK.path,
            methods::CONSUL_CALL.path,
            methods::CONSUL_PROBES.path,
        ];
        let meter = |shape, path| {
            Arc::new(CallMeter {
                is_non_blocking_unary: shape == "unary" && !waiting.contains(&path),
                ..CallMeter::default()
            })
        };
        macro_rules! meters {
            ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
                Self(vec![$(meter(stringify!($shape), $path)),*])
            };
        }
        methods::each_method!(meters)
    }
}

/// A member's counts of data, requests and watches at one moment.
pub struct Stats {
    pub keys: i64,
    pub leases: usize,
    pub znodes: usize,
    pub sessions: usize,
    /// The number of answered etcd and ZooKeeper requests, without streams and calls that wait for other clients.
    pub requests: u64,
    pub request_time: Duration,
    pub size_bytes: u64,
    pub revision: Revision,
    pub compacted: Revision,
    pub puts: u64,
    pub deletes: u64,
    pub watch_streams: usize,
    pub watches: usize,
    pub watches_behind: usize,
}

/// The source of the metrics in `/metrics` and `quorate status`.
#[derive(Clone)]
pub struct Meters<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) calls: Calls,
}

impl<R: Runtime> Meters<R> {
    /// One meter for each gRPC method, in the order of the table in `quorate_state::methods`.
    pub fn call_meters(&self) -> &[Arc<CallMeter>] {
        &self.calls.0
    }

    /// Reads the statistics from the local state as it is, so it needs no quorum.
    pub async fn stats(&self) -> Result<Stats, ApiError> {
        let prompt =
            self.call_meters().iter().filter(|meter| meter.is_non_blocking_unary).map(|meter| &meter.handling_times);
        let (calls, call_time) = prompt.fold((0, Duration::ZERO), |(calls, time), each| {
            (calls + each.buckets().map(|(_, count)| count).sum::<u64>(), time + each.sum())
        });
        let stats = self.member.engine().read(|state| {
            let (store, view) = (state.store(), state.store().view());
            let streams: Vec<_> = state.watch_table().watches.stats().collect();
            let traffic = state.connection_table().clients.traffic();
            view.key_count().map(|keys| Stats {
                keys,
                znodes: store.znodes().tree().count(),
                sessions: store.znodes().sessions().len(),
                requests: calls + traffic.replies,
                request_time: call_time + traffic.latency_sum,
                leases: store.leases().len(),
                size_bytes: store.size_bytes(),
                revision: view.revision(),
                compacted: view.compacted(),
                puts: store.keys().puts_applied,
                deletes: store.keys().deletes_applied,
                watch_streams: streams.len(),
                watches: streams.iter().map(|(watches, _)| watches).sum(),
                watches_behind: streams.iter().map(|(_, behind)| behind).sum(),
            })
        });
        self.member.verdict(stats.await?)
    }
}
