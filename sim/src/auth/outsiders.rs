//! A client that calls the methods which only root may call, with a certificate that names no user, or with a token
//! that has been idle for too long. Each call is harmless, since it succeeds while auth is off.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use quorate_node::{Caller, Node, Secret};
use quorate_remote::OwnedTask;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::AuthenticateRequest;
use quorate_state::proto::own::{ControlRequest, DrainRequest, ForgetRequest, ListZnodesRequest};

use super::check::ForbiddenCall;
use super::workload::{PASSWORDS, USERS};
use crate::call;
use crate::cluster::direct_calls::{ask, is_transient, rest};
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};

pub const SHORT_TOKEN_TTL: Duration = Duration::from_secs(4);

type Method = fn(Node<Sim>, Caller) -> BoxFuture<'static, Result<(), ApiError>>;

macro_rules! methods {
    ($($service:ident.$method:ident($($request:expr)?),)*) => {
        &[$((stringify!($method), |node, caller| {
            async move { node.$service.$method(&caller, methods!(@request $($request)?)).await.map(drop) }.boxed()
        }),)*]
    };
    (@request) => { Default::default() };
    (@request $request:expr) => { $request };
}

const METHODS: &[(&str, Method)] = methods![
    backup.snapshot(),
    backup.stale_snapshot(),
    cluster.member_add(),
    cluster.member_promote(),
    cluster.member_remove(),
    cluster.member_update(),
    maintenance.defragment(),
    maintenance.downgrade(),
    maintenance.hash(),
    maintenance.hash_kv(),
    maintenance.move_leader(),
    overview.overview(),
    services.control_service(ControlRequest { name: "none".into(), action: "stop".into(), instances: None }),
    services.drain_host(DrainRequest { name: "none".into(), undrain: true }),
    services.forget_host(ForgetRequest { name: "none".into() }),
    services.list_hosts(),
    services.list_services(),
    zookeeper.list_znodes(ListZnodesRequest { path: "/".into(), ..Default::default() }),
];

/// Starts the client. It stops when the task is dropped.
pub fn start(token_ttl: Duration) -> OwnedTask {
    OwnedTask::spawn::<Sim>(join(call_without_a_role(), call_with_idle_tokens(token_ttl)).map(drop))
}

async fn call_without_a_role() {
    loop {
        rest(800).await;
        let (name, method) = dice(|dice| dice.pick(METHODS));
        let caller = Caller { common_name: Some("guest".into()), ..Caller::default() };
        attempt(name, method, caller, ApiError::PermissionDenied).await;
    }
}

async fn call_with_idle_tokens(token_ttl: Duration) {
    loop {
        rest(1000).await;
        let login = AuthenticateRequest { name: USERS[0].to_owned(), password: PASSWORDS[0].to_owned() };
        if let Ok(response) = call!(Caller::default(), auth.authenticate(login)).await {
            pause_for(token_ttl + Duration::from_millis(100)).await;
            let caller = Caller { token: Some(Secret(response.token)), ..Caller::default() };
            let methods: &[(&str, Method)] = methods![cluster.member_list(),];
            attempt(methods[0].0, methods[0].1, caller, ApiError::InvalidToken).await;
        }
    }
}

/// Makes the call, and records it unless it gets the error `refusal` or no verdict at all.
async fn attempt(name: &'static str, method: Method, caller: Caller, refusal: ApiError) {
    let answered = ask(|node| {
        let applied = node.engine().applied().last.unwrap_or_default().index as usize;
        let since = journal::with(|journal| journal.consensus.applied.get(applied).map(|&(_, at)| at));
        method(node, caller).map(move |outcome| Ok((since.unwrap_or_default(), outcome)))
    });
    match answered.await {
        Ok((_, Err(error))) if error == refusal => journal::reach(Path::OutsiderRefused),
        Ok((_, Err(error))) if is_transient(&error) || error.to_string().contains("quorum") => {}
        Ok((_, Err(ApiError::Unavailable(_)))) => {}
        Ok((since, outcome)) => {
            let call = ForbiddenCall { method: name, since, ended: elapsed(), refusal, outcome };
            journal::with(|journal| journal.forbidden_calls.push(call));
        }
        Err(_) => {}
    }
}
