//! The store's section for auth: users, roles, and whether requests need a login.

mod access;
mod changes;
mod grants;
mod image;
pub mod tokens;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use imbl::OrdMap;
use quorate_log::proto::raft::LogId;

pub use self::access::{Access, KeyRights, Logins, Privilege, Right};
use self::grants::Grants;
use self::image::{AuthImage, AuthLoader};
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::keys::REVISION_MAX;
use crate::keys::key_range::KeyRange;
use crate::proto::authpb;
use crate::proto::authpb::{Permission, UserAddOptions, permission};
use crate::proto::store::auth_change::Change;
use crate::proto::store::{AuthSummary, ClockStep, UserRow};
use crate::section::{Context, Image, Loader, Recovery, Section, StepNeeded, number_after_skip};

/// The name of the user that auth cannot be enabled without, and of the role that may do everything.
pub const ROOT: &str = "root";

/// The users and roles, and whether auth is enabled.
#[derive(Clone)]
pub struct Auth {
    summary: AuthSummary,
    users: OrdMap<String, User>,
    roles: BTreeMap<String, Role>,
    /// The size of all users and roles together.
    size_bytes: usize,
}

#[derive(Clone)]
pub struct User {
    /// The bcrypt hash of the password, or `None` for a user who only ever logs in by certificate.
    pub password_hash: Option<Vec<u8>>,
    pub roles: BTreeSet<String>,
    /// The first auth revision whose tokens are valid. Earlier ones were issued for another password, or to an earlier
    /// user of this name.
    logins_from: u64,
}

#[derive(Clone)]
pub struct Role {
    /// The role's permissions, sorted by key.
    pub permissions: Vec<Permission>,
    readable: Grants,
    writable: Grants,
}

/// Roughly what a name, a user or a permission counts against the size limit, beside its own bytes.
const OVERHEAD_BYTES: usize = 16;

impl User {
    fn new(user: &authpb::User, logins_from: u64) -> Self {
        let has_password = !user.options.is_some_and(|options| options.no_password);
        let password_hash = has_password.then(|| user.password.to_vec());
        Self { password_hash, roles: user.roles.iter().cloned().collect(), logins_from }
    }

    fn size_bytes(&self, name: &str) -> usize {
        let names = self.roles.iter().map(String::len).chain([name.len()]);
        names.map(|bytes| bytes + OVERHEAD_BYTES).sum::<usize>() + self.password_hash.as_ref().map_or(0, Vec::len)
    }
}

impl Role {
    fn new(mut permissions: Vec<Permission>) -> Self {
        use permission::Type::{Read, Readwrite, Write};
        permissions.sort_by(|a, b| a.key.cmp(&b.key));
        // Compare the raw numbers, since the getter takes an unknown type for `Read`.
        let grants = |kind: permission::Type| {
            let given = permissions.iter().filter(|given| [kind.into(), Readwrite.into()].contains(&given.perm_type));
            given.map(|given| KeyRange::new(&given.key, &given.range_end)).collect()
        };
        Self { readable: grants(Read), writable: grants(Write), permissions }
    }

    fn size_bytes(&self, name: &str) -> usize {
        let keys = self.permissions.iter().map(|given| given.key.len() + given.range_end.len());
        keys.chain([name.len()]).map(|bytes| bytes + OVERHEAD_BYTES).sum()
    }
}

