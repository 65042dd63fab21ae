//! Draws changes and callers for a store that is driven directly, and compares its users and rights with the model's.

use bytes::Bytes;
use quorate_state::Store;
use quorate_state::auth::{Logins, Privilege, Right};
use quorate_state::error::StoreError;
use quorate_state::keys::key_range::KeyRange;
use quorate_state::proto::authpb::{Permission, User, UserAddOptions};
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{AuthChange, Command, Identity, NewPassword};

use super::model::{NAME_BYTES_MAX, Rights, SIZE_BYTES_MAX};
use crate::check::expect::same;
use crate::dice::Dice;

const USERS: [&str; 4] = ["root", "ann", "ann", "bob"];
const ROLES: [&str; 5] = ["root", "a", "a", "bb", "bb"];

pub fn action_of(change: Change) -> Action {
    Action::Auth(AuthChange { change: Some(change) })
}

fn name(dice: &mut Dice, names: &[&str]) -> String {
    if dice.percent(94) {
        dice.pick(names).to_owned()
    } else {
        "n".repeat(dice.pick(&[0, NAME_BYTES_MAX, NAME_BYTES_MAX + 1]))
    }
}

fn add_user(name: &str, password: Bytes, no_password: bool) -> Change {
    let options = Some(UserAddOptions { no_password });
    Change::AddUser(User { name: name.to_owned().into(), password, roles: Vec::new(), options })
}

/// A permission on one of `keys` or a range of them, whose ends often touch another's.
fn permission(dice: &mut Dice, keys: &[Bytes]) -> Permission {
    let [mut key, mut range_end] = [(); 2].map(|()| dice.pick(keys));
    match dice.below(12) {
        0..3 => range_end = Bytes::new(),
        3 => range_end = vec![0].into(),
        4 => (key, range_end) = ([&key[..], &[0]].concat().into(), range_end),
        5 if dice.percent(20) => key = Bytes::new(),
        6.. if range_end < key => (key, range_end) = (range_end, key),
        _ => {}
    }
    Permission { key, range_end, perm_type: dice.pick(&[0, 0, 1, 1, 2, 2, 2, 2, 2, 3]) }
}

/// The changes that make a few users and roles, and enable auth.
pub fn set_up(dice: &mut Dice, keys: &[Bytes]) -> Vec<Change> {
    let mut changes = Vec::from(["root", "ann", "bob"].map(|name| add_user(name, "hash".into(), false)));
    changes.extend(["a", "bb"].map(|name| Change::AddRole(AuthRoleAddRequest { name: name.to_owned() })));
    for (user, role) in [("root", "root"), ("ann", "a"), ("ann", "bb"), ("bob", "bb")] {
        changes.push(Change::GrantRole(AuthUserGrantRoleRequest { user: user.to_owned(), role: role.to_owned() }));
    }
    for _ in 0..8 {
        let (name, perm) = (name(dice, &ROLES), Some(permission(dice, keys)));
        changes.push(Change::GrantPermission(AuthRoleGrantPermissionRequest { name, perm }));
    }
    changes.push(Change::Enable(AuthEnableRequest {}));
    changes
}

pub fn draw_change(dice: &mut Dice, keys: &[Bytes], rights: &Rights) -> Change {
    let (user, role, hash) = (name(dice, &USERS), name(dice, &ROLES), Bytes::from(vec![b'h'; dice.below(9)]));
    let mut perm = permission(dice, keys);
    if let Some(given) = rights.roles.get(&role).filter(|given| !given.is_empty() && dice.percent(50)) {
        perm = Permission { perm_type: perm.perm_type, ..dice.pick(given) };
    }
    match dice.below(28) {
        0..3 => Change::Enable(AuthEnableRequest {}),
        3 => Change::Disable(AuthDisableRequest {}),
        4..7 => add_user(&user, hash, dice.percent(25)),
        7 => Change::DeleteUser(AuthUserDeleteRequest { name: user }),
        8..10 => Change::SetPassword(NewPassword { user, hash }),
        10..14 => Change::GrantRole(AuthUserGrantRoleRequest { user, role }),
        14..16 => Change::RevokeRole(AuthUserRevokeRoleRequest { name: user, role }),
        16..19 => Change::AddRole(AuthRoleAddRequest { name: role }),
        19 => Change::DeleteRole(AuthRoleDeleteRequest { role }),
        20..25 => {
            let perm = Some(perm).filter(|_| dice.percent(95));
            Change::GrantPermission(AuthRoleGrantPermissionRequest { name: role, perm })
        }
        _ => {
            Change::RevokePermission(AuthRoleRevokePermissionRequest { role, key: perm.key, range_end: perm.range_end })
        }
    }
}

