//! One member serving the APIs of etcd, ZooKeeper and Consul. It validates requests, proposes commands, serves reads,
//! times leases and feeds watches.
//!
//! Each feature is a folder with a service, which holds only what it needs. [`Node::start`] builds them, and starts
//! their background tasks. The services share what is in [`member`].
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

mod alarms;
pub mod auth;
pub mod backup;
pub mod cluster;
mod config;
pub mod consul;
pub mod datacenters;
pub mod discovery;
pub mod keys;
pub mod leases;
pub mod locks;
pub mod member;
pub mod services;
pub mod watch;
pub mod zookeeper;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use quorate_engine::Engine;
use quorate_engine::fault::Fault;
use quorate_log::memory::admission::NoMemory;
use quorate_rt::connection::Connection;
use quorate_rt::reservation::{Direction, Reservation, Reservations, Usage};
use quorate_rt::task::unless;
use quorate_rt::uploads::{Turn, Upload, UploadError, UploadQueue};
use quorate_rt::{Disk, Runtime, Transport};
use tokio::sync::Semaphore;

use self::alarms::disk_quota::DiskQuotaReports;
use self::alarms::quota::Quota;
use self::auth::logins::Logins;
use self::auth::service::AuthService;
use self::backup::BackupService;
use self::cluster::comparison::Comparison;
use self::cluster::health::Health;
use self::cluster::maintenance::MaintenanceService;
use self::cluster::members::ClusterService;
pub use self::cluster::members::Exposure;
use self::cluster::meters::Meters;
use self::cluster::overview::Overview;
use self::cluster::peer_queries::PeerQueries;
pub use self::config::Config;
use self::consul::ConsulService;
use self::datacenters::Datacenters;
use self::discovery::dns::Dns;
use self::keys::KvService;
use self::keys::compactor::AutoCompaction;
use self::leases::LeaseService;
use self::leases::clock::Clock;
use self::locks::LockService;
use self::member::Member;
pub use self::member::machine::MemberState;
use self::member::proposer::{Proposer, ReadLimits};
pub use self::member::{Caller, Secret};
use self::services::Services;
use self::services::scheduler::Scheduling;
use self::watch::WatchService;
use self::zookeeper::ZooKeeperService;

/// The version of etcd's API that Quorate offers. Clients parse it, so it is plain `x.y.z`.
pub const ETCD_VERSION: &str = "3.7.0";

/// A handle to a running member, and so to its [`Api`]. Clones are handles to the same member.
#[derive(Clone)]
pub struct Node<R: Runtime> {
    api: Arc<Api<R>>,
    connection: Option<Arc<Connection>>,
}

/// The services of one member. `quorate_state::methods` names the one that serves each gRPC method.
pub struct Api<R: Runtime> {
    pub auth: AuthService<R>,
    pub backup: BackupService<R>,
    pub cluster: ClusterService<R>,
    pub consul: ConsulService<R>,
    pub datacenters: Datacenters<R>,
    /// The DNS service, if the member is configured to serve DNS.
    pub dns: Option<Dns<R>>,
    pub health: Health<R>,
    pub kv: KvService<R>,
    pub leases: LeaseService<R>,
    pub locks: LockService<R>,
    pub maintenance: MaintenanceService<R>,
    pub meters: Meters<R>,
    pub overview: Overview<R>,
    pub services: Services<R>,
    pub watches: WatchService<R>,
    pub zookeeper: ZooKeeperService<R>,
    pub member: Arc<Member<R>>,
    reservations: Reservations,
    uploads: UploadQueue,
    config: Config,
}