/// A deep copy. A permission outlives the log or the snapshot that it came in, and must not keep that file mapped.
fn copied(permission: &Permission) -> Permission {
    let [key, range_end] = [&permission.key, &permission.range_end].map(|bytes| Bytes::copy_from_slice(bytes));
    Permission { key, range_end, perm_type: permission.perm_type }
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

impl Default for Auth {
    fn default() -> Self {
        Self::from_rows(AuthSummary::default(), &[], &[])
    }
}

impl Auth {
    pub fn is_enabled(&self) -> bool {
        self.summary.enabled
    }

    /// The auth revision, which counts the changes to users and roles, from 1.
    pub fn revision(&self) -> u64 {
        self.summary.revision
    }

    fn next_revision(&self) -> u64 {
        (self.revision() + 1).max(self.summary.skipped_end.min(LogId::COUNT_MAX))
    }

    /// Makes the next change get `revision`, and records the revisions before it as skipped. Otherwise a token from
    /// lost writes would become valid again once its revision is reached.
    fn skip_to(&mut self, revision: u64) {
        if self.summary.skipped_start == 0 {
            self.summary.skipped_start = self.revision() + 1;
        }
        self.summary.skipped_end = revision;
    }

    /// Whether tokens of `revision` may come from lost writes. Of the revisions between two skips, only the current one
    /// is known to be valid.
    fn was_skipped(&self, revision: u64) -> bool {
        revision != self.revision() && (self.summary.skipped_start..self.summary.skipped_end).contains(&revision)
    }

    /// A value that differs after any change that could take a right away.
    pub fn change_stamp(&self) -> (u64, bool) {
        (self.revision(), self.is_enabled())
    }

    pub fn user(&self, name: &str) -> Result<&User, ApiError> {
        self.users.get(name).ok_or(ApiError::UserNotFound)
    }

    pub fn role(&self, name: &str) -> Result<&Role, ApiError> {
        self.roles.get(name).ok_or(ApiError::RoleNotFound)
    }

    pub fn user_names(&self) -> Vec<String> {
        self.users.keys().cloned().collect()
    }

    pub fn role_names(&self) -> Vec<String> {
        self.roles.keys().cloned().collect()
    }

    fn from_rows(summary: AuthSummary, users: &[UserRow], roles: &[authpb::Role]) -> Self {
        let user = |row: &UserRow| row.user.as_ref().map(|user| (text(&user.name), User::new(user, row.logins_from)));
        let role =
            |role: &authpb::Role| (text(&role.name), Role::new(role.key_permission.iter().map(copied).collect()));
        let users: OrdMap<String, User> = users.iter().filter_map(user).collect();
        let roles: BTreeMap<_, _> = roles.iter().map(role).collect();
        let user_sizes = users.iter().map(|(name, user)| user.size_bytes(name));
        let size_bytes = user_sizes.chain(roles.iter().map(|(name, role)| role.size_bytes(name))).sum();
        let revision = summary.revision.clamp(1, LogId::COUNT_MAX);
        Self { summary: AuthSummary { revision, ..summary }, users, roles, size_bytes }
    }

    /// Builds the section from etcd's users and roles. As in etcd, a JWT from before `revision` is invalid.
    pub(crate) fn imported(enabled: bool, revision: u64, users: Vec<authpb::User>, roles: &[authpb::Role]) -> Self {
        let revision = revision.min(LogId::COUNT_MAX);
        let users: Vec<_> = users.into_iter().map(|user| UserRow { user: Some(user), logins_from: revision }).collect();
        Self::from_rows(AuthSummary { enabled, revision, ..AuthSummary::default() }, &users, roles)
    }

    fn user_rows(&self) -> impl Iterator<Item = UserRow> {
        self.users.iter().map(|(name, user)| UserRow {
            logins_from: user.logins_from,
            user: Some(authpb::User {
                name: name.clone().into(),
                password: user.password_hash.clone().unwrap_or_default().into(),
                roles: user.roles.iter().cloned().collect(),
                options: Some(UserAddOptions { no_password: user.password_hash.is_none() }),
            }),
        })
    }

    fn role_rows(&self) -> impl Iterator<Item = authpb::Role> {
        let row = |(name, role): (&String, &Role)| authpb::Role {
            name: name.clone().into(),
            key_permission: role.permissions.clone(),
        };
        self.roles.iter().map(row)
    }
}

impl Section for Auth {
    type Command<'a> = &'a Change;

    fn apply(&mut self, change: &Change, _: Context) -> Result<Response, StoreError> {
        self.change(change)?;
        Ok(Response::Auth(None))
    }

    fn since_version(&self) -> u32 {
        1
    }

    fn plan_step(&self, _: &mut ClockStep, _: Context) -> StepNeeded {
        StepNeeded::No
    }

    fn pass_time(&mut self, _: &ClockStep, _: Context) {}

    /// Zero: users and roles have a limit of their own, so that a cluster over its quota can still be administered.
    fn size_bytes(&self) -> u64 {
        0
    }

    fn memory_bytes(&self) -> u64 {
        0
    }

    fn recover(&mut self, recovery: Recovery) -> Result<(), StoreError> {
        if let Recovery::Skip { wall_clock_ms } = recovery {
            self.skip_to(number_after_skip(self.next_revision() as i64, wall_clock_ms, REVISION_MAX.0) as u64);
        }
        Ok(())
    }

    fn freeze(&self) -> Box<dyn Image> {
        Box::new(AuthImage {
            summary: self.summary,
            users: self.user_rows().collect(),
            roles: self.role_rows().collect(),
        })
    }

    fn loader(&mut self) -> Box<dyn Loader + '_> {
        Box::new(AuthLoader { target: self, users: Vec::new(), roles: Vec::new() })
    }
}
