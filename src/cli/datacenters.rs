//! `quorate datacenter`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::client::Client;
use quorate::flags::{Failure, List, datacenter, seconds};
use quorate_host::runtime::Tokio;
use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust, files};
use quorate_log::url::Url;
use quorate_remote::datacenters::{Side, join};
use quorate_state::cluster::known_servers::is_local;
use quorate_state::datacenters::links;
use quorate_state::methods::REMOVE_LINK;
use quorate_state::proto::own::{Link, LinkStatus, RemoveLinkRequest};
use serde_json::{Value, json};

use super::connection::endpoints::Endpoints;
use super::output::{Output, table};

#[derive(Args)]
pub struct Datacenter {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Subcommand)]
enum Action {
    /// Link this cluster and another, so that each finds the other's services. Run it again to change a link
    Join(Box<Join>),
    /// Show this cluster's datacenters and the linked ones, the nearest first
    List,
    /// End the link to a datacenter's cluster, on both sides
    Leave {
        #[arg(value_parser = datacenter)]
        name: String,
    },
}

#[derive(Args)]
struct Join {
    /// Client URLs of the other cluster
    #[arg(value_name = "ENDPOINTS")]
    remote_endpoints: List<String>,
    /// An administrator of the other cluster. The login is used once, and is not stored
    #[arg(long, value_name = "NAME[:PASSWORD]", env = "QUORATE_REMOTE_USER", hide_env_values = true)]
    remote_user: Option<String>,
    /// That user's password
    #[arg(long, value_name = "PASSWORD", env = "QUORATE_REMOTE_PASSWORD", hide_env_values = true)]
    #[arg(allow_hyphen_values = true, requires = "remote_user")]
    remote_password: Option<String>,
    /// The CAs that vouch for the other cluster [default: --cacert]
    #[arg(long, value_name = "FILE")]
    remote_cacert: Option<PathBuf>,
    /// The certificate that this command shows to the other cluster. It is not stored [default: --cert]
    #[arg(long, value_name = "FILE", requires = "remote_key")]
    remote_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "remote_cert")]
    remote_key: Option<PathBuf>,
    /// A certificate without a common name, which both clusters store and show to each other, if they require one
    #[arg(long, value_name = "FILE", requires = "link_key")]
    link_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "link_cert")]
    link_key: Option<PathBuf>,
    /// Where the other cluster reaches this one [default: --endpoints, or the members' URLs in place of loopback]
    #[arg(long, value_name = "URLS")]
    advertise_endpoints: Option<List<String>>,
    /// Use only the given endpoints, and not the client URLs that the members advertise
    #[arg(long)]
    fixed_endpoints: bool,
    /// How long the last known instances are used while the link is down
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = seconds)]
    max_stale: Duration,
}

impl Datacenter {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.endpoints.client().await?.into_remote();
        match self.action {
            Action::Join(flags) => {
                let (here, there) = flags.sides(client, &self.endpoints).await?;
                let link = join(here, there).await?;
                let line = format!("linked to {}, {} away", link.datacenters.join(", "), round_trip(&link));
                Ok(self.output.print(|| describe(&link), [line])?)
            }
            Action::List => {
                let list = client.links().await?;
                let headings = ["DATACENTER", "STATE", "AGE", "ROUND TRIP", "PROBLEM"].map(String::from);
                let own = list.own_datacenters.iter().map(|name| [&name[..], "local", "", "", ""].map(String::from));
                let linked = list.links.iter().map(|link| {
                    let age = link.age_ms.map(|ms| format!("{:.1} s", ms as f64 / 1e3)).unwrap_or_default();
                    [link.datacenters.join(","), state(link), age, round_trip(link), link.problem.clone()]
                });
                let json = || json!({ "local": list.own_datacenters, "links": Vec::from_iter(list.links.iter().map(describe)) });
                Ok(self.output.print(json, table([headings].into_iter().chain(own).chain(linked)))?)
            }
            Action::Leave { name } => {
                let not_told =
                    client.write(REMOVE_LINK, RemoveLinkRequest { datacenter: name.clone() }).await?.not_told;
                if !not_told.is_empty() {
                    eprintln!("quorate: {name} was not told, so run `quorate datacenter leave` there too: {not_told}");
                }
                Ok(self
                    .output
                    .print(|| json!({ "left": name, "told": not_told.is_empty() }), [format!("left {name}")])?)
            }
        }
    }
}

fn state(link: &LinkStatus) -> String {
    link.state().as_str_name().to_lowercase()
}

fn round_trip(link: &LinkStatus) -> String {
    link.round_trip_micros.map(|micros| format!("{:.1} ms", micros as f64 / 1e3)).unwrap_or_default()
}

fn describe(link: &LinkStatus) -> Value {
    json!({
        "datacenters": link.datacenters, "state": state(link), "endpoints": link.endpoints,
        "age_seconds": link.age_ms.map(|ms| ms as f64 / 1e3), "max_stale_seconds": link.stale_max_seconds,
        "round_trip_seconds": link.round_trip_micros.map(|micros| micros as f64 / 1e6),
        "problem": Some(&link.problem).filter(|problem| !problem.is_empty()),
    })
}

