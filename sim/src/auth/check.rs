//! The part of the checks on responses that is about auth, and the check that watches show nothing without permission.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::*;
use bytes::Bytes;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::{AuthChange, Identity};

use super::model::{Access, Rights};
use crate::check::Violation;
use crate::check::model::{Replay, State};
use crate::workload::{Answer, Call, History, Login, WatchSession};

thread_local! {
    /// The results of bcrypt, which is slow on purpose.
    static VERIFIED: RefCell<BTreeMap<(Bytes, String), bool>> = const { RefCell::new(BTreeMap::new()) };
}

fn is_hash_of(hash: &Bytes, password: &str) -> bool {
    let verify = || str::from_utf8(hash).is_ok_and(|hash| bcrypt::verify(password, hash).unwrap_or(false));
    VERIFIED.with_borrow_mut(|known| *known.entry((hash.clone(), password.to_owned())).or_insert_with(verify))
}

/// A client's identity. A token gets the latest auth revision at which it can have been issued.
pub fn identity_of(login: &Login, history: &History, replay: &Replay) -> Identity {
    match *login {
        Login::Anonymous => Identity::default(),
        Login::Certificate(user) => Identity::by_certificate(user.to_owned()),
        Login::Token { user, issued_by, .. } => {
            let issue = &history.operations[issued_by];
            let Call::Authenticate(request) = &issue.call else { unreachable!("only logins return tokens") };
            let states = replay.states_during(issue.began, issue.ended).iter();
            let latest = states.rev().find(|state| log_in(request, &state.rights).is_ok());
            Identity::by_token(user.to_owned(), latest.map_or(0, |state| state.rights.revision()))
        }
    }
}

fn log_in(request: &AuthenticateRequest, rights: &Rights) -> Result<(), ApiError> {
    match rights.users.get(&request.name).map(|user| &user.password_hash) {
        _ if !rights.enabled => Err(ApiError::AuthNotEnabled),
        Some(None) => Err(ApiError::NoPasswordUser),
        Some(Some(hash)) if is_hash_of(hash, &request.password) => Ok(()),
        _ => Err(ApiError::AuthFailed),
    }
}

pub fn is_change(call: &Call) -> bool {
    use Call::*;
    matches!(call, EnableAuth(_) | DisableAuth(_) | AddUser(_) | DeleteUser(_) | SetPassword(_) | GrantRole(_))
        || matches!(call, RevokeRole(_) | AddRole(_) | DeleteRole(_) | GrantPermission(_) | RevokePermission(_))
}

/// Whether a logged change is what a member should make of the call.
pub fn is_made_of(made: &AuthChange, call: &Call) -> bool {
    let is_given = |hash: &Bytes, password: &str, hashed: &str| match password {
        "" => BASE64_STANDARD.encode(hash) == hashed,
        _ => is_hash_of(hash, password),
    };
    match (made.change.as_ref().expect("a change is named"), call) {
        (Change::Enable(_), Call::EnableAuth(_)) | (Change::Disable(_), Call::DisableAuth(_)) => true,
        (Change::AddUser(user), Call::AddUser(asked)) => {
            let has_none = asked.options.unwrap_or_default().no_password;
            (user.name == asked.name && user.options == asked.options && user.roles.is_empty())
                && (has_none || is_given(&user.password, &asked.password, &asked.hashed_password))
        }
        (Change::SetPassword(new), Call::SetPassword(asked)) => {
            new.user == asked.name && is_given(&new.hash, &asked.password, &asked.hashed_password)
        }
        (Change::DeleteUser(made), Call::DeleteUser(asked)) => made == asked,
        (Change::GrantRole(made), Call::GrantRole(asked)) => made == asked,
        (Change::RevokeRole(made), Call::RevokeRole(asked)) => made == asked,
        (Change::AddRole(made), Call::AddRole(asked)) => made == asked,
        (Change::DeleteRole(made), Call::DeleteRole(asked)) => made == asked,
        (Change::GrantPermission(made), Call::GrantPermission(asked)) => made == asked,
        (Change::RevokePermission(made), Call::RevokePermission(asked)) => made == asked,
        _ => false,
    }
}

