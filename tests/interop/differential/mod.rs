//! The same random requests go to real etcd and to Quorate, and have to get the same answers.
//!
//! `QUORATE_SEED` picks another run. `generate` lists what is never sent, and `answers` what is not compared.

mod answers;
mod auth;
mod generate;
mod json;
mod server_pair;
mod watcher;

use std::collections::BTreeSet;

use bytes::Bytes;
use quorate_state::methods::*;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::*;
use tonic::Code;

use self::answers::Answer;
use self::generate::Generator;
use self::server_pair::{ServerPair, both};
use self::watcher::Watcher;
use crate::support::connection::Connection;

const REQUESTS: usize = 10_000;
const DEFAULT_SEED: u64 = 1;
const OPEN_WATCHES_MAX: usize = 12;
const EVERY_KEY: Bytes = Bytes::from_static(b"\0");

/// The kinds of request, response and error that a run must produce. One that never came up has not been tested.
const EXPECTED: &[&str] = &[
    "Range",
    "Put",
    "DeleteRange",
    "Txn",
    "Compact",
    "LeaseGrant",
    "LeaseRevoke",
    "LeaseKeepAlive",
    "LeaseTimeToLive",
    "LeaseLeases",
    "range cut short",
    "range in the past",
    "txn succeeded",
    "txn failed",
    "txn nested",
    "lease with keys",
    "lease named by the server",
    "watch from now",
    "watch from the past",
    "watch from the future",
    "watch with a chosen id",
    "watch with filters",
    "watch compacted",
    "watch cancelled",
    "watch progress",
    "watch fragments",
    "event of a put",
    "event of a delete",
    "event with prev_kv",
    "etcdserver: key is not provided",
    "etcdserver: key not found",
    "etcdserver: value is provided",
    "etcdserver: lease is provided",
    "etcdserver: too many operations in txn request",
    "etcdserver: duplicate key given in txn request",
    "etcdserver: request is too large",
    "grpc: received message larger than max",
    "etcdserver: mvcc: required revision has been compacted",
    "etcdserver: mvcc: required revision is a future revision",
    "etcdserver: requested lease not found",
    "etcdserver: lease already exists",
    "etcdserver: too large lease TTL",
    "mvcc: watcher range is empty",
    "mvcc: duplicate watch ID provided on the WatchStream",
];

fn seed() -> u64 {
    let seed = std::env::var("QUORATE_SEED").map_or(DEFAULT_SEED, |seed| seed.parse().expect("a seed is a number"));
    println!("QUORATE_SEED={seed}");
    seed
}

#[tokio::test]
async fn etcd_and_quorate_give_the_same_answers() {
    let (mut servers, mut generate) = (ServerPair::start().await, Generator::new(seed()));
    Run::begin(&mut servers, &mut generate).await.go_on_to(REQUESTS / 2).await;
    servers.restart().await;
    Run::begin(&mut servers, &mut generate).await.go_on_to(REQUESTS).await;

    println!("{:#?}", servers.seen);
    let unseen: Vec<_> = EXPECTED.iter().filter(|kind| !servers.seen.contains_key(**kind)).collect();
    assert!(unseen.is_empty(), "never seen: {unseen:?}");
}

/// The state of the test from one start of the servers to their stop.
struct Run<'a> {
    servers: &'a mut ServerPair,
    generate: &'a mut Generator,
    watchers: [Watcher; 2],
    /// The ids of the open watches, except the first watch, which sees every key and is never cancelled.
    open_watches: BTreeSet<i64>,
    latest_start: i64,
}

impl<'a> Run<'a> {
    /// Opens the first watch. It replays the history, so after a restart everything that was kept is compared.
    async fn begin(servers: &'a mut ServerPair, generate: &'a mut Generator) -> Self {
        let first = RequestUnion::CreateRequest(WatchCreateRequest {
            start_revision: generate.compacted.max(1),
            prev_kv: true,
            ..watch_every_key()
        });
        let watchers =
            both(servers.clients.each_ref(), async |client| Watcher::open(client, first.clone()).await).await;
        let mut run = Self { servers, generate, watchers, open_watches: BTreeSet::new(), latest_start: 0 };
        assert_eq!(run.watch_reply(&first).await.watch_id, 0);
        run.compare_state().await;
        run
    }

    async fn go_on_to(mut self, requests: usize) {
        while self.servers.requests < requests {
            self.step().await;
        }
        self.fragment_a_revision().await;
        self.compare_state().await;
    }

