//! Copies a running Consul's keys and external catalog entries into a cluster, and checks the copy.

mod catalog;
mod keys;
mod server;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use self::catalog::{Catalog, Entry, Part};
use self::keys::{Keys, text};
pub use self::server::Server;
use self::server::Side;
use crate::Error;
use crate::import::Stage;

/// What an import has copied, and what it has left out.
#[derive(Debug)]
pub struct Imported {
    pub datacenter: String,
    pub keys: usize,
    pub nodes: usize,
    pub services: usize,
    pub checks: usize,
    /// How many of the cluster's keys were deleted, since the source lacks them.
    pub deleted_keys: usize,
    pub left_out: LeftOut,
    /// With `allows_stale`: something that changed in the source during the import.
    pub changed: Option<String>,
}

#[derive(Debug)]
pub struct LeftOut {
    pub sessions: usize,
    /// The locks on keys that were copied.
    pub locks: usize,
    /// The keys that the end of their session would delete.
    pub session_keys: usize,
    /// The nodes that have an agent, with their services and checks.
    pub agents: usize,
    pub proxies: usize,
}

/// Copies from the Consul `source` into the cluster `target`.
pub struct Importer<'a, S, T> {
    pub source: &'a S,
    pub target: &'a T,
    /// The datacenter that gets the catalog's entries. With `None`, it is that of the member which answers first.
    pub datacenter: Option<String>,
    /// Whether what differs in the cluster may be replaced and, unless `merges`, keys that the source lacks deleted.
    pub overwrites: bool,
    /// Whether the cluster may keep keys that the source lacks.
    pub merges: bool,
    pub allows_stale: bool,
    pub allows_filtered: bool,
    /// Called with the stage, how many keys are done, and how many there are.
    pub progress: &'a (dyn Fn(Stage, usize, usize) + Sync),
}

/// What is compared of one side.
struct Contents {
    keys: Keys,
    catalog: Catalog,
}

/// The names in `wanted` that have another value in `present`, or none.
fn differing<'a, K: Ord, V: PartialEq>(wanted: &'a BTreeMap<K, V>, present: &BTreeMap<K, V>) -> Vec<&'a K> {
    wanted.iter().filter(|(name, value)| present.get(name) != Some(value)).map(|(name, _)| name).collect()
}

fn describe_key(key: &String) -> String {
    format!("the key {key:?}")
}

impl Contents {
    /// Describes something of this that `other` lacks, or has with another value.
    fn first_not_in(&self, other: &Self) -> Option<String> {
        let key = differing(&self.keys.contents, &other.keys.contents).first().copied().map(describe_key);
        key.or_else(|| differing(&self.catalog.entries, &other.catalog.entries).first().map(ToString::to_string))
    }

    fn has_node(&self, name: &str) -> bool {
        self.catalog.entries.contains_key(&Entry { node: name.to_owned(), part: Part::Node })
    }
}

/// Refuses a source that is a node of the cluster itself, whose every copy would be verified.
async fn check_sides_differ<S: Server, T: Server>(
    source: &Side<'_, S>,
    target: &Side<'_, T>,
    datacenters: &[Value],
) -> Result<(), Error> {
    // Only Consul refuses this to a token that may read keys.
    let (_, agent) = source.request("GET", "/v1/agent/self", None, &[403]).await?;
    let config = &agent["Config"];
    if datacenters.contains(&config["Datacenter"]) && !text(&config["NodeID"]).is_empty() {
        let nodes = target.list(&format!("/v1/catalog/nodes?dc={}", text(&config["Datacenter"]))).await?;
        if nodes.iter().any(|node| node["ID"] == config["NodeID"]) {
            return Err(Error::Invalid(
                "the source is this cluster's own port for Consul's API; give Consul's address".to_owned(),
            ));
        }
    }
    Ok(())
}

