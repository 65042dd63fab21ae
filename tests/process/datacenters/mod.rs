//! Linked clusters, and `quorate datacenter`.

mod large;
mod names;
mod outage;
mod relay;
mod security;

use serde_json::Value;

use crate::discovery::command;
use crate::support::cluster::Member;
use crate::support::process::{Process, output_of};
use crate::support::wait::eventually;

async fn run(member: &Member, words: &str) -> String {
    output_of(&mut command(member, words)).await
}

async fn refusal(member: &Member, words: &str) -> String {
    Process::spawn(&mut command(member, words)).failure().await
}

/// Waits until the member's first link is in this state, and returns what `list` says of it.
async fn await_link(member: &Member, state: &str) -> Value {
    eventually(&format!("a link that is {state}"), async || {
        let mut list: Value = serde_json::from_str(&run(member, "datacenter list --json").await).unwrap();
        Some(list["links"][0].take()).filter(|link| link["state"] == state)
    })
    .await
}
