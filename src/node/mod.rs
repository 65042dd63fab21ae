//! One member serving etcd's API and ZooKeeper's: it validates, proposes, reads, times leases and feeds watches.

mod audit;
pub mod auth;
pub mod backup;
mod cluster;
mod compactor;
pub mod dns;
pub mod health;
mod keyspace;
mod kv;
mod lease_clock;
mod leases;
mod locks;
mod maintenance;
pub mod meters;
pub mod overview;
mod peer_queries;
mod quota;
pub mod ranges;
pub mod reservation;
mod scheduler;
mod services;
mod summary;
mod watch;
pub mod zookeeper;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Semaphore;

pub use self::keyspace::Keyspace;
use self::reservation::Usage;
pub use self::services::LocalClient;
use self::summary::Summary;
use crate::core::Term;
use crate::core::budgets::Budgets;
use crate::core::error::{ApiError, StoreError};
use crate::core::proposals::Priority;
use crate::core::proto::etcd::ResponseHeader;
use crate::core::proto::store::{Command, Identity, command::Action};
use crate::core::retention::Retention;
use crate::core::store::{Response, Store};
use crate::core::tokens::Tokens;
use crate::engine::env::{Disk, Runtime, Transport};
use crate::engine::fault::Fault;
use crate::engine::signal::Signal;
use crate::engine::task::unless;
use crate::engine::{self, Engine, Unavailable};

/// The level of etcd's API on offer. Clients parse it, so it is plain `x.y.z`.
pub const ETCD_VERSION: &str = "3.7.0";
const BULK_READS_MAX: usize = 4;
const WATCH_SEARCHES_MAX: usize = 2;

#[derive(Clone, Debug)]
pub struct Config {
    pub txn_operations_max: usize,
    pub request_bytes_max: usize,
    pub quota_bytes: u64,
    pub progress_interval: Duration,
    /// The size of one piece of a streamed range.
    pub range_piece_bytes: usize,
    /// Of all requests that have come in part, and of all responses that wait for their clients.
    pub arriving_bytes_max: usize,
    pub unsent_bytes_max: usize,
    pub txn_read_bytes_max: usize,
    /// For turning responses into JSON.
    pub conversion_bytes_max: usize,
    /// Beyond either, nothing that adds to the store is admitted.
    pub state_memory_bytes_max: u64,
    pub mapped_state_bytes_max: u64,
    pub watch: crate::core::watch::Limits,
    pub znode_clients: crate::core::znode::clients::Limits,
    /// Without one, history stays until a client compacts it.
    pub retention: Option<Retention>,
    /// It stands in for that while there is a host, whose churn is about to fill the quota.
    pub retention_with_hosts: Option<Duration>,
    /// How often the leader compares the members' data.
    pub audit_interval: Option<Duration>,
    pub auth: auth::Config,
    pub zookeeper: zookeeper::Config,
    pub certificates: Option<Arc<dyn overview::Certificates>>,
    pub exposure: Exposure,
    pub dns: Option<dns::Config>,
}

/// Who can reach the member's client ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exposure {
    #[default]
    Loopback,
    WithCertificate,
    Open,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            txn_operations_max: 128,
            request_bytes_max: 1536 << 10,
            quota_bytes: 2 << 30,
            progress_interval: Duration::from_secs(600),
            range_piece_bytes: 1 << 20,
            arriving_bytes_max: Budgets::FULL.arriving_bytes(0),
            unsent_bytes_max: Budgets::FULL.unsent_bytes(),
            txn_read_bytes_max: Budgets::FULL.txn_read_bytes(),
            conversion_bytes_max: Budgets::FULL.conversion_bytes(),
            state_memory_bytes_max: u64::MAX,
            mapped_state_bytes_max: u64::MAX,
            watch: Default::default(),
            znode_clients: Default::default(),
            retention: None,
            retention_with_hosts: Some(Duration::from_secs(3600)),
            audit_interval: Some(Duration::from_secs(60)),
            auth: Default::default(),
            zookeeper: Default::default(),
            certificates: None,
            exposure: Exposure::default(),
            dns: None,
        }
    }
}

impl Config {
    pub fn fit(&mut self, budgets: Budgets) {
        self.arriving_bytes_max = budgets.arriving_bytes(self.request_bytes_max);
        self.unsent_bytes_max = budgets.unsent_bytes();
        self.txn_read_bytes_max = budgets.txn_read_bytes();
        self.conversion_bytes_max = budgets.conversion_bytes();
        self.state_memory_bytes_max = budgets.state_memory_bytes();
        self.mapped_state_bytes_max = budgets.mapped_state_bytes();
        self.watch = budgets.watches();
        self.znode_clients = budgets.znode_clients();
    }
}

/// What a client said about itself beside its request.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// It would rather fail at once than wait on a member that has no leader.
    pub needs_leader: bool,
    pub token: Option<Secret>,
    /// From a client certificate that the listener has verified.
    pub common_name: Option<Arc<str>>,
}

