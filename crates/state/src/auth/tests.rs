//! Tests of permissions, logins, and changes to users and roles.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;

use super::changes::SIZE_BYTES_MAX;
use super::*;
use crate::Store;
use crate::error::StoreError;
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::*;
use crate::proto::store::auth_change::Change;
use crate::proto::store::command::Action;
use crate::proto::store::{AuthChange, Command, Identity, NewPassword};
use crate::testing::requests::{key, names, range_end};
use crate::testing::{cases, command, reloaded};

fn user(name: &str, roles: &[&str]) -> authpb::User {
    let roles = roles.iter().map(ToString::to_string).collect();
    authpb::User { name: name.to_owned().into(), password: "hash".into(), roles, options: None }
}

/// A store with auth enabled, in which the user Ann has one role for each list of permissions.
fn store_with(roles: &[Vec<Permission>]) -> Store {
    let role_names: Vec<_> = (0..roles.len()).map(|number| number.to_string()).collect();
    let role =
        |(name, given): (&String, &Vec<_>)| authpb::Role { name: name.clone().into(), key_permission: given.clone() };
    let users = vec![user(ROOT, &[ROOT]), user("ann", &role_names.iter().map(String::as_str).collect::<Vec<_>>())];
    let mut store = Store::default();
    store.import_auth(true, 5, users, role_names.iter().zip(roles).map(role).collect());
    store
}

fn ann() -> Identity {
    Identity::by_token("ann".into(), 5)
}

fn apply(store: &mut Store, caller: Identity, action: Action) -> Result<(), StoreError> {
    store.apply(&Command { caller: Some(caller), ..command(action) }, true).map(drop)
}

fn change(store: &mut Store, change: Change) -> Result<(), StoreError> {
    apply(store, Identity::member(), Action::Auth(AuthChange { change: Some(change) }))
}

fn contents(auth: &Auth) -> impl PartialEq + std::fmt::Debug + use<> {
    (auth.summary, auth.user_rows().collect::<Vec<_>>(), auth.role_rows().collect::<Vec<_>>(), auth.size_bytes)
}

/// Any permission, including one of the unknown type 3.
fn permission() -> impl Strategy<Value = Permission> + Clone {
    (0..4, key(), range_end()).prop_map(|(perm_type, key, range_end)| Permission { perm_type, key, range_end })
}

fn any_change() -> impl Strategy<Value = Change> {
    let name = || prop::sample::select(&["", ROOT, ROOT, "a", "b", "c", "d"][..]).prop_map(str::to_owned);
    (0..16, name(), name(), permission()).prop_map(|(kind, name, role, given)| match kind {
        0 => Change::Enable(AuthEnableRequest {}),
        1 => Change::Disable(AuthDisableRequest {}),
        2 | 3 => Change::AddUser(user(&name, &[])),
        4 => Change::DeleteUser(AuthUserDeleteRequest { name }),
        5 => Change::SetPassword(NewPassword { user: name, hash: given.key }),
        6..9 => Change::GrantRole(AuthUserGrantRoleRequest { user: name, role }),
        9 => Change::RevokeRole(AuthUserRevokeRoleRequest { name, role }),
        10 | 11 => Change::AddRole(AuthRoleAddRequest { name }),
        12 => Change::DeleteRole(AuthRoleDeleteRequest { role }),
        13 | 14 => Change::GrantPermission(AuthRoleGrantPermissionRequest { name, perm: Some(given) }),
        _ => Change::RevokePermission(AuthRoleRevokePermissionRequest {
            role,
            key: given.key,
            range_end: given.range_end,
        }),
    })
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn a_range_is_allowed_only_if_each_of_its_keys_is(
        roles in vec(vec(permission(), 0..6), 0..4),
        asked in vec((key(), range_end()), 20),
    ) {
        let (store, all) = (store_with(&roles), roles.concat());
        for ((start, end), right) in asked.iter().flat_map(|asked| [(asked, Right::Read), (asked, Right::Write)]) {
            // A gap in the permissions begins at an edge of some range, or at the key that follows an edge.
            let edges = all.iter().flat_map(|given| [&given.key, &given.range_end]);
            let probes = edges.flat_map(|edge| [edge.to_vec(), [&edge[..], &[0]].concat()]);
            let mut probes = probes.filter(|probe| names(start, end, probe)).chain([start.to_vec()]);
            let of_kind = |given: &&Permission| [right as i32, 2].contains(&given.perm_type);
            let expected = probes.all(|probe| all.iter().filter(of_kind).any(|given| names(&given.key, &given.range_end, &probe)));
            let verdict = store.access(&ann()).unwrap().check_keys(right, KeyRange::new(start, end));
            assert_eq!(verdict.is_ok(), expected, "{right:?} {start:?} {end:?}");
        }
    }

    #[test]
    fn changes_are_all_or_nothing_keep_root_and_survive_a_snapshot(changes in vec(any_change(), 0..80)) {
        let mut store = Store::default();
        for next in changes {
            let before = contents(&store.auth);
            if change(&mut store, next).is_err() {
                assert_eq!(contents(&store.auth), before);
            }
            assert!(!store.auth.is_enabled() || store.auth.users[ROOT].roles.contains(ROOT));
        }
        assert_eq!(contents(&reloaded(&store).auth), contents(&store.auth));
    }
}

