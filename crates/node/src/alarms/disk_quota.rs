//! Works out the quota that this member's disk allows and reports it to the other members. Also clears NOSPACE once
//! there is enough space again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_log::MemberId;
use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::proto::etcd::{AlarmRequest, AlarmType};
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{DiskQuota, PeerQuery, peer_query};
use tracing::warn;

use crate::alarms::quota::Quota;
use crate::member::Member;
use crate::member::proposer::Proposer;

/// The background task that keeps the quota within what every voter's disk allows.
#[derive(Clone)]
pub struct DiskQuotaReports<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) quota: Arc<Quota<R>>,
}

impl<R: Runtime> DiskQuotaReports<R> {
    pub async fn run(self) -> Result<(), Fault> {
        let (engine, configured) = (self.member.engine(), self.quota.configured_bytes);
        let (mut told, mut was_near) = (configured, false);
        loop {
            let snapshot_bytes_max = engine.snapshot_bytes_max().get();
            let sizes = self.member.read(|store| Ok((store.size_bytes(), store.snapshot_bytes()))).await;
            let Ok((size_bytes, snapshot_bytes)) = sizes else { return Ok(()) };
            let allowed = (u128::from(snapshot_bytes_max) * u128::from(size_bytes) / u128::from(snapshot_bytes)) as u64;
            let is_near = allowed < configured && size_bytes >= allowed / 5 * 4;
            if is_near && !std::mem::replace(&mut was_near, true) {
                warn!("the disk has room to compact {allowed} bytes of data, and there are {size_bytes}");
            }
            was_near &= size_bytes >= allowed / 2;

            // A learner's disk does not limit the quota: if it is too small, only that learner falls behind.
            let members = engine.recorded_members();
            let is_voter = members.iter().any(|member| member.id() == engine.id() && !member.learner);
            let own = DiskQuota { member: engine.id().0, quota_bytes: if is_voter { allowed } else { u64::MAX } };
            self.quota.note_disk_quota(own);
            if std::mem::replace(&mut told, own.quota_bytes).min(own.quota_bytes) < configured {
                self.report_to(members.iter().map(|member| member.id()), own).await;
            }
            self.follow_quota().await;

            let has_moved = |max: &u64| max.abs_diff(snapshot_bytes_max) > snapshot_bytes_max / 16;
            within::<R, _>(self.quota.repeat_interval(), engine.snapshot_bytes_max().wait_until(has_moved)).await;
        }
    }

    async fn report_to(&self, members: impl Iterator<Item = MemberId>, own: DiskQuota) {
        let engine = self.member.engine();
        let query = PeerQuery { kind: Some(peer_query::Kind::DiskQuota(own)) }.encode_to_vec();
        let peers = members.filter(|&member| member != engine.id() && engine.config().protocol >= 2);
        join_all(peers.map(|peer| engine.ask(peer, query.clone().into(), engine.config().timing.heartbeat))).await;
    }

    /// Clears NOSPACE even if no client writes, and keeps the snapshot small enough to send to every voter.
    async fn follow_quota(&self) {
        let (engine, (quota_bytes, member)) = (self.member.engine(), self.quota.in_force());
        let state = engine.read(|state| {
            let (store, freed_bytes) = (state.store(), state.freed_bytes_since_snapshot());
            let is_too_large = store.size_bytes() + freed_bytes > quota_bytes && freed_bytes > store.size_bytes() / 8;
            (store.alarms().is_raised(AlarmType::Nospace), store.can_end_nospace(quota_bytes), is_too_large)
        });
        let Ok((is_raised, can_end, is_too_large)) = state.await else { return };
        self.quota.is_alarm_raised.store(is_raised, Relaxed);
        if is_too_large && member != engine.id() {
            engine.request_snapshot();
        }
        // A member that has just started has not yet received the other members' disk quotas.
        let has_heard = R::now() >= self.member.started + 2 * self.quota.repeat_interval();
        if let Some(term) = engine.leading_term().filter(|_| can_end && has_heard) {
            // Applying any command clears the alarm, so propose a harmless one that only lists the alarms.
            let listing = self.proposer.propose_as_leader(term, Action::Alarm(AlarmRequest::default()));
            within::<R, _>(self.quota.repeat_interval(), listing).await;
        }
    }
}
