//! `quorate register` and `resolve`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use quorate::client::{Client, Instance, Resolver};
use quorate::discovery::checks::Check;
use quorate::flags::{Failure, List, datacenter, duration, seconds};
use quorate_host::runtime::Tokio;
use quorate_rt::task::unless;
use quorate_state::datacenters::UP_AGE_MAX;
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::names;
use serde_json::{Value, json};
use tracing::info;

use super::connection::endpoints::Endpoints;
use super::output::Output;
use super::process;

/// How long deregistering may take at exit. After that, the instance is left to expire by its TTL.
pub const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
struct DatacenterFlags {
    /// [default: that of the member which answers]
    #[arg(long, value_name = "NAME", env = "QUORATE_DATACENTER", value_parser = datacenter)]
    datacenter: Option<String>,
}

impl DatacenterFlags {
    async fn settle(&self, client: &Client) -> Result<String, Failure> {
        Ok(if let Some(given) = &self.datacenter { given.clone() } else { client.datacenter().await? })
    }
}

#[derive(Args)]
pub struct Register {
    /// The service
    name: String,
    /// Where this instance serves
    #[arg(value_name = "HOST:PORT")]
    address: String,
    #[command(flatten)]
    place: DatacenterFlags,
    /// Tells it from the others in its datacenter [default: its address]
    #[arg(long)]
    id: Option<String>,
    /// A text by which DNS and Consul's API can pick it; may be repeated
    #[arg(long, value_name = "TEXT")]
    tag: Vec<String>,
    /// A fact about it, which Consul's API shows as metadata; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = metadata_entry)]
    meta: Vec<(String, String)>,
    /// The name in its certificate [default: its host]
    #[arg(long, value_name = "NAME")]
    tls_name: Option<String>,
    /// How long it stays registered if this process dies
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    ttl: Duration,
    /// It is healthy while this URL answers with a status from 200 to 399
    #[arg(long, value_name = "URL", conflicts_with = "check_tcp")]
    check_http: Option<Check>,
    /// It is healthy while its address takes connections
    #[arg(long)]
    check_tcp: bool,
    /// The time between checks
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration)]
    check_interval: Duration,
    /// How long one may take
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    check_timeout: Duration,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

fn metadata_entry(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("it has no =; write KEY=VALUE")
}

fn describe(Instance { service, datacenter, id, address, tags, metadata, tls_name, healthy, .. }: &Instance) -> Value {
    json!({
        "service": service, "datacenter": datacenter, "id": id, "address": address,
        "tags": tags, "metadata": metadata, "tls_name": tls_name, "healthy": healthy,
    })
}

impl Register {
    pub async fn run(self) -> Result<(), Failure> {
        let mut instance = Instance::new(&self.name, &self.address).with_id(self.id.as_ref().unwrap_or(&self.address));
        (instance.tags, instance.tls_name) = (self.tag.clone(), self.tls_name.clone());
        instance.metadata = self.meta.iter().cloned().collect();
        registry::check(&instance)?;
        if self.check_interval.is_zero() || self.check_timeout.is_zero() {
            return Err("--check-interval and --check-timeout have to be above zero".into());
        }
        let check = if self.check_tcp { Some(Check::tcp(&self.address)?) } else { self.check_http.clone() };
        let health = async || if let Some(check) = &check { check.run(self.check_timeout).await } else { Ok(()) };

        let mut stop_signal = std::pin::pin!(process::stop_signal()?);
        let registering = async {
            let (client, first) = (self.endpoints.client().await?, health().await);
            (instance.datacenter, instance.healthy) = (self.place.settle(&client).await?, first.is_ok());
            Ok::<_, Failure>((client.register(instance.clone(), self.ttl).await?, first))
        };
        let Some((registration, first)) = unless(&mut stop_signal, registering).await.transpose()? else {
            return Ok(());
        };
        let Instance { service, address, datacenter, .. } = &instance;
        self.output.print(|| describe(&instance), [format!("registered {address} as {service} in {datacenter}")]).ok();
        unless(stop_signal, registration.0.follow_checks::<Tokio>(first, self.check_interval, health)).await;
        let left = tokio::time::timeout(DEREGISTER_TIMEOUT, registration.deregister()).await;
        let left = left.map_err(Failure::from).and_then(|outcome| Ok(outcome?));
        left.map_err(|error| {
            format!("cannot deregister, so the instance stays until its TTL has passed: {error}").into()
        })
    }
}

