//! What every service is built on: the engine, the applied state, and the proposer.

mod caller;
mod listing;
pub mod machine;
pub mod proposer;
mod summary;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use quorate_engine::fault::Fault;
use quorate_engine::{Engine, Status};
use quorate_log::Term;
use quorate_log::memory::admission::StateLimits;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::Store;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::proto::etcd::ResponseHeader;
use quorate_state::services::status;
use tokio::sync::Semaphore;

pub use self::caller::{Caller, Requester, Secret};
use self::machine::{MemberState, Published};
use self::summary::Summary;
use crate::cluster::suspects::DivergedMembers;
use crate::consul::blocked::BlockedQueries;

/// A read of more keys than this works on a frozen view, on another thread, so that no write waits for it.
pub const INLINE_KEYS_MAX: usize = 1024;
const BULK_READS_MAX: usize = 4;

/// The engine, with methods for reading the state that it has applied.
pub struct Member<R: Runtime> {
    engine: Engine<R, MemberState>,
    summary: Arc<Mutex<Summary>>,
    pub suspects: Arc<Signal<DivergedMembers>>,
    pub(crate) blocked_queries: BlockedQueries,
    state_limits: StateLimits,
    bulk_permits: Arc<Semaphore>,
    streams_closed: Signal<bool>,
    pub started: Duration,
}

impl<R: Runtime> Member<R> {
    pub fn new(engine: Engine<R, MemberState>, published: &Published, state_limits: StateLimits) -> Self {
        Self {
            engine,
            summary: published.summary.clone(),
            suspects: published.suspects.clone(),
            blocked_queries: published.blocked_queries.clone(),
            state_limits,
            bulk_permits: Arc::new(Semaphore::new(BULK_READS_MAX)),
            streams_closed: Signal::default(),
            started: R::now(),
        }
    }

    pub fn engine(&self) -> &Engine<R, MemberState> {
        &self.engine
    }