impl<R: Runtime> Node<R> {
    pub async fn start(
        config: Config,
        engine: quorate_engine::config::Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Self, Fault> {
        let (state, published) =
            MemberState::new(config.watch, config.znode_clients, config.small_tree_bytes_max, engine.protocol);
        let engine = Engine::start(engine, disk, transport, state).await?;
        let member = Arc::new(Member::new(engine, &published, config.state_limits));
        let logins = Arc::new(Logins::new(member.clone(), config.auth.clone(), published.tokens));
        let proposer = Arc::new(Proposer {
            member: member.clone(),
            quota: Arc::new(Quota::new(member.clone(), config.quota_bytes)),
            request_bytes_max: config.request_bytes_max,
            read_limits: ReadLimits { txn_bytes: config.txn_read_bytes_max, other_bytes: config.unsent_bytes_max },
        });
        let api = Api::new(config, &member, &logins, &proposer);
        api.start_tasks(&proposer);
        Ok(Self { api: Arc::new(api), connection: None })
    }

    pub fn engine(&self) -> &Engine<R, MemberState> {
        self.member.engine()
    }

    pub fn config(&self) -> &Config {
        &self.api.config
    }

    /// Ends all streams, then waits a limited time for `drained`, so that requests in flight can finish.
    pub async fn drain(&self, drained: impl Future<Output = ()>) {
        self.member.close_streams();
        unless(R::sleep(self.engine().config().timing.leaderless()), drained).await;
    }

    /// Returns a handle for the calls of one connection. Its memory reservations also count against that connection.
    pub fn for_connection(&self, connection: Arc<Connection>) -> Self {
        Self { api: self.api.clone(), connection: Some(connection) }
    }

    pub fn connection(&self) -> Option<&Arc<Connection>> {
        self.connection.as_ref()
    }

    /// Opens an empty reservation in the memory budget for `direction`.
    pub fn reservation(&self, direction: Direction) -> Reservation {
        self.reservations.open(direction, self.connection().map(|connection| &connection.usage))
    }

    /// Reads a large write when its turn comes. It waits for at most half of the client's `deadline`: if it waited for
    /// all of it, every turn would go to a write that is about to be cancelled.
    pub async fn receive_large_write<U: Upload>(
        &self,
        upload: &mut U,
        bytes: usize,
        deadline: Option<Duration>,
    ) -> Result<Option<Turn>, UploadError<U::Error>> {
        let patience = self.engine().config().timing.request().min(deadline.unwrap_or(Duration::MAX) / 2);
        self.uploads.receive::<R, U>(upload, bytes, self.connection.as_deref(), patience).await
    }

    pub fn reserve_to_send(&self, bytes: usize) -> Result<Reservation, NoMemory> {
        self.reservations.reserve_to_send(bytes, self.connection().map(|connection| &connection.usage))
    }
}

impl<R: Runtime> Deref for Node<R> {
    type Target = Api<R>;

