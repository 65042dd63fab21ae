//! An administrator who keeps making and revoking tokens, and changing the rights of their users.

use parking_lot::Mutex;
use quorate_state::proto::authpb::{Permission, UserAddOptions};
use quorate_state::proto::consul::{AddTokenResponse, RevokeTokenRequest, Token};
use quorate_state::proto::etcd::*;

use super::keys::PREFIXES;
use super::model::rights::{KEYS, NODES, REGISTRY, end_of};
use crate::cluster::direct_calls::root;
use crate::cluster::program_link::{FaultsEnded, rest};
use crate::dice::Dice;
use crate::env::runtime::dice;
use crate::{call, call_until_answered};

/// Each has a role of the same name.
const USERS: [&str; 2] = ["eve", "fay"];

/// Every token that has been made, revoked or not.
#[derive(Default)]
pub struct Tokens(Mutex<Vec<AddTokenResponse>>);

impl Tokens {
    fn draw_recent(&self) -> Option<AddTokenResponse> {
        let all = self.0.lock();
        all.iter().rev().nth(dice(|dice| dice.below(all.len().clamp(1, 3)))).cloned()
    }

    /// A recent token's secret, or now and then none.
    pub fn draw_secret(&self) -> String {
        self.draw_recent().filter(|_| dice(|dice| dice.percent(95))).map(|token| token.secret).unwrap_or_default()
    }
}

fn permission(perm_type: i32, prefix: String) -> Permission {
    Permission { perm_type, range_end: end_of(&prefix).into(), key: prefix.into() }
}

fn draw_permission(dice: &mut Dice) -> Permission {
    let prefix = match dice.below(8) {
        0..5 => [KEYS, dice.pick(&PREFIXES)].concat(),
        5 | 6 => [REGISTRY, dice.pick(&["api/", "db/"])].concat(),
        _ => NODES.to_owned(),
    };
    permission(dice.pick(&[0, 1, 2, 2]), prefix)
}

/// Adds the user and its role where they are missing, and makes a token for it.
async fn add_user(name: &str, tokens: &Tokens) {
    let (options, name) = (Some(UserAddOptions { no_password: true }), || name.to_owned());
    call_until_answered!(root(), auth.user_add(AuthUserAddRequest { name: name(), options, ..Default::default() }))
        .ok();
    call_until_answered!(root(), auth.role_add(AuthRoleAddRequest { name: name() })).ok();
    call_until_answered!(root(), auth.user_grant_role(AuthUserGrantRoleRequest { user: name(), role: name() })).ok();
    add_token(name(), tokens).await;
}

async fn add_token(user: String, tokens: &Tokens) {
    let added = call!(root(), consul.add_token(Token { user, ..Token::default() })).await;
    tokens.0.lock().extend(added);
}

async fn grant(role: &str, permission: Permission) {
    let request = AuthRoleGrantPermissionRequest { name: role.to_owned(), perm: Some(permission) };
    call!(root(), auth.role_grant_permission(request)).await.ok();
}

pub async fn administer(faults_ended: &FaultsEnded, tokens: &Tokens) {
    for user in USERS {
        add_user(user, tokens).await;
        grant(user, permission(2, format!("{KEYS}lock/"))).await;
        for _ in 0..3 {
            grant(user, dice(draw_permission)).await;
        }
    }
    loop {
        rest(faults_ended, 700).await;
        let (user, permission) = dice(|dice| (dice.pick(&USERS), draw_permission(dice)));
        match (dice(|dice| dice.below(14)), tokens.draw_recent()) {
            (0..2, Some(AddTokenResponse { id, .. })) => {
                _ = call!(root(), consul.revoke_token(RevokeTokenRequest { id })).await
            }
            (0..5, _) => add_token(user.to_owned(), tokens).await,
            (5, _) => {
                call!(root(), auth.user_delete(AuthUserDeleteRequest { name: user.to_owned() })).await.ok();
                add_user(user, tokens).await;
            }
            (6..9, _) => {
                let (role, Permission { key, range_end, .. }) = (user.to_owned(), permission);
                call!(root(), auth.role_revoke_permission(AuthRoleRevokePermissionRequest { role, key, range_end }))
                    .await
                    .ok();
            }
            _ => grant(user, permission).await,
        }
    }
}
