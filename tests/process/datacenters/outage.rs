//! What each kind of lookup gives while a link is up, down, and down for too long.

use hickory_proto::op::ResponseCode;
use quorate::client::{Error, Instance};
use serde_json::{Value, json};

use super::relay::Relay;
use super::{await_link, refusal, run};
use crate::assert_mentions;
use crate::discovery::dns::over_udp;
use crate::discovery::{LONG, client_of, command};
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::process::Process;
use crate::support::wait::{eventually, in_time};

const WEB: &str = "/v1/health/service/web?dc=west";

#[tokio::test]
async fn answers_are_pushed_then_stale_then_refused_and_come_back() {
    let dns = Port::reserve();
    let east_flags = ["--datacenter=east", &format!("--listen-dns={}", dns.for_dns())];
    let (east, west) =
        tokio::join!(Cluster::start_with_consul(1, &east_flags), Cluster::start_with_consul(1, &["--datacenter=west"]));
    let (east, west) = (&east[0], &west[0]);
    let (client, relay) = (client_of(east).await, Relay::to(&west.client_port).await);
    let _local = client.register(Instance::new("web", "10.0.0.1:80").in_datacenter("east"), LONG).await.unwrap();
    let join = format!("datacenter join {} --fixed-endpoints --max-stale", relay.port.url());
    assert_mentions(&run(east, &format!("{join} 1h")).await, &["linked to west"]);
    assert_eq!(run(west, "resolve web --datacenter east").await, "10.0.0.1:80\n");

    let mut remote = client.resolver().subscribe("web", "west").await.unwrap();
    let blocked =
        east.consul().begin(&format!("GET {WEB}&index={}", east.consul().get(WEB).await.consul_index()), "").await;
    let service = r#"{"Name": "web", "Address": "10.0.1.1", "Port": 80, "Tags": ["a b"], "Meta": {"k": "v"}}"#;
    west.consul().write("/v1/agent/service/register", service).await;
    in_time("the change", remote.changed()).await;
    assert_eq!(remote.preferred().unwrap().metadata["k"], "v");
    let entry = blocked.reply().await.json()[0].take();
    assert_eq!((&entry["Node"]["Datacenter"], &entry["Service"]["Tags"]), (&json!("west"), &json!(["a b"])));
    for name in ["web.service.west.quorate.", "web.service.west.consul."] {
        assert_eq!(over_udp(&dns, name).await.answers[0].data.to_string(), "10.0.1.1");
    }
    for name in ["m0.node.consul.", "m0.node.west.consul.", "consul.service.consul."] {
        assert_eq!(over_udp(&dns, name).await.answers[0].data.to_string(), "127.0.0.1", "{name}");
    }
    assert_eq!(east.consul().read("/v1/catalog/datacenters").await, json!(["east", "west"]));
    let node = r#"{"Datacenter": "west", "Node": "n", "Address": "10.0.0.9"}"#;
    for (line, body) in [
        ("GET /v1/kv/k?dc=west", ""),
        ("PUT /v1/session/create?dc=west", ""),
        ("PUT /v1/catalog/register?dc=west", node),
    ] {
        let reply = east.consul().request(line, body).await;
        assert!(reply.status == 500 && reply.text.contains("linked"), "{line}: {reply:?}");
    }

    relay.set_cut(true);
    await_link(east, "stale").await;
    let mut resolve = Process::spawn(&mut command(east, "resolve web --datacenter west --json"));
    assert!(resolve.exit().await.success());
    assert_mentions(&resolve.stderr(), &["the link to west is down, so this answer is"]);
    assert!(serde_json::from_str::<Value>(&resolve.stdout()).unwrap()[0]["age_seconds"].as_f64().unwrap() > 5.0);
    assert!(remote.age().await.unwrap().unwrap().as_secs() >= 5);
    let reply = east.consul().get(WEB).await;
    assert!(reply.header("age").unwrap().parse::<u64>().unwrap() >= 5);
    assert!(reply.header("x-consul-lastcontact").unwrap().parse::<u64>().unwrap() > 5000);
    let mut status = Process::spawn(&mut command(east, "status"));
    assert_eq!(status.exit().await.code(), Some(3));
    assert_mentions(&status.stdout(), &["The link to west is down"]);

    // Joining again changes the link. A short limit only now keeps a slow machine from reaching it too soon.
    relay.set_cut(false);
    run(east, &format!("{join} 5s")).await;
    relay.set_cut(true);
    eventually("the copy to go", async || remote.preferred().is_none().then_some(())).await;
    assert!(matches!(remote.age().await, Err(Error::Unavailable(_))));
    assert!(matches!(client.resolver().subscribe("web", "west").await, Err(Error::Unavailable(_))));
    assert_mentions(&refusal(east, "resolve web --datacenter west").await, &["the link to west is down"]);
    assert_eq!(run(east, "resolve web --datacenter west --fallback east").await, "10.0.0.1:80\n");
    assert_eq!(over_udp(&dns, "web.service.west.quorate.").await.metadata.response_code, ResponseCode::ServFail);
    assert_eq!(over_udp(&dns, "web.service.quorate.").await.answers.len(), 1);
    let reply = east.consul().get(WEB).await;
    assert!(reply.status == 500 && reply.text.contains("No path to datacenter"), "{reply:?}");

    relay.set_cut(false);
    eventually("the copy to come back", async || remote.preferred()).await;

    relay.set_cut(true);
    let mut leave = Process::spawn(&mut command(east, "datacenter leave west"));
    assert!(leave.exit().await.success());
    assert_mentions(&leave.stderr(), &["west was not told"]);
    assert_mentions(&refusal(east, "resolve web --datacenter west").await, &["no healthy instance in west"]);
    eventually("west to be refused", async || run(west, "datacenter list").await.find("has no such link")).await;
}
