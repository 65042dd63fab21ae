//! The gRPC proxy: passes calls on under their callers' tokens, and shares their watches.

mod watches;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use quorate_log::memory::budgets::Budgets;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::error::{ApiError, Code};
use quorate_state::methods;
use quorate_state::proto::etcd::{
    LeaseRevokeRequest, LeaseTimeToLiveRequest, LeaseTimeToLiveResponse, MemberListResponse, RangeRequest,
    ResponseHeader,
};
use quorate_state::proxy::hub::Stats;
use quorate_state::proxy::namespace;
use quorate_state::proxy::registered_proxies::{RegisteredProxies, RegisteredProxy, keys_under};
use quorate_state::proxy::rewrite::Rewrite;
use quorate_state::watch::{Limits, ResponseJoiner};
use tokio::sync::oneshot;
use tracing::{info, warn};

use self::watches::Relay;
use crate::discovery::registration::LeasedKey;
use crate::link::{CallMetadata, Failure, Responses};
use crate::watch::mirror::Update;
use crate::{Backoff, Client, FailureKind, OwnedTask, RetryPolicy};

/// How many lease renewals of one stream may be in flight at once.
const RENEWALS_MAX: usize = 256;
const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

type Outcomes<T> = BoxStream<'static, Result<T, Failure>>;

#[derive(Clone)]
pub struct Config {
    pub rewrite: Rewrite,
    /// How this proxy lists itself in MemberList. With `None`, MemberList returns the cluster's members.
    pub advertised: Option<RegisteredProxy>,
    pub watch_limits: Limits,
    pub response_bytes_max: usize,
}

impl Default for Config {
    fn default() -> Self {
        let watch_limits = quorate_state::watch::Limits::for_proxy(Budgets::FULL);
        Self { rewrite: Rewrite::default(), advertised: None, watch_limits, response_bytes_max: usize::MAX }
    }
}

#[derive(Clone)]
pub struct Proxy<R> {
    /// The client that forwards calls. It has no login, so no caller can inherit one.
    client: Client<R>,
    shared: Arc<Shared>,
}

struct Shared {
    config: Config,
    relay: Mutex<Relay>,
    registered_proxies: Mutex<RegisteredProxies>,
    is_stopping: Signal<bool>,
}

impl<R: Runtime> Proxy<R> {
    pub fn new(client: Client<R>, config: Config) -> Self {
        assert!(client.settings().login.is_none(), "callers would inherit the proxy's login");
        let relay = Mutex::new(Relay::new(config.watch_limits));
        let shared = Shared { config, relay, registered_proxies: Mutex::default(), is_stopping: Signal::default() };
        Self { client, shared: Arc::new(shared) }
    }

