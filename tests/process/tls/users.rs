//! A certificate's common name as a login.

use quorate_host::tls::Connector;
use quorate_state::methods::{AUTH_ENABLE, PUT};
use quorate_state::proto::etcd::AuthEnableRequest;
use tonic::Code;

use super::pki::Pki;
use super::{https, start_secure};
use crate::support::connection::Connection;
use crate::support::logins::{CHEAP_HASHES, add_user, log_in};
use crate::support::requests::{pair, put};

#[tokio::test]
async fn the_common_name_is_the_user_unless_there_is_a_token() {
    let pki = Pki::new();
    let flags = ["--client-cert-auth", CHEAP_HASHES].map(str::to_owned);
    let member = start_secure(pki.flags("", &pki.issue("server")).into_iter().chain(flags)).await;
    let connect = async |name| {
        let connector = Connector::new(pki.client(Some(pki.issue(name)))).unwrap();
        Connection::open_with(&https(&member.client_port), &connector).await.unwrap()
    };
    let (root, ann, stranger) = (connect("root").await, connect("ann").await, connect("stranger").await);
    add_user(&root, "root", &[]).await;
    add_user(&root, "ann", &["a/"]).await;
    root.call(AUTH_ENABLE, AuthEnableRequest {}).await.unwrap();

    put(&root, "b", "").await;
    put(&ann, "a/1", "").await;
    for (client, key) in [(ann, "b"), (stranger, "a/1"), (log_in(&root, "ann").await, "b")] {
        assert_eq!(client.call(PUT, pair(key, "")).await.unwrap_err().code(), Code::PermissionDenied);
    }
}