/// What a call of the Auth service that changes nothing returns. `None` stands for any answer.
pub fn read(
    call: &Call,
    login: &Login,
    access: Result<Access, ApiError>,
    rights: &Rights,
) -> Result<Option<Answer>, ApiError> {
    let header = None;
    Ok(Some(match call {
        Call::Authenticate(request) => return log_in(request, rights).map(|()| None),
        Call::AuthStatus(_) => {
            (*login != Login::Anonymous).then_some(access).transpose()?;
            Answer::AuthStatus(AuthStatusResponse { header, enabled: rights.enabled, auth_revision: rights.revision() })
        }
        Call::Users(_) => {
            access?.check_root()?;
            Answer::Users(AuthUserListResponse { header, users: rights.users.keys().cloned().collect() })
        }
        Call::Roles(_) => {
            access?.check_root()?;
            Answer::Roles(AuthRoleListResponse { header, roles: rights.roles.keys().cloned().collect() })
        }
        Call::GetUser(request) => {
            access.and_then(|access| if request.name == login.user() { Ok(()) } else { access.check_root() })?;
            let user = rights.users.get(&request.name).ok_or(ApiError::UserNotFound)?;
            Answer::GetUser(AuthUserGetResponse { header, roles: user.roles.iter().cloned().collect() })
        }
        Call::GetRole(request) => {
            access?.has_role(&request.role).then_some(()).ok_or(ApiError::PermissionDenied)?;
            let perm = rights.roles.get(&request.role).ok_or(ApiError::RoleNotFound)?.clone();
            Answer::GetRole(AuthRoleGetResponse { header, perm })
        }
        other => unreachable!("{other:?} is no read of the Auth service"),
    }))
}

/// Checks that a user got each event only if allowed to read the watched keys at some time since the event, and that a
/// watch was refused or cancelled only for a reason that held at some time.
pub fn check_watches(history: &History, replay: &Replay) -> Result<(), Violation> {
    for WatchSession { login, request, responses, .. } in
        history.watches.iter().filter(|watch| watch.login != Login::ROOT)
    {
        let identity = identity_of(login, history, replay);
        let verdict = |state: &State| state.rights.of(&identity)?.check_read(&request.key, &request.range_end);
        for (at, response) in responses {
            let mut states = replay.states_during(Duration::ZERO, *at).iter().rev();
            let is_sound = match response.events.last().and_then(|event| event.kv.as_ref()) {
                Some(kv) => {
                    states.take_while(|state| state.revision >= kv.mod_revision).any(|state| verdict(state).is_ok())
                }
                None if response.cancel_reason.ends_with(&ApiError::PermissionDenied.to_string()) => {
                    states.any(|state| verdict(state) == Err(ApiError::PermissionDenied))
                }
                None => true,
            };
            if !is_sound {
                let message = format!("the watch of {:?} as {login:?} got {response:?}", request.key);
                return Err(Violation { checker: "permissions", message, at: *at, operations: Vec::new() });
            }
        }
    }
    Ok(())
}

/// A call that has to be refused while auth is on, and was not.
#[derive(Debug)]
pub struct ForbiddenCall {
    pub method: &'static str,
    /// When the oldest state that the member may have gone by came into force.
    pub since: Duration,
    pub ended: Duration,
    pub refusal: ApiError,
    pub outcome: Result<(), ApiError>,
}

/// Checks that auth may have been off at each of the calls. A wall clock that is set back prolongs tokens.
pub fn check_forbidden_calls(calls: &[ForbiddenCall], replay: &Replay, is_clock_back: bool) -> Result<(), Violation> {
    let is_wrong = |call: &&ForbiddenCall| {
        !(is_clock_back && call.refusal == ApiError::InvalidToken)
            && replay.states_during(call.since, call.ended).iter().all(|state| state.rights.enabled)
    };
    calls.iter().find(is_wrong).map_or(Ok(()), |call| {
        Err(Violation { checker: "permissions", message: format!("{call:?}"), at: call.ended, operations: Vec::new() })
    })
}
