//! The code that runs outside the members: a client's calls, and the loops built on them, such as the agent and the
//! proxy. It does I/O only through `quorate-rt` and [`link::Link`], so the simulator can run all of it.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod backup;
pub mod bootstrap;
mod calls;
mod cluster;
pub mod consul;
pub mod datacenters;
pub mod discovery;
mod error;
pub mod gateway;
pub mod import;
pub mod leases;
pub mod link;
pub mod locks;
pub mod proxy;
pub mod services;
pub mod watch;
pub mod zookeeper;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::url::Url;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::cluster::known_servers::KnownServers;
use quorate_state::proto::etcd::AuthenticateRequest;
use tokio::sync::oneshot;

pub use self::calls::{RetryPolicy, Route};
pub use self::error::{Error, FailureKind, NOT_PASSED_ON};
use self::link::Link;

/// The minimum time between the starts of two attempts in a retry loop.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// A client's login and timeouts.
#[derive(Clone)]
pub struct Settings {
    pub login: Option<AuthenticateRequest>,
    /// The time limit for a call, including all its retries.
    pub timeout: Duration,
    /// The time limit for the greeting, a MemberList call that precedes other calls.
    /// It grows with each round of retries.
    pub greeting_timeout: Duration,
    pub learns_members: bool,
    /// How long a successful greeting, and the member list that it returned, stay valid.
    pub greeting_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let (timeout, greeting_timeout) = (Duration::from_secs(30), Duration::from_secs(2));
        Self {
            login: None,
            timeout,
            greeting_timeout,
            learns_members: true,
            greeting_interval: Duration::from_secs(60),
        }
    }
}

/// A client of the etcd API. Clones share their connections, their login and their list of members.
#[derive(Clone)]
pub struct Client<R>(Arc<Shared>, PhantomData<R>);

struct Shared {
    link: Arc<dyn Link>,
    settings: Settings,
    state: Mutex<State>,
    /// Held while greeting a server or logging in, so that concurrent calls do it only once.
    login_lock: tokio::sync::Mutex<()>,
}

struct State {
    known_servers: KnownServers,
    /// The server that last answered a greeting, and when.
    greeted: Option<(Url, Duration)>,
    has_reached_any: bool,
    /// The auth token. It is `None` before the login, and `Some(None)` if auth is off.
    token: Option<Option<Arc<str>>>,
}

impl<R: Runtime> Client<R> {
    /// Creates a client, which connects on first use.
    pub fn new(link: Arc<dyn Link>, servers: Vec<Url>, settings: Settings) -> Result<Self, Error> {
        let known_servers =
            KnownServers::new(servers).ok_or_else(|| Error::Invalid("no endpoint is given".to_owned()))?;
        let state = Mutex::new(State { known_servers, greeted: None, has_reached_any: false, token: None });
        Ok(Self(Arc::new(Shared { link, settings, state, login_lock: Default::default() }), PhantomData))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The known servers, in the order in which they would be tried.
    pub fn servers(&self) -> Vec<Url> {
        self.0.state.lock().known_servers.order().to_vec()
    }
}

/// A task that ends when this is dropped.
pub struct OwnedTask {
    _stop: oneshot::Sender<()>,
}

impl OwnedTask {
    pub fn spawn<R: Runtime>(task: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::spawn_with_end::<R>(task, async {})
    }

    /// Spawns `task`, and runs `end` after it, whether it finished or its owner was dropped.
    pub fn spawn_with_end<R: Runtime>(
        task: impl Future<Output = ()> + Send + 'static,
        end: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (stop, dropped) = oneshot::channel();
        R::spawn(async move {
            // With the arguments in this order, the task is not polled again once its owner is gone.
            unless(task, dropped).await;
            end.await;
        });
        Self { _stop: stop }
    }
}

/// Paces a retry loop, so that its attempts begin at least `RETRY_INTERVAL` apart.
#[derive(Default)]
pub struct Backoff {
    next: Duration,
}

impl Backoff {
    pub async fn after<R: Runtime, F: Future>(&mut self, round: F) -> F::Output {
        self.wait::<R>().await;
        round.await
    }

    pub async fn wait<R: Runtime>(&mut self) {
        if self.next > R::now() {
            R::sleep_until(self.next).await;
        }
        self.next = R::now() + RETRY_INTERVAL;
    }
}
