//! The quota in force: the configured one, or less if the disk of any voter has no room for that.
//!
//! It travels in each command, so the store raises and ends NOSPACE for a disk just as it does for the flag.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;
use prost::Message;
use tracing::warn;

use super::Node;
use crate::core::MemberId;
use crate::core::error::ApiError;
use crate::core::proposals::Priority;
use crate::core::proto::etcd::{AlarmRequest, AlarmType, PutRequest};
use crate::core::proto::store::{Command, DiskQuota, Identity, PeerQuery, command::Action, peer_query};
use crate::core::proto::znode::{self, command::Kind, step};
use crate::engine::env::Runtime;
use crate::engine::fault::Fault;
use crate::engine::task::within;

/// A voter repeats what its disk allows this often, in heartbeats. Its word lapses after ten times as long.
const REPEAT_HEARTBEATS: u32 = 5;
/// A larger command is worth a look at the state, even before this member has noticed the alarm.
const SMALL_COMMAND_BYTES_MAX: usize = 4 << 10;

#[derive(Default)]
pub struct DiskQuotas {
    /// What each member's disk allows, and until when that counts.
    known: Mutex<BTreeMap<MemberId, (u64, Duration)>>,
    is_alarm_raised: AtomicBool,
}

struct Shortage {
    is_alarm_raised: bool,
}

impl<R: Runtime> Node<R> {
    /// Also returns the member whose quota it is.
    pub(super) fn quota(&self) -> (u64, MemberId) {
        let configured = (self.config().quota_bytes, self.engine().id());
        let known = self.0.disk_quotas.known.lock();
        let lower = known.iter().filter(|&(_, &(bytes, until))| bytes < configured.0 && R::now() < until);
        lower.map(|(&member, &(bytes, _))| (bytes, member)).min().unwrap_or(configured)
    }

    pub(super) fn note_disk_quota(&self, DiskQuota { member, quota_bytes }: DiskQuota) {
        let (now, mut known) = (R::now(), self.0.disk_quotas.known.lock());
        let until = if member == self.engine().id() { Duration::MAX } else { now + 10 * self.repeat_interval() };
        known.retain(|_, &mut (_, until)| now < until);
        known.insert(member, (quota_bytes, until));
    }

    pub(super) async fn run_quota(self) -> Result<(), Fault> {
        let (engine, configured) = (self.engine(), self.config().quota_bytes);
        let (mut told, mut was_near) = (configured, false);
        loop {
            let snapshot_bytes_max = engine.snapshot_bytes_max().get();
            let sizes = self.read(|store| Ok((store.size_bytes(), store.snapshot_bytes()))).await;
            let Ok((size_bytes, snapshot_bytes)) = sizes else { return Ok(()) };
            let allowed = (u128::from(snapshot_bytes_max) * u128::from(size_bytes) / u128::from(snapshot_bytes)) as u64;
            let is_near = allowed < configured && size_bytes >= allowed / 5 * 4;
            if is_near && !std::mem::replace(&mut was_near, true) {
                warn!("the disk has room to compact {allowed} bytes of data, and there are {size_bytes}");
            }
            was_near &= size_bytes >= allowed / 2;

            // A learner that is too small only stays behind.
            let member_entries = engine.recorded_member_entries();
            let is_voter =
                member_entries.iter().any(|member_entry| member_entry.id == engine.id() && !member_entry.learner);
            let own = DiskQuota { member: engine.id(), quota_bytes: if is_voter { allowed } else { u64::MAX } };
            self.note_disk_quota(own);
            if std::mem::replace(&mut told, own.quota_bytes).min(own.quota_bytes) < configured {
                self.tell(member_entries.iter().map(|member_entry| member_entry.id), own).await;
            }
            self.follow_quota().await;

            let has_moved = |max: &u64| max.abs_diff(snapshot_bytes_max) > snapshot_bytes_max / 16;
            within::<R, _>(self.repeat_interval(), engine.snapshot_bytes_max().wait_until(has_moved)).await;
        }
    }

    fn repeat_interval(&self) -> Duration {
        REPEAT_HEARTBEATS * self.engine().config().timing.heartbeat
    }

