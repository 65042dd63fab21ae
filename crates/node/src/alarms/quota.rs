//! The quota in force: the configured one, or a lower one if some voter's disk cannot hold that much.
//!
//! Each command carries it, so the store raises and clears NOSPACE for a small disk just as for the configured quota.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use prost::Message;
use quorate_log::MemberId;
use quorate_log::proposals::Priority;
use quorate_rt::Runtime;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::PutRequest;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, DiskQuota, Identity};
use quorate_state::proto::znode;
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::step;

use crate::member::Member;

/// How often a voter repeats its disk quota, in heartbeats. A report expires after ten such intervals.
const REPEAT_HEARTBEATS: u32 = 5;
/// A command above this size is checked against the quota even before this member has noticed a NOSPACE alarm.
const SMALL_COMMAND_BYTES_MAX: usize = 4 << 10;

/// Tracks the quota in force, and refuses writes that exceed it before they are proposed.
pub struct Quota<R: Runtime> {
    member: Arc<Member<R>>,
    pub configured_bytes: u64,
    /// The quota that each member's disk allows, and when that report expires.
    known: Mutex<BTreeMap<MemberId, (u64, Duration)>>,
    pub is_alarm_raised: AtomicBool,
}

struct Shortage {
    is_alarm_raised: bool,
}

impl<R: Runtime> Quota<R> {
    pub fn new(member: Arc<Member<R>>, configured_bytes: u64) -> Self {
        Self { member, configured_bytes, known: Mutex::default(), is_alarm_raised: AtomicBool::new(false) }
    }

    /// Returns the lowest quota that applies now, and the member that it comes from.
    pub(crate) fn in_force(&self) -> (u64, MemberId) {
        let configured = (self.configured_bytes, self.member.engine().id());
        let known = self.known.lock();
        let lower = known.iter().filter(|&(_, &(bytes, until))| bytes < configured.0 && R::now() < until);
        lower.map(|(&member, &(bytes, _))| (bytes, member)).min().unwrap_or(configured)
    }

    pub(crate) fn note_disk_quota(&self, DiskQuota { member, quota_bytes }: DiskQuota) {
        let (now, mut known) = (R::now(), self.known.lock());
        let until = if self.member.engine().id() == member { Duration::MAX } else { now + 10 * self.repeat_interval() };
        known.retain(|_, &mut (_, until)| now < until);
        known.insert(MemberId(member), (quota_bytes, until));
    }

    pub fn repeat_interval(&self) -> Duration {
        REPEAT_HEARTBEATS * self.member.engine().config().timing.heartbeat
    }

    /// Refuses a write under NOSPACE before it is proposed, since its log entry would take disk space all the same.
    pub(crate) async fn check_space(&self, identity: &Identity, action: &Action) -> Result<(), ApiError> {
        let is_large = action.encoded_len() > SMALL_COMMAND_BYTES_MAX;
        let shortage = || {
            self.member.read(|store| {
                let quota_bytes = self.in_force().0;
                let is_alarm_raised = store.refuses_for_space(identity, action, quota_bytes);
                let is_short = is_alarm_raised || (is_large && store.would_pass_quota(identity, action, quota_bytes));
                Ok(is_short.then_some(Shortage { is_alarm_raised }))
            })
        };
        let seems_short = if self.is_alarm_raised.load(Relaxed) {
            shortage().await?.is_some()
        } else {
            is_large && matches!(shortage().now_or_never(), Some(Ok(Some(_))))
        };
        if !seems_short {
            return Ok(());
        }
        // Catch up before refusing: a compaction acknowledged by another member may have freed space.
        Box::pin(self.member.catch_up(false)).await?;
        let Some(Shortage { is_alarm_raised }) = shortage().await? else { return Ok(()) };
        if !is_alarm_raised {
            Box::pin(self.raise_nospace()).await;
        }
        Err(ApiError::NoSpace)
    }

    /// Raises NOSPACE by proposing an empty put with a quota of zero, since the refused write may not fit in the log.
    async fn raise_nospace(&self) {
        let (action, caller) = (Some(Action::Put(PutRequest::default())), Some(Identity::member()));
        let command = Command { action, caller, quota_bytes: 0, proposer: self.in_force().1.0, version: 0 };
        self.member.engine().propose(Priority::Urgent, command.encode_to_vec().into()).await.ok();
    }

    /// Strips the data from large ZooKeeper writes under NOSPACE, and sets a quota of zero so that they are refused.
    /// They must still go through the log, since only that keeps a session's writes in order.
    pub(crate) fn drop_refused_data(&self, command: &mut Command) {
        let Command { action: Some(action @ Action::Znodes(_)), quota_bytes, .. } = command else { return };
        let is_refused =
            || self.member.read(|store| Ok(store.refuses_for_space(&Identity::member(), action, *quota_bytes)));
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