    fn deref(&self) -> &Api<R> {
        &self.api
    }
}

impl<R: Runtime> Api<R> {
    fn new(config: Config, member: &Arc<Member<R>>, logins: &Arc<Logins<R>>, proposer: &Arc<Proposer<R>>) -> Self {
        let Config { arriving_bytes_max, unsent_bytes_max, request_bytes_max, quota_bytes, exposure, .. } = config;
        let reservations = Reservations { arriving_bytes_max, unsent_bytes_max, usage: Usage::default() };
        let kv = KvService {
            member: member.clone(),
            logins: logins.clone(),
            proposer: proposer.clone(),
            reservations: reservations.clone(),
            txn_operations_max: config.txn_operations_max,
            txn_read_bytes_max: config.txn_read_bytes_max,
            range_piece_bytes: config.range_piece_bytes,
        };
        let leases = LeaseService {
            member: member.clone(),
            logins: logins.clone(),
            proposer: proposer.clone(),
            unsent_bytes_max,
        };
        let watches = WatchService {
            member: member.clone(),
            logins: logins.clone(),
            progress_interval: config.progress_interval,
            search_permits: Arc::new(Semaphore::new(watch::SEARCHES_MAX)),
        };
        let datacenters = Datacenters {
            member: member.clone(),
            logins: logins.clone(),
            proposer: proposer.clone(),
            watches: watches.clone(),
            transport: config.link_transport.clone(),
            contacts: Arc::default(),
        };
        let meters = Meters { member: member.clone(), calls: Default::default() };
        let overview = Overview {
            member: member.clone(),
            logins: logins.clone(),
            quota: proposer.quota.clone(),
            meters: meters.clone(),
            datacenters: datacenters.clone(),
            certificates: config.certificates.clone(),
            dns: config.dns.clone(),
        };
        Self {
            auth: AuthService { member: member.clone(), logins: logins.clone(), proposer: proposer.clone() },
            backup: BackupService {
                member: member.clone(),
                logins: logins.clone(),
                reservations: reservations.clone(),
                request_bytes_max,
                replaying: Arc::default(),
            },
            cluster: ClusterService { member: member.clone(), logins: logins.clone(), exposure },
            consul: ConsulService {
                member: member.clone(),
                logins: logins.clone(),
                proposer: proposer.clone(),
                datacenters: datacenters.clone(),
                is_a_node: config.serves_consul,
                response_bytes_max: config.txn_read_bytes_max,
            },
            dns: config.dns.clone().map(|dns| {
                Dns::start(member.clone(), overview.clone(), datacenters.clone(), dns, config.serves_consul)
            }),
            health: Health { member: member.clone() },
            locks: LockService {
                member: member.clone(),
                logins: logins.clone(),
                kv: kv.clone(),
                leases: leases.clone(),
                watches: watches.clone(),
            },
            maintenance: MaintenanceService {
                member: member.clone(),
                logins: logins.clone(),
                proposer: proposer.clone(),
                quota_bytes,
            },
            services: Services {
                member: member.clone(),
                logins: logins.clone(),
                proposer: proposer.clone(),
                kv: kv.clone(),
                agents: Arc::default(),
            },
            zookeeper: ZooKeeperService {
                member: member.clone(),
                logins: logins.clone(),
                proposer: proposer.clone(),
                reservations: reservations.clone(),
                config: Arc::new(config.zookeeper.clone()),
            },
            member: member.clone(),
            datacenters,
            kv,
            leases,
            meters,
            overview,
            watches,
            reservations,
            uploads: UploadQueue::new(arriving_bytes_max),
            config,
        }
    }

    /// Starts the background tasks, which end when the engine stops.
    fn start_tasks(&self, proposer: &Arc<Proposer<R>>) {
        let (member, quota, halt) = (&self.member, &proposer.quota, self.member.engine().halt());
        let Config { comparison_interval, retention, retention_with_hosts, .. } = self.config;
        let clock = Clock { member: member.clone(), proposer: proposer.clone() };
        let comparison = Comparison { member: member.clone(), proposer: proposer.clone(), process_id: R::random() };
        let peer_queries = PeerQueries {
            member: member.clone(),
            quota: quota.clone(),
            overview: self.overview.clone(),
            comparison: comparison.clone(),
            datacenters: self.datacenters.clone(),
        };
        let compaction = AutoCompaction {
            member: member.clone(),
            proposer: proposer.clone(),
            quota: quota.clone(),
            retention,
            retention_with_hosts,
        };
        let disk_quota = DiskQuotaReports { member: member.clone(), proposer: proposer.clone(), quota: quota.clone() };
        let scheduling = Scheduling {
            member: member.clone(),
            proposer: proposer.clone(),
            kv: self.kv.clone(),
            watches: self.watches.clone(),
        };
        halt.spawn::<R>(clock.run());
        halt.spawn::<R>(peer_queries.run());
        comparison_interval.inspect(|&interval| halt.spawn::<R>(comparison.clone().run(interval)));
        halt.spawn::<R>(comparison.repair_if_found_to_differ());
        halt.spawn::<R>(compaction.run());
        halt.spawn::<R>(disk_quota.run());
        halt.spawn::<R>(scheduling.run());
        self.datacenters.start_tasks();
    }
}