/// Never printed.
#[derive(Clone)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// What all calls of one connection share.
#[derive(Debug, Default)]
pub struct Connection {
    pub usage: Usage,
    pub local_client: Option<Arc<dyn LocalClient>>,
}

/// Clones are handles to the same member.
#[derive(Clone)]
pub struct Node<R: Runtime>(Arc<Inner<R>>, Option<Arc<Connection>>);

struct Inner<R: Runtime> {
    engine: Engine<R, Keyspace>,
    config: Config,
    streams_closed: Signal<bool>,
    calls: meters::Calls,
    passwords: auth::Passwords,
    logged_rights: tokio::sync::Mutex<Option<auth::LoggedRights>>,
    usage: Usage,
    bulk_turns: Arc<Semaphore>,
    search_turns: Arc<Semaphore>,
    summary: Arc<Mutex<Summary>>,
    tokens: Arc<Mutex<Tokens>>,
    agents: services::Agents,
    started: Duration,
    disk_quotas: quota::DiskQuotas,
    /// Held while the log is replayed for a backup.
    replaying: Arc<tokio::sync::Mutex<()>>,
    suspects: Arc<Signal<audit::Suspects>>,
    /// Tells this start of the member from others.
    process_id: u64,
}

impl From<Unavailable> for ApiError {
    fn from(unavailable: Unavailable) -> Self {
        match unavailable {
            Unavailable::Overloaded => ApiError::TooManyRequests,
            Unavailable::Timeout => ApiError::Timeout,
            Unavailable::Stopped => ApiError::Stopped,
        }
    }
}

