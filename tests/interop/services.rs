//! Three agents keep Python's web server running, through kills, updates and pauses.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::peer;
use crate::support::cluster::Cluster;
use crate::support::process::Process;
use crate::support::services::{Terminal, is_alive, kill, pid_of, stat};
use crate::support::wait::{eventually, until};

/// The first service spec in docs/services.md.
fn first_spec() -> &'static str {
    include_str!("../../docs/services.md").split("```toml").nth(1).unwrap().split("```").next().unwrap()
}

fn page(address: &str) -> Option<String> {
    let (mut socket, mut page) = (TcpStream::connect(address).ok()?, String::new());
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    socket.read_to_string(&mut page).ok().map(|_| page)
}

/// Waits until `web` resolves to `count` addresses that each serve a page with `text`. Returns the service's status.
async fn await_pages(terminal: &Terminal, count: usize, text: &str) -> Value {
    eventually(&format!("{count} pages with {text:?}"), async || {
        let mut resolve = Process::spawn(&mut terminal.command("resolve web"));
        resolve.exit().await;
        let pages: Vec<_> = resolve.stdout().lines().map(page).collect::<Option<_>>()?;
        let status = terminal.status().await;
        let is_settled = status["healthy"] == count && status["instances"].as_array()?.len() == count;
        (is_settled && pages.len() == count && pages.iter().all(|page| page.contains(text))).then_some(status)
    })
    .await
}

#[tokio::test]
async fn a_web_service_outlives_its_instances_an_agent_the_leader_and_a_bad_version() {
    let mut cluster = Cluster::start(3, &[]).await;
    let terminal = Terminal::at(&Vec::from_iter(cluster.iter()));
    let mut agents = [("a", 8, 11), ("b", 600, 12), ("c", 600, 13)]
        .map(|(name, ttl, address)| terminal.agent(name, &format!("--cpu 4 --ttl {ttl} --address 127.0.0.{address}")));
    for agent in &mut agents {
        agent.process.await_log("is registered").await;
    }
    let web = format!("\nshutdown_delay = 0.5{}", first_spec().replace("python3", peer("python3").to_str().unwrap()));
    terminal.apply(&web).await;
    terminal.run("service wait web --for running").await;
    let status = await_pages(&terminal, 3, "Directory listing").await;
    assert_eq!([0, 1, 2].map(|id| status["instances"][id]["host"].clone()), ["a", "b", "c"]);

    kill(pid_of(&status, 1));
    terminal.await_status("a restart", |status| status["instances"][1]["crashes"] == 1).await;
    await_pages(&terminal, 3, "200 OK").await;
    agents[0].kill().await;
    agents[0].kill_instances();
    assert_ne!(await_pages(&terminal, 3, "200 OK").await["instances"][0]["host"], "a");
    let leader = cluster.leader().await;
    cluster[leader].kill().await;

    terminal.write("index.html", "the second version");
    let second =
        format!("folder = '{}'{web}[update]\nmin_healthy = 0.5\ndeadline = 600", terminal.folder.path().display());
    terminal.apply(&second).await;
    await_pages(&terminal, 3, "the second version").await;
    let good = terminal.await_state("running").await;
    terminal.apply(&second.replace("http.server", "no.such.module")).await;
    let reverted = terminal.await_state("reverted").await;
    assert!(reverted["notes"][0].as_str().unwrap().ends_with("keeps crashing: it exited with code 1"), "{reverted}");
    assert_eq!((&reverted["version"], pid_of(&reverted, 2)), (&good["version"], pid_of(&good, 2)));
    await_pages(&terminal, 3, "the second version").await;
    assert!(terminal.run("service logs web --instance 2").await.contains("GET / HTTP"));

    terminal.run("service pause web").await;
    terminal.run("service wait web --for paused").await;
    until("a freeze", || stat(pid_of(&good, 2), 0) == "T").await;
    terminal.run("service start web").await;
    terminal.run("service scale web 5").await;
    await_pages(&terminal, 5, "the second version").await;
    terminal.run("service scale web 2").await;
    let last = await_pages(&terminal, 2, "200 OK").await;
    assert!(last["instances"][1]["id"] == 1 && !is_alive(pid_of(&good, 2)));

    assert!(terminal.refusal("service remove web").await.contains("2 instances"));
    terminal.run("service stop web").await;
    terminal.run("service wait web --for stopped").await;
    assert_eq!(terminal.run("service remove web").await, "web removed\n");
    assert!(!is_alive(pid_of(&last, 0)) && agents[1..].iter().all(|agent| agent.runs().is_empty()));
}
