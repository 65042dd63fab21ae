//! The whole cluster at a glance, as far as this member can see it.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all};
use prost::Message;

use super::{Caller, Node};
use crate::core::diagnosis;
use crate::core::error::ApiError;
use crate::core::proto::etcd::AlarmType;
use crate::core::proto::own::{Certificate, Member, OverviewRequest, OverviewResponse, Vitals};
use crate::core::proto::raft::MemberEntry;
use crate::core::proto::store::{PeerQuery, VitalsQuery, peer_query::Kind};
use crate::core::store::auth::Rank;
use crate::core::versions::RELEASE;
use crate::engine::env::Runtime;
use crate::engine::task::within;

/// The certificates that this member has been given to show.
pub trait Certificates: std::fmt::Debug + Send + Sync {
    /// Each one's file, and its end in seconds since 1970. It blocks.
    fn expiries(&self) -> Vec<(String, i64)>;
}

impl<R: Runtime> Node<R> {
    pub async fn overview(&self, caller: &Caller, _: OverviewRequest) -> Result<OverviewResponse, ApiError> {
        let (engine, identity) = (self.engine(), self.identify(caller).await?);
        self.check_rank(&identity, Rank::Root).await?;
        let patience = 2 * engine.config().timing.election;
        let members = join_all(
            self.known_members()
                .into_iter()
                .map(|member| self.vitals_of(member.id, patience).map(|vitals| (member, vitals))),
        );
        let (members, caught_up) = join(members, within::<R, _>(patience, self.catch_up(false))).await;
        // A member that has just started learns only now whether auth is on.
        let alarms = self.read_as(&identity, Rank::Root, |store| store.alarms().list(AlarmType::None)).await?;
        let overview = OverviewResponse {
            header: self.bare_header(),
            has_quorum: caught_up == Some(Ok(())),
            first_term: engine.first_term(),
            members: diagnosis::place(members),
            alarms,
            corrupt_stops_all: self.read(|store| Ok(store.alarms().stops_all())).await?,
            findings: Vec::new(),
            cluster_version: engine.applied().cluster_version,
        };
        let mut findings = diagnosis::findings(&overview);
        if engine.status().get().ready {
            if overview.has_quorum {
                findings.extend(self.service_findings().await.unwrap_or_default());
            }
            return Ok(OverviewResponse { findings, ..overview });
        }
        // Its state may be from before auth was turned on, so it tells no more than its health checks do.
        findings.truncate(1);
        findings.push(diagnosis::not_caught_up());
        let OverviewResponse { header, first_term, .. } = overview;
        Ok(OverviewResponse { header, first_term, findings, ..OverviewResponse::default() })
    }

    fn known_members(&self) -> Vec<Member> {
        let named = self.members_with_datacenters();
        let member = |MemberEntry { id, learner, .. }| {
            let profile = named.iter().find(|member| member.id == id).cloned();
            Member { id, is_learner: learner, ..profile.unwrap_or_default() }
        };
        let mut members: Vec<_> = self.engine().recorded_member_entries().into_iter().map(member).collect();
        members.sort_by_key(Member::label);
        members
    }

    pub(super) async fn vitals_of(&self, member: u64, patience: Duration) -> Option<Vitals> {
        if member == self.engine().id() {
            return self.vitals().await.ok();
        }
        let peer_query = PeerQuery { kind: Some(Kind::Vitals(VitalsQuery {})) }.encode_to_vec().into();
        Vitals::decode(self.engine().ask(member, peer_query, patience).await?).ok()
    }

    fn expiries(self) -> BoxFuture<'static, Vec<(String, i64)>> {
        R::blocking(move || self.config().certificates.as_ref().map(|all| all.expiries()).unwrap_or_default()).boxed()
    }

    pub(super) async fn vitals(&self) -> Result<Vitals, ApiError> {
        let (engine, expiries) = (self.engine(), self.clone().expiries().await);
        let (stats, now) = (self.stats().await?, R::wall_clock().as_secs() as i64);
        let (status, applied) = (engine.status().get(), engine.applied().last.unwrap_or_default().index);
        Ok(Vitals {
            disk_sets_quota: matches!(self.quota(), (bytes, id) if id == engine.id() && bytes < self.config().quota_bytes),
            store_fills_memory: self.store_fills_memory(),
            release: RELEASE.to_owned(),
            protocol: engine.config().protocol,
            uptime_ms: (R::now() - self.0.started).as_millis() as u64,
            term: status.term,
            leader: status.leader.unwrap_or(0),
            is_repairing: engine.is_repairing(),
            committed: engine.committed().max(applied),
            applied,
            matched: engine.matched(),
            revision: stats.revision,
            keys: stats.keys as u64,
            leases: stats.leases as u64,
            znodes: stats.znodes as u64,
            size_bytes: stats.size_bytes,
            quota_bytes: self.quota().0,
            requests: stats.requests,
            request_micros: stats.request_time.as_micros() as u64,
            sync_micros: engine.recent_sync_time().as_micros() as u64,
            dns_address: self.config().dns.as_ref().map(|dns| dns.address.to_string()).unwrap_or_default(),
            dns_domain: self.config().dns.as_ref().map(|dns| dns.domain.to_string()).unwrap_or_default(),
            diverged_folders: engine.diverged_folders().await,
            certificates: expiries
                .into_iter()
                .map(|(file, end)| Certificate { file, seconds_left: end - now })
                .collect(),
        })
    }
}
