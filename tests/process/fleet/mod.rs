//! Services on real agents. The interop suite has the whole story, with a real web server.

mod commands;
mod instances;
mod rights;

use crate::support::cluster::Member;
use crate::support::fleet::{Agent, Desk};

async fn one_host(flags: &str) -> (Member, Desk, Agent) {
    let member = Member::start_sole(&[]).await;
    let desk = Desk::at(&[&member]);
    let agent = desk.agent("a", flags);
    agent.process.await_log("is registered").await;
    (member, desk, agent)
}

/// The service `web`, which runs a script.
fn script(script: &str, rest: &str) -> String {
    format!("name = 'web'\ncommand = ['sh', '-c', '''{script}''']\n{rest}")
}
