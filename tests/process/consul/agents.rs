//! Consul's API on an agent's port.

use serde_json::json;

use super::{await_result, register, start_agent};
use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::consul::Consul;
use crate::support::ports::Port;
use crate::support::services::Terminal;
use crate::support::wait::eventually;

#[tokio::test]
async fn an_agent_registers_on_its_own_host_and_goes_on_when_its_member_is_killed() {
    let (mut cluster, port, web) = (Cluster::start(3, &[]).await, Port::reserve(), Port::reserve());
    let leader = cluster.leader().await;
    let terminal = Terminal::at(&[&cluster[leader]]);
    let (_agent, consul) = (start_agent(&terminal, "h1", &port).await, Consul::at(&port));
    assert_eq!(consul.read("/v1/agent/self").await["Config"]["NodeName"], "h1");
    let check = json!({ "TCP": web.address().to_string(), "Interval": "1s" });
    register(&consul, json!({ "Name": "web", "Port": web.number, "Check": check })).await;
    assert_eq!(consul.read("/v1/catalog/service/web").await[0]["Node"], "h1");
    await_result(&consul, "service:web", "critical", "refused").await;
    consul.write("/v1/kv/a", "one").await;
    let index = consul.get("/v1/kv/a").await.consul_index();
    let blocked = consul.begin(&format!("GET /v1/kv/a?raw&index={index}&wait=10m"), "").await;

    cluster[leader].kill().await;
    let _listener = tokio::net::TcpListener::bind(web.address()).await.unwrap();
    // A write is never repeated if the killed member may have had it, and the client is told so.
    eventually("a write to succeed", async || {
        let reply = consul.put("/v1/kv/a", "two").await;
        assert!(reply.status == 200 || reply.text.starts_with("quorate: "), "{reply:?}");
        (reply.status == 200).then_some(())
    })
    .await;
    let woken = blocked.reply().await;
    assert!(woken.status == 200 && ["one", "two"].contains(&&*woken.text), "{woken:?}");
    consul.await_json("/v1/health/service/web?passing", |instances| instances[0]["Node"]["Node"] == "h1").await;

    let index = consul.get("/v1/kv/a").await.consul_index();
    let blocked = consul.begin(&format!("GET /v1/kv/a?raw&index={index}&wait=10m"), "").await;
    consul.write("/v1/kv/a", "three").await;
    assert_eq!(blocked.reply().await.text, "three");
}

#[tokio::test]
async fn an_answer_beyond_grpcs_usual_limit_passes_through_an_agent() {
    let (cluster, port) = (Cluster::start(1, &[]).await, Port::reserve());
    let (_agent, consul) = (start_agent(&Terminal::at(&[&cluster[0]]), "h1", &port).await, Consul::at(&port));
    for key in 0..8 {
        assert_eq!(consul.write(&format!("/v1/kv/{key}"), &"x".repeat(512 << 10)).await, true);
    }
    let all = consul.get("/v1/kv/?recurse").await;
    assert!(all.text.len() > 5 << 20 && all.json().as_array().unwrap().len() == 8);
}

#[tokio::test]
async fn a_member_and_an_agent_of_one_name_are_one_node() {
    let (cluster, port) = (Cluster::start_with_consul(1, &[]).await, Port::reserve());
    let (member, before) = (cluster[0].consul(), cluster[0].consul().read("/v1/catalog/nodes").await);
    let (mut agent, consul) = (start_agent(&Terminal::at(&[&cluster[0]]), "m0", &port).await, Consul::at(&port));
    let check = json!({ "TCP": port.address().to_string(), "Interval": "1s" });
    register(&consul, json!({ "Name": "web", "Check": check })).await;
    await_result(&member, "service:web", "passing", "Success").await;
    assert_eq!(consul.read("/v1/catalog/nodes").await, before);

    agent.kill().await;
    await_result(&member, "service:web", "critical", "refused").await;
}

#[tokio::test]
async fn an_agent_says_what_is_wrong_with_its_flags() {
    let (cluster, port) = (Cluster::start(1, &[]).await, Port::reserve());
    let (terminal, taken) = (Terminal::at(&[&cluster[0]]), cluster[0].client_port.url());
    for (flags, part) in [
        (format!("--listen-consul-urls https://{}", port.address()), "needs a certificate; give --consul-cert-file"),
        (format!("--listen-consul-urls {} --consul-cert-file a --consul-key-file b", port.url()), "needs an https URL"),
        (format!("--listen-consul-urls {taken}"), "stop the program that has the port"),
    ] {
        assert_mentions(&terminal.agent("h1", &flags).process.failure().await, &[part]);
    }
}

/// Regression: the agent's search for a member with a leader took longer than a request may.
#[tokio::test]
async fn a_stale_read_through_an_agent_needs_only_one_member() {
    let (mut cluster, port) = (Cluster::start(3, &[]).await, Port::reserve());
    let (_agent, consul) = (start_agent(&Terminal::at(&[&cluster[0]]), "h1", &port).await, Consul::at(&port));
    consul.write("/v1/kv/a", "one").await;
    crate::support::requests::get(&cluster[2].client().await, "any key, to make the member catch up").await;
    [0, 1].into_iter().for_each(|member| cluster[member].process().signal(libc::SIGSTOP));
    assert_eq!(consul.get("/v1/kv/a?raw&stale").await.text, "one");
}
