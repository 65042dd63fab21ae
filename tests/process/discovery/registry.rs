use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use quorate::client::{Instance, Keys, Resolver, Subscription};
use quorate_state::methods::LEASE_REVOKE;
use quorate_state::proto::etcd::LeaseRevokeRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::{LONG, client_of, command, register};
use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::ports::Port;
use crate::support::process::{Process, output_of, quorate};
use crate::support::wait::{eventually, in_time, until};

async fn await_addresses(subscription: &mut Subscription, expected: &[&str]) {
    loop {
        let mut known: Vec<_> = subscription.servers().iter().map(|server| server.address.clone()).collect();
        known.sort();
        if known == expected {
            return;
        }
        in_time(&format!("{expected:?}, with {known:?}"), subscription.changed()).await;
    }
}

#[tokio::test]
async fn an_instance_is_resolved_from_its_start_to_its_stop_whatever_happens_to_its_lease_or_key() {
    let member = Member::start_sole(&[]).await;
    let (client, key) = (client_of(&member).await, "/quorate/registry/web/dc1/10.0.0.1:80");
    let unknown = Process::spawn(&mut command(&member, "resolve web")).failure().await;
    assert_mentions(&unknown, &["unknown service web"]);
    client.put("/quorate/registry/web/dc1/junk", "{").await.unwrap();
    let watch = Process::spawn(&mut command(&member, "resolve web --watch"));
    watch.await_log("waiting").await;

    let mut instance = register(&member, "web 10.0.0.1:80 --ttl 4 --tag blue").await;
    watch.await_output("10.0.0.1:80\n\n").await;
    let lease = client.get(key).await.unwrap().unwrap().lease;
    member.client().await.call(LEASE_REVOKE, LeaseRevokeRequest { id: lease }).await.ok();
    eventually("a new lease", async || client.get(key).await.unwrap().filter(|kv| kv.lease != lease)).await;
    client.delete(key).await.unwrap();
    eventually("a new key", async || client.get(key).await.unwrap()).await;

    instance.signal(libc::SIGTERM);
    assert_eq!(instance.exit().await.code(), Some(0));
    assert_eq!(client.get(key).await, Ok(None));
    until("an empty answer", || watch.stdout().ends_with("80\n\n\n")).await;
    assert_eq!(watch.stderr().matches("skipping the record \"/quorate/registry/web/dc1/junk\"").count(), 1);
}

#[tokio::test]
async fn datacenters_are_kept_apart_and_fallen_back_on_in_order() {
    let member = Member::start_sole(&["--datacenter=east"]).await;
    let _west = register(&member, "web 10.0.0.2:80 --datacenter west --ttl 600").await;
    let _north = register(&member, "web 10.0.0.3:80 --datacenter north --ttl 600 --tls-name web.test").await;
    let resolve = async |words: &str| output_of(&mut command(&member, &format!("resolve web {words}"))).await;
    let vacant = Process::spawn(&mut command(&member, "resolve web")).failure().await;
    assert_mentions(&vacant, &["no healthy instance in east", "north, west"]);
    assert_eq!(resolve("--fallback south,west,north").await, "10.0.0.2:80\n");
    let _east = register(&member, "web 10.0.0.1:80 --ttl 600").await;
    assert_eq!(resolve("--fallback west").await, "10.0.0.1:80\n");
    let json: serde_json::Value = resolve("--datacenter north --json").await.parse().unwrap();
    assert_eq!((&json[0]["address"], &json[0]["tls_name"]), (&"10.0.0.3:80".into(), &"web.test".into()));
}

#[tokio::test]
async fn members_resolve_by_datacenter_with_no_key_and_follow_their_flags() {
    let mut cluster = Cluster::new(3, &[]);
    cluster[2].flags.push("--datacenter=west".into());
    cluster.start_all().await;
    let (client, addresses) =
        (client_of(&cluster[0]).await, [0, 1, 2].map(|at| cluster[at].client_port.address().to_string()));
    let mut west = client.resolver().subscribe("quorate", "west").await.unwrap();
    await_addresses(&mut west, &[&addresses[2]]).await;
    assert_eq!(output_of(&mut command(&cluster[0], "resolve quorate")).await.lines().count(), 2);

    cluster[2].stop().await;
    cluster[2].flags.clear();
    cluster.start_all().await;
    await_addresses(&mut west, &[]).await;
    assert_eq!(client.list(Keys::prefix("")).await.unwrap().revision, 1);
}

