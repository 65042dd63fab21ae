//! Consul's ports under TLS, and probes of servers that have it.

use quorate::consul::source::Source;
use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair};
use quorate_remote::consul::import::Server;
use quorate_state::proto::consul::HttpRequest;
use serde_json::json;

use super::{add_check, await_result};
use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::ports::Port;
use crate::support::services::Terminal;
use crate::tls::https;
use crate::tls::pki::{Pki, params};

async fn admits(port: &Port, tls: ClientTlsSettings) -> bool {
    let source = Source { url: https(port), token: None, tls: Connector::new(tls).unwrap() };
    let request = HttpRequest { method: "GET".into(), path: "/v1/agent/self".into(), ..HttpRequest::default() };
    source.call(request).await.is_ok_and(|response| response.status == 200)
}

#[tokio::test]
async fn the_ports_of_a_member_and_an_agent_demand_a_certificate_if_told_to() {
    let (pki, mut member, agent_port) = (Pki::new(), Member::sole(&[]), Port::reserve());
    member.flags.push(format!("--listen-consul-urls={}", https(&member.consul_port)));
    assert_mentions(&member.start().failure().await, &["needs a certificate"]);
    let pair = pki.issue("server");
    member.flags.extend(pki.flags("", &pair));
    member.start().await_log("ready to serve").await;
    let flags = format!("--listen-consul-urls={} {}", https(&agent_port), pki.flags("consul-", &pair)[..3].join(" "));
    let agent = Terminal::at(&[&member]).agent("h1", &flags);
    agent.process.await_log("serving Consul's API").await;

    let strangers = Pki::new();
    for port in [&member.consul_port, &agent_port] {
        assert!(admits(port, pki.client(Some(pki.issue("client")))).await);
        assert!(!admits(port, pki.client(None)).await);
        assert!(!admits(port, pki.client(Some(strangers.issue("stranger")))).await);
    }
}

#[tokio::test]
async fn a_probe_verifies_a_certificate_for_its_server_name_unless_its_check_says_not_to() {
    let (mut cluster, pki, mut server) = (Cluster::with_consul(1, &[]), Pki::new(), Member::sole(&[]));
    let mut command = cluster[0].command();
    command.env("SSL_CERT_FILE", &pki.ca_file);
    cluster[0].start_with(command).await_log("ready to serve").await;
    let (address, KeyPair { cert_file, key_file }) =
        (server.client_port.address(), pki.sign("web", params("web", "web.test")));
    server.flags.extend([format!("--cert-file={}", cert_file.display()), format!("--key-file={}", key_file.display())]);
    server.flags.push(format!("--listen-client-urls=https://{address}"));
    server.start().await_log("ready to serve").await;

    let (consul, mut expected) = (cluster[0].consul(), Vec::new());
    for kind in [
        json!({ "HTTP": format!("https://{address}/livez") }),
        json!({ "GRPC": address, "GRPCUseTLS": true }),
        json!({ "TCP": address, "TCPUseTLS": true }),
    ] {
        for (field, value, status, part) in [
            ("TLSSkipVerify", json!(false), "critical", "certificate"),
            ("TLSSkipVerify", json!(true), "passing", ""),
            ("TLSServerName", json!("web.test"), "passing", ""),
        ] {
            let (name, mut check) = (expected.len().to_string(), kind.clone());
            check[field] = value;
            add_check(&consul, &name, check).await;
            expected.push((name, status, part));
        }
    }
    for (name, status, part) in expected {
        await_result(&consul, &name, status, part).await;
    }
}
