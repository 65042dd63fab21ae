//! Changes to users and roles. Each makes all its checks first, in etcd's order.

use super::{Auth, ROOT, Role, User, copied, text};
use crate::error::ApiError;
use crate::keys::key_range::KeyRange;
use crate::proto::authpb::{Permission, permission};
use crate::proto::store::auth_change::Change;

pub const NAME_BYTES_MAX: usize = 512;
/// The size limit for all users and roles together. They are held in memory, and the quota does not count them.
pub const SIZE_BYTES_MAX: usize = if cfg!(test) { 4 << 10 } else { 16 << 20 };

fn refuse_if(condition: bool, refusal: ApiError) -> Result<(), ApiError> {
    if condition { Err(refusal) } else { Ok(()) }
}

fn check_name(name: &str, if_empty: ApiError) -> Result<(), ApiError> {
    refuse_if(name.is_empty(), if_empty)?;
    refuse_if(name.len() > NAME_BYTES_MAX, ApiError::Invalid("the name of a user or a role has at most 512 bytes"))
}

impl Auth {
    pub(super) fn change(&mut self, change: &Change) -> Result<(), ApiError> {
        let (enabled, next_revision) = (self.is_enabled(), self.next_revision());
        let keep_root = |name: &str| refuse_if(enabled && name == ROOT, ApiError::InvalidAuthChange);
        match change {
            Change::Enable(_) => return self.enable(),
            Change::Disable(_) if !enabled => return Ok(()),
            Change::Disable(_) => (self.summary.enabled, self.summary.logins_from) = (false, next_revision),
            Change::AddUser(user) => {
                let name = text(&user.name);
                check_name(&name, ApiError::UserEmpty)?;
                refuse_if(self.users.contains_key(&name), ApiError::UserExists)?;
                self.put_user(&name, User::new(user, next_revision))?;
            }
            Change::DeleteUser(request) => {
                keep_root(&request.name)?;
                let user = self.users.remove(&request.name).ok_or(ApiError::UserNotFound)?;
                self.size_bytes -= user.size_bytes(&request.name);
            }
            Change::SetPassword(new) => {
                let user = self.user(&new.user)?.clone();
                let password_hash = user.password_hash.map(|_| new.hash.to_vec());
                self.put_user(&new.user, User { password_hash, logins_from: next_revision, roles: user.roles })?;
            }
            Change::GrantRole(request) => {
                let mut user = self.user(&request.user)?.clone();
                refuse_if(request.role != ROOT && !self.roles.contains_key(&request.role), ApiError::RoleNotFound)?;
                if !user.roles.insert(request.role.clone()) {
                    return Ok(());
                }
                self.put_user(&request.user, user)?;
            }
            Change::RevokeRole(request) => {
                if request.role == ROOT {
                    keep_root(&request.name)?;
                }
                let mut user = self.user(&request.name)?.clone();
                refuse_if(!user.roles.remove(&request.role), ApiError::RoleNotGranted)?;
                self.put_user(&request.name, user)?;
            }
            Change::AddRole(request) => {
                check_name(&request.name, ApiError::RoleEmpty)?;
                refuse_if(self.roles.contains_key(&request.name), ApiError::RoleExists)?;
                self.put_role(&request.name, Vec::new())?;
            }
            Change::DeleteRole(request) => {
                keep_root(&request.role)?;
                self.delete_role(&request.role)?;
            }
            Change::GrantPermission(request) => {
                self.grant(&request.name, request.perm.as_ref().ok_or(ApiError::PermissionNotGiven)?)?;
            }
            Change::RevokePermission(request) => {
                let before = &self.role(&request.role)?.permissions;
                let mut kept = before.clone();
                kept.retain(|given| given.key != request.key || given.range_end != request.range_end);
                refuse_if(kept.len() == before.len(), ApiError::PermissionNotGranted)?;
                self.put_role(&request.role, kept)?;
            }
        }
        self.summary.revision = next_revision;
        Ok(())
    }

    fn enable(&mut self) -> Result<(), ApiError> {
        let root = self.users.get(ROOT).ok_or(ApiError::NoRootUser)?;
        refuse_if(!root.roles.contains(ROOT), ApiError::NoRootRole)?;
        self.summary.enabled = true;
        Ok(())
    }

    fn delete_role(&mut self, name: &str) -> Result<(), ApiError> {
        self.size_bytes -= self.roles.remove(name).ok_or(ApiError::RoleNotFound)?.size_bytes(name);
        for holder in self.user_names() {
            let held = self.users.get_mut(&holder).and_then(|user| user.roles.take(name));
            self.size_bytes -= held.map_or(0, |name| name.len() + super::OVERHEAD_BYTES);
        }
        Ok(())
    }

    /// Gives a role a permission. A second grant on the same keys replaces the first, so it can take a right away.
    fn grant(&mut self, role: &str, new: &Permission) -> Result<(), ApiError> {
        let no_keys = new.key.is_empty() || KeyRange::new(&new.key, &new.range_end).is_empty();
        refuse_if(no_keys, ApiError::InvalidAuthChange)?;
        refuse_if(permission::Type::try_from(new.perm_type).is_err(), ApiError::Invalid("unknown permission type"))?;
        let mut permissions = self.role(role)?.permissions.clone();
        let same_keys = |old: &Permission| old.key == new.key && old.range_end == new.range_end;
        // A role imported from etcd can list the same keys twice.
        permissions.iter_mut().filter(|old| same_keys(old)).for_each(|old| old.perm_type = new.perm_type);
        if !permissions.iter().any(same_keys) {
            permissions.push(copied(new));
        }
        self.put_role(role, permissions)
    }

    fn put_user(&mut self, name: &str, user: User) -> Result<(), ApiError> {
        self.resize(self.users.get(name).map_or(0, |old| old.size_bytes(name)), user.size_bytes(name))?;
        self.users.insert(name.to_owned(), user);
        Ok(())
    }

    fn put_role(&mut self, name: &str, permissions: Vec<Permission>) -> Result<(), ApiError> {
        let role = Role::new(permissions);
        self.resize(self.roles.get(name).map_or(0, |old| old.size_bytes(name)), role.size_bytes(name))?;
        self.roles.insert(name.to_owned(), role);
        Ok(())
    }

    /// Accounts for a user's or role's new size. Only growth is refused, since an import may have passed the limit and
    /// must still be able to shrink.
    fn resize(&mut self, old_bytes: usize, new_bytes: usize) -> Result<(), ApiError> {
        let size_bytes = self.size_bytes - old_bytes + new_bytes;
        refuse_if(new_bytes > old_bytes && size_bytes > SIZE_BYTES_MAX, ApiError::AuthFull)?;
        self.size_bytes = size_bytes;
        Ok(())
    }
}