#[test]
fn a_step_without_the_right_refuses_its_transaction_wherever_it_hides() {
    let given = |kind: permission::Type, key: &'static str| Permission {
        perm_type: kind.into(),
        key: key.into(),
        ..Default::default()
    };
    let mut store = store_with(&[vec![given(permission::Type::Write, "w"), given(permission::Type::Read, "r")]]);
    let put = |key: &'static str, lease, prev_kv| PutRequest { key: key.into(), lease, prev_kv, ..Default::default() };
    apply(&mut store, Identity::member(), Action::LeaseGrant(LeaseGrantRequest { id: 1, ttl: 9 })).unwrap();
    apply(&mut store, Identity::member(), Action::Put(put("r", 1, false))).unwrap();
    let delete = |key: &'static str, prev_kv| DeleteRangeRequest { key: key.into(), prev_kv, range_end: Bytes::new() };
    let read = |key: &'static str| Request::RequestRange(RangeRequest { key: key.into(), ..Default::default() });
    let compare = |key: &'static str| {
        let compare = vec![Compare { key: key.into(), ..Default::default() }];
        Request::RequestTxn(TxnRequest { compare, ..Default::default() })
    };
    let never_taken = |step| TxnRequest { failure: vec![RequestOp { request: Some(step) }], ..Default::default() };
    for (step, allowed) in [
        (Request::RequestPut(put("w", 0, false)), true),
        (Request::RequestPut(put("r", 0, false)), false),
        (Request::RequestPut(put("w", 0, true)), false),
        (Request::RequestPut(put("w", 1, false)), false),
        (Request::RequestDeleteRange(delete("w", false)), true),
        (Request::RequestDeleteRange(delete("w", true)), false),
        (Request::RequestDeleteRange(delete("r", false)), false),
        (read("r"), true),
        (read("w"), false),
        (compare("r"), true),
        (compare("w"), false),
    ] {
        let txn = never_taken(Request::RequestTxn(never_taken(step.clone())));
        let expected = if allowed { Ok(()) } else { Err(ApiError::PermissionDenied.into()) };
        assert_eq!(apply(&mut store, ann(), Action::Txn(txn)), expected, "{step:?}");
    }
}

#[test]
fn a_login_ends_with_its_password_its_user_or_auth_itself() {
    let set_password = |name: &str| Change::SetPassword(NewPassword { user: name.into(), hash: "new".into() });
    for (changes, survives) in [
        (vec![set_password(ROOT), Change::AddUser(user("bob", &[]))], true),
        (vec![set_password("ann")], false),
        (
            vec![Change::DeleteUser(AuthUserDeleteRequest { name: "ann".into() }), Change::AddUser(user("ann", &[]))],
            false,
        ),
        (vec![Change::Disable(AuthDisableRequest {}), Change::Enable(AuthEnableRequest {})], false),
    ] {
        let mut store = store_with(&[]);
        changes.into_iter().for_each(|next| change(&mut store, next).unwrap());
        let store = reloaded(&store);
        assert_eq!(store.access(&ann()).err(), (!survives).then_some(ApiError::InvalidToken));
        assert!(store.access(&Identity::by_token("ann".into(), store.auth.revision())).is_ok());
    }
}

#[test]
fn users_and_roles_are_bounded_and_deleting_makes_room() {
    let mut store = Store::default();
    let add = |number: usize| Change::AddRole(AuthRoleAddRequest { name: format!("{number:0500}") });
    let refused = (0..SIZE_BYTES_MAX).find(|&number| change(&mut store, add(number)).is_err()).unwrap();
    assert_eq!(change(&mut store, add(refused)), Err(ApiError::AuthFull.into()));
    change(&mut store, Change::DeleteRole(AuthRoleDeleteRequest { role: format!("{:0500}", 0) })).unwrap();
    assert_eq!(change(&mut store, add(refused)), Ok(()));
}

#[test]
fn an_import_beyond_the_size_limit_can_be_changed_but_not_grow() {
    let mut store = store_with(&[vec![Permission { key: vec![1; SIZE_BYTES_MAX].into(), ..Permission::default() }]]);
    let verdicts = ["same", "less", "x", "more"]
        .map(|hash| change(&mut store, Change::SetPassword(NewPassword { user: "ann".into(), hash: hash.into() })));
    assert_eq!(verdicts, [Ok(()), Ok(()), Ok(()), Err(ApiError::AuthFull.into())]);
}

#[test]
fn a_name_has_at_most_512_bytes() {
    let add =
        |bytes| change(&mut Store::default(), Change::AddRole(AuthRoleAddRequest { name: "r".repeat(bytes) })).is_ok();
    assert_eq!([1, 512, 513, 5000].map(add), [true, true, false, false]);
}
