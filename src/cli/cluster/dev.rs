//! `quorate dev`: three members and an agent in one process.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;

use clap::Args;
use futures_util::future::{select_all, try_join_all};
use quorate::client::Client;
use quorate::flags::log::LogFlags;
use quorate::flags::{Failure, List, ZkUrl, socket_address};
use quorate::member::{MemberConfig, NetworkConfig, Server};
use quorate::services::agent::{AgentConfig, LocalAgent, TTL_SECONDS_DEFAULT};
use quorate::services::machine::facts;
use quorate_engine::config::{Bootstrap, Config};
use quorate_host::runtime::Tokio;
use quorate_log::membership::InitialCluster;
use quorate_log::url::Url;
use quorate_node::discovery::DnsConfig;
use quorate_remote::OwnedTask;
use quorate_rt::task::unless;
use quorate_state::discovery::dns::DEFAULT_DOMAIN;
use quorate_state::services::spec::Resources;
use quorate_state::zookeeper::ensemble;

use crate::cli::process;

const MEMBERS: u16 = 3;
const MILLICORES_MIN: u64 = 4000;
const DEFAULT_PORT: u16 = 2379;
const CONSUL_PORT: u16 = 8500;

#[derive(Args)]
pub struct Dev {
    /// Where the members keep their data between runs
    #[arg(long, value_name = "DIR", default_value = "quorate-dev")]
    data_dir: PathBuf,
    /// The first of eight ports in a row: each member has one for clients and one for peers, then come DNS and ZooKeeper
    #[arg(long, default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..=65528))]
    port: u16,
    /// Answer DNS queries here instead
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    listen_dns: Option<SocketAddr>,
    /// Serve ZooKeeper's clients here instead [default: port 2181, if that is free and --port is not changed]
    #[arg(long, value_name = "URLS")]
    listen_zk_urls: Option<List<ZkUrl>>,
    /// Serve Consul's API here [default: port 8500, if that is free and --port is not changed]
    #[arg(long, value_name = "URLS")]
    listen_consul_urls: Option<List<Url>>,
    /// Run no agent, and so no services
    #[arg(long)]
    no_agent: bool,
}

impl Dev {
    pub async fn run(self) -> Result<(), Failure> {
        LogFlags::errors_only().start()?;
        let stop_signal = process::stop_signal()?;
        let (zookeeper, consul) = (self.zookeeper_urls(), self.consul_urls());
        let servers = (0..MEMBERS)
            .map(|member| quorate::member::start(self.config(member, &zookeeper, &consul)))
            .collect::<Result<Vec<_>, _>>()?;
        let mut agent = None;
        let running = async {
            try_join_all(servers.iter().map(Server::ready)).await?;
            if !self.no_agent {
                let prepared = self.agent().await?;
                let own = prepared.clone();
                let task = OwnedTask::spawn::<Tokio>(async move {
                    let displaced = own.run().await;
                    eprintln!("quorate: {displaced}");
                });
                agent.insert((prepared, task)).0.agent.registered().await;
            }
            self.print_welcome(&zookeeper, &consul)?;
            Ok::<_, Failure>(select_all(servers.iter().map(|server| Box::pin(server.stopped()))).await.0?)
        };
        let outcome = unless(stop_signal, running).await;
        if let Some((LocalAgent { agent, .. }, _running)) = agent {
            unless(process::stop_signal()?, agent.stop_instances()).await;
        }
        let stopped = Server::stop_cluster(&servers).await;
        outcome.transpose()?;
        Ok(stopped?)
    }

    async fn agent(&self) -> Result<LocalAgent, Failure> {
        let config = AgentConfig {
            name: "dev".to_owned(),
            data_dir: self.data_dir.join("agent"),
            datacenter: None,
            address: Some(Ipv4Addr::LOCALHOST.into()),
            // This agent stands in for a whole fleet, so it claims enough CPU for examples on the smallest machine.
            capacity: Resources { millicores: facts::capacity().millicores.max(MILLICORES_MIN), ..facts::capacity() },
            labels: Default::default(),
            ttl_seconds: TTL_SECONDS_DEFAULT,
            cgroups: Err("`quorate dev` leaves cgroups alone".to_owned()),
            allows_open_cluster: false,
        };
        Ok(LocalAgent::prepare(config, Client::builder((0..MEMBERS).map(|member| self.url(2 * member).to_string())))
            .await?)
    }