pub fn draw_caller(dice: &mut Dice, rights: &Rights) -> Identity {
    let (user, latest) = (dice.pick(&USERS).to_owned(), rights.revision());
    let near = dice.pick(&[latest, latest, latest.saturating_sub(4), rights.skipped.start, rights.skipped.end]);
    match dice.below(16) {
        0 => Identity::default(),
        1 => Identity::bad_token(),
        2..5 => Identity::by_certificate(user),
        5..10 => Identity::by_token(user, near.saturating_sub(dice.within(0..3))),
        _ => Identity::by_token(user, latest),
    }
}

pub fn compare_users_and_roles(store: &Store, rights: &Rights) -> Result<(), String> {
    let auth = store.auth();
    same("auth's revision and switch", auth.change_stamp(), (rights.revision(), rights.enabled))?;
    same("the users", auth.user_names(), rights.users.keys().cloned().collect())?;
    same("the roles", auth.role_names(), rights.roles.keys().cloned().collect())?;
    for (name, user) in &rights.users {
        let found = auth.user(name).map(|found| (found.password_hash.as_deref(), &found.roles));
        same("a user", found, Ok((user.password_hash.as_deref(), &user.roles)))?;
    }
    let mut roles = rights.roles.iter();
    roles.try_for_each(|(name, given)| same("a role", auth.role(name).map(|role| &role.permissions), Ok(given)))
}

/// Compares what a drawn caller may do without a command, such as read `range`.
pub fn compare_rights(dice: &mut Dice, store: &Store, rights: &Rights, range: &RangeRequest) -> Result<(), String> {
    let (caller, role, logins) = (draw_caller(dice, rights), dice.pick(&ROLES), Logins::of(store.auth()));
    let expected = rights.of(&caller);
    let found = (logins.are_required(), logins.revision(), logins.check(&caller));
    same("a login", found, (rights.enabled, rights.revision(), expected.clone().map(drop)))?;
    same("whether a caller names a user", caller.is_login(), !caller.user.is_empty())?;
    let found = store.access(&caller).map(|access| {
        let privileges = [Privilege::LoggedIn, Privilege::Root].map(|privilege| access.check_privilege(privilege));
        let read = access.check_keys(Right::Read, KeyRange::new(&range.key, &range.range_end));
        (privileges, access.check_role(role).is_ok(), read)
    });
    let expected = expected.map(|access| {
        ([Ok(()), access.check_root()], access.has_role(role), access.check_read(&range.key, &range.range_end))
    });
    same("a caller's rights", found, expected)
}

/// Adds a user who leaves only a few bytes below the size limit, and then makes drawn changes.
pub fn check_size_limit(dice: &mut Dice, keys: &[Bytes], store: &Store, rights: &Rights) -> Result<(), String> {
    let (mut store, mut rights) = (store.with_auth_alone(), rights.clone());
    let hash = vec![0; SIZE_BYTES_MAX - rights.size_bytes() - dice.below(60) - 21];
    let mut change = add_user("large", hash.into(), false);
    for _ in 0..300 {
        let expected = rights.change(&change).map_err(StoreError::from);
        let command =
            Command { action: Some(action_of(change)), caller: Some(Identity::member()), ..Command::default() };
        same("the outcome of a change near auth's size limit", store.apply(&command, true).map(drop), expected)?;
        change = draw_change(dice, keys, &rights);
    }
    Ok(())
}
