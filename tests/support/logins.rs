//! Short ways to set up users and to log in.

use quorate_state::methods::*;
use quorate_state::proto::authpb::{Permission, permission};
use quorate_state::proto::etcd::*;
use tonic::Status;

use super::connection::Connection;
use super::requests::prefix;

pub const CHEAP_HASHES: &str = "--bcrypt-cost=4";

pub fn password_of(name: &str) -> String {
    format!("{name}-sesame")
}

/// Adds a user, with a role of the same name that may read and write under `prefixes`.
pub async fn add_user(admin: &Connection, name: &str, prefixes: &[&str]) {
    let user = AuthUserAddRequest { name: name.into(), password: password_of(name), ..Default::default() };
    admin.call(USER_ADD, user).await.unwrap();
    admin.call(ROLE_ADD, AuthRoleAddRequest { name: name.into() }).await.unwrap();
    admin.call(USER_GRANT_ROLE, AuthUserGrantRoleRequest { user: name.into(), role: name.into() }).await.unwrap();
    for RangeRequest { key, range_end, .. } in prefixes.iter().map(|start| prefix(start)) {
        let perm = Some(Permission { perm_type: permission::Type::Readwrite.into(), key, range_end });
        admin.call(ROLE_GRANT_PERMISSION, AuthRoleGrantPermissionRequest { name: name.into(), perm }).await.unwrap();
    }
}

pub async fn revoke_prefix(admin: &Connection, role: &str, start: &str) {
    let RangeRequest { key, range_end, .. } = prefix(start);
    let request = AuthRoleRevokePermissionRequest { role: role.into(), key, range_end };
    admin.call(ROLE_REVOKE_PERMISSION, request).await.unwrap();
}

/// Adds the user root and enables auth. Returns a connection that is logged in as root.
pub async fn enable_auth(client: &Connection) -> Connection {
    add_user(client, "root", &[]).await;
    client.call(AUTH_ENABLE, AuthEnableRequest {}).await.unwrap();
    log_in(client, "root").await
}

pub async fn authenticate(client: &Connection, name: &str, password: &str) -> Result<String, Status> {
    let request = AuthenticateRequest { name: name.into(), password: password.into() };
    Ok(client.call(AUTHENTICATE, request).await?.token)
}

pub async fn token_of(client: &Connection, name: &str) -> String {
    authenticate(client, name, &password_of(name)).await.unwrap()
}

pub async fn log_in(client: &Connection, name: &str) -> Connection {
    client.clone().with_token(&token_of(client, name).await).unwrap()
}