    async fn step(&mut self) {
        macro_rules! call {
            ($method:ident, $request:expr) => {{
                let request = $request;
                self.call($method, request).await;
            }};
        }
        match self.generate.below(1000) {
            0..250 => self.range().await,
            250..480 => call!(PUT, self.generate.put()),
            480..483 => call!(PUT, self.generate.oversized_put()),
            483..530 => call!(DELETE_RANGE, self.generate.delete()),
            530..800 => self.txn().await,
            800..810 => self.compact().await,
            810..845 => call!(LEASE_GRANT, self.generate.long_grant()),
            845..850 => self.grant_briefly().await,
            850..865 => call!(LEASE_REVOKE, LeaseRevokeRequest { id: self.generate.lease() }),
            865..880 => call!(LEASE_KEEP_ALIVE, LeaseKeepAliveRequest { id: self.generate.lease() }),
            880..905 => self.time_to_live().await,
            905..915 => call!(LEASE_LEASES, LeaseLeasesRequest {}),
            915..965 if self.open_watches.len() < OPEN_WATCHES_MAX => {
                let request = self.generate.watch();
                self.create_watch(request).await;
            }
            915..985 => self.cancel_some_watch().await,
            985..988 => self.send_to_watchers(None),
            _ => self.compare_events().await,
        }
    }

    async fn call<In, Out>(&mut self, method: Method<In, Out>, request: In) -> Option<Out>
    where
        In: prost::Message + Clone + std::fmt::Debug + 'static,
        Out: Answer,
    {
        let mut response = self.servers.call(method, request).await?;
        self.generate.revision = self.generate.revision.max(response.header().revision);
        Some(response)
    }

