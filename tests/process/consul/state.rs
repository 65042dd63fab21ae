//! What Consul's API has stored outlasts a crash, and is in a backup.

use serde_json::{Value, json};

use super::{await_result, register};
use crate::support::cluster::{Cluster, Member};
use crate::support::logins::{CHEAP_HASHES, add_user};
use crate::support::ports::Port;
use crate::support::services::Terminal;

async fn contents(member: &Member) -> Vec<Value> {
    let mut contents = Vec::new();
    for path in ["/v1/kv/?recurse", "/v1/agent/services", "/v1/catalog/node/db1"] {
        contents.push(member.consul().read(path).await);
    }
    contents.push(Terminal::at(&[member]).run("consul token list --json").await.into());
    contents
}

#[tokio::test]
async fn a_crash_and_a_restore_keep_keys_services_probes_and_tokens() {
    let (mut cluster, web) = (Cluster::start_with_consul(1, &[CHEAP_HASHES]).await, Port::reserve());
    let (consul, terminal) = (cluster[0].consul(), Terminal::at(&[&cluster[0]]));
    add_user(&cluster[0].client().await, "app", &[]).await;
    terminal.run("consul token create app").await;
    consul.write("/v1/kv/a?flags=7", "one").await;
    let external = json!({ "Node": "db1", "Address": "127.0.0.9", "Service": { "Service": "db", "Port": 5432 } });
    consul.write("/v1/catalog/register", &external.to_string()).await;
    let check = json!({ "TCP": web.address().to_string(), "Interval": "1s" });
    register(&consul, json!({ "Name": "web", "Port": web.number, "Check": check })).await;
    await_result(&consul, "service:web", "critical", "refused").await;
    let (before, file) = (contents(&cluster[0]).await, cluster[0].save(&[]).await);
    let session = consul.write("/v1/session/create", r#"{"Checks": []}"#).await["ID"].clone();

    cluster.kill_all().await;
    let _listener = tokio::net::TcpListener::bind(web.address()).await.unwrap();
    cluster.start_all().await;
    assert_eq!(cluster[0].consul().read("/v1/session/list").await[0]["ID"], session);
    let mut restored = Cluster::with_consul(1, &[]);
    restored[0].restore(&file, &[]).await;
    restored.start_all().await;
    for member in [&cluster[0], &restored[0]] {
        assert_eq!(contents(member).await, before);
        await_result(&member.consul(), "service:web", "passing", "Success").await;
        assert_eq!(Terminal::at(&[member]).run("resolve db").await, "127.0.0.9:5432\n");
    }
    let lost_index = cluster[0].consul().get("/v1/session/list").await.consul_index();
    assert!(restored[0].consul().get("/v1/session/list").await.consul_index() > lost_index);
}
