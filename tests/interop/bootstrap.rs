//! Bootstrap with real etcd as the bootstrap service, through its v3 and v2 APIs.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use quorate_log::url::Url;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::support::cluster::{Cluster, Member};
use crate::support::http::Exchange;
use crate::support::ports::Port;
use crate::{ctl, real_etcd};

fn without_initial_cluster(size: usize, flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(size, flags);
    cluster.iter_mut().for_each(|member| member.founders.clear());
    cluster
}

async fn assert_has_members(member: &Member, count: usize) {
    member.client().await;
    assert_eq!(ctl(member, "member list").await.lines().count(), count);
}

async fn v2_service(mut etcd: Member, size: usize) -> Member {
    etcd.start();
    etcd.client().await;
    let (form, body) = (["Content-Type: application/x-www-form-urlencoded"], format!("value={size}"));
    let exchange = Exchange::begin(&etcd.client_port, "PUT /v2/keys/token/_config/size", &form, Some(&body)).await;
    assert_eq!(exchange.reply().await.status, 201);
    etcd
}

/// Writes a self-signed certificate and its key beside the member's data folder, and returns their paths.
fn self_signed(member: &Member, name: &str) -> (String, String) {
    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let write = |extension: &str, text: String| {
        let path = member.data_dir.with_file_name(name).with_extension(extension);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    };
    (write("pem", pair.cert.pem()), write("key", pair.signing_key.serialize_pem()))
}

/// An HTTP proxy that forwards to one fixed address, whatever is requested. It records the head of each request.
struct Proxy {
    address: SocketAddr,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), heads: Arc::default() };
        let heads = proxy.heads.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Self::relay(client, server, heads.clone()));
            }
        });
        proxy
    }

    async fn relay(mut client: TcpStream, server: SocketAddr, heads: Arc<Mutex<Vec<String>>>) -> std::io::Result<()> {
        let (mut server, mut head) = (TcpStream::connect(server).await?, String::new());
        while !head.ends_with("\r\n\r\n") {
            head.push(client.read_u8().await?.into());
        }
        heads.lock().push(head.clone());
        if head.starts_with("CONNECT ") {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        } else {
            server.write_all(head.as_bytes()).await?;
        }
        copy_bidirectional(&mut client, &mut server).await.map(drop)
    }
}

#[tokio::test]
async fn founders_meet_in_etcd_s_v3_api_behind_a_login() {
    let mut etcd = real_etcd(&["--bcrypt-cost=4"]);
    etcd.start();
    etcd.client().await;
    let prefix = "/_etcd/registry/token";
    for words in [&format!("put {prefix}/_config/size 3"), "user add root:hush", "user add idle:hush", "auth enable"] {
        ctl(&etcd, words).await;
    }
    let mut cluster = without_initial_cluster(
        3,
        &["--discovery-token=token", &format!("--discovery-endpoints={}", etcd.client_port.url())],
    );
    assert!(cluster[0].start().failure().await.contains("check --discovery-user"));
    for (user, cause) in [("root:wrong", "authentication failed"), ("idle:hush", "permission denied")] {
        cluster[0].flags.push(format!("--discovery-user={user}"));
        assert!(cluster[0].start().failure().await.contains(cause));
    }
    for member in cluster.iter_mut() {
        member.flags.extend(["--discovery-user=root", "--discovery-password=hush"].map(str::to_owned));
    }
    cluster.start_all().await;
    assert_has_members(&cluster[0], 3).await;
    assert!(!cluster[0].process().stderr().contains("hush"));
    let entries = ctl(&etcd, &format!("--user=root:hush get --prefix {prefix}/members/")).await;
    assert!(cluster.iter().all(|member| entries.contains(&format!("\n{}={}\n", member.name, member.peer_port.url()))));
}

#[tokio::test]
async fn founders_meet_at_a_v2_url_even_if_one_crashes_meanwhile() {
    let etcd = v2_service(real_etcd(&["--enable-v2"]), 3).await;
    let url = format!("--discovery={}/v2/keys/token", etcd.client_port.url());
    let mut cluster = without_initial_cluster(4, &[&url, "--discovery-fallback=proxy"]);
    cluster[0].start().await_log("1 of 3").await;
    cluster[0].kill().await;
    cluster[..3].iter_mut().for_each(|member| _ = member.start());
    assert_has_members(&cluster[0], 3).await;
    assert!(cluster[3].start().failure().await.contains("the cluster is full"));
    for (path, cause) in [("v2/keys/other", "no _config/size"), ("nowhere", "404 Not Found")] {
        cluster[3].flags.push(format!("--discovery={}/{path}", etcd.client_port.url()));
        assert!(cluster[3].start().failure().await.contains(cause));
    }
}

/// etcd and Quorate each read the bootstrap entries that the other writes, though they could not form one cluster.
#[tokio::test]
async fn etcd_and_quorate_see_each_other_s_registrations() {
    let service = v2_service(real_etcd(&["--enable-v2"]), 3).await;
    let mut cluster =
        without_initial_cluster(2, &[&format!("--discovery={}/v2/keys/token", service.client_port.url())]);
    cluster[0].start().await_log("1 of 3").await;
    cluster[1].program = service.program.clone();
    cluster[1].start().await_log("found peer from discovery server").await;
    cluster[0].process().await_log("2 of 3").await;
}

/// The URLs name a closed port, so the bootstrap service can be reached only through the proxy.
#[tokio::test]
async fn a_v2_url_is_reached_through_a_proxy_with_or_without_tls() {
    for tls in [false, true] {
        let (mut etcd, secure, closed) = (real_etcd(&["--enable-v2"]), Port::reserve(), Port::reserve());
        let [(cert, key), (other_cert, _)] = ["own", "other"].map(|name| self_signed(&etcd, name));
        etcd.flags.extend([format!("--cert-file={cert}"), format!("--key-file={key}")]);
        etcd.flags.push(format!(
            "--listen-client-urls={},{}",
            etcd.client_port.url(),
            Url { tls: true, ..secure.url() }
        ));
        let etcd = v2_service(etcd, 1).await;
        let proxy = Proxy::to(if tls { secure.address() } else { etcd.client_port.address() }).await;
        let url = format!("{}/v2/keys/token", Url { tls, ..closed.url() });
        let through = format!("--discovery-proxy=http://name:p%40ss@{}", proxy.address);
        let mut cluster = without_initial_cluster(1, &[&format!("--discovery={url}"), &through]);
        if tls {
            cluster[0].flags.push(format!("--discovery-cacert={other_cert}"));
            cluster[0].start().await_log("certificate").await;
            cluster[0].stop().await;
            cluster[0].flags.push(format!("--discovery-cacert={cert}"));
        }
        cluster[0].start();
        assert_has_members(&cluster[0], 1).await;
        let head = proxy.heads.lock()[0].clone();
        let line = if tls { format!("CONNECT {} ", closed.address()) } else { format!("GET {url}/_config/size ") };
        assert!(head.starts_with(&line) && head.contains("proxy-authorization: Basic bmFtZTpwQHNz"), "{head}");
    }
}
