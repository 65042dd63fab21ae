//! Connects the workload's clients to the simulated members.

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use quorate_node::{Caller, Node, Secret};
use quorate_rt::task::unless;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};
use tokio::sync::{mpsc, oneshot};

use super::{hosts, namespace, proxy, spawn_on, with};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal;
use crate::run::usage;
use crate::workload::{Answer, Call, Failure, Login, ProxyWatch, Target};

/// The simulated cluster, as the target of a workload.
#[derive(Clone, Copy)]
pub struct Clients;

/// Waits for one message to cross the network. Never resolves if the message is lost.
pub(crate) async fn cross(from: End, to: End) {
    match with(|cluster| cluster.network.client_delay(from, to)) {
        Some(delay) => pause_for(delay).await,
        None => std::future::pending().await,
    }
}

fn caller(login: &Login) -> Caller {
    let percent = with(|cluster| cluster.setup.needs_leader_percent);
    let (token, common_name) = match login {
        Login::Anonymous => (None, None),
        Login::Certificate(user) => (None, Some((*user).into())),
        Login::Token { token, .. } => (Some(Secret(token.clone())), None),
    };
    Caller { needs_leader: dice(|dice| dice.percent(percent)), token, common_name, connection: None }
}

impl Target for Clients {
    type Runtime = Sim;

    fn members(&self) -> usize {
        hosts().len()
    }

    fn now(&self) -> Duration {
        elapsed()
    }

    async fn call(&self, host: Host, login: &Login, call: Call) -> Result<Answer, Failure> {
        // The proxy's own link to the members has root's certificate, which a caller's token overrides.
        let may_use_proxy = (*login == Login::ROOT || login.token().is_some()) && dice(|dice| dice.percent(25));
        if let Some(request) = may_use_proxy.then(|| namespace::seen_from_inside(&call)).flatten() {
            return Box::pin(namespace::call(host, login.token(), request)).await;
        }
        cross(End::Clients, End::Member(host)).await;
        let ((reply, replied), caller) = (oneshot::channel(), caller(login));
        if !spawn_on(host, |node| async move { _ = reply.send(serve(&node, &caller, call).await) }) {
            return Err(Failure::Refused("connection refused".to_owned()));
        }
        let result = replied.await;
        cross(End::Member(host), End::Clients).await;
        let result = result.map_err(|_| Failure::Unknown("connection reset".to_owned()))?;
        journal::trace((host, result.as_ref().ok().map(|answer| answer.header().revision)));
        result
            .inspect_err(usage::note_error)
            .map_err(|error| Failure::from_status(error.code() as i32, error.to_string()))
    }

    fn watch(
        &self,
        host: Host,
        login: &Login,
        requests: impl Stream<Item = WatchRequest> + Send + Unpin + 'static,
    ) -> BoxStream<'static, WatchResponse> {
        // The channel models the connection's flow-control window: a client that does not read blocks the member.
        let ((window, mut responses), caller) = (mpsc::channel(2), caller(login));
        spawn_on(host, |node| async move {
            let forward = async {
                cross(End::Clients, End::Member(host)).await;
                let mut responses = node.watches.watch(&caller, requests).await.ok()?;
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

async fn serve(node: &Node<Sim>, caller: &Caller, call: Call) -> Result<Answer, ApiError> {
    /// Boxes each method's future, or every call would allocate room for the largest of them.
    macro_rules! ask {
        ($answer:ident, $service:ident.$method:ident($request:expr)) => {
            Answer::$answer(detach(&Box::pin(node.$service.$method(caller, $request)).await?))
        };
    }
    Ok(match call {
        Call::Range(request) if dice(|dice| dice.percent(10)) => {
            let mut pieces = std::pin::pin!(node.kv.range_stream(caller, request).await?);
            let mut merged = Vec::new();
            while let Some(piece) = pieces.next().await {
                merged.extend(prost::Message::encode_to_vec(&piece?.range_response.unwrap_or_default()));
            }
            Answer::Range(prost::Message::decode(&merged[..]).expect("messages merge by concatenation"))
        }
        Call::Range(request) => ask!(Range, kv.range(request)),
        Call::Put(request) => ask!(Put, kv.put(request)),
        Call::Delete(request) => ask!(Delete, kv.delete_range(request)),
        Call::Txn(request) => ask!(Txn, kv.txn(request)),
        Call::Compact(request) => ask!(Compact, kv.compact(request)),
        Call::Grant(request) => ask!(Grant, leases.lease_grant(request)),
        Call::Revoke(request) => ask!(Revoke, leases.lease_revoke(request)),
        Call::TimeToLive(request) => ask!(TimeToLive, leases.lease_time_to_live(request)),
        Call::Leases(request) => ask!(Leases, leases.lease_leases(request)),
        Call::Hash(request) => ask!(Hash, maintenance.hash_kv(request)),
        Call::HashAll(request) => ask!(HashAll, maintenance.hash(request)),
        Call::Status(request) => ask!(Status, maintenance.status(request)),
        Call::Alarm(request) => ask!(Alarm, maintenance.alarm(request)),
        Call::Add(request) => ask!(Add, cluster.member_add(request)),
        Call::Remove(request) => ask!(Remove, cluster.member_remove(request)),
        Call::Update(request) => ask!(Update, cluster.member_update(request)),
        Call::Promote(request) => ask!(Promote, cluster.member_promote(request)),
        Call::Members(request) => ask!(Members, cluster.member_list(request)),
        Call::MoveLeader(request) => ask!(MoveLeader, maintenance.move_leader(request)),
        Call::Authenticate(request) => ask!(Authenticate, auth.authenticate(request)),
        Call::AuthStatus(request) => ask!(AuthStatus, auth.auth_status(request)),
        Call::EnableAuth(request) => ask!(EnableAuth, auth.auth_enable(request)),
        Call::DisableAuth(request) => ask!(DisableAuth, auth.auth_disable(request)),
        Call::AddUser(request) => ask!(AddUser, auth.user_add(request)),
        Call::DeleteUser(request) => ask!(DeleteUser, auth.user_delete(request)),
        Call::SetPassword(request) => ask!(SetPassword, auth.user_change_password(request)),
        Call::GrantRole(request) => ask!(GrantRole, auth.user_grant_role(request)),
        Call::RevokeRole(request) => ask!(RevokeRole, auth.user_revoke_role(request)),
        Call::GetUser(request) => ask!(GetUser, auth.user_get(request)),
        Call::Users(request) => ask!(Users, auth.user_list(request)),
        Call::AddRole(request) => ask!(AddRole, auth.role_add(request)),
        Call::DeleteRole(request) => ask!(DeleteRole, auth.role_delete(request)),
        Call::GrantPermission(request) => ask!(GrantPermission, auth.role_grant_permission(request)),
        Call::RevokePermission(request) => ask!(RevokePermission, auth.role_revoke_permission(request)),
        Call::GetRole(request) => ask!(GetRole, auth.role_get(request)),
        Call::Roles(request) => ask!(Roles, auth.role_list(request)),
        Call::Renew(request) => {
            let mut renewals = std::pin::pin!(node.leases.lease_keep_alive(caller, stream::iter([request])).await?);
            Answer::Renew(renewals.next().await.ok_or(ApiError::Stopped)??)
        }
    })
}
