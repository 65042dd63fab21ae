//! Who may have commands run, and whom an agent obeys.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use quorate_state::methods::{AUTH_DISABLE, ROLE_GRANT_PERMISSION};
use quorate_state::proto::authpb::{Permission, permission};
use quorate_state::proto::etcd::{AuthDisableRequest, AuthRoleGrantPermissionRequest, RangeRequest};
use serde_json::json;

use super::{one_host, script};
use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, add_user, enable_auth, password_of};
use crate::support::network::is_isolated;
use crate::support::ports::Port;
use crate::support::process::Process;
use crate::support::requests::{prefix, put};
use crate::support::services::{Terminal, is_alive, pid_of};
use crate::support::wait::eventually;

/// Makes a member advertise a remote URL. It still listens on loopback, and agents never switch from plain text to TLS.
const REMOTE_CLIENT_URL: &str = "--advertise-client-urls=https://cluster.invalid:2379";

#[tokio::test]
async fn an_agent_refuses_an_open_cluster_and_with_its_own_role_cannot_write_a_spec() {
    let member = Member::start_sole(&[CHEAP_HASHES, REMOTE_CLIENT_URL]).await;
    let mut terminal = Terminal::at(&[&member]);
    assert_mentions(&terminal.agent("a", "").process.failure().await, &["neither on loopback nor authenticated"]);
    let closed = Port::reserve();
    let mut unasked = terminal.agent("a", &format!("--endpoints 0.0.0.0:{}", closed.number));
    assert_mentions(&unasked.process.failure().await, &["--allow-unauthenticated"]);
    terminal.agent("bold", "--allow-unauthenticated --cpu 0 --ttl 2").process.await_log("is registered").await;

    let root = enable_auth(&member.client().await).await;
    add_user(&root, "agent", &["/quorate/hosts/", "/quorate/reports/", "/quorate/registry/"]).await;
    for RangeRequest { key, range_end, .. } in
        ["/quorate/placements/", "/quorate/rollouts/", "/quorate/service-lock"].map(prefix)
    {
        let perm = Some(Permission { perm_type: permission::Type::Read.into(), key, range_end });
        root.call(ROLE_GRANT_PERMISSION, AuthRoleGrantPermissionRequest { name: "agent".into(), perm }).await.unwrap();
    }
    add_user(&root, "owner", &["/quorate/services/web"]).await;
    let login = |name: &str| Some(format!("{name}:{}", password_of(name)));
    terminal.user = login("agent");
    let agent = terminal.agent("a", "--ttl 600");

    terminal.user = login("owner");
    terminal.apply(&script("env; exec sleep 600", "resources.cpu = 0.1")).await;
    terminal.run("service wait web").await;
    let log =
        eventually("a log", async || Some(terminal.run("service logs web").await).filter(|log| log.contains("PORT=")))
            .await;
    assert!(!log.contains("sesame") && !agent.process.stderr().contains("may write specs"));

    terminal.user = login("agent");
    for words in ["service apply web.toml", "service stop web", "service logs web", "service lock", "host drain a"] {
        assert_mentions(&terminal.refusal(words).await, &["permission denied"]);
    }
    terminal.user = login("root");
    terminal.agent("mighty", "--cpu 0").process.await_log("may write specs").await;
}

#[tokio::test]
async fn an_agent_sees_through_a_wildcard_port_and_looks_again_before_each_new_command() {
    if !is_isolated().await {
        return;
    }
    let mut member = Member::sole(&[CHEAP_HASHES]);
    member.flags.push(format!("--listen-client-urls=http://0.0.0.0:{}", member.client_port.number));
    member.start();
    let (client, mut terminal) = (member.client().await, Terminal::at(&[&member]));
    assert_mentions(&terminal.agent("a", "").process.failure().await, &["neither on loopback nor authenticated"]);

    let root = enable_auth(&client).await;
    terminal.user = Some(format!("root:{}", password_of("root")));
    let agent = terminal.agent("a", "--ttl 600");
    agent.process.await_log("is registered").await;
    root.call(AUTH_DISABLE, AuthDisableRequest {}).await.unwrap();
    terminal.apply(&script("exec sleep 600", "")).await;
    terminal
        .await_status("a refusal", |status| {
            ["it is not started", "whose agent refuses"].iter().any(|note| status.to_string().contains(note))
        })
        .await;
    eventually("the host to say so", async || terminal.run("host list").await.find("refusing")).await;
    assert!(agent.runs().is_empty());
}

