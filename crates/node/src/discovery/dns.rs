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
use quorate_state::discovery::dns::{AnswerableQuery, Protocol, Subject};
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::{Instance, MEMBERS_SERVICE, Unreadable};
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::RangeRequest;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::own::Member;
use tracing::warn;

use super::DnsConfig;
use crate::cluster::overview::Overview;
use crate::keys::KvService;
use crate::member::{self, Requester};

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
    kv: KvService<R>,
    overview: Overview<R>,
    shared: Arc<Shared>,
}

struct Shared {
    config: DnsConfig,
    /// The local state includes every write that was acknowledged before this time.
    confirmed: Mutex<Option<Duration>>,
    /// When the other members were last queried, and the addresses of those that serve this domain.
    other_servers: tokio::sync::Mutex<Option<(Duration, Vec<IpAddr>)>>,
    warned: Mutex<BTreeSet<(Revision, u32)>>,
}

impl<R: Runtime> Dns<R> {
    pub(crate) fn start(
        member: Arc<member::Member<R>>,
        kv: KvService<R>,
        overview: Overview<R>,
        config: DnsConfig,
    ) -> Self {
        let (confirmed, other_servers, warned) = Default::default();
        let dns = Self { member, kv, overview, shared: Arc::new(Shared { config, confirmed, other_servers, warned }) };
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
        let query_to_answer = match AnswerableQuery::read(packet, protocol, domain, datacenter) {
            Ok(query_to_answer) => query_to_answer,
            Err(refusal) => return refusal,
        };
        let mut servers = vec![here];
        if query_to_answer.asks_for_name_servers() {
            servers.extend(
                self.other_servers().await.into_iter().filter(|other| here.is_loopback() || !other.is_loopback()),
            );
        }
        match self.instances(&query_to_answer.subject).await {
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

    async fn instances(&self, subject: &Subject) -> Result<Vec<Instance>, ApiError> {
        if !matches!(subject, Subject::Service { .. } | Subject::Node(_)) {
            return Ok(Vec::new());
        }
        let is_recent = || self.shared.confirmed.lock().is_some_and(|at| R::now() - at <= self.shared.config.stale_max);
        if !(self.confirm(QUORUM_TIMEOUT).await || is_recent()) || !self.member.engine().status().borrow().ready {
            return Err(ApiError::NoLeader);
        }
        let members = || self.member.members_with_datacenters().into_iter();
        match subject {
            Subject::Service { name, .. } if name != MEMBERS_SERVICE => self.registered(name).await,
            Subject::Node(_) => {
                Ok(members().filter_map(|member| Some(registry::instance_of(&member)?.with_id(member.name))).collect())
            }
            _ => Ok(members().filter_map(|member| registry::instance_of(&member)).collect()),
        }
    }

    async fn registered(&self, service: &str) -> Result<Vec<Instance>, ApiError> {
        let ((key, range_end), dns) = (registry::keys_of(service), self.clone());
        let request = RangeRequest { key, range_end, serializable: true, ..RangeRequest::default() };
        let kvs = self.kv.range_as(&Requester::member(), request).await?.kvs;
        let is_quick = kvs.len() <= INLINE_RECORDS_MAX;
        let read_all = move || Ok::<_, ApiError>(kvs.iter().filter_map(|kv| dns.read(kv)).collect());
        if is_quick { read_all() } else { self.member.run_bulk_read(read_all).await }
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
