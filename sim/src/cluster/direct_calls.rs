//! Calls a member's services directly, with no network in between.

use std::time::Duration;

use quorate_node::{Caller, Node};
use quorate_rt::task::{unless, within};
use quorate_state::error::ApiError;
use tokio::sync::oneshot;

use crate::cluster;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::probes::RECOVERY_MAX;
use crate::run::usage;
use crate::workload::Login;

const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub fn root() -> Caller {
    Caller { common_name: Some(Login::ROOT.user().into()), ..Caller::default() }
}

pub async fn rest(millis_max: u64) {
    pause_for(dice(|dice| dice.millis(1..millis_max))).await;
}

/// Calls a random member. If the caller times out, it disconnects, which cancels the call.
pub async fn ask<T, F>(call: impl FnOnce(Node<Sim>) -> F) -> Result<T, ApiError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, ApiError>> + Send + 'static,
{
    rest(30).await;
    let (host, time_limit) = dice(|dice| (dice.below(cluster::hosts().len()), dice.pick(&[20, 300, 1000, 3000])));
    let (mut reply, replied) = oneshot::channel();
    cluster::spawn_on(host, |node| {
        let call = call(node);
        async move {
            if let Some(result) = unless(reply.closed(), call).await {
                reply.send(result).ok();
            }
        }
    });
    within::<Sim, _>(Duration::from_millis(time_limit), replied)
        .await
        .and_then(Result::ok)
        .map(|result| result.inspect_err(usage::note_error))
        .unwrap_or(Err(ApiError::Timeout))
}

/// Retries until an attempt returns `Some`, or `RECOVERY_MAX` has passed.
pub async fn persist<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let attempts = async {
        loop {
            match attempt().await {
                Some(outcome) => return outcome,
                None => pause_for(RETRY_PAUSE).await,
            }
        }
    };
    within::<Sim, _>(RECOVERY_MAX, attempts).await
}

/// Runs `call` inside the member's process, and retries until it returns `Some` or `RECOVERY_MAX` has passed.
pub async fn ask_until_served<T: Send + 'static, F>(host: Host, call: impl Fn(Node<Sim>) -> F) -> Option<T>
where
    F: Future<Output = Option<T>> + Send + 'static,
{
    persist(async || {
        let (answer, answered) = tokio::sync::oneshot::channel();
        cluster::spawn_on(host, |node| {
            let called = call(node);
            async move { drop(answer.send(called.await)) }
        });
        answered.await.ok()?
    })
    .await
}

pub fn is_transient(error: &ApiError) -> bool {
    matches!(
        error,
        ApiError::Timeout
            | ApiError::Stopped
            | ApiError::NoLeader
            | ApiError::TooManyRequests
            | ApiError::NotForLearner
    )
}

/// Calls a unary method of some member once.
#[doc(hidden)]
#[macro_export]
macro_rules! call {
    ($caller:expr, $service:ident.$method:ident($request:expr)) => {{
        let (caller, request) = (quorate_node::Caller::clone(&$caller), $request);
        $crate::cluster::direct_calls::ask(move |node| async move { node.$service.$method(&caller, request).await })
    }};
}

/// Calls a unary method, and retries until it succeeds or gives an error that is not transient.
#[doc(hidden)]
#[macro_export]
macro_rules! call_until_answered {
    ($caller:expr, $service:ident.$method:ident($request:expr)) => {
        loop {
            match $crate::call!($caller, $service.$method($request)).await {
                Err(error) if $crate::cluster::direct_calls::is_transient(&error) => {}
                verdict => break verdict,
            }
        }
    };
}
