//! A simple model of users, roles and permissions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::authpb::Permission;
use quorate_state::proto::authpb::permission::Type;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{DeleteRangeRequest, PutRequest, TxnRequest};
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::identity::Proof;

use crate::LeaseId;
use crate::check::applied_changes::covers;

const ROOT: &str = "root";
/// The documented limits on one name, and on all users and roles together.
pub const NAME_BYTES_MAX: usize = 512;
pub const SIZE_BYTES_MAX: usize = 16 << 20;
/// What each name and each permission counts beside its own bytes.
const OVERHEAD_BYTES: usize = 16;
const NAME_TOO_LONG: ApiError = ApiError::Invalid("the name of a user or a role has at most 512 bytes");

#[derive(Clone, PartialEq)]
pub struct User {
    /// `None` for a user who may log in only with a certificate.
    pub password_hash: Option<Bytes>,
    pub roles: BTreeSet<String>,
    /// The auth revision at which the password was set. Earlier tokens are void.
    since: u64,
}

#[derive(Clone, Default, PartialEq)]
pub struct Rights {
    pub enabled: bool,
    changes: u64,
    /// The auth revision at which auth was last disabled. Earlier tokens are void.
    since: u64,
    /// The auth revisions that lost writes may have had. Their tokens are void.
    pub skipped: Range<u64>,
    pub users: BTreeMap<String, User>,
    pub roles: BTreeMap<String, Vec<Permission>>,
}

fn require(holds: bool, otherwise: ApiError) -> Result<(), ApiError> {
    holds.then_some(()).ok_or(otherwise)
}

impl Rights {
    pub fn revision(&self) -> u64 {
        self.changes + 1
    }

    fn next_revision(&self) -> u64 {
        self.skipped.end.max(self.revision() + 1)
    }

    /// Gives the next change the revision that `after` makes of the one that it would have had.
    pub fn skip(&mut self, after: impl Fn(u64) -> u64) {
        let start = if self.skipped.is_empty() { self.revision() + 1 } else { self.skipped.start };
        self.skipped = start..after(self.next_revision());
    }

    pub fn size_bytes(&self) -> usize {
        let held = self.users.values().flat_map(|user| &user.roles);
        let names = self.users.keys().chain(self.roles.keys()).chain(held).map(String::len);
        let permissions = self.roles.values().flatten().map(|given| given.key.len() + given.range_end.len());
        let hashes = self.users.values().flat_map(|user| &user.password_hash).map(Bytes::len);
        names.chain(permissions).map(|bytes| bytes + OVERHEAD_BYTES).chain(hashes).sum()
    }

    /// Makes a change, or leaves everything as it was and fails.
    pub fn change(&mut self, change: &Change) -> Result<(), ApiError> {
        let mut changed = self.clone();
        changed.change_at_any_size(change)?;
        require(changed.size_bytes() <= SIZE_BYTES_MAX, ApiError::AuthFull).map(|()| *self = changed)
    }