    /// Serves one call. The requests and the responses are encoded protobuf messages.
    pub fn call(&self, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses {
        let proxy = self.clone();
        if head.path == methods::WATCH.path {
            let mut joiner = ResponseJoiner::default();
            let join =
                move |piece| std::future::ready(Ok(joiner.join(piece).map(|whole| whole.encode_to_vec().into())));
            return self.watch(head, requests).try_filter_map(join).boxed();
        }
        if head.path == methods::LEASE_KEEP_ALIVE.path {
            let renewals = requests.map(move |request| proxy.renew(head.clone(), request)).buffered(RENEWALS_MAX);
            let responses = renewals.map_ok(|responses: Vec<Bytes>| stream::iter(responses).map(Ok)).try_flatten();
            return self.until_stopped(responses.boxed());
        }
        if !self.shared.config.rewrite.namespace.is_empty() && !namespace::passes(head.path) {
            return stream::iter([Err(namespace::OUTSIDE.into())]).boxed();
        } else if head.path == methods::AGENT_STREAM.path {
            return stream::iter([Err(ApiError::Unsupported("this proxy does not pass that call on").into())]).boxed();
        }
        let waiting =
            [methods::LOCK.path, methods::CAMPAIGN.path, methods::OBSERVE.path, methods::WAIT.path, methods::LOGS.path];
        let may_wait = waiting.contains(&head.path);
        let responses = async move {
            match <[Bytes; 1]>::try_from(requests.take(2).collect::<Vec<_>>().await) {
                Ok([request]) => proxy.pass(head, request).await,
                Err(_) => Err(ApiError::Invalid("this call takes exactly one request").into()),
            }
        };
        let responses = responses.try_flatten_stream().boxed();
        if may_wait { self.until_stopped(responses) } else { responses }
    }

    /// Passes a renewal on in a task of its own. A stream is not polled while its client does not read, and a renewal
    /// that stopped while it chose a member would hold up the calls of all other clients.
    fn renew(&self, head: CallMetadata, request: Bytes) -> impl Future<Output = Result<Vec<Bytes>, Failure>> + use<R> {
        let (renewal, (done, responses)) = (self.clone().pass(head, request), oneshot::channel());
        let task =
            OwnedTask::spawn::<R>(async move { _ = done.send(renewal.and_then(TryStreamExt::try_collect).await) });
        async move {
            let _task = task;
            responses.await.unwrap_or(Err(ApiError::Stopped.into()))
        }
    }

    async fn pass(self, head: CallMetadata, request: Bytes) -> Result<Responses, Failure> {
        let Config { rewrite, advertised, .. } = &self.shared.config;
        if let Some(own) = advertised.as_ref().filter(|_| head.path == methods::MEMBER_LIST.path) {
            let members = self.shared.registered_proxies.lock().members(own);
            let list = MemberListResponse { header: Some(ResponseHeader::default()), members };
            return Ok(stream::iter([Ok(list.encode_to_vec().into())]).boxed());
        }
        if head.path == methods::LEASE_REVOKE.path && !rewrite.namespace.is_empty() {
            self.check_lease_is_inside(&head, request.clone()).await?;
        }
        let responses = self.forward(&head, rewrite.request(head.path, request)?).await?;
        let rewritten = responses.map(move |response| match (response?, &self.shared.config) {
            (response, config) if response.len() > config.response_bytes_max => Err(too_large(head.path)),
            (response, config) => Ok(config.rewrite.response(head.path, response)?),
        });
        Ok(rewritten.boxed())
    }

    /// Fails if the lease has keys outside the namespace, since revoking it would delete them.
    async fn check_lease_is_inside(&self, head: &CallMetadata, revoke: Bytes) -> Result<(), Failure> {
        let id = LeaseRevokeRequest::decode(revoke).or(Err(ApiError::Invalid("the proxy cannot read the message")))?.id;
        let head = CallMetadata { path: methods::LEASE_TIME_TO_LIVE.path, ..head.clone() };
        let mut responses =
            self.forward(&head, LeaseTimeToLiveRequest { id, keys: true }.encode_to_vec().into()).await?;
        let lease = responses.try_next().await?.and_then(|response| LeaseTimeToLiveResponse::decode(response).ok());
        let keys = lease.ok_or(ApiError::Unavailable("the proxy cannot read the member's response"))?.keys;
        if keys.iter().all(|key| key.starts_with(&self.shared.config.rewrite.namespace)) {
            return Ok(());
        }
        Err(ApiError::explained(Code::PermissionDenied, "the lease has keys outside the proxy's namespace").into())
    }

    /// Forwards a call, and tries another member only if the last cannot have acted on it. The caller sets the timeout.
    async fn forward(&self, head: &CallMetadata, request: Bytes) -> Result<Responses, Failure> {
        let mut tries_left = self.client.servers().len();
        loop {
            let mut route = self.client.route().await?.as_caller(head.token.clone());
            route.needs_leader = head.needs_leader;
            let mut responses = route.open(head.path, stream::iter([request.clone()]).boxed());
            let failure = match responses.try_next().await {
                Ok(first) => return Ok(stream::iter(first.map(Ok)).chain(responses).boxed()),
                Err(failure) => failure,
            };
            // Since 3.6, etcd's learners refuse with a code other than Unavailable, so check the message too.
            if matches!(&failure, Failure::Status { code, message }
                if *code != Code::Unavailable as i32 && *message != ApiError::NotForLearner.to_string())
            {
                return Err(failure);
            }
            self.client.leave(&route.server);
            if failure.verdict() != FailureKind::NotApplied || tries_left == 0 {
                return Err(failure);
            }
            tries_left -= 1;
        }
    }

    fn until_stopped<T: Send + 'static>(&self, responses: Outcomes<T>) -> Outcomes<T> {
        let next = |(mut responses, proxy): (Outcomes<T>, Self)| async move {
            let next = if proxy.is_stopping() { None } else { unless(proxy.stopping(), responses.try_next()).await };
            Ok(next.ok_or(ApiError::Stopped)??.map(|response| (response, (responses, proxy))))
        };
        stream::try_unfold((responses, self.clone()), next).boxed()
    }

