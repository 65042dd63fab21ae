//! Permission checks: which caller may read or write which keys, and make which commands.

use std::collections::BTreeSet;

use super::{Auth, ROOT, Role, grants};
use crate::LeaseId;
use crate::error::ApiError;
use crate::keys::key_range::{End, KeyRange};
use crate::leases::Leases;
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::{DeleteRangeRequest, PutRequest, TxnRequest};
use crate::proto::store::Identity;
use crate::proto::store::command::Action;
use crate::proto::store::identity::Proof;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Read,
    Write,
}

/// The privilege that a method which names no keys requires of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    LoggedIn,
    Root,
}

/// The rights of one caller, in one state of the store.
pub struct Access<'a> {
    auth: &'a Auth,
    leases: &'a Leases,
    /// The caller's roles, or `None` if the caller may do everything.
    roles: Option<&'a BTreeSet<String>>,
}

static NO_ROLES: BTreeSet<String> = BTreeSet::new();

impl Identity {
    /// The identity of a member that acts on its own behalf. No client's request can produce it.
    pub fn member() -> Self {
        Self::unnamed(Proof::Member)
    }

    pub fn bad_token() -> Self {
        Self::unnamed(Proof::BadToken)
    }

    pub fn by_token(user: String, auth_revision: u64) -> Self {
        Self { proof: Proof::Token.into(), user, auth_revision }
    }

    pub fn by_certificate(user: String) -> Self {
        Self { user, ..Self::unnamed(Proof::Certificate) }
    }

    /// Whether the identity names a user, by token or certificate. The login may have ended since.
    pub fn is_login(&self) -> bool {
        matches!(self.proof(), Proof::Token | Proof::Certificate)
    }

    fn unnamed(proof: Proof) -> Self {
        Self { proof: proof.into(), ..Self::default() }
    }
}

impl Auth {
    fn roles_of(&self, identity: &Identity) -> Result<Option<&BTreeSet<String>>, ApiError> {
        let user = self.users.get(&identity.user);
        let roles = match identity.proof() {
            Proof::Member => return Ok(None),
            Proof::None => return Err(ApiError::UserEmpty),
            Proof::BadToken => return Err(ApiError::InvalidToken),
            // As in etcd, a trusted certificate is a login even if no user has its name.
            Proof::Certificate => user.map_or(&NO_ROLES, |user| &user.roles),
            Proof::Token if self.was_skipped(identity.auth_revision) => return Err(ApiError::InvalidToken),
            Proof::Token => {
                let user = user.filter(|user| identity.auth_revision >= user.logins_from.max(self.summary.logins_from));
                &user.ok_or(ApiError::InvalidToken)?.roles
            }
        };
        Ok(Some(roles).filter(|roles| !roles.contains(ROOT)))
    }
}

/// A cheap copy of the users and auth settings, which tells whose login was valid when the copy was taken.
pub struct Logins(Auth);

impl Logins {
    pub fn of(auth: &Auth) -> Self {
        Self(Auth { summary: auth.summary, users: auth.users.clone(), roles: Default::default(), size_bytes: 0 })
    }

    pub fn are_required(&self) -> bool {
        self.0.is_enabled()
    }

    pub fn revision(&self) -> u64 {
        self.0.revision()
    }

    /// Fails if auth is on and the caller is not logged in.
    pub fn check(&self, identity: &Identity) -> Result<(), ApiError> {
        if self.0.is_enabled() { self.0.roles_of(identity).map(drop) } else { Ok(()) }
    }
}

impl Auth {
    /// The caller's rights. Fails if auth is on and the caller is not logged in.
    pub(crate) fn access<'a>(&'a self, identity: &Identity, leases: &'a Leases) -> Result<Access<'a>, ApiError> {
        let roles = if self.is_enabled() { self.roles_of(identity)? } else { None };
        Ok(Access { auth: self, leases, roles })
    }
}

/// A copy of one caller's rights to keys, for a read that outlasts its access to the store.
#[derive(Clone)]
pub struct KeyRights(Option<Vec<Role>>);

impl KeyRights {
    pub const ALL: Self = Self(None);

    pub fn are_all(&self) -> bool {
        self.0.is_none()
    }

    pub fn cover(&self, right: Right, range: KeyRange) -> bool {
        self.0.as_ref().is_none_or(|roles| roles_cover(roles.iter(), right, range))
    }
}

impl Auth {
    /// The caller's rights as they are while auth is on. Fails if the caller is not logged in.
    pub(crate) fn key_rights(&self, identity: &Identity) -> Result<KeyRights, ApiError> {
        let copies = |names: &BTreeSet<String>| names.iter().filter_map(|name| self.roles.get(name)).cloned().collect();
        Ok(KeyRights(self.roles_of(identity)?.map(copies)))
    }
}