    /// Returns a summary of the applied state. Unlike [`read`](Self::read), this never waits for a command.
    pub fn summary(&self) -> MutexGuard<'_, Summary> {
        self.summary.lock()
    }

    pub fn close_streams(&self) {
        self.streams_closed.update(|closed| *closed = true);
    }

    /// Checks that this member can serve the call. As in etcd, a learner refuses nearly everything, and clients move on
    /// to another member.
    pub fn admit(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.engine.status().borrow().plain_learner {
            Err(ApiError::NotForLearner)
        } else {
            self.admit_even_on_learner(caller)
        }
    }

    pub fn admit_even_on_learner(&self, caller: &Caller) -> Result<(), ApiError> {
        if caller.needs_leader && self.engine.status().borrow().leaderless { Err(ApiError::NoLeader) } else { Ok(()) }
    }

    /// Runs `work` during each term that this member leads, starting once all earlier leaders' entries are applied.
    pub async fn while_leading<F: Future>(&self, work: impl Fn(Term) -> F) -> Result<(), Fault> {
        let (status, id) = (self.engine.status(), Some(self.engine.id()));
        let leading = |status: &Status| status.leader == id && status.applied_term == status.term;
        loop {
            let term = status.wait_for(|status| leading(status).then_some(status.term)).await;
            unless(status.wait_until(|status| !leading(status) || status.term != term), work(term)).await;
        }
    }

    /// Resolves when the caller's stream must end: the member stops, or has no leader and the caller requires one. An
    /// election alone ends no stream.
    pub fn stream_end(self: &Arc<Self>, caller: &Caller) -> impl Future<Output = ApiError> + Send + use<R> {
        let (member, needs_leader) = (self.clone(), caller.needs_leader);
        async move {
            let closed = unless(member.engine.halt().requested(), member.streams_closed.wait_until(|&closed| closed));
            let leaderless = member.engine.status().wait_until(|status| needs_leader && status.leaderless);
            unless(closed, leaderless).await.map_or(ApiError::Stopped, |()| ApiError::NoLeader)
        }
    }

    /// Waits until the local state is recent enough to answer from.
    pub async fn catch_up(&self, serializable: bool) -> Result<(), ApiError> {
        if !serializable {
            self.engine.linearize().await?;
        }
        Ok(self.engine.ready().await?)
    }

    /// Reads the local state as it is. No command is applied meanwhile.
    pub async fn read<T>(&self, read: impl FnOnce(&Store) -> Result<T, StoreError>) -> Result<T, ApiError> {
        self.verdict(self.engine.read(|state| read(state.store())).await?)
    }

    /// Like [`read`](Self::read), but fails while a CORRUPT alarm covers this member, so that no suspect key is shown.
    pub async fn read_data<T>(&self, read: impl FnOnce(&Store) -> Result<T, StoreError>) -> Result<T, ApiError> {
        self.check_not_corrupt()?;
        self.read(|store| if store.alarms().stops_all() { Err(ApiError::Corrupt.into()) } else { read(store) }).await
    }

    /// Converts a store error for the client. Damage is reported to the engine and becomes `Stopped`, since it affects
    /// only this member and the client should try another.
    pub fn verdict<T>(&self, result: Result<T, impl Into<StoreError>>) -> Result<T, ApiError> {
        result.map_err(|error| match error.into() {
            StoreError::Refused(refusal) => refusal,
            StoreError::Damaged(damage) => {
                self.engine.report(damage);
                ApiError::Stopped
            }
        })
    }

    /// Completes a header that holds only the revision.
    pub fn complete_header(&self, header: Option<ResponseHeader>) -> Option<ResponseHeader> {
        let (engine, revision) = (&self.engine, header?.revision());
        let raft_term = engine.status().borrow().term;
        Some(ResponseHeader {
            cluster_id: engine.cluster_id(),
            member_id: engine.id().0,
            revision: revision.0,
            raft_term: raft_term.0,
        })
    }

    /// Returns a response header with no revision.
    pub fn header_without_revision(&self) -> Option<ResponseHeader> {
        self.complete_header(Some(ResponseHeader::default()))
    }

    /// Runs a long read on another thread. Only a few run at once, which bounds their memory and leaves CPU for writes.
    pub fn run_bulk_read<T: Send + 'static, E: Into<StoreError> + Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> impl Future<Output = Result<T, ApiError>> + Send {
        self.run_with_permits(1, work)
    }

    /// Runs a long read whose result is held whole, and may take a large share of the memory. It counts as two.
    pub fn run_large_read<T: Send + 'static, E: Into<StoreError> + Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> impl Future<Output = Result<T, ApiError>> + Send {
        self.run_with_permits(2, work)
    }

    fn run_with_permits<T: Send + 'static, E: Into<StoreError> + Send + 'static>(
        &self,
        permits: u32,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> impl Future<Output = Result<T, ApiError>> + Send {
        async move {
            // The closure holds the permit, because it keeps running even if the client leaves.
            let permit = self.bulk_permits.clone().acquire_many_owned(permits).await;
            self.verdict(R::blocking(move || (work(), drop(permit)).0).await)
        }
        .boxed()
    }

    /// Resolves once the member has begun to stop.
    pub fn stopping(self: &Arc<Self>) -> impl Future<Output = ApiError> + Send + use<R> {
        self.stream_end(&Caller::default())
    }

    /// Fails if CORRUPT names this member, with a code that makes clients try another.
    pub fn check_not_corrupt(&self) -> Result<(), ApiError> {
        if self.suspects.borrow().names(self.engine.id()) {
            return Err(ApiError::Unavailable("the alarm CORRUPT names this member, so use another"));
        }
        Ok(())
    }

    pub async fn has_keys_in(&self, prefixes: &[&'static str]) -> bool {
        let any = |view: &_| prefixes.iter().try_fold(false, |any, prefix| Ok(any || status::has_any(view, prefix)?));
        self.read(|store| any(store.view())).await == Ok(true)
    }

    pub fn store_fills_memory(&self) -> bool {
        let summary = self.summary();
        self.state_limits.are_exceeded(summary.size_bytes, summary.memory_bytes)
    }
}
