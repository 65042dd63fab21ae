//! Reads, which are linearizable unless they ask to be stale, and may block until their scope changes.

use std::sync::Arc;

use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::consul::api::{Blocking, Render};
use quorate_state::consul::{Refusal, Rights, View};
use quorate_state::error::ApiError;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::{Empty, HttpResponse, Scope};
use quorate_state::proto::store::Identity;

use super::blocked::BlockedQuery;
use super::datacenters::{no_path, with_age};
use super::{ConsulService, Credentials};
use crate::member::Caller;

/// A wait is longer by up to this part of it, so that queries which began together do not all come back together.
const JITTER_PARTS: u32 = 16;

pub(super) struct Read {
    pub scope: Scope,
    pub render: Render,
    /// Whether the scope is in a linked datacenter, of which this cluster has only a copy.
    pub is_linked: bool,
    pub allows_stale: bool,
    pub blocking: Option<Blocking>,
}

impl Read {
    /// The response, or `None` unless the scope's index exceeds `known_index`.
    fn answer(&self, view: &View, rights: &Rights, known_index: u64) -> Result<Option<HttpResponse>, Refusal> {
        let index = view.index_of(&self.scope);
        // A request that is denied is told so at once.
        if index <= known_index && rights.are_all() {
            return Ok(None);
        }
        let response = (self.render)(view, rights)?;
        Ok((index > known_index).then_some(HttpResponse { index, ..response }))
    }
}

impl<R: Runtime> ConsulService<R> {
    pub(super) async fn read(&self, read: Read, credentials: &Credentials) -> Result<HttpResponse, Refusal> {
        let (read, member) = (Arc::new(read), &self.member);
        let caller = Caller { needs_leader: !read.allows_stale, ..Caller::default() };
        let mut waiting = read.blocking.map(|Blocking { index, wait }| {
            (index, R::now() + wait + (wait / JITTER_PARTS).mul_f64(R::random() as f64 / u64::MAX as f64))
        });
        member.admit(&caller)?;
        member.catch_up(read.allows_stale).await?;
        loop {
            let freezing = self.freeze(credentials, waiting.map(|_| &read.scope));
            let (frozen, age) = if read.is_linked {
                Box::pin(self.datacenters.read_with_age(&read.scope.datacenter, freezing)).await.map_err(no_path)?
            } else {
                (freezing.await, None)
            };
            let (view, rights, blocked) = frozen?;
            let known_index = waiting.map_or(0, |(index, _)| index);
            let answer = if view.is_large(&read.scope) {
                let read = read.clone();
                member.run_large_read(move || Ok::<_, ApiError>(read.answer(&view, &rights, known_index))).await??
            } else {
                (read.answer(&view, &rights, known_index), drop(view)).0?
            };
            if let Some(response) = answer {
                let (engine, is_stale) = (member.engine(), read.allows_stale);
                let last_contact_ms = if is_stale { engine.leader_silence().as_millis() as u64 } else { 0 };
                let known_leader = !is_stale || engine.status().borrow().leader.is_some();
                return Ok(age.into_iter().fold(HttpResponse { known_leader, last_contact_ms, ..response }, with_age));
            }
            let (Some(blocked), Some((_, deadline))) = (blocked, waiting) else {
                unreachable!("every index exceeds zero")
            };
            match Box::pin(unless(unless(R::sleep_until(deadline), blocked.changed()), member.stream_end(&caller)))
                .await
            {
                Some(error) => return Err(error.into()),
                None if R::now() < deadline => {}
                None => {
                    // This member may have been cut off, and so have missed the change.
                    member.catch_up(read.allows_stale).await?;
                    waiting = None;
                }
            }
        }
    }

    /// Takes a view of the section, and in the same read begins to wait for a change to `scope`.
    pub(super) async fn freeze(
        &self,
        credentials: &Credentials,
        scope: Option<&Scope>,
    ) -> Result<(View, Rights, Option<BlockedQuery>), Refusal> {
        loop {
            let frozen = self.member.read_data(|store| {
                let blocked = scope.map(|scope| self.member.blocked_queries.add(scope));
                Ok((store.consul().view().clone(), credentials.rights(store), blocked))
            });
            match frozen.await? {
                (view, Ok(rights), blocked) if view.has_begun() => return Ok((view, rights, blocked.transpose()?)),
                (_, rights, _) => {
                    rights?;
                    Box::pin(self.propose(Kind::Begin(Empty {}), Credentials::of(Identity::member()))).await??;
                }
            }
        }
    }
}