impl<R: Runtime> Node<R> {
    pub async fn start(
        config: Config,
        engine: engine::config::Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Self, Fault> {
        let keyspace = Keyspace::new(&config, engine.protocol);
        let (summary, tokens, suspects) =
            (keyspace.summary.clone(), keyspace.tokens.clone(), keyspace.suspects.clone());
        let engine = Engine::start(engine, disk, transport, keyspace).await?;
        let passwords = auth::Passwords::new(config.auth.bcrypt_cost, config.auth.hashing_threads);
        let (streams_closed, calls, agents, logged_rights) = Default::default();
        let (usage, bulk_turns) = (Usage::default(), Arc::new(Semaphore::new(BULK_READS_MAX)));
        let started = R::now();
        let inner = Inner {
            engine,
            config,
            streams_closed,
            calls,
            passwords,
            logged_rights,
            usage,
            bulk_turns,
            search_turns: Arc::new(Semaphore::new(WATCH_SEARCHES_MAX)),
            summary,
            tokens,
            agents,
            started,
            disk_quotas: Default::default(),
            replaying: Default::default(),
            suspects,
            process_id: R::random(),
        };
        let node = Self(Arc::new(inner), None);
        let (halt, config) = (node.engine().halt(), node.config());
        halt.spawn::<R>(node.clone().run_lease_clock());
        halt.spawn::<R>(node.clone().answer_peer_queries());
        config.audit_interval.inspect(|&interval| halt.spawn::<R>(node.clone().run_audits(interval)));
        halt.spawn::<R>(node.clone().repair_if_found_to_differ());
        halt.spawn::<R>(node.clone().run_compactor());
        halt.spawn::<R>(node.clone().run_quota());
        halt.spawn::<R>(node.clone().run_scheduler());
        Ok(node)
    }

    pub fn engine(&self) -> &Engine<R, Keyspace> {
        &self.0.engine
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Ends the streams, and gives requests under way until `drained` resolves.
    pub async fn drain(&self, drained: impl Future<Output = ()>) {
        self.0.streams_closed.update(|closed| *closed = true);
        unless(R::sleep(self.engine().config().timing.leaderless()), drained).await;
    }

    /// As in etcd, a learner refuses nearly everything, and clients go on to another member.
    fn admit(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.engine().status().borrow().plain_learner {
            Err(ApiError::NotForLearner)
        } else {
            self.admit_on_learner(caller)
        }
    }

    fn admit_on_learner(&self, caller: &Caller) -> Result<(), ApiError> {
        if caller.needs_leader && self.engine().status().borrow().leaderless { Err(ApiError::NoLeader) } else { Ok(()) }
    }

    /// Runs `work` through each of this member's terms as leader, from when every earlier leader's entries are applied.
    async fn while_leading<F: Future>(&self, work: impl Fn(Term) -> F) -> Result<(), Fault> {
        let (status, id) = (self.engine().status(), Some(self.engine().id()));
        let leading = |status: &engine::Status| status.leader == id && status.applied_term == status.term;
        loop {
            let term = status.wait_for(|status| leading(status).then_some(status.term)).await;
            unless(status.wait_until(|status| !leading(status) || status.term != term), work(term)).await;
        }
    }

    /// Resolves when a stream has to end. An election alone ends none.
    fn stream_end(&self, caller: &Caller) -> impl Future<Output = ApiError> + Send + use<R> {
        let (node, needs_leader) = (self.clone(), caller.needs_leader);
        async move {
            let closed = unless(node.engine().halt().requested(), node.0.streams_closed.wait_until(|&closed| closed));
            let leaderless = node.engine().status().wait_until(|status| needs_leader && status.leaderless);
            unless(closed, leaderless).await.map_or(ApiError::Stopped, |()| ApiError::NoLeader)
        }
    }

    /// Queues the command at once, so commands keep the order of the calls.
    fn propose(&self, identity: Identity, action: Action) -> impl Future<Output = Result<Response, ApiError>> + use<R> {
        let too_large = action.encoded_len() > self.config().request_bytes_max;
        // Behind a backlog of puts, a renewal would come too late for a lease whose holder is well.
        let priority = if matches!(action, Action::LeaseRenew(_)) { Priority::Urgent } else { Priority::Normal };
        let command = if too_large { Err(ApiError::RequestTooLarge) } else { self.check_may_answer(&action) };
        let command = command.and_then(|()| self.encode_command(identity, action));
        let proposed = command.map(|command| self.engine().propose(priority, command));
        self.response_to(proposed)
    }

    /// The same for a command of the member's own, which needs no right.
    fn propose_as_member(
        &self,
        priority: Priority,
        action: Action,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<R> {
        let command = self.encode_command(Identity::member(), action);
        let proposed = command.map(|command| self.engine().propose(priority, command));
        self.response_to(proposed)
    }

    fn response_to<F: Future<Output = Result<keyspace::Outcome, Unavailable>>>(
        &self,
        proposed: Result<F, ApiError>,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<R, F> {
        let node = self.clone();
        async move {
            match proposed?.await?? {
                (response, reads) if reads.is_empty() => Ok(response),
                (response, reads) => node.complete(response, reads).await,
            }
        }
    }

    /// Proposes a command of the member's own only while it leads `term`, and says whether it was applied.
    async fn propose_as_leader(&self, term: Term, action: Action) -> bool {
        let Ok(command) = self.encode_command(Identity::member(), action) else { return false };
        self.engine().propose_as_leader(term, command).await
    }

    /// Every command passes here, so none reaches the log before all members know it.
    fn encode_command(&self, identity: Identity, action: Action) -> Result<bytes::Bytes, ApiError> {
        self.check_memory(&action)?;
        let caller = Some(identity).filter(|identity| *identity != Identity::default());
        let (quota_bytes, proposer) = self.quota();
        let mut command = Command { action: Some(action), caller, quota_bytes, proposer, version: 0 };
        self.drop_refused_data(&mut command);
        Ok(command.for_cluster(|| self.engine().cluster_version())?.encode_to_vec().into())
    }

    /// Waits until the local state is recent enough to answer from.
    async fn catch_up(&self, serializable: bool) -> Result<(), ApiError> {
        if !serializable {
            self.engine().linearize().await?;
        }
        Ok(self.engine().ready().await?)
    }

    async fn read<T>(&self, read: impl FnOnce(&Store) -> Result<T, StoreError>) -> Result<T, ApiError> {
        self.verdict(self.engine().read(|keyspace| read(keyspace.store())).await?)
    }

    /// Like [`read`](Self::read), for keys: none is shown while members disagree about them.
    async fn read_keys<T>(&self, read: impl FnOnce(&Store) -> Result<T, StoreError>) -> Result<T, ApiError> {
        self.check_not_suspect()?;
        self.read(|store| if store.alarms().stops_all() { Err(ApiError::Corrupt.into()) } else { read(store) }).await
    }

    /// Damage is this member's problem, and the client should try another.
    fn verdict<T>(&self, result: Result<T, impl Into<StoreError>>) -> Result<T, ApiError> {
        result.map_err(|error| match error.into() {
            StoreError::Refused(refusal) => refusal,
            StoreError::Damaged(damage) => {
                self.engine().report(damage);
                ApiError::Stopped
            }
        })
    }

    /// Completes a header that holds only the revision.
    fn complete_header(&self, header: Option<ResponseHeader>) -> Option<ResponseHeader> {
        let (engine, revision) = (self.engine(), header?.revision);
        let raft_term = engine.status().borrow().term;
        Some(ResponseHeader { cluster_id: engine.cluster_id(), member_id: engine.id(), revision, raft_term })
    }
}

/// Proposes an action, and signs its response.
macro_rules! propose {
    ($node:expr, $identity:expr, $action:ident($request:expr) -> $response:ident) => {
        match $node.propose_for($identity, Action::$action($request)).await? {
            Response::$response(mut response) => {
                response.header = $node.complete_header(response.header);
                Ok(response)
            }
            _ => unreachable!("the store answers each action in kind"),
        }
    };
}
use propose;