    fn change_at_any_size(&mut self, change: &Change) -> Result<(), ApiError> {
        let next = self.next_revision();
        let removes_root = match change {
            Change::DeleteUser(request) => request.name == ROOT,
            Change::RevokeRole(request) => request.name == ROOT && request.role == ROOT,
            Change::DeleteRole(request) => request.role == ROOT,
            _ => false,
        };
        require(!(removes_root && self.enabled), ApiError::InvalidAuthChange)?;
        let counts = match change {
            Change::Enable(_) => {
                let root = self.users.get(ROOT).ok_or(ApiError::NoRootUser)?;
                require(root.roles.contains(ROOT), ApiError::NoRootRole)?;
                self.enabled = true;
                false
            }
            Change::Disable(_) => {
                self.since = if self.enabled { next } else { self.since };
                std::mem::take(&mut self.enabled)
            }
            Change::AddUser(user) => {
                let name = String::from_utf8_lossy(&user.name).into_owned();
                require(!name.is_empty(), ApiError::UserEmpty)?;
                require(name.len() <= NAME_BYTES_MAX, NAME_TOO_LONG)?;
                require(!self.users.contains_key(&name), ApiError::UserExists)?;
                let password_hash = (!user.options.unwrap_or_default().no_password).then(|| user.password.clone());
                self.users.insert(name, User { password_hash, roles: BTreeSet::new(), since: next }).is_none()
            }
            Change::DeleteUser(request) => {
                self.users.remove(&request.name).map(|_| true).ok_or(ApiError::UserNotFound)?
            }
            Change::SetPassword(new) => {
                let user = self.user(&new.user)?;
                (user.password_hash, user.since) = (user.password_hash.take().map(|_| new.hash.clone()), next);
                true
            }
            Change::GrantRole(request) => {
                let exists = request.role == ROOT || self.roles.contains_key(&request.role);
                let user = self.user(&request.user)?;
                require(exists, ApiError::RoleNotFound)?;
                user.roles.insert(request.role.clone())
            }
            Change::RevokeRole(request) => {
                require(self.user(&request.name)?.roles.remove(&request.role), ApiError::RoleNotGranted)?;
                true
            }
            Change::AddRole(request) => {
                require(!request.name.is_empty(), ApiError::RoleEmpty)?;
                require(request.name.len() <= NAME_BYTES_MAX, NAME_TOO_LONG)?;
                require(!self.roles.contains_key(&request.name), ApiError::RoleExists)?;
                self.roles.insert(request.name.clone(), Vec::new()).is_none()
            }
            Change::DeleteRole(request) => {
                self.roles.remove(&request.role).ok_or(ApiError::RoleNotFound)?;
                self.users.values_mut().for_each(|user| _ = user.roles.remove(&request.role));
                true
            }
            Change::GrantPermission(request) => {
                let new = request.perm.as_ref().ok_or(ApiError::PermissionNotGiven)?;
                require(
                    !new.key.is_empty() && covers(&new.key, &new.range_end, &new.key),
                    ApiError::InvalidAuthChange,
                )?;
                require(new.perm_type <= 2, ApiError::Invalid("unknown permission type"))?;
                let all = self.roles.get_mut(&request.name).ok_or(ApiError::RoleNotFound)?;
                match all.iter_mut().find(|old| (&old.key, &old.range_end) == (&new.key, &new.range_end)) {
                    Some(old) => *old = new.clone(),
                    None => all.insert(all.partition_point(|old| old.key <= new.key), new.clone()),
                }
                true
            }
            Change::RevokePermission(request) => {
                let all = self.roles.get_mut(&request.role).ok_or(ApiError::RoleNotFound)?;
                let found = all.iter().position(|old| (&old.key, &old.range_end) == (&request.key, &request.range_end));
                all.remove(found.ok_or(ApiError::PermissionNotGranted)?);
                true
            }
        };
        if counts {
            self.changes = next - 1;
        }
        Ok(())
    }

    fn user(&mut self, name: &str) -> Result<&mut User, ApiError> {
        self.users.get_mut(name).ok_or(ApiError::UserNotFound)
    }

    /// What a caller may do. Fails if auth is on and the caller is not logged in.
    pub fn of(&self, caller: &Identity) -> Result<Access<'_>, ApiError> {
        let user = self.users.get(&caller.user);
        match caller.proof() {
            proof if !self.enabled || proof == Proof::Member => {
                return Ok(Access { rights: self, user, is_root: true });
            }
            Proof::None => return Err(ApiError::UserEmpty),
            Proof::Certificate => {}
            proof => {
                let is_valid =
                    |user: &User| proof == Proof::Token && caller.auth_revision >= user.since.max(self.since);
                let may_be_lost =
                    caller.auth_revision != self.revision() && self.skipped.contains(&caller.auth_revision);
                require(user.is_some_and(is_valid) && !may_be_lost, ApiError::InvalidToken)?;
            }
        }
        Ok(Access { rights: self, user, is_root: user.is_some_and(|user| user.roles.contains(ROOT)) })
    }
}

