//! Connects the simulator's clients to real members, over gRPC.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use quorate_host::runtime::Tokio;
use quorate_sim::workload::{Answer, Call, Failure, Login, Target};
use quorate_state::methods;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};

use crate::support::connection::Connection;

#[derive(Clone)]
pub struct RealMembers {
    pub connections: Arc<[Connection]>,
    pub began: Instant,
}

impl Target for RealMembers {
    type Runtime = Tokio;

    fn members(&self) -> usize {
        self.connections.len()
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    async fn call(&self, member: usize, _: &Login, call: Call) -> Result<Answer, Failure> {
        let member = &self.connections[member];
        let answer = match call {
            Call::Range(request) => member.call(methods::RANGE, request).await.map(Answer::Range),
            Call::Put(request) => member.call(methods::PUT, request).await.map(Answer::Put),
            Call::Delete(request) => member.call(methods::DELETE_RANGE, request).await.map(Answer::Delete),
            Call::Txn(request) => member.call(methods::TXN, request).await.map(Answer::Txn),
            Call::Compact(request) => member.call(methods::COMPACT, request).await.map(Answer::Compact),
            Call::Grant(request) => member.call(methods::LEASE_GRANT, request).await.map(Answer::Grant),
            Call::Revoke(request) => member.call(methods::LEASE_REVOKE, request).await.map(Answer::Revoke),
            Call::Renew(request) => member.call(methods::LEASE_KEEP_ALIVE, request).await.map(Answer::Renew),
            Call::Hash(request) => member.call(methods::HASH_KV, request).await.map(Answer::Hash),
            other => unreachable!("no client of this test makes the call {other:?}"),
        };
        answer.map_err(|status| Failure::from_status(status.code().into(), status.message().to_owned()))
    }

    fn watch(
        &self,
        member: usize,
        _: &Login,
        requests: impl Stream<Item = WatchRequest> + Send + Unpin + 'static,
    ) -> BoxStream<'static, WatchResponse> {
        let member = self.connections[member].clone();
        let opened = async move { stream::iter(member.stream(methods::WATCH, requests).await).flatten() };
        opened.flatten_stream().scan((), |(), response| std::future::ready(response.ok())).boxed()
    }
}
