//! Runs the scheduler on the leader: feeds it changes, and commits the transactions that it plans.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, Stream, StreamExt, stream};
use quorate_engine::fault::Fault;
use quorate_log::Term;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::Revision;
use quorate_state::error::ApiError;
use quorate_state::keys::requests::{one_key, with_prefix};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{RangeRequest, TxnRequest, WatchCreateRequest, WatchRequest, WatchResponse};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::store::command::Action;
use quorate_state::services::keys::{FENCE, HOSTS, LAST_HOSTS, PLACEMENTS, ROLLOUTS, ROOT, SERVICES};
use quorate_state::services::scheduler::Scheduler;
use tracing::warn;

use crate::keys::KvService;
use crate::member::proposer::Proposer;
use crate::member::{Caller, Member, Requester};
use crate::watch::WatchService;

/// How often the leader checks for a first service or host. Until then it has no watch, which would slow other writes.
const IDLE_INTERVAL: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);
const SLEEP_MAX: Duration = Duration::from_secs(3600);
const FAILURES_BEFORE_WARNING: u32 = 10;
/// The scheduler plans after this many changes at the latest, even if more are waiting.
const CHANGES_PER_PLAN_MAX: usize = 20_000;

/// Runs the scheduler while this member leads.
#[derive(Clone)]
pub struct Scheduling<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) kv: KvService<R>,
    pub(crate) watches: WatchService<R>,
}

impl<R: Runtime> Scheduling<R> {
    pub(crate) async fn run(self) -> Result<(), Fault> {
        self.member.while_leading(|term| self.schedule_in_term(term)).await
    }

    async fn schedule_in_term(&self, term: Term) {
        loop {
            if self.member.has_keys_in(&[SERVICES, PLACEMENTS, ROLLOUTS, LAST_HOSTS, HOSTS]).await {
                self.schedule(term).boxed().await.ok();
            }
            R::sleep(IDLE_INTERVAL).await;
        }
    }

    /// Feeds the scheduler and commits its plans. Returns an error if its watch on the keys is lost.
    async fn schedule(&self, term: Term) -> Result<(), ApiError> {
        let (member, all) = (Requester::member(), RangeRequest { serializable: true, ..with_prefix(ROOT) });
        let listed = self.kv.range_as(&member, all.clone()).await?;
        let start_revision = listed.header.unwrap_or_default().revision() + 1;
        let create = WatchCreateRequest {
            key: all.key,
            range_end: all.range_end,
            start_revision: start_revision.0,
            ..Default::default()
        };
        let requests = stream::iter([WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }]);
        let mut watch = self.watches.watch_as(&Caller::default(), member, requests).await?;
        let (mut scheduler, mut changes, mut failures) = (Box::<Scheduler>::default(), listed.kvs, 0);
        scheduler.handle_revision(start_revision - 1);
        loop {
            while changes.len() < CHANGES_PER_PLAN_MAX
                && let Some(more) = next_changes(&mut watch).now_or_never()
            {
                changes.extend(more?);
            }
            let (now, news) = (R::now(), std::mem::take(&mut changes));
            scheduler.cluster_version = self.member.engine().cluster_version();
            let planning = R::blocking(move || {
                scheduler.handle_changes(&news, now);
                (scheduler.plan(now), scheduler)
            });
            let txn;
            (txn, scheduler) = planning.await;
            let Some(txn) = txn else {
                let timeout = R::sleep_until(scheduler.next_timeout().unwrap_or(now + SLEEP_MAX));
                changes = unless(timeout, next_changes(&mut watch)).await.transpose()?.unwrap_or_default();
                continue;
            };
            let fence = self.commit_plan(term, txn).await?;
            if fence <= scheduler.fence() {
                failures += 1;
                if failures == FAILURES_BEFORE_WARNING {
                    warn!("the scheduler's writes keep failing, and are being retried; is an alarm raised?");
                }
                R::sleep((RETRY_PAUSE * failures.min(1000)).min(RETRY_PAUSE_MAX)).await;
                continue;
            }
            failures = 0;
            while changes.last().is_none_or(|last| last.mod_revision() < fence) {
                changes.extend(next_changes(&mut watch).await?);
            }
        }
    }

    /// Proposes a plan, and returns the fence key's revision afterwards. If the transaction lands later, it still
    /// either finds the fence moved or moves it.
    async fn commit_plan(&self, term: Term, txn: TxnRequest) -> Result<Revision, ApiError> {
        self.proposer.propose_as_leader(term, Action::Txn(txn)).await;
        let fence = self.member.read(|store| store.view().range(&one_key(FENCE.into()))).await?;
        Ok(fence.kvs.first().map_or(Revision(0), |kv| kv.mod_revision()))
    }
}

async fn next_changes(
    watch: &mut (impl Stream<Item = Result<WatchResponse, ApiError>> + Unpin),
) -> Result<Vec<KeyValue>, ApiError> {
    match watch.next().await.ok_or(ApiError::Stopped)?? {
        response if response.canceled => Err(ApiError::Compacted),
        response => Ok(response.events.into_iter().filter_map(|event| event.kv).collect()),
    }
}
