//! Which cluster version each command needs.
//!
//! The matches name every kind and every field, so a new one does not compile until it has been given a version here.

use crate::core::error::ApiError;
use crate::core::proto::store::{Command, LeaseClockStep, Skip, auth_change::Change, command::Action};
use crate::core::proto::znode::command::Kind;

impl Command {
    /// The oldest version of the protocol whose members all apply this command as this release does.
    pub fn version_needed(&self) -> u32 {
        let Self { action, caller: _, quota_bytes: _, proposer: _, version: _ } = self;
        action.as_ref().map_or(1, Action::version_needed)
    }

    /// Names the version that it needs, unless the cluster has yet to reach that.
    pub fn for_cluster(mut self, cluster_version: impl FnOnce() -> u32) -> Result<Self, ApiError> {
        match self.version_needed() {
            1 => {}
            needed if needed <= cluster_version() => self.version = needed,
            needed => return Err(ApiError::NeedsClusterVersion(needed)),
        }
        Ok(self)
    }

    /// False for a command of a later release. Refusing it would leave this member behind those that apply it.
    pub fn is_known_to(&self, protocol: u32) -> bool {
        let has_known_kind = match &self.action {
            Some(Action::Auth(auth)) => auth.change.is_some(),
            Some(Action::Znodes(znodes)) => znodes.kind.is_some(),
            action => action.is_some(),
        };
        has_known_kind && self.version.max(self.version_needed()) <= protocol
    }
}

impl Action {
    fn version_needed(&self) -> u32 {
        match self {
            Self::Put(_) | Self::DeleteRange(_) | Self::Txn(_) | Self::Compact(_) | Self::Alarm(_) => 1,
            Self::LeaseGrant(_) | Self::LeaseRevoke(_) | Self::LeaseRenew(_) | Self::Login(_) => 1,
            Self::LeaseClockStep(LeaseClockStep { elapsed_ms: _, renewals_seen: _, znode_renewals_seen: _ }) => 1,
            Self::Skip(Skip { wall_clock_ms: _ }) => 2,
            Self::MemberDiffers(_) => 2,
            Self::Auth(auth) => auth.change.as_ref().map_or(1, Change::version_needed),
            Self::Znodes(znodes) => znodes.kind.as_ref().map_or(1, Kind::version_needed),
        }
    }
}

impl Change {
    fn version_needed(&self) -> u32 {
        match self {
            Self::Enable(_) | Self::Disable(_) => 1,
            Self::AddUser(_) | Self::DeleteUser(_) | Self::SetPassword(_) => 1,
            Self::AddRole(_) | Self::DeleteRole(_) | Self::GrantRole(_) | Self::RevokeRole(_) => 1,
            Self::GrantPermission(_) | Self::RevokePermission(_) => 1,
        }
    }
}

impl Kind {
    fn version_needed(&self) -> u32 {
        match self {
            Self::Writes(_) | Self::Connect(_) | Self::Renew(_) | Self::Import(_) | Self::AuditMark(_) => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(action: Action) -> Command {
        Command { action: Some(action), ..Command::default() }
    }

    #[test]
    fn a_new_command_waits_for_the_cluster_and_stops_an_older_member() {
        let (old, new) = (command(Action::Put(Default::default())), command(Action::MemberDiffers(Default::default())));
        assert_eq!(old.clone().for_cluster(|| 1).as_ref(), Ok(&old));
        assert_eq!(new.clone().for_cluster(|| 1), Err(ApiError::NeedsClusterVersion(2)));
        let new = new.for_cluster(|| 2).unwrap();
        assert!(new.version == 2 && new.is_known_to(2) && !new.is_known_to(1));
        // A later release has given a put another field, or has a kind that this one cannot decode.
        assert!(!Command { version: 3, ..old }.is_known_to(2));
        assert!(!Command::default().is_known_to(2) && !command(Action::Auth(Default::default())).is_known_to(2));
    }
}
