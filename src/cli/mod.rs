//! The command line.

pub mod backup;
mod bench;
pub mod cluster;
pub mod connection;
mod consul;
mod datacenters;
mod discovery;
mod gateway;
mod help;
mod keys;
mod locks;
mod meter;
mod output;
mod process;
mod proxy;
mod services;
mod zookeeper;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use quorate::flags;
use quorate::flags::{Failure, Notes, ServerFlags};
use quorate_host::disk::restart_on_unreadable_sector;
use quorate_host::listener::raise_descriptor_limit;
use quorate_node::ETCD_VERSION;
use quorate_rt::task::unless;

use self::backup::{inspect, snapshot};
use self::cluster::{dev, status};
use self::process::systemd;
use self::services::agent;

/// How long a member may take to stop, in addition to the time for leadership transfer and draining.
const STOP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

/// A consensus engine and coordination server that speaks the APIs of etcd, ZooKeeper and Consul.
///
/// With no subcommand it runs one member, and takes etcd's flags, its ETCD_* variables and its --config-file.
#[derive(Parser)]
#[command(name = "quorate", version, args_conflicts_with_subcommands = true, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    server: ServerFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Run three members on this machine, with no set-up
    Dev(dev::Dev),
    /// Show the cluster, what is wrong with it, and what to do
    Status(status::Status),
    /// Set a key
    Put(keys::Put),
    /// Print a key, or the keys with a prefix
    Get(keys::Get),
    /// Delete a key, or the keys with a prefix
    Del(keys::Del),
    /// Print changes as they happen
    Watch(keys::Watch),
    /// Keep an instance of a service in the registry, until stopped
    Register(Box<discovery::Register>),
    /// Print the addresses of a service's healthy instances
    Resolve(discovery::Resolve),
    /// Link this cluster to those of other datacenters, and list or end such links
    Datacenter(Box<datacenters::Datacenter>),
    /// Show or follow the leader of an election, or run a command as its leader
    Leader(locks::Leader),
    /// Declare services, and have the cluster keep them running
    Service(services::Service),
    /// List the hosts that services run on, or drain or forget one
    Host(services::Host),
    /// Run this machine's share of the services
    Agent(Box<agent::Agent>),
    /// Stand between clients and a cluster, and share their watches
    #[command(subcommand)]
    GrpcProxy(Box<proxy::GrpcProxy>),
    /// Pass TCP connections on to whichever member is up
    #[command(subcommand)]
    Gateway(Box<gateway::Gateway>),
    /// Save, check and restore backups, and import etcd's snapshots
    Snapshot(snapshot::Snapshot),
    /// Verify a stopped member's files, and say what they hold
    Inspect(inspect::Inspect),
    /// Move in from ZooKeeper, or measure a server of its protocol
    #[command(subcommand)]
    Zk(Box<zookeeper::Zk>),
    /// Manage the tokens of Consul's API, move in from Consul, or load a server of that API
    Consul(Box<consul::Consul>),
    /// Load any server of the etcd API, and print its rate and latencies
    Bench(bench::Bench),
    /// Print a script that completes these commands in a shell
    Completions(help::Completions),
    #[command(name = quorate::services::watchdog::SUBCOMMAND, hide = true)]
    Watchdog(locks::Watchdog),
    #[command(name = quorate::services::machine::runner::SUBCOMMAND, hide = true)]
    Runner(agent::Runner),
    #[command(name = quorate::services::machine::probe::SUBCOMMAND, hide = true)]
    Probe,
}

pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Failure::from).and_then(|runtime| runtime.block_on(run())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) if process::is_closed_pipe(&*failure) => ExitCode::SUCCESS,
        Err(failure) => match failure.downcast_ref() {
            Some(&process::Exit(code)) => code.into(),
            None => {
                // A member's own refusals begin with the name already.
                eprintln!("quorate: {}", failure.to_string().trim_start_matches("quorate: "));
                ExitCode::FAILURE
            }
        },
    }
}

