//! `quorate consul bench`.

use std::time::Duration;

use clap::{Args, value_parser};
use quorate::bench::consul::{Load, Run, Server, Workload};
use quorate::flags::{Failure, duration};
use quorate_host::grpc::describe;
use quorate_host::listener::raise_descriptor_limit;
use quorate_log::url::Endpoint;
use quorate_rt::task::unless;

use super::source::SourceFlags;
use crate::cli::output::Output;
use crate::cli::{bench, process};

/// Consul refuses more than 200 connections from one address.
const USUAL_CONNECTIONS: u32 = 192;
const USUAL_BLOCKED_QUERIES: u32 = 10_000;

#[derive(Args)]
pub struct Bench {
    workload: Workload,
    /// The servers, as http[s]://host:port, with commas between. Their token is read from CONSUL_HTTP_TOKEN
    #[arg(required = true, value_delimiter = ',')]
    urls: Vec<Endpoint>,
    /// How long to measure puts or gets
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    duration: Duration,
    /// How long to run before that. For wake, how long the queries wait for the put
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    warm_up: Duration,
    /// They go to the servers in turn, and each waits for one answer at a time [default: 192; 10000 for wake]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=1_000_000))]
    connections: Option<u32>,
    /// How many to work on, under a new prefix
    #[arg(long, value_name = "COUNT", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    keys: u32,
    /// The size of each value
    #[arg(long, value_name = "BYTES", default_value_t = 256, value_parser = value_parser!(u32).range(1..=16 << 20))]
    value_bytes: u32,
    /// Leave the keys afterwards
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    flags: SourceFlags,
}

impl Bench {
    pub async fn run(self, output: Output) -> Result<(), Failure> {
        if self.duration.is_zero() {
            return Err("--duration has to be above 0".into());
        }
        raise_descriptor_limit();
        let servers = self.urls.iter().map(|url| Ok(Server::new(self.flags.source(url)?)?));
        let usual_connections = if self.workload == Workload::Wake { USUAL_BLOCKED_QUERIES } else { USUAL_CONNECTIONS };
        let run = Run::new(Load {
            servers: servers.collect::<Result<_, Failure>>()?,
            connections: self.connections.unwrap_or(usual_connections) as usize,
            keys: self.keys as usize,
            value_bytes: self.value_bytes as usize,
            warm_up: self.warm_up,
            length: self.duration,
        });
        let measured = unless(process::stop_signal()?, run.measure(self.workload)).await;
        let tidied = if self.keep { Ok(()) } else { run.delete_keys().await };
        bench::print(&measured.ok_or("interrupted")?.map_err(|status| describe(&status))?, output.json)?;
        if self.keep {
            eprintln!("note: the keys are left under {}", run.prefix);
        }
        Ok(tidied.map_err(|status| format!("cannot delete the keys under {}: {}", run.prefix, describe(&status)))?)
    }
}
