//! Configuration files that real etcd starts with. Regression: Quorate refused them, or missed their settings.

use std::fs;

use futures_util::future::join_all;
use quorate_state::methods::PUT;

use crate::real_etcd;
use crate::support::cluster::Member;
use crate::support::process::command;
use crate::support::requests::pair;
use crate::support::wait::eventually;

/// Files that each limit a request to 4096 bytes. `PLACES` stands for the lines with the member's folder and URLs.
const FILES: [&str; 12] = [
    // Numbers, booleans and nulls of YAML 1.1, and a large number as Helm writes it.
    "PLACES\nmax-request-bytes: 4_096\nenable-pprof: y\nforce-new-cluster: N\nwal-dir: NULL\nsnapshot-count: Null",
    "PLACES\nmax-request-bytes: 010000\nquota-backend-bytes: 8.589934592e+09\nmax-txn-ops: 0x80\nbcrypt-cost: !!int '5'",
    "PLACES\nMax-Request-Bytes: 4096\nPEER-TRANSPORT-SECURITY: {Auto-TLS: false}",
    "max-request-bytes: 9000\nPLACES\nmax-request-bytes: 4096\n---\nmax-request-bytes: [",
    "a: &a {max-request-bytes: 4096}\nb: &b {max-request-bytes: 9000}\n<<: [*a, *b]\nPLACES\n\
     off: &b {auto-tls: no}\npeer-transport-security:\n  <<: *b",
    "PLACES\nmax-request-bytes:\t4096\nlog-outputs: [\nstderr\n]\ninitial-cluster-token: 'two\nlines'",
    // Keys of older sample files, and of other programs.
    "PLACES\nmax-request-bytes: 4096\ndebug: false\nlog-package-levels:\nsnapshot: {every: [1h, {keep: 2}]}\n\
     peer-transport-security: {peer-client-cert-auth: false, ca-file: null}\nsocket-options: {linger: 1}",
    // Values that etcd corrects by itself.
    "PLACES\nmax-request-bytes: 4096\nname: one\ninitial-cluster: default=http://localhost:2380\nbcrypt-cost: 0\n\
     self-signed-cert-validity: 0\ngrpc-keepalive-interval: -1\ngrpc-keepalive-timeout: 9223372036854775807",
    "PLACES\nmax-request-bytes: 4096\nself-signed-cert-validity: 1000\nauth-token: simple,a=b\n\
     auth-token-ttl: 99999999999\nauto-compaction-mode: revision\nauto-compaction-retention: 1h",
    // TLS settings, with no port that has TLS.
    "PLACES\nmax-request-bytes: 4096\ncipher-suites: [TLS_RSA_WITH_AES_128_CBC_SHA]\n\
     client-transport-security: {cert-file: none}\npeer-transport-security: {auto-tls: true, client-cert-auth: true}",
    // A key that etcd ignores does not override the key that etcd reads.
    "PLACES\nmax-request-bytes: 4096\nauto-tls: true\nclient-transport-security: {auto-tls: false}\n\
     experimental-snapshot-catch-up-entries: 100\nexperimental-corrupt-check-time: 0",
    "\u{feff}{\r\n\t\"max-request-bytes\":4096.0,\r\n\t\"wal-dir\":null,\r\nPLACES\r\n}",
];

async fn assert_starts_with(mut member: Member, file: &str) {
    let (clients, peers) = (member.client_port.url().to_string(), member.peer_port.url().to_string());
    let places = [
        ("data-dir", &member.data_dir.display().to_string()),
        ("listen-client-urls", &clients),
        ("advertise-client-urls", &clients),
        ("listen-peer-urls", &peers),
        ("initial-advertise-peer-urls", &peers),
        ("name", &"one".to_owned()),
    ];
    let between = if file.ends_with("\r\n}") { ",\r\n" } else { "\n" };
    let places = places.map(|(key, value)| format!("{key:?}: {value:?}")).join(between);
    let (path, mut command) = (member.data_dir.with_extension("yml"), command(&member.program));
    fs::write(&path, file.replace("PLACES", &places)).unwrap();
    command.arg("--config-file").arg(path);
    member.start_with(command);
    eventually("an open port", async || {
        assert!(member.is_running(), "{} refuses {file:?}", member.program.display());
        std::net::TcpStream::connect(member.client_port.address()).ok()
    })
    .await;
    let client = member.client().await;
    client.call(PUT, pair("key", [0; 3000])).await.unwrap();
    let refusal = client.call(PUT, pair("key", [0; 5000])).await.expect_err(file);
    assert!(refusal.message().contains("too large"), "{file:?}: {refusal}");
}

#[tokio::test]
async fn what_etcd_starts_with_means_the_same_here() {
    for files in FILES.chunks(4) {
        join_all(files.iter().map(|file| assert_starts_with(real_etcd(&[]), file))).await;
        join_all(files.iter().map(|file| assert_starts_with(Member::sole(&[]), file))).await;
    }
}
