//! Quorate against the real programs that it replaces or serves. `just interop` installs them and runs this.

mod auth;
mod backup;
mod discovery;
mod http;
mod services;
#[path = "../support/mod.rs"]
mod support;

mod bootstrap;
mod config_files;
mod console;
mod consul;
mod coredns;
mod differential;
mod etcdctl;
mod kubernetes;
mod locks;
mod patroni;
mod proxy;
mod zookeeper;

use std::env::var_os;
use std::path::PathBuf;

use self::support::cluster::Member;
use self::support::process::{command, output_of};

/// The path at which `scripts/install-peers` puts a program. Panics if the program is missing.
fn peer(program: &str) -> PathBuf {
    let set = |name| var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")));
    let folder = set("QUORATE_PEERS").or_else(|| Some(cache()?.join("quorate-peers")));
    let path = folder.expect("set QUORATE_PEERS or HOME").join("bin").join(program);
    assert!(path.is_file(), "{} is missing; `just interop` installs it", path.display());
    path
}

/// A cluster of one real etcd, not yet started.
fn real_etcd(flags: &[&str]) -> Member {
    let mut etcd = Member::sole(&[&["--unsafe-no-fsync", "--log-level=error"], flags].concat());
    etcd.program = peer("etcd");
    etcd
}

/// Runs an etcdctl command that has to succeed.
async fn ctl(member: &Member, words: &str) -> String {
    let mut etcdctl = command(peer("etcdctl"));
    etcdctl.args(["--endpoints", &member.client_port.url().to_string(), "--dial-timeout=60s", "--command-timeout=60s"]);
    output_of(etcdctl.args(words.split(' '))).await
}