impl<S: Server, T: Server> Importer<'_, S, T> {
    pub async fn run(&self) -> Result<Imported, Error> {
        let (query, allows_filtered) = ("consistent".to_owned(), self.allows_filtered);
        let source = Side { server: self.source, name: "the source", query, allows_filtered };
        let mut target = Side { server: self.target, name: "the cluster", query: String::new(), allows_filtered: true };
        let datacenters = target.list("/v1/catalog/datacenters").await?;
        check_sides_differ(&source, &target, &datacenters).await?;
        let datacenter = match &self.datacenter {
            Some(given) if !datacenters.iter().any(|known| known == given) => {
                let known = Vec::from_iter(datacenters.iter().map(text)).join(", ");
                return Err(Error::Invalid(format!("the cluster has no datacenter {given}; it has {known}")));
            }
            Some(given) => given.clone(),
            None => text(&target.get("/v1/agent/self").await?["Config"]["Datacenter"]),
        };
        target.query = format!("dc={datacenter}");

        source.check_sees_all().await?;
        let (wanted, left_out) = self.read_source(&source, Stage::Reading).await?;
        let (present, other_keys) = self.read_target(&target, &wanted, Stage::Reading).await?;
        self.check_replaces_nothing(&wanted, &present, &other_keys)?;
        self.write(&target, &wanted, &present, &other_keys).await?;
        let deleted_keys = other_keys.len();

        let (present, other_keys) = self.read_target(&target, &wanted, Stage::Verifying).await?;
        if let Some(what) = wanted.first_not_in(&present).or_else(|| other_keys.first().map(describe_key)) {
            return Err(Error::Invalid(format!("the copy differs at {what}; is something else writing to it?")));
        }
        drop(present);
        let (now, _) = self.read_source(&source, Stage::Verifying).await?;
        let changed = now.first_not_in(&wanted).or_else(|| wanted.first_not_in(&now));
        let changed = changed.or_else(|| now.keys.missing.first().map(describe_key));
        if let Some(what) = changed.as_ref().filter(|_| !self.allows_stale) {
            return Err(Error::Invalid(format!(
                "the copy is behind, since {what} has changed in the source, or cannot be read there; \
                 stop its writers, and import again with --overwrite"
            )));
        }
        let count =
            |is_kind: fn(&Part) -> bool| wanted.catalog.entries.keys().filter(|entry| is_kind(&entry.part)).count();
        Ok(Imported {
            datacenter,
            keys: wanted.keys.contents.len(),
            nodes: count(|part| matches!(part, Part::Node)),
            services: count(|part| matches!(part, Part::Service(_))),
            checks: count(|part| matches!(part, Part::Check(_))),
            deleted_keys,
            left_out,
            changed,
        })
    }

    async fn read_source(&self, source: &Side<'_, S>, stage: Stage) -> Result<(Contents, LeftOut), Error> {
        let names = source.key_names().await?;
        let mut keys = source.read_keys(&names, |done| (self.progress)(stage, done, names.len())).await?;
        // Consul lists such a key with a replacement character, and so under a name that it does not have.
        if let Some(key) = keys.missing.iter().find(|key| key.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(Error::Invalid(format!("the source's key {key:?} is not UTF-8; rename or delete it there")));
        }
        let (sessions, catalog) = (source.list("/v1/session/list").await?, source.read_catalog(|_| true).await?);
        // Nothing would ever delete the copy of such a key.
        let deleting = sessions.iter().filter(|session| session["Behavior"] == "delete");
        let deleting = BTreeSet::from_iter(deleting.map(|session| text(&session["ID"])));
        let held = keys.holders.iter().filter(|(_, session)| deleting.contains(*session));
        let session_keys = held.filter_map(|(key, _)| keys.contents.remove(key)).count();
        let left_out = LeftOut {
            sessions: sessions.len(),
            locks: keys.holders.len() - session_keys,
            session_keys,
            agents: catalog.agents.len(),
            proxies: catalog.proxies,
        };
        Ok((Contents { keys, catalog }, left_out))
    }

    /// Reads what the cluster has under the names in `wanted`. Unless the import merges, it also lists the other keys.
    async fn read_target(
        &self,
        target: &Side<'_, T>,
        wanted: &Contents,
        stage: Stage,
    ) -> Result<(Contents, Vec<String>), Error> {
        let names = target.key_names().await?.into_iter();
        let (names, others): (Vec<_>, _) = names.partition(|name| wanted.keys.contents.contains_key(name));
        let keys = target.read_keys(&names, |done| (self.progress)(stage, done, names.len())).await?;
        let catalog = target.read_catalog(|node| wanted.has_node(node)).await?;
        Ok((Contents { keys, catalog }, if self.merges { Vec::new() } else { others }))
    }

    fn check_replaces_nothing(
        &self,
        wanted: &Contents,
        present: &Contents,
        other_keys: &[String],
    ) -> Result<(), Error> {
        let key = differing(&present.keys.contents, &wanted.keys.contents).first().copied().map(describe_key);
        let entries = differing(&present.catalog.entries, &wanted.catalog.entries);
        let entry = entries.into_iter().find(|entry| wanted.catalog.entries.contains_key(entry));
        let agent = present.catalog.agents.iter().find(|node| wanted.has_node(node));
        let problem = match (agent, key.or(entry.map(Entry::to_string)), other_keys.first()) {
            (Some(node), ..) => {
                format!("the source's external node {node:?} has the name of a member or an agent; rename one")
            }
            _ if self.overwrites => return Ok(()),
            (_, Some(what), _) => {
                format!("{what} differs between the cluster and the source; give --overwrite to replace it")
            }
            (_, _, Some(key)) => format!(
                "the cluster has a key {key:?} that the source lacks; give --merge to keep such keys, or --overwrite to delete all {}",
                other_keys.len()
            ),
            (None, None, None) => return Ok(()),
        };
        Err(Error::Invalid(problem))
    }

    async fn write(
        &self,
        target: &Side<'_, T>,
        wanted: &Contents,
        present: &Contents,
        other_keys: &[String],
    ) -> Result<(), Error> {
        let changed = differing(&wanted.keys.contents, &present.keys.contents);
        let total = changed.len() + other_keys.len();
        let writes = changed.into_iter().map(|key| keys::write(key, &wanted.keys.contents[key], self.overwrites));
        let operations = other_keys.iter().map(|key| keys::delete(key)).chain(writes);
        target.write_keys(operations, |done| (self.progress)(Stage::Writing, done, total)).await?;
        for entry in differing(&wanted.catalog.entries, &present.catalog.entries) {
            target.register(entry, &wanted.catalog).await?;
        }
        Ok(())
    }
}
