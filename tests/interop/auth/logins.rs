//! How etcd's Go client behaves when its login becomes invalid while in use.

use quorate_state::methods::USER_CHANGE_PASSWORD;
use quorate_state::proto::etcd::AuthUserChangePasswordRequest;

use crate::peer;
use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::process::{Process, command};
use crate::support::proxy::spawn_proxy;
use crate::support::requests::put;

/// Regression: the watch was cancelled with a reason, which the Go client ignores, closing the watch for good.
#[tokio::test]
async fn a_watch_logs_in_again_and_misses_nothing() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let (client, proxy) = (member.client().await, spawn_proxy(&[&member], &[]));
    add_user(&client, "ann", &["k"]).await;
    let from = format!("--rev={}", put(&client, "k", "one").await);
    let watchers = [&member, &proxy].map(|server| {
        let (endpoint, user) = (server.client_port.url().to_string(), format!("--user=ann:{}", password_of("ann")));
        let words = ["--dial-timeout=60s", "--endpoints", &endpoint, &user, "watch", "k", &from];
        Process::spawn(command(peer("etcdctl")).args(words))
    });
    let all_see = async |value| {
        for watcher in &watchers {
            watcher.await_output(value).await;
        }
    };
    all_see("one").await;
    let root = enable_auth(&client).await;
    put(&root, "k", "two").await;
    all_see("two").await;
    let same = AuthUserChangePasswordRequest { name: "ann".into(), password: password_of("ann"), ..Default::default() };
    root.call(USER_CHANGE_PASSWORD, same).await.unwrap();
    put(&root, "k", "three").await;
    all_see("three").await;
    watchers.iter().for_each(|watcher| assert_eq!(watcher.stdout(), "PUT\nk\none\nPUT\nk\ntwo\nPUT\nk\nthree\n"));
}
