//! The Rust client, the registry, DNS and elections, against real members.

mod channel;
pub(crate) mod dns;
mod registry;

use std::process::Command;
use std::time::Duration;

use quorate::client::Client;

use crate::support::cluster::Member;
use crate::support::process::{Process, quorate};
use crate::support::wait::in_time;

/// A lease TTL that is too long to expire, even on a loaded machine.
pub(crate) const LONG: Duration = Duration::from_secs(600);

pub(crate) async fn client_of(member: &Member) -> Client {
    in_time("a client", Client::builder([member.client_port.url().to_string()]).timeout(Duration::MAX).connect())
        .await
        .unwrap()
}

pub(crate) fn command(member: &Member, words: &str) -> Command {
    let mut command = quorate();
    command.env("QUORATE_ENDPOINTS", member.client_port.url().to_string()).args(words.split(' '));
    command
}

async fn register(member: &Member, words: &str) -> Process {
    let process = Process::spawn(&mut command(member, &format!("register {words}")));
    process.await_output("registered").await;
    process
}
