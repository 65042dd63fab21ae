//! Members that serve Consul's API, and short ways to make requests of them or of any other server of that API.

use serde_json::Value;
use tokio::net::TcpStream;

use super::cluster::{Cluster, Member};
use super::http::{Exchange, Reply};
use super::ports::Port;
use super::wait::eventually;

impl Cluster {
    /// Sets up `size` members that serve Consul's API, without starting them.
    pub fn with_consul(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::new(size, flags);
        for member in cluster.iter_mut() {
            member.flags.insert(0, format!("--listen-consul-urls={}", member.consul_port.url()));
        }
        cluster
    }

    /// Starts the members, and waits until each is a healthy node of the catalog. Auth has to be off.
    pub async fn start_with_consul(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::with_consul(size, flags);
        cluster.start_all().await;
        for member in cluster.iter() {
            member.consul().await_node(&member.name).await;
        }
        cluster
    }
}

impl Member {
    pub fn consul(&self) -> Consul<'_> {
        Consul::at(&self.consul_port)
    }
}

/// A client of Consul's API on one port. Each request has a connection of its own.
#[derive(Clone)]
pub struct Consul<'a> {
    port: &'a Port,
    headers: Vec<String>,
}

impl<'a> Consul<'a> {
    pub fn at(port: &'a Port) -> Self {
        Self { port, headers: Vec::new() }
    }

    /// Returns a client that also sends `header`, which is written as `Name: value`.
    pub fn with_header(&self, header: &str) -> Self {
        Self { port: self.port, headers: [&self.headers[..], &[header.to_owned()]].concat() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.with_header(&format!("X-Consul-Token: {token}"))
    }

    /// Sends a request without waiting for its reply, as a blocking query needs. `line` is the method and the path.
    pub async fn begin(&self, line: &str, body: &str) -> Exchange {
        Exchange::begin(self.port, line, &Vec::from_iter(self.headers.iter().map(String::as_str)), Some(body)).await
    }

    pub async fn request(&self, line: &str, body: &str) -> Reply {
        self.begin(line, body).await.reply().await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.request(&format!("GET {path}"), "").await
    }

    pub async fn put(&self, path: &str, body: &str) -> Reply {
        self.request(&format!("PUT {path}"), body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.request(&format!("DELETE {path}"), "").await
    }

    /// Makes a GET that has to succeed, and returns its JSON.
    pub async fn read(&self, path: &str) -> Value {
        let reply = self.get(path).await;
        assert_eq!(reply.status, 200, "GET {path}: {}", reply.text);
        reply.json()
    }

    /// Makes a PUT that has to succeed, and returns its JSON, or null if it has no body.
    pub async fn write(&self, path: &str, body: &str) -> Value {
        let reply = self.put(path, body).await;
        assert_eq!(reply.status, 200, "PUT {path}: {}", reply.text);
        if reply.text.is_empty() { Value::Null } else { reply.json() }
    }

    /// Waits for the port to open, and repeats a GET until it succeeds with JSON for which `holds` is true.
    pub async fn await_json(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually("Consul's port to open", async || TcpStream::connect(self.port.address()).await.ok()).await;
        eventually(&format!("the right answer to {path}"), async || {
            Some(self.get(path).await).filter(|reply| reply.status == 200).map(|reply| reply.json()).filter(&holds)
        })
        .await
    }

    /// Waits until the node's `serfHealth` passes, which a new session needs.
    pub async fn await_node(&self, name: &str) {
        self.await_check(name, "serfHealth", "passing").await;
    }

    /// Waits until a check has the status, and returns the check.
    pub async fn await_check(&self, node: &str, id: &str, status: &str) -> Value {
        let find = |checks: &Value| {
            checks.as_array()?.iter().find(|check| check["CheckID"] == id && check["Status"] == status).cloned()
        };
        find(&self.await_json(&format!("/v1/health/node/{node}"), |checks| find(checks).is_some()).await).unwrap()
    }
}

impl Reply {
    #[track_caller]
    pub fn consul_index(&self) -> u64 {
        self.header("x-consul-index").unwrap_or_else(|| panic!("no index in {self:?}")).parse().unwrap()
    }
}
