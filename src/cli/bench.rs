//! `quorate bench`: loads any server of the etcd API, and prints its rate and latencies.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, value_parser};
use quorate::bench::{BenchResults, LIST_KEYS, Load, Workload};
use quorate::flags::{Failure, duration};
use quorate_host::grpc::describe;
use quorate_rt::task::unless;
use serde_json::json;

use super::connection::endpoints::Endpoints;
use super::process;

const PERCENTILES: [(&str, f64); 5] = [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
/// How long the idle leases outlast the run.
const IDLE_LEASE_TTL: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct Bench {
    workload: Workload,
    /// How long to measure
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    duration: Duration,
    /// How long to run before that
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    warm_up: Duration,
    /// They go to the endpoints in turn
    #[arg(long, value_name = "COUNT", default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    connections: u16,
    /// Clients, each of which waits for one answer at a time [default: 256; 16 for list and page; 1 for steady]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=1_000_000))]
    in_flight: Option<u64>,
    #[arg(long, value_name = "COUNT", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    keys: u64,
    #[arg(long, value_name = "BYTES", default_value_t = 256, value_parser = value_parser!(u32).range(..=64 << 20))]
    value_bytes: u32,
    /// For the watch workload
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = value_parser!(u64).range(1..))]
    watchers: u64,
    /// Watchers that no write matches, opened first
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    idle_watchers: u64,
    /// Leases with no keys, granted first; they end two minutes after the run
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    idle_leases: u64,
    /// What all keys begin with. It is refused if there are such keys already, and they are deleted afterwards
    #[arg(long, default_value = "/quorate-bench/object/", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prefix: String,
    /// Use the keys that are there, and leave them
    #[arg(long)]
    keep: bool,
    /// The generator's own threads
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    threads: u16,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Bench {
    pub async fn run(self) -> Result<(), Failure> {
        if self.duration.is_zero() {
            return Err("--duration has to be above 0".into());
        } else if matches!(self.workload, Workload::List | Workload::Page) && self.keys < LIST_KEYS {
            return Err(format!("this workload needs --keys of at least {LIST_KEYS}").into());
        } else if self.threads == 1 {
            return self.run_and_clean_up().await;
        }
        let threads =
            tokio::runtime::Builder::new_multi_thread().worker_threads(self.threads.into()).enable_all().build()?;
        let outcome = threads.spawn(self.run_and_clean_up()).await;
        threads.shutdown_background();
        outcome?
    }

    async fn run_and_clean_up(self) -> Result<(), Failure> {
        let usual_in_flight = match self.workload {
            Workload::List | Workload::Page => 16,
            Workload::Steady => 1,
            _ => 256,
        };
        let load = Arc::new(Load {
            connections: self.endpoints.connections(self.connections.into()).await?,
            prefix: self.prefix.clone().into(),
            keys: self.keys,
            value_bytes: self.value_bytes as usize,
            in_flight: self.in_flight.unwrap_or(usual_in_flight),
            watchers: self.watchers,
            warm_up: self.warm_up,
            length: self.duration,
        });
        let present = load.count_keys().await.map_err(|status| describe(&status))? as u64;
        if present > 0 && !self.keep {
            return Err(format!(
                "{:?} has keys, which would be overwritten; give another --prefix, or --keep",
                self.prefix
            )
            .into());
        }
        let measured = unless(process::stop_signal()?, self.measure(&load, present)).await;
        let tidied = if self.keep { Ok(()) } else { load.delete_keys().await };
        print(&measured.ok_or("interrupted")?.map_err(|status| describe(&status))?, self.json)?;
        Ok(tidied.map_err(|status| format!("cannot delete the keys under {:?}: {}", self.prefix, describe(&status)))?)
    }

    async fn measure(&self, load: &Arc<Load>, keys_present: u64) -> Result<BenchResults, tonic::Status> {
        if matches!(self.workload, Workload::Get | Workload::List | Workload::Page) && keys_present < self.keys {
            load.fill().await?;
        }
        load.grant_leases(self.idle_leases, self.warm_up + self.duration + IDLE_LEASE_TTL).await?;
        let _idle = load.open_idle_watchers(self.idle_watchers).await?;
        load.run(self.workload).await
    }
}

pub fn print(figures: &BenchResults, as_json: bool) -> Result<(), Failure> {
    let BenchResults { took, latencies_micros, longest_gap, failures, .. } = figures;
    let (operations, reason) = (latencies_micros.len(), figures.first_failure.as_ref().map(describe));
    if operations == 0 {
        return Err(format!("no operation succeeded: {}", reason.as_deref().unwrap_or("none ended in time")).into());
    }
    let (rate, gap_ms) = (operations as f64 / took.as_secs_f64(), longest_gap.as_secs_f64() * 1e3);
    let latencies = PERCENTILES.map(|(name, share)| (name, latencies_micros.value_at_quantile(share) as f64 / 1e3));
    let mut out = std::io::stdout();
    if as_json {
        let latency_ms = serde_json::Map::from_iter(latencies.map(|(name, ms)| (name.to_owned(), ms.into())));
        let report = json!({
            "operations": operations,
            "seconds": took.as_secs_f64(),
            "per_second": rate,
            "latency_ms": latency_ms,
            "longest_gap_ms": gap_ms,
            "failures": failures,
            "first_failure": reason,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "Rate         {rate:.0}/s ({operations} in {took:.1?})")?;
    writeln!(out, "Latency, ms  {}", latencies.map(|(name, ms)| format!("{name} {ms:.2}")).join("   "))?;
    writeln!(out, "Longest gap  {gap_ms:.0} ms")?;
    Ok(reason.map_or(Ok(()), |reason| writeln!(out, "Failures     {failures}, the first: {reason}"))?)
}
