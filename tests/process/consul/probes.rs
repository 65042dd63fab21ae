//! The HTTP, TCP and gRPC probes that a member runs.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use quorate_state::methods::RANGE;
use serde_json::json;
use tokio::net::TcpListener;

use super::web_server::{self, reply};
use super::{add_check, await_result, register};
use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::ports::Port;
use crate::support::process::Process;
use crate::support::requests::key;
use crate::support::services::Terminal;

#[tokio::test]
async fn a_services_health_follows_its_http_probe_into_the_registry() {
    let (cluster, status) = (Cluster::start_with_consul(1, &[]).await, Arc::new(AtomicU16::new(204)));
    let (consul, terminal, answered) = (cluster[0].consul(), Terminal::at(&[&cluster[0]]), status.clone());
    let web = web_server::serve(move |_| reply(answered.load(Relaxed), "")).await;
    let check = json!({ "HTTP": web.url().to_string(), "Interval": "1s" });
    register(&consul, json!({ "Name": "web", "Address": "127.0.0.1", "Port": web.number, "Check": check })).await;

    for (answer, health, is_resolved) in [(204, "passing", true), (503, "critical", false), (429, "warning", true)] {
        status.store(answer, Relaxed);
        let check = consul.await_check("m0", "service:web", health).await;
        assert_mentions(check["Output"].as_str().unwrap(), &[&format!("HTTP GET {}/: {answer}", web.url())]);
        let mut resolve = Process::spawn(&mut terminal.command("resolve web"));
        resolve.exit().await;
        assert_eq!(resolve.stdout().contains(&web.address().to_string()), is_resolved, "{}", resolve.stderr());
    }
}

#[tokio::test]
async fn an_http_probe_sends_what_its_check_says_and_follows_redirects() {
    let cluster = Cluster::start_with_consul(1, &[]).await;
    let web = web_server::serve(|request| {
        let header = |name| request.headers().get(name).map_or("none", |value| value.to_str().unwrap());
        let redirect = |status, to: &str| {
            http::Response::builder().status(status).header("location", to).body(String::new()).unwrap()
        };
        match request.uri().path() {
            "/moved" => redirect(307, "echo"),
            "/other" => redirect(303, "/echo"),
            "/away" => redirect(302, &format!("http://{}/echo", header("host").replace("127.0.0.1", "localhost"))),
            "/loop" => redirect(302, "/loop"),
            "/large" => reply(200, "é".repeat(1 << 20)),
            _ => reply(
                200,
                format!("{} {:?} {} {}", request.method(), request.body(), header("x-key"), header("authorization")),
            ),
        }
    })
    .await;
    let (consul, silent) = (cluster[0].consul(), Port::reserve());
    let _never_accepts = TcpListener::bind(silent.address()).await.unwrap();
    let post = |path| json!({ "HTTP": format!("{}{path}", web.url()), "Method": "POST", "Body": "hi", "Header": { "X-Key": ["k"], "Content-Length": ["0"] } });
    let cases = [
        ("plain", post("/echo"), "passing", r#"POST b"hi" k none"#),
        ("moved", post("/moved"), "passing", r#"POST b"hi" k none"#),
        ("other", post("/other"), "passing", r#"GET b"" k none"#),
        ("away", post("/away"), "passing", r#"GET b"" none none"#),
        ("loop", post("/loop"), "critical", "redirects more than 10 times"),
        ("stays", json!({ "HTTP": format!("{}/moved", web.url()), "DisableRedirects": true }), "critical", "307"),
        (
            "login",
            json!({ "HTTP": format!("http://a:sesame@{}/?sesame", web.address()) }),
            "passing",
            "Basic YTpzZXNhbWU=",
        ),
        ("large", json!({ "HTTP": format!("{}/large", web.url()) }), "passing", "ééé"),
        (
            "silent",
            json!({ "HTTP": silent.url().to_string(), "Timeout": "100ms" }),
            "critical",
            "no answer within 100ms",
        ),
    ];
    for (name, check, ..) in &cases {
        add_check(&consul, name, check.clone()).await;
    }
    for (name, _, status, part) in cases {
        let output = await_result(&consul, name, status, part).await;
        assert!(output.len() <= 4096 && !output.contains("sesame"), "{output}");
    }
}

#[tokio::test]
async fn tcp_and_grpc_probes_tell_a_server_that_serves_from_one_that_does_not() {
    let (cluster, port) = (Cluster::start_with_consul(1, &[]).await, Port::reserve());
    let (consul, grpc) = (cluster[0].consul(), cluster[0].client_port.address());
    add_check(&consul, "tcp", json!({ "TCP": port.address().to_string(), "Status": "passing" })).await;
    add_check(&consul, "grpc", json!({ "GRPC": grpc.to_string() })).await;
    add_check(&consul, "unknown", json!({ "GRPC": format!("{grpc}/pets") })).await;
    await_result(&consul, "grpc", "passing", "success").await;
    await_result(&consul, "unknown", "critical", "unknown service").await;
    await_result(&consul, "tcp", "critical", "refused").await;
    let _listener = TcpListener::bind(port.address()).await.unwrap();
    await_result(&consul, "tcp", "passing", "Success").await;
}

/// A member trusts requests from its own user, and a probe is one.
#[tokio::test]
async fn a_probe_can_read_a_members_health_but_cannot_write_its_keys() {
    let cluster = Cluster::start_with_consul(1, &[]).await;
    let (consul, url) = (cluster[0].consul(), cluster[0].client_port.url());
    let put = json!({ "HTTP": format!("{url}/v3/kv/put"), "Method": "POST", "Body": r#"{"key": "YQ=="}"# });
    let grpc =
        json!({ "HTTP": format!("{url}/etcdserverpb.KV/Put"), "Header": { "Content-Type": ["application/grpc"] } });
    add_check(&consul, "put", put).await;
    add_check(&consul, "grpc", grpc).await;
    add_check(&consul, "health", json!({ "HTTP": format!("{url}/livez") })).await;
    await_result(&consul, "health", "passing", "200 OK").await;
    for id in ["put", "grpc"] {
        await_result(&consul, id, "critical", "403 Forbidden Output: quorate: a health check may only").await;
    }
    assert_eq!(cluster[0].client().await.call(RANGE, key("a")).await.unwrap().count, 0);
}

#[tokio::test]
async fn a_new_definition_replaces_a_running_probe() {
    let (cluster, closed) = (Cluster::start_with_consul(1, &[]).await, Port::reserve());
    let consul = cluster[0].consul();
    add_check(&consul, "tcp", json!({ "TCP": closed.address().to_string() })).await;
    await_result(&consul, "tcp", "critical", "refused").await;
    add_check(&consul, "tcp", json!({ "TCP": cluster[0].client_port.address().to_string() })).await;
    await_result(&consul, "tcp", "passing", "Success").await;
}
