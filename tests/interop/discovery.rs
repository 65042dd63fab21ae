//! The registry as `dig` and etcd's own resolver see it, and elections that are shared with `etcdctl`.

use std::time::Duration;

use quorate::client::{Client, Instance};

use crate::support::cluster::Member;
use crate::support::ports::Port;
use crate::support::process::{Process, command, output_of, quorate};
use crate::support::wait::{eventually, in_time};
use crate::{peer, real_etcd};

const LONG: Duration = Duration::from_secs(600);

#[tokio::test]
async fn dig_resolves_an_instance_until_its_process_is_killed_and_its_ttl_has_passed() {
    let port = Port::reserve();
    let member = Member::start_sole(&[&format!("--listen-dns={}", port.for_dns())]).await;
    let await_answer = async |words: &str, expected: &str| {
        let mut dig = command(peer("dig"));
        dig.args([format!("@{}", port.for_dns().ip()), format!("-p{}", port.number), "+time=60".into()])
            .args(words.split(' '));
        eventually(expected, async || output_of(&mut dig).await.contains(expected).then_some(())).await;
    };
    let endpoint = member.client_port.url().to_string();
    let mut instance =
        Process::spawn(quorate().args("register web 10.0.0.1:80 --ttl 3 --endpoints".split(' ')).arg(endpoint));
    await_answer("web.service.quorate +short", "10.0.0.1\n").await;
    await_answer("_web._tcp.service.dc1.quorate SRV +tcp +short", "1 1 80 0a000001.addr.dc1.quorate.\n").await;
    instance.signal(libc::SIGKILL);
    await_answer("web.service.quorate", "status: NXDOMAIN").await;
}

/// etcd's gRPC proxy serves as the other side: it registers and lists proxies with `naming/endpoints`.
#[tokio::test]
async fn etcds_resolver_and_ours_read_each_others_records() {
    let (member, port) = (Member::start_sole(&[]).await, Port::reserve());
    let (client, address) = (Client::connect([member.client_port.url().to_string()]).await.unwrap(), port.address());
    let _held = client.register(Instance::new("web", "10.0.0.1:80"), LONG).await.unwrap();
    let (mut proxy, folder) = (command(peer("etcd")), tempfile::tempdir().unwrap());
    proxy
        .args(["grpc-proxy", "start", "--resolver-prefix=/quorate/registry/web", "--resolver-ttl=600"])
        .current_dir(&folder);
    proxy.arg(format!("--endpoints={}", member.client_port.address()));
    let _proxy =
        Process::spawn(proxy.args([format!("--listen-addr={address}"), format!("--advertise-client-url={address}")]));

    let mut subscription = client.resolver().subscribe("web", "dc1").await.unwrap();
    while !subscription.servers().iter().any(|server| server.address == address.to_string()) {
        in_time("the proxy's record", subscription.changed()).await;
    }
    let mut list = command(peer("etcdctl"));
    list.args(["member", "list", "--dial-timeout=60s", "--command-timeout=60s", &format!("--endpoints={address}")]);
    eventually("our record", async || output_of(&mut list).await.contains("10.0.0.1:80").then_some(())).await;
}

#[tokio::test]
async fn elections_are_shared_with_etcdctl_on_quorate_and_on_etcd() {
    for mut member in [Member::sole(&[]), real_etcd(&[])] {
        member.start();
        member.client().await;
        let endpoint = member.client_port.url().to_string();
        let etcdctl = |words: &str| {
            Process::spawn(
                command(peer("etcdctl")).args(["--dial-timeout=60s", "--endpoints", &endpoint]).args(words.split(' ')),
            )
        };
        let client = Client::connect([&endpoint]).await.unwrap();
        assert_eq!(client.datacenter().await.unwrap(), "dc1");
        let mut theirs = etcdctl("elect db theirs");
        theirs.await_output("theirs").await;
        let (observer, mut listener) =
            (etcdctl("elect --listen db"), client.detector("db").unwrap().listen_to_contenders());

        let (ours, their_token) = tokio::join!(in_time("our turn", client.campaign("db", "ours", LONG)), async {
            let mut standing = listener.next().await.unwrap();
            while standing.contenders().len() < 2 {
                standing = in_time("our place", listener.next()).await.unwrap();
            }
            assert_eq!(standing.leader().unwrap().value, "theirs");
            theirs.signal(libc::SIGINT);
            standing.leader().unwrap().token
        });
        assert!(ours.as_ref().unwrap().token() > their_token);
        observer.await_output("ours").await;
    }
}
