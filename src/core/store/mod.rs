//! The replicated state: keys with their history, leases, alarms, users, roles and znodes.
//!
//! [`Store::apply`] is a pure function of the state and the command, and all or nothing.

mod alarms;
pub mod auth;
mod history;
mod image;
pub mod import;
mod index;
mod key_prefixes;
pub mod leases;
mod postponed;
mod range;
mod skip;
mod txn;
pub mod validate;
mod version;
mod view;
mod write;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use prost::Message;

use self::alarms::Alarms;
use self::auth::Auth;
pub use self::history::Archive;
pub use self::image::ImageWriter;
use self::index::Key;
use self::leases::Leases;
use self::postponed::Postponing;
pub use self::postponed::{Postponed, ReadAllowance};
pub use self::range::RangePieces;
pub use self::view::View;
use self::write::Space;
use super::error::{ApiError, StoreError};
use super::proto::etcd::{
    AlarmResponse, AlarmType, CompactionResponse, DeleteRangeResponse, LeaseGrantResponse, LeaseKeepAliveResponse,
    LeaseRevokeResponse, PutResponse, ResponseHeader, TxnResponse,
};
use super::proto::mvcc::KeyValue;
use super::proto::store::{Command, Identity, command::Action};
use super::proto::znode::Link;
use super::znode::{News, Znodes};
use super::{LeaseId, Revision};

/// What a change or a lease costs in a snapshot beside its key and value, roughly.
const CHANGE_OVERHEAD_BYTES: u64 = 64;
/// Kubernetes takes a size of zero for a fault.
const EMPTY_STORE_BYTES: u64 = 4096;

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
    /// A ZooKeeper session has a new connection.
    Linked(Link),
    Done,
}

#[derive(Default)]
pub struct Store {
    view: View,
    leases: Leases,
    alarms: Alarms,
    auth: Auth,
    znodes: Znodes,
    space: Space,
    /// The deleted keys still in the index, oldest first.
    deletions: VecDeque<(Revision, Key)>,
    /// It is there only while a command is being applied.
    postponing: Option<Postponing>,
    /// What the keys that are alive take in a snapshot's index.
    key_row_bytes: u64,
    /// Keys written and deleted since this store was loaded. They serve metrics, and are not replicated.
    pub puts_applied: u64,
    pub deletes_applied: u64,
}

pub fn size_of(kv: &KeyValue) -> u64 {
    (kv.key.len() + kv.value.len()) as u64 + CHANGE_OVERHEAD_BYTES
}

impl Store {
    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn alarms(&self) -> &Alarms {
        &self.alarms
    }

    pub fn znodes(&self) -> &Znodes {
        &self.znodes
    }

    /// While members disagree no session can be renewed, so that time does not count.
    pub fn times_znodes(&self) -> bool {
        !self.alarms.stops_all()
    }

    /// What has happened to znodes and sessions since the last call.
    pub fn take_znode_news(&mut self) -> impl Iterator<Item = News> + use<> {
        self.znodes.take_news()
    }

    /// The size held against the quota. It is the same on every member, whatever their files look like.
    pub fn size_bytes(&self) -> u64 {
        let history_bytes = self.space.written_bytes.saturating_sub(self.space.freed_bytes);
        EMPTY_STORE_BYTES + history_bytes + self.leases.len() as u64 * CHANGE_OVERHEAD_BYTES + self.znodes.size_bytes()
    }

    /// About what it takes outside its files.
    pub fn memory_bytes(&self) -> u64 {
        const LEASE_BYTES: usize = 256;
        let held = self.view.index.bytes() + self.view.history.memory_bytes() + self.leases.len() * LEASE_BYTES;
        // What a compaction has freed leaves only with later commands, which this must not keep from being admitted.
        (held as u64 + 2 * self.znodes.size_bytes()).min(4 * self.size_bytes())
    }

    /// The bytes that compactions have freed, ever.
    pub fn freed_bytes(&self) -> u64 {
        self.space.freed_bytes
    }

