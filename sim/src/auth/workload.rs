//! An administrator who keeps changing users and roles, and users who make drawn requests and watch meanwhile.

use std::sync::LazyLock;
use std::time::Duration;

use base64::prelude::*;
use quorate_rt::task::{unless, within};
use quorate_state::error::ApiError;
use quorate_state::proto::authpb::{Permission, UserAddOptions};
use quorate_state::proto::etcd::*;

use crate::check::applied_changes::covers;
use crate::dice::Dice;
use crate::watch;
use crate::workload::grammar::{self, Grammar};
use crate::workload::{Answer, Call, Client, Failure, Login, Phase, ProxyWatch, Target};

/// The users other than root. At first each has a role of the same name.
pub const USERS: [&str; 2] = ["ann", "bob"];
const USER_WITHOUT_PASSWORD: &str = "cid";
pub const BCRYPT_COST: u32 = 4;
pub(super) const PASSWORDS: [&str; 2] = ["sesame", "swordfish"];

/// The first password as a client that hashes it itself sends it. That saves members the hashing.
static HASHED_PASSWORD: LazyLock<String> = LazyLock::new(|| {
    let hash = bcrypt::hash_with_salt(PASSWORDS[0], BCRYPT_COST, [7; 16]).expect("the cost is valid");
    BASE64_STANDARD.encode(hash.to_string())
});

pub(crate) async fn administer<T: Target>(mut client: Client<T>) {
    let mut setup = vec![Call::EnableAuth(AuthEnableRequest {})];
    for name in ["root", USERS[0], USERS[1]].map(str::to_owned) {
        let perm = Some(Permission { perm_type: 2, key: "~".into(), range_end: vec![0].into() });
        setup.extend([
            Call::AddUser(AuthUserAddRequest {
                name: name.clone(),
                hashed_password: HASHED_PASSWORD.clone(),
                ..Default::default()
            }),
            Call::AddRole(AuthRoleAddRequest { name: name.clone() }),
            Call::EnableAuth(AuthEnableRequest {}),
            Call::GrantRole(AuthUserGrantRoleRequest { user: name.clone(), role: name.clone() }),
            Call::GrantPermission(AuthRoleGrantPermissionRequest { name, perm }),
        ]);
    }
    let (name, options) = (USER_WITHOUT_PASSWORD.to_owned(), Some(UserAddOptions { no_password: true }));
    // Drawn calls seldom come to these cases.
    setup.extend([
        Call::AddUser(AuthUserAddRequest { name, options, ..Default::default() }),
        Call::AddUser(AuthUserAddRequest { name: "dot".into(), password: PASSWORDS[1].into(), ..Default::default() }),
        Call::AddRole(AuthRoleAddRequest::default()),
    ]);
    for call in setup {
        while client.is_working() && !is_settled(&client.call_drawn(call.clone()).await.1) {
            client.rest(Duration::from_millis(200)).await;
            client.switch_member();
        }
    }
    while client.is_working() {
        client.rest(Duration::from_millis(350)).await;
        client.switch_member();
        let call = if client.dice.percent(20) { draw_read(&mut client.dice) } else { draw_change(&mut client.dice) };
        client.call_drawn(call).await.1.ok();
    }
}

/// Whether a change has been made or refused for good.
fn is_settled(result: &Result<Answer, Failure>) -> bool {
    let is_final = |why: &str| ["exist", "root", "role name is empty"].iter().any(|word| why.contains(word));
    result.as_ref().err().is_none_or(|failure| matches!(failure, Failure::Refused(why) if is_final(why)))
}

fn draw_name(dice: &mut Dice) -> String {
    if dice.percent(92) { dice.pick(&USERS) } else { dice.pick(&["root", "nobody", ""]) }.to_owned()
}

