//! A load generator for any server of the etcd API.

mod connection;
pub mod consul;
mod tally;
mod watchers;
pub mod zookeeper;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use quorate_state::Revision;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::methods::{DELETE_RANGE, LEASE_GRANT, PUT, RANGE, TXN};
use quorate_state::proto::etcd::compare::{CompareTarget, TargetUnion};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::{
    Compare, DeleteRangeRequest, LeaseGrantRequest, PutRequest, RangeRequest, RequestOp, TxnRequest,
};
use tokio::task::JoinSet;
use tonic::Status;

pub use self::connection::BenchConnection;
pub use self::tally::BenchResults;
use self::tally::Tally;

pub const LIST_KEYS: u64 = 500;
const KEY_DIGITS: usize = 10;
const PACE: Duration = Duration::from_millis(5);
const PREPARING_IN_FLIGHT: u64 = 256;
/// The size of the random buffer that values are cut from at random offsets, so that they vary and none compresses.
const NOISE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    /// Puts on random keys
    Put,
    /// Linearizable reads of one key
    Get,
    /// Updates as Kubernetes makes them: compare the revision, and put
    Txn,
    /// Linearizable reads of 500 keys
    List,
    /// The same with a limit, so that the server also counts the keys that follow
    Page,
    /// One put at a time, seen by all watchers; an operation is one event
    Watch,
    /// One put on each key, however long that takes
    Fill,
    /// A put every 5 ms, answered or not, to find the longest gap
    Steady,
}

/// The connections and parameters of a benchmark.
pub struct Load {
    pub connections: Vec<BenchConnection>,
    pub prefix: Vec<u8>,
    pub keys: u64,
    pub value_bytes: usize,
    pub in_flight: u64,
    pub watchers: u64,
    pub warm_up: Duration,
    pub length: Duration,
}

/// What all the clients of a run share.
struct Run {
    load: Arc<Load>,
    tally: Tally,
    noise: Bytes,
    next_key: AtomicU64,
}

impl Load {
    pub async fn run(self: &Arc<Self>, workload: Workload) -> Result<BenchResults, Status> {
        match workload {
            Workload::Watch => watchers::run(self).await,
            Workload::Fill => self.clients(workload, self.in_flight, self.start(None)).await,
            _ => self.clients(workload, self.in_flight, self.start(Some(self.length))).await,
        }
    }

    /// Writes the keys that reads need.
    pub async fn fill(self: &Arc<Self>) -> Result<(), Status> {
        self.clients(Workload::Fill, PREPARING_IN_FLIGHT, self.start(None)).await?.first_failure.map_or(Ok(()), Err)
    }

    /// Grants `count` leases, which are left to expire after `ttl`.
    pub async fn grant_leases(&self, count: u64, ttl: Duration) -> Result<(), Status> {
        let mut clients = JoinSet::new();
        for (client, mut connection) in (0..PREPARING_IN_FLIGHT).zip(self.connections.iter().cycle().cloned()) {
            clients.spawn(async move {
                for _ in (client..count).step_by(PREPARING_IN_FLIGHT as usize) {
                    connection.call(LEASE_GRANT, &LeaseGrantRequest { ttl: ttl.as_secs() as i64, id: 0 }).await?;
                }
                Ok(())
            });
        }
        clients.join_all().await.into_iter().collect()
    }

    pub async fn count_keys(&self) -> Result<i64, Status> {
        let request = RangeRequest {
            key: self.prefix.clone().into(),
            range_end: self.end(),
            count_only: true,
            ..Default::default()
        };
        Ok(self.connections[0].clone().call(RANGE, &request).await?.count)
    }

    pub async fn delete_keys(&self) -> Result<(), Status> {
        let request = DeleteRangeRequest { key: self.prefix.clone().into(), range_end: self.end(), prev_kv: false };
        self.connections[0].clone().call(DELETE_RANGE, &request).await.map(drop)
    }

    fn start(self: &Arc<Self>, length: Option<Duration>) -> Arc<Run> {
        let noise = std::iter::repeat_with(rand::random::<u8>).take(NOISE_BYTES + self.value_bytes).collect();
        let tally = Tally::start(length.map_or(Duration::ZERO, |_| self.warm_up), length);
        Arc::new(Run { load: self.clone(), tally, noise, next_key: AtomicU64::new(0) })
    }

