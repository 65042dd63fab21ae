//! The overview of the whole cluster, as far as this member can see it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all};
use prost::Message;
use quorate_log::MemberId;
use quorate_log::proto::raft::MemberInfo;
use quorate_log::versions::RELEASE;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::auth::Privilege;
use quorate_state::cluster::diagnosis;
use quorate_state::datacenters::warnings;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::proto::etcd::AlarmType;
use quorate_state::proto::own::{Certificate, Finding, Member, OverviewRequest, OverviewResponse, Vitals};
use quorate_state::proto::store::peer_query::Kind;
use quorate_state::proto::store::{PeerQuery, VitalsQuery};
use quorate_state::services::{hosts, outages, status};

use crate::alarms::quota::Quota;
use crate::auth::logins::Logins;
use crate::cluster::meters::Meters;
use crate::datacenters::Datacenters;
use crate::discovery::DnsConfig;
use crate::member;
use crate::member::Caller;

/// The TLS certificates that this member is configured to present.
pub trait Certificates: std::fmt::Debug + Send + Sync {
    /// Returns each certificate's file and its expiry time, in seconds since 1970. This call blocks.
    fn expiries(&self) -> Vec<(String, i64)>;
}

/// Gathers the cluster overview that `quorate status` shows.
#[derive(Clone)]
pub struct Overview<R: Runtime> {
    pub(crate) member: Arc<member::Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) quota: Arc<Quota<R>>,
    pub(crate) meters: Meters<R>,
    pub(crate) datacenters: Datacenters<R>,
    pub(crate) certificates: Option<Arc<dyn Certificates>>,
    pub(crate) dns: Option<DnsConfig>,
}

impl<R: Runtime> Overview<R> {
    pub async fn overview(&self, caller: &Caller, _: OverviewRequest) -> Result<OverviewResponse, ApiError> {
        let (engine, requester) = (self.member.engine(), self.logins.identify(caller).await?);
        self.logins.check_privilege(&requester.identity, Privilege::Root).await?;
        let time_limit = 2 * engine.config().timing.election;
        let members = join_all(
            self.known_members()
                .into_iter()
                .map(|member| self.vitals_of(MemberId(member.id), time_limit).map(|vitals| (member, vitals))),
        );
        let (members, caught_up) = join(members, within::<R, _>(time_limit, self.member.catch_up(false))).await;
        // Check for root again: a member that has just started learns only now whether auth is on.
        let alarms = self
            .logins
            .read_as(&requester.identity, Privilege::Root, |store| store.alarms().list(AlarmType::None))
            .await?;
        let overview = OverviewResponse {
            header: self.member.header_without_revision(),
            has_quorum: caught_up == Some(Ok(())),
            first_term: engine.first_term().0,
            members: diagnosis::with_roles_and_lag(members),
            alarms,
            corrupt_stops_all: self.member.read(|store| Ok(store.alarms().stops_all())).await?,
            findings: Vec::new(),
            cluster_version: engine.applied().cluster_version,
        };
        let mut findings = diagnosis::findings(&overview);
        if engine.status().get().ready {
            if overview.has_quorum {
                findings.extend(warnings::findings(&self.datacenters.statuses().await.unwrap_or_default()));
                findings.extend(self.service_findings().await.unwrap_or_default());
            }
            return Ok(OverviewResponse { findings, ..overview });
        }
        // This member's state may predate auth being turned on, so reveal no more than the health checks do.
        findings.truncate(1);
        findings
            .push(engine.repair_obstacle().as_deref().map_or_else(diagnosis::not_caught_up, diagnosis::cannot_rebuild));
        let OverviewResponse { header, first_term, .. } = overview;
        Ok(OverviewResponse { header, first_term, findings, ..OverviewResponse::default() })
    }

    /// Finds problems with services and hosts. The caller must be known to be root, and the member caught up.
    async fn service_findings(&self) -> Result<Vec<Finding>, ApiError> {
        let view = self.member.read_data(|store| Ok(store.view().clone())).await?;
        let find = move || Ok::<_, StoreError>(outages::findings(&status::services(&view, None)?, &hosts::all(&view)?));
        self.member.run_bulk_read(find).await
    }

    fn known_members(&self) -> Vec<Member> {
        let named = self.member.members_with_datacenters();
        let member = |MemberInfo { id, learner, .. }| {
            let profile = named.iter().find(|member| member.id == id).cloned();
            Member { id, is_learner: learner, ..profile.unwrap_or_default() }
        };
        let mut members: Vec<_> = self.member.engine().recorded_members().into_iter().map(member).collect();
        members.sort_by_key(Member::label);
        members
    }

    pub(crate) async fn vitals_of(&self, member: MemberId, time_limit: Duration) -> Option<Vitals> {
        if self.member.engine().id() == member {
            return self.vitals().await.ok();
        }
        let query = PeerQuery { kind: Some(Kind::Vitals(VitalsQuery {})) }.encode_to_vec().into();
        Vitals::decode(self.member.engine().ask(member, query, time_limit).await?).ok()
    }

    fn expiries(self) -> BoxFuture<'static, Vec<(String, i64)>> {
        R::blocking(move || self.certificates.as_ref().map(|all| all.expiries()).unwrap_or_default()).boxed()
    }

    pub(crate) async fn vitals(&self) -> Result<Vitals, ApiError> {
        let (engine, expiries) = (self.member.engine(), self.clone().expiries().await);
        let (stats, now) = (self.meters.stats().await?, R::wall_clock().as_secs() as i64);
        let (status, applied) = (engine.status().get(), engine.applied().last.unwrap_or_default().index());
        Ok(Vitals {
            disk_sets_quota: matches!(self.quota.in_force(), (bytes, id) if id == engine.id() && bytes < self.quota.configured_bytes),
            store_fills_memory: self.member.store_fills_memory(),
            release: RELEASE.to_owned(),
            protocol: engine.config().protocol,
            uptime_ms: (R::now() - self.member.started).as_millis() as u64,
            term: status.term.0,
            leader: status.leader.unwrap_or(MemberId(0)).0,
            is_repairing: engine.is_repairing(),
            committed: engine.committed().max(applied).0,
            applied: applied.0,
            matched: engine.matched().into_iter().map(|(member, index)| (member.0, index.0)).collect(),
            revision: stats.revision.0,
            keys: stats.keys as u64,
            leases: stats.leases as u64,
            znodes: stats.znodes as u64,
            size_bytes: stats.size_bytes,
            quota_bytes: self.quota.in_force().0,
            requests: stats.requests,
            request_micros: stats.request_time.as_micros() as u64,
            sync_micros: engine.recent_sync_time().as_micros() as u64,
            dns_address: self.dns.as_ref().map(|dns| dns.address.to_string()).unwrap_or_default(),
            dns_domain: self.dns.as_ref().map(|dns| dns.domain.to_string()).unwrap_or_default(),
            diverged_folders: engine.diverged_folders().await,
            certificates: expiries
                .into_iter()
                .map(|(file, end)| Certificate { file, seconds_left: end - now })
                .collect(),
        })
    }
}
