//! Services on real agents. The interop suite has an end-to-end scenario with a real web server.

mod addresses;
mod commands;
mod containment;
mod deploys;
mod instances;
mod rights;

use crate::support::cluster::Member;
use crate::support::process::Process;
use crate::support::services::{Agent, Terminal};

async fn one_host(flags: &str) -> (Member, Terminal, Agent) {
    let member = Member::start_sole(&[]).await;
    let terminal = Terminal::at(&[&member]);
    let agent = terminal.agent("a", flags);
    agent.process.await_log("is registered").await;
    (member, terminal, agent)
}

/// The spec of a service `web` that runs a shell script. `rest` holds further lines of the spec.
fn script(script: &str, rest: &str) -> String {
    format!("name = 'web'\ncommand = ['sh', '-c', '''{script}''']\n{rest}")
}

/// A shell command that listens at `address` on the instance's port, and forwards connections to the member.
fn server(member: &Member, address: &str) -> String {
    let (program, behind) = (env!("CARGO_BIN_EXE_quorate"), member.client_port.address());
    format!("{program} gateway start --endpoints {behind} --listen-addr {address}:$PORT")
}

/// What `quorate resolve web` prints, if anything.
async fn resolved(terminal: &Terminal) -> String {
    let mut resolve = Process::spawn(&mut terminal.command("resolve web"));
    resolve.exit().await;
    resolve.stdout().trim().to_owned()
}