fn draw_change(dice: &mut Dice) -> Call {
    let (name, role) = (draw_name(dice), draw_name(dice));
    let (key, range_end) = Grammar { dice, latest: 0 }.span();
    let (password, hashed_password) = match dice.below(3) {
        0 => (dice.pick(&PASSWORDS).to_owned(), String::new()),
        _ => (String::new(), HASHED_PASSWORD.clone()),
    };
    match dice.below(60) {
        0 => Call::DisableAuth(AuthDisableRequest {}),
        1..7 => Call::EnableAuth(AuthEnableRequest {}),
        7 => Call::DeleteUser(AuthUserDeleteRequest { name }),
        8..13 => {
            let options = dice.percent(15).then_some(UserAddOptions { no_password: true });
            Call::AddUser(AuthUserAddRequest { name, password, options, hashed_password })
        }
        13..15 => Call::SetPassword(AuthUserChangePasswordRequest { name, password, hashed_password }),
        15..19 => Call::RevokeRole(AuthUserRevokeRoleRequest { name, role }),
        19..28 => Call::GrantRole(AuthUserGrantRoleRequest { user: name, role }),
        28 => Call::DeleteRole(AuthRoleDeleteRequest { role }),
        29..33 => Call::AddRole(AuthRoleAddRequest { name: role }),
        33..42 if dice.percent(30) => {
            Call::RevokePermission(AuthRoleRevokePermissionRequest { role, key: "~".into(), range_end: vec![0].into() })
        }
        33..42 => Call::RevokePermission(AuthRoleRevokePermissionRequest { role, key, range_end }),
        _ => {
            let perm = dice.percent(97).then(|| Permission { perm_type: dice.pick(&[0, 1, 2, 2]), key, range_end });
            Call::GrantPermission(AuthRoleGrantPermissionRequest { name: role, perm })
        }
    }
}

fn draw_read(dice: &mut Dice) -> Call {
    match dice.below(8) {
        7 => Call::Authenticate(AuthenticateRequest { name: USER_WITHOUT_PASSWORD.to_owned(), password: "any".into() }),
        0 => Call::AuthStatus(AuthStatusRequest {}),
        1 => Call::Users(AuthUserListRequest {}),
        2 => Call::Roles(AuthRoleListRequest {}),
        3 | 4 => Call::GetUser(AuthUserGetRequest { name: draw_name(dice) }),
        _ => Call::GetRole(AuthRoleGetRequest { role: draw_name(dice) }),
    }
}

/// Picks a login anew: a token if a password is accepted, and otherwise a certificate or none.
async fn log_in<T: Target>(client: &mut Client<T>, user: &'static str) {
    client.login = Login::Anonymous;
    if client.dice.percent(50) {
        let password = PASSWORDS[usize::from(client.dice.percent(15))].to_owned();
        let call = Call::Authenticate(AuthenticateRequest { name: user.to_owned(), password });
        if let (issued_by, Ok(Answer::Authenticate(AuthenticateResponse { token, .. }))) = client.call_drawn(call).await
        {
            return client.login = Login::Token { user, token, issued_by };
        }
    }
    if client.dice.percent(90) {
        client.login = Login::Certificate(user);
    }
}

pub(crate) async fn act_as<T: Target>(mut client: Client<T>, user: &'static str) {
    while client.is_working() {
        log_in(&mut client, user).await;
        // An invalid token is tried a few more times, in case some member still takes it.
        let mut chances = 3;
        while client.is_working() && chances > 0 && !client.dice.percent(3) {
            client.rest(client.workload.mix.rest).await;
            client.switch_member();
            if client.dice.percent(15) {
                let call =
                    if client.dice.percent(75) { draw_read(&mut client.dice) } else { draw_change(&mut client.dice) };
                client.call_drawn(call).await.1.ok();
            } else if let Some(Some(reason)) = grammar::call_at_random(&mut client).await {
                chances -= i32::from(
                    [ApiError::InvalidToken, ApiError::UserEmpty].iter().any(|error| reason == error.to_string()),
                );
            }
        }
    }
}

pub(crate) async fn watch_as<T: Target>(mut client: Client<T>, user: &'static str, proxy: Option<ProxyWatch>) {
    while client.is_working() {
        if client.login == Login::ROOT || client.dice.percent(25) {
            log_in(&mut client, user).await;
        }
        let (key, range_end) = Grammar { dice: &mut client.dice, latest: 0 }.span();
        let start_revision = (client.latest_revision() - 20).max(1) * i64::from(client.dice.percent(30));
        let mut request = WatchCreateRequest { key, range_end, start_revision, ..WatchCreateRequest::default() };
        // Users of a proxy often watch the same keys, which must not make them share their permissions.
        let proxy = proxy.as_ref().filter(|_| client.login.token().is_some() && client.dice.percent(60));
        let is_common = proxy.is_some() && client.dice.percent(70);
        if is_common || request.key.is_empty() || !covers(&request.key, &request.range_end, &request.key) {
            (request.key, request.range_end) = ("~".into(), vec![0].into());
        }
        let shared = client.workload.shared.clone();
        let ended = shared.phase.wait_until(|&phase| phase > Phase::Working);
        let watching = watch::workload::follow(&mut client, &mut request, false, None, proxy);
        within::<T::Runtime, _>(Duration::from_secs(8), unless(ended, watching)).await;
        client.rest(Duration::from_secs(1)).await;
        client.switch_member();
    }
}