#[derive(Args)]
pub struct Resolve {
    /// The service. The members are the service `quorate`
    name: String,
    #[command(flatten)]
    place: DatacenterFlags,
    /// The datacenters to use, in this order, if that one has no healthy instance
    #[arg(long, value_name = "NAMES", default_value = "", hide_default_value = true)]
    fallback: List<String>,
    /// Print the addresses again whenever they change, with an empty line after each answer
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Resolve {
    pub async fn run(self) -> Result<(), Failure> {
        names::service(&self.name)?;
        let builder = Resolver::builder().fallback(self.fallback.iter()).rebalance_interval(None);
        self.fallback.iter().try_for_each(|name| names::datacenter(name))?;
        let client = self.endpoints.client().await?;
        let (resolver, datacenter) = (builder.registry(&client).build()?, self.place.settle(&client).await?);
        let mut subscription = resolver.subscribe(&self.name, &datacenter).await?;
        if subscription.preferred().is_none() {
            let mut vacancy = self.vacancy(&datacenter, &resolver.instances(&self.name));
            for name in [&datacenter].into_iter().chain(self.fallback.iter()) {
                match client.0.age_of(name).await {
                    Ok(Some(age)) if age > UP_AGE_MAX => vacancy += &format!("; {}", staleness(name, age)),
                    Ok(_) => {}
                    Err(error) => vacancy += &format!("; {error}"),
                }
            }
            if self.watch { info!("{vacancy}; waiting") } else { return Err(vacancy.into()) }
        }
        // Only a linked datacenter is asked about again, so that any other watch outlasts an outage of the cluster.
        let linked = client.0.linked_datacenters().await?;
        let following = async {
            let mut printed = None;
            loop {
                let servers = subscription.servers();
                let source = servers.first().map_or(&datacenter, |server| &server.datacenter);
                let age = if linked.contains(source) { client.0.age_of(source).await? } else { None };
                if let Some(age) = age.filter(|&age| age > UP_AGE_MAX) {
                    eprintln!("quorate: {}", staleness(source, age));
                }
                let addresses = Some(BTreeSet::from_iter(servers.iter().map(|each| each.address.clone())));
                if std::mem::replace(&mut printed, addresses) != printed || self.output.json {
                    self.print(servers, age)?;
                }
                if !self.watch {
                    return Ok(());
                }
                subscription.changed().await;
            }
        };
        unless(process::stop_signal()?, following).await.unwrap_or(Ok(()))
    }

    fn vacancy(&self, datacenter: &str, known: &[Arc<Instance>]) -> String {
        let elsewhere: BTreeSet<_> =
            known.iter().filter(|each| each.healthy).map(|each| &each.datacenter[..]).collect();
        let vacancy = format!("{} has no healthy instance in {datacenter}", self.name);
        match Vec::from_iter(elsewhere).join(", ") {
            _ if known.is_empty() => format!("unknown service {}: it has no instance in the registry", self.name),
            elsewhere if elsewhere.is_empty() => vacancy,
            elsewhere => format!("{vacancy}; --datacenter or --fallback can reach those in {elsewhere}"),
        }
    }

    fn print(&self, mut servers: Vec<Arc<Instance>>, age: Option<Duration>) -> std::io::Result<()> {
        servers.sort_by(|one, other| (&one.address, &one.id).cmp(&(&other.address, &other.id)));
        let mut lines: Vec<_> = servers.iter().map(|server| &server.address[..]).collect();
        lines.dedup();
        lines.extend(self.watch.then_some(""));
        let with_age = |server: &Arc<Instance>| {
            let mut json = describe(server);
            age.inspect(|age| json["age_seconds"] = age.as_secs_f64().into());
            json
        };
        self.output.print(|| servers.iter().map(with_age).collect(), lines)
    }
}

fn staleness(datacenter: &str, age: Duration) -> String {
    format!("the link to {datacenter} is down, so this answer is {} s old", age.as_secs())
}
