//! The replicated state, and the logic over it. Nothing here touches a socket, a file, a clock or a thread.
//!
//! The state is a [`Store`] of [sections](section::Section). This file lists them and routes each command to one;
//! [`store`] has the logic that they share. Locks, the service registry and service specs are ordinary keys.
//!
//! This crate is an internal part of `quorate`. Its API can change in any release.

pub mod alarms;
pub mod auth;
pub mod backup;
pub mod btree;
pub mod cluster;
pub mod command;
pub mod consul;
pub mod datacenters;
pub mod discovery;
pub mod error;
pub mod gateway;
pub mod keys;
pub mod leases;
pub mod locks;
pub mod log_entry;
pub mod methods;
pub mod proto;
pub mod proxy;
pub mod random;
pub mod section;
pub mod services;
pub mod store;
pub mod timers;
pub mod units;
pub mod watch;
pub mod zookeeper;

#[cfg(test)]
mod testing;

use quorate_log::MemberId;

use self::alarms::Alarms;
use self::auth::Auth;
use self::command::Response;
use self::consul::Consul;
use self::error::{ApiError, StoreError};
use self::keys::Keys;
use self::leases::Leases;
use self::proto::store::Identity;
use self::proto::store::command::Action;
use self::section::{Context, Section};
use self::zookeeper::Znodes;

quorate_log::number_type! {
    /// An etcd revision, which counts the writes that changed keys. An empty store is at revision 1.
    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(transparent)]
    counter Revision(i64)
}

quorate_log::number_type! {
    /// The id of a lease. A key with no lease has zero.
    LeaseId(i64)
}

/// The replicated state: keys, leases, auth, alarms, znodes, and what Consul's API keeps. [`apply`](Self::apply) is the
/// only way to change it.
#[derive(Default)]
pub struct Store {
    keys: Keys,
    leases: Leases,
    auth: Auth,
    alarms: Alarms,
    znodes: Znodes,
    consul: Consul,
}

// Never match a section with `_` here: that would leave it out of snapshots, hashes and the quota.
#[deny(unused_variables)]
impl Store {
    /// All sections. The first two serve their values from files, which [`store`] sees to.
    fn sections(&self) -> [&dyn Section; 6] {
        let Self { keys, leases, auth, alarms, znodes, consul } = self;
        [keys, znodes, leases, auth, alarms, consul]
    }

    fn sections_mut(&mut self) -> [&mut dyn Section; 6] {
        let Self { keys, leases, auth, alarms, znodes, consul } = self;
        [keys, znodes, leases, auth, alarms, consul]
    }

    /// Hands a command that has passed the checks of rights, alarms and the quota to its section.
    fn route(&mut self, action: &Action, caller: &Identity, context: Context) -> Result<Response, StoreError> {
        let Self { keys, leases, auth, alarms, znodes, consul } = self;
        match action {
            Action::Put(put) => keys.apply(keys::Command::Put(put, leases), context),
            Action::DeleteRange(delete) => keys.apply(keys::Command::DeleteRange(delete, leases), context),
            Action::Txn(txn) => keys.apply(keys::Command::Txn(txn, leases), context),
            Action::Compact(compaction) => keys.apply(keys::Command::Compact(Revision(compaction.revision)), context),
            Action::LeaseGrant(grant) => {
                leases.apply(leases::Command::Grant { id: LeaseId(grant.id), ttl_seconds: grant.ttl }, context)
            }
            Action::LeaseRevoke(revoke) => leases.apply(leases::Command::Revoke(LeaseId(revoke.id)), context),
            Action::LeaseRenew(renew) => leases.apply(leases::Command::Renew(LeaseId(renew.id)), context),
            Action::Auth(change) => {
                let response = auth.apply(change.change.as_ref().ok_or(ApiError::Invalid("unknown command"))?, context);
                consul.revoke_tokens_without_user(auth);
                response
            }
            Action::Alarm(request) => alarms.apply(alarms::Command::Request(request), context),
            Action::MemberDiffers(differs) => {
                alarms.apply(alarms::Command::MemberDiffers(MemberId(differs.member)), context)
            }
            Action::Znodes(command) => znodes.apply(command, context),
            Action::Consul(command) => consul.apply((command, auth, caller), context),
            Action::ClockStep(step) => self.pass_time(step, context),
            Action::Skip(skip) => self.skip(skip.wall_clock_ms),
            // Each member acts on logins and comparison marks outside the replicated state.
            Action::Login(_) | Action::ComparisonMark(_) => Ok(Response::Done),
        }
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    pub fn leases(&self) -> &Leases {
        &self.leases
    }

    pub fn auth(&self) -> &Auth {
        &self.auth
    }

    pub fn alarms(&self) -> &Alarms {
        &self.alarms
    }

    pub fn znodes(&self) -> &Znodes {
        &self.znodes
    }

    pub fn consul(&self) -> &Consul {
        &self.consul
    }
}
