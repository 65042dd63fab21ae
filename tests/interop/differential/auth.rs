//! Random changes to users and roles, and random requests by those users.
//!
//! | Never generated | Why |
//! | --- | --- |
//! | Two grants of one role that start at one key | etcd adds a third where the second is granted again |
//! | A range that ends before its start | It holds no key, and Quorate asks only for the right to its start |
//! | A watch with an open end | etcd asks only for the right to its first key |
//! | A transaction that names no key, without a login | etcd answers it; Quorate does not |
//! | AuthStatus by others than root | Quorate answers it, as etcd does from 3.7 on |

use std::collections::BTreeMap;

use bytes::Bytes;
use quorate_state::keys::key_range::{End, KeyRange};
use quorate_state::methods::*;
use quorate_state::proto::authpb::{Permission, UserAddOptions};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::*;
use tonic::Status;

use super::answers::{Answer, outcome};
use super::generate::Generator;
use super::server_pair::{ServerPair, both};
use crate::support::connection::Connection;
use crate::support::logins::{authenticate, password_of};
use crate::support::requests::Duplex;

const STEPS: usize = 2500;
const USERS: [&str; 4] = ["root", "ann", "bob", "cy"];
const ROLES: [&str; 4] = ["root", "r1", "r2", "r3"];
/// The key ranges that roles are granted. Some are adjacent, some overlap, and some leave a gap of one key.
const GRANTS: [(&[u8], &[u8]); 8] = [
    (b"\0", b"a"),
    (b"a", b"b"),
    (b"a/", b"a0"),
    (b"a/1", b""),
    (b"ab", b"c"),
    (b"b", b""),
    (b"b\0", b"\xff"),
    (b"c", b"\0"),
];

const EXPECTED: &str = "AuthEnable, AuthDisable, AuthStatus, UserAdd, UserGet, UserList, UserDelete, \
    UserChangePassword, UserGrantRole, UserRevokeRole, RoleAdd, RoleGet, RoleList, RoleDelete, RoleGrantPermission, \
    RoleRevokePermission, login, allowed to a user, watch allowed, watch refused, etcdserver: permission denied, \
    etcdserver: invalid auth token, etcdserver: user name is empty, etcdserver: invalid auth management, \
    etcdserver: role name not found, etcdserver: user name not found, etcdserver: role is not granted to the user";

struct Run {
    servers: ServerPair,
    generate: Generator,
    anonymous: [Connection; 2],
    /// Each user's token on each server. A user has only one, since etcd revokes only one when the password changes.
    tokens: BTreeMap<&'static str, [String; 2]>,
}

fn is_in_order(key: &[u8], range_end: &[u8]) -> bool {
    !KeyRange::new(key, range_end).is_empty()
}

fn is_comparable(txn: &TxnRequest) -> bool {
    let mut steps = txn.success.iter().chain(&txn.failure).filter_map(|step| step.request.as_ref());
    txn.compare.iter().all(|compare| is_in_order(&compare.key, &compare.range_end))
        && steps.all(|step| match step {
            Request::RequestRange(range) => is_in_order(&range.key, &range.range_end),
            Request::RequestDeleteRange(delete) => is_in_order(&delete.key, &delete.range_end),
            Request::RequestTxn(nested) => is_comparable(nested),
            Request::RequestPut(_) => true,
        })
}

impl Run {
    /// Makes later calls as user `name`, or without a login if logging in fails.
    async fn act_as(&mut self, name: &'static str) {
        self.servers.clients = self.anonymous.clone();
        if let Some(tokens) = self.tokens.get(name) {
            self.servers.clients = [0, 1].map(|twin| self.anonymous[twin].clone().with_token(&tokens[twin]).unwrap());
            let outcomes = self.servers.ask(MEMBER_LIST, &MemberListRequest::default()).await;
            if self.servers.agreed(&name, outcomes.map(Result::err)).is_some() {
                self.tokens.remove(name);
            }
            return;
        }
        let password = if self.generate.one_in(10) { "wrong".to_owned() } else { password_of(name) };
        let logins = both(self.anonymous.each_ref(), async |client| authenticate(client, name, &password).await).await;
        // Just after a user without a password is deleted, etcd may still give the error meant for that user.
        let reason = |status: &Status| {
            (!status.message().contains("authentication failed")).then(|| (status.code(), status.message().to_owned()))
        };
        let refusals = logins.each_ref().map(|login| login.as_ref().err().map(reason));
        if self.servers.agreed(&name, refusals).is_none() {
            self.servers.note("login");
            self.tokens.insert(name, logins.map(Result::unwrap));
            Box::pin(self.act_as(name)).await;
        }
    }

