//! Three agents keep Python's web server running, through kills, updates and pauses.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use crate::peer;
use crate::support::cluster::Cluster;
use crate::support::fleet::{Desk, is_alive, kill, pid_of, stat};
use crate::support::process::Process;
use crate::support::wait::{eventually, until};

/// The first spec of the manual.
fn first_spec() -> &'static str {
    include_str!("../../docs/services.md").split("```toml").nth(1).unwrap().split("```").next().unwrap()
}

fn page(address: &str) -> Option<String> {
    let (mut socket, mut page) = (TcpStream::connect(address).ok()?, String::new());
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
    socket.read_to_string(&mut page).ok().map(|_| page)
}

/// Returns the status, once each of so many resolved addresses gives a page with that text.
async fn await_pages(desk: &Desk, count: usize, text: &str) -> Value {
    eventually(&format!("{count} pages with {text:?}"), async || {
        let mut resolve = Process::spawn(&mut desk.command("resolve web"));
        resolve.exit().await;
        let pages: Vec<_> = resolve.stdout().lines().map(page).collect::<Option<_>>()?;
        let status = desk.status().await;
        let is_settled = status["healthy"] == count && status["instances"].as_array()?.len() == count;
        (is_settled && pages.len() == count && pages.iter().all(|page| page.contains(text))).then_some(status)
    })
    .await
}

#[tokio::test]
async fn a_web_service_outlives_its_instances_an_agent_the_leader_and_a_bad_version() {
    let mut cluster = Cluster::start(3, &[]).await;
    let desk = Desk::at(&Vec::from_iter(cluster.iter()));
    let mut agents = [("a", 8, 11), ("b", 600, 12), ("c", 600, 13)]
        .map(|(name, ttl, address)| desk.agent(name, &format!("--cpu 4 --ttl {ttl} --address 127.0.0.{address}")));
    for agent in &mut agents {
        agent.process.await_log("is registered").await;
    }
    let web = format!("\nshutdown_delay = 0.5{}", first_spec().replace("python3", peer("python3").to_str().unwrap()));
    desk.apply(&web).await;
    desk.run("service wait web --for running").await;
    let status = await_pages(&desk, 3, "Directory listing").await;
    assert_eq!([0, 1, 2].map(|id| status["instances"][id]["host"].clone()), ["a", "b", "c"]);

    kill(pid_of(&status, 1));
    desk.await_status("a restart", |status| status["instances"][1]["crashes"] == 1).await;
    await_pages(&desk, 3, "200 OK").await;
    agents[0].kill().await;
    agents[0].kill_instances();
    assert_ne!(await_pages(&desk, 3, "200 OK").await["instances"][0]["host"], "a");
    let leader = cluster.leader().await;
    cluster[leader].kill().await;

    desk.write("index.html", "the second version");
    let second = format!("folder = '{}'{web}[update]\nmin_healthy = 0.5\ndeadline = 600", desk.folder.path().display());
    desk.apply(&second).await;
    await_pages(&desk, 3, "the second version").await;
    let good = desk.await_state("running").await;
    desk.apply(&second.replace("http.server", "no.such.module")).await;
    let reverted = desk.await_state("reverted").await;
    assert!(reverted["notes"][0].as_str().unwrap().ends_with("keeps crashing: it exited with code 1"), "{reverted}");
    assert_eq!((&reverted["version"], pid_of(&reverted, 2)), (&good["version"], pid_of(&good, 2)));
    await_pages(&desk, 3, "the second version").await;
    assert!(desk.run("service logs web --instance 2").await.contains("GET / HTTP"));

    desk.run("service pause web").await;
    desk.run("service wait web --for paused").await;
    until("a freeze", || stat(pid_of(&good, 2), 0) == "T").await;
    desk.run("service start web").await;
    desk.run("service scale web 5").await;
    await_pages(&desk, 5, "the second version").await;
    desk.run("service scale web 2").await;
    let last = await_pages(&desk, 2, "200 OK").await;
    assert!(last["instances"][1]["id"] == 1 && !is_alive(pid_of(&good, 2)));

    assert!(desk.refusal("service remove web").await.contains("2 instances"));
    desk.run("service stop web").await;
    desk.run("service wait web --for stopped").await;
    assert_eq!(desk.run("service remove web").await, "web removed\n");
    assert!(!is_alive(pid_of(&last, 0)) && agents[1..].iter().all(|agent| agent.runs().is_empty()));
}
