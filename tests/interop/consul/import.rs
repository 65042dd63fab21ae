//! `quorate consul import` from real Consul.

use std::process::Command;

use serde_json::{Value, json};

use super::RealConsul;
use crate::support::cluster::Cluster;
use crate::support::consul::Consul;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::process::{Process, output_of};
use crate::support::services::Terminal;

fn import(terminal: &Terminal, source: &RealConsul, flags: &str) -> Command {
    terminal.command(format!("consul import {} {flags}", source.port.url()).trim_end())
}

async fn assert_refused(mut command: Command, part: &str) {
    let reason = Process::spawn(&mut command).failure().await;
    assert!(reason.contains(part), "{part:?} is missing from {reason:?}");
}

/// The named fields of each record in a list.
async fn fields(consul: &Consul<'_>, path: &str, names: &[&str]) -> Vec<Vec<Value>> {
    let records = consul.read(path).await;
    records.as_array().unwrap().iter().map(|record| names.iter().map(|name| record[name].clone()).collect()).collect()
}

#[tokio::test]
async fn keys_and_external_entries_move_in_and_nothing_is_replaced_unasked() {
    let (real, cluster) = tokio::join!(RealConsul::start("old", "east"), Cluster::start_with_consul(3, &[]));
    let (source, target, terminal) = (real.api(), cluster[2].consul(), Terminal::at(&[&cluster[0]]));
    for batch in 0..5 {
        let set =
            |at| json!({ "KV": { "Verb": "set", "Key": format!("app/{batch}/{at}"), "Value": "AP8=", "Flags": at } });
        source.write("/v1/txn", &Value::from_iter((0..60).map(set)).to_string()).await;
    }
    source.write("/v1/txn", r#"[{"KV": {"Verb": "set", "Key": "app//../é ?%"}}]"#).await;
    source.write(&format!("/v1/kv/app/large?flags={}", u64::MAX), &"x".repeat(512 << 10)).await;
    for (key, behaviour) in [("app/leader", "release"), ("member", "delete")] {
        let session =
            source.write("/v1/session/create", &json!({ "Behavior": behaviour, "Checks": [] }).to_string()).await;
        source.write(&format!("/v1/kv/{key}?acquire={}", session["ID"].as_str().unwrap()), "me").await;
    }
    source.write("/v1/agent/service/register", r#"{"Name": "local"}"#).await;
    let external = json!({
        "Node": "Db 1", "ID": "40e4a748-2192-161a-0510-9bf59fe950b5", "Address": "127.0.0.9", "NodeMeta": { "rack": "r1" },
        "TaggedAddresses": { "wan": "127.0.0.10" },
        "Service": {
            "ID": "db/1", "Service": "db", "Port": 5432, "Tags": ["b", "a"], "Meta": { "v": "16" },
            "Weights": { "Passing": 3, "Warning": 2 },
        },
        "Checks": [
            { "CheckID": "ping", "Name": "Ping", "Status": "warning", "Output": "slow", "Notes": "n" },
            { "CheckID": "up", "Name": "Up", "Status": "passing", "ServiceID": "db/1",
              "Definition": { "HTTP": "http://127.0.0.9/", "Interval": "10s", "Header": { "A": ["b"] } } },
        ],
    });
    source.write("/v1/catalog/register", &external.to_string()).await;

    let summary: Value = output_of(&mut import(&terminal, &real, "--json")).await.parse().unwrap();
    let left_out = json!({ "sessions": 2, "locks": 1, "session_keys": 1, "agents": 1, "proxies": 0 });
    let expected = json!({ "datacenter": "dc1", "keys": 303, "nodes": 1, "services": 1, "checks": 2, "deleted_keys": 0, "left_out": left_out, "changed": null });
    assert_eq!(summary, expected);
    let service = [
        "ID",
        "Node",
        "Address",
        "NodeMeta",
        "TaggedAddresses",
        "ServiceID",
        "ServiceTags",
        "ServiceMeta",
        "ServiceWeights",
    ];
    let compared: [(_, &[_]); 3] = [
        ("/v1/kv/app/?recurse", &["Key", "Value", "Flags"]),
        ("/v1/catalog/service/db", &service),
        ("/v1/health/node/Db%201", &["CheckID", "Name", "Status", "Output", "Notes", "ServiceID", "Definition"]),
    ];
    for (path, names) in compared {
        assert!(fields(&target, path, names).await == fields(&source, path, names).await, "{path} differs");
    }
    assert_eq!(target.read("/v1/kv/app/leader").await[0].get("Session"), None);
    assert_eq!(
        (target.get("/v1/kv/member").await.status, target.read("/v1/catalog/service/local").await),
        (404, json!([]))
    );
    output_of(&mut import(&terminal, &real, "")).await;

    target.write("/v1/kv/own", "kept").await;
    assert_refused(import(&terminal, &real, ""), "a key \"own\" that the source lacks").await;
    target.write("/v1/kv/app/leader", "another").await;
    assert_refused(import(&terminal, &real, "--merge"), "the key \"app/leader\" differs").await;
    assert_eq!(target.get("/v1/kv/app/leader?raw").await.text, "another");
    output_of(&mut import(&terminal, &real, "--merge --overwrite")).await;
    assert_eq!(
        [target.get("/v1/kv/app/leader?raw").await.text, target.get("/v1/kv/own?raw").await.text],
        ["me", "kept"]
    );

    source.write("/v1/catalog/register", &external.to_string().replace("5432", "5433")).await;
    assert_refused(import(&terminal, &real, "--merge"), "the service \"db/1\" on \"db 1\" differs").await;
    output_of(&mut import(&terminal, &real, "--overwrite")).await;
    assert_eq!((target.get("/v1/kv/own").await.status, &*terminal.run("resolve db").await), (404, "127.0.0.9:5433\n"));

    source.write("/v1/catalog/register", r#"{"Node": "m1", "Address": "127.0.0.9"}"#).await;
    assert_refused(import(&terminal, &real, "--overwrite"), "has the name of a member or an agent").await;
}

#[tokio::test]
async fn a_token_that_may_not_see_everything_is_no_success() {
    const MASTER: &str = "6f1c0de2-0a6e-4b53-9f0e-2d7c41a5b803";
    let acls = json!({ "primary_datacenter": "dc1", "acl": { "enabled": true, "tokens": { "master": MASTER } } });
    let (real, cluster) = tokio::join!(RealConsul::start_with("old", "dc1", acls), Cluster::start(1, &[CHEAP_HASHES]));
    let (source, mut terminal) = (real.api().with_token(MASTER), Terminal::at(&[&cluster[0]]));
    source.await_json("/v1/acl/token/self", |_| true).await;
    source.write("/v1/kv/open", "a").await;
    source.write("/v1/kv/secret", "b").await;
    source
        .write("/v1/acl/policy", &json!({ "Name": "p", "Rules": r#"key "secret" { policy = "deny" }"# }).to_string())
        .await;
    let limited = source.write("/v1/acl/token", r#"{"Policies": [{"Name": "p"}]}"#).await["SecretID"].clone();
    let root = enable_auth(&cluster[0].client().await).await;
    add_user(&root, "app", &["/quorate/consul/kv/open"]).await;
    let with_token = |terminal: &Terminal, token: &str, flags| {
        let mut command = import(terminal, &real, flags);
        command.env("CONSUL_HTTP_TOKEN", token);
        command
    };

    terminal.user = Some(format!("app:{}", password_of("app")));
    for token in ["", limited.as_str().unwrap()] {
        assert_refused(with_token(&terminal, token, ""), "ACLs may hide some of its data").await;
    }
    let partial = output_of(&mut with_token(&terminal, limited.as_str().unwrap(), "--allow-filtered")).await;
    assert!(partial.starts_with("Copied and verified 1 keys"), "{partial}");
    assert_refused(with_token(&terminal, MASTER, ""), "the cluster answered PUT /v1/txn with 403").await;
    terminal.user = Some(format!("root:{}", password_of("root")));
    assert!(output_of(&mut with_token(&terminal, MASTER, "")).await.starts_with("Copied and verified 2 keys"));
}
