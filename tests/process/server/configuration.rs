//! Configuration by flags, environment variables and file; logging; and systemd.

use std::fs;
use std::process::Command;

use quorate_state::methods::PUT;
use tempfile::TempDir;

use crate::assert_mentions;
use crate::support::cluster::{Cluster, Member};
use crate::support::process::{command, output_of, quorate};
use crate::support::requests::pair;
use crate::support::wait::{in_time, until};

/// Asserts that the member's `max-request-bytes` is 4096.
async fn assert_is_limited(member: &Member) {
    let client = member.client().await;
    client.call(PUT, pair("key", [0; 3000])).await.unwrap();
    assert_mentions(client.call(PUT, pair("key", [0; 5000])).await.unwrap_err().message(), &["too large"]);
}

fn with_file(member: &Member, lines: &[&str]) -> Command {
    let own = format!(
        "data-dir: {}\nlisten-client-urls: ' {} , '\nlisten-peer-urls: [{}]\n",
        member.data_dir.display(),
        member.client_port.url(),
        member.peer_port.url()
    );
    let path = member.data_dir.with_extension("yml");
    fs::write(&path, format!("\u{feff}{own}{}\n", lines.join("\n")).replace('\n', "\r\n")).unwrap();
    let mut command = quorate();
    command.arg("--config-file").arg(path);
    command
}

#[tokio::test]
async fn variables_fill_in_for_flags() {
    let mut member = Member::sole(&[]);
    let mut command = member.command();
    command.envs([
        ("ETCD_MAX_REQUEST_BYTES", "4096"),
        ("ETCD_NAME", "loser"),
        ("ETCD_SERVICE_PORT", "1"),
        ("ETCD_CORS", ""),
    ]);
    member.start_with(command);
    assert_is_limited(&member).await;
    assert_mentions(&member.process().stderr(), &["ETCD_NAME has no effect", "ETCD_SERVICE_PORT is no setting"]);
}

#[tokio::test]
async fn a_bad_variable_is_named() {
    for (variable, value, cause) in [
        ("ETCD_SNAPSHOT_COUNT", "many", "invalid value 'many'"),
        ("ETCD_ENABLE_V2", "true", "no v2 API"),
        ("ETCD_CLIENT_CERT_AUTH", "true", "disagree"),
        ("ETCD_TRUSTED_CAFILE", "ca.pem", "would start without trusted-ca-file"),
        ("ETCD_FEATURE_GATES", "CompactHashChek=true", "is no gate"),
    ] {
        let mut member = Member::sole(&["--client-cert-auth=false"]);
        let mut command = member.command();
        command.env(variable, value);
        assert_mentions(&member.start_with(command).failure().await, &[variable, cause]);
    }
}

#[tokio::test]
async fn a_file_loads_as_people_save_it_and_replaces_flags() {
    let mut member = Member::sole(&[]);
    let lines = [
        "# a comment",
        "wal-dir:",
        "discovery: ''",
        "max-request-bytes: 4096",
        "grpc-keepalive-timeout: 20000000000",
        "proxy: off",
        "colour: blue",
        "peer-transport-security:",
        "client-transport-security:",
        "  cert-file:",
        "  auto-tls: true",
    ];
    let mut command = with_file(&member, &lines);
    command.arg("--max-request-bytes=9000");
    member.start_with(command);
    assert_is_limited(&member).await;
    let said = ["--max-request-bytes has no effect", "\"colour\" is no setting", "client certificate is not used"];
    assert_mentions(&member.process().stderr(), &said);
}

#[tokio::test]
async fn a_file_never_drops_a_guard_in_silence() {
    for (line, flag, cause) in [
        ("client-transport-security: {client-cert-auht: true}", None, "client-cert-auht is no setting"),
        ("client-transport-securty: {client-cert-auth: true}", None, "securty.client-cert-auth is no setting"),
        ("peer-transport-security: {Trusted_CA_File: ca.pem}", None, "without peer-transport-security.trusted-ca-file"),
        ("peer-transport-security: {wal-dir: log}", None, "would start without wal-dir"),
        ("client-transport-security: {ca-file: ca.pem}", None, "without client-transport-security.trusted-ca-file"),
        ("peer-transport-security: {allowed-cn: a}\npeer-transport-security: {auto-tls: true}", None, "drops its"),
        ("walDir: log", None, "would start without wal-dir"),
        ("host-whitelist: {a: b}", None, "has to be a value"),
        ("", Some("--client-cert-auth"), "move it into the file"),
        ("", Some("--zk-super-digest=super:AAAAAAAAAAAAAAAAAAAAAAAAAAA="), "move it into the file"),
        ("auto-tls: perhaps", None, "neither true nor false"),
        ("name: a: b", None, "line 4 is not valid YAML"),
        ("cors: [!a, b]", None, "line 4 is not valid YAML: quote a value"),
    ] {
        let mut member = Member::sole(&[]);
        let mut command = with_file(&member, &[line]);
        command.args(flag);
        assert_mentions(&member.start_with(command).failure().await, &[cause]);
    }
}