    async fn compare_state(&mut self) {
        self.call(RANGE, RangeRequest { key: EVERY_KEY, range_end: EVERY_KEY, ..Default::default() }).await.unwrap();
        for lease in self.call(LEASE_LEASES, LeaseLeasesRequest {}).await.unwrap().leases {
            self.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id: lease.id, keys: true }).await.unwrap();
        }
        self.compare_events().await;
    }

    async fn range(&mut self) {
        let request = self.generate.range();
        let in_the_past = (1..self.generate.revision).contains(&request.revision);
        let Some(response) = self.call(RANGE, request).await else { return };
        self.servers.note_if(response.more, "range cut short");
        self.servers.note_if(in_the_past && !response.kvs.is_empty(), "range in the past");
    }

    async fn txn(&mut self) {
        let request = self.generate.txn();
        let Some(response) = self.call(TXN, request).await else { return };
        self.servers.note(if response.succeeded { "txn succeeded" } else { "txn failed" });
        let nested = response.responses.iter().any(|op| matches!(op.response, Some(Response::ResponseTxn(_))));
        self.servers.note_if(nested, "txn nested");
    }

    async fn compact(&mut self) {
        // Let the watches catch up first, or timing would decide which of them the compaction overtakes.
        self.compare_events().await;
        let request = self.generate.compaction();
        if self.call(COMPACT, request).await.is_some() {
            self.generate.compacted = request.revision;
        }
    }

    async fn time_to_live(&mut self) {
        let request = LeaseTimeToLiveRequest { id: self.generate.lease(), keys: !self.generate.one_in(4) };
        let response = self.call(LEASE_TIME_TO_LIVE, request).await.unwrap();
        self.servers.note_if(!response.keys.is_empty(), "lease with keys");
    }

    /// Grants a short lease, whose id the servers choose and whose TTL they may raise. It is revoked at once, since the
    /// two servers would not expire it at the same time.
    async fn grant_briefly(&mut self) {
        let request = LeaseGrantRequest { id: 0, ttl: self.generate.pick(&[i64::MIN, -1, 0, 1, 2, 3]) };
        let grants = self.servers.ask(LEASE_GRANT, &request).await.map(Result::unwrap);
        let revoke = async |(client, id): (&Connection, i64)| {
            let status = client.call(LEASE_REVOKE, LeaseRevokeRequest { id }).await.err();
            assert!(id > 0 && status.as_ref().is_none_or(|status| status.code() == Code::NotFound), "{id}: {status:?}");
        };
        both([0, 1].map(|side| (&self.servers.clients[side], grants[side].id)), revoke).await;
        self.servers.agreed(&request, grants.map(|grant| LeaseGrantResponse { id: 0, ..grant }));
        self.servers.note("lease named by the server");
    }

    fn send_to_watchers(&mut self, request: Option<RequestUnion>) {
        self.servers.requests += 1;
        self.watchers.iter().for_each(|watcher| watcher.send(request.clone()));
    }

    async fn watch_reply(&mut self, request: &RequestUnion) -> WatchResponse {
        let mut replies = both(self.watchers.each_mut(), Watcher::reply).await;
        let [etcd, quorate] = replies.each_mut().map(Answer::header);
        match request {
            RequestUnion::CreateRequest(create) if create.start_revision > 0 && quorate.revision != etcd.revision => {
                assert_eq!(quorate.revision, (create.start_revision - 1).max(1));
                etcd.revision = quorate.revision;
            }
            // Quorate's header may be lower: the watch may not have begun to catch up, or have met a compaction.
            RequestUnion::CancelRequest(_) if quorate.revision < etcd.revision => etcd.revision = quorate.revision,
            _ => {}
        }
        self.servers.agreed(request, replies)
    }

    async fn create_watch(&mut self, create: WatchCreateRequest) {
        let request = RequestUnion::CreateRequest(create.clone());
        self.send_to_watchers(Some(request.clone()));
        let reply = self.watch_reply(&request).await;
        if reply.canceled {
            return self.servers.note(&reply.cancel_reason);
        }
        self.open_watches.insert(reply.watch_id);
        self.latest_start = self.latest_start.max(create.start_revision);
        self.servers.note_if(create.watch_id != 0, "watch with a chosen id");
        self.servers.note_if(!create.filters.is_empty(), "watch with filters");
        match create.start_revision {
            0 => self.servers.note("watch from now"),
            start if start > self.generate.revision => self.servers.note("watch from the future"),
            start if start >= self.generate.compacted => self.servers.note("watch from the past"),
            _ => {
                assert_eq!(self.watch_reply(&request).await.compact_revision, self.generate.compacted);
                self.servers.note("watch compacted");
                // Cancel the compacted watch, as clients do. Until then, etcd reports no progress.
                self.cancel_watch(reply.watch_id).await;
            }
        }
    }

    async fn cancel_some_watch(&mut self) {
        let choices: Vec<_> = self.open_watches.iter().copied().chain([self.generate.watch_id()]).collect();
        let id = self.generate.pick(&choices);
        // Compare first, since a cancelled watch loses the events that are still in flight.
        self.compare_events().await;
        self.cancel_watch(id).await;
    }

    /// Cancels a watch on both servers. An unknown id should get no reply; a stray one would show up
    /// among later replies.
    async fn cancel_watch(&mut self, watch_id: i64) {
        let request = RequestUnion::CancelRequest(WatchCancelRequest { watch_id });
        self.send_to_watchers(Some(request.clone()));
        if self.open_watches.remove(&watch_id) {
            assert!(self.watch_reply(&request).await.canceled);
            self.servers.note("watch cancelled");
        }
    }

    async fn write(&mut self, key: Bytes, value: Bytes) {
        self.call(PUT, PutRequest { key, value, ..PutRequest::default() }).await.unwrap();
    }

    /// Compares the events of all watches. It writes first, so that every watch has started and no earlier progress
    /// response can be mistaken for the awaited one.
    async fn compare_events(&mut self) {
        let goal = self.latest_start.max(self.generate.revision + 1);
        while self.generate.revision < goal {
            let key = self.generate.valid_key();
            self.write(key, Bytes::from_static(b"tick")).await;
        }
        self.servers.requests += 1;
        let progress = both(self.watchers.each_mut(), async |watcher| watcher.catch_up(goal).await).await;
        self.servers.agreed(&"progress", progress);
        self.servers.note("watch progress");

        let mut events = self.watchers.each_mut().map(|watcher| std::mem::take(&mut watcher.events));
        for id in events.iter().flat_map(|by_watch| by_watch.keys().copied()).collect::<BTreeSet<_>>() {
            let [etcd, quorate] = events.each_mut().map(|by_watch| by_watch.remove(&id).unwrap_or_default());
            for index in 0..etcd.len().max(quorate.len()) {
                let place = format!("event {index} of watch {id}, with revision {} compacted", self.generate.compacted);
                let event = self.servers.agreed(&place, [etcd.get(index), quorate.get(index)]).unwrap();
                self.servers.note(if event.r#type == 0 { "event of a put" } else { "event of a delete" });
                self.servers.note_if(event.prev_kv.is_some(), "event with prev_kv");
            }
        }
    }

    /// Deletes three large values at once, which with `prev_kv` is more than one response may hold.
    async fn fragment_a_revision(&mut self) {
        self.create_watch(WatchCreateRequest { prev_kv: true, fragment: true, ..watch_every_key() }).await;
        for key in ["a/", "a/1", "a/2"] {
            self.write(key.into(), vec![b'v'; 900 << 10].into()).await;
        }
        self.call(DELETE_RANGE, DeleteRangeRequest { key: "a/".into(), range_end: "a0".into(), prev_kv: false }).await;
        self.compare_events().await;
        self.servers.note_if(self.watchers.iter().all(|watcher| watcher.fragments > 0), "watch fragments");
    }
}

fn watch_every_key() -> WatchCreateRequest {
    WatchCreateRequest { key: EVERY_KEY, range_end: EVERY_KEY, ..WatchCreateRequest::default() }
}