    async fn manage(&mut self) {
        let (servers, generate) = (&mut self.servers, &mut self.generate);
        let (name, role) = (generate.pick(&USERS).to_owned(), generate.pick(&ROLES).to_owned());
        // Grant the root role rarely: if everyone had it, nothing would be refused.
        let granted =
            if name == "root" || generate.one_in(20) { role.clone() } else { generate.pick(&ROLES[1..]).into() };
        let (password, (key, range_end)) = (password_of(&name), generate.pick(&GRANTS));
        let [key, range_end] = [key, range_end].map(Bytes::from_static);
        match generate.below(100) {
            0..8 => _ = servers.call(AUTH_ENABLE, AuthEnableRequest {}).await,
            8 => _ = servers.call(AUTH_DISABLE, AuthDisableRequest {}).await,
            9..15 => {
                // etcd 3.5 answers AuthStatus only for those who may list users.
                let lists = servers.ask(USER_LIST, &AuthUserListRequest {}).await;
                if lists.iter().all(Result::is_ok) {
                    servers.call(AUTH_STATUS, AuthStatusRequest {}).await;
                }
            }
            15..25 => {
                let options = Some(UserAddOptions { no_password: name == "cy" && generate.one_in(2) });
                servers.call(USER_ADD, AuthUserAddRequest { name, password, options, ..Default::default() }).await;
            }
            25..30 => _ = servers.call(USER_GET, AuthUserGetRequest { name }).await,
            30..32 => _ = servers.call(USER_LIST, AuthUserListRequest {}).await,
            32..34 => _ = servers.call(USER_DELETE, AuthUserDeleteRequest { name }).await,
            34..36 => {
                let request = AuthUserChangePasswordRequest { name, password, ..Default::default() };
                servers.call(USER_CHANGE_PASSWORD, request).await;
            }
            36..52 => _ = servers.call(USER_GRANT_ROLE, AuthUserGrantRoleRequest { user: name, role: granted }).await,
            52..57 => _ = servers.call(USER_REVOKE_ROLE, AuthUserRevokeRoleRequest { name, role }).await,
            57..64 => _ = servers.call(ROLE_ADD, AuthRoleAddRequest { name: role }).await,
            64..70 => _ = servers.call(ROLE_GET, AuthRoleGetRequest { role }).await,
            70..72 => _ = servers.call(ROLE_LIST, AuthRoleListRequest {}).await,
            72 => _ = servers.call(ROLE_DELETE, AuthRoleDeleteRequest { role }).await,
            73..93 => {
                let perm = Some(Permission { perm_type: generate.pick(&[0, 1, 2, 2]), key, range_end });
                servers.call(ROLE_GRANT_PERMISSION, AuthRoleGrantPermissionRequest { name: role, perm }).await;
            }
            _ => {
                _ = servers.call(ROLE_REVOKE_PERMISSION, AuthRoleRevokePermissionRequest { role, key, range_end }).await
            }
        }
    }

    /// Sends one random request. Returns whether it was a request for keys, and was served.
    async fn work(&mut self) -> bool {
        let (servers, generate) = (&mut self.servers, &mut self.generate);
        let (id, range, delete, txn) = (generate.lease(), generate.range(), generate.delete(), generate.txn());
        match generate.below(24) {
            0..5 if is_in_order(&range.key, &range.range_end) => return servers.call(RANGE, range).await.is_some(),
            5..10 => return servers.call(PUT, generate.put()).await.is_some(),
            10..12 if is_in_order(&delete.key, &delete.range_end) => {
                return servers.call(DELETE_RANGE, delete).await.is_some();
            }
            12..16 if is_comparable(&txn) && !txn.compare.is_empty() => return servers.call(TXN, txn).await.is_some(),
            16 => _ = servers.call(LEASE_GRANT, LeaseGrantRequest { id: id.max(1), ttl: 3600 }).await,
            17 => _ = servers.call(LEASE_REVOKE, LeaseRevokeRequest { id }).await,
            18 => _ = servers.call(LEASE_KEEP_ALIVE, LeaseKeepAliveRequest { id }).await,
            19 => _ = servers.call(LEASE_TIME_TO_LIVE, LeaseTimeToLiveRequest { id, keys: generate.one_in(2) }).await,
            20 => _ = servers.call(LEASE_LEASES, LeaseLeasesRequest {}).await,
            21 => _ = servers.call(COMPACT, CompactionRequest::default()).await,
            _ if is_in_order(&range.key, &range.range_end) && range.keys().end != End::Open => self.watch(range).await,
            _ => {}
        }
        false
    }

    async fn watch(&mut self, RangeRequest { key, range_end, .. }: RangeRequest) {
        let create = RequestUnion::CreateRequest(WatchCreateRequest { key, range_end, ..Default::default() });
        let request = WatchRequest { request_union: Some(create) };
        let first =
            async |client| outcome(async { Duplex::open(client, WATCH, request.clone()).await?.next().await }.await);
        let responses = both(self.servers.clients.each_ref(), first).await;
        let response = self.servers.agreed(&request, responses).unwrap().normalised();
        self.servers.note(if response.canceled { "watch refused" } else { "watch allowed" });
    }
}

#[tokio::test]
async fn etcd_and_quorate_allow_and_refuse_the_same() {
    let (servers, generate) = (ServerPair::start().await, Generator::new(super::seed()));
    let mut run = Run { anonymous: servers.clients.clone(), servers, generate, tokens: BTreeMap::new() };
    for _ in 0..STEPS {
        let managing = run.generate.one_in(3);
        let name = if managing && !run.generate.one_in(5) { "root" } else { run.generate.pick(&USERS) };
        run.act_as(name).await;
        if managing {
            run.manage().await;
        } else if run.work().await && name != "root" && run.tokens.contains_key(name) {
            run.servers.note("allowed to a user");
        }
    }
    println!("{:#?}", run.servers.seen);
    let unseen: Vec<_> = EXPECTED.split(", ").filter(|kind| !run.servers.seen.contains_key(*kind)).collect();
    assert!(unseen.is_empty(), "never seen: {unseen:?}");
}