fn roles_cover<'a>(roles: impl Iterator<Item = &'a Role> + Clone, right: Right, range: KeyRange) -> bool {
    grants::cover(roles.map(|role| if right == Right::Read { &role.readable } else { &role.writable }), range)
}

fn allow_if(allowed: bool) -> Result<(), ApiError> {
    if allowed { Ok(()) } else { Err(ApiError::PermissionDenied) }
}

impl Access<'_> {
    pub fn check_privilege(&self, rank: Privilege) -> Result<(), ApiError> {
        allow_if(rank == Privilege::LoggedIn || self.roles.is_none())
    }

    /// Checks that the caller has `role`. Root passes for every role.
    pub fn check_role(&self, role: &str) -> Result<(), ApiError> {
        allow_if(self.roles.is_none_or(|roles| roles.contains(role)))
    }

    /// Checks that the caller has `right` to every key that `range` could contain, whether or not the key exists.
    pub fn check_keys(&self, right: Right, range: KeyRange) -> Result<(), ApiError> {
        let Some(names) = self.roles else { return Ok(()) };
        allow_if(roles_cover(names.iter().filter_map(|name| self.auth.roles.get(name)), right, range))
    }

    /// Checks that the caller has `right` to all keys of the lease, which is what gives access to a lease.
    pub fn check_lease(&self, right: Right, id: LeaseId) -> Result<(), ApiError> {
        let Some(lease) = self.roles.and_then(|_| self.leases.get(id)) else { return Ok(()) };
        let Some((first, last)) = lease.keys.first().zip(lease.keys.last()) else { return Ok(()) };
        // Most leases' keys lie within one permission, so try their whole span first. Checking key by key would make
        // each put cost as much as its lease has keys.
        self.check_keys(right, KeyRange { start: first, end: End::Through(last) })
            .or_else(|_| lease.keys.iter().try_for_each(|key| self.check_keys(right, KeyRange::new(key, &[]))))
    }

    /// Checks both branches of a transaction, at every depth, so that a refusal reveals nothing about the keys.
    pub fn check_txn(&self, txn: &TxnRequest) -> Result<(), ApiError> {
        if self.roles.is_none() {
            return Ok(());
        }
        let mut leases = BTreeSet::new();
        self.check_steps(txn, &mut leases)?;
        leases.into_iter().try_for_each(|id| self.check_lease(Right::Write, id))
    }

    /// Checks that the caller may make a command. A kind of command that is not named here needs root.
    pub fn check_action(&self, action: &Action) -> Result<(), ApiError> {
        match action {
            Action::Put(put) => self.check_put(put).and_then(|()| self.check_lease(Right::Write, put.lease())),
            Action::DeleteRange(delete) => self.check_delete(delete),
            Action::Txn(txn) => self.check_txn(txn),
            Action::LeaseGrant(_) => Ok(()),
            // These rights depend on the section, which checks them itself.
            Action::Consul(_) => Ok(()),
            Action::LeaseRevoke(revoke) => self.check_lease(Right::Write, LeaseId(revoke.id)),
            Action::LeaseRenew(renew) => self.check_lease(Right::Write, LeaseId(renew.id)),
            _ => self.check_privilege(Privilege::Root),
        }
    }

    fn check_steps(&self, txn: &TxnRequest, leases: &mut BTreeSet<LeaseId>) -> Result<(), ApiError> {
        for compare in &txn.compare {
            self.check_keys(Right::Read, KeyRange::new(&compare.key, &compare.range_end))?;
        }
        let mut requests = txn.success.iter().chain(&txn.failure).filter_map(|operation| operation.request.as_ref());
        requests.try_for_each(|request| match request {
            Request::RequestRange(range) => self.check_keys(Right::Read, range.keys()),
            Request::RequestPut(put) => {
                leases.insert(put.lease());
                self.check_put(put)
            }
            Request::RequestDeleteRange(delete) => self.check_delete(delete),
            Request::RequestTxn(nested) => self.check_steps(nested, leases),
        })
    }

    fn check_put(&self, put: &PutRequest) -> Result<(), ApiError> {
        self.check_write(KeyRange::new(&put.key, &[]), put.prev_kv)
    }

    fn check_delete(&self, delete: &DeleteRangeRequest) -> Result<(), ApiError> {
        self.check_write(KeyRange::new(&delete.key, &delete.range_end), delete.prev_kv)
    }

    fn check_write(&self, range: KeyRange, shows_previous: bool) -> Result<(), ApiError> {
        self.check_keys(Right::Write, range)?;
        if shows_previous { self.check_keys(Right::Read, range) } else { Ok(()) }
    }
}
