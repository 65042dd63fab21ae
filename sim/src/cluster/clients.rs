//! Connects the workload's clients to the simulated members.

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use quorate_node::{Caller, Node};
use quorate_rt::task::unless;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};
use tokio::sync::{mpsc, oneshot};

use super::{hosts, proxy, spawn_on, with};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal;
use crate::workload::{Answer, Call, Failure, ProxyWatch, Target};

/// The simulated cluster, as the target of a workload.
#[derive(Clone, Copy)]
pub struct Clients;

/// Waits for one message to cross the network. Never resolves if the message is lost.
async fn cross(from: End, to: End) {
    match with(|cluster| cluster.network.client_delay(from, to)) {
        Some(delay) => pause_for(delay).await,
        None => std::future::pending().await,
    }
}

fn caller() -> Caller {
    let percent = with(|cluster| cluster.setup.needs_leader_percent);
    Caller { needs_leader: dice(|dice| dice.percent(percent)), ..Caller::default() }
}

impl Target for Clients {
    type Runtime = Sim;

    fn members(&self) -> usize {
        hosts().len()
    }

    fn now(&self) -> Duration {
        elapsed()
    }

    async fn call(&self, host: Host, call: Call) -> Result<Answer, Failure> {
        cross(End::Clients, End::Member(host)).await;
        let (reply, replied) = oneshot::channel();
        if !spawn_on(host, |node| async move { _ = reply.send(serve(&node, call).await) }) {
            return Err(Failure::Refused("connection refused".to_owned()));
        }
        let result = replied.await;
        cross(End::Member(host), End::Clients).await;
        let result = result.map_err(|_| Failure::Unknown("connection reset".to_owned()))?;
        journal::trace((host, result.as_ref().ok().map(|answer| answer.header().revision)));
        result.map_err(|error| Failure::from_status(error.code() as i32, error.to_string()))
    }

    fn watch(
        &self,
        host: Host,
        requests: impl Stream<Item = WatchRequest> + Send + Unpin + 'static,
    ) -> BoxStream<'static, WatchResponse> {
        // The channel models the connection's flow-control window: a client that does not read blocks the member.
        let (window, mut responses) = mpsc::channel(2);
        spawn_on(host, |node| async move {
            let forward = async {
                cross(End::Clients, End::Member(host)).await;
                let mut responses = node.watches.watch(&caller(), requests).await.ok()?;
                loop {
                    let response = responses.next().await?.ok()?;
                    // Copied as it leaves, so that a later bit flip in the member's mapped files cannot change it.
                    let response = detach(&response);
                    cross(End::Member(host), End::Clients).await;
                    window.send(response).await.ok()?;
                }
            };
            let _: Option<Option<()>> = unless(window.closed(), forward).await;
        });
        stream::poll_fn(move |context| responses.poll_recv(context)).boxed()
    }

    fn proxy(&self) -> Option<ProxyWatch> {
        Some(proxy::start())
    }
}

fn detach<M: prost::Message + Default>(message: &M) -> M {
    M::decode(bytes::Bytes::from(message.encode_to_vec())).expect("a message decodes as it was encoded")
}

async fn serve(node: &Node<Sim>, call: Call) -> Result<Answer, ApiError> {
    let caller = &caller();
    Ok(match call {
        Call::Range(request) if dice(|dice| dice.percent(10)) => {
            let mut pieces = std::pin::pin!(node.kv.range_stream(caller, request).await?);
            let mut merged = Vec::new();
            while let Some(piece) = pieces.next().await {
                merged.extend(prost::Message::encode_to_vec(&piece?.range_response.unwrap_or_default()));
            }
            Answer::Range(prost::Message::decode(&merged[..]).expect("messages merge by concatenation"))
        }
        Call::Range(request) => Answer::Range(detach(&node.kv.range(caller, request).await?)),
        Call::Put(request) => Answer::Put(detach(&node.kv.put(caller, request).await?)),
        Call::Delete(request) => Answer::Delete(detach(&node.kv.delete_range(caller, request).await?)),
        Call::Txn(request) => Answer::Txn(detach(&node.kv.txn(caller, request).await?)),
        Call::Compact(request) => Answer::Compact(node.kv.compact(caller, request).await?),
        Call::Grant(request) => Answer::Grant(node.leases.lease_grant(caller, request).await?),
        Call::Revoke(request) => Answer::Revoke(node.leases.lease_revoke(caller, request).await?),
        Call::Hash(request) => Answer::Hash(node.maintenance.hash_kv(caller, request).await?),
        Call::Alarm(request) => Answer::Alarm(node.maintenance.alarm(caller, request).await?),
        Call::Add(request) => Answer::Add(node.cluster.member_add(caller, request).await?),
        Call::Remove(request) => Answer::Remove(node.cluster.member_remove(caller, request).await?),
        Call::Update(request) => Answer::Update(node.cluster.member_update(caller, request).await?),
        Call::Promote(request) => Answer::Promote(node.cluster.member_promote(caller, request).await?),
        Call::Members(request) => Answer::Members(node.cluster.member_list(caller, request).await?),
        Call::MoveLeader(request) => Answer::MoveLeader(node.maintenance.move_leader(caller, request).await?),
        Call::Renew(request) => {
            let mut renewals = std::pin::pin!(node.leases.lease_keep_alive(caller, stream::iter([request])).await?);
            Answer::Renew(renewals.next().await.ok_or(ApiError::Stopped)??)
        }
    })
}
