//! Requests and states that an operator comes to by mistake, and that once gave a wrong answer.

use quorate::client::{Client, Instance};
use serde_json::json;

use crate::assert_mentions;
use crate::discovery::dns::over_udp;
use crate::support::cluster::Cluster;
use crate::support::ports::Port;

#[tokio::test]
async fn the_etcd_port_does_not_pass_for_an_empty_consul() {
    let reply = Cluster::start_with_consul(1, &[]).await[0].get("/v1/kv/?recurse").await;
    assert_eq!(reply.status, 501);
    assert_mentions(&reply.text, &["--listen-consul-urls"]);
}

#[tokio::test]
async fn a_datacenter_without_members_has_no_keys_and_dns_follows_a_hosts_maintenance() {
    let dns = Port::reserve();
    let cluster = Cluster::start_with_consul(1, &[&format!("--listen-dns={}", dns.for_dns())]).await;
    let (consul, ttl) = (cluster[0].consul(), std::time::Duration::from_secs(600));
    let client = Client::connect([cluster[0].client_port.url().to_string()]).await.unwrap();
    let web = Instance::new("web", "10.0.0.1:80").with_id("0@m0");
    let _west = client.register(web.clone().in_datacenter("west"), ttl).await.unwrap();
    assert_eq!(consul.read("/v1/catalog/datacenters").await, json!(["dc1", "west"]));
    assert_eq!(consul.put("/v1/kv/a?dc=west", "for another cluster").await.text, "No path to datacenter");

    let _here = client.register(web, ttl).await.unwrap();
    for (is_on, answers) in [(true, 0), (false, 1)] {
        consul.write(&format!("/v1/agent/maintenance?enable={is_on}"), "").await;
        assert_eq!(consul.read("/v1/health/service/web?passing").await.as_array().unwrap().len(), answers);
        assert_eq!(over_udp(&dns, "web.service.consul.").await.answers.len(), answers);
    }
}
