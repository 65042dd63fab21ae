//! The registry lists only addresses at which the instance itself answers.

use std::net::TcpListener;

use super::{one_host, resolved, script, server};
use crate::assert_mentions;
use crate::discovery::{self, client_of};
use crate::support::cluster::Member;
use crate::support::network::{ADDRESS, is_isolated};
use crate::support::ports::Port;
use crate::support::process::{Process, command, output_of};
use crate::support::services::{Terminal, pid_of};
use crate::support::wait::eventually;

async fn await_note(terminal: &Terminal, text: &str) {
    terminal
        .await_status(text, |status| status["instances"][0]["note"].as_str().is_some_and(|note| note.contains(text)))
        .await;
}

async fn await_listing(terminal: &Terminal, address: &str) {
    eventually(address, async || {
        let listed = resolved(terminal).await;
        (listed.starts_with(&format!("{address}:")) && listed.lines().count() == 1).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_stranger_on_a_fixed_port_is_never_handed_out_and_the_instance_tries_another_host() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    let port = Port::reserve();
    let _stranger = TcpListener::bind(port.address()).unwrap();
    let command = format!("{}; exec sleep 600", server(&member, "$QUORATE_ADDRESS"));
    terminal.apply(&script(&command, &format!("port = {}\nhealth.tcp = true", port.number))).await;
    await_note(&terminal, &format!("another program listens on {}", port.address())).await;
    assert_eq!(resolved(&terminal).await, "");
    let _other = terminal.agent("b", "--ttl 600 --address 127.0.0.3");
    await_listing(&terminal, "127.0.0.3").await;
}

#[tokio::test]
async fn a_scheduled_instance_and_a_registered_one_have_their_tags_and_metadata() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    let command = format!("{}; exec sleep 600", server(&member, "$QUORATE_ADDRESS"));
    terminal.apply(&script(&command, "tags = ['rule=A && B']")).await;
    await_listing(&terminal, "127.0.0.1").await;
    let status = terminal.status().await;
    let (name, version) = (status["name"].as_str().unwrap(), status["instances"][0]["version"].as_str().unwrap());
    let scheduled = client_of(&member).await.resolver().subscribe(name, "dc1").await.unwrap().preferred().unwrap();
    let metadata = |key: &str| scheduled.metadata[key].as_str();
    assert_eq!(scheduled.tags, ["rule=A && B"]);
    assert_eq!(
        (format!("{}@{}", metadata("instance"), metadata("host")), metadata("version")),
        (scheduled.id.clone(), version)
    );

    let registered = Process::spawn(&mut discovery::command(&member, "register db 10.0.0.1:80 --meta zone=a=b"));
    registered.await_output("registered").await;
    let resolved = output_of(&mut discovery::command(&member, "resolve db --json")).await;
    assert_mentions(&resolved, &[r#""metadata":{"zone":"a=b"}"#]);
}

#[tokio::test]
async fn nor_is_one_that_comes_after_the_start_or_an_instance_that_listens_elsewhere_or_not_at_all() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script("exec sleep 600", "")).await;
    await_note(&terminal, "it does not listen").await;
    assert_eq!(resolved(&terminal).await, "");

    let rest = "health = { tcp = true, interval = 0.2 }\nupdate.deadline = 600";
    terminal.apply(&script(&format!("exec {}", server(&member, "127.0.0.4")), rest)).await;
    await_note(&terminal, "it listens on 127.0.0.4, not 127.0.0.1; bind it to ${QUORATE_ADDRESS}").await;
    let _stranger = TcpListener::bind(terminal.status().await["instances"][0]["address"].as_str().unwrap()).unwrap();
    terminal
        .await_status("the stranger", |status| {
            assert!(status["healthy"].is_null() || status["healthy"] == 0, "{status}");
            status["instances"][0]["note"].as_str().unwrap().contains("another program")
        })
        .await;
    assert_eq!(resolved(&terminal).await, "");
}

#[tokio::test]
async fn an_agent_on_the_default_endpoint_registers_the_machines_address_and_follows_it_when_it_changes() {
    if !is_isolated().await {
        return;
    }
    let mut member = Member::sole(&[]);
    member.flags.push(format!("--listen-client-urls=http://0.0.0.0:{}", member.client_port.number));
    member.start();
    member.client().await;
    let terminal = Terminal::at(&[&member]);
    let _agent = terminal.agent("a", "--ttl 600 --allow-unauthenticated");
    terminal.apply(&script(&format!("exec {}", server(&member, "$QUORATE_ADDRESS")), "shutdown_delay = 0")).await;
    await_listing(&terminal, ADDRESS).await;

    let renumber = format!(
        "ip address add 10.9.0.2/32 dev lo; ip route replace default dev lo src 10.9.0.2; ip address del {ADDRESS}/32 dev lo"
    );
    output_of(command("/bin/sh").env("PATH", "/usr/sbin:/usr/bin").args(["-ec", &renumber])).await;
    await_listing(&terminal, "10.9.0.2").await;
    std::net::TcpStream::connect(resolved(&terminal).await).unwrap();
}

#[tokio::test]
async fn a_survivor_of_an_agent_with_other_facts_is_restarted_with_the_new_ones() {
    let (member, terminal, mut agent) = one_host("--ttl 600").await;
    let command = format!("echo in $QUORATE_DATACENTER; exec {}", server(&member, "$QUORATE_ADDRESS"));
    terminal.apply(&script(&command, "shutdown_delay = 0")).await;
    await_listing(&terminal, "127.0.0.1").await;
    let first = pid_of(&terminal.await_state("running").await, 0);
    agent.kill().await;
    agent.command.args(["--address", "127.0.0.5", "--datacenter", "west"]);
    agent.start_again();
    let found = eventually("a listing", async || {
        let entries = terminal.run("get --prefix /quorate/registry/").await;
        entries.contains("127.0.0.5").then_some(entries)
    });
    assert!(!found.await.contains("/dc1/"));
    assert_ne!(pid_of(&terminal.await_state("running").await, 0), first);
    assert_mentions(&terminal.run("service logs web").await, &["in west"]);
}

#[tokio::test]
async fn a_deleted_entry_is_put_back_and_a_version_that_drops_out_of_the_registry_is_reverted() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    let rest = "shutdown_delay = 0\nhealth.command = ['true']";
    terminal.apply(&script(&format!("exec {}", server(&member, "$QUORATE_ADDRESS")), rest)).await;
    await_listing(&terminal, "127.0.0.1").await;
    terminal.run("del --prefix /quorate/registry/").await;
    await_listing(&terminal, "127.0.0.1").await;

    terminal
        .apply(&script(&format!("exec {}", server(&member, "127.0.0.4")), &format!("{rest}\nupdate.deadline = 5")))
        .await;
    assert_mentions(&terminal.refusal("service wait web").await, &["reverted", "the last version was in the registry"]);
    await_listing(&terminal, "127.0.0.1").await;
}

#[tokio::test]
async fn the_start_of_a_server_that_has_no_check_lasts_until_it_listens() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script(&format!("sleep 4; exec {}", server(&member, "$QUORATE_ADDRESS")), "")).await;
    await_listing(&terminal, "127.0.0.1").await;
    let listing = terminal.run("get --prefix /quorate/reports/").await;
    let report: serde_json::Value = listing.lines().last().unwrap().parse().unwrap();
    assert!(report["start_ms"].as_u64().unwrap() > 3000, "{report}");
}
