//! Prometheus finds its targets through `consul_sd_configs`, and scrapes them. They are the members' own metrics.

use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::host::Host;
use crate::peer;
use crate::support::cluster::Member;
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::support::process::{Process, command};
use crate::support::wait::eventually;

struct Prometheus {
    _process: Process,
    port: Port,
    _home: TempDir,
}

impl Prometheus {
    async fn start(host: &Host) -> Self {
        let (port, home) = (Port::reserve(), TempDir::new().unwrap());
        let discovery = json!({ "server": host.address(), "tags": ["metrics"], "refresh_interval": "200ms" });
        let job = json!({ "job_name": "found", "scrape_interval": "2s", "consul_sd_configs": [discovery] });
        std::fs::write(home.path().join("prometheus.yml"), json!({ "scrape_configs": [job] }).to_string()).unwrap();
        let mut prometheus = command(peer("prometheus"));
        let process =
            Process::spawn(prometheus.current_dir(&home).arg(format!("--web.listen-address={}", port.address())));
        process.await_log("Server is ready").await;
        Self { _process: process, port, _home: home }
    }

    /// Waits until the only target is `member`, and has been scraped. Returns the labels that it was found with.
    async fn await_sole_target(&self, member: &Member) -> Value {
        let address = member.client_port.address().to_string();
        eventually(&format!("{} to be the only target", member.name), async || {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let reply = Exchange::begin(&self.port, "GET /api/v1/targets", &[], Some("")).await.reply().await.json();
            let [only] = &reply["data"]["activeTargets"].as_array()?[..] else { return None };
            (only["labels"]["instance"] == address && only["health"] == "up").then(|| only["discoveredLabels"].clone())
        })
        .await
    }
}

#[track_caller]
fn assert_labels(labels: &Value, expected: &[(&str, &str)]) {
    for (name, value) in expected {
        assert_eq!(labels[format!("__meta_consul_{name}")], *value, "{name} in {labels}");
    }
}

#[tokio::test]
async fn prometheus_follows_both_kinds_of_registration_and_outlives_a_member() {
    let mut host = Host::start().await;
    let leader = host.cluster.leader().await;
    let (first, second) = ((leader + 1) % 3, (leader + 2) % 3);
    let port = host.cluster[first].client_port.number;
    let tagged = json!({ "Name": "first", "Port": port, "Tags": ["metrics", "blue"], "Meta": { "team": "cats" } });
    for service in [tagged, json!({ "Name": "untagged", "Port": host.cluster[leader].client_port.number })] {
        host.api().write("/v1/agent/service/register", &service.to_string()).await;
    }
    let prometheus = Prometheus::start(&host).await;
    let labels = prometheus.await_sole_target(&host.cluster[first]).await;
    assert_labels(&labels, &[("service", "first"), ("node", Host::NAME), ("dc", "dc1"), ("health", "passing")]);
    assert_labels(&labels, &[("tags", ",metrics,blue,"), ("service_metadata_team", "cats")]);

    host.cluster[leader].kill().await;
    let address = host.cluster[second].client_port.address();
    let mut register =
        host.terminal.command(&format!("register second {address} --ttl 600 --tag metrics --meta team=dogs"));
    let _registration = Process::spawn(&mut register);
    host.api().await_json("/v1/catalog/services", |services| services["second"].is_array()).await;
    host.api().write("/v1/agent/service/deregister/first", "").await;
    let labels = prometheus.await_sole_target(&host.cluster[second]).await;
    assert_labels(&labels, &[("service", "second"), ("tags", ",metrics,"), ("service_metadata_team", "dogs")]);
}
