//! `quorate zk import` and `bench`.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::bench::zookeeper::Load;
use quorate::client::Detector;
use quorate::flags::{Failure, duration, key_pair};
use quorate_host::tls::{ClientTlsSettings, Trust};
use quorate_remote::zookeeper::Client;
use quorate_remote::zookeeper::import::{Imported, Importer};

use super::connection::endpoints::Endpoints;
use super::meter::Meter;
use super::output::Output;

const SESSION_TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Subcommand)]
pub enum Zk {
    /// Copy a live ensemble's persistent znodes into the cluster, and verify the copy
    Import(Box<Import>),
    /// Load any server of ZooKeeper's protocol with pipelined requests, and print its rate
    Bench(Bench),
}

#[derive(Args)]
struct Source {
    /// The ensemble and a path: zk://[user:password@]host1,host2[/path], or zks:// for TLS
    url: String,
    /// A digest login there; give it once for each. Other users of this machine can see flags, but not variables
    #[arg(long, value_name = "USER:PASSWORD", env = "QUORATE_SOURCE_AUTH", hide_env_values = true)]
    source_auth: Vec<String>,
    /// The CAs that vouch for it [default: the system's]
    #[arg(long, value_name = "FILE")]
    source_cacert: Option<PathBuf>,
    /// The certificate to show to it
    #[arg(long, value_name = "FILE")]
    source_cert_file: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE")]
    source_key_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Import {
    #[command(flatten)]
    source: Source,
    /// Replace or delete the znodes under that path that differ from the source's
    #[arg(long)]
    overwrite: bool,
    /// Succeed though the source keeps changing, and skip a million sequence numbers wherever it is still counting
    #[arg(long)]
    allow_stale: bool,
    #[command(flatten)]
    endpoints: Endpoints,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    source: Source,
    /// Of the requests, which set a znode; the others get one
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u8).range(..=100))]
    writes: u8,
    /// They are spread over the hosts
    #[arg(long, value_name = "COUNT", default_value = "6")]
    connections: NonZeroU16,
    /// Requests under way on each connection
    #[arg(long, value_name = "COUNT", default_value = "100")]
    in_flight: NonZeroU16,
    /// How many to create, work on and delete again
    #[arg(long, value_name = "COUNT", default_value = "10000")]
    znodes: NonZeroU32,
    /// The size of each one's data
    #[arg(long, value_name = "BYTES", default_value_t = 256, value_parser = clap::value_parser!(u32).range(..=1 << 25))]
    value_bytes: u32,
    /// How long it runs before it counts
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    warm_up: Duration,
    /// Leave the znodes afterwards. Each run makes new ones
    #[arg(long)]
    keep: bool,
    /// How long it counts
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    output: Output,
}

impl Zk {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Import(import) => import.run().await,
            Self::Bench(bench) => bench.run().await,
        }
    }
}

impl Source {
    fn client(self) -> Result<Client, Failure> {
        let tls = ClientTlsSettings {
            identity: key_pair("source-", self.source_cert_file, self.source_key_file)?,
            trust: self.source_cacert.map_or(Trust::SystemCas, Trust::CaFile),
            ..ClientTlsSettings::default()
        };
        let mut client = Detector::mesos(self.url).connecting(tls).session_timeout(SESSION_TIMEOUT).client()?;
        if self.source_auth.iter().any(|login| !login.contains(':')) {
            return Err("--source-auth is not of the form user:password".into());
        }
        client.ensemble.logins.extend(self.source_auth);
        Ok(client)
    }
}

impl Import {
    async fn run(self) -> Result<(), Failure> {
        let (source, target, meter) = (self.source.client()?, self.endpoints.client().await?, Meter::of("znodes"));
        let progress = |stage, done, total| meter.show(stage, done, total);
        let importer = Importer {
            source: &source,
            target: &target.0,
            overwrites: self.overwrite,
            allows_stale: self.allow_stale,
            progress: &progress,
        };
        let Imported { znodes, zxid, still_changing } = importer.run().await?;
        drop(meter);
        eprintln!(
            "note: ZooKeeper does not tell which znodes are containers or have a TTL, so those are now persistent"
        );
        if let Some(path) = &still_changing {
            eprintln!("warning: the copy is stale, since the source keeps changing, at {path:?} for one");
        }
        let line = format!("Copied and verified {znodes} znodes from {}. The zxid is now {zxid:#x}.", source.ensemble);
        let json = || serde_json::json!({ "znodes": znodes, "zxid": zxid, "still_changing": still_changing });
        Ok(self.output.print(json, [line])?)
    }
}

impl Bench {
    async fn run(self) -> Result<(), Failure> {
        let load = Load {
            connections: self.connections.get().into(),
            in_flight: self.in_flight.get().into(),
            znodes: self.znodes.get() as usize,
            value_bytes: self.value_bytes as usize,
            write_percent: self.writes.into(),
            warm_up: self.warm_up,
            duration: self.duration.max(Duration::from_millis(1)),
            keeps_znodes: self.keep,
        };
        let (rate, home) = load.run(&self.source.client()?).await?;
        if self.keep {
            eprintln!("note: the znodes are left under {home}");
        }
        Ok(self.output.print(|| serde_json::json!({ "per_second": rate }), [format!("{rate:.0} requests a second")])?)
    }
}