/// Where the cluster at `other` reaches this one: at the `given` endpoints, or else at those that are `known` of its
/// members. On another machine, a loopback address would lead to that machine.
fn seen_from(other: &[Url], given: Vec<Url>, known: Vec<Url>) -> Result<Vec<Url>, &'static str> {
    let is_usable = |url: &Url| !is_local(url) || other.iter().all(is_local);
    let usable =
        [given, known].map(|urls| Vec::from_iter(urls.into_iter().filter(is_usable).take(links::ENDPOINTS_MAX)));
    let advice =
        "the other cluster cannot reach this one on loopback; give --endpoints or --advertise-endpoints that it can";
    usable.into_iter().find(|urls| !urls.is_empty()).ok_or(advice)
}

impl Join {
    async fn sides(
        &self,
        client: quorate_remote::Client<Tokio>,
        endpoints: &Endpoints,
    ) -> Result<(Side<Tokio>, Side<Tokio>), Failure> {
        let own = endpoints.builder().await?;
        let (own_tls, own_urls) = (own.connecting(), own.way()?.0);
        let mut other_tls = own_tls.clone();
        if let Some(path) = &self.remote_cacert {
            other_tls.trust = Trust::CaFile(path.clone());
        }
        if let Some((cert_file, key_file)) = self.remote_cert.clone().zip(self.remote_key.clone()) {
            other_tls.identity = Some(KeyPair { cert_file, key_file });
        }
        // As with --endpoints, any TLS flag turns TLS on for the endpoints that have no scheme.
        let builder = |urls: &[String], tls: &ClientTlsSettings| match tls {
            ClientTlsSettings { trust: Trust::SystemCas, identity: None, .. } => Client::builder(urls),
            _ => Client::builder(urls).tls(|settings| *settings = tls.clone()),
        };
        let mut other = builder(&self.remote_endpoints, &other_tls).timeout(client.settings().timeout);
        let other_urls = other.way()?.0;
        let own_urls = match &self.advertise_endpoints {
            Some(urls) => builder(urls, &own_tls).way()?.0,
            None => seen_from(&other_urls, own_urls, client.servers())?,
        };
        let (inward, outward) = (self.link(&own_urls, &own_tls.trust)?, self.link(&other_urls, &other_tls.trust)?);
        if let Some(user) = &self.remote_user {
            let login = self.remote_password.as_deref().map(|password| (&user[..], password)).or(user.split_once(':'));
            let (user, password) =
                login.ok_or("--remote-user needs a password: give QUORATE_REMOTE_PASSWORD or name:password")?;
            other = other.login(user, password);
        }
        let other = other.learn_members(!self.fixed_endpoints).connect().await;
        let other = other.map_err(|error| format!("the other cluster: {error}"))?.into_remote();
        Ok((Side { client, reached_by: inward }, Side { client: other, reached_by: outward }))
    }

    /// The settings for reaching a cluster. They are checked here, before any password is sent to it.
    fn link(&self, urls: &[Url], trust: &Trust) -> Result<Link, Failure> {
        let read = |path: Option<&PathBuf>| path.map_or(Ok(Vec::new()), |path| files::read(path));
        let ca_pem = match trust {
            Trust::CaFile(path) => files::read(path)?,
            Trust::SystemCas => Vec::new(),
            _ => return Err("a link always verifies the other cluster's certificate; give --cacert".into()),
        };
        let (cert_pem, key_pem) = (read(self.link_cert.as_ref())?, read(self.link_key.as_ref())?);
        Connector::from_pem(&ca_pem, &cert_pem, &key_pem)?;
        let endpoints = Vec::from_iter(urls.iter().map(ToString::to_string));
        endpoints.iter().try_for_each(|text| links::endpoint(text).map(drop))?;
        Ok(Link {
            endpoints,
            fixed_endpoints: self.fixed_endpoints,
            stale_max_seconds: self.max_stale.as_secs().try_into().unwrap_or(u32::MAX),
            ca_pem: ca_pem.into(),
            cert_pem: cert_pem.into(),
            key_pem: key_pem.into(),
            ..Link::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_offered_only_to_a_cluster_on_this_machine() {
        let urls = |host: &str| vec![format!("https://{host}:1").parse::<Url>().unwrap()];
        let offered = |other, given, known| seen_from(&urls(other), urls(given), urls(known)).ok();
        assert_eq!(offered("localhost", "127.0.0.1", "east"), Some(urls("127.0.0.1")));
        assert_eq!(offered("west", "gateway", "east"), Some(urls("gateway")));
        assert_eq!(offered("west", "127.0.0.1", "east"), Some(urls("east")));
        assert_eq!(offered("west", "127.0.0.1", "localhost"), None);
    }
}
