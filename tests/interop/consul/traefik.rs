//! Traefik routes to a service that the scheduler runs. One route comes from the service's tags, and one from keys.

use std::collections::BTreeSet;
use std::fs;

use tokio::net::TcpStream;

use super::host::Host;
use crate::peer;
use crate::support::http::{Exchange, Reply};
use crate::support::ports::Port;
use crate::support::process::{Process, command};
use crate::support::wait::eventually;

/// The names for which Traefik has a route.
const SITES: [&str; 2] = ["tags.test", "keys.test"];
/// Traefik takes its servers in turn, so this many requests reach each of them.
const REQUESTS: usize = 6;
const STAMP_KEY: &str = "/v1/kv/traefik/http/middlewares/stamp/headers/customResponseHeaders/X-Stamp";

struct Traefik {
    _process: Process,
    port: Port,
}

impl Traefik {
    async fn start(host: &Host) -> Self {
        let (port, mut traefik) = (Port::reserve(), command(peer("traefik")));
        traefik.args(["--global.checkNewVersion=false", "--global.sendAnonymousUsage=false", "--log.level=INFO"]);
        traefik.arg(format!("--entryPoints.web.address={}", port.address()));
        traefik.arg(format!("--providers.consul.endpoints={}", host.address()));
        traefik.arg(format!("--providers.consulCatalog.endpoint.address={}", host.address()));
        traefik
            .args(["--providers.consulCatalog.exposedByDefault=false", "--providers.providersThrottleDuration=10ms"]);
        // With `watch`, Traefik does not poll, so it learns of changes only through blocking queries.
        traefik.arg("--providers.consulCatalog.watch=true");
        let process = Process::spawn(&mut traefik);
        eventually("Traefik to listen", async || TcpStream::connect(port.address()).await.ok()).await;
        Self { _process: process, port }
    }

    async fn get(&self, site: &str) -> Reply {
        Exchange::begin(&self.port, "GET /", &[&format!("Host: {site}")], Some("")).await.reply().await
    }

    /// Waits until both routes lead to each of `pages`, and to nothing else.
    async fn await_pages(&self, pages: &[&str]) {
        for site in SITES {
            eventually(&format!("{site} to serve {pages:?}"), async || {
                let mut served = BTreeSet::new();
                for _ in 0..REQUESTS {
                    served.insert(Some(self.get(site).await.text).filter(|page| pages.contains(&&page[..]))?);
                }
                (served.len() == pages.len()).then_some(())
            })
            .await;
        }
    }
}

/// Each instance serves the folder `<version>-<instance>`, and is unhealthy until `publish` has made it.
fn spec(host: &Host, version: &str) -> String {
    let (python, folder) = (peer("python3"), host.terminal.folder.path());
    format!(
        r#"
        name = "web"
        command = [{python:?}, "-m", "http.server", "-b", "${{QUORATE_ADDRESS}}", "-d", "{version}-${{QUORATE_INSTANCE}}", "${{PORT}}"]
        folder = {folder:?}
        instances = 2
        tags = ["traefik.enable=true", "traefik.http.routers.web.rule=Host(`tags.test`)"]
        shutdown_delay = 0.2
        health = {{ http = "/index.html", interval = 0.5, timeout = 60 }}
        update = {{ min_healthy = 0.2, deadline = 600 }}
        "#
    )
}

fn publish(host: &Host, page: &str) {
    fs::create_dir(host.terminal.folder.path().join(page)).unwrap();
    host.terminal.write(&format!("{page}/index.html"), page);
}

#[tokio::test]
async fn traefik_follows_a_rollout_and_outlives_a_member() {
    let mut host = Host::start().await;
    for (key, value) in [("rule", "Host(`keys.test`)"), ("service", "web@consulcatalog"), ("middlewares/0", "stamp")] {
        host.api().write(&format!("/v1/kv/traefik/http/routers/keys/{key}"), value).await;
    }
    host.api().write(STAMP_KEY, "before").await;
    let traefik = Traefik::start(&host).await;
    publish(&host, "old-0");
    publish(&host, "old-1");
    host.terminal.apply(&spec(&host, "old")).await;
    traefik.await_pages(&["old-0", "old-1"]).await;
    assert_eq!(traefik.get("keys.test").await.header("x-stamp"), Some("before"));

    // The rollout waits at each new instance until its page is published, so every step of it can be seen.
    host.terminal.apply(&spec(&host, "new")).await;
    traefik.await_pages(&["old-1"]).await;
    host.kill_leader().await;
    publish(&host, "new-0");
    traefik.await_pages(&["new-0"]).await;
    publish(&host, "new-1");
    traefik.await_pages(&["new-0", "new-1"]).await;

    host.api().write(STAMP_KEY, "after").await;
    let is_stamped = async || traefik.get("keys.test").await.header("x-stamp") == Some("after");
    eventually("the changed key to take effect", async || is_stamped().await.then_some(())).await;
}
