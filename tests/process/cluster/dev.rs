//! A new user's first commands: `quorate dev`, with `put`, `get`, `del` and `watch`.

use std::process::Command;

use tempfile::TempDir;

use crate::assert_mentions;
use crate::support::consul::Consul;
use crate::support::network::is_isolated;
use crate::support::ports::Port;
use crate::support::process::{Process, output_of, quorate};
use crate::support::services::{Terminal, is_alive, pid_of};
use crate::support::zookeeper::word;

struct Dev {
    folder: TempDir,
    ports: Vec<Port>,
    consul_port: Port,
}

impl Dev {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), ports: Port::reserve_in_a_row(8), consul_port: Port::reserve() }
    }

    fn spawn(&self) -> Process {
        let mut command = quorate();
        command.args(["dev", "--port", &self.ports[0].number.to_string()]).current_dir(&self.folder);
        command.arg(format!("--listen-dns={}", self.ports[0].for_dns()));
        command.arg(format!("--listen-consul-urls={}", self.consul_port.url()));
        Process::spawn(command.env("QUORATE_LOG", "quorate=info"))
    }

    async fn start(&self) -> Process {
        let process = self.spawn();
        process.await_output("Ctrl-C stops the cluster").await;
        process
    }

    fn endpoint(&self, member: usize) -> String {
        self.ports[2 * member].url().to_string()
    }

    fn client(&self, member: usize, words: &str) -> Command {
        let mut command = quorate();
        command.args(words.split(' ')).args(["--endpoints", &self.endpoint(member)]);
        command
    }

    async fn run(&self, member: usize, words: &str) -> String {
        output_of(&mut self.client(member, words)).await
    }
}

async fn press_ctrl_c(process: &mut Process) {
    process.signal(libc::SIGINT);
    assert_eq!(process.exit().await.code(), Some(0));
}

#[tokio::test]
async fn the_dev_cluster_serves_the_subcommands_and_keeps_its_data() {
    let dev = Dev::new();
    let mut cluster = dev.start().await;
    assert_mentions(
        &cluster.stdout(),
        &[&[0, 1, 2].map(|member| dev.endpoint(member)).join(","), "put greeting", "dig @127.0.0.2"],
    );
    assert_eq!(word(&dev.ports[7], "isro").await, "rw");
    assert_mentions(&cluster.stdout(), &[&format!("Consul:    {}", dev.consul_port.url())]);
    assert_eq!(Consul::at(&dev.consul_port).read("/v1/agent/self").await["Config"]["NodeName"], "dev1");
    let mut watch = Process::spawn(&mut dev.client(2, "watch pet/ --prefix --rev 1"));

    assert_eq!(dev.run(0, "put pet/cat meow").await, "OK\n");
    assert_eq!(dev.run(1, "put pet/dog woof").await, "OK\n");
    assert_eq!(dev.run(2, "get pet/ --prefix").await, "pet/cat\nmeow\npet/dog\nwoof\n");
    let listing: serde_json::Value = dev.run(0, "get pet/cat --json").await.parse().unwrap();
    let past = format!("get pet/cat --rev {} --print-value-only", listing["revision"]);
    assert_eq!(dev.run(0, "del pet/cat").await, "1\n");
    assert_eq!(dev.run(1, "get pet/cat").await, "");
    assert_eq!(dev.run(1, &past).await, "meow\n");
    watch.await_output("DELETE").await;
    press_ctrl_c(&mut cluster).await;

    let unserved = Process::spawn(&mut dev.client(0, "get pet/dog")).failure().await;
    assert_mentions(&unserved, &["cannot reach", "start a cluster with `quorate dev`"]);

    let mut cluster = dev.start().await;
    assert_eq!(dev.run(0, "get pet/ --prefix").await, "pet/dog\nwoof\n");
    assert_eq!(dev.run(0, "put pet/cow moo").await, "OK\n");
    watch.await_output("moo\n").await;
    press_ctrl_c(&mut watch).await;
    assert_eq!(watch.stdout(), "PUT\npet/cat\nmeow\nPUT\npet/dog\nwoof\nDELETE\npet/cat\n\nPUT\npet/cow\nmoo\n");
    press_ctrl_c(&mut cluster).await;
}

#[tokio::test]
async fn consuls_usual_port_is_opened_if_it_is_free() {
    if !is_isolated().await {
        return;
    }
    let (folder, usual) = (TempDir::new().unwrap(), "127.0.0.1:8500");
    let start = async || {
        let process = Process::spawn(quorate().args(["dev", "--no-agent"]).current_dir(&folder));
        process.await_output("Ctrl-C stops the cluster").await;
        process
    };
    let mut cluster = start().await;
    assert_mentions(&cluster.stdout(), &[&format!("Consul:    http://{usual}")]);
    assert!(std::net::TcpStream::connect(usual).is_ok());
    press_ctrl_c(&mut cluster).await;

    let _holder = std::net::TcpListener::bind(usual).unwrap();
    assert_mentions(&start().await.stdout(), &["Consul:    off, since port 8500 is in use"]);
}

/// Regression: Ctrl-C took seconds, since the leader began a leadership transfer to a stopped member and waited for it.
#[tokio::test]
async fn ctrl_c_waits_for_no_successor() {
    let dev = Dev::new();
    let mut cluster = dev.start().await;
    press_ctrl_c(&mut cluster).await;
    assert_mentions(&cluster.stderr(), &["this member is the leader"]);
    assert!(!cluster.stderr().contains("handing leadership"));
}

#[tokio::test]
async fn one_port_in_use_stops_the_whole_dev_cluster() {
    let dev = Dev::new();
    let _holder = std::net::TcpListener::bind(dev.ports[4].address()).unwrap();
    assert_mentions(&dev.spawn().failure().await, &[&dev.endpoint(2), "stop the program that has the port"]);
}

#[tokio::test]
async fn the_dev_cluster_runs_services_and_takes_them_down_with_it() {
    let dev = Dev::new();
    let (mut cluster, terminal) = (dev.start().await, Terminal::for_endpoints(dev.endpoint(0)));
    terminal.apply("name = 'web'\ncommand = ['/bin/sleep', '600']").await;
    let pid = pid_of(&terminal.await_state("running").await, 0);
    press_ctrl_c(&mut cluster).await;
    assert!(!is_alive(pid));

    let mut cluster = dev.start().await;
    terminal.await_status("a new process", |status| status["healthy"] == 1 && pid_of(status, 0) != pid).await;
    press_ctrl_c(&mut cluster).await;
}