/// Runs `open` under another file-system user id, which then owns the sockets that it opens. `None` unless run as root.
fn as_another_user<T: Send>(open: impl FnOnce() -> T + Send) -> Option<T> {
    let opening = || {
        // SAFETY: the calls take numbers only, and change nothing beyond this thread.
        unsafe { libc::geteuid() == 0 && libc::setfsuid(54321) == 0 }.then(open)
    };
    std::thread::scope(|scope| scope.spawn(opening).join().unwrap())
}

#[tokio::test]
async fn without_auth_another_local_user_has_keys_but_no_way_to_run_a_command() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    let address = member.client_port.address();
    let post = |route: &str, body: serde_json::Value| {
        let (mut socket, body, mut answer) =
            (as_another_user(|| TcpStream::connect(address).unwrap())?, body.to_string(), String::new());
        write!(socket, "POST /v3/{route} HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        socket.read_to_string(&mut answer).map(|_| answer).ok()
    };
    let put = |key: &str| json!({ "key": BASE64_STANDARD.encode(key) });
    let Some(ordinary) = post("kv/put", put("greeting")) else { return eprintln!("only root can test this") };
    assert_mentions(&ordinary, &["200 OK"]);
    let nested = json!({ "success": [{ "request_txn": { "success": [{ "request_put": put("/quorate/placements/a/web/0/9") }] } }] });
    for (route, body) in [
        ("service/apply", json!({ "specs": [{ "text": script("exec sleep 600", "") }] })),
        ("kv/put", put("/quorate/rollouts/web")),
        ("kv/txn", nested),
        ("auth/role/add", json!({ "name": "root" })),
        ("cluster/member/add", json!({ "peerURLs": ["http://127.0.0.1:1"] })),
    ] {
        assert_mentions(&post(route, body).unwrap(), &["403", "only root and the user who runs the member"]);
    }

    let port = Port::reserve();
    let impostor = as_another_user(|| TcpListener::bind(port.address()).unwrap()).unwrap();
    let mut misled = terminal.agent("b", &format!("--endpoints {address},{}", impostor.local_addr().unwrap()));
    assert_mentions(&misled.process.failure().await, &["another user of this machine serves"]);
    assert!(!misled.folder.path().join("identity").exists(), "the next try may give another name");
}

#[tokio::test]
async fn an_instance_finds_no_password_in_its_agents_arguments_or_variables() {
    let member = Member::start_sole(&[CHEAP_HASHES]).await;
    enable_auth(&member.client().await).await;
    let (mut terminal, password) = (Terminal::at(&[&member]), password_of("root"));
    terminal.user = Some(format!("root:{password}"));
    let agent = terminal.agent("a", &format!("--ttl 600 --user=root --password {password}"));
    let files = format!(
        "cat /proc/{0}/cmdline /proc/{0}/environ | tr '\\0' ' '; echo done; exec sleep 600",
        agent.process.id()
    );
    terminal.apply(&script(&files, "")).await;
    let log =
        eventually("a log", async || Some(terminal.run("service logs web").await).filter(|log| log.contains("done")))
            .await;
    assert!(log.contains("--ttl 600") && !log.contains(&password), "{log}");
}

#[tokio::test]
async fn a_forged_report_of_an_exit_starts_no_second_copy() {
    let (member, terminal, _agent) = one_host("--ttl 600").await;
    terminal.apply(&script("exec sleep 600", "at_most_one = true")).await;
    let before = terminal.await_state("running").await;
    let token = &before["instances"][0]["token"];
    let forged = r#"{"version":1,"state":"stopped","fitness":"unhealthy","crashes":0}"#;
    put(&member.client().await, &format!("/quorate/reports/a/web/0/{token}"), forged).await;
    // The scheduler has handled the forged report by the time that it has placed this later service.
    terminal.write("later.toml", &script("exec sleep 600", "").replace("'web'", "'later'"));
    terminal.run("service apply later.toml").await;
    assert!(Process::spawn(&mut terminal.command("service wait later")).exit().await.success());
    assert!(terminal.status().await["instances"][0]["token"] == *token && is_alive(pid_of(&before, 0)));
}
