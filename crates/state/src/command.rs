//! The responses to commands, and how the quota, the alarms and the cluster version affect each kind of command.
//!
//! The matches name every kind of command, so a new kind does not compile until each of them handles it.

use crate::consul::outcome::Outcome;
use crate::consul::refusal::Refusal;
use crate::error::ApiError;
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::{
    AlarmResponse, CompactionResponse, DeleteRangeResponse, LeaseGrantResponse, LeaseKeepAliveResponse,
    LeaseRevokeResponse, PutResponse, ResponseHeader, TxnResponse,
};
use crate::proto::store::auth_change::Change;
use crate::proto::store::command::Action;
use crate::proto::store::{ClockStep, Command, Identity, Skip};
use crate::proto::znode::Link;
use crate::proto::znode::command::Kind;

/// What applying a command returns.
#[derive(Clone, Debug, PartialEq)]
pub enum Response {
    Put(PutResponse),
    DeleteRange(DeleteRangeResponse),
    Txn(TxnResponse),
    Compact(CompactionResponse),
    LeaseGrant(LeaseGrantResponse),
    LeaseRevoke(LeaseRevokeResponse),
    LeaseRenew(LeaseKeepAliveResponse),
    Alarm(AlarmResponse),
    Auth(Option<ResponseHeader>),
    /// A ZooKeeper session has a new connection, which this identifies.
    SessionConnected(Link),
    Consul(Result<Outcome, Refusal>),
    Done,
}

impl Response {
    /// Adds the header to a response from a section other than the keys, since only the keys know the revision.
    pub(crate) fn with_header(mut self, header: Option<ResponseHeader>) -> Self {
        match &mut self {
            Self::LeaseGrant(response) => response.header = header,
            Self::LeaseRevoke(response) => response.header = header,
            Self::LeaseRenew(response) => response.header = header,
            Self::Alarm(response) => response.header = header,
            Self::Auth(own) => *own = header,
            _ => {}
        }
        self
    }
}

/// Whether a command adds to the state, and so what NOSPACE does to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaEffect {
    None,
    /// The command adds to the state, and NOSPACE refuses it as a whole.
    Whole,
    /// The command is applied under NOSPACE, and its section refuses each write in it that adds something.
    EachWrite,
}

impl Command {
    pub fn skip(wall_clock_ms: u64) -> Self {
        let action = Some(Action::Skip(Skip { wall_clock_ms }));
        let command = Self { action, caller: Some(Identity::member()), ..Self::default() };
        Self { version: command.version_needed(), ..command }
    }

    /// The oldest version of the protocol whose members all apply this command as this release does.
    pub fn version_needed(&self) -> u32 {
        let Self { action, caller: _, quota_bytes: _, proposer: _, version: _ } = self;
        action.as_ref().map_or(1, Action::version_needed)
    }

    /// Stamps the command with the cluster version that it needs. Fails if the cluster has yet to reach that version.
    pub fn for_cluster(mut self, cluster_version: impl FnOnce() -> u32) -> Result<Self, ApiError> {
        match self.version_needed() {
            1 => {}
            needed if needed <= cluster_version() => self.version = needed,
            needed => return Err(ApiError::NeedsClusterVersion(needed)),
        }
        Ok(self)
    }

    /// Whether a member of `protocol` can apply the command, which is false for a command of a later release. Merely
    /// refusing such a command would leave this member behind those that apply it.
    pub fn is_known_to(&self, protocol: u32) -> bool {
        let has_known_kind = match &self.action {
            Some(Action::Auth(auth)) => auth.change.is_some(),
            Some(Action::Znodes(znodes)) => znodes.kind.is_some(),
            Some(Action::Consul(consul)) => consul.kind.is_some(),
            action => action.is_some(),
        };
        has_known_kind && self.version.max(self.version_needed()) <= protocol
    }
}

impl Action {
    pub fn growth(&self) -> QuotaEffect {
        let is_put = |request: &Request| matches!(request, Request::RequestPut(_));
        match self {
            Self::Put(_) | Self::LeaseGrant(_) => QuotaEffect::Whole,
            Self::Txn(txn) if txn.any_operation(&is_put) => QuotaEffect::Whole,
            Self::Znodes(znodes) if znodes.grows() => QuotaEffect::EachWrite,
            Self::Consul(consul) if consul.grows() => QuotaEffect::Whole,
            Self::Consul(_) | Self::Txn(_) | Self::Znodes(_) | Self::DeleteRange(_) | Self::Compact(_) => {
                QuotaEffect::None
            }
            Self::LeaseRevoke(_) | Self::LeaseRenew(_) | Self::ClockStep(_) | Self::Auth(_) | Self::Login(_) => {
                QuotaEffect::None
            }
            Self::Alarm(_) | Self::MemberDiffers(_) | Self::ComparisonMark(_) | Self::Skip(_) => QuotaEffect::None,
        }
    }

    pub fn grows(&self) -> bool {
        self.growth() != QuotaEffect::None
    }

    /// Whether the action is applied even while CORRUPT has stopped all members.
    pub(crate) fn applies_while_corrupt(&self) -> bool {
        match self {
            Self::Alarm(_) | Self::MemberDiffers(_) | Self::ComparisonMark(_) | Self::Skip(_) => true,
            Self::ClockStep(_) | Self::LeaseRenew(_) => true,
            // Whoever is to disarm the alarm has to log in first.
            Self::Auth(_) | Self::Login(_) => true,
            Self::Put(_) | Self::DeleteRange(_) | Self::Txn(_) | Self::Compact(_) => false,
            Self::LeaseGrant(_) | Self::LeaseRevoke(_) | Self::Znodes(_) | Self::Consul(_) => false,
        }
    }

    fn version_needed(&self) -> u32 {
        match self {
            Self::Put(_) | Self::DeleteRange(_) | Self::Txn(_) | Self::Compact(_) | Self::Alarm(_) => 1,
            Self::LeaseGrant(_) | Self::LeaseRevoke(_) | Self::LeaseRenew(_) | Self::Login(_) => 1,
            Self::ClockStep(ClockStep {
                elapsed_ms: _,
                renewals_seen: _,
                znode_renewals_seen: _,
                consul_renewals_seen: 0,
            }) => 1,
            Self::ClockStep(_) | Self::Consul(_) => 2,
            Self::Skip(Skip { wall_clock_ms: _ }) => 2,
            Self::MemberDiffers(_) | Self::ComparisonMark(_) => 2,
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