#[tokio::test]
async fn flags_without_meaning_get_a_line_and_go_s_spellings_work() {
    let flags = "-max-request-bytes 4096 --max-wals 5 --experimental-initial-corrupt-check --enable-v2=False \
        --wal-dir= --discovery-password=hush --experimental-watch-progress-notify-interval=1m0.5s";
    let mut member = Member::start_sole(&flags.split_whitespace().collect::<Vec<_>>()).await;
    assert_is_limited(&member).await;
    let log = member.process().stderr();
    assert_eq!(log.matches("has no meaning here").count(), 4);
    assert!(!log.contains("hush"));
}

/// Regression: each of these harmless mistakes stopped the member from starting.
#[tokio::test]
async fn harmless_slips_get_a_warning() {
    let mut member = Member::sole(&[]);
    let lines = [
        "max-request-bytes: 4096",
        "datadir: elsewhere",
        "grpc-keepalive-interval: 60",
        "client-transport-security: {client-cert-auht: false, colour: blue}",
    ];
    let mut command = with_file(&member, &lines);
    command.envs([("ETCD_CLIENT_CERT_AUTH", "False"), ("ETCD_CLIENT_CERT_PATH", "client.pem")]);
    member.start_with(command).await_log("has no effect; data-dir is one").await;
    assert_is_limited(&member).await;
    let said =
        ["60 nanoseconds", "client-cert-auht is no setting", "colour is no", "ETCD_CLIENT_CERT_AUTH has no effect"];
    assert_mentions(&member.process().stderr(), &said);
}

#[tokio::test]
async fn flags_take_what_go_takes() {
    let flags = "--max-request-bytes=0x1000 -v --snapshot=9 --grpc-keepalive-interval=-1s --bcrypt-cost=99 --";
    assert_is_limited(&Member::start_sole(&flags.split(' ').collect::<Vec<_>>()).await).await;
}

/// Regression: `--feature-gates` was ignored entirely.
#[tokio::test]
async fn a_gate_has_the_members_compared() {
    let gates = ["--feature-gates=CompactHashCheck=true", "--feature-gates= LeaseCheckpoint = true,"];
    let flags = [&gates[..], &["--compact-hash-check-time=100ms", "--corrupt-check-time=1h"]].concat();
    let mut cluster = Cluster::start(2, &flags).await;
    assert_mentions(&cluster[0].process().stderr(), &["the gate LeaseCheckpoint has no meaning"]);
    let count = |member: &mut Member| member.process().stderr().matches("data agrees").count();
    until("more comparisons than the default makes", || cluster.iter_mut().map(count).sum::<usize>() >= 5).await;
}

#[tokio::test]
async fn flags_that_are_refused_say_why() {
    for (flags, cause) in [
        ("--enable-v2", "no v2 API"),
        ("--proxy=on", "no v2 API"),
        ("--discovery-srv=cluster.test", "--initial-cluster"),
        ("--auto-tls false", "--auto-tls=false"),
        ("--cert-file --client-cert-auth", "--cert-file needs a value"),
        ("--auto-compaction-retention=1d", "not a duration"),
        ("--auto-compaction-mode=revision --auto-compaction-retention=many", "whole number"),
        ("--auth-token=jwt,priv-key=a", "needs a sign-method"),
    ] {
        let mut member = Member::sole(&flags.split(' ').collect::<Vec<_>>());
        assert_mentions(&member.start().failure().await, &[cause]);
    }
}

#[test]
fn the_docs_name_every_flag() {
    let docs = include_str!("../../../docs/configuration.md");
    let mut missing = quorate::flags::names();
    missing.retain(|name| !docs.contains(&format!("`--{name}`")));
    assert_eq!(missing, [""; 0]);
}

#[tokio::test]
async fn under_etcd_s_name_it_gives_etcd_s_version_line() {
    let folder = TempDir::new().unwrap();
    let link = folder.path().join("etcd");
    std::os::unix::fs::symlink(quorate().get_program(), &link).unwrap();
    assert_eq!(output_of(command(link).arg("--version")).await.lines().next(), Some("etcd Version: 3.7.0"));
}

#[tokio::test]
async fn the_log_goes_as_json_to_each_place_named() {
    let mut member = Member::sole(&["--log-format=json"]);
    let file = member.data_dir.with_extension("log");
    member.flags.push(format!("--log-outputs=stdout,{}", file.display()));
    member.start().await_output("\"message\":\"ready to serve").await;
    member.stop().await;
    let log = fs::read_to_string(file).unwrap();
    assert!(log.lines().all(|line| line.starts_with("{\"timestamp\":") && line.ends_with('}')), "{log}");
    assert_eq!(
        (log.lines().count(), member.process().stderr()),
        (member.process().stdout().lines().count(), String::new())
    );
}

#[tokio::test]
async fn systemd_hears_of_readiness_and_of_the_stop() {
    let mut member = Member::sole(&[]);
    let path = member.data_dir.with_extension("notify");
    let (systemd, mut command) = (tokio::net::UnixDatagram::bind(&path).unwrap(), member.command());
    command.env("NOTIFY_SOCKET", path);
    let next = async || {
        let mut message = Vec::with_capacity(64);
        in_time("a notification", systemd.recv_buf(&mut message)).await.unwrap();
        message
    };
    member.start_with(command);
    assert_eq!(next().await, b"READY=1");
    assert_mentions(&member.process().stderr(), &["ready to serve"]);
    member.stop().await;
    assert_eq!(next().await, b"STOPPING=1");
}
