//! Answers DNS queries from this member's copy of the service registry.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::Revision;
use quorate_state::datacenters::UP_AGE_MAX;
use quorate_state::discovery::dns::nodes::catalog_nodes;
use quorate_state::discovery::dns::{AnswerableQuery, Domain, Protocol, Subject};
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::{Instance, MEMBERS_SERVICE, Unreadable};
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::RangeRequest;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::own::Member;
use tracing::warn;

use super::DnsConfig;
use crate::cluster::overview::Overview;
use crate::datacenters::Datacenters;
use crate::member;

/// How long a query waits for a quorum. After that, a stale answer is better than a late one.
const QUORUM_TIMEOUT: Duration = Duration::from_millis(500);
const CONFIRMATION_INTERVAL: Duration = Duration::from_secs(1);
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);
const SERVERS_KEPT_TIME: Duration = Duration::from_secs(5);
const INLINE_RECORDS_MAX: usize = 256;
/// The most unreadable registry records that are warned about.
const WARNINGS_MAX: usize = 4096;

/// Answers DNS queries for services and members.
#[derive(Clone)]
pub struct Dns<R: Runtime> {
    member: Arc<member::Member<R>>,
    overview: Overview<R>,
    datacenters: Datacenters<R>,
    shared: Arc<Shared>,
}

struct Shared {
    config: DnsConfig,
    /// A second domain, if the member serves Consul's API.
    consul_domain: Option<Domain>,
    /// The local state includes every write that was acknowledged before this time.
    confirmed: Mutex<Option<Duration>>,
    /// When the other members were last queried, and the addresses of those that serve this domain.
    other_servers: tokio::sync::Mutex<Option<(Duration, Vec<IpAddr>)>>,
    warned: Mutex<BTreeSet<(Revision, u32)>>,
}

impl<R: Runtime> Dns<R> {
    pub(crate) fn start(
        member: Arc<member::Member<R>>,
        overview: Overview<R>,
        datacenters: Datacenters<R>,
        config: DnsConfig,
        serves_consul: bool,
    ) -> Self {
        let (confirmed, other_servers, warned) = Default::default();
        let consul_domain = serves_consul.then(Domain::consul);
        let shared = Arc::new(Shared { config, consul_domain, confirmed, other_servers, warned });
        let dns = Self { member, overview, datacenters, shared };
        dns.member.engine().halt().spawn::<R>(dns.clone().keep_confirming());
        dns
    }

    /// Confirms the state with a quorum at intervals. Otherwise the first query after a quiet time could not be
    /// answered during an election.
    async fn keep_confirming(self) -> Result<(), Fault> {
        loop {
            self.confirm(CONFIRMATION_TIMEOUT).await;
            R::sleep(CONFIRMATION_INTERVAL).await;
        }
    }

    async fn confirm(&self, time_limit: Duration) -> bool {
        let (engine, began) = (self.member.engine(), R::now());
        let is_leaderless = engine.status().borrow().leaderless;
        let is_confirmed =
            !is_leaderless && matches!(within::<R, _>(time_limit, engine.linearize()).await, Some(Ok(_)));
        if is_confirmed {
            let mut confirmed = self.shared.confirmed.lock();
            *confirmed = Some(began).max(*confirmed);
        }
        is_confirmed
    }

    /// Returns the reply to a DNS packet, or `None` if it gets none. `here` is the address that the query came to.
    pub async fn answer(&self, packet: &[u8], protocol: Protocol, here: IpAddr) -> Option<Vec<u8>> {
        let (domain, datacenter) = (&self.shared.config.domain, &self.member.engine().config().datacenter);
        let read = |domain| AnswerableQuery::read(packet, protocol, domain, datacenter);
        let mut query_to_answer =
            match read(domain).or_else(|refusal| self.shared.consul_domain.as_ref().map_or(Err(refusal), read)) {
                Ok(query_to_answer) => query_to_answer,
                Err(refusal) => return refusal,
            };
        let mut servers = vec![here];
        if query_to_answer.asks_for_name_servers() && query_to_answer.is_under(domain) {
            servers.extend(
                self.other_servers().await.into_iter().filter(|other| here.is_loopback() || !other.is_loopback()),
            );
        }
        match self.instances(&mut query_to_answer).await {
            Ok(instances) => query_to_answer.answer(instances, &servers, &mut R::random),
            Err(_) => query_to_answer.fail(),
        }
    }

