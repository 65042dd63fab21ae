//! `quorate consul`.

pub(crate) mod agent;
mod bench;
mod import;
mod source;
mod tokens;

use clap::{Args, Subcommand};
use quorate::flags::Failure;

use super::connection::endpoints::Endpoints;
use super::output::Output;

#[derive(Args)]
pub struct Consul {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Action {
    /// Make, list and revoke the tokens that Consul's clients send while auth is on
    Token {
        #[command(subcommand)]
        action: tokens::Action,
        #[command(flatten)]
        endpoints: Endpoints,
    },
    /// Copy a running Consul's keys and external catalog entries into the cluster, and verify the copy
    Import(import::Import),
    /// Load any server of Consul's API, and print its rate and latencies
    Bench(bench::Bench),
}

impl Consul {
    pub async fn run(self) -> Result<(), Failure> {
        match self.action {
            Action::Token { action, endpoints } => action.run(&endpoints, self.output).await,
            Action::Import(import) => import.run(self.output).await,
            Action::Bench(bench) => bench.run(self.output).await,
        }
    }
}
