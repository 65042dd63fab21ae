//! Members with their own ports and folders, which they keep across restarts.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use futures_util::future::join_all;
use quorate_state::methods::{HASH_KV, RANGE, STATUS};
use quorate_state::proto::etcd::{HashKvRequest, StatusRequest, StatusResponse};
use tempfile::TempDir;

use super::connection::Connection;
use super::ports::Port;
use super::process::{self, Process};
use super::requests::key;
use super::wait::eventually;

pub struct Member {
    /// Every process started for this member. Declared first, so that they end before the ports and
    /// folder are released.
    runs: Vec<Process>,
    /// The binary to run. It may be etcd, which takes the same flags.
    pub program: PathBuf,
    pub name: String,
    /// Extra flags. They come last on the command line, so they override the harness's own.
    pub flags: Vec<String>,
    pub data_dir: PathBuf,
    pub client_port: Port,
    pub peer_port: Port,
    /// The port for ZooKeeper clients. The member listens on it only if a flag asks for that.
    pub zookeeper_port: Port,
    /// Likewise for Consul's API.
    pub consul_port: Port,
    /// Where peers are told to connect, if a relay stands in front of the peer port.
    pub relay_port: Option<Port>,
    /// The value of `--initial-cluster`.
    pub founders: String,
    _home: TempDir,
}

impl Member {
    pub fn new(name: String, flags: &[&str]) -> Self {
        let home = TempDir::new().unwrap();
        Self {
            runs: Vec::new(),
            program: process::quorate().get_program().into(),
            name,
            flags: flags.iter().map(ToString::to_string).collect(),
            data_dir: home.path().join("data"),
            client_port: Port::reserve(),
            peer_port: Port::reserve(),
            zookeeper_port: Port::reserve(),
            consul_port: Port::reserve(),
            relay_port: None,
            founders: String::new(),
            _home: home,
        }
    }

    /// The one member of a cluster, not yet started.
    pub fn sole(flags: &[&str]) -> Self {
        Cluster::new(1, flags).0.remove(0)
    }

    pub async fn start_sole(flags: &[&str]) -> Self {
        Cluster::start(1, flags).await.0.remove(0)
    }

    pub fn command(&self) -> Command {
        let (client_url, peer_url) = (self.client_port.url().to_string(), self.peer_port.url().to_string());
        let advertised = self.relay_port.as_ref().unwrap_or(&self.peer_port).url().to_string();
        let mut command = process::command(&self.program);
        command.args(["--name", &self.name, "--initial-cluster", &self.founders]).arg("--data-dir").arg(&self.data_dir);
        command.args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url]);
        command.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &advertised]).args(&self.flags);
        command
    }

    pub fn start(&mut self) -> &mut Process {
        self.start_with(self.command())
    }

    pub fn start_with(&mut self, mut command: Command) -> &mut Process {
        assert!(!self.is_running(), "{} is running already", self.name);
        self.runs.push(Process::spawn(&mut command));
        self.process()
    }

    /// The process of the member's latest start.
    pub fn process(&mut self) -> &mut Process {
        self.runs.last_mut().expect("the member has been started")
    }

    pub fn is_running(&mut self) -> bool {
        self.runs.last_mut().is_some_and(Process::is_running)
    }

    pub async fn kill(&mut self) {
        self.process().signal(libc::SIGKILL);
        self.process().exit().await;
    }

    pub async fn stop(&mut self) {
        self.process().signal(libc::SIGTERM);
        assert_eq!(self.process().exit().await.code(), Some(0));
    }

    pub fn pause(&mut self) {
        self.process().signal(libc::SIGSTOP);
    }

    /// Pauses the member, and returns once the signal has taken effect.
    pub async fn freeze(&mut self) {
        self.pause();
        let status = format!("/proc/{}/status", self.process().id());
        eventually("a freeze", async || std::fs::read_to_string(&status).ok()?.find("(stopped)")).await;
    }

    pub fn resume(&mut self) {
        self.process().signal(libc::SIGCONT);
    }

    /// Connects as soon as the client port is open, without waiting for the member to serve.
    pub async fn connect(&self) -> Connection {
        let url = self.client_port.url();
        eventually(&format!("{} to listen", self.name), async || Connection::open(&url).await.ok()).await
    }

    /// Connects, and waits until the member has every write that was acknowledged before this call.
    pub async fn client(&self) -> Connection {
        eventually(&format!("{} to serve", self.name), async || {
            let connection = self.connect().await;
            connection.call(RANGE, key("ready?")).await.ok().map(|_| connection)
        })
        .await
    }

    pub async fn status(&self) -> StatusResponse {
        self.client().await.call(STATUS, StatusRequest {}).await.unwrap()
    }
}

pub struct Cluster(Vec<Member>);

impl Cluster {
    /// Sets up `size` members, without starting them.
    pub fn new(size: usize, flags: &[&str]) -> Self {
        let mut members: Vec<_> = (0..size).map(|index| Member::new(format!("m{index}"), flags)).collect();
        let founders: Vec<_> = members.iter().map(|each| format!("{}={}", each.name, each.peer_port.url())).collect();
        members.iter_mut().for_each(|member| member.founders = founders.join(","));
        Self(members)
    }

    pub async fn start(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::new(size, flags);
        cluster.start_all().await;
        cluster
    }

    /// Starts the members that are down, and waits until all serve.
    pub async fn start_all(&mut self) {
        for member in &mut self.0 {
            if !member.is_running() {
                member.start();
            }
        }
        join_all(self.iter().map(Member::client)).await;
    }

    /// Kills all members at once: every SIGKILL is sent before any exit is awaited.
    pub async fn kill_all(&mut self) {
        self.iter_mut().for_each(|member| member.process().signal(libc::SIGKILL));
        join_all(self.iter_mut().map(|member| member.process().exit())).await;
    }

    /// Waits for a leader, and returns its index. No member may be paused, since each is asked for its status.
    pub async fn leader(&mut self) -> usize {
        eventually("a leader", async || {
            for (index, member) in self.iter_mut().enumerate() {
                if member.is_running() {
                    let status = member.status().await;
                    if status.leader == status.header.unwrap().member_id {
                        return Some(index);
                    }
                }
            }
            None
        })
        .await
    }

    pub async fn follower(&mut self) -> usize {
        (self.leader().await + 1) % self.len()
    }

    /// Asserts that all members reach the same revision and hash. Call it once writes have stopped.
    pub async fn assert_members_agree(&self) {
        let hashes = eventually("all members to reach one revision", async || {
            let mut hashes = Vec::new();
            for member in self.iter() {
                let response = member.client().await.call(HASH_KV, HashKvRequest::default()).await.unwrap();
                hashes.push((response.header.unwrap().revision, response.compact_revision, response.hash));
            }
            hashes.iter().all(|(revision, ..)| *revision == hashes[0].0).then_some(hashes)
        })
        .await;
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "the members differ: {hashes:?}");
    }
}

impl Deref for Cluster {
    type Target = [Member];

    fn deref(&self) -> &[Member] {
        &self.0
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut [Member] {
        &mut self.0
    }
}