    fn url(&self, offset: u16) -> Url {
        Url::http("127.0.0.1", self.port + offset)
    }

    fn dns(&self) -> SocketAddr {
        self.listen_dns.unwrap_or((Ipv4Addr::LOCALHOST, self.port + 2 * MEMBERS).into())
    }

    /// The URL of a protocol's usual port, if that is free. A cluster with another `--port` leaves it to the usual one.
    fn usual_url(&self, port: u16) -> Option<Url> {
        let is_free = || TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        (self.port == DEFAULT_PORT && is_free()).then(|| Url::http("127.0.0.1", port))
    }

    fn consul_urls(&self) -> Vec<Url> {
        match &self.listen_consul_urls {
            Some(urls) => urls.to_vec(),
            None => self.usual_url(CONSUL_PORT).into_iter().collect(),
        }
    }

    fn zookeeper_urls(&self) -> Vec<Url> {
        match &self.listen_zk_urls {
            Some(urls) => urls.iter().map(|url| url.0.clone()).collect(),
            None => vec![self.usual_url(ensemble::DEFAULT_PORT).unwrap_or_else(|| self.url(2 * MEMBERS + 1))],
        }
    }

    fn config(&self, member: u16, zookeeper: &[Url], consul: &[Url]) -> MemberConfig {
        let name = |member: u16| format!("dev{}", member + 1);
        let founders = (0..MEMBERS).map(|member| (name(member), self.url(2 * member + 1).to_string()));
        let cluster = InitialCluster::new("quorate-dev", founders).expect("the ports differ");
        let founder = cluster.member(&name(member)).expect("each member is a founder");
        MemberConfig {
            data_dir: self.data_dir.join(name(member)),
            wal_dir: None,
            network: NetworkConfig {
                dns: (member == 0).then(|| DnsConfig {
                    address: self.dns(),
                    domain: DEFAULT_DOMAIN.parse().expect("it is a DNS name"),
                    stale_max: quorate_node::discovery::STALE_MAX_DEFAULT,
                }),
                zookeeper_urls: if member == 0 { zookeeper.to_vec() } else { Vec::new() },
                consul_urls: if member == 0 { consul.to_vec() } else { Vec::new() },
                ..NetworkConfig::plain(vec![self.url(2 * member)], vec![self.url(2 * member + 1)])
            },
            engine: Config {
                client_urls: vec![self.url(2 * member).to_string()],
                ..Config::new(name(member), founder.peer_urls.clone(), Bootstrap::found(&cluster, founder))
            },
            node: Default::default(),
        }
    }

    fn print_welcome(&self, zookeeper: &[Url], consul: &[Url]) -> std::io::Result<()> {
        let endpoints: Vec<_> = (0..MEMBERS).map(|member| self.url(2 * member).to_string()).collect();
        let program = std::env::args().next().unwrap_or_else(|| "quorate".to_owned());
        let flag = if self.port == DEFAULT_PORT { String::new() } else { format!(" --endpoints {}", endpoints[0]) };
        let consul = match consul {
            [] if self.port == DEFAULT_PORT => {
                format!("off, since port {CONSUL_PORT} is in use; give --listen-consul-urls")
            }
            [] => "off, since --port is changed; give --listen-consul-urls".to_owned(),
            urls => Vec::from_iter(urls.iter().map(Url::to_string)).join(","),
        };
        writeln!(
            std::io::stdout(),
            "Three members are ready, with their data in {folder}.\n\n\
             Endpoints: {endpoints}\n\
             ZooKeeper: {zookeeper}\n\
             Consul:    {consul}\n\
             Console:   {console}/ui\n\n\
             Try, in another terminal:\n  \
             {program} put greeting hello{flag}\n  \
             {program} get greeting{flag}\n  \
             {program} watch greeting{flag}\n  \
             {program} status{flag}\n  \
             dig @{dns_host} -p {dns_port} quorate.service.quorate SRV\n\n\
             etcdctl and etcd's client libraries work too. Ctrl-C stops the cluster.",
            dns_host = self.dns().ip(),
            dns_port = self.dns().port(),
            zookeeper = Vec::from_iter(zookeeper.iter().map(|url| url.location.to_string())).join(","),
            console = endpoints[0],
            folder = self.data_dir.display(),
            endpoints = endpoints.join(","),
        )
    }
}
