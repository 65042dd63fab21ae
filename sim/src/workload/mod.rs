//! Clients that put load on a cluster and record all that they see. They run against simulated and real members.

pub mod grammar;
mod history;
pub mod start;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::within;
use quorate_state::proto::etcd::{WatchRequest, WatchResponse};

pub use self::history::{
    Answer, Call, DRAWN_PREFIX, Failure, History, Intent, Login, Operation, Pair, WatchSession, steps_of,
};
use crate::Revision;
use crate::dice::Dice;

/// The cluster that a workload runs against. Its members are numbered from zero.
pub trait Target: Clone + Send + Sync + 'static {
    type Runtime: Runtime;

    fn members(&self) -> usize;
    /// The time since the run began.
    fn now(&self) -> Duration;
    /// Sends one call to a member. The future may never resolve.
    fn call(&self, member: usize, login: &Login, call: Call) -> impl Future<Output = Result<Answer, Failure>> + Send;
    /// Opens a watch stream on a member. The stream ends when the connection does.
    fn watch(
        &self,
        member: usize,
        login: &Login,
        requests: impl Stream<Item = WatchRequest> + Send + Unpin + 'static,
    ) -> BoxStream<'static, WatchResponse>;
    /// Starts a proxy in front of all the members, if this target supports one.
    fn proxy(&self) -> Option<ProxyWatch> {
        None
    }
}

/// A function that opens a watch stream on a proxy, with the caller's token if it has one.
pub type ProxyWatch =
    Arc<dyn Fn(Option<Arc<str>>, BoxStream<'static, WatchRequest>) -> BoxStream<'static, WatchResponse> + Send + Sync>;

/// How many clients of each kind there are, and how they behave.
#[derive(Clone, Debug)]
pub struct Mix {
    pub register_clients: usize,
    pub register_pairs: usize,
    pub watch_clients: usize,
    /// The number of clients that watch the same keys through one proxy.
    pub proxied_watch_clients: usize,
    pub lease_clients: usize,
    /// The number of clients that draw their requests from the whole grammar.
    pub drawing_clients: usize,
    /// Whether an administrator keeps changing the rights of users who read, write and watch.
    pub has_auth: bool,
    /// Whether a client works on more than a thousand keys at a time.
    pub has_many_keys: bool,
    pub compacts: bool,
    pub value_bytes_max: usize,
    /// Clients work in bursts, with about this long between them.
    pub rest: Duration,
    pub time_limit: Duration,
}

impl Mix {
    pub const NONE: Self = Self {
        register_clients: 0,
        register_pairs: 1,
        watch_clients: 0,
        proxied_watch_clients: 0,
        lease_clients: 0,
        drawing_clients: 0,
        has_auth: false,
        has_many_keys: false,
        compacts: false,
        value_bytes_max: 16,
        rest: Duration::from_millis(300),
        time_limit: Duration::from_secs(8),
    };
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    #[default]
    Working,
    /// Clients start no new calls, and only watches continue.
    Quiet,
    Over,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) history: Mutex<History>,
    pub(crate) phase: Signal<Phase>,
    /// The highest revision that any client has been shown.
    pub(crate) latest_revision: Mutex<Revision>,
    /// For each watching client, the revision through which it has received all events.
    pub(crate) watched_through: Signal<Vec<Revision>>,
    working: Signal<usize>,
}

/// All the clients of a run.
#[derive(Clone)]
pub struct Workload<T> {
    pub(crate) target: T,
    pub(crate) mix: Arc<Mix>,
    pub(crate) shared: Arc<Shared>,
}

impl<T: Target> Workload<T> {
    pub fn client(&self, seed: u64) -> Client<T> {
        let mut dice = Dice::new(seed);
        let id = self.shared.history.lock().new_client();
        let member = dice.below(self.target.members());
        Client { id, member, login: Login::ROOT, dice, writes: 0, workload: self.clone() }
    }

