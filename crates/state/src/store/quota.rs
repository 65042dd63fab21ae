//! The size of the state, and how the quota raises and clears the NOSPACE alarm.

use prost::Message;
use quorate_log::MemberId;

use crate::Store;
use crate::command::QuotaEffect;
use crate::error::ApiError;
use crate::proto::etcd::AlarmType;
use crate::proto::store::command::Action;
use crate::proto::store::{Command, Identity};

/// The size of an empty store. It is not zero, since Kubernetes takes a size of zero for a fault.
const EMPTY_STORE_BYTES: u64 = 4096;

impl Store {
    /// The size that counts against the quota. It is the same on every member, whatever their files look like.
    pub fn size_bytes(&self) -> u64 {
        EMPTY_STORE_BYTES + self.sections().iter().map(|section| section.size_bytes()).sum::<u64>()
    }

    /// About how much memory the store takes, not counting its files.
    pub fn memory_bytes(&self) -> u64 {
        let held: u64 = self.sections().iter().map(|section| section.memory_bytes()).sum();
        // Cap the estimate: memory that a compaction freed is released only by later commands, so it must not keep them
        // from being admitted.
        held.min(4 * self.size_bytes())
    }

    /// A snapshot's estimated size. It exceeds [`size_bytes`](Self::size_bytes), since a snapshot has each key twice.
    pub fn snapshot_bytes(&self) -> u64 {
        self.size_bytes() + self.keys.index_row_bytes()
    }

    /// Raises NOSPACE if the command would exceed its quota. Fails if NOSPACE refuses the whole command, and returns
    /// false if its section has to refuse the writes that add data.
    pub(super) fn check_quota(&mut self, command: &Command, action: &Action) -> Result<bool, ApiError> {
        let growth = action.growth();
        if growth == QuotaEffect::None {
            return Ok(true);
        }
        // The quota may have been increased since the alarm was raised.
        self.clear_nospace_if_under_quota(command.quota_bytes);
        if self.size_bytes() + command.encoded_len() as u64 > command.quota_bytes {
            self.alarms.raise_over_quota(MemberId(command.proposer));
        }
        let is_within_quota = !self.alarms.is_raised(AlarmType::Nospace);
        if is_within_quota || growth == QuotaEffect::EachWrite { Ok(is_within_quota) } else { Err(ApiError::NoSpace) }
    }

    pub(super) fn clear_nospace_if_under_quota(&mut self, quota_bytes: u64) {
        if self.alarms.is_raised(AlarmType::Nospace) && self.is_well_under_quota(quota_bytes) {
            self.alarms.clear_over_quota();
        }
    }

    /// Whether the next command with a quota of `quota_bytes` would clear a NOSPACE alarm.
    pub fn can_end_nospace(&self, quota_bytes: u64) -> bool {
        self.is_well_under_quota(quota_bytes) && self.alarms.nospace().any(|by_hand| !by_hand)
    }

    /// Whether a NOSPACE alarm that is already raised would refuse the action now, and no other check would first.
    pub fn refuses_for_space(&self, caller: &Identity, action: &Action, quota_bytes: u64) -> bool {
        self.alarms.nospace().any(|by_hand| by_hand || !self.is_well_under_quota(quota_bytes))
            && self.is_held_to_quota(caller, action)
    }

    /// Whether the action would raise NOSPACE.
    pub fn would_pass_quota(&self, caller: &Identity, action: &Action, quota_bytes: u64) -> bool {
        self.size_bytes() + action.encoded_len() as u64 > quota_bytes && self.is_held_to_quota(caller, action)
    }

    fn is_held_to_quota(&self, caller: &Identity, action: &Action) -> bool {
        action.grows()
            && !self.alarms.stops_all()
            && self.access(caller).and_then(|access| access.check_action(action)).is_ok()
    }

    fn is_well_under_quota(&self, quota_bytes: u64) -> bool {
        self.size_bytes() < quota_bytes / 5 * 4
    }
}