    async fn tell(&self, members: impl Iterator<Item = MemberId>, own: DiskQuota) {
        let engine = self.engine();
        let peer_query = PeerQuery { kind: Some(peer_query::Kind::DiskQuota(own)) }.encode_to_vec();
        let peers = members.filter(|&member| member != engine.id() && engine.config().protocol >= 2);
        join_all(peers.map(|peer| engine.ask(peer, peer_query.clone().into(), engine.config().timing.heartbeat))).await;
    }

    /// Ends the alarm even if no client writes, and keeps the snapshot small enough to send to every voter.
    async fn follow_quota(&self) {
        let (engine, (quota_bytes, member)) = (self.engine(), self.quota());
        let state = engine.read(|keyspace| {
            let (store, freed_bytes) = (keyspace.store(), keyspace.freed_bytes_since_snapshot());
            let is_too_large = store.size_bytes() + freed_bytes > quota_bytes && freed_bytes > store.size_bytes() / 8;
            (store.alarms().is_raised(AlarmType::Nospace), store.can_end_nospace(quota_bytes), is_too_large)
        });
        let Ok((is_raised, can_end, is_too_large)) = state.await else { return };
        self.0.disk_quotas.is_alarm_raised.store(is_raised, Relaxed);
        if is_too_large && member != engine.id() {
            engine.request_snapshot();
        }
        // A member that has just started has yet to hear of the others' disks.
        let has_heard = R::now() >= self.0.started + 2 * self.repeat_interval();
        if let Some(term) = engine.leading_term().filter(|_| can_end && has_heard) {
            // Any command ends it, and this one only lists the alarms.
            let listing = self.propose_as_leader(term, Action::Alarm(AlarmRequest::default()));
            within::<R, _>(self.repeat_interval(), listing).await;
        }
    }

    /// Under NOSPACE a write is refused here, since in the log it would take room all the same.
    pub(super) async fn check_space(&self, identity: &Identity, action: &Action) -> Result<(), ApiError> {
        let is_large = action.encoded_len() > SMALL_COMMAND_BYTES_MAX;
        let shortage = || {
            self.read(|store| {
                let quota_bytes = self.quota().0;
                let is_alarm_raised = store.refuses_for_space(identity, action, quota_bytes);
                let is_short = is_alarm_raised || (is_large && store.would_pass_quota(identity, action, quota_bytes));
                Ok(is_short.then_some(Shortage { is_alarm_raised }))
            })
        };
        let seems_short = if self.0.disk_quotas.is_alarm_raised.load(Relaxed) {
            shortage().await?.is_some()
        } else {
            is_large && matches!(shortage().now_or_never(), Some(Ok(Some(_))))
        };
        if !seems_short {
            return Ok(());
        }
        // Another member may have answered the compaction that made room.
        Box::pin(self.catch_up(false)).await?;
        let Some(Shortage { is_alarm_raised }) = shortage().await? else { return Ok(()) };
        if !is_alarm_raised {
            Box::pin(self.raise_nospace()).await;
        }
        Err(ApiError::NoSpace)
    }

    /// A large write may find no room in the log, so an empty one with a quota of zero is refused in its place.
    async fn raise_nospace(&self) {
        let (action, caller) = (Some(Action::Put(PutRequest::default())), Some(Identity::member()));
        let command = Command { action, caller, quota_bytes: 0, proposer: self.quota().1, version: 0 };
        self.engine().propose(Priority::Urgent, command.encode_to_vec().into()).await.ok();
    }

    /// A session's writes keep their order only through the log, so under NOSPACE they go there without their data.
    /// A quota of zero makes sure that they are refused.
    pub(super) fn drop_refused_data(&self, command: &mut Command) {
        let Command { action: Some(action @ Action::Znodes(_)), quota_bytes, .. } = command else { return };
        let is_refused = || self.read(|store| Ok(store.refuses_for_space(&Identity::member(), action, *quota_bytes)));
        if action.encoded_len() > SMALL_COMMAND_BYTES_MAX
            && is_refused().now_or_never() == Some(Ok(true))
            && let Action::Znodes(znode::Command { kind: Some(Kind::Writes(writes)) }) = action
        {
            for step in writes.writes.iter_mut().flat_map(|write| &mut write.steps) {
                match &mut step.kind {
                    Some(step::Kind::Create(create)) => create.data = None,
                    Some(step::Kind::SetData(set)) => set.data = None,
                    _ => {}
                }
            }
            *quota_bytes = 0;
        }
    }
}
