//! `quorate consul import`.

use clap::Args;
use quorate::flags::{Failure, datacenter};
use quorate_log::url::Endpoint;
use quorate_remote::consul::import::{Imported, Importer, LeftOut};
use serde_json::json;

use super::source::SourceFlags;
use crate::cli::connection::endpoints::Endpoints;
use crate::cli::meter::Meter;
use crate::cli::output::Output;

#[derive(Args)]
#[group(skip)]
pub struct Import {
    /// A Consul agent, as http[s]://host:port. Its token is read from CONSUL_HTTP_TOKEN
    url: Endpoint,
    #[command(flatten)]
    flags: SourceFlags,
    /// The cluster's datacenter that gets the catalog's entries [default: that of the member which answers]
    #[arg(long, value_name = "NAME", value_parser = datacenter)]
    datacenter: Option<String>,
    /// Replace what differs from the source's and, without --merge, delete the keys that the source lacks
    #[arg(long)]
    overwrite: bool,
    /// Keep the cluster's keys that the source lacks
    #[arg(long)]
    merge: bool,
    /// Succeed though the source changes meanwhile
    #[arg(long)]
    allow_stale: bool,
    /// Succeed though the source's ACLs may hide some of its data from the token
    #[arg(long)]
    allow_filtered: bool,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Import {
    pub async fn run(self, output: Output) -> Result<(), Failure> {
        let (source, target, meter) =
            (self.flags.source(&self.url)?, self.endpoints.client().await?.0, Meter::of("keys"));
        let progress = |stage, done, total| meter.show(stage, done, total);
        let importer = Importer {
            source: &source,
            target: &target,
            datacenter: self.datacenter,
            overwrites: self.overwrite,
            merges: self.merge,
            allows_stale: self.allow_stale,
            allows_filtered: self.allow_filtered,
            progress: &progress,
        };
        let Imported { datacenter, keys, nodes, services, checks, deleted_keys, left_out, changed } =
            importer.run().await?;
        drop(meter);
        let LeftOut { sessions, locks, session_keys, agents, proxies } = left_out;
        let notes = [
            (sessions, "sessions, which their clients create again"),
            (locks, "locks, whose keys are copied"),
            (session_keys, "keys that the end of their session deletes"),
            (agents, "nodes that have an agent, with their services and checks; register those again"),
            (proxies, "proxies and gateways of Connect"),
        ];
        notes
            .iter()
            .filter(|(count, _)| *count > 0)
            .for_each(|(count, what)| eprintln!("note: left out {count} {what}"));
        if deleted_keys > 0 {
            eprintln!("note: deleted {deleted_keys} keys that the source lacks");
        }
        if let Some(what) = &changed {
            eprintln!("warning: the copy is stale, since {what} has changed in the source, or cannot be read there");
        }
        let line = format!(
            "Copied and verified {keys} keys, {nodes} nodes, {services} services and {checks} checks from {} into {datacenter}.",
            source.url
        );
        let json = || {
            let left_out = json!({
                "sessions": sessions, "locks": locks, "session_keys": session_keys, "agents": agents, "proxies": proxies,
            });
            json!({
                "datacenter": datacenter, "keys": keys, "nodes": nodes, "services": services, "checks": checks,
                "deleted_keys": deleted_keys, "left_out": left_out, "changed": changed,
            })
        };
        Ok(output.print(json, [line])?)
    }
}
