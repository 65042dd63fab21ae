//! Calls every method and route with auth on. One that is added later is called too, and has to refuse.

use futures_util::stream;
use quorate::adapters::grpc::methods::{self, *};
use quorate::adapters::http::gateway_routes;
use quorate::core::proto::etcd::*;

use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::http::Exchange;
use crate::support::json::{from_json, to_json};
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, token_of};
use crate::support::requests::{pair, prefix};
use crate::support::wait::in_time;

/// Each line is a method and a request that root could make. Any other method gets an empty one.
/// The key `k` is on lease 1.
const SAMPLES: &str = r#"
    Range {"key": "aw=="}
    RangeStream {"key": "aw=="}
    Put {"key": "aw=="}
    DeleteRange {"key": "aw=="}
    Txn {"failure": [{"request_txn": {"success": [{"request_range": {"key": "aw=="}}]}}]}
    Txn {"failure": [{"request_txn": {"success": [{"request_put": {"key": "aw=="}}]}}]}
    Watch {"create_request": {"key": "aw=="}}
    LeaseGrant {"TTL": 600}
    LeaseRevoke {"ID": 1}
    LeaseKeepAlive {"ID": 1}
    LeaseTimeToLive {"ID": 1}
    LeaseTimeToLive {"ID": 1, "keys": true}
    Alarm {}
    Alarm {"action": "ACTIVATE", "alarm": "NOSPACE"}
    UserGet {"name": "root"}
    UserChangePassword {"name": "nobody", "password": "new"}
    UserGrantRole {"user": "nobody", "role": "root"}
    RoleGet {"role": "root"}
    Lock {"name": "aw==", "lease": 1}
    Unlock {"key": "aw=="}
    Campaign {"name": "aw==", "lease": 1}
    Proclaim {"leader": {"key": "aw==", "rev": 2}}
    Import {"zxid_min": 9}
    Resign {"leader": {"key": "aw==", "rev": 2}}
"#;

/// As in etcd 3.5.30, and Members as MemberList.
const OPEN_TO_ANY_LOGIN: [&str; 5] =
    [r#"LeaseGrant {"TTL": 600}"#, r#"LeaseTimeToLive {"ID": 1}"#, "MemberList {}", "Members {}", "Alarm {}"];

struct Visitor {
    token: Option<String>,
    refusal: &'static str,
    logged_in: bool,
}

fn samples(path: &str) -> Vec<&'static str> {
    let lines = SAMPLES.lines().filter_map(|line| line.trim().split_once(' '));
    let found: Vec<_> = lines.filter(|(name, _)| path.ends_with(&format!("/{name}"))).map(|(_, json)| json).collect();
    if found.is_empty() { vec!["{}"] } else { found }
}

impl Visitor {
    /// `answer` is the first response as JSON, or the error.
    fn judge(&self, path: &str, sample: &str, answer: &str) {
        let call = format!("{} {sample}", path.rsplit('/').next().unwrap());
        let expected = match call.as_str() {
            "Authenticate {}" => "authentication failed",
            call if self.logged_in && OPEN_TO_ANY_LOGIN.contains(&call) => "\"header\"",
            _ => self.refusal,
        };
        assert!(answer.contains(expected), "{call} should give {expected:?}, and gave {answer}");
    }

    async fn call<In, Out>(&self, client: &Connection, method: Method<In, Out>)
    where
        In: prost::Name + Default + 'static,
        Out: prost::Name + Default + 'static,
    {
        for sample in samples(method.path) {
            let requests = stream::iter([from_json::<In>(sample)]);
            let first = async { client.stream(Method::<In, Out>::at(method.path), requests).await?.message().await };
            let answer = match in_time(method.path, first).await {
                Ok(response) => to_json(&response.unwrap(), &Default::default()),
                Err(status) => status.message().to_owned(),
            };
            self.judge(method.path, sample, &answer);
        }
    }

    async fn call_every_method(&self, mut client: Connection) {
        if let Some(token) = &self.token {
            client = client.with_token(token).unwrap();
        }
        macro_rules! call_each {
            ($($shape:ident $name:ident $path:literal $function:ident($request:ty) -> $response:ty;)*) => {
                $(Box::pin(self.call(&client, methods::$name)).await;)*
            };
        }
        each_method!(call_each);
    }

    async fn post_to_every_route(&self, member: &Member) {
        let header = self.token.as_ref().map(|token| format!("Authorization: {token}"));
        let headers = Vec::from_iter(header.as_deref());
        for (route, path) in gateway_routes() {
            for (version, sample) in samples(&path).into_iter().flat_map(|json| [("v3", json), ("v3beta", json)]) {
                let line = format!("POST /{version}/{route}");
                let mut exchange = Exchange::begin(&member.client_port, &line, &headers, Some(sample)).await;
                let answer = if route == "watch" {
                    exchange.head().await;
                    exchange.chunk().await.unwrap()
                } else {
                    exchange.reply().await.text
                };
                self.judge(&path, sample, &answer);
            }
        }
    }
}

#[tokio::test]
async fn nothing_that_etcd_guards_is_open() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    let client = member.client().await;
    client.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 600 }).await.unwrap();
    client.call(PUT, PutRequest { lease: 1, ..pair("k", "v") }).await.unwrap();
    add_user(&client, "nobody", &[]).await;
    let root = enable_auth(&client).await;
    let state = async || {
        let keys = root.call(RANGE, prefix("k")).await.unwrap();
        (keys, root.call(AUTH_STATUS, AuthStatusRequest {}).await.unwrap())
    };
    let before = state().await;

    for (token, refusal, logged_in) in [
        (None, "etcdserver: user name is empty", false),
        (Some("0".repeat(32)), "etcdserver: invalid auth token", false),
        (Some(token_of(&client, "nobody").await), "etcdserver: permission denied", true),
    ] {
        let visitor = Visitor { token, refusal, logged_in };
        visitor.call_every_method(client.clone()).await;
        visitor.post_to_every_route(&member).await;
    }
    assert_eq!(state().await, before);

    for path in ["/health", "/livez", "/readyz", "/version", "/metrics"] {
        assert_eq!(member.get(path).await.status, 200, "{path} needs no login");
    }
}