    async fn other_servers(&self) -> Vec<IpAddr> {
        let mut known = self.shared.other_servers.lock().await;
        if known.as_ref().is_none_or(|(asked, _)| R::now() - *asked >= SERVERS_KEPT_TIME) {
            let others = self
                .member
                .members_with_datacenters()
                .into_iter()
                .filter(|member| self.member.engine().id() != member.id);
            let servers = join_all(others.map(|member| self.server_of(member))).await;
            *known = Some((R::now(), servers.into_iter().flatten().collect()));
        }
        known.iter().flat_map(|(_, servers)| servers).copied().collect()
    }

    /// Returns the address of `member` if it serves the same domain on the same port. An NS record has no port, so a
    /// member on another port cannot stand in for this one.
    async fn server_of(&self, member: Member) -> Option<IpAddr> {
        let (vitals, own) = (self.overview.vitals_of(MemberId(member.id), QUORUM_TIMEOUT).await?, &self.shared.config);
        let address: SocketAddr = vitals.dns_address.parse().ok()?;
        let advertised = || Some(registry::instance_of(&member)?.address.parse::<SocketAddr>().ok()?.ip());
        let ip = if address.ip().is_unspecified() { advertised()? } else { address.ip() };
        (address.port() == own.address.port() && vitals.dns_domain == own.domain.to_string()).then_some(ip)
    }

    async fn instances(&self, query: &mut AnswerableQuery) -> Result<Vec<Instance>, ApiError> {
        if !matches!(query.subject, Subject::Service { .. } | Subject::Node(_)) {
            return Ok(Vec::new());
        }
        let is_recent = || self.shared.confirmed.lock().is_some_and(|at| R::now() - at <= self.shared.config.stale_max);
        if !(self.confirm(QUORUM_TIMEOUT).await || is_recent()) || !self.member.engine().status().borrow().ready {
            return Err(ApiError::NoLeader);
        }
        if query.datacenter() == self.member.engine().config().datacenter {
            return self.stored(query).await;
        }
        let (instances, age) = self.datacenters.read_with_age(query.datacenter(), self.stored(query)).await?;
        age.filter(|&age| age > UP_AGE_MAX).into_iter().for_each(|age| query.mark_stale(age));
        instances
    }

    async fn stored(&self, query: &AnswerableQuery) -> Result<Vec<Instance>, ApiError> {
        let members = || self.member.members_with_datacenters().into_iter();
        match &query.subject {
            Subject::Node(name) if self.shared.consul_domain.iter().any(|domain| query.is_under(domain)) => {
                let view = self.member.read_data(|store| Ok(store.consul().view().clone())).await?;
                Ok(catalog_nodes(view.catalog(), query.datacenter(), name))
            }
            Subject::Service { name, .. } if name != MEMBERS_SERVICE => self.registered(name).await,
            Subject::Node(_) => {
                Ok(members().filter_map(|member| Some(registry::instance_of(&member)?.with_id(member.name))).collect())
            }
            _ => Ok(members().filter_map(|member| registry::instance_of(&member)).collect()),
        }
    }

    async fn registered(&self, service: &str) -> Result<Vec<Instance>, ApiError> {
        let ((key, range_end), dns) = (registry::keys_of(service), self.clone());
        let request = RangeRequest { key, range_end, ..RangeRequest::default() };
        let frozen = self.member.read_data(|store| Ok((store.view().clone(), store.consul().view().catalog().clone())));
        let (view, catalog) = frozen.await?;
        let is_quick = view.keys_visited(&request) <= INLINE_RECORDS_MAX;
        let read_all = move || {
            let with_health = |kv: &KeyValue| {
                let mut instance = dns.read(kv)?;
                // A host's maintenance through Consul's API does not change the records that its agent writes.
                instance.healthy &= !catalog.is_failing(&kv.key);
                Some(instance)
            };
            view.range(&request).map(|range| range.kvs.iter().filter_map(with_health).collect())
        };
        if is_quick { self.member.verdict(read_all()) } else { self.member.run_bulk_read(read_all).await }
    }

    fn read(&self, kv: &KeyValue) -> Option<Instance> {
        let warn_once = |reason| {
            let mut warned = self.shared.warned.lock();
            if warned.len() < WARNINGS_MAX && warned.insert((kv.mod_revision(), crc32fast::hash(&kv.key))) {
                warn!("DNS: {}", Unreadable { key: kv.key.to_vec(), reason });
            }
        };
        registry::read(&kv.key, &kv.value).map_err(warn_once).ok()
    }
}
