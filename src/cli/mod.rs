//! The command line.

mod dev;
mod flags;
mod keys;
mod process;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::flags::ServerFlags;
use crate::api::Server;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A consensus engine and coordination server that speaks etcd's API.
///
/// With no subcommand it runs one member, and takes etcd's flags.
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
    /// Set a key
    Put(keys::Put),
    /// Print a key, or the keys with a prefix
    Get(keys::Get),
    /// Delete a key, or the keys with a prefix
    Del(keys::Del),
    /// Print changes as they happen
    Watch(keys::Watch),
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    process::exit_on_panic();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Failure::from).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) if process::is_closed_pipe(&*failure) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("quorate: {failure}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: Arguments) -> Result<(), Failure> {
    match arguments.command {
        None => serve(arguments.server).await,
        Some(Command::Dev(dev)) => dev.run().await,
        Some(Command::Put(put)) => put.run().await,
        Some(Command::Get(get)) => get.run().await,
        Some(Command::Del(del)) => del.run().await,
        Some(Command::Watch(watch)) => watch.run().await,
    }
}

async fn serve(flags: ServerFlags) -> Result<(), Failure> {
    let config = flags.into_config()?;
    process::log_to_stderr("info");
    let stop_signal = process::stop_signal()?;
    let server = Server::start(config)?;
    crate::engine::task::unless(server.stopped(), stop_signal).await;
    server.stop();
    Ok(server.stopped().await?)
}