#[tokio::test]
async fn checks_decide_health() {
    let member = Member::start_sole(&[]).await;
    let (port, status) = (Port::reserve(), Arc::new(AtomicU16::new(503)));
    let (address, resolver) = (port.address().to_string(), client_of(&member).await.resolver());
    let flags = "--ttl 600 --check-interval 50ms --check-timeout 60s";
    let _by_tcp = register(&member, &format!("tcp {address} --check-tcp {flags}")).await;
    let by_http = register(&member, &format!("http {address} --check-http http://{address}/up?deep=1 {flags}")).await;
    let (mut tcp, mut http) =
        (resolver.subscribe("tcp", "dc1").await.unwrap(), resolver.subscribe("http", "dc1").await.unwrap());
    assert_eq!((tcp.preferred(), resolver.lookup("tcp", "dc1", &address).unwrap().healthy), (None, false));

    let (listener, answer) = (TcpListener::bind(port.address()).await.unwrap(), status.clone());
    let serving = tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let mut request = [0; 1024];
            if socket.read(&mut request).await.is_ok() && request.starts_with(b"GET /up?deep=1 ") {
                let response = format!("HTTP/1.1 {} X\r\ncontent-length: 0\r\n\r\n", answer.load(Ordering::Relaxed));
                socket.write_all(response.as_bytes()).await.ok();
            }
        }
    });
    await_addresses(&mut tcp, &[&address]).await;
    assert_eq!(http.preferred(), None);
    status.store(200, Ordering::Relaxed);
    await_addresses(&mut http, &[&address]).await;
    status.store(500, Ordering::Relaxed);
    await_addresses(&mut http, &[]).await;
    by_http.await_log("500").await;
    serving.abort();
    await_addresses(&mut tcp, &[]).await;
}

#[tokio::test]
async fn the_last_answer_stands_while_the_cluster_is_away_and_a_successor_keeps_its_place() {
    let mut member = Member::start_sole(&[]).await;
    let client = client_of(&member).await;
    let at = |address: &str| Instance::new("web", address).with_id("one");
    let old = client.register(at("10.0.0.1:80"), LONG).await.unwrap();
    let resolver = Resolver::builder().registry(&client).build().unwrap();
    resolver.add(Instance::new("web", "10.0.0.9:80")).unwrap();
    let mut subscription = resolver.subscribe("web", "dc1").await.unwrap();

    member.kill().await;
    assert_eq!(resolver.subscribe("web", "dc1").await.unwrap().servers().len(), 2);
    member.start();
    let _new = client.register(at("10.0.0.2:80"), LONG).await.unwrap();
    old.set_healthy(false);
    await_addresses(&mut subscription, &["10.0.0.2:80", "10.0.0.9:80"]).await;
    old.deregister().await.unwrap();
    let stored = client.get("/quorate/registry/web/dc1/one").await.unwrap().unwrap();
    assert!(stored.value.starts_with(br#"{"Addr":"10.0.0.2:80""#));
}

#[tokio::test]
async fn bad_input_is_named_before_any_connection() {
    for (words, expected) in [
        ("register Web a:1", "bad service name \"Web\""),
        ("register web a", "no port"),
        ("register web a:99999", "the port \"99999\""),
        ("register web a:1 --datacenter a.b", "bad datacenter \"a.b\""),
        ("register web a:1 --ttl 0", "--ttl"),
        ("register web a:1 --check-http ftp://a/", "its scheme \"ftp\""),
        ("register web a:1 --check-http http://a:x/", "the port \"x\""),
        ("resolve a/b", "bad service name \"a/b\""),
        ("resolve web --fallback east,We$t", "bad datacenter \"We$t\""),
        ("resolve web --endpoints ftp://a:1", "its scheme"),
        ("--listen-dns 127.0.0.1", "no port"),
        ("--dns-domain a..b", "bad domain \"a..b\""),
    ] {
        let closed = Port::reserve();
        let mut process =
            Process::spawn(quorate().env("QUORATE_ENDPOINTS", closed.url().to_string()).args(words.split(' ')));
        assert!(!process.exit().await.success());
        assert_mentions(&process.stderr(), &[expected]);
    }
}