/// One caller's rights.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    rights: &'a Rights,
    user: Option<&'a User>,
    is_root: bool,
}

/// Lists the keys that are attached to a lease.
type KeysOf<'a> = &'a dyn Fn(LeaseId) -> Vec<Bytes>;

impl Access<'_> {
    pub fn check_root(&self) -> Result<(), ApiError> {
        require(self.is_root, ApiError::PermissionDenied)
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.is_root || self.user.is_some_and(|user| user.roles.contains(role))
    }

    pub fn check_read(&self, key: &[u8], range_end: &[u8]) -> Result<(), ApiError> {
        self.check_keys(Type::Read, key, range_end)
    }

    pub fn check_action(&self, action: &Action, keys_of: KeysOf) -> Result<(), ApiError> {
        match action {
            _ if self.is_root => Ok(()),
            Action::Put(put) => self.check_put(put, keys_of),
            Action::DeleteRange(delete) => self.check_delete(delete),
            Action::Txn(txn) => self.check_txn(txn, keys_of),
            Action::LeaseGrant(_) | Action::Consul(_) => Ok(()),
            Action::LeaseRevoke(revoke) => self.check_lease(revoke.id, keys_of),
            Action::LeaseRenew(renew) => self.check_lease(renew.id, keys_of),
            _ => Err(ApiError::PermissionDenied),
        }
    }

    fn check_txn(&self, txn: &TxnRequest, keys_of: KeysOf) -> Result<(), ApiError> {
        txn.compare.iter().try_for_each(|compare| self.check_read(&compare.key, &compare.range_end))?;
        txn.success.iter().chain(&txn.failure).flat_map(|step| &step.request).try_for_each(|step| match step {
            Request::RequestRange(range) => self.check_read(&range.key, &range.range_end),
            Request::RequestPut(put) => self.check_put(put, keys_of),
            Request::RequestDeleteRange(delete) => self.check_delete(delete),
            Request::RequestTxn(nested) => self.check_txn(nested, keys_of),
        })
    }

    fn check_put(&self, put: &PutRequest, keys_of: KeysOf) -> Result<(), ApiError> {
        self.check_delete(&DeleteRangeRequest { key: put.key.clone(), range_end: Bytes::new(), prev_kv: put.prev_kv })?;
        if put.lease == 0 { Ok(()) } else { self.check_lease(put.lease, keys_of) }
    }

    fn check_delete(
        &self,
        DeleteRangeRequest { key, range_end, prev_kv }: &DeleteRangeRequest,
    ) -> Result<(), ApiError> {
        self.check_keys(Type::Write, key, range_end)?;
        if *prev_kv { self.check_read(key, range_end) } else { Ok(()) }
    }

    fn check_lease(&self, id: LeaseId, keys_of: KeysOf) -> Result<(), ApiError> {
        if id == 0 { Ok(()) } else { keys_of(id).iter().try_for_each(|key| self.check_keys(Type::Write, key, &[])) }
    }

    /// The least key of a range that no permission covers is its start, or the first key after some permission. So
    /// only those are tried.
    pub fn check_keys(&self, needed: Type, key: &[u8], range_end: &[u8]) -> Result<(), ApiError> {
        let roles = self.user.iter().flat_map(|user| &user.roles).filter_map(|role| self.rights.roles.get(role));
        let given =
            Vec::from_iter(roles.flatten().filter(|given| [needed, Type::Readwrite].contains(&given.perm_type())));
        let after = |given: &&Permission| match &given.range_end[..] {
            [] => [&given.key[..], &[0]].concat(),
            end => end.to_vec(),
        };
        let mut tried = given.iter().map(after).filter(|next| covers(key, range_end, next)).chain([key.to_vec()]);
        let is_covered = |tried: Vec<u8>| given.iter().any(|given| covers(&given.key, &given.range_end, &tried));
        require(self.is_root || tried.all(is_covered), ApiError::PermissionDenied)
    }
}
