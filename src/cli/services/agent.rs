//! `quorate agent`.

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::pin;

use clap::Args;
use futures_util::future::{Either, select};
use quorate::flags::log::LogFlags;
use quorate::flags::{Failure, datacenter, seconds};
use quorate::services::agent::{AgentConfig, LocalAgent, TTL_SECONDS_DEFAULT};
use quorate::services::machine::{Cgroups, facts, probe, runner};
use quorate_rt::task::unless;
use quorate_state::discovery::registry::names;
use quorate_state::services::spec::Resources;
use quorate_state::units;

use crate::cli::connection::endpoints::Endpoints;
use crate::cli::consul::agent::ConsulFlags;
use crate::cli::process;
use crate::cli::process::systemd;

const TTL_SECONDS: std::ops::RangeInclusive<u64> = 2..=86_400;
/// The exit code when another agent has this host's name: `EX_CONFIG`, after which the systemd unit does not restart.
const EXIT_NAME_IN_USE: u8 = 78;

#[derive(Args)]
pub struct Agent {
    /// This host's name [default: the machine's]
    #[arg(long)]
    name: Option<String>,
    /// Where it keeps its instances' records, logs and folders
    #[arg(long, value_name = "DIR", default_value = "quorate-agent")]
    data_dir: PathBuf,
    /// [default: its last, or that of the member which answers]
    #[arg(long, value_name = "NAME", env = "QUORATE_DATACENTER", value_parser = datacenter)]
    datacenter: Option<String>,
    /// Where its instances are reached [default: the address from which it reaches the members]
    #[arg(long, value_name = "IP", value_parser = address)]
    address: Option<IpAddr>,
    /// The processors that services may reserve [default: all]
    #[arg(long, value_name = "COUNT", value_parser = units::millicores)]
    cpu: Option<u64>,
    /// The memory that they may reserve [default: all]
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    memory: Option<u64>,
    /// Something that a spec can ask for; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// After this long without a word from it, its instances move [default: 15]
    #[arg(long, value_name = "SECONDS", value_parser = ttl)]
    ttl: Option<u32>,
    /// A cgroup v2 folder under which to limit the instances [default: that of quorate-instances.service, or its own]
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,
    /// Obey a cluster that lets other users or machines write without credentials
    #[arg(long)]
    allow_unauthenticated: bool,
    #[command(flatten)]
    consul: ConsulFlags,
    #[command(flatten)]
    endpoints: Endpoints,
    #[command(flatten)]
    log: LogFlags,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|ip: &IpAddr| !ip.is_unspecified())
        .ok_or("it is not an IP address that others can connect to")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

fn ttl(text: &str) -> Result<u32, String> {
    let whole = Some(seconds(text)?.as_secs_f64().ceil() as u64).filter(|whole| TTL_SECONDS.contains(whole));
    whole.map(|whole| whole as u32).ok_or_else(|| "it has to be from 2 seconds to a day".to_owned())
}

impl Agent {
    /// Runs the agent until it is stopped. Its instances keep running, for the next agent to adopt.
    pub async fn run(self) -> Result<(), Failure> {
        process::hide_password()?;
        self.log.start()?;
        let (name, all) = (self.name.unwrap_or_else(process::host_name), facts::capacity());
        names::host(&name)?;
        let consul_ports = self.consul.bind()?;
        let config = AgentConfig {
            name: name.clone(),
            data_dir: self.data_dir,
            datacenter: self.datacenter,
            address: self.address,
            capacity: Resources {
                millicores: self.cpu.unwrap_or(all.millicores),
                memory_bytes: self.memory.unwrap_or(all.memory_bytes),
            },
            labels: self.label.into_iter().collect(),
            ttl_seconds: self.ttl.unwrap_or(TTL_SECONDS_DEFAULT),
            cgroups: if let Some(given) = &self.cgroup { Ok(Cgroups::under(given)?) } else { Cgroups::delegated() },
            allows_open_cluster: self.allow_unauthenticated,
        };
        let running = async {
            let agent = LocalAgent::prepare(config, self.endpoints.builder().await?).await?;
            systemd::notify("READY=1");
            let serving_consul = async {
                let Some(ports) = consul_ports else { return std::future::pending().await };
                ports.serve(name, agent.clone()).await
            };
            match select(pin!(agent.run()), pin!(serving_consul)).await {
                Either::Left((displaced, _)) => {
                    eprintln!("quorate: {displaced}");
                    Err(process::Exit(EXIT_NAME_IN_USE).into())
                }
                Either::Right((failure, _)) => Err(failure),
            }
        };
        unless(process::stop_signal()?, running).await.unwrap_or(Ok(()))
    }
}

#[derive(Args)]
pub struct Runner {
    folder: PathBuf,
    #[arg(long)]
    watchdog: bool,
}

impl Runner {
    pub fn run(self) -> Result<(), Failure> {
        // Catch stop signals: a service manager may signal every process, and this one has to outlast the instance.
        let _caught = process::stop_signal()?;
        Ok(if self.watchdog { runner::run_watchdog(&self.folder) } else { runner::run(&self.folder) }?)
    }
}

/// Runs the hidden `probe` subcommand, which prints the reason if the probe's command fails.
pub fn guard_probe() -> Result<(), Failure> {
    let _caught = process::stop_signal()?;
    Ok(std::io::stdout().write_all(probe::guard_probe()?.unwrap_or_default().as_bytes())?)
}
