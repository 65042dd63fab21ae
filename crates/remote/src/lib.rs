//! What runs away from the members: a client's calls, and the loops that are built on them. It reaches the world only
//! through `quorate-rt` and [`link::Link`], so the simulator runs all of it.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod backup;
pub mod bootstrap;
mod calls;
mod cluster;
pub mod discovery;
mod error;
pub mod gateway;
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

pub use self::calls::{Repeat, Route};
pub use self::error::{Error, NOT_PASSED_ON, Verdict};
use self::link::Link;

/// A loop that has failed begins again no sooner than this after it last began.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Settings {
    pub login: Option<AuthenticateRequest>,
    /// For a call with all its tries.
    pub timeout: Duration,
    /// For a server's first answer. It grows with each round of the servers.
    pub greeting_timeout: Duration,
    pub learns_members: bool,
    /// How long a greeting, with the members that it gave, stays good.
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

/// Clones share their connections, their login and what they know of the members.
#[derive(Clone)]
pub struct Client<R>(Arc<Shared>, PhantomData<R>);

struct Shared {
    link: Arc<dyn Link>,
    settings: Settings,
    state: Mutex<State>,
    /// Held while greeting or logging in, so that many calls do it once.
    login_lock: tokio::sync::Mutex<()>,
}

struct State {
    known_servers: KnownServers,
    /// The server that last answered a greeting, and when.
    greeted: Option<(Url, Duration)>,
    has_reached_any: bool,
    /// The inner `None` says that auth is off.
    token: Option<Option<Arc<str>>>,
}

impl<R: Runtime> Client<R> {
    /// It connects on first use.
    pub fn new(link: Arc<dyn Link>, servers: Vec<Url>, settings: Settings) -> Result<Self, Error> {
        let known_servers =
            KnownServers::new(servers).ok_or_else(|| Error::Invalid("no endpoint is given".to_owned()))?;
        let state = Mutex::new(State { known_servers, greeted: None, has_reached_any: false, token: None });
        Ok(Self(Arc::new(Shared { link, settings, state, login_lock: Default::default() }), PhantomData))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// In the order in which they would be tried.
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

    /// `end` runs however the task has ended.
    pub fn spawn_with_end<R: Runtime>(
        task: impl Future<Output = ()> + Send + 'static,
        end: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let (stop, dropped) = oneshot::channel();
        R::spawn(async move {
            // In this order, the task gets no further turn once its owner is gone.
            unless(task, dropped).await;
            end.await;
        });
        Self { _stop: stop }
    }
}

/// Keeps the rounds of a loop apart.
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
