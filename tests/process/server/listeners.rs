//! Socket files, several URLs, and the bounds on connections.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use quorate_host::tls::{ClientTlsSettings, Connector, Trust};
use quorate_state::methods::RANGE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::ports::Port;
use crate::support::requests::{get, key, put};
use crate::support::wait::in_time;

fn with_descriptor_limit(mut command: Command, limit: libc::rlim_t) -> Command {
    let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
    // SAFETY: the closure makes one system call on a value it owns, and neither allocates nor locks.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_NOFILE, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    command
}

#[tokio::test]
async fn socket_files_serve_survive_a_kill_and_go_with_a_stop() {
    let mut member = Member::sole(&["--auto-tls"]);
    let files = ["plain", "secure"].map(|name| member.data_dir.with_extension(name));
    let urls = [format!("unix://{}", files[0].display()), format!("unixs://{}", files[1].display())];
    member.flags.push(format!("--listen-client-urls={},{}", urls.join(","), member.client_port.url()));
    member.start();
    put(&member.client().await, "key", "value").await;
    member.kill().await;
    member.start().await_log("ready to serve").await;

    let mut rival = Member::sole(&[&format!("--listen-client-urls={}", urls[0])]);
    assert_mentions(&rival.start().failure().await, &["another program or file has that path"]);
    let trust = Trust::CaFile(member.data_dir.join("fixtures/client/cert.pem"));
    let connector = Connector::new(ClientTlsSettings { trust, ..ClientTlsSettings::default() }).unwrap();
    for url in urls {
        let client = Connection::open_with(&url.parse().unwrap(), &connector).await.unwrap();
        assert_eq!(get(&client, "key").await.unwrap(), "value");
    }
    member.stop().await;
    assert!(files.iter().all(|file| !file.exists()));
}

#[tokio::test]
async fn one_listener_that_fails_closes_the_others_and_harms_no_file() {
    let mut member = Member::sole(&[]);
    let [free, taken] = ["free", "taken"].map(|name| member.data_dir.with_extension(name));
    fs::write(&taken, "precious").unwrap();
    member.flags.push(format!("--listen-client-urls=unix://{},unix://{}", free.display(), taken.display()));
    assert_mentions(&member.start().failure().await, &[taken.to_str().unwrap()]);
    assert_eq!((free.exists(), fs::read_to_string(taken).unwrap()), (false, "precious".to_owned()));
}

#[tokio::test]
async fn ports_for_http_and_metrics_serve_no_grpc() {
    let ports = [Port::reserve(), Port::reserve()];
    let flags =
        [format!("--listen-client-http-urls={}", ports[0].url()), format!("--listen-metrics-urls={}", ports[1].url())];
    let _member = Member::start_sole(&[&flags[0], &flags[1]]).await;
    for port in &ports {
        let refusal = Connection::open(&port.url()).await.unwrap().call(RANGE, key("any")).await.unwrap_err();
        assert_eq!(refusal.code(), tonic::Code::Unimplemented);
    }
}

#[tokio::test]
async fn too_low_a_descriptor_limit_is_refused() {
    let mut member = Member::sole(&[]);
    let command = with_descriptor_limit(member.command(), 100);
    assert_mentions(&member.start_with(command).failure().await, &["only 100 files", "ulimit -n"]);
}

#[tokio::test]
async fn a_crowd_of_connections_waits_and_leaves_the_member_its_files() {
    let mut member = Member::sole(&[]);
    member.start_with(with_descriptor_limit(member.command(), 256));
    let early = member.client().await;
    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(TcpStream::connect(member.client_port.address()).await.unwrap());
    }
    member.process().await_log("48 connections are open, so new ones wait").await;
    // Write enough that the WAL needs new files.
    for _ in 0..3 {
        put(&early, "key", vec![1; 1 << 20]).await;
    }
    drop(crowd);
    assert_eq!(put(&member.client().await, "key", "value").await, 5);
}

#[tokio::test]
async fn a_peer_that_stalls_in_its_first_bytes_is_dropped() {
    let member = Member::start_sole(&[]).await;
    let mut stalled = TcpStream::connect(member.peer_port.address()).await.unwrap();
    stalled.write_all(b"PRI * HT").await.unwrap();
    assert_eq!(in_time("the member to hang up", stalled.read(&mut [0])).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn a_client_that_answers_no_ping_is_dropped() {
    let member = Member::start_sole(&["--grpc-keepalive-interval=1s", "--grpc-keepalive-timeout=2s"]).await;
    let mut deaf = TcpStream::connect(member.client_port.address()).await.unwrap();
    deaf.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await.unwrap();
    let mut frames = Vec::new();
    in_time("the member to hang up", deaf.read_to_end(&mut frames)).await.ok();
    let ping_header = [0, 0, 8, 6, 0, 0, 0, 0, 0];
    assert!(frames.windows(ping_header.len()).any(|bytes| bytes == ping_header));
}

#[tokio::test]
async fn a_web_page_cannot_post_to_the_peer_port() {
    let member = Member::start_sole(&["--cors=*"]).await;
    let mut page = TcpStream::connect(member.peer_port.address()).await.unwrap();
    let request = "POST /quorate.peer.Peer/Deliver HTTP/1.0\r\nOrigin: http://page.test\r\nContent-Length: 0\r\n\r\n";
    page.write_all(request.as_bytes()).await.unwrap();
    let mut reply = String::new();
    in_time("a reply", page.read_to_string(&mut reply)).await.unwrap();
    assert_mentions(&reply, &["403 Forbidden"]);
}
