//! Tokens and rights, on a member's port and on an agent's.

use serde_json::{Value, json};

use super::start_agent;
use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::consul::Consul;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::ports::Port;
use crate::support::process::Process;
use crate::support::services::Terminal;

#[tokio::test]
async fn a_request_has_the_rights_of_its_token_and_never_those_of_the_agent() {
    let (mut cluster, port) =
        (Cluster::start_with_consul(1, &[CHEAP_HASHES, "--log-level=debug"]).await, Port::reserve());
    let (root, mut terminal) = (enable_auth(&cluster[0].client().await).await, Terminal::at(&[&cluster[0]]));
    add_user(&root, "app", &["/quorate/consul/kv/app/", "/quorate/registry/web/"]).await;
    terminal.user = Some(format!("app:{}", password_of("app")));
    assert_mentions(&terminal.refusal("consul token create root").await, &["permission denied"]);
    terminal.user = Some(format!("root:{}", password_of("root")));
    assert_mentions(&terminal.refusal("consul token create nobody").await, &["no user \"nobody\""]);
    let token = terminal.run("consul token create app --description edge").await.trim().to_owned();
    // This agent's own login may do everything.
    let agent = start_agent(&terminal, "h1", &port).await;

    for consul in [cluster[0].consul(), Consul::at(&port)] {
        for stranger in [consul.clone(), consul.with_token("wrong")] {
            for line in ["PUT /v1/kv/app/a", "GET /v1/kv/app/a", "GET /v1/agent/self", "PUT /v1/session/create"] {
                assert_eq!(stranger.request(line, "").await.status, 403, "{line}");
            }
        }
        for app in [consul.with_token(&token), consul.with_header(&format!("Authorization: Bearer {token}"))] {
            assert_eq!(app.write("/v1/kv/app/a", "one").await, true);
            assert_eq!(app.put("/v1/kv/other", "one").await.status, 403);
            let register =
                async |name| app.put("/v1/agent/service/register", &json!({ "Name": name }).to_string()).await.status;
            assert_eq!([register("web").await, register("db").await], [200, 403]);
        }
        assert_eq!(consul.get(&format!("/v1/kv/app/a?raw&token={token}")).await.text, "one");
    }

    let target = Cluster::start(1, &[]).await;
    let beside_target = Terminal::at(&[&target[0]]);
    let mut import = beside_target.command(&format!("consul import {} --merge", port.url()));
    assert_mentions(&Process::spawn(import.env("CONSUL_HTTP_TOKEN", &token)).failure().await, &["--allow-filtered"]);

    let listed: Value = terminal.run("consul token list --json").await.parse().unwrap();
    let (id, table) = (listed["tokens"][0]["id"].as_str().unwrap(), terminal.run("consul token list").await);
    assert_mentions(&table, &[id, "app", "edge"]);
    terminal.run(&format!("consul token revoke {id}")).await;
    for consul in [cluster[0].consul(), Consul::at(&port)] {
        assert_eq!(consul.with_token(&token).get("/v1/kv/app/a").await.status, 403);
    }
    assert_mentions(&terminal.refusal(&format!("consul token revoke {id}")).await, &["no token"]);
    for text in [table, listed.to_string(), agent.process.stderr(), cluster[0].process().stderr()] {
        assert!(!text.contains(&token), "{text}");
    }
}
