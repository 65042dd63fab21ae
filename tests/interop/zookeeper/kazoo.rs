//! Runs kazoo's own tests, except those of TLS, SASL, reconfig and read-only mode, and one that dials external hosts.

use std::time::Duration;

use serde_json::json;

use crate::peer;
use crate::support::cluster::Cluster;
use crate::support::process::{Process, command};

const LEFT_OUT: &str = "not TestSSLClient and not TestReconfig and not TestReadOnlyMode and not TestClientConstructor";
const TIMEOUT: Duration = Duration::from_secs(900);

async fn assert_pass(modules: &[&str], passed_min: usize) {
    let cluster = Cluster::with_zookeeper(3, &["--log-level=warn"]);
    let members = cluster.iter().map(|member| {
        let command = member.command();
        let words = [command.get_program()].into_iter().chain(command.get_args()).map(|word| word.to_str().unwrap());
        json!({ "command": Vec::from_iter(words), "port": member.zookeeper_port.number })
    });
    let (python, here) = (peer("python3"), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/zookeeper"));
    let packages = python.ancestors().nth(2).unwrap().join("kazoo");
    let mut pytest = command(&python);
    pytest.env("PYTHONPATH", format!("{here}:{}", packages.display())).env("PYTHONDONTWRITEBYTECODE", "1");
    pytest.env("QUORATE_MEMBERS", json!(Vec::from_iter(members)).to_string()).current_dir(packages.join("kazoo/tests"));
    pytest.args([
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "-p",
        "kazoo_cluster",
        "-p",
        "no:cacheprovider",
    ]);
    let mut run =
        Process::spawn(pytest.args(["-k", LEFT_OUT]).args(modules.iter().map(|name| format!("test_{name}.py"))));
    assert!(run.exit_within(TIMEOUT).await.success());
    let output = run.stdout();
    let summary = output.lines().last().unwrap();
    println!("{summary}");
    assert!(summary.split_once(" passed").unwrap().0.parse::<usize>().unwrap() >= passed_min, "{summary}");
}

#[tokio::test]
async fn the_tests_of_the_client_pass() {
    assert_pass(&["client", "connection", "interrupt"], 111).await;
}

#[tokio::test]
async fn the_tests_of_watchers_pass() {
    assert_pass(&["watchers", "cache"], 39).await;
}

#[tokio::test]
async fn the_tests_of_recipes_pass() {
    assert_pass(&["barrier", "counter", "election", "lease", "lock", "partitioner", "party", "queue"], 82).await;
}
