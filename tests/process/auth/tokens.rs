//! Passwords and simple tokens.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_state::methods::*;
use quorate_state::proto::etcd::*;
use tonic::Code;

use super::assert_bad_token;
use crate::support::cluster::{Cluster, Member};
use crate::support::files::contents;
use crate::support::logins::*;
use crate::support::requests::{assert_fails, get, key, pair, put};
use crate::support::wait::eventually;

const WRONG_PASSWORD: &str = "etcdserver: authentication failed, invalid user ID or password";

#[tokio::test]
async fn a_token_works_on_every_member_until_the_password_changes_and_is_written_nowhere() {
    let mut cluster = Cluster::start(3, &[CHEAP_HASHES, "--log-level=debug"]).await;
    let client = cluster[0].client().await;
    add_user(&client, "ann", &["a/"]).await;
    let root = enable_auth(&client).await;
    let token = token_of(&client, "ann").await;
    for member in cluster.iter() {
        let ann = member.connect().await.with_token(&token).unwrap();
        put(&ann, "a/1", &member.name).await;
        assert_fails(ann.call(PUT, pair("b", "")).await, Code::PermissionDenied, "etcdserver: permission denied");
    }

    let change = AuthUserChangePasswordRequest { name: "ann".into(), password: "new".into(), ..Default::default() };
    root.call(USER_CHANGE_PASSWORD, change).await.unwrap();
    for member in cluster.iter_mut() {
        let ann = member.connect().await.with_token(&token).unwrap();
        assert_bad_token(ann.call(RANGE, key("a/1")).await);
        assert_fails(authenticate(&ann, "ann", &password_of("ann")).await, Code::InvalidArgument, WRONG_PASSWORD);
        authenticate(&ann, "ann", "new").await.unwrap();

        member.pause();
        let written = contents(&member.data_dir).into_values().chain([member.process().stderr().into_bytes()]);
        for text in written.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()) {
            assert!(!text.contains(&token) && !text.contains(&password_of("ann")));
        }
        member.resume();
    }
}

#[tokio::test]
async fn an_idle_token_expires_and_counts_for_nothing_with_auth_off() {
    let mut member = Member::start_sole(&[CHEAP_HASHES]).await;
    let client = member.client().await;
    enable_auth(&client).await;
    let token = token_of(&client, "root").await;
    member.kill().await;
    tokio::time::sleep(Duration::from_millis(1100)).await;

    // The log still holds the login and its time, so the TTL of each start decides whether it has expired.
    for (ttl, expired) in [("--auth-token-ttl=1", true), ("--auth-token-ttl=3600", false)] {
        member.flags.push(ttl.into());
        member.start().await_log("ready to serve").await;
        let root = member.connect().await.with_token(&token).unwrap();
        if expired {
            assert_bad_token(root.call(RANGE, key("k")).await);
            member.kill().await;
        } else {
            root.call(AUTH_DISABLE, AuthDisableRequest {}).await.unwrap();
            put(&root, "k", "v").await;
        }
    }
}

#[tokio::test]
async fn a_hash_that_etcd_made_verifies() {
    // etcd 3.5.30 made this hash from the password "r".
    let hash = "$2a$04$DLYelhbPCo8QAXRbNFdyH.nYFS04/EDf2L8r1x6b0Fzp1P9SmUsTu";
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let root = enable_auth(&member.client().await).await;
    let with_hash = |hash: &str| AuthUserAddRequest {
        name: "ann".into(),
        hashed_password: BASE64_STANDARD.encode(hash),
        ..Default::default()
    };
    for bad in ["junk", "$2a$05$", &hash.replace("DL", "é")] {
        let cause = "quorate: hashedPassword is not a bcrypt hash in base64";
        assert_fails(root.call(USER_ADD, with_hash(bad)).await, Code::InvalidArgument, cause);
    }
    root.call(USER_ADD, with_hash(hash)).await.unwrap();
    authenticate(&root, "ann", "r").await.unwrap();
    assert_fails(authenticate(&root, "ann", "").await, Code::InvalidArgument, WRONG_PASSWORD);
}

#[tokio::test]
async fn the_member_needs_no_login_to_end_leases_and_compact() {
    let flags = [CHEAP_HASHES, "--auto-compaction-retention=200ms"];
    let member = Member::start_sole(&flags).await;
    let root = enable_auth(&member.client().await).await;
    let first = put(&root, "k", "old").await;
    eventually("a key on a short lease", async || {
        let lease = root.call(LEASE_GRANT, LeaseGrantRequest { id: 0, ttl: 1 }).await.unwrap().id;
        root.call(PUT, PutRequest { lease, ..pair("k", "new") }).await.ok()
    })
    .await;
    eventually("the lease to end", async || get(&root, "k").await.is_none().then_some(())).await;
    let compacted = async || root.call(RANGE, RangeRequest { revision: first, ..key("k") }).await.err();
    assert_eq!(eventually("a compaction", compacted).await.code(), Code::OutOfRange);
}

/// Regression: such writes were refused only when applied, so anyone could fill every member's log.
#[tokio::test]
async fn writes_with_no_login_stay_out_of_the_log() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let stranger = member.client().await;
    let root = enable_auth(&stranger).await;
    let last_index = async || root.call(STATUS, StatusRequest {}).await.unwrap().raft_index;
    let before = last_index().await;
    for _ in 0..20 {
        assert_fails(stranger.call(PUT, pair("k", "v")).await, Code::InvalidArgument, "etcdserver: user name is empty");
    }
    assert!(last_index().await < before + 5);
    root.call(AUTH_DISABLE, AuthDisableRequest {}).await.unwrap();
    put(&stranger, "k", "v").await;
}