fn parse(notes: &mut Notes) -> Result<Arguments, Failure> {
    let mut words = std::env::args_os();
    let program = words.next().unwrap_or_default();
    let mut words: Vec<OsString> = words.collect();
    if words.first().is_none_or(|first| first.as_encoded_bytes().starts_with(b"-")) {
        words = flags::gather(words, notes)?;
    }
    // Not sooner, since a panic of the YAML parser is caught and reported as a fault in the file.
    process::exit_on_panic();
    let mut command = help::with_examples(Arguments::command().mut_args(flags::allow_value));
    if Path::new(&program).file_name().is_some_and(|name| name == "etcd") {
        // Installers read the first line of `etcd --version`.
        command = command
            .name("etcd")
            .version(format!("Version: {ETCD_VERSION}\nQuorate Version: {}", env!("CARGO_PKG_VERSION")));
    }
    let command = ["grpc-proxy", "gateway"].into_iter().fold(command, |command, name| {
        command.mut_subcommand(name, |proxy| proxy.mut_subcommand("start", |start| start.mut_args(flags::allow_value)))
    });
    let matches = command.get_matches_from([program].into_iter().chain(words));
    Ok(Arguments::from_arg_matches(&matches)?)
}

async fn run() -> Result<(), Failure> {
    let mut notes = Notes::default();
    let arguments = parse(&mut notes)?;
    match arguments.command {
        None => serve(arguments.server, notes).await,
        Some(Command::Bench(bench)) => bench.run().await,
        Some(Command::Dev(dev)) => dev.run().await,
        Some(Command::Put(put)) => put.run().await,
        Some(Command::Get(get)) => get.run().await,
        Some(Command::Del(del)) => del.run().await,
        Some(Command::Watch(watch)) => watch.run().await,
        Some(Command::Register(register)) => register.run().await,
        Some(Command::Resolve(resolve)) => resolve.run().await,
        Some(Command::Datacenter(datacenter)) => datacenter.run().await,
        Some(Command::Leader(leader)) => leader.run().await,
        Some(Command::GrpcProxy(proxy)) => proxy.run().await,
        Some(Command::Gateway(gateway)) => gateway.run().await,
        Some(Command::Service(service)) => service.run().await,
        Some(Command::Host(host)) => host.run().await,
        Some(Command::Agent(agent)) => agent.run().await,
        Some(Command::Runner(runner)) => runner.run(),
        Some(Command::Probe) => agent::guard_probe(),
        Some(Command::Watchdog(watchdog)) => watchdog.run(),
        Some(Command::Snapshot(snapshot)) => snapshot.run().await,
        Some(Command::Status(status)) => status.run().await,
        Some(Command::Inspect(inspect)) => inspect.run(),
        Some(Command::Completions(completions)) => completions.run(Arguments::command()),
        Some(Command::Zk(zk)) => zk.run().await,
        Some(Command::Consul(consul)) => consul.run().await,
    }
}

async fn serve(flags: ServerFlags, mut notes: Notes) -> Result<(), Failure> {
    let log = flags.log.clone();
    let (mut config, pending_bootstrap) = flags.into_config(&mut notes)?;
    log.start()?;
    notes.log();
    raise_descriptor_limit();
    // A process that cannot find its own program leaves the restart to its service manager.
    restart_on_unreadable_sector().ok();
    let mut stop_signal = std::pin::pin!(process::stop_signal()?);
    if let Some(pending_bootstrap) = pending_bootstrap {
        match unless(&mut stop_signal, pending_bootstrap.settle(&mut config)).await {
            Some(outcome) => outcome.map_err(|problem| format!("bootstrap: {problem}"))?,
            None => return Ok(()),
        }
    }
    let stop_limit = STOP_TIMEOUT + 4 * config.engine.timing.election;
    let server = quorate::member::start(config)?;
    let running = async {
        server.ready().await?;
        systemd::notify("READY=1");
        server.stopped().await
    };
    unless(running, stop_signal).await;
    systemd::notify("STOPPING=1");
    server.stop();
    // Limit the wait, since a hung disk could block the stop for ever. No acknowledged write depends on a clean stop.
    let stop_deadline = unless(tokio::time::sleep(stop_limit), process::stop_signal()?);
    let stopped = unless(stop_deadline, server.stopped()).await;
    Ok(stopped.ok_or("gave up waiting for the member to stop, at a second signal or because its disk hangs")??)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Regression: two groups of flags had one name, which clap reports only once that subcommand is used.
    #[test]
    fn every_subcommand_is_well_defined() {
        Arguments::command().debug_assert();
    }
}
