//! Calls every method and route with auth on. A method that is added later is called too, and must refuse.

use std::fs;

use futures_util::stream;
use prost::Message;
use quorate::http::gateway_routes;
use quorate_log::LogIndex;
use quorate_log::proto::raft::Batch;
use quorate_log::proto::raft::entry::Payload;
use quorate_log::storage::{member_record, wal};
use quorate_state::methods;
use quorate_state::methods::*;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, Identity};

use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::http::Exchange;
use crate::support::json::{from_json, to_json};
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, log_in, token_of};
use crate::support::requests::{pair, prefix, put};
use crate::support::wait::in_time;

/// Sample requests. Each line is a method and a request that root could make. Any other method gets an empty request.
/// The key `k` is attached to lease 1.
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
    Lock {"name": "aw=="}
    Unlock {"key": "aw=="}
    Campaign {"name": "aw==", "lease": 1}
    Campaign {"name": "aw=="}
    Proclaim {"leader": {"key": "aw==", "rev": 2}}
    Import {"zxid_min": 9}
    Call {"method": "PUT", "path": "/v1/kv/k"}
    Call {"method": "PUT", "path": "/v1/kv/k", "agent": {"name": "h"}}
    Resign {"leader": {"key": "aw==", "rev": 2}}
"#;

/// The calls that any logged-in user may make, as in etcd 3.7. Members is treated like MemberList.
const OPEN_TO_ANY_LOGIN: [&str; 8] = [
    r#"LeaseGrant {"TTL": 600}"#,
    r#"LeaseTimeToLive {"ID": 1}"#,
    "MemberList {}",
    "Members {}",
    "Links {}",
    "Alarm {}",
    "Status {}",
    "AuthStatus {}",
];

struct TestCaller {
    token: Option<String>,
    refusal: &'static str,
    logged_in: bool,
}

fn samples(path: &str) -> Vec<&'static str> {
    let lines = SAMPLES.lines().filter_map(|line| line.trim().split_once(' '));
    let found: Vec<_> = lines.filter(|(name, _)| path.ends_with(&format!("/{name}"))).map(|(_, json)| json).collect();
    if found.is_empty() { vec!["{}"] } else { found }
}

/// Sends each sample of `method`. Returns each with its first response as JSON, or with the error.
async fn answers<In, Out>(client: &Connection, method: Method<In, Out>) -> Vec<(&'static str, String)>
where
    In: prost::Name + Default + 'static,
    Out: prost::Name + Default + 'static,
{
    let mut answers = Vec::new();
    for sample in samples(method.path) {
        let requests = stream::iter([from_json::<In>(sample)]);
        let first = async { client.stream(Method::<In, Out>::at(method.path), requests).await?.message().await };
        let answer = match in_time(method.path, first).await {
            Ok(response) => to_json(&response.unwrap(), &Default::default()),
            Err(status) => status.message().to_owned(),
        };
        answers.push((sample, answer));
    }
    answers
}

impl TestCaller {
    fn judge(&self, path: &str, sample: &str, answer: &str) {
        let call = format!("{} {sample}", path.rsplit('/').next().unwrap());
        let expected = match call.as_str() {
            "Authenticate {}" => "authentication failed",
            // A request of Consul's API has the rights of its own token, and not those of the caller.
            r#"Call {"method": "PUT", "path": "/v1/kv/k"}"# => "\"status\":403",
            // Only the login of a link opens these.
            "Follow {}" | "EndLink {}" => "has no such link",
            "AuthStatus {}" if self.token.is_none() => "\"enabled\":true",
            call if self.logged_in && OPEN_TO_ANY_LOGIN.contains(&call) => "\"header\"",
            _ => self.refusal,
        };
        assert!(answer.contains(expected), "{call} should give {expected:?}, and gave {answer}");
    }

    async fn call_every_method(&self, mut client: Connection) {
        if let Some(token) = &self.token {
            client = client.with_token(token).unwrap();
        }
        macro_rules! call_each {
            ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
                $(for (sample, answer) in Box::pin(answers(&client, methods::$name)).await {
                    self.judge($path, sample, &answer);
                })*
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
        let test_caller = TestCaller { token, refusal, logged_in };
        test_caller.call_every_method(client.clone()).await;
        test_caller.post_to_every_route(&member).await;
    }
    assert_eq!(state().await, before);

    for path in ["/health", "/livez", "/readyz", "/version", "/metrics"] {
        assert_eq!(member.get(path).await.status, 200, "{path} needs no login");
    }
}

/// Regression: auth changes, and all that a user had no permission for, were refused only when applied. So anyone could
/// fill every member's log.
#[tokio::test]
async fn no_refused_call_makes_a_log_entry() {
    let mut member = Member::start_sole(&[CHEAP_HASHES]).await;
    let client = member.client().await;
    client.call(LEASE_GRANT, LeaseGrantRequest { id: 1, ttl: 600 }).await.unwrap();
    client.call(PUT, PutRequest { lease: 1, ..pair("k", "v") }).await.unwrap();
    add_user(&client, "nobody", &[]).await;
    let root = enable_auth(&client).await;
    let callers = [client.clone().with_token(&"0".repeat(32)).unwrap(), log_in(&client, "nobody").await, client];
    let before = root.call(STATUS, StatusRequest {}).await.unwrap().raft_index;
    for caller in &callers {
        macro_rules! call_each {
            ($($shape:ident $name:ident $path:literal $service:ident.$function:ident($request:ty) -> $response:ty;)*) => {
                $(Box::pin(answers(caller, methods::$name)).await;)*
            };
        }
        each_method!(call_each);
    }
    put(&root, "last", "").await;
    member.stop().await;

    // Any logged-in user may be granted a lease.
    let actions = clients_commands_after(&member, before);
    assert!(matches!(actions[..], [Action::LeaseGrant(_), Action::Put(_)]), "{actions:?}");
}

fn clients_commands_after(member: &Member, index: u64) -> Vec<Action> {
    let record = member_record::recover([Some(&fs::read(member.data_dir.join("member.0")).unwrap()), None]);
    let segments = fs::read_dir(member.data_dir.join(wal::FOLDER)).unwrap().map(Result::unwrap).filter_map(|file| {
        Some((wal::segment_number(file.file_name().to_str()?)?, fs::read(file.path()).ok()?.into()))
    });
    let log = wal::recover(record.unwrap().unwrap().folder_id, &segments.collect()).unwrap().log;
    let batches = log.entries_in(LogIndex(index + 1)..LogIndex::MAX, u64::MAX).into_iter().filter_map(|slot| {
        if let Payload::Batch(batch) = slot.entry().unwrap().payload? { Batch::decode(batch).ok() } else { None }
    });
    let commands = batches.flat_map(|batch| batch.commands).map(|command| Command::decode(command).unwrap());
    commands.filter(|command| command.caller != Some(Identity::member())).filter_map(|command| command.action).collect()
}