    async fn clients(&self, workload: Workload, count: u64, run: Arc<Run>) -> Result<BenchResults, Status> {
        let mut clients = JoinSet::new();
        for (client, connection) in (0..count).zip(self.connections.iter().cycle().cloned()) {
            let run = run.clone();
            clients.spawn(async move {
                match workload {
                    Workload::Put | Workload::Watch => run.put_at_random(connection).await,
                    Workload::Get => run.read(connection, 1, false).await,
                    Workload::List => run.read(connection, LIST_KEYS, false).await,
                    Workload::Page => run.read(connection, LIST_KEYS, true).await,
                    Workload::Txn => run.update(connection, client).await,
                    Workload::Fill => run.put_in_order(connection).await,
                    Workload::Steady => run.put_steadily(connection).await,
                }
            });
        }
        clients.join_all().await.into_iter().collect::<Result<(), _>>().map(|()| run.tally.figures())
    }

    fn key(&self, number: u64) -> Bytes {
        let digits = (0..KEY_DIGITS as u32).rev().map(|place| b'0' + (number / 10u64.pow(place) % 10) as u8);
        self.prefix.iter().copied().chain(digits).collect()
    }

    fn end(&self) -> Bytes {
        prefix_end(&self.prefix).into()
    }
}

impl Run {
    fn put(&self, number: u64) -> PutRequest {
        let start = rand::random_range(0..NOISE_BYTES);
        PutRequest {
            key: self.load.key(number),
            value: self.noise.slice(start..start + self.load.value_bytes),
            ..Default::default()
        }
    }

    async fn put_at_random(&self, mut connection: BenchConnection) -> Result<(), Status> {
        while let Some(began) = self.tally.begin() {
            self.tally.end(began, connection.put(self.put(rand::random_range(0..self.load.keys))).await);
        }
        Ok(())
    }

    async fn put_in_order(&self, mut connection: BenchConnection) -> Result<(), Status> {
        while let number = self.next_key.fetch_add(1, Ordering::Relaxed)
            && number < self.load.keys
            && let Some(began) = self.tally.begin()
        {
            self.tally.end(began, Ok(connection.call(PUT, &self.put(number)).await?));
        }
        Ok(())
    }

    async fn put_steadily(self: Arc<Self>, connection: BenchConnection) -> Result<(), Status> {
        let mut unanswered = JoinSet::new();
        while let Some(began) = self.tally.begin() {
            let (run, mut connection, put) =
                (self.clone(), connection.clone(), self.put(rand::random_range(0..self.load.keys)));
            unanswered.spawn(async move { _ = run.tally.end(began, connection.call(PUT, &put).await) });
            while unanswered.try_join_next().is_some() {}
            tokio::time::sleep(PACE).await;
        }
        Ok(())
    }

    async fn read(&self, mut connection: BenchConnection, keys: u64, by_limit: bool) -> Result<(), Status> {
        while let Some(began) = self.tally.begin() {
            let first = rand::random_range(0..=self.load.keys - keys);
            let (range_end, limit) = match keys {
                1 => (Bytes::new(), 0),
                _ if by_limit => (self.load.end(), keys as i64),
                _ => (self.load.key(first + keys), 0),
            };
            let request = RangeRequest { key: self.load.key(first), range_end, limit, ..Default::default() };
            let Some(response) = self.tally.end(began, connection.call(RANGE, &request).await) else { continue };
            if response.kvs.len() as u64 != keys || response.kvs[0].key != request.key {
                return Err(Status::failed_precondition("a read did not return the keys that were written"));
            }
        }
        Ok(())
    }

    /// Runs compare-and-put transactions on this client's own keys. If a key's revision is unknown, its first
    /// comparison fails, and the transaction reads the key instead.
    async fn update(&self, mut connection: BenchConnection, client: u64) -> Result<(), Status> {
        let own_keys = (self.load.keys / self.load.in_flight).max(1);
        let mut revisions: Vec<Revision> = vec![Revision(0); own_keys as usize];
        for slot in (0..own_keys).cycle() {
            let Some(began) = self.tally.begin() else { break };
            let (put, known) = (self.put(client * own_keys + slot), &mut revisions[slot as usize]);
            let (target, target_union) = (CompareTarget::Mod.into(), Some(TargetUnion::ModRevision(known.0)));
            let read = RangeRequest { key: put.key.clone(), ..Default::default() };
            let txn = TxnRequest {
                compare: vec![Compare { key: put.key.clone(), target, target_union, ..Default::default() }],
                success: vec![RequestOp { request: Some(Request::RequestPut(put)) }],
                failure: vec![RequestOp { request: Some(Request::RequestRange(read)) }],
            };
            let Some(response) = self.tally.end(began, connection.call(TXN, &txn).await) else { continue };
            *known = match response.responses.first().and_then(|only| only.response.as_ref()) {
                Some(Response::ResponseRange(range)) => {
                    range.kvs.first().map_or(Revision(0), |kv| Revision(kv.mod_revision))
                }
                _ => Revision(response.header.unwrap_or_default().revision),
            };
        }
        Ok(())
    }
}