    /// With `answered` false, no client waits for the response, and parts of it may be left out.
    /// After damage the state may be half changed, and must not be used again.
    pub fn apply(&mut self, command: &Command, answered: bool) -> Result<Response, StoreError> {
        let action = command.action.as_ref().ok_or(ApiError::Invalid("unknown command"))?;
        self.sweep_deletions();
        if self.auth.is_enabled() {
            self.access(command.caller.as_ref().unwrap_or(&Identity::default()))?.check_action(action)?;
        }
        let has_room = match (self.admit(command, action), action) {
            // Each of its writes gets a verdict of its own.
            (Err(ApiError::NoSpace), Action::Znodes(_)) => false,
            (admitted, _) => admitted.map(|()| true)?,
        };
        let next_revision = self.view.revision + 1;
        let response = match action {
            Action::Put(put) => {
                self.leases.check_exists(put.lease)?;
                self.check_key_to_keep(put)?;
                Response::Put(self.put(put, next_revision, answered)?)
            }
            Action::DeleteRange(delete) => Response::DeleteRange(self.delete_range(delete, next_revision, answered)?),
            Action::Txn(txn) => Response::Txn(self.txn(txn, answered)?),
            Action::Compact(compaction) => Response::Compact(self.compact(compaction.revision)?),
            Action::LeaseGrant(grant) => {
                let (id, ttl) = (grant.id, self.leases.grant(grant.id, grant.ttl)?);
                Response::LeaseGrant(LeaseGrantResponse { header: self.view.header(), id, ttl, error: String::new() })
            }
            Action::LeaseRevoke(revoke) => {
                self.revoke(revoke.id)?;
                Response::LeaseRevoke(LeaseRevokeResponse { header: self.view.header() })
            }
            Action::LeaseRenew(renew) => {
                let ttl = self.leases.renew(renew.id).unwrap_or(0);
                Response::LeaseRenew(LeaseKeepAliveResponse { header: self.view.header(), id: renew.id, ttl })
            }
            Action::LeaseClockStep(step) => {
                self.leases.step(*step).into_iter().try_for_each(|id| self.revoke(id))?;
                if self.times_znodes() {
                    self.znodes.step(step.elapsed_ms, step.znode_renewals_seen);
                }
                Response::Done
            }
            Action::Alarm(request) => {
                Response::Alarm(AlarmResponse { header: self.view.header(), alarms: self.alarms.handle(request) })
            }
            Action::Auth(auth) => {
                self.auth.change(auth.change.as_ref().ok_or(ApiError::Invalid("unknown command"))?)?;
                Response::Auth(self.view.header())
            }
            Action::Login(_) => Response::Done,
            Action::Skip(skip) => self.skip(*skip).map(|()| Response::Done)?,
            Action::MemberDiffers(differs) => {
                self.alarms.raise_for_differing(differs.member);
                Response::Done
            }
            Action::Znodes(znodes) => self.znodes.apply(znodes, has_room)?.map_or(Response::Done, Response::Linked),
        };
        self.clear_alarm_with_room(command.quota_bytes);
        Ok(response)
    }

    /// Holds the command against the alarms and the quota.
    fn admit(&mut self, command: &Command, action: &Action) -> Result<(), ApiError> {
        let grows = match action {
            Action::Alarm(_) | Action::LeaseClockStep(_) | Action::LeaseRenew(_) => return Ok(()),
            Action::Skip(_) => return Ok(()),
            // Whoever is to disarm an alarm has to log in first.
            Action::Auth(_) | Action::Login(_) | Action::MemberDiffers(_) => return Ok(()),
            _ if self.alarms.stops_all() => return Err(ApiError::Corrupt),
            Action::Put(_) | Action::LeaseGrant(_) | Action::Znodes(_) | Action::Txn(_) => action.grows(),
            Action::DeleteRange(_) | Action::Compact(_) | Action::LeaseRevoke(_) => false,
        };
        if !grows {
            return Ok(());
        }
        // The quota may have been raised since the alarm was.
        self.clear_alarm_with_room(command.quota_bytes);
        if self.size_bytes() + command.encoded_len() as u64 > command.quota_bytes {
            self.alarms.raise_over_quota(command.proposer);
        }
        if self.alarms.is_raised(AlarmType::Nospace) { Err(ApiError::NoSpace) } else { Ok(()) }
    }

    fn clear_alarm_with_room(&mut self, quota_bytes: u64) {
        if self.has_room_again(quota_bytes) {
            self.alarms.clear_over_quota();
        }
    }

    fn revoke(&mut self, id: LeaseId) -> Result<(), ApiError> {
        let lease = self.leases.remove(id).ok_or(ApiError::LeaseNotFound)?;
        let revision = self.view.revision + 1;
        lease.keys.into_iter().for_each(|key| self.delete(key, revision));
        Ok(())
    }
}