    /// Ends the calls that would not end by themselves.
    pub fn stop(&self) {
        self.shared.is_stopping.update(|is_stopping| *is_stopping = true);
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.is_stopping.get()
    }

    pub async fn stopping(&self) {
        self.shared.is_stopping.wait_until(|&is_stopping| is_stopping).await;
    }

    pub fn stats(&self) -> Stats {
        self.shared.relay.lock().hub.stats()
    }

    /// Checks the cluster with a linearizable read.
    /// A member that has a leader but demands a login also counts as healthy.
    pub async fn check_health(&self) -> Result<(), Failure> {
        let key = self.shared.config.rewrite.inside(b"health");
        let probe = RangeRequest { key, count_only: true, ..RangeRequest::default() };
        match self
            .client
            .call(RetryPolicy::Idempotent, HEALTH_TIMEOUT, methods::RANGE, probe)
            .await
            .map_err(Failure::from)
        {
            Err(failure) if failure.verdict() != FailureKind::LogIn && failure != ApiError::PermissionDenied.into() => {
                Err(failure)
            }
            _ => Ok(()),
        }
    }

    /// Keeps the proxy registered and follows the other proxies, through a client that may have a login.
    /// Returns once the proxy is stopping, and has withdrawn.
    pub async fn register_proxy(&self, client: &Client<R>, prefix: &str, ttl: Duration) {
        let Config { rewrite, advertised: Some(own), .. } = &self.shared.config else { return };
        let prefix = rewrite.inside(prefix.as_bytes());
        let registering = async {
            let presence = register(client, own, &prefix, ttl).await;
            info!("registered as {}", own.url.escape_debug());
            presence
        };
        let Some(presence) = unless(self.stopping(), registering).await else { return };
        unless(self.stopping(), self.follow_registered_proxies(client, &prefix)).await;
        if let Err(error) = presence.withdraw().await {
            warn!("cannot withdraw, so the proxy stays listed for its TTL: {error}");
        }
    }

    /// Keeps the list of registered proxies current. While the cluster is unreachable, the last list stays in use.
    async fn follow_registered_proxies(&self, client: &Client<R>, prefix: &[u8]) {
        let (key, range_end) = keys_under(prefix);
        let mut mirror = client.mirror(key, range_end);
        loop {
            let unreadable = match mirror.next().await {
                Update::Listed(kvs) => self.shared.registered_proxies.lock().handle_list(&kvs),
                Update::Changed(kvs) => self.shared.registered_proxies.lock().handle_changes(&kvs),
                Update::Lost(_) => Vec::new(),
            };
            unreadable.iter().for_each(|record| warn!("{record}"));
        }
    }
}

/// The error for an oversized response. A write gets Unknown, so that its client does not take it for a refusal.
fn too_large(path: &str) -> Failure {
    let is_read = [methods::RANGE.path, methods::RANGE_STREAM.path].contains(&path);
    let code = if is_read { Code::ResourceExhausted } else { Code::Unknown } as i32;
    Failure::Status {
        code,
        message: "quorate: the request was carried out, but its response exceeds --max-recv-bytes".to_owned(),
    }
}

async fn register<R: Runtime>(client: &Client<R>, own: &RegisteredProxy, prefix: &[u8], ttl: Duration) -> LeasedKey {
    let (mut backoff, mut last_error) = (Backoff::default(), None);
    loop {
        backoff.wait::<R>().await;
        match client.maintain(own.key_under(prefix), own.value(), ttl).await {
            Ok(presence) => return presence,
            Err(error) if last_error.as_ref() == Some(&error) => {}
            Err(error) => warn!("cannot register yet: {}", last_error.insert(error)),
        }
    }
}
