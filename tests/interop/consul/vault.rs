//! Two Vault servers in high availability, on Vault's `consul` storage.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::host::Host;
use crate::peer;
use crate::support::http::{Exchange, Reply};
use crate::support::ports::Port;
use crate::support::process::{Process, command};
use crate::support::wait::eventually;

const LOCK: &str = "/v1/kv/vault/core/lock";

struct Vault {
    process: Process,
    port: Port,
    _cluster_port: Port,
    _home: TempDir,
}

impl Vault {
    async fn start(host: &Host) -> Self {
        let (port, cluster_port, home) = (Port::reserve(), Port::reserve(), TempDir::new().unwrap());
        let settings = json!({
            "storage": { "consul": { "address": host.address(), "session_ttl": "10s" } },
            "listener": {
                "tcp": { "address": port.address(), "cluster_address": cluster_port.address(), "tls_disable": true },
            },
            "api_addr": port.url().to_string(), "cluster_addr": format!("https://{}", cluster_port.address()),
            "disable_mlock": true,
        });
        std::fs::write(home.path().join("vault.json"), settings.to_string()).unwrap();
        let mut vault = command(peer("vault"));
        vault.env("HOME", home.path()).current_dir(&home).args(["server", "-config=vault.json"]);
        let process = Process::spawn(&mut vault);
        process.await_output("Vault server started").await;
        Self { process, port, _cluster_port: cluster_port, _home: home }
    }

    async fn request(&self, line: &str, token: &str, body: &Value) -> Reply {
        let header = format!("X-Vault-Token: {token}");
        Exchange::begin(&self.port, line, &[&header], Some(&body.to_string())).await.reply().await
    }

    /// Makes a request that has to succeed.
    async fn ok(&self, line: &str, token: &str, body: Value) -> Reply {
        let reply = self.request(line, token, &body).await;
        assert!([200, 204].contains(&reply.status), "{line}: {reply:?}");
        reply
    }

    async fn unseal(&self, key: &Value) {
        assert_eq!(self.ok("PUT /v1/sys/unseal", "", json!({ "key": key })).await.json()["sealed"], false);
    }

    /// Waits until the server is active, and the catalog says so.
    async fn await_active(&self, host: &Host) {
        host.await_sole_instance("vault", "active", self.port.number).await;
        let is_active = async || self.request("GET /v1/sys/health", "", &json!({})).await.status == 200;
        eventually("Vault to be active", async || is_active().await.then_some(())).await;
    }
}

#[tokio::test]
async fn vault_outlives_a_member_and_its_standby_takes_over() {
    let mut host = Host::start().await;
    let (mut one, two) = tokio::join!(Vault::start(&host), Vault::start(&host));
    let made = one.ok("PUT /v1/sys/init", "", json!({ "secret_shares": 1, "secret_threshold": 1 })).await.json();
    let (key, root) = (&made["keys"][0], made["root_token"].as_str().unwrap());
    one.unseal(key).await;
    one.await_active(&host).await;
    two.unseal(key).await;
    host.await_sole_instance("vault", "standby", two.port.number).await;
    one.ok("POST /v1/sys/mounts/pets", root, json!({ "type": "kv" })).await;
    one.ok("PUT /v1/pets/cat", root, json!({ "name": "Tom" })).await;
    let session = host.api().read(LOCK).await[0]["Session"].clone();
    assert!(session.is_string());

    host.kill_leader().await;
    let write = async || one.request("PUT /v1/pets/dog", root, &json!({ "name": "Rex" })).await.status == 204;
    eventually("a write", async || write().await.then_some(())).await;
    assert_eq!(host.api().read(LOCK).await[0]["Session"], session, "the active server has kept its lock");

    // The lock is free again once the session has ended and its lock delay has passed, after about 35 s.
    one.process.end();
    two.process.await_log("acquired lock").await;
    two.await_active(&host).await;
    for (pet, name) in [("cat", "Tom"), ("dog", "Rex")] {
        assert_eq!(two.ok(&format!("GET /v1/pets/{pet}"), root, json!({})).await.json()["data"]["name"], name);
    }
    let listed = two.ok("LIST /v1/pets", root, json!({})).await.json();
    assert_eq!(listed["data"]["keys"], json!(["cat", "dog"]));
}
