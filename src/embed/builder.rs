//! How a replica finds its place.

use std::path::PathBuf;

use quorate_engine::config::{Bootstrap, Config};
use quorate_host::tls::{Accepting, ClientRules, Connecting, Identity, KeyPair, Protocols, Trust};
use quorate_log::membership::InitialCluster;
use quorate_log::url::Url;

use super::{Error, Replica, StateMachine};
use crate::server::{PeerConfig, ServerConfig};

/// The settings of a [`Replica`]. It needs either [`founders`](Self::founders) or [`join`](Self::join), which count only
/// while the data folder is empty.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReplicaBuilder {
    name: String,
    data_dir: PathBuf,
    founders: Vec<(String, String)>,
    joins_at: Option<String>,
    listen: Option<String>,
    tls: Option<(KeyPair, PathBuf)>,
    snapshot_every: Option<u64>,
    force_new_cluster: bool,
}

fn url(text: &str) -> Result<Url, Error> {
    text.parse().map_err(|bad: quorate_log::url::BadUrl| Error::Invalid(bad.to_string()))
}

impl ReplicaBuilder {
    /// `data_dir` is created if need be, and is locked while the replica runs.
    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>) -> Self {
        let (founders, joins_at, listen, tls, snapshot_every, force_new_cluster) = Default::default();
        Self {
            name: name.into(),
            data_dir: data_dir.into(),
            founders,
            joins_at,
            listen,
            tls,
            snapshot_every,
            force_new_cluster,
        }
    }

    /// The name and the URL, such as `http://10.0.0.1:7000`, of each replica that begins the cluster, this one among them.
    /// All of them must be given the same list.
    pub fn founders(mut self, founders: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        self.founders = founders.into_iter().map(|(name, url)| (name.into(), url.into())).collect();
        self
    }

    /// Waits at `url` for the cluster on which [`Replica::add_peer`] has been called with it.
    pub fn join(self, url: impl Into<String>) -> Self {
        Self { joins_at: Some(url.into()), ..self }
    }

    /// Where to listen, if that is not the URL by which the others reach this replica.
    pub fn listen(self, url: impl Into<String>) -> Self {
        Self { listen: Some(url.into()), ..self }
    }

    /// For `https` URLs: this replica's certificate and key, and the CAs that vouch for all replicas, as PEM. Without TLS,
    /// whoever reaches the port can change the state.
    pub fn tls(self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>, ca_file: impl Into<PathBuf>) -> Self {
        Self { tls: Some((KeyPair { cert_file: cert_file.into(), key_file: key_file.into() }, ca_file.into())), ..self }
    }

    /// How many commands pass between snapshots, if the log has also grown in proportion. The default is 100,000.
    pub fn snapshot_every(self, commands: u64) -> Self {
        Self { snapshot_every: Some(commands.max(1)), ..self }
    }

    /// For when a quorum is gone for good: this replica's whole log becomes a new cluster of one, which shuts the old
    /// replicas out. Commands that never reached it are lost. Stop all survivors first. It acts once, and again only
    /// after a start without it.
    pub fn force_new_cluster(self) -> Self {
        Self { force_new_cluster: true, ..self }
    }

    /// Returns at once. The replica runs on threads of its own.
    pub fn start<M: StateMachine>(self) -> Result<Replica<M>, Error> {
        let (bootstrap, own) = self.bootstrap(M::NAME)?;
        let listen = self.listen.as_deref().map_or(Ok(own.clone()), url)?;
        if [own.tls, listen.tls] != [self.tls.is_some(); 2] {
            return Err(Error::Invalid("https URLs and a call of `tls` need each other".to_owned()));
        }
        let mut peers = PeerConfig::plain(vec![listen]);
        if let Some((pair, ca_file)) = self.tls {
            let (identity, trust) = (Some(pair.clone()), Trust::CaFile(ca_file.clone()));
            peers.outgoing_tls = Connecting { identity, trust, ..Connecting::default() };
            let clients = Some(ClientRules { ca_file, ..ClientRules::default() });
            peers.incoming_tls =
                Some(Accepting { identity: Identity::Given(pair), clients, protocols: Protocols::default() });
        }
        let mut engine = Config::new(self.name, vec![own.to_string()], bootstrap);
        engine.force_new_cluster = self.force_new_cluster;
        engine.limits.snapshot_commands = self.snapshot_every.unwrap_or(engine.limits.snapshot_commands);
        Replica::start(ServerConfig { data_dir: self.data_dir, wal_dir: None, peers, engine })
    }

    /// Also returns this replica's URL.
    fn bootstrap(&self, machine: &str) -> Result<(Bootstrap, Url), Error> {
        if machine.is_empty() {
            return Err(Error::Invalid("the state machine's NAME is empty".to_owned()));
        }
        match (&self.joins_at, self.founders.is_empty()) {
            (Some(own), true) => {
                return Ok((Bootstrap::Join { others: Vec::new(), join_listener: Default::default() }, url(own)?));
            }
            (None, false) => {}
            _ => return Err(Error::Invalid("a replica needs either `founders` or `join`".to_owned())),
        }
        let founders = self.founders.iter().map(|(name, text)| Ok((name.clone(), url(text)?.to_string())));
        let cluster = InitialCluster::new(&format!("machine {machine}"), founders.collect::<Result<Vec<_>, Error>>()?);
        let cluster = cluster.map_err(|shared| Error::Invalid(shared.to_string()))?;
        let member =
            cluster.member(&self.name).ok_or_else(|| Error::Invalid(format!("no founder is named {:?}", self.name)))?;
        let own = url(&member.peer_urls[0])?;
        Ok((Bootstrap::found(&cluster, member), own))
    }
}
