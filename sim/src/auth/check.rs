//! A simple model of users and roles, and a check that clients accessed only the keys that they had permission for. The
//! model covers only the auth changes that the scenarios make.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use quorate_state::proto::authpb::Permission;
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::identity::Proof;

use crate::Revision;
use crate::check::applied_changes::covers;

#[derive(Clone, Default)]
struct User {
    /// The value of `Rights::changes` when the password was set.
    since: u64,
    roles: BTreeSet<String>,
}

/// The model's users, roles and permissions. Every permission is read-write, and auth is never disabled again.
#[derive(Clone, Default)]
pub struct Rights {
    enabled: bool,
    changes: u64,
    users: BTreeMap<String, User>,
    roles: BTreeMap<String, Vec<Permission>>,
}

impl Rights {
    pub fn change(&mut self, change: Change) {
        let since = self.changes + 1;
        let changed = match change {
            Change::Enable(_) => return self.enabled = true,
            Change::AddUser(user) => {
                let name = String::from_utf8_lossy(&user.name).into_owned();
                !self.users.contains_key(&name) && self.users.insert(name, User { since, ..User::default() }).is_none()
            }
            Change::DeleteUser(request) => self.users.remove(&request.name).is_some(),
            Change::SetPassword(new) => self.users.get_mut(&new.user).map(|user| user.since = since).is_some(),
            Change::GrantRole(request) => {
                self.users.get_mut(&request.user).is_some_and(|user| user.roles.insert(request.role))
            }
            Change::RevokeRole(request) => {
                self.users.get_mut(&request.name).is_some_and(|user| user.roles.remove(&request.role))
            }
            Change::AddRole(request) => {
                !self.roles.contains_key(&request.name) && self.roles.insert(request.name, Vec::new()).is_none()
            }
            Change::GrantPermission(request) => {
                self.roles.get_mut(&request.name).map(|all| all.extend(request.perm)).is_some()
            }
            Change::RevokePermission(request) => {
                let all = self.roles.get_mut(&request.role);
                all.is_some_and(|all| all.extract_if(.., |given| given.key == request.key).count() > 0)
            }
            Change::Disable(_) | Change::DeleteRole(_) => unreachable!("no scenario makes this change"),
        };
        self.changes += u64::from(changed);
    }

    /// Whether the caller may perform a logged action. Users other than root log only puts, so nothing
    /// else is modelled.
    pub fn allows(&self, caller: Option<&Identity>, action: &Action) -> bool {
        let Some(caller) = caller.filter(|_| self.enabled) else { return !self.enabled };
        // A token must not predate the password. The auth revision starts at 1 and `since` at 0, hence `>`.
        let user = self.users.get(&caller.user).filter(|user| caller.auth_revision > user.since);
        match (caller.proof(), user, action) {
            (Proof::Member, ..) => true,
            (Proof::Token, Some(user), Action::Put(put)) => self.has_right(user, &put.key),
            (Proof::Token, Some(user), _) => user.roles.contains("root"),
            _ => false,
        }
    }

    fn has_right(&self, user: &User, key: &[u8]) -> bool {
        let mut given = user.roles.iter().filter_map(|role| self.roles.get(role)).flatten();
        user.roles.contains("root") || given.any(|given| covers(&given.key, &given.range_end, key))
    }
}

/// A call in which a logged-in client read, watched or wrote a key.
#[derive(Clone, Debug)]
pub struct AuthenticatedCall {
    pub user: String,
    /// The revision in the response to the client's login.
    pub logged_in_at: Revision,
    pub key: Bytes,
    /// The client needed the permission at some revision in this inclusive range.
    pub during: (Revision, Revision),
}

/// The rights after each auth change, with the store's revision at that time.
#[derive(Default)]
pub struct Timeline(pub Vec<(Revision, Rights)>);

impl Timeline {
    fn during(&self, (first, last): (Revision, Revision)) -> impl Iterator<Item = &Rights> {
        let start = self.0.partition_point(|(at, _)| *at < first).saturating_sub(1);
        self.0[start..].iter().take_while(move |(at, _)| *at <= last).map(|(_, rights)| rights)
    }

    /// Checks that during the call the user had permission for the key, and still had the password used to log in.
    pub fn judge(&self, contact: &AuthenticatedCall) -> Result<(), String> {
        let at_login = self.during((contact.logged_in_at, contact.logged_in_at));
        let passwords: Vec<_> = at_login.filter_map(|rights| Some(rights.users.get(&contact.user)?.since)).collect();
        let entitled = self.during(contact.during).any(|rights| {
            let user = rights.users.get(&contact.user).filter(|user| passwords.contains(&user.since));
            user.is_some_and(|user| rights.has_right(user, &contact.key))
        });
        if entitled { Ok(()) } else { Err(format!("no right for {contact:?}")) }
    }
}