    /// Tells the clients to start no new calls, and waits for those in flight. Watches continue.
    pub async fn finish_calls(&self) {
        self.shared.phase.update(|phase| *phase = Phase::Quiet);
        self.shared.working.wait_until(|&clients| clients == 0).await;
    }

    /// Resolves once every watching client knows that it has received all events through `revision`.
    pub async fn watches_reach(&self, revision: Revision) {
        self.shared.watched_through.wait_until(|all| all.iter().all(|&through| through >= revision)).await;
    }

    pub fn end_watches(&self) {
        self.shared.phase.update(|phase| *phase = Phase::Over);
    }

    pub fn history(&self) -> History {
        self.shared.history.lock().clone()
    }

    fn spawn(&self, client: impl Future<Output = ()> + Send + 'static) {
        let shared = self.shared.clone();
        shared.working.update(|clients| *clients += 1);
        T::Runtime::spawn(async move {
            client.await;
            shared.working.update(|clients| *clients -= 1);
        });
    }
}

/// One client of a workload. Its calls are recorded in the history.
pub struct Client<T> {
    pub(crate) id: usize,
    /// The member that the client sends its calls to.
    pub member: usize,
    pub login: Login,
    pub(crate) dice: Dice,
    writes: u64,
    pub(crate) workload: Workload<T>,
}

impl<T: Target> Client<T> {
    pub async fn call(&mut self, call: Call) -> Result<Answer, Failure> {
        self.perform(call, None).await
    }

    pub(crate) async fn perform(&mut self, call: Call, intent: Option<(Pair, Intent)>) -> Result<Answer, Failure> {
        self.record_and_call(call, intent, false).await.1
    }

    /// Makes a call that only the model of the log can judge. Also returns its index in the history.
    pub(crate) async fn call_drawn(&mut self, call: Call) -> (usize, Result<Answer, Failure>) {
        self.record_and_call(call, None, true).await
    }

    /// Returns a value that no other write uses.
    pub fn fresh_value(&mut self) -> Bytes {
        self.writes += 1;
        let padding = if self.dice.percent(30) { self.dice.below(self.workload.mix.value_bytes_max) } else { 0 };
        format!("{}.{}{}", self.id, self.writes, "_".repeat(padding)).into()
    }

    /// Makes a call and records it. It is recorded at its start, so if the run ends first, its outcome is unknown.
    async fn record_and_call(
        &mut self,
        call: Call,
        intent: Option<(Pair, Intent)>,
        is_drawn: bool,
    ) -> (usize, Result<Answer, Failure>) {
        let Workload { target, mix, shared } = &self.workload;
        let at = shared.history.lock().begin(Operation {
            client: self.id,
            member: self.member,
            login: self.login.clone(),
            call: call.clone(),
            is_drawn,
            intent,
            began: target.now(),
            ended: target.now(),
            result: Err(Failure::Unknown("the run ended".to_owned())),
        });
        let answer = within::<T::Runtime, _>(mix.time_limit, target.call(self.member, &self.login, call)).await;
        let result = answer.unwrap_or_else(|| Err(Failure::Unknown("the client gave up".to_owned())));
        let revision = shared.history.lock().end(at, result.clone(), target.now()).revision();
        let mut latest = shared.latest_revision.lock();
        *latest = revision.unwrap_or(0).max(*latest);
        (at, result)
    }

    pub(crate) fn is_working(&self) -> bool {
        self.workload.shared.phase.get() == Phase::Working
    }

    pub(crate) fn latest_revision(&self) -> Revision {
        *self.workload.shared.latest_revision.lock()
    }

    pub(crate) fn switch_member(&mut self) {
        self.member = self.dice.below(self.workload.target.members());
    }

    /// Sleeps for about `typical`, or until the clients are told to stop.
    pub(crate) async fn rest(&mut self, typical: Duration) {
        let ended = self.workload.shared.phase.wait_until(|&phase| phase > Phase::Working);
        within::<T::Runtime, _>(self.dice.around(typical), ended).await;
    }
}
